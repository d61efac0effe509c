"""The report of `circuitjax survey`."""

from pathlib import Path

import pandas as pd

from circuitjax.figures.display import counted
from circuitjax.reports.page import Section, write_page
from circuitjax.results.survey import Survey


def write(folder: Path) -> None:
    """Draws the page from `survey.npz` and `top.csv`."""
    found, sections = Survey.load(folder), []
    if found.firing:
        rows = [(site, x.size, x.mean(), (x == 0).sum()) for site, x in found.firing.items()]
        table = pd.DataFrame(rows, columns=["site", "parts", "share_firing", "never_firing"])
        text = (
            "A neuron, feature or gate fires where it is above 0. The share is a mean over tokens."
        )
        sections.append(Section("How often parts fire", text, table))
    if len(top := found.to_frame().drop_duplicates("part")):
        text = (
            "Each part's top example, which ends where it fires. `circuitjax report RUN "
            "--survey=DIR` shows more of them beside the parts of a circuit."
        )
        top = top.sort_values("activation", ascending=False)
        sections.append(Section("The largest activations", text, top))
    size = f"{counted(found.num_tokens, 'token')} of {counted(found.num_texts, 'text')}"
    finding = f"The loss is {found.loss:.4f} nats, over {size}."
    write_page(folder, f"A survey of {found.settings['model']}", sections, [finding])
