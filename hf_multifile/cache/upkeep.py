"""Listing and pruning the cache's folders, for the command line."""

import contextlib
import time
from pathlib import Path
from typing import Any

import orjson

from hf_multifile.cache.folder import cache_root
from hf_multifile.cache.schema import names_in_use

_DAY = 86_400


def folders(token_cache_dir: Any) -> list[Path]:
    """One for each tokenizer. Folders that are not named like ours are never touched."""
    return sorted(cache_root(token_cache_dir).glob("[0-9a-f]" * 32))


def describe(folder: Path) -> dict[str, Any]:
    pieces, memos = (list(folder.glob(f"{kind}/*")) for kind in ("pieces", "memos"))
    label = folder / "tokenizer"
    used = max(path.stat().st_mtime for path in [folder, *memos])
    return {
        "folder": str(folder),
        "tokenizer": label.read_text("utf-8") if label.exists() else "",
        "pieces": len(pieces),
        "bytes": sum(path.stat().st_size for path in pieces + memos),
        "last_used": time.strftime("%Y-%m-%d", time.localtime(used)),
    }


def prune(folder: Path, days: float) -> int:
    """Delete what no dataset has opened for `days`, and what killed jobs left. Returns the bytes freed."""

    def is_old(path: Path) -> bool:
        return (time.time() - path.stat().st_mtime) / _DAY >= (min(days, 1) if path.suffix else days)

    freed, wanted = 0, set[str]()
    for path in folder.glob("memos/*"):
        with contextlib.suppress(FileNotFoundError, orjson.JSONDecodeError):
            if not is_old(path):
                wanted.update(names_in_use(path.read_bytes()))
    for path in [path for kind in ("memos", "pieces", "locks") for path in folder.glob(f"{kind}/*")]:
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
