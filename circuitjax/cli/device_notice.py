"""Tells a user which devices a command runs on, and of an NVIDIA card that it cannot use."""

import collections
import os
import sys

import jax

from circuitjax.errors import warn
from circuitjax.hardware import tuning
from circuitjax.hardware.devices import nvidia_cards

INSTALL_LINE = 'pip install "jax[cuda13]>=0.10,<0.12"'


def announce_devices() -> None:
    """Prints the devices of all processes, and warns if a GPU is going unused by mistake."""
    counts = collections.Counter(device.device_kind for device in jax.devices())
    kinds = [f"{count} x {'CPU' if kind == 'cpu' else kind}" for kind, count in counts.items()]
    line = f"Devices: {', '.join(kinds)}"
    if jax.process_count() > 1:
        line += f", in {jax.process_count()} processes"
    if forced := os.environ.get(tuning.VARIABLE):
        line += f", with {tuning.VARIABLE}={forced}"
    print(line)
    if jax.default_backend() == "cpu" and not _chose_the_cpu() and (cards := nvidia_cards("name")):
        remedy = (
            f"To use the card, run: {INSTALL_LINE}\n"
            "With a driver older than 580, or a V100 or older card, write cuda12 for cuda13."
        )
        if sys.platform == "win32":
            remedy = "JAX has no GPU build for Windows. To use the card, install under WSL2."
        warn(
            f"This machine has an NVIDIA card ({cards[0]}) that JAX cannot use, so this command "
            f"runs on the CPU, far more slowly. {remedy} To stay on the CPU without this warning, "
            "set JAX_PLATFORMS=cpu."
        )


def _chose_the_cpu() -> bool:
    hides_every_card = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return hides_every_card or jax.config.values["jax_platforms"] == "cpu"
