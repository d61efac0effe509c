"""`forward`: one pass over some texts that reads or changes any site."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.circuited import Circuited
from circuitjax.api.dictionaries import opened, started, tested
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError, check_integer, suggestion
from circuitjax.models import token_text
from circuitjax.models.chat import Chat
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model
from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.parts.config import Config
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.sites import BY_KEY, SHARED, Site, expanded, parse_site
from circuitjax.passes.inside.constraint import Constraint
from circuitjax.passes.inside.edits import (
    Edits,
    Write,
    check_texts_apart,
    padded_edits,
    prompt_edits,
)
from circuitjax.passes.inside.run import Batch, check_memory, run, used_weights, weights_of
from circuitjax.passes.inside.selection import STATIC, Selection, width_for
from circuitjax.passes.planner import Planner
from circuitjax.results.circuit import Circuit
from circuitjax.tasks.batches import Padded
from circuitjax.tasks.prompts import Prompts, encode_prompts
from circuitjax.tasks.suitability import check_task
from circuitjax.tasks.task import Example, Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A site, its bounds [2, B], and the fewest and the most positions between them.
Located = tuple[Site, Any, tuple[int, int]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Activations:
    """What `forward` gives. It is a pytree, and `activations[site]` is a cached site.

    Attributes:
      logits: [texts, vocabulary], at each text's last position.
      ids: Each text's token ids. A traced batch has none.
      sites: The names that were cached.
    """

    logits: jax.Array
    _cached: tuple[jax.Array, ...]
    ids: tuple[Tokens, ...] = dataclasses.field(metadata=STATIC)
    sites: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    _config: Config = dataclasses.field(metadata=STATIC)
    _tokenizer: Tokenizer = dataclasses.field(metadata=STATIC)
    _records: Records = dataclasses.field(metadata=STATIC)
    _spans: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)

    @property
    def tokens(self) -> list[list[str]]:
        """Each text's tokens, as text."""
        return list(map(self._tokenizer.pieces, self.ids))

    @property
    def mask(self) -> np.ndarray:
        """[texts, positions]: True at a token, and False at padding, where a cached site is 0."""
        lengths_B = np.array(list(map(len, self.ids)))
        return np.arange(lengths_B.max()) < lengths_B[:, None]

    def top_tokens(self, n: int = 5) -> list[list[tuple[str, float]]]:
        """For each text, the `n` likeliest next tokens, each as (token, probability)."""
        n = check_integer("n", n, least=1, most=self._config.vocab_size)
        if self.logits.ndim != 2 or isinstance(self.logits, jax.core.Tracer):
            raise InputError("top_tokens reads one finished pass. With jit or vmap, use logits.")
        check_logits(self.logits)
        chances_BC, tokens_BC = jax.device_get(jax.lax.top_k(jax.nn.softmax(self.logits), n))
        return [
            list(zip(self._tokenizer.pieces(tokens_C), chances_C.tolist(), strict=True))
            for tokens_C, chances_C in zip(tokens_BC, chances_BC, strict=True)
        ]

    def plot_attention(self, heads: str | Sequence[str] | None = None, text: int = 0) -> "Figure":
        """A matplotlib figure of cached attention patterns, labelled with their tokens.

        Args:
          heads: Such as `"a9.h9"`, a whole layer `"a9"`, or a list. By default, all cached ones.
          text: Which text to draw, from 0.
        """
        from circuitjax.figures import readings as figures

        ids = self.ids[check_integer("text", text, least=0, most=len(self.ids) - 1)]
        tokens = token_text.in_context(self._tokenizer, ids)
        if heads is None:
            heads = [name for name in self.sites if name.endswith(".pattern")]
        names = []
        for name in _names("heads", heads):
            site = parse_site(self._config, name)
            if site.kind not in ("pattern", "heads", "attn_out") or site.place != ":":
                raise InputError(f"{name} is not a head or a layer of heads, such as a0.h1 or a0.")
            units = range(self._config.n_heads) if site.unit is None else [site.unit]
            names += [f"a{layer}.h{unit}" for layer in site.layers(self._config) for unit in units]
        if not names:
            raise InputError("There is no pattern to draw. Cache one: cache=['a0.h1.pattern'].")
        size = len(tokens)
        patterns = {name: np.asarray(self[f"{name}.pattern"])[text, :size, :size] for name in names}
        return figures.attention(patterns, tokens)

    def __getitem__(self, name: str) -> jax.Array:
        """A cached site, or a layer, a head, a neuron or a position of one."""
        if (several := expanded(self._config, name, self._records)) != [name]:
            return jnp.stack([self[each] for each in several])
        wanted = parse_site(self._config, name, self._records, self._spans)
        sites = [parse_site(self._config, each, self._records, self._spans) for each in self.sites]
        if wanted in sites:
            return self._cached[sites.index(wanted)]
        hint = suggestion(name, self.sites)
        for site, value in zip(sites, self._cached, strict=True):
            has_part = site.layer in (None, wanted.layer) and site.unit in (None, wanted.unit)
            has_place = site.place == wanted.place or (
                site.place == ":" and wanted.is_single and self.ids
            )
            if site.kind == wanted.kind and has_part and has_place:
                part = functools.partial(self._part, name, wanted, site)
                for _ in self.logits.shape[:-2]:  # The axes that `jax.vmap` has added.
                    part = jax.vmap(part)  # type: ignore[assignment]
                return part(value)
            if site.kind == wanted.kind and has_part:
                hint = " Only a single position can be read out, and only of a site with no @."
        raise InputError(
            f"{name} was not cached. Add it to cache, which was {list(self.sites)!r:.200}.{hint}"
        )

    def _part(self, name: str, wanted: Site, site: Site, value: jax.Array) -> jax.Array:
        x_LB = value if site.layer is None else value[None]
        if site.layer != wanted.layer:
            x_LB = x_LB[wanted.layer][None]
        has_heads_first = site.kind in BY_KEY and site.unit is None
        if site.unit is None and wanted.unit is not None:
            x_LB = jnp.take(x_LB, wanted.unit, axis=2 if site.is_single or has_heads_first else 3)
        if site.place != wanted.place:
            x_LB = x_LB.swapaxes(2, 3) if has_heads_first and wanted.unit is None else x_LB
            at_B = wanted.bounds(name, list(map(len, self.ids)))[0]
            x_LB = x_LB[:, np.arange(len(at_B)), at_B]
        return x_LB if wanted.layer is None else x_LB[0]

    def __iter__(self) -> Any:
        return iter(self.sites)

    def __repr__(self) -> str:
        shapes = {name: value.shape for name, value in zip(self.sites, self._cached, strict=True)}
        return f"Activations(logits={self.logits.shape}, cached={shapes})"


