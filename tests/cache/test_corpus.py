import errno
import gzip
import json
import os
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
import transformers
from helpers import documents, jsonl, number_tokenizer, pieces, rows, text, write

from hf_multifile import BadRecordError, MultiFileDataset
from hf_multifile.cache.folder import Cache, folders, prune
from hf_multifile.cache.format import Memo, Origin, Piece, Run, header
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.cache.worker import Worker
from hf_multifile.data.rows import table_of
from hf_multifile.reading import slices

DOCUMENTS = documents(200)


@pytest.fixture
def corpus(tiny_pieces):
    for at in range(10):
        write(f"c/{at}.txt", text(DOCUMENTS[at]))
    write("c/big.jsonl", jsonl(DOCUMENTS[10:100]))
    write("c/zipped.jsonl.gz", gzip.compress(jsonl(DOCUMENTS[100:]).encode()))


def read(tok, files="c", **options):
    return MultiFileDataset(files, tok, 99, chunking="split", add_eos=False, **options)


def test_nothing_is_tokenized_twice(corpus, tok, monkeypatch):
    first = read(tok)
    assert (first.report.files_tokenized, rows(first)) == (12, DOCUMENTS)
    monkeypatch.setattr(PieceBuilder, "make", lambda *args: pytest.fail("tokenized again"))
    tok("5 6", padding="max_length", truncation=True, max_length=1)
    tok.pad_token = tok.eos_token
    tok.save_pretrained("elsewhere")
    for options in ({}, {"overlap": 2}, {"mlm": True}, {"chunking": "pack"}, {"min_tokens": 4}):
        assert MultiFileDataset("c", "elsewhere", 7, sample_by="line", **options).report.files_tokenized == 0
    os.utime("c/3.txt")
    assert read(tok).report.files_tokenized == 0
    shutil.copytree("c", "moved")
    moved = read(tok, "moved")
    assert (moved.report.files_tokenized, moved.fingerprint, rows(moved)) == (0, first.fingerprint, DOCUMENTS)
    assert moved.locate(3) == [("moved/3.txt", 1)]


def test_a_warm_open_reads_no_file(corpus, tok, monkeypatch):
    read(tok).prepare()
    monkeypatch.setattr(Worker, "run", lambda *args: pytest.fail("read again"))
    assert rows(read(tok)) == DOCUMENTS


