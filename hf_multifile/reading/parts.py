"""From a file of any format to parts: stretches of about PART_BYTES, each keyed by its content."""

import codecs
import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import orjson
import xxhash

from hf_multifile.errors import BadRecordError
from hf_multifile.options import FileOptions, require
from hf_multifile.reading import names, opening, slicing, tables, text
from hf_multifile.reading.files import File
from hf_multifile.reading.records import Problem, Records

_HEAD_BYTES = 1 << 16


@dataclass(kw_only=True)
class Reading(FileOptions):
    """The file options, and those that no flag can carry."""

    reader: Callable[..., Iterable[Any]] | None = None
    reader_version: str | int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reader is not None:
            rule = "given with reader=, and changed whenever the reader does"
            require(self.reader_version is not None, "reader_version", rule, None)

    @property
    def any_extension(self) -> bool:
        return bool(self.reader or self.file_format)


class Part(NamedTuple):
    key: str  # equal keys give equal records
    parse: Callable[[], Records]
    size: int
    line: int  # lines that this reader passed before the part
    lines: int = 0
    member: str = ""
    before: str = ""  # for a part that continues a document: the text before it
    open: bool = False  # whether its document goes on in the next part


def digest(*values: Any, data: bytes = b"") -> str:
    hasher = xxhash.xxh3_128(repr(values).encode())
    hasher.update(data)
    return hasher.hexdigest()


class _Rewound:
    """A stream with the bytes that were read from it put back."""

    def __init__(self, head: bytes, stream: Any) -> None:
        self.head, self.stream = head, stream

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        return data + self.stream.read(size - len(data))


@dataclass
class PartReader:
    """Reads documents, or with `pairs` sources and targets, from `columns`."""

    options: Reading
    columns: Sequence[str] | None
    pairs: bool = False

    def settings(self) -> tuple:
        """Everything but the bytes that decides which parts a file gives."""
        options = self.options
        reader = options.reader and (getattr(options.reader, "__qualname__", ""), options.reader_version)
        reading = (options.sample_by, options.delimiter, options.file_format, options.encoding)
        return (*reading, reader, self.columns, self.pairs, slicing.PART_BYTES)

    def _format(self, name: str) -> str:
        kind = self.options.file_format or names.format_and_codec(name)[0]
        return "text" if kind in (None, *names.ARCHIVES) or (kind == "tsv" and not self.columns) else str(kind)

    def is_plain(self, name: str) -> bool:
        """Whether the line ends in this file's records are line ends of the file."""
        return not self.options.reader and self._format(name) == "text"

    def can_seek(self, file: File) -> bool:
        """Whether the parts of this file can be read independently of each other."""
        kind, codec = names.format_and_codec(file.name)
        plain = not codec and kind not in names.ARCHIVES and self.options.encoding == "utf-8"
        return plain and not self.options.reader and self._format(file.name) in ("text", "jsonl")

    def read(
        self, file: File, raw: BinaryIO, cuts: slicing.Boundary, left: list[str], only: int | None = None
    ) -> Iterator[Part]:
        """The parts of a file, or part `only` of one that `can_seek`. Every member gives at least one."""
        with _naming_damage(file.name):
            for member, stream in opening.streams(file, raw, any_extension=self.options.any_extension, left=left):
                for part in self._parts(stream, _label(file, member), cuts, only, direct=stream is raw):
                    yield part._replace(member=member) if member else part

    def read_aligned(self, files: Sequence[File], raws: Sequence[BinaryIO], left: list[str]) -> Iterator[Part]:
        """The parts of a source file and the target file whose lines go with its lines."""

        def lines(stream: BinaryIO, name: str) -> Iterator[str]:
            with _naming_damage(name):
                yield from slicing.lines_of(slicing.as_utf8(stream, self.options.encoding), name)

        def members(file: File, raw: BinaryIO) -> Iterator[tuple[str, Iterator[str]]]:
            with _naming_damage(file.name):
                for member, stream in opening.streams(file, raw, any_extension=True, left=left, ordered=True):
                    yield member, lines(stream, _label(file, member))

        for source, target in itertools.zip_longest(*map(members, files, raws)):
            if source is None or target is None:
                raise ValueError(f"{files[0].label} and {files[1].label} must hold equally many files, but do not.")
            labels = _label(files[0], source[0]), _label(files[1], target[0])
            for part in _gather(tables.aligned(source[1], target[1], *labels), labels[0], labels):
                yield part._replace(member=source[0])

    def _parts(self, stream: Any, name: str, cuts: slicing.Boundary, only: int | None, direct: bool) -> Iterator[Part]:
        options, kind = self.options, self._format(name)
        columns = self.columns or text.SIDES
        if options.reader:
            return _gather(tables.custom(options.reader, stream, name, columns), name, columns)
        if not self.columns and kind != "text":
            raise ValueError(f'{name} has named columns. Say which hold the pair, such as columns=("en", "de").')
        if kind in ("parquet", "arrow"):
            return _gather(_columnar(getattr(tables, kind), stream, name, columns, direct), name, columns)
        stream = slicing.as_utf8(stream, options.encoding)
        if kind in ("csv", "tsv"):
            return _gather(tables.separated(stream, name, columns, options.delimiter, kind == "csv"), name, columns)
        if kind == "json":
            head = stream.read(_HEAD_BYTES)
            if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
                return _gather(tables.json_array(head, stream, name, columns), name, columns)
            stream = _Rewound(head, stream)
        if kind != "text":
            return _sliced(stream, name, slicing.LINE, only, text.jsonl, tuple(columns))
        if self.pairs:
            head, delimiter = stream.read(_HEAD_BYTES), options.delimiter or "\t"
            sides = len(self.columns) if self.columns else text.count_sides(head, delimiter)
            stream, whole = stream if only else _Rewound(head, stream), bool(self.columns) and sides == 1
            return _sliced(stream, name, slicing.LINE, only, text.delimited, None if whole else delimiter, sides)
        if options.sample_by == "document":
            return _document(stream, name, cuts, only)
        if options.sample_by == "paragraph":
            return _sliced(stream, name, slicing.PARAGRAPH, only, text.paragraphs)
        return _sliced(stream, name, slicing.LINE, only, text.lines)