@accepts
def forward(
    model: ModelSource,
    texts: Prompts | Task | Padded,
    *,
    cache: str | Iterable[str] | None = None,
    edit: Edits | None = None,
    circuit: Circuit | None = None,
    ablation: Any = None,
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
    dictionary: load.Sources | None = None,
    freeze_attention: bool = False,
    constrained_layers: range | None = None,
    accept: Accept = (),
) -> Activations:
    """Runs the model on one batch of texts, and reads or changes any of its sites.

    It is a pure function, so `jax.grad`, `jax.vmap` and `jax.jit` work through an edit. Another
    number in an edit, or another layer, head, neuron or position, compiles nothing new.

    Args:
      model: What `load_model` takes or returns.
      texts: A text, a list of token ids, or a sequence of either. They may differ in length. A
        `Task` stands for its clean prompts. With it, or with a side of one of its `batches`, a site
        may be at a span, as in `resid.5@subject`.
      cache: Sites to keep, as they are after any edit: the stream `resid.8` or `resid.final`; a
        head's output `a9.h9`, or its `a9.h9.q`, `.k`, `.v`, `.pattern` or `.z`; `a9`, `m9`, a
        neuron `m9.n3026`, or `logits`. `*` is every layer, head or neuron. `@4`, `@-1` or `@2:5` at
        the end chooses positions. Shorter texts are padded with zeros on the right.
      edit: For some sites, a function from the activation [texts, ...] to its replacement, or the
        replacement itself. Padding never changes its result: each text gets its row of the
        result for the batch cut to its own length. Combining texts of different lengths is refused.
      circuit: Only this circuit's parts are kept. An edit is then built in, as for `attribute`.
      ablation: What replaces the other parts: `zero` by default, or a `Survey` or its folder.
      bos: "auto" starts a text as the tokenizer does; or "always", "never".
      chat: Whether each text is a user's message or a list of messages, to be put in the model's
        chat template. It may also be the messages that come before each text.
      prefill: With `chat`, the start of the model's answer.
      dictionary: As in `attribute`. It adds sites: a feature `m3.f120`, all of them `m3.f*`, and
        the error `m3.error`. The output changes only if one of those is edited. With transcoders
        and bos="auto", a text starts with a special token, as in `explain`.
      freeze_attention: Whether attention patterns keep their values from a run with no edit.
      constrained_layers: With transcoders, the layers that edits of features write to. Patterns and
        those layers' MLPs keep their unedited values. With every layer, so do the norms' divisors.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    >>> seen = forward("openai-community/gpt2", "One, two, three,", cache=["a9.h9.pattern"])
    >>> seen.top_tokens(1)[0][0][0], seen["a9.h9.pattern"].shape
    (' four', (1, 6, 6))
    """
    model = as_model(model)
    config, names = model.config, _names("cache", cache)
    if circuit is not None and isinstance(texts, Padded):
        raise InputError("With a circuit, give the task itself in place of one of its batches.")
    given = texts if isinstance(texts, Padded) else None
    if isinstance(texts, Task):
        check_task(texts, model)
        alone = tuple(map(_unanswered, texts.examples))
        prompts = dataclasses.replace(texts, examples=alone, held_out=())
        given = next(prompts.batches(len(alone))).clean
    if given:
        ids = _ids_of(given)
    else:
        ids = encode_prompts(model, cast(Prompts, texts), bos=bos, chat=chat, prefill=prefill)
    dictionaries = tested(model, opened(model, dictionary), ids)
    ids = ids if given else started(model, ids, dictionaries, bos)
    prompts = texts if isinstance(texts, Task) else Task.of_prompts(ids)
    records = load.features_of(model, dictionaries).dictionaries
    spans = tuple(given.spans) if given else ()
    names = tuple(each for name in names for each in expanded(config, name, records))
    sites = [(name, parse_site(config, name, records, spans)) for name in names]
    if circuit is not None and constrained_layers is not None:
        raise InputError("constrained_layers cannot be used with a circuit.")
    circuited = Circuited.of(model, prompts, circuit, ablation, edit, dictionaries)
    if freeze_attention and constrained_layers is None:
        edit = with_patterns(model, given or ids, edit, circuit)
    edit = None if circuited else edit
    if given:
        batch, reads = Batch(given.tokens, given.ends), [given.located(*each) for each in sites]
        writes, longest = padded_edits(config, edit, given, records), given.tokens.shape[1]
    else:
        batch, lengths = Batch.of(ids, config, packs=constrained_layers is None), [*map(len, ids)]
        reads = [located(site, site.bounds(name, lengths)) for name, site in sites]
        writes, longest = prompt_edits(config, edit, lengths, records=records), max(lengths)
    logits_BV, cached = read_sites(
        model, batch, longest, reads, writes, dictionaries, circuited, constrained_layers
    )
    return Activations(
        logits_BV, cached, tuple(ids), names, config, model.tokenizer, records, spans
    )


