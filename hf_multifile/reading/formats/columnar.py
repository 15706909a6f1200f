"""Parquet and Arrow. Only the wanted columns are read, about a part of them at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_multifile.errors import BadRecordError
from hf_multifile.reading.bundles import Bundle
from hf_multifile.reading.parts import Findings, Input, gathered
from hf_multifile.reading.records import Problem, Values, find_column, missing_column, positions

_BATCH_ROWS, _BATCH_BYTES = 256, 8 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_NOT_UTF8 = Problem("a value is not valid UTF-8")


class _Wanted(NamedTuple):
    paths: list[list[str]]
    finish: Callable[[Values], Values] | None  # if they form a bundle


def parquet(source: Input) -> Findings:
    if source.only is None:
        return _parts(source, _parquet)
    metadata = pq.read_metadata(source.stream)
    before = sum(metadata.row_group(at).num_rows for at in range(source.only))
    rows = _parquet(source.stream, source.name, source.columns, source.only, metadata)
    return gathered(enumerate(rows, before + 1), source.columns, before)


def count_row_groups(stream: Any) -> int:
    return pq.read_metadata(stream).num_row_groups


def dataset_parts(dataset: Any, name: str, columns: Sequence[Any]) -> Findings:
    """Of a `datasets.Dataset`, in its order."""
    wanted = _wanted(dataset.features.arrow_schema, name, columns)
    tables = dataset.with_format("arrow").select_columns(list({path[0] for path in wanted.paths})).iter(_BATCH_ROWS)
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    return gathered(enumerate(_rows(batches, wanted), 1), columns)


def arrow(source: Input) -> Findings:
    return _parts(source, _arrow)


def _parts(source: Input, read: Callable[[Any, str, Sequence[str]], Iterator[Values]]) -> Findings:
    name, columns = source.name, source.columns
    if source.direct:
        yield from gathered(enumerate(read(source.stream, name, columns), 1), columns)
        return
    with tempfile.TemporaryFile() as copy:  # these formats seek backwards, which would decompress everything again
        shutil.copyfileobj(source.stream, copy)
        copy.seek(0)
        yield from gathered(enumerate(read(copy, name, columns), 1), columns)


def _parquet(
    stream: Any, name: str, columns: Sequence[str], only: int | None = None, known: Any = None
) -> Iterator[Values]:
    """Of all row groups, or of `only` one, whose file's metadata is `known`."""
    plain = pq.ParquetFile(
        stream, metadata=known, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    metadata, wanted = plain.metadata, _wanted(plain.schema_arrow, name, columns)
    names = list(dict.fromkeys(".".join(path) for path in wanted.paths))
    leaves = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path in names]
    settings = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
    coded = pq.ParquetFile(stream, read_dictionary=leaves, **settings)
    groups, served = [metadata.row_group(at) for at in range(metadata.num_row_groups)], 0
    if not only:
        _refuse_joined(stream, _end_of_data(groups) + metadata.serialized_size + 8, b"PAR1PAR1")
    for index, group in enumerate(groups) if only is None else [(only, groups[only])]:
        chunks = [group.column(at) for at in leaves]
        size = sum(chunk.total_uncompressed_size for chunk in chunks) or group.total_byte_size
        # A dictionary can give one long value to every row, so it is not spelt out where it can be held whole.
        if any(chunk.has_dictionary_page for chunk in chunks) and size < 4 * _BATCH_BYTES and group.num_rows < 1 << 21:
            batches = coded.iter_batches(max(group.num_rows, 1), [index], names, use_threads=False)
        else:
            batches = plain.iter_batches(_rows_a_batch(group.num_rows, size), [index], names, use_threads=False)
        for values in _rows(batches, wanted):
            served += 1
            yield values
    if served != (promised := (metadata if only is None else groups[only]).num_rows):
        raise EOFError(f"it gives {served:,} rows, but says that it has {promised:,}")


def _end_of_data(groups: list[Any]) -> int:
    chunks = [group.column(at) for group in groups[-1:] for at in range(group.num_columns)]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    return max((start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)), default=0)


