"""Tests that everything that decides the order is in the checkpoint, and is compared."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from helpers import Trace, arguments, documents, jsonl, number_tokenizer, rows, same_weights, tiny_model, write
from scenarios import corpus, stream_trainer
from transformers import Trainer

from hf_multifile import Batching, ExactStepsCallback, MultiFileDataset, MultiFileTrainer, TokenBatchSampler

SAVE = {"save_strategy": "steps", "save_steps": 2}


def trainer_for(kind="own", batching=None, pad=None, foreign=None, stream=None, **settings):
    data = corpus(chunking="split") if stream is None else corpus().stream(**{"min_pool_size": 4} | stream)
    args, collator = arguments(**{"max_steps": 3} | settings), data.collator(pad_to_multiple_of=pad)
    if foreign:
        data = datasets.Dataset.from_dict({"input_ids": rows(data)[foreign], "labels": rows(data)[foreign]})
    if kind == "own":
        return MultiFileTrainer(tiny_model(), args, collator, data, batching=batching and Batching(**batching))

    class WithSampler(Trainer):
        def get_train_dataloader(self):
            sampler = TokenBatchSampler(data.lengths, Batching(**batching))
            return torch.utils.data.DataLoader(data, batch_sampler=sampler, collate_fn=collator)

    return (WithSampler if batching else Trainer)(tiny_model(), args, collator, data, callbacks=[ExactStepsCallback()])


BUDGET, STEPS = {"max_tokens": 48}, {"tokens_per_step": 48}
CHANGES = [
    *(({"kind": kind}, {name: 1}, "data_seed, or seed") for kind in ("own", "stock") for name in ("seed", "data_seed")),
    *(({"kind": kind}, {"dataloader_drop_last": True}, "drop_last") for kind in ("own", "stock")),
    ({}, {"kind": "stock"}, "sampler"),
    ({}, {"batching": STEPS}, "batching"),
    *(({"batching": batching}, {"data_seed": 1}, "data_seed") for batching in (BUDGET, STEPS)),
    *(
        ({"batching": BUDGET}, {"batching": BUDGET | {name: value}}, name)
        for name, value in {
            "sort": "global",
            "pool_size": 9999,
            "shuffle": False,
            "shuffle_batches": False,
            "allow_overshoot": True,
            "drop_last": True,
            "batch_cost": lambda lengths: lengths + 1,
        }.items()
    ),
    ({"batching": BUDGET}, {"pad": 2}, "padding"),
    ({"kind": "stock", "batching": BUDGET}, {"batching": BUDGET | {"sort": "global"}}, "sort"),
    ({"batching": STEPS}, {"batching": {"tokens_per_step": 49}}, "tokens_per_step"),
    ({"batching": STEPS}, {"batching": STEPS | {"shuffle": False}}, "shuffle"),
    ({"batching": STEPS, "foreign": slice(None)}, {"foreign": slice(None, None, -1)}, "other lengths"),
    ({"foreign": slice(None)}, {"foreign": slice(1, None)}, "number of rows"),
    *(
        ({"kind": kind, "stream": {}}, {"stream": {name: 5}}, f"another {name}")
        for kind in ("own", "stock")
        for name in ("seed",)
    ),
    ({"kind": "stock", "stream": {}}, {"dataloader_num_workers": 2}, "dataloader_num_workers"),
]


@pytest.mark.parametrize("run, change, name", CHANGES)
@pytest.mark.mostly_slow
def test_another_order_is_refused_by_name(run, change, name):
    trainer_for(**run, **SAVE).train()
    with pytest.raises(ValueError, match=f"{name}.*ignore_data_skip=True"):
        trainer_for(**run | change).train("out/checkpoint-2")
    assert trainer_for(**run | change, ignore_data_skip=True).train("out/checkpoint-2").global_step == 3


@pytest.mark.parametrize(
    "run, change",
    [
        ({"data_seed": 7}, {"seed": 1}),
        ({"batching": BUDGET | {"sort": "global"}}, {"batching": BUDGET | {"sort": "global", "pool_size": 3}}),
        ({"batching": STEPS}, {"batching": STEPS | {"sort": "none", "max_rows": 1}, "pad": 8}),
        ({"stream": {}}, {"seed": 1}),
    ],
)
@pytest.mark.mostly_slow
def test_what_decides_no_order_may_change(run, change):
    (first := trainer_for(**run, **SAVE, optim="sgd")).train()
    (second := trainer_for(**run | change, optim="sgd")).train("out/checkpoint-2")
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())


@pytest.mark.parametrize(
    "stock, length, is_early", [(True, {"max_steps": 3}, False), (False, {"warmup_steps": 4}, True), (False, {}, False)]
)
@pytest.mark.mostly_slow
def test_a_stream_on_other_files_is_refused(stock, length, is_early, tiny_pieces):
    texts = documents(300, 9)

    def train(texts, name, resume=None, block_size=12):
        dataset = MultiFileDataset(write(name, jsonl(texts)), number_tokenizer(), block_size)
        settings = {"epochs": 0.25, "eval_strategy": "no", **length, **({} if resume else SAVE)}
        trainer = stream_trainer(stock, dataset.stream(4), settings)
        trainer.train(resume)
        return trainer.model

    unbroken = train(texts, "a.jsonl")
    stored = json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["stateful_callbacks"]["hf_multifile"]
    assert ("samples" in stored) == is_early
    assert same_weights(unbroken, train(texts, "moved.jsonl", "out/checkpoint-2"))
    for others, size in (texts[::-1], 12), ([*texts, [5]], 12), (texts, 11):
        with pytest.raises(ValueError, match="trained with other (rows|files)"):
            train(others, "b.jsonl", "out/checkpoint-2", size)


@pytest.mark.parametrize("kind, batching", [("stock", None), ("own", None), ("own", STEPS)])
@pytest.mark.parametrize(
    "length", [pytest.param({"max_steps": 5}, marks=pytest.mark.slow), {"max_steps": -1, "epochs": 1.5}]
)
def test_a_resume_from_the_last_step_trains_no_more(kind, batching, length):
    first = trainer_for(kind, batching, save_strategy="steps", lr_scheduler_type="constant", **length)
    last = first.train().global_step
    assert first.state.epoch % 1
    second, trace = trainer_for(kind, batching, lr_scheduler_type="constant", **length), Trace()
    second.add_callback(trace)
    assert second.train(True).global_step == last
    assert trace.rates == [] and same_weights(first.model, second.model)
    assert second.train().global_step == len(trace.rates) == last


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it resumes with the checkpoint's batch size")
def test_a_resume_keeps_the_global_batch_but_may_divide_it_otherwise():
    def train(resume=None, **settings):
        trainer, steps = MultiFileTrainer(tiny_model(), arguments(**settings), train_dataset=corpus()), {}

        def note(module, args, kwargs):
            steps.setdefault(trainer.state.global_step, []).extend(kwargs["input_ids"].tolist())

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(resume)
        return steps, torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    steps, weights = train(save_strategy="steps", save_steps=3, optim="sgd")
    resumed_steps, resumed_weights = train("out/checkpoint-3", batch=2, accumulation=2, optim="sgd")
    assert sorted(sum(steps.values(), [])) == sorted(rows(corpus()) * 2)
    assert resumed_steps == {step: served for step, served in steps.items() if step >= 3}
    torch.testing.assert_close(resumed_weights, weights)
    with pytest.raises(ValueError, match=r"another global batch \(4, now 3\)"):
        train("out/checkpoint-3", batch=3)


@pytest.mark.parametrize("name", ["max_tokens", "max_rows"])
def test_a_resume_with_another_budget_is_refused_although_the_count_is_the_same(name):
    def train(resume=None, **changes):
        batching = Batching(**{"max_tokens": 10_000, "max_rows": 1000} | changes)
        args = arguments(save_strategy="steps", save_steps=1)
        MultiFileTrainer(tiny_model(), args, train_dataset=corpus(), batching=batching).train(resume)

    train()
    with pytest.raises(ValueError, match=f"another {name}"):
        train("out/checkpoint-1", **{name: 20_000})
