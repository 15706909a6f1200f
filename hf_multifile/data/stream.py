"""A dataset's rows as an endless stream that starts before tokenizing ends.

A concat row's place depends on every token before it, so the corpus is tokenized front to back. The first pass draws
from a pool that takes in five rows for each that it serves, until it is full. Later passes shuffle the whole corpus.
The order is a function of the seed and the number of rows alone: when rows are not ready, the stream waits.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hf_multifile.callers import sharded_by_accelerate
from hf_multifile.data.base import Item
from hf_multifile.data.permutation import permute
from hf_multifile.options import require

if TYPE_CHECKING:
    from hf_multifile.data.dataset import MultiFileDataset

_LATER_ROUND = 1 << 16


class RowStream(torch.utils.data.IterableDataset):
    """Each pass serves every row once, over all ranks and workers. Stop it with a step count; it never ends."""

    def __init__(self, dataset: "MultiFileDataset", min_pool_size: int, pool_size: int, seed: int) -> None:
        require(1 <= min_pool_size <= pool_size, "min_pool_size", f"from 1 to pool_size ({pool_size})", min_pool_size)
        self.dataset, self.min_pool_size, self.pool_size, self.seed = dataset, min_pool_size, pool_size, seed
        self._share: tuple[int, int] | None = None
        self._rounds: Iterator[np.ndarray] | None = None
        self._round, self._round_start = np.empty(0, np.int64), 0

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return self.__dict__ | {"_share": self._rank_and_ranks(), "_rounds": None}

    def __iter__(self) -> Iterator[Item]:
        (rank, ranks), worker = self._rank_and_ranks(), torch.utils.data.get_worker_info()
        first, step = (rank + ranks * worker.id, ranks * worker.num_workers) if worker else (rank, ranks)
        try:
            for position in itertools.count(first, step):
                if position // step % 16 == 0:
                    self._size()
                yield self._fetch(self._row_at(position))
        finally:
            self.close()

    @property
    def fingerprint(self) -> str:
        """That of the dataset. It waits for tokenizing to end."""
        return self.dataset.fingerprint

    def collator(self, **options: Any) -> Any:
        """The dataset's collator, at one width: accelerate joins the ranks' batches to send them out."""
        return self.dataset.collator(**{"pad_to_max_length": True, **options})

    def close(self) -> None:
        """Stop tokenizing in the background. The finished pieces stay, and iterating again goes on from them."""
        self.dataset._corpus.stop()

    def _rank_and_ranks(self) -> tuple[int, int]:
        if sharded_by_accelerate(self, "dataset"):
            return 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._share or (0, 1)

    def _size(self) -> int | None:
        """The number of rows, if tokenizing has ended. It does not wait, and raises any error of the background."""
        self.dataset._corpus.advance()
        return len(self.dataset) if self.dataset._corpus.complete else None

    def _wait(self, rows: float) -> int:
        """Wait for that many rows. Returns fewer only if the corpus has no more."""
        corpus = self.dataset._corpus
        while not corpus.complete and self.dataset._blocks().rows < rows:
            corpus.advance(wait=True)
        return int(min(rows, len(self.dataset)) if corpus.complete else rows)

    def _spans(self, row: int) -> list[tuple[int, int, int]]:
        self._wait(row + 1)  # a worker process follows the cache on its own
        return self.dataset._blocks().row(row)

    def _fetch(self, row: int) -> Item:
        return self.dataset._read(self._spans(row))

    def _row_at(self, position: int) -> int:
        """The row at a place in the stream. Going forwards is cheap, and no token is read."""
        if self._rounds is None or position < self._round_start:
            self._rounds, self._round, self._round_start = self._order(), self._round[:0], 0
        rounds, self._rounds = self._rounds, None  # an error ends the generator, and the next call starts it anew
        while position >= self._round_start + len(self._round):
            self._round_start, self._round = self._round_start + len(self._round), next(rounds)
        self._rounds = rounds
        return self._round.item(position - self._round_start)

    def _order(self) -> Iterator[np.ndarray]:
        pool, entered, capacity = np.empty(0, np.int64), 0, self.min_pool_size
        for turn in itertools.count():
            wanted = entered + capacity - len(pool)
            ready = self._wait(wanted)
            pool, entered = np.append(pool, np.arange(entered, ready)), ready
            pool = pool[permute(np.arange(len(pool)), len(pool), "pool", self.seed, turn)]
            if ready < wanted:
                yield pool
                break
            served = max(capacity // 8, 1)
            yield pool[:served]
            pool, capacity = pool[served:], min(capacity + 4 * served, self.pool_size)
        for turn in itertools.count(1):
            for start in range(0, entered, _LATER_ROUND):
                yield permute(np.arange(start, min(start + _LATER_ROUND, entered)), entered, "pass", self.seed, turn)
