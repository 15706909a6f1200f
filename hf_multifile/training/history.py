"""Holds all that a resume and a trace need to know of a run, and writes it into checkpoints.

That is `history.json`, and the arrays that it names: each stage's picks, and each source's rows, documents and hashes.
None holds text or a credential. An array is compressed once, into a folder of `output_dir`, and linked from there.
docs/formats.md gives the format.
"""

import json
import os
import shutil
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from hf_multifile.cache.arrays import Store, Stored
from hf_multifile.data.arrays import Recomputable, blocks, structured
from hf_multifile.data.content import NAMED
from hf_multifile.data.documents import DOCUMENT, SPAN
from hf_multifile.data.hashes import SECTION
from hf_multifile.data.source import ROW
from hf_multifile.errors import printable
from hf_multifile.utils import digest

FOLDER = "hf_multifile"  # in a checkpoint
SHARED_FOLDER = "_hf_multifile"  # in `output_dir`; `push_to_hub` leaves out names that start so
_FILE = "history.json"
_DTYPES = {
    "documents": DOCUMENT,
    "sections": SECTION,
    "spans": SPAN,
    "rows": ROW,
    "names": NAMED,
    "text": np.dtype("u1"),
}

Reference = dict[str, str]  # names an array by its "name" and its "check", and by where the cache had it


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


class History(Recomputable):
    """Holds a run's stages, a description of each source that they name, and the data of each start."""

    def __init__(self, store: Store) -> None:
        self.store, self.folders = store, list[Path]()  # in which its files may be
        self.stages: list[Stage] = []
        self.parts: dict[str, dict[str, Any]] = {}
        self.starts: list[dict[str, Any]] = []
        self.settings: dict[str, Any] = {}  # of the data, as of the last start
        self.origin = 0, 0  # an epoch, and the step at which it begins. From there on all epochs are equal.

    def load(self, folder: Path, check: str | None = None) -> None:
        """Read a checkpoint's folder of the history, or the shared one."""
        try:
            data = (folder / _FILE).read_bytes()
            fields = dict(json.loads(data))
        except (OSError, ValueError) as error:
            raise _damaged(folder / _FILE) from error
        if check not in (None, digest(data=data)):
            raise _damaged(folder / _FILE)
        self.stages = [Stage(**each | {"parts": tuple(each["parts"])}) for each in fields["stages"]]
        self.parts, self.starts, self.settings = fields["parts"], fields["starts"], fields["settings"]
        self.origin, self.folders = tuple(fields["origin"]), [folder.absolute()]

    def refer(self, stored: Stored, name: str, store: Store | None = None) -> Reference:
        """Return the reference to an array of the cache."""
        reference = {
            "name": name,
            "check": stored.checks[name],
            "folder": (store or self.store).folder.name,
            "key": stored.key,
        }
        self._arrays[_file_name(reference)] = stored.arrays[name]
        return reference

    def array(self, reference: Reference) -> np.ndarray:
        """Map an array, after restoring it from its file if the cache has lost it."""
        name, check, file = reference["name"], reference["check"], _file_name(reference)
        if file not in self._arrays:
            dtypes = {name: _DTYPES.get(name, np.int64)}
            found = Store(self.store.folder.parent / Path(reference["folder"]).name).find(reference["key"], **dtypes)
            if not found or found.checks[name] != check:
                found = self.store.get(file, partial(self._restore, reference), **dtypes)
            self._arrays[file] = found.arrays[name]
        return self._arrays[file]

    def value(self, reference: Reference) -> Any:
        return json.loads(self.array(reference).tobytes())

    def compress(self, output_dir: Path) -> list[str]:
        """Put every array into the shared folder, unless it is there already. Return the names of their files."""
        (shared := output_dir.absolute() / SHARED_FOLDER).mkdir(parents=True, exist_ok=True)
        references = {_file_name(each): each for each in _references_in(self._fields())}
        for file in references.keys() - set(os.listdir(shared)):
            if earlier := self._path(file):
                _link(earlier, shared / file)
            else:
                _write(self.array(references[file]), shared / file)
        self.folders = [shared, *(folder for folder in self.folders if folder != shared)]
        return list(references)

    def save(self, output_dir: Path, checkpoint: Path | None = None) -> str:
        """Write the history into the shared folder, and link it into a checkpoint. Return the hash of its JSON."""
        files, shared = self.compress(output_dir), output_dir / SHARED_FOLDER
        data = json.dumps(self._fields()).encode()
        for folder in [shared] if checkpoint is None else [checkpoint / FOLDER, shared]:
            folder.mkdir(parents=True, exist_ok=True)
            present = set(os.listdir(folder))
            for file in set(files) - present:
                _link(shared / file, folder / file)
            (new := folder / f"{_FILE}.new").write_bytes(data)
            _publish(new, folder / _FILE)
            for file in present - {_FILE, *files}:  # each checkpoint has links of its own
                (folder / file).unlink(missing_ok=True)
        return digest(data=data)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {}

    def _fields(self) -> dict[str, Any]:
        used = {part for stage in self.stages for part in stage.parts}.union(*(each["parts"] for each in self.starts))
        parts = {key: part for key, part in self.parts.items() if key in used}
        fields = {"stages": [stage._asdict() for stage in self.stages], "parts": parts, "starts": self.starts}
        return fields | {"settings": self.settings, "origin": self.origin}

    def _path(self, file: str) -> Path | None:
        return next((folder / file for folder in self.folders if (folder / file).is_file()), None)

    def _restore(self, reference: Reference) -> Iterator[dict[str, np.ndarray]]:
        name, file = reference["name"], _file_name(reference)
        path, dtype, hasher = (
            self._path(file) or self.folders[-1] / file,
            _DTYPES.get(name, np.dtype("i8")),
            xxhash.xxh3_128(),
        )
        try:
            with pq.ParquetFile(path) as table:
                for batch in table.iter_batches():
                    columns = {key: batch.column(key).to_numpy() for key in batch.schema.names}
                    array = structured(dtype, len(batch), **columns) if dtype.names else columns["value"].astype(dtype)
                    hasher.update(array.view(np.uint8).data)
                    yield {name: array}
        except (OSError, ValueError, LookupError, pa.ArrowException) as error:
            raise _damaged(path) from error
        if hasher.hexdigest() != reference["check"]:
            raise _damaged(path)


