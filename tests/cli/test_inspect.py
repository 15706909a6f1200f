"""Tests the findings and the page of `hf-multifile inspect`."""

import contextlib
import gzip
import json
import os
import re
import tarfile
import textwrap
from functools import partial
from pathlib import Path

import orjson
import pytest
from helpers import (
    BERT,
    GPT2,
    ROOT,
    arguments,
    documents,
    jsonl,
    number_tokenizer,
    real_tokenizer,
    text,
    tiny_model,
    wrapping_tokenizer,
    write,
    write_pairs,
)
from launch import forked
from servers import WebServer
from terminals import on_a_terminal
from transformers import Trainer

from hf_multifile import (
    Batching,
    DataArguments,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
)
from hf_multifile.cli import main

DOCUMENTS = documents(200, 70)
TEXT = "--train_data_files a.jsonl --block_size 32"
TEMPLATE = "{% for m in messages %}<s> {{ 6 if m.role == 'user' else 7 }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<s> 7 {% endif %}"


@pytest.fixture
def page(tok, capsys):
    tok.save_pretrained("tok")
    write("a.jsonl", jsonl(DOCUMENTS))

    def page(flags, *words, status=0):
        capsys.readouterr()
        assert main(["inspect", "--tokenizer", "tok", *flags.split(), *words]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return page


@pytest.fixture
def inspect(page):
    """Return a function that gives one dataset's findings, and checks that a page can be made of them."""

    def inspect(flags, *words, name="train"):
        assert "Assumed" in page(flags, *words)
        return orjson.loads(page(flags, *words, "--json"))[name]

    return inspect


def write_chats(turns):
    roles = ("user", "assistant")
    chats = ([{"role": roles[at % 2], "content": text(ids)} for at, ids in enumerate(each)] for each in turns)
    write("chat.jsonl", "".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return f"--chat --train_data_files chat.jsonl --chat_template {write('t.jinja', TEMPLATE)}"


def check_histogram(histogram, lengths, limit):
    bars = histogram["bars"]
    assert (histogram["limit"], bars[0]["from"], bars[-1]["to"]) == (limit, min(lengths), max(lengths))
    assert [bar["from"] for bar in bars[1:]] == [bar["to"] + 1 for bar in bars[:-1]]
    for bar in bars:
        inside = [length for length in lengths if bar["from"] <= length <= bar["to"]]
        assert (bar["documents"], bar["tokens"]) == (len(inside), sum(inside))
        assert not bar["from"] <= limit < bar["to"] and bar["to"] < 2 * bar["from"]


def kinds(found):
    return [warning["kind"] for warning in found["warnings"]]


def passages(found):
    return [[(each["text"].strip(), each["scored"]) for each in passage] for passage in found["passages"][0]]


def test_the_page(page, tok):
    write("c/a.txt", "5 6 7\n\n8 9 10 11 12 13 14 15\n")
    write("c/b.jsonl", jsonl([[20]]))
    write("c/README.md", "Not data")
    found = page("--train_data_files c --block_size 4 --line_by_line --row 1 --batch_size 3 --epochs 2")
    report = MultiFileDataset("c", tok, 4, chunking="truncate", token_cache_dir="cold").report
    assert (report.tokens, report.dropped, report.files_left_out) == (12, {"truncated": 4}, ["c/README.md"])
    expected = """\
Assumed
  format          jsonl (1 file), text (1 file)
  a document      each record's column "text"; each line of plain text (--sample_by line)
  tokenizer       tok
  special tokens  </s> after each document
  a row           the start of each document, up to 4 tokens (--chunking truncate)

Training data
{report}

Largest files
  tokens  share  documents  file
      11  91.7%          2  c/a.txt
       1   8.3%          1  c/b.jsonl

Document lengths, in tokens with the special ones
  length  of tokens  documents
  2 to 2      13.3%          1  ████████████████████████
  3 to 4      26.7%          1  ████████████████████████
  ──── block_size 4: 33.3% are longer ────
  5 to 8       0.0%          0
  9 to 9      60.0%          1  ████████████████████████

Rows, with the scored tokens ⟦marked⟧, and where their documents start
row 1
  c/a.txt, line 3
    8⟦ 9 10 11⟧

Steps
  a batch         3 rows, with about 17% padding
  a step          1 batch on 1 rank; on average 3 rows with 10 tokens
  the run         2 epochs of 1 step
  optimizer steps: 2

Warning: 33.3% of the tokens are dropped (truncated). Raise --block_size, or pass --chunking split.
"""
    assert found == expected.format(report=textwrap.indent(str(report), "  "))


@pytest.mark.parametrize("flags", ["", "--chunking pack", "--chunking truncate --min_tokens 9", "--mlm"])
def test_documents_are_measured_whole_and_with_their_special_tokens(flags, inspect, tiny_pieces):
    wrapping_tokenizer().save_pretrained("tok")
    write("a.jsonl", jsonl(short := DOCUMENTS[:30]))
    write("long.txt", text(long := sum(documents(150), [])))
    found = inspect(f"--train_data_files a.jsonl long.txt --block_size 30 --sample_by document {flags}")
    check_histogram(found["document_lengths"][0], [len(ids) + 2 for ids in [*short, long]], 30)
    assert found["largest_files"] == [
        {"file": "long.txt", "documents": 1, "tokens": len(long)},
        {"file": "a.jsonl", "documents": 30, "tokens": sum(map(len, short))},
    ]
    around = {"before": ["<s>"], "after": ["</s>"]}
    separated = {"document": {"before": [], "after": ["</s>"]}, "row": around}
    assert found["assumed"]["special_tokens"] == (separated if flags == "--mlm" else {"document": around})


@pytest.mark.parametrize(
    "flags", ["--validation_split_percentage 30 --validation_split_by document", "--take_tokens 900"]
)
def test_only_the_chosen_documents_are_measured(flags, inspect):
    found = inspect(f"--train_data_files a.jsonl --block_size 99 --chunking split {flags}")
    every = inspect(
        f"--train_data_files a.jsonl --block_size 99 --chunking split {flags} --row",
        *map(str, range(found["report"]["rows"])),
    )
    lengths = [len(DOCUMENTS[row["documents"][0]["line"] - 1]) + 1 for row in every["rows"]]
    assert len(lengths) < 170
    check_histogram(found["document_lengths"][0], lengths, 99)


def test_pairs(inspect, page, tiny_pieces):
    wrapping_tokenizer().save_pretrained("target")
    pairs = write_pairs("p.tsv", 90, 30)
    flags = "--pairs --train_data_files p.tsv --target_tokenizer target --max_length 40 --max_target_length 20"
    found = inspect(f"{flags} --too_long truncate --row 0")
    check_histogram(found["document_lengths"][0], [len(source) for source, _ in pairs], 40)
    check_histogram(found["document_lengths"][1], [len(target) + 2 for _, target in pairs], 20)
    assert passages(found) == [[(text(pairs[0][0]), False)], [(f"<s> {text(pairs[0][1][:18])} </s>", True)]]
    assert (found["assumed"]["formats"], found["assumed"]["delimiter"]) == ({"text": 1}, "\t")
    assert inspect(f"{flags} --too_long drop")["report"]["rows"] == sum(len(target) <= 18 for _, target in pairs)
    (refusal,) = (each for each in inspect(flags)["warnings"] if each["kind"] == "too_long")
    assert refusal["share"] == 33 / 90 and "33 pair(s) over" in refusal["message"] and "p.tsv" in refusal["message"]
    assert "a longer one is an error" in " ".join(page(flags).split())
    held_out = inspect(f"{flags} --validation_split_percentage 30 --validation_split_by document")
    assert sum(bar["documents"] for bar in held_out["document_lengths"][1]["bars"]) == held_out["report"]["documents"]
    write("sources.txt", "5 6\n7\n")
    assert len(inspect("--pairs --eval_data_files sources.txt --max_length 9", name="eval")["document_lengths"]) == 1
    assert "--pairs must be given with --max_target_length" in page(f"{TEXT} --max_target_length 9", status=1)


def test_chat(inspect, page):
    chats = [[[10, 11], [12], [13], [14, 15]], [[20], [21]], [[30] * 40, [31]]]
    flags = write_chats(chats) + " --max_length 30 --too_long drop --row 0"
    first = [("<s> 6 10 11 </s> <s> 7", False), ("12 </s>", True), ("<s> 6 13 </s> <s> 7", False), ("14 15 </s>", True)]
    found = inspect(flags)
    assert passages(found) == [first] and kinds(found) == ["dropped"]
    check_histogram(found["document_lengths"][0], [sum(len(ids) + 3 for ids in chat) for chat in chats], 30)
    assert found["assumed"]["chat_template"] == "t.jinja" and found["unknown_tokens"] == []
    assert passages(inspect(f"{flags} --chunking pack")) == [
        first,
        [("<s> 6 20 </s> <s> 7", False), ("21 </s>", True)],
    ]
    assert re.search("  chat.jsonl, line 2\n.*⟧\n    <s> 6 20 </s> <s> 7⟦ 21 </s>⟧\n", page(f"{flags} --chunking pack"))


def test_masked_rows_mark_what_may_be_masked(inspect):
    write("a.txt", "A dog.\nA cat.")
    found = inspect(f"--tokenizer {BERT} --train_data_files a.txt --sample_by line --mlm --block_size 9")
    assert passages(found) == [
        [("[CLS]", False), ("a dog.", True), ("[SEP]", False), ("a cat.", True), ("[SEP]", False)]
    ]


def test_a_mix_of_a_remote_file_and_an_archive(inspect, page):
    with tarfile.open("b.tar.gz", "w:gz") as archive:
        for name, content in {"x.csv": "text\n5 6 7\n", "y.txt.gz": gzip.compress(b"8 9"), "LICENSE": "Free"}.items():
            archive.add(write(name, content))
    with WebServer().running() as server:
        server.files = {"a.jsonl": Path("a.jsonl").read_bytes()}
        flags = (
            f"--train_data_files {server.url}/a.jsonl?key=secret b.tar.gz unread.txt --block_size 8 --chunking split"
        )
        write("unread.txt", "5")
        flags += " --train_data_weights 3 1 0 --total_tokens 400"
        found, shown = inspect(flags), page(flags)
    assert found["assumed"]["formats"] == {"csv": 1, "jsonl": 1, "text": 1}
    assert found["assumed"]["files_left_out"] == ["b.tar.gz::LICENSE"] and "secret" not in f"{found}{shown}"
    assert found["sources"] == [f"{server.url}/a.jsonl", "b.tar.gz", "unread.txt"] and kinds(found) == ["repeated"]
    assert re.search(r"source 1 +b.tar.gz\n.* of source 1 +\d+\n +share +2\d\.\d%\n +passes +14\.\d\n", shown, re.S)
    check_histogram(found["document_lengths"][0], [len(ids) + 1 for ids in DOCUMENTS] + [4, 3], 8)


RUNS = {
    "fixed": ({}, {}, "--batch_size 5 --gradient_accumulation_steps 2", {"batch": 5, "accumulation": 2}),
    "drop last": ({}, {"drop_last": True}, "--batch_size 16", {"batch": 16}),
    "the Trainer's drop last": (
        {},
        {},
        "--batch_size 16 --dataloader_drop_last",
        {"batch": 16, "dataloader_drop_last": True},
    ),
    "budget": ({"pad_to_max_length": True}, {"max_tokens": 300}, "", {}),
    "tokens per step": ({}, {"tokens_per_step": 700, "max_tokens": 200}, "", {}),
    "sorted": ({"validation_split_percentage": 20}, {"sort": "global"}, "--batch_size 9", {"batch": 9}),
    "mix": ({"train_data_weights": [1, 2]}, {"max_tokens": 150}, "--data_seed 7", {"data_seed": 7}),
}


@pytest.mark.parametrize("case", RUNS)
@pytest.mark.mostly_slow
def test_the_steps_and_the_padding_are_the_trainers(case, inspect, tok):
    data, batching, flags, settings = RUNS[case]
    files = ["a.jsonl", write("b.jsonl", jsonl(documents(60, seed=1)))]
    data = {"train_data_files": files, "block_size": 32, "chunking": "split", **data}
    for name, value in (data | batching).items():
        flags += f" --{name} {' '.join(map(str, value)) if isinstance(value, list) else value}"
    found = inspect(f"{flags} --epochs 1.5")
    data, args = DataArguments(**data), arguments(epochs=1.5, **settings)
    train, _ = data.build(tok, seed=settings.get("data_seed", 42))
    masks, model = [], tiny_model()
    model.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True)
    trainer = MultiFileTrainer(model, args, data.collator(train), train, batching=Batching(**batching))
    assert found["steps"] == trainer.train().global_step
    padding = 1 - sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)
    assert found["run"]["padding"] == pytest.approx(float(padding), abs=0.03)


