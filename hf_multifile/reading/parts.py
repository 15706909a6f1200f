"""Parts: stretches of a file of about PART_BYTES, each keyed by its content. Every file format ends in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson

from hf_multifile.errors import BadRecordError
from hf_multifile.hashing import digest
from hf_multifile.options import ReadOptions
from hf_multifile.reading import slicing
from hf_multifile.reading.records import Problem, Records, Values

Numbered = Iterator[tuple[int, Values]]  # each record's line, and its wanted columns
_GATHERED_KEY = "records"


class Input(NamedTuple):
    """What a file format is given: the decompressed bytes of one file or archive member, and what is wanted of them."""

    stream: Any
    name: str
    columns: Sequence[Any]
    options: ReadOptions
    cuts: slicing.Boundary  # where a document may be cut
    only: int | None = None  # the one part that is wanted, of a format that can seek
    direct: bool = False  # whether the stream is the file itself, so that seeking in it is cheap

    def utf8(self) -> "Input":
        return self._replace(stream=slicing.as_utf8(self.stream, self.options.encoding))

    def peek(self) -> tuple[bytes, "Input"]:
        """The first bytes, and the input with them put back."""
        head = self.stream.read(1 << 16)
        return head, self if self.only else self._replace(stream=_Rewound(head, self.stream))


class Part(NamedTuple):
    key: str  # equal keys give equal records
    parse: Callable[[], Records]
    size: int
    line: int  # lines that this reader passed before the part
    lines: int = 0
    name: str = ""  # of the file, or of the archive and the member
    member: str = ""
    is_plain: bool = False  # whether the line ends in its records are line ends of the file
    before: str = ""  # for a part that continues a document: the text before it
    open: bool = False  # whether its document goes on in the next part


class Parser(NamedTuple):
    """A way from a slice of bytes to its records."""

    key: str  # it stands in the cache's keys, so it changes only if the records do
    parse: Callable[..., Records]
    boundary: slicing.Boundary = slicing.LINE


def sliced(source: Input, parser: Parser, *how: Any) -> Iterator[Part]:
    """The parts of a format that is cut before it is parsed, so that a part in the cache is never parsed."""
    for data, _, _, line, lines in slicing.slices(
        source.stream, source.name, parser.boundary, by_line=True, only=source.only
    ):
        yield Part(digest(parser.key, how, data=data), partial(parser.parse, data, *how), len(data), line, lines)


def gathered(numbered: Numbered, name: str, columns: Sequence[str]) -> Iterator[Part]:
    """The parts of a format that has to be parsed from its start."""

    def part(records: Records) -> Part:
        content = orjson.dumps([records.columns, records.lines.tolist()])
        key = digest(_GATHERED_KEY, records.bad, records.first_bad, records.blank, data=content)
        return Part(key, lambda: records, size, base)

    records, size, base = Records([[] for _ in columns]), 0, 0
    for line, values in numbered:
        if size >= slicing.PART_BYTES:
            yield part(records)
            records, size, base = Records([[] for _ in columns]), 0, line - 1
        length = 0 if isinstance(values, Problem) else sum(len(value) for value in values if isinstance(value, str))
        if length > slicing.MAX_RECORD_BYTES:
            raise BadRecordError(name, line, slicing.TOO_LONG, slicing.TOO_LONG_REMEDY)
        records.add(line - base, values, columns)
        size += length + 1
    yield part(records)


class _Rewound:
    """A stream with the bytes that were read from it put back."""

    def __init__(self, head: bytes, stream: Any) -> None:
        self.head, self.stream = head, stream

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        return data + self.stream.read(size - len(data))
