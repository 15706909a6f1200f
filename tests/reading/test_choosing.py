"""Choosing files and records: braces, exclude, filters, text_template, a datasets.Dataset, and read_documents."""

import csv
import json
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import byte_tokenizer, save, turns
from helpers import GPT2, documents, jsonl, pairs_in, real_tokenizer, rows, text, write
from transformers import HfArgumentParser

from hf_multifile import (
    BadRecordError,
    DataArguments,
    MultiFileBuilder,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    read_documents,
)

RECORDS = [
    {
        "title": str(10 + at),
        "text": text(ids),
        "score": [1, 2.5, 3, 4, None][at % 5],
        "meta": {"lang": "ende"[at % 2 :: 2]},
    }
    for at, ids in enumerate(documents(60))
]


def lines(files, tok, **options):
    return MultiFileDataset(files, tok, 99, chunking="split", add_eos=False, **options)


def ids(texts):
    return [list(map(int, each.split())) for each in texts]


def test_a_code_repository(tok, monkeypatch, caplog):
    kept = ["repo/README.md", "repo/src/a2.py", "repo/src/a10.py", "repo/src/app.js"]
    others = ["repo/node_modules/x/b.py", "repo/src/node_modules/c.py", "repo/src/app.min.js", "repo/docs/build/d.md"]
    for at, name in enumerate([*kept, *others, "repo/e.c"]):
        write(name, str(10 + at))
    write("repo/binary.py", b"\0\1\2" * 9)
    shutil.make_archive("repo", "zip", "repo")
    scan, walked = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: walked.append(path) or scan(path))
    options = {"exclude": ["node_modules", "*.min.js", "docs/build", "repo"], "on_bad_file": "skip"}
    dataset = lines("repo/**/*.{py,md,js,rs}", tok, **options)
    assert walked and not any("node_modules" in path or "build" in path for path in walked)
    assert rows(dataset) == rows(lines("repo.zip::**/*.{py,md,js}", tok, **options)) == [[10], [11], [12], [13]]
    assert list(dataset.report.files_skipped) == ["repo/binary.py"] and not dataset.report.files_left_out
    assert list(read_documents("repo/**/*.{py,md,js}", **options)) == ["10", "11", "12", "13"]
    assert len(lines("repo.zip::**/*.{py,md,js}", tok, on_bad_file="skip")) == 8
    assert lines("repo/{src,docs}/**/*.{md,js}", tok, exclude=["docs", "*.{min,x}.js"]).files == kept[3:]
    assert lines([*kept[3:], "repo/docs/**/*.md"], tok, exclude="**/x/**").files == [kept[3], others[3]]
    with pytest.raises(FileNotFoundError, match="exclude="):
        lines("repo/*.md", tok, exclude="README*")


def test_ranges_and_braces_that_are_names(tok):
    for name in ("s-08.txt", "s-09.txt", "s-10.md", "t{1,2}.txt", "t1.txt"):
        write(name, "5")
    assert lines("s-{08..10}.{txt,md}", tok).files == ["s-08.txt", "s-09.txt", "s-10.md"]
    assert lines("t{1,2}.txt", tok).files == ["t{1,2}.txt"]
    with pytest.raises(FileNotFoundError, match="'s-10.txt', a member of"):
        lines("s-{08..10}.txt", tok)
    with pytest.raises(ValueError, match="at most 100,000"):
        lines("s-{0..99999999999}.txt", tok)


def as_csv():
    with open("a.csv", "w", newline="") as file:
        flat = ([each["title"], each["text"], each["score"], each["meta"]["lang"]] for each in RECORDS)
        csv.writer(file).writerows([["Title", "text", "score", "meta.lang"], *flat])
    return "a.csv"


