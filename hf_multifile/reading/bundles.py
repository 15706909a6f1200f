"""Bundles: one wanted column that stands for several. Conversations, `text_template` and `filters` are made of them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from hf_multifile.errors import SKIP_REMEDY
from hf_multifile.filters import Filters, Incomparable, parse_template, passes
from hf_multifile.reading.records import (
    BAD_FILTER,
    UNDECODABLE,
    Judged,
    Problem,
    Values,
    column_names,
    find_column,
    pick,
    positions,
    short,
)

Found = dict[str, Any]  # the columns that a record or a header has, by key
_FILTERED = "?"  # it starts the key of a column that a filter asks for


@dataclass(frozen=True)
class Bundle:
    """Its texts are the columns of its one layout, in order. It stands first among a record shape's columns."""

    columns: Found
    layouts: tuple[tuple[str, ...], ...]  # a record must have all keys of one of these
    filters: Filters | None = None
    known: dict[tuple, Found] = field(default_factory=dict, init=False)  # by a record's keys; looking is slow

    def __repr__(self) -> str:
        """It stands in the cache's keys."""
        return repr((self.columns, self.layouts, [list(map(tuple, group)) for group in self.filters or ()]))

    def __str__(self) -> str:
        return str(self.columns[self.layouts[0][0]])

    def filtered(self, filters: Filters) -> "Bundle":
        asked = {_FILTERED + each.column: each.column for group in filters for each in group}
        return dataclasses.replace(self, columns=self.columns | asked, filters=filters)

    def among(self, record: Mapping) -> Found | Problem:
        if (keys := tuple(record)) in self.known:
            return self.known[keys]
        if positions(list(self._first.values())):
            return self._first
        found = {key: name for key, name in self.columns.items() if find_column(record, name)}
        if any(found.keys() >= set(layout) for layout in self.layouts):
            if len(self.known) < 64 and "." not in str(list(self.columns.values())):  # a dot looks into the values
                self.known[keys] = found
            return found
        lacking = ([self.columns[key] for key in layout if key not in found] for layout in self.layouts)
        wanted = ", or ".join(" and ".join(f'"{name}"' for name in names) for names in lacking)
        cause = f"it has no {wanted}, among {list(itertools.islice(column_names(record), 30))!r:.600}"
        return Problem(cause, "Name the right columns, or with field= the key of a .json file's records.")

    def pick(self, record: Any) -> Values:
        """A bare list is taken for the first layout's only column, if it has just one."""
        if isinstance(record, Mapping):
            if isinstance(found := self.among(record), Problem):
                return self._lacking(record, Problem(found.cause, f"{found.remedy} {SKIP_REMEDY}"))
            return self.finish(found, pick(record, list(found.values())))
        if isinstance(record, list) and len(self._first) == 1:
            return self.finish(self._first, [record])
        if isinstance(record, list | tuple):
            return self.finish(self._first, pick(record, list(self._first.values())))
        return Problem(f"the record is {short(record)}, not an object")

    def finish(self, found: Found, values: Values, are_cells: bool = False) -> Values:
        """From the values of the `found` columns to the record's texts."""
        if isinstance(values, Problem):
            return values
        if len(values) != len(found):
            return Problem(f"it has {len(values)} column(s), not {len(found)}")
        record = dict(zip(found, values, strict=True))
        if not self.filters:
            return self.texts(record)
        asked = {key[1:]: record.pop(key) for key in found if key.startswith(_FILTERED)}
        return self._judged(asked, are_cells, lambda: self.texts(record))

    def _lacking(self, record: Mapping, problem: Problem) -> Values:
        """A record that does not pass the filters need not have the wanted columns."""
        names = [name for key, name in self.columns.items() if key.startswith(_FILTERED) and find_column(record, name)]
        values: Any = pick(record, names) if names else []
        return self._judged(dict(zip(names, values, strict=True)), False, lambda: problem) if self.filters else problem

    def _judged(self, asked: dict[str, Any], are_cells: bool, make_texts: Callable[[], Values]) -> Values:
        try:
            texts = make_texts() if passes(self.filters or [], asked, are_cells) else ()
        except Incomparable as error:
            return Problem(f"{BAD_FILTER}, because {error}", "Compare it with a value of its own kind.")
        if isinstance(texts, Problem):
            return texts
        judged = Judged(texts)
        judged.filter_columns = list(asked)
        return judged

    def texts(self, record: dict[str, Any]) -> Values:
        return [record[key] for key in self.layouts[0]]

    @property
    def _first(self) -> Found:
        return {key: self.columns[key] for key in self.layouts[0]}


class JsonBundle(Bundle):
    """Its one text is a JSON object of the columns that the record has."""

    def texts(self, record: dict[str, Any]) -> Values:
        try:
            return (orjson.dumps(record).decode(),)
        except TypeError as error:
            return UNDECODABLE if "surrogate" in str(error) else Problem(f"it holds what JSON cannot ({error})")


@dataclass(frozen=True, repr=False)
class TemplateBundle(Bundle):
    pieces: tuple[tuple[str, str | None], ...] = ()

    @classmethod
    def of(cls, template: str) -> "TemplateBundle":
        pieces = tuple(parse_template(template))
        names = {name: name for _, name in pieces if name}
        return cls(names, (tuple(names),), pieces=pieces)

    def __repr__(self) -> str:
        return f"{super().__repr__()} {self.pieces!r}"

    def texts(self, record: dict[str, Any]) -> Values:
        for name, value in record.items():
            if value is None or isinstance(value, list | dict | bytes):
                return Problem(f'"{name}" is null' if value is None else f'"{name}" is {short(value)}, not text')
        return ("".join(text + (str(record[name]) if name else "") for text, name in self.pieces),)
