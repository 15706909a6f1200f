"""Makes a table of some rows of another: those that the user names, the first ones, or a side of a split by row."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import Stored
from hf_multifile.checks import WrongType
from hf_multifile.data.arrays import ROW_BITS, Recomputable, among, blocks, numbers_in, offsets
from hf_multifile.data.cutting import Cut, lengths_of
from hf_multifile.data.mixing import MixTable, unweighted
from hf_multifile.data.ranges import Filter, Found, Split, as_ranges
from hf_multifile.data.source import Source
from hf_multifile.data.table import Joined, Table
from hf_multifile.utils import digest, permute


class Selection(Table):
    """Serves some rows of a `whole` table."""

    call: str  # that made it, for `repr`
    choice: Any  # what decides the rows, besides the whole

    def __init__(self, whole: Table) -> None:
        if whole.has_phases:
            raise ValueError("Rows cannot be selected from a mix with phases. Split first, and call then() afterwards.")
        self.whole, self.sources, self.names = whole, whole.sources, whole.names

    def in_whole(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return digest(self.whole.key, self.choice)

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return digest(self.whole.fingerprint, self.choice)

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        return self.whole.picks(self.in_whole(rows))

    def origins(self, rows: np.ndarray) -> np.ndarray:
        return self.whole.origins(self.in_whole(rows))

    def describe(self, name: str) -> str:
        return self.whole.describe(name) + self.call


class Indices(Selection):
    """Selects the rows that the user names, in that order."""

    def __init__(self, whole: Table, indices: Iterable[int]) -> None:
        super().__init__(whole)
        self.indices: Any = indices
        if not isinstance(indices, range):  # which takes no room
            self.indices = np.asarray(indices if hasattr(indices, "shape") else list(indices))
            if self.indices.ndim != 1 or (len(self.indices) and self.indices.dtype.kind not in "iu"):
                raise WrongType(f"indices must be row numbers, such as range(100), but is {indices!r:.80}.")
            self.indices = self.indices.astype(np.int64)
        self.call = f".select({len(self.indices):,} rows)"

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        ends = self.indices if isinstance(self.indices, range) else np.sort(self.indices)
        for row in (*ends[:1], *ends[-1:]):
            self.whole.checked(row)
        return len(self.indices)

    @cached_property
    def choice(self) -> Any:  # type: ignore[override]
        given = np.arange(*self._range) if isinstance(self.indices, range) else self.indices
        return "select", digest(data=given.tobytes())

    def in_whole(self, rows: np.ndarray) -> np.ndarray:
        wanted = self._range[0] + rows * self._range[2] if isinstance(self.indices, range) else self.indices[rows]
        return wanted % self.whole.size

    @property
    def _range(self) -> tuple[int, int, int]:
        return self.indices.start, self.indices.stop, self.indices.step


class FirstRows(Selection):
    """Selects the first rows, or all if there are fewer."""

    def __init__(self, whole: Table, count: float) -> None:
        super().__init__(whole)
        self.count, self.choice, self.call = int(count), ("head", count, 0), f"[:{int(count)}]"

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return min(self.count, self.whole.size)

    def in_whole(self, rows: np.ndarray) -> np.ndarray:
        return rows


class _RowsOfSide(Selection):
    """Selects one side of a split by row. All copies of a row land on the same side."""

    def __init__(self, whole: Table, split: Split) -> None:
        super().__init__(whole)
        self.split, self.choice, self.call = split, split[:3], str(split)

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return len(self._rows)

    def in_whole(self, rows: np.ndarray) -> np.ndarray:
        return self._rows[rows]

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.sources[0].documents.store.get(digest("rows", self.key), self._draw, rows=np.int64).arrays["rows"]

    def _draw(self) -> Iterator[dict[str, np.ndarray]]:
        (name, size, seed, _), whole = self.split, self.whole
        origins = None if isinstance(whole, Source) else np.unique(whole.origins(np.arange(whole.size)))
        total = whole.size if origins is None else len(origins)
        count = int(size) if size >= 1 else max(round(size * total), 1)
        if count >= total:
            remedy = self.sources[0].split_remedy
            raise ValueError(f"Holding out {count:,} of {total:,} row(s) leaves none for training. {remedy}")
        is_test = np.zeros(total, bool)
        for block in blocks(count):
            is_test[permute(numbers_in(block), total, "split", seed)] = True
        for rows in map(numbers_in, blocks(whole.size)):
            places = rows if origins is None else origins.searchsorted(whole.origins(rows))
            yield {"rows": rows[is_test[places] == (name == "test")]}


class RowSide(_RowsOfSide):
    """Serves one side of a split by row, from sources whose rows share no context with those of the other side."""

    def __init__(self, whole: Table, split: Split, given_size: float) -> None:
        super().__init__(whole, split)
        self._usage = Usage(_RowsOfSide(whole, split))
        self.sources = [
            _with_rows(source, _Chosen(self._usage, at, 0, True)).changed(
                splits=(*source.splits, split._replace(size=given_size))
            )
            for at, source in enumerate(whole.sources)
        ]

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        return rows if isinstance(self.whole, Source) else self._picks[rows]

    @cached_property
    def _picks(self) -> np.ndarray:
        def compute() -> Iterator[dict[str, np.ndarray]]:
            places = [offsets(times > 0) for times in self._usage.times]
            for rows in map(numbers_in, blocks(self.size)):
                picks = np.empty(len(rows), np.int64)
                for at, own, source_rows in self._usage.table.by_source(rows):
                    picks[own] = (at << ROW_BITS) + places[at][source_rows]
                yield {"picks": picks}

        return self.sources[0].documents.store.get(digest("picks", self.key), compute, picks=np.int64).arrays["picks"]


class Usage(Recomputable):
    """Counts how often a table picks each row of each of its sources."""

    def __init__(self, table: Table) -> None:
        self.table = table

    @cached_property
    def times(self) -> list[np.ndarray]:
        times = [np.zeros(source.size, np.int32) for source in self.table.sources]
        for block in blocks(self.table.size):
            for at, _, rows in self.table.by_source(numbers_in(block)):
                np.add.at(times[at], rows, np.int32(1))
        return times

    @cached_property
    def most(self) -> list[int]:
        store = self.table.sources[0].documents.store
        return store.value(digest("most", self.table.key), lambda: [times.max(initial=0) for times in self.times])


class _Chosen(NamedTuple):
    """Stands for the rows of source `at` that a table picks more than `times` times, in the source's order."""

    usage: Usage
    at: int
    times: int
    isolates: bool = False

    @property
    def key(self) -> tuple:
        return self.usage.table.key, *self[1:]

    def plan(self, source: Source) -> Stored:
        def cut() -> Iterator[Cut]:
            whole, rows = self.usage.table.sources[self.at], np.flatnonzero(self.usage.times[self.at] > self.times)
            return _isolated(whole, rows) if self.isolates else _rows_as_cut(whole, whole.in_blocks(rows))

        return source.stored_plan(cut)


