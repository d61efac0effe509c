import pytest


@pytest.fixture(autouse=True)
def no_audit(monkeypatch):
    """The audit changes no score, and may compile a kernel. `tests/commands` tests it."""
    monkeypatch.setattr("circuitjax.api.attribute.Attribute._report", lambda *_: None)
