"""Reads Parquet files, Arrow files and a `datasets.Dataset`: only the wanted columns, about one part at a time.

Plain text stays in Arrow's arrays until a part is parsed, so that the reader of a file does no work for each row.
"""

import contextlib
import io
import itertools
import math
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_multifile.errors import BadRecordError
from hf_multifile.reading import json, slices
from hf_multifile.reading.parts import OpenedFile, Part, Parts, gather_into_parts
from hf_multifile.reading.records import (
    ColumnSet,
    Problem,
    Record,
    Records,
    find_column,
    fold,
    missing_column,
    pick,
    positions,
)

_BLOCK_ROWS, _BLOCK_BYTES = 256, 8 << 20
_NOT_UTF8 = Problem("a value is not valid UTF-8")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _Wanted(NamedTuple):
    paths: list[list[str]]  # for each wanted column, the field names that lead to it
    combine: Callable[[Record], Record] | None  # turns a row's values into its texts, unless they are those already


_Block = tuple[Any, _Wanted]  # one of Arrow's record batches, and the columns to take from it


def parquet_parts(file: OpenedFile) -> Parts:
    with _seekable_stream(file) as stream:
        parquet = pq.ParquetFile(stream)
        wanted = _find_columns(parquet.schema_arrow, file.name, file.columns)
        before = sum(parquet.metadata.row_group(at).num_rows for at in range(file.only or 0))
        yield from _parts(_parquet_blocks(stream, parquet.metadata, wanted, file.only), file.columns, before)


def arrow_parts(file: OpenedFile) -> Parts:
    with _seekable_stream(file) as stream:
        yield from _parts(_arrow_blocks(stream, file.name, file.columns), file.columns)


def dataset_parts(dataset: Any, name: str, columns: Sequence[Any]) -> Parts:
    wanted = _find_columns(dataset.features.arrow_schema, name, columns)
    tables = dataset.with_format("arrow").select_columns(list({path[0] for path in wanted.paths})).iter(_BLOCK_ROWS)
    return _parts(((batch, wanted) for table in tables for batch in table.combine_chunks().to_batches()), columns)


def count_row_groups(stream: Any) -> int:
    return pq.read_metadata(stream).num_row_groups


@contextlib.contextmanager
def _seekable_stream(file: OpenedFile) -> Iterator[Any]:
    """Copy a compressed file or a member to disk. These formats seek backwards, which would decompress it again."""
    if file.is_raw:
        yield file.stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file.stream, copy)
        copy.seek(0)
        yield copy


def _find_columns(schema: Any, name: str, columns: Sequence[Any]) -> _Wanted:
    """Find the wanted columns in a file's schema, or raise for one that is missing."""

    def as_tree(fields: Any) -> dict:
        return {field.name: as_tree(field.type) if pa.types.is_struct(field.type) else field.type for field in fields}

    tree = as_tree(schema)
    if isinstance(columns[0], ColumnSet) and columns[0].filters:
        filters = [
            [each.for_float32() if pick(tree, [each.column]) == [pa.float32()] else each for each in group]
            for group in columns[0].filters
        ]
        columns = [columns[0].with_filters(filters), *columns[1:]]
    if with_json := _find_columns_with_json(schema, tree, columns):
        return with_json
    combine = None
    if isinstance(column_set := columns[0], ColumnSet):
        if isinstance(found := column_set.find_in(tree), Problem):
            raise BadRecordError(name, 1, found.cause, found.remedy)
        columns, combine = list(found.values()), partial(column_set.combine, found)
    places = positions(columns)
    if places and max(places) < len(schema) and not all(find_column(tree, column) for column in columns):
        columns = [schema.names[at] for at in places]
    paths = []
    for column in columns:
        if (path := find_column(tree, column)) is None or schema.names.count(path[0]) > 1:
            problem = missing_column(column, tree)
            raise BadRecordError(name, 1, problem.cause, problem.remedy)
        paths.append(path)
    return _Wanted(paths, combine)


