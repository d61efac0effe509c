"""An example's scores as one flat row, which kernels give and runs sum, save and resume.

By place, a row holds the parts, then the residual stream, then any edges between spans.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from circuitjax.parts.kinds import Parts


def row_shapes(parts: Parts) -> dict[str, tuple[int, ...]]:
    """The fields of `Scores` in a row by place, in order."""
    count, graph = len(parts.places), parts.graph
    shapes: dict[str, tuple[int, ...]] = {
        "by_span": (count, parts.per_place),
        "stream_by_span": (count, graph.n_layers),
    }
    if parts.has_links:
        shapes["between_spans"] = (count, count, graph.n_layers, graph.n_heads, 3)
    return shapes


def row_size(parts: Parts) -> int:
    return sum(map(math.prod, row_shapes(parts).values())) if parts.places else parts.size


def fields_of(parts: Parts, mean_E: np.ndarray, rows_BE: Any) -> dict[str, Any]:
    """The fields of `Scores`, from the mean row and any examples' rows, which may be sparse."""
    if not parts.places:
        return {"mean": mean_E, "per_example": rows_BE}
    fields: dict[str, Any] = {}
    start = 0
    for name, shape in row_shapes(parts).items():
        own = slice(start, start := start + math.prod(shape))
        fields[name] = mean_E[own].reshape(shape)
        if rows_BE is not None and name != "between_spans":
            own_BE = rows_BE[:, own]
            if sparse.issparse(own_BE):
                own_BE = own_BE.tocoo() if name == "by_span" else own_BE.toarray()
            fields[f"per_example_{name}"] = own_BE.reshape(-1, *shape)
    by_span: Any = fields.get("per_example_by_span")
    if sparse.issparse(by_span):
        examples, _, columns = by_span.coords  # Entries at the same place in a matrix are summed.
        whole = rows_BE.shape[0], parts.per_place
        fields["per_example"] = sparse.csr_array((by_span.data, (examples, columns)), whole)
    elif by_span is not None:
        fields["per_example"] = np.asarray(by_span.sum(1))
    return fields | {"mean": fields["by_span"].sum(0)}
