"""Builds the trainers' DataLoaders, which divide the batches among the ranks themselves.

accelerate would repeat rows to even the ranks out, and loses its place on a resume with batches of varying size. Here
batch i of a step goes to rank i mod ranks.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from hf_multifile.data.collators import Collator, Columns, MaskingCollator, innermost
from hf_multifile.data.rows import Rows, fetch, is_customized, table_of
from hf_multifile.data.source import Source
from hf_multifile.data.table import Picked, Table
from hf_multifile.training.order import OrderSettings, steps_per_epoch
from hf_multifile.training.planning import Plan
from hf_multifile.training.run import Run

TOKENS = "tokens_without_padding"  # a key that `BatchReader` can add to a batch. The model does not get it.
_READ_AHEAD = 1 << 17  # tokens; no result depends on it
Annotate = Callable[[Table, np.ndarray, Any], Any]  # takes a table, some rows and their batch, and adds to the batch


def make_loader(reader: "BatchReader", sampler: Any, args: Any, persistent: bool) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        reader,
        batch_sampler=sampler,
        collate_fn=reader,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        persistent_workers=persistent and args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        # Without its own, a loader draws from the generator that dropout uses, at times that a resume does not repeat.
        generator=torch.Generator().manual_seed(args.seed + args.process_index),
    )


class Batch(list):
    """Holds a batch's picks. An empty one is a filler, which keeps a rank in step and has no weight."""

    row_seeds: list[int] | None = None  # for masks that must not depend on how a step is divided
    ahead: tuple["_ReadAhead", int] | None = None  # the batches that are read with it, and its number among them

    def __init__(self, picks: list[int], seed: tuple, sources: str | None = None, stand_in: int = 0) -> None:
        super().__init__(picks)
        self.seed = seed  # the run's seed, followed by the batch's place in the run
        self.sources = sources  # the key of those that the picks name, or None if they are the dataset's row numbers
        self.stand_in = stand_in  # the pick that a filler reads


class _ReadAhead:
    """Reads several small batches at once, since finding their tokens takes longer than copying them."""

    def __init__(self, batches: list[Batch]) -> None:
        self.picks, self.counts = np.array(list(itertools.chain(*batches))), list(map(len, batches))
        self.columns: list[Columns] = []
        for at, batch in enumerate(batches):
            batch.ahead = self, at

    def read(self, at: int, sources: list[Source], names: list[Any]) -> Columns:
        if not self.columns:
            whole = Picked(sources, names, self.picks).read(np.arange(len(self.picks)))
            self.columns = whole.divided(self.counts)
        return self.columns[at]