@pytest.mark.parametrize("flag", ["--drop_last", "--dataloader_drop_last", "--dataloader_drop_last --sort global"])
def test_too_few_rows_for_a_full_batch_on_every_rank_are_no_step(flag, inspect, page, tok):
    half = len(MultiFileDataset("a.jsonl", tok, 32)) // 2
    enough, too_few = (f"{TEXT} {flag} --ranks 2 --epochs 1 --batch_size {size}" for size in (half, half + 1))
    assert [(found["steps"], kinds(found)) for found in map(inspect, (enough, too_few))] == [(1, []), (0, ["no_step"])]
    assert "optimizer steps: 0\n\nWarning: 100.0% of the rows are dropped" in page(too_few)


def test_the_steps_are_the_stock_trainers(inspect, tok):
    found = inspect(f"{TEXT} --batch_size 7 --gradient_accumulation_steps 4 --epochs 2.2")
    train = MultiFileDataset("a.jsonl", tok, 32)
    trainer = Trainer(tiny_model(), arguments(batch=7, accumulation=4, epochs=2.2), train.collator(), train)
    assert found["steps"] == trainer.train().global_step


@pytest.mark.parametrize("kind", ["pairs", "chat"])
def test_the_steps_of_pairs_and_conversations_are_the_trainers(kind, inspect, tok):
    pairs = write_pairs("p.tsv", 90, 30)
    if kind == "pairs":
        flags, train = "--pairs --train_data_files p.tsv", MultiFilePairDataset("p.tsv", tok, 25, too_long="drop")
    else:
        flags, train = (
            write_chats(pairs),
            MultiFileChatDataset("chat.jsonl", tok, 25, chat_template=TEMPLATE, too_long="drop"),
        )
    found = inspect(
        f"{flags} --max_length 25 --too_long drop --max_tokens 70 --gradient_accumulation_steps 2 --epochs 2"
    )
    model, args = tiny_model("t5" if kind == "pairs" else "gpt2"), arguments(accumulation=2)
    trainer = MultiFileTrainer(model, args, train_dataset=train, batching=Batching(70))
    assert found["steps"] == trainer.train().global_step > 4


