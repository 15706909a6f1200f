"""Reads CSV and TSV, whose columns go by the names in a header or by position."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hf_multifile.errors import SKIP_REMEDY, BadRecordError, printable
from hf_multifile.reading import records, slices
from hf_multifile.reading.parts import NumberedRecords, OpenedFile, Parts, gather_into_parts
from hf_multifile.reading.records import ColumnSet, Note, Problem, fold

_HEADER_LINES = 50  # how far down a header may stand, below titles and empty rows
# The csv module ends a record at a lone CR, and on Python 3.10 refuses NUL, so it is given surrogates in their place.
_HIDE, _SHOW = {13: 0xD800, 0: 0xD801}, {0xD800: 13, 0xD801: 0}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_Rows = Iterator[tuple[int, Any]]  # each row's line, and its cells or a Problem


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool = False  # as in "id, text"

    def split(self, line: str) -> list[str]:
        """Return the cells of one line, or no cells if its quotes do not pair up."""
        cells = next(_rows([line], self))[1]
        return [] if isinstance(cells, Problem) else cells


def csv_parts(file: OpenedFile) -> Parts:
    delimiter = file.options.delimiter
    if delimiter and len(delimiter) > 1:
        raise ValueError(f"{printable(file.name)}: a CSV delimiter must be one character, but is {delimiter!r}.")
    usual = "\t,;|" if ".tsv" in file.name.lower().rpartition("/")[2] else ",;\t|"
    return gather_into_parts(_read_records(file, [_Dialect(each, True) for each in delimiter or usual]), file.columns)


def tsv_parts(file: OpenedFile) -> Parts:
    """Split at tabs and take quotes as text, unless the first lines make sense only as CSV."""
    delimiter = file.options.delimiter
    dialects = [_Dialect(delimiter or "\t", False)]
    dialects += [_Dialect(each, True) for each in delimiter or "\t,;|" if len(delimiter or each) == 1]
    return gather_into_parts(_read_records(file, dialects), file.columns)


def _read_records(file: OpenedFile, dialects: list[_Dialect]) -> NumberedRecords:
    """Find the header and the dialect from the first lines, and then yield the records."""
    bom_lines: set[int] = set()
    lines = itertools.chain.from_iterable(_line_blocks(file, bom_lines))
    head = list(itertools.islice(lines, _HEADER_LINES))
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        head[0] = ""
        dialects = [dialect._replace(delimiter=file.options.delimiter or hint[1]) for dialect in dialects]
    if not "".join(head).strip() and len(head) < _HEADER_LINES:
        return
    column_set, in_set = file.columns[0], None
    if isinstance(column_set, ColumnSet):
        in_set = _find_column_set(_possible_headers(head, dialects), column_set, file.name)
        file = file._replace(columns=list(in_set.values()))
    places = records.positions(file.columns)
    found = _find_header(head, file.columns, dialects)
    if places and not (found and _is_header_of_numbers(head, *found, file.columns)):
        dialect = _most_regular_dialect(head, dialects)
        rows = _by_position(_rows(itertools.chain(head, lines), dialect, file.name), places)
    elif found:
        number, dialect = found
        header = dialect.split(head[number - 1])
        yield from _notes_on_titles([dialect.split(line) or [line] for line in head[: number - 1]], header, file.name)
        dialect = _refine_dialect(dialect, header, head[number:])
        below = _rows(itertools.chain(head[number:], lines), dialect, file.name, number)
        rows = _by_name(itertools.chain([(number, header)], below), file, dialect.delimiter, bom_lines)
    else:
        names = _likeliest_header(_possible_headers(head, dialects))
        absent = next((column for column in file.columns if fold(column) not in map(fold, names)), file.columns[0])
        raise _header_error(file.name, records.missing_column(absent, names))
    are_quotes_in_doubt = not dialect.quoted and not file.options.file_format
    for number, record in rows:
        if are_quotes_in_doubt and not isinstance(record, Problem) and any(map(is_quoted, record)):
            remedy = 'If they are no part of the text, pass file_format="csv". Else pass file_format="tsv".'
            raise BadRecordError(file.name, number, "a cell is in quotes, with doubled ones inside", remedy)
        yield number, column_set.combine(in_set, record, are_cells=True) if in_set else record


def _line_blocks(file: OpenedFile, bom_lines: set[int]) -> Iterator[list[str]]:
    """Yield the file's lines in blocks. Add to `bom_lines` the number of each line that started with a BOM."""
    above = 0
    for text in slices.text_blocks(file.as_text(has_cells=True)[1].stream, file.name):
        # On Windows the csv module writes CR CR LF, of which decoding has removed one CR.
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).removesuffix("\n").split("\n")
        if "\ufeff" in text:
            bom_lines.update(number for number, line in enumerate(lines, above + 1) if line.startswith("\ufeff"))
            lines = [line.removeprefix("\ufeff") for line in lines]
        above += len(lines)
        yield lines


