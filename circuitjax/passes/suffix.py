"""The forward pass over a batch's suffixes, after its shared prefix has run once."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.block import HIDDEN, Block, Function, Qkv, Sites
from circuitjax.models.rules import Rule, recorder
from circuitjax.models.transformer import Transformer
from circuitjax.parts.sites import AT_EVERY_KEY
from circuitjax.passes import reading, tree
from circuitjax.passes.edits import Edit
from circuitjax.passes.pairs import PairBatch
from circuitjax.tasks.metrics import RIGHT, WRONG

# Sets of edits by site. Those at one site are applied in order.
Edits = Sequence[Mapping[str, Edit]]

_RECORDED_NARROW = ("v", "z")
# The sites, and the norms with steps, that the last layer computes beyond the answer positions.
_AT_EVERY_POSITION = (*AT_EVERY_KEY, "k_rot", "attn_in_norm", "k_norm")
_KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(layers.KEPT)


class Result(NamedTuple):
    """What one run gives.

    A layer that runs only at the answer positions records zeros at the others. Where a metric reads
    a layer's site, the layers above that one record only zeros.
    """

    final: jax.Array  # [B, A, D]: the last stream at the answers, or the site that a metric reads.
    sites: Sites  # [L, B, T, ...], where v and z are in the model's `activation_dtype`.


@dataclasses.dataclass(frozen=True)
class SuffixPass:
    """A batch with its prefix already run. Made and used inside one compiled function.

    It is the `Attention` of its own layers.

    Attributes:
      trims: Whether the last layer computes only the answer positions, which makes it a second
        layer to compile. It always does so where a metric reads one of its sites.
      answers_only: Whether this is the pass of such a layer.
    """

    net: Transformer
    batch: PairBatch
    past: tree.KeysAndValues | None
    trims: bool = False
    answers_only: bool = False

    @classmethod
    def after_prefix(cls, net: Transformer, batch: PairBatch, trims: bool = False) -> "SuffixPass":
        """Runs the prefix, if the batch has one."""
        has_prefix = batch.prefix.rows.shape[1] > 0
        past = tree.keys_and_values(net, batch.prefix) if has_prefix else None
        return cls(net, batch, past, trims)

    @property
    def positions(self) -> jax.Array:
        """[B, T]."""
        return self.batch.positions

    @property
    def tokens(self) -> jax.Array:
        return self.batch.clean

    def embed(self, tokens_BT: jax.Array) -> jax.Array:
        """The stream before the first layer."""
        return self.net.embed(tokens_BT, self.positions)

    def __call__(
        self, resid_BTD: jax.Array, record: Collection[str] = (), edits: Edits = ()
    ) -> Result:
        """The run from this stream."""

        def layer(run: SuffixPass, block: Block, resid_BTD: jax.Array, edits: Edits) -> tuple:
            return run._layer(block, resid_BTD, record, edits, {})

        return Result(*self._through_layers(layer, resid_BTD, edits))

    def beside_corrupted(
        self, resid_BTD: jax.Array, rule: Rule, record: Collection[str], edits: Edits
    ) -> tuple[Result, Result]:
        """The run from this stream and the corrupted run, layer by layer.

        The rule and the edits see the corrupted run at each position's partner, and its sites are
        recorded there too.
        """
        if self.batch.twins is not None:
            return self._among_twins(resid_BTD, rule, record, edits)
        edited = {site for each in edits for site in each}

        def layer(run: SuffixPass, block: Block, streams: tuple, edits: Edits) -> tuple:
            seen: dict[str, tuple[jax.Array, ...]] = {}
            recording = layers.with_steps(block, recorder(seen))
            other_D, other = run.corrupted.run(
                recording, streams[1], {}, {*record, *edited, *"qkv"}
            )
            other = {site: run._aligned(site, x) for site, x in other.items()}
            # A pattern has no partners, so attention's steps are taken again from q, k and v.
            for name in [name for name in seen if not name.startswith("attention.")]:
                seen[name] = tuple(run._aligned(name.partition(".")[0], x) for x in seen[name])
            q, k, v = (_per_head(block, s, other[s]) if s in edited else other[s] for s in "qkv")
            run.attend(recording, (q, k, v))
            ruled = layers.with_steps(block, rule.against(seen, block.activation_dtype))
            own_D, own = run._layer(ruled, streams[0], record, edits, other)
            return (own_D, other_D), (own, run._stored(block, {s: other[s] for s in record}))

        streams = resid_BTD, self.embed(self.batch.corrupted)
        clean, corrupted = map(Result, *self._through_layers(layer, streams, edits))
        return clean, corrupted

    def _among_twins(
        self, resid_BTD: jax.Array, rule: Rule, record: Collection[str], edits: Edits
    ) -> tuple[Result, Result]:
        """The same from one run, in which each row's corrupted run is another row."""
        twins_B = self.batch.twins

        def layer(run: SuffixPass, block: Block, resid_BTD: jax.Array, edits: Edits) -> tuple:
            ruled = layers.with_steps(block, rule.among(twins_B, block.activation_dtype))
            functions = run._functions(block, edits, lambda _, value: value[twins_B])
            resid_BTD, own = run.run(ruled, resid_BTD, functions, record)
            other = {site: x_B[twins_B] for site, x_B in own.items()}
            return resid_BTD, (run._stored(block, own), run._stored(block, other))

        final_BAD, (own, other) = self._through_layers(layer, resid_BTD, edits)
        return Result(final_BAD, own), Result(final_BAD[twins_B], other)

    @property
    def corrupted(self) -> "SuffixPass":
        """The pass of the corrupted suffixes, whose answers may be at other positions."""
        batch = self.batch._replace(clean=self.batch.corrupted)
        if (alignment := batch.alignment) is not None:
            batch = batch._replace(read_at=alignment.read_at, places=alignment.places)
        return dataclasses.replace(self, batch=batch)

    def run_corrupted(self, record: Collection[str]) -> Result:
        """The corrupted run, with its sites at each clean position's partner."""
        final_BAD, sites = self.corrupted(self.embed(self.batch.corrupted), record)
        return Result(final_BAD, jax.tree.map(jax.vmap(self.at_partners), sites))

    def at_partners(self, x_BT: jax.Array) -> jax.Array:
        """A corrupted run's [B, T, ...], at the partner of each clean position."""
        alignment = self.batch.alignment
        return x_BT if alignment is None else jax.vmap(tree.take)(x_BT, alignment.partners)

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return self.at_answers(resid_D) if self.answers_only else resid_D

    def attend(self, block: Block, raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        return block.attend(*self.finished(block, raw), edit_pattern)

    def finished(self, block: Block, raw: Qkv) -> tuple[Qkv, jax.Array, jax.Array]:
        """q, k and v as attention multiplies them, and the positions of the queries and keys."""
        (q, k, v), at_BT = raw, self.positions
        marked_BT = at_BT | self.tokens & (RIGHT | WRONG)
        k, v, key_at = self._with_past(block, block.keys(k, at_BT), v, marked_BT)
        return (block.queries(q, self.query_rows(at_BT)), k, v), self.query_rows(marked_BT), key_at

    def run(self, block: Block, resid_BTD: jax.Array, *rest: Any, **options: Any) -> tuple:
        """`Block.run`, except that the last layer gives what a metric reads."""
        if self.answers_only and self.net.top:
            return self.read(self.net.top.site, block, resid_BTD, *rest, **options)
        return block.run(resid_BTD, self, *rest, **options)

    def read(
        self, kind: str, block: Block, resid_BTD: jax.Array, *rest: Any, **options: Any
    ) -> tuple:
        """One site at the answers [B, A, X], and what `Block.run` records."""
        _, recorded, found = reading.read([kind], block, resid_BTD, self, *rest, **options)
        is_picked = self._is_at_answers(kind.removeprefix("head_"))
        x_BA = found[kind] if is_picked else self.at_answers(found[kind])
        return layers.widen(jax.lax.collapse(x_BA, 2)), recorded

    def at_answers(self, x_BT: jax.Array) -> jax.Array:
        """[B, T, ...] to [B, A, ...]."""
        return jax.vmap(tree.take)(x_BT, self.batch.read_at)

    def spread(self, x_BA: jax.Array) -> jax.Array:
        """[B, A, ...] to [B, T, ...], with zeros at the other positions."""
        here_BAT = self.batch.read_at[..., None] == jnp.arange(self.batch.clean.shape[1])
        here_BAT &= self.batch.targets.valid[..., None]
        here_BAT = here_BAT.reshape(*here_BAT.shape, *[1] * (x_BA.ndim - 2))
        return jnp.where(here_BAT, x_BA[:, :, None], 0).sum(1)

    def _through_layers(self, layer: Callable[..., tuple], streams: Any, edits: Edits) -> tuple:
        """Scans `layer(pass, block, streams, edits)`, which gives new streams and what to stack."""
        last, n_layers = self.net.last_layer, self.net.config.n_layers

        @functools.partial(jax.checkpoint, policy=_KEEP_NAMED, prevent_cse=False)
        def step(streams: Any, inputs: tuple[jax.Array, Edits]) -> tuple:
            block = self.net.layer(inputs[0])
            if self.batch.unpadded:
                block = self.batch.unpadded.around_products(block)
            return layer(self, block, streams, inputs[1])

        if not (self.trims or self.net.top):
            streams, found = jax.lax.scan(step, streams, (jnp.arange(n_layers), edits))
            runs = (self, self.corrupted) if isinstance(streams, tuple) else self
            return jax.tree.map(SuffixPass.at_answers, runs, streams), found
        lower_edits = jax.tree.map(lambda x_L: x_L[:last], edits)
        streams, lower = jax.lax.scan(step, streams, (jnp.arange(last), lower_edits))
        top_edits = jax.tree.map(lambda x_L: x_L[last], edits)
        at_answers = dataclasses.replace(self, answers_only=True)
        streams, top = layer(at_answers, self.net.layer(last), streams, top_edits)

        def stack(x_L: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.concatenate(
                [x_L, x[None], jnp.zeros((n_layers - 1 - last, *x.shape), x.dtype)]
            )

        return streams, jax.tree.map(stack, lower, top)

    def _layer(
        self,
        block: Block,
        resid_BTD: jax.Array,
        record: Collection[str],
        edits: Edits,
        other: Sites,
    ) -> tuple[jax.Array, Sites]:
        functions = self._functions(block, edits, lambda site, _: other.get(site))
        resid_BTD, sites = self.run(block, resid_BTD, functions, record)
        return resid_BTD, self._stored(block, sites)

    def _functions(self, block: Block, edits: Edits, other: Callable) -> dict[str, Function]:
        """Each site's edits as one function. `other(site, value)` is its corrupted value."""

        def apply(site: str, value: jax.Array) -> jax.Array:
            corrupted = other(site, value := _per_head(block, site, value))
            for edit in (each[site] for each in edits if site in each):
                edit = edit.at(self.at_answers) if self._is_at_answers(site) else edit
                value = edit(value, corrupted)
            return value

        return {site: functools.partial(apply, site) for each in edits for site in each}

    def _is_at_answers(self, site: str) -> bool:
        return self.answers_only and site not in _AT_EVERY_POSITION

    def _aligned(self, site: str, x_BT: jax.Array) -> jax.Array:
        """A corrupted site at the clean positions. The two runs' answers are partners already."""
        return x_BT if self._is_at_answers(site) else self.at_partners(x_BT)

    def _stored(self, block: Block, sites: Sites) -> Sites:
        def stored(site: str, value: jax.Array) -> jax.Array:
            value = value.astype(block.activation_dtype) if site in _RECORDED_NARROW else value
            return self.spread(value) if self._is_at_answers(site) else value

        return {site: stored(site, value) for site, value in sites.items()}

    def _with_past(
        self, block: Block, k_BTGK: jax.Array, v_BTGK: jax.Array, key_at_BT: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Keys, values and their positions, with the prefix's in front."""
        if self.past is None:
            return k_BTGK, v_BTGK, key_at_BT
        prefix = self.batch.prefix

        def join(past_LNGK: jax.Array, own_BTGK: jax.Array) -> jax.Array:
            past_BUGK = tree.take(past_LNGK[block.index[...]], prefix.rows)
            copies = own_BTGK.shape[2] // past_BUGK.shape[2]
            past_BUGK = jnp.repeat(past_BUGK, copies, axis=2)
            return jnp.concatenate([past_BUGK, own_BTGK.astype(past_BUGK.dtype)], axis=1)

        past_at_U = jnp.arange(prefix.rows.shape[1])
        past_at_BU = jnp.where(past_at_U < prefix.lengths[:, None], past_at_U, HIDDEN)
        key_at = jnp.concatenate([past_at_BU, key_at_BT], axis=1)
        return join(self.past.keys, k_BTGK), join(self.past.values, v_BTGK), key_at


def _per_head(block: Block, site: str, value: jax.Array) -> jax.Array:
    """Each query head reads edited keys and values through an edge of its own."""
    return block.ungroup(value) if site in ("k", "v") else value
