"""Goes on from a checkpoint: bit for bit in its stage, with the rest of its epoch after a change, or not at all."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from hf_multifile.data.leaks import Start, still_held_out
from hf_multifile.data.rest import count_unseen
from hf_multifile.data.rows import Rows, is_customized, table_of, with_table
from hf_multifile.data.table import Joined
from hf_multifile.errors import printable
from hf_multifile.history.format import FOLDER, Stage
from hf_multifile.training import migrate, parts
from hf_multifile.training.checks import rows_of
from hf_multifile.training.facts import OTHER_ROWS, Checkpoint, has_same_rows, refuse, size_of_files
from hf_multifile.training.order import Facts
from hf_multifile.training.run import Run
from hf_multifile.training.settings import changed_files, changed_settings, differences, settings_of

OnChangedData = Literal["error", "continue", "never"]
_GO_ON = 'To train on what this epoch has not served yet, pass on_changed_data="continue".'
_STORED_ANYWAY = ("first_batch", "batches_per_epoch")  # these show another shuffle, which a stored stage does not mind
_OF_ROWS = ("rows", "lengths", "batch_cost", "padding", *_STORED_ANYWAY)


class Change(NamedTuple):
    """Counts the tokens of a change, with special tokens, and holds the number of steps before it."""

    what: str
    new: int
    gone: int
    left: int  # in this epoch
    old_total: int


def begin(run: Run, checkpoint: Checkpoint | None, on_changed_data: OnChangedData, restarts: bool) -> Change | None:
    """Lay out the stages with which a run starts or goes on. With `restarts`, its epoch is served from its start."""
    if not (checkpoint and checkpoint.step):
        run.history.settings = settings_of(run.table)
        if not run.is_sampling:
            run.note_start(0)
        return None
    stored = load(run, checkpoint)
    changes, are_rows_same = differences_from(run, checkpoint, stored)
    earlier, run.history.settings = run.history.settings, settings_of(run.table)
    if changes and not run.stages:
        run.stages.append(Stage(0, checkpoint.step, int(checkpoint.epoch), 0))
    if not changes and not restarts:
        return _go_on(run, checkpoint, stored)
    if restarts:
        _restart(run, checkpoint.step, keeps_epoch=not changes)
        return None
    if on_changed_data != "continue":
        settings = [] if are_rows_same else changed_settings(earlier, run.history.settings, "free")
        settings += [] if are_rows_same else changed_settings(earlier, run.history.settings, "fixed")
        refuse(changes + settings, _advice(run, checkpoint, stored, are_rows_same, settings))
    if not _has_record(run):
        raise ValueError(f"{stored.get('advice', '')} {_no_record(checkpoint)}".strip())
    if fixed := changed_settings(earlier, run.history.settings, "fixed") or stored.get("fixed settings"):
        cause = f"the checkpoint was trained with {fixed[0]}, so its rows cannot be compared with these"
        raise ValueError(f"{_cannot_continue(cause)} {stored.get('advice', '')}".strip())
    return _serve_rest(run, checkpoint, "The data has" if not are_rows_same else "The order has")


def load(run: Run, checkpoint: Checkpoint) -> Facts:
    """Give the run a checkpoint's history, and return its facts in today's form."""
    stored = migrate.upgrade(checkpoint, run)
    if "history" in stored:
        run.history.load(checkpoint.folder / FOLDER, stored["history"])
        run.is_sampling &= "fingerprints" not in stored
    elif not run.stages:  # it has no history, so its steps can only be computed
        run.end_sampling()
    return stored


def differences_from(run: Run, checkpoint: Checkpoint, stored: Facts) -> tuple[list[str], bool]:
    """Describe all that keeps a run from going on in the checkpoint's stage, and tell whether the rows are the same."""
    if run.is_sampling:
        changes = differences(stored, {"files": size_of_files(run.table)})
        are_rows_same = not changes and _has_same_samples(run, stored)
    else:
        changes, are_rows_same = [], has_same_rows(stored, run.table, stored.get("phases_begun", 1))
    ignored = _OF_ROWS if not are_rows_same else _STORED_ANYWAY if "history" in stored else ()
    facts = {name: value for name, value in run.order_facts().items() if name not in ignored}
    return (changes or ([] if are_rows_same else [OTHER_ROWS])) + differences(stored, facts), are_rows_same


