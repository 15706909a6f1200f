"""DataLoaders that divide the batches among the ranks themselves.

accelerate would repeat rows to even the ranks out, and loses its place on a resume with batches of varying size. Here
batch i of an epoch goes to rank i mod ranks, and is a pure function of the seed, the epoch and i.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from hf_multifile.training.orders.base import DataOrder


class Batch(list):
    """Row numbers. None at all stands for a filler, which keeps a rank in step with the others and weighs nothing."""

    seed = 0


class Dealer:
    """One rank's batch sampler. It asks for the step when an epoch starts, so that no wrapper has to pass that on."""

    def __init__(self, order: DataOrder, rank: int, seed: int, steps_done: Callable[[], int] = lambda: 0) -> None:
        self.order, self.rank, self.seed, self.steps_done = order, rank, seed, steps_done

    def __len__(self) -> int:
        if self.order.count is None:
            raise TypeError("A stream has no length.")
        return -(-self.order.count // self.order.team.ranks)

    def __iter__(self) -> Iterator[Batch]:
        (epoch, _), count = self.order.place(self.steps_done()), self.order.count
        for turn in itertools.count() if count is None else range(len(self)):
            index = turn * self.order.team.ranks + self.rank
            batch = Batch(self.order.batch(epoch, index) if count is None or index < count else ())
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
            items = _Fetched(map(dataset.__getitem__, wanted))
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
