"""What the devices can hold, and how much work they want at once."""

import contextlib
import dataclasses
import functools
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from circuitjax.errors import InputError, check_integer
from circuitjax.hardware import cluster, sharding, tuning
from circuitjax.hardware.tuning import Tuning

_GROUPS, _GROUP_FILES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_USABLE = 0.85
_DEFAULT_CARD_SHARE = 0.75
# On a CPU, Python, the libraries and the compiler take their memory from the device's.
_PROCESS_BYTES = 0.7e9
# Unless a batch size is given, a CPU's peak is kept to this and one and a half times the weights.
_CPU_SPARE_BYTES = 2e9


class MemoryEstimate(NamedTuple):
    """The memory that one kind of batch takes on each device of a replica, in bytes.

    Attributes:
      what: The kind of batch, for messages.
      batch: The examples in it.
      fixed: The working memory that does not grow with the batch.
      each: The working memory for each example.
    """

    what: str
    batch: int
    weights: float
    fixed: float
    each: float

    @property
    def peak(self) -> float:
        return self.weights + self.fixed + self.batch * self.each

    def __str__(self) -> str:
        return f"{self.what}: batches of {self.batch:,}, {self.peak / 1e9:.1f} GB at the peak"


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices that a run is planned for: those present, or stated ones.

    Attributes:
      memory: The bytes that JAX may use of each. Total, not free, so that a plan is the same on
        every run.
      is_cpu: Whether that memory is the host's, which every other program shares.
      tuning: How work is cut up and computed on them.
      replicas: The copies of the weights.
      shards: The devices that share one copy.
      share: The part of a whole card that `memory` is.
    """

    memory: float
    is_cpu: bool
    tuning: Tuning
    replicas: int = 1
    shards: int = 1
    share: float = 1

    @classmethod
    def of(cls, mesh: Mesh, tuned: Tuning | None = None) -> "Hardware":
        """The devices of a mesh. `tuned` is the tuning of a model that is already on them."""
        memory = _least_memory() if cluster.is_shared() else total_memory()
        platform, (replicas, shards) = mesh.local_devices[0].platform, mesh.devices.shape
        share = card_share() if platform == "gpu" else 1
        tuned = tuned or tuning.for_mesh(mesh)
        return cls(memory, platform == "cpu", tuned, replicas, shards, share)

    @property
    def host_threads(self) -> int:
        """How many batches run at once. Several devices must start their work in one order."""
        return self.tuning.host_threads if self.replicas * self.shards == 1 else 1

    @property
    def live_jobs(self) -> int:
        """The jobs of several steps that hold a state at once. See `threads.interleaved`."""
        return self.host_threads + (self.host_threads > 1)

    def fit(
        self, wanted: MemoryEstimate, asked: int | None, setting: str = "batch_size"
    ) -> MemoryEstimate:
        """The batch for one replica: its share of `asked`, or as much of `wanted` as fits."""
        if self.is_cpu:
            wanted = wanted._replace(fixed=wanted.fixed + _PROCESS_BYTES)
        fitting = int((_USABLE * self.memory - wanted.weights - wanted.fixed) // wanted.each)
        share = 1 if asked is None else -(-check_integer(setting, asked, least=1) // self.replicas)
        if share > fitting:
            needed = wanted._replace(batch=share)
            raise InputError(
                f"A batch of {asked or 1} with {wanted.what} needs about {needed.peak / 1e9:.1f} "
                f"GB, of which the weights take {wanted.weights / 1e9:.1f}. The device has "
                f"{self._size}, and plans use up to {_USABLE:.0%} of that. "
                + self._remedy(needed, fitting, setting)
            )
        most = min(wanted.batch, fitting // 2)
        if self.is_cpu:  # Its memory is every other program's too.
            most = min(
                most, int((wanted.weights / 2 + _CPU_SPARE_BYTES - wanted.fixed) // wanted.each)
            )
        return wanted._replace(batch=share if asked else max(1, most))

    def _remedy(self, needed: MemoryEstimate, fitting: int, setting: str) -> str:
        if fitting >= 1:
            return f"A {setting} of {fitting * self.replicas} would fit."
        ways = [f"a device of {math.ceil(needed.peak / _USABLE / self.share / 1e9)} GB"]
        room = _USABLE * self.memory - needed.fixed - needed.each
        if room > 0:
            shards = 2 ** math.ceil(math.log2(self.shards * needed.weights / room))
            ways.append(f"model_shards={shards} on that many devices")
        if needed.weights + needed.fixed < _USABLE * self.memory:
            ways.append("shorter prompts")
        return f"It would fit with {', or '.join(ways)}."

    @property
    def _size(self) -> str:
        whole_card = f"{self.memory / self.share / 1e9:.1f} GB"
        if self.share == 1:
            return whole_card
        return f"{whole_card}, of which JAX takes {self.memory / 1e9:.1f} GB ({self.share:.0%})"

    def __str__(self) -> str:
        count, kind = self.replicas * self.shards, "CPU" if self.is_cpu else "accelerator"
        devices = f"{count} {kind}s of {self._size}" if count > 1 else f"1 {kind} of {self._size}"
        return (
            f"{devices}, each copy of the weights on {self.shards}" if self.shards > 1 else devices
        )


def stated_hardware(gigabytes: float, devices: int, shards: int) -> Hardware:
    """GPUs that are not here, for a dry run."""
    replicas, share = sharding.count_replicas(devices, shards), card_share()
    return Hardware(share * gigabytes * 1e9, False, tuning.ACCELERATOR, replicas, shards, share)


def card_share() -> float:
    """The part of a GPU's memory that JAX takes, by its own default or the user's setting."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            with contextlib.suppress(ValueError):
                if 0 < float(text) < math.inf:
                    return float(text)
            raise InputError(f"{name} is {text!r}; it must be a share above 0, such as 0.9.")
    return _DEFAULT_CARD_SHARE


def total_memory() -> int:
    """The bytes of one device. CPU devices share the host's."""
    device = jax.local_devices()[0]
    if "bytes_limit" in (stats := device.memory_stats() or {}):
        return stats["bytes_limit"]
    if device.platform == "cpu":
        return host_memory() // jax.local_device_count()
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=10, text=True)
        mebibytes = min(map(int, filter(str.isdecimal, listing.split())))
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise InputError(
            f"Neither JAX nor nvidia-smi tells the memory of the {device.device_kind}, so no batch "
            "can be planned. Unset XLA_PYTHON_CLIENT_ALLOCATOR."
        ) from error
    return int(card_share() * 2**20 * mebibytes)


@functools.cache
def _least_memory() -> int:
    """The bytes of the smallest device of any process, so that all of them make one plan."""
    return 2**20 * int(multihost_utils.process_allgather(total_memory() // 2**20).min())


def host_memory() -> int:
    """The bytes of this machine, or of this container or Slurm job."""
    limits = [psutil.virtual_memory().total]
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):  # Versions 2 and 1 of Linux's control groups.
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controller else "memory.max"
            paths = [_GROUP_FILES / controller / each / file for each in (group, *group.parents)]
            texts = [path.read_text().strip() for path in paths if path.exists()]
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def peak_memory() -> int:
    """The most bytes that the first device has held. For a CPU, that is the whole process."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "peak_bytes_in_use" in stats:
        return stats["peak_bytes_in_use"]
    if sys.platform == "linux":  # There, `ru_maxrss` starts at the parent's size.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matmul_precision() -> str:
    """JAX's setting if it was made, and else the highest: accelerators lower it silently."""
    return jax.config.values["jax_default_matmul_precision"] or "highest"