def _find_columns_with_json(schema: Any, tree: dict, columns: Sequence[Any]) -> _Wanted | None:
    """If wanted values lie in JSON, as with datasets' `Json` feature, have each row read as a JSON record is."""
    if isinstance(columns[0], ColumnSet):
        found = columns[0].find_in(tree)
        names = [*columns[0].columns.values(), *(() if isinstance(found, Problem) else found.values())]
    elif all(find_column(tree, column) for column in columns):
        return None  # a column of JSON may itself be the text
    else:
        names = list(columns)
    outermost = {fold(each) for name in names for each in (name, str(name).partition(".")[0])}
    places = {field.name: _json_places(field) for field in schema if fold(field.name) in outermost}

    def combine(values: Any) -> Record:
        record = dict.fromkeys(tree) | dict(zip(places, values, strict=True))
        try:
            return pick(_with_json_parsed(record, places), columns)
        except (ValueError, RecursionError) as error:
            return Problem(f"a column of JSON holds something else ({error})")

    return _Wanted([[name] for name in places], combine) if any(places.values()) else None


def _json_places(field: Any) -> Any:
    """Return True if a field or its list's items are JSON, the places by name for a struct, or else a false value."""
    unknown_type = (field.metadata or {}).get(b"ARROW:extension:name")  # as pyarrow before version 19 sees it
    if getattr(field.type, "extension_name", None) == "arrow.json" or unknown_type == b"arrow.json":
        return True
    if pa.types.is_struct(field.type):
        return {inner.name: places for inner in field.type if (places := _json_places(inner))}
    return hasattr(field.type, "value_field") and _json_places(field.type.value_field)


def _with_json_parsed(value: Any, places: Any) -> Any:
    if value is None or not places:
        return value
    if isinstance(value, dict):
        return {key: _with_json_parsed(item, places.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_parsed(item, places) for item in value]
    return json.loads(value.encode() if isinstance(value, str) else value)


def _parquet_blocks(stream: Any, metadata: Any, wanted: _Wanted, only: int | None) -> Iterator[_Block]:
    """Read all row groups, or row group `only`. Raise if they have fewer or more rows than the footer says."""
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    if not only:
        chunks = [group.column(at) for group in groups[-1:] for at in range(group.num_columns)]
        ends = ((each.dictionary_page_offset or each.data_page_offset) + each.total_compressed_size for each in chunks)
        _refuse_concatenated(stream, max(ends, default=0) + metadata.serialized_size + 8, b"PAR1PAR1")
    rows, indices = 0, range(len(groups)) if only is None else [only]
    stream = _ReadingNeighbours(stream, [chunk for index in indices for chunk in _chunks_of(groups[index], wanted)])
    for index in indices:
        for batch in _read_row_group(stream, metadata, index, wanted):
            rows += len(batch)
            yield batch, wanted
    if rows != (expected := (metadata if only is None else groups[only]).num_rows):
        raise EOFError(f"it gives {rows:,} rows, but says that it has {expected:,}")


def _chunks_of(group: Any, wanted: _Wanted) -> Iterator[tuple[int, int]]:
    """Yield where each wanted column of a row group starts and stops in the file."""
    names = tuple(".".join(path) + "." for path in wanted.paths)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(names):
            yield (start := chunk.dictionary_page_offset or chunk.data_page_offset), start + chunk.total_compressed_size


class _ReadingNeighbours(io.RawIOBase):
    """Reads neighbouring chunks of a file in one go, since each read of a remote file is a request.

    What lies between two chunks is read with them if it is smaller than the second, so at most half is read in vain.
    """

    def __init__(self, stream: Any, chunks: list[tuple[int, int]]) -> None:
        self._stream, self._position, self._held = stream, 0, (0, b"")
        self._blocks: list[tuple[int, int]] = []
        for start, stop in sorted(chunks):
            first, end = self._blocks[-1] if self._blocks else (0, -_BLOCK_BYTES)
            if start - end <= stop - start and stop - first <= _BLOCK_BYTES and self._blocks:
                self._blocks[-1] = first, stop
            elif stop - start <= _BLOCK_BYTES:
                self._blocks.append((start, stop))

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._stream.seek(0, io.SEEK_END)
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        at, self._position = self._position, self._position + size
        start, stop = self._blocks[bisect_right(self._blocks, (at, math.inf)) - 1] if self._blocks else (0, 0)
        if not start <= at <= at + size <= stop:
            start, stop = at, at + size
        if self._held[0] != start or len(self._held[1]) < stop - start:
            self._stream.seek(start)
            self._held = start, self._stream.read(stop - start)
        return self._held[1][at - start : at - start + size]


def _read_row_group(stream: Any, metadata: Any, index: int, wanted: _Wanted) -> Iterator[Any]:
    group = metadata.row_group(index)
    names = list(dict.fromkeys(".".join(path) for path in wanted.paths))
    leaves = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path in names]
    chunks = [group.column(at) for at in leaves]
    size = sum(chunk.total_uncompressed_size for chunk in chunks) or group.total_byte_size
    settings = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
    # A dictionary can give one long value to every row, so it stays encoded if the whole group fits into memory.
    if any(chunk.has_dictionary_page for chunk in chunks) and size < 4 * _BLOCK_BYTES and group.num_rows < 1 << 21:
        file, rows = pq.ParquetFile(stream, read_dictionary=leaves, **settings), max(group.num_rows, 1)
    else:
        file, rows = pq.ParquetFile(stream, buffer_size=_BLOCK_BYTES, **settings), _rows_at_once(group.num_rows, size)
    yield from file.iter_batches(rows, [index], names, use_threads=False)


