"""The flags of the reuse study, which its command and its experiments share."""

import dataclasses

from absl import flags

from circuitjax.cli import options
from circuitjax.studies.reuse.settings import CHOICES, PARTS, ReuseSettings


def define(values: flags.FlagValues) -> None:
    """--tasks, --out, and a flag for each field of `ReuseSettings`."""
    defaults = ReuseSettings()

    def choice(name: str, about: str) -> None:
        flags.DEFINE_enum(name, getattr(defaults, name), CHOICES[name], about, values)

    def several(name: str, about: str) -> None:
        flags.DEFINE_list(name, [str(each) for each in getattr(defaults, name)], about, values)

    about = "Built-in tasks, hub data sets, pair files or NAME=FILE, separated by commas."
    flags.DEFINE_list("tasks", None, about, values, required=True)
    options.define_out(values)
    about = "For each task. By default 1,000 generated pairs, or all of a file."
    options.define_count(values, "num_examples", None, about)
    about = "Held out for accuracy. By default as many again, up to 200, or a fifth of a file."
    options.define_count(values, "num_eval", None, about, least=0)
    several("top_k", "Circuit sizes K, in percent of the components.")
    several("thresholds", "P: the shared set is in at least P% of the circuits.")
    flags.DEFINE_list("parts", list(PARTS), "The analyses to do.", values)
    choice("method", "How components are scored.")
    options.define_integration(values)
    choice("level", "With neuron, circuits of neurons are studied beside the plain ones.")
    about = "Study circuits ranked against the other tasks, beside the plain ones."
    flags.DEFINE_bool("contrastive", False, about, values)

    several("ablation_top_k", "The K at which to ablate. By default all.")
    several("ablation_thresholds", "The P at which to ablate. By default all.")
    choice("ablation", "What takes the place of an ablated output.")
    options.define_count(values, "num_controls", defaults.num_controls, "Random sets for each set.")
    flags.DEFINE_bool("only_capable", False, "Ablate only on tasks that the model can do.", values)

    choice("preset", "The paper's text or its authors' code. Sets --metric, --bos and five more.")
    choice("score", "|node score|, or the sum of |scores| of its outgoing edges.")
    choice("metric", "What the scores explain.")
    choice("reuse_formula", "Equation 2, or min(shared set, circuit) / circuit.")
    choice("accuracy", "by_task is top_token for addition, else best_label.")
    choice("split", "Held-out pairs are extra to --num_examples, or a fifth of it.")
    options.define_count(values, "digits", None, "Of addition's operands.")
    options.define_bos(values, default=None)

    options.define_count(values, "seed", 0, "Of generated pairs, controls and resamples.", least=0)
    options.define_rows(values)


def settings(values: flags.FlagValues) -> ReuseSettings:
    """The settings that the flags give."""
    names = [field.name for field in dataclasses.fields(ReuseSettings)]
    return ReuseSettings(**options.named(values, names))