def _references_in(value: Any) -> Iterator[Reference]:
    if isinstance(value, dict) and value.keys() == {"name", "check", "folder", "key"}:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references_in(each)


def _file_name(reference: Reference) -> str:
    return Path(f"{reference['name']}-{reference['check']}.parquet").name


def _write(array: np.ndarray, path: Path) -> None:
    """Store each column as its differences, which are small for all but hashes and text."""
    columns = {name: array[name] for name in array.dtype.names} if array.dtype.names else {"value": array}
    schema = pa.schema([(name, pa.from_numpy_dtype(values.dtype)) for name, values in columns.items()])
    encodings = {name: "PLAIN" if name == "key" or array.itemsize == 1 else "DELTA_BINARY_PACKED" for name in columns}
    new = path.with_suffix(".new")
    with pq.ParquetWriter(new, schema, compression="zstd", use_dictionary=False, column_encoding=encodings) as writer:
        for block in blocks(len(array)):
            writer.write_table(pa.table([values[block] for values in columns.values()], schema=schema))
    _publish(new, path)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        _publish(Path(shutil.copyfile(source, target.with_suffix(".new"))), target)


def _publish(new: Path, path: Path) -> None:
    with open(new, "rb+") as file:
        os.fsync(file.fileno())  # older checkpoints may be deleted next
    new.replace(path)


def _damaged(path: Path) -> ValueError:
    cause = f"The run's history, {printable(str(path))}, is {'damaged' if path.exists() else 'missing'}."
    return ValueError(f"{cause} Restore it, or take another checkpoint.")
