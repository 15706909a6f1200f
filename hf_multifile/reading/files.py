"""Describes a matched file, and answers what its name alone can tell: its format, its order, and which patterns fit."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from hf_multifile.checks import require
from hf_multifile.errors import printable

ARCHIVES = ("tar", "zip")
CODECS = {"gz": "gz", "gzip": "gz", "bz2": "bz2", "xz": "xz", "zst": "zst", "zstd": "zst", "lz4": "lz4"}
EXTENSIONS = {
    "text": ("txt", "text", "md", "rst"),
    "jsonl": ("jsonl", "ndjson"),
    "json": ("json",),
    "csv": ("csv",),
    "tsv": ("tsv",),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
}
_FORMAT_OF = {extension: name for name, extensions in EXTENSIONS.items() for extension in extensions}
_FORMAT_OF |= {name: name for name in ARCHIVES}
_SHORT_TARS = {"tgz": "gz", "tbz2": "bz2", "txz": "xz", "tzst": "zst"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying)([.-].*)?", re.IGNORECASE)
_BY_DATASETS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_SHARD = re.compile(r"[-_. ]?\d+([-_]of[-_]\d+(-[0-9a-f]{16})?)?")
# Corpora also end in a language or a side. Source code, whose folders have such names too, does not.
_CORPUS = re.compile(
    r"[^.]*|.*\.(src|tgt|trg|source|target|raw|tok|tokens|(?!py|js|ts|rs|go|rb|sh|cc|kt|hs|jl)[a-z]{2})"
)
_DIGITS = re.compile(r"0*([0-9]+)")
_LOGIN = re.compile(r"(?<=://)(?!\w+@[\w.]+\.core\.windows\.net)[^/]*@")  # Azure's container@account is no login
_URL = re.compile(r"\w+://[^\s'\"]+")
_LIST = re.compile(r"\{([^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_WILDCARD_OR_BRACE = re.compile(r"[*?[{]")
_MAX_NAMES = 100_000  # that the braces of one pattern may stand for
Stamp = tuple[Any, ...]  # the size, then whatever changes when the content does


class File(NamedTuple):
    name: str  # as the user would write it, with forward slashes and without secrets
    path: str  # absolute, or a URL
    members: str | None = None  # the pattern after "::"
    listed: Stamp | None = None  # a remote file's stamp, kept from the listing to save a request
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
    files: list[File]
    is_folder: bool = False  # whether the pattern was the name of a folder
    denied: Sequence[str] = ()  # remote folders that may hold matches, and cannot be listed


@functools.lru_cache(64)
def format_and_codec(name: str) -> tuple[str | None, str | None]:
    """Return the format and the codec that a name's extensions tell. "tar" and "zip" count as formats."""
    stem, _, extension = name.lower().rpartition(".")
    if extension in _SHORT_TARS:
        return "tar", _SHORT_TARS[extension]
    if codec := CODECS.get(extension):
        stem, _, extension = stem.rpartition(".")
    return _FORMAT_OF.get(extension) if stem else None, codec


def is_data(path: str, any_extension: bool) -> bool:
    """Tell whether this file is taken from a folder or an archive that was named without a pattern."""
    name = path.rpartition("/")[2]
    kind = format_and_codec(name)[0]
    is_about_the_data = _BY_DATASETS.fullmatch(name) or (kind in ("text", None) and _ABOUT_THE_DATA.fullmatch(name))
    return not is_about_the_data and (any_extension or kind is not None)


def is_hidden(path: str, pattern: str) -> bool:
    """Tell whether `path` goes through a dot name or __MACOSX that `pattern` does not spell out."""
    if "/." not in path and "__MACOSX" not in path and not path.startswith("."):
        return False

    def hidden_names(text: str) -> list[str]:
        return [name for name in text.split("/") if name.startswith((".", "__MACOSX")) and name not in (".", "..")]

    return any(not any(fnmatchcase(name, asked) for asked in hidden_names(pattern)) for name in hidden_names(path))


def natural_key(name: str) -> str:
    """Return a key that sorts p2 before p10, in the same way on every machine and in every locale."""
    return _DIGITS.sub(lambda number: f"\1{chr(len(number[1]))}{number[1]}", name) + "\0" + name


