import json
import threading
from pathlib import Path

import pytest
import torch
from helpers import SlowTokenizer, Trace, arguments, documents, jsonl, same_weights, tiny_model, write
from scenarios import corpus, stream_trainer
from transformers import ProgressCallback, Trainer, TrainerCallback, get_linear_schedule_with_warmup

from hf_multifile import UNKNOWN_STEPS, BadRecordError, ExactStepsCallback, MultiFileDataset

LINEAR = [pytest.approx(0.01 * (10 - step) / 10) for step in range(10)]


@pytest.fixture
def make(tok):
    """Return a maker of stock Trainers over 2 documents that make 19 rows: 5 steps an epoch."""
    dataset = MultiFileDataset(write("a.jsonl", jsonl(documents(2, 37, shortest=37))), tok, 4)

    def make(*callbacks, schedule=None, data=dataset, **settings):
        model, trace = tiny_model(), Trace()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        optimizers = (optimizer, schedule(optimizer)) if schedule else (None, None)
        trainer = Trainer(
            model, arguments(**settings), dataset.collator(), data, callbacks=[*callbacks, trace], optimizers=optimizers
        )
        trainer.rates = trace.rates
        return trainer

    return make


def from_documents(optimizer):
    return get_linear_schedule_with_warmup(optimizer, 0, 2)


def test_without_the_callback_the_rate_is_zero_early(make):
    trainer = make(schedule=from_documents)
    trainer.train()
    assert trainer.rates == [0.01, 0.005] + [0] * 8


def test_it_mends_the_schedule_for_every_train_call(make, caplog):
    trainer = make(ExactStepsCallback(), schedule=from_documents)
    trainer.train()
    trainer.train()
    assert trainer.rates == LINEAR * 2
    assert "num_training_steps 2 -> 10" in caplog.text


@pytest.mark.parametrize("own, given, expected", [(None, 0, 1), (None, 2, 2), (4, 2, 4), (0.3, 2, 3), (0, 2, 0)])
def test_whose_warm_up_holds(make, own, given, expected):
    trainer = make(
        ExactStepsCallback(warmup=own), schedule=lambda o: get_linear_schedule_with_warmup(o, 1, 2), warmup_steps=given
    )
    trainer.train()
    assert trainer.rates.index(0.01) == expected


@pytest.mark.parametrize("max_steps", [3, 40])
def test_max_steps_is_respected_unless_overridden(make, max_steps, caplog):
    assert make(ExactStepsCallback(), max_steps=max_steps).train().global_step == max_steps
    assert f"is {max_steps / 5:g} passes" in caplog.text
    trainer = make(ExactStepsCallback(override_max_steps=True), max_steps=max_steps, logging_steps=0.5)
    assert (trainer.train().global_step, trainer.rates) == (10, LINEAR)
    assert [log["step"] for log in trainer.state.log_history if "loss" in log] == [5, 10]
    assert f"for 2 epochs, not for max_steps={max_steps}" in caplog.text


class BarTotals(TrainerCallback):
    def __init__(self):
        self.totals = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.totals.append(self.bar.training_bar.total)


def watch_bar(trainer):
    watcher = BarTotals()
    (watcher.bar,) = (
        callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ProgressCallback)
    )
    trainer.add_callback(watcher)
    return watcher.totals


def test_a_callback_that_is_added_later(make):
    trainer = make(max_steps=40, disable_tqdm=False)
    trainer.add_callback(ExactStepsCallback(override_max_steps=True))
    totals = watch_bar(trainer)
    trainer.train()
    assert (totals, trainer.rates) == ([10] * 10, LINEAR)
    trainer = make(max_steps=3)
    trainer.add_callback(ExactStepsCallback(override_max_steps=True))
    with pytest.raises(ValueError, match="constructor"):
        trainer.train()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: 1),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 2),
    ],
)
def test_an_opaque_schedule_is_named(make, schedule, caplog):
    make(ExactStepsCallback(), schedule=schedule).train()
    assert "LR. It should span 10 steps" in caplog.text


@pytest.mark.parametrize("real, message", [(8, "ended after 2 steps"), (40, "had more rows"), (16, None)])
def test_a_false_length_is_named(make, real, message, caplog):
    class Rows(torch.utils.data.IterableDataset):
        def __len__(self):
            return 16

        def __iter__(self):
            return iter([{"input_ids": [5, 6], "labels": [5, 6]}] * real)

    make(ExactStepsCallback(), data=Rows()).train()
    assert message in caplog.text if message else "false" not in caplog.text


