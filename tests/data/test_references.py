"""The references of pairs are the texts in the files, whatever tokenizing and truncation have made of them."""

import json
import shutil

import pytest
from helpers import rows, write

from hf_multifile import MultiFilePairDataset, mix
from hf_multifile.data.references import read_references

PAIRS = [(str(at), f"Wort  {at} ist übrig") for at in range(5, 65)]


@pytest.mark.parametrize(
    "files, options",
    [
        ("a.tsv", {}),
        ("a.json", {"columns": ("in", "out")}),
        ("w/a.en", {"target_files": "w/a.de"}),
        ("w.zip::*.en", {"target_files": "w.zip::*.de"}),
    ],
)
def test_each_row_gets_its_own_target(files, options, tok, tiny_pieces):
    write("a.tsv", "".join(f"{a}\t{b}\n\n" for a, b in PAIRS))
    write("a.json", json.dumps([{"in": a, "out": b} for a, b in PAIRS]))
    for side, language in enumerate(("en", "de")):
        write(f"w/a.{language}", "\n".join(pair[side] for pair in PAIRS))
    shutil.make_archive("w", "zip", "w")
    dataset = MultiFilePairDataset(files, tok, 3, too_long="truncate", **options)
    test = dataset.train_test_split(0.3)["test"]
    for each in dataset, test, mix([test, dataset.select([7, 2, 7])]):
        assert read_references(each) == [dict(PAIRS)[str(id_)] for (id_,) in rows(each)]
