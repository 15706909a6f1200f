"""Defines how a run's history is stored: `history.json`, and the arrays that it names. docs/formats.md has the format.

The trainers write it, and `RunHistory` reads it. It may come from a stranger, so it is only JSON and Parquet.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from hf_multifile.errors import printable
from hf_multifile.utils import digest

FOLDER = "hf_multifile"  # in a checkpoint
SHARED_FOLDER = "_hf_multifile"  # in `output_dir`; `push_to_hub` leaves out names that start so
FILE = "history.json"
VERSION = 1
_ARRAY = re.compile(r"[a-z]+-[0-9a-f]{32}\.parquet")
_AT_ONCE = 1 << 17

Reference = dict[str, str]  # names an array by its "name" and its "check", and by where the cache had it
Part = dict[str, Any]  # describes a source as it was at one time


class Stage(NamedTuple):
    """Says that `count` steps from the step `first` on served some picks. All steps here count from 0."""

    first: int
    count: int  # type: ignore[assignment]
    epoch: int  # its first one
    begins: int  # the step at which that epoch began
    phase: int = 0
    per_epoch: int = 0  # steps, if it holds several whole epochs
    order: dict[str, Reference] | None = None  # "picks", "bounds" and "cuts"; None if the steps are not known
    at: int = 0  # the number of its first step in those
    parts: tuple[str, ...] = ()  # the sources that the picks name
    sample: int = 0  # the tokens of the stream's sample that it serves
    served: Reference | None = None  # for unknown steps, what their epoch has served,
    tokens: int = 0  # and how many tokens their phase has

    @property
    def stop(self) -> int:
        return self.first + self.count


def dumps(fields: dict[str, Any]) -> bytes:
    """Return the bytes of `history.json`, which end in a hash of the rest."""
    body = json.dumps({"version": VERSION} | fields)
    return f'{body[:-1]}, "check": "{digest(data=body.encode())}"}}'.encode()


def read_fields(folder: Path, check: str | None = None) -> dict[str, Any]:
    """Read a folder's `history.json`. `check` is the hash that a checkpoint's state has of it."""
    try:
        fields = dict(json.loads(data := (folder / FILE).read_bytes()))
        is_sound = fields.pop("check") == digest(data=json.dumps(fields).encode()) and check in (
            None,
            digest(data=data),
        )
        if fields["version"] == VERSION:
            fields["stages"] = [Stage(**each | {"parts": tuple(each["parts"])}) for each in fields["stages"]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(folder / FILE) from error
    if not is_sound:
        raise damaged(folder / FILE)
    if fields["version"] != VERSION:
        raise ValueError("The run's history was written by a newer hf_multifile. Upgrade to read it.")
    return fields


def file_name(reference: Reference) -> str:
    if not _ARRAY.fullmatch(name := f"{reference['name']}-{reference['check']}.parquet"):
        raise ValueError("The run's history is damaged: it names a file that is none of its arrays.")
    return name


def write_array(array: np.ndarray, path: Path) -> None:
    """Store each column as its differences, which are small for all but hashes and text."""
    columns = {name: array[name] for name in array.dtype.names} if array.dtype.names else {"value": array}
    schema = pa.schema([(name, pa.from_numpy_dtype(values.dtype)) for name, values in columns.items()])
    encodings = {name: "PLAIN" if name == "key" or array.itemsize == 1 else "DELTA_BINARY_PACKED" for name in columns}
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False, column_encoding=encodings) as writer:
        for start in range(0, len(array), _AT_ONCE):
            writer.write_table(pa.table([each[start : start + _AT_ONCE] for each in columns.values()], schema=schema))


def read_array(folder: Path, reference: Reference) -> Iterator[np.ndarray]:
    """Yield an array in blocks, and raise at its end unless it has its hash."""
    path, hasher = folder / file_name(reference), xxhash.xxh3_128()
    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(_AT_ONCE, use_threads=False):
                columns = {name: _as_numpy(batch.column(name)) for name in batch.schema.names}
                block = np.empty(len(batch), [(name, values.dtype) for name, values in columns.items()])
                for name, values in columns.items():
                    block[name] = values
                hasher.update(block.view(np.uint8).data)
                yield block["value"] if list(columns) == ["value"] else block
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise damaged(path) from error
    if hasher.hexdigest() != reference["check"]:
        raise damaged(path)


def damaged(path: Path) -> ValueError:
    cause = f"The run's history, {printable(str(path))}, is {'damaged' if path.exists() else 'missing'}."
    return ValueError(f"{cause} Restore it, or take another checkpoint.")


def _as_numpy(column: Any) -> np.ndarray:
    """View a column of integers. Arrow's own `to_numpy` would take a moment to import pandas."""
    kind = np.dtype(str(column.type))
    if kind.kind not in "iu" or column.null_count:
        raise TypeError("the column holds no integers")
    return np.frombuffer(column.buffers()[1], kind, len(column), column.offset * kind.itemsize)
