"""Reads, writes, verifies and prunes the token cache on disk, which has a folder for each tokenizer.

A piece is keyed by content. A memo is keyed by paths and stamps, and only saves reading and hashing the files again.
Every file appears by an atomic rename, so locks merely save duplicate work.
"""

import contextlib
import errno
import itertools
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from huggingface_hub.constants import HF_ASSETS_CACHE

from hf_multifile.cache.format import DAMAGE, FORMAT_VERSION, Memo, Piece, Run, is_whole
from hf_multifile.errors import DamagedPieceError

logger = logging.getLogger(__name__)
GROUP = "g"  # starts the name of a piece with several parts; a piece with one part is named by its key
PATIENCE = 60.0  # seconds without a new piece from anyone, after which a lock counts as stale
DEFAULT_FOLDER = Path(HF_ASSETS_CACHE, "hf_multifile")
_DAY = 86_400


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Hold a lock file, and yield whether it was free. Where locks fail, it is free for everybody."""
    lock, is_free = filelock.FileLock(path), True
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=-1 if wait else 0)
    except filelock.Timeout:
        is_free = False
    except (OSError, NotImplementedError):
        pass
    try:
        yield is_free
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                path.unlink()
            lock.release()


class Cache:
    """Reads and writes the folder of one tokenizer. Files that are older than `not_before` count as missing."""

    def __init__(self, folder: Path, not_before: float = 0) -> None:
        self.folder = folder
        self.not_before = not_before
        self.writer = ""  # it stands in the names of half-written files, so that a build can tell its own
        self._unwritten: dict[str, bytes] = {}  # the memos that a read-only cache did not take

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_unwritten": {}}

    def is_read_only(self) -> bool:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._publish(path := self.folder / f"{uuid.uuid4().hex}.tmp", [], sync=False)
            path.unlink()
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        return False

    def piece_path(self, name: str) -> Path:
        return self.folder / "pieces" / name

    def open_piece(self, name: str) -> Piece | None:
        """Return a piece, or None if it is missing or damaged."""
        with contextlib.suppress(OSError):
            if os.stat(self.piece_path(name)).st_mtime >= self.not_before:
                piece = Piece(self.piece_path(name))
                piece.meta()
                return piece
        return None

    def write_piece(self, name: str, buffers: Iterable[Any]) -> Piece:
        self._publish(self.piece_path(name), buffers, sync=True)
        return Piece(self.piece_path(name))

    def possible_pieces(self, names: set[str]) -> set[str]:
        """Return the names that are worth opening. For many names, one listing is quicker than a try for each."""
        if len(names) < 100:
            return names
        try:
            return names.intersection(os.listdir(self.folder / "pieces"))
        except FileNotFoundError:
            return set()

    def grouped_parts(self) -> dict[str, str]:
        """Map the key of each part that shares a piece with other parts to the name of that piece."""
        pieces = (self.open_piece(path.name) for path in pieces_in(self.folder, GROUP))
        return {key: piece.name for piece in pieces if piece for key in piece.meta().parts}

    def openers(self, runs: list[Run], special_ids: list[int]) -> set[int]:
        """Find the special tokens with which an entry starts. Memos keep them, so that a warm run need not search."""
        found: set[int] = set()
        for name, same_piece in itertools.groupby(runs, lambda run: run.piece):
            firsts = np.concatenate(list(map(Piece(self.piece_path(name)).first_tokens, same_piece)))
            found.update(np.unique(firsts[np.isin(firsts, special_ids)]).tolist())
        return found

    def has_pieces(self, memo: Memo) -> bool:
        """Tell whether all pieces of a memo exist, and have the right size, header and end."""
        try:
            for name, size in {run.piece: run.size for run in memo.runs}.items():
                with open(f"{self.folder}/pieces/{name}", "rb", buffering=0) as file:
                    head = file.read(64)
                    if file.seek(-1, os.SEEK_END) + 1 != size or not is_whole(head, size, file.read(1)):
                        return False
        except OSError:
            return False
        return True

    def read(self, key: str, number: int = 0) -> Memo | None:
        """Return a memo, or None if it or one of its pieces is missing or damaged."""
        name = memo_name(key, number)
        path = f"{self.folder}/memos/{name}"
        try:
            if name in self._unwritten:
                memo, used = Memo.loads(self._unwritten[name]), time.time()
            else:
                with open(path, "rb") as file:
                    memo, used = Memo.loads(file.read()), os.fstat(file.fileno()).st_mtime
        except (OSError, *DAMAGE):
            return None
        if used < self.not_before or not self.has_pieces(memo):
            return None
        if used < time.time() - 3600:
            with contextlib.suppress(OSError):
                os.utime(path)  # for `prune`
        return memo

    def read_task(self, key: str) -> list[Memo]:
        """Return all memos of a task, or none if one is missing."""
        memos: list[Memo] = []
        while memo := self.read(key, len(memos)):
            memos.append(memo)
            if memo.last:
                return memos
        return []

    def write(self, memo: Memo, key: str, number: int = 0) -> None:
        try:
            self._publish(self.folder / "memos" / memo_name(key, number), [memo.dumps()], sync=False)
        except PermissionError:  # a read-only cache serves moved files too, at the cost of hashing
            self._unwritten[memo_name(key, number)] = memo.dumps()

    def write_label(self, tokenizer: str) -> None:
        """Store the tokenizer's name for the command line's listing, unless the folder has one."""
        if not (self.folder / "tokenizer").exists():
            self._publish(self.folder / "tokenizer", [tokenizer.encode(errors="replace")], sync=False)

    def keep_listing(self, path: Path, listing: bytes) -> None:
        """Store a listing of the Hub for offline runs, unless it is there already or the cache is read-only."""
        with contextlib.suppress(OSError):
            if not path.exists() or path.read_bytes() != listing:
                self._publish(path, [listing], sync=True)

    @contextlib.contextmanager
    def claim(self, key: str, waiting_since: float) -> Iterator[bool]:
        """Try to lock a task, and yield whether to do it. Where locks fail, or this one is stale, everybody does it."""
        with locked(self.folder / "locks" / key, wait=False) as is_free:
            if not is_free:
                with contextlib.suppress(OSError):
                    waiting_since = max(waiting_since, os.stat(self.folder / "pieces").st_mtime)
            yield is_free or time.time() - waiting_since > PATIENCE

    def discard_unfinished(self, keys: list[str]) -> None:
        """Delete the locks of these tasks, and the files that the current writer left half written."""
        paths = [self.folder / "locks" / key for key in keys]
        for folder in (self.folder, self.folder / "pieces", self.folder / "memos"):
            paths += folder.glob(f"*.{self.writer}*.tmp")
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()

    def _publish(self, path: Path, buffers: Iterable[Any], sync: bool) -> None:
        """Write a file under a temporary name, and rename it into place."""
        temporary = path.with_suffix(f".{self.writer}{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "wb") as file:
                file.writelines(buffers)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                temporary.unlink()
            message = (
                f"Cannot write to the token cache at {self.folder} ({error.strerror}). "
                "Make room, or move it with token_cache_dir=. The finished pieces are kept"
            )
            raise OSError(errno.EACCES if error.errno == errno.EROFS else error.errno, message) from error


def memo_name(key: str, number: int) -> str:
    return f"{key}-{number}"


def cache_root(token_cache_dir: Any) -> Path:
    root = token_cache_dir or os.environ.get("HF_MULTIFILE_CACHE") or DEFAULT_FOLDER
    return Path(root).expanduser().absolute() / f"v{FORMAT_VERSION}"


def folders(token_cache_dir: Any) -> list[Path]:
    """List the tokenizers' folders. Folders with other kinds of name are left out, so that they are never touched."""
    return sorted(cache_root(token_cache_dir).glob("[0-9a-f]" * 32))


