"""Bad records and bad files."""

import base64
import errno
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import EOS, jsonl, pieces, rows, text, write
from samples import DOCUMENTS, TEXTS, read, tar, zipped

from hf_multifile import BadRecordError, MultiFileDataset, MultiFilePairDataset, read_documents
from hf_multifile.cache.worker import Worker
from hf_multifile.reading import slices

BLOB = base64.b64encode(random.Random(0).randbytes(9 << 18)).decode()
BAD_FILES = {
    "b.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10",
    "d.txt": ("\n".join(TEXTS) + "\n5 café\n6").encode("latin-1"),
    "dd.txt": "5\ncafé".encode("latin-1"),
    "f.jsonl.gz": gzip.compress(jsonl(TEXTS).encode())[:-9],
    "ff.jsonl.gz": gzip.compress(jsonl(TEXTS[:1] * 50).encode())[:-9],
    "h.json": json.dumps(TEXTS)[:-1].encode(),
    "hh.csv": b"id,body\n1,5\n",
}


def parquet_with_bad_utf8(dictionary):
    values = pa.array([b"5", b"\xff", b"6"]).view(pa.string())
    pq.write_table(pa.table({"text": values}), "a.parquet", use_dictionary=dictionary)
    return "a.parquet"


@pytest.mark.parametrize(
    "make",
    [
        lambda: write("a.jsonl", jsonl(["5", BLOB, "6"])),
        lambda: write("a.txt", f"5\n{BLOB}\n6"),
        lambda: write("a.jsonl", jsonl(["5"]) + '{"m":' * 600 + "1" + "}" * 600 + "\n" + jsonl(["6"])),
        lambda: write("a.jsonl", jsonl(["5"]) + '{"text":' + "[" * 1020 + "]" * 1020 + "}\n" + jsonl(["6"])),
        lambda: write("a.jsonl", jsonl(["5"]) + "[" * 100_000 + "\n" + jsonl(["6"])),
        lambda: parquet_with_bad_utf8(True),
        lambda: parquet_with_bad_utf8(False),
    ],
)
def test_one_record_does_not_end_the_job(make, tok):
    name = make()
    with pytest.raises(BadRecordError, match=f'{name}, line 2: .*on_bad_record="skip"'):
        len(read(name, tok, on_bad_file="skip"))
    dataset = read(name, tok, on_bad_record="skip")
    assert (rows(dataset), dataset.report.records_skipped, dataset.locate(1)) == ([[5], [6]], 1, [(name, 3)])


def test_a_target_that_cannot_be_cut(tok):
    dataset = MultiFilePairDataset(write("a.tsv", f"5\t6\n7\t{BLOB}\n8\t9"), tok, 9, on_bad_record="skip")
    assert (rows(dataset, "labels"), dataset.report.skipped) == ([[6, EOS], [9, EOS]], {"bad records": 1})


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("sample_by, gap", [("line", "\n"), ("paragraph", "\n\n")])
def test_a_record_over_the_limit_is_skipped(sample_by, gap, suffix, tok, monkeypatch):
    monkeypatch.setattr(slices, "PART_BYTES", 3000)
    monkeypatch.setattr(slices, "LINE", slices.LINE._replace(limit=5000))
    monkeypatch.setattr(slices, "PARAGRAPH", slices.PARAGRAPH._replace(limit=5000))
    long = ("7 " if sample_by == "line" else "7\n") * 9000 + "7"
    content = gap.join([*TEXTS[:150], long, *TEXTS[150:], long])
    name = write("a.txt" + suffix, gzip.compress(content.encode()) if suffix else content)
    dataset = read(name, tok, sample_by=sample_by, on_bad_record="skip")
    assert (rows(dataset), dataset.report.records_skipped) == (DOCUMENTS, 2)
    assert dataset.locate(299) == [(name, content.count("\n", 0, content.rindex(TEXTS[-1])) + 1)]
    with pytest.raises(BadRecordError, match=f"line {150 * len(gap) + 1}: the record is over the limit"):
        len(read(name, tok, sample_by=sample_by))


@pytest.mark.parametrize("sample_by", ["line", "document"])
@pytest.mark.parametrize("small_parts", [False, True])
def test_bad_files_are_named_or_skipped_whole(sample_by, small_parts, tok, caplog, request, monkeypatch):
    if small_parts:
        request.getfixturevalue("tiny_pieces")
    for at, letter in enumerate("acegi"):
        write(f"{letter}.txt", TEXTS[at])
    for name, data in BAD_FILES.items():
        write(name, data)

    def errors():
        for name in BAD_FILES:
            with pytest.raises((OSError, ValueError), match=f'^{name}.*on_bad_file="skip"'):
                len(read(["a.txt", name], tok, sample_by=sample_by))

    def skips():
        caplog.clear()
        dataset = read("*", tok, sample_by=sample_by, on_bad_file="skip")
        assert (rows(dataset), list(dataset.report.files_skipped)) == (DOCUMENTS[:5], list(BAD_FILES))
        assert dataset.fingerprint == read("[acegi].txt", tok, sample_by=sample_by).fingerprint
        assert [dataset.locate(row)[0].file for row in range(5)] == [f"{letter}.txt" for letter in "acegi"]
        assert dataset.report.files_skipped["d.txt"].startswith("line 301: ")
        assert "'b.png': line 3: the file holds NUL" in str(dataset.report)
        assert caplog.text.count("Skipped 7 bad file") == 1

    errors()
    skips()
    errors()
    monkeypatch.setattr(Worker, "run", lambda *args: pytest.fail("read again"))
    skips()
    with pytest.raises(BadRecordError, match="^b.png"):
        len(read("*", tok, sample_by=sample_by))


