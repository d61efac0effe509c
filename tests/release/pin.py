"""Stores what the checked-out release writes: `python -m tests.release.pin COMMIT`.

Run it once, in a checkout of that commit, and never edit the folder that it makes.
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from circuitjax.runs.folder import remove_report
from tests import tiny
from tests.release import runs
from tests.runs import stopping


def main(commit):
    root = Path(__file__).parents[2]
    sys.path.append(str(root / "experiments"))
    home = root / "tests/data/releases" / commit
    tiny.save(tiny.hugging_face("llama", layers=3), home / "model")
    os.chdir(home)
    rows = [f"the {i}a{'.' * (i % 3)},the {i}b{'.' * (i % 3)}, x, y" for i in range(8)]
    Path("pairs.csv").write_text("\n".join(["clean,corrupted,correct,incorrect", *rows, ""]))
    Path("triples.csv").write_text("original,background,self\nab,a,b\ncd,c,d\n")

    for name in runs.FINISHED:
        runs.run(name, f"finished/{name}")
    for page in list(Path("finished").rglob("report.html")):  # Large, and drawn from the rest.
        remove_report(page.parent)
    for name in runs.KILLED:
        command = runs.FINISHED[name].split()
        with tempfile.TemporaryDirectory() as scratch:
            changes = stopping.run(command, Path(scratch) / "whole")[2]
            status = stopping.run(command, Path(scratch) / name, "SIGKILL", changes // 2)[0]
            assert status == -signal.SIGKILL
            shutil.copytree(Path(scratch) / name, f"killed/{name}")
    drop_own_paths(home)


def drop_own_paths(home):
    """A comparison names its two runs' folders."""
    manifest = home / "finished/comparison/run.json"
    manifest.write_text(manifest.read_text().replace(f"{home}/", ""))
    for note in home.rglob("commit_success.txt"):
        note.write_text(note.read_text().partition("/")[0] + note.parent.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