def why_not_together(paths: list[str], pattern: str) -> str | None:
    """Say why one pattern must not take all of these files: a training and a test split, or a file and its archive."""
    every = set(paths)
    for path in paths:
        stem, _, extension = path.rpartition(".")
        if extension.lower() in CODECS and stem in every:
            return f"takes both {stem} and {path}, so each document would come twice. Remove one, or pass exclude=."
    start, by_name = os.path.commonprefix(paths).rfind("/") + 1, dict[str, dict[bool, str]]()
    asked = set(_SPLIT.findall(pattern.lower().partition("{")[2]))  # braces are one pattern for each
    for path in paths if any("train" in path[start:].lower() for path in paths) else ():
        for name, split in _splits_in(path[start:].lower()):
            if split not in asked - {"train"}:
                by_name.setdefault(name, {}).setdefault(split == "train", path)
    for sides in by_name.values():
        if len(sides) == 2:
            return (
                f"takes the test data {sides[False]} along with the training data {sides[True]}. Narrow it, as to "
                "*train*, or pass exclude=. To train on both, give one pattern for each."
            )
    return None


def _splits_in(path: str) -> Iterator[tuple[str, str]]:
    """Yield each split that a data file or one of its folders is named after, with that name apart from the split."""
    *folders, name = path.split("/")
    kind, codec = format_and_codec(name)
    name = name.rpartition(".")[0] if codec else name
    is_corpus = kind or _CORPUS.fullmatch(name) or _SPLIT.fullmatch(name.rpartition(".")[2])
    if is_corpus and is_data(name, any_extension=True):
        for each in *folders, name:
            if found := _SPLIT.search(each):
                yield _SHARD.sub("", f"{each[: found.start()]}*{each[found.end() :].partition('.')[0]}"), found[1]


def why_passed_over(taken: int, others: dict[str, int], start: str) -> str | None:
    """Say that most bytes of a folder or an archive would be left out, given their sizes. A README is no loss."""
    sizes = {name: size for name, size in others.items() if is_data(name, any_extension=True)}
    if sum(sizes.values()) <= taken:
        return None
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"has most of its bytes in files without a known data extension, such as {largest}. Say which files you mean, "
        f'with a pattern such as "{start}*{posixpath.splitext(largest)[1]}" or "{start}*.txt", or pass exclude=.'
    )


def cannot_list(folder: str) -> str:
    return printable(f"You may not list the folder {folder}. Change its permissions, or leave it out with exclude=.")


def member_name(file: str, member: str) -> str:
    return f"{file}::{member}" if member else file


def public(url: str) -> str:
    """Return a URL without its login, and a web address also without its query, which may hold a signature."""
    url = _LOGIN.sub("", url)
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def without_secrets(message: str) -> str:
    return _URL.sub(lambda url: public(url[0]), message)


def with_slashes(path: str) -> str:
    """Return a local path with forward slashes, so that files have the same names and the same order on Windows."""
    return path.replace(os.sep, "/")


def drive_of(path: str) -> str:
    """Return the C: or //server/share with which a path starts on Windows."""
    return os.path.splitdrive(path)[0]


def is_url(pattern: str) -> bool:
    return "://" in pattern and not drive_of(pattern)


def is_absolute(pattern: str) -> bool:
    return with_slashes(pattern).startswith("/") or bool(drive_of(pattern)) or is_url(pattern)


def as_pattern(given: str | os.PathLike) -> str:
    """Return a URL as it is. In a local pattern, expand ~, remove file:// and replace Windows' backslashes."""
    pattern = os.path.expanduser(given)
    if pattern.startswith("file:///") and drive_of(pattern.removeprefix("file:///")):
        pattern = pattern.removeprefix("file:///")
    pattern = pattern.removeprefix("file://")
    return pattern if is_url(pattern) else with_slashes(pattern)


