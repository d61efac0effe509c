"""Attention-aware relevance propagation (Achtibat et al., 2024), as a rule for patching."""

import dataclasses

from circuitjax.methods.eap import Eap
from circuitjax.methods.relp import Relp
from circuitjax.models.rules import halved


class AttnLrp(Eap):
    """RelP's rules, and attention's two products share their gradient between their factors."""

    rule = dataclasses.replace(Relp.rule, match=halved, mix=halved)
