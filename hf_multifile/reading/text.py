"""Reads plain text: a document for each file, paragraph or line, or a pair from one line or from two files."""

import codecs
import itertools
import re
from array import array
from collections.abc import Iterable
from functools import partial

import numpy as np
import orjson

from hf_multifile.errors import BadFileError, BadRecordError
from hf_multifile.reading import slices
from hf_multifile.reading.csv import is_quoted
from hf_multifile.reading.files import format_and_codec
from hf_multifile.reading.parts import NumberedRecords, OpenedFile, Part, Parts, cut_into_parts
from hf_multifile.reading.records import PAIR_COLUMNS, Records, at_positions, first_undecodable, positions
from hf_multifile.reading.slices import without_boms
from hf_multifile.utils import digest

_ALL_QUOTED = re.compile(r'"([^\t"]|"")*"(\t"([^\t"]|"")*")+\t*')
_HEADER = re.compile(r"\s*(src|source|input)\s*\t\s*(trg|tgt|target|output)\s*", re.IGNORECASE)
_QUOTES_REMEDY = (
    'If they are no part of the text, pass file_format="csv" and columns=(0, 1). Else pass file_format="text".'
)


def document_parts(file: OpenedFile) -> Parts:
    sample_by = file.options.sample_by
    head, file = file.as_text(convert_cr=sample_by != "document")
    if not file.options.file_format and _starts_with_json_line(head):
        remedy = 'Pass file_format="jsonl", or file_format="text" to train on the braces and keys.'
        raise BadFileError(file.name, "holds JSON lines, but its extension says plain text", remedy)
    if not file.options.file_format and head.startswith((b"WARC/0.", b"WARC/1.")):
        remedy = 'Pass a reader= that extracts its pages, or file_format="text" to train on the headers.'
        raise BadFileError(file.name, "is a web archive, with headers between its pages", remedy)
    if sample_by == "document":
        for raw in slices.raw_parts(file.stream, file.name, file.cuts, by_line=False, only=file.only):
            key = digest("document", raw.before, data=raw.data)
            parse = partial(_parse_document, raw.data, bool(raw.before))
            before = raw.before.decode(errors="replace")
            size = len(raw.data)
            yield Part(key, parse, size, raw.line, raw.lines, is_whole_file=True, before=before, open=raw.has_more)
    elif sample_by == "paragraph":
        yield from cut_into_parts(file, slices.PARAGRAPH, "paragraphs", _parse_paragraphs, tidy=without_boms)
    else:
        yield from cut_into_parts(file, slices.LINE, "lines", _parse_lines, tidy=without_boms)


def pair_parts(file: OpenedFile) -> Parts:
    head, file = file.as_text()
    delimiter, lines = file.options.delimiter or "\t", slices.decode(_tidy(head)).split("\n")
    first = {
        number: line.replace(delimiter, "\t") for number, line in enumerate(lines[:-1] or lines, 1) if line.strip()
    }
    _refuse_header_or_other_delimiter(file, first)
    is_quoted_throughout = len(first) > 1 and all(map(_ALL_QUOTED.fullmatch, first.values()))
    if places := positions(file.columns):
        arguments: tuple = (delimiter, len(places), tuple(places))
    else:
        width = len(file.columns) or _count_columns(head, delimiter)
        arguments = (None if len(file.columns) == 1 else delimiter, width)
    lines_before = 0

    def tidy(data: bytes) -> bytes:
        nonlocal lines_before
        data = _tidy(data) if places else _without_last_delimiters(_tidy(data), delimiter.encode())
        if not file.options.file_format and (is_quoted_throughout or b'""' in data):
            numbered = enumerate(slices.decode(data).split("\n"), lines_before + 1)
            plain = (_unquoted(file.name, *each, delimiter, is_quoted_throughout) for each in numbered)
            text = "\n".join(plain)
            data = text.encode(errors="surrogateescape") if is_quoted_throughout else data
        lines_before += slices.count_lines(data)
        return data

    yield from cut_into_parts(file, slices.LINE, "delimited", _parse_delimited, *arguments, tidy=tidy)


def _refuse_header_or_other_delimiter(file: OpenedFile, first: dict[int, str]) -> None:
    """Raise if a file of pairs starts with a header, or is a table without tabs. `first` has lines by their numbers."""
    number, line = next(iter(first.items()), (0, ""))
    if names := _HEADER.fullmatch(line.replace('"', "")):
        remedy = f'Pass columns=("{names[1]}", "{names[2]}"), with file_format="tsv" unless that is its extension.'
        raise BadRecordError(file.name, number, "the line is a header, and no pair", remedy)
    may_be_table = format_and_codec(file.name)[0] == "tsv" and not (file.columns or file.options.delimiter)
    for other in ";,|" if may_be_table and len(first) > 1 else "":
        if all(other in each and "\t" not in each for each in first.values()):
            remedy = f'If that separates the two texts, pass delimiter="{other}". For inputs alone, pass columns=(0,).'
            raise BadRecordError(file.name, number, f'no line has a tab, and every line has a "{other}"', remedy)


