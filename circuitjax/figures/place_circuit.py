"""A circuit by place: each place is a column, and edges lead from its input to the logits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from circuitjax.choices import ANSWER, OTHER
from circuitjax.figures import backbone, diagram_layout, place_labels
from circuitjax.figures.backbone import LOGITS, Arc
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.parts.graph import Shape
from circuitjax.parts.names import Placed, ends_of, is_position, may_overlap, split

MOST_PLACES = 12

ATTENDED = "attended"  # Stands for a whole span, and has no box.
_QUERY_SHARE = 5  # One in so many lines is kept free for a query's attention to a span.


def drawing_of(
    parts: Sequence[Placed],
    shape: Shape,
    texts: Mapping[str, str],
    count: int,
    most_places: int = MOST_PLACES,
) -> Drawing | None:
    """Up to `count` of the `parts`, which are in order of size. None if no edge is on a path.

    `texts` has every place in its order, with one example's text there or with "".
    """
    places, strongest = _sorted(texts), _strongest(parts)[:most_places]
    order, read = _order_of(places)
    parts = [x for x in parts if {x.place, x.origin or x.place} <= set(strongest)]
    parts = [x for x in parts if x.score or x.place in read or not x.part.endswith(LOGITS)]

    def columns(used: Iterable[str]) -> dict[str, str]:
        shown = {*used, *(order if len(places) <= MOST_PLACES else ())}
        return {x: place_labels.caption(x, texts[x]) for x in places if x in shown}

    if not any("->" in part.part or part.origin for part in parts):
        scores = {part.name: part.score for part in parts[:count]}
        shown = columns([*(part.place for part in parts[:count]), *(read if order else ())])
        drawing = diagram_layout.of_nodes(scores, shape, shown, read, in_order=bool(order))
        if not order and len(shown) > 1:
            drawing["notes"].append("The order of the places is not known")
        return drawing | {"count": len(scores)}
    if not (arcs := _joined(parts, shape, order, count)):
        return None
    used = [split(node).place for arc in arcs for node in arc[:2]]
    drawing = diagram_layout.of_edges(arcs, columns=columns(used))
    boxes = [x | {"dotted": _is_reader(x["name"])} for x in drawing["boxes"]]
    return drawing | {
        "boxes": [box for box in boxes if not box["name"].startswith(ATTENDED)],
        "lines": [x | {"dashed": x["ends"][0].startswith(ATTENDED)} for x in drawing["lines"]],
        "count": sum(arc.score is not None for arc in arcs),
    }


def caption(drawing: Drawing, word: str) -> str:
    """How to read the columns, each of which is a `word`, such as a span."""
    text = f"Each {word} has a column."
    if any(box.get("dotted") for box in drawing["boxes"]):
        text += (
            f" A dotted box is a head's keys or values at that {word}. The arrow out of it leads "
            f"to the {word} at which the head attends to them and writes its output."
        )
    if any(not line["name"] for line in drawing["lines"]):
        text += " A head reads every residual stream that the line under it crosses."
    if any(line.get("dashed") for line in drawing["lines"]):
        text += (
            " A dashed line rises from a span that a head attends to. Its score is the effect of "
            "the head's query on its attention to that span."
        )
    return text


def _sorted(places: Iterable[str]) -> list[str]:
    """A circuit that was built by hand has its positions in the order in which they were named."""
    places = list(places)
    positions = sorted(filter(is_position, places), key=lambda x: (int(x) < 0, int(x)))
    places = [positions.pop(0) if is_position(x) else x for x in places]
    return sorted(places, key=lambda place: place != OTHER)


def _order_of(places: list[str]) -> tuple[list[str], list[str]]:
    """The places whose order in the prompt is known, and those at which the logits may be read.

    `OTHER` stands for all the rest where no task has listed its spans.
    """
    named = [place for place in places if place != OTHER]
    from_end = [place for place in named if is_position(place) and int(place) < 0]
    if may_overlap(places) or (OTHER in places and not from_end):
        return [], places
    if from_end and "-1" not in named:
        return named, [OTHER, ANSWER]
    return named, named[-2:] if named[-1] == ANSWER else named[-1:]


def _strongest(parts: Sequence[Placed]) -> list[str]:
    """The places in order of their largest part, after one where the logits are read."""
    last = [part.place for part in parts if part.part.endswith(LOGITS)][:1]
    return list(dict.fromkeys([*last, *(x for p in parts for x in (p.place, p.origin) if x)]))


def _joined(parts: Sequence[Placed], shape: Shape, order: Sequence[str], count: int) -> list[Arc]:
    """The largest edges with the paths that join them to both ends, then their heads' queries.

    A head attends to no later place in `order`, which is empty if the order is not known.
    """
    has_links = any(part.origin for part in parts)
    queries = [arc_of(x) for x in parts[:count] if x.origin and x.part.endswith("<q>")]
    reserved = min(len(queries), count // _QUERY_SHARE)
    arcs = [arc_of(x) for x in parts if not (x.origin and x.part.endswith("<q>"))]
    arcs = _through_shared_heads(arcs, shape)
    arcs += _attention(arcs, shape, order, has_links)
    for chosen in backbone.subgraphs(arcs, [count - reserved]):
        heads, size = {x.target for x in chosen}, sum(x.score is not None for x in chosen)
        room = max(0, count - size)
        return _shortened(chosen) + [arc for arc in queries if arc.target in heads][:room]
    return []


def arc_of(placed: Placed) -> Arc:
    """Keys and values are nodes of their own, since a head reads them from other places."""
    if placed.origin is None:
        source, target, kind = ends_of(placed.part)
        target += f"<{kind}>" if kind in ("k", "v") else ""
    else:
        target, kind = backbone.label(placed.part), placed.part[-2]
        source = ATTENDED if kind == "q" else placed.part
    source, target = f"{source}@{placed.origin or placed.place}", f"{target}@{placed.place}"
    return Arc(source, target, kind, placed.score, placed.name)


def _is_reader(node: str) -> bool:
    return "<" in split(node).part


def _through_shared_heads(arcs: Sequence[Arc], shape: Shape) -> list[Arc]:
    """An edge between spans names its query head, and starts at the keys that this head shares."""
    shared = {
        arc.target.replace(backbone.label(arc.target), head, 1): arc.target
        for arc in arcs
        if _is_reader(arc.target)
        for head in backbone.heads_of(arc.target, shape)
    }
    return [arc._replace(source=shared.get(arc.source, arc.source)) for arc in arcs]


def _attention(
    arcs: Sequence[Arc], shape: Shape, order: Sequence[str], has_links: bool
) -> list[Arc]:
    """Arcs from keys and values to their heads. With edges between spans, only within a span."""
    writing = defaultdict(list)
    for node in dict.fromkeys(arc.source for arc in arcs if not _is_reader(arc.source)):
        writing[backbone.label(node)].append(node)
    rank = {place: index for index, place in enumerate(order)}

    def is_seen(reader: str, head: str) -> bool:
        key, query = split(reader).place, split(head).place
        return key == query if has_links else rank.get(key, 0) <= rank.get(query, len(rank))

    return [
        Arc(reader, node, kind, None)
        for reader, kind in {x.target: x.kind for x in arcs if _is_reader(x.target)}.items()
        for head in backbone.heads_of(reader, shape)
        for node in writing[head]
        if is_seen(reader, node)
    ]


def _shortened(arcs: Sequence[Arc]) -> list[Arc]:
    """Keys or values that only their own head at their own place attends to need no box."""
    leaving = defaultdict(list)
    for arc in arcs:
        leaving[arc.source].append(arc)
    own = {
        node: out.target
        for node, (out, *others) in leaving.items()
        if not others and out.target == node.replace(f"<{out.kind}>", "", 1)
    }
    return [x._replace(target=own.get(x.target, x.target)) for x in arcs if x.source not in own]
