"""Parsers for the formats that can be sliced before they are parsed: plain text, delimited pairs and JSONL."""

import itertools
import json
from array import array
from collections.abc import Sequence

import numpy as np
import orjson

from hf_multifile.errors import BadRecordError
from hf_multifile.reading.records import UNDECODABLE, Problem, Records, Values, first_undecodable, pick
from hf_multifile.reading.slicing import ENCODING_REMEDY, decode

SIDES = ("source", "target")


def document(data: bytes, name: str, continued: bool) -> Records:
    """A whole file or a fragment of one. A blank file is no document, but a blank fragment is the end of one."""
    try:
        text = decode(data, "strict")
    except UnicodeDecodeError as error:  # never skipped: the record is the whole file
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadRecordError(name, line, "the line holds undecodable bytes", ENCODING_REMEDY) from None
    return Records([[text]], array("I", [1])) if continued or (text and not text.isspace()) else Records([[]])


def lines(data: bytes) -> Records:
    try:  # the usual case needs no Python loop
        rows = decode(data, "strict").split("\n")
    except UnicodeDecodeError:
        return delimited(data, None, 1)
    filled = bytes(map(bool, map(str.strip, rows)))
    numbers = np.flatnonzero(np.frombuffer(filled, bool)).astype(np.uintc) + 1
    return Records([list(itertools.compress(rows, filled))], array("I", numbers.tobytes()))


def paragraphs(data: bytes) -> Records:
    records, number = Records([[]]), 1
    for filled, group in itertools.groupby(decode(data).split("\n"), lambda row: bool(row.strip())):
        rows = list(group)
        if filled:
            bad = next((offset for offset, row in enumerate(rows) if first_undecodable(row) is not None), 0)
            records.add(number + bad, ("\n".join(rows),), ("text",))
        number += len(rows)
    return records


def count_sides(head: bytes, delimiter: str) -> int:
    """2 if at least half of the first hundred lines hold the delimiter, else 1: a file of sources alone."""
    rows = [row for row in decode(head).split("\n") if row.strip()][:100]
    return 2 if 2 * sum(delimiter in row for row in rows) >= len(rows) else 1


def delimited(data: bytes, delimiter: str | None, sides: int) -> Records:
    """Lines of `sides` columns, with no header and no quoting. Without a delimiter the whole line is the source."""
    records = Records([[] for _ in range(sides)])
    for number, row in enumerate(decode(data).split("\n"), 1):
        if row.strip():
            records.add(number, row.split(delimiter) if delimiter else (row,), SIDES[:sides])
    return records


def jsonl(data: bytes, names: Sequence[str]) -> Records:
    records = Records([[] for _ in names])
    for number, row in enumerate(data.split(b"\n"), 1):
        if row and not row.isspace():
            records.add(number, _json_line(row, names), names)
    return records


def _json_line(row: bytes, names: Sequence[str]) -> Values:
    try:
        return pick(orjson.loads(row), names)
    except orjson.JSONDecodeError:
        pass
    try:  # orjson also refuses the NaN that Python writes into metadata
        return pick(json.loads(row.decode("utf-8-sig")), names)
    except UnicodeDecodeError:
        return UNDECODABLE
    except (ValueError, RecursionError) as error:
        return Problem(f"the line is not one JSON value ({str(error).replace('line 1 ', '')})")
