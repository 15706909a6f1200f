"""The rows of `split` and `truncate`, with no array over the documents: a corpus may have a billion lines."""

from collections.abc import Iterator

import numpy as np

from hf_multifile.data import plans
from hf_multifile.data.layout import Layout
from hf_multifile.data.plans import Spans


class Windows:
    """Each document, less `separator` positions at its end, in windows of `width`; without `split`, only the first."""

    def __init__(self, layout: Layout, separator: int, width: int, overlap: int, split: bool) -> None:
        self.layout, self.separator, self.width, self.overlap, self.split = layout, separator, width, overlap, split
        self.rows = self.total = 0
        later, skipped = [np.array([-1])], [np.array([0])]
        for spans in self._by_stretch():
            at = np.flatnonzero(spans.starts)
            later.append(self.rows + at)
            skipped.append(spans.starts[at])
            self.rows, self.total = self.rows + spans.rows, self.total + int(spans.lengths().sum())
        # The rows that are not their document's first, after a sentinel, and where in the document each starts.
        self._later, self._skipped = np.concatenate(later), np.concatenate(skipped)

    @property
    def repeated(self) -> int:
        return (len(self._later) - 1) * self.overlap

    def row(self, row: int) -> list[tuple[int, int, int]]:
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
            starts, stops = np.zeros_like(widths), widths - self.separator
            if self.split:
                yield plans.windows(starts, stops, self.width, self.overlap)
            else:
                yield Spans(starts, np.minimum(stops, self.width), starts)
