"""What patterns can say besides a glob: braces, and what to exclude."""

import fnmatch
import re
from collections.abc import Iterable

from hf_multifile.checks import require
from hf_multifile.reading.files import drive_of, slashed

_LIST = re.compile(r"\{([^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MAGIC = re.compile(r"[*?[{]")
_MOST = 100_000


def ranges(pattern: str) -> list[str]:
    """A pattern for each member of its numeric ranges, such as {000..127}."""
    if not (found := _RANGE.search(pattern)):
        return [pattern]
    first, last = sorted(map(int, found.groups()))
    digits = max(len(end) if end.startswith("0") else 0 for end in found.groups())
    tails = ranges(pattern[found.end() :])
    require((last - first + 1) * len(tails) <= _MOST, "a pattern", f"one of at most {_MOST:,} names", pattern)
    return [
        f"{pattern[: found.start()]}{number:0{digits}}{tail}" for number in range(first, last + 1) for tail in tails
    ]


def alternatives(pattern: str) -> list[str]:
    """A pattern for each choice among its lists, such as {py,md}."""
    patterns = [pattern]
    while any(map(_LIST.search, patterns)):
        patterns = list(dict.fromkeys(choice for each in patterns for choice in _first_list(each)))
        require(len(patterns) <= _MOST, "a pattern", f"one of at most {_MOST:,} names", pattern)
    return patterns


def expanded(pattern: str) -> list[str]:
    """The pattern as it stands, and all that its braces stand for."""
    return list(dict.fromkeys([pattern, *(each for member in ranges(pattern) for each in alternatives(member))]))


def _first_list(pattern: str) -> list[str]:
    found = _LIST.search(pattern)
    return (
        [pattern[: found.start()] + each + pattern[found.end() :] for each in found[1].split(",")]
        if found
        else [pattern]
    )


def fixed_depth(pattern: str) -> int:
    """How many parts of a path stand before the first that has a wildcard or a brace."""
    parts, first = _parts(pattern), len(_parts(drive_of(pattern)))  # the ? of //?/C: is no wildcard
    return next((at for at in range(first, len(parts)) if _MAGIC.search(parts[at])), len(parts))


class Exclusion:
    """A pattern without a slash matches one part of a path, and one with a slash the path's end."""

    def __init__(self, patterns: Iterable[str] | None) -> None:
        tidy = (slashed(each).removesuffix("/**") for pattern in patterns or () for each in expanded(pattern))
        self.patterns = list(map(_parts, tidy))

    def matches(self, path: str) -> bool:
        """Whether this very file or folder is excluded."""
        return bool(self.patterns) and any(_ends_in(_parts(path), pattern) for pattern in self.patterns)

    def covers(self, path: str, depth: int = 0) -> bool:
        """Whether a file is excluded, itself or by a folder that lies below the first `depth` parts of its path."""
        parts = _parts(path) if self.patterns else []
        ends = range(min(depth + 1, len(parts)), len(parts) + 1)
        return any(_ends_in(parts[:end], pattern) for pattern in self.patterns for end in ends)


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _ends_in(parts: list[str], pattern: list[str]) -> bool:
    if not pattern:
        return True
    if pattern[-1] == "**":
        return any(_ends_in(parts[:end], pattern[:-1]) for end in range(len(parts) + 1))
    is_like = parts and (parts[-1] == pattern[-1] or fnmatch.fnmatchcase(parts[-1], pattern[-1]))
    return bool(is_like) and _ends_in(parts[:-1], pattern[:-1])
