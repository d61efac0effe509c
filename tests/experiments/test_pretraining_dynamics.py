import math
import re
import weakref
from pathlib import Path

import jax
import pandas as pd
import pytest

from circuitjax.cli import binary
from circuitjax.cli.reuse import settings_of
from circuitjax.errors import InputError
from circuitjax.models.model import LazyModel
from circuitjax.studies.grids import reuse
from experiments import pretraining_dynamics
from tests import tiny

ROOT = Path(__file__).parents[2]
CARD = str(ROOT / "models" / "olmo-2-1b-checkpoints.toml")
STEPS = (0, 3, 60)

# The answer copies the prompt's first letter.
PAIRS = [(a, b, i) for i in range(3) for a in "wxyz" for b in "wxyz" if a != b]


def train(folder):
    import torch

    model, encode = tiny.hugging_face("olmo2"), tiny.byte_tokenizer().encode
    tokens = torch.tensor([encode(f"{a}{i}={a}") for a, _, i in PAIRS])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(max(STEPS) + 1):
        if step in STEPS:
            tiny.save(model, folder / f"step{step}")
        optimizer.zero_grad()
        logits = model(tokens[:, :-1]).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, tokens[:, -1]).backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
@pytest.mark.draws
def test_checkpoints_are_held_one_at_a_time_and_compiled_once(tmp_path, monkeypatch):
    train(tmp_path)
    rows = [f"{a}{i}=,{b}{i}=,{a},{b}" for a, b, i in PAIRS]
    (tmp_path / "copy.csv").write_text("\n".join(["clean,corrupted,correct,incorrect", *rows]))
    monkeypatch.chdir(tmp_path)
    load, weights, held, compiled = LazyModel.load, [], [], []

    def watched(source):
        held.append(sum(weight() is not None for weight in weights))
        model = load(source)
        weights.append(weakref.ref(model.transformer.embedding[...]))
        weights.append(weakref.ref(model.transformer))
        return model

    def listen(event, _, **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(len(held))

    monkeypatch.setattr(LazyModel, "load", watched)
    monkeypatch.setattr("circuitjax.hardware.tuning.MOST_KERNELS", 10**6)  # Earlier tests count.
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        flags = ["--checkpoints=" + ",".join(f"./step{step}" for step in STEPS), "--tasks=copy.csv"]
        more = ["--num_eval=24", "--top_k=30,50", "--thresholds=50,95", "--out=out"]
        binary.run("", pretraining_dynamics.define, pretraining_dynamics.run, flags + more)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert held == [0, 0, 0]
    assert max(compiled) == 1

    necessity = pd.read_csv("out/necessity.csv").query("top_k == 50 and threshold == 95")
    assert necessity["checkpoint"].tolist() == ["step0", "step3", "step60"]
    assert necessity["baseline"].iloc[0] < 0.5 and necessity["baseline"].iloc[-1] == 1
    assert necessity["can_do"].iloc[[0, -1]].tolist() == [False, True]
    wide = pd.read_csv("out/tables_19_to_23.csv").query("top_k == 50")
    assert wide["necessity copy"].tolist() == pytest.approx(
        list(necessity["necessity"]), nan_ok=True
    )
    assert wide["cannot_do"].iloc[0] == "copy"
    assert len(pd.read_csv("out/tables_14_to_18.csv")) == 6
    assert {path.stem for path in Path("out/figures").glob("*.png")} == {"reuse", "accuracy"}


def test_the_card_has_the_papers_checkpoints():
    cells = reuse.checkpoint_cells(CARD, [], None)
    billions = [
        0,
        3,
        5,
        9,
        17,
        32,
        53,
        76,
        399,
        797,
        1196,
        1594,
        1993,
        2391,
        2790,
        3209,
        3608,
        4001,
    ]
    assert [cell.label for cell in cells] == [*(f"{n}B" for n in billions), "anneal1", "anneal3"]
    assert [cell.model.endswith("early-training") for cell in cells] == [True] * 8 + [False] * 12
    for cell in cells:
        step, tokens = map(int, re.search(r"step(\d+)-tokens(\d+)B", cell.revision).groups())
        assert math.ceil(step * 512 * 4096 / 1e9) == tokens
    with pytest.raises(InputError, match="has no checkpoint '4B'"):
        reuse.checkpoint_cells(CARD, ["4B"], None)
    [cell] = reuse.checkpoint_cells("owner/model", ["refs/pr/1"], None)
    assert (cell.revision, cell.folder) == ("refs/pr/1", "runs/refs_pr_1")


@pytest.mark.parametrize(("scale", "count"), [("paper", 20), ("laptop", 4)])
def test_flag_files_are_valid(scale, count, monkeypatch):
    def check(values):
        assert settings_of(values).parts == ("reuse", "necessity")
        assert len(reuse.checkpoint_cells(values.model, values.checkpoints, None)) == count

    monkeypatch.chdir(ROOT)
    flags = [f"--flagfile=experiments/flags/pretraining_dynamics_{scale}.flags"]
    binary.run("", pretraining_dynamics.define, check, flags)
