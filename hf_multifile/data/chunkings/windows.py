"""`split` and `truncate`, with no array over the documents: a corpus may have a billion lines."""

from collections.abc import Iterator

import numpy as np

from hf_multifile.data.chunkings.base import Chunking, Geometry
from hf_multifile.data.layout import Layout
from hf_multifile.data.spans import Span, Spans, windows


class Split(Chunking):
    """Each document in as many rows as it needs."""

    sample_by = "line"

    def __init__(self, layout: Layout, geometry: Geometry) -> None:
        super().__init__(layout, geometry)
        self.rows = self.total = 0
        later, skipped = [np.array([-1])], [np.array([0])]
        for spans in self._by_stretch():
            at = np.flatnonzero(spans.starts)
            later.append(self.rows + at)
            skipped.append(spans.starts[at])
            self.rows, self.total = self.rows + spans.rows, self.total + int(spans.lengths().sum())
        # The rows that are not their document's first, after a sentinel, and where in the document each starts.
        self._later, self._skipped = np.concatenate(later), np.concatenate(skipped)
        self.repeated = (len(self._later) - 1) * self.overlap

    def row(self, row: int) -> list[Span]:
        document, skipped = map(int, self._find(row))
        start, end = self.layout.start_of(document) + skipped, self.layout.start_of(document + 1) - self.separator
        return [(start, min(start + self.width, end), self.overlap if skipped else 0)]

    def take(self, rows: np.ndarray) -> Spans:
        (documents, skipped), offsets = self._find(rows), self.layout.documents.offsets
        starts, ends = offsets[documents] + skipped, offsets[documents + 1] - self.separator
        return Spans(starts, np.minimum(starts + self.width, ends), np.minimum(skipped, 1) * self.overlap)

    def lengths(self) -> np.ndarray:
        return np.concatenate([spans.lengths() for spans in self._by_stretch()])

    def _find(self, rows: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's document, and where in it the row starts."""
        before = self._later.searchsorted(rows, "right") - 1
        return np.asarray(rows - before), self._skipped[before] * (self._later[before] == rows)

    def _by_stretch(self) -> Iterator[Spans]:
        """The rows, each counted from its document's start."""
        for _, widths in self.layout.stretches():
            yield self._windows(widths - self.separator)

    def _windows(self, widths: np.ndarray) -> Spans:
        return windows(np.zeros_like(widths), widths, self.width, self.overlap)


class Truncate(Split):
    """Only the first row of each document."""

    def truncated(self, rows: np.ndarray | None) -> int:
        room = max(self.width - len(self.layout.frame.prefix), 0)
        stretches = (own for own, _ in self.layout.stretches()) if rows is None else [self.layout.documents.sizes[rows]]
        return sum(int(np.maximum(sizes - room, 0).sum()) for sizes in stretches)

    def _windows(self, widths: np.ndarray) -> Spans:
        zeros = np.zeros_like(widths)
        return Spans(zeros, np.minimum(widths, self.width), zeros)