def facts_of(run: Run, steps_done: int) -> Facts:
    """Return what a checkpoint's state holds of a run's data."""
    if run.is_sampling:
        samples = [[source.documents.index.tokens, source.fingerprint] for source in run.samples]
        return run.order_facts() | {"files": size_of_files(run.table), "samples": samples}
    facts = run.order_facts() | {"phases_begun": run.stage_at(steps_done - 1).phase + 1 if steps_done else 1}
    return facts | ({"fingerprints": run.table.phase_fingerprints()} if run.table.sources else {})


def require_continuable(dataset: Any, args: Any) -> None:
    """Refuse "continue" at once for a run in which a change of the data could not even be noticed."""
    if args.ignore_data_skip:
        raise ValueError(_cannot_continue("ignore_data_skip serves the epoch from its start. Leave out one of the two"))
    if not isinstance(rows_of(dataset), Rows) or is_customized(rows_of(dataset)):
        cause = "the dataset is not one of hf_multifile or overrides __getitem__, so its tokens are not known"
        raise ValueError(_cannot_continue(cause))


def held_out_so_far(run: Run, evaluation: Any) -> tuple[Any, int]:
    """Narrow one or several evaluation datasets to what every start has held out. Also count the tokens that go."""
    if isinstance(evaluation, Mapping):
        found = {name: held_out_so_far(run, each) for name, each in evaluation.items()}
        kept = {name: each for name, (each, _) in found.items() if each is not None}
        lost = sum(tokens for _, tokens in found.values())
        return (kept or None) if lost else evaluation, lost
    starts = [_start(run, each) for each in run.history.starts[:-1] if _is_described(run, each)]
    if not (starts and isinstance(evaluation, Rows)):
        return evaluation, 0
    table, lost = still_held_out(table_of(evaluation), starts)
    return None if table is None else with_table(evaluation, table), lost


def _go_on(run: Run, checkpoint: Checkpoint, stored: Facts) -> Change | None:
    """Go on in the checkpoint's stage. The phases that have not begun may be others."""
    left = run.cut_at(checkpoint.step)
    last = run.stages[-1]
    if run.is_sampling:
        run.go_on_with(left)
        return None
    if run.keeps_all:
        _complete(run)
    run.note_start(checkpoint.step)
    if has_same_rows(stored, run.table):
        run.go_on_with(left)
        return None
    if last.epoch:
        raise ValueError("A phase can only follow the first epoch, and the checkpoint lies in a later one.")
    run.go_on_with([stage for stage in left if stage.phase == last.phase])
    kept, before = len(run.stages), sum(_tokens_in(run, stage) for stage in left if stage.phase > last.phase)
    if len(run.table.phase_rows()) > last.phase + 1:
        run.add_rest(last.phase + 1) if run.history.origin[0] else run.add_epochs(0, last.phase + 1)
    run.history.origin = (1, run.steps) if run.history.origin[0] else (0, 0)
    after = sum(_tokens_in(run, stage) for stage in run.stages[kept:])
    return Change("The later phases have", after, before, _tokens_left(run, checkpoint.step), checkpoint.total)


def _serve_rest(run: Run, checkpoint: Checkpoint, what: str) -> Change:
    run.cut_at(checkpoint.step)
    if (phase := run.stages[-1].phase) >= (phases := len(run.table.phase_rows())):
        raise ValueError(_cannot_continue(f"the checkpoint is in phase {phase + 1}, and the dataset has only {phases}"))
    starts, run.is_sampling = run.history.starts, False
    before = _start(run, starts[-1]).trained if starts else run.served_by(run.stages)
    had = _count_positions(run, starts[-1]) if starts else 0
    new, total = count_unseen(Joined(list(run.table.sources)), before)
    run.note_start(checkpoint.step)
    run.add_rest()
    return Change(what, new, max(had - total + new, 0), _tokens_left(run, checkpoint.step), checkpoint.total)


