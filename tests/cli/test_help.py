import dataclasses
import importlib
import subprocess
import sys
from typing import ClassVar

import pytest
from absl import flags

import circuitjax
from circuitjax.cli import declare
from circuitjax.cli.main import COMMANDS, main
from circuitjax.requests.request import Request
from tests import tiny
from tests.conftest import GPT2

# Each of these takes longer to import than all of `--help` may.
PROGRAM = """
import sys
from circuitjax.cli.main import COMMANDS, main
for command in COMMANDS:
    main([command, "--help"])
sys.exit(", ".join({"jax", "numpy", "pandas", "matplotlib"} & sys.modules.keys()) or 0)
"""


def test_help_imports_nothing_slow():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_an_example(command, capsys):
    main([command, "--help"])
    text = capsys.readouterr().out
    assert f"circuitjax {command} " in text and len(text.splitlines()) <= 35
    assert "--logtostderr" not in text and "--coordinator" not in text


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_described(command):
    values = flags.FlagValues()
    importlib.import_module(f"circuitjax.cli.{command}").define(values)
    assert [name for name in values if not values[name].help.endswith(".")] == []


def test_a_field_gives_its_flags_type_default_bound_and_help():
    @dataclasses.dataclass
    class Settings(Request):
        """Some settings.

        Attributes:
          steps: How many steps
            to take.
          mode: Either `fast` or `slow`.
          sizes: The sizes.
        """

        steps: int | None = None
        mode: str = "fast"
        sizes: tuple[float, ...] = (1, 2.5)
        choices: ClassVar = {"mode": ("fast", "slow")}
        least: ClassVar = {"steps": 1}

    assert declare.flags_of(Settings) == {
        "steps": declare.Flag(int, "How many steps to take.", least=1),
        "mode": declare.Flag("fast", "Either fast or slow.", ("fast", "slow")),
        "sizes": declare.Flag(["1", "2.5"], "The sizes."),
    }


NEW_ROW = """
from circuitjax.requests import method as table
table.METHODS["novel"] = table.MethodRow("eap:Eap", "unheard-of", "a score")
table.GRADIENT_METHODS += ("novel",)
from circuitjax.cli.main import main
main(["attribute", "--help"])
main(["reuse", "--help"])
"""


def test_a_new_row_of_methods_reaches_the_help():
    text = subprocess.check_output([sys.executable, "-c", NEW_ROW], text=True)
    assert " ".join(text.split()).count("novel (unheard-of)") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check", "--model.*is required"),
        ("check --model=m --model_shards=0", "--model_shards=0: .*positive"),
        ("report", "Missing a required argument: 'folder'"),
        ("evaluate a b c", r"Too many .* got \['a', 'b', 'c'\]"),
    ],
)
def test_a_wrong_command_line_gets_one_line(words, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}.*$"):
        main(words.split())


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("atribute", "attribute"),
        ("attribute --task=ioi --per_exmaple", "per_example"),
        ("attribute --task=greaterthan", "greater_than"),
        ("attribute --task=ioi --metric=logitdiff", "logit_diff"),
        ("attribute --task=ioi --show=L9H6", "a9.h6"),
        ("attribute --task=ioi --show=a9.h12", r"a9\.h\d"),
        ("attribute --task=ioi --level=edge --show=a9.h9->logit", "a9.h9->logits"),
        ("attribute --task=ioi --method=eap-ig", "eap_ig"),
        ("reuse --tasks=ioi --parts=necesity", "necessity"),
        ("skills --skills=inducton", "induction"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(words, meant, tmp_path):
    with pytest.raises(SystemExit, match=f"Did you mean:? {meant}"):
        main([*words.split(), f"--model={GPT2}", f"--out={tmp_path}/run"])
    assert not (tmp_path / "run").exists()


def test_parts_are_found_by_name_in_python():
    scores = circuitjax.attribute(tiny.model("gpt2"), tiny.task())
    assert scores["m0"] == scores.mean[4]
    circuit = circuitjax.Circuit.of(scores)
    assert circuit.keeping(["m0", "a0.h1"]).kept.nonzero()[0].tolist() == [1, 4]
    for find in scores.__getitem__, circuit.keeping:
        with pytest.raises(circuitjax.InputError, match=r"Did you mean a1\.h2\?"):
            find("1.2")


def test_the_program_reads_a_model_without_importing_torch_or_leaving_it_hidden(tmp_path):
    folder = tiny.save(tiny.hugging_face("gpt2"), tmp_path / "model")
    code = "from circuitjax.cli.main import main, sys; main(); assert 'torch' not in sys.modules"
    flags = f"--model={folder}", "--dry_run", "--text=a"
    subprocess.run([sys.executable, "-c", code, "explain", *flags], check=True)
