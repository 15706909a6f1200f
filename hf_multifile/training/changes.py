"""Lets a run go on with changed data: saves with each checkpoint what its epoch has served, and plans the rest.

That goes into a file beside `trainer_state.json`, whose state holds the file's hash. It has the names of the corpus's
files and hashes of their tokens, and no text.
"""

import io
import itertools
import json
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hf_multifile.data.mix import Mix, MixTable
from hf_multifile.data.rows import Rows, is_customized, table_of
from hf_multifile.data.seen import Ranges, RestOfMix, Sections, Seen, file_checksums, rest_of, sections_of
from hf_multifile.data.split import RowSplit, Selection
from hf_multifile.data.stream import RowStream
from hf_multifile.data.table import CorpusTable, RowTable
from hf_multifile.data.text_rows import TextTable
from hf_multifile.errors import printable
from hf_multifile.process import DaemonThreads
from hf_multifile.training.checkpoints import STATE_KEY
from hf_multifile.training.checks import warn
from hf_multifile.training.order import Facts, OrderSettings
from hf_multifile.training.resume import FACTS_OF_ROWS, Checkpoint, differences
from hf_multifile.training.stages import Stages, Start
from hf_multifile.utils import digest

OnChangedData = Literal["error", "continue", "never"]
SEEN_FILE = "hf_multifile_seen.npz"
_GO_ON = 'To train on what this epoch has not served yet, pass on_changed_data="continue".'


class SeenFile(NamedTuple):
    """Holds what a checkpoint stores for a later change of the data."""

    start: Start  # the one that a change at this checkpoint would have
    files: dict[str, int]  # a checksum for each
    settings: Facts  # that must stay the same
    now: dict[str, Seen]  # by source
    before: dict[str, Seen]  # the same sections, and what was served when the data last changed

    def write(self, folder: Path) -> str:
        """Write the file, and return its hash."""
        sources = {name: seen.present for name, seen in self.now.items()}
        header = {"start": self.start, "files": self.files, "settings": self.settings, "sources": sources}
        arrays = [np.frombuffer(json.dumps(header).encode(), np.uint8)]
        for name, seen in self.now.items():
            arrays += [*seen.sections, *seen.ranges, *self.before.get(name, Seen()).ranges]
        np.savez(buffer := io.BytesIO(), *arrays)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / SEEN_FILE, "wb") as file:
            file.write(buffer.getvalue())
            file.flush()
            os.fsync(file.fileno())  # older checkpoints may be deleted next
        return digest(data=buffer.getvalue())

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "SeenFile":
        """Read a checkpoint's file. Raise if it is not the one that was saved."""
        path = checkpoint.folder / SEEN_FILE
        if "seen" not in checkpoint.facts:
            raise ValueError(
                f"{printable(str(checkpoint.folder))} has no record of what was seen, since it is from version 0.2.0 "
                'or earlier, from a stock Trainer, or from on_changed_data="never". '
                "One resume with MultiFileTrainer on the unchanged files gives the run one."
            )
        data = path.read_bytes() if path.exists() else None
        if data is None or digest(data=data) != checkpoint.facts["seen"]:
            raise ValueError(
                f"The record of what was seen, {printable(str(path))}, is {'missing' if data is None else 'damaged'}. "
                "Restore it, or resume from another checkpoint."
            )
        arrays = iter(np.load(io.BytesIO(data)).values())
        header, now, before = json.loads(next(arrays).tobytes()), {}, {}
        for name, present in header["sources"].items():
            now[name] = Seen(Sections(next(arrays), next(arrays)), present, Ranges(next(arrays), next(arrays)))
            before[name] = now[name]._replace(ranges=Ranges(next(arrays), next(arrays)))
        return cls(Start(*header["start"]), header["files"], header["settings"], now, before)


class Change(NamedTuple):
    """Counts the tokens of a change, with special tokens, and holds the number of steps before it."""

    what: str
    new: int
    gone: int
    left: int  # in this epoch
    old_total: int