@pytest.mark.parametrize("sample_by", ["line", "document"])
def test_a_warm_open_reads_one_memo_and_maps_no_piece(tok, tiny_pieces, monkeypatch, sample_by):
    write("a.txt", "".join(text(ids) + "\n" for ids in DOCUMENTS))
    write("b.txt.gz", gzip.compress(Path("a.txt").read_bytes()))
    size, reads, read_memo = len(MultiFileDataset("*", tok, 9, sample_by=sample_by)), [], Cache.read
    monkeypatch.setattr(Cache, "read", lambda *args: reads.append(args) or read_memo(*args))
    monkeypatch.setattr(Piece, "__init__", lambda *args: pytest.fail("mapped a piece"))
    separators = 2 * len(DOCUMENTS) if sample_by == "line" else 2
    warm = len(MultiFileDataset("*", tok, 9, sample_by=sample_by))
    assert (warm, len(reads)) == (size, 1) == ((2 * sum(map(len, DOCUMENTS)) + separators) // 9, 1)


def summaries(cache):
    return [path for path in cache.glob("v1/*/memos/*") if "memos" in json.loads(path.read_bytes())]


def test_the_summary_tells_what_the_memos_tell(tok, tiny_pieces, cache, monkeypatch):
    """A cache without a summary, as the first release wrote it, opens whole and gains one."""

    def everything():
        dataset = read(tok, "*", on_bad_record="skip")
        places = [dataset.locate(row) for row in range(len(dataset))]
        with pytest.raises(BadRecordError, match="b.jsonl, line 91"):
            len(read(tok, "*"))
        return rows(dataset), places, dataset.report.records_skipped, dataset.report.files_left_out

    write("a.txt", "5")
    write("b.jsonl", jsonl(DOCUMENTS[:90]) + "{\n" + jsonl(DOCUMENTS[90:]) + "{\n")
    with zipfile.ZipFile("c.zip", "w") as archive:
        archive.writestr("README.md", "7")
        archive.writestr("d.txt", "\n6")
    lines = [("a.txt", 1), *(("b.jsonl", line) for line in range(1, 202) if line != 91), ("c.zip::d.txt", 2)]
    expected = [[5], *DOCUMENTS, [6]], [[place] for place in lines], 2, ["c.zip::README.md"]
    assert everything() == expected
    monkeypatch.setattr(Worker, "run", lambda *args: pytest.fail("read again"))
    assert everything() == expected
    (summary,) = summaries(cache)
    summary.unlink()
    assert (everything(), summaries(cache)) == (expected, [summary])


def test_pruning_keeps_the_memos_of_a_corpus_in_use(corpus, tok, cache):
    read(tok).prepare()
    in_use, arrays = set(cache.glob("v1/*/[mp]*/*")), set(cache.glob("v1/*/arrays/*"))
    read(tok, write("other.txt", "77")).prepare()
    for path in cache.rglob("*"):
        os.utime(path, (1, 1))
    read(tok).prepare()
    assert prune(folders(None)[0], 30) > 0
    assert set(cache.glob("v1/*/[mp]*/*")) == in_use
    assert set() < set(cache.glob("v1/*/arrays/*")) <= arrays


def test_only_added_and_edited_files_are_redone(corpus, tok, cache):
    before = read(tok).fingerprint
    write("c/4b.txt", "77")
    assert read(tok).report.files_tokenized == 1
    os.remove("c/4b.txt")
    for name in ("c/5.txt", "c/big.jsonl"):
        count, stamp, old = len(pieces(cache)), os.stat(name), Path(name).read_text()
        digit = max(at for at, char in enumerate(old) if char.isdigit())
        write(name, old[:digit] + ("8" if old[digit] == "9" else "9") + old[digit + 1 :])
        os.utime(name, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        edited = read(tok)
        assert (edited.report.files_tokenized, len(pieces(cache))) == (1, count + 1)
        assert edited.fingerprint != before
        assert rows(edited) == rows(read(tok, token_cache_dir=f"clean{count}"))


def test_another_tokenizer_never_gets_these_ids(corpus, tok):
    read(tok).prepare()
    assert rows(read(number_tokenizer(size=50))) == [[id_ if id_ < 50 else 3 for id_ in ids] for ids in DOCUMENTS]


def test_the_bar_counts_bytes_and_obeys_transformers(tok, capsys):
    read(tok, write("a.txt", "5 " * 1000)).prepare()
    assert "2.00k/2.00k" in capsys.readouterr().err
    transformers.logging.disable_progress_bar()
    try:
        read(tok, write("b.txt", "6")).prepare()
    finally:
        transformers.logging.enable_progress_bar()
    assert capsys.readouterr().err == ""


def test_overwrite_cache(corpus, tok, cache):
    read(tok).prepare()
    for path in cache.rglob("*"):
        os.utime(path, (1, 1))
    again = read(tok, overwrite_cache=True)
    assert (again.report.files_tokenized, rows(again)) == (12, DOCUMENTS)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, path.stat().st_size // 2), Path.write_bytes]
)
def test_damaged_pieces_and_memos_are_rebuilt(corpus, tok, cache, damage):
    read(tok).prepare()
    for victims in (pieces(cache)[::3], sorted(cache.glob("v1/*/memos/*"))[::3]):
        for path in victims:
            damage(path, b"") if damage is Path.write_bytes else damage(path)
        assert rows(read(tok)) == DOCUMENTS


def test_a_full_disk_keeps_the_finished_pieces(corpus, tok, cache, monkeypatch):
    def fsync(descriptor):
        if len(pieces(cache)) >= 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    dataset = read(tok)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space left.*token_cache_dir=") as error:
            dataset.prepare()
    kept = {path: path.stat().st_ino for path in pieces(cache)}
    assert (error.value.errno, len(kept) >= 5, list(cache.rglob("*.tmp"))) == (errno.ENOSPC, True, [])
    assert rows(dataset) == DOCUMENTS
    assert {path: path.stat().st_ino for path in kept} == kept


def test_a_file_that_changes_while_it_is_read(tok, monkeypatch):
    check = slices.require_text
    with monkeypatch.context() as patch:
        patch.setattr(slices, "require_text", lambda *args: write("a.txt", "7 8") and check(*args))
        with pytest.raises(OSError, match="a.txt changed while it was read"):
            len(read(tok, write("a.txt", "5 6")))
    assert rows(read(tok, "a.txt")) == [[7, 8]]
    assert rows(read(tok, write("a.txt", "5 6"))) == [[5, 6]]


def test_a_finished_cache_opens_read_only(corpus, tok, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    read(tok).prepare()
    shutil.copytree("c", "moved")
    write("new.txt", "5")
    for name in ("mkdir", "replace", "utime"):  # permission bits would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert rows(read(tok)) == rows(read(tok, "moved")) == DOCUMENTS
    with pytest.raises(OSError, match="Read-only"):
        len(read(tok, "new.txt"))


def test_format_1_is_as_documented(tok, cache):
    """Stored caches must open in every later release, so neither these bytes nor these names may change."""
    dataset = MultiFileDataset(write("a.txt", "5 6\n\n7 </s>\n"), tok, 9, chunking="split")
    assert rows(dataset) == [[5, 6, 1], [7, 1]]
    (piece,) = pieces(cache)
    meta = b'{"engine":"words","parts":{"%s":[0,2,0,null,0]}}' % piece.name.encode()
    start = struct.pack("<8sIIQQQQ", b"HFMULTI\0", 1, 2, 4, 2, 1, len(meta))
    assert piece.read_bytes() == start + struct.pack("<6I4H", 0, 2, 4, 1, 3, 1, 5, 6, 7, 1) + meta
    assert (piece.parent.parent.name, piece.name) == (
        "3b62345ba10d77c7a282b4283891cfa1",
        "e53e69190aa7c6c376aaecbe643f2049",
    )


def test_a_cache_of_more_than_2_to_the_32_tokens(tok):
    size, dataset = 2**31 + 5, MultiFileDataset(write("a.txt", "5"), tok, 2**16 + 1, drop_remainder=False)
    (corpus,) = table_of(dataset).corpora
    corpus.finish()
    (store := corpus.token_index).clear()
    for number in range(3):
        with open(store.cache.piece_path(str(number)), "wb") as file:
            file.write(header(2, size, 1, 0, 2) + struct.pack("<3IH", 0, size, number + 1, 10 + number))
            file.seek(2 * (size - 2), 1)
            file.write(struct.pack("<H", 20 + number) + b"{}")
            run = Run(str(number), file.tell(), 0, 1, size, 0, 0, False, False)
        store.append(Memo([run], [Origin(0, "", 0, 1)]))
    row, at = divmod(edge := 2 * (size + 1), 2**16 + 1)
    assert edge > 2**32 and (dataset.report.tokens_served, dataset.report.tokens_added) == (3 * size, 3)
    assert dataset[row]["input_ids"][at - 3 : at + 2].tolist() == [0, 21, 1, 12, 0]
    assert dataset[-1]["input_ids"][-2:].tolist() == [22, 1]
    assert [line for _, line in dataset.locate(row)] == [2, 3]
