"""The portions of rows and their precise lines, against what the test knows of each token."""

import gzip
import itertools
import json
import os
import pickle
import random
import zipfile

import datasets
import fsspec
import pytest
from chats import byte_tokenizer, turns
from helpers import BERT, BOS, EOS, GPT2, MISTRAL, awkward_text, number_tokenizer, real_tokenizer, text, write

from hf_multifile import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix
from hf_multifile.data import lines
from hf_multifile.data.rows import table_of


def located(dataset):
    return [found for row in range(len(dataset)) for found in dataset.locate(row, precise=True)]


def numbered_documents(count, longest):
    """No id occurs twice, so a row's ids tell from which document, and from where in it, each comes."""
    rng, ids = random.Random(count), itertools.count(5)
    return [list(itertools.islice(ids, rng.choice([1, 2, rng.randint(1, longest)]))) for _ in range(count)]


def plain_portions(ids, documents, is_masked):
    """Return [line, tokens before, length] of each document in a row. The line is None where it has no own token."""
    places = {id_: (line, at) for line, own in enumerate(documents, 1) for at, id_ in enumerate(own)}
    inner, found = ids[1:-1] if is_masked else ids, []
    for before, id_ in zip([EOS, *inner], inner, strict=False):
        line, at = places.get(id_, (None, None))
        if before == EOS or id_ == BOS or (line and found[-1][0] not in (None, line)):
            found.append([None, None, 0])
        if line and not found[-1][0]:
            found[-1][:2] = line, at
        found[-1][2] += 1
    if is_masked and found:
        found[0][2] += 1
        found[-1][2] += 1
    return found


SHAPES = [
    {},
    {"overlap": 3},
    {"drop_remainder": False, "min_tokens": 2},
    {"add_eos": False},
    {"chunking": "split"},
    {"chunking": "split", "overlap": 2},
    {"chunking": "truncate"},
    {"chunking": "pack"},
    {"chunking": "pack", "min_tokens": 3},
    {"mlm": True},
    {"mlm": True, "overlap": 2, "drop_remainder": False},
    {"mlm": True, "chunking": "split"},
    {"mlm": True, "chunking": "truncate"},
]


@pytest.mark.parametrize("options", SHAPES, ids=str)
@pytest.mark.parametrize("sample_by", ["line", pytest.param("document", marks=pytest.mark.slow)])
def test_portions_tile_every_row(sample_by, options, tiny_pieces):
    """With whole files, the long ones are stored in fragments."""
    documents = numbered_documents(*((90, 20) if sample_by == "line" else (12, 330)))
    for name, some in {"all": documents}.items() if sample_by == "line" else enumerate(zip(documents), 1):
        write(f"{name}.txt", "\n".join(map(text, some)))
    is_masked, wrap = options.get("mlm"), None if "add_eos" in options else "<s> $A </s>"
    whole = MultiFileDataset("*.txt", number_tokenizer(wrap, 2000), 9, sample_by=sample_by, **options)
    assert any(run.continued for run in table_of(whole).documents.index.runs) == (sample_by == "document")
    parts = [*whole.train_test_split(0.4, by="row").values(), whole.train_test_split(0.5, by="document")["test"]]
    for dataset in whole, *parts, mix({"only": whole}):
        for row, item in enumerate(dataset):
            portions = table_of(dataset).portions(row)
            starts = (item["position_ids"] == 0).nonzero().flatten()[1:] if "position_ids" in item else []
            spans = item["input_ids"].tensor_split(starts)
            expected = [each for ids in spans for each in plain_portions(ids.tolist(), documents, is_masked)]
            assert [portion.length for portion in portions] == [length for *_, length in expected]
            for portion, (number, before, _) in zip(portions, expected, strict=True):
                file, line = portion.locate()
                own = documents[(line if sample_by == "line" else int(file[:-4])) - 1]
                rest = own[portion.offset :]
                assert (own, rest[0]) == (documents[number - 1], own[before]) if number else rest[:1] in ([], own[:1])
                assert portion.source == ("only" if hasattr(dataset, "sources") else None)


