"""Picks the wanted columns of records, checks their text, and counts and reports the records that are left out."""

import contextlib
import dataclasses
import itertools
import logging
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from hf_multifile.errors import SKIP_REMEDY, BadRecordError, bad_file, printable
from hf_multifile.filters import Filters, Incomparable, is_null, passes
from hf_multifile.options import FileOptions
from hf_multifile.reading import slices

logger = logging.getLogger(__name__)
PAIR_COLUMNS = ("source", "target")
CHAT_COLUMNS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
NO_MASK = "the scored tokens cannot be established"
_BAD_FILTER = "filters cannot be applied"
_NEVER_SKIPPED = (NO_MASK, _BAD_FILTER)  # a cause that starts like this lies in the options, not in the record
_CHAT_REMEDY = "To read conversations, use MultiFileChatDataset (--chat, or chat=True in load_dataset)."
_FILTER_PREFIX = "?"  # in a ColumnSet, it starts the key of a column that a filter tests


@dataclass(frozen=True)
class Problem:
    """Stands in for a record that cannot be used."""

    cause: str
    remedy: str = SKIP_REMEDY


UNDECODABLE = Problem("the text holds undecodable bytes or a lone surrogate", f"{slices.ENCODING_REMEDY} {SKIP_REMEDY}")
TOO_LONG = Problem(slices.TOO_LONG, f"{slices.TOO_LONG_REMEDY} {SKIP_REMEDY}")
NO_CUT = Problem(slices.NO_CUT, f"{slices.NO_CUT_REMEDY} {SKIP_REMEDY}")
NO_CUT_IN_FILE = Problem(slices.NO_CUT.replace("the text", "the file"), NO_CUT.remedy)
Record = Sequence[Any] | Problem  # the values of the wanted columns


class Note(NamedTuple):
    """Holds a fact about a file other than its records. The cache keeps it, so that a warm run reports it too."""

    # "filter column" names in `cause` a column that some record has.
    # "titles" counts lines above a header, "blank" pairs with a blank text, and "filtered" records that did not pass.
    kind: Literal["left out", "bad file", "titles", "blank", "filtered", "filter column"]
    member: str = ""
    cause: str = ""
    remedy: str = ""
    line: int = 0  # 0 for no particular line
    amount: int = 0
    file: int = 0  # the file's index, which the cache fills in


class _FilteredRecord(list):
    """Holds the texts of a record that the filters have tested. It is empty if the record did not pass."""

    filter_columns: Sequence[str] = ()  # the tested columns that the record has


@dataclass
class Records:
    """Holds the usable records of one part, as one list of texts for each column, and counts the others."""

    columns: list[list[Any]]  # a text may be given as an array of its ids
    lines: array = field(default_factory=lambda: array("I"))  # 1-based, from the part's start
    bad: int = 0
    first_bad: tuple[int, str, str] | None = None  # line, cause, remedy; if `bad` is 0, the whole file is bad
    blank: int = 0  # pairs with a blank input or target
    filtered: int = 0
    filter_columns: set[str] = field(default_factory=set)  # the tested columns that some record has

    def add(self, line: int, record: Record, names: Sequence[str]) -> None:
        """Keep a record, or count it as filtered, bad or blank. `names` are its columns, for messages."""
        if isinstance(record, _FilteredRecord):
            self.filter_columns.update(record.filter_columns)
            if not record:
                self.filtered += 1
                return
        if isinstance(record, Problem):
            self.reject(line, record)
        elif len(record) == len(names) == 1 and (ids := as_ids(record[0])) is not None:
            self.lines.extend([line] * bool(len(ids)))
            self.columns[0] += [ids] * bool(len(ids))
        elif problem := _find_problem(record, names):
            self.reject(line, problem)
        elif any(not value or value.isspace() for value in record):
            self.blank += len(record) > 1
        else:
            self.lines.append(line)
            for column, value in zip(self.columns, record, strict=True):
                column.append(value)

    def reject(self, line: int, problem: Problem) -> None:
        """Count a bad record. Remember the first that may never be skipped, or else the first of all."""
        self.bad += 1
        new = (line, problem.cause, problem.remedy)
        old = self.first_bad or new
        self.first_bad = min(old, new, key=lambda bad: (not bad[1].startswith(_NEVER_SKIPPED), bad[0]))

    def remove(self, index: int) -> None:
        del self.lines[index]
        for column in self.columns:
            del column[index]


