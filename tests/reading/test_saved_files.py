"""Files as people and their tools really save them."""

import csv
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import jsonl, pairs_in, rows, write
from samples import DOCUMENTS, TABLE, TEXT_FORMATS, TEXTS, read, separated, texts

from hf_multifile import BadRecordError, MultiFilePairDataset

BOM = "\ufeff"


def pairs(name, tok, **options):
    return pairs_in(MultiFilePairDataset(name, tok, 9, **options))


def test_a_tsv_from_pandas():
    pd.DataFrame({"text": ['He said "hi"', "a, b"]}).to_csv("a.tsv", sep="\t")
    pd.DataFrame({"text": ['He said "hi"', "a, b"]}).to_csv("b.tsv", sep="\t", index=False)
    assert texts("*.tsv", file_format="csv") == ['He said "hi"', "a, b"] * 2
    assert texts("a.tsv", file_format="tsv") == ['"He said ""hi"""', "a, b"]
    with pytest.raises(ValueError, match='a.tsv, line 2: a cell is in quotes.*file_format="csv"'):
        texts("a.tsv")


@pytest.mark.parametrize("ending", ["\r\r\n", "\r"])
@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_line_ends_and_quotes_of_tables(name, delimiter, ending, quoting, tok, tiny_pieces):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows([*TABLE[:9], ["9", "x"]])
    assert texts(write(name, out.getvalue())) == [*TEXTS[:8], "x"]


@pytest.mark.parametrize("ending", ["\r\r\n", "\r", f"\n{BOM}"])
def test_line_ends_of_pairs(ending, tok, tiny_pieces):
    write("a.tsv", "".join(f"{n}\t{n + 1}{ending}" for n in range(5, 99)) * 3)
    assert pairs("a.tsv", tok) == [([n], [n + 1]) for n in range(5, 99)] * 3


def test_a_tsv_that_can_only_be_read_as_csv():
    assert texts(write("a.tsv", 'id\ttext\n1\t"a\tb"\n2\t"c\nd"\n')) == ["a\tb", "c\nd"]
    assert texts(write("b.tsv", 'id;text\n1;"a;b"\n')) == ["a;b"]
    assert texts(write("c.csv", 'text\r"a\nb"\rc\r')) == ["a\nb", "c"]
    with pytest.raises(BadRecordError, match='line 62: .*file_format="csv"'):
        texts(write("d.tsv", "id\ttext\n" + "1\ta\n" * 60 + '2\t"a\tb"\n'))


def test_joined_csv_files():
    assert texts(write("a.csv", f"{BOM}text\na\n{BOM}text\nb\ntext\n")) == ["a", "b", "text"]
    assert texts(write("b.csv", f'{BOM}id,text\n1,a\n{BOM}"id","text"\n2,b\nText,ID\nc,3\n')) == ["a", "b", "c"]


def test_excel_names_its_separator(tok):
    assert texts(write("a.csv", "sep=;\ntext\na,b\n")) == ["a,b"]
    assert read("a.csv", tok).report.skipped == {}


def test_lines_above_a_header_are_counted_unless_they_look_like_rows(tok):
    assert read(write("titled.csv", TEXT_FORMATS["titled.csv"]), tok).report.skipped == {"lines above a header": 1}
    with pytest.raises(ValueError, match="a.csv, line 2: it looks like a row, yet stands above the header, line 3"):
        len(read(write("a.csv", "1,5\n2,6\n3,text\n4,7\n"), tok))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [0, 2])
def test_indented_records(name, indent):
    record = json.dumps({"text": "a", "tags": ["x"]}, indent=indent)
    assert texts(write(name, record), on_bad_record="skip") == texts(name) == ["a"]
    assert texts(write(name, f"{record}\n{record}\n")) == texts(write(name, f"[\n{record},\n{record}]")) == ["a", "a"]
    with pytest.raises(BadRecordError, match="JSON is broken"):
        texts(write(name, record[:-1]), on_bad_record="skip")


@pytest.mark.parametrize("first", ['{"text": "a', '{"text":', "{"])
def test_a_broken_first_line_is_no_indented_record(first):
    assert texts(write("a.json", f"{first}\n{jsonl(['b', 'c'])}"), on_bad_record="skip") == ["b", "c"]


@pytest.mark.parametrize("indent", [pytest.param(None, marks=pytest.mark.slow), 1])
def test_records_under_a_key(indent, tok, request):
    whole = {"version": 1.5, "tags": ["x"], "data": [{"text": item} for item in TEXTS * 150], "after": {"data": [1]}}
    write("a.json", json.dumps(whole, indent=indent))
    assert read("a.json", tok, field="data").report.tokens == 150 * sum(map(len, DOCUMENTS))
    request.getfixturevalue("several_parts")
    write("a.json", json.dumps(whole | {"data": whole["data"][:300]}, indent=indent))
    assert rows(read("a.json", tok, field="data")) == DOCUMENTS
    assert texts("a.json", field="tags") == ["x"]
    with pytest.raises(BadRecordError, match='field="data"'):
        len(read("a.json", tok))
    with pytest.raises(BadRecordError, match="no list under \"version\", among the keys .*'data'"):
        len(read("a.json", tok, field="version"))


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())])
def test_text_that_is_stored_as_binary(kind):
    pq.write_table(pa.table({"text": pa.array(["é".encode(), b"b"], kind)}), "a.parquet")
    assert texts("a.parquet") == ["é", "b"]


@pytest.mark.parametrize("columns", [(0, 1), ("0", "1")])
def test_pairs_by_position(columns, tok):
    table = [["5", "6", "CC-BY"], ["7", "8", "CC-BY"]]
    write("a.txt", separated(table, "\t"))
    write("a.tsv", separated(table, "\t"))
    write("a.csv", separated(table, ";"))
    write("a.jsonl", "\n".join(map(json.dumps, table)))
    frame = pd.DataFrame(table)
    frame.to_csv("pandas.csv")
    frame.rename(columns=dict(enumerate("xyz"))).to_parquet("a.parquet")
    assert pairs("*", tok, columns=columns) == [([5], [6]), ([7], [8])] * 6
    assert pairs("*", tok, columns=columns[::-1]) == [([6], [5]), ([8], [7])] * 6
    assert rows(MultiFilePairDataset("*", tok, 9, columns=columns[1:])) == [[6], [8]] * 6
    for name in "a.txt", "a.tsv":
        with pytest.raises(BadRecordError, match=r"3 column.*columns=\(0, 1\)"):
            pairs(name, tok)


def test_ids_in_a_row_are_no_header_of_positions(tok):
    write("a.tsv", "9\t9\t5\t6\n2\t3\t7\t8\n")
    assert pairs("a.tsv", tok, columns=(2, 3)) == pairs("a.tsv", tok, columns=("2", "3")) == [([5], [6]), ([7], [8])]
    with pytest.raises(BadRecordError, match="none at position 4"):
        pairs("a.tsv", tok, columns=(0, 4))


def test_a_stray_nul_is_text():
    assert texts(write("a.txt", "a\0b\nc")) == ["a\0b", "c"]
    for encoding in "utf-16", "utf-16-le":
        with pytest.raises(BadRecordError, match="UTF-16"):
            texts(write("a.txt", "Привет мир".encode(encoding)))
