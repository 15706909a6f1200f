"""Samplers for a hand-written loop: one rank's share of a data order."""

from collections.abc import Iterator
from typing import Any

import torch

from hf_multifile.checks import require, strict
from hf_multifile.compat import sharded_by_accelerate
from hf_multifile.training.batching import Batching
from hf_multifile.training.orders.base import Team
from hf_multifile.training.orders.budget import BudgetOrder


class TokenBatchSampler(torch.utils.data.Sampler):
    """A `batch_sampler` that serves every row once an epoch, over all ranks, within the budget.

    Batches are regrouped in every epoch, yet `len()` never changes: it has a little slack, and an epoch that needs
    fewer batches halves its largest. It divides the batches among the ranks itself, so do not let accelerate prepare
    its loader.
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
        require(0 <= rank < num_replicas, "rank", f"from 0 to {num_replicas - 1}", rank)
        self.batching, self.seed, self.num_replicas, self.rank, self.epoch = batching, seed, num_replicas, rank, 0
        self._order = BudgetOrder(lengths, batching, Team(num_replicas), seed, training)

    def __len__(self) -> int:
        return self._order.count // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        if sharded_by_accelerate(self, "batch_sampler"):
            raise ValueError(
                "accelerate is dividing a TokenBatchSampler among the ranks, which loses or repeats batches. Give the "
                "sampler num_replicas and rank, and keep its DataLoader out of accelerator.prepare()."
            )
        epoch = self.epoch
        for index in range(self.rank, self._order.count, self.num_replicas):
            yield self._order.batch(epoch, index)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
