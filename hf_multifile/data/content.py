"""Finds, by content, how often each token of some sources occurs in other data.

A token is named by its section's hash and its offset in that section. So it does not matter where text has moved,
which source has it now, or how it was cut into rows.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import Store, in_partitions
from hf_multifile.data.arrays import among, count_up, nth_copy, structured
from hf_multifile.data.documents import Pairs, require_one_vocabulary
from hf_multifile.data.hashes import hashes_of, sections_of
from hf_multifile.data.ranges import Filter, Found, as_ranges, partitions_for
from hf_multifile.data.source import Source
from hf_multifile.utils import digest

# A range of a section. `origin` is the position at which the section starts, or -1 in data that is only compared with.
NAMED = np.dtype([("key", "u8"), ("low", "u4"), ("high", "u4"), ("origin", "i8")])
_END = (1 << 32) - 1
_SIEVE = 1 << 25  # bytes


class Content(NamedTuple):
    """Stands for some tokens by their names. `size` is about the number of ranges."""

    key: str
    blocks: Callable[[], Iterable[np.ndarray]]
    size: int


class Likeness(NamedTuple):
    """Says which records count as the same, besides equal ones. These are columns of their hashes."""

    pairs: tuple[str, ...] = ()
    conversations: tuple[str, ...] = ()

    def columns_for(self, source: Source) -> tuple[str, ...]:
        is_text, is_pair = source.documents.entries == 1, isinstance(source.documents, Pairs)
        return () if is_text else self.pairs if is_pair else self.conversations


EQUAL = Likeness()
LEAKING = Likeness(("group", "alias"), ("alias",))


def named(sections: np.ndarray, starts: np.ndarray, stops: np.ndarray, origin: int | None = None) -> np.ndarray:
    """Name ranges of a corpus. With its `origin` they are to be searched for, and without they are searched in."""
    starts, stops = starts[starts < stops], stops[starts < stops]
    first = sections["start"].searchsorted(starts, "right") - 1
    counts = sections["start"].searchsorted(stops) - first
    own = sections.take(count_up(counts, first))
    lows = np.maximum(starts.repeat(counts) - own["start"], 0)
    highs = np.minimum(stops.repeat(counts) - own["start"], own["length"])
    if origin is None:  # a copy may have more special tokens at its end
        highs[highs == own["length"]] = _END
    origins = -1 if origin is None else origin + own["start"]
    return structured(NAMED, len(own), key=own["key"], low=lows, high=highs, origin=origins)


def names_in(source: Source, in_rows: bool, likeness: Likeness, origin: int | None = None) -> Iterator[np.ndarray]:
    """Name the tokens that a source has in its rows, or all that its filters leave."""
    documents = source.documents
    for spans in source.row_spans() if in_rows else source.spans():
        yield (names := named(sections_of(documents), *documents.positions(spans), origin))
        for column in likeness.columns_for(source):  # a record is one span and one section
            names = names.copy()
            names["key"] = hashes_of(documents)[column][spans["document"]]
            yield names


def content_of(sources: list[Source], in_rows: bool, likeness: Likeness = EQUAL) -> Content:
    key = digest([source.key for source in sources], in_rows, likeness)
    size = sum(len(source.documents) + source.documents.length // 1024 for source in sources)
    return Content(key, partial(_names_in_all, sources, in_rows, likeness), size)


def union(contents: list[Content]) -> Content:
    size = sum(each.size for each in contents)
    return Content(digest([each.key for each in contents]), partial(_blocks_of_all, contents), size)


class LaterContent:
    """Does `content_of` on first use, since that tokenizes. It leaves out the keys that `spared` has."""

    def __init__(self, sources: list[Source], likeness: Likeness, spared: Any = None) -> None:
        self.sources, self.likeness, self.spared = sources, likeness, spared

    @property
    def key(self) -> str:
        return digest(content_of(self.sources, False, self.likeness).key, self.spared and self.spared.key)

    @property
    def size(self) -> int:
        return content_of(self.sources, False, self.likeness).size

    def blocks(self) -> Iterator[np.ndarray]:
        for names in _names_in_all(self.sources, False, self.likeness):
            yield names.compress(~among(names["key"], self.spared.keys)) if self.spared else names


def excluding(sources: list[Source], content: LaterContent, reason: str) -> list[Source]:
    """Return the sources without any copy of what `content` holds."""
    found = Found(_copies_to_exclude, sources, content)
    return [source.filtered(Filter(found, at, False, reason)) for at, source in enumerate(sources)]


def _copies_to_exclude(sources: list[Source], origins: np.ndarray, content: Any) -> Iterator[np.ndarray]:
    corpora = [source.documents.corpus for source in (*sources, *content.sources)]
    require_one_vocabulary(corpora, "The datasets that are compared")
    return copies_of(sources, origins, content, False, content.likeness)


def copies_of(
    sources: list[Source], origins: np.ndarray, content: Content, in_rows: bool, likeness: Likeness
) -> Iterator[np.ndarray]:
    """Find the ranges that `content` holds at all."""
    wanted = partial(_names_in_all, sources, in_rows, likeness, origins)
    is_small = partitions_for(sources) <= content.size >> 20
    small, large = (wanted, content.blocks) if is_small else (content.blocks, wanted)
    sieve = np.zeros(_SIEVE if partitions_for(sources, content.size) > 1 else 1, bool)

    def both() -> Iterator[np.ndarray]:  # most of the larger one is in no doubt, and need not be sorted
        for names in small():
            sieve[names["key"] % len(sieve)] = True
            yield names
        for names in large():
            yield names.compress(sieve[names["key"] % len(sieve)])

    for ranges in tally(sources[0].documents.store, both(), partitions_for(sources, content.size), every_copy=True):
        ranges = ranges.compress(ranges["count"] > 0)
        yield as_ranges(ranges["start"], ranges["stop"], 1)


def times_served(sources: list[Source], origins: np.ndarray, served: Content) -> Iterator[np.ndarray]:
    """Find all that the sources' rows hold, and count how often it was served. Copies share their count out."""
    both = itertools.chain(served.blocks(), _names_in_all(sources, True, EQUAL, origins))
    return tally(sources[0].documents.store, both, partitions_for(sources, served.size), every_copy=False)


