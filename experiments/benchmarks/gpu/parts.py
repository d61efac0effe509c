"""The parts of the benchmark. Each yields its rows as they are measured."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circuitjax.models import cost, families
from circuitjax.parts.config import Config

from .. import graph_work, runner
from . import agreement, checkpoint, jobs, processes

# The relative errors that rounding explains. Between two tools in bfloat16, both sides round.
_CPU_LIMITS = {"float32": 1e-3, "bfloat16": 5e-2}
_HOOKS_LIMITS = {"float32": 1e-3, "bfloat16": 2e-1}
_NEAR_TIE_LOGITS = 1e-3
_AGREEMENT_LAYERS = 3
_GRAPH_PASSES = 40  # The hooks' graph takes about the arithmetic of this many forward passes.
_MOST_GRAPHS = 512
_SEARCH_PASSES = 10  # The sampled search takes about as long as this many timed passes.


class Row(NamedTuple):
    """One result: a sentence, and its numbers as JSON values."""

    name: str
    text: str
    values: Mapping[str, Any]
    failed: bool = False


@dataclasses.dataclass
class Benchmark:
    """`cards` has the name and the `config.json` of the `"large"` and the `"small"` model.

    A timed pass is sized to take about `seconds`, so that a slow card ends as soon as a fast one.
    """

    cards: Mapping[str, tuple[str, Mapping[str, Any]]]
    dtype: str
    seconds: float
    repeats: int
    scratch: Path

    def peak(self) -> Iterator[Row]:
        """The device and its best rate."""
        found = self._peak
        text = f"{found['flops'] / 1e12:.3g} TFLOP/s in {self.dtype} on {found['device']}"
        yield Row("Peak", text, found)

    def large(self) -> Iterator[Row]:
        """Scores and sweeps of the large model, beside the hooks."""
        return self._rates("large", jobs.LARGE_MODEL_JOBS)

    def secant(self) -> Iterator[Row]:
        """Secant scores of the large model's edges, beside our EAP and EAP-IG and the hooks'."""
        model, folder, config = self.cards["large"][0], self._folder("large"), self._config("large")
        for pairs in jobs.SECANT_PAIRS:
            methods = "secant", "eap", "eap_ig"
            own = [dataclasses.replace(self._sized(pairs, config), method=x) for x in methods]
            secant, eap, eap_ig = self._run("ours.rates", folder, self.dtype, own, self.repeats)
            ratios = {"eap_time": eap["rate"] / secant["rate"]}
            ratios["eap_ig_rate"] = secant["rate"] / eap_ig["rate"]
            text = (
                f"{self._rate_text(own[0], secant)}. That is {ratios['eap_time']:.2f} times our "
                f"EAP's time, and {ratios['eap_ig_rate']:.2f} times our EAP-IG's rate"
            )
            yield Row(f"{model}, {pairs.name}", text, _numbers(secant) | ratios)
            hooked = dataclasses.replace(own[2], kind="node")
            arguments = folder, self.dtype, self._torch_device, [hooked], self.repeats
            (hooks,) = self._run("theirs.rates", *arguments, **runner.TORCH_SETTINGS)
            text = f"{self._rate_text(hooked, hooks)}, for nodes alone"
            row = Row(f"{model}, {pairs.name}, beside EAP-IG in PyTorch", text, _numbers(hooks))
            # Our EAP-IG vouches for the hooks' results, and the rate is the secants'.
            yield self._compared(row, eap_ig | {"rate": secant["rate"]}, hooks, "the hooks")
        for tokens in 15, min(500, config.max_positions):
            own = [jobs.Job("", "edge", tokens, count=16, method=x) for x in ("secant", "eap")]
            secant, eap = self._run("ours.memory", folder, self.dtype, own)
            text = f"{(ratio := secant['bytes'] / eap['bytes']):.2f} times EAP's"
            yield Row(f"{model}, secants' memory at {tokens} tokens", text, {"memory": ratio})

    def small(self) -> Iterator[Row]:
        """Node scores of the small model, beside the hooks."""
        return self._rates("small", jobs.SMALL_MODEL_JOBS)

    def graphs(self) -> Iterator[Row]:
        """Attribution graphs of the small model, beside the hooks."""
        config, tokens = self._config("small"), graph_work.TOKENS
        affordable = self.seconds * self._peak["flops"] / (_GRAPH_PASSES * cost.token_flops(config))
        count = max(2, min(_MOST_GRAPHS, int(affordable / tokens)))
        tokens_BT = np.random.default_rng(0).integers(0, config.vocab_size, (count, tokens + 1))
        name, folder = f"{self.cards['small'][0]}, attribution graphs", self._folder("small")
        about = f"graphs/s of {graph_work.TOP_N} neurons, on {count:,} prompts of {tokens} tokens"
        (ours,) = self._run("ours.graphs", folder, self.dtype, tokens_BT, self.repeats)
        yield Row(name, f"{ours['rate']:,.1f} {about}", _numbers(ours))
        arguments = folder, self.dtype, self._torch_device, tokens_BT, self.repeats
        (found,) = self._run("theirs.graphs", *arguments, **runner.TORCH_SETTINGS)
        text = f"{found['rate']:,.1f} {about}, in batches of {found['batch_size']:,}"
        row = Row(f"{name}, by PyTorch hooks", text, _numbers(found))
        yield self._compared(row, ours, found, "the hooks")

    def loading(self) -> Iterator[Row]:
        """The large model's weights onto the device."""
        (found,) = self._run("ours.loading", self._folder("large"), self.dtype, self.repeats)
        ratio = found["load_s"] / found["read_s"]
        text = f"{found['load_s']:.2f} s, which is {ratio:.1f} times as long as reading its tensors"
        yield Row(f"{self.cards['large'][0]}, loading", text, found | {"ratio": ratio})

    def command(self) -> Iterator[Row]:
        """The README's command on the small model, in float32."""
        count = 256 if self._peak["platform"] != "cpu" else 16
        (found,) = self._run("ours.readme_command", self._folder("small"), self.scratch, count)
        text = (
            f"{found['seconds'][0]:.1f} s and {found['seconds'][1]:.1f} s for {count} pairs, each "
            f"from an empty compilation cache. The two runs gave {_bytes(found)}"
        )
        yield Row("The README's command", text, found)

    def search(self) -> Iterator[Row]:
        """The greedy search on the small model, in float32."""
        config = self._config("small")
        (peak,) = self._run("ours.peak", "float32")
        steps = (
            1.5 * config.n_layers**2 * (2 * config.n_heads + 1)
        )  # Three receivers of each layer.
        step_flops = cost.token_flops(config) + 2 * config.vocab_size * config.d_model
        most = max(1, int(_SEARCH_PASSES * self.seconds * peak["flops"] / (steps * step_flops)))
        (found,) = self._run("ours.search", self._folder("small"), most)
        text = (
            f"{found['seconds_per_graph']:.3g} s for each two-token graph in a batch of "
            f"{found['texts']:,}, extrapolated from three receivers of each layer"
        )
        yield Row(f"{self.cards['small'][0]}, greedy search", text, found)

    def agreement(self) -> Iterator[Row]:
        """Scores and graphs of the small model's first layers, against a CPU's in float32."""
        settings = self.cards["small"][1]
        depth = "n_layer" if "n_layer" in settings else "num_hidden_layers"
        shallow = {**settings, depth: min(_AGREEMENT_LAYERS, settings[depth])}
        folder = checkpoint.write(self.scratch / "shallow", shallow, self.dtype)
        (found,) = self._run("agreement.results", folder, self.dtype)
        yield Row(
            "Two runs of scores and graphs in one process",
            f"They gave {_bytes(found)}",
            _numbers(found),
        )
        on_cpu = {"JAX_PLATFORMS": "cpu", "CIRCUITJAX_TUNING": "cpu"}
        (compared,) = self._run("agreement.against_the_cpu", folder, found, **on_cpu)
        limit = _CPU_LIMITS[self.dtype]
        for name, error in compared.pop("errors").items():
            text = f"The relative error is {error:.1e}, and the limit {limit:.0e}"
            yield Row(f"Against a CPU, {name}", text, {"error": error}, not error <= limit)
        text = f"{compared['equal']} of {compared['texts']} are equal"
        if compared["equal"] < compared["texts"]:
            text += f". The others first differ at a logit margin of up to {compared['margin']:.1e}"
        failed = not compared["margin"] <= _NEAR_TIE_LOGITS
        yield Row("Against a CPU, pruned graphs", text, compared, failed)

    def _rates(self, size: str, listed: Sequence[jobs.Job]) -> Iterator[Row]:
        """Our rows, then those of the hooks with the ratios. Each tool has the card to itself."""
        model, folder = self.cards[size][0], self._folder(size)
        chosen = [self._sized(job, self._config(size)) for job in listed]
        nodes, ours = chosen[0], {}
        measured = self._run("ours.rates", folder, self.dtype, chosen, self.repeats)
        for found, job in zip(measured, chosen, strict=True):
            ours[job] = found
            row = Row(f"{model}, {job.name}", self._rate_text(job, found), _numbers(found))
            if job.kind == "edge":
                yield self._compared(row, found, ours[nodes], "our own node scores")
            else:
                yield row
        hooked = [job for job in chosen if job.kind != "edge"]
        arguments = folder, self.dtype, self._torch_device, hooked, self.repeats
        measured = self._run("theirs.rates", *arguments, **runner.TORCH_SETTINGS)
        for found, job in zip(measured, hooked, strict=True):
            text = f"{self._rate_text(job, found)}, in batches of {found['batch_size']:,}"
            row = Row(f"{model}, {job.name}, by PyTorch hooks", text, _numbers(found))
            yield self._compared(row, ours[job], found, "the hooks")

    def _compared(
        self, row: Row, found: Mapping[str, Any], other: Mapping[str, Any], other_name: str
    ) -> Row:
        """Adds the ratio of two rates, unless their results disagree."""
        expected = other["rows"] if "rows" in found else other["rows"].mean(0, dtype=np.float64)
        error = agreement.relative_error(found.get("rows", found.get("mean")), expected)
        if not error <= (limit := _HOOKS_LIMITS[self.dtype]):
            text = (
                f"Its results differ from {other_name} by {error:.1e}, over the limit {limit:.0e}"
            )
            return Row(row.name, text, {"error": error}, failed=True)
        ratio = found["rate"] / other["rate"]
        text = f"{row.text}. circuitjax is {ratio:.2f} times as fast as {other_name}"
        text += f", and the results differ by {error:.1e} of their size"
        return Row(row.name, text, {**row.values, "ratio": ratio, "error": error})

    def _rate_text(self, job: jobs.Job, found: Mapping[str, Any]) -> str:
        unit = "evaluations" if job.kind == "sweep" else "examples"
        text = f"{found['rate']:,.1f} {unit}/s on {job.count:,} pairs of {job.tokens} tokens"
        if "flops" in found:
            text += f", {found['flops'] / self._peak['flops']:.0%} of the peak"
        if "compile_s" in found:
            text += f", after {found['compile_s']:.0f} s of compiling"
        return text

    def _sized(self, job: jobs.Job, config: Config) -> jobs.Job:
        """All of a model's jobs are cut alike, so that edges and nodes score the same pairs."""
        pair_flops = 3 * jobs.NODES.tokens * cost.token_flops(config)
        affordable = int(self.seconds * self._peak["flops"] / pair_flops)
        return dataclasses.replace(job, count=max(2, min(job.count, affordable)))

    @functools.cached_property
    def _peak(self) -> dict[str, Any]:
        (found,) = self._run("ours.peak", self.dtype)
        return found

    @property
    def _torch_device(self) -> str:
        return "cuda" if self._peak["platform"] == "gpu" else "cpu"

    def _config(self, size: str) -> Config:
        return families.read_config(self.cards[size][1])

    def _folder(self, size: str) -> Path:
        folder = self.scratch / size
        if not folder.exists():
            checkpoint.write(folder, self.cards[size][1], self.dtype)
        return folder

    def _run(self, function: str, *arguments: Any, **environment: str) -> Iterator[Any]:
        own_cache = {"XDG_CACHE_HOME": str(self.scratch), "HF_HUB_OFFLINE": "1"}
        return processes.run(function, *arguments, environment=own_cache | environment)


def _numbers(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in found.items() if not isinstance(value, np.ndarray)}


def _bytes(found: Mapping[str, Any]) -> str:
    return "the same bytes" if found["same_bytes"] else "different bytes"
