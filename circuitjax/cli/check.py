"""Test circuitjax's implementation of a model, on that model's own weights.

circuitjax check --model=EleutherAI/pythia-70m
"""

import sys

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import definer

define = definer(options.MODEL)


def run(values: flags.FlagValues) -> None:
    """Prints each check as it ends, and exits non-zero if any fails or cannot be run."""
    from circuitjax.api.check import self_check
    from circuitjax.cli import loading
    from circuitjax.models import cost
    from circuitjax.models.model import weights_memory
    from circuitjax.parts.graph import graph_of

    source = loading.find_model(values)
    if values.dry_run:
        loading.print_plan(source, [weights_memory(source)])
        return
    model = source.load()
    print(
        f"{model.name}: {model.config.family} in {model.dtype}, "
        f"{cost.parameter_count(model.config):,} parameters, "
        f"{graph_of(model.config).n_edges:,} edges"
    )
    failures, skipped, notes = 0, 0, []
    for check in self_check(model):
        failures += check.failed
        skipped += check.error is None
        notes += [check.note] if check.note else []
        print(check)
    for note in notes:
        print(note)
    if failures and model.dtype == "bfloat16":
        print("Some models lose too much in bfloat16. Check again with --dtype=float32.")
    if failures:
        sys.exit(f"{failures} check(s) failed: do not trust scores from this model.")
    if skipped:
        sys.exit(f"{skipped} check(s) could not run: install what is named above.")
