"""Computes hashes and seeded permutations. Stored keys and checkpoints depend on both, so neither may change."""

from typing import Any

import numpy as np
import xxhash

_ROUNDS = 6


def permute(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """Return the values at `positions` of a seeded permutation of range(size), without computing its other values."""
    return _feistel(positions, size, np.array([_keys(seed)], np.uint64), np.zeros(len(positions), np.intp))


def permute_passes(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """Return the values at `positions` of endless passes over range(size). Pass n is `permute` with the seed and n."""
    passes, which = np.unique(positions // size, return_inverse=True)
    keys = np.array([_keys((*seed, nth)) for nth in passes.tolist()], np.uint64).reshape(-1, _ROUNDS)
    return _feistel(positions % size, size, keys, which)


def _keys(seed: tuple) -> list[int]:
    text = " ".join(map(str, seed)).encode()
    return [xxhash.xxh64_intdigest(text, number) for number in range(_ROUNDS)]


def _feistel(positions: np.ndarray, size: int, keys: np.ndarray, which: np.ndarray) -> np.ndarray:
    """Permute each position by its row of `keys`."""
    half = np.uint64(max((size - 1).bit_length() + 1, 6) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = positions.astype(np.uint64)
    todo = np.arange(len(positions))
    while len(todo):  # the network permutes a power of four; what lands outside the range goes round again
        left, right = values[todo] >> half, values[todo] & mask
        for key in keys[0] if len(keys) == 1 else keys[which[todo]].T:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[todo] = (left << half) | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)


def digest(*values: Any, data: bytes = b"") -> str:
    """Return a 128-bit hexadecimal hash of the `repr` of `values` and of `data`, for cache keys and fingerprints."""
    hasher = xxhash.xxh3_128(repr(values).encode())
    hasher.update(data)
    return hasher.hexdigest()
