"""The logit lens: what the model would predict if it stopped at each layer."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from circuitjax.api.forward import check_logits, forward
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import check_integer
from circuitjax.figures import display
from circuitjax.hardware import tuning
from circuitjax.models.chat import Chat
from circuitjax.models.model import ModelSource, as_model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.sites import parse_site
from circuitjax.passes.inside.edits import Edits
from circuitjax.tasks.prompts import Prompts, encode_prompts
from circuitjax.tasks.targets import Targets, read_targets
from circuitjax.tasks.tokens import bucket

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_AT_ONCE = 128


@dataclasses.dataclass(frozen=True, eq=False)
class LogitLens:
    """What `logit_lens` gives."""

    _frame: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A row for each `text` (from 0), `position` and `layer`: the stream `resid.<layer>`.

        It has the `token` there, the likeliest next token `top_token` with its `top_id` and
        `top_probability`, and the `target` with its `target_logit`, `target_probability` and
        `target_rank`, where 1 is the likeliest.
        """
        return self._frame.copy()

    def plot(self, text: int = 0) -> "Figure":
        """A matplotlib figure of one text: top tokens, and the target's rank at its end."""
        from circuitjax.figures import readings as figures

        text = check_integer("text", text, least=0, most=int(self._frame["text"].max()))
        return figures.lens(self._frame[self._frame["text"] == text])

    def __repr__(self) -> str:
        return f"The logit lens at the last position\n{self._last().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display.table("The logit lens at the last position", self._last()[::-1])

    def _last(self) -> pd.DataFrame:
        first = self._frame[self._frame["text"] == 0]
        return first[first["position"] == first["position"].max()].drop(columns="top_id")


@accepts
def logit_lens(
    model: ModelSource,
    texts: Prompts,
    target: Targets | None = None,
    *,
    position: int | None = None,
    edit: Edits | None = None,
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
    accept: Accept = (),
) -> LogitLens:
    """Reads each layer's stream as logits: unembed(final_norm(resid)) (nostalgebraist, 2020).

    Layer 0 is the embedding, and layer `n_layers` gives the model's own logits.

    Args:
      model: What `load_model` takes or returns.
      texts: A text, a list of token ids, or a sequence of either.
      target: A token to follow, as text or an id, or a list with one for each text. By default,
        the model's likeliest token after the text.
      position: One position to read, such as -1 for each text's last. By default, all of them.
      edit, bos, chat, prefill: As in `forward`.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.
    """
    model = as_model(model)
    ids = encode_prompts(model, texts, bos=bos, chat=chat, prefill=prefill)
    place = ":" if position is None else check_integer("position", position)
    name = f"resid.*@{place}"
    starts_B, stops_B = parse_site(model.config, name).bounds(f"@{place}", list(map(len, ids)))
    targets_B = None
    if target is not None:
        targets_B = read_targets(
            model, "target", target, ids, starts_answer=bool(chat) and not prefill
        )
    seen = forward(model, ids, cache=name, edit=edit)
    check_logits(seen.logits)
    targets_B = np.asarray(seen.logits).argmax(-1) if targets_B is None else targets_B

    resid_LBTD = np.asarray(seen[name] if position is None else seen[name][:, :, None])
    is_read_BT = np.arange(resid_LBTD.shape[2]) < (stops_B - starts_B)[:, None]
    text_N, row_N, layer_N = np.nonzero(np.repeat(is_read_BT[..., None], len(resid_LBTD), axis=2))
    rows = np.minimum(np.arange(bucket(len(text_N))), len(text_N) - 1)
    resid_ND = resid_LBTD[layer_N[rows], text_N[rows], row_N[rows]]
    read = jax.device_get(_read(model.transformer, resid_ND, targets_B[text_N[rows]]))
    top_N, top_chance_N, logit_N, chance_N, rank_N = (x[: len(text_N)] for x in read)
    check_logits(logit_N[:, None])
    position_N, pieces = starts_B[text_N] + row_N, model.tokenizer.pieces
    columns = {
        "text": text_N,
        "position": position_N,
        "token": pieces([ids[text][at] for text, at in zip(text_N, position_N, strict=True)]),
        "layer": layer_N,
        "top_token": pieces(top_N),
        "top_id": top_N,
        "top_probability": top_chance_N,
        "target": pieces(targets_B[text_N].tolist()),
        "target_logit": logit_N,
        "target_probability": chance_N,
        "target_rank": rank_N,
    }
    return LogitLens(pd.DataFrame(columns))


@tuning.jit
def _read(net: Transformer, resid_ND: jax.Array, targets_N: jax.Array) -> tuple[jax.Array, ...]:
    def one(row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        logits_V, target = net.logits(row[0]), row[1]
        # On a CPU, `argmax` and a whole softmax take as long as the product does.
        most, own = logits_V.max(), logits_V[target]
        top = jnp.where(logits_V == most, jnp.arange(len(logits_V)), len(logits_V) - 1).min()
        total = jnp.exp(logits_V - most).sum()
        return top, 1 / total, own, jnp.exp(own - most) / total, 1 + jnp.sum(logits_V > own)

    return jax.lax.map(one, (resid_ND, targets_N), batch_size=_ROWS_AT_ONCE)
