"""`pack`: whole documents, as many in a row as fit.

It is best-fit decreasing, in time close to linear: items of equal size, and bins with equal room, are handled together.
"""

from bisect import bisect_left, insort

import numpy as np

from hf_multifile.data.chunkings.base import Chunking, Geometry
from hf_multifile.data.layout import Layout
from hf_multifile.data.spans import Span, Spans, borrow, count_up, windows


class Pack(Chunking):
    sample_by = "document"

    def __init__(self, layout: Layout, geometry: Geometry) -> None:
        super().__init__(layout, geometry)
        offsets = layout.documents.offsets
        self.spans = pack(offsets[:-1], offsets[1:], self.width)
        if self.lends:
            self.spans = _with_something_to_score(self.spans, offsets, self.width)
            self.repeated = int(self.spans.context.sum())
        self.rows, self.total = self.spans.rows, layout.length + self.repeated

    def row(self, row: int) -> list[Span]:
        return self.spans.row(row)

    def take(self, rows: np.ndarray) -> Spans:
        return self.spans.take(rows)

    def lengths(self) -> np.ndarray:
        return self.spans.lengths()


def pack(starts: np.ndarray, stops: np.ndarray, width: int) -> Spans:
    """Whole ranges in rows of at most `width`. A longer range is split first."""
    spans = windows(starts, stops, width, 0)
    order, bounds = best_fit(spans.stops - spans.starts, width)
    return Spans(spans.starts[order], spans.stops[order], spans.context, bounds)


def _with_something_to_score(spans: Spans, offsets: np.ndarray, width: int) -> Spans:
    """In a row of single tokens, documents' last ones take the token before, as far as there is room.

    A full row of them becomes two. `offsets` are where the documents start.
    """
    assert spans.bounds is not None
    counts, takes, middles = np.diff(spans.bounds), np.zeros(len(spans.starts), bool), []
    for row in np.flatnonzero(spans.lengths() == counts):
        members = np.arange(spans.bounds[row], spans.bounds[row + 1])
        is_tail = offsets[np.searchsorted(offsets, spans.starts[members])] != spans.starts[members]
        parts = np.array_split(np.arange(len(members)), 2 if len(members) == width and is_tail.any() else 1)
        middles += [members[part[0]] for part in parts[1:]]
        for part in parts:
            takes[members[part][is_tail[part]][: width - len(part)]] = True
    if not takes.any():
        return spans
    return borrow(spans, takes)._replace(bounds=np.sort(np.append(spans.bounds, np.array(middles, np.int64))))


def best_fit(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The items bin by bin, and where each bin starts among them."""
    counts = np.bincount(sizes, minlength=capacity + 1)
    open_bins: dict[int, list[tuple[int, int, int]]] = {}  # room -> (first bin, bins, items in each)
    rooms: list[int] = []
    moves: list[int] = []  # in fours: first bin, bins, items they had, items they get
    total = 0
    for size in np.flatnonzero(counts)[::-1].tolist():
        left = counts.item(size)
        while left:
            at = bisect_left(rooms, size)
            if at == len(rooms):
                room, first, bins, held = capacity, total, -(-left // (capacity // size)), 0
                total += bins
            else:
                room = rooms[at]
                first, bins, held = open_bins[room].pop()
                if not open_bins[room]:
                    del open_bins[rooms.pop(at)]
            # The bin that fits best goes on fitting best until it has no room for this size.
            each = min(room // size, left)
            used = min(bins, left // each)
            moves += first, used, held, each
            left -= used * each
            for rest, group in (
                (room, (first + used, bins - used, held)),
                (room - each * size, (first, used, held + each)),
            ):
                if rest and group[1]:
                    if rest not in open_bins:
                        insort(rooms, rest)
                    open_bins.setdefault(rest, []).append(group)
    first_bin, n_bins, had, gets = np.array(moves, np.int64).reshape(-1, 4).T
    bin_of, had, gets = np.repeat(first_bin, n_bins) + count_up(n_bins), np.repeat(had, n_bins), np.repeat(gets, n_bins)
    bounds = np.append(0, np.cumsum(np.bincount(bin_of, gets).astype(np.int64)))
    order = np.empty(len(sizes), np.int64)
    largest_first = np.argsort((capacity - sizes).astype(np.min_scalar_type(capacity)), kind="stable")
    order[np.repeat(bounds[bin_of] + had, gets) + count_up(gets)] = largest_first
    return order, bounds
