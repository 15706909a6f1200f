"""A released checkpoint of a run that has been corrected since resumes, with a warning."""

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


@pytest.mark.parametrize("run", [run for run in corrected.RUNS if run != "own seed"])
def test_it_resumes_and_so_do_its_later_checkpoints(run, caplog):
    trainer = corrected.trainer_for(run, SEED, save_strategy="steps", save_steps=3)
    assert trainer.train(f"runs/{run}/checkpoint-2").global_step == trainer.state.max_steps > 3
    assert caplog.text.count("have been corrected since") == (run != "right")
    caplog.clear()
    corrected.trainer_for(run, SEED).train(f"runs/{run}/checkpoint-3")
    assert "corrected" not in caplog.text


def test_other_rows_are_still_refused():
    with pytest.raises(ValueError, match="other rows"):
        corrected.trainer_for("lone token", SEED).train("runs/lone token, split/checkpoint-2")
    with pytest.raises(ValueError, match="other rows"):
        corrected.trainer_for("own seed", SEED).train("runs/own seed/checkpoint-2")


def test_a_released_memo_gives_one_bos_without_reading_the_file(monkeypatch):
    monkeypatch.setattr(cases.Stamped, "_open", lambda *args, **kwargs: pytest.fail("read again"))
    ids = sum(rows(corrected.dataset_for("two BOS", {})), [])
    assert ids.count(BOS) >= 39 and (BOS, BOS) not in zip(ids, ids[1:], strict=False)
