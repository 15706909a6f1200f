"""Engines turn a list of texts into one flat array of ids and the number of ids of each text."""

import abc
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from hf_multifile.tokens.definition import Definition

Ragged = tuple[np.ndarray, np.ndarray]  # ids (unsigned), counts (int64)


class Engine(abc.ABC):
    name: str
    batch_chars: int  # how much text to hand over at once

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> Ragged: ...

    def map(self, work: Callable[[range], Ragged], batches: list[range]) -> list[Ragged]:
        """Run `work`, which calls `encode`, on each batch."""
        return [work(batch) for batch in batches]

    @abc.abstractmethod
    def close(self) -> None: ...


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def flatten(rows: Sequence[Sequence[int]]) -> Ragged:
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(itertools.chain.from_iterable(rows), np.uint32, counts.sum()), counts


def narrow(ids: np.ndarray) -> np.ndarray:
    """In two bytes each, if every id fits."""
    return ids.astype("<u2" if ids.max(initial=0) < 1 << 16 else "<u4", copy=False)


def join(batches: Sequence[Ragged]) -> Ragged:
    if len(batches) < 2:
        return batches[0] if batches else flatten([])
    return np.concatenate([ids for ids, _ in batches]), np.concatenate([counts for _, counts in batches])


def take(ragged: Ragged, rows: np.ndarray) -> Ragged:
    """The given rows, in the given order."""
    ids, counts = ragged
    starts, wanted = (np.cumsum(counts) - counts)[rows], counts[rows]
    index = np.repeat(starts - (np.cumsum(wanted) - wanted), wanted)
    index += np.arange(len(index))
    return ids[index], wanted


def equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first[0], second[0]) and np.array_equal(first[1], second[1])


class Reference(Engine):
    """The tokenizer itself. A fast one uses every core on its own; a pure-Python one gets a pool of processes."""

    name = "tokenizer"
    batch_chars = 1 << 20

    def __init__(self, definition: Definition, workers: int, lock: threading.Lock) -> None:
        self.definition = definition
        self.lock = lock  # a call changes a tokenizer's padding and language state
        can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
        self.workers = workers if can_fork and not definition.is_fast else 1
        self.pool: ProcessPoolExecutor | None = None

    def encode(self, texts: list[str]) -> Ragged:
        if not texts:
            return flatten([])
        with self.lock:
            if self.workers == 1 or sum(map(len, texts)) < 1 << 16:
                rows = self.definition.call(texts)
            else:
                # Forked, because a spawned process would import the user's script again.
                context, state = multiprocessing.get_context("fork"), (self.definition,)
                self.pool = self.pool or ProcessPoolExecutor(self.workers, context, _start_worker, state)
                step = -(-len(texts) // (4 * self.workers))
                return join(list(self.pool.map(_encode, (texts[i : i + step] for i in range(0, len(texts), step)))))
        return flatten(rows)

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


_definition: list[Definition] = []  # in a process of the pool


def _start_worker(definition: Definition) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _definition[:] = [definition]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=die_with_parent, daemon=True).start()


def _encode(texts: list[str]) -> Ragged:
    return flatten(_definition[0].call(texts))
