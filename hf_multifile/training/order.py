"""Decides which rows form each step of an epoch, and divides a step among the ranks and into batches."""

import dataclasses
import math
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hf_multifile.checks import require
from hf_multifile.data.arrays import count_up, narrow_type, offsets
from hf_multifile.data.collators import Padding
from hf_multifile.training.batching import (
    Batching,
    RowCosts,
    batch_costs,
    cut,
    cut_evenly,
    cut_in_order,
    cut_into_steps,
    halve_largest,
    longest_first,
    sort_in_pools,
)
from hf_multifile.utils import digest, permute

UNKNOWN_STEPS = 10**9
"""The `max_steps` for a stream. `ExactStepsCallback` replaces it with the count for `num_train_epochs`."""

Facts = dict[str, Any]  # the JSON values that a checkpoint stores, and that a resume compares
Lengths = Callable[[int], np.ndarray]  # returns the lengths of an epoch's rows

_ATTEMPTS = 4  # to shuffle an epoch so that it fits the number of batches
_NO_CUTS = np.empty(0, np.int64)


class OrderSettings(NamedTuple):
    """Holds all that decides the steps and their batches, apart from the rows."""

    batching: Batching | None = None
    batch_size: int = 1  # it applies unless `batching` has a limit of its own
    ranks: int = 1
    accumulation: int = 1
    seed: int | None = 0
    shuffle: bool = True  # it applies unless `batching.shuffle` is set
    drop_last: bool = False
    padding: Padding | None = None  # what the collator adds, which counts against `max_tokens`
    keeps_all: bool = False  # no row is dropped, however few there are, and fillers even the ranks out

    @property
    def limits(self) -> Batching:
        """Return `batching`, with what the other settings add to it."""
        assert self.batching
        max_rows = self.batching.max_rows if self.batching.has_limit else self.batch_size
        drop_last = (self.batching.drop_last or self.drop_last) and not self.keeps_all
        return dataclasses.replace(self.batching, max_rows=max_rows or None, drop_last=drop_last)

    @property
    def has_token_steps(self) -> bool:
        return bool(self.batching and self.batching.tokens_per_step)

    @property
    def shuffles(self) -> bool:
        return self.shuffle if self.batching is None or self.batching.shuffle is None else self.batching.shuffle

    @property
    def shuffles_batches(self) -> bool:
        given = self.batching and self.batching.shuffle_batches
        return self.shuffles if given is None else bool(given)

    def facts(self) -> Facts:
        """Return what has to stay the same for a checkpoint's step to mean the same place in the same rows."""
        seed, batches = self.seed if self.shuffles else None, self.ranks * self.accumulation
        if self.batching is None:
            order = {"sampler": "own", "shuffle": self.shuffle, "data_seed": seed, "drop_last": self.drop_last}
            return fixed_size_facts(self.batch_size * batches) | order
        if tokens := self.batching.tokens_per_step:
            return {
                "batching": "tokens per step",
                "tokens_per_step": tokens,
                "shuffle": self.shuffles,
                "data_seed": seed,
            }
        limits, names = self.limits, ("max_tokens", "max_rows", "sort", "drop_last", "allow_overshoot")
        return {
            "batching": "budget",
            **{name: getattr(limits, name) for name in names},
            "pool_size": limits.pool_size if limits.sort == "pool" else None,
            "shuffle": self.shuffles,
            "shuffle_batches": self.shuffles_batches,
            "data_seed": self.seed if self.shuffles or self.shuffles_batches else None,
            "batches_per_step": batches,
        }

    def order(self, size: int, lengths: Lengths, name: Callable[[int], str] = "Row {}".format) -> "Order":
        """Return the order of so many rows. `name` describes one for an error."""
        if self.batching is None:
            return _FixedOrder(self, size)
        limits = self.limits
        kind = _TokenStepOrder if limits.tokens_per_step else _BudgetOrder
        return kind(self, lambda epoch: RowCosts(lengths(epoch), limits, self.padding, name))


