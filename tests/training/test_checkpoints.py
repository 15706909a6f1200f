"""A resume takes the checkpoint, the rate and the best metric that the user means."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from helpers import Trace, arguments, documents, jsonl, number_tokenizer, same_weights, tiny_model, write

from hf_multifile import ExactStepsCallback, MultiFileDataset, MultiFileTrainer
from hf_multifile.training.checkpoints import ABANDONED_FILE


@pytest.fixture(autouse=True)
def corpus():
    write("a.jsonl", jsonl(documents(32, 7, shortest=7)))  # 32 rows, and so 8 steps


def rows(file="a.jsonl"):
    return MultiFileDataset(file, number_tokenizer(), 8)


class Stop(transformers.TrainerCallback):
    """Notes the step from which training starts, and interrupts it after the step `last`."""

    def __init__(self, last):
        self.last = last

    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.last:
            raise KeyboardInterrupt


def make(is_stock=False, last=None, evaluation=None, rates=None, **settings):
    args, model = arguments(**{"epochs": 1, "save_strategy": "steps", "save_steps": 2} | settings), tiny_model()
    options = {"eval_dataset": evaluation, "callbacks": [stop := Stop(last), trace := Trace()]}
    if rates:
        weights = list(model.parameters())
        groups = [{"params": weights[at::2], "lr": rate} for at, rate in enumerate(rates)]
        options["optimizers"] = torch.optim.AdamW(groups), None
    options["callbacks"] += [ExactStepsCallback()] * is_stock
    kind = transformers.Trainer if is_stock else MultiFileTrainer
    trainer = kind(model, args, rows().collator(), rows(), **options)
    trainer.stop, trainer.trace = stop, trace
    return trainer


def run(*checkpoint, **settings):
    trainer = make(**settings)
    if trainer.stop.last is None:
        trainer.train(*checkpoint)
    else:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(*checkpoint)
    return trainer


def steps():
    return sorted(int(path.name.partition("-")[2]) for path in Path("out").glob("checkpoint-*"))


@pytest.mark.parametrize("start, last, resumed", [("out/checkpoint-2", 3, 2), ("out/checkpoint-2", 5, 4), (None, 5, 4)])
@pytest.mark.mostly_slow
def test_true_means_the_run_that_was_last_trained(start, last, resumed):
    run(learning_rate=0.5 if start is None else 0.01)
    run(start, last=last, learning_rate=0.002)
    assert steps() == [2, 4, 6, 8]
    shutil.copytree("out", "copy")
    unbroken = run(start, learning_rate=0.002, output_dir="other")
    for folder in "out", "copy":
        trainer = run(True, learning_rate=0.002, output_dir=folder)
        assert trainer.stop.first == resumed and same_weights(trainer.model, unbroken.model)
    assert run(True, learning_rate=0.002, epochs=2).stop.first == 8


def test_a_new_run_that_has_saved_nothing_does_not_fall_back_on_the_old_one():
    run()
    run(last=1)
    with pytest.raises(ValueError, match="the last run there saved none.*checkpoint-8"):
        run(True)
    assert run("out/checkpoint-6", last=7).stop.first == 6
    assert run(True).stop.first == 6


def test_a_refused_resume_abandons_nothing():
    run()
    with pytest.raises(ValueError, match="another global batch"):
        run("out/checkpoint-2", accumulation=2)
    assert run(True, epochs=2).stop.first == 8


def test_save_total_limit_keeps_the_new_run():
    run(save_total_limit=2)
    run(last=5, save_total_limit=2)
    assert run(True, save_total_limit=2).stop.first == 4


def test_the_stock_trainer_is_refused_the_abandoned_run():
    run(is_stock=True)
    run("out/checkpoint-2", is_stock=True, last=5)
    with pytest.raises(ValueError, match='checkpoint-8 belongs to a run that was abandoned.*"out/checkpoint-4"'):
        run(True, is_stock=True)
    run("out/checkpoint-4", is_stock=True)
    assert run(True, is_stock=True, epochs=2).stop.first == 8


def cut(path):
    os.truncate(path, os.path.getsize(path) // 2)


@pytest.mark.parametrize(
    "damage, file", [(os.remove, "trainer_state.json"), (cut, "trainer_state.json"), (cut, "rng_state.pth")]
)
def test_true_passes_over_a_save_that_was_cut_short(damage, file):
    unbroken = run()
    damage(f"out/checkpoint-8/{file}")
    with pytest.raises(ValueError, match='checkpoint-8 is no whole checkpoint.*"out/checkpoint-6"'):
        run("out/checkpoint-8")
    trainer = run(True)
    assert trainer.stop.first == 6 and same_weights(trainer.model, unbroken.model)


def test_a_checkpoint_that_lacks_a_ranks_random_state_is_not_whole():
    run()
    path = Path("out/checkpoint-8/trainer_state.json")
    path.write_text(path.read_text().replace('"ranks": 1', '"ranks": 2'))
    assert run(True).stop.first == 6


def test_a_half_overwritten_checkpoint_is_not_whole(monkeypatch):
    run()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda *args: 1 / 0)  # the weights are written by then
        run("out/checkpoint-2", learning_rate=0.5)
    assert not Path("out/checkpoint-4", ABANDONED_FILE).exists() and run(True).stop.first == 2


@pytest.mark.parametrize("given, first", [("out/checkpoint-4", 4), ("True", 6), ("no", 0)])
@pytest.mark.mostly_slow
def test_resume_from_checkpoint_in_the_arguments_is_a_resume(given, first):
    run(last=7)
    if first:
        with pytest.raises(ValueError, match=f'ignores resume_from_checkpoint.*train\\("out/checkpoint-{first}"'):
            run(is_stock=True, resume_from_checkpoint=given)
    assert run(resume_from_checkpoint=given).stop.first == first
    assert run(False, resume_from_checkpoint=given).stop.first == 0


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_checkpoint_of_weights_alone_is_refused(is_stock):
    run(is_stock=is_stock, last=5, save_only_model=True)
    with pytest.raises(ValueError, match="checkpoint-4 has no state of the optimizer.*save_only_model"):
        run(True, is_stock=is_stock)


def forget(name, folder):
    """Remove a fact that 0.3.0 did not store."""
    state = json.loads((path := Path(folder, "trainer_state.json")).read_text())
    del state["stateful_callbacks"]["hf_multifile"][name]
    path.write_text(json.dumps(state))


@pytest.mark.parametrize("is_stock, is_old", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    "before, after",
    [
        ({}, {"learning_rate": 0.002}),
        ({"lr_scheduler_type": "polynomial"}, {"lr_scheduler_type": "polynomial", "learning_rate": 0.03}),
        ({"rates": (0.01, 0.02)}, {"rates": (0.003, 0.02)}),
    ],
)
@pytest.mark.mostly_slow
def test_a_resume_takes_the_new_rate(before, after, is_stock, is_old, caplog):
    run(is_stock=is_stock, warmup_steps=3, **before)
    if is_old:
        forget("rates", "out/checkpoint-2")
    expected = run(output_dir="other", warmup_steps=3, **after).trace.rates
    assert run("out/checkpoint-2", is_stock=is_stock, warmup_steps=3, **after).trace.rates == expected[2:]
    assert run("out/checkpoint-4", is_stock=is_stock, warmup_steps=3, **after).trace.rates == expected[4:]
    assert caplog.text.count("goes on with a peak learning rate") == 1


def test_a_plateau_schedule_takes_the_new_rate():
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "evaluation": rows()}
    run(**settings)
    assert run("out/checkpoint-4", learning_rate=0.002, **settings).trace.rates == [0.002] * 4


@pytest.mark.parametrize("kind", ["ours", "old checkpoint", "datasets"])
@pytest.mark.parametrize("is_other", [False, True])
@pytest.mark.mostly_slow
def test_the_best_metric_starts_afresh_with_other_evaluation_data(kind, is_other):
    def evaluation(file):
        items = [{key: value.tolist() for key, value in item.items()} for item in rows(file)]
        return datasets.Dataset.from_list(items) if kind == "datasets" else rows(file)

    write("b.jsonl", jsonl(documents(9, 7, seed=5, shortest=7)))
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 2}
    run(last=5, evaluation=evaluation("a.jsonl"), **settings)
    path = Path("out/checkpoint-4/trainer_state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"best_metric": 0.1}))  # no later loss is that low
    if kind == "old checkpoint":
        forget("evaluation", "out/checkpoint-4")
    state = run(True, evaluation=evaluation("b.jsonl" if is_other else "a.jsonl"), **settings).state
    later = {log["eval_loss"]: log["step"] for log in state.log_history if "eval_loss" in log and log["step"] > 4}
    best = min(later) if is_other else 0.1
    assert (state.best_metric, Path(state.best_model_checkpoint).name) == (best, f"checkpoint-{later.get(best, 4)}")
    assert later.get(best, 4) in steps()
