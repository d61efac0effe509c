import dataclasses

import numpy as np
import pytest

import circuitjax
from circuitjax.cli.main import main
from circuitjax.models import families
from circuitjax.studies import check
from tests import tiny


def test_a_trained_model_passes(capsys):
    main(["check", "--model=EleutherAI/pythia-70m"])
    printed = capsys.readouterr().out
    assert "3,580 edges" in printed
    assert printed.count("  ok  ") == 6


def test_a_wrong_port_fails(tmp_path, monkeypatch, capsys):
    tiny.save(tiny.hugging_face("gemma2"), tmp_path)
    read = families.read_config
    monkeypatch.setattr(families, "read_config", lambda s: dataclasses.replace(read(s), windows=()))
    with pytest.raises(SystemExit, match="1 check"):
        main(["check", f"--model={tmp_path}"])
    assert "FAILED   The logits agree with Hugging Face" in capsys.readouterr().out


def test_the_reference_logits_are_not_rounded_to_bfloat16(tmp_path):
    model = circuitjax.load_model(tiny.save(tiny.hugging_face("gpt2"), tmp_path), dtype="bfloat16")
    logits = check._hugging_face(model, np.arange(4))
    assert (logits != logits.astype("bfloat16").astype("float32")).mean() > 0.9
