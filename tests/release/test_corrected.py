"""A checkpoint of 0.1.0 whose run has been corrected since names the correction, and can go on."""

import shutil
from pathlib import Path

import pytest
from helpers import BOS, rows
from release import cases, corrected

SEED = {"seed": 42}


@pytest.fixture(autouse=True)
def released(monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("aac33a6-corrected.tar.xz"), ".")
    monkeypatch.setenv("HF_MULTIFILE_CACHE", "cache")


FIXES = {"lone": "last token is not left alone", "two": "BOS is not doubled", "padding": "padding", "mix": "seed"}


@pytest.mark.parametrize("run", corrected.RUNS)
@pytest.mark.mostly_slow
def test_it_resumes_or_names_the_fix_and_its_later_checkpoints_resume(run):
    folder, settings = f"runs/{run}/checkpoint-2", {"save_strategy": "steps", "save_steps": 3}
    cases.add_optimizer_state(corrected.trainer_for(run, SEED), folder)
    if run != "right":
        with pytest.raises(
            ValueError, match=f"correction since.*{FIXES.get(run.split()[0], 'seed')}.*ignore_data_skip"
        ):
            corrected.trainer_for(run, SEED).train(folder)
    trainer = corrected.trainer_for(run, SEED, ignore_data_skip=run != "right", **settings)
    assert trainer.train(folder).global_step == trainer.state.max_steps > 3
    assert corrected.trainer_for(run, SEED).train(f"runs/{run}/checkpoint-3").global_step == trainer.state.max_steps


def test_a_released_piece_gives_one_bos():
    ids = sum(rows(corrected.dataset_for("two BOS", {})), [])
    assert ids.count(BOS) >= 39 and (BOS, BOS) not in zip(ids, ids[1:], strict=False)
