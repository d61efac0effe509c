import pytest

from circuitjax.hardware import tuning


@pytest.fixture
def forced(monkeypatch):
    """Models that are loaded from here on have an accelerator's settings."""
    monkeypatch.setenv(tuning.VARIABLE, "accelerator")
