"""Finds where GPT-2's heads act in IOI, and tests the circuit of Wang et al. (2023)."""

import circuitjax

ROLES = {  # Their 26 heads, and the span at which each acts.
    "previous token": ("S1+1", "a2.h2 a4.h11"),
    "duplicate token": ("S2", "a0.h1 a0.h10 a3.h0"),
    "induction": ("S2", "a5.h5 a5.h8 a5.h9 a6.h9"),
    "S-inhibition": ("END", "a7.h3 a7.h9 a8.h6 a8.h10"),
    "name mover": ("END", "a9.h6 a9.h9 a10.h0 a10.h7 a11.h10"),  # The last two are negative.
    "backup name mover": ("END", "a9.h0 a9.h7 a10.h1 a10.h2 a10.h6 a10.h10 a11.h2 a11.h9"),
}


def main(num_examples: int = 256) -> None:
    model = circuitjax.load_model("openai-community/gpt2")
    task = circuitjax.load_task(model, "ioi", num_examples=num_examples, counterfactual="abc")
    scores = circuitjax.attribute(model, task, by="span")
    for role, (_, heads) in ROLES.items():
        sizes = {at: sum(abs(scores[f"{h}@{at}"]) for h in heads.split()) for at in task.spans}
        span = max(task.spans, key=sizes.__getitem__)
        print(
            f"{role} heads act at {span}: {sizes[span] / sum(sizes.values()):.0%} of their score."
        )

    kept = [f"{head}@{span}" for span, heads in ROLES.values() for head in heads.split()]
    circuit = circuitjax.Circuit.from_names(model, ["m*", *kept])
    total = float(circuitjax.patch(model, task, circuit, ablation="corrupted_span_mean").sum())
    assert scores.clean is not None
    print(f"The 26 heads recover {total / scores.clean.sum():.0%} of the logit difference.")


if __name__ == "__main__":
    main()
