"""From patterns to an ordered list of files, local or remote. No file is opened here."""

import glob
import os
import stat
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec

from hf_multifile.options import Patterns, ReadOptions
from hf_multifile.reading import names

Stamp = tuple[Any, ...]  # the size, then whatever changes when the content does
_CONTENT_TAGS = ("ETag", "etag", "blob_id", "generation")
_TIME_TAGS = ("mtime", "LastModified", "last_modified", "Last-Modified", "created")


class File(NamedTuple):
    """A matched file, local or remote."""

    name: str  # as the user would write it
    path: str  # absolute, or a URL
    members: str | None = None  # the pattern after "::"
    listed: Stamp | None = None  # remote files only: the listing's stamp saves a request per file

    @property
    def label(self) -> str:
        return self.name if self.members is None else f"{self.name}::{self.members}"

    def member_name(self, member: str) -> str:
        return f"{self.name}::{member}" if member else self.name

    def stamp(self) -> Stamp:
        if self.listed is not None:
            return self.listed
        info = os.stat(self.path)
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino

    def has_changed(self, stamp: Stamp, storage_options: Any) -> bool:
        if self.listed is None:
            return self.stamp() != stamp
        filesystem, path = remote(self.path, storage_options)
        filesystem.invalidate_cache()
        now = _remote_stamp(filesystem.info(path))
        return now != stamp[: len(now)]


class Listing(NamedTuple):
    """What a dataset's patterns match."""

    files: list[File]
    targets: list[File] | None  # one for each file, whose lines go with its lines
    left_out: list[str]


def list_files(data_files: Patterns, target_files: Patterns | None, options: ReadOptions) -> Listing:
    files, left_out = find_files(data_files, options.storage_options, options.any_extension)
    if target_files is None:
        return Listing(files, None, left_out)
    targets, more = find_files(target_files, options.storage_options, options.any_extension)
    if len(targets) != len(files):
        raise ValueError(
            f"{data_files!r} matches {len(files)} file(s) but {target_files!r} matches "
            f"{len(targets)}. Each source file needs one target file, in the same order."
        )
    return Listing(files, targets, left_out + more)


def remote(url: str, storage_options: Any) -> tuple[Any, str]:
    return fsspec.core.url_to_fs(url, **(storage_options or {}))


def find_files(patterns: Patterns, storage_options: Any, any_extension: bool) -> tuple[list[File], list[str]]:
    """The files in pattern order, naturally ordered within a pattern, each once; and what folders left out."""
    found: dict[tuple[str, str | None], File] = {}
    left: list[str] = []
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern, members = _split_members(os.path.expanduser(given).removeprefix("file://"))
        matches, is_folder = _remote(pattern, storage_options) if "://" in pattern else _local(pattern, left)
        unwanted = [name for name in matches if is_folder and not names.is_data(name, any_extension)]
        for name in unwanted:
            del matches[name]
        left += unwanted
        if not matches:
            hint = f" It holds no known data extension, only {unwanted[:3]}; a glob takes any." if unwanted else ""
            raise FileNotFoundError(f"No file matches {os.fspath(given)!r} (from {os.getcwd()}).{hint}")
        for name in names.natural_order(matches):
            path, listed = matches[name]
            found.setdefault((path, members), File(name, path, members, listed))
    if not found:
        raise ValueError("data_files is empty. Pass at least one glob, path, folder or URL.")
    taken = {file.name for file in found.values()} if left else ()
    return list(found.values()), names.natural_order(set(left).difference(taken))


def _split_members(pattern: str) -> tuple[str, str | None]:
    archive, separator, members = pattern.rpartition("::")
    if separator and names.format_and_codec(archive)[0] in names.ARCHIVES and not os.path.exists(pattern):
        return archive, members
    return pattern, None


def _local(pattern: str, left: list[str]) -> tuple[dict[str, tuple[str, Stamp | None]], bool]:
    is_folder = os.path.isdir(pattern)
    if is_folder:
        pattern = os.path.join(glob.escape(pattern), "**", "*")
    literal = not is_folder and os.path.lexists(pattern)
    matches: dict[str, tuple[str, Stamp | None]] = {}
    real_folders: dict[str, str] = {}
    for name in [pattern] if literal else glob.iglob(pattern, recursive=True):
        if "__MACOSX" in name and names.is_hidden(name, pattern):
            continue
        mode = os.lstat(name).st_mode
        if stat.S_ISLNK(mode):  # a dangling link raises here, by name
            path, mode = os.path.realpath(name), os.stat(name).st_mode
        else:
            folder, separator, base = name.rpartition(os.sep)
            if folder not in real_folders:
                real_folders[folder] = os.path.join(os.path.realpath(folder + separator), "")
            path = real_folders[folder] + base
        if stat.S_ISREG(mode):
            matches[name] = (path, None)
        elif not stat.S_ISDIR(mode):
            raise ValueError(f"{name} is a pipe or device, which cannot be read twice. Save its content to a file.")
        elif "**" not in pattern:
            left.append(name + os.sep)
    return matches, is_folder


def _remote(url: str, storage_options: Any) -> tuple[dict[str, tuple[str, Stamp | None]], bool]:
    filesystem, pattern = remote(url, storage_options)
    filesystem.invalidate_cache()
    literal = filesystem.isfile(pattern)
    is_folder = not literal and filesystem.isdir(pattern)
    if literal:
        listing = {pattern: filesystem.info(pattern)}
    else:
        listing = (filesystem.find if is_folder else filesystem.glob)(pattern, detail=True)

    def entries() -> Iterator[tuple[str, Stamp]]:
        for path, info in listing.items():
            if info["type"] != "directory" and not path.endswith("/") and not names.is_hidden(path, pattern):
                stamp = _remote_stamp(info if any(map(info.get, _CONTENT_TAGS)) else filesystem.info(path))
                # A store that cannot tell when a file changed is read again on every run.
                yield filesystem.unstrip_protocol(path), stamp if len(stamp) > 1 else (*stamp, uuid.uuid4().hex)

    return {name: (name, stamp) for name, stamp in entries()}, is_folder


def _remote_stamp(info: dict[str, Any]) -> Stamp:
    tags = [str(info[key]) for key in _CONTENT_TAGS + _TIME_TAGS if info.get(key)]
    return (info.get("size") or 0, *tags[:1])
