"""Finds the runs of letters that some text shares with the documents of a benchmark.

Only letters and digits count, in any case, and each is one byte here. A shared run of 50 holds 40 that are aligned to 8
bytes, so only those are looked up, and a hit is then compared letter by letter.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hf_multifile.data.arrays import blocks_by_sum, count_up, offsets
from hf_multifile.tokens.spelling import Spelling, Words

RUN, SHORTEST = 50, 20  # letters in a match; a text with fewer than RUN must occur whole
_NO_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_FACTORS = np.random.default_rng(0).integers(0, 2**63, 6, np.uint64) * np.uint64(2) + np.uint64(1)
_SIEVE_BITS = 26
_MARGIN = 64  # zeros around any letters, so that a comparison needs no bounds
_PAIRS_AT_ONCE = 1 << 14


class Letters(NamedTuple):
    """Holds the letters of some ids, and the letter at which each id starts, followed by their end."""

    letters: np.ndarray
    starts: np.ndarray


def letter_table(spelling: Spelling, marks: tuple[int, ...]) -> Words:
    """Return each id's ASCII letters in lower case, with its other bytes, since a character may span several ids."""
    words = [word.translate(None, _NO_LETTERS).lower() for word in spelling.words]
    for id_ in marks:
        words[id_] = b""
    return Words(words)


def letters_of_ids(ids: np.ndarray, table: Words) -> Letters:
    data, starts = table.join(ids)
    letters, is_kept = _fold(data)
    if is_kept is None:
        return Letters(letters, starts)
    return Letters(letters, starts - np.flatnonzero(~is_kept).searchsorted(starts))


def letters_of_text(data: bytes) -> np.ndarray:
    return _fold(data.translate(None, _NO_LETTERS).lower())[0]


class Benchmark:
    """Indexes some texts, which lie end to end as letters."""

    def __init__(self, texts: list[np.ndarray]) -> None:
        sizes = np.array(list(map(len, texts)), np.int64)
        self.edges, self._letters = offsets(sizes), _padded(np.concatenate([np.empty(0, np.uint8), *texts]))
        self._least = np.minimum(sizes, RUN)
        long, short = (sizes - 39) * (sizes >= RUN), 4 * ((sizes >= SHORTEST) & (sizes < RUN))
        self._indexes = [
            _Index(self._letters, count_up(counts, self.edges[:-1]), window, stride, reach)
            for counts, window, stride, reach in ((long, 40, 8, RUN - 40), (short, 16, 4, RUN - 16))
            if counts.any()
        ]

    def shared_with(self, letters: np.ndarray, edges: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the matches in the texts between `edges`, as four rows: the text, both starts, and the length."""
        padded = _padded(letters)
        for index in self._indexes:
            for theirs, ours in index.candidates(padded, len(letters)):
                around = np.arange(-index.reach, index.window + index.reach) + _MARGIN
                is_equal = padded[theirs[:, None] + around] == self._letters[ours[:, None] + around]
                text, own = (each.searchsorted(at, "right") - 1 for each, at in ((edges, theirs), (self.edges, ours)))
                before = _leading(is_equal[:, index.reach - 1 :: -1]).clip(
                    max=np.minimum(theirs - edges[text], ours - self.edges[own])
                )
                after = _leading(is_equal[:, index.reach :]).clip(
                    max=np.minimum(edges[text + 1] - theirs, self.edges[own + 1] - ours)
                )
                is_match = (before + after >= self._least[own]) & (after >= index.window)
                yield np.stack([text, theirs - before, ours - before, before + after])[:, is_match]


class _Index:
    """Finds the windows of some text, at every `stride` letters, that may equal those at the given starts."""

    def __init__(self, padded: np.ndarray, starts: np.ndarray, window: int, stride: int, reach: int) -> None:
        self.window, self.stride, self.reach = window, stride, reach
        keys = np.empty(len(starts), np.uint64)
        for shift in range(8):
            is_own = starts % 8 == shift
            keys[is_own] = self._hashes(padded, shift, len(padded) // 8 - 15)[starts[is_own] // 8]
        order = keys.argsort()
        self._keys, self._starts = keys[order], starts.astype(np.int32)[order]
        bits = min(len(starts).bit_length() + 5, _SIEVE_BITS)
        self._sieve, self._shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        self._sieve[keys >> self._shift] = self._sieve[keys * _FACTORS[-1] >> self._shift] = True

    def candidates(self, padded: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of starts in the text, and of the indexed starts that have the same hashes."""
        for shift in range(0, 8, self.stride):
            keys = self._hashes(padded, shift, max((size - shift - self.window) // 8 + 1, 0))
            at = np.flatnonzero(self._sieve.take((keys >> self._shift).view(np.int64)))
            at = at[self._sieve[keys[at] * _FACTORS[-1] >> self._shift]]
            firsts = self._keys.searchsorted(keys[at])
            counts = self._keys.searchsorted(keys[at], "right") - firsts
            for some in blocks_by_sum(counts, _PAIRS_AT_ONCE) if counts.any() else ():
                ours = self._starts[count_up(counts[some], firsts[some])]
                yield (8 * at[some] + shift).repeat(counts[some]), ours.astype(np.int64)

    def _hashes(self, padded: np.ndarray, shift: int, count: int) -> np.ndarray:
        """Hash so many windows, which start every 8 letters from `shift` on."""
        words = padded[_MARGIN + shift :][: 8 * count + self.window].view(np.uint64)
        words = words ^ (words >> np.uint64(29))
        keys = words[:count] * _FACTORS[0]
        for nth in range(1, self.window // 8):
            keys += words[nth : nth + count] * _FACTORS[nth]
        return keys


def _padded(letters: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(_MARGIN, np.uint8), letters, np.zeros(2 * _MARGIN, np.uint8)])


def _leading(is_equal: np.ndarray) -> np.ndarray:
    return np.where(is_equal.all(axis=1), is_equal.shape[1], is_equal.argmin(axis=1))


def _fold(data: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Turn each character beyond ASCII into one byte, or none if it is no letter. Also tell which bytes are kept."""
    codes = np.frombuffer(data + bytes(3), np.uint8)
    if data.isascii():
        return codes[:-3], None
    leads = np.flatnonzero(codes >= 0xC0)
    first, *later = (codes[leads + nth].astype(np.int32) for nth in range(4))
    points = first & np.select([first < 0xE0, first < 0xF0], [0x1F, 0x0F], 0x07)
    for nth, byte in enumerate(later):
        points = np.where(first >= (0xC0, 0xE0, 0xF0)[nth], points << 6 | byte & 0x3F, points)
    folded, is_kept = codes[:-3].copy(), codes[:-3] < 0x80
    folded[leads] = _byte_of_point().take(points, mode="clip")
    is_kept[leads] = folded[leads] > 0
    return folded[is_kept], is_kept


@functools.cache
def _byte_of_point() -> np.ndarray:
    """Return a byte for each letter or digit that is the same in any case, and 0 for all else. Some share one."""
    points = np.array([ord(chr(point).casefold()[0]) * chr(point).isalnum() for point in range(0x32400)])
    return np.where(points < 0x80, points, 0x80 + (points + points // 127) % 128).astype(np.uint8)
