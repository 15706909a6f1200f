"""Stores arrays that one process computes in blocks, and that every rank and every later start maps.

So neither memory nor the time to start grows with the corpus. A file holds a few named arrays end to end, then JSON
with the size and the hash of each, and then the size of that JSON. It appears by an atomic rename, so the lock around
its computation merely saves duplicate work.
"""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from hf_multifile.cache.folder import DEFAULT_FOLDER, cache_root, locked
from hf_multifile.cache.format import DAMAGE
from hf_multifile.utils import digest

Compute = Callable[[], Iterable[Mapping[str, Any]]]  # yields the next block of any of the arrays, by name

_VERSION = 1  # raise it when any computation would give another array for the same key
_ALIGNMENT = 8
_IN_MEMORY = 1 << 20  # bytes of a temporary file


class Stored(NamedTuple):
    """Holds the mapped arrays of one key, and a hash of each."""

    key: str
    arrays: dict[str, np.ndarray]
    checks: dict[str, str]


class Store:
    """Finds and computes the arrays in one folder of the cache. Those older than `not_before` count as missing."""

    def __init__(self, folder: Path | None = None, not_before: float = 0) -> None:
        self.folder = folder or cache_root(None) / digest("arrays without a tokenizer")
        self.not_before = not_before

    def __reduce__(self) -> tuple:
        return Store, (self.folder, self.not_before)  # another process may be allowed to write elsewhere

    def get(self, key: str, compute: Compute, **dtypes: Any) -> Stored:
        """Map the named arrays. The first process to ask computes them, while the others wait."""
        if found := self.find(key, **dtypes):
            return found
        with self._lock(key, wait=True):
            return self.find(key, **dtypes) or self._write(key, compute, dtypes)

    def share_out(self, jobs: Mapping[str, Compute], **dtypes: Any) -> Iterator[Stored]:
        """Do `get` for several keys. Processes that ask at the same time each compute those that no other has begun."""
        for key, compute in jobs.items():
            with self._lock(key, wait=False) as is_free:
                if is_free and not self.find(key, **dtypes):
                    self._write(key, compute, dtypes)
        return (self.get(key, compute, **dtypes) for key, compute in jobs.items())

    def value(self, key: str, compute: Callable[[], Any]) -> Any:
        """Do `get` for a small result that JSON can hold."""
        return orjson.loads(self.text(key, lambda: orjson.dumps(compute(), default=int)).arrays["text"].tobytes())

    def text(self, key: str, compute: Callable[[], bytes]) -> Stored:
        return self.get(key, lambda: [{"text": np.frombuffer(compute(), np.uint8)}], text=np.uint8)

    def find(self, key: str, **dtypes: Any) -> Stored | None:
        """Map the named arrays, or return None if they are missing or cut short."""
        found = self._find_in(self.folder, key, dtypes)
        if not found and self.folder.exists() and self._writable_folder != self.folder:
            return self._find_in(self._writable_folder, key, dtypes)
        return found

    def temporary_file(self) -> IO[bytes]:
        """Return a file without a name beside the arrays, since the system's folder may be small, or be memory."""
        return tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(self._new_arrays()))

    def _find_in(self, folder: Path, key: str, dtypes: dict[str, Any]) -> Stored | None:
        path = folder / "arrays" / digest(_VERSION, key)
        with contextlib.suppress(OSError, *DAMAGE):
            if (used := path.stat().st_mtime) >= self.not_before:
                found = _map(path, key, dtypes)
                if used < time.time() - 3600:
                    with contextlib.suppress(OSError):
                        os.utime(path)  # for `prune`
                return found
        return None

    @functools.cached_property
    def _writable_folder(self) -> Path:
        """Return the folder for new arrays. Those of a read-only cache go to the user's own, or are not kept."""
        for folder in self.folder, cache_root(DEFAULT_FOLDER) / self.folder.name:
            try:
                (folder / "arrays").mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder / "arrays").close()
                return folder
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise _cannot_write(folder, error) from error
        return Path(_private_folder().name)

    def _new_arrays(self) -> Path:
        (folder := self._writable_folder / "arrays").mkdir(parents=True, exist_ok=True)  # `prune` may have removed it
        return folder

    def _lock(self, key: str, wait: bool) -> contextlib.AbstractContextManager[bool]:
        return locked(self._new_arrays() / f"{digest(_VERSION, key)}.lock", wait)

    def _write(self, key: str, compute: Compute, dtypes: dict[str, Any]) -> Stored:
        path = self._new_arrays() / digest(_VERSION, key)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            with open(temporary, "wb") as file:
                self._fill(file, compute, dtypes)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(PermissionError):  # Windows keeps a file that another process has mapped
                os.replace(temporary, path)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.__cause__:
                raise _cannot_write(self._writable_folder, error) from error
            raise
        finally:
            temporary.unlink(missing_ok=True)
        return _map(path, key, dtypes)

    def _fill(self, file: IO[bytes], compute: Compute, dtypes: dict[str, Any]) -> None:
        """Write the first array into the file as it comes, and the others behind it."""
        hashers, sizes = {name: xxhash.xxh3_128() for name in dtypes}, dict.fromkeys(dtypes, 0)
        with contextlib.ExitStack() as stack:
            later = [stack.enter_context(self.temporary_file()) for _ in range(len(dtypes) - 1)]
            files = dict(zip(dtypes, [file, *later], strict=True))
            for block in compute():
                for name, values in block.items():
                    data = np.ascontiguousarray(values, dtypes[name]).view(np.uint8).data
                    hashers[name].update(data)
                    sizes[name] += files[name].write(data)
            for each in later:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                each.seek(0)
                shutil.copyfileobj(each, file)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        footer = orjson.dumps({name: [sizes[name], hashers[name].hexdigest()] for name in dtypes})
        file.write(footer + len(footer).to_bytes(8, "little"))


