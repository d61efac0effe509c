"""Ask whether each task's circuits recur, whether they matter, and whether they are its own.

circuitjax reuse --model=openai-community/gpt2 --tasks=ioi,greater_than --out=runs/reuse \\
    --num_examples=100 --num_eval=50 --ablation_top_k=10 --ablation_thresholds=95

Run it again with other K, P or parts: saved scores and ablations are used again.
"""

import textwrap
from pathlib import Path

from absl import flags

from circuitjax.cli import options, reuse_flags


def define(values: flags.FlagValues) -> None:
    """The command's flags."""
    options.define_model(values)
    reuse_flags.define(values)


def run(values: flags.FlagValues) -> None:
    """Does what the folder lacks, and prints the findings."""
    settings = reuse_flags.settings(values)

    from circuitjax.reports import draw, reuse_findings
    from circuitjax.studies.reuse.study import study_reuse

    tables = study_reuse(options.find_model(values), values.tasks, settings, out=values.out)
    for finding in reuse_findings.findings(tables):
        print(textwrap.fill(finding, 100, initial_indent="- ", subsequent_indent="  "))
    for caution in reuse_findings.cautions(tables):
        print(textwrap.fill(caution, 100, initial_indent="! ", subsequent_indent="  "))
    draw.ensure_report(Path(values.out))
    print(f"\nThe tables and report.html are in {values.out}")