def pieces_in(folder: Path, prefix: str = "") -> list[Path]:
    """List the folder's finished pieces whose names start with `prefix`."""
    return sorted(path for path in folder.glob(f"pieces/{prefix}*") if not path.suffix)


def with_their_memos(folder: Path, pieces: list[Path]) -> list[Path]:
    """List the memos that point to these pieces, and then the pieces. Deleting them makes the next run redo them."""
    names = {piece.name for piece in pieces}
    memos = _memos_in(folder) if names else ()
    return [path for path, memo in memos if any(run.piece in names for run in memo.runs)] + pieces


def describe(folder: Path) -> dict[str, Any]:
    """Return the folder's entry in the command line's listing."""
    pieces, memos, arrays = (list(_stats(folder.glob(f"{kind}/*"))) for kind in ("pieces", "memos", "arrays"))
    label = folder / "tokenizer"
    used = max((each.st_mtime for each in [*_stats([folder]), *memos]), default=None)
    return {
        "folder": str(folder),
        "tokenizer": label.read_text("utf-8") if label.exists() else "",
        "pieces": len(pieces),
        "bytes": sum(each.st_size for each in pieces + memos + arrays),
        "last_used": time.strftime("%Y-%m-%d", time.localtime(used)),
    }


def verify(folder: Path) -> tuple[list[Path], list[Path]]:
    """Check each piece against its memos. Return the damaged pieces, which are deleted, and the unreadable ones."""
    runs: dict[str, set[Run]] = {}
    for _, memo in _memos_in(folder):
        for run in memo.runs:
            runs.setdefault(run.piece, set()).add(run)
    damaged, unreadable = [], []
    for path in pieces_in(folder):
        try:
            if not _is_sound(path, runs.get(path.name, set())):
                damaged.append(path)
        except OSError as error:
            logger.warning(f"Could not check the piece {path} ({error}). It is kept; verify again later.")
            unreadable.append(path)
    for path in with_their_memos(folder, damaged):
        path.unlink(missing_ok=True)
    return damaged, unreadable


