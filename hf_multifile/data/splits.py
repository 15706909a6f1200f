"""Divides a table into a training side and a test side, and keeps what one source holds out from all others."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hf_multifile.checks import require
from hf_multifile.data import held_out
from hf_multifile.data.content import EQUAL, LaterContent, Likeness, excluding
from hf_multifile.data.documents import Conversations, Pairs
from hf_multifile.data.held_out import LargeGroups
from hf_multifile.data.mixing import MixTable
from hf_multifile.data.ranges import Filter, Found, Split
from hf_multifile.data.selection import FirstRows, RowSide, Selection, joined_by_name, layers, unselected
from hf_multifile.data.source import Source
from hf_multifile.data.table import Joined, Table

Sides = tuple[Table, Table]  # for training, and for the test
HELD_OUT = "equal to what is held out"  # a reason in the report
_RELATED = Likeness(("group", "alias"), ("group", "alias"))


def split(table: Table, size: float, seed: int, by: Any) -> Sides:
    """Return both sides. Only a number of rows or `total_tokens` for several sources, or a selection, tokenizes now."""
    if table.has_phases:
        raise ValueError("A mix with phases cannot be split. Split first, and call then() on the training side.")
    if by in ("document", "prompt"):
        require(0 < size < 1, "test_size", f'a fraction between 0 and 1 with by="{by}"', size)
    is_valid = 0 < size < 1 or (size >= 1 and float(size).is_integer())
    require(is_valid, "test_size", "a fraction between 0 and 1, or a number of rows", size)
    return _Splitter(size, seed, by).sides(table, size)


def without_held_out(tables: list[Table], test: Table, large: LargeGroups | None = None) -> list[Table]:
    """Return the tables without any copy of what `test` holds, and without its prompts and inputs."""
    tables = list(map(unselected, tables))
    sources = [source for table in tables for source in table.sources]
    left = iter(excluding(sources, LaterContent(unselected(test).sources, _RELATED, large), HELD_OUT))
    return [table.with_sources(left) for table in tables]


class _Splitter:
    """Splits each source of a table alone, and then takes the test sides of all out of the training sides."""

    def __init__(self, given_size: float, seed: int, by: Any) -> None:
        self.given_size, self.seed, self.by = given_size, seed, by

    def sides(self, table: Table, size: float) -> Sides:
        if self.by == "row":
            return self._walk(table, size, self._by_row)
        if isinstance(table, Selection) and (mix := _mix_in(table)) and mix.shares:  # it keeps its weights
            table = mix.over(mix.parts, table.count_positions())
        if self.by:
            train, test = self._walk(table, size, self._by_document)
            if len(table.sources) == 1 or not isinstance(table.sources[0].documents, Pairs):
                return train, test  # equal documents have fallen on the same side
            reversed_pairs = LaterContent(test.sources, Likeness(pairs=("alias",)))
            return train.with_sources(iter(excluding(train.sources, reversed_pairs, HELD_OUT))), test
        size = self._as_fraction(table, size) if len(table.sources) > 1 else size
        large = LargeGroups([source.filtered().keeping_all() for source in unselected(table).sources], size)
        train, test = self._walk(table, size, lambda source, own: self._by_content(source, own, large))
        return without_held_out([train], test, large)[0], test

    def _walk(self, table: Table, size: float, of_source: Callable[[Any, float], Sides]) -> Sides:
        if isinstance(table, Selection | Joined) and self.by != "row":
            return self._of_selection(table, size, of_source)
        if not (mix := _mix_in(table)):
            return of_source(table, size)
        fraction, sides = self._as_fraction(table, size), []
        for at, part in enumerate(mix.parts):
            with mix.naming(at):  # a part without a share is split alone, so that it is never read
                sides.append(self._walk(part, fraction, of_source) if at in mix.used else self.sides(part, fraction))
        train_mix, test_mix = (mix.over(list(parts), None) for parts in zip(*sides, strict=True))
        if self.by is None:
            unused = {at: part for at, part in enumerate(train_mix.parts) if at not in mix.used}
            unused = {at: without_held_out([part], test_mix)[0] for at, part in unused.items()}
            train_mix = mix.over([unused.get(at, part) for at, part in enumerate(train_mix.parts)], None)
        if mix.shares and (mix.total_tokens or mix.budget or table is not mix):
            is_stated = self.by is None and table is mix and mix.total_tokens
            total = mix.total_tokens if is_stated and mix.total_tokens else table.count_positions()
            train_mix = mix.over(train_mix.parts, max(round(total * (1 - fraction)), 1))
        if mix.budget:
            train_mix.budget, test_mix.budget = (round(part * mix.budget, 6) for part in (1 - fraction, fraction))
        return train_mix, test_mix

    def _of_selection(self, table: Table, size: float, of_source: Callable[[Any, float], Sides]) -> Sides:
        """Split what a selection has of each source. Its repeats, and a lone row, merely lose what is held out."""
        named, train, test, others = layers(table), list[Any](), list[Any](), list[Any]()
        size = self._as_fraction(table, size) if len(named) > 1 else size
        for name, source in named:
            if source.is_repeat or (source.size == 1 and any(each.size > 1 for _, each in named)):
                others.append((name, source.changed(may_be_empty=True)))
            else:
                for sides, side in zip((train, test), of_source(source, size), strict=True):
                    sides.append((name, side))
        if not test:
            raise ValueError("The selection is empty.")
        held = LaterContent([source for _, source in test], EQUAL)
        train += zip([name for name, _ in others], excluding([each for _, each in others], held, HELD_OUT), strict=True)
        return joined_by_name(train), joined_by_name(test)

    def _as_fraction(self, table: Table, size: float) -> float:
        fraction = size / table.size if size >= 1 else size
        require(fraction < 1, "test_size", "small enough to leave a row for training", size)
        return fraction

    def _by_row(self, table: Table, size: float) -> Sides:
        train, test = (
            RowSide(table, Split(name, size, self.seed, "row"), self.given_size) for name in ("train", "test")
        )
        return train, test

    def _by_content(self, source: Source, size: float, large: LargeGroups) -> Sides:
        whole = source.filtered().keeping_all()
        return self._apart(source, Found(held_out.by_content, [whole], size, self.seed, large), None)

    def _by_document(self, source: Source, size: float) -> Sides:
        is_chat = isinstance(source.documents, Conversations)
        if is_chat and self.by == "prompt" and source.options.train_on != "assistant":
            raise ValueError(
                'by="prompt" takes the ids before the first scored token as the prompt, so it needs '
                f'train_on="assistant", not {source.options.train_on!r}. Use that, or leave out by.'
            )
        by = self.by if is_chat else "document"  # text and pairs go by their first text anyway
        depth = sum(each.by in ("document", "prompt") for each in source.splits)
        return self._apart(
            source, Found(_both_sides_filled, [source.filtered()], Split("", size, self.seed, by), depth), by
        )

    def _apart(self, source: Source, found: Found, by: str | None) -> Sides:
        def side(name: str, whole: Source) -> Source:
            own = Split(name, self.given_size, self.seed, by)
            filtered = whole.filtered(Filter(found, 0, keeps=name == "test"))
            return filtered.changed(splits=(*source.splits, own), calls=f"{source.calls}{own}")

        return side("train", source), side("test", source.keeping_all())


def _both_sides_filled(sources: list[Source], origins: np.ndarray, split: Split, depth: int) -> Iterator[np.ndarray]:
    """Find what `by_document` does, and raise if that is all of the source or nothing of it."""
    test, (source,) = Filter(Found(held_out.by_document, sources, split, depth), 0, True), sources
    total = held = 0
    for spans in source.spans():
        total, held = total + len(spans), held + len(test.apply(source.documents, spans))
    if held in (0, total):
        share = f"{100 * split.size:g}% of {total:,} document(s)"
        raise ValueError(f"Holding out {share} by {split.by} leaves one split empty. {source.split_remedy}")
    yield test.found.of(0)


def _mix_in(table: Table) -> MixTable | None:
    """Return the mix that a table is, or of which it is only the first rows."""
    while isinstance(table, FirstRows):
        table = table.whole
    return table if isinstance(table, MixTable) else None
