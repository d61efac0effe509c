"""Gradient interaction modifications (Edin et al., 2025), with the authors' default rules."""

import jax

from circuitjax.methods.eap import Eap
from circuitjax.models.rules import Rule, Step, constant, halved

_TEMPERATURE = 2


def _softened(step: Step) -> jax.Array:
    """The softmax's Jacobian at the logits divided by the temperature, and not itself divided."""
    return _TEMPERATURE * step.function(step.inputs[0] / _TEMPERATURE)


class Gim(Eap):
    """EAP's score, with a gradient that sees through a softmax whose keys stand in for each other.

    The MLP's activation keeps its ordinary gradient.
    """

    rule = Rule(
        divisor=constant, gate=halved, routed=halved, match=halved, mix=halved, softmax=_softened
    )
