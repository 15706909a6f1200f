"""Records: picking their columns, checking their text, and counting those that are left out."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_multifile.errors import SKIP_REMEDY
from hf_multifile.reading.slicing import ENCODING_REMEDY


@dataclass(frozen=True)
class Problem:
    """Stands in for a record that cannot be used."""

    cause: str
    remedy: str = SKIP_REMEDY


SIDES = ("source", "target")
Values = Sequence[Any] | Problem
UNDECODABLE = Problem("the text holds undecodable bytes or a lone surrogate", f"{ENCODING_REMEDY} {SKIP_REMEDY}")


@dataclass
class Records:
    """The usable records of one part of a file, as one list of texts for each column."""

    columns: list[list[str]]
    lines: array = field(default_factory=lambda: array("I"))  # 1-based, from the part's start
    bad: int = 0
    first_bad: tuple[int, str, str] | None = None  # line, cause, remedy
    blank: int = 0  # pairs left out for a blank side

    def add(self, line: int, values: Values, names: Sequence[str]) -> None:
        problem = values if isinstance(values, Problem) else _problem(values, names)
        if problem:
            self.bad += 1
            self.first_bad = self.first_bad or (line, problem.cause, problem.remedy)
        elif not isinstance(values, Problem):
            if any(not value or value.isspace() for value in values):
                self.blank += len(values) > 1
                return
            self.lines.append(line)
            for column, value in zip(self.columns, values, strict=True):
                column.append(value)


def first_undecodable(text: str) -> int | None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def _problem(values: Sequence[Any], names: Sequence[str]) -> Problem | None:
    if len(values) != len(names):
        return Problem(f"it has {len(values)} column(s), not {len(names)}")
    for name, value in zip(names, values, strict=True):
        if value is None:
            return Problem(f'"{name}" is null')
        if not isinstance(value, str):
            return Problem(f'"{name}" is {type(value).__name__} {value!r:.40}, not text')
        if first_undecodable(value) is not None:
            return UNDECODABLE
    return None


def fold(name: Any) -> str:
    return str(name).strip().casefold()


def find_column(record: Any, name: str) -> list[str] | None:
    """The keys that lead to `name`, whatever their case and surrounding spaces; None if absent or ambiguous."""
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return [name]
    if keys := [key for key in record if fold(key) == fold(name)]:
        return keys if len(keys) == 1 else None
    head, dot, rest = name.partition(".")
    outer = find_column(record, head) if dot else None
    inner = find_column(record[outer[0]], rest) if outer else None
    return outer + inner if outer and inner else None


def _column_names(record: Mapping) -> list[str]:
    return [
        name
        for key, value in record.items()
        for name in ([f"{key}.{n}" for n in _column_names(value)] if isinstance(value, Mapping) else [str(key)])
    ]


def missing_column(name: str, found: Mapping) -> Problem:
    cause = f'no single column is named "{name}" among {_column_names(found)[:30]!r:.600}'
    return Problem(cause, "Name the right one with text_column= (columns= for pairs).")


def pick(record: Any, names: Sequence[str]) -> Values:
    """The wanted columns of a record: a str, a tuple in column order, or a dict."""
    if isinstance(record, str):
        return (record,)
    if isinstance(record, tuple):
        return record
    if not isinstance(record, Mapping):
        return Problem(f"the record is {record!r:.40}, not an object or a text")
    values = []
    for name in names:
        if (keys := find_column(record, name)) is None:
            problem = missing_column(name, record)
            return Problem(problem.cause, f"{problem.remedy} {SKIP_REMEDY}")
        value = record
        for key in keys:
            value = value[key]
        values.append(value)
    return values