def _arrow_blocks(stream: Any, name: str, columns: Sequence[Any]) -> Iterator[_Block]:
    """Read Arrow's file format, or its stream format, which `datasets` writes."""
    is_file = stream.read(6) == b"ARROW1"
    size = stream.seek(0, 2)
    stream.seek(0)
    if is_file:
        file, end = pa.ipc.open_file(stream), 0
        wanted = _find_columns(file.schema, name, columns)
        for index in range(file.num_record_batches):
            batch, end = file.get_batch(index), stream.tell()
            yield batch, wanted
        _refuse_concatenated(stream, end, b"ARROW1ARROW1")
        return
    while not stream.tell() or stream.tell() < size:  # streams may be concatenated
        reader = pa.ipc.open_stream(stream)
        wanted = _find_columns(reader.schema, name, columns)
        yield from ((batch, wanted) for batch in reader)
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise EOFError("the Arrow stream has no end marker")


def _refuse_concatenated(stream: Any, used: int, marker: bytes) -> None:
    """Raise if `marker`, the end of one file and the start of another, shows that files were concatenated.

    The footer then describes the last file alone, of `used` bytes, so only the bytes before those are searched.
    """
    spare = stream.seek(0, 2) - used
    stream.seek(0)
    tail = b""
    while spare > 0 and (data := stream.read(min(spare + len(marker) - stream.tell(), _BLOCK_BYTES))):
        if marker in tail + data:
            raise EOFError("it is several files joined, which this format does not allow")
        tail = data[-len(marker) :]


def _parts(blocks: Iterator[_Block], columns: Sequence[str], base: int = 0) -> Parts:
    """Yield the parts that `gather_into_parts` would make, and leave it the rest once a block is not plain text."""
    held: list[list[Any]] = []  # slices of the columns, for the next part
    size = rows = 0
    picked = ((_pick_arrays(batch, wanted.paths), wanted.combine) for batch, wanted in blocks)
    for arrays, combine in picked:
        if combine or (lengths := _text_lengths(arrays)) is None:
            rest = itertools.chain(((each, None) for each in held), [(arrays, combine)], picked)
            records = itertools.chain.from_iterable(itertools.starmap(_row_by_row, rest))
            yield from gather_into_parts(enumerate(records, base + 1), columns, base)
            return
        offsets, start = np.append(0, np.cumsum(lengths + 1)), 0
        while start < len(lengths):
            if size >= slices.PART_BYTES:
                yield _make_part(held, columns, size, base)
                base += rows
                held, size, rows = [], 0, 0
            stop = min(int(offsets.searchsorted(offsets[start] + slices.PART_BYTES - size)), len(lengths))
            held.append([_as_large_string(array[start:stop]) for array in arrays])
            size += int(offsets[stop] - offsets[start])
            rows += stop - start
            start = stop
    yield _make_part(held, columns, size, base)


