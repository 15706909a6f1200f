import codecs
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import documents, jsonl, rows, text, write
from samples import CODECS, DOCUMENTS, FORMATS, TEXT_FORMATS, TEXTS, read, tar, texts, zipped

from hf_multifile import BadRecordError, MultiFileDataset
from hf_multifile.reading import slices

# Other spellings of a format that the quick tests already read with every codec.
SPELLINGS = ("lines.json", "strings.json", "semicolon.csv", "tab.CSV", "titled.csv")


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n in SPELLINGS else n for n in FORMATS])
@pytest.mark.mostly_slow
def test_every_format_and_codec_gives_the_same_ids(name, tok, several_parts):
    fingerprint = read(write("plain.txt", FORMATS["a.txt"]), tok).fingerprint
    for suffix, compress in CODECS.items():
        dataset = read(write(name + suffix, compress(FORMATS[name])), tok)
        assert rows(dataset) == DOCUMENTS
        assert dataset.fingerprint == fingerprint


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_bom_crlf_encodings_and_joined_frames(name, tok, several_parts):
    windows = TEXT_FORMATS[name].replace("\n", "\r\n")
    data = codecs.BOM_UTF8 + windows.encode()
    assert rows(read(write(name, data), tok)) == DOCUMENTS
    for suffix in (".gz", ".zst"):
        assert (
            rows(read(write(name + suffix, CODECS[suffix](data[:999]) + CODECS[suffix](data[999:])), tok)) == DOCUMENTS
        )
    with pytest.raises(BadRecordError, match="encoding="):
        len(read(write(name, windows.encode("utf-16")), tok))
    assert rows(read(name, tok, encoding="utf-16")) == DOCUMENTS


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_what_a_document_is(newline):
    write("a.txt", "\n a \nb\n \n\nc\n".replace("\n", newline))
    assert texts("a.txt", sample_by="document") == ["\n a \nb\n \n\nc\n"]
    assert texts("a.txt", sample_by="paragraph") == [" a \nb", "c"]
    assert texts("a.txt") == [" a ", "b", "c"]


def test_paragraphs_across_pieces(tok, tiny_pieces):
    gaps = ["\n\n", "\r\n\r\n", "\n \t\n\n\n"]
    content = "".join(item.replace(" ", "\n", 1) + gaps[at % 3] for at, item in enumerate(TEXTS))
    for name, data in ("a.txt", content), ("a.txt.gz", gzip.compress(content.encode())):
        assert rows(read(write(name, data), tok, sample_by="paragraph")) == DOCUMENTS


