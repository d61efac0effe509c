"""The converter, on files in the layout of the authors' repository."""

import json
import re

import numpy as np
import pytest

from circuitjax.cli import binary
from circuitjax.errors import InputError
from circuitjax.studies.skills.records import Records
from experiments import convert_published_graphs as converter

FOLDERS = {
    "previous_token": "all_mix",
    "induction": "orcainductive",
    "icl_sst2": "icl_sst2",
    "icl_qa": "icl_qawiki",
}


def as_published(packed):
    """A graph as the authors save it. Their search takes the edges in the order of these loops."""
    bits, rows = iter(np.unpackbits(packed).tolist()), []
    for layer in range(1, 12):
        for circuit in range(29):
            row = [0.0] * 348
            for sender in range(29 * layer) if 1 <= circuit <= 25 else ():
                if 1 <= sender % 29 <= 25:
                    row[sender] = float(next(bits))
            rows.append({f"layer {layer} and circuit {circuit}": row})
    return rows


def write_repository(root, reference, published, samples):
    (root / "dataset").mkdir(parents=True)
    for path in (reference / "datasets").iterdir():
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        (root / "dataset" / f"{path.stem}.json").write_text(json.dumps(rows))
    for index in samples:
        skill = published["skill"][index]
        name = published["dataset_row" if "icl" in skill else "source_text"][index]
        name = re.sub(r'[:"?*/]', "_", str(name))
        path = root / "json_logs/token_by_token/gpt2xl" / FOLDERS[skill] / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        original, background, own = map(as_published, published["deleted"][index])
        path = path.with_stem(f"{name} copy") if path.exists() else path
        path.write_text(json.dumps([background, original, own]))


@pytest.mark.slow
def test_it_gives_the_reference_graphs_and_texts(reference_data, tmp_path, capsys):
    published = dict(np.load(reference_data / "skills/published_graphs.npz"))
    named = ["Please answer", "Beats Music is owned by", "Question: which joker is the high j"]
    samples = np.flatnonzero(np.isin(published["source_text"], named)).tolist()
    samples += [np.flatnonzero(published["skill"] == name)[3] for name in ("icl_sst2", "icl_qa")]
    write_repository(tmp_path, reference_data / "skills", published, samples)
    logs = tmp_path / converter.LOGS
    graphs = json.loads((logs / "all_mix/Beats Music is owned by.json").read_text())
    with_longer_prefix = [*graphs[:2], graphs[0], graphs[2]]
    (logs / "all_mix/Beats Music is owned by.json").write_text(json.dumps(with_longer_prefix))
    (logs / "all_mix/question_.json").write_text(json.dumps(graphs))  # It fits ":" and "?".
    (logs / "all_mix/wearing.json").write_text(json.dumps(graphs[:2]))
    (logs / "orcainductive/What would be an example of an.json").touch()
    (logs / "icl_sst2/self.json").write_text(json.dumps(graphs[:1]))

    flags = [f"--repository={tmp_path}", f"--out={tmp_path}/out"]
    binary.run("", converter.define, converter.run, flags)
    records = Records.load(tmp_path / "out")

    def entries(deleted, token_ids, skill):
        texts = [[[x for x in row if x >= 0] for row in each] for each in token_ids.tolist()]
        return sorted(zip(texts, skill.tolist(), map(bytes, deleted), strict=True))

    expected = entries(*(published[name][samples] for name in ("deleted", "token_ids", "skill")))
    assert len(expected) == 6
    assert entries(records.deleted, records.token_ids, records.skill) == expected
    assert (records.convention.senders, records.convention.mlp_norms) == ("layer0", 2)
    assert "previous_token: 3 samples from 5 files." in capsys.readouterr().out


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no graphs in json_logs"):
        converter.convert(tmp_path, None)
