"""Lays a run out as stages. A stage stores its picks in the order of training, so no shuffle is ever replayed.

A plain run has one stage for one or more whole epochs, and a mix one for each phase. After a change of the data, and
for each sample of a stream, a stage serves the dataset less what the epoch has served. All steps here count from 0.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import Store, Stored
from hf_multifile.data.arrays import ROW_BITS, ROW_MASK, blocks, grouped, numbers_in
from hf_multifile.data.content import Content, union
from hf_multifile.data.rest import rest_of
from hf_multifile.data.source import Source
from hf_multifile.data.stream import RowStream
from hf_multifile.data.table import Picked, Table
from hf_multifile.history.format import Stage
from hf_multifile.training import parts
from hf_multifile.training.history import History
from hf_multifile.training.order import UNKNOWN_STEPS, Facts, OrderSettings, cuts_of_step, divide
from hf_multifile.training.planning import lengths_of_picks, order_of, table_for
from hf_multifile.training.settings import flat
from hf_multifile.utils import digest

_PICKS_AT_ONCE = 1 << 20  # a stage holds several epochs only while it stays below this


class Epoch(NamedTuple):
    number: int
    first: int  # step
    stop: int | None  # None while a stream's size is not known


class Run:
    """Holds the stages that have been laid out, and adds more as they are asked for."""

    def __init__(self, dataset: Any, settings: OrderSettings, keeps_all: bool) -> None:
        self.dataset, self.stream = dataset, dataset if isinstance(dataset, RowStream) else None
        self.settings = settings._replace(seed=self.stream.seed) if self.stream else settings
        self.table = table_for(self.stream.dataset if self.stream else dataset, settings)
        self.keeps_all = keeps_all or self.stream is not None  # whether the history also serves a change and a trace
        self.is_sampling = self.stream is not None  # until the rest of the first epoch is laid out
        self.tables: dict[str | None, tuple[list[Source], list[Any]]] = {None: ([], [])}  # that batches name
        self.samples: list[Source] = []
        self._current: tuple[Stage, str | None, list[np.ndarray]] | None = None
        for corpus in self.table.corpora:
            corpus.open()
        self.history = History(self.table.sources[0].documents.store if self.table.sources else Store())

    @property
    def stages(self) -> list[Stage]:
        return self.history.stages

    @property
    def steps(self) -> int:
        """Count the steps that are laid out."""
        return self.stages[-1].stop if self.stages else 0

    @cached_property
    def own_parts(self) -> tuple[str, ...]:
        """Return the history's keys of the dataset's sources. This waits for all tokens and hashes."""
        keys = self._describe(self.table, self.keeps_all)
        self.tables[digest(keys) if keys else None] = self.table.sources, self.table.names
        return keys

    @cached_property
    def phase_steps(self) -> list[int]:
        """Count the steps of each phase of a whole epoch."""
        return [self._checked(self.table, rows, self.settings)["steps"] for rows in self.table.phase_rows()]

    @property
    def is_plain(self) -> bool:
        """Tell whether all epochs are one equal stage, as the Trainer assumes."""
        if self.stream or self.table.has_phases or self.history.origin != (0, 0):
            return False
        last, per_epoch = self.stages[-1] if self.stages else Stage(0, 0, 0, 0), self.phase_steps[0]
        return last.begins == last.epoch * per_epoch and last.stop % max(per_epoch, 1) == 0

    def order_facts(self) -> Facts:
        """Return what decides the steps, apart from the rows. For a stream it waits for nothing."""
        facts = self.settings.facts()
        if self.stream:
            return facts | {
                "stream_seed": facts.pop("data_seed"),
                "data_seed": None,
                "min_pool_size": self.stream.min_pool_size,
            }
        return facts | self._checked(self.table, self.table.phase_rows()[0], self.settings)["facts"]

    def total(self, args: Any) -> int | None:
        """Return the run's number of steps, or None if that depends on a stream's size, which is not known yet."""
        if 0 < args.max_steps < UNKNOWN_STEPS:
            return args.max_steps
        return None if self.is_sampling else self.steps_in(args.num_train_epochs)

    def steps_in(self, epochs: float) -> int:
        epoch, step = self.history.origin
        if epochs > epoch:
            per_epoch = sum(self.phase_steps)
            return step + math.ceil(epochs * per_epoch) - epoch * per_epoch
        begins = self.epoch_at(step - 1).first if step else 0
        return begins + math.ceil(max(epochs - epoch + 1, 0) * (step - begins))

    def stage_at(self, step: int) -> Stage:
        self.reach(step)
        return self.stages[bisect_right(self.stages, step, key=lambda stage: stage.first) - 1]

    def epoch_at(self, step: int) -> Epoch:
        stage = self.stage_at(step)
        if stage.per_epoch:
            passed = (step - stage.first) // stage.per_epoch
            first = stage.first + passed * stage.per_epoch
            return Epoch(stage.epoch + passed, first, first + stage.per_epoch)
        stop = max(each.stop for each in self.stages if each.begins == stage.begins and not each.per_epoch)
        return Epoch(stage.epoch, stage.begins, None if self.is_sampling else stop)

    def picks(self, step: int) -> np.ndarray:
        stage = self.stage_at(step)
        return self._picks_of(stage._replace(at=stage.at + step - stage.first, count=1) if stage.order else stage)

    def batches(self, step: int) -> tuple[str | None, list[np.ndarray]]:
        """Return the key of a step's sources in `tables`, and its batches on all ranks."""
        if not (self._current and self._current[0].first <= step < self._current[0].stop):
            stage = self.stage_at(step)
            assert stage.order
            arrays = [self.history.array(stage.order[name]) for name in ("picks", "bounds", "cuts")]
            self._current = stage, digest(stage.parts) if stage.parts else None, arrays
        stage, key, (picks, bounds, cuts) = self._current
        at, lengths = stage.at + step - stage.first, partial(self._lengths, key)
        return key, divide(picks[bounds[at] : bounds[at + 1]], cuts_of_step(bounds, cuts, at), lengths, self.settings)

    def count_samples(self) -> int:
        """Count what one rank's loader yields in a whole epoch."""
        if not sum(self.phase_steps) or self.settings.has_token_steps:
            return sum(self.phase_steps)
        order = partial(self._order, self.table, epochs=range(1), settings=self.settings)
        samples = 0
        for rows in self.table.phase_rows():
            picks, bounds, cuts = order(rows).arrays.values()
            last = divide(picks[bounds[-2] :], cuts_of_step(bounds, cuts, len(bounds) - 2), np.asarray, self.settings)
            samples += (len(bounds) - 2) * self.settings.accumulation + len(last) // self.settings.ranks
        return samples

    def reach(self, step: int) -> None:
        """Lay out stages until one holds this step."""
        while step >= self.steps:
            self._add_sample() if self.is_sampling else self.add_epochs()

    def look_ahead(self, step: int, epochs: float) -> None:
        """Sample a stream until neither its first epoch nor a run of so many `epochs` could end at the next step."""
        while self.is_sampling and self.steps * min(epochs or 1, 1) <= step + 1:
            self._add_sample()

    def end_sampling(self) -> None:
        """Wait for all tokens of a stream, and lay out the rest of its first epoch."""
        if self.is_sampling:
            self.is_sampling = False
            self.note_start(0)
            for start in self.history.log:
                start["parts"] = start["parts"] or list(self.own_parts)
            if self.stages:
                self.add_rest()

    def note_start(self, step: int) -> None:
        """Record the data with which the run goes on from a step, unless it has that already."""
        history = self.history
        history.starts.append({"step": step, "parts": list(self.own_parts), "settings": history.settings})
        rows = [
            [(history.parts[key]["name"], history.parts[key]["fingerprint"]) for key in each["parts"]]
            for each in history.starts[-2:]
        ]
        if len(rows) == 2 and rows[0] == rows[1]:
            history.starts[-1]["step"] = history.starts.pop(-2)["step"]

    def log_start(self, step: int, settings: dict[str, str]) -> None:
        """Record the files and all settings with which the run goes on from a step, unless nothing differs."""
        log = self.history.log
        start = {
            "parts": [] if self.is_sampling else list(self.own_parts),
            "settings": flat(self.history.settings) | settings,
        }
        if not log or log[-1] | start != log[-1]:
            log.append({"step": step} | start)

    def add_epochs(self, number: int | None = None, first_phase: int = 0, draws_on: bool = True) -> None:
        """Add the next whole epochs, or one with this number. If that has begun, add only its later phases.

        A stage holds as many epochs as came before it, so that a thousand short epochs make eleven stages.
        """
        table, count = self.table, 1
        if not all(self.phase_steps):
            what = (
                f"Phase {self.phase_steps.index(0) + 1} does not fill one"
                if table.has_phases
                else "The dataloader has no"
            )
            raise ValueError(f"{what} batch. Lower the batch size, or set dataloader_drop_last=False.")
        if number is None:
            number = self.epoch_at(self.steps - 1).number + 1 if self.steps else 0
            count = 1 if table.has_phases else max(min(number, _PICKS_AT_ONCE // table.size), 1)
        begins = self.stages[-1].begins if first_phase else self.steps
        for phase, rows in list(enumerate(table.phase_rows()))[first_phase:]:
            order = self._order(table, rows, range(number, number + count), self.settings, draws_on)
            per_epoch = self.phase_steps[phase] if count > 1 else 0
            self.append(order, Stage(0, 0, number, begins, phase, per_epoch, parts=self.own_parts))

    def add_rest(self, phase: int | None = None, sample: tuple[int, Source] | None = None) -> None:
        """Add stages of what the last epoch has not served: of a sample, or of the dataset from some phase on."""
        last = self.stages[-1] if self.stages else Stage(0, 0, 0, 0)
        done = [stage for stage in self.stages if stage.begins == last.begins and not stage.per_epoch]
        phase = last.phase if phase is None else phase
        tokens = sum(self.count_tokens(stage) for stage in done if stage.phase == phase)
        whole = sample[1] if sample else self.table
        rest = rest_of(whole, self.served_by(done), phase, tokens) if done else whole
        keys = self._describe(rest, is_whole=True)
        self.recall(keys)
        for number, rows in enumerate(rest.phase_rows()):
            if rows:
                order = self._order(
                    rest, rows, range(last.epoch, last.epoch + 1), self.settings._replace(keeps_all=True), False
                )
                tokens = sample[0] if sample else 0
                self.append(order, Stage(0, 0, last.epoch, last.begins, max(number, phase), parts=keys, sample=tokens))
        if not sample:
            self.history.origin = last.epoch + 1, self.steps

    def append(self, order: Stored, stage: Stage) -> None:
        references = {name: self.history.refer(order, name) for name in order.arrays}
        self.stages.append(stage._replace(first=self.steps, count=len(order.arrays["bounds"]) - 1, order=references))

    def cut_at(self, step: int) -> list[Stage]:
        """End the stages at a step, and return those that its epoch had left. At an epoch's end, those are none."""
        stage, kept = self.stage_at(step - 1), [each for each in self.stages if each.first < step]
        later = [each for each in self.stages[len(kept) :] if each.begins == stage.begins and not each.per_epoch]
        if stage.per_epoch:
            number, first, _ = self.epoch_at(step - 1)
            kept[-1:] = [stage._replace(count=first - stage.first)] if first > stage.first else []
            stage = stage._replace(
                first=first,
                count=stage.per_epoch,
                epoch=number,
                begins=first,
                per_epoch=0,
                at=stage.at + first - stage.first,
            )
        else:
            kept.pop()
        self.stages[:], self._current = [*kept, stage._replace(count=step - stage.first)], None
        left = stage._replace(first=step, count=stage.stop - step, at=stage.at + step - stage.first)
        return [left] * bool(left.count) + later

    def go_on_with(self, stages: list[Stage]) -> None:
        """Append stages of a checkpoint whose data is this run's. From now on they have today's files and lines."""
        for stage in stages:
            sources, names = self.recall(stage.parts)
            own = zip(stage.parts, sources, names, strict=True)
            keys = tuple(self._renamed(*each) for each in own)
            self.tables[digest(keys) if keys else None] = sources, names
            self.stages.append(stage._replace(parts=keys))

    def recall(self, keys: tuple[str, ...]) -> tuple[list[Source], list[Any]]:
        """Make the sources of some parts ready for reading, and return them with their names."""
        live, described = (
            self.samples + ([] if self.is_sampling else self.table.sources),
            [self.history.parts[key] for key in keys],
        )
        found = [parts.recalled(self.history, part, live) for part in described], [part["name"] for part in described]
        self.tables[digest(keys) if keys else None] = found
        return found

    def served_by(self, stages: list[Stage]) -> Content:
        """Return the content of these stages' steps."""
        known = [stage for stage in stages if stage.order]
        key = digest([(stage.order, stage.at, stage.count, stage.parts) for stage in known])
        spans = sum(
            len(self.history.array(self.history.parts[part]["spans"])) for stage in known for part in stage.parts
        )
        imported = [parts.stored_content(self.history, stage.served) for stage in stages if stage.served]
        return union([Content(key, partial(self._names_in, known), spans), *imported])

    def count_tokens(self, stage: Stage) -> int:
        if not stage.order:
            return stage.tokens
        return sum(
            int(self.history.array(part["rows"])["length"][rows].sum()) for part, rows in self._rows_by_part(stage)
        )

    def _lengths(self, key: str | None, picks: np.ndarray) -> np.ndarray:
        return lengths_of_picks(Picked(*self.tables[key], picks) if key else self.table, picks)

    def _add_sample(self) -> None:
        assert self.stream
        taken = max((source.documents.index.tokens for source in self.samples), default=0)
        if not (sample := self.stream.next_sample(taken)):
            return self.end_sampling()
        self.samples.append(sample[1])
        self.add_rest(sample=sample)
        self.stream.advance()

    def _renamed(self, key: str, source: Source, name: Any) -> str:
        if not any(source.documents is each.documents for each in (*self.table.sources, *self.samples)):
            return key  # only a phase that is gone would have read it
        is_own = any(source is each for each in self.table.sources)
        return parts.describe(self.history, source, name, self.keeps_all or not is_own)

    def _describe(self, table: Table, is_whole: bool) -> tuple[str, ...]:
        _ = table.size  # its errors name the source of a mix
        named = zip(table.sources, table.names, strict=True)
        return tuple(parts.describe(self.history, source, name, is_whole) for source, name in named)

    def _picks_of(self, stage: Stage) -> np.ndarray:
        if not stage.order:
            raise ValueError(
                f"Steps {stage.first + 1:,} to {stage.stop:,} were run by an earlier release or by the stock Trainer, "
                "which did not store their rows."
            )
        bounds = self.history.array(stage.order["bounds"])
        return self.history.array(stage.order["picks"])[bounds[stage.at] : bounds[stage.at + stage.count]]

    def _rows_by_part(self, stage: Stage) -> Iterator[tuple[parts.Part, np.ndarray]]:
        picks = self._picks_of(stage)
        for block in blocks(len(picks), 8):
            for at, places in grouped(picks[block] >> ROW_BITS):
                yield self.history.parts[stage.parts[at]], np.sort(picks[block][places] & ROW_MASK)

    def _names_in(self, stages: list[Stage]) -> Iterator[np.ndarray]:
        for part, rows in (each for stage in stages for each in self._rows_by_part(stage)):
            weight = len(self.history.array(part["spans"])) // len(self.history.array(part["rows"]))
            for block in blocks(len(rows), weight):
                yield parts.names_of(self.history, part, parts.spans_in(self.history, part, rows[block]))

    def _key(self, table: Table, rows: range, settings: OrderSettings) -> str:
        cost: Any = settings.batching and settings.batching.batch_cost
        if callable(cost) or any(source.shell for source in table.sources):  # only their results tell them apart
            cost = order_of(table, rows, settings).facts()
        limits = settings.batching and {**vars(settings.limits), "batch_cost": cost}
        return digest(table.key, rows, limits, settings[1:])

    def _checked(self, table: Table, rows: range, settings: OrderSettings) -> dict[str, Any]:
        """Return the "steps" and the "facts" of an order, after refusing rows that do not fit its batches."""

        def compute() -> dict[str, Any]:
            (order := order_of(table, rows, settings)).require_fit()
            return {"steps": order.steps, "facts": order.facts()}

        return self.history.store.value(digest("steps", self._key(table, rows, settings)), compute)

    def _order(
        self, table: Table, rows: range, epochs: range, settings: OrderSettings, draws_on: bool = True
    ) -> Stored:
        def compute() -> Iterator[dict[str, Any]]:
            (order := order_of(table, rows, settings, draws_on)).require_fit()
            done = 0
            for epoch in epochs:
                steps, later = order.epoch(epoch), int(epoch > epochs.start)
                yield {"bounds": done + steps.bounds[later:], "cuts": done + steps.cuts[later:]}
                for block in blocks(steps.bounds.item(-1)):
                    yield {"picks": table.picks(rows.start + steps.rows(numbers_in(block)), epoch * draws_on)}
                done += steps.bounds.item(-1)

        key = digest(self._key(table, rows, settings), epochs, draws_on)
        return self.history.store.get(key, compute, picks=np.int64, bounds=np.int64, cuts=np.int64)
