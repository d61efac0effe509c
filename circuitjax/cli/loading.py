"""Loads what the flags name, and runs its job. It imports JAX, so import it inside `run`."""

import collections
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from circuitjax.cli import options
from circuitjax.errors import InputError, check_integer
from circuitjax.hardware import devices, tuning
from circuitjax.models import model
from circuitjax.models.model import LazyModel
from circuitjax.reports import draw
from circuitjax.runs.protocol import Job, Result, run_job
from circuitjax.tasks import load
from circuitjax.tasks.prompts import Texts
from circuitjax.tasks.tables.reading import MAX_ROWS
from circuitjax.tasks.tables.texts import read_texts
from circuitjax.tasks.task import Example, Task

_MOST_PLANNED_TOKENS = 50_000_000


def announce_devices(values: flags.FlagValues) -> None:
    """Prints the devices of all processes, unless a plan is for others."""
    if values.device_gb:
        return
    counts = collections.Counter(device.device_kind for device in jax.devices())
    kinds = [f"{count} x {'CPU' if kind == 'cpu' else kind}" for kind, count in counts.items()]
    line = f"Devices: {', '.join(kinds)}"
    if jax.process_count() > 1:
        line += f", in {jax.process_count()} processes"
    if forced := os.environ.get(tuning.VARIABLE):
        line += f", with {tuning.VARIABLE}={forced}"
    print(line)


def find_model(values: flags.FlagValues, dtype: str | None = None) -> LazyModel:
    """Prints the devices, and finds the model of --model. `dtype` is the default of --dtype."""
    announce_devices(values)
    return find_named_model(values, values.model, values.revision, values.dtype or dtype)


def find_named_model(
    values: flags.FlagValues, name: str, revision: str | None, dtype: str | None
) -> LazyModel:
    """A model with its weights not yet read, on the devices that the flags describe."""
    stated = None
    if values.device_gb:
        stated = devices.stated_hardware(values.device_gb, values.num_devices, values.model_shards)
    return model.find_model(
        name,
        revision=revision,
        dtype=dtype,
        model_shards=values.model_shards,
        hardware=stated,
        config_only=bool(values.prompt_tokens),
    )


def load_task(
    values: flags.FlagValues, source: LazyModel, name: str | None, **changes: Any
) -> Task:
    """The task of that name or file, with the flags' options."""
    chosen = options.named(values, options.PAIRS) | changes
    if values.prompt_tokens:
        return placeholder_task(values, source, chosen["num_examples"] or 256, values.num_eval)
    return load.load_task(source, name or "", **chosen)


def load_texts(values: flags.FlagValues, source: LazyModel) -> Texts:
    """The texts of --text or --data, or for a dry run, placeholders of --prompt_tokens tokens."""
    given = (values.text or [])[: values.num_examples]
    texts = Texts(given, [f"Text {number + 1}" for number in range(len(given))])
    if values.data:
        how = options.named(values, ("columns", "encoding", "lines"))
        if "target" in values:
            how |= {"reads_targets": True, "needs_targets": values.target is None}
        texts = read_texts(values.data, count=values.num_examples, **how)
    if values.prompt_tokens:
        count = values.num_examples or len(texts.prompts) or 1
        return Texts([each.clean for each in placeholder_task(values, source, count, 0).examples])
    return texts


def placeholder_task(
    values: flags.FlagValues, source: LazyModel, count: int, held_out: int
) -> Task:
    """Pairs of --prompt_tokens tokens for a dry run. They share no prefix, which costs the most."""
    length = check_integer(
        "--prompt_tokens", values.prompt_tokens, most=source.config.max_positions
    )
    total = check_integer("The number of pairs", count + held_out, most=MAX_ROWS)
    check_integer("The number of tokens to plan for", total * length, most=_MOST_PLANNED_TOKENS)
    size = source.config.vocab_size

    def text(number: int) -> tuple[int, ...]:
        """No two are equal, since those would be planned as one."""
        return (number % size, number // size % size, *(0,) * length)[:length]

    pairs = [Example(text(2 * i), text(2 * i + 1), (0,), (1,)) for i in range(total)]
    return Task("prompts", tuple(pairs[held_out:]), tuple(pairs[:held_out]))


def load_metric(values: flags.FlagValues) -> Any:
    """A metric's name as it is, or the function that FILE.py:NAME or MODULE:NAME stands for."""
    flag = values.metric
    if flag is None or ":" not in flag:
        return flag
    found = options.named_object("the metric", flag)
    if not callable(found):  # A `Readout` is callable too.
        raise InputError(f"The metric {flag} is not a function or a Readout.")
    return found


def run_or_plan(
    values: flags.FlagValues,
    source: LazyModel | None,
    job: Job[Result],
    out: str | Path | None = None,
) -> Result | None:
    """The job's result, saved in `out` or else in --out. A dry run prints its plan instead."""
    if not values.dry_run:
        return run_job(job, out or values.out)
    assert source is not None
    print_plan(source, job.memory())
    print_arithmetic(job.arithmetic(), values.tflops)
    return None


def report(values: flags.FlagValues, results: str) -> None:
    """Draws the report unless it is there, and says where the results are."""
    draw.ensure_report(values.out)
    print(f"\n{results} and report.html are in {values.out}")


def print_arithmetic(flops: Mapping[str, float], tflops: float | None, of: str = "") -> None:
    """Prints the arithmetic of each part of some work, and its time at any given rate."""

    def rounded(x: float) -> str:
        return f"{x:.0f}" if x >= 100 else f"{x:.3g}"

    def amount(each: float) -> str:
        time = f", {rounded(each / tflops / 3.6e15)} hours at {tflops:g} TFLOP/s" if tflops else ""
        return f"{rounded(each / 1e15)} PFLOP{time}"

    if flops:
        print(f"The arithmetic{of} is {amount(sum(flops.values()))}.")
    for name, each in flops.items():
        print(f"  {name}: {amount(each)}")


def print_plan(source: LazyModel, memory: Sequence[devices.MemoryEstimate]) -> None:
    """Prints what a dry run shows: the memory that each kind of batch needs."""
    print(f"{source.name} in {source.dtype}, on {source.hardware}")
    print(f"  weights: {memory[0].weights / 1e9:.1f} GB on each device")
    for line in dict.fromkeys(map(str, memory)):
        print(f"  {line}")
    print(f"It fits: about {max(each.peak for each in memory) / 1e9:.1f} GB on each device.")