def _rows(lines: Iterable[str], dialect: _Dialect, name: str = "", above: int = 0) -> _Rows:
    """Split lines into rows of cells. `above` lines of the file stand before them."""
    if not dialect.quoted:
        yield from enumerate((line.split(dialect.delimiter) for line in lines), above + 1)
        return
    csv.field_size_limit(max(csv.field_size_limit(), slices.MAX_RECORD_BYTES))
    hidden = ((line.translate(_HIDE) if "\r" in line or "\0" in line else line) + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            yield number, [f.translate(_SHOW) if "\ud800" in f or "\ud801" in f else f for f in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error})"
            if above + reader.line_num > number:  # it swallowed an unknown number of rows, so it cannot be skipped
                raise BadRecordError(name, number, cause, 'Close the quote; double a quote in a field ("").') from error
            yield number, Problem(cause)


def _find_header(head: list[str], columns: Sequence[str], dialects: list[_Dialect]) -> tuple[int, _Dialect] | None:
    """Return the number of the first line that names all columns, and the dialect that finds the most cells in it.

    A line with just the column's name is a title if a wider header follows that most lines below it fit.
    """
    first = None
    for number, line in enumerate(head, 1):
        cells = {dialect: dialect.split(line) for dialect in dialects}
        if fitting := [dialect for dialect in cells if {*map(fold, columns)} <= {*map(fold, cells[dialect])}]:
            dialect = max(fitting, key=lambda dialect: len(cells[dialect]))
            fits = [len(dialect.split(each)) == len(cells[dialect]) for each in head[number:] if each.strip()]
            if _width(cells[dialect]) > 1 and (not first or 2 * sum(fits) > len(fits)):
                return number, dialect
            first = first or (number, dialect)
    return first


def _find_column_set(headers: list[list[str]], column_set: ColumnSet, name: str) -> dict[str, Any]:
    """Return the columns of the set that are in the first header with all required ones."""
    for header in headers:
        if not isinstance(found := column_set.find_in(dict.fromkeys(header)), Problem):
            return found
    raise _header_error(name, column_set.find_in(_likeliest_header(headers)))


def _possible_headers(head: list[str], dialects: list[_Dialect]) -> list[list[str]]:
    return [cells for line in head for dialect in dialects if any(cells := dialect.split(line))] or [[]]


def _likeliest_header(headers: list[list[str]]) -> dict[str, None]:
    return dict.fromkeys(next((cells for cells in headers if len(cells) > 1), headers[0]))


def _header_error(name: str, problem: Any) -> BadRecordError:
    return BadRecordError(name, 1, problem.cause, f"{problem.remedy} The file needs a header row.")


def _refine_dialect(dialect: _Dialect, header: list[str], lines: list[str]) -> _Dialect:
    """Turn on quoting if only that gives the lines the header's width. Skip spaces if the header has them too."""

    def fits(dialect: _Dialect) -> bool:
        try:
            rows = [cells for _, cells in _rows(lines, dialect)]
        except BadRecordError:
            return False
        return all(not isinstance(cells, Problem) and (not any(cells) or len(cells) == len(header)) for cells in rows)

    with_quotes = dialect._replace(quoted=True)
    if not dialect.quoted and len(dialect.delimiter) == 1 and not fits(dialect) and fits(with_quotes):
        return with_quotes
    later_cells = header[1 : _width(header)]
    return dialect._replace(spaced=bool(later_cells) and all(cell.startswith(" ") for cell in later_cells))


