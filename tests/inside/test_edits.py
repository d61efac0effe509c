"""Edits under JAX's transformations, in sweeps, and on texts of different lengths."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax import InputError, forward, generate
from circuitjax.hardware import tuning
from circuitjax.passes.inside.edits import prompt_edits, step_edits
from circuitjax.passes.inside.traced import Traced
from tests import tiny

TEXTS = [[5, 9, 200, 31, 7], [17, 3, 99], [8, 1, 4]]
DIRECTION = np.linspace(-1, 1, 16, dtype=np.float32)
STRENGTH = 1.0


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.fixture(autouse=True)
def every_kernel_is_kept(monkeypatch):
    """Earlier tests count toward the limit, and so could have a kernel dropped during this one."""
    monkeypatch.setattr(tuning, "MOST_KERNELS", np.inf)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_sweep_compiles_once_and_is_never_stale(model):
    def cached(layer, neuron, place, strength):
        name = f"m{layer}.n{neuron}@{place}"
        edit = {name: lambda x: strength * x + jax.nn.relu(x)}
        return np.asarray(forward(model, TEXTS, cache=name, edit=edit)[name])

    plain = np.asarray(forward(model, TEXTS, cache="m*.neurons")["m*.neurons"])
    with compilations() as events:
        for case in (0, 3, 0, 0.5), (0, 3, 0, -2), (1, 5, 2, 0.0), (1, 0, 1, np.float64(3)):
            x = plain[case[0], :, case[2], case[1]]
            np.testing.assert_allclose(cached(*case), case[3] * x + np.maximum(x, 0), atol=1e-5)
    assert len(events) <= 3  # The embedding, one layer and the logits.


def test_many_edits_apply_in_their_order(model):
    edit = {f"m1.n{n}@{n % 3}": lambda x, n=n: x + n for n in range(24)}
    edit |= {"m1.neurons": lambda x: 2 * x, "m1.n0@-3:": 7, "m1.n1@2": lambda x: x + 1}
    texts, names = TEXTS[1:], [f"m1.n{n}" for n in range(24)]
    expected = np.array(forward(model, texts, cache="m1.neurons")["m1.neurons"])
    expected[:, np.arange(24) % 3, np.arange(24)] += np.arange(24)
    expected *= 2
    expected[:, :, 0] = 7
    expected[:, 2, 1] += 1
    seen = forward(model, texts, cache=names, edit=edit)
    np.testing.assert_allclose(np.stack([seen[name] for name in names], -1), expected, atol=1e-5)


def test_a_sweep_of_generate_compiles_once(model):
    def steered(strength):
        edit = {"resid.1@-1:": lambda x: x + strength * DIRECTION}
        return generate(model, TEXTS, 3, edit=edit, return_ids=True, temperature=strength)

    first = steered(0.01)
    with compilations() as events:
        assert steered(30.0) != first
    assert not events


def test_what_a_function_reads_is_read_afresh(monkeypatch):
    table, like = np.ones(3, np.float32), jax.ShapeDtypeStruct((3,), jnp.float32)
    call, x = jax.jit(lambda traced, x: traced(x)), np.full(3, 2, np.float32)

    def same_function(x):
        return STRENGTH * x * table

    def with_rule(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda tangent, *_: slope * tangent)
        return function

    for value in 2.0, 3.0:
        monkeypatch.setitem(globals(), "STRENGTH", value)
        table[:] = value
        for function, expected in (
            (same_function, 2 * value * value),
            (lambda x, v=value: x ** int(v), 2**value),
            (jax.jit(lambda x, v=value: x * v), 2 * value),
            (lambda x, v=value: jax.lax.cond(x[0] > 0, lambda: x + v, lambda: x), 2 + value),
        ):
            assert call(Traced.of(function, like), x).tolist() == [expected] * 3
        traced = Traced.of(with_rule(value), like)
        assert jax.grad(lambda x, t=traced: call(t, x).sum())(x).tolist() == [value] * 3


def test_grad_vmap_and_jit(model):
    def run(strength, net=model.transformer):
        edit = {"a0.h1": lambda x: strength * x}
        own = dataclasses.replace(model, transformer=net)
        return forward(own, TEXTS, cache="m*", edit=edit)

    strengths = np.array([0.98, 1.0, 1.02], np.float32)
    each, mapped = list(map(run, strengths)), jax.jit(jax.vmap(run))(strengths)
    np.testing.assert_allclose(mapped.logits, [one.logits for one in each], atol=1e-5)
    np.testing.assert_allclose(mapped["m1@-1"], [one["m1@-1"] for one in each], atol=1e-5)
    slope = jax.jit(jax.grad(lambda s, net: run(s, net).logits[:, 7].sum()))(1.0, model.transformer)
    difference = (each[2].logits - each[0].logits)[:, 7].sum() / 0.04
    assert abs(difference) > 0.01
    np.testing.assert_allclose(slope, difference, rtol=5e-3)


@pytest.mark.parametrize(
    ("site", "function"),
    [
        ("m0.n*@1:", lambda x: x.at[:, -1].set(0)),
        ("a0.pattern", lambda x: jnp.full_like(x, 1 / x.shape[-1])),
        ("resid.1", lambda x: x / x.shape[1] + np.arange(x.shape[1])[:, None] * DIRECTION),
    ],
)
def test_padding_never_changes_an_edit(model, site, function):
    together = forward(model, TEXTS, edit={site: function}).logits
    alone = [forward(model, text, edit={site: function}).logits[0] for text in TEXTS]
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "is_whole"),
    [
        (0.5, True),
        (lambda x: 3 * jax.nn.relu(x) + DIRECTION, True),
        (lambda x: jnp.where(x > 0.5, x, 0) - (x @ DIRECTION)[..., None] * DIRECTION, True),
        (lambda x: x * jnp.arange(len(x))[:, None, None], True),
        (lambda x: x.at[0].set(0), False),
        (lambda x: x.at[1].set(2 * x[1]), False),
        (lambda x: (x.reshape(-1, 16) @ np.outer(DIRECTION, DIRECTION)).reshape(x.shape), False),
        (lambda x: x * jnp.einsum("d,btd->bt", DIRECTION, x)[..., None], False),
        (lambda x: x / x.shape[1], False),
        (lambda x: x ** x.shape[1], False),
        (jax.jit(lambda x: x / x.shape[1]), False),
        (lambda x: x * jnp.linspace(0, 1, x.shape[1])[:, None], False),
        (lambda x: x * np.arange(x.shape[1])[:, None], False),
        (lambda x: x * jnp.ones(x.shape).sum(1, keepdims=True), False),
        (lambda x: x if x.shape[1] > 3 else -x, False),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), False),
    ],
)
def test_each_text_is_edited_as_in_a_batch_of_its_length(model, function, is_whole):
    lengths, x = [5, 3, 1, 3], np.random.default_rng(0).random((4, 5, 16), np.float32)
    (write,) = prompt_edits(model.config, {"resid.1": function}, lengths)
    assert isinstance(write.function, Traced) == is_whole
    found = write(jnp.asarray(x), np.zeros(4, np.int32))
    for text, n in enumerate(lengths):
        expected = function(jnp.asarray(x[:, :n]))[text] if callable(function) else function
        np.testing.assert_allclose(found[text, :n], expected, atol=1e-5)


def test_an_edit_for_each_length_sweeps_and_differentiates(model):
    def logit(strength):
        edit = {"resid.1": lambda x: x.at[1].add(strength * DIRECTION / x.shape[1])}
        return forward(model, TEXTS, edit=edit).logits[:, 7]

    low = np.asarray(logit(0.98))
    with compilations() as events:
        high = np.asarray(logit(1.02))
    assert not events and (high != low).tolist() == [False, True, False]
    np.testing.assert_allclose(jax.jit(jax.jacrev(logit))(1.0), (high - low) / 0.04, rtol=1e-2)


@pytest.mark.parametrize(
    "function", [lambda x: x - x.mean(), lambda x: x[::-1], lambda x: x * (x.max(0) > 0.5)]
)
def test_combining_texts_that_would_meet_padding_is_refused(model, function):
    with pytest.raises(InputError, match="combines texts, as"):
        forward(model, TEXTS, edit={"resid.1": function})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.at[:, 0].set(0), "depends on positions .* @prompt .* @0"),
        (lambda x: x.at[:, 2].set(0), "out of range .* for a generated token"),
        (lambda x: x - x.mean(1, keepdims=True), "depends on positions"),
        (lambda x: x / x.shape[1], "depends on positions"),
        (lambda x: jnp.where(abs(x) > 1, x.mean(1, keepdims=True), x), "depends on positions"),
        (lambda x: jnp.where(abs(x) > 1, x[:, :1], x), "depends on positions"),
    ],
)
def test_generated_tokens_refuse_an_edit_that_needs_more_than_one(model, function, message):
    with pytest.raises(InputError, match=message):
        generate(model, TEXTS[1:], 6, edit={"resid.1": function})
    assert step_edits(model.config, {"resid.1@prompt": function}, [3, 3], 5) == ([], [])


@pytest.mark.parametrize(
    ("site", "function"),
    [
        ("resid.1", lambda x: jnp.where(abs(x) > 1, x.mean(0), x)),
        ("a0.pattern", lambda x: x * x),
        ("logits", lambda x: jnp.where(jnp.arange(tiny.VOCAB) < 100, x, -jnp.inf)),
    ],
)
def test_generated_tokens_are_those_of_a_loop_of_forward(model, site, function):
    texts = np.array(TEXTS[1:])
    for _ in range(3):
        logits = forward(model, texts.tolist(), edit={site: function}).logits
        texts = np.column_stack([texts, logits.argmax(-1)])
    new = generate(model, TEXTS[1:], 3, edit={site: function}, return_ids=True)
    assert new == texts[:, 3:].tolist()
    unproven = step_edits(model.config, {site: function}, [3, 3], 2)[1]
    assert unproven == ([] if site == "logits" else [site])


def test_an_edit_that_keeps_state_is_refused(model):
    def first_calls(count):
        calls = []
        return lambda x: x + DIRECTION if calls.append(0) or len(calls) <= count else x

    for count in 1, 2, 3:
        with pytest.raises(InputError, match=r"changes from one call to the next.* @prompt"):
            forward(model, TEXTS, edit={"resid.1": first_calls(count)})
    for count in range(1, 12):
        with pytest.raises(InputError, match="changes from one call to the next"):
            generate(model, TEXTS[:1], 12, edit={"resid.1@-1:": first_calls(count)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.at[:, :, 7].set(0), "out of range for axis 2, of size 4"),
        (lambda x: x.at[:, :, np.array([1, -5])].add(1), "out of range for axis 2"),
        (lambda x: x * x[:, :, 7, None], "out of (range|bounds)"),
        (lambda x: x - x.sum(-1).unsqueeze(-1), "unsqueeze.* jax.numpy"),
    ],
)
def test_a_faulty_edit_is_refused_by_its_cause(model, function, message):
    with pytest.raises(InputError, match=message):
        forward(model, TEXTS[0], edit={"a0.z": function})


@pytest.mark.parametrize("texts", [[[1, 2, 3], [4, 5, 6, 7, 8]], [[1, 2, 3, 4, 5]] * 2])
def test_a_cached_sites_padding_never_replaces_real_tokens(model, texts):
    source = forward(model, TEXTS[:2], cache="resid.1")["resid.1"]
    part = source[..., :4]
    for edit in source, lambda x: x.at[..., :4].set(part):
        with pytest.raises(InputError, match=r"texts of \[5, 3\] tokens"):
            forward(model, texts, edit={"resid.1": edit})


def test_each_layer_gets_its_own_part_of_a_cached_wildcard(model):
    source = forward(model, TEXTS[::-1], cache="resid.*@-1")
    patched = forward(model, TEXTS, cache="resid.*@-1", edit={"resid.*@-1": source["resid.*@-1"]})
    np.testing.assert_array_equal(patched["resid.*@-1"], source["resid.*@-1"])


def test_lengths_share_kernels_and_few_kernels_are_kept(model, monkeypatch):
    def run(length):
        edit = {"resid.1": lambda x: x + DIRECTION}
        seen = forward(model, [5] * length, cache=["a0.pattern", "resid.1"], edit=edit)
        assert seen["a0.pattern"].shape == (1, 4, length, length)
        generate(model, [5] * length, 2, edit=edit)

    run(33)
    with compilations() as events:
        run(34), run(39)
    assert not events

    monkeypatch.setattr(tuning, "MOST_KERNELS", 2)
    shapes = []
    kernel = tuning.jit(lambda x: shapes.append(len(x)) or x)
    for size in 1, 1, 2, 1:
        kernel(np.zeros(size))
    assert shapes == [1, 2, 1]


def test_an_edit_of_one_text_leaves_the_others_generation_alone(model):
    def new(edit):
        return generate(model, TEXTS, 3, edit={"resid.1": edit}, return_ids=True)

    plain, steered = new(lambda x: x), new(lambda x: x + 30 * DIRECTION)
    assert all(a != b for a, b in zip(plain, steered, strict=True))
    assert new(lambda x: x.at[1].add(30 * DIRECTION)) == [plain[0], steered[1], plain[2]]


def test_a_range_of_a_cached_site_is_refused_by_its_cause(model):
    with pytest.raises(InputError, match="Only a single position can be read out"):
        forward(model, TEXTS, cache="m*.neurons")["m1.neurons@1:"]


def test_a_cached_site_patches_other_texts(model):
    others = [[token + 1 for token in text] for text in TEXTS]
    source = forward(model, others, cache=["resid.1", "a1.pattern"])
    edit = {"resid.1": source["resid.1"], "a1.pattern": lambda x: (x + source["a1.pattern"]) / 2}
    np.testing.assert_allclose(forward(model, TEXTS, edit=edit).logits, source.logits, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "local_axes"),
    [
        (lambda x: 3 * jax.nn.relu(x) + DIRECTION[:4], 2),
        (lambda x: x - (x @ DIRECTION[:4])[..., None] * DIRECTION[:4], 2),
        (lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), 2),
        (lambda x: x.at[..., 1].set(0)[..., np.array([1, 0, 3, 2])], 2),
        (lambda x: x - x.mean(1, keepdims=True), 1),
        (lambda x: x.cumsum(1), 1),
        (lambda x: x[:, ::-1], 1),
        (lambda x: jnp.roll(x, 1, 1), 1),
        (lambda x: x.swapaxes(1, 2), 1),
        (lambda x: x[:, np.array([1, 0, 3, 2])], 1),
        (lambda x: x.at[:, -1].mul(2), 1),
        (lambda x: x * jnp.arange(x.shape[1])[:, None], 1),
        (lambda x: jnp.einsum("btd,te->bde", x, np.eye(4)), 1),
        (lambda x: x - x.mean(0), 0),
        (lambda x: x[::-1], 0),
        (lambda x: jnp.sort(x, axis=0), 0),
        (lambda x: x.at[0].set(0), 1),
        (lambda x: x.at[0].set(x[1]), 0),
        (lambda x: x - x[:, -1:], 1),
        (lambda x: jnp.pad(x, [(1, 0), (0, 0), (0, 0)])[:-1], 0),
    ],
)
def test_which_functions_keep_texts_and_positions_apart(function, local_axes):
    traced = Traced.of(function, jax.ShapeDtypeStruct((4, 4, 4), jnp.float32))
    assert [traced.is_local(axes) for axes in (1, 2)] == [local_axes >= 1, local_axes >= 2]


def test_padding_is_doubted_in_one_row_and_a_repeated_token_is_not():
    model = tiny.model("llama")
    cached = circuitjax.forward(model, ["ab000", "ab"], cache="resid.0")["resid.0"]
    with pytest.raises(circuitjax.InputError, match="padding would take the place"):
        circuitjax.forward(model, "vwxyz", edit={"resid.0": cached[1]})
    circuitjax.forward(model, "vwxyz", edit={"resid.0": cached[1]}, accept="padding")
    edit = {"resid.0": cached[0], "m0.n3": np.array([[3.0, 2, 0, 0, 0]])}
    circuitjax.forward(model, "vwxyz", edit=edit)


@pytest.mark.parametrize(
    "edit",
    [
        jax.jit(lambda x: x.at[:, :, 7].set(0)),
        jax.jit(lambda x: x.at[:, :, np.array([1, 7])].set(0)),
        lambda x: x + jnp.take(x, jnp.array([7]), axis=2),
    ],
)
def test_an_index_out_of_range_is_seen_inside_jit(edit):
    with pytest.raises(circuitjax.InputError, match="out of range for axis 2"):
        circuitjax.forward(tiny.model("gpt2"), "abc", edit={"a0.z": edit})