def test_a_resume_on_other_rows_or_another_batch(make, tok):
    make(ExactStepsCallback(), save_strategy="steps", save_steps=7).train()
    stored = json.loads(Path("out/checkpoint-7/trainer_state.json").read_text())["stateful_callbacks"]["hf_multifile"]
    fingerprint = MultiFileDataset("a.jsonl", tok, 4).fingerprint
    order = {"sampler": "stock", "shuffle": True, "data_seed": 42, "drop_last": False}
    assert stored.items() >= {"batching": "fixed size", "global_batch": 4, **order}.items()
    assert stored["fingerprints"] == [fingerprint]
    other = MultiFileDataset("a.jsonl", tok, 3)
    for changes, message in (
        ({"data": other}, "other rows"),
        ({"accumulation": 2, "epochs": 14 / 3}, "another global batch"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*ignore_data_skip=True"):
            make(ExactStepsCallback(), **changes).train("out/checkpoint-7")
        assert make(ExactStepsCallback(), ignore_data_skip=True, **changes).train("out/checkpoint-7").global_step == 14
    same = make(ExactStepsCallback(), restore_callback_states_from_checkpoint=True)
    assert same.train("out/checkpoint-7").global_step == 10


def test_a_checkpoint_from_without_the_callback(make):
    make(save_strategy="steps", save_steps=7).train()
    trainer = make(ExactStepsCallback(), save_strategy="steps", save_steps=1)
    trainer.train("out/checkpoint-7")
    assert trainer.rates == LINEAR[7:]


def test_a_stream_trains_before_tokenizing_ends_and_shows_only_what_it_knows(tiny_pieces):
    release = threading.Event()

    def reader(file, name):
        yield from (json.loads(line) for line in file)
        assert release.wait(60)

    class Release(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                release.set()

    stream = corpus(150, reader=reader, reader_version=1).stream(4)
    settings = {"warmup_steps": 3, "logging_steps": 1, "disable_tqdm": False, "epochs": 1}
    trainer = stream_trainer(False, stream, settings, [Release()])
    totals, steps = watch_bar(trainer), trainer.train().global_step
    assert totals == [None] * 3 + [steps] * (steps - 3)
    assert ["epoch" in log for log in trainer.state.log_history[:4]] == [False, False, True, True]


def test_a_stream_says_why_it_waits(caplog):
    stream_trainer(False, corpus().stream(4), {}).train()
    assert "needed now, because the schedule has no warm-up" in caplog.text


@pytest.mark.parametrize("stock", [True, False])
def test_a_background_error_stops_training(stock, tiny_pieces):
    write("a.jsonl", jsonl(documents(900)) + "broken")
    stream = MultiFileDataset("a.jsonl", SlowTokenizer(), 2).stream(4)
    trainer = stream_trainer(stock, stream, {"warmup_steps": 5000, "dataloader_num_workers": 1})
    with pytest.raises(BadRecordError, match="a.jsonl, line 901"):
        trainer.train()
    assert trainer.state.global_step < 400  # the record's own turn is at about step 800
    assert "hf_multifile" not in [thread.name for thread in threading.enumerate()]


def test_max_steps_can_be_overridden_for_a_stream():
    stream, callbacks = corpus().stream(4), [ExactStepsCallback(override_max_steps=True)]
    trainer = Trainer(tiny_model(), arguments(max_steps=1), stream.collator(), stream, callbacks=callbacks)
    assert trainer.train().global_step == 2 * -(-len(corpus()) // 4)


@pytest.mark.parametrize("stock", [True, False])
def test_a_stream_with_max_steps_or_at_its_end(stock):
    settings = {"save_strategy": "steps", "save_steps": 99, "warmup_steps": 2}
    assert stream_trainer(stock, corpus().stream(4), {"max_steps": 7}).train().global_step == 7
    steps = (first := stream_trainer(stock, corpus().stream(4), settings)).train().global_step
    assert steps < UNKNOWN_STEPS
    again = stream_trainer(stock, corpus().stream(4), settings)
    assert again.train(f"out/checkpoint-{steps}").global_step == steps and same_weights(first.model, again.model)
