"""Tables 1 and 11 of "Unveiling Language Skills under Faithful Circuits".

python experiments/compare_methods.py --flagfile=experiments/flags/compare_methods_laptop.flags
"""

from absl import flags

from circuitjax.cli import binary, device_flags, options

_PLANNED_TOKENS = 32  # The default tasks' and skills' texts are no longer.


def define(values: flags.FlagValues) -> None:
    """The experiment's flags."""
    options.define_model(values)
    options.define_out(values)
    flags.DEFINE_list("tasks", "ioi,greater_than,induction", "For Table 1: pair tasks.", values)
    about = "For Table 11: as in `circuitjax skills`."
    flags.DEFINE_list("skills", "previous_token,induction,icl_sentiment", about, values)
    options.define_count(values, "num_examples", 4, "Texts of each task and skill.")
    about = "ACDC's, on KL from the model. Give the flag once for each."
    flags.DEFINE_multi_float("threshold", [0.001], about, flag_values=values)
    options.define_count(values, "train_steps", 100, "Of each learned mask.")
    options.define_count(values, "seed", 0, "Of the texts.", least=0)


def run(values: flags.FlagValues) -> None:
    """Does what the folder lacks, and prints the two tables."""
    from circuitjax.reports import draw
    from circuitjax.studies.comparison import circuits
    from circuitjax.studies.comparison.study import compare_methods

    source = options.find_model(values, dtype="float32")
    if values.dry_run:
        tokens = values.prompt_tokens or _PLANNED_TOKENS
        device_flags.print_plan(source, circuits.fits(source, tokens, values.num_examples))
        return
    tables = compare_methods(
        source,
        thresholds=values.threshold,
        **options.named(values, ("tasks", "skills", "num_examples", "train_steps", "seed", "out")),
    )
    for name in sorted(tables.keys() - {"texts"}, reverse=True):
        print(tables[name].to_string(index=False, float_format="{:.3g}".format), end="\n\n")
    draw.ensure_report(values.out)
    print(f"The tables and report.html are in {values.out}")


if __name__ == "__main__":
    binary.run(__doc__, define, run)