@pytest.mark.slow
@pytest.mark.ranks
def test_the_steps_are_those_of_two_ranks(inspect):
    script = """
from helpers import arguments, number_tokenizer, tiny_model
from hf_multifile import Batching, MultiFileDataset, MultiFileTrainer
train = MultiFileDataset("a.jsonl", number_tokenizer(), 32, chunking="split")
for batching, accumulation in (None, 3), (Batching(400), 2), (Batching(400, tokens_per_step=1500), 1):
    args = arguments(batch=11, accumulation=accumulation, epochs=1.3)
    steps = MultiFileTrainer(tiny_model(), args, train_dataset=train, batching=batching).train().global_step
    if args.process_index == 0:
        print("took", steps, flush=True)
"""
    runs = ["3 --batch_size 11", "2 --max_tokens 400", "1 --max_tokens 400 --tokens_per_step 1500"]
    flags = f"{TEXT} --chunking split --ranks 2 --epochs 1.3 --gradient_accumulation_steps"
    counted = [str(inspect(f"{flags} {run}")["steps"]) for run in runs]
    assert re.findall(r"took (\d+)", forked(write("train.py", script), ranks=2)) == counted


@pytest.mark.parametrize("flag", ["--ranks 0", "--batch_size -1", "--epochs nan", "--epochs inf"])
def test_a_bad_run_is_refused_before_anything_is_tokenized(flag, page, cache):
    assert re.fullmatch(r"hf-multifile: --\w+ must be .*\n", page(f"{TEXT} {flag}", status=1)) and not cache.exists()


