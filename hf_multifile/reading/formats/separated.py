"""CSV and TSV with a header."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hf_multifile.errors import SKIP_REMEDY, BadRecordError
from hf_multifile.reading import slicing
from hf_multifile.reading.parts import Input, Numbered, Part, gathered
from hf_multifile.reading.records import Problem, find_column, fold, missing_column

HEADER_LINES = 50  # how far down a header may stand, below titles and empty rows
# The csv module would end a record at a lone CR (and Python 3.10's refuses NUL), so they pass it in disguise.
_HIDE, _SHOW = {13: 0xD800, 0: 0xD801}, {0xD800: 13, 0xD801: 0}


def csv_parts(source: Input) -> Iterator[Part]:
    return _parts(source.utf8(), quoted=True)


def tsv_parts(source: Input) -> Iterator[Part]:
    return _parts(source.utf8(), quoted=False)


def _parts(source: Input, quoted: bool) -> Iterator[Part]:
    records = _records(source.stream, source.name, source.columns, source.options.delimiter, quoted)
    return gathered(records, source.name, source.columns)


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


def _records(stream: Any, name: str, columns: Sequence[str], delimiter: str | None, quoted: bool) -> Numbered:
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