def expand_ranges(pattern: str) -> list[str]:
    """Return one pattern for each number of its ranges, such as {000..127}."""
    if not (found := _RANGE.search(pattern)):
        return [pattern]
    first, last = sorted(map(int, found.groups()))
    digits = max(len(end) if end.startswith("0") else 0 for end in found.groups())
    start, tails = pattern[: found.start()], expand_ranges(pattern[found.end() :])
    require((last - first + 1) * len(tails) <= _MAX_NAMES, "a pattern", f"one of at most {_MAX_NAMES:,} names", pattern)
    return [f"{start}{number:0{digits}}{tail}" for number in range(first, last + 1) for tail in tails]


def expand_lists(pattern: str) -> list[str]:
    """Return one pattern for each choice among its lists, such as {py,md}."""
    patterns = [pattern]
    while any(map(_LIST.search, patterns)):
        patterns = list(dict.fromkeys(choice for each in patterns for choice in _expand_first_list(each)))
        require(len(patterns) <= _MAX_NAMES, "a pattern", f"one of at most {_MAX_NAMES:,} names", pattern)
    return patterns


def fixed_depth(pattern: str) -> int:
    """Count the components of a pattern before the first that has a wildcard or a brace."""
    names = _components(pattern)
    first = len(_components(drive_of(pattern)))  # the ? of //?/C: is no wildcard
    return next((at for at in range(first, len(names)) if _WILDCARD_OR_BRACE.search(names[at])), len(names))


def member_matches(member: str, pattern: str) -> bool:
    """Tell whether a member of an archive fits a pattern. One without a slash is compared with the base name."""
    name = member if "/" in pattern else member.rpartition("/")[2]
    choices = _expand_braces(pattern)
    return any(
        name == each or fnmatchcase(name, each) or fnmatchcase(name, each.replace("**/", "")) for each in choices
    )


class Exclusion:
    """Applies `exclude=`. A pattern without a slash matches any component of a path, and one with a slash its end.

    One that starts at the root, at ~ or at .. also matches by its place on the disk, however a path spells that.
    """

    def __init__(self, patterns: Iterable[str] | None) -> None:
        expanded = [with_slashes(each).removesuffix("/**") for one in patterns or () for each in _expand_braces(one)]
        self.patterns = list(map(_components, expanded))
        rooted = (each for each in map(as_pattern, expanded) if is_absolute(each) or each.startswith("../"))
        self._places = [place for each in rooted if not is_url(each) for place in _places_on_disk(each)]

    def matches(self, path: str, is_local: bool = True) -> bool:
        """Tell whether this very file or folder is excluded."""
        places = _places_on_disk(path) if self._places and is_local else None
        if places and any(_ends_in(place, pattern) for place in places for pattern in self._places):
            return True
        return bool(self.patterns) and any(_ends_in(_components(path), pattern) for pattern in self.patterns)

    def covers(self, path: str, depth: int = 0, is_local: bool = False) -> bool:
        """Tell whether a file is excluded, itself or by a folder below the first `depth` components of its path."""
        for _ in range(max(len(_components(path)) - depth, 1) if self.patterns else 0):
            if self.matches(path, is_local):
                return True
            path = posixpath.dirname(path.replace("/./", "/"))
        return False


@functools.lru_cache(16)
def _expand_braces(pattern: str) -> list[str]:
    """Return the pattern itself, since braces may be part of a name, and all that its braces stand for."""
    return list(dict.fromkeys([pattern, *(each for one in expand_ranges(pattern) for each in expand_lists(one))]))


def _expand_first_list(pattern: str) -> list[str]:
    if not (found := _LIST.search(pattern)):
        return [pattern]
    return [pattern[: found.start()] + each + pattern[found.end() :] for each in found[1].split(",")]


def _components(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _places_on_disk(path: str) -> list[list[str]]:
    """Return the components of an absolute path, with its links kept and with them resolved."""
    return [_components(with_slashes(resolve(path))) for resolve in (os.path.abspath, os.path.realpath)]


def _ends_in(names: list[str], pattern: list[str]) -> bool:
    """Tell whether the last components of a path match the components of a pattern."""
    if not pattern:
        return True
    if pattern[-1] == "**":
        return any(_ends_in(names[:end], pattern[:-1]) for end in range(len(names) + 1))
    last_matches = names and (names[-1] == pattern[-1] or fnmatchcase(names[-1], pattern[-1]))
    return bool(last_matches) and _ends_in(names[:-1], pattern[:-1])
