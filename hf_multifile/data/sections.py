"""Decides by content where a long text is divided into sections of about 2,000 tokens.

Each place has a hash of the 512 tokens before it. An *anchor* is a place whose hash is lower than any within 1,024
tokens, so an edit moves only the anchors near it. Periodic text has no anchor. There each section ends at the lowest
hash within reach of its start, which falls on the same place of the period after any edit.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

Read = Callable[[int, int], np.ndarray]  # returns a range of a text's tokens

LONGEST_UNDIVIDED = 4096
_CONTEXT, _REACH = 512, 1024
_LONGEST = 6144
_BASE = 0x85EBCA77
_AT_ONCE = 100_000  # tokens; no result depends on it


def section_edges(read: Read, size: int) -> list[int]:
    """Return where the sections of a text start, and then its size."""
    edges = [0]
    for anchor in [*anchors(read, size), size]:
        while anchor - edges[-1] > _LONGEST:
            start = edges[-1] + _CONTEXT
            edges.append(start + int(_hashes(read, start, edges[-1] + LONGEST_UNDIVIDED).argmin()))
        edges.append(anchor)
    return edges


def anchors(read: Read, size: int) -> list[int]:
    """Return a text's anchors. None depends on where it starts or ends, so a text has those of any part of it."""
    found = []
    for first in range(_CONTEXT + _REACH, size - _REACH if size > LONGEST_UNDIVIDED else 0, _AT_ONCE):
        count = min(_AT_ONCE, size - _REACH - first)
        hashes = _hashes(read, first - _REACH, first + count + _REACH)
        for start, stop in itertools.pairwise([*range(_REACH, _REACH + count, _REACH), _REACH + count]):
            at = start + int(hashes[start:stop].argmin())  # no other place of this stretch can be one
            if hashes[at - _REACH : at + _REACH].argmin() == _REACH:
                found.append(first - _REACH + at)
    return found


def _hashes(read: Read, start: int, stop: int) -> np.ndarray:
    """Return the hash of each place from `start` to `stop`, which is a polynomial over the tokens before it.

    A plain sum would not tell the places of a period apart if that divides the context.
    """
    values = read(start - _CONTEXT, stop).astype(np.uint32)
    values += 1
    values *= np.uint32(0x9E3779B1)
    values ^= values >> 15
    powers, inverses = _powers(len(values).bit_length())
    values *= inverses[: len(values)]
    sums = np.cumsum(values, dtype=np.uint32)
    sums -= values
    return (sums[_CONTEXT:] - sums[:-_CONTEXT]) * powers[: stop - start]


@functools.cache
def _powers(bits: int) -> list[np.ndarray]:
    """Return the first `2**bits` powers of the polynomial's base, and of its inverse."""
    return [
        np.cumprod(np.full(1 << bits, base, np.uint32), dtype=np.uint32) for base in (_BASE, pow(_BASE, -1, 1 << 32))
    ]
