"""Brings what an earlier release stored up to date, as it is read."""

from typing import Any

from circuitjax.doubts import DOUBTS


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """A run's manifest, with the settings that its release applied without recording them."""
    settings = manifest.get("settings")
    if isinstance(settings, dict) and settings.get("method") == "learned":
        settings.setdefault("against", "eap_ig")
    if manifest.get("command") == "attribute" and manifest.get("finished"):
        # Its release scored any doubtful input, after a warning.
        manifest.setdefault("accepted", [name for name in DOUBTS if name != "scored_pairs"])
    return manifest