def _is_header_of_numbers(head: list[str], number: int, dialect: _Dialect, columns: Sequence[Any]) -> bool:
    """Tell whether this line is a header such as pandas' "0,1". Further down or beside text, numbers are data."""
    cells = filter(str.strip, dialect.split(head[number - 1]))
    is_first = not "".join(head[: number - 1]).strip()
    return is_first and (isinstance(columns[0], str) or all(cell.strip().isdecimal() for cell in cells))


def _most_regular_dialect(head: list[str], dialects: list[_Dialect]) -> _Dialect:
    """Return the dialect that splits the most lines into equally many cells."""

    def agreement(dialect: _Dialect) -> int:
        widths = Counter(len(dialect.split(line)) for line in head)
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max(dialects, key=agreement)


def _notes_on_titles(above: list[list[str]], header: list[str], name: str) -> Iterator[Note]:
    """Count the lines above the header. Raise if the last is as wide as the header, which may then be a mere row."""
    if above and any(map(str.strip, above[-1])) and _width(above[-1]) == _width(header):
        cause = f"it looks like a row, yet stands above the header, line {len(above) + 1}"
        raise BadRecordError(name, len(above), cause, "Remove the title, or give the file a header in its first line.")
    if titles := sum(any(map(str.strip, cells)) for cells in above):
        yield Note("titles", amount=titles)


def _width(cells: list[str]) -> int:
    """Count the cells up to the last that is not blank."""
    return max(at for at, cell in enumerate(cells) if cell.strip()) + 1


def is_quoted(cell: str) -> bool:
    """Tell whether a cell is as a CSV writer stores a text that has quotes. Dialogue has single ones inside."""
    inner = cell[1:-1]
    return cell.startswith('"') and cell.endswith('"') and '""' in inner and '"' not in inner.replace('""', "")


def _by_position(rows: _Rows, places: list[int]) -> _Rows:
    for number, cells in rows:
        if isinstance(cells, Problem):
            yield number, cells
        elif any(map(str.strip, cells)):
            yield number, records.at_positions(cells, places)


def _by_name(rows: _Rows, file: OpenedFile, delimiter: str, bom_lines: set[int]) -> _Rows:
    """Pick the wanted cells by the header in the first row. Concatenated files repeat it, perhaps in another order."""
    number, header = next(rows)
    places, width = _places_in(header, file, number), _width(header)
    names = sorted(map(fold, header))
    longest_name = max(map(len, header)) + 8  # a longer cell shows at once that a row is no header
    for number, cells in rows:
        if isinstance(cells, Problem):
            yield number, cells
        elif not any(map(str.strip, cells)):
            continue
        elif (
            (width > 1 or number in bom_lines)
            and len(cells[min(places[0], len(cells) - 1)]) <= longest_name
            and sorted(map(fold, cells)) == names
        ):
            places, width = _places_in(cells, file, number), _width(cells)
        elif len(cells) < width or any(map(str.strip, cells[len(header) :])):
            cause = f"split at {delimiter!r}, it has {len(cells)} column(s) where the header has {len(header)}"
            quotes = 'If cells stand in quotes, pass file_format="csv". ' if '"' in "".join(cells) else ""
            yield number, Problem(cause, f"If that is not the separator, pass delimiter=. {quotes}{SKIP_REMEDY}")
        else:
            yield number, [cells[at] for at in places]


def _places_in(header: list[str], file: OpenedFile, line: int) -> list[int]:
    """Return the index of each wanted column in the header."""
    places = []
    for column in file.columns:
        keys = records.find_column(dict.fromkeys(header), column)
        if keys is None or header.count(keys[0]) > 1:
            raise BadRecordError(file.name, line, f'the header has "{column}" twice', "Rename one of them.")
        places.append(header.index(keys[0]))
    return places
