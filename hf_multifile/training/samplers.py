"""Serves one rank's batches of an order to a hand-written loop."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from hf_multifile.checks import require, strict
from hf_multifile.compat import sharded_by_accelerate
from hf_multifile.data.rows import Rows
from hf_multifile.training.batching import Batching
from hf_multifile.training.order import Facts, OrderSettings
from hf_multifile.training.planning import Plan, table_for

T = TypeVar("T")


class _RankSampler(torch.utils.data.Sampler[T]):
    """Serves one rank's share of each step, in the epoch that `set_epoch` names."""

    def __init__(
        self, lengths: Any, batching: Batching, shuffle: bool, seed: int, num_replicas: int, rank: int
    ) -> None:
        require(0 <= rank < num_replicas, "rank", f"from 0 to {num_replicas - 1}", rank)
        self.batching, self.seed, self.num_replicas, self.rank = batching, seed, num_replicas, rank
        self.epoch = 0
        is_dataset = isinstance(lengths, Rows | torch.utils.data.Dataset) or hasattr(lengths, "column_names")
        given = lengths if is_dataset else np.asarray(lengths)
        require(is_dataset or (given.ndim == 1 and len(given)), "lengths", "positive integers, one for each row", given)
        settings = OrderSettings(batching, batch_size=0, ranks=num_replicas, seed=seed, shuffle=shuffle)
        self._plan = Plan(table_for(given, settings), settings)
        self._plan.require_fit()

    def __len__(self) -> int:
        return self._plan.steps

    def facts(self) -> Facts:
        """Return what decides the order, for a checkpoint."""
        return self._plan.settings.facts() | self._plan.phases[0][1].facts()

    @property
    def sampler(self) -> "_RankSampler":
        """Return the sampler itself. Lightning looks for `set_epoch` on a loader's `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _steps(self) -> Iterator[list[list[int]]]:
        if sharded_by_accelerate(self, "batch_sampler"):
            raise ValueError(
                f"accelerate is dividing a {type(self).__name__} among the ranks, which loses or repeats batches. Give "
                "the sampler num_replicas and rank, and keep its DataLoader out of accelerator.prepare()."
            )
        for batches in self._plan.batches(self.epoch):
            yield [batch.tolist() for batch in batches[self.rank :: self.num_replicas]]


class TokenBatchSampler(_RankSampler[list[int]]):
    """Serves every row once an epoch, over all ranks and within the budget, as a DataLoader's `batch_sampler`.

    Batches are regrouped in every epoch, yet `len()` never changes: it has a little slack, and an epoch that needs
    fewer batches halves its largest. It divides the batches among the ranks itself, so do not let accelerate prepare
    its loader. `lengths` may also be the dataset itself, and then a mix's phases stay apart.
    """

    @strict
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
        rule = "left out for TokenBatchSampler; TokenStepSampler takes it"
        require(batching.tokens_per_step is None, "tokens_per_step", rule, batching.tokens_per_step)
        super().__init__(lengths, batching, training, seed, num_replicas, rank)

    def __iter__(self) -> Iterator[list[int]]:
        return (batch for (batch,) in self._steps())


class TokenStepSampler(_RankSampler[list[list[int]]]):
    """Yields each optimizer step as this rank's list of batches, which are lists of rows. `len()` counts the steps.

    The rows of a step depend on `lengths`, `seed` and `batching.tokens_per_step` alone. Every rank gets equally many
    batches within `max_tokens` and `max_rows`; without either, one. A batch is empty if the step has too few rows to go
    round: run any row at a weight of 0 then, so that the ranks stay together. `lengths` may also be the dataset itself,
    and then a mix's phases stay apart.
    """

    @strict
    def __init__(
        self, lengths: Any, batching: Batching, *, seed: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> None:
        require(batching.tokens_per_step, "tokens_per_step", "set", batching.tokens_per_step)
        super().__init__(lengths, batching, True, seed, num_replicas, rank)

    def __iter__(self) -> Iterator[list[list[int]]]:
        return self._steps()
