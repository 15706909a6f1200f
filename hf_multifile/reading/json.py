"""Reads JSON: a record on each line, an array of records, indented records, or a list of records under a key."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from hf_multifile.errors import BadRecordError
from hf_multifile.reading import slices
from hf_multifile.reading.parts import NumberedRecords, OpenedFile, Parts, cut_into_parts, gather_into_parts
from hf_multifile.reading.records import (
    UNDECODABLE,
    ColumnSet,
    Note,
    Problem,
    Record,
    Records,
    fold,
    keeps_digits,
    pick,
)

_SPACE = re.compile(r"[ \t\r\n]*")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # an integer of fewer digits fits into 64 bits
_Scanned = Iterator[tuple[int, Record]]  # each record comes with its line


def loads(data: bytes, is_exact: bool = True) -> Any:
    """Parse one JSON value, if possible with orjson. That refuses Python's NaN, and rounds integers over 64 bits."""
    if not (is_exact and _LONG_NUMBER in data.translate(_DIGITS_TO_ZERO)):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    return json.loads(data.decode("utf-8-sig"))


def jsonl_parts(file: OpenedFile) -> Parts:
    head, file = file.as_text()
    if file.options.field is not None and head.strip():
        remedy = 'Leave out field=, or pass file_format="json" if each line has its records under that key.'
        raise BadRecordError(file.name, 1, "it is JSONL, whose lines are its records, so field= means nothing", remedy)
    if file.only or not _is_indented(head):
        return _line_parts(file)
    if file.only is None:
        return gather_into_parts(_noting_blanks(_scan_records(file, head, None)), file.columns)
    raise BadRecordError(file.name, 1, "its JSON runs over several lines", 'Pass file_format="json".')


def json_parts(file: OpenedFile) -> Parts:
    head, file = file.as_text()
    is_array = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    if is_array or file.options.field is not None or _is_indented(head):
        return gather_into_parts(_noting_blanks(_scan_records(file, head, file.options.field)), file.columns)
    return _line_parts(file)


def _line_parts(file: OpenedFile) -> Parts:
    parser_name = "corrected jsonl" if keeps_digits(file.columns) else "jsonl"  # these are fixed keys of pieces
    return cut_into_parts(file, slices.LINE, parser_name, _parse_lines, tuple(file.columns))


def _is_indented(head: bytes) -> bool:
    """Tell whether the first value runs over several lines. A first line that is merely broken does not count."""
    text = head[:8192].decode("utf-8-sig", errors="replace").lstrip()
    first, _, rest = text.partition("\n")
    if not first.startswith(("{", "[")) or not rest.strip():
        return False
    try:
        return json.JSONDecoder().raw_decode(text)[1] > len(first)
    except json.JSONDecodeError as error:
        return error.lineno > 1 and (first.strip() == "[" or not rest.lstrip("\r\n").startswith("{"))
    except (ValueError, RecursionError):
        return False


def _parse_lines(data: bytes, columns: Sequence[str]) -> Records:
    records = Records([[] for _ in columns])
    for number, line in enumerate(data.split(b"\n"), 1):
        if line and not line.isspace():
            records.add(number, _parse_line(line, columns), columns)
    return records


def _parse_line(line: bytes, columns: Sequence[str]) -> Record:
    try:
        return pick(loads(line, is_exact=isinstance(columns[0], ColumnSet)), columns)
    except UnicodeDecodeError:
        return UNDECODABLE
    except (ValueError, RecursionError) as error:
        return Problem(f"the line is not one JSON value ({str(error).replace('line 1 ', '')})")


def _noting_blanks(numbered: _Scanned) -> NumberedRecords:
    """Pass the records on, and note if some document is blank. The cache cannot number the records after it."""
    has_blank = False
    for line, record in numbered:
        text = record[0] if not isinstance(record, Problem) and len(record) == 1 else None
        has_blank = has_blank or (isinstance(text, str) and not text.strip())
        yield line, record
    if has_blank:
        yield Note("blank")


def _scan_records(file: OpenedFile, head: bytes, field: str | None) -> _Scanned:
    """Yield the elements of the file's array. Without one, yield each value, or the elements under its key `field`."""
    slices.require_text(head, file.name, by_line=False)
    scanner = _Scanner(file.stream, file.name)
    if scanner.peek() == "[":
        if field is not None:
            remedy = f'Leave out field=. For a key inside each record, pass text_column="{field}.text".'
            raise BadRecordError(file.name, scanner.line, "it is a list of records, so field= means nothing", remedy)
        yield from ((scanner.line, pick(scanner.value(), file.columns)) for _ in scanner.items("[", "]"))
        scanner.expect("")
    while scanner.peek():
        if field is None:
            yield scanner.line, pick(scanner.value(), file.columns)
        else:
            yield from _scan_field(scanner, file.columns, field)


def _scan_field(scanner: "_Scanner", columns: Sequence[str], field: str) -> _Scanned:
    """Read one object, and yield the elements of the list that it has under the key `field`."""
    line = scanner.line
    keys, is_found = [], False
    for _ in scanner.items("{", "}"):
        keys.append(scanner.value())
        scanner.expect(":")
        if fold(keys[-1]) == fold(field) and scanner.peek() == "[":
            is_found = True
            yield from ((scanner.line, pick(scanner.value(), columns)) for _ in scanner.items("[", "]"))
        else:
            scanner.value()
    if not is_found:
        cause = f'it has no list under "{field}", among the keys {keys[:30]!r:.600}'
        raise BadRecordError(scanner.name, line, cause, "Name the right key with field=.")


class _Scanner:
    """Parses JSON value by value, so that the file may be of any size."""

    def __init__(self, stream: Any, name: str) -> None:
        self.stream, self.name = stream, name
        self.text, self.ended = "", False
        self.at, self.line = 0, 1  # the position in `text`, and its line in the file
        self._utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._parse = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def expect(self, *allowed: str) -> str:
        if (char := self.peek()) not in allowed:
            raise self._broken(f"{char!r} is out of place" if char else "it breaks off")
        self.at += len(char)
        return char

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once before each item of an array or object. The caller has to read the item."""
        self.expect(opening)
        if self.peek() == closing:
            self.expect(closing)
            return
        while True:
            self.peek()
            yield
            if self.expect(",", closing) == closing:
                return

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, stop = self._parse(self.text, self.at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._move(error.pos)
                    raise self._broken(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._broken(str(error)) from None
            else:
                if stop + 2 < len(self.text) or not self._read_more():  # a number may go on in the unread text
                    self._move(stop)
                    return value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Extend the text. Return False instead if the file has ended, or the current value is over the limit."""
        if self.ended or len(self.text) - self.at > slices.MAX_RECORD_BYTES:
            return False
        more = self.stream.read(max(1 << 20, len(self.text) - self.at))
        self.ended = not more
        self.text, self.at = self.text[self.at :] + self._utf8.decode(more, self.ended), 0
        return True

    def _broken(self, detail: str) -> BadRecordError:
        cause = f"the JSON is broken ({detail}), or {slices.TOO_LONG}"
        return BadRecordError(self.name, self.line, cause, "Fix the file, or pass field= if a key holds the records.")
