"""What attention and the MLP declare: their weights, their sites and what they cost.

Shapes of weights and sites, counts of arithmetic and plans of memory all follow from these.
"""

import abc
import dataclasses
import math
from typing import ClassVar

from circuitjax.errors import InputError
from circuitjax.parts.config import Config

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Sublayer(abc.ABC):
    """One half of a layer. Its sizes are counts of numbers, for one token in one layer."""

    config: Config

    @property
    @abc.abstractmethod
    def weights(self) -> Shapes:
        """The shape of each of its weights."""

    @abc.abstractmethod
    def sites(self, n_keys: int) -> Shapes:
        """Its sites in the order in which it computes them, where a token sees `n_keys` tokens."""

    @abc.abstractmethod
    def work(self, n_keys: int) -> int:
        """The size of its widest activation."""

    @abc.abstractmethod
    def kept(self, runs: int) -> tuple[int, int]:
        """What a backward pass keeps of that many runs: narrow numbers, and float32 ones."""

    @property
    def past(self) -> int:
        """What later tokens need of this one."""
        return 0

    @property
    def batch_factor(self) -> int:
        """How many times the usual tokens a batch needs, so that its products have enough rows."""
        return 1

    @property
    def flops(self) -> float:
        """The arithmetic of its weight products."""
        return 2.0 * sum(math.prod(shape) for shape in self.weights.values() if len(shape) == 2)


class Attention(Sublayer):
    """Softmax attention. Consecutive query heads may share a kv head."""

    @property
    def weights(self) -> Shapes:
        config, (d_q, d_kv) = self.config, self._widths
        shapes = _linear("q", config.d_model, d_q, config.qkv_bias)
        shapes |= _linear("k", config.d_model, d_kv, config.qkv_bias)
        shapes |= _linear("v", config.d_model, d_kv, config.qkv_bias)
        shapes |= _linear("out", d_q, config.d_model, config.out_bias)
        if config.qk_norm:
            each = config.qk_norm == "head"
            shapes["q_norm.weight"] = (config.d_head if each else d_q,)
            shapes["k_norm.weight"] = (config.d_head if each else d_kv,)
        return shapes

    def sites(self, n_keys: int) -> Shapes:
        config = self.config
        heads, kv_heads = (config.n_heads, config.d_head), (config.n_kv_heads, config.d_head)
        return {
            "q": heads,  # Before any norm and rotation.
            "k": kv_heads,  # Likewise.
            "v": kv_heads,
            "pattern": (config.n_heads, n_keys),  # The attention probabilities.
            "z": heads,  # The attention-weighted values.
            "heads": (config.n_heads, config.d_model),  # Each head's output.
            "attn": (config.d_model,),  # The heads' sum and the bias, before any output norm.
            "attn_out": (config.d_model,),  # What it adds to the stream.
        }

    def work(self, n_keys: int) -> int:
        return self.config.n_heads * n_keys

    def kept(self, runs: int) -> tuple[int, int]:
        d_q, d_kv = self._widths
        return runs * d_kv, runs * (d_q + d_kv + self.config.d_model)

    @property
    def past(self) -> int:
        return 2 * self._widths[1]

    @property
    def _widths(self) -> tuple[int, int]:
        return self.config.n_heads * self.config.d_head, self.config.n_kv_heads * self.config.d_head


class Mlp(Sublayer):
    """A dense MLP, gated or not.

    Attributes:
      units: The site whose slices are the MLP's own parts.
      firing: The site that has one number for each of those, which is above 0 where it fires.
      letter: What stands before a part's number, as in `m3.n10`.
    """

    units: ClassVar = "neurons"
    firing: ClassVar = "neurons"
    letter: ClassVar = "n"

    @property
    def weights(self) -> Shapes:
        config = self.config
        shapes = _linear("up", config.d_model, config.d_mlp, config.mlp_bias)
        shapes |= _linear("down", config.d_mlp, config.d_model, config.mlp_bias)
        if config.gated:
            shapes |= _linear("gate", config.d_model, config.d_mlp, config.mlp_bias)
        return shapes

    def sites(self, n_keys: int) -> Shapes:
        return {
            "mlp_in": (self.config.d_model,),  # The stream as it reads it, before its norm.
            "neurons": (self.config.d_mlp,),  # The input of its last projection.
            "mlp": (self.config.d_model,),  # What it adds to the stream.
        }

    def work(self, n_keys: int) -> int:
        return self.config.d_mlp

    def kept(self, runs: int) -> tuple[int, int]:
        return self.config.d_mlp * (1 + runs * self.config.gated), runs * self.config.d_model


class Mixture(Mlp):
    """Gated MLPs, its experts, of which a router chooses a few for each token."""

    units, firing, letter = "experts", "gates", "e"

    @property
    def weights(self) -> Shapes:
        count = self.config.n_experts
        shapes = {name: (count, *shape) for name, shape in super().weights.items()}
        return shapes | {"router.weight": (self.config.d_model, count)}

    def sites(self, n_keys: int) -> Shapes:
        count, d_model = self.config.n_experts, self.config.d_model
        return {
            "mlp_in": (d_model,),
            "router": (count,),  # The router's logits.
            "gates": (count,),  # The weight of each expert, which is 0 unless it is chosen.
            "experts": (count, d_model),  # Each expert's output times its gate.
            "mlp": (d_model,),
        }

    def work(self, n_keys: int) -> int:
        """A pass that reads or edits the experts, or edits the gates, has room for all of them."""
        return self.config.n_experts * max(self.config.d_model, self.config.d_mlp)

    def kept(self, runs: int) -> tuple[int, int]:
        (hidden, stream), config = super().kept(runs), self.config
        return config.n_chosen * hidden, (1 + config.n_chosen) * stream + runs * config.n_experts

    @property
    def batch_factor(self) -> int:
        return min(4, self.config.n_experts // self.config.n_chosen)

    @property
    def flops(self) -> float:
        return super().flops + self.config.n_chosen * Mlp(self.config).flops


def mlp_of(config: Config) -> Mlp:
    """The second half of each of a model's layers."""
    return (Mixture if config.n_experts else Mlp)(config)


def sublayers(config: Config) -> tuple[Sublayer, Sublayer]:
    """The two halves of each of a model's layers."""
    return Attention(config), mlp_of(config)


def require_mlp(kind: type[Mlp], n_experts: int, what: str) -> None:
    """Refuses `what`, which has a meaning only for one kind of MLP, on a model with the other."""
    if kind is Mixture and not n_experts:
        raise InputError(f"{what} needs a mixture of experts, and this model's MLPs are dense.")
    if kind is Mlp and n_experts:
        raise InputError(
            f"{what} needs dense MLPs, and this model is a mixture of experts. Study its nodes, "
            "its edges or its experts, such as m3.e17."
        )


def layer_sites(config: Config, n_keys: int = 1) -> Shapes:
    """A layer's sites in order: its halves' own, and the stream before, between and after them."""
    first, second = (each.sites(n_keys) for each in sublayers(config))
    stream = (config.d_model,)
    return {"resid": stream, **first, "mid": stream, **second, "out": stream}


def _linear(name: str, d_in: int, d_out: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (d_in, d_out)} | ({f"{name}.bias": (d_out,)} if bias else {})