def verify_arrays(folder: Path, delete_all: bool) -> list[Path]:
    """Delete and return the folder's damaged arrays. After a damaged piece all go, since any may come from it."""
    damaged = []
    for path in (path for path in folder.glob("arrays/*") if not path.suffix):
        with contextlib.suppress(OSError):
            if not _is_sound(path):
                damaged.append(path)
            if delete_all or path in damaged[-1:]:
                path.unlink()
    return damaged


def in_partitions(
    store: Store, blocks: Iterable[np.ndarray], count: int, partition_of: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    """Sort blocks into `count` partitions on disk, and yield those that hold anything. Each keeps the blocks' order."""
    places: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    with store.temporary_file() as file:
        for block in filter(len, blocks):
            numbers, dtype, origin = partition_of(block).astype(np.uint16), block.dtype, file.tell()
            file.write(block.take(np.argsort(numbers, kind="stable")).view(np.uint8).data)
            for own, size in zip(places, (np.bincount(numbers) * dtype.itemsize).tolist(), strict=False):
                own += [(origin, size)] if size else []
                origin += size
        for own in filter(None, places):
            yield np.frombuffer(_read(file, own), dtype)


def _read(file: IO[bytes], places: Sequence[tuple[int, int]]) -> bytearray:
    data = bytearray()
    for start, size in places:
        file.seek(start)
        data += file.read(size)
    return data


def _map(path: Path, key: str, dtypes: Mapping[str, Any]) -> Stored:
    """Map a file, and keep no descriptor. Raise one of `DAMAGE` if it is cut short. Other arrays come as bytes."""
    with pa.memory_map(str(path)) as file:
        data = np.frombuffer(file.read_buffer(), np.uint8)
    footer = len(data) - 8 - int.from_bytes(data[-8:].tobytes(), "little")
    arrays, checks, start = {}, {}, 0
    for name, (size, checks[name]) in dict(orjson.loads(data[footer:-8].tobytes())).items():
        arrays[name] = data[start : start + size].view(dtypes.get(name, np.uint8))
        start += size + -size % _ALIGNMENT
    if start != footer or not dtypes.keys() <= arrays.keys():
        raise ValueError("the arrays are damaged")
    return Stored(key, arrays, checks)


def _is_sound(path: Path) -> bool:
    try:
        _, arrays, checks = _map(path, "", {})
    except DAMAGE:
        return False
    return all(xxhash.xxh3_128_hexdigest(array.data) == checks[name] for name, array in arrays.items())


def _cannot_write(folder: Path, error: OSError) -> OSError:
    remedy = "Make room, or move it with token_cache_dir="
    return OSError(error.errno, f"Cannot write to the token cache at {folder} ({error.strerror}). {remedy}")


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="hf_multifile", ignore_cleanup_errors=True)