class Steps(NamedTuple):
    """Holds one epoch's rows in the order of training."""

    rows: Callable[[np.ndarray], np.ndarray]  # returns those at some places
    bounds: np.ndarray  # the place at which each step starts, and then the end
    cuts: np.ndarray = _NO_CUTS  # the same for each batch, where a token budget has formed the steps of batches


class Order:
    """Plans epochs, all of which have the same number of steps."""

    steps: int

    def epoch(self, number: int) -> Steps:
        raise NotImplementedError

    def facts(self) -> Facts:
        """Return what the steps depend on besides the settings."""
        raise NotImplementedError

    def require_fit(self) -> None:
        """Refuse a row over the budget. Evaluation gives it a batch of its own instead."""


class _FixedOrder(Order):
    """Makes steps of a fixed number of rows, shuffled in constant memory."""

    def __init__(self, settings: OrderSettings, size: int) -> None:
        width = settings.batch_size * settings.ranks
        self.size, self.settings = size, settings
        served = size - size % width if settings.drop_last and not settings.keeps_all else size
        self.bounds = np.append(np.arange(0, served, width * settings.accumulation), served)
        self.steps = len(self.bounds) - 1

    def epoch(self, number: int) -> Steps:
        if not self.settings.shuffle:
            return Steps(np.asarray, self.bounds)
        return Steps(lambda places: permute(places, self.size, "epoch", self.settings.seed, number), self.bounds)

    def facts(self) -> Facts:
        return {"rows": self.size}