def _without_last_delimiters(data: bytes, delimiter: bytes) -> bytes:
    """Remove the empty cells after each line's target."""
    if not (delimiter + b"\n" in data or delimiter + b"\r\n" in data or data.endswith(delimiter)):
        return data
    mark = re.escape(delimiter)
    return re.sub(rb"(?m)^((?:(?!%b).)*%b(?:(?!%b).)*)(?:%b)+(?=\r?$)" % (mark, mark, mark, mark), rb"\1", data)


def _unquoted(name: str, number: int, line: str, delimiter: str, is_quoted_throughout: bool) -> str:
    """Take the quotes off a line of a file that has them around every cell. Raise for one that is unlike its file."""
    cells = line.split(delimiter)
    if is_quoted_throughout and line.strip():
        if not _ALL_QUOTED.fullmatch("\t".join(cells)):
            raise BadRecordError(name, number, "unlike in the first lines, not every cell is in quotes", _QUOTES_REMEDY)
        return delimiter.join(cell[1:-1].replace('""', '"') for cell in cells)
    if '""' in line and any(map(is_quoted, cells)):
        raise BadRecordError(name, number, "a cell is in quotes, with doubled ones inside", _QUOTES_REMEDY)
    return line


def aligned_pairs(inputs: Iterable[str], targets: Iterable[str], input_name: str, target_name: str) -> NumberedRecords:
    """Pair line n of one file with line n of the other. Raise if they differ in length, but for blank last lines."""
    counts, is_unequal = [0, 0], False
    for number, pair in enumerate(itertools.zip_longest(inputs, targets), 1):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        if None not in pair:
            yield number, pair
        else:
            is_unequal = is_unequal or any(line and line.strip() for line in pair)
    if is_unequal:
        cause = f"has {counts[0]} lines but {target_name} has {counts[1]}"
        raise BadFileError(input_name, cause, "Line-aligned files need one target line for each source line.")


def _starts_with_json_line(head: bytes) -> bool:
    if b"{" not in head[:16]:
        return False
    line, end, _ = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    try:
        return isinstance(orjson.loads(line), dict)
    except orjson.JSONDecodeError:  # the line may be longer than the head
        return not end and line.startswith(b'{"') and len(line) > 60_000


def _count_columns(head: bytes, delimiter: str) -> int:
    """Return 2 if at least half of the first hundred lines hold the delimiter, else 1: the file has no targets."""
    lines = [line for line in slices.decode(head).split("\n") if line.strip()][:100]
    return 2 if 2 * sum(delimiter in line for line in lines) >= len(lines) else 1


def _tidy(data: bytes) -> bytes:
    """Remove the second CR that the csv module writes on Windows, and the BOMs of concatenated files."""
    return without_boms(data.replace(b"\r\r\n", b"\r\n"))


def _parse_document(data: bytes, is_continued: bool) -> Records:
    """Parse a whole file, or a fragment of one. A blank file gives no record, but a later fragment may be blank."""
    try:
        text = slices.decode(data, "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        return Records([[]], first_bad=(line, "the line holds undecodable bytes", slices.ENCODING_REMEDY))
    return Records([[text]], array("I", [1])) if is_continued or (text and not text.isspace()) else Records([[]])


def _parse_lines(data: bytes) -> Records:
    try:  # the usual case needs no Python loop
        lines = slices.decode(data, "strict").split("\n")
    except UnicodeDecodeError:
        return _parse_delimited(data, None, 1)
    has_text = bytes(map(bool, map(str.strip, lines)))
    numbers = np.flatnonzero(np.frombuffer(has_text, bool)).astype(np.uintc) + 1
    return Records([list(itertools.compress(lines, has_text))], array("I", numbers.tobytes()))


def _parse_paragraphs(data: bytes) -> Records:
    records, number = Records([[]]), 1
    for has_text, group in itertools.groupby(slices.decode(data).split("\n"), lambda line: bool(line.strip())):
        lines = list(group)
        if has_text:
            bad = next((offset for offset, line in enumerate(lines) if first_undecodable(line) is not None), 0)
            records.add(number + bad, ("\n".join(lines),), ("text",))
        number += len(lines)
    return records


def _parse_delimited(data: bytes, delimiter: str | None, width: int, places: tuple[int, ...] = ()) -> Records:
    """Parse lines of `width` columns, or take the columns at `places`. There is no header, and quotes are text."""
    records = Records([[] for _ in range(width)])
    for number, line in enumerate(slices.decode(data).split("\n"), 1):
        if line.strip():
            cells = line.split(delimiter) if delimiter else (line,)
            records.add(number, at_positions(cells, places) if places else cells, PAIR_COLUMNS[:width])
    return records
