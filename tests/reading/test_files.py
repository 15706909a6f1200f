import builtins
import os

import pytest
import torch
from helpers import rows, write

from hf_multifile import MultiFileDataset


def files(patterns, tok, **options):
    return MultiFileDataset(patterns, tok, 8, **options).files


def test_constructing_reads_no_file_and_items_are_int64(tok, cache, monkeypatch):
    write("a.txt", "5 6 7")
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", lambda *args, **kwargs: pytest.fail(f"opened {args}"))
        dataset = MultiFileDataset("*.txt", tok, 4)
    assert not cache.exists()
    assert {key: (value.dtype, value.tolist()) for key, value in dataset[0].items()} == {
        "input_ids": (torch.int64, [5, 6, 7, 1]),
        "labels": (torch.int64, [-100, 6, 7, 1]),
    }


def test_pattern_order_then_natural_order_each_once(tok):
    for name in ("p10.txt", "p2.txt", "a.txt", "sub/p1.txt"):
        write(name, "5")
    os.symlink("a.txt", "link.txt")
    assert files(["p*.txt", "**/*.txt", "./a.txt"], tok) == ["p2.txt", "p10.txt", "a.txt", "sub/p1.txt"]
    assert files(["p10.txt", "p2.txt"], tok) == ["p10.txt", "p2.txt"]


def test_wildcards_skip_hidden_files_and_follow_linked_folders(tok):
    for name in ("c/a.txt", "c/.b.txt", "c/._a.txt", "c/__MACOSX/a.txt", "c/.git/a.txt", "elsewhere/z.txt"):
        write(name, "5")
    os.symlink("../elsewhere", "c/linked")
    assert files("c/**/*.txt", tok) == files("c", tok) == ["c/a.txt", "c/linked/z.txt"]
    assert files("c/.b.txt", tok) == ["c/.b.txt"]


def test_an_existing_path_is_literal(tok):
    write("d[1]/a[1].txt", "5")
    write("d1/a1.txt", "6")
    assert files("d[1]/a[1].txt", tok) == files("d[1]", tok) == ["d[1]/a[1].txt"]


def test_a_folder_takes_data_and_reports_the_rest(tok):
    for name in ("A.TXT", "README.md", "LICENSE.txt", "script.py"):
        write(f"c/{name}", "5")
    dataset = MultiFileDataset("c", tok, 2)
    assert dataset.files == ["c/A.TXT"]
    assert dataset.report.files_left_out == ["c/LICENSE.txt", "c/README.md", "c/script.py"]
    assert rows(MultiFileDataset("c/*.py", tok, 2)) == [[5, 1]]


def test_a_later_chdir_changes_nothing(tok, monkeypatch):
    dataset = MultiFileDataset(write("a.txt", "5"), tok, 2)
    monkeypatch.chdir("..")
    assert rows(dataset) == [[5, 1]]


def test_what_cannot_be_listed_is_named(tok):
    write("a.txt", "5")
    with pytest.raises(FileNotFoundError, match=r"No file matches '\*\.jsonl'"):
        files(["*.txt", "*.jsonl"], tok)
    with pytest.raises(ValueError, match="data_files is empty"):
        files([], tok)
    os.symlink("gone", "b.txt")
    with pytest.raises(FileNotFoundError, match="b.txt"):
        files("*.txt", tok)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"chunking": "pak"}, "chunking must be one of"),
        ({"sample_by": "word"}, "sample_by must be one of"),
        ({"overlap": 8}, "more than overlap"),
        ({"overlap": 1, "chunking": "pack"}, "overlap must be 0"),
        ({"mlm": True, "chunking": "pack"}, "with mlm"),
        ({"encoding": "klingon"}, "encoding must be"),
        ({"reader": iter}, "reader_version must be"),
        ({"num_proc": 0}, "num_proc must be"),
        ({"blocksize": 1}, "no option 'blocksize'"),
    ],
)
def test_options_are_checked_at_once(tok, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        files(write("a.txt", "5"), tok, **options)
