"""Runs the manual's examples, on small random models under the real models' names.

The tutorial runs on GPT-2 itself, in `test_tutorial.py`.
"""

import dataclasses
import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import circuitjax
from circuitjax.cli import binary
from circuitjax.cli.main import main
from circuitjax.models.loading import hub
from circuitjax.requests.method import METHODS
from examples import explain_capital, ioi_heads
from tests import tiny
from tests.conftest import GPT2
from tests.features.plain import Sae

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SKILLS = "circuitjax.cli.skills"
SMALL = {"num_examples": 4, "num_eval": 4}
# Flags for each command that make it quick. The last of a repeated flag counts.
QUICK = {
    "attribute": ["--num_examples=2"],
    "evaluate": ["--num_examples=2", "--num_random=0"],
    "explain": ["--top_n=20"],
    "reuse": ["--num_examples=4", "--num_eval=4", "--num_controls=1"],
    "skills": ["--num_examples=2", "--parts=paths"],
}


def blocks(page):
    return re.findall(r"^```(bash|python|csv)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def substitute(tmp_path_factory):
    """GPT-2's tokenizer and distilgpt2's depth, at a width of 8."""
    folder = tmp_path_factory.mktemp("substitute")
    tiny.hugging_face("gpt2", layers=6, n_head=2, n_embd=8, vocab_size=50257).save_pretrained(
        folder
    )
    tokenizer = hub.fetch(GPT2, None).folder / "tokenizer.json"
    (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    return dataclasses.replace(hub.fetch(str(folder), None), commit="0" * 40)  # As on the hub.


def run_line(line, is_long):
    words = shlex.split(re.sub(r"\$\w+", "1", line.rpartition("&& ")[2]), comments=True)
    place = next(
        (i for i, w in enumerate(words) if re.search(r"circuitjax$|experiments/", w)), None
    )
    if place is None or "pip" in words[0]:
        return
    program, *arguments = words[place:]
    if is_long or program.endswith(".py") or "--distributed" in arguments:  # Only their flags.
        name = f"experiments.{Path(program).stem}"
        if not program.endswith(".py"):
            name = f"circuitjax.cli.{arguments.pop(0)}"
        parsed, arguments = [], [each for each in arguments if each != "--distributed"]
        module = importlib.import_module(name.replace("experiments.language_skills", SKILLS))
        binary.run("", module.define, lambda values, *_: parsed.append(values), arguments)
        assert parsed
    else:
        quick = QUICK.get(arguments[0], []) + ["--train_steps=2"] * (
            "--method=learned" in arguments
        )
        main([*arguments, *quick])
        outs = [each.removeprefix("--out=") for each in arguments if each.startswith("--out=")]
        assert "--dry_run" in arguments or all(Path(out, "report.html").exists() for out in outs)


def check_values(names):
    """The weights are random, so results are held to sums and to other ways of finding them."""
    for found in names.values():
        if isinstance(found, circuitjax.Scores):
            assert np.isfinite(found.mean).all() and found.mean.any()
            if found.level == "edge" and found.method == "secant":
                into_logits = found.mean[np.strings.endswith(found.names, "->logits")].sum()
                assert into_logits == pytest.approx(
                    (found.corrupted - found.clean).mean(), abs=1e-3
                )
        elif isinstance(found, circuitjax.Activations):
            plain = [names["model"].transformer(np.array(ids))[-1] for ids in found.ids]
            np.testing.assert_allclose(found.logits, plain, atol=1e-3)
        elif isinstance(found, circuitjax.DirectAttribution):
            total = found.to_frame()["attribution"].sum()
            assert total == pytest.approx(found.total.mean(), abs=1e-3)
        elif isinstance(found, circuitjax.Evaluation):
            whole = found.curve.query("fraction == 1")["faithfulness"]
            np.testing.assert_allclose(whole, 1, atol=1e-3)


@pytest.mark.accept("poor_dictionary")  # Its weights are random.
@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem != "tutorial"],
    ids=lambda p: p.name,
)
def test_a_pages_examples_run(page, substitute, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(hub, "fetch", lambda model, revision: substitute)
    for name in "experiments", "models":
        Path(name).symlink_to(ROOT / name)
    sae = Sae.random("m0", 8, size=64).save(
        tmp_path / "hub/blocks.4.hook_resid_pre", hook_name="blocks.4.hook_resid_pre", metadata={}
    )
    download = hub.download
    monkeypatch.setattr(
        hub, "download", lambda name, *rest: sae.parent if "SAE" in name else download(name, *rest)
    )
    names = {}
    for kind, code in blocks(page):
        for name, size in SMALL.items():
            code = re.sub(rf"\b{name}=\d+", f"{name}={size}", code)
        if kind == "csv":
            Path("pairs.csv").write_text(code)
        elif kind == "bash":
            for line in re.sub(r"\\\n", "", code).replace("--command='", "").splitlines():
                run_line(line.removesuffix("'"), page.stem.endswith("results"))
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, names)
            check_values(names)


def test_the_manual_lists_every_method():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/circuits.md").read_text("utf-8"))
    assert set(METHODS) <= set(listed)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "BUILD_NOTES.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in circuitjax.__all__ if f"`{name}" not in text] == []


def test_the_example_finds_the_known_ioi_heads():
    heads = ioi_heads.main(num_examples=16, top=12)
    assert {"a9.h9", "a10.h7", "a8.h6", "a7.h9", "a5.h5"} <= set(heads)
    assert len(ioi_heads.KNOWN.keys() & heads) >= 10


def test_the_example_changes_the_generated_capital(capsys):
    texts = explain_capital.main(GPT2, "London is the capital of England. Paris is the capital of")
    assert texts[1].startswith(" France") and not texts[0].startswith(" France")
    assert repr(texts[0]) in capsys.readouterr().out
