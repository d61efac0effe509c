"""Direct logit attribution: how much each part's own output adds to a logit."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from circuitjax.api.forward import forward
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError, check_integer, one_of, suggestion
from circuitjax.figures import display
from circuitjax.hardware import tuning
from circuitjax.models import layers
from circuitjax.models.block import Block, Causal
from circuitjax.models.chat import Chat
from circuitjax.models.model import Model, ModelSource, as_model
from circuitjax.models.rules import Rule, constant
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import UNITS, parts_of
from circuitjax.parts.names import parse
from circuitjax.parts.ranking import largest
from circuitjax.parts.sublayers import mlp_of
from circuitjax.passes import reading
from circuitjax.tasks.prompts import Prompts, encode_prompts
from circuitjax.tasks.readout import Readout
from circuitjax.tasks.targets import Targets, read_targets
from circuitjax.tasks.task import Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The sites that depend on the stream at one position alone, and where in their layer they read it.
_ENTERED_AT = {
    **dict.fromkeys(("resid", "q", "k", "v", "head_k", "head_v"), "resid"),
    **dict.fromkeys(("mid", "mlp_in", "pre", "neurons", "mlp"), "mlp_in"),
    **dict.fromkeys(("router", "gates", "experts"), "mlp_in"),
    **dict.fromkeys(("out", "logits"), "out"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class DirectAttribution:
    """What `direct_logit_attribution` gives. `result["a9.h9"]` is one part's, for each text.

    Attributes:
      names: `input`, the heads, and the MLPs or their parts. Where the model has them, also the
        output biases (`a9.bias`, `m9.bias`), `final_norm.bias`, and what `soft_cap` takes away.
      values: [texts, parts], in logits. Positive favours the target. Each row adds up to `total`.
      total: [texts]: the model's logit of the target, less that of `versus`.
      targets: Each text's target token.
      versus: Each text's other token, if a difference was asked for.
      centre: Whether the mean of all logits was subtracted instead.
      readout: The name of a `Readout` that was the target. Its values take the place of logits.
    """

    names: tuple[str, ...]
    values: np.ndarray
    total: np.ndarray
    targets: tuple[str, ...]
    versus: tuple[str, ...] | None
    centre: bool
    readout: str = ""

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise InputError(f"There is no part {name!r:.60}.{suggestion(name, self.names)}")
        return self.values[:, self.names.index(name)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each `text` (from 0) and part: its `name` and `attribution`."""
        texts, parts = np.indices(self.values.shape).reshape(2, -1)
        names = np.array(self.names, object)[parts]
        return pd.DataFrame({"text": texts, "name": names, "attribution": self.values.ravel()})

    def top(self, n: int = 10) -> pd.DataFrame:
        """The `n` parts whose mean attribution over the texts is largest in size."""
        mean = self.values.mean(0)
        order = largest(mean, check_integer("n", n, least=1))
        return pd.DataFrame({"name": [self.names[i] for i in order], "attribution": mean[order]})

    def plot(self, text: int | None = None) -> "Figure":
        """A matplotlib figure of one text, or of the mean: heads, MLPs and the largest parts."""
        from circuitjax.figures import readings as figures

        chosen = slice(None)
        if text is not None:
            chosen = slice(check_integer("text", text, 0, len(self.total) - 1), text + 1)
        return figures.direct(self.names, self.values[chosen].mean(0), self._title(chosen))

    def __repr__(self) -> str:
        return f"{self._title(slice(None))}\n{self.top().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display.table(self._title(slice(None)), self.top())

    def _title(self, chosen: slice) -> str:
        def token(each: tuple[str, ...], several: str) -> str:
            return repr(each[chosen][0]) if len(set(each[chosen])) == 1 else several

        what, totals = self.readout or f"logit({token(self.targets, 'target')})", self.total[chosen]
        if self.versus:
            what += f" - logit({token(self.versus, 'versus')})"
        elif self.centre:
            what += " - the mean logit"
        mean = f", the mean of {len(totals):,} texts" if len(totals) > 1 else ""
        return f"Direct attribution of {what} = {totals.mean():.2f}{mean}"