def _arrow(stream: Any, name: str, columns: Sequence[str]) -> Iterator[Values]:
    """Arrow's file format, and its stream format, which `datasets` writes."""
    is_file, size = stream.read(6) == b"ARROW1", stream.seek(0, 2)
    stream.seek(0)
    if is_file:
        file, end = pa.ipc.open_file(stream), 0
        wanted = _wanted(file.schema, name, columns)
        for index in range(file.num_record_batches):
            batch, end = file.get_batch(index), stream.tell()
            yield from _rows([batch], wanted)
        _refuse_joined(stream, end, b"ARROW1ARROW1")
        return
    while not stream.tell() or stream.tell() < size:  # joined streams follow each other
        reader = pa.ipc.open_stream(stream)
        yield from _rows(reader, _wanted(reader.schema, name, columns))
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise EOFError("the Arrow stream has no end marker")


def _refuse_joined(stream: Any, used: int, seam: bytes) -> None:
    """The footer of two joined files tells of the second alone, so the first fits into the bytes that it leaves out."""
    spare, tail = stream.seek(0, 2) - used, b""
    stream.seek(0)
    while spare > 0 and (data := stream.read(min(spare + len(seam) - stream.tell(), _BATCH_BYTES))):
        if seam in tail + data:
            raise EOFError("it is several files joined, which this format does not allow")
        tail = data[-len(seam) :]


def _wanted(schema: Any, name: str, columns: Sequence[Any]) -> _Wanted:
    def tree(fields: Any) -> dict:
        return {field.name: tree(field.type) if pa.types.is_struct(field.type) else None for field in fields}

    bundle = columns[0]
    bundled = bundle.among(tree(schema)) if isinstance(bundle, Bundle) else None
    if isinstance(bundled, Problem):
        raise BadRecordError(name, 1, bundled.cause, bundled.remedy)
    columns = list(bundled.values()) if bundled else columns
    paths, places = [], positions(columns)
    if places and max(places) < len(schema) and not all(find_column(tree(schema), column) for column in columns):
        columns = [schema.names[at] for at in places]
    for column in columns:
        if (path := find_column(tree(schema), column)) is None or schema.names.count(path[0]) > 1:
            problem = missing_column(column, tree(schema))
            raise BadRecordError(name, 1, problem.cause, problem.remedy)
        paths.append(path)
    return _Wanted(paths, partial(bundle.finish, bundled) if bundled else None)


def _rows_a_batch(rows: int, size: int) -> int:
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _BATCH_ROWS)


def _rows(batches: Iterable[Any], wanted: _Wanted) -> Iterator[Values]:
    for batch in batches:
        arrays = [pc.struct_field(batch[top], inner) if inner else batch[top] for top, *inner in wanted.paths]
        arrays = list(map(_validated, arrays))
        step = _rows_a_batch(len(batch), sum(array.get_total_buffer_size() for array in arrays))
        for start in range(0, len(batch), step):
            for values in zip(*(_values(array.slice(start, step)) for array in arrays), strict=True):
                if any(value is _NOT_UTF8 for value in values):
                    yield _NOT_UTF8
                else:
                    yield wanted.finish(_without_nulls(list(values))) if wanted.finish else values


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of all rows, with null for those that this row was written without."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _validated(array: Any) -> Any:
    """A damaged offset would read other memory. Bad UTF-8 is one record's fault, so such text becomes bytes."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise
        if pa.types.is_dictionary(array.type):
            return pa.DictionaryArray.from_arrays(array.indices, _validated(array.dictionary))
        array = array.cast(pa.large_binary() if pa.types.is_large_string(array.type) else pa.binary())
        array.validate(full=True)
    return array


def _values(array: Any) -> list[Any]:
    if pa.types.is_dictionary(array.type):  # rows with one value share it
        used = array.indices.unique().drop_null()
        known = dict(zip(used.to_pylist(), _values(array.dictionary.take(used)), strict=True))
        return list(map(known.get, array.indices.to_pylist()))
    values = array.to_pylist()
    return [_text(value) for value in values] if "binary" in str(array.type) else values


def _text(value: Any) -> Any:
    """Impala and older Spark write text as binary."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return _NOT_UTF8
