"""The ids that 0.2.0 got from an inexact copy of a Unigram tokenizer are made again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import rows, tied_unigram
from release import copied


@pytest.fixture
def stored(monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("40d53de-copied.tar.xz"))
    monkeypatch.setenv("HF_MULTIFILE_CACHE", "cache")
    return json.loads(Path("answers.json").read_text())


def test_the_pieces_are_made_again_once(stored):
    for name, was_wrong in ("plain.txt", False), ("dashes.txt", True):
        dataset, right = copied.dataset(name), tied_unigram()(copied.FILES[name])["input_ids"]
        assert sum(rows(dataset), []) == right and (right != stored[name]) == was_wrong
        assert (dataset.report.files_tokenized, copied.dataset(name).report.files_tokenized) == (1, 0)


def test_a_wrong_piece_that_cannot_be_deleted_is_an_error(stored, monkeypatch):
    def refuse(path, missing_ok=False):
        raise PermissionError

    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.raises(OSError, match="may hold wrong ids of an earlier release"):
        len(copied.dataset("dashes.txt"))