def _pick_arrays(batch: Any, paths: list[list[str]]) -> list[Any]:
    return [_validate(pc.struct_field(batch[top], inner) if inner else batch[top]) for top, *inner in paths]


def _validate(array: Any) -> Any:
    """Raise for damaged offsets, which would read other memory. Return bad UTF-8 as bytes: only its record is bad."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise
        if pa.types.is_dictionary(array.type):
            return pa.DictionaryArray.from_arrays(array.indices, _validate(array.dictionary))
        array = array.cast(pa.large_binary() if pa.types.is_large_string(array.type) else pa.binary())
        array.validate(full=True)
    return array


def _text_lengths(arrays: list[Any]) -> np.ndarray | None:
    """Return the characters in each row, or None if a column is not text or a row is over the limit for a record."""
    total = np.zeros(len(arrays[0]), np.int64)
    for array in arrays:
        is_encoded = pa.types.is_dictionary(array.type)
        texts = array.dictionary if is_encoded else array
        if texts.type not in (pa.string(), pa.large_string()):
            return None
        lengths = pc.utf8_length(texts).take(array.indices) if is_encoded else pc.utf8_length(texts)
        total += lengths.fill_null(0).to_numpy()
    return total if total.max(initial=0) <= slices.MAX_RECORD_BYTES else None


def _as_large_string(array: Any) -> Any:
    return (array.dictionary_decode() if pa.types.is_dictionary(array.type) else array).cast(pa.large_string())


def _make_part(held: list[list[Any]], columns: Sequence[str], size: int, base: int) -> Part:
    arrays = list(map(pa.concat_arrays, zip(*held, strict=True)))  # a slice would pickle with its whole array
    return Part("", partial(_parse_arrays, arrays, columns), size, base)


def _parse_arrays(arrays: list[Any], columns: Sequence[str]) -> Records:
    records = Records([[] for _ in columns])
    for line, record in enumerate(zip(*(array.to_pylist() for array in arrays), strict=True), 1):
        records.add(line, record, columns)
    return records


def _row_by_row(arrays: list[Any], combine: Callable[[Record], Record] | None) -> Iterable[Record]:
    step = _rows_at_once(len(arrays[0]), sum(array.get_total_buffer_size() for array in arrays))
    for start in range(0, len(arrays[0]), step):
        for record in zip(*(_to_list(array.slice(start, step)) for array in arrays), strict=True):
            if any(value is _NOT_UTF8 for value in record):
                yield _NOT_UTF8
            else:
                yield combine(_without_nulls(list(record))) if combine else record


def _rows_at_once(rows: int, size: int) -> int:
    """Return how many rows to read or convert at a time, if `rows` of them take `size` bytes."""
    return min(max(_BLOCK_BYTES * rows // max(size, 1), 1), _BLOCK_ROWS)


def _without_nulls(value: Any) -> Any:
    """Remove the null fields of structs. Arrow gives every row the fields of all rows."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _to_list(array: Any) -> list[Any]:
    """Convert an Arrow array to Python values, with binary values decoded as text."""
    if pa.types.is_dictionary(array.type):  # rows with the same value share one Python object
        used = array.indices.unique().drop_null().to_pylist()
        known = {
            at: _to_list(array.dictionary.slice(at, 1))[0] for at in used
        }  # `take` lacks some types, such as views
        return list(map(known.get, array.indices.to_pylist()))
    values = array.to_pylist()
    return list(map(_decode, values)) if "binary" in str(array.type) else values


def _decode(value: Any) -> Any:
    """Decode bytes as UTF-8, since Impala and older Spark write text as binary."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return _NOT_UTF8
