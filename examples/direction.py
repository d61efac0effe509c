"""Finds a chat model's direction of sentiment, and the edges that write it, and tests both."""

import itertools

import jax.numpy as jnp

import circuitjax

SITE = "resid.24@-1"
THINGS = "film", "book", "meal", "hotel", "concert", "game", "trip", "class"
WORDS = ("great", "awful"), ("wonderful", "terrible"), ("good", "bad"), ("excellent", "poor")
TEMPLATE = "The {thing} was {word}. How did I feel about it?"
SYSTEM, PREFILL = [{"role": "system", "content": "Answer briefly."}], "You felt very"


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> circuitjax.Evaluation:
    model = circuitjax.load_model(name)
    rows = [
        {"template": TEMPLATE, "thing": thing, "word": good, "corrupted_word": bad}
        for thing, (good, bad) in itertools.product(THINGS, WORDS)
    ]
    task = circuitjax.load_task(model, rows, num_eval=8, chat=SYSTEM, prefill=PREFILL)
    pairs = next(task.batches(len(task.examples)))
    good, bad = (circuitjax.forward(model, x, cache=SITE)[SITE] for x in pairs[:2])
    difference = (good - bad).mean(0)

    question = TEMPLATE.format(thing="party", word="on Friday")
    for strength in -2, 0, 2:
        edit = {f"{SITE}:": lambda x, strength=strength: x + strength * difference}
        text = circuitjax.generate(model, question, 6, edit=edit, chat=SYSTEM, prefill=PREFILL)
        print(f"Steered by {strength:+}: {PREFILL}{text}")

    readout = circuitjax.Readout(SITE, lambda x: x @ difference / jnp.linalg.norm(difference))
    scores = circuitjax.attribute(model, task, level="edge", metric=readout)
    print("The edges that write it most, where `logits` stands for the site:")
    print(scores.to_frame().query("name.str.endswith('->logits')").head(5).to_string(index=False))
    top = circuitjax.Circuit.from_names(model, list(scores.top(300)))  # It gets no curve.
    found = circuitjax.evaluate(model, task, top, metric=readout, num_random=1)
    circuit = found.summary["circuit"]
    print(
        f"On held-out pairs, {circuit['kept']} edges recover {circuit['faithfulness']:.0%} of the "
        f"difference along it, and as many random ones {circuit['random_faithfulness']:.0%}."
    )
    return found


if __name__ == "__main__":
    main()