SOURCES = {
    "jsonl": lambda: save({key: value for key, value in each.items() if value} for each in RECORDS),
    "json": lambda: write("a.json", json.dumps(RECORDS)),
    "csv": as_csv,
    "parquet": lambda: pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet", row_group_size=7) or "a.parquet",
    "Dataset": lambda: datasets.Dataset.from_list(RECORDS),
}
FILTERS = [
    ([("score", ">=", 3)], lambda score, lang: score >= 3),
    (["score != 3", "meta.lang==ed", "meta.lang != nan"], lambda score, lang: score != 3 and lang == "ed"),
    (
        [[("score", "<", 2)], [("score", "in", {4, 2.5}), ("meta.lang", "not in", ["ed"])]],
        lambda score, lang: score < 2 or (score in (4, 2.5) and lang != "ed"),
    ),
]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.mostly_slow
def test_filters_and_a_template(kind, tok, tiny_pieces):
    source = SOURCES[kind]()
    for filters, rule in FILTERS:
        passing = [each for each in RECORDS if each["score"] and rule(each["score"], each["meta"]["lang"])]
        for template in ("{title}\n\n{text}", "{text} {title}", None):
            expected = [(template or "{text}").format(**each) for each in passing]
            for warm in (False, True):
                dataset = lines(source, tok, filters=filters, text_template=template)
                assert rows(dataset) == ids(expected) and dataset.report.files_tokenized == (not warm)
                assert (dataset.report.records_filtered, dataset.report.records_skipped) == (60 - len(passing), 0)
            assert list(read_documents(source, filters=filters, text_template=template)) == expected
        pairs = MultiFilePairDataset(source, tok, 99, columns=("title", "text"), filters=filters)
        assert [target for _, target in pairs_in(pairs)] == ids(each["text"] for each in passing)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    "filters, message",
    [
        ([[("score", ">", 0)], [("scroe", ">", 1)]], '"scroe", which no record has'),
        ([("meta.lang", "==", 1)], 'line \\d: filters cannot be applied, because "meta.lang" is str'),
        ([("score", ">", 9)], "60 other records were left out by filters"),
    ],
)
def test_a_wrong_filter_is_never_skipped(kind, filters, message, tok):
    source, skipping = SOURCES[kind](), {"on_bad_record": "skip", "on_bad_file": "skip"}
    for _ in ("cold", "warm"):
        with pytest.raises(ValueError, match=message):
            len(lines(source, tok, filters=filters, **skipping))
    if "left out" not in message:
        with pytest.raises(ValueError, match=message):
            list(read_documents(source, filters=filters, **skipping))


def test_filters_and_templates_are_data(tok):
    save([{"a": "{b} {{", "b": 7, "c": None}])
    assert list(read_documents("chat.jsonl", text_template="{{{a}}} {b}")) == ["{{b} {{} 7"]
    for template, message in ("{a.__class__}", 'no "a.__class__"'), ("{a[0]}", r'no "a\[0\]"'), ("{c}", '"c" is null'):
        with pytest.raises(BadRecordError, match=f"chat.jsonl, line 1: .*{message}"):
            list(read_documents("chat.jsonl", text_template=template))
    wrong = [{"text_template": each} for each in ("{a!r}", "{a:>9}", "{", "{}", "plain")]
    for options in [*wrong, *({"filters": each} for each in ("exit()", [("a", "~", 1)], [("a", "in", 1)], 5, [[]]))]:
        with pytest.raises(ValueError, match="must be"):
            lines("chat.jsonl", tok, **options)
    with pytest.raises(ValueError, match="plain text, which has no columns"):
        len(lines(write("a.txt", "5"), tok, filters=["a>1"]))


def test_only_the_needed_columns_of_parquet_are_read(tok):
    table = pa.Table.from_pylist(RECORDS).append_column("other", pa.array(["DAMAGED" * 9] * 60))
    pq.write_table(table, "a.parquet", compression="none", write_page_checksum=True, write_statistics=False)
    write("a.parquet", Path("a.parquet").read_bytes().replace(b"DAMAGED", b"damaged"))
    assert len(lines("a.parquet", tok, filters=["score>=3"], text_template="{title} {text}")) == 24
    with pytest.raises(OSError, match="cannot be read"):
        len(lines("a.parquet", tok, text_column="other"))


