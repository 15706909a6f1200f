"""Matching a pattern on the local disk. The standard glob passes over a folder that it cannot list in silence."""

import errno
import fnmatch
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator

from hf_multifile.errors import printable
from hf_multifile.reading import names
from hf_multifile.reading.files import File, Matches, drive_of, slashed

logger = logging.getLogger(__name__)
_MAGIC = re.compile(r"[*?[]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def match(pattern: str, left: list[str], is_excluded: Callable[[str], bool] = lambda path: False) -> Matches:
    """Folders that are passed over go to `left`. An excluded one is not entered."""
    root, steps = pattern, list[str]()
    while _MAGIC.search(root, len(drive_of(root))) and not os.path.lexists(root):
        root, step = os.path.split(root)
        steps.insert(0, step)
    is_folder = not steps and os.path.isdir(root)
    files: list[File] = []
    real_folders: dict[str, str] = {}
    closed: set[str] = set()
    for name in _walk(root, ["**", "*"] if is_folder else steps, closed, is_excluded):
        if "__MACOSX" in name and names.is_hidden(name, pattern):
            continue
        mode = os.lstat(name).st_mode
        if stat.S_ISLNK(mode):  # a dangling link raises here, by name
            path, mode = os.path.realpath(name), os.stat(name).st_mode
        else:
            folder, base = os.path.split(name)
            if folder not in real_folders:
                real_folders[folder] = os.path.join(os.path.realpath(folder), "")
            path = real_folders[folder] + base
        if stat.S_ISREG(mode):
            files.append(File(name, path))
        elif not stat.S_ISDIR(mode):
            cause = "is a pipe or device, which cannot be read twice"
            raise ValueError(f"{printable(name)} {cause}. Save its content to a file.")
        elif "**" not in pattern and not is_folder:
            left.append(f"{name}/")
    for folder in names.natural_order(closed):
        logger.warning(f"Left out the folder {printable(folder)}, which you may not read. Change its permissions.")
        left.append(_join(folder, ""))
    return Matches(files, is_folder)


def _walk(path: str, steps: list[str], closed: set[str], is_excluded: Callable[[str], bool]) -> Iterator[str]:
    """What `steps` lead to from `path`. Folders that refuse a look go to `closed`."""
    try:
        if not steps:
            os.lstat(path)
            yield path
            return
        step, rest = steps[0], steps[1:]
        literal = _join(path, step)
        if not _MAGIC.search(step) or ("*" not in step and os.path.lexists(literal)):
            yield from () if is_excluded(literal) else _walk(literal, rest, closed, is_excluded)
            return
        with os.scandir(path or os.curdir) as listing:
            entries = {entry.name: entry for entry in listing if step[0] == "." or entry.name[0] != "."}
        if step == "**":
            yield from _walk(path, rest or ["*"], closed, is_excluded)
            rest = steps
        for name in fnmatch.filter(entries, step):
            if is_excluded(child := _join(path, name)):
                continue
            if not rest:
                yield child
            elif _is_folder(entries[name]):
                yield from _walk(child, rest, closed, is_excluded)
    except PermissionError:
        closed.add((path if steps else os.path.dirname(path)) or os.curdir)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _join(path: str, name: str) -> str:
    return slashed(os.path.join(path, name))


def _is_folder(entry: os.DirEntry) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
