"""What is plainly meant is read so, and what could be meant in two ways is refused with what to type."""

import datetime
import gzip
import importlib
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import jsonl, rows, write
from samples import read, tar, zipped

from hf_multifile import MultiFilePairDataset, read_documents


def texts(pattern, **options):
    return list(read_documents(pattern, **options))


def pairs(name, tok, **options):
    return [
        [*item["input_ids"][:1].tolist(), *item["labels"][:1].tolist()]
        for item in MultiFilePairDataset(name, tok, 9, **options)
    ]


@pytest.mark.parametrize(
    "train, test",
    [
        ("train.txt", "test.txt"),
        ("Train.md", "DEV.txt"),
        ("train-00000-of-00004.txt", "validation-00000-of-00001.txt"),
        ("train/a.txt", "sub/val/b.txt"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("train_data.txt", "eval_data.txt"),
    ],
)
def test_a_test_file_beside_a_training_file_is_refused(train, test):
    files = {train: b"5", test: b"6"}
    names = [write(f"test_run/{name}", data) for name, data in files.items()]
    for pattern in "test_run", "test_run/**/*", write("a.tar", tar(files)), write("a.zip", zipped(files)) + "::*":
        with pytest.raises(ValueError, match=f"takes the test data .*{test} along with .*one pattern for each"):
            texts(pattern)
    assert texts(names) == ["5", "6"]


def test_source_code_titles_and_braces_pass():
    for name in (
        "r/train.py",
        "r/test.py",
        "r/test/a.py",
        "b/train.txt",
        "b/The Turing Test.txt",
        "c/train.en",
        "c/val.en",
    ):
        write(name, "5")
    assert [len(texts(pattern)) for pattern in ("r/**/*.py", "b", "c/{train,val}.en")] == [3, 2, 2]
    with pytest.raises(ValueError, match="takes the test data c/val.en"):
        texts("c/*.en")


def test_most_bytes_of_a_folder_or_an_archive_are_not_passed_over():
    files = {"notes.txt": b"5", "part-00000": b"6 7 8"}
    for name, data in files.items():
        write(f"c/{name}", data)
    for pattern in "c", write("a.tar", tar(files)):
        with pytest.raises(ValueError, match="most of its bytes .* such as .*part-00000. Say which"):
            texts(pattern)
    assert texts("c/*.txt") == texts("c", exclude="part-*") == texts("a.tar::*.txt") == ["5"]


def test_read_documents_names_what_it_leaves_out_and_licences_in_jsonl_are_data(caplog):
    write("c/license-texts.jsonl", jsonl(["a long text"])), write("c/LICENSE-MIT.txt", "x" * 99)
    write("c/a.tar", tar({"a.txt": b"text", "a.png": b"."}))
    assert texts("c") == ["text", "a long text"]
    assert "Left out 2 file(s) or folder(s), such as ['c/LICENSE-MIT.txt', 'c/a.tar::a.png']" in caplog.text


def test_a_file_beside_its_compressed_copy_is_refused():
    write("c/a.jsonl", data := jsonl(["5"]).encode()), write("c/a.jsonl.gz", gzip.compress(data))
    with pytest.raises(ValueError, match="takes both c/a.jsonl and c/a.jsonl.gz"):
        texts("c")


@pytest.mark.parametrize(
    "name, data, remedy",
    [
        ("a.txt", jsonl(["5", "6"]).encode(), 'file_format="jsonl"'),
        ("a.warc.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: response\r\n\r\ntext"), "reader="),
        ("a.jsonl", gzip.compress(jsonl(["5"]).encode()), "Add .gz to its name"),
        ("a.csv", lzma.compress(b"text\n5\n"), "Add .xz to its name"),
    ],
    ids=["JSON lines", "WARC", "gzip", "xz"],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(name, data, remedy):
    with pytest.raises(OSError, match=remedy):
        texts(write(name, data))
    if "Add" not in remedy:
        assert len(texts(name, file_format="text")) == 1


def test_a_title_that_is_the_columns_name_is_no_header():
    assert texts(write("a.csv", "Text\nid;text\n1;hello\n")) == ["hello"]
    assert texts(write("b.csv", "text\nsome;text\nhello\nworld\n")) == ["some;text", "hello", "world"]


@pytest.mark.parametrize("flag", ["lang!=en and score>3", "lang==en OR lang=de", "score>3,lang==en", "a in x,y && b<2"])
def test_a_flag_with_two_conditions_is_refused(flag):
    with pytest.raises(ValueError, match="joins several conditions"):
        texts("a.jsonl", filters=[flag])


@pytest.mark.parametrize("value", ["War and Peace", "Love, and in time", "http://a/?b=1&c=2"])
def test_a_value_may_have_the_word_and(value):
    write("a.jsonl", f'{{"text": "{value}"}}\n{{"text": "other"}}')
    assert texts("a.jsonl", filters=[f"text=={value}"]) == [value]


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("us"), pa.timestamp("s", "UTC"), pa.string()])
@pytest.mark.parametrize(
    "condition", ["day>=2024-01-02", "day in 2024-01-02,2025-01-01", ("day", ">", datetime.date(2024, 1, 1))]
)
def test_a_date_in_a_filter_is_compared(kind, condition):
    days = pa.array([datetime.date(2024, 1, day) for day in (1, 2)]).cast(kind)
    pq.write_table(pa.table({"text": ["old", "new"], "day": days}), "a.parquet")
    assert texts("a.parquet", filters=[condition]) == ["new"]


