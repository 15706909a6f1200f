"""`concat`: all documents end to end, cut at equal distances."""

import numpy as np

from hf_multifile.data.chunkings.base import Chunking, Geometry
from hf_multifile.data.layout import Layout
from hf_multifile.data.spans import Span, Spans, borrow


class Concat(Chunking):
    """It keeps no array: a billion rows take no memory."""

    sample_by = "document"
    cuts_anywhere = True

    def __init__(self, layout: Layout, geometry: Geometry) -> None:
        super().__init__(layout, geometry)
        self.length, self.stride = layout.length - self.separator, self.width - self.overlap
        if self.length < self.width:
            self.rows = int(self.length > 0 and not self.drop_remainder)
        else:
            self.rows = (self.length - self.width + (0 if self.drop_remainder else self.stride - 1)) // self.stride + 1
        self.end = min((self.rows - 1) * self.stride + self.width, self.length)
        is_alone = self.lends and self.rows > 1 and self.end - (self.rows - 1) * self.stride == 1
        self._borrower = self.rows - 1 if is_alone else -1
        self.repeated = (self.rows - 1) * self.overlap + (1 if is_alone else 0)
        self.total = self.end + self.repeated

    def row(self, row: int) -> list[Span]:
        start = row * self.stride
        if row == self._borrower:
            return [(start - 1, start + 1, 1)]
        return [(start, min(start + self.width, self.length), self.overlap if row else 0)]

    def take(self, rows: np.ndarray) -> Spans:
        starts = rows * self.stride
        spans = Spans(starts, np.minimum(starts + self.width, self.length), np.minimum(rows, 1) * self.overlap)
        return borrow(spans, rows == self._borrower)

    def lengths(self) -> np.ndarray:
        start, stop, _ = self.row(self.rows - 1)[0]
        full = np.broadcast_to(np.int64(self.width), self.rows)
        return full if stop - start == self.width else np.append(full[1:], stop - start)

    def remainder(self) -> int:
        added = np.zeros(self.length - self.end, bool)
        self.layout.read(self.end, self.length, added)
        return int(np.count_nonzero(~added))