@pytest.mark.parametrize("chunking", [None, "pack"])
def test_the_portions_of_conversations(chunking):
    tokenizer, records = byte_tokenizer(), [turns("q" * size, "a" * size) for size in (1, 40, 5, 9)]
    write("a.jsonl", "".join(json.dumps({"messages": each}) + "\n" for each in records))
    dataset = MultiFileChatDataset("a.jsonl", tokenizer, 100, chunking=chunking, too_long="truncate")
    for row, item in enumerate(dataset):
        portions = table_of(dataset).portions(row)
        for portion, ids in zip(portions, item["input_ids"].split([each.length for each in portions]), strict=True):
            rendered = tokenizer.apply_chat_template(records[portion.locate(True).line - 1], return_dict=False)
            assert ids.tolist() == rendered[:100]
    assert sorted(line for _, line in located(dataset)) == [1, 2, 3, 4]


def test_the_portion_of_a_pair_is_its_target():
    write("a.txt", "5 6 7\t8\n\n9\t10 11 12 13 14 15\n")
    dataset = MultiFilePairDataset("a.txt", number_tokenizer("$A </s>"), 5, too_long="truncate")
    assert [table_of(dataset).portions(row)[0].length for row in (0, 1)] == [2, 5]
    assert located(dataset) == [("a.txt", 1), ("a.txt", 3)]