def pick(parsed: Any, names: Sequence[Any]) -> Record:
    """Return the wanted columns of a str, a dict, a tuple in column order, or a list if they go by position."""
    if isinstance(names[0], ColumnSet):
        return names[0].pick(parsed)
    if isinstance(parsed, str | np.ndarray):
        return (parsed,)
    if not isinstance(parsed, Mapping):
        if isinstance(parsed, list | tuple) and (places := positions(names)):
            return at_positions(parsed, places)
        if isinstance(parsed, tuple):
            return parsed
        return Problem(f"the record is {_short_repr(parsed)}, not an object or a text")
    values = []
    for name in names:
        if (keys := find_column(parsed, name)) is None:
            problem = missing_column(name, parsed)
            return Problem(problem.cause, f"{problem.remedy} {SKIP_REMEDY}")
        value = parsed
        for key in keys:
            value = value[key]
        values.append(value)
    return values


def as_ids(value: Any) -> np.ndarray | None:
    """Return a list or an array of integers as an array, and None for any other value."""
    if isinstance(value, np.ndarray):
        return np.array(value, np.int64) if value.ndim == 1 and value.dtype.kind in "iu" else None
    if type(value) is list and all(kind is int or issubclass(kind, np.integer) for kind in {*map(type, value)}):
        with contextlib.suppress(OverflowError):
            return np.frombuffer(array("q", value), np.int64)
    return None


def positions(columns: Sequence[Any]) -> list[int] | None:
    """Return the columns as positions if all of them are numbers, which flags give as strings."""
    return [int(column) for column in columns] if columns and all(str(c).isdecimal() for c in columns) else None


def at_positions(cells: Sequence[Any], places: Sequence[int]) -> Record:
    if len(cells) <= max(places):
        return Problem(f"it has {len(cells)} column(s), so none at position {max(places)}")
    return [cells[at] for at in places]


def fold(name: Any) -> str:
    """Normalize a column's name, so that case and surrounding spaces do not count."""
    return str(name).strip().casefold()


def find_column(parsed: Any, name: str) -> list[str] | None:
    """Return the keys that lead to a column such as "meta.lang", or None if it is absent or ambiguous."""
    if not isinstance(parsed, Mapping):
        return None
    if name in parsed:
        return [name]
    if keys := [key for key in parsed if fold(key) == fold(name)]:
        return keys if len(keys) == 1 else None
    first, dot, rest = str(name).partition(".")
    outer = find_column(parsed, first) if dot else None
    inner = find_column(parsed[outer[0]], rest) if outer else None
    return outer + inner if outer and inner else None


def missing_column(name: str, parsed: Mapping) -> Problem:
    """Describe a missing column, with the columns that exist and the option that probably helps."""
    remedy = "Name the right one with text_column= (columns= for pairs)."
    if any(all(find_column(parsed, key) for key in layout) for layout in CHAT_COLUMNS):
        remedy += f" {_CHAT_REMEDY}"
    elif lists := [key for key, value in parsed.items() if isinstance(value, list)]:
        key = max(lists, key=lambda key: (any(isinstance(item, dict) for item in parsed[key][:1]), len(parsed[key])))
        remedy += f' If a .json file has its records under a key, pass that, as in field="{key!s:.40}".'
    names = list(itertools.islice(_column_names(parsed), 30))
    return Problem(f'no single column is named "{name}" among {names!r:.600}', remedy)


