"""A checksum of a token stream that does not depend on where the stream was cut into pieces.

It is a polynomial modulo 2^64, so the sums of the pieces combine without reading a token again.
"""

from collections.abc import Iterable

import numpy as np

_BASE, _ENTRY_MARK, _MODULUS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 1 << 64
_BITS = 14


def _powers(base: int, count: int) -> np.ndarray:
    return np.cumprod(np.array([1] + [base] * (count - 1), np.uint64))


_LOW = _powers(_BASE, 1 << _BITS)


def checksum(tokens: np.ndarray, entry_starts: np.ndarray) -> int:
    """Of `tokens` and of the places in them where documents start."""
    blocks, rest = divmod(len(tokens), len(_LOW))
    high = _powers(pow(_BASE, len(_LOW), _MODULUS), blocks + 1)
    sums = np.einsum("ij,j->i", tokens[: len(tokens) - rest].reshape(blocks, len(_LOW)), _LOW)
    total = int(sums @ high[:-1]) + int(tokens[len(tokens) - rest :] @ _LOW[:rest]) * int(high[-1])
    marks = int(_LOW[entry_starts & (len(_LOW) - 1)] @ high[entry_starts >> _BITS])
    return (total + marks * _ENTRY_MARK) % _MODULUS


def combine(sums_and_lengths: Iterable[tuple[int, int]]) -> int:
    total, power = 0, 1
    for value, length in sums_and_lengths:
        total, power = (total + value * power) % _MODULUS, power * pow(_BASE, length, _MODULUS) % _MODULUS
    return total
