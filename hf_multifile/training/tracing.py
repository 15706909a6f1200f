"""Finds the rows behind a step of a run, as they were when it was trained."""

from pathlib import Path
from typing import Any

import numpy as np

from hf_multifile.cache.index import Location
from hf_multifile.checks import require
from hf_multifile.data.arrays import ROW_BITS, ROW_MASK, among, blocks, grouped, numbers_in
from hf_multifile.data.rows import Rows
from hf_multifile.data.table import Picked
from hf_multifile.errors import printable
from hf_multifile.history.format import SHARED_FOLDER
from hf_multifile.training import parts, resume
from hf_multifile.training.checkpoints import last_checkpoint
from hf_multifile.training.facts import Checkpoint
from hf_multifile.training.run import Run


def stored_run(run: Run, step: int, checkpoint: Any, args: Any) -> Run:
    """Fill a new run with the stages of a checkpoint, or by default with those that were last trained in `output_dir`.

    Steps beyond the stored ones are computed, which needs the data and the settings of the run.
    """
    found = Checkpoint.read(last_checkpoint(args) if checkpoint in (None, True) else checkpoint)
    require(found or not checkpoint, "checkpoint", "a folder with a trainer_state.json", checkpoint)
    shared = Path(args.output_dir, SHARED_FOLDER)
    if not checkpoint and (shared / "history.json").exists():
        run.history.load(shared)
        run.is_sampling = False
        if step <= run.steps or not found:
            require(1 <= step <= run.steps, "step", f"at least 1 and at most the run's {run.steps:,}", step)
            return run
        run = Run(run.dataset, run.settings, keeps_all=False)
    if found:
        require_step(step, found.total)
        stored = resume.load(run, found)
        is_known = step <= run.steps and run.stage_at(step - 1).order and run.table.sources
        if not is_known and (changes := resume.differences_from(run, found, stored)[0]):
            raise ValueError(
                f"{printable(str(found.folder))} was trained with {changes[0]}, so its steps had other rows than those "
                "of this trainer. Give it the run's data, seeds and batch settings, and num_replicas."
            )
    else:
        require(run.stream is None, "the run", "one that has stored its history, for a stream", args.output_dir)
        require_step(step, run.total(args) or 0)
    return run


def require_step(step: int, total: int) -> None:
    require(1 <= step <= total, "step", f"at least 1 and at most the run's {total:,}", step)


def locate(run: Run, step: int, precise: bool) -> list[Location]:
    """Return the documents of a step, which counts from 1."""
    stage, picks = run.stage_at(step - 1), run.picks(step - 1)
    described = [run.history.parts[key] for key in stage.parts]
    if not described:
        if not hasattr(run.dataset, "locate"):
            return [Location("train_dataset", row + 1) for row in picks.tolist()]
        return [
            place
            for row in picks.tolist()
            for place in run.dataset.locate(row, **({"precise": True} if precise else {}))
        ]
    if precise or not all("tokens" in part for part in described):
        rows, _ = rows_of_step(run, step)
        return [place for row in range(len(rows)) for place in rows.locate(row, precise=precise)]
    by_row: list[Any] = [None] * len(picks)
    for at, places in grouped(picks >> ROW_BITS):
        found = parts.places_in(run.history, described[at], picks[places] & ROW_MASK)
        for place, own in zip(np.arange(len(picks))[places].tolist(), found, strict=True):
            by_row[place] = own
    return [place for own in by_row for place in own]


def rows_of_step(run: Run, step: int) -> tuple[Rows, list[int | None]]:
    """Return a dataset of a step's rows, and each one's number in today's dataset, or None if that lacks it."""
    stage, picks = run.stage_at(step - 1), run.picks(step - 1)
    require(stage.parts, "the dataset", "one of hf_multifile", type(run.dataset))
    live = run.samples + ([] if run.is_sampling else run.table.sources)
    used, numbers = np.unique(picks >> ROW_BITS, return_inverse=True)
    described = [run.history.parts[stage.parts[at]] for at in used.tolist()]
    sources = [parts.recalled(run.history, part, live, as_it_was=True) for part in described]
    rows = Rows(Picked(sources, [part["name"] for part in described], (numbers << ROW_BITS) + (picks & ROW_MASK)))
    if run.is_sampling:
        return rows, [None] * len(picks)
    today = {
        (name, each.fingerprint): at
        for at, (name, each) in enumerate(zip(run.table.names, live[len(run.samples) :], strict=True))
    }
    now = np.array([today.get((part["name"], part["fingerprint"]), -1) for part in described])
    wanted, found = (now[numbers] << ROW_BITS) + (picks & ROW_MASK), dict[int, int]()
    for some in map(numbers_in, blocks(run.table.size)):
        own = run.table.picks(some)
        is_wanted = among(own, np.sort(wanted))
        found = dict(zip(own[is_wanted][::-1].tolist(), some[is_wanted][::-1].tolist(), strict=True)) | found
    return rows, [found.get(pick) for pick in wanted.tolist()]
