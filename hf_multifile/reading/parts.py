"""Defines what a file format is given and what it yields: an opened file, and its parts.

A part holds about PART_BYTES of a file. It is keyed by its content, so the cache finds it under any file name.
"""

import codecs
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import orjson

from hf_multifile.options import ReadOptions
from hf_multifile.reading import slices
from hf_multifile.reading.records import TOO_LONG, Note, Problem, Record, Records
from hf_multifile.utils import digest

_HEAD_BYTES = 1 << 16

# Input that its encoding cannot decode becomes the byte 0xFF, which is then reported with its line as bad UTF-8.
codecs.register_error("hf_multifile", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


class Part(NamedTuple):
    key: str  # equal keys mean equal records; if it is empty, `with_key` computes it
    parse: Callable[[], Records]  # can be pickled
    size: int
    line: int  # the lines that were read before the part
    lines: int = 0
    member: str = ""  # the file's name inside an archive
    is_whole_file: bool = False  # whether its one record is the whole file, or a fragment of it
    in_tar: bool = False  # if so, it comes in stored order, not in natural order
    before: str = ""  # the text before a part that continues a document
    open: bool = False  # whether its document goes on in the next part


Parts = Iterator[Part | Note]
NumberedRecords = Iterator[tuple[int, Record] | Note]  # each record comes with its line


class OpenedFile(NamedTuple):
    """Holds the decompressed stream of one file or archive member, and what is wanted from it."""

    stream: Any
    name: str
    columns: Sequence[Any]
    options: ReadOptions
    cuts: slices.CutRule  # where a document may be cut
    only: int | None = None  # the one part or row group that is wanted
    is_raw: bool = False  # whether the stream is the stored file itself, in which seeking is cheap

    def as_text(self, convert_cr: bool = True, has_cells: bool = False) -> tuple[bytes, "OpenedFile"]:
        """Return the first bytes of the file as UTF-8, and the file with a stream that reads all of it as UTF-8.

        `convert_cr` turns line ends into LF if all are CR alone, as on old Macs. `has_cells` allows LF inside cells.
        """
        stream = as_utf8(self.stream, self.options.encoding)
        head = stream.read(_HEAD_BYTES)
        sample = head.partition(b"\r")[0] if has_cells and head.count(b"\r") > head.count(b"\n") else head[:-1]
        convert_cr = convert_cr and b"\r" in head and b"\n" not in sample and b"\r\n" not in head
        if convert_cr:
            head = head.replace(b"\r", b"\n")
        rewound = _Rewound(head, stream, convert_cr) if len(head) == _HEAD_BYTES else io.BytesIO(head)
        return head, self._replace(stream=rewound)


def cut_into_parts(
    file: OpenedFile,
    cuts: slices.CutRule,
    parser_name: str,
    parse: Callable[..., Records],
    *arguments: Any,
    tidy: Callable[[bytes], bytes] = bytes,
) -> Iterator[Part]:
    """Yield the parts of a format that can be cut before it is parsed, so that a cached part is never parsed.

    A part's records are `parse(tidy(data), *arguments)`. `parser_name` and `arguments` stand in the cache's keys.
    """
    skip_long = file.options.on_bad_record == "skip"
    for raw in slices.raw_parts(file.stream, file.name, cuts, by_line=True, only=file.only, skip_long=skip_long):
        data = tidy(raw.data)
        key = digest(parser_name, arguments, data=data)
        parse_part = partial(parse, data, *arguments)
        if raw.too_long:
            key = digest(key, TOO_LONG.cause)
            parse_part = partial(_parse_and_reject, parse_part, data.count(b"\n") + 1)
        yield Part(key, parse_part, len(data), raw.line, raw.lines)


def gather_into_parts(numbered: NumberedRecords, columns: Sequence[str], base: int = 0) -> Parts:
    """Yield the parts of a format that has to be parsed from its start. `base` lines stand before the first record."""
    records, size = Records([[] for _ in columns]), 0
    for found in numbered:
        if isinstance(found, Note):
            yield found
            continue
        line, record = found
        if size >= slices.PART_BYTES:
            yield Part("", partial(_identity, records), size, base)
            records, size, base = Records([[] for _ in columns]), 0, line - 1
        length = 0 if isinstance(record, Problem) else sum(map(_size_of, record))
        if length > slices.MAX_RECORD_BYTES:
            record, length = TOO_LONG, 0
        records.add(line - base, record, columns)
        size += length + 1
    yield Part("", partial(_identity, records), size, base)


def with_key(part: Part) -> Part:
    """Key a part by its records, unless it has a key. The job that tokenizes the part does this, not the reader."""
    if part.key:
        return part
    records = part.parse()
    content = orjson.dumps([records.columns, records.lines.tolist()], option=orjson.OPT_SERIALIZE_NUMPY)
    filtering = (records.filtered, sorted(records.filter_columns)) if records.filtered or records.filter_columns else ()
    key = digest("records", records.bad, records.first_bad, records.blank, *filtering, data=content)
    return part._replace(key=key, parse=partial(_identity, records))


def as_utf8(stream: Any, encoding: str) -> Any:
    return stream if encoding == "utf-8" else _Transcoded(stream, encoding)


def _parse_and_reject(parse: Callable[[], Records], line: int) -> Records:
    """Parse a part, and count the record at this line, which was too long to read, as bad."""
    records = parse()
    records.reject(line, TOO_LONG)
    return records


def _size_of(value: Any) -> int:
    """Return the characters of a text, or about those of one that is given as ids."""
    return (
        len(value) if isinstance(value, str) else 4 * len(value) if getattr(value, "ndim", type(value) is list) else 0
    )


def _identity(records: Records) -> Records:
    return records


class _Transcoded:
    """Reads a stream of another encoding as UTF-8."""

    def __init__(self, stream: Any, encoding: str) -> None:
        self.stream, self.pending = stream, bytearray()
        self.decoder = codecs.getincrementaldecoder(encoding)("hf_multifile")

    def read(self, size: int) -> bytes:
        while len(self.pending) < size:
            data = self.stream.read(1 << 20)
            self.pending += self.decoder.decode(data, not data).encode(errors="surrogateescape")
            if not data:
                break
        result = bytes(self.pending[:size])
        del self.pending[:size]
        return result


@dataclass
class _Rewound:
    """Reads `head`, which was already taken from the stream, and then the rest of the stream."""

    head: bytes
    stream: Any
    convert_cr: bool

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        data += self.stream.read(size - len(data))
        return data.replace(b"\r", b"\n") if self.convert_cr else data

    def seek(self, offset: int) -> None:
        self.head = b""
        self.stream.seek(offset)
