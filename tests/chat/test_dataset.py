"""Tests conversations together with rows, the cache, the trainers, load_dataset and the flags."""

import json
import pickle
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import pytest
import torch
from chats import CHATML, byte_tokenizer, save, turns
from helpers import arguments, pieces, rows, tiny_model, write
from transformers import HfArgumentParser, Trainer

from hf_multifile import (
    BadRecordError,
    Batching,
    DataArguments,
    ExactStepsCallback,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFileTrainer,
    mix,
)
from hf_multifile.cli import main

TOKENIZER = byte_tokenizer()
RNG = random.Random(0)
CONVERSATIONS = [turns(*(RNG.choice("aé中") * RNG.randint(1, 9) for _ in range(RNG.randint(2, 5)))) for _ in range(60)]


@pytest.fixture(autouse=True)
def files(tiny_pieces):
    save(CONVERSATIONS)


def chat(max_length=60, files="chat.jsonl", **options):
    return MultiFileChatDataset(files, TOKENIZER, max_length, **{"too_long": "drop"} | options)


def plain(messages):
    """Return a conversation's ids and labels, put together turn by turn."""
    ids, labels = [], []
    for message in messages:
        for text, is_scored in (
            (f"<|im_start|>{message['role']}\n", False),
            (message["content"] + "<|im_end|>", message["role"] == "assistant"),
            ("\n", False),
        ):
            new = TOKENIZER(text)["input_ids"]
            ids, labels = ids + new, labels + (new if is_scored else [-100] * len(new))
    return ids, labels


def model():
    result = tiny_model("llama")
    result.resize_token_embeddings(len(TOKENIZER), mean_resizing=False)
    return result


@pytest.mark.parametrize("max_length", [40, 60, 999])
@pytest.mark.parametrize("too_long", ["drop", "truncate"])
@pytest.mark.parametrize("chunking", [None, "pack"])
@pytest.mark.mostly_slow
def test_rows_equal_a_plain_computation_and_every_token_is_counted(max_length, too_long, chunking, caplog):
    whole = dict(enumerate(map(plain, CONVERSATIONS), 1))
    fitting = {line: pair for line, pair in whole.items() if too_long == "truncate" or len(pair[0]) <= max_length}
    expected = {line: (a[:max_length], b[:max_length]) for line, (a, b) in fitting.items() if max(b[:max_length]) >= 0}
    dataset, found = chat(max_length, too_long=too_long, chunking=chunking), {}
    for row, item in enumerate(dataset):
        starts = (item["position_ids"] == 0).nonzero().flatten()[1:] if chunking else []
        parts = zip(*(item[key].tensor_split(starts) for key in ("input_ids", "labels")), strict=True)
        found |= {at.line: (a.tolist(), b.tolist()) for at, (a, b) in zip(dataset.locate(row), parts, strict=True)}
    assert found == expected and (chunking or list(found) == list(expected))
    assert dataset.lengths.tolist() == list(map(len, rows(dataset))) and dataset.lengths.max() <= max_length
    assert ("lose every answer" in caplog.text) == (len(expected) < len(fitting))
    reports = [side.report for side in dataset.train_test_split(0.3, by="row").values()]
    for each in [dataset.report], reports:
        assert sum(report.tokens for report in each) == sum(len(ids) for ids, _ in whole.values())
        assert sum(report.tokens_served for report in each) == dataset.lengths.sum()
        assert sum(report.tokens_scored for report in each) == sum(x >= 0 for _, b in expected.values() for x in b)
    assert rows(pickle.loads(pickle.dumps(dataset)), "labels") == rows(dataset, "labels")


def test_too_long_is_an_error_and_nothing_left_is_one():
    lengths = [len(plain(each)[0]) for each in CONVERSATIONS]
    line, count = lengths.index(max(lengths)) + 1, sum(length > 60 for length in lengths)
    message = f"chat.jsonl, line {line}: the conversation has {max(lengths)} tokens. It is the longest of {count} "
    with pytest.raises(
        BadRecordError, match=f"{message}.*{count / 60:.1%}.*max_length={max(lengths)} .*truncate.*drop"
    ):
        len(MultiFileChatDataset("chat.jsonl", TOKENIZER, 60))
    with pytest.raises(ValueError, match="No conversation is left: all 60 are over max_length=5"):
        len(chat(5))