def with_patterns(
    model: Model, prompts: Sequence[Tokens] | Padded, edit: Edits | None, circuit: Circuit | None
) -> Edits | None:
    """The edits, after one that holds the prompts' attention patterns at their unedited values."""
    if circuit is not None:
        raise InputError("freeze_attention cannot be used with a circuit.")
    name = "a*.pattern@prompt"
    held = forward(model, prompts, cache=name, accept="padding")[name]  # The ids are checked.
    return {name: held, **edit} if isinstance(edit, Mapping) else edit


def located(site: Site, bounds_2B: np.ndarray) -> Located:
    """A site between some bounds."""
    counts_B = bounds_2B[1] - bounds_2B[0]
    return site, bounds_2B, (int(counts_B.min()), int(counts_B.max()))


def read_sites(
    model: Model,
    batch: Batch,
    longest: int,
    sites: Sequence[Located],
    writes: list[Write],
    dictionaries: Sequence[load.Dictionary],
    circuited: Circuited | None = None,
    constrained_layers: range | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Each text's last logits, and each site between its bounds. No text is over `longest`."""
    config, net, ablation = model.config, weights_of(model), None
    if circuited:
        net, ablation, batch = circuited.net, circuited.ablation, circuited.batch()[0]
    (n_texts, length), reads, shapes, cuts = batch.tokens.shape, [], [], []
    has_copies = circuited and circuited.has_edges and config.n_kv_heads < config.n_heads
    for site, bounds_2B, (_, count) in sites:
        if has_copies and site.kind in SHARED:
            raise InputError(
                "Under edges, each query head has keys and values of its own. Cache those, as in "
                "a9.h4.k."
            )
        reads.append(read := Selection.of(config, site, bounds_2B, width_for(count)))
        layers = (read.n_layers,) * (site.layer is None)
        wide = n_texts, read.width, *site.token_shape(config, length)
        shapes.append(layers + read.shown_shape(wide))
        own = n_texts, count, *site.token_shape(config, longest)
        cuts.append(layers + read.shown_shape(own))
    kinds = [each.kind for each in reads + [write.where for write in writes]]
    records = load.features_of(model, dictionaries).dictionaries
    check_memory(Planner(model, records), n_texts, longest, kinds, shapes, ablation)
    used = used_weights(model, dictionaries, kinds, writes)
    constraint = None
    if constrained_layers is not None:
        edited = [write.where.kind for write in writes]
        constraint = Constraint.of(constrained_layers, load.transcoders_in(dictionaries), edited)
    logits_BV, cached, _ = run(net, batch, writes, reads, shapes, used, (), ablation, constraint)
    check_texts_apart(writes, (logits_BV, cached))
    return logits_BV, tuple(map(_cut, cached, cuts))


def _unanswered(example: Example) -> Example:
    """The clean prompt alone."""
    return Example(example.clean, example.clean, (), (), spans=example.spans)


def _ids_of(prompts: Padded) -> list[Tokens]:
    if isinstance(prompts.tokens, jax.core.Tracer):
        return []
    rows, ends = np.asarray(prompts.tokens).tolist(), np.asarray(prompts.ends)
    return [tuple(row[:end]) for row, end in zip(rows, ends, strict=True)]


def _cut(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The corner of that shape. NumPy cuts it, as JAX would compile a kernel for each length."""
    corner = tuple(map(slice, shape))
    if x.shape == shape or isinstance(x, jax.core.Tracer):
        return x[corner]
    return jax.device_put(np.asarray(x)[corner], x.sharding if x.committed else None)


def check_logits(logits: jax.Array | np.ndarray) -> None:
    """Refuses logits [..., V] that give no distribution."""
    if not np.isfinite(np.max(np.asarray(logits), axis=-1)).all():
        raise InputError("The logits are NaN or infinite. Check any edit.")


def _names(argument: str, names: str | Iterable[str] | None) -> tuple[str, ...]:
    if names is None or isinstance(names, str):
        return () if names is None else (names,)
    if not isinstance(names, Iterable):
        raise InputError(f"{argument} is {names!r:.60}; give a list of names, such as ['a0.h1'].")
    return tuple(names)