@pytest.mark.parametrize("length, warns", [(20, False), (21, True)])
def test_more_than_five_percent_dropped_is_a_warning(length, warns, inspect):
    write("a.jsonl", jsonl([n] * length for n in range(5, 14)))
    found = inspect("--train_data_files a.jsonl --block_size 19 --chunking truncate")
    assert [(each["kind"], each["share"]) for each in found["warnings"]] == [("dropped", 2 / 21)] * warns


def test_a_mix_warns_of_what_it_leaves_out_unasked(inspect):
    write("b.jsonl", jsonl(documents(40, 70, 1)))
    flags = "--train_data_files a.jsonl b.jsonl --block_size 8 --train_data_weights 1 1"
    assert "--total_tokens" in inspect(flags)["warnings"][0]["message"]
    assert kinds(inspect(f"{flags} --max_train_samples 9")) == []
    assert kinds(inspect(f"{flags} --validation_split_percentage 10", name="eval")) == []


def test_a_repeated_source_is_a_warning(inspect):
    write("b.jsonl", jsonl([[5] * 7]))
    flags = "--train_data_files a.jsonl b.jsonl --block_size 8 --train_data_weights 1 1 --total_tokens"
    (warning,) = inspect(f"{flags} {2 * 8 * 123}")["warnings"]
    assert (warning["kind"], warning["share"]) == ("repeated", pytest.approx(122 / 123))
    assert "of source 1 are repeats, since 123 passes" in warning["message"] and kinds(inspect(f"{flags} 16")) == []


