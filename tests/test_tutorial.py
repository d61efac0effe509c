"""Runs the tutorial on GPT-2, and compares what it prints with what the page shows."""

import re
import shlex
from pathlib import Path

import pytest

from circuitjax.cli.main import main

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
DECIMAL = re.compile(r"[-+]?\d+\.(\d+)")


@pytest.mark.draws
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = PAGE.read_text("utf-8"), {}
    steps = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.S)
    assert len(steps) == text.count("```python")
    for code, shown in steps:
        exec(code, names)
        printed = capsys.readouterr().out
        assert DECIMAL.sub("#", printed).split() == DECIMAL.sub("#", shown).split()
        for ours, theirs in zip(DECIMAL.finditer(printed), DECIMAL.finditer(shown), strict=True):
            last_digit = 10.0 ** -len(theirs[1])  # Another processor may round the other way.
            assert float(ours[0]) == pytest.approx(float(theirs[0]), abs=1.5 * last_digit)
    assert all(Path(image).exists() for image in re.findall(r"!\[.*\]\((.*)\)", text))
    for command in re.findall(r"^circuitjax (report .*)", text, re.M):
        main(shlex.split(command))
    assert "were held out" in Path("runs/capitals-test/report.html").read_text("utf-8")
    assert Path("runs/capitals-test/figures/circuit.pdf").exists()