def first_undecodable(text: str) -> int | None:
    """Return the index of the first lone surrogate, which is what an undecodable byte becomes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def require_filter_columns(filters: Filters | None, seen: set[str]) -> None:
    for column in (condition.column for group in filters or () for condition in group):
        if column not in seen:
            raise ValueError(printable(f'filters names the column "{column}", which no record has. Check its name.'))


def keeps_digits(columns: Sequence[Any]) -> bool:
    """Tell whether the digits of an integer over 64 bits can decide a record: by a template, or by a filter on one."""
    column_set = next(iter(columns), None)
    conditions = itertools.chain(*column_set.filters or ()) if isinstance(column_set, ColumnSet) else ()
    is_long = (isinstance(value, int) and value.bit_length() > 63 for each in conditions for value in each.values)
    return isinstance(column_set, TemplateColumnSet) or any(is_long)


def _find_problem(values: Sequence[Any], names: Sequence[str]) -> Problem | None:
    """Return what is wrong with a record, unless it has one valid text for each name."""
    if len(values) != len(names):
        remedy = f"To take the first two, pass columns=(0, 1). {SKIP_REMEDY}" if len(values) > 2 else SKIP_REMEDY
        return Problem(f"it has {len(values)} column(s), not {len(names)}", remedy)
    for name, value in zip(names, values, strict=True):
        if value is None:
            return Problem(f'"{name}" is null')
        if not isinstance(value, str):
            remedy = f"{_CHAT_REMEDY} {SKIP_REMEDY}" if (name,) in CHAT_COLUMNS else SKIP_REMEDY
            wanted = "text or ids" if len(names) == 1 and isinstance(value, list) else "text"
            return Problem(f'"{name}" is {type(value).__name__} {_short_repr(value)}, not {wanted}', remedy)
        if (at := first_undecodable(value)) is not None:
            return UNDECODABLE if "\udc80" <= value[at] <= "\udcff" else Problem("the text holds a lone surrogate")
    return None


def _short_repr(value: Any) -> str:
    try:
        return repr(value)[:40]
    except RecursionError:
        return "..."


def _column_names(parsed: Mapping, depth: int = 8) -> Iterator[str]:
    for key, value in parsed.items():
        if isinstance(value, Mapping) and depth:
            yield from (f"{key}.{name}" for name in _column_names(value, depth - 1))
        else:
            yield str(key)


@dataclass(frozen=True)
class ColumnSet:
    """Reads several columns together, for conversations, `text_template` and `filters`.

    It stands first among the wanted columns, and gives all texts of a record. Subclasses say how, in `texts`.
    """

    columns: dict[str, Any]  # each column's name in the files, by a key of ours
    required: tuple[tuple[str, ...], ...]  # a record must have all keys of one of these
    filters: Filters | None = None
    known: dict[tuple, dict] = field(default_factory=dict, init=False)  # caches `find_in` by a record's keys

    def __repr__(self) -> str:
        """Return the text that stands in the cache's keys, and so must not change."""
        return repr((self.columns, self.required, [list(map(tuple, group)) for group in self.filters or ()]))

    def __str__(self) -> str:
        return str(self.columns[self.required[0][0]])

    def with_filters(self, filters: Filters) -> "ColumnSet":
        tested = {_FILTER_PREFIX + each.column: each.column for group in filters for each in group}
        return dataclasses.replace(self, columns=self.columns | tested, filters=filters)

    def find_in(self, parsed: Mapping) -> dict[str, Any] | Problem:
        """Return those of `columns` that a record or a header has, or a Problem if it lacks a required one."""
        if (keys := tuple(parsed)) in self.known:
            return self.known[keys]
        if positions(list(self._first_required.values())):
            return self._first_required
        found = {key: name for key, name in self.columns.items() if find_column(parsed, name)}
        if any(found.keys() >= set(required) for required in self.required):
            if len(self.known) < 64 and "." not in str(list(self.columns.values())):  # a dot looks into the values
                self.known[keys] = found
            return found
        lacking = ([self.columns[key] for key in required if key not in found] for required in self.required)
        wanted = ", or ".join(" and ".join(f'"{name}"' for name in names) for names in lacking)
        cause = f"it has no {wanted}, among {list(itertools.islice(_column_names(parsed), 30))!r:.600}"
        return Problem(cause, "Name the right columns, or with field= the key of a .json file's records.")

    def pick(self, parsed: Any) -> Record:
        """Return the texts of a dict, a tuple or a list. If one column is required, a list is that column's value."""
        if isinstance(parsed, Mapping):
            if not isinstance(found := self.find_in(parsed), Problem):
                return self.combine(found, pick(parsed, list(found.values())))
            problem = Problem(found.cause, f"{found.remedy} {SKIP_REMEDY}")
            if not self.filters:
                return problem
            # A record that does not pass the filters need not have the required columns.
            tested = (name for key, name in self.columns.items() if key.startswith(_FILTER_PREFIX))
            names = [name for name in tested if find_column(parsed, name)]
            values: Any = pick(parsed, names) if names else []
            return self._apply_filters(dict(zip(names, values, strict=True)), problem, are_cells=False)
        if isinstance(parsed, list | np.ndarray) and len(self._first_required) == 1:
            return self.combine(self._first_required, [parsed])
        if isinstance(parsed, list | tuple):
            return self.combine(self._first_required, pick(parsed, list(self._first_required.values())))
        return Problem(f"the record is {_short_repr(parsed)}, not an object")

    def combine(self, found: dict[str, Any], values: Record, are_cells: bool = False) -> Record:
        """Turn the values of the columns that `find_in` found into the record's texts. CSV sets `are_cells`."""
        if isinstance(values, Problem):
            return values
        if len(values) != len(found):
            return Problem(f"it has {len(values)} column(s), not {len(found)}")
        by_key = dict(zip(found, values, strict=True))
        if not self.filters:
            return self.texts(by_key)
        tested = {key[1:]: by_key.pop(key) for key in found if key.startswith(_FILTER_PREFIX)}
        return self._apply_filters(tested, by_key, are_cells)

    def texts(self, by_key: dict[str, Any]) -> Record:
        return [by_key[key] for key in self.required[0]]

    def _apply_filters(self, tested: dict[str, Any], by_key: dict[str, Any] | Problem, are_cells: bool) -> Record:
        """Return the texts of `by_key` if the `tested` values pass the filters, and an empty record if they do not."""
        texts: Record = ()
        try:
            if passes(self.filters or [], tested, are_cells):
                texts = by_key if isinstance(by_key, Problem) else self.texts(by_key)
        except Incomparable as error:
            return Problem(f"{_BAD_FILTER}, because {error}", "Compare it with a value of its own kind.")
        if isinstance(texts, Problem):
            return texts
        record = _FilteredRecord(texts)
        record.filter_columns = list(tested)
        return record

    @property
    def _first_required(self) -> dict[str, Any]:
        return {key: self.columns[key] for key in self.required[0]}


