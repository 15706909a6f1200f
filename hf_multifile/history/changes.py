"""Compares two starts of a run, or of two runs, by their files and their settings."""

from collections.abc import Iterator
from typing import Any

# These decide which records a file gives, so with another value every file may have other tokens.
DECIDE_RECORDS = (
    "filters",
    "text_column",
    "text_template",
    "columns",
    "field",
    "sample_by",
    "take_tokens",
    "tokenizer",
)


def changed_files(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[str]]:
    """Return the files that were added, removed and edited, given a checksum of each."""
    return {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "edited": [name for name in new if old.get(name, new[name]) != new[name]],
    }


def changes_between(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each difference between two starts, which have "settings" and "files"."""
    settings = [name for name, value in new["settings"].items() if old["settings"].get(name, value) != value]
    settings += sorted(name for name in old["settings"].keys() ^ new["settings"].keys() if name.startswith("phase"))
    if old["files"] is not None and new["files"] is not None:
        is_read_alike = not any(name.rpartition(".")[2] in DECIDE_RECORDS for name in settings)
        for change, names in changed_files(old["files"], new["files"]).items():
            yield from ((change, name) for name in names if change != "edited" or is_read_alike)
    yield from (("setting", name) for name in settings)