def test_conversations_flags_and_the_builder(tok):
    save([{"messages": turns("a", "b" * at), "score": at} for at in range(1, 6)], "c.jsonl")
    chats = MultiFileChatDataset("c.jsonl", byte_tokenizer(), 99, filters=["score in 2,4"])
    assert ([chats.locate(row)[0].line for row in range(2)], chats.report.records_filtered) == ([2, 4], 3)
    file, flags = (
        SOURCES["parquet"](),
        ["--filters", "score>=3", "--text_template", r"{title}\n\n{text}", "--exclude", "c*"],
    )
    (data,) = HfArgumentParser(DataArguments).parse_args_into_dataclasses(
        ["--train_file", "*", "--block_size", "8", *flags]
    )
    options = {"filters": [("score", ">=", 3)], "text_template": "{title}\n\n{text}"}
    expected = rows(MultiFileDataset(file, tok, 8, **options))
    assert rows(data.build(tok)[0]) == expected
    loaded = datasets.load_dataset(
        "hf_multifile", data_files=file, tokenizer=tok, block_size=8, cache_dir="../a", **options
    )
    builder = MultiFileBuilder(SOURCES["Dataset"](), tokenizer=tok, block_size=8, cache_dir="../b", **options)
    assert (
        list(loaded["train"]["input_ids"])
        == [row["input_ids"] for row in builder.as_streaming_dataset("train")]
        == expected
    )


def test_a_dataset_is_read_in_its_order_and_a_changed_one_misses_the_cache(tok):
    whole = datasets.Dataset.from_list(RECORDS)
    changed = whole.map(lambda each: {"text": each["title"]}, new_fingerprint=whole._fingerprint)
    for data in (
        whole,
        whole.shuffle(0).with_format("torch"),
        whole.filter(lambda each: each["score"]).select([5, 1]),
        changed,
    ):
        dataset = lines(data, tok)
        assert rows(dataset) == ids(data["text"]) and dataset.locate(1) == [("Dataset", 2)]
        assert (dataset.report.files_tokenized, lines(data, tok).report.files_tokenized) == (1, 0)
    with pytest.raises(ValueError, match="without a transform"):
        lines(whole.with_transform(dict), tok)


def test_documents_train_a_tokenizer(tiny_pieces, caplog):
    long = "".join(f"zyxxy {at}\n" for at in range(300))
    write("c/a.txt", long)
    write("c/b.jsonl", jsonl(["one", "two"]) + "broken\n")
    *parts, one, two = read_documents("c", on_bad_record="skip")
    assert ("".join(parts), one, two) == (long, "one", "two") and "b.jsonl. The first is at line 3" in caplog.text
    assert len(parts) > 1 and all(part.endswith("\n") for part in parts)
    with pytest.raises(BadRecordError, match="b.jsonl, line 3"):
        list(read_documents("c"))
    write("c/c.txt", long.encode() + b"\xff")
    with pytest.raises(BadRecordError, match='c.txt, line 301: .*on_bad_file="skip"'):
        list(read_documents("c/*.txt"))
    assert list(read_documents("c/*.txt", on_bad_file="skip")) == parts
    tokenizer = real_tokenizer(GPT2).train_new_from_iterator(read_documents("c/a.txt"), 300)
    assert tokenizer.tokenize("zyxxy") == ["zyxxy"]
    assert MultiFileDataset("c/a.txt", tokenizer, 8).report.tokens == len(tokenizer(long)["input_ids"])


def test_only_a_record_that_passes_needs_its_text(tok):
    save([{"kind": "header"}, {}, {"kind": "page", "text": "5"}, {"kind": "page"}])
    with pytest.raises(BadRecordError, match='line 4: it has no "text"'):
        len(lines("chat.jsonl", tok, filters=["kind==page"]))
    report = lines("chat.jsonl", tok, filters=["kind in page,book"], on_bad_record="skip").report
    assert (report.documents, report.records_filtered, report.records_skipped) == (1, 2, 1)