def _label(file: File, member: str) -> str:
    return f"{file.name}::{member}" if member else file.name


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except opening.DAMAGE as error:
        raise OSError(f"{name} cannot be read to its end ({error}). Fetch it again, or leave it out.") from error


def _sliced(
    stream: Any, name: str, boundary: slicing.Boundary, only: int | None, parse: Callable[..., Records], *how: Any
) -> Iterator[Part]:
    for data, _, _, line, lines in slicing.slices(stream, name, boundary, by_line=True, only=only):
        yield Part(digest(parse.__name__, how, data=data), partial(parse, data, *how), len(data), line, lines)


def _document(stream: Any, name: str, cuts: slicing.Boundary, only: int | None) -> Iterator[Part]:
    for data, before, more, line, lines in slicing.slices(stream, name, cuts, by_line=False, only=only):
        key, parse = digest("document", before, data=data), partial(text.document, data, name, bool(before))
        yield Part(key, parse, len(data), line, lines, before=before.decode(errors="replace"), open=more)


def _columnar(read: Callable[..., Any], stream: Any, name: str, columns: Sequence[str], direct: bool) -> Iterator[Any]:
    if direct:
        yield from read(stream, name, columns)
        return
    with tempfile.TemporaryFile() as copy:  # these formats seek backwards, which would decompress everything again
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield from read(copy, name, columns)


def _gather(numbered: tables.Numbered, name: str, columns: Sequence[str]) -> Iterator[Part]:
    def part(records: Records) -> Part:
        key = digest("records", records.bad, records.first_bad, records.blank, data=_content(records))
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


def _content(records: Records) -> bytes:
    return orjson.dumps([records.columns, records.lines.tolist()])
