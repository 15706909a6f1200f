"""Counts the lengths of documents and of rows for `inspect`, a block at a time so as to save memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hf_multifile.data.source import Source

_MOST_ROW_BARS = 10
_BLOCK_ROWS = 1 << 20


def document_histograms(tables: Sequence[Source]) -> list[dict[str, Any]]:
    """Return a histogram of these tables' documents, and one of their conversations, inputs or targets."""
    lengths = [table.document_lengths() for table in tables]
    histograms = []
    for name, limit in {name: limit for each in lengths for name, (limit, _) in each.items()}.items():
        blocks = itertools.chain.from_iterable(each[name][1] for each in lengths if name in each)
        histograms.append({"of": name, "limit": limit, "bars": _doubling_bars(blocks, limit)})
    return histograms


def row_histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Count the rows' lengths in bars of equal width."""
    low, high = int(lengths.min()), int(lengths.max())
    step = math.ceil((high - low + 1) / _MOST_ROW_BARS)
    counts = np.zeros((high - low) // step + 1, np.int64)
    for start in range(0, len(lengths), _BLOCK_ROWS):
        counts += np.bincount((lengths[start : start + _BLOCK_ROWS] - low) // step, minlength=len(counts))
    starts = range(low, high + 1, step)
    return [{"from": at, "to": min(at + step - 1, high), "rows": int(n)} for at, n in zip(starts, counts, strict=True)]


def _doubling_bars(blocks: Iterable[np.ndarray], limit: int) -> list[dict[str, int]]:
    """Count lengths in bars that are each twice as wide as the one before. One of them ends at `limit`."""
    halves = [limit >> times for times in reversed(range(limit.bit_length()))]
    ends = np.array(halves + [limit << times for times in range(1, 63 - limit.bit_length())])
    documents, tokens = np.zeros((2, len(ends)), np.int64)
    shortest, longest = int(ends[-1]), 0
    for lengths in filter(len, blocks):
        bars = ends.searchsorted(lengths)
        documents += np.bincount(bars, minlength=len(ends))
        tokens += np.bincount(bars, lengths, len(ends)).astype(np.int64)
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    starts = np.append(0, ends[:-1]) + 1
    columns = {"from": starts.clip(shortest), "to": ends.clip(0, longest), "documents": documents, "tokens": tokens}
    filled = np.flatnonzero(documents)
    return [{name: int(values[at]) for name, values in columns.items()} for at in range(filled[0], filled[-1] + 1)]