def _restart(run: Run, step: int, keeps_epoch: bool) -> None:
    """Serve an epoch from its start. With other data, that is the epoch in which the step would lie."""
    run.is_sampling = False
    number = run.epoch_at(step).number if keeps_epoch else step // max(sum(run.phase_steps), 1)
    run.cut_at(step)
    run.history.origin = run.history.origin if keeps_epoch else (0, 0)
    run.note_start(step)
    run.add_epochs(number)


def _complete(run: Run) -> None:
    """Describe in full the sources of which `on_changed_data="never"` has stored nothing, where the run has them."""
    described = run.history.parts
    own = {described[key]["fingerprint"]: described[key] for key in run.own_parts}
    for part in (part for part in described.values() if "spans" not in part):
        part |= own.get(part["fingerprint"], {}) | {"name": part["name"]}


def _has_same_samples(run: Run, stored: Facts) -> bool:
    """Draw a stream's samples again. Each holds the earlier ones, so every row that was trained on is compared."""
    assert run.stream
    run.samples.clear()
    for tokens, fingerprint in stored["samples"]:
        if not (source := run.stream.sample(tokens)) or source.fingerprint != fingerprint:
            return False
        run.samples.append(source)
    return True


def _advice(run: Run, checkpoint: Checkpoint, stored: Facts, are_rows_same: bool, settings: list[str]) -> str:
    """Say which files differ, and how to go on."""
    dataset = rows_of(run.dataset)
    if not isinstance(dataset, Rows):
        return ""
    advice = [stored.get("advice", "")]
    if not are_rows_same and not run.is_sampling and (old := stored.get("checksums") or _checksums(run)):
        new = {name: value for each in run.table.sources for name, value in each.documents.file_checksums().items()}
        advice.append(changed_files(old, new, settings))
    if not is_customized(dataset):
        advice.append(_GO_ON if _has_record(run) else _no_record(checkpoint))
    return " ".join(filter(None, advice))


def _checksums(run: Run) -> dict[str, int]:
    last = [run.history.parts[key] for start in run.history.starts[-1:] for key in start["parts"]]
    found = (run.history.value(part["tokens"])["checksums"] for part in last if "tokens" in part)
    return {name: value for each in found for name, value in each.items()}


def _has_record(run: Run) -> bool:
    """Tell whether the history says, by content, what the last epoch has served."""
    stages = [stage for stage in run.stages if stage.begins == run.stages[-1].begins]
    is_described = all("spans" in run.history.parts[key] for stage in stages for key in stage.parts)
    return bool(stages) and is_described and all(stage.parts or stage.served for stage in stages)


def _is_described(run: Run, start: dict[str, Any]) -> bool:
    return "trained" in start or all("spans" in run.history.parts[key] for key in start["parts"])


def _start(run: Run, start: dict[str, Any]) -> Start:
    history = run.history
    if "trained" in start:
        return Start(start["names"], *(parts.stored_content(history, start[name]) for name in ("known", "trained")))
    names = [history.parts[key]["name"] for key in start["parts"]]
    return Start(names, parts.known_to(history, start["parts"]), parts.trained_on(history, start["parts"]))


def _count_positions(run: Run, start: dict[str, Any]) -> int:
    every = (run.history.array(run.history.parts[key]["spans"]) for key in start["parts"])
    return start.get("positions", 0) + sum(
        int(each["stop"].sum() - each["start"].sum() - each["context"].sum()) for each in every
    )


def _tokens_in(run: Run, stage: Stage) -> int:
    is_described = all("rows" in run.history.parts[key] for key in stage.parts)
    return run.count_tokens(stage) if is_described else 0


def _tokens_left(run: Run, step: int) -> int:
    return sum(_tokens_in(run, stage) for stage in run.stages if stage.first >= step)


def _no_record(checkpoint: Checkpoint) -> str:
    return (
        f"{printable(str(checkpoint.folder))} has no record of what was seen, since it is from version 0.2.0 or "
        'earlier, from a stock Trainer, or from on_changed_data="never". '
        "One resume with MultiFileTrainer on the unchanged files and settings gives the run one."
    )


def _cannot_continue(reason: str) -> str:
    return f'on_changed_data="continue" cannot serve this run: {printable(reason)}.'
