"""Spans: the ranges of the layout that form rows. These are pure functions from arrays to arrays."""

from typing import NamedTuple

import numpy as np

Span = tuple[int, int, int]  # start, stop, context


class Spans(NamedTuple):
    """Rows as ranges of the layout. With `bounds`, row r is spans bounds[r] to bounds[r + 1]; else span r."""

    starts: np.ndarray
    stops: np.ndarray
    context: np.ndarray  # leading tokens that repeat the row before
    bounds: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.starts) if self.bounds is None else len(self.bounds) - 1

    def row(self, row: int) -> list[Span]:
        spans = (row,) if self.bounds is None else range(self.bounds[row], self.bounds[row + 1])
        return [(self.starts.item(at), self.stops.item(at), self.context.item(at)) for at in spans]

    def take(self, rows: np.ndarray) -> "Spans":
        bounds = None
        if self.bounds is not None:
            rows, bounds = members_of(self.bounds, rows), np.append(0, np.cumsum(np.diff(self.bounds)[rows]))
        return Spans(self.starts[rows], self.stops[rows], self.context[rows], bounds)

    def lengths(self) -> np.ndarray:
        widths = self.stops - self.starts
        return widths if self.bounds is None else np.add.reduceat(widths, self.bounds[:-1])


def count_up(counts: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each count n, in a row."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def members_of(bounds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """bounds[r] to bounds[r + 1] - 1 for each of these rows, in a row."""
    counts = bounds[rows + 1] - bounds[rows]
    return np.repeat(bounds[rows], counts) + count_up(counts)


def windows(starts: np.ndarray, stops: np.ndarray, width: int, overlap: int) -> Spans:
    """Every range in windows of `width`, of which only the last may be shorter."""
    stride = width - overlap
    counts = np.maximum(-((starts + overlap - stops) // stride), 1)
    nth = count_up(counts)
    begins = np.repeat(starts, counts) + nth * stride
    return Spans(begins, np.minimum(begins + width, np.repeat(stops, counts)), np.minimum(nth, 1) * overlap)


def borrow(spans: Spans, which: np.ndarray) -> Spans:
    """These spans take the token before them as context."""
    return spans._replace(starts=spans.starts - which, context=spans.context + which)


def keep_unshared_loans(spans: Spans) -> Spans:
    """A borrowed token whose lender is not among the spans repeats nothing, so it counts as its borrower's own."""
    return spans._replace(context=spans.context * np.isin(spans.starts, spans.stops - 1))


def settle_loans(spans: Spans, lent: np.ndarray) -> Spans:
    """`spans` are some of a chunking's. A `lent` token that they share with the others stays with its borrower."""
    gives_up = np.isin(spans.stops - 1, np.setdiff1d(lent, spans.starts[spans.context > 0]))
    return keep_unshared_loans(spans)._replace(stops=spans.stops - gives_up)


def isolate(spans: Spans, rows: np.ndarray) -> Spans:
    """`spans` are the ascending `rows` of a chunking. Cut the context that they share with its other rows."""
    opens = np.diff(rows, prepend=-2) > 1
    starts = np.maximum(spans.starts, np.maximum.accumulate((spans.starts + spans.context) * opens))
    return Spans(starts, spans.stops, spans.context - (starts - spans.starts))


def trim_separators(spans: Spans, offsets: np.ndarray) -> Spans:
    """Drop the separator, a document's last position, where it stands at a row's edge and so separates nothing."""
    leads, trails = (offsets[np.searchsorted(offsets, ends)] == ends for ends in (spans.starts + 1, spans.stops))
    starts = spans.starts + leads
    stops = np.maximum(spans.stops - trails, starts)
    return Spans(starts, stops, np.clip(spans.context - leads, 0, stops - starts))
