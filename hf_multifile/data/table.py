"""Defines the table that computes a dataset's rows. A dataset is a thin shell around one.

Every table is some sources, and a *pick* for each row, which names a source and one of its rows. So a selection or a
mix only computes picks, and all that reads rows is written once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_multifile.cache.corpus import Corpus
from hf_multifile.data.arrays import ROW_BITS, ROW_MASK, Recomputable, blocks, grouped, joined, numbers_in, offsets
from hf_multifile.data.collators import Columns, Items, RowKind
from hf_multifile.data.lines import Portion
from hf_multifile.utils import digest

if TYPE_CHECKING:
    from hf_multifile.data.source import Source


class Table(Recomputable):
    """Computes rows by number. Making a table reads nothing, and asking for its size tokenizes what the cache lacks."""

    sources: list[Source]
    names: list[Any]  # of the part of a mix that each source belongs to, or None outside a mix
    size: int
    key: str  # it decides the rows, and names what is stored of them
    fingerprint: str  # it changes when the rows do, and is the same on any machine
    has_phases = False

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        """Return the picks of these rows, given as int64. Only a weighted mix has others in later epochs."""
        raise NotImplementedError

    def describe(self, name: str) -> str:
        """Return the `repr` of a dataset of class `name`, without tokenizing."""
        return f"{name}({self.size:,} rows)"

    def with_sources(self, sources: Iterator[Source]) -> Table:
        """Return this table with the next of `sources` in place of each of its own. A selection has no such form."""
        raise NotImplementedError

    def for_evaluation(self) -> Table:
        """Return a table that keeps the last partial row, and drops no pair or conversation for its length."""
        return self

    def origins(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for each row that is equal for copies of one row. A split by row goes by their order."""
        return rows

    def phase_rows(self) -> list[range]:
        return [range(self.size)]

    def phase_fingerprints(self) -> list[str]:
        """Return, for each phase, the fingerprint that the table would have if that phase were its last."""
        return [self.fingerprint]

    @property
    def kind(self) -> RowKind:
        return self.sources[0].row_kind

    @property
    def longest(self) -> int:
        """Return the limit of a row's length."""
        return max(max(source.limits) for source in self.sources)

    @property
    def corpora(self) -> list[Corpus]:
        return list({id(source.documents.corpus): source.documents.corpus for source in self.sources}.values())

    @property
    def is_complete(self) -> bool:
        """Tell whether all is tokenized."""
        return all(corpus.complete for corpus in self.corpora)

    def checked(self, row: int) -> int:
        """Return the row's number counted from the start, or raise IndexError."""
        size = self.size
        if not -size <= row < size:
            raise IndexError(f"Row {row} is out of range for a dataset of {size:,} rows.")
        return row % size

    def by_source(self, rows: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray]]:
        """Yield the number of each source of these rows, an index of its places among them, and its own rows."""
        picks = self.picks(rows)
        return ((at, places, picks[places] & ROW_MASK) for at, places in grouped(picks >> ROW_BITS))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(rows), np.int64)
        for at, places, own in self.by_source(rows):
            lengths[places] = self.sources[at].lengths(own)
        return lengths

    def all_lengths(self) -> np.ndarray:
        """Return the length of every row, in a narrow type."""
        parts = (self.lengths(numbers_in(block)) for block in blocks(self.size))
        is_bounded = not any(source.shell for source in self.sources)
        return joined(parts, self.size, self.longest if is_bounded else 1 << 30)

    def count_positions(self, rows: range | None = None) -> int:
        """Sum the lengths of these rows, or of all."""
        first, size = (0, self.size) if rows is None else (rows.start, len(rows))
        return sum(int(self.lengths(first + numbers_in(block)).sum()) for block in blocks(size))

    def items(self, rows: np.ndarray, through_shells: bool = True) -> Items:
        """Read rows as dicts of tensors. Those of a dataset with a `__getitem__` of the user's pass through that."""
        items: Items = [None] * len(rows)
        for at, places, own in self.by_source(rows):
            source = self.sources[at]
            read = source.shell.items(source, own) if source.shell and through_shells else source.read(own).as_items()
            if isinstance(places, slice):
                return read
            for place, item in zip(places.tolist(), read, strict=True):
                items[place] = item
        return items

    def read(self, rows: np.ndarray) -> Columns:
        """Read rows end to end, as the cache has them."""
        parts = [(places, self.sources[at].read(own)) for at, places, own in self.by_source(rows)]
        if len(parts) == 1:
            return parts[0][1]
        columns = Columns()
        for key in parts[0][1]:
            pieces: list[Any] = [None] * len(rows)
            for places, read in parts:
                (values, sizes), start = read[key], 0
                for place, size in zip(places.tolist(), sizes, strict=True):
                    pieces[place] = values[start : (start := start + size)]
            columns[key] = np.concatenate(pieces), list(map(len, pieces))
        return columns

    def portions(self, row: int) -> list[Portion]:
        """Return the part of each document that the row holds, in the row's order."""
        at, own = divmod(self.picks(np.array([row])).item(), 1 << ROW_BITS)
        return [portion._replace(source=self.names[at]) for portion in self.sources[at].portions(own)]


class Picked(Table):
    """Serves the given picks."""

    def __init__(self, sources: list[Source], names: list[Any], picks: np.ndarray) -> None:
        self.sources, self.names, self._picks, self.size = sources, names, picks, len(picks)

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        return self._picks[rows]


class Joined(Table):
    """Serves the rows of several tables, one after the other."""

    def __init__(self, parts: list[Table]) -> None:
        self.parts = parts
        self.sources = [source for part in parts for source in part.sources]
        self.names = [name for part in parts for name in part.names]

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return int(self._starts[-1])

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return digest([part.key for part in self.parts])

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return digest([part.fingerprint for part in self.parts])

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        picks, firsts = np.empty(len(rows), np.int64), offsets([len(part.sources) for part in self.parts])
        for at, places in grouped(self._starts.searchsorted(rows, "right") - 1):
            picks[places] = self.parts[at].picks(rows[places] - self._starts[at], epoch) + (firsts[at] << ROW_BITS)
        return picks

    def describe(self, name: str) -> str:
        return " + ".join(part.describe(name) for part in self.parts)

    def with_sources(self, sources: Iterator[Source]) -> Table:
        return Joined([part.with_sources(sources) for part in self.parts])

    @cached_property
    def _starts(self) -> np.ndarray:
        return offsets([part.size for part in self.parts])
