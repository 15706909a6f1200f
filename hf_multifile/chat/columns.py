"""Picks the columns of a record that make a conversation, and notes the names of the others."""

import itertools
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from hf_multifile.chat.messages import BESIDE, EMPTY, UNREAD, UNSERVED, BadConversation, is_on, to_json
from hf_multifile.errors import printable
from hf_multifile.reading.reader import RecordShape
from hf_multifile.reading.records import CHAT_COLUMNS, UNDECODABLE, ColumnSet, Problem, Record, as_ids, fold, positions

ID_COLUMNS = ("input_ids", "labels")  # of a conversation that is tokenized already


class _FoundColumns(dict):
    """Holds the wanted columns that a record or a header has, and the names of its other columns."""

    others: tuple[str, ...]


class ChatColumnSet(ColumnSet):
    """Gives one text: a JSON object of the columns that make a conversation, with the names of all other columns.

    Of one that is tokenized already, the text is a JSON list of its ids and its labels.
    """

    def find_in(self, parsed: Mapping) -> dict[str, Any] | Problem:
        if isinstance(wanted := super().find_in(parsed), Problem):
            return wanted
        if any(wanted.keys() >= set(layout) for layout in self.required if layout != ID_COLUMNS):
            wanted = {key: name for key, name in wanted.items() if key not in ID_COLUMNS}  # the text comes first
        found = _FoundColumns(wanted)
        found.others = _other_columns(tuple(parsed), tuple(wanted.values()))
        return found

    def combine(self, found: dict[str, Any], values: Record, are_cells: bool = False) -> Record:
        if isinstance(found, _FoundColumns) and found.others and not isinstance(values, Problem):
            return super().combine(found | {UNREAD: UNREAD}, [*values, found.others], are_cells)
        return super().combine(found, values, are_cells)

    def texts(self, by_key: dict[str, Any]) -> Record:
        if by_key.keys() >= set(ID_COLUMNS):
            ids, labels = (as_ids(by_key[key]) for key in ID_COLUMNS)
            if ids is None or labels is None or len(ids) != len(labels):
                return Problem('"input_ids" and "labels" are not two lists of equally many integers')
            return (to_json([ids.tolist(), labels.tolist()]),)
        for key in sorted(by_key.keys() & UNSERVED.keys()):  # the value may be an image, so only the name goes on
            is_tested = any(fold(each.column) == key for group in self.filters or () for each in group)
            value = by_key.pop(key)
            if value not in EMPTY and not is_tested and not (UNSERVED[key] == "label" and is_on(value)):
                by_key[UNREAD] = (*by_key.get(UNREAD, ()), key)
        try:
            return (to_json(by_key),)
        except BadConversation as error:
            return UNDECODABLE if "surrogate" in str(error) else Problem(str(error))


def conversation_shape(columns: Iterable[Any] | None) -> RecordShape:
    """Return the shape of a conversation: one named column of messages, two of one turn each, or any usual columns."""
    if names := list(columns or ()):
        layouts: tuple[tuple[str, ...], ...] = (("messages",) if len(names) == 1 else ("instruction", "output"),)
        own = dict(zip(layouts[0], names, strict=True))
    else:
        layouts = (*CHAT_COLUMNS, ID_COLUMNS)
        own = {key: key for key in itertools.chain(*layouts, ["input"])}
    beside = {key: key for key in (*BESIDE, *UNSERVED) if key not in map(fold, names)}
    return RecordShape([ChatColumnSet(own | beside, layouts)])


@lru_cache(256)
def _other_columns(keys: tuple[Any, ...], wanted: tuple[Any, ...]) -> tuple[str, ...]:
    if positions(wanted):  # the keys may be the cells of a first row
        return ()
    used = {"", *map(fold, wanted), *(fold(name).partition(".")[0] for name in wanted)}
    return tuple(printable(str(key)) for key in keys if fold(key) not in used)
