"""Relevance patching (Rezaei Jafari et al., 2025), with the authors' default rules."""

from circuitjax.methods.eap import Eap
from circuitjax.models.rules import Rule, constant, halved, through_origin


class Relp(Eap):
    """EAP's score, with the gradient taken through the rules of layer-wise relevance propagation.

    The attention pattern and any soft-caps keep their ordinary gradient.
    """

    rule = Rule(divisor=constant, activation=through_origin, gate=halved, routed=halved)
