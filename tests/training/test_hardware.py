"""Tests that a run with `tokens_per_step` is the same on any hardware."""

import functools
import itertools
import json
import math
from pathlib import Path

import hardware
import pytest
import torch
import transformers
from hardware import MODELS, TOKENS, data, train, trainer_for
from helpers import arguments, rows, tiny_model
from launch import forked
from scenarios import corpus

from hf_multifile import Batching, MultiFileTrainer, TokenStepSampler

BUDGETS = (24, 55, 1000)
OLD = transformers.__version__.startswith("4.")
SLOW, RANKS = pytest.mark.slow, pytest.mark.ranks


@pytest.fixture(autouse=True)
def files():
    hardware.write_files()


def on(ranks, *runs):
    """Make the runs on this number of ranks, and return their results."""
    if ranks == 1:
        return json.loads(json.dumps([train(**run) for run in runs]))
    forked(hardware.__file__, json.dumps(runs), ranks=ranks)
    return json.loads(Path("results.json").read_text())


def whole_steps(kind):
    """Yield each step of two epochs as one batch."""
    dataset, collate = data(kind)
    if "masked" in kind or kind == "mix":  # only the trainer knows its masks, and draws on in later epochs
        trainer = trainer_for(kind, 10**6)
        loader = trainer.get_train_dataloader()
        for trainer.state.global_step in (0, len(loader)):
            yield from (batch for step in loader for batch in step)
        return
    lengths = [max(len(item["input_ids"]), len(item.get("labels", ()))) for item in dataset]
    sampler = TokenStepSampler(lengths, Batching(tokens_per_step=TOKENS), seed=42)
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        for (step,) in sampler:
            yield collate([{key: value for key, value in dataset[row].items() if key != "note"} for row in step])


@functools.cache
def plain_loop(kind):
    model, batches, losses = tiny_model(MODELS[kind]).train(), list(whole_steps(kind)), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    skipped = 1 if MODELS[kind] in ("gpt2", "llama") else 0
    return {
        "loss": losses,
        "target_tokens": [int((batch["labels"][:, skipped:] != -100).sum()) for batch in batches],
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
    }


def assert_same_run(found, expected):
    assert found["target_tokens"] == expected["target_tokens"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4 if OLD else 1e-5)  # 4.57 logs four decimals
    assert found["weights"] == pytest.approx(expected["weights"], abs=1e-5)


def rows_trained(result):
    """List each causal row with its step, without padding and fillers."""
    batches = (each for rank in result["batches"] for each in rank if max(map(max, each[2])) > 0)  # 0 is made up
    return sorted((step, [id_ for id_ in row if id_]) for step, ids, _ in batches for row in ids)


def runs_of(cases):
    return [{"kind": kind, "max_tokens": budget} for kind, budget in cases]


WITH_WORKERS = {"kind": "masked", "max_tokens": None, "dataloader_num_workers": 2}


@pytest.mark.parametrize(
    "ranks, runs",
    [
        *(
            pytest.param(1, runs_of([(kind, budget)]), id=f"1-{kind}-{budget}", marks=() if budget == 55 else SLOW)
            for kind, budget in itertools.product(MODELS, BUDGETS)
        ),
        pytest.param(1, [WITH_WORKERS], id="1-workers"),
        pytest.param(2, runs_of([("causal", 24), ("masked", 1000)]), id="2-quick", marks=RANKS),
        # Ranks are slow, so each kind runs once on two and once on three, with budgets that take turns.
        pytest.param(
            2, [*runs_of(zip(MODELS, itertools.cycle([55, 24, 1000]))), WITH_WORKERS], id="2", marks=[RANKS, SLOW]
        ),
        pytest.param(
            3, [*runs_of(zip(MODELS, itertools.cycle([1000, 55, 24]))), WITH_WORKERS], id="3", marks=[RANKS, SLOW]
        ),
    ],
)
@pytest.mark.mostly_slow
def test_losses_and_weights_equal_a_plain_loop(ranks, runs):
    for run, found in zip(runs, on(ranks, *runs), strict=True):
        assert_same_run(found, plain_loop(run["kind"]))
        assert found["located"][0] == json.loads(json.dumps(trainer_for(run["kind"], 30, "untrained").locate_step(1)))
        assert len({tuple(step for step, _, _ in rank) for rank in found["batches"]}) == 1
        sizes = [(len(ids), len(ids[0])) for rank in found["batches"] for _, *columns in rank for ids in columns]
        assert all(n * width <= run["max_tokens"] if run["max_tokens"] else n <= 3 for n, width in sizes)
        if run["kind"] == "causal":
            dataset = data("causal")[0]
            assert sorted(row for _, row in rows_trained(found)) == sorted(rows(dataset) * 2)
            assert found["num_input_tokens_seen"][-1] == 2 * dataset.lengths.sum()
            assert len(found["loss"]) == 2 * math.ceil(dataset.lengths.sum() / TOKENS)