class DataHistory:
    """Plans a run's stages from its checkpoint, if it has one, and saves what the later checkpoints need."""

    def __init__(self, dataset: Any, settings: OrderSettings, args: Any, on_changed_data: OnChangedData) -> None:
        self.dataset, self.args, self.on_changed_data = dataset, args, on_changed_data
        self.stages = Stages(dataset, settings)
        self.change: Change | None = None
        self.may_differ: tuple[str, ...] = ()  # the checkpoint's facts that this run need not share
        self.advice = ""  # for the error if the rows differ
        self._keeps_seen = isinstance(dataset, Rows) and on_changed_data != "never"
        self._hashing: Future | None = None
        self._before: dict[str, Seen] = {}  # what the epoch had served when the data last changed

    def resume(self, checkpoint: Checkpoint) -> None:
        """Lay out the stages that follow a checkpoint. `ResumeCheck` refuses what this does not allow to differ."""
        if self.args.ignore_data_skip:
            is_same = not self.mismatch(checkpoint)
            self.stages.starts = checkpoint.starts if is_same else [Start()]
            again = Start(checkpoint.step, self.stages.epoch_at(checkpoint.step).number)
            self.stages.starts = [*checkpoint.starts, again] if is_same else [again]
        elif _has_same_data(self.dataset, checkpoint):
            self.recall(checkpoint)
            self._allow_other_later_phases(checkpoint)
        elif self.on_changed_data == "continue":
            self._go_on(checkpoint)
        else:
            self.advice = self._name_changes(checkpoint)

    def mismatch(self, checkpoint: Checkpoint) -> str | None:
        """Say why a checkpoint's steps had other rows than those of this run, or return None if they did not."""
        changes = ["other rows"]
        if _has_same_data(self.dataset, checkpoint):
            changes = differences(checkpoint.facts, self.stages.whole[0].order.facts())
        if not changes:
            return None
        return (
            f"{printable(str(checkpoint.folder))} was trained with {changes[0]}, so its steps had other rows than "
            "those of this trainer. Give it the run's data, seeds and batch settings, and num_replicas."
        )

    def recall(self, checkpoint: Checkpoint) -> None:
        """Lay out the stages of a checkpoint that has the same data."""
        self.stages.starts = starts = checkpoint.starts
        if len(starts) == 1 and starts[0].stop is not None:
            self._plan_rest(starts[0], SeenFile.read(checkpoint).before)

    def facts(self) -> Facts:
        """Return what a checkpoint's state holds of the stages."""
        phases = {"phases": _describe_phases(self.dataset)} if isinstance(self.dataset, Rows) else {}
        return {"starts": list(map(list, self.stages.starts)), **phases}

    def start_hashing(self) -> None:
        """Hash the sources and the files in the background, once, so that a save need not wait for that."""
        if self._keeps_seen and self._hashing is None:
            self._hashing = DaemonThreads(1).submit(_hash, self.dataset)

    def hashes(self) -> tuple[dict[str, Sections], dict[str, int]]:
        """Wait for the sections of each source, and the checksum of each file."""
        self.start_hashing()
        return self._hashing.result() if self._hashing else ({}, {})

    def save(self, folder: Path, steps_done: int) -> Facts:
        """Write what the epoch has served into a checkpoint's folder, and return the facts that name the file."""
        if not self._keeps_seen:
            return {}
        sections, files = self.hashes()
        start, seen = self._served(steps_done, sections)
        return {"seen": SeenFile(start, files, _settings(self.dataset), seen, self._before).write(folder)}

    def complete(self, checkpoint: Checkpoint, facts: Facts) -> None:
        """Give the record of what was seen to the checkpoint of a finished run, since its resume saves no new one."""
        if not (self._keeps_seen and "seen" not in checkpoint.facts and self.stages.is_plain and not self.change):
            return
        path, new = checkpoint.folder / "trainer_state.json", checkpoint.folder / "trainer_state.json.new"
        state = json.loads(path.read_text("utf-8"))
        state["stateful_callbacks"][STATE_KEY] = facts | self.save(checkpoint.folder, checkpoint.step)
        new.write_text(json.dumps(state, indent=2, sort_keys=True) + "\n", "utf-8")
        new.replace(path)

    def _served(self, steps_done: int, sections: dict[str, Sections]) -> tuple[Start, dict[str, Seen]]:
        """Return the start that a change of the data at this step would have, and what its epoch has served."""
        epoch, last = self.stages.epoch_at(steps_done - 1), self.stages.starts[-1]
        phase, in_rest = self.stages.phase_after(steps_done), last.stop is not None and epoch.number == last.epoch
        seen = {name: Seen(each, len(each.keys)) for name, each in sections.items()} | self._before
        seen = seen if in_rest else {name: each._replace(ranges=Ranges()) for name, each in seen.items()}
        tokens = last.tokens if in_rest and phase == last.phase else 0
        for stage in (stage for stage in epoch.stages if stage.first < steps_done and seen):
            table = table_of(stage.dataset)
            rows = stage.rows.start + stage.order.rows_before(epoch.number, steps_done - stage.first)
            tokens += int(table.lengths(rows).sum(dtype=np.int64)) if stage.phase == phase else 0
            for name, source, own in _by_source(table, rows):
                seen[name] = seen[name].with_rows(source, own)
        return Start(steps_done, epoch.number, steps_done, epoch.first, phase, tokens), seen

    def _allow_other_later_phases(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.facts.get("fingerprint")
        if not isinstance(self.dataset, Rows) or stored in (None, self.dataset.fingerprint):
            return
        if checkpoint.epoch > 1:
            raise ValueError("A phase can only follow the first epoch, and the checkpoint lies in a later one.")
        self.may_differ = ("fingerprint",)
        begun = checkpoint.facts.get("phases_begun", 1)
        old, new = checkpoint.facts.get("phases", [])[begun:], _describe_phases(self.dataset)[begun:]
        added = sum(phase["tokens"] for phase in new if phase not in old)
        gone = sum(phase["tokens"] for phase in old if phase not in new)
        self.change = Change("The later phases have", added, gone, self._tokens_left(checkpoint.step), checkpoint.total)

    def _go_on(self, checkpoint: Checkpoint) -> None:
        """Plan the rest of the checkpoint's epoch on other data."""
        saved = SeenFile.read(checkpoint)
        _require_same_settings(saved, _settings(self.dataset))
        new, gone = self._plan_rest(saved.start, saved.now)
        self.may_differ = FACTS_OF_ROWS
        self.change = Change("The data has", new, gone, self._tokens_left(checkpoint.step), checkpoint.total)
        if any(isinstance(source, Selection) for source in _sources(self.dataset).values()):
            advice = 'Split with by="document", which keeps its sides.'
            warn(self.args, f"The split by row is drawn anew, so rows that were trained on are now test rows. {advice}")

    def _plan_rest(self, start: Start, seen: dict[str, Seen]) -> tuple[int, int]:
        """Lay out the rest of an epoch, given what it had served at `start`. Count the new and the gone tokens."""
        self._keeps_seen = True  # also with "never", since a resume has to lay the rest out again
        sections, _ = self.hashes()
        new = gone = 0
        for name, old in (dict.fromkeys(sections, Seen()) | seen).items():
            self._before[name], added, removed = old.moved_to(sections.get(name, Sections()))
            new, gone = new + added, gone + removed
        for name, other in itertools.permutations(self._before, 2):  # text may have moved to another source
            if name in sections and len(self._before[other].sections.keys) > self._before[other].present:
                self._before[name], self._before[other] = self._before[name].with_lost(self._before[other])
        if isinstance(table := table_of(self.dataset), MixTable):
            rest: Rows | None = Mix(RestOfMix(table, self._before, start.phase, start.tokens))
        else:
            rest = rest_of(self.dataset, self._before["0"])
        self.stages.follow_change(start, rest)
        return new, gone

    def _tokens_left(self, steps_done: int) -> int:
        epoch, left = self.stages.epoch_at(steps_done - 1), 0
        for stage in (stage for stage in epoch.stages if stage.stop > steps_done):
            lengths = table_of(stage.dataset).lengths(np.arange(stage.rows.start, stage.rows.stop))
            if stage.first < steps_done:
                lengths = np.delete(lengths, stage.order.rows_before(epoch.number, steps_done - stage.first))
            left += int(lengths.sum(dtype=np.int64))
        return left

    def _name_changes(self, checkpoint: Checkpoint) -> str:
        """Say which files were added, removed or changed since the checkpoint, and how to go on."""
        go_on = "" if _why_not(self.dataset) else _GO_ON
        try:
            old, new = SeenFile.read(checkpoint).files, _files(self.dataset)
        except ValueError as error:
            return f"{go_on} {error}".strip()
        were, are = set(old.values()), set(new.values())  # a file that has only another name is no change
        lists = {
            "Added": [name for name in new if name not in old and new[name] not in were],
            "Removed": [name for name in old if name not in new and old[name] not in are],
            "Changed": [name for name in new if old.get(name, new[name]) != new[name]],
        }
        found = [
            f"{what}: {', '.join(names[:5])}{f' and {len(names) - 5:,} more' if len(names) > 5 else ''}."
            for what, names in lists.items()
            if names
        ]
        none = "No file has other tokens, so their order, their copies, an option or a weight has changed."
        return f"{printable(' '.join(found) or none)} {go_on}".strip()


def _has_same_data(dataset: Any, checkpoint: Checkpoint) -> bool:
    """Tell whether the phases that the checkpoint has begun have the same rows. What cannot be compared passes."""
    facts = checkpoint.facts
    if not isinstance(dataset, Rows) or "fingerprint" not in facts:
        return True
    begun = facts.get("phases_begun", 1)
    if checkpoint.starts[0].stop is not None:  # the rest of an epoch depends on the names and shares too
        return facts["phases"][:begun] == _describe_phases(dataset)[:begun]
    stored = [phase["fingerprint"] for phase in facts.get("phases", [facts])]
    return stored[:begun] == table_of(dataset).phase_fingerprints()[:begun]


def require_continuable(dataset: Any, args: Any) -> None:
    """Refuse "continue" at once for a run in which a change of the data could not even be noticed."""
    if args.ignore_data_skip:
        raise _refusal("ignore_data_skip serves the epoch from its start. Leave out one of the two")
    if isinstance(dataset, RowStream):
        raise _refusal("a stream's order depends on all of its rows. Train on stream.dataset")
    if not isinstance(dataset, Rows) or is_customized(dataset):
        raise _refusal("the dataset is not one of hf_multifile or overrides __getitem__, so its tokens are not known")


def _refusal(reason: str) -> ValueError:
    return ValueError(f'on_changed_data="continue" cannot serve this run: {printable(reason)}.')


def _why_not(dataset: Rows) -> str | None:
    """Return why the tokens of this dataset cannot be followed through a change, or None if they can."""
    if is_customized(dataset):
        return "the dataset overrides __getitem__, so its tokens are not known"
    for source in _sources(dataset).values():
        if isinstance(source, Selection) and not all(isinstance(each, RowSplit) for each in source.selectors):
            return "select and max_train_samples name rows by their numbers, which a change moves"
        if not isinstance(source.base if isinstance(source, Selection) else source, CorpusTable):
            return "a mix is a source of another mix. Put all sources into one"
        if source.corpora[0].take:
            return "take_tokens draws another sample from other files"
    return None


def _settings(dataset: Rows) -> Facts:
    """Return what has to stay the same through a change of the data, under the words that an error uses for it."""
    if reason := _why_not(dataset):
        return {"refusal": reason}
    table = table_of(dataset)
    found: Facts = {"kind of row": table.kind.name, "tokenizer": table.corpora[0].vocabulary_key}
    for name, source in _sources(dataset).items():
        ((whole, _),) = source.corpus_rows(None)
        splits: list[Any] = [*whole.document_splits, *(source.selectors if isinstance(source, Selection) else [])]
        if isinstance(source, Selection) and source.given_test_size:
            splits[-1] = splits[-1]._replace(size=source.given_test_size)
        own = {
            "chunking": getattr(whole.options, "chunking", None),
            whole.limit_name: "/".join(map(str, whole.limits)),
            "overlap": getattr(whole.options, "overlap", 0),
            "sample_by": whole.corpus.sample_by,
            "set of special tokens": str(whole.shape()[3:]) if isinstance(whole, TextTable) else None,
            "split": "".join(map(str, splits)) or None,
            "chat template, train_on or source_prefix": whole.corpus.builder_key,
        }
        found |= {key if name == "0" else f"{key} in source {name}": value for key, value in own.items()}
    if isinstance(table, MixTable):
        return found | {"seed of the mix": table.seed, "names": table.names, "phases": len(table.phases)}
    return found | {"names": ["0"], "phases": 1}


def _require_same_settings(saved: SeenFile, settings: Facts) -> None:
    if reason := settings.get("refusal") or saved.settings.get("refusal"):
        raise _refusal(reason)
    old, new, phases = saved.settings["names"], settings.pop("names"), settings.pop("phases")
    if old != new and any(names == list(map(str, range(len(names)))) for names in (old, new)):
        raise _refusal(f"sources go by name, and without names their number must stay ({old}, now {new})")
    if saved.start.phase >= phases:
        raise _refusal(f"the checkpoint is in phase {saved.start.phase + 1}, and the dataset has only {phases}")
    if changes := differences(saved.settings, settings):
        raise _refusal(f"the checkpoint was trained with {changes[0]}, so its rows cannot be compared with these")


def _describe_phases(dataset: Rows) -> list[Facts]:
    table = table_of(dataset)
    found: list[Facts] = [{"fingerprint": each} for each in table.phase_fingerprints()]
    if isinstance(table, MixTable):
        for facts, phase, rows in zip(found, table.phases, table.phase_rows(), strict=True):
            shares = {name: share for name, share in zip(table.names, phase.shares or [], strict=False) if share}
            facts |= {"shares": shares or table.names, "total_tokens": phase.total_tokens}
            if rows.start:  # only a later phase can be appended or removed
                facts["tokens"] = int(table.lengths(np.arange(rows.start, rows.stop)).sum(dtype=np.int64))
    return found


def _sources(dataset: Rows) -> dict[str, RowTable]:
    """Return the table of each source that has a share, by name. Any other dataset is one source without a name."""
    return {name: source for name, source, _ in _by_source(table_of(dataset), np.empty(0, np.int64))}


def _by_source(table: RowTable, rows: np.ndarray) -> list[tuple[str, RowTable, np.ndarray]]:
    if not isinstance(table, MixTable):
        return [("0", table, rows)]
    return [(table.names[at], table_of(table.sources[at]), own) for at, _, own in table.by_source(rows)]


def _hash(dataset: Rows) -> tuple[dict[str, Sections], dict[str, int]]:
    sources = {} if _why_not(dataset) else _sources(dataset)
    return {name: sections_of(source) for name, source in sources.items()}, _files(dataset)


def _files(dataset: Rows) -> dict[str, int]:
    corpora = table_of(dataset).corpora
    return {name: value for corpus in corpora for name, value in file_checksums(corpus.token_index).items()}