class _InOrder(NamedTuple):
    """Stands for the rows of a table with one source, in the table's order."""

    table: Table

    @property
    def key(self) -> str:
        return self.table.key

    def plan(self, source: Source) -> Stored:
        (whole,), size = self.table.sources, self.table.size
        return source.stored_plan(lambda: _rows_as_cut(whole, whole.in_blocks(self.table.picks(np.arange(size)))))


def as_source(table: Table) -> Source:
    """Return a source with just the rows of a table that has one source, under the same numbers."""
    return table if isinstance(table, Source) else _with_rows(table.sources[0], _InOrder(table))


def layers(table: Table) -> list[tuple[Any, Source]]:
    """Return sources that together have the table's rows, each with its name. A repeated row is in several of them."""
    if isinstance(table, Source) or (isinstance(table, RowSide) and isinstance(table.whole, Source)):
        return [(None, table.sources[0])]
    usage = Usage(table)
    return [
        (name, _with_rows(source, _Chosen(usage, at, times)).changed(is_repeat=times > 0, may_be_empty=times > 0))
        for at, (name, source) in enumerate(zip(table.names, table.sources, strict=True))
        for times in range(usage.most[at])
    ]


def joined_by_name(named: list[tuple[Any, Source]]) -> Table:
    """Return a table of all rows of these sources. If they have names, it is a mix."""
    by_name: dict[Any, list[Any]] = {}
    for name, source in named:
        by_name.setdefault(name, []).append(source)
    parts = {name: own[0] if len(own) == 1 else Joined(own) for name, own in by_name.items()}
    return parts[None] if None in parts else unweighted(parts)


def unselected(table: Table) -> Table:
    """Return a table of the same text whose sources hold nothing else, so that a filter can act on them."""
    if isinstance(table, MixTable):
        return table.with_parts([unselected(table.parts[at]) for at in table.used])
    if isinstance(table, Selection):
        if not (found := layers(table)):
            raise ValueError("The selection is empty.")
        return joined_by_name(found)
    return table


def base_of(table: Table) -> Table:
    """Return the table from which the rows were selected in the first place."""
    return base_of(table.whole) if isinstance(table, Selection) else table


def rows_in_base(table: Table, rows: np.ndarray) -> np.ndarray:
    return rows_in_base(table.whole, table.in_whole(rows)) if isinstance(table, Selection) else rows


