"""The layer's named sites: each can be recorded and edited, under every way to attend."""

import dataclasses

import jax
import numpy as np
import pytest

from circuitjax.models import families
from circuitjax.models.block import Causal
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import layer_sites
from circuitjax.passes import packing
from circuitjax.passes.tree import Tree
from tests import numpy_model, tiny

LAYER_SITES = "resid q k v pattern z heads attn attn_out mid mlp_in neurons mlp out".split()  # noqa: SIM905
TOKENS = np.array([5, 77, 130, 9])
PACKED = jax.device_put(packing.pack([tuple(TOKENS)], (4, 1, 4)))


@pytest.fixture(scope="module")
def model():
    return tiny.model("gemma2")


@pytest.mark.parametrize("rows", [Causal(), Tree(PACKED)], ids=["causal", "tree"])
def test_recorded_sites_are_the_numpy_models(model, rows):
    stream, plain = model.transformer.embed(TOKENS), numpy_model.Model(model).layers[0]
    out, sites = model.transformer.layer(0).run(stream, rows, record=LAYER_SITES)
    declared = layer_sites(model.config, len(TOKENS))
    assert list(declared) == LAYER_SITES
    assert all(sites[site].size == len(TOKENS) * np.prod(declared[site]) for site in declared)
    heads = plain.heads(*3 * [4 * [np.float64(stream)]])
    attn = heads.sum(0) + plain.bias("out")
    mlp_in = stream + plain.norm("attn_out", attn)
    mlp = plain.norm("mlp_out", plain.mlp(np.float64(mlp_in)))
    for site, expected in {"resid": stream, "attn": attn, "mlp_in": mlp_in, "mlp": mlp}.items():
        np.testing.assert_allclose(sites[site], expected, atol=1e-4, err_msg=site)
    np.testing.assert_allclose(out, mlp_in + mlp, atol=1e-4)
    values = np.repeat(sites["v"], 2, axis=1)
    mixed = np.einsum("htu,uhk->thk", sites["pattern"].reshape(4, 4, 4), values)
    np.testing.assert_allclose(sites["z"], mixed, atol=1e-5)


@pytest.mark.parametrize("site", LAYER_SITES)
def test_an_edit_changes_only_what_follows_its_site(model, site):
    block, stream = model.transformer.layer(0), model.transformer.embed(TOKENS)
    out, before = block.run(stream, Causal(), record=LAYER_SITES)
    edited, after = block.run(stream, Causal(), {site: lambda x: x[..., ::-1]}, record=LAYER_SITES)
    for earlier in LAYER_SITES[: LAYER_SITES.index(site) + 1]:
        np.testing.assert_array_equal(after[earlier], before[earlier])
    assert np.abs(edited - out).max() > 0.01


def test_an_unknown_site_is_never_ignored(model):
    with pytest.raises(AssertionError, match="patern"):
        model.transformer.layer(0).run(model.transformer.embed(TOKENS), Causal(), {"patern": abs})


def test_the_core_families_have_every_switch_that_any_family_has():
    def switches(family):
        config = families.read_config(tiny.settings(family))
        for name, value in vars(config).items():
            if name != "family":
                is_choice = value is None or isinstance(value, bool | str)
                yield name, value if is_choice else (type(value), value in (1, ()))
        yield from ((type(x), bool(x.llama3)) for x in config.rotaries if x)

    covered = {each for family in tiny.CORE for each in switches(family)}
    assert {each for family in tiny.FAMILIES for each in switches(family)} == covered


def test_a_new_field_of_the_config_changes_no_digest_while_it_has_its_default():
    @dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
    class Later(Config):
        n_sinks: int = 0

    config = families.read_config(tiny.settings("gpt2"))
    assert repr(Later(**vars(config))) == repr(config) != repr(Later(**vars(config), n_sinks=8))
