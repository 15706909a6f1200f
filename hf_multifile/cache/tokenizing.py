"""From parts of files to the bytes of one piece."""

import bisect
import itertools
import threading
from typing import Any

import numpy as np

from hf_multifile.cache import pieces
from hf_multifile.cache.schema import PieceMeta, StoredPart
from hf_multifile.errors import BadRecordError
from hf_multifile.reading import slicing
from hf_multifile.reading.parts import Part
from hf_multifile.reading.records import Records
from hf_multifile.tokens import ragged
from hf_multifile.tokens.definition import Definition
from hf_multifile.tokens.encoder import Encoder, NoSafeCut, context_of


class PieceMaker:
    """Tokenizes each side of the records with its tokenizer. It is thread-safe, and pickles without its engines."""

    def __init__(self, sides: list[Definition], prefix: str, workers: int) -> None:
        self.sides, self.prefix, self.workers = sides, prefix, workers
        self.stop = threading.Event()
        calls = threading.Lock()  # the sides may be one tokenizer
        self.encoders = [Encoder(side, workers, calls, self.stop) for side in sides]

    def __reduce__(self) -> tuple:
        return PieceMaker, (self.sides, self.prefix, 1)

    @property
    def label(self) -> str:
        return " to ".join(side.name for side in self.sides)

    def close(self) -> None:
        for encoder in self.encoders:
            encoder.close()

    def make(self, group: list[Part]) -> list[Any]:
        """The buffers of the piece that holds these parts."""
        parsed = [_parse(part) for part in group]
        sizes = [len(records.lines) for records in parsed]
        firsts = [0, *itertools.accumulate(sizes)]
        lines = np.frombuffer(b"".join(records.lines for records in parsed), np.uintc)
        contexts = {at: context_of(part.before) for at, part in zip(firsts, group, strict=False) if part.before}
        sides = []
        for side, encoder in enumerate(self.encoders):
            texts = self._texts(parsed, side)
            try:
                sides.append(encoder.encode(texts, contexts))
            except NoSafeCut as error:
                at, offset = error.args
                part = group[bisect.bisect_right(firsts, at) - 1]
                line = part.line + int(lines[at]) + (texts[at].count("\n", 0, offset) if part.is_plain else 0)
                raise BadRecordError(part.name, line, slicing.NO_CUT, slicing.NO_CUT_REMEDY) from None
        # A text that gives no ids is as blank as one without characters. Sources alone have targets of no ids.
        kept, width = sides[0][1] > 0, len(sides)
        if width == 1:
            ids, counts = sides[0][0], sides[0][1][kept]
        else:
            kept &= (sides[1][1] > 0) | np.repeat([len(records.columns) == 1 for records in parsed], sizes)
            rows = np.flatnonzero(kept)
            ids, counts = ragged.take(ragged.join(sides), np.stack([rows, rows + len(kept)], 1).ravel())
        starts = np.concatenate([[0], np.cumsum(kept)])[firsts].tolist()
        meta = PieceMeta(self.encoders[0].engine.name, {})
        for part, records, (start, stop) in zip(group, parsed, itertools.pairwise(starts), strict=True):
            blank = records.blank + (len(records.lines) - (stop - start) if width > 1 else 0)
            stored = StoredPart(width * start, width * (stop - start), records.bad, records.first_bad, blank)
            meta.parts[part.key] = stored
        eos = self.sides[0].tokenizer.eos_token_id
        return pieces.serialize(ids, counts, np.repeat(lines[kept], width), eos, meta)

    def _texts(self, parsed: list[Records], side: int) -> list[str]:
        columns = [r.columns[side] if side < len(r.columns) else [""] * len(r.lines) for r in parsed]
        texts = columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(columns))
        return [self.prefix + text for text in texts] if self.prefix and side == 0 else texts


def _parse(part: Part) -> Records:
    try:
        return part.parse()
    except BadRecordError as error:
        raise error.moved(part.line) from None
