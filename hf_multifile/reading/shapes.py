"""Record shapes: which texts of a record are tokenized."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hf_multifile.reading.formats import text
from hf_multifile.reading.parts import Findings, Input


class RecordShape(NamedTuple):
    columns: Sequence[Any] | None  # None: the files have no header, and the texts go by position
    is_pair: bool
    plain: Callable[[Input], Findings]  # how to find such records in plain text, which names no column


def document(text_column: str) -> RecordShape:
    """One text."""
    return RecordShape([text_column], False, text.documents)


def pair(columns: Iterable[Any] | None) -> RecordShape:
    """A source and a target, or a source alone."""
    return RecordShape(None if columns is None else list(columns), True, text.pairs)