def test_only_lf_ends_a_record():
    odd = ["a\u2028b\u0085c\fd\re\x1cf", "null", "text", '"open', "NA"]
    assert texts(write("a.txt", "\n".join(odd))) == odd
    assert texts(write("a.tsv", "\n".join(["text", *odd]))) == odd
    assert texts(write("a.jsonl", "\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in odd))) == odd
    assert texts(write("a.csv", "\n".join(["text", *odd[:3], '"two\r\nlines, ""q"""']))) == [
        *odd[:3],
        'two\nlines, "q"',
    ]


def test_a_space_after_the_separator_is_text_unless_the_header_has_one_too():
    assert texts(write("a.csv", 'id, text\n1, a\n2, "b, c"\n')) == ["a", "b, c"]
    assert texts(write("b.csv", "id,text\n1, a\n")) == [" a"]


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_cr_line_ends(name, tok, several_parts):
    assert rows(read(write(name, TEXT_FORMATS[name].replace("\n", "\r")), tok)) == DOCUMENTS


def test_nested_columns_and_differing_metadata(tok):
    write("a.jsonl", '{"Body": {"en": "5"}, "score": NaN}\n{"body.en": "6", "tags": [1]}\n')
    pq.write_table(pa.Table.from_pylist([{"body": {"EN": "7", "de": "9"}, "x": b"\0"}]), "b.parquet")
    datasets.Dataset.from_list([{"body": {"en": "8"}}]).save_to_disk("c")
    assert rows(read(["a.jsonl", "b.parquet", "c"], tok, text_column="body.en")) == [[5], [6], [7], [8]]


@pytest.mark.parametrize("name", ["array.json", "semicolon.csv", "a.parquet", "file.arrow"])
def test_a_missing_column_lists_those_found(name, tok):
    with pytest.raises(BadRecordError, match=r'(?i)"body" among .*text.*text_column='):
        len(read(write(name, FORMATS[name]), tok, text_column="body"))


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"text": null}', '"text" is null'),
        (b'{"body": "5"}', "no single column"),
        (b'{"text": 5}', "is int 5, not text"),
        (b'{"text": "\\ud800"}', "lone surrogate"),
        (b'{"text": "5', "not one JSON value"),
        (b'{"text": "\xe9"}', "encoding="),
        (b"[5]", "not an object"),
    ],
)
def test_a_bad_record_deep_in_a_file(line, cause, suffix, tok, several_parts, caplog):
    lines = FORMATS["a.JSONL"].split(b"\n")
    name = write("b.jsonl" + suffix, CODECS[suffix](b"\n".join([*lines[:250], line, *lines[250:], line])))
    for _ in ("cold", "warm"):
        with pytest.raises(BadRecordError, match=cause) as error:
            len(read(name, tok))
        assert (error.value.file, error.value.line) == (name, 251)
        assert str(error.value).startswith(f"{name}, line 251: ")
        caplog.clear()
        dataset = read(name, tok, on_bad_record="skip")
        assert (rows(dataset), dataset.report.records_skipped) == (DOCUMENTS, 2)
        assert caplog.text.count("Skipping") == 1


@pytest.mark.parametrize(
    "name, content, line, cause",
    [
        ("a.csv", 'id,text\n1,"5\n6"\n2,5,6\n', 4, "3 column"),
        ("a.csv", 'title\nid,text\n1,5\n2,"5\n3,6\n', 4, "quotes do not pair up"),
        ("a.csv", "text,Text\n5,6\n5\n", 3, "1 column"),
        ("a.csv", "text,text\n5,6\n", 1, "twice"),
        ("a.json", '[\n{"text": "5"},\n{"text":\nnull}]', 3, "is null"),
        ("a.json", '[\n{"text": "5"},\n{"text": "6"}', 3, "breaks off"),
        ("a.json", '["5"]\n["6"]', 2, "out of place"),
        ("a.json", '["5",\n"6"\n"7"]', 3, "out of place"),
        ("a.json", '["5",\nv!]', 2, "Expecting value"),
        ("a.bin", "\x89PNG\r\n\0\0", 2, "binary"),
    ],
)
def test_other_bad_input(name, content, line, cause, tok):
    with pytest.raises(BadRecordError, match=f"^{name}, line {line}: .*{cause}"):
        len(read(write(name, content), tok))


def test_a_long_json_array_on_one_line(tok):
    many = documents(400, 1500, shortest=1000)
    assert rows(read(write("a.json", json.dumps([{"text": text(ids)} for ids in many])), tok)) == many


def test_a_null_in_parquet_has_its_record_number(tok, tiny_pieces):
    pq.write_table(pa.table({"text": [*TEXTS, None]}), "a.parquet", row_group_size=50)
    with pytest.raises(BadRecordError, match="line 301: .* is null"):
        len(read("a.parquet", tok))


@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
def test_cp1252_names_the_line_and_then_works(sample_by, tok, tiny_pieces):
    write("a.txt", ("5 6 7\n" * 500 + "café ’\n").encode("cp1252"))
    with pytest.raises(BadRecordError, match="a.txt, line 501: .*encoding="):
        len(read("a.txt", tok, sample_by=sample_by))
    assert "café ’" in texts("a.txt", sample_by=sample_by, encoding="cp1252")[-1]


