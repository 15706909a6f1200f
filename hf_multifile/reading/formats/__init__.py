"""File formats: from the bytes of one file to its parts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hf_multifile.reading.formats import columnar, json_records, separated
from hf_multifile.reading.parts import Input, Part


class FileFormat(NamedTuple):
    extensions: tuple[str, ...]
    parts: Callable[[Input], Iterator[Part]] | None  # None for plain text, which the record shape reads
    can_seek: bool = False  # whether `parts` honours `Input.only`


FORMATS = {
    "text": FileFormat(("txt", "text", "md", "rst"), None, can_seek=True),
    "jsonl": FileFormat(("jsonl", "ndjson"), json_records.lines, can_seek=True),
    "json": FileFormat(("json",), json_records.array_or_lines),
    "csv": FileFormat(("csv",), separated.csv_parts),
    "tsv": FileFormat(("tsv",), separated.tsv_parts),
    "parquet": FileFormat(("parquet", "pq"), columnar.parquet),
    "arrow": FileFormat(("arrow", "feather", "ipc"), columnar.arrow),
}
