"""What the report of `circuitjax attribute` adds for scores by position or by span."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from circuitjax.figures import place_labels, place_maps
from circuitjax.figures.display import counted
from circuitjax.parts.ranking import largest
from circuitjax.reports.page import Section
from circuitjax.results.place_scores import (
    nodes_by_place,
    place_texts,
    place_word,
    top_between,
    top_within,
)
from circuitjax.results.plots.by_place import by_size, layer_maps
from circuitjax.results.scores import Scores, scored_parts

_LISTED = 50
_NAMED = 3
_COLOURS = "Blue helps the task, and red works against it. The colour scale is not linear."


def sections(scores: Scores, label: str) -> Iterator[Section]:
    """The maps and the table, if the scores have places. `label` names a score."""
    if scores.spans is None or not top_within(scores, 1):
        return
    word, (maps, heads_PLH, shown) = place_word(scores.spans), layer_maps(scores)
    every, texts = np.arange(len(scores.spans)), _text_by_place(scores)
    text = (
        f"The score at each layer and {word}: of the residual stream that enters the layer, of its "
        f"MLP, and of its heads, summed. {_COLOURS} Each map has its own colour scale. "
        f"{_sums(scores)}The text "
        "on the axis is one example's, and the table has it in full. Other examples may have other "
        f"words at a {word}.{_blank(scores, word)}"
    )
    some = ""
    if len(shown) < len(every):
        some = (
            f" Only the {len(shown)} of {len(every):,} {word}s with the largest scores are shown. "
            "A dotted line marks where others were left out."
        )
    figure = place_maps.layers(place_texts(scores), maps, shown, label)
    table = pd.DataFrame(texts.items(), columns=[word, "text"]) if texts else None
    yield Section(f"Layers by {word}", text + some, table, figure, "layers_by_place")
    if some:
        figure = place_maps.layers(place_texts(scores), maps, every, label)
        text = f"The same maps at every {word}. Only some are labelled."
        yield Section(f"All {len(every):,} {word}s", text, None, figure, "layers_at_all_places")
    if np.nan_to_num(heads_PLH[shown]).any():
        text = (
            f"The heads with the largest score at any {word}, grouped by the {word} where each "
            f"matters most, and then by layer. {_COLOURS}{some}"
        )
        heads_PX = heads_PLH.reshape(len(heads_PLH), -1)
        figure = place_maps.parts(place_texts(scores), _heads(heads_PLH), heads_PX, shown, label)
        yield Section(f"Heads by {word}", text, None, figure, "heads_by_place")
    top = by_size([*top_within(scores, _LISTED), *top_between(scores, _LISTED)])[:_LISTED]
    table = pd.DataFrame({"name": [x.name for x in top], "score": [x.score for x in top]})
    if texts:
        table.insert(1, "text", [texts[x.place] for x in top])
    yield Section(f"The largest scores by {word}", table=table)


def findings(scores: Scores) -> list[str]:
    """The top parts with their places. The caller decides whether they are evidence."""
    if scores.spans is None or not top_within(scores, 1):
        return []
    word, found = place_word(scores.spans), []
    for start, top in (f"By {word}", top_within), ("Between spans", top_between):
        helpful, harmful = (
            ", ".join(x.name for x in top(scores, _NAMED, ranking))
            for ranking in ("helpful", "signed")
        )
        if helpful or harmful:
            found.append(
                f"{start}, these help most: {helpful or 'none'}. These are most against the task: "
                f"{harmful or 'none'}."
            )
    return found + _heads_by_place(scores)


def _heads_by_place(scores: Scores) -> list[str]:
    """The most helpful heads at each place where one has a tenth of the best head's score."""
    assert scores.spans is not None
    if scores.dictionaries or (scores.level == "edge" and _is_partial(scores)):
        return []  # Features, or a few of a head's edges, do not tell its score.
    help_PLH = np.maximum(0, -np.nan_to_num(nodes_by_place(scores)[..., :-1]))
    names = np.array(_heads(help_PLH))
    help_PX = np.where(help_PLH >= help_PLH.max() / 10, help_PLH, 0).reshape(len(help_PLH), -1)
    texts, found = _text_by_place(scores), []
    for index in np.sort(largest(help_PX.max(1), _NAMED)):
        place, top = str(scores.spans[index]), largest(help_PX[index], _NAMED)
        if listed := ", ".join(names[top[help_PX[index, top] > 0]]):
            sample = f" (in one example, {texts[place]})" if texts.get(place) else ""
            found.append(f"At {place}{sample}, these heads help most: {listed}.")
    return found


def _heads(heads_PLH: np.ndarray) -> list[str]:
    return [f"a{layer}.h{head}" for layer, head in np.ndindex(heads_PLH.shape[1:])]


def _blank(scores: Scores, word: str) -> str:
    """Why the first places have no score, if they have none."""
    assert scores.spans is not None
    sizes_P = np.nan_to_num(np.abs(scores.by_span)).max(1)
    if not (count := int(np.argmax(sizes_P > 0))) or _is_partial(scores):
        return ""
    which = " to ".join(dict.fromkeys(scores.spans[[0, count - 1]]))
    return (
        f"\nThe maps are blank at the first {counted(count, word)} ({which}). Where the clean and "
        "the corrupted prompt are the same up to a token, corrupting it changes nothing."
    )


def _is_partial(scores: Scores) -> bool:
    return len(scores.names) < scored_parts(scores).size


def _sums(scores: Scores) -> str:
    """Sentences on what the cells add up, each with a space after it."""
    text = {
        "edge": "A node shows the sum of its outgoing edges' scores. ",
        "neuron": "An MLP shows the sum of its neurons' scores. ",
        "expert": "An MLP shows the sum of its experts' scores. ",
    }.get(scores.level, "")
    if scores.estimate_by_span is not None:
        text += "Parts were patched one at a time, so a sum is not their effect together. "
    if _is_partial(scores):
        text += (
            f"Only {len(scores.names):,} of {scored_parts(scores).size:,} {scores.level}s were "
            "scored. A sum has only those, a dark grey cell has none, and an empty map is left "
            "out. "
        )
    return text


def _text_by_place(scores: Scores) -> dict[str, str]:
    if scores.spans is None or scores.span_texts is None:
        return {}
    pairs = place_texts(scores).items()
    return {place: place_labels.quoted(text) if text else "" for place, text in pairs}