def test_unlike_sources_are_described_and_judged_by_name(inspect, page):
    write_chats([[[10], [11]], [[30] * 40, [31]]])
    write("b.txt", "5 6\n7 8\n".encode("utf-16"))
    config = """\
sources:
  web: {train_data_files: [a.jsonl]}
  idle: {train_data_files: a.jsonl}
  talk: {train_data_files: chat.jsonl, chat: true, chat_template: t.jinja}
  lines: {train_data_files: b.txt, line_by_line: true, encoding: utf-16}
weights: {web: 100, talk: 1, lines: 1, idle: 0}
"""
    flags = f"--train_data_config {write('data.yaml', config)} --block_size 16"
    found = inspect(flags)
    assumed = {name: (each["kind"], each["chunking"]) for name, each in found["assumed_by_source"].items()}
    assert assumed == {"web": ("causal", "concat"), "talk": ("chat", None), "lines": ("causal", "truncate")}
    assert found["sources"] == ["a.jsonl", "a.jsonl", "chat.jsonl", "b.txt"]
    assert [each["of"] for each in found["document_lengths"]] == ["document", "conversation"]
    check_histogram(found["document_lengths"][1], [8, 47], 16)
    of_talk, of_mix = found["warnings"]
    assert (of_talk["source"], of_talk["share"]) == ("talk", 0.5) and "Pass max_length=47" in of_talk["message"]
    assert of_mix["message"].endswith("Change weights, or set total_tokens.")
    shown = page(f"{flags} --row", *map(str, range(found["report"]["rows"])))
    assert "Assumed for source lines\n  files           b.txt\n  format          text (1 file), in utf-16\n" in shown
    assert "of source talk\n  chat.jsonl, line 1\n    <s> 6 10 </s> <s> 7⟦ 11 </s>⟧\n" in shown
    write("data.yaml", config.replace("talk:", '"talk\\e":'))
    assert "a source's name must be free of control characters" in page(flags, status=1)


def test_the_phases_are_the_trainers(inspect, page, tok):
    write("b.jsonl", jsonl(documents(60, seed=1, shortest=4)))
    config = """\
sources: {a: {train_data_files: a.jsonl, chunking: split}, b: {train_data_files: b.jsonl}}
phases: [{weights: {a: 1}, total_tokens: 1000}, {weights: {a: 1, b: 3}, total_tokens: 640}]
"""
    flags = f"--train_data_config {write('data.yaml', config)} --block_size 32 --batch_size 5"
    found = inspect(flags)
    train, _ = DataArguments(train_data_config="data.yaml", block_size=32).build(tok, seed=42)
    masks, model = [], tiny_model()
    trainer = MultiFileTrainer(model, arguments(batch=5, epochs=1), train_dataset=train)
    model.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True)
    assert found["steps"] == trainer.train().global_step
    masks, (first, second) = masks[-found["steps"] :], found["phases"]
    assert (first["first_step"], second["first_step"]) == (1, first["steps"] + 1)
    assert first["tokens"] == sum(mask.sum() for mask in masks[: first["steps"]]) == pytest.approx(1000, abs=16)
    assert second["tokens"] == sum(mask.sum() for mask in masks[first["steps"] :])
    assert (list(first["sources"]), second["sources"]["b"]) == (["a"], {"tokens": 480, "share": 480 / second["tokens"]})
    assert f"phase 1         {first['tokens']:,} tokens from step 1: a 100.0%\n" in page(flags)
    assert "--num_train_epochs must be at most 1 with phases" in page(f"{flags} --epochs 2", status=1)


