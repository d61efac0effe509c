"""The baseline for `survey`: one hook on GPT-2, written for speed.

Texts are sorted by length and padded on the right, so attention needs no mask but the causal one.
Only real tokens meet the vocabulary. Axes: N is a token, F a neuron and X one of its top texts.
"""

from typing import NamedTuple

import numpy as np
import torch

_BATCH_SIZE = 32
_LOGIT_ROWS = 512


class Survey(NamedTuple):
    """The loss in nats, and the statistics of neurons over the tokens after each text's first."""

    loss: float
    mean_F: np.ndarray
    firing_rate_F: np.ndarray
    top_XF: np.ndarray  # Its largest activation in each of those texts.
    text_XF: np.ndarray
    position_XF: np.ndarray


@torch.no_grad()
def survey(model: torch.nn.Module, ids: list[list[int]], layer: int, top_n: int) -> Survey:
    """Of one layer's neurons, on texts of token ids."""
    down, seen = model.base_model.h[layer].mlp.c_proj, []
    lengths = torch.tensor([len(text) for text in ids])
    loss, (sum_F, fired_F) = 0.0, torch.zeros(2, len(down.weight), dtype=torch.float64)
    largest_BF = torch.empty(len(ids), len(sum_F))
    position_BF = torch.empty(len(ids), len(sum_F), dtype=torch.long)
    with down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        for texts_B in lengths.argsort().split(_BATCH_SIZE):
            rows = [torch.tensor(ids[text]) for text in texts_B]
            tokens_BT = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            final_BTD = model.base_model(tokens_BT).last_hidden_state
            is_predicted_BT = torch.arange(1, tokens_BT.shape[1]) < lengths[texts_B, None]
            row_N, before_N = is_predicted_BT.nonzero(as_tuple=True)
            loss += _summed_loss(model, final_BTD[row_N, before_N], tokens_BT[row_N, before_N + 1])
            neurons_BTF = seen.pop()[:, 1:]
            neurons_NF = neurons_BTF[is_predicted_BT]
            sum_F += neurons_NF.sum(0)
            fired_F += (neurons_NF > 0).sum(0)
            neurons_BTF[~is_predicted_BT] = -torch.inf
            largest_BF[texts_B], position_BF[texts_B] = neurons_BTF.max(1)
    top_XF, text_XF = largest_BF.topk(min(top_n, len(ids)), dim=0)
    count = int((lengths - 1).sum())
    arrays = sum_F / count, fired_F / count, top_XF, text_XF, position_BF.gather(0, text_XF) + 1
    return Survey(loss / count, *(array.numpy() for array in arrays))


def _summed_loss(model: torch.nn.Module, final_ND: torch.Tensor, next_N: torch.Tensor) -> float:
    return sum(
        torch.nn.functional.cross_entropy(model.lm_head(x_ND), y_N, reduction="sum").item()
        for x_ND, y_N in zip(final_ND.split(_LOGIT_ROWS), next_N.split(_LOGIT_ROWS), strict=True)
    )
