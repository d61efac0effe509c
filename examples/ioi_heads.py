"""Finds the heads of GPT-2's IOI circuit, and checks them by ablation: python examples/ioi_heads.py

The classes are those of Wang et al. (2022), "Interpretability in the Wild".
"""

import numpy as np

import circuitjax

CLASSES = {
    "name mover": "a9.h6 a9.h9 a10.h0",
    "negative name mover": "a10.h7 a11.h10",
    "backup name mover": "a9.h0 a9.h7 a10.h1 a10.h2 a10.h6 a10.h10 a11.h2 a11.h9",
    "S-inhibition": "a7.h3 a7.h9 a8.h6 a8.h10",
    "induction": "a5.h5 a5.h8 a5.h9 a6.h9",
    "duplicate token": "a0.h1 a0.h10 a3.h0",
    "previous token": "a2.h2 a4.h11",
}
KNOWN = {head: name for name, heads in CLASSES.items() for head in heads.split()}


def main(num_examples: int = 64, top: int = 15) -> list[str]:
    """Prints and returns the heads with the largest scores."""
    model = circuitjax.load_model("openai-community/gpt2")
    task = circuitjax.load_task(model, "ioi", num_examples=num_examples)
    scores = circuitjax.attribute(model, task)
    heads = [name for name in scores.top(len(scores.names)) if name.startswith("a")][:top]
    for head in heads:
        print(f"{head:<8} {scores[head]:+.2f}  {KNOWN.get(head, '')}")
    print(f"{len(KNOWN.keys() & heads)} of these {top} heads are in the published circuit.")

    helpful = [head for head in heads if scores[head] < 0]
    keep = np.stack([~np.isin(scores.names, removed) for removed in ([], helpful)])
    before, after = circuitjax.ablate(model, task, keep, ablation="mean").metric.mean(axis=1)
    print(f"Ablating the helpful ones takes the logit difference from {before:.2f} to {after:.2f}.")
    return heads


if __name__ == "__main__":
    main()