def prune(folder: Path, days: float) -> int:
    """Delete what no dataset has opened for `days`, and what killed jobs left. Return the bytes freed."""

    def is_old(path: Path) -> bool:
        return (time.time() - path.stat().st_mtime) / _DAY >= (min(days, 1) if path.suffix else days)

    wanted: set[str] = set()
    for path, memo in _memos_in(folder):
        with contextlib.suppress(FileNotFoundError):
            if not is_old(path):
                wanted.update(memo.memos, (run.piece for run in memo.runs))
    freed = 0
    for path in [path for kind in ("memos", "pieces", "arrays", "locks") for path in folder.glob(f"{kind}/*")]:
        with contextlib.suppress(FileNotFoundError):
            if is_old(path) and path.name not in wanted:
                size = path.stat().st_size
                path.unlink()
                freed += size
    if not any(folder.glob("*/*")):
        with contextlib.suppress(OSError):
            for path in list(folder.iterdir()):
                path.rmdir() if path.is_dir() else path.unlink()
            folder.rmdir()
    return freed


def _memos_in(folder: Path) -> Iterator[tuple[Path, Memo]]:
    """Yield each memo of the folder that is not damaged, with its path."""
    for path in folder.glob("memos/*"):
        with contextlib.suppress(FileNotFoundError, *DAMAGE):
            yield path, Memo.loads(path.read_bytes())


def _stats(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    """Yield the status of each path that still exists. A running build renames its files."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield path.stat()


def _is_sound(path: Path, runs: set[Run]) -> bool:
    """Tell whether a piece is whole, and still gives the counts and checksums of these runs."""
    try:
        piece = Piece(path)
        piece.meta()
        current = (run for run in runs if run.size == piece.size)  # the others are of a piece that this one replaced
        return all(map(piece.holds, current))
    except DamagedPieceError:
        return False
