"""A wrong result that a release stored is not served, and what it stored rightly is not made again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import rows
from release import misread


@pytest.fixture
def wrong(monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("aac33a6-misread.tar.xz"))
    monkeypatch.setenv("HF_MULTIFILE_CACHE", "cache")
    return json.loads(Path("answers.json").read_text())


@pytest.mark.parametrize("name", ["streams.txt.bz2", "empty.txt.gz", "pointer.txt"])
def test_a_bad_file_is_refused_now(name, wrong):
    with pytest.raises(OSError, match=name):
        len(misread.dataset(name))


@pytest.mark.parametrize("name, right", [("joined.tar", [5, 6]), ("joined.csv", [5, 6]), ("indented.jsonl", [5])])
def test_a_misread_file_is_read_again(name, right, wrong):
    dataset = misread.dataset(name)
    assert rows(dataset) == [[id_] for id_ in (*right, 7)] != wrong[name]
    assert dataset.report.files_tokenized == 1


def test_a_text_that_was_cut_in_a_token_is_tokenized_again(wrong):
    dataset = misread.dataset("long.jsonl")
    assert rows(dataset)[0] == misread.unigram()(misread.LONG)["input_ids"] != wrong["long.jsonl"][0]
    assert rows(dataset)[1] == wrong["long.jsonl"][1]


@pytest.mark.parametrize("place", [2, 3, 4, 5])
def test_a_changed_number_in_a_memo_without_a_check_value(place, wrong):
    for path in Path("cache").glob("v1/*/memos/*"):
        fields = json.loads(path.read_text())
        for run in fields["runs"]:
            run[place] += 1
        path.write_text(json.dumps(fields))
    dataset = misread.dataset("good.txt")
    assert (rows(dataset), dataset.report.tokens, dataset.report.files_tokenized) == ([[7]], 1, 0)