def with_tails(test: Table) -> Table:
    """Add the truncated rest of each document to the test side of a split by row, so that evaluation drops nothing."""
    if isinstance(test, MixTable):
        return test.with_parts([with_tails(test.parts[at]) for at in test.used])
    whole = test.whole if isinstance(test, RowSide) else None
    if not isinstance(whole, Source) or getattr(whole.options, "chunking", None) != "truncate":
        return test
    held = Filter(Found(_documents_of_rows, test.sources), 0, True)
    return whole.with_options(chunking="split").filtered(held).changed(splits=test.sources[0].splits)


def _with_rows(source: Source, given: Any) -> Source:
    """Return a source with the given rows. Its last filter leaves what those hold, for whatever cuts them anew."""
    chosen = source.with_options(drop_remainder=False).changed(given=given)
    return chosen.changed(filters=(*source.filters, Filter(Found(_ranges_of_rows, [chosen]), 0, True)))


def _ranges_of_rows(sources: list[Source], origins: np.ndarray) -> Iterator[np.ndarray]:
    for spans in sources[0].row_spans():
        starts, stops = sources[0].documents.positions(spans)
        yield as_ranges(starts[starts < stops], stops[starts < stops])


def _documents_of_rows(sources: list[Source], origins: np.ndarray) -> Iterator[np.ndarray]:
    for table in (sources[0].documents.table.take(spans["document"]) for spans in sources[0].row_spans()):
        yield as_ranges(table["start"], table["start"] + table["width"])


def _rows_as_cut(source: Source, rows: Iterable[np.ndarray]) -> Iterator[Cut]:
    return ((spans, entries["spans"]) for spans, entries in map(source.spans_of, rows))


def lent_tokens(source: Source, rows: np.ndarray | None) -> np.ndarray:
    """Return the ascending positions of the tokens that these rows, or all, have as context. They have no overlap."""
    found = [np.empty(0, np.int64)]
    for spans, _ in map(source.spans_of, source.in_blocks(rows)):
        found.append(source.documents.positions(spans.compress(spans["context"] > 0))[0] - 1)
    return np.sort(np.concatenate(found))


def not_served_by(positions: np.ndarray, source: Source, rows: np.ndarray) -> np.ndarray:
    """Return those of some lent tokens with which none of these rows' spans ends."""
    found = [np.empty(0, np.int64)]
    for spans, _ in map(source.spans_of, source.in_blocks(rows) if len(positions) else ()):
        starts, stops = source.documents.positions(spans)
        found.append(stops[among(stops - 1, positions) & (starts < stops)] - 1)
    return np.setdiff1d(positions, np.concatenate(found))


def _isolated(source: Source, rows: np.ndarray) -> Iterator[Cut]:
    """Yield some ascending rows, changed so that they share no context with the source's other rows."""
    return (_without_overlap if getattr(source.options, "overlap", 0) else _without_lending)(source, rows)


def _without_lending(source: Source, rows: np.ndarray) -> Iterator[Cut]:
    """Move each token that a row lends to a row on the other side into that row, where it is no context any more."""
    ours = lent_tokens(source, rows)
    kept, given_up = not_served_by(ours, source, rows), np.setdiff1d(lent_tokens(source, None), ours)
    for spans, counts in _rows_as_cut(source, source.in_blocks(rows)):
        starts, stops = source.documents.positions(spans)
        spans["stop"] -= among(stops - 1, given_up)
        spans["context"] -= among(starts - 1, kept) & (spans["context"] > 0)
        yield _without_empty_spans(spans, counts)


def _without_overlap(source: Source, rows: np.ndarray) -> Iterator[Cut]:
    """Let no row that follows a gap reach back into the missing rows."""
    previous, floor = -2, 0
    for some in source.in_blocks(rows):
        spans, entries = source.spans_of(some)
        starts, stops = source.documents.positions(spans)
        scored = np.minimum.reduceat(np.where(starts < stops, starts, 1 << 62), offsets(entries["spans"])[:-1])
        floors = np.maximum.accumulate(np.where(np.diff(some, prepend=previous) > 1, scored % (1 << 62), floor))
        lost = (floors.repeat(entries["spans"]) - (starts - spans["context"])).clip(0, spans["context"])
        spans["start"] += lost
        spans["context"] -= lost
        yield _without_empty_spans(spans, entries["spans"])
        previous, floor = some[-1], floors[-1]


def _without_empty_spans(spans: np.ndarray, counts: np.ndarray) -> Cut:
    is_kept = lengths_of(spans) > 0
    return spans.compress(is_kept), np.diff(offsets(is_kept)[offsets(counts)])
