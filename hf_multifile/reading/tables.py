"""Readers for the formats that must be read from their start. Each yields (line, the wanted columns)."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_multifile.errors import SKIP_REMEDY, BadRecordError
from hf_multifile.reading import slicing
from hf_multifile.reading.records import Problem, Values, find_column, fold, missing_column, pick

Numbered = Iterator[tuple[int, Values]]
HEADER_LINES = 50  # how far down a header may stand, below titles and empty rows
_BATCH_ROWS = 256
_FOLLOWS = {"[": "v]", ",": "v", "]": ""}  # what may come after each mark of a JSON array; v is a value
_SPACE = re.compile(r"[ \t\r\n]*")
# The csv module would end a record at a lone CR (and Python 3.10's refuses NUL), so they pass it in disguise.
_HIDE, _SHOW = {13: 0xD800, 0: 0xD801}, {0xD800: 13, 0xD801: 0}


def _split_rows(
    lines: Iterable[str], delimiter: str, quoted: bool, spaced: bool = False
) -> Iterator[tuple[int, list[str] | Problem]]:
    if not quoted:
        yield from enumerate((line.split(delimiter) for line in lines), 1)
        return
    csv.field_size_limit(max(csv.field_size_limit(), slicing.MAX_RECORD_BYTES))
    hidden = ((line.translate(_HIDE) if "\r" in line or "\0" in line else line) + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            yield number, [f.translate(_SHOW) if "\ud800" in f or "\ud801" in f else f for f in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error})"
            if reader.line_num > number:  # it took later rows with it, and nobody can count those
                raise BadRecordError("", number, cause, 'Close the quote; double a quote in a field ("").') from error
            yield number, Problem(cause)


def _find_header(
    head: list[str], name: str, columns: Sequence[str], delimiters: Sequence[str], quoted: bool
) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            cells = next(_split_rows([line], delimiter, quoted))[1]
            if isinstance(cells, Problem):
                continue
            if all(fold(column) in map(fold, cells) for column in columns):
                return number, delimiter, cells
            if not widest or len(widest) == 1 < len(cells):
                widest = cells if any(cells) else []
    absent = next((column for column in columns if fold(column) not in map(fold, widest)), columns[0])
    problem = missing_column(absent, dict.fromkeys(widest))
    raise BadRecordError(name, 1, problem.cause, f"{problem.remedy} The file needs a header row.")


def separated(stream: Any, name: str, columns: Sequence[str], delimiter: str | None, quoted: bool) -> Numbered:
    """CSV (`quoted`) and TSV. The header is the first row that names the wanted columns."""
    if quoted and delimiter and len(delimiter) > 1:
        raise ValueError(f"{name}: a CSV delimiter must be one character, but is {delimiter!r}.")
    lines = slicing.lines_of(stream, name)
    head = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(head).strip() and len(head) < HEADER_LINES:
        return
    candidates = [delimiter] if delimiter else ",;\t|" if quoted else "\t"
    skipped, delimiter, header = _find_header(head, name, columns, candidates, quoted)
    places = []
    for column in columns:
        keys = find_column(dict.fromkeys(header), column)
        if keys is None or header.count(keys[0]) > 1:
            raise BadRecordError(name, skipped, f'the header has "{column}" twice', "Rename one of them.")
        places.append(header.index(keys[0]))
    width = max(at for at, cell in enumerate(header) if cell.strip()) + 1
    spaced = width > 1 and all(cell.startswith(" ") for cell in header[1:width])  # as in "id, text"
    try:
        for number, cells in _split_rows(itertools.chain(head[skipped:], lines), delimiter, quoted, spaced):
            if isinstance(cells, Problem):
                yield skipped + number, cells
            elif (width > 1 and cells == header) or not any(map(str.strip, cells)):  # joined files repeat a header
                continue
            elif len(cells) < width or any(map(str.strip, cells[len(header) :])):
                cause = f"split at {delimiter!r}, it has {len(cells)} column(s) where the header has {len(header)}"
                yield skipped + number, Problem(cause, f"If that is not the separator, pass delimiter=. {SKIP_REMEDY}")
            else:
                yield skipped + number, [cells[at] for at in places]
    except BadRecordError as error:
        raise error if error.file else BadRecordError(name, error.line + skipped, error.cause, error.remedy) from None


def json_array(head: bytes, stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    """The elements of a top-level array, parsed one by one, so that the file may be of any size."""
    slicing.check_head(head, name, by_line=False)
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    parse = json.JSONDecoder().raw_decode
    text, at, line, ended, expected = utf8.decode(head), 0, 1, False, "["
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


def _paths(schema: Any, name: str, columns: Sequence[str]) -> list[list[str]]:
    def tree(fields: Any) -> dict:
        return {field.name: tree(field.type) if pa.types.is_struct(field.type) else None for field in fields}

    paths = []
    for column in columns:
        if (path := find_column(tree(schema), column)) is None:
            problem = missing_column(column, tree(schema))
            raise BadRecordError(name, 1, problem.cause, problem.remedy)
        paths.append(path)
    return paths


def _batch_rows(batches: Iterable[Any], paths: list[list[str]]) -> Iterator[Values]:
    for whole in batches:
        for start in range(0, len(whole), _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            arrays = (pc.struct_field(batch[top], inner) if inner else batch[top] for top, *inner in paths)
            yield from zip(*(array.to_pylist() for array in arrays), strict=True)


def parquet(stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    paths = _paths(file.schema_arrow, name, columns)
    batches = file.iter_batches(_BATCH_ROWS, columns=[".".join(path) for path in paths], use_threads=False)
    return enumerate(_batch_rows(batches, paths), 1)


def arrow(stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    """Arrow's file format, and its stream format, which `datasets` writes."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(max(stream.seek(0, 2) - 8, 0))
    if not is_file and stream.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
        raise EOFError("the Arrow stream has no end marker")
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return enumerate(_batch_rows(batches, _paths(reader.schema, name, columns)), 1)


def custom(reader: Callable[..., Iterable[Any]], stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    number = 0
    try:
        for number, record in enumerate(reader(stream, name), 1):
            yield number, pick(record, columns)
    except Exception as error:
        raise BadRecordError(name, number + 1, f"the reader raised {error!r}", "Fix the file or the reader.") from error


def aligned(sources: Iterable[str], targets: Iterable[str], source_name: str, target_name: str) -> Numbered:
    """Line n of one file with line n of the other. Blank lines at the very end of either do not count."""
    counts, unequal = [0, 0], False
    for number, pair in enumerate(itertools.zip_longest(sources, targets), 1):
        counts = [count + (side is not None) for count, side in zip(counts, pair, strict=True)]
        if None not in pair:
            yield number, pair
        else:
            unequal = unequal or any(side and side.strip() for side in pair)
    if unequal:
        raise ValueError(
            f"{source_name} has {counts[0]} lines but {target_name} has {counts[1]}. "
            "Line-aligned files need one target line for each source line."
        )
