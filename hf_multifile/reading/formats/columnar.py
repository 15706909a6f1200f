"""Parquet and Arrow. Only the wanted columns are read."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_multifile.errors import BadRecordError
from hf_multifile.reading.parts import Input, Numbered, Part, gathered
from hf_multifile.reading.records import Values, find_column, missing_column

_BATCH_ROWS = 256


def parquet(source: Input) -> Iterator[Part]:
    return _parts(source, _parquet)


def arrow(source: Input) -> Iterator[Part]:
    return _parts(source, _arrow)


def _parts(source: Input, read: Callable[[Any, str, Sequence[str]], Numbered]) -> Iterator[Part]:
    name, columns = source.name, source.columns
    if source.direct:
        yield from gathered(read(source.stream, name, columns), name, columns)
        return
    with tempfile.TemporaryFile() as copy:  # these formats seek backwards, which would decompress everything again
        shutil.copyfileobj(source.stream, copy)
        copy.seek(0)
        yield from gathered(read(copy, name, columns), name, columns)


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


def _parquet(stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    paths = _paths(file.schema_arrow, name, columns)
    batches = file.iter_batches(_BATCH_ROWS, columns=[".".join(path) for path in paths], use_threads=False)
    return enumerate(_batch_rows(batches, paths), 1)


def _arrow(stream: Any, name: str, columns: Sequence[str]) -> Numbered:
    """Arrow's file format, and its stream format, which `datasets` writes."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(max(stream.seek(0, 2) - 8, 0))
    if not is_file and stream.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
        raise EOFError("the Arrow stream has no end marker")
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return enumerate(_batch_rows(batches, _paths(reader.schema, name, columns)), 1)