def token_lines(document, tokenizer, first_line=1):
    """Return the line of each token and of the EOS, by the offsets that the tokenizer reports."""
    offsets = tokenizer(document, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [first_line + document.count("\n", 0, start) for start in [*(start for start, _ in offsets), len(document)]]


@pytest.mark.parametrize(
    "stored, name, line_end",
    [
        ("a.zip::in/a.txt", GPT2, "\r\n"),
        pytest.param("a.txt", GPT2, "\n", marks=pytest.mark.slow),
        pytest.param("a.txt.gz", MISTRAL, "\n", marks=pytest.mark.slow),
    ],
)
def test_a_row_deep_in_a_file_has_its_line(stored, name, line_end, tiny_pieces, monkeypatch):
    monkeypatch.setattr(lines, "_STRIDE", 32)
    tokenizer, document = real_tokenizer(name), awkward_text(random.Random(0), 500, ["\n\n\n", "word\n"]) + "\n"
    data = document.replace("\n", line_end).encode()
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("in/a.txt", data)
    write("a.txt", data), write("a.txt.gz", gzip.compress(data))
    dataset = MultiFileDataset(stored, tokenizer, 5, overlap=2)
    assert len(dataset) > 500
    os.remove(stored.partition("::")[0])
    expected = [1] * len(tokenizer("")["input_ids"]) + token_lines(document, tokenizer)
    assert located(dataset) == [(stored, line) for line in expected[::3][: len(dataset)]]
    assert dataset.locate(-1) == [(stored, 1)]


@pytest.mark.parametrize("sample_by", ["paragraph", "line"])
def test_lines_and_paragraphs(sample_by, tiny_pieces):
    tokenizer, rng = real_tokenizer(GPT2), random.Random(0)
    content, expected = "\n", []
    for _ in range(60):
        words = ["word " * rng.randint(1, 6) for _ in range(rng.randint(1, 5) if sample_by == "paragraph" else 1)]
        document = "\n".join(words)
        expected += token_lines(document, tokenizer, content.count("\n") + 1)[::4]
        content += document + rng.choice(["\n\n", "\n \n\n"])
    write("a.txt", content.replace("\n", "\r\n"))
    dataset = MultiFileDataset("a.txt", tokenizer, 4, chunking="pack", sample_by=sample_by)
    assert sorted(line for _, line in located(dataset)) == expected


def test_a_tokenizer_that_drops_line_ends_gives_no_later_line(tiny_pieces):
    write("a.txt", "word\n" * 1000)
    found = [line for _, line in located(MultiFileDataset("a.txt", real_tokenizer(BERT), 12, mlm=True))]
    assert all(10 * row - 90 < line <= 10 * row + 1 for row, line in enumerate(found))


def test_the_portions_of_a_masked_row_leave_out_a_separator_at_the_edge():
    dataset = MultiFileDataset(
        write("a.txt", "5 6\n7 8\n9 10\n" * 4), number_tokenizer("<s> $A </s>"), 6, mlm=True, sample_by="line"
    )
    portions = table_of(dataset).portions
    assert [[each.length for each in portions(row)] for row in range(3)] == [[4, 2], [3, 3], [4]]


@pytest.mark.parametrize("source", ["a.jsonl", "a.csv", "a.json", "named", "reader", "Dataset", "sample"])
def test_line_ends_in_a_record_never_count(source, tiny_pieces):
    texts = ["a\nb\nc\nd\ne\nf\n"] * 40
    records = [json.dumps({"text": each}) for each in texts]
    for name in "a.jsonl", "a.txt":
        write(name, "\n".join(records))
    write("a.json", "[" + ",\n\n".join(records) + "]")
    write("a.csv", "text\n" + "".join(f'"{each}"\n' for each in texts))
    files, options = {
        "named": ("a.txt", {"file_format": "jsonl"}),
        "reader": ("a.txt", {"reader": lambda file, name: texts, "reader_version": 1}),
        "Dataset": (datasets.Dataset.from_dict({"text": texts}), {}),
        "sample": (f"memory://{os.getcwd()}/a.jsonl", {"take_tokens": 500}),
    }.get(source, (source, {}))
    if source == "sample":
        with fsspec.open(files, "w") as file:
            file.write("\n".join(records))
    dataset = MultiFileDataset(files, byte_tokenizer(), 5, **options)
    assert located(dataset) == [found for row in range(len(dataset)) for found in dataset.locate(row)]
    assert any("lines from byte" in file for file, _ in located(dataset)) == (source == "sample")


@pytest.mark.parametrize("kind", ["text", "pairs", "chat"])
def test_records_that_share_a_line_are_numbered(kind, tiny_pieces, caplog):
    records = [{"text": f"record {at}", "to": "x", "messages": turns("q", f"{at}")} for at in range(100)]
    write("a.json", json.dumps(records))
    write("b.json", "[\n" + ",\n".join(map(json.dumps, records[:3])) + "]")
    with zipfile.ZipFile("c.zip", "w") as archive:
        archive.writestr("d.json", json.dumps(records[:2]))
        archive.writestr("e.json", "\n\n" + json.dumps(records[:3]).replace("}]}, ", "}]},\n", 1))
    files, tokenizer = ["a.json", "b.json", "c.zip"], byte_tokenizer()
    dataset = {
        "text": lambda: MultiFileDataset(files, tokenizer, 99, chunking="split"),
        "pairs": lambda: MultiFilePairDataset(files, tokenizer, 99, columns=("text", "to")),
        "chat": lambda: MultiFileChatDataset(files, tokenizer, 99),
    }[kind]()
    assert [line for _, line in located(dataset)] == [*range(1, 101), 2, 3, 4, 1, 2, 1, 2, 3]
    assert dataset.locate(50) == [("a.json", 1)] and "share a line" not in caplog.text


@pytest.mark.parametrize(
    "second, options",
    [
        ({"text": "6", "keep": 0}, {"filters": ["keep==1"]}),
        ({"text": None}, {"on_bad_record": "skip"}),
        ({"text": " "}, {}),
    ],
)
def test_records_are_not_numbered_after_one_was_skipped(second, options, tok, caplog):
    good = {"text": "5", "keep": 1}
    write("a.json", "\n" + json.dumps([good, second, good]))
    write("b.json", json.dumps([good] * 3))
    dataset = MultiFileDataset("*.json", tok, 9, chunking="split", **options)
    assert [line for _, line in located(dataset)] == [2, 2, 1, 2, 3]
    assert caplog.text.count("a.json share a line") == 1


def test_a_pickled_copy_says_why_it_has_no_precise_lines(tok):
    dataset = MultiFileDataset(write("a.txt", "5 6\n7 8"), tok, 2)
    assert dataset.locate(0, precise=True) == [("a.txt", 1)]
    with pytest.raises(ValueError, match="pickled has no tokenizer"):
        pickle.loads(pickle.dumps(dataset)).locate(0, precise=True)
