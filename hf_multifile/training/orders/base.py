"""What every data order can say."""

import abc
import itertools
from typing import Any, NamedTuple

from hf_multifile.training.steps import steps_per_epoch

Facts = dict[str, Any]  # by name, as JSON


class Team(NamedTuple):
    """Who takes part in a step."""

    ranks: int = 1
    accumulation: int = 1

    @property
    def batches(self) -> int:
        return self.ranks * self.accumulation


class DataOrder(abc.ABC):
    """The batches of all ranks, as a pure function of the epoch and an index. Batch i goes to rank i mod ranks."""

    team: Team
    count: int | None  # of the batches in an epoch; None if it never ends

    @abc.abstractmethod
    def batch(self, epoch: int, index: int) -> list[int]: ...

    @abc.abstractmethod
    def identity(self) -> Facts:
        """What has to stay the same for a checkpoint's step to mean the same place in the data."""

    @property
    def steps(self) -> int | None:
        """In an epoch."""
        return None if self.count is None else steps_per_epoch(self.count, self.team.batches)

    def place(self, steps_done: int) -> tuple[int, int]:
        """The epoch of the next step, and how many of that epoch's steps are done."""
        return divmod(steps_done, self.steps) if self.steps else (0, steps_done)

    def rows_of_step(self, steps_done: int) -> list[int]:
        """The rows of the next step, on all ranks."""
        epoch, step = self.place(steps_done)
        indices = range(step * self.team.batches, (step + 1) * self.team.batches)
        batches = (self.batch(epoch, index) for index in indices if self.count is None or index < self.count)
        return list(itertools.chain.from_iterable(batches))


def fixed_size_facts(global_batch: int) -> Facts:
    return {"batching": "fixed size", "global_batch": global_batch}
