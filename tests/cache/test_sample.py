"""take_tokens: a seeded part of a corpus."""

import gzip
import json
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import documents, jsonl, pieces, rows, text, write
from servers import WebServer

from hf_multifile import DataArguments, MultiFileDataset

CORPUS = documents(1200, shortest=5)


def take(files, tok, tokens, **options):
    return MultiFileDataset(files, tok, 99, chunking="split", add_eos=False, take_tokens=tokens, **options)


def write_corpus(kind):
    """Returns the documents of each file."""
    if kind == "small":
        files = {f"c/{at}.jsonl": CORPUS[at : at + 4] for at in range(0, 1200, 4)}
    else:
        files = {f"c/{at}.{kind}": CORPUS[at : at + 600] for at in (0, 600)}
    for name, part in files.items():
        content = "\n".join(map(text, part)) if kind == "txt" else jsonl(part)
        write(name, gzip.compress(content.encode()) if "gz" in kind else content)
        if kind == "parquet":
            pq.write_table(pa.table({"text": list(map(text, part))}), name, row_group_size=9)
    return files


@pytest.mark.parametrize("kind", ["small", "jsonl", "txt", "parquet", "jsonl.gz"])
@pytest.mark.mostly_slow
def test_a_part_follows_the_files_and_the_seed_alone(kind, tok, tiny_pieces, cache, caplog):
    files = write_corpus(kind)
    small = rows(dataset := take("c", tok, 500, num_proc=2))
    assert sum(map(len, small[:-1])) < 500 <= sum(map(len, small)) == dataset.report.tokens
    assert sum(dataset.report.by_file["documents"].to_pylist()) == len(small) == dataset.report.documents
    assert "gz" in kind or len(pieces(cache)) < 25
    before = {path: path.stat().st_ino for path in pieces(cache)}
    large = take("c", tok, 3000)
    assert rows(large)[: len(small)] == small and before.items() <= {p: p.stat().st_ino for p in pieces(cache)}.items()
    assert [files[file][line - 1] for row in range(len(large)) for file, line in large.locate(row)] == rows(large)
    again = take("c", tok, 500)
    assert (rows(again), again.report.files_tokenized, again.fingerprint) == (small, 0, dataset.fingerprint)
    assert any(rows(take("c", tok, 500, take_seed=seed)) != small for seed in (1, 2, 3))
    assert "fewer than" not in caplog.text and sorted(rows(take("c", tok, 10**6))) == sorted(CORPUS)
    assert "fewer than take_tokens=1,000,000" in caplog.text
    shutil.move("c", "moved")
    assert rows(take("moved", tok, 500, num_proc=1, token_cache_dir="other")) == small


def test_a_long_document_is_taken_whole(tok, tiny_pieces):
    for at in range(3):
        write(f"{at}.txt", text(sum(CORPUS[at:40:3], [])))
    report = MultiFileDataset("*.txt", tok, 8, take_tokens=10).report
    assert report.documents == 1 and report.tokens in [len(sum(CORPUS[at:40:3], [])) for at in range(3)]


def test_skipped_files_and_filtered_records_do_not_count(tok, tiny_pieces):
    write("good.jsonl", "".join(json.dumps({"text": text(ids), "n": len(ids)}) + "\n" for ids in CORPUS))
    write("bad.jsonl", (b'{"text": "5 5", "n": 0}\n' * 9 + b'{"text": "\xff", "n": 0}\n') * 90)
    for _ in ("cold", "warm"):
        found = rows(take("*.jsonl", tok, 1000, on_bad_file="skip", filters=["n<9"]))
        assert sum(map(len, found)) >= 1000 and all(ids in CORPUS and len(ids) < 9 for ids in found)


def test_little_more_is_downloaded_than_is_used(tok):
    class Counting(MemoryFileSystem):
        protocol, store, pseudo_dirs, opened = "counting", {}, [""], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("counting://"))

        def _open(self, path, mode="rb", **options):
            self.opened.extend([path] * (mode == "rb"))
            return super()._open(path, mode, **options)

    fsspec.register_implementation("counting", Counting, clobber=True)
    for at in range(1000):
        Counting().pipe_file(f"/c/{at}.jsonl", jsonl(CORPUS[at : at + 3]).encode())
    dataset = take("counting://c/*.jsonl", tok, 400, num_proc=2)
    used = {dataset.locate(row)[0].file for row in range(len(dataset))}
    assert 8 < len(used) <= len(Counting.opened) <= len(used) + 2


def test_the_flags(tok):
    write_corpus("jsonl")
    files = sorted(map(str, Path("c").iterdir()))
    flags = {"train_data_files": files, "block_size": 99, "chunking": "split", "add_eos": False, "take_seed": 2}
    train, evaluation = DataArguments(**flags, take_tokens=[5e2], eval_data_files=files[0]).build(tok)
    assert rows(train) == rows(take(files, tok, 500, take_seed=2)) and len(evaluation) == 600
    train, _ = DataArguments(**flags, take_tokens=[100, 300]).build(tok)
    assert sorted(rows(train)) == sorted(
        sum((rows(take(f, tok, n, take_seed=2)) for f, n in zip(files, (100, 300), strict=True)), [])
    )
    with pytest.raises(ValueError, match="--take_tokens must be one number, or one for each of the 2"):
        DataArguments(**flags, take_tokens=[1, 2, 3]).build(tok)


def test_of_a_large_remote_parquet_file_only_some_row_groups_are_downloaded(tok, monkeypatch):
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 1 << 20)
    texts = [text(ids) for ids in documents(6000, 400, shortest=300)]
    pq.write_table(pa.table({"text": texts}), "a.parquet", row_group_size=300, compression="none")
    with WebServer().running() as server:
        server.files = {"a.parquet": Path("a.parquet").read_bytes()}
        dataset = MultiFileDataset(
            f"{server.url}/a.parquet", tok, 400, chunking="split", take_tokens=300_000, num_proc=1
        )
        lines = [dataset.locate(row)[0].line for row in range(len(dataset))]
        used, group = len({(line - 1) // 300 for line in lines}), len(server.files["a.parquet"]) / 20
        assert used == 3 and server.sent < (1.5 * used + 1) * group
    assert [text(row[:-1]) for row in rows(dataset)[:9]] == [texts[line - 1] for line in lines[:9]]
