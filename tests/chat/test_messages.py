"""Reads each kind of chat record from every file format, and names the bad ones."""

import csv
import gzip
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import CHATML, TOOLS, WITH_CALLS, byte_tokenizer, call, result, save, say, turns
from helpers import rows, write

from hf_multifile import BadRecordError, MultiFileChatDataset, MultiFileDataset

TEMPLATE = "{{ tools | tojson if tools }}" + WITH_CALLS
TOKENIZER = byte_tokenizer(template=TEMPLATE)
QA, RULE = turns('Say "é",\nplease', "é"), say("system", "Be brief.")
USE = [QA[0], call({"city": "Bonn"}, content=None), result("rain"), call({"days": 2}), result("sun"), QA[1]]
SHARE = [{"from": "human", "value": QA[0]["content"]}, {"from": "GPT", "value": "é"}]
LAYOUTS = {
    "messages": ({"messages": QA, "id": 7}, QA, {}),
    "tools": ({"messages": USE, "tools": TOOLS}, USE, {}),
    "as JSON": ({"Messages ": json.dumps(USE), "tools": json.dumps(TOOLS)}, USE, {}),
    "ShareGPT": ({"conversations": SHARE, "system": "Be brief."}, [RULE, *QA], {}),
    "Alpaca": (
        {"instruction": "a", "input": "b", "output": "c", "system": "Be brief."},
        [RULE, *turns("a\n\nb", "c")],
        {},
    ),
    "no input": ({"instruction": "a", "input": "", "output": "c"}, turns("a", "c"), {}),
    "completion": ({"prompt": [RULE, QA[0]], "completion": QA[1:]}, [RULE, *QA], {}),
    "named": ({"q": "a", "a": "c", "input": "no"}, turns("a", "c"), {"columns": ("q", "a")}),
    "one name": ({"dialog": QA, "messages": USE}, QA, {"columns": ("dialog",)}),
}


def table(record, name, delimiter):
    with open(name, "w", newline="", encoding="utf-8-sig") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file, delimiter=delimiter).writerows([["A title"], [], list(record), cells, cells])
    return name


def saved(record):
    datasets.Dataset(pa.Table.from_pylist([record] * 2)).save_to_disk("saved")
    return "saved"


WRITERS = {
    "jsonl": lambda record: write("a.jsonl", "\ufeff" + f"{json.dumps(record)}\r\n\r\n" * 2),
    "gz": lambda record: write("a.jsonl.gz", gzip.compress(Path(save([record] * 2)).read_bytes())),
    "json": lambda record: write("a.json", json.dumps([record] * 2, indent=2)),
    "csv": lambda record: table(record, "a.csv", ";"),
    "parquet": lambda record: pq.write_table(pa.Table.from_pylist([record] * 2), "a.parquet") or "a.parquet",
    "arrow": saved,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.mostly_slow
def test_every_layout_in_every_format(kind, layout):
    record, messages, options = LAYOUTS[layout]
    expected = TOKENIZER.apply_chat_template(messages, tools=TOOLS if "tools" in record else None)["input_ids"]
    assert rows(MultiFileChatDataset(WRITERS[kind](record), TOKENIZER, 9999, **options)) == [expected] * 2


def test_positions_bare_lists_nested_columns_and_a_reader():
    expected = [TOKENIZER.apply_chat_template(turns("a", "b"))["input_ids"]]
    for file, options in (
        (write("a.tsv", "7\ta\tb\n"), {"columns": (1, 2)}),
        (write("a.jsonl", json.dumps(turns("a", "b"))), {}),
        (write("b.jsonl", json.dumps({"x": {"q": "a", "a": "b"}})), {"columns": ("x.q", "x.a")}),
        (write("a.json", json.dumps({"data": [{"messages": turns("a", "b")}]})), {"field": "data"}),
        (
            write("a.own", "a b"),
            {"reader": lambda f, _: [tuple(f.read().decode().split())], "reader_version": 1, "columns": ("q", "a")},
        ),
    ):
        assert rows(MultiFileChatDataset(file, TOKENIZER, 99, **options)) == expected


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"text": "a"}, 'no "messages", or "conversations".*among \\[\'text\'\\]'),
        ({"messages": []}, "no message"),
        ({"messages": None}, "no message"),
        ({"messages": "hello"}, "not JSON"),
        ({"messages": {"role": "user"}}, "not a list of messages"),
        ({"messages": [5]}, "message 1 is 5"),
        ({"messages": [{"content": "a"}]}, 'message 1 has no "role"'),
        ({"messages": turns("a", None)}, "message 2 has a null or no content, and no tool calls"),
        ({"messages": turns("a", 5)}, "content of message 2 is 5"),
        ({"messages": turns("a", "\ud800")}, "surrogate"),
        ({"messages": QA, "tools": {"a": 1}}, "not a list"),
        ({"messages": [RULE, RULE]}, r"the template rejects it \(one rule only\)"),
        ({"conversations": [{"from": "robot", "value": "a"}]}, "from 'robot'"),
        ({"instruction": "a", "output": None}, '"output" is null'),
        ({"prompt": "a", "completion": QA[1:]}, '"prompt" is text, but not JSON'),
    ],
)
@pytest.mark.mostly_slow
def test_a_bad_record_is_named_by_file_and_line(record, cause, tiny_pieces):
    save([*[QA] * 20, record, QA])
    strict = "{{ raise_exception('one rule only') if messages[-1].role == 'system' }}" + CHATML
    with pytest.raises(BadRecordError, match=f'chat.jsonl, line 21: .*{cause}.*on_bad_record="skip"'):
        len(MultiFileChatDataset("chat.jsonl", TOKENIZER, 999, chat_template=strict))
    dataset = MultiFileChatDataset("chat.jsonl", TOKENIZER, 999, chat_template=strict, on_bad_record="skip")
    assert (len(dataset), dataset.report.records_skipped, dataset.locate(20)) == (21, 1, [("chat.jsonl", 22)])


@pytest.mark.parametrize("kind", ["csv", "parquet", "text"])
def test_a_file_without_conversations_is_a_bad_file(kind):
    bad = write("a.txt", "a") if kind == "text" else WRITERS[kind]({"id": "1", "text": "a"})
    with pytest.raises(ValueError, match=f'{bad}.*(no "messages"|plain text).*on_bad_file="skip"'):
        len(MultiFileChatDataset(bad, TOKENIZER, 99))
    assert len(MultiFileChatDataset([bad, save([QA])], TOKENIZER, 99, on_bad_file="skip")) == 1


@pytest.mark.parametrize("text_column", ["text", "messages"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversations_read_as_text_name_the_chat_option(name, text_column):
    save([QA], "a.jsonl")
    pq.write_table(pa.Table.from_pylist([{"messages": QA}]), "a.parquet")
    with pytest.raises(BadRecordError, match="MultiFileChatDataset .--chat") as caught:
        len(MultiFileDataset(name, TOKENIZER, 8, text_column=text_column))
    assert "field=" not in str(caught.value)


@pytest.mark.parametrize("header, is_chat", [("Messages,id", True), ("instruction,output", True), ("prompt,id", False)])
def test_only_a_whole_layout_names_the_chat_option(header, is_chat):
    with pytest.raises(BadRecordError, match="text_column=") as caught:
        len(MultiFileDataset(write("a.csv", f"{header}\na,b\n"), TOKENIZER, 8))
    assert ("--chat" in str(caught.value)) == is_chat
