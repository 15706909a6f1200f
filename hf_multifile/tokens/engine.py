"""Defines an engine, which is a faster way to a tokenizer's ids, and the ragged arrays in which it returns them."""

import abc
import copy
import itertools
import threading
from collections.abc import Sequence

import numpy as np

from hf_multifile.tokens.tokenizer import Backend, TokenizerSpec

Ragged = tuple[np.ndarray, np.ndarray]  # several id sequences end to end (unsigned), and the length of each (int64)
_FALLBACK_CHARS = 1 << 20  # the most text that a fast tokenizer gets in one call


class Engine(abc.ABC):
    """Turns texts into the tokenizer's ids. The constructor raises ValueError for an unsupported tokenizer."""

    name: str
    batch_chars: int  # how much text to pass to `encode` at once
    holds_the_gil = False  # whether so much of its work is Python's that threads cannot share it

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """Return each text's ids, without special tokens. Raise ValueError to leave these texts to the tokenizer."""

    def falling_back_on(self, fallback: "TokenizerEngine") -> "Engine":
        """Return a copy that leaves hard texts to another, equal tokenizer."""
        other = copy.copy(self)
        vars(other)["_fallback"] = fallback
        return other


class TokenizerEngine(Engine):
    """Calls the tokenizer itself, one thread at a time. Other engines are checked against it, and fall back on it."""

    name = "tokenizer"
    holds_the_gil = True

    def __init__(self, spec: TokenizerSpec, lock: threading.Lock) -> None:
        self.spec = spec
        self.lock = lock  # a call changes a tokenizer's padding and language state
        self.batch_chars = _FALLBACK_CHARS if spec.is_fast else 1 << 16  # a call cannot be stopped, so it must be short

    @property
    def backend(self) -> Backend:
        with self.lock:
            return self.spec.backend

    def encode(self, texts: list[str]) -> Ragged:
        with self.lock:
            sequences = self.spec.call(texts) if texts else []
        return flatten(sequences)

    def redo(self, result: Ragged, texts: list[str], indices: np.ndarray) -> Ragged:
        """Return another engine's `result` for `texts`, with the texts at `indices` encoded by the tokenizer."""
        if not len(indices):
            return result
        ends = np.cumsum([len(texts[at]) for at in indices])
        batches = np.split(indices, np.flatnonzero(np.diff(ends // _FALLBACK_CHARS)) + 1)
        return put(result, indices, join([self.encode([texts[at] for at in batch]) for batch in batches]))


def flatten(sequences: Sequence[Sequence[int]]) -> Ragged:
    """Return sequences of ids as one ragged array."""
    counts = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return np.fromiter(itertools.chain.from_iterable(sequences), np.uint32, counts.sum()), counts


def narrow(ids: np.ndarray) -> np.ndarray:
    """Return the ids as uint16 if all of them fit, and otherwise as uint32."""
    return ids.astype("<u2" if ids.max(initial=0) < 1 << 16 else "<u4", copy=False)


def join(batches: Sequence[Ragged]) -> Ragged:
    """Concatenate ragged arrays."""
    if len(batches) < 2:
        return batches[0] if batches else flatten([])
    return np.concatenate([ids for ids, _ in batches]), np.concatenate([counts for _, counts in batches])


def take(ragged: Ragged, indices: np.ndarray) -> Ragged:
    """Return the sequences at `indices`, in that order."""
    ids, counts = ragged
    old_starts, new_counts = (np.cumsum(counts) - counts)[indices], counts[indices]
    positions = np.repeat(old_starts - (np.cumsum(new_counts) - new_counts), new_counts)  # how far each id moves
    positions += np.arange(len(positions))
    return ids[positions], new_counts


def put(ragged: Ragged, indices: np.ndarray, others: Ragged) -> Ragged:
    """Return a copy in which the sequences of `others` replace those at `indices`."""
    order = np.arange(len(ragged[1]))
    order[indices] = len(order) + np.arange(len(indices))
    return take(join([ragged, others]), order)


def replace(ragged: Ragged, sequences: dict[int, list[int]]) -> Ragged:
    """Do as `put` does, with the new sequences given by index."""
    return put(ragged, np.array(list(sequences)), flatten(list(sequences.values()))) if sequences else ragged


def equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first[0], second[0]) and np.array_equal(first[1], second[1])


def to_bytes(ragged: Ragged) -> list[bytes]:
    """Return the raw bytes of each sequence, which are quicker to compare than small arrays."""
    ids, counts = ragged
    data, ends = ids.tobytes(), ids.itemsize * np.cumsum(counts)
    return [data[start:stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]
