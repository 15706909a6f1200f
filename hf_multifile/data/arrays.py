"""Computes with arrays over all rows or documents, a block at a time and in narrow integer types, to save memory.

Arithmetic in a narrow type overflows in silence, so widen a block before computing with it.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

ROW_BITS = 40  # a pick is the source's number shifted by so many bits, plus the row's
ROW_MASK = (1 << ROW_BITS) - 1
BLOCK = 1 << 17  # elements; no result depends on it


class Recomputable:
    """Leaves its cached properties out of pickles and copies. They are mapped from the cache again."""

    def __getstate__(self) -> dict[str, Any]:
        derived = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in derived}


def blocks(size: int, weight: int = 1) -> Iterator[slice]:
    """Cover range(size) with slices of `BLOCK // weight` elements."""
    step = max(BLOCK // weight, 1)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def blocks_by_sum(weights: np.ndarray, limit: int) -> Iterator[slice]:
    """Cover the weights with slices whose sums are within `limit`, apart from their last weight."""
    firsts = np.flatnonzero(np.diff(offsets(weights)[:-1] // limit, prepend=-1)).tolist()
    return map(slice, firsts, [*firsts[1:], len(weights)])


def numbers_in(block: slice) -> np.ndarray:
    return np.arange(block.start, block.stop)


def structured(dtype: np.dtype, count: int, /, **columns: Any) -> np.ndarray:
    """Return an array of `count` elements with these columns, and zeros in the others."""
    result = np.zeros(count, dtype)
    for name, values in columns.items():
        result[name] = values
    return result


def offsets(lengths: Any) -> np.ndarray:
    """Return where each of these lengths starts when they are laid end to end, and then their sum."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=result[1:])
    return result


def count_up(counts: np.ndarray, firsts: Any = 0) -> np.ndarray:
    """Concatenate `np.arange(first, first + count)` for each count."""
    ends = counts.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + (firsts + counts - ends).repeat(counts)


def intersect(starts: np.ndarray, stops: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Intersect any ranges with ascending, disjoint ones. Return each overlap's index in both, its start and stop."""
    first = highs.searchsorted(starts, "right")
    counts = (lows.searchsorted(stops) - first) * (starts < stops)
    own, other = np.arange(len(starts)).repeat(counts), count_up(counts, first)
    return own, other, np.maximum(starts[own], lows[other]), np.minimum(stops[own], highs[other])


def nth_copy(keys: np.ndarray) -> np.ndarray:
    """Count, for each key, the equal keys before it."""
    order, result = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    ascending = keys[order]
    result[order] = np.arange(len(keys)) - ascending.searchsorted(ascending)
    return result


def grouped(keys: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Yield each key that occurs, with an index of its places."""
    if len(keys) and (first := keys.item(0)) == keys.item(-1) and not (keys != first).any():
        yield first, slice(None)
        return
    order, start = keys.argsort(kind="stable"), 0
    for key, count in enumerate(np.bincount(keys).tolist()):
        if count:
            yield key, order[start : (start := start + count)]


def narrow_type(largest: int) -> np.dtype:
    """Return the smallest signed type that holds `largest + 1`."""
    return np.min_scalar_type(max(-largest - 2, np.iinfo(np.int64).min))


def joined(parts: Iterable[np.ndarray], size: int, largest: int) -> np.ndarray:
    """Concatenate `size` values up to `largest` into a narrow type, with one part in memory at a time."""
    whole, at = np.empty(size, narrow_type(largest)), 0
    for part in parts:
        whole[at : at + len(part)] = part
        at += len(part)
    assert at == size
    return whole


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, ascending)`, without sorting."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(ascending.searchsorted(values), mode="clip") == values


def value_counts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values in ascending order, and how often each occurs."""
    ordered = np.sort(values, kind="stable")  # small types are sorted by radix
    kinds = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return kinds, np.diff(ordered.searchsorted(kinds, "right"), prepend=0)


def ranks_from_largest(values: np.ndarray, order: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of indices into `values`, with their places in a counting sort from large to small.

    Equal values keep their `order`, which is a permutation of the indices.
    """
    kinds, counts = value_counts(values)
    next_rank = len(values) - np.cumsum(counts)
    for block in blocks(len(values)):
        indices = numbers_in(block) if order is None else order[block]
        keys = values[indices]
        by_key = np.argsort(keys, kind="stable")
        present, firsts, found = np.unique(keys[by_key], return_index=True, return_counts=True)
        kind = kinds.searchsorted(present)
        yield indices[by_key], np.repeat(next_rank[kind] - firsts, found) + np.arange(len(keys))
        next_rank[kind] += found