class _BudgetOrder(Order):
    """Fills batches up to a token budget. Each epoch groups the rows anew, yet has as many batches on every rank.

    That number has a little slack, and an epoch that needs fewer batches halves its largest. If a mix draws so much
    longer rows in some epoch that they need more, some of its steps get more batches.
    """

    def __init__(self, settings: OrderSettings, costs: Callable[[int], RowCosts]) -> None:
        self.settings, self.costs, self.rows = settings, costs, costs(0)
        self.batching, self._per_step = self.rows.batching, settings.ranks * settings.accumulation
        require(self.batching.has_limit, "max_tokens or max_rows", "set", None)
        self._first = self._group(self.rows, 0, 0)
        self.count = self._choose_count(len(self._first[1]) - 1, int(self._first[1][-1]))
        self.steps = steps_per_epoch(self.count, self._per_step)

    def require_fit(self) -> None:
        self.rows.refuse_a_row_over_the_budget()

    def epoch(self, number: int) -> Steps:
        order, bounds = self._group_to_fit(number) if number else self._first
        if len(bounds) - 1 < self.count:
            bounds = halve_largest(bounds, self.count)
        batches = np.arange(len(bounds) - 1)
        if self.settings.shuffles_batches:
            np.random.default_rng([self.settings.seed or 0, number, _ATTEMPTS]).shuffle(batches)
        batches = batches[: self.count] if self.batching.drop_last else batches
        cuts = offsets(np.diff(bounds)[batches])
        nth = np.arange(self.steps + 1)
        firsts = np.minimum(nth * self._per_step, self.count) + (len(batches) - self.count) * nth // self.steps

        def rows(places: np.ndarray) -> np.ndarray:
            owners = cuts.searchsorted(places, "right") - 1
            return order[bounds[batches[owners]] + places - cuts[owners]].astype(np.int64)

        return Steps(rows, cuts[firsts], cuts)

    def facts(self) -> Facts:
        cost, first = self.batching.batch_cost, self.epoch(0)
        return {
            "batch_cost": digest(data=self.rows.costs.tobytes()) if callable(cost) else cost,
            "padding": self.rows.padding and self.rows.padding._asdict(),
            "lengths": digest(data=self.rows.lengths.tobytes()),
            "batches_per_epoch": self.count,
            # Another version of numpy may shuffle otherwise.
            "first_batch": digest(first.rows(count_up(first.cuts[1:2])).tolist()),
        }

    def _group(self, rows: RowCosts, epoch: int, attempt: int) -> tuple[np.ndarray, np.ndarray]:
        """Shuffle, sort and cut the rows. Return their order, and the bounds of the batches in it."""
        size, batching = len(rows.lengths), self.batching
        order = np.arange(size, dtype=narrow_type(size))
        if self.settings.shuffles:
            np.random.default_rng([self.settings.seed or 0, epoch, attempt]).shuffle(order)
        if batching.sort != "none":
            sort_in_pools(order, rows.lengths, batching.pool_size if batching.sort == "pool" else size)
        bounds = cut_in_order(rows.costs, order, batching)
        if batching.drop_last:  # the last batch is partial if it has room for its last row again
            last = rows.costs[order[bounds[-2] :]]
            bounds = bounds[:-1] if len(cut(np.append(last, last[-1]), batching)) == 2 else bounds
        return order, bounds

    def _group_to_fit(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Group the rows until they can form `count` batches. If no attempt does, group them as the first epoch did."""
        rows = self.costs(epoch)
        rows.refuse_a_row_over_the_budget()
        for attempt in range(_ATTEMPTS):
            order, bounds = self._group(rows, epoch, attempt)
            if bounds[-1] >= self.count if self.batching.drop_last else len(bounds) - 1 <= self.count:
                return order, bounds
            del order, bounds
        order, bounds = self._group(rows, 0, 0)
        return order, bounds if bounds[-1] >= self.count else np.append(bounds, len(order))

    def _choose_count(self, batches: int, rows: int) -> int:
        """Return the number of batches for all epochs, given the first epoch's. It is a multiple of the ranks."""
        batching, ranks = self.batching, 1 if self.settings.keeps_all else self.settings.ranks
        if batching.drop_last:
            require(batches >= ranks, "drop_last", f"False with {batches} full batch(es) for {ranks} rank(s)", True)
            return batches - batches % ranks
        if -(-batches // ranks) * ranks > rows:
            raise ValueError(
                f"{rows:,} rows in {batches:,} batches cannot be shared by {ranks} ranks without repeating one. "
                "Raise the budget, or pass drop_last=True."
            )
        # Shuffling changes the number of batches by about sqrt(pools), since each pool ends in a partial batch.
        # Reserve that many more. Without sorting, any batch may be partial.
        partials = {"none": batches, "pool": min(rows // batching.pool_size, batches), "global": 0}[batching.sort]
        varies = self.settings.shuffles and batching.max_tokens and self.rows.lengths.min() < self.rows.lengths.max()
        wanted = batches + (math.isqrt(partials) if varies and partials > 1 else 0)
        return min(-(-wanted // ranks) * ranks, rows - rows % ranks)


class _TokenStepOrder(Order):
    """Chooses each step's rows by the lengths, the seed and `tokens_per_step` alone."""

    def __init__(self, settings: OrderSettings, costs: Callable[[int], RowCosts]) -> None:
        self.settings, self.costs, self.rows = settings, costs, costs(0)
        rule = "1 with tokens_per_step, which runs as many batches as a step needs"
        require(settings.accumulation == 1, "gradient_accumulation_steps", rule, settings.accumulation)
        batching = self.rows.batching
        require(not batching.drop_last, "drop_last", "False with tokens_per_step, which serves every row", True)
        self.tokens = batching.tokens_per_step or 0
        self.steps = math.ceil(int(self.rows.lengths.sum(dtype=np.int64)) / self.tokens)

    def require_fit(self) -> None:
        lengths, longest = self.rows.lengths, int(self.rows.lengths.argmax())
        if lengths[longest] > self.tokens:
            raise ValueError(
                f"{self.rows.name(longest)} has {lengths[longest]:,} tokens, over tokens_per_step={self.tokens:,}. "
                "Raise tokens_per_step, or shorten the rows."
            )
        self.rows.refuse_a_row_over_the_budget()

    def epoch(self, number: int) -> Steps:
        lengths = (self.costs(number) if number else self.rows).lengths
        order = np.arange(len(lengths), dtype=narrow_type(len(lengths)))
        if self.settings.shuffles:  # numpy promises that RandomState, unlike Generator, is the same in every version
            np.random.RandomState(xxhash.xxh32_intdigest(f"{self.settings.seed} {number}".encode())).shuffle(order)
        return Steps(lambda places: order[places].astype(np.int64), cut_into_steps(lengths, order, self.steps))

    def facts(self) -> Facts:
        return {"lengths": digest(data=self.rows.lengths.tobytes())}


def divide(
    rows: np.ndarray, cuts: np.ndarray, lengths: Callable[[np.ndarray], np.ndarray], settings: OrderSettings
) -> list[np.ndarray]:
    """Divide a step's rows into batches, of which batch i goes to rank i mod ranks. Some may be empty.

    `cuts` are the bounds of its batches, counted from its start, if a token budget has formed them already.
    """
    ranks = settings.ranks
    if len(cuts):
        edges = cuts.tolist() + [len(rows)] * ((1 - len(cuts)) % ranks)
    elif settings.has_token_steps:
        return _by_tokens(rows, RowCosts(lengths(rows), settings.limits, settings.padding), ranks)
    else:  # the last rows are divided evenly among the ranks
        full = len(rows) - (left := len(rows) % (settings.batch_size * ranks))
        edges = list(range(0, full + 1, settings.batch_size))
        edges += [full - (-left * rank // ranks) for rank in range(1, ranks + 1) if left]
    return [rows[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]


def _by_tokens(rows: np.ndarray, costs: RowCosts, ranks: int) -> list[np.ndarray]:
    order = np.arange(len(rows)) if costs.batching.sort == "none" else longest_first(costs.lengths)
    bounds = cut_evenly(costs.costs[order], costs.batching, ranks)
    # Batches of like cost run at the same time, and the first and the last rank alternate in getting the costliest.
    by_rank = np.argsort(-batch_costs(costs.costs[order], bounds, costs.batching), kind="stable").reshape(-1, ranks)
    by_rank[1::2] = by_rank[1::2, ::-1]
    return [rows[order[bounds[at] : bounds[at + 1]]] for at in by_rank.flat]


def cuts_of_step(bounds: np.ndarray, cuts: np.ndarray, step: int) -> np.ndarray:
    """Return the `cuts` of one step, counted from its start."""
    if not len(cuts):
        return cuts
    return cuts[cuts.searchsorted(bounds[step]) : cuts.searchsorted(bounds[step + 1], "right")] - bounds[step]


def count_training_steps(dataloader: Sized, num_train_epochs: float, gradient_accumulation_steps: int = 1) -> int:
    """Count the optimizer steps over a dataloader that already holds only one rank's batches.

    An epoch's last step may hold fewer batches than the others, and a fractional epoch rounds up.
    """
    require(gradient_accumulation_steps >= 1, "gradient_accumulation_steps", "at least 1", gradient_accumulation_steps)
    require(num_train_epochs >= 0, "num_train_epochs", "at least 0", num_train_epochs)
    try:
        batches = len(dataloader)
    except TypeError as error:
        raise TypeError("The dataloader has no length, so its steps cannot be counted. Use a sized dataset.") from error
    return math.ceil(num_train_epochs * steps_per_epoch(batches, gradient_accumulation_steps))


def steps_per_epoch(batches: int, batches_per_step: int) -> int:
    return -(-batches // batches_per_step)


def fixed_size_facts(global_batch: int) -> Facts:
    return {"batching": "fixed size", "global_batch": global_batch}


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def sampling_strategy(args: Any) -> str:
    old = "group_by_length" if getattr(args, "group_by_length", False) else "random"  # transformers 4
    return getattr(args, "train_sampling_strategy", old)
