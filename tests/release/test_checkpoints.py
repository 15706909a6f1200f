"""Every checkpoint of a release resumes, and the whole run then has served each token once an epoch."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from helpers import arguments
from release import cases, runs

from hf_multifile import Batching, ExactStepsCallback, MultiFileTrainer

RELEASES = {"40d53de": runs.RUNS, "b692919": runs.RUNS | runs.SINCE_0_3 | {"after an edit": runs.AFTER_AN_EDIT}}
EVERY_RUN = [(release, name) for release in RELEASES for name in RELEASES[release]]


def unpack(release):
    """Return the ids that each of the release's runs had served at its checkpoint."""
    shutil.unpack_archive(Path(__file__).with_name(f"{release}-runs.tar.xz"))
    return json.loads(Path("served.json").read_text())


def resume(name, dataset, settings):
    steps = runs.train(runs.trainer_for(dataset, **settings), f"checkpoints/{name}")
    return [id_ for ids in steps.values() for id_ in ids]


@pytest.mark.parametrize("release, name", EVERY_RUN)
@pytest.mark.mostly_slow
def test_a_checkpoint_resumes_with_every_token_once(release, name):
    before, (make, files, settings) = unpack(release)[name], RELEASES[release][name]
    dataset = make()
    served = Counter(before + resume(name, dataset, settings))
    if name == "after an edit":
        assert_once_apart_from_the_edit(served, before)
    else:
        assert served == runs.expected(dataset, files, settings)


def test_a_checkpoint_goes_on_after_an_edit():
    before = unpack("b692919")["before an edit"]
    later = resume("before an edit", runs.edited(True), {"on_changed_data": "continue"})
    assert_once_apart_from_the_edit(Counter(before + later), before)


FIXES = {
    "targets without EOS": "a target ends in EOS",
    "pairs with EOS": "own BOS or EOS is not doubled",
    "wrapped masked": "masked text does not get the special tokens twice",
    "answer with EOS": "an answer ends in just one end token",
}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", runs.CORRECTED)
@pytest.mark.mostly_slow
def test_the_error_names_the_fix_that_changed_the_rows_and_the_run_can_go_on(release, name):
    before, (make, files, settings) = unpack(release)[name], runs.CORRECTED[name]
    with pytest.raises(ValueError, match=f"other rows.*{FIXES[name]}.*ignore_data_skip"):
        resume(name, make(), settings)
    if release == "b692919":
        served = Counter(before + resume(name, make(), settings | {"on_changed_data": "continue"}))
        corrected = {id_ for line in Path(files[0]).read_text().splitlines()[:3] for id_ in runs.ids_of(line)}
        again = {id_ for id_, count in served.items() if count > 1}
        assert served.keys() == runs.ids_in(files) and again <= (corrected if name == "wrapped masked" else set())
    else:  # it has no record of what was seen
        assert resume(name, make(), settings | {"ignore_data_skip": True})


def assert_once_apart_from_the_edit(served, before):
    """Text was appended to the long document, so tokens near its end may come twice. A removed one comes no more."""
    wanted, long = runs.ids_in(runs.AFTER_AN_EDIT[1]), sorted(runs.ids_in(["long.txt"]))
    assert served.keys() == wanted | set(before)
    assert {id_ for id_, count in served.items() if count > 1} <= set(long[-4000:]) and max(served.values()) <= 2


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["fixed size", "stock", "stream", "token budget"])
def test_a_checkpoint_still_guards_its_place(release, name):
    unpack(release)
    make, _, settings = runs.RUNS[name]
    with pytest.raises(ValueError, match="The checkpoint was trained with"):
        resume(name, make(), settings | {"accumulation": 3})


@pytest.mark.parametrize("run", ["stock", "fixed", "budget", "stream"])
def test_a_checkpoint_of_the_first_release_serves_the_rows_that_were_left(run):
    shutil.unpack_archive(Path(__file__).with_name("aac33a6.tar.xz"))
    batches = json.loads(Path("answers.json").read_text())["runs"][run]["batches"]
    config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=4, n_layer=1, n_head=1)
    model, served = transformers.GPT2LMHeadModel(config), []
    args = arguments(batch=6, accumulation=2, optim="sgd", learning_rate=0.5)
    dataset = cases.DATASETS["split"]() if run == "budget" else cases.text()
    if run == "stock":
        trainer = transformers.Trainer(model, args, dataset.collator(), dataset, callbacks=[ExactStepsCallback()])
    else:
        train = dataset.stream(4) if run == "stream" else dataset
        batching = Batching(90, pool_size=32) if run == "budget" else None
        trainer = MultiFileTrainer(model, args, train_dataset=train, batching=batching)
    if run == "stream":  # that release did not store the size of the pool, and this run's was not the default
        state = json.loads((path := Path("checkpoints/stream/trainer_state.json")).read_text())
        state["stateful_callbacks"]["hf_multifile"]["pool_size"] = 16
        path.write_text(json.dumps(state))
    model.register_forward_pre_hook(lambda _, __, batch: served.append(batch["input_ids"]), with_kwargs=True)
    trainer.train(f"checkpoints/{run}")
    left = [torch.tensor(ids) for step, ids in batches if step >= 5]
    if run == "stream":  # its last step took some rows of a third pass
        left = [row[None] for batch in left for row in batch][: 2 * len(dataset) - 5 * 12]
    assert rows_in(served) == rows_in(left)


def rows_in(batches):
    return Counter(tuple(row[row > 0].tolist()) for batch in batches for row in batch)
