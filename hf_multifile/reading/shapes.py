"""Record shapes: which texts of a record are tokenized."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hf_multifile.errors import BadFileError
from hf_multifile.reading.formats import text
from hf_multifile.reading.parts import Findings, Input
from hf_multifile.reading.records import Bundle

_CHAT_LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
_CHAT_EXTRAS = ("tools", "system", "input")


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


def conversation(columns: Iterable[Any] | None) -> RecordShape:
    """Whichever of the usual layouts a record has; or the named column of messages, or those of two turns."""
    names = list(columns or ())
    if len(names) == 1:
        bundle = Bundle({"messages": names[0], "tools": "tools"}, (("messages",),))
    elif names:
        bundle = Bundle({"instruction": names[0], "output": names[1]}, (("instruction", "output"),))
    else:
        bundle = Bundle({key: key for keys in (*_CHAT_LAYOUTS, _CHAT_EXTRAS) for key in keys}, _CHAT_LAYOUTS)
    return RecordShape([bundle], False, _no_conversations)


def _no_conversations(source: Input) -> Findings:
    remedy = 'Leave it out of the pattern, or name its format, as in file_format="jsonl".'
    raise BadFileError(source.name, "is plain text, which holds no conversations", remedy)
