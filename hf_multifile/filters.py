"""Parses `filters=` and `text_template=`, and applies filters. Neither can evaluate code or reach an attribute."""

import contextlib
import functools
import json
import numbers
import operator
import re
import string
from array import array
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timezone
from typing import Any, NamedTuple

from hf_multifile.checks import require

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, among: value in among,
    "not in": lambda value, among: value not in among,
}
_FLAG = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|=|(?<=\s)not in\s|(?<=\s)in\s)\s*(.*?)\s*", re.DOTALL)
_SECOND_CONDITION = re.compile(
    r"(\s(and|or)\s|[&|,;])\s*[\w.]+\s*([=!]=|[<>]|(?<=\s)(not )?in \S+,)|\s(and|or)\s+[\w.]+\s*=", re.I
)
_QUOTED = re.compile(r"\"[^\"]*\"|^'[^']*'")
_RULE = f'conditions such as ("score", ">=", 3) or "score>=3", with one of {", ".join(_OPERATORS)}'


class Incomparable(ValueError):
    """Says that a record's value is of another kind than the value that a filter compares it with."""


class _Choices(tuple):
    """Holds the values of "in": in a fixed order for the cache's keys, and as a set, since there may be very many."""

    @functools.cached_property
    def _set(self) -> frozenset:
        return frozenset(self)

    def __contains__(self, value: object) -> bool:
        return value in self._set


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any  # a tuple for "in" and "not in"

    @property
    def values(self) -> tuple:
        return self.value if isinstance(self.value, _Choices) else (self.value,)

    def for_float32(self) -> "Condition":
        """Return the condition for a float32 column. As pyarrow does, round only the values of "in" to that type."""
        if not isinstance(self.value, _Choices):
            return self
        rounded = (array("f", [each])[0] if isinstance(each, float) else each for each in self.value)
        return self._replace(value=_Choices(rounded))

    def holds(self, value: Any, is_cell: bool) -> bool:
        """Tell whether a value meets the condition; a null never does. A CSV cell is parsed to compare with numbers."""
        samples, wanted = self.values[:1], self.value
        if is_cell and samples and isinstance(samples[0], numbers.Number) and value is not None:
            value = _parse_literal(value.strip().lower(), is_cell=True) if value.strip() else None
        if is_null(value) or (is_cell and value == ""):
            return False
        if samples and (isinstance(value, date) or isinstance(samples[0], date)):
            given = list(map(_parsed_time, self.values))
            value, times = (
                _as_time(_parsed_time(value), given[0]),
                [_as_time(each, _parsed_time(value)) for each in given],
            )
            samples = tuple(times[:1])
            wanted = times if isinstance(wanted, _Choices) else times[0]
        try:
            if not samples or _kind(value) is _kind(samples[0]):
                return _OPERATORS[self.operator](value, wanted)
        except TypeError:
            pass
        raise Incomparable(f'"{self.column}" is {type(value).__name__} {value!r:.40}, not like {samples[0]!r:.40}')


Filters = list[list[Condition]]  # a record passes if it meets all conditions of one list


def parse_filters(given: Any) -> Filters:
    given = [given] if isinstance(given, str) or _is_condition(given) else given
    require(isinstance(given, list | tuple), "filters", f"a list of {_RULE}", given)
    groups = [given] if all(isinstance(each, str) or _is_condition(each) for each in given) else given
    require(all(isinstance(group, list | tuple) and group for group in groups), "filters", f"a list of {_RULE}", given)
    return [list(map(_parse_condition, group)) for group in groups]


def passes(filters: Filters, values: Mapping[str, Any], is_cell: bool) -> bool:
    """Tell whether a record passes. Every condition is tested, so that one that cannot be compared always raises."""
    results = [[each.holds(values.get(each.column), is_cell) for each in group] for group in filters]
    return any(map(all, results))


def is_null(value: Any) -> bool:
    """Tell whether a value is missing. pandas writes NaN for that."""
    return value is None or (isinstance(value, numbers.Number | date) and value != value)


def parse_template(template: str) -> list[tuple[str, str | None]]:
    """Split a template into pairs of a literal text and the column after it, which is None at the end."""
    rule = 'a text with column names in braces, such as "{title}: {body}"'
    try:
        segments = list(string.Formatter().parse(template))
    except ValueError:
        segments = []
    is_plain = all(name != "" and not form and not conversion for _, name, form, conversion in segments)
    require(is_plain and any(name for _, name, _, _ in segments), "text_template", rule, template)
    return [(text, name) for text, name, _, _ in segments]


def _is_condition(given: Any) -> bool:
    is_triple = isinstance(given, list | tuple) and len(given) == 3
    return is_triple and isinstance(given[1], str) and given[1] in (*_OPERATORS, "=")


def _parse_condition(given: Any) -> Condition:
    if isinstance(given, str) and (found := _FLAG.fullmatch(given)):
        column, name, value = found[1], found[2].strip(), _parse_literal(found[3])
        if _SECOND_CONDITION.search(_QUOTED.sub("", found[3])):
            raise ValueError(
                f'The filter {given!r} joins several conditions. Give each on its own, as in "lang==en" "score>3", '
                "or put the value in quotes. For alternatives use `in`, or in Python a list of lists."
            )
        if name.endswith("in") and not isinstance(value, list):
            value = [_parse_literal(each.strip()) for each in found[3].strip("[]()").split(",")]
    else:
        require(_is_condition(given) and isinstance(given[0], str), "filters", _RULE, given)
        column, name, value = given
    is_list = isinstance(value, list | tuple | set | frozenset)
    values = sorted(value, key=repr) if is_list else [value]
    fits = is_list == name.endswith("in") and None not in values and len(set(map(_kind, values))) <= 1
    require(fits, f'the filter on "{column}"', 'given a value, or with "in" a list of values of one kind', value)
    return Condition(column, "==" if name == "=" else name, _Choices(values) if is_list else value)


def _parse_literal(text: str, is_cell: bool = False) -> Any:
    """Parse a number, a truth value, a quoted text or a list. Return any other text as it is."""
    for read in (json.loads, float) if is_cell or any(map(str.isdigit, text)) else (json.loads,):  # "nan" is a language
        try:
            return read(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            continue
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == "'" else text


def _parsed_time(value: Any) -> Any:
    """Read the ISO text of a date or a time, as flags and JSON give them. Return anything else as it is."""
    for kind in (date, datetime) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind.fromisoformat(value.strip().replace("Z", "+00:00"))
    return value


def _as_time(value: Any, other: Any) -> Any:
    """Turn a date into its midnight if `other` is a time, as pyarrow does. Beside a time zone, that is UTC's."""
    if type(value) is date and isinstance(other, datetime):
        return datetime.combine(value, time(), other.tzinfo and timezone.utc)
    return value


def _kind(value: Any) -> type:
    if isinstance(value, numbers.Number):
        return numbers.Number
    return str if isinstance(value, str) else date if isinstance(value, date) else type(value)