@pytest.mark.parametrize("name, form", [("a.json", "[{}]"), ("a.jsonl", "{}")])
def test_field_is_refused_where_it_means_nothing(name, form):
    with pytest.raises(ValueError, match="field= means nothing"):
        texts(write(name, form.format('{"text": "outer", "data": [{"text": "inner"}]}')), field="data")


def test_pairs_lose_the_quotes_of_csv_and_dialogue_keeps_its_own(tok):
    assert pairs(write("a.tsv", '"5"\t"6"\n"7"\t"8"\n'), tok) == [[5, 6], [7, 8]]
    with pytest.raises(ValueError, match="line 2001: a cell is in quotes"):
        pairs(write("b.tsv", "5\t6\n" * 2000 + '"7 ""8"""\t9\n'), tok)
    assert len(pairs(write("c.tsv", '"5"\t"6"\n7\t"8" 9 ""\n'), tok)) == 2


def test_a_header_of_pairs_is_refused_and_a_last_tab_is_no_column(tok):
    with pytest.raises(ValueError, match=r'line 1: the line is a header.*columns=\("Src", "trg"\)'):
        pairs(write("a.tsv", "Src\ttrg\r\n5\t6\r\n"), tok)
    assert pairs("a.tsv", tok, columns=("Src", "trg")) == [[5, 6]]
    assert pairs(write("b.tsv", "5\t6\t\r\n9\t\n7\t8\t\t"), tok) == [[5, 6], [7, 8]]


def test_a_tsv_of_pairs_with_another_delimiter_is_refused(tok):
    with pytest.raises(ValueError, match='no line has a tab.*delimiter=";"'):
        pairs(write("a.tsv", "5;6\n7;8\n"), tok)
    assert pairs("a.tsv", tok, delimiter=";") == [[5, 6], [7, 8]]


def test_a_bom_inside_a_file_is_dropped(tok):
    write("a.txt", "\ufeff5\n\n\ufeff6\n")
    assert texts("a.txt", sample_by="line") == texts("a.txt", sample_by="paragraph") == ["5", "6"]
    assert pairs("a.txt", tok, target_files="a.txt") == [[5, 5], [6, 6]]


def test_an_edited_reader_gives_the_new_text(tok, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    write("a.txt", "unused")
    for ids in [5, 6], [7]:
        text = " ".join(map(str, ids))
        write(tmp_path / "edited_reader.py", f"TEXT = {text!r}\ndef pages(file, name):\n    yield TEXT\n")
        module = importlib.reload(importlib.import_module("edited_reader"))
        assert rows(read("a.txt", tok, reader=module.pages, reader_version=1)) == [ids]
