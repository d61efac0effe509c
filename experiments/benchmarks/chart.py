"""circuitjax beside the other tools, as a figure."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from circuitjax.figures import style

from .results import Outcome

_PANELS = {
    "secant": "Edge scores that give a faithful circuit, examples/s",
    "nodes": "Node scores by EAP, examples/s",
    "edges": "Edge scores by EAP, examples/s",
    "sweep": "Ablation sweep, evaluations/s",
    "circuits": "Edge circuits, evaluations/s",
}
_TOOLS = {
    "torch": "PyTorch hooks",
    "transformer_lens": "TransformerLens",
    "auto_circuit": "auto-circuit",
}
_NOTES = {("edges", "hooks_nodes"): " (nodes only)", ("secant", "hooks_ig_ioi"): " (EAP-IG, nodes)"}


def draw(outcomes: Sequence[Outcome]) -> Figure | None:
    """A panel for each job that another tool did too, with whiskers for the range of the passes."""
    sound = {each.case.name: each for each in outcomes if "rate" in each.values and not each.error}
    groups = {}
    for name in filter(sound.__contains__, _PANELS):
        rivals = [sound[other] for other in sound[name].case.baselines if other in sound]
        if rivals := [each for each in rivals if each.case.environment in _TOOLS]:
            groups[name] = [sound[name], *sorted(rivals, key=lambda each: -each.values["rate"])]
    if not groups:
        return None
    heights = [len(group) for group in groups.values()]
    figure = Figure((7, 0.26 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, group) in zip(panels, groups.items(), strict=True):
        for place, each in enumerate(group):
            rate, low, high = (each.values[key] for key in ("rate", "rate_low", "rate_high"))
            panel.barh(place, rate, color=style.GREY if place else style.BLUE)
            panel.hlines(place, low, high, color=style.BLACK, linewidth=1)
            text = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
            panel.annotate(text, (high, place), (4, 0), textcoords="offset points", va="center")
        labels = [_label(name, each) for each in group]
        panel.set_yticks(range(len(labels)), labels)
        panel.set_title(_PANELS[name], loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xmargin=0.1, ylim=(len(labels) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _label(job: str, outcome: Outcome) -> str:
    tool = _TOOLS.get(outcome.case.environment, "circuitjax")
    return tool + _NOTES.get((job, outcome.case.name), "")
