import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import circuitjax
from circuitjax.api import check
from circuitjax.cli.main import main
from circuitjax.models import families, reference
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


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2"])
def test_bfloat16_weights_meet_hugging_faces_in_float32_arithmetic(family, tmp_path):
    model = circuitjax.load_model(tiny.save(tiny.hugging_face(family), tmp_path), dtype="bfloat16")
    tokens = np.arange(8)
    theirs = reference.logits(model, tokens)
    assert check._error(check._in_float32(model.transformer, tokens), theirs) < 1e-4
    assert check._error(model.transformer(tokens), theirs) > 1e-3


def test_without_torch_it_says_that_the_port_was_not_checked(tmp_path):
    tiny.save(tiny.hugging_face("gpt2", layers=1), tmp_path)
    script = f"""
import sys
sys.modules["torch"] = None
from circuitjax.cli.main import main
main(["check", "--model={tmp_path}"])
"""
    environment = os.environ | tiny.QUICK_COMPILES
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    printed = done.stdout.decode()
    assert done.returncode == 1 and b"install what is named above" in done.stderr
    assert "port was NOT checked" in printed.splitlines()[-1] and "pip install torch" in printed


@pytest.mark.parametrize("has_words", [False, True])
def test_a_toy_model_that_cannot_spell_the_prompt_passes(has_words, tmp_path, capsys):
    tiny.hugging_face("gpt2", layers=1, vocab_size=3, n_positions=4).save_pretrained(tmp_path)
    if has_words:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0, "1": 1, "+": 2}))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        words.save(str(tmp_path / "tokenizer.json"))
    main(["check", f"--model={tmp_path}"])
    assert capsys.readouterr().out.count("  ok  ") == 6