def tally(store: Store, names: Iterable[np.ndarray], partitions: int, every_copy: bool) -> Iterator[np.ndarray]:
    """Yield the ranges that have an origin, each with the number of ranges without one that cover it.

    Unless that counts for `every_copy`, three servings of two copies count as two for the first and one for the second.
    """
    for own in in_partitions(store, names, partitions, lambda block: (block["key"] >> 32) % partitions):
        # Every start and stop is a mark, and between two marks all ranges of a section have the same count.
        slots = np.unique(own["key"], return_inverse=True)[1].astype(np.int64) << 32
        marks, places = np.unique(np.concatenate([slots + own["low"], slots + own["high"]]), return_inverse=True)
        lows, highs, is_wanted = places[: len(own)], places[len(own) :], own["origin"] >= 0
        opened, closed = (np.bincount(edges[~is_wanted], minlength=len(marks)) for edges in (lows, highs))
        widths = (highs - lows)[is_wanted]
        cells, origins = count_up(widths, lows[is_wanted]), own["origin"][is_wanted].repeat(widths)
        counts = (opened - closed).cumsum()[cells]
        if not every_copy:
            copies = np.bincount(cells)[cells]
            shared = np.flatnonzero(copies > 1)
            counts[shared] = -((nth_copy(cells[shared]) - counts[shared]) // copies[shared])
        yield as_ranges(origins + (marks[cells] & _END), origins + (marks[cells + 1] & _END), counts)


def _names_in_all(
    sources: list[Source], in_rows: bool, likeness: Likeness, origins: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    for at, source in enumerate(sources):
        yield from names_in(source, in_rows, likeness, None if origins is None else int(origins[at]))


def _blocks_of_all(contents: list[Content]) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(each.blocks() for each in contents)
