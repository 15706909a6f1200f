"""Pairs from two files, in which line n of one goes with line n of the other."""

import itertools
from collections.abc import Iterable

from hf_multifile.errors import BadFileError
from hf_multifile.reading.parts import Findings, Numbered, gathered


def parts(sources: Iterable[str], targets: Iterable[str], source_name: str, target_name: str) -> Findings:
    return gathered(_pairs(sources, targets, source_name, target_name), (source_name, target_name))


def _pairs(sources: Iterable[str], targets: Iterable[str], source_name: str, target_name: str) -> Numbered:
    """Blank lines at the very end of either file do not count."""
    counts, unequal = [0, 0], False
    for number, pair in enumerate(itertools.zip_longest(sources, targets), 1):
        counts = [count + (side is not None) for count, side in zip(counts, pair, strict=True)]
        if None not in pair:
            yield number, pair
        else:
            unequal = unequal or any(side and side.strip() for side in pair)
    if unequal:
        cause = f"has {counts[0]} lines but {target_name} has {counts[1]}"
        raise BadFileError(source_name, cause, "Line-aligned files need one target line for each source line.")
