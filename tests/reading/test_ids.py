"""Tests that token ids as input give the rows that their text gives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import byte_tokenizer, save, turns
from helpers import BERT, GPT2, MISTRAL, ROOT, jsonl, real_tokenizer, rows, write

from hf_multifile import BadRecordError, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, read_documents

TEXTS = [" ".join(each.split()) for each in (ROOT / "LICENSE").read_text().split("\n\n") if each.strip()]


def as_lists(file, name):
    yield from map(json.loads, file)


def as_arrays(file, name):
    yield from (np.array(ids, np.uint16) for ids in as_lists(file, name))


def stored(records, kind):
    """Write records, and return the file with the options that read it."""
    table = pa.Table.from_pylist(records)
    if kind == "parquet":
        pq.write_table(table, "ids.parquet", row_group_size=7)
    elif kind == "arrow":
        narrow = table.cast(pa.schema([(name, pa.large_list(pa.int32())) for name in table.column_names]))
        with pa.ipc.new_stream("ids.arrow", narrow.schema) as writer:
            writer.write_table(narrow)
    elif kind == "jsonl":
        save(records, "ids.jsonl")
    else:
        lines = (json.dumps(record if len(record) > 1 else record["input_ids"]) for record in records)
        return write("ids.own", "\n".join(lines)), {"reader": kind, "reader_version": 1}
    return f"ids.{kind}", {}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", as_lists, as_arrays])
@pytest.mark.parametrize("name, options", [(GPT2, {}), (MISTRAL, {"chunking": "pack"}), (BERT, {"mlm": True})])
@pytest.mark.parametrize("has_specials", [False, True])
@pytest.mark.mostly_slow
def test_ids_give_the_rows_of_their_text(kind, name, options, has_specials):
    tokenizer = real_tokenizer(name)
    end = [tokenizer.eos_token_id] * (has_specials and name != BERT)
    records = [{"input_ids": tokenizer(each, add_special_tokens=has_specials)["input_ids"] + end} for each in TEXTS]
    file, reading = stored(records, kind)
    given = MultiFileDataset(file, tokenizer, 64, text_column="input_ids", **reading, **options)
    assert rows(given) == rows(MultiFileDataset(write("a.jsonl", jsonl(TEXTS)), tokenizer, 64, **options))


def test_ids_and_text_may_share_a_file_and_an_empty_list_is_blank(tok):
    save([{"text": "5 6"}, {"text": [7, 8]}, {"text": []}, {"text": "9"}], "a.jsonl")
    dataset = MultiFileDataset("a.jsonl", tok, 8, chunking="split")
    assert rows(dataset) == [[5, 6, 1], [7, 8, 1], [9, 1]]
    assert [dataset.locate(row)[0].line for row in range(3)] == [1, 2, 4]


@pytest.mark.parametrize(
    "value, cause",
    [
        ([5, 100], "the id 100, and the tokenizer's go from 0 to 99"),
        ([5, -100], "the id -100"),
        ([5, 2**70], "not text or ids"),
        ([5, 6.5], "not text or ids"),
        ([5, True], "not text or ids"),
        ([5, None], "not text or ids"),
        ([[5, 6]], "not text or ids"),
    ],
)
def test_a_list_that_is_no_ids_of_the_vocabulary_is_a_bad_record(tok, value, cause):
    save([{"text": [5, 6]}, {"text": value}, {"text": [7]}], "a.jsonl")
    with pytest.raises(BadRecordError, match=f"a.jsonl, line 2: .*{cause}"):
        len(MultiFileDataset("a.jsonl", tok, 8, chunking="split"))
    skipping = MultiFileDataset("a.jsonl", tok, 8, chunking="split", on_bad_record="skip")
    assert rows(skipping) == [[5, 6, 1], [7, 1]] and skipping.report.records_skipped == 1


def test_what_needs_text_says_so(tok):
    save([{"text": [5], "target": [6]}], "a.jsonl")
    with pytest.raises(BadRecordError, match="line 1: it holds ids, not text"):
        list(read_documents("a.jsonl"))
    with pytest.raises(BadRecordError, match="line 1: .*not text"):
        len(MultiFilePairDataset("a.jsonl", tok, 8, columns=("text", "target")))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", as_lists])
@pytest.mark.parametrize("options", [{}, {"chunking": "pack"}, {"train_on": "last"}])
def test_ids_with_labels_give_the_rows_of_their_conversations(kind, options):
    tokenizer, chats = byte_tokenizer(), save([turns(each[:20], "a", "b", each[-9:]) for each in TEXTS])
    whole = MultiFileChatDataset(chats, tokenizer, 256)
    file, reading = stored([{key: row[key].tolist() for key in ("input_ids", "labels")} for row in whole], kind)
    given = MultiFileChatDataset(file, tokenizer, 256, **reading, **options)
    expected = MultiFileChatDataset(chats, tokenizer, 256, **options)
    assert all(rows(given, key) == rows(expected, key) for key in ("input_ids", "labels"))


@pytest.mark.parametrize(
    "labels, cause",
    [([-100, 6], "equally many"), ([6, 7, -100], "must not be shifted"), ([-100] * 3, "nothing to score|no .* score")],
)
def test_labels_that_do_not_go_with_the_ids_are_a_bad_record(labels, cause):
    with pytest.raises(BadRecordError, match=cause):
        len(MultiFileChatDataset(save([{"input_ids": [5, 6, 7], "labels": labels}]), byte_tokenizer(), 16))


def test_ids_with_labels_need_no_template(tok):
    dataset = MultiFileChatDataset(save([{"input_ids": [5, 6, 1], "labels": [-100, 6, 1]}]), tok, 16)
    assert rows(dataset, "labels") == [[-100, 6, 1]]
