"""What a file's name says: its format, its codec, its place in the order, and whether it is data at all."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from hf_multifile.reading.formats import FORMATS

ARCHIVES = ("tar", "zip")
_KINDS = {extension: name for name, kind in FORMATS.items() for extension in kind.extensions}
_KINDS |= {name: name for name in ARCHIVES}
CODECS = {"gz": "gz", "gzip": "gz", "bz2": "bz2", "xz": "xz", "zst": "zst", "zstd": "zst"}
_SHORT_TARS = {"tgz": "gz", "tbz2": "bz2", "txz": "xz", "tzst": "zst"}
# The JSON files are the metadata that `datasets.save_to_disk` writes beside its Arrow files.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying)([.-].*)?|(dataset_info|dataset_dict|state)\.json", re.IGNORECASE)
_DIGITS = re.compile(r"0*([0-9]+)")


def format_and_codec(name: str) -> tuple[str | None, str | None]:
    stem, _, extension = name.lower().rpartition(".")
    if extension in _SHORT_TARS:
        return "tar", _SHORT_TARS[extension]
    if extension in CODECS:
        stem, _, inner = stem.rpartition(".")
        return _KINDS.get(inner) if stem else None, CODECS[extension]
    return _KINDS.get(extension) if stem else None, None


def natural_key(name: str) -> str:
    """Sorts p2 before p10, and the same on every machine and locale. A number sorts by its length, then its digits."""
    return _DIGITS.sub(lambda number: f"\1{chr(len(number[1]))}{number[1]}", name) + "\0" + name


def natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def is_hidden(path: str, pattern: str) -> bool:
    """Whether `path` goes through a dot name or __MACOSX that `pattern` does not spell out."""
    if "/." not in path and "__MACOSX" not in path and not path.startswith("."):
        return False

    def marked(text: str) -> list[str]:
        return [name for name in text.split("/") if name.startswith((".", "__MACOSX")) and name not in (".", "..")]

    return any(not any(fnmatchcase(name, asked) for asked in marked(pattern)) for name in marked(path))


def is_data(path: str, any_extension: bool) -> bool:
    """Whether a bare folder or archive takes this file."""
    name = path.rpartition("/")[2]
    return not _NOT_DATA.fullmatch(name) and (any_extension or format_and_codec(name)[0] is not None)


def member_matches(member: str, pattern: str) -> bool:
    """A pattern without a slash matches a member's base name, in any folder of the archive."""
    name = member if "/" in pattern else member.rpartition("/")[2]
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))