def test_only_what_decides_ids_and_masks_tokenizes_again(cache):
    template = "{{ x }}{{ bos_token }}" + CHATML
    others = [{}, {"train_on": "last"}, {"train_on": "all"}, {"chat_template": template}]
    others += [{"chat_template": template, "template_kwargs": {"x": x}} for x in (1, 2)]
    made = [chat(999, **options) for options in others]
    assert all(each.report.files_tokenized for each in made) and len({each.fingerprint for each in made}) == len(made)
    before = pieces(cache)
    again = [chat(40), chat(too_long="truncate"), chat(chunking="pack"), *(chat(999, **options) for options in others)]
    assert not any(each.report.files_tokenized for each in again) and pieces(cache) == before
    assert len({each.fingerprint for each in again}) == len(again)
    renamed = byte_tokenizer()
    renamed.bos_token = "<|im_start|>"
    assert rows(MultiFileChatDataset("chat.jsonl", renamed, 999, chat_template=template)) != rows(made[3])
    assert main(["cache", "verify"]) == 0 and set(before) <= set(pieces(cache))


def test_processes_give_the_same_rows(monkeypatch):
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 1 << 20)
    save(CONVERSATIONS * 20)
    expected = rows(chat(num_proc=1, token_cache_dir="one"), "labels")
    assert rows(chat(num_proc=2, token_cache_dir="two"), "labels") == expected
    with ProcessPoolExecutor(1) as pool:
        (dataset := chat(token_cache_dir="elsewhere")).prepare(pool)
    assert rows(dataset, "labels") == expected


def test_mixes():
    mixed = mix([chat(), chat(train_on="last")], [1, 2], total_tokens=3000)
    assert mixed.report.tokens_scored == sum(label >= 0 for row in rows(mixed, "labels") for label in row)
    with_text = mix([chat(), MultiFileDataset(write("a.txt", "text " * 99), TOKENIZER, 60)], [1, 1])
    assert {with_text.locate(row)[0].file for row in range(len(with_text))} == {"chat.jsonl", "a.txt"}


@pytest.mark.parametrize("chunking", [None, "pack"])
@pytest.mark.parametrize("kind", ["stock", "budget"])
@pytest.mark.mostly_slow
def test_the_gradient_is_that_of_the_answers(kind, chunking):
    dataset, reference, trained = chat(200, chunking=chunking), model(), model()
    losses = []
    for ids, labels in (map(torch.tensor, plain(each)) for each in CONVERSATIONS):
        losses.append(
            torch.nn.functional.cross_entropy(reference(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        )
    (sum(losses) / dataset.report.tokens_scored).backward()
    args = arguments(batch=3, accumulation=99, epochs=1, optim="sgd", learning_rate=1.0, max_grad_norm=0)
    if kind == "stock":
        Trainer(trained, args, dataset.collator(), dataset, callbacks=[ExactStepsCallback()]).train()
    else:
        MultiFileTrainer(trained, args, train_dataset=dataset, batching=Batching(300)).train()
    for before, after in zip(reference.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-5, rtol=1e-4)


def test_load_dataset_and_the_flags():
    settings = {
        "tokenizer": TOKENIZER,
        "max_length": 60,
        "too_long": "drop",
        "train_on": "last",
        "columns": ("messages",),
    }
    loaded = datasets.load_dataset("hf_multifile", data_files="chat.jsonl", chat=True, cache_dir="arrow", **settings)
    assert list(loaded["train"]["labels"]) == rows(chat(train_on="last"), "labels")
    flags = (
        "--chat --train_file chat.jsonl --validation_file chat.jsonl --max_length 60 --train_on last --columns messages"
    )
    parser = HfArgumentParser(DataArguments)
    for chunking, more in (None, " --too_long drop"), ("pack", " --too_long drop --chunking pack"):
        (data,) = parser.parse_args_into_dataclasses((flags + more).split())
        train, evaluation = data.build(TOKENIZER)
        assert rows(train, "labels") == rows(chat(train_on="last", chunking=chunking), "labels")
        assert rows(evaluation) == rows(chat(train_on="last", chunking=chunking, too_long="truncate"))
    for flag in ("--mlm", "--pairs", "--chunking split"):
        with pytest.raises(ValueError, match=f"--chat .* {flag}"):
            parser.parse_args_into_dataclasses(f"{flags} {flag}".split())


def test_the_command_line_shows_what_is_scored(capsys):
    TOKENIZER.save_pretrained("tokenizer")
    Path("t.jinja").write_text("{{ x }}" + CHATML)
    flags = "inspect --chat --tokenizer tokenizer --train_data_files chat.jsonl --max_length 99 --row 0 --json"
    more = "--too_long drop --chat_template t.jinja --tokens_per_step 500 --epochs 1"
    assert main([*f"{flags} {more}".split(), "--template_kwargs", '{"x": "Hi"}']) == 0
    found = json.loads(capsys.readouterr().out)["train"]
    dataset = chat(99, chat_template="Hi" + CHATML)
    assert found["rows"][0]["text"] == dataset.show(0) and "<|im_end|>⟧" in dataset.show(0)
    assert found["report"]["tokens_scored"] == dataset.report.tokens_scored
    assert found["steps"] == -(-dataset.lengths.sum() // 500)
