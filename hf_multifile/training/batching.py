"""Batches by token budget, with the same number of them in every epoch and on every rank."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from hf_multifile.callers import sharded_by_accelerate
from hf_multifile.options import Options, option, require

if TYPE_CHECKING:
    Cost = str | Callable[[np.ndarray], Any]
else:
    Cost = str  # all that a flag can carry

_REDRAWS = 4


@dataclass
class Batching(Options):
    """How rows form batches. It also serves as flags for `HfArgumentParser`."""

    max_tokens: int | None = option(None, "The budget of one batch on one device, in units of batch_cost.")
    max_rows: int | None = option(None, "The most rows in one batch on one device.")
    sort: Literal["pool", "global", "none"] = option("pool", "Where rows are sorted by length before they are batched.")
    pool_size: int = option(10_000, "Rows that are sorted together.")
    shuffle: bool | None = option(None, "Shuffle rows. Default: in training only.", nargs="?", const=True)
    shuffle_batches: bool | None = option(None, "Shuffle batches. Default: as shuffle.", nargs="?", const=True)
    drop_last: bool = option(False, "Drop the last partial batch, and batches that the ranks cannot share.")
    allow_overshoot: bool = option(False, "Keep the row that crosses the budget.")
    batch_cost: Cost = option("padded", 'Either "padded" (rows x longest) or "sum" of the lengths.')

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_tokens", "max_rows", "pool_size"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, name, "at least 1", getattr(self, name))
        known = callable(self.batch_cost) or self.batch_cost in ("padded", "sum")
        require(known, "batch_cost", '"padded", "sum" or a function of the lengths', self.batch_cost)


def sort_in_pools(order: np.ndarray, shortness: np.ndarray, pool_size: int) -> np.ndarray:
    """Each pool of `order` from long to short. Equal rows keep their order."""
    keys, full = shortness[order], len(order) - len(order) % pool_size
    ranks = np.argsort(keys[:full].reshape(-1, pool_size), axis=1, kind="stable")
    ranks += np.arange(0, full, pool_size)[:, None]
    return order[np.append(ranks, full + np.argsort(keys[full:], kind="stable"))]


def cut(costs: np.ndarray, batching: Batching) -> np.ndarray:
    """The bounds of greedy batches over rows of these costs. Each batch is found at once, not row by row."""
    size, budget, most = len(costs), batching.max_tokens, batching.max_rows or len(costs)
    if budget is None:
        return np.append(np.arange(0, size, most), size)
    if batching.allow_overshoot:  # one more row than stays below the budget
        budget = np.nextafter(budget, 0).item() if costs.dtype.kind == "f" else budget - 1
    bounds, start, extra = [0], 0, int(batching.allow_overshoot)
    if batching.batch_cost != "padded":
        sums = np.append(0, np.cumsum(costs)).data
        while start < size:
            stop = bisect_right(sums, sums[start] + budget, start, min(start + most, size) + 1) - 1 + extra
            start = min(max(stop, start + 1), start + most, size)
            bounds.append(start)
        return np.array(bounds)
    view, rises, rise = costs.data, np.append(np.flatnonzero(costs[1:] > costs[:-1]) + 1, size).data, 0
    while start < size:
        fits = min(budget // view[start], most)
        if rise <= start:
            rise = rises[bisect_right(rises, start)]
        if start + fits > rise:  # a longer row lies within reach, so the first is not the longest
            longest = np.maximum.accumulate(costs[start : start + fits], dtype=np.int64)
            fits = int(np.searchsorted(longest * np.arange(1, len(longest) + 1), budget, "right"))
        start = min(start + min(fits + extra, most), size)
        bounds.append(start)
    return np.array(bounds)


def split_up(bounds: np.ndarray, count: int) -> np.ndarray:
    """Halve the batches with the most rows until there are `count`."""
    missing = count - (len(bounds) - 1)
    largest = np.argsort(-np.diff(bounds), kind="stable")[:missing]
    heap, middles = [(int(bounds[at] - bounds[at + 1]), int(bounds[at])) for at in largest], []
    for _ in range(missing):
        minus_size, start = heapq.heappop(heap)
        half = -minus_size // 2
        middles.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (minus_size + half, start + half))
    return np.sort(np.append(bounds, np.array(middles, np.int64)), kind="stable")


class TokenBatchSampler(torch.utils.data.Sampler):
    """A `batch_sampler` that serves every row once an epoch, over all ranks, within the budget.

    Batches are regrouped in every epoch, yet `len()` never changes: it has a little slack, and an epoch that needs
    fewer batches halves its largest. It divides the batches among the ranks itself, so do not let accelerate prepare
    its loader.
    """

    def __init__(
        self,
        lengths: Any,
        batching: Batching,
        *,
        training: bool = True,
        seed: int = 0,
        num_replicas: int = 1,
        rank: int = 0,
    ) -> None:
        lengths = np.asarray(lengths)
        require(batching.max_tokens or batching.max_rows, "max_tokens or max_rows", "set", None)
        require(0 <= rank < num_replicas, "rank", f"from 0 to {num_replicas - 1}", rank)
        valid = lengths.ndim == 1 and len(lengths) and lengths.dtype.kind in "iu" and lengths.min() >= 1
        require(valid, "lengths", "positive integers, one for each row", lengths)
        self.batching, self.seed, self.num_replicas, self.rank, self.epoch = batching, seed, num_replicas, rank, 0
        self._shuffle = training if batching.shuffle is None else batching.shuffle
        self._shuffle_batches = self._shuffle if batching.shuffle_batches is None else batching.shuffle_batches
        longest = int(lengths.max())
        self._costs = lengths.astype(np.min_scalar_type(longest))  # small types are sorted by radix
        self._shortness = longest - self._costs
        if callable(batching.batch_cost):
            self._costs = np.asarray(batching.batch_cost(lengths.astype(np.int64)))
            valid = self._costs.shape == lengths.shape and self._costs.min() >= 0
            require(valid, "batch_cost's result", "one cost of at least 0 for each length", self._costs)
        if batching.max_tokens and not batching.allow_overshoot and self._costs.max() > batching.max_tokens:
            row = int(self._costs.argmax())
            raise ValueError(
                f"Row {row} alone costs {self._costs[row]:,}, over max_tokens={batching.max_tokens:,}. "
                "Raise max_tokens, shorten the rows, or pass allow_overshoot=True."
            )
        first = self._draw(0, 0)
        self._count = self._fix_count(len(first[1]) - 1, int(first[1][-1]))
        self._planned = (0, self._arrange(0, *first))

    def __len__(self) -> int:
        return self._count // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        if sharded_by_accelerate(self, "batch_sampler"):
            raise ValueError(
                "accelerate is dividing a TokenBatchSampler among the ranks, which loses or repeats batches. Give the "
                "sampler num_replicas and rank, and keep its DataLoader out of accelerator.prepare()."
            )
        epoch = self.epoch
        for index in range(self.rank, self._count, self.num_replicas):
            yield self._batch(epoch, index)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _batch(self, epoch: int, index: int) -> list[int]:
        """Batch `index` of an epoch, counted over all ranks."""
        if self._planned[0] != epoch and (self._shuffle or self._shuffle_batches):
            draws = (self._draw(epoch, attempt) for attempt in range(_REDRAWS))
            fitting = (draw for draw in draws if self._fits(draw[1]))
            self._planned = (epoch, self._arrange(epoch, *(next(fitting, None) or self._draw(0, 0))))
        order, starts, stops = self._planned[1]
        return order[starts[index] : stops[index]].tolist()

    def _fits(self, bounds: np.ndarray) -> bool:
        return bounds[-1] >= self._count if self.batching.drop_last else len(bounds) - 1 <= self._count

    def _draw(self, epoch: int, attempt: int) -> tuple[np.ndarray, np.ndarray]:
        size, batching = len(self._costs), self.batching
        order = np.arange(size)
        if self._shuffle:
            np.random.default_rng([self.seed, epoch, attempt]).shuffle(order)
        if batching.sort != "none":
            order = sort_in_pools(order, self._shortness, batching.pool_size if batching.sort == "pool" else size)
        costs = self._costs[order]
        bounds = cut(costs, batching)
        if batching.drop_last:  # the last batch is partial if it has room for its last row again
            last = costs[bounds[-2] :]
            bounds = bounds[:-1] if len(cut(np.append(last, last[-1]), batching)) == 2 else bounds
        return order, bounds

    def _fix_count(self, batches: int, rows: int) -> int:
        batching, ranks = self.batching, self.num_replicas
        if batching.drop_last:
            require(batches >= ranks, "drop_last", f"False with {batches} full batch(es) for {ranks} rank(s)", True)
            return batches - batches % ranks
        if -(-batches // ranks) * ranks > rows:
            raise ValueError(
                f"{rows:,} rows in {batches:,} batches cannot be shared by {ranks} ranks without repeating one. "
                "Raise the budget, or pass drop_last=True."
            )
        # The count varies by about the root of the number of places where it is rounded up.
        places = {"none": batches, "pool": min(rows // batching.pool_size, batches), "global": 0}[batching.sort]
        varies = self._shuffle and batching.max_tokens and self._shortness.any()
        wanted = batches + (math.isqrt(places) if varies and places > 1 else 0)
        return min(-(-wanted // ranks) * ranks, rows - rows % ranks)

    def _arrange(self, epoch: int, order: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if len(bounds) - 1 < self._count:
            bounds = split_up(bounds, self._count)
        batches = np.arange(len(bounds) - 1)
        if self._shuffle_batches:
            np.random.default_rng([self.seed, epoch, _REDRAWS]).shuffle(batches)
        return order, bounds[batches[: self._count]], bounds[batches[: self._count] + 1]