def test_skipping_keeps_the_work_that_was_done(tok, cache, tiny_pieces):
    write("a.jsonl", jsonl(TEXTS))
    write("b.jsonl.gz", BAD_FILES["f.jsonl.gz"])
    with pytest.raises(OSError):
        len(read("*", tok))
    done = {path: path.stat().st_ino for path in pieces(cache)}
    dataset = read("*", tok, on_bad_file="skip")
    assert (rows(dataset), dataset.report.files_tokenized) == (DOCUMENTS, 0)
    assert {path: path.stat().st_ino for path in pieces(cache)} == done


def test_a_stream_serves_nothing_of_a_file_that_turns_out_bad(tok, tiny_pieces):
    write("a.jsonl.gz", gzip.compress(jsonl([text([9] * 40)] * 300).encode())[:-9])
    write("b.txt", "5 " * 400)
    stream = iter(MultiFileDataset("*", tok, 4, on_bad_file="skip").stream(1))
    assert {id_ for _ in range(50) for id_ in next(stream)["input_ids"].tolist()} == {5}


@pytest.mark.parametrize("name, pack", [("a.tar", tar), ("a.zip", zipped)])
def test_a_bad_member_goes_alone_and_a_damaged_archive_whole(name, pack, tok):
    data = pack({"a.txt": b"5", **BAD_FILES, "z.txt": b"6"})
    dataset = read(write(name, data) + "::*", tok, on_bad_file="skip")
    assert (rows(dataset), list(dataset.report.files_skipped)) == ([[5], [6]], [f"{name}::{n}" for n in BAD_FILES])
    dataset = read([write(name, data[: len(data) // 2]) + "::*", write("g.txt", "7")], tok, on_bad_file="skip")
    assert (rows(dataset), list(dataset.report.files_skipped)) == ([[7]], [name])


def test_aligned_files_are_skipped_together(tok):
    for name, content in {
        "a.en": "5\n\n6",
        "a.de": "7\n7",
        "b.en": "8",
        "b.de": "9",
        "c.en": "5",
        "c.de": "\0\0",
    }.items():
        write(name, content)
    dataset = MultiFilePairDataset("*.en", tok, 9, target_files="*.de", on_bad_file="skip")
    assert (rows(dataset, "labels"), dataset.report.skipped) == ([[9, EOS]], {})
    assert "a.de has 2" in dataset.report.files_skipped["a.en"]
    assert "c.de, line 1" in dataset.report.files_skipped["c.en"]


def test_a_file_without_a_safe_cut_is_a_bad_file_or_a_bad_record(tok):
    write("a.js", "5\n" + BLOB)
    write("b.txt", "6")
    assert list(read("*", tok, sample_by="document", on_bad_file="skip").report.files_skipped) == ["a.js"]
    assert read("*", tok, sample_by="document", on_bad_record="skip").report.records_skipped == 1


def test_a_corpus_of_bad_files_says_why(tok):
    with pytest.raises(ValueError, match="corpus is empty.*b.png .line 3: the file holds NUL"):
        len(read(write("b.png", BAD_FILES["b.png"]), tok, on_bad_file="skip"))


def test_a_fault_of_the_disk_is_never_skipped(tok):
    def reader(file, name):
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(BadRecordError, match="Input/output"):
        len(read(write("a.txt", "5"), tok, reader=reader, reader_version=1, on_bad_file="skip"))


@pytest.mark.parametrize("content", ["{\n", "\0\0"])
def test_a_name_cannot_steer_the_terminal(content, tok, caplog):
    name = write("a\x1b[2J.jsonl", jsonl(["5"]) + content)
    with pytest.raises(BadRecordError) as error:
        len(read(name, tok))
    report = read([name, write("b.txt", "5")], tok, on_bad_record="skip", on_bad_file="skip").report
    assert error.value.file == name
    for shown in str(error.value), caplog.messages[0]:
        assert "a\\x1b[2J.jsonl" in shown and "\x1b" not in shown + str(report)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.zip", "a.tar"])
def test_an_error_that_the_caller_is_handling_is_not_the_cause(name):
    members = {"a.jsonl": jsonl(TEXTS).encode()}
    write(name, {"a.zip": zipped(members), "a.tar": tar(members)}.get(name, BAD_FILES["f.jsonl.gz"])[:900])
    write("b.txt", "5")
    try:
        open("absent").close()
    except FileNotFoundError:
        assert list(read_documents([name, "b.txt"], on_bad_file="skip")) == ["5"]
        with pytest.raises(ValueError, match=f"{name} cannot be read to its end"):
            list(read_documents(name))
