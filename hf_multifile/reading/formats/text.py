"""Plain text: a document for each file, paragraph or line, or a pair on each line."""

import itertools
from array import array
from collections.abc import Iterator
from functools import partial

import numpy as np

from hf_multifile.errors import BadRecordError
from hf_multifile.hashing import digest
from hf_multifile.reading.parts import Input, Parser, Part, sliced
from hf_multifile.reading.records import SIDES, Records, first_undecodable
from hf_multifile.reading.slicing import ENCODING_REMEDY, PARAGRAPH, decode, slices

_DOCUMENT_KEY = "document"


def documents(source: Input) -> Iterator[Part]:
    source, sample_by = source.utf8(), source.options.sample_by
    if sample_by == "document":
        return _fragments(source)
    if sample_by == "paragraph":
        return sliced(source, Parser("paragraphs", _paragraphs, PARAGRAPH))
    return sliced(source, Parser("lines", _lines))


def pairs(source: Input) -> Iterator[Part]:
    head, source = source.utf8().peek()
    delimiter = source.options.delimiter or "\t"
    sides = len(source.columns) or _count_sides(head, delimiter)
    return sliced(source, Parser("delimited", _delimited), None if len(source.columns) == 1 else delimiter, sides)


def _fragments(source: Input) -> Iterator[Part]:
    """The file as one document, in parts that end at safe cuts."""
    for data, before, more, line, lines in slices(
        source.stream, source.name, source.cuts, by_line=False, only=source.only
    ):
        key, parse = digest(_DOCUMENT_KEY, before, data=data), partial(_document, data, source.name, bool(before))
        yield Part(key, parse, len(data), line, lines, before=before.decode(errors="replace"), open=more)


def _document(data: bytes, name: str, continued: bool) -> Records:
    """A whole file or a fragment of one. A blank file is no document, but a blank fragment is the end of one."""
    try:
        text = decode(data, "strict")
    except UnicodeDecodeError as error:  # never skipped: the record is the whole file
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadRecordError(name, line, "the line holds undecodable bytes", ENCODING_REMEDY) from None
    return Records([[text]], array("I", [1])) if continued or (text and not text.isspace()) else Records([[]])


def _lines(data: bytes) -> Records:
    try:  # the usual case needs no Python loop
        rows = decode(data, "strict").split("\n")
    except UnicodeDecodeError:
        return _delimited(data, None, 1)
    filled = bytes(map(bool, map(str.strip, rows)))
    numbers = np.flatnonzero(np.frombuffer(filled, bool)).astype(np.uintc) + 1
    return Records([list(itertools.compress(rows, filled))], array("I", numbers.tobytes()))


def _paragraphs(data: bytes) -> Records:
    records, number = Records([[]]), 1
    for filled, group in itertools.groupby(decode(data).split("\n"), lambda row: bool(row.strip())):
        rows = list(group)
        if filled:
            bad = next((offset for offset, row in enumerate(rows) if first_undecodable(row) is not None), 0)
            records.add(number + bad, ("\n".join(rows),), ("text",))
        number += len(rows)
    return records


def _count_sides(head: bytes, delimiter: str) -> int:
    """2 if at least half of the first hundred lines hold the delimiter, else 1: a file of sources alone."""
    rows = [row for row in decode(head).split("\n") if row.strip()][:100]
    return 2 if 2 * sum(delimiter in row for row in rows) >= len(rows) else 1


def _delimited(data: bytes, delimiter: str | None, sides: int) -> Records:
    """Lines of `sides` columns, with no header and no quoting. Without a delimiter the whole line is the source."""
    records = Records([[] for _ in range(sides)])
    for number, row in enumerate(decode(data).split("\n"), 1):
        if row.strip():
            records.add(number, row.split(delimiter) if delimiter else (row,), SIDES[:sides])
    return records