@accepts
def direct_logit_attribution(
    model: ModelSource,
    texts: Prompts,
    target: Targets | Readout | None = None,
    versus: Targets | None = None,
    *,
    centre: bool = True,
    level: str = "node",
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
    accept: Accept = (),
) -> DirectAttribution:
    """Splits the logit of each text's next token among the parts that write to the stream.

    attribution(part) = (u_target - u_versus) . final_norm(the part's output), where u is a row of
    the unembedding and the norm keeps the scale of the whole stream (Elhage et al., 2021). What a
    part does through later layers is not counted as its own.

    Args:
      model: What `load_model` takes or returns.
      texts: A text, a list of token ids, or a sequence of either.
      target: A token, as text or an id, or a list with one for each text. By default, the model's
        likeliest token. Or a `Readout` at one position: a part's attribution is then its output
        times the readout's gradient at the stream, with norms held, and `rest` is what is left.
      versus: Likewise, a token whose logit is subtracted.
      centre: With no `versus`, whether to subtract the mean of all logits. Raising them all changes
        no probability, and in GPT-2 that is most of a single logit.
      level: `"node"` for heads and MLPs, or `"neuron"` or `"expert"` for heads and those.
      bos, chat, prefill: As in `forward`.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.
    """
    model = as_model(model)
    one_of("level", level, ("node", *UNITS))
    parts_of(graph_of(model.config), level)  # It refuses a level that this model lacks.
    ids = encode_prompts(model, texts, bos=bos, chat=chat, prefill=prefill)
    if isinstance(target, Readout):
        if versus is not None:
            raise InputError("versus is a token to compare with, and a Readout has none.")
        return _of_readout(model, ids, target, level)
    read = functools.partial(
        read_targets, model, prompts=ids, starts_answer=bool(chat) and not prefill
    )
    targets_B = None if target is None else read("target", target)
    others_B = None if versus is None else read("versus", versus)
    sites = ["resid.0@-1", "resid.final@-1", "a*.z@-1", f"m*.{mlp_of(model.config).units}@-1"]
    seen = forward(model, ids, cache=sites)
    logits_BV = np.asarray(seen.logits)
    targets_B = logits_BV.argmax(-1) if targets_B is None else targets_B
    texts_B, net, pieces = np.arange(len(ids)), model.transformer, model.tokenizer.pieces
    total_B, direction_BD = logits_BV[texts_B, targets_B], layers.widen(net.unembedding[targets_B])
    if others_B is not None:
        if len(same := targets_B[targets_B == others_B]):
            raise InputError(f"target and versus are the same token, {pieces(same)[0]!r}.")
        total_B -= logits_BV[texts_B, others_B]
        direction_BD -= layers.widen(net.unembedding[others_B])
    elif centre:
        total_B -= logits_BV.mean(-1)
        direction_BD -= net.unembedding.mean(0, dtype=jnp.float32)
    input_BD, final_BD, *written = (seen[site] for site in sites)
    slope_BD, ends_B2 = _through_norm(net.final_norm, final_BD, direction_BD, total_B)
    values_BE = np.hstack([_shares(net, input_BD, *written, slope_BD, level), ends_B2])
    names = _names(model.config, level)
    return DirectAttribution(
        tuple(filter(None, names)),
        np.asarray(values_BE)[:, list(map(bool, names))],
        total_B,
        tuple(pieces(targets_B.tolist())),
        None if others_B is None else tuple(pieces(others_B.tolist())),
        centre and versus is None,
    )


def _of_readout(model: Model, ids: list[Tokens], readout: Readout, level: str) -> DirectAttribution:
    config, readout = model.config, readout.fitted(model.config, Task.of_prompts(ids))
    layer, kind = readout.reads or (config.n_layers - 1, "logits")
    if not readout.is_single or kind not in _ENTERED_AT:
        raise InputError(
            f"{readout.site} depends on the stream at several positions, or on its rotation. Read "
            "the stream, q, k, v, an MLP or a neuron at one position, or use `attribute`."
        )
    entry = "resid" if config.parallel and _ENTERED_AT[kind] == "mlp_in" else _ENTERED_AT[kind]
    stream = f"m{layer}.in" if entry == "mlp_in" else f"resid.{layer + (entry == 'out')}"
    sites = [stream, "resid.0", "a*.z", f"m*.{mlp_of(config).units}"]
    sites = [f"{site}@{parse(readout.site).place}" for site in sites]
    seen = forward(model, ids, cache=sites)
    stream_BD, *written = (seen[site] for site in sites)
    total_B, slope_BD = _linearized(model.transformer, layer, stream_BD, readout, kind)
    values_BE = np.asarray(_shares(model.transformer, *written, slope_BD, level))
    names = _names(config, level)[:-2]
    above = {"resid": f"a{layer}.h0", "mlp_in": f"m{layer}", "out": f"a{layer + 1}.h0"}[entry]
    count = next((i for i, name in enumerate(names) if f"{name}.".startswith(f"{above}.")), None)
    values_BE = values_BE[:, :count][:, list(map(bool, names[:count]))]
    values_BE = np.column_stack([values_BE, total_B - values_BE.sum(1)])
    names = [*filter(None, names[:count]), "rest"]
    return DirectAttribution(
        tuple(names), values_BE, np.asarray(total_B), (), None, False, readout.name
    )


