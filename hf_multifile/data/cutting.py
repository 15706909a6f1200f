"""Cuts spans into rows. These are pure functions of arrays, and read no token.

Each takes ascending spans in blocks, and yields blocks of the rows' spans with the number of spans in each row.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hf_multifile.data.arrays import blocks, count_up, intersect, narrow_type, offsets
from hf_multifile.data.documents import SPAN
from hf_multifile.data.packing import best_fit

Cut = tuple[np.ndarray, np.ndarray]
Keep = Callable[[Iterable[np.ndarray]], np.ndarray]  # joins blocks of spans outside the memory


class Geometry(NamedTuple):
    width: int  # positions in a full row
    overlap: int = 0
    lends: bool = False  # whether a row that would hold nothing to score takes the token before it as context


def lengths_of(spans: np.ndarray) -> np.ndarray:
    return spans["stop"] - spans["start"]


def concat(given: Iterable[np.ndarray], widths: np.ndarray, geometry: Geometry, drop_remainder: bool) -> Iterator[Cut]:
    """Join the spans, and cut them at every full row. A span that stops before its document's end ends its row."""
    spans = np.empty(0, SPAN)
    rows: tuple[np.ndarray, ...] = ()
    for block in given:
        if len(spans):
            yield _take(spans, *(edges[:-2] for edges in rows))
            # The last two rows are cut again with the next block, since the very last may have borrowed a token.
            spans, _ = _take(spans, rows[0][-2:][:1], rows[1][-2:][:1], rows[2][-1:])
        spans = np.concatenate([spans, block])
        rows = _edges(spans, spans["stop"] < widths[spans["document"]], geometry)
    if len(spans):
        starts, scored, stops = rows
        is_partial = stops[-1] - starts[-1] < geometry.width or scored[-1] - starts[-1] > geometry.overlap
        yield _take(spans, *(edges[: len(edges) - int(drop_remainder and is_partial)] for edges in rows))


def split(given: Iterable[np.ndarray], geometry: Geometry) -> Iterator[Cut]:
    """Cut each span into as many rows as it needs."""
    for spans in given:
        yield _take(spans, *_edges(spans, np.ones(len(spans), bool), geometry))


def pack(given: Iterable[np.ndarray], geometry: Geometry, keep: Keep) -> Iterator[Cut]:
    """Cut the spans that are longer than a row, and then pack as many into each row as fit."""
    sizes, tails = [np.empty(0, np.int8)], [np.empty(0, bool)]

    def pieces() -> Iterator[np.ndarray]:
        for whole in given:
            spans, _ = next(split([whole], Geometry(geometry.width)))
            sizes.append(lengths_of(spans).astype(narrow_type(geometry.width)))
            tails.append(count_up(-(-lengths_of(whole) // geometry.width)) > 0)
            yield spans

    if not len(every := keep(pieces())):
        return
    order, bounds = best_fit(all_sizes := np.concatenate(sizes), geometry.width)
    borrows = np.zeros(len(every), bool)
    if geometry.lends:
        bounds = _lend_to_lone_tokens(order, bounds, all_sizes, np.concatenate(tails), borrows, geometry.width)
    for numbers, counts in rows_in_blocks(order, bounds):
        spans = every.take(numbers)
        spans["start"] -= borrows[numbers]
        spans["context"] = borrows[numbers]
        yield spans, counts


def rows_in_blocks(order: np.ndarray, bounds: np.ndarray) -> Iterator[Cut]:
    """Yield what `best_fit` returns in blocks of whole rows."""
    for block in blocks(len(bounds) - 1, int(np.diff(bounds).max())):
        edges = bounds[block.start : block.stop + 1].astype(np.int64)
        yield order[edges[0] : edges[-1]], np.diff(edges)


def _lend_to_lone_tokens(
    order: np.ndarray, bounds: np.ndarray, sizes: np.ndarray, is_tail: np.ndarray, borrows: np.ndarray, width: int
) -> np.ndarray:
    """Mark documents' last tokens in rows that hold only one-token spans, as far as there is room for their context.

    Such a row would have nothing to score. If it is full, it becomes two rows. Return the new bounds.
    """
    middles = []
    for row in np.flatnonzero(sizes[order[bounds[:-1]]] == 1):  # a row's first span is its largest
        places = np.arange(bounds.item(row), bounds.item(row + 1))
        parts = np.array_split(places, 2 if len(places) == width and is_tail[order[places]].any() else 1)
        middles += [part[0] for part in parts[1:]]
        for spans in (order[part] for part in parts):
            borrows[spans[is_tail[spans]][: width - len(spans)]] = True
    return np.sort(np.append(bounds, np.array(middles, bounds.dtype))) if middles else bounds


def _edges(spans: np.ndarray, ends_row: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, ...]:
    """Lay spans end to end. Return where each row starts, where its context ends, and where it stops."""
    width, overlap, lends = geometry
    edges = offsets(lengths_of(spans))
    stops = np.append(edges[1:-1][ends_row[:-1]], edges[-1])
    starts = np.append(0, stops[:-1])
    counts = np.maximum(-((starts + overlap - stops) // (width - overlap)), 1)
    nth = count_up(counts)
    begins = starts.repeat(counts) + nth * (width - overlap)
    ends = np.minimum(begins + width, stops.repeat(counts))
    return begins - ((ends - begins == 1) & (nth > 0) & lends), begins + np.minimum(nth, 1) * overlap, ends


def _take(spans: np.ndarray, starts: np.ndarray, scored: np.ndarray, stops: np.ndarray) -> Cut:
    """Return the spans of the rows that `_edges` describes."""
    edges = offsets(lengths_of(spans))
    row, at, lows, highs = intersect(starts, stops, edges[:-1], edges[1:])
    result, origins = spans.take(at), edges[at]
    result["context"] = np.clip(np.maximum(scored[row], origins + result["context"]) - lows, 0, highs - lows)
    result["start"], result["stop"] = result["start"] + lows - origins, result["start"] + highs - origins
    return result, np.bincount(row, minlength=len(starts))