@dataclass(frozen=True, repr=False)
class TemplateColumnSet(ColumnSet):
    """Gives one text: the `text_template`, filled with the record's columns."""

    template: tuple[tuple[str, str | None], ...] = ()  # as `parse_template` returns it

    def __repr__(self) -> str:
        return f"{super().__repr__()} {self.template!r}"

    def texts(self, by_key: dict[str, Any]) -> Record:
        for name, value in by_key.items():
            if isinstance(value, list | dict | bytes):
                return Problem(f'"{name}" is {_short_repr(value)}, not text')
            if is_null(value):
                return Problem(f'"{name}" is null')
        return ("".join(text + (str(by_key[name]) if name else "") for text, name in self.template),)


class NoteReporter:
    """Raises for the bad records that stop a job, and warns once of each other topic. `warned` collects the topics."""

    def __init__(self, options: FileOptions, warned: set[str]) -> None:
        self.skips_records = options.on_bad_record == "skip"
        self._warned = warned

    def makes_file_bad(self, cause: str) -> bool:
        """Tell whether a bad record with this cause makes its whole file bad."""
        return not self.skips_records and cause in (UNDECODABLE.cause, NO_CUT_IN_FILE.cause)

    def bad_record(self, name: str, line: int, cause: str, remedy: str) -> None:
        """Raise for a bad record, or warn if it may be skipped."""
        if self.makes_file_bad(cause):
            raise bad_file(name, line, cause, remedy)
        if not self.skips_records or cause.startswith(_NEVER_SKIPPED):
            raise BadRecordError(name, line, cause, remedy)
        self.warn(name, f"Skipping the bad records of {name}. The first is at line {line}: {cause}.")

    def warn_of_left_out(self, names: list[str]) -> None:
        if names:
            self.warn("left out", f"Left out {len(names)} file(s) or folder(s), such as {names[:3]}.")

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(printable(message))