@pytest.mark.parametrize("copies, warns", [(2, False), (3, True)])
def test_duplicates_and_leaks_come_with_both_places(copies, warns, inspect, page):
    unlike = [[n] * 10 for n in range(5, 45)]
    write("a.jsonl", jsonl(unlike + unlike[7 : 7 + copies]))
    write("held.jsonl", jsonl([[50], unlike[3], [51], [52]]))
    flags = "--train_data_files a.jsonl --eval_data_files held.jsonl --block_size 11"
    train, held = inspect(flags), inspect(flags, name="eval")
    example = [{"file": "a.jsonl", "line": 41}, {"file": "a.jsonl", "line": 8}]
    assert train["duplicates"] == {"documents": copies, "share": copies / (40 + copies), "example": example}
    assert ["a.jsonl, line 41 equals a.jsonl, line 8" in each["message"] for each in train["warnings"]] == [
        True
    ] * warns
    assert (held["leaks"]["documents"], kinds(held), held["warnings"][0]["share"]) == (1, ["leaks"], 11 / 17)
    assert "held.jsonl, line 2 equals a.jsonl, line 4" in held["warnings"][0]["message"]
    assert f"Duplicates\n  in training     {copies} documents, with " in page(flags)
    clean = orjson.loads(page(f"{flags} --deduplicate --json"))
    assert clean["train"]["report"]["dropped"] == {"duplicates": 10 * (copies + 1)}
    assert (kinds(clean["train"]), kinds(clean["eval"]), clean["eval"]["leaks"]["example"]) == ([], [], None)


def test_a_row_inside_a_plain_file_is_at_its_own_line(inspect):
    write("a.txt", "A dog.\n" * 9)  # four tokens a line
    found = inspect(f"--tokenizer {GPT2} --train_data_files a.txt --block_size 8 --row 0 1 3")
    assert [row["documents"][0]["line"] for row in found["rows"]] == [1, 3, 7]


def test_what_conversations_lose_is_an_error_or_is_shown(inspect, page):
    flags = write_chats([[[10], [11]]]) + " --max_length 30"
    plain = json.loads(Path("chat.jsonl").read_text())
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": "rope"}}}
    calling = {"messages": [plain["messages"][0], {"role": "assistant", "content": "12", "tool_calls": [call]}]}
    write("chat.jsonl", "\n".join(map(json.dumps, [plain | {"label": False, "rater\x1b": 3}, calling])))
    assert 'line 1: it has the key "label"' in page(flags, status=1)
    assert "line 2: the template does not print a tool call" in page(f"{flags} --ignore_parts label", status=1)
    flags += " --ignore_parts label --on_bad_record skip"
    found = inspect(flags)
    assert [(each["kind"], each["share"]) for each in found["warnings"]] == [("skipped", 0.5)]
    assert found["assumed"]["unused_keys"] == ["label", "rater\\x1b"]
    assert "  unused keys     label, rater\\x1b\n" in page(flags)
    flags = write_chats([[[10], [11]], [[30] * 40, [31]]]) + " --max_length 30 --too_long truncate"
    assert inspect(flags)["warnings"][0]["message"].endswith("truncated before any answer). Raise --max_length.")


def test_mostly_padding_is_a_warning(inspect):
    flags = "--train_data_files a.jsonl --block_size 200 --chunking split"
    (warning,) = inspect(f"{flags} --pad_to_max_length")["warnings"]
    assert warning["share"] == pytest.approx(1 - sum(len(ids) + 1 for ids in DOCUMENTS) / (200 * 200))
    assert "Leave out --pad_to_max_length" in warning["message"] and kinds(inspect(flags)) == []
    write("a.jsonl", jsonl([[5] * 99, *([n] for n in range(6, 13))]))
    (warning,) = inspect(flags)["warnings"]
    assert warning["share"] == pytest.approx(1 - (100 + 7 * 2) / 800) and "--chunking pack" in warning["message"]


def test_many_skipped_records_are_a_warning(inspect):
    flags = f"{TEXT} --on_bad_record skip --validation_split_percentage 2 --max_train_samples 3"
    write("a.jsonl", jsonl(DOCUMENTS) + "{\n" * 10)
    assert kinds(inspect(flags)) == []
    write("a.jsonl", jsonl(DOCUMENTS) + "{\n" * 50)
    assert [(each["kind"], each["share"]) for each in inspect(flags)["warnings"]] == [("skipped", 0.2)]
    assert kinds(inspect(flags, name="eval")) == []


