"""DataLoaders that divide the batches among the ranks themselves.

accelerate would repeat rows to even the ranks out, and loses its place on a resume with batches of varying size. Here
batch i of an epoch goes to rank i mod ranks, and is a pure function of the seed, the epoch and i.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from hf_multifile.data.permutation import permute
from hf_multifile.data.stream import RowStream

_WINDOW = 1 << 14


class Batch(list):
    """Row numbers. None at all stands for a filler, which keeps a rank in step with the others and weighs nothing."""

    seed = 0


@dataclass
class Plan:
    """The batches of all ranks."""

    batch: Callable[[int, int], list[int]]  # from the epoch and the index in it
    count: int | None  # None: endless
    description: str | None = None  # what a resume has to keep, if not the rows in a step


def fixed_plan(rows: int, batch_size: int, ranks: int, seed: int | None, drop_last: bool) -> Plan:
    """Batches of `batch_size` rows, shuffled in constant memory if there is a `seed`. The ranks share the last rows."""
    step = batch_size * ranks
    width, window = max(_WINDOW // step, 1) * step, dict[tuple[int, int], np.ndarray]()

    def batch(epoch: int, index: int) -> list[int]:
        start, rank = index // ranks * step, index % ranks
        key, left = (epoch, start // width), min(step, rows - start)
        if key not in window:
            positions = np.arange(key[1] * width, min((key[1] + 1) * width, rows))
            window.clear()
            window[key] = positions if seed is None else permute(positions, rows, "epoch", seed, epoch)
        return window[key][start % width :][-(-left * rank // ranks) : -(-left * (rank + 1) // ranks)].tolist()

    return Plan(batch, (rows // step if drop_last else -(-rows // step)) * ranks)


def stream_plan(stream: RowStream, batch_size: int) -> Plan:
    return Plan(lambda _, at: [stream._row_at(p) for p in range(at * batch_size, (at + 1) * batch_size)], None)


class Dealer:
    """One rank's batch sampler. It asks for the epoch when it starts, so that no wrapper has to pass that on."""

    def __init__(self, plan: Plan, rank: int, ranks: int, seed: int, epoch: Callable[[], int]) -> None:
        self.plan, self.rank, self.ranks, self.seed, self.epoch = plan, rank, ranks, seed, epoch
        self.description = plan.description

    def __len__(self) -> int:
        if self.plan.count is None:
            raise TypeError("A stream has no length.")
        return -(-self.plan.count // self.ranks)

    def __iter__(self) -> Iterator[Batch]:
        epoch, count = self.epoch(), self.plan.count
        for turn in itertools.count() if count is None else range(len(self)):
            index = turn * self.ranks + self.rank
            batch = Batch(self.plan.batch(epoch, index) if count is None or index < count else ())
            batch.seed = xxhash.xxh32_intdigest(f"{self.seed} {epoch} {index}".encode())
            yield batch


class _Fetched(list):
    seed, is_filler = 0, False


class _Fetcher(torch.utils.data.Dataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: Batch) -> list[Any]:
        dataset, wanted = self.dataset, list(rows) or [0]
        if hasattr(dataset, "__getitems__"):
            items = _Fetched(dataset.__getitems__(wanted))
        else:
            items = _Fetched(map(dataset._fetch if isinstance(dataset, RowStream) else dataset.__getitem__, wanted))
        items.seed, items.is_filler = rows.seed, not rows
        return items


@dataclass
class _SeededCollate:
    """Random masks follow the batch, not the worker that makes it, so that a resume repeats them."""

    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(getattr(items, "seed", 0))
            batch = self.collate(list(items))
        if getattr(items, "is_filler", False) and "labels" in batch:
            batch["labels"] = torch.full_like(batch["labels"], -100)
        return batch


def make_loader(dataset: Any, dealer: Dealer, collate: Any, args: Any, persistent: bool) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        _Fetcher(dataset),
        batch_sampler=dealer,
        collate_fn=_SeededCollate(collate),
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        persistent_workers=persistent and args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        # Without its own, a loader draws from the generator that dropout uses, at times that a resume does not repeat.
        generator=torch.Generator().manual_seed(args.seed + args.process_index),
    )
