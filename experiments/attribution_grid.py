"""Attribution, and with --evaluate its faithfulness, over models x revisions x tasks.

python experiments/attribution_grid.py --models=EleutherAI/pythia-70m,distilbert/distilgpt2 \\
    --tasks=ioi,greater_than --num_eval=64 --evaluate --out=runs/grid
"""

import itertools
from pathlib import Path

from absl import flags

from circuitjax.cli import attribute, binary, options
from circuitjax.cli.declare import Flag, definer

# These say which cells there are, or where and how they run. The other flags define their results.
_PLACING = "models", "revisions", "tasks", "out", "shard_index", "num_shards", "batch_size", "top"

# The flags of `circuitjax attribute` that name a single run or part.
_SINGLE = "model", "revision", "task", "data", "show"

FLAGS = {
    "models": options.MODELS,
    "revisions": Flag([], "The revisions to run of every model. By default the model's own."),
    "tasks": Flag(list, "Built-in tasks or pair files, separated by commas.", required=True),
    "evaluate": Flag(False, "Also measure each cell's faithfulness, as CPR and CMD."),
    **options.GRID,
    **{name: flag for name, flag in attribute.FLAGS.items() if name not in _SINGLE},
    "top": Flag(200, "How many of each cell's largest scores are merged.", least=0),
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Runs each cell in a folder of its own under --out."""
    from circuitjax.cli import grid, loading
    from circuitjax.runs.grid import Cell, short_names
    from circuitjax.studies.grids import attribution, cautions

    method = attribute.method_of(values)
    axes = short_names(values.models), values.revisions or [None], short_names(values.tasks)
    cells = [
        Cell(
            " ".join(filter(None, (model_name, revision, task_name))),
            model,
            revision,
            values.dtype,
            {"model": model_name, "revision": revision or "", "task": task_name},
            task,
        )
        for (model_name, model), revision, (task_name, task) in itertools.product(*axes)
    ]

    def work(cell: Cell, folder: Path) -> None:
        source = loading.find_named_model(values, cell.model, cell.revision, cell.dtype)
        job = attribute.job_of(values, method, source, cell.task)
        if values.dry_run:
            loading.print_plan(source, attribution.memory(job, evaluated=values.evaluate))
        else:
            attribution.run_cell(job, folder, evaluated=values.evaluate)

    def merge(done: list[Cell], folder: Path) -> tuple[dict, dict]:
        warnings = cautions.cautions(folder, {cell.label: cell.folder for cell in done})
        return attribution.merge(done, folder, values.top, values.evaluate), {"warnings": warnings}

    defining = [name for name in values if name not in (*_PLACING, *options.DEVICES, "accept")]
    request = options.named(values, defining)
    grid.run(values, "attribution_grid", cells, request, work, merge, values.top)  # type: ignore[arg-type]


if __name__ == "__main__":
    binary.run(__doc__, define, run)