@pytest.mark.parametrize(
    "first, then",
    [
        pytest.param(1, 1, marks=SLOW),
        pytest.param(1, 2, marks=RANKS),
        *(pytest.param(*ranks, marks=[RANKS, SLOW]) for ranks in [(2, 3), (3, 1), (2, 2)]),
    ],
)
def test_a_checkpoint_moves_to_other_hardware(first, then):
    if OLD and then > 1:
        pytest.skip("a resume on several CPU processes crashes in the stock Trainer")
    same = first == then
    runs = [{"kind": kind, "folder": kind, "dropout": 0.1 * same} for kind in ("causal", "masked")]
    unbroken = on(first, *(run | {"max_tokens": 55, "save_strategy": "steps", "save_steps": 2} for run in runs))
    moved = {"max_tokens": 55 if same else 30}
    resumed = on(then, *(run | moved | {"resume": f"{run['folder']}/checkpoint-2"} for run in runs))
    for found, expected in zip(resumed, unbroken, strict=True):
        assert len(expected["loss"]) > 4  # so step 2 lies inside the first epoch
        assert_same_run(found, expected)
        assert not same or found["weights"] == expected["weights"]
    assert rows_trained(resumed[0]) == [(step, row) for step, row in rows_trained(unbroken[0]) if step >= 2]


@pytest.mark.parametrize(
    "ranks, cases",
    [
        (1, [("masked", False), ("packed", True)]),
        pytest.param(1, [("masked", True), ("packed", False)], marks=SLOW),
        pytest.param(2, [("masked", True)], marks=RANKS),
        pytest.param(2, [("masked", False), ("packed", False), ("packed", True)], marks=[RANKS, SLOW]),
    ],
)
def test_running_out_of_memory_leaves_the_run_unchanged(ranks, cases):
    settings = {"max_tokens": 1000, "memory": 30, "auto_find_batch_size": True}
    runs = [{"kind": kind, "in_backward": in_backward} | settings for kind, in_backward in cases]
    for run, found in zip(runs, on(ranks, *runs), strict=True):
        assert_same_run(found, plain_loop(run["kind"]))
        sizes = [len(ids) * len(ids[0]) for _, ids, _ in found["batches"][-1]]
        assert sizes[0] > 30 >= max(sizes[-4:])


def test_a_row_that_does_not_fit_the_memory_ends_the_run():
    with pytest.raises(RuntimeError, match="out of memory"):
        train("causal", 100, memory=20, auto_find_batch_size=True)


@pytest.mark.parametrize("kind", ["masked", "foreign masked"])
def test_masks_change_with_the_epoch_and_the_seed(kind):
    def masked(seed):
        batches = train(kind, 24, data_seed=seed)["batches"][0]
        found = {}
        for ids, labels in (row for _, *columns in batches for row in zip(*columns, strict=True)):
            original = tuple(id_ if label <= 0 else label for id_, label in zip(ids, labels, strict=True))
            found.setdefault(original, []).append(tuple(label > 0 for label in labels))
        return [masks for row, masks in sorted(found.items()) if len(row) == 24]

    first, second = masked(1), masked(2)
    assert first and all(len({*a, *b}) > 2 for a, b in zip(first, second, strict=True))
    assert sum(a != b for a, b in first) > len(first) / 2


@pytest.mark.parametrize(
    "settings, batching, message",
    [
        ({"accumulation": 2}, {}, "gradient_accumulation_steps must be 1 with tokens_per_step"),
        ({"dataloader_drop_last": True}, {}, "drop_last must be False with tokens_per_step"),
        ({}, {"drop_last": True}, "drop_last must be False with tokens_per_step"),
        ({}, {"tokens_per_step": 11}, r"\(corpus-23-20.jsonl, line 1\) has 12 tokens, over tokens_per_step=11"),
        ({}, {"max_tokens": 11}, "over max_tokens=11"),
    ],
)
def test_what_would_change_the_steps_is_refused(settings, batching, message):
    batching = Batching(**{"tokens_per_step": 50} | batching)
    with pytest.raises(ValueError, match=message):
        MultiFileTrainer(tiny_model(), arguments(**settings), train_dataset=corpus(), batching=batching).train()


def test_evaluation_ignores_the_tokens_per_step():
    dataset, collate = data("foreign")
    found = trainer_for("foreign", 40).evaluate(dataset)
    expected = tiny_model()(**collate([{"input_ids": ids} for ids in dataset["input_ids"]])).loss.item()
    assert found["eval_loss"] == pytest.approx(expected, abs=1e-5)
