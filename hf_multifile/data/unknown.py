"""Measures how much of a corpus is the unknown token, which shows a tokenizer that does not know the language."""

import math
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.index import TokenIndex
from hf_multifile.data.table import CorpusTable

MANY_UNKNOWN = 0.01  # a larger share is worth a warning
_MOST_RUNS = 256  # that a sample takes tokens from


class Unknown(NamedTuple):
    """Holds the share of the unknown token in one text of the records, and where it occurs first."""

    side: str | None  # of a pair
    token: str
    share: float
    file: str
    line: int

    def describe(self) -> str:
        """Return the words that follow "12% of the"."""
        tokens = {"source": "input tokens", "target": "target tokens", None: "tokens"}[self.side]
        return f"{tokens} are {self.token}, as in {self.file}, line {self.line}"


def find_unknown(table: CorpusTable, sample: int) -> list[Unknown]:
    """Search about `sample` tokens, from all over what is tokenized so far. A text without any gets no entry."""
    table.corpus.open()
    sides = ("source", "target") if table.kind.has_target_text else (None,)
    found = (
        _search(table.corpus.token_index, tokenizer, side, slice(column, None, table.entries_per_record), sample)
        for column, (side, tokenizer) in enumerate(zip(sides, table.corpus.tokenizers, strict=False))
    )
    return [each for each in found if each]


def _search(index: TokenIndex, tokenizer: Any, side: str | None, entries: slice, sample: int) -> Unknown | None:
    """Search these `entries` at the start of evenly spaced runs."""
    unknown = tokenizer.unk_token_id
    if unknown in (None, tokenizer.eos_token_id, tokenizer.bos_token_id) or not index.runs:  # GPT-2 knows every byte
        return None
    step = math.ceil(len(index.runs) / _MOST_RUNS) if index.tokens > sample else 1
    fraction = min(sample * step / max(index.tokens, 1), 1)
    count = total = 0
    example = None
    for run, first in list(zip(index.runs, index.run_starts, strict=False))[::step]:
        piece = index.open(run)
        starts = piece.starts[run.first : run.first + run.entries + 1].astype(np.int64)
        starts = starts.clip(max=starts[0] + math.ceil(run.tokens * fraction))
        places = starts[0] + np.flatnonzero(piece.tokens[starts[0] : starts[-1]] == unknown)
        counts = np.diff(places.searchsorted(starts))[entries]
        count, total = count + int(counts.sum()), total + int(np.diff(starts)[entries].sum())
        if example is None and counts.any():
            example = index.locate(first + range(run.entries)[entries][np.flatnonzero(counts)[0]])
    return example and Unknown(side, str(tokenizer.unk_token), count / total, *example)
