"""Every card, traced at full size with no weights."""

import functools
from pathlib import Path

import jax
import pytest

from circuitjax.hardware import tuning
from circuitjax.methods import eap
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.models import families, shapes
from circuitjax.models.loading import cards
from circuitjax.models.rules import GRADIENT
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in
from tests import tiny

CARDS = Path(__file__).parents[2] / "models"

# Billions of parameters (Table 2 of Li and Subramani; OLMo's 1.2 there omits its head), and edges.
PUBLISHED = {
    "gemma-2-2b": (2.6, 74_218),
    "gemma-2-2b-it": (2.6, 74_218),
    "gpt2": (0.1, 32_491),
    "llama-3.2-3b": (3.2, 693_267),
    "llama-3.2-3b-instruct": (3.2, 693_267),
    "olmo-2-1b": (1.5, 101_273),
    "pythia-70m": (0.1, 3_580),
    "qwen3-4b": (4.0, 2_022_463),
    "qwen3-8b": (8.2, 2_022_463),
    "smollm2-135m-instruct": (0.1, 123_211),
    # Models that are not in that table.
    "gemma-3-1b-it": (1.0, 21_698),
    "gemma-3-4b-it": (3.9, 127_654),
    "mistral-7b-v0.1": (7.2, 1_592_881),
    "olmo-3-7b-instruct": (7.3, 1_592_881),
    "olmoe-1b-7b": (6.9, 101_273),
    "qwen3-30b-a3b": (30.5, 3_618_505),
    "phi-3-mini-4k-instruct": (3.8, 1_592_881),
    "smollm3-3b": (3.1, 527_743),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_card_has_the_sizes_of_transformers_and_the_largest_traces(name):
    import torch
    import transformers

    card = cards.read_card(CARDS / f"{name}.toml")
    config = families.read_config(card.config)
    net, graph = (
        shapes.abstract_transformer(config, card.dtype, tuning.ACCELERATOR),
        graph_of(config),
    )
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(**card.config)
        text = theirs.get_text_config()
        expected = transformers.AutoModelForCausalLM.from_config(text).num_parameters()
    assert sum(leaf.size for leaf in jax.tree.leaves(net)) - config.n_layers == expected
    assert card.parameters == expected
    assert (round(expected / 1e9, 1), graph.n_edges) == PUBLISHED[name]
    assert card.edges == graph.n_edges
    assert families.read_config(theirs.to_dict()) == config  # The keys of transformers 5.

    if name != "qwen3-8b":
        return
    pairs = Pairs(tiny.task(2, lengths=(60, 60)).examples, built_in("logit_diff"))
    ((_, batch),) = pairs.batches(pairs.plan(1e9, lambda prefix, suffix: 2))
    for level in "node", "edge":
        basis = basis_of(parts_of(graph, level), GRADIENT, 50)
        score = functools.partial(eap.score_batch, scoring=Scoring(pairs.metric, basis))
        scores = jax.eval_shape(score, net, batch, basis.row_maker()).scores
        assert (scores.shape, scores.dtype) == ((2, basis.parts.size), "float32")