CUT = {f"a.txt{suffix}": compress(FORMATS["a.txt"]) for suffix, compress in CODECS.items() if suffix}
CUT |= {name: FORMATS[name] for name in ("a.tar", "a.zip", "a.parquet", "file.arrow", "stream.arrow")}
CUT["a.tgz"] = gzip.compress(FORMATS["a.tar"])


@pytest.mark.parametrize("name", CUT)
def test_a_file_cut_in_half_is_never_served(name, tok, tiny_pieces):
    write(name, CUT[name][: len(CUT[name]) // 2])
    for _ in ("cold", "again"):
        with pytest.raises(OSError, match=f"^{name} cannot be read to its end"):
            len(read(name, tok, on_bad_record="skip"))


@pytest.mark.parametrize("size", [1024, 1100, 2048])
def test_a_tar_cut_between_members_is_noticed(size, tok):
    with pytest.raises(OSError, match="a.tar cannot be read"):
        len(read(write("a.tar", tar({"a.txt": b"5", "b.txt": b"6"})[:size]), tok))


@pytest.mark.parametrize("name, pack", [("w.tar", tar), ("w.zip", zipped)])
def test_members_by_pattern(name, pack, tok):
    write(name, pack({"w/train10": b"7", "w/notes.txt": b"9 9", "w/train2": b"6"}))
    assert rows(read(f"{name}::train*", tok)) == rows(read(f"{name}::w/train*", tok)) == [[6], [7]]
    assert read(name, tok).report.files_left_out in ([f"{name}::w/train{n}" for n in o] for o in ((2, 10), (10, 2)))
    with pytest.raises(ValueError, match=f"{name}::dev\\* matches no data"):
        len(read(f"{name}::dev*", tok))


ENDING = {"text": ""}


def reader(file, name):
    first, second, third = file.read().decode().split("|")
    yield from (first, (second,), {"Text": third + ENDING["text"]})


def test_a_custom_reader_and_its_version(tok, monkeypatch):
    write("a.bar.gz", gzip.compress(b"5|6|7"))
    assert rows(read("a.bar.gz", tok, reader=reader, reader_version=1)) == [[5], [6], [7]]
    monkeypatch.setitem(ENDING, "text", " 8")
    assert rows(read("a.bar.gz", tok, reader=reader, reader_version=1)) == [[5], [6], [7]]
    assert rows(read("a.bar.gz", tok, reader=reader, reader_version=2)) == [[5], [6], [7, 8]]
    with pytest.raises(BadRecordError, match="b.bar, line 1: the reader raised"):
        len(read(write("b.bar", "5"), tok, reader=reader, reader_version=2))


def test_file_format_overrides_the_extension(tok):
    assert rows(read(write("a.data", jsonl(["5"])), tok, file_format="jsonl")) == [[5]]


def test_empty_files(tok):
    for name in ("e.txt", "e.jsonl", "e.csv", "e.json", "e.md.gz"):
        write(name, gzip.compress(b"") if name.endswith("gz") else "\n")
    with pytest.raises(ValueError, match="corpus is empty: its 5 file"):
        len(read("e.*", tok))
    assert rows(read(["e.*", write("good.txt", "5")], tok)) == [[5]]
    with pytest.raises(ValueError, match="too few for one row of block_size=8"):
        len(MultiFileDataset("good.txt", tok, 8))


def test_parts_agree_between_seeking_and_sequential_readers(monkeypatch):
    monkeypatch.setattr(slices, "PART_BYTES", 50)
    data = "".join(item + "\n" * (1 + at % 3) for at, item in enumerate(map(text, documents(200, 60)))).encode()
    for cuts in (slices.LINE, slices.PARAGRAPH):
        whole = [part.data for part in slices.raw_parts(io.BytesIO(data), "", cuts, by_line=True) if part.data]
        each = [
            next(slices.raw_parts(io.BytesIO(data), "", cuts, by_line=True, only=k)) for k in range(len(data) // 50 + 1)
        ]
        assert [part.data for part in each if part.data] == whole
        assert b"".join(whole) == data
