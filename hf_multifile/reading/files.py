"""A matched file: the name that is shown, the place that is read, and the stamp that tells when it changed."""

import os
import re
from typing import Any, NamedTuple

Stamp = tuple[Any, ...]  # the size, then whatever changes when the content does
_LOGIN = re.compile(r"(?<=://)(?!\w+@[\w.]+\.core\.windows\.net)[^/]*@")  # Azure's container@account is none
_URL = re.compile(r"\w+://[^\s'\"]+")


class File(NamedTuple):
    name: str  # as the user would write it, without secrets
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
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino


class Matches(NamedTuple):
    """What one pattern matches."""

    files: list[File]
    is_folder: bool = False


def member_name(file: str, member: str) -> str:
    return f"{file}::{member}" if member else file


def public(url: str) -> str:
    """A URL without its login, and a web address without its query, which may be a signature."""
    url = _LOGIN.sub("", url)
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def without_secrets(message: str) -> str:
    return _URL.sub(lambda url: public(url[0]), message)