@functools.partial(tuning.jit, static_argnames=("readout", "kind"))
def _linearized(
    net: Transformer, layer: int, stream_BD: jax.Array, readout: Readout, kind: str
) -> tuple[jax.Array, jax.Array]:
    """The readout [B], and its gradient at the stream with every norm's divisor held."""
    net = layers.with_steps(net, Rule(divisor=constant))

    def one(x_1D: jax.Array) -> jax.Array:
        edits = {_ENTERED_AT[kind]: lambda _: x_1D}
        if kind in ("mid", "out", "logits"):
            return readout.of_site(net.logits(x_1D) if kind == "logits" else x_1D)
        return readout.of_site(
            reading.read([kind], net.layer(layer), x_1D, Causal(), edits)[2][kind]
        )

    total_B, slope_B1D = jax.vmap(jax.value_and_grad(one))(stream_BD[:, None])
    return total_B, slope_B1D[:, 0]


@jax.jit
def _through_norm(
    norm: layers.Norm, final_BD: jax.Array, direction_BD: jax.Array, total_B: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A direction before the final norm, and the shares of that norm's bias and of any soft cap."""
    slope_BD = jax.grad(lambda x_BD: (norm.share(x_BD, final_BD) * direction_BD).sum())(final_BD)
    bias_B, uncapped_B = ((norm(x) * direction_BD).sum(-1) for x in (0 * final_BD, final_BD))
    return slope_BD, jnp.column_stack([bias_B, total_B - uncapped_B])


def _names(config: Config, level: str) -> list[str]:
    """The name of each column of `_shares`, and then of `_through_norm`.

    It is empty for a term that the model lacks."""
    names, mlp = ["input"], mlp_of(config)
    for layer in range(config.n_layers):
        names += [f"a{layer}.h{head}" for head in range(config.n_heads)]
        names.append(f"a{layer}.bias" if config.out_bias else "")
        if level == "node":
            names.append(f"m{layer}")
        else:
            names += [f"m{layer}.{mlp.letter}{unit}" for unit in range(mlp.sites(1)[mlp.units][0])]
            names.append(f"m{layer}.bias" if config.mlp_bias else "")
    names.append("final_norm.bias" if config.norm == "layer" else "")
    return [*names, "soft_cap" if config.logit_cap else ""]


@functools.partial(tuning.jit, static_argnames="level")
def _shares(
    net: Transformer,
    input_BD: jax.Array,
    z_LBHK: jax.Array,
    units_LBF: jax.Array,
    slope_BD: jax.Array,
    level: str,
) -> jax.Array:
    def effect(added_BD: jax.Array) -> jax.Array:
        return (added_BD * slope_BD).sum(-1, keepdims=True)

    def split(x_BX: jax.Array, out: layers.Linear, out_norm: layers.Norm) -> tuple[jax.Array, ...]:
        """The shares of a projection's inputs, and of its bias. With norms held, it is linear."""
        share = functools.partial(out_norm.share, whole=out(x_BX))
        slopes_BX = jax.grad(lambda x: effect(share(out(x, biased=False))).sum())(x_BX)
        return x_BX * slopes_BX, effect(share(jnp.broadcast_to(out.offset(), input_BD.shape)))

    def step(block: Block, _: None, z_BHK: jax.Array, units_BF: jax.Array) -> tuple:
        z_BX, bias_B1 = split(block.merge(z_BHK), block.out, block.attn_out_norm)
        if net.config.n_experts:  # They are at the stream's width already, and have no bias.
            mlp_BQ = jnp.pad((units_BF * slope_BD[:, None]).sum(-1), ((0, 0), (0, 1)))
        else:
            mlp_BQ = jnp.concatenate(split(units_BF, block.down, block.mlp_out_norm), 1)
        mlp_BQ = mlp_BQ.sum(1, keepdims=True) if level == "node" else mlp_BQ
        return None, jnp.concatenate([block.split(z_BX).sum(-1), bias_B1, mlp_BQ], 1)

    parts_LBQ = net.scan(step, None, z_LBHK, units_LBF)[1]
    return jnp.concatenate([effect(input_BD), *parts_LBQ], 1)
