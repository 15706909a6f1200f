"""JSON: a record on each line, or one array of records."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from hf_multifile.errors import BadRecordError
from hf_multifile.reading import slicing
from hf_multifile.reading.parts import Input, Numbered, Parser, Part, gathered, sliced
from hf_multifile.reading.records import UNDECODABLE, Problem, Records, Values, pick

_FOLLOWS = {"[": "v]", ",": "v", "]": ""}  # what may come after each mark of a JSON array; v is a value
_SPACE = re.compile(r"[ \t\r\n]*")


def lines(source: Input) -> Iterator[Part]:
    return _lines(source.utf8())


def array_or_lines(source: Input) -> Iterator[Part]:
    head, source = source.utf8().peek()
    if not head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return _lines(source)
    slicing.check_head(head, source.name, by_line=False)
    return gathered(_array(source.stream, source.name, source.columns), source.name, source.columns)


def _lines(source: Input) -> Iterator[Part]:
    return sliced(source, Parser("jsonl", _parse_lines), tuple(source.columns))


def _parse_lines(data: bytes, names: Sequence[str]) -> Records:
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


def _array(stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    """The elements of a top-level array, parsed one by one, so that the file may be of any size."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    parse = json.JSONDecoder().raw_decode
    text, at, line, ended, expected = utf8.decode(stream.read(1 << 16)), 0, 1, False, "["
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at, stop, mark = start, start + 1, text[start : start + 1]
        if mark in _FOLLOWS and mark in expected:
            expected = _FOLLOWS[mark]
            at = stop
            continue
        failure = (0, "the array breaks off" if not mark else f"{mark!r} is out of place")
        if mark and "v" in expected:
            try:
                record, stop = parse(text, start)
                if stop < len(text) or ended:  # else a number might go on
                    yield line, pick(record, columns)
                    line, at, expected = line + text.count("\n", start, stop), stop, ",]"
                    continue
            except json.JSONDecodeError as error:
                failure = (text.count("\n", start, error.pos), error.msg)
        if ended and not mark and not expected:
            return
        if ended or (mark and "v" not in expected) or len(text) - at > slicing.MAX_RECORD_BYTES:
            cause = f"the JSON is broken ({failure[1]}), or {slicing.TOO_LONG}"
            raise BadRecordError(name, line + failure[0], cause, "Fix the file.")
        more = stream.read(max(1 << 20, len(text) - at))
        text, at, ended = text[at:] + utf8.decode(more, not more), 0, not more