def test_many_unknown_tokens_are_a_warning(inspect, page):
    number_tokenizer(size=90).save_pretrained("small")
    line = next(at for at, ids in enumerate(DOCUMENTS, 1) if max(ids) >= 90)
    ids = sum(DOCUMENTS, [])
    (warning,) = inspect(f"{TEXT} --tokenizer small")["warnings"]
    assert warning["share"] == sum(id_ >= 90 for id_ in ids) / len(ids)
    assert f"<unk>, as in a.jsonl, line {line}." in warning["message"]
    write("p.tsv", "5 6 7\t8\n95\t5 96 7\n")
    flags = "--pairs --eval_data_files p.tsv --target_tokenizer small --max_length 9"
    assert "Warning: In evaluation, 25.0% of the target tokens are <unk>, as in p.tsv, line 2." in page(flags)
    number_tokenizer(unk_token="</s>").save_pretrained("tok")  # as in GPT-2
    write("eos.txt", "</s> " * 9)
    assert inspect("--train_data_files eos.txt --block_size 3")["unknown_tokens"] == []


def test_names_and_data_stay_text(page, capsys):
    name = os.fsdecode(b"c/\x1b[2J\n\xff\xc2\x9b")
    write(f"{name}.txt", "\x1b]0;title\x07 ⟦ \\n \n \u202e \x9b2J")
    write(f"{name}.jsonl", b"\x1f\x8b")
    write(f"{name}.unknown", "")
    real_tokenizer(GPT2).save_pretrained("tok")
    flags = "--train_data_files c --on_bad_file skip --on_bad_record skip --chunking pack"
    shown = page(flags)
    assert "\\x1b⟦]0;title\\x07 \\u27e6 \\\\n \\n \\u202e \\x9b2J<|endoftext|>⟧" in shown
    assert orjson.loads(page(flags, "--json"))["train"]["rows"][0]["documents"][0]["file"].endswith("\\udcff\x9b.txt")
    mixed = [f"{name}.txt", "a.jsonl", "--train_data_weights", "1", "1", "--total_tokens", "9999"]
    assert main(["inspect", "--tokenizer", "tok", *flags.split(), "--train_data_files", *mixed]) == 0
    output = capsys.readouterr()
    assert "is repeated" in output.err
    error = page("--block_size 8 --train_data_files", f"{name}.absent", status=1)
    assert all(line.isprintable() for line in (shown + output.out + output.err + error).split("\n"))


def test_a_long_row_is_shortened_unless_it_is_asked_for(page):
    write("a.jsonl", jsonl([ids := list(range(5, 100)) * 3]))
    flags = "--train_data_files a.jsonl --block_size 500 --chunking split"
    assert re.search(r"\n    5⟦ 6 7 [\d ]{80,100} … [\d ]{80,100} 99 </s>⟧\n", page(flags))
    assert f"5⟦ {text(ids[1:])} </s>⟧" in page(f"{flags} --row -1")


def test_only_a_terminal_gets_colour(page, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    run = partial(main, ["inspect", "--tokenizer", "tok", *TEXT.split()])
    assert f"\x1b[32m⟦ {DOCUMENTS[0][1]} " in on_a_terminal(run) and "\x1b" not in page(TEXT)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "⟦" in (plain := on_a_terminal(run)) and "\x1b" not in plain


def test_a_closed_pipe_is_no_error(page):
    reader, writer = os.pipe()
    os.close(reader)
    page(TEXT)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):  # closing it flushes, as Python's exit does
        assert page(TEXT, status=141) == ""


def test_the_manual_shows_the_real_page_and_names_every_key(page):
    manual = (ROOT / "docs/inspect.md").read_text()
    sentences = [f"Sentence number {n} tells of a dog." for n in range(34)]
    write("corpus/a.txt", "\n".join(sentences))
    write("corpus/b.jsonl", jsonl(sentences))
    flags = re.search(r"^hf-multifile inspect (.*?)```", manual, re.M | re.S)[1].replace("\\", "").replace('"', "")
    sample = re.search(r"```text\n(.*?)```", manual, re.S)[1]
    assert {line for line in sample.splitlines() if "…" not in line} <= set(page(flags).splitlines())
    assert [key for key in json.loads(page(flags, "--json"))["train"] if f"`{key}`" not in manual] == []
