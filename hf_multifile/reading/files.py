"""A matched file: the name that is shown, the place that is read, and the stamp that tells when it changed."""

import os
import re
from typing import Any, NamedTuple

Stamp = tuple[Any, ...]  # the size, then whatever changes when the content does
_LOGIN = re.compile(r"(?<=://)(?!\w+@[\w.]+\.core\.windows\.net)[^/]*@")  # Azure's container@account is none
_URL = re.compile(r"\w+://[^\s'\"]+")


class File(NamedTuple):
    name: str  # as the user would write it, with forward slashes and without secrets
    path: str  # absolute, or a URL
    members: str | None = None  # the pattern after "::"
    listed: Stamp | None = None  # remote files only: the listing's stamp saves a request per file
    pinned: str | None = None  # a URL of the very version that was listed
    has_ranges: bool = True  # whether its store can start a download in the middle
    dataset: Any = None  # a datasets.Dataset that stands in for a file

    @property
    def label(self) -> str:
        return self.name if self.members is None else f"{self.name}::{self.members}"

    def stamp(self) -> Stamp:
        if self.listed is not None:
            return self.listed
        info = os.stat(self.path)
        inode = info.st_ino % 2**64  # Windows may give 128 bits, which orjson refuses
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns, inode


class Matches(NamedTuple):
    """What one pattern matches."""

    files: list[File]
    is_folder: bool = False


def member_name(file: str, member: str) -> str:
    return f"{file}::{member}" if member else file


def slashed(path: str) -> str:
    """A local path with forward slashes, so that files have the same names and the same order on Windows."""
    return path.replace(os.sep, "/")


def drive_of(path: str) -> str:
    """On Windows, the C: or //server/share with which a path starts."""
    return os.path.splitdrive(path)[0]


def is_url(pattern: str) -> bool:
    return "://" in pattern and not drive_of(pattern)


def is_absolute(pattern: str) -> bool:
    return slashed(pattern).startswith("/") or bool(drive_of(pattern)) or is_url(pattern)


def as_pattern(given: str | os.PathLike) -> str:
    """A URL as it stands, or a local pattern without its ~, its file:// and Windows' backslashes."""
    pattern = os.path.expanduser(given)
    if pattern.startswith("file:///") and drive_of(pattern.removeprefix("file:///")):
        pattern = pattern.removeprefix("file:///")
    pattern = pattern.removeprefix("file://")
    return pattern if is_url(pattern) else slashed(pattern)


def public(url: str) -> str:
    """A URL without its login, and a web address without its query, which may be a signature."""
    url = _LOGIN.sub("", url)
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def without_secrets(message: str) -> str:
    return _URL.sub(lambda url: public(url[0]), message)
