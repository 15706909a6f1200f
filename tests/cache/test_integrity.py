"""The cache under threads, damage and readers that look alike."""

import errno
import functools
import json
import random
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import documents, jsonl, pieces, rows, write
from samples import DOCUMENTS, TEXTS, read

from hf_multifile import MultiFileDataset, cli


def test_threads_that_first_use_one_dataset(tok, tiny_pieces):
    for at in range(12):
        write(f"c/{at}.jsonl", jsonl(TEXTS[at * 10 : at * 10 + 10]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for turn in range(10):
            dataset = read("c", tok, token_cache_dir=f"cache{turn}")
            train, test = dataset.train_test_split(20).values()
            with ThreadPoolExecutor(4) as pool:
                calls = [train.__len__, test.prepare, dataset.prepare, dataset.__len__]
                found = [future.result() for future in list(map(pool.submit, calls))]
            assert [getattr(each, "rows", each) for each in found] == [100, 20, 120, 120]
            assert rows(dataset) == rows(read("c", tok, token_cache_dir=f"cache{turn}")) == DOCUMENTS[:120]
    finally:
        sys.setswitchinterval(interval)


def nth(index, file, name):
    yield file.read().decode().split("|")[index]


class Nth:
    def __init__(self, index):
        self.index = index

    def __call__(self, file, name):
        return nth(self.index, file, name)


@pytest.mark.parametrize(
    "make",
    [
        lambda index: lambda file, name: nth(index, file, name),
        lambda index: functools.partial(nth, index),
        lambda index: Nth(index).__call__,
        Nth,
    ],
)
def test_readers_without_a_name_of_their_own(make, tok):
    write("a.bar", "5|6")
    datasets = [read("a.bar", tok, reader=make(index), reader_version=1) for index in (0, 1, 0)]
    assert [(rows(each), each.report.files_tokenized) for each in datasets] == [([[5]], 1), ([[6]], 1), ([[5]], 0)]


def test_a_changed_digit_in_a_memo_or_the_summary(tok, tiny_pieces, cache):
    def everything():
        dataset = read("a.jsonl", tok)
        return rows(dataset), dataset.fingerprint, dataset.locate(-1), dataset.report.tokens

    write("a.jsonl", jsonl(TEXTS[:30]))
    expected, rng = everything(), random.Random(0)
    for _ in range(20):
        for path in sorted(cache.glob("v1/*/memos/*")):
            data = path.read_text()
            at = rng.choice([digit.start() for digit in re.finditer(r"\d", data)])
            path.write_text(data[:at] + str((int(data[at]) + 1) % 10) + data[at + 1 :])
        assert everything() == expected


def test_verify_removes_a_piece_with_a_changed_token(tok, tiny_pieces, cache, capsys):
    def verify():
        assert cli.main(["cache", "verify", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["damaged"]

    fingerprint = read(write("a.jsonl", jsonl(TEXTS)), tok).fingerprint
    assert verify() == []
    victim = pieces(cache)[3]
    data = bytearray(victim.read_bytes())
    data[data.index(b'{"engine"') - 2] ^= 1
    victim.write_bytes(data)
    assert rows(read("a.jsonl", tok)) != DOCUMENTS
    assert (verify(), victim.exists()) == ([str(victim)], False)
    dataset = read("a.jsonl", tok)
    assert (rows(dataset), dataset.fingerprint, verify()) == (DOCUMENTS, fingerprint, [])


def test_readers_of_two_scripts_are_told_apart(tok):
    write("a.bin", "any")
    for word in 5, 6:
        write("script.py", f"def own(file, name):\n    yield '{word}'\n\nfound = tokenize(own)")
        given = {"tokenize": lambda reader: rows(read("a.bin", tok, reader=reader, reader_version=1))}
        assert runpy.run_path("script.py", given, "__main__")["found"] == [[word]]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), OSError("Memory mapping file failed")])
def test_verify_keeps_a_piece_that_cannot_be_read(error, tok, cache, capsys, monkeypatch):
    def fail(path):
        raise error

    len(read(write("a.txt", "5"), tok))
    before = sorted(cache.rglob("*"))
    monkeypatch.setattr(pa, "memory_map", fail)
    assert cli.main(["cache", "verify", "--json"]) == 0
    printed = capsys.readouterr()
    assert (json.loads(printed.out)["damaged"], sorted(cache.rglob("*"))) == ([], before)
    assert json.loads(printed.out)["unreadable"] == list(map(str, pieces(cache)))
    assert f"({error}). It is kept" in printed.err


@pytest.mark.parametrize("cut", [0, 20, -1])
def test_verify_removes_a_piece_that_is_cut(cut, tok, cache, capsys):
    len(read(write("a.txt", "5"), tok))
    (piece,) = pieces(cache)
    piece.write_bytes(piece.read_bytes()[:cut])
    assert cli.main(["cache", "verify"]) == 0
    assert "1 damaged" in capsys.readouterr().out and not piece.exists()


def test_the_listing_passes_over_files_that_a_build_has_just_renamed(tok, cache, capsys, monkeypatch):
    def glob(folder, pattern, real=Path.glob):
        return [*real(folder, pattern), *([folder / pattern.replace("*", "gone.tmp")] if "/" in pattern else [])]

    len(read(write("a.txt", "5"), tok))
    monkeypatch.setattr(Path, "glob", glob)
    assert cli.main(["cache", "--json"]) == 0
    assert [each["pieces"] for each in json.loads(capsys.readouterr().out)["caches"]] == [1]


@pytest.mark.parametrize("place", [*range(0, 48, 4), "tail"])
def test_a_damaged_header_or_tail_is_found_on_opening(place, tok, cache):
    expected = rows(MultiFileDataset(write("a.jsonl", jsonl(documents(50))), tok, 8))
    (piece,) = pieces(cache)
    data = bytearray(piece.read_bytes())
    if place == "tail":
        data[-300:] = bytes(300)
    else:
        data[place] ^= 1
    piece.write_bytes(data)
    assert rows(dataset := MultiFileDataset("a.jsonl", tok, 8)) == expected and dataset.report.files_tokenized == 1


def test_no_hash_is_made_of_a_flipped_bit(tok, cache):
    def deduplicated(**options):
        return rows(MultiFileDataset("a.jsonl", tok, 8, **options).deduplicate())

    MultiFileDataset(write("a.jsonl", jsonl(documents(50))), tok, 8).prepare()
    (piece,) = pieces(cache)
    data = bytearray(piece.read_bytes())
    data[-300] ^= 1
    piece.write_bytes(data)
    with pytest.raises(OSError, match="is damaged, and was deleted"):
        deduplicated()
    assert deduplicated() == deduplicated(token_cache_dir="other")