def _reading_ahead(batches: Iterator[Batch], rows: int) -> Iterator[Batch]:
    """Yield the batches, joined for reading up to about so many rows."""
    for first in batches:
        group = [first, *itertools.islice(batches, rows // max(len(first), 1))]
        if len(group) > 1 and all(batch and batch.sources == first.sources for batch in group):
            _ReadAhead(group)
        yield from group


class Step(list):
    """Holds one rank's collated batches of a step. With `tokens_per_step`, the loader yields these."""

    joined: dict[str, torch.Tensor]  # the ids and masks of all batches, by which the Trainer counts tokens


class EvaluationSampler:
    """Yields one rank's batches of row numbers. No row is dropped, and one over the budget gets a batch of its own."""

    def __init__(self, table: Table, settings: OrderSettings, rank: int) -> None:
        self.plan, self.rank = Plan(table, settings._replace(shuffle=False, keeps_all=True)), rank

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[Batch]:
        seed = self.plan.settings.seed
        return (
            Batch(each[self.rank].tolist(), (seed, step, self.rank)) for step, each in enumerate(self.plan.batches(0))
        )


class RunSampler:
    """Yields one rank's batches from the trainer's step to the end of its epoch, so nothing has to call `set_epoch`.

    The Trainer assumes equal epochs, and on a resume skips batches by that count. So the sampler first yields
    placeholders for all that the Trainer skips. Where the epochs are not equal, it claims to be longer than the run.
    Outside `train()`, `resumed` is None, and it yields the whole epoch.
    """

    def __init__(self, run: Run, trainer: Any, resumed: int | None) -> None:
        args, self._is_training, resumed = trainer.args, resumed is not None, resumed or 0
        self.run, self.rank, self.resumed = run, args.process_index, resumed
        # A loader that held its trainer would be freed only by the garbage collector, which waits 5 s for each worker.
        self._trainer: Any = weakref.ref(trainer)
        self._reads_ahead = not args.dataloader_num_workers  # a worker gets only some of the batches
        accumulation, self._length = run.settings.accumulation, None
        if run.stream is None:
            is_true = run.is_plain or not self._is_training
            self._length = run.count_samples() if is_true else (max(run.total(args) or 0, resumed) + 1) * accumulation
        skipped = resumed % steps_per_epoch(self._length, accumulation) if self._length else resumed
        self._skipped = 0 if args.ignore_data_skip else skipped * accumulation

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        """Stop early at a stream's next sample, which the workers of this iterator cannot know."""
        run, done = self.run, self._trainer().state.global_step if self._trainer() else 0
        if not run.is_sampling:
            run.reach(done)
            done = done if self._is_training else run.epoch_at(done).first
        if done >= run.steps:
            return iter(())
        batches = self._batches(done, set(run.tables))
        if self._reads_ahead and run.table.sources and not run.settings.has_token_steps:
            batches = _reading_ahead(batches, _READ_AHEAD // run.table.longest)
        return itertools.chain(itertools.repeat(None, self._skipped if done == self.resumed else 0), batches)

    def _batches(self, first: int, known: set[str | None]) -> Iterator[Any]:
        run, (_, _, ranks, _, seed, *_) = self.run, self.run.settings
        epoch = run.epoch_at(first)
        for step in range(first, epoch.stop or run.steps):
            sources, batches = run.batches(step)
            if sources not in known:
                return
            own = [
                Batch(batches[at].tolist(), (seed, step, at), sources, batches[0].item(0))
                for at in range(self.rank, len(batches), ranks)
            ]
            if not run.settings.has_token_steps:
                yield from own
                continue
            for batch in own:
                batch.row_seeds = [xxhash.xxh64_intdigest(f"{seed} {epoch.number} {pick}".encode()) for pick in batch]
            yield own


class BatchReader(torch.utils.data.Dataset):
    """Reads and collates a batch in one call, and so serves a DataLoader as both dataset and `collate_fn`.

    Random masks follow the batch's seed or the rows' own, not the worker's, so that a resume repeats them.
    """

    counts_tokens = False  # a packed batch has no mask by which the Trainer could count them

    def __init__(self, dataset: Any, data_collator: Any, tables: Any = None, annotate: Annotate | None = None) -> None:
        self.dataset, self.data_collator, self.annotate = dataset, data_collator, annotate
        self.tables = tables  # with the sources that a batch may name, by their key

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[Any]) -> list[Any]:
        """Pass the row numbers on to `__call__`, which needs their seeds."""
        return rows

    def __call__(self, rows: list[Any]) -> Any:
        if isinstance(rows, Batch):
            return self._read(rows)
        if isinstance(rows[0], Batch):
            return self._read_step(rows)
        return self.data_collator(rows)  # a user has called the loader's `collate_fn` with items

    def _read(self, batch: Batch) -> Any:
        collator, items = self.data_collator, self._items(batch)
        is_deterministic = isinstance(collator, Collator) and not isinstance(collator, MaskingCollator)
        collated = collator(items) if is_deterministic else self._collate_with_seeds(batch, items)
        if self.counts_tokens:
            sizes = items["input_ids"][1] if isinstance(items, dict) else [len(item["input_ids"]) for item in items]
            collated[TOKENS] = sum(sizes) if batch else 0
        if self.annotate:
            collated = self.annotate(*self._rows(batch), collated)
        return collated if batch else as_filler(collated)

    def _rows(self, batch: Batch) -> tuple[Table, np.ndarray]:
        """Return a table, and the batch's rows in it."""
        picks = np.array(batch or [batch.stand_in])
        if batch.sources:
            sources, names = self.tables[batch.sources]
            return Picked(sources, names, picks), np.arange(len(picks))
        return table_of(self.dataset), picks

    def _items(self, batch: Batch) -> Any:
        """Read a batch as `Columns`, unless a class of the user's has to see its items."""
        takes_columns = type(self.data_collator).__module__ == Collator.__module__
        if batch.sources:
            takes_columns = takes_columns and not any(source.shell for source in self.tables[batch.sources][0])
        elif not (takes_columns and isinstance(self.dataset, Rows) and not is_customized(self.dataset)):
            return fetch(self.dataset, list(batch) or [batch.stand_in])
        if takes_columns and batch.ahead:
            group, at = batch.ahead
            return group.read(at, *self.tables[batch.sources])
        table, rows = self._rows(batch)
        return table.read(rows) if takes_columns else table.items(rows)

    def _read_step(self, step: list[Batch]) -> Step:
        batches = Step(map(self._read, step))
        if "labels" not in batches[0]:
            raise ValueError("tokens_per_step weights each batch by its labels. Use a collator that makes them.")
        batches.joined = joined_inputs(batches, list(map(bool, step)))
        return batches

    def _collate_with_seeds(self, rows: Batch, items: Any) -> Any:
        """Collate with a random collator, so that its draws follow the batch's seed or each row's own."""
        collator = innermost(self.data_collator)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(xxhash.xxh32_intdigest(" ".join(map(str, rows.seed)).encode()))
            if rows.row_seeds and isinstance(collator, MaskingCollator):
                return collator(items, rows.row_seeds)
            batch = self.data_collator(items if isinstance(items, dict) else list(items))
            if rows.row_seeds and getattr(collator, "mlm", False):
                # The masking collator of transformers draws for a whole batch at once, so mask each row again.
                for row, (item, seed) in enumerate(zip(items, rows.row_seeds, strict=True)):
                    torch.default_generator.manual_seed(seed)
                    alone = self.data_collator([item])
                    for key in ("input_ids", "labels"):
                        batch[key][row, batch["attention_mask"][row] == 1] = alone[key][alone["attention_mask"] == 1]
            return batch


def joined_inputs(batches: list[Any], are_counted: list[bool]) -> dict[str, torch.Tensor]:
    """Return the ids and masks of some batches as one row each, by which the Trainer counts tokens."""
    return {
        key: torch.cat(
            [each[key][: None if counts else 0].flatten() for each, counts in zip(batches, are_counted, strict=True)]
        )[None]
        for key in {"input_ids", "attention_mask"}.intersection(batches[0])
    }


def as_filler(batch: Any) -> Any:
    """Return the collated batch with no label left to score."""
    return {**batch, "labels": torch.full_like(batch["labels"], -100)} if "labels" in batch else batch
