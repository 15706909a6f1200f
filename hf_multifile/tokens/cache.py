"""The token cache on disk: a folder for each tokenizer, holding pieces and the memos that point into them.

A piece is keyed by content. A memo is keyed by paths and stamps, and only saves reading and hashing the files again.
Every file appears by an atomic rename, so locks merely save duplicate work.
"""

import contextlib
import errno
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import orjson
from huggingface_hub.constants import HF_ASSETS_CACHE

from hf_multifile.tokens.pieces import FORMAT_VERSION, Piece

Memo = dict[str, Any]
GROUP = "g"  # starts the name of a piece with several parts; a piece with one part is named by its key
_DAY = 86_400


class Run(NamedTuple):
    """Consecutive entries of one piece. An entry is a document, a fragment of one, or one side of a pair."""

    piece: str
    size: int  # of the piece's file
    first: int
    entries: int
    tokens: int
    eos: int  # entries that end in EOS
    checksum: int
    continued: bool  # a fragment whose document began earlier; a fragment is always a run of its own
    open: bool  # a fragment whose document goes on


def cache_root(token_cache_dir: Any) -> Path:
    root = token_cache_dir or os.environ.get("HF_MULTIFILE_CACHE") or Path(HF_ASSETS_CACHE, "hf_multifile")
    return Path(root).expanduser().absolute() / f"v{FORMAT_VERSION}"


def memo_name(key: str, number: int) -> str:
    return f"{key}-{number}"


class Cache:
    def __init__(self, folder: Path, not_before: float = 0) -> None:
        self.folder = folder
        self.not_before = not_before  # older files count as missing

    def piece_path(self, name: str) -> Path:
        return self.folder / "pieces" / name

    def open_piece(self, name: str) -> Piece | None:
        with contextlib.suppress(OSError):
            if os.stat(self.piece_path(name)).st_mtime >= self.not_before:
                piece = Piece(self.piece_path(name))
                piece.meta()
                return piece
        return None

    def existing_pieces(self, names: set[str]) -> set[str]:
        """Those that may exist. For many names, one listing is quicker than a look for each."""
        if len(names) < 100:
            return names
        try:
            return names.intersection(os.listdir(self.folder / "pieces"))
        except FileNotFoundError:
            return set()

    def write_piece(self, name: str, buffers: Iterable[Any]) -> Piece:
        self._publish(self.piece_path(name), buffers, sync=True)
        return Piece(self.piece_path(name))

    def groups(self) -> dict[str, str]:
        """The piece that holds each part that is stored with others."""
        paths = self.folder.glob(f"pieces/{GROUP}*")
        found = ((path.name, self.open_piece(path.name)) for path in paths if not path.suffix)
        return {key: name for name, piece in found if piece for key in piece.meta()["parts"]}

    def has_pieces(self, memo: Memo) -> bool:
        try:
            sizes = {run[0]: run[1] for run in memo["runs"]}
            return all(os.stat(f"{self.folder}/pieces/{name}").st_size == size for name, size in sizes.items())
        except OSError:
            return False

    def read_memo(self, key: str, number: int) -> Memo | None:
        """The memo, unless it or one of its pieces is missing or damaged."""
        path = f"{self.folder}/memos/{memo_name(key, number)}"
        try:
            with open(path, "rb") as file:
                memo, used = orjson.loads(file.read()), os.fstat(file.fileno()).st_mtime
        except (OSError, orjson.JSONDecodeError):
            return None
        if used < self.not_before or not self.has_pieces(memo):
            return None
        if used < time.time() - 3600:
            with contextlib.suppress(OSError):
                os.utime(path)  # for `prune`
        return memo

    def has_task(self, key: str) -> bool:
        number = 0
        while (memo := self.read_memo(key, number)) and not memo["last"]:
            number += 1
        return memo is not None

    def write_memo(self, key: str, number: int, memo: Memo) -> None:
        with contextlib.suppress(PermissionError):  # a read-only cache serves moved files too, at the cost of hashing
            self._publish(self.folder / "memos" / memo_name(key, number), [orjson.dumps(memo)], sync=False)

    def describe(self, tokenizer: str) -> None:
        if not (self.folder / "tokenizer").exists():
            self._publish(self.folder / "tokenizer", [tokenizer.encode(errors="replace")], sync=False)

    def last_write(self) -> float:
        """When anyone last published a piece."""
        with contextlib.suppress(OSError):
            return os.stat(self.folder / "pieces").st_mtime
        return 0

    @contextlib.contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Whether this task is ours. Where locks do not work, it is everybody's."""
        path = self.folder / "locks" / key
        lock = filelock.FileLock(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            ours = True
        except (OSError, NotImplementedError) as error:
            ours = not isinstance(error, filelock.Timeout)
        try:
            yield ours
        finally:
            if lock.is_locked:
                with contextlib.suppress(OSError):
                    path.unlink()
                lock.release()

    def _publish(self, path: Path, buffers: Iterable[Any], sync: bool) -> None:
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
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

    def summary(self) -> dict[str, Any]:
        pieces, memos = (list(self.folder.glob(f"{kind}/*")) for kind in ("pieces", "memos"))
        label = self.folder / "tokenizer"
        used = max(path.stat().st_mtime for path in [self.folder, *memos])
        return {
            "folder": str(self.folder),
            "tokenizer": label.read_text("utf-8") if label.exists() else "",
            "pieces": len(pieces),
            "bytes": sum(path.stat().st_size for path in pieces + memos),
            "last_used": time.strftime("%Y-%m-%d", time.localtime(used)),
        }

    def prune(self, days: float) -> int:
        """Delete what no dataset has opened for `days`, and what killed jobs left. Returns the bytes freed."""

        def is_old(path: Path) -> bool:
            return (time.time() - path.stat().st_mtime) / _DAY >= (min(days, 1) if path.suffix else days)

        freed, wanted = 0, set[str]()
        for path in self.folder.glob("memos/*"):
            with contextlib.suppress(FileNotFoundError, orjson.JSONDecodeError):
                if not is_old(path):
                    memo = orjson.loads(path.read_bytes())
                    wanted.update([run[0] for run in memo["runs"]], memo.get("memos", ()))
        for path in [path for kind in ("memos", "pieces", "locks") for path in self.folder.glob(f"{kind}/*")]:
            with contextlib.suppress(FileNotFoundError):
                if is_old(path) and path.name not in wanted:
                    size = path.stat().st_size
                    path.unlink()
                    freed += size
        if not any(self.folder.glob("*/*")):
            with contextlib.suppress(OSError):
                for path in list(self.folder.iterdir()):
                    path.rmdir() if path.is_dir() else path.unlink()
                self.folder.rmdir()
        return freed


def caches(token_cache_dir: Any) -> list[Cache]:
    """One for each tokenizer. Folders that are not named like ours are never touched."""
    return [Cache(folder) for folder in sorted(cache_root(token_cache_dir).glob("[0-9a-f]" * 32))]
