"""Traces where GPT-2 recalls a landmark's city, on pairs whose subjects differ in length.

This is the causal-tracing picture of Meng et al. (2022), with another subject in place of noise.
"""

from pathlib import Path

import pandas as pd

import circuitjax


def main(method: circuitjax.Method) -> pd.DataFrame:
    model = circuitjax.load_model("openai-community/gpt2")
    pairs = Path(__file__).with_name("landmarks.csv")
    task = circuitjax.load_task(model, pairs, align="spans", bos="always")
    scores = circuitjax.attribute(model, task, method=method, by="span")
    stream = pd.DataFrame(scores.stream_by_span, scores.spans).rename_axis(columns="layer")
    print("The change in the logit difference when the stream into a layer is corrupted at a span:")
    print(stream.round(1).to_string())
    print("The heads and MLPs that matter most:")
    for name, score in scores.by_place().top(6).items():
        print(f"  {name:<16} {score:+.2f}")
    return stream


if __name__ == "__main__":
    main(circuitjax.Method("exact", top_n=12))  # Secant scores pick the parts to patch.
