"""Narrows spans to ranges of their corpus, or takes ranges out of them.

A split, deduplication, a selection and "not served yet" each find some ranges once, and store them. What is left of a
corpus is its documents under all such filters, so they combine in any order.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import in_partitions
from hf_multifile.data.arrays import Recomputable, intersect, offsets, structured
from hf_multifile.data.documents import Documents
from hf_multifile.utils import digest

RANGE = np.dtype([("start", "i8"), ("stop", "i8"), ("count", "i8")])
PARTITION = 1 << 20  # elements that are sorted at a time; no result depends on it


class Split(NamedTuple):
    """Describes one side of `train_test_split`."""

    name: str  # "train" or "test"
    size: float
    seed: int
    by: str | None

    def __str__(self) -> str:
        by = f', by="{self.by}"' if self.by else ""
        return f".train_test_split({self.size:g}, seed={self.seed}{by})[{self.name!r}]"


class Found(Recomputable):
    """Holds the ranges that `find` yields, in any order, for some sources whose corpora lie end to end.

    `find` gets the sources, the position at which each starts, and `arguments`. An argument is a plain value, or has
    a `key`. The ranges are found once, when they are first needed.
    """

    def __init__(self, find: Callable[..., Iterator[np.ndarray]], sources: list[Any], *arguments: Any) -> None:
        self.find, self.sources, self.arguments = find, sources, arguments

    @cached_property
    def key(self) -> str:
        arguments = [getattr(each, "key", each) for each in self.arguments]
        return digest(self.find.__name__, [source.key for source in self.sources], arguments)

    def of(self, at: int, first: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the ascending ranges of one source, or those of them that touch some of its positions."""
        origin, end = self._origins[at : at + 2]
        low = self._ranges["stop"].searchsorted(origin + first, "right")
        found = self._ranges[low : self._ranges["start"].searchsorted(end if stop is None else origin + stop)].copy()
        found["start"] -= origin
        found["stop"] -= origin
        return found

    @cached_property
    def _origins(self) -> np.ndarray:
        return offsets([source.documents.length + 1 for source in self.sources])  # no range reaches the next source

    @cached_property
    def _ranges(self) -> np.ndarray:
        return self.sources[0].documents.store.get(self.key, self._sorted, ranges=RANGE).arrays["ranges"]

    def _sorted(self) -> Iterator[dict[str, np.ndarray]]:
        store, count = self.sources[0].documents.store, partitions_for(self.sources)
        found, share = self.find(self.sources, self._origins, *self.arguments), self._origins[-1] // count + 1
        for ranges in in_partitions(store, found, count, lambda block: block["start"] // share):
            yield {"ranges": merged(ranges.take(np.argsort(ranges["start"], kind="stable")))}


class Filter(NamedTuple):
    """Keeps the ranges that were found for source number `at`, or takes them out."""

    found: Found
    at: int
    keeps: bool
    reason: str | None = None  # under which the report counts what goes, unless that just belongs to another dataset
    below: int | None = None  # only ranges whose count is lower matter

    @property
    def key(self) -> tuple:
        return self.found.key, self.at, self.keeps, self.reason, self.below

    def apply(self, documents: Documents, spans: np.ndarray) -> np.ndarray:
        """Return what is left of ascending spans."""
        if not len(spans):
            return spans
        starts, stops = documents.positions(spans)
        ranges = self.found.of(self.at, starts[0], stops[-1])
        ranges = ranges.compress(ranges["count"] < self.below) if self.below else ranges
        ranges["count"] = 0
        ranges = merged(ranges)
        lows, highs = ranges["start"], ranges["stop"]
        if not self.keeps:
            lows, highs = np.append(-1, highs), np.append(lows, np.iinfo(np.int64).max)
        at, _, lows, highs = intersect(starts, stops, lows, highs)
        left = spans.take(at)
        left["start"] += lows - starts[at]
        left["stop"] += highs - stops[at]
        return left


def as_ranges(starts: np.ndarray, stops: np.ndarray, counts: Any = 0) -> np.ndarray:
    return structured(RANGE, len(starts), start=starts, stop=stops, count=counts)


def merged(ranges: np.ndarray) -> np.ndarray:
    """Join the ascending ranges that touch and have the same count."""
    is_edge = np.ones(len(ranges) + 1, bool)
    is_edge[1:-1] = (ranges["start"][1:] > ranges["stop"][:-1]) | (ranges["count"][1:] != ranges["count"][:-1])
    result = ranges.compress(is_edge[:-1])
    result["stop"] = ranges["stop"][is_edge[1:]]
    return result


def partitions_for(sources: list[Any], more: int = 0) -> int:
    """Return into how many partitions the sections of these sources must go, with `more` other elements."""
    sections = sum(len(source.documents) + source.documents.length // 1024 for source in sources)
    return min((sections + more) // PARTITION + 1, 1 << 15)
