"""Holds all that a resume and a trace need to know of a run, and writes it into checkpoints.

That is `history.json`, and the arrays that it names: each stage's picks, and each source's rows, documents and hashes.
None holds text or a credential. An array is compressed once, into a folder of `output_dir`, and linked from there.
`history/format.py` defines the format.
"""

import json
import os
import shutil
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_multifile.cache.arrays import Store, Stored
from hf_multifile.data.arrays import Recomputable
from hf_multifile.data.content import NAMED
from hf_multifile.data.documents import DOCUMENT, SPAN
from hf_multifile.data.hashes import SECTION
from hf_multifile.data.source import ROW
from hf_multifile.history.format import (
    FILE,
    FOLDER,
    SHARED_FOLDER,
    Reference,
    Stage,
    dumps,
    file_name,
    read_array,
    read_fields,
    write_array,
)
from hf_multifile.utils import digest

_DTYPES = {
    "documents": DOCUMENT,
    "sections": SECTION,
    "spans": SPAN,
    "rows": ROW,
    "names": NAMED,
    "text": np.dtype("u1"),
}


class History(Recomputable):
    """Holds a run's stages, a description of each source that they name, and the data of each start."""

    def __init__(self, store: Store) -> None:
        self.store, self.folders = store, list[Path]()  # in which its files may be
        self.stages: list[Stage] = []
        self.parts: dict[str, dict[str, Any]] = {}
        self.starts: list[dict[str, Any]] = []
        self.log: list[dict[str, Any]] = []  # the step, the parts and all settings of every start, for `RunHistory`
        self.settings: dict[str, Any] = {}  # of the data, as of the last start
        self.origin = 0, 0  # an epoch, and the step at which it begins. From there on all epochs are equal.

    def load(self, folder: Path, check: str | None = None) -> None:
        """Read a checkpoint's folder of the history, or the shared one."""
        fields = read_fields(folder, check)
        self.stages, self.log = fields["stages"], fields["log"]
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
        self._arrays[file_name(reference)] = stored.arrays[name]
        return reference

    def array(self, reference: Reference) -> np.ndarray:
        """Map an array, after restoring it from its file if the cache has lost it."""
        name, check, file = reference["name"], reference["check"], file_name(reference)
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
        references = {file_name(each): each for each in _references_in(self._fields())}
        for file in references.keys() - set(os.listdir(shared)):
            if earlier := self._path(file):
                _link(earlier, shared / file)
            else:
                write_array(self.array(references[file]), new := (shared / file).with_suffix(".new"))
                _publish(new, shared / file)
        self.folders = [shared, *(folder for folder in self.folders if folder != shared)]
        return list(references)

    def save(self, steps: int, output_dir: Path, checkpoint: Path | None = None) -> str:
        """Write the history of so many steps into the shared folder, and link it into a checkpoint. Return its hash."""
        files, shared = self.compress(output_dir), output_dir / SHARED_FOLDER
        data = dumps(self._fields() | {"steps": steps})
        for folder in [shared] if checkpoint is None else [checkpoint / FOLDER, shared]:
            folder.mkdir(parents=True, exist_ok=True)
            present = set(os.listdir(folder))
            for file in set(files) - present:
                _link(shared / file, folder / file)
            (new := folder / f"{FILE}.new").write_bytes(data)
            _publish(new, folder / FILE)
            for file in present - {FILE, *files}:  # each checkpoint has links of its own
                (folder / file).unlink(missing_ok=True)
        return digest(data=data)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {}

    def _fields(self) -> dict[str, Any]:
        used = {part for stage in self.stages for part in stage.parts}.union(
            *(each["parts"] for each in self.starts + self.log)
        )
        parts = {key: part for key, part in self.parts.items() if key in used}
        fields = {"stages": [stage._asdict() for stage in self.stages], "parts": parts, "starts": self.starts}
        return fields | {"log": self.log, "settings": self.settings, "origin": self.origin}

    def _path(self, file: str) -> Path | None:
        return next((folder / file for folder in self.folders if (folder / file).is_file()), None)

    def _restore(self, reference: Reference) -> Iterator[dict[str, np.ndarray]]:
        path = self._path(file_name(reference))
        return (
            {reference["name"]: block} for block in read_array(path.parent if path else self.folders[-1], reference)
        )


def _references_in(value: Any) -> Iterator[Reference]:
    if isinstance(value, dict) and value.keys() == {"name", "check", "folder", "key"}:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references_in(each)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        _publish(Path(shutil.copyfile(source, target.with_suffix(".new"))), target)


def _publish(new: Path, path: Path) -> None:
    with open(new, "rb+") as file:
        os.fsync(file.fileno())  # older checkpoints may be deleted next
    new.replace(path)
