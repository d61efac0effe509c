"""Brings what an earlier release stored up to date, as it is read."""

from typing import Any


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """A run's manifest, with the settings that its release applied without recording them."""
    settings = manifest.get("settings")
    if isinstance(settings, dict) and settings.get("method") == "learned":
        settings.setdefault("against", "eap_ig")
    return manifest
