"""Measures how much of a corpus is the unknown token, which shows a tokenizer that does not know the language."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hf_multifile.data.documents import Documents
from hf_multifile.data.source import Source
from hf_multifile.utils import digest

MANY_UNKNOWN = 0.01  # a larger share is worth a warning
_WINDOWS = 256  # from which a sample takes its tokens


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


def find_unknown(source: Source, sample: int) -> list[Unknown]:
    """Search about `sample` tokens, from all over a corpus. A text without any gets no entry."""
    documents, sides = source.documents, ("source", "target") if source.kind.has_target_text else (None,)
    found = []
    for column, (side, tokenizer) in enumerate(zip(sides, documents.corpus.tokenizers, strict=False)):
        unknown = tokenizer.unk_token_id
        if unknown not in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):  # GPT-2 knows every byte
            key = digest("unknown", documents.key, column, unknown, sample)
            share, number = documents.store.value(key, partial(_search, documents, column, unknown, sample))
            found += [Unknown(side, str(tokenizer.unk_token), share, *documents.place(number))] if share else []
    return found


def _search(documents: Documents, column: int, unknown: int, sample: int) -> tuple[float, int | None]:
    """Return the share of an id in the records' first or second texts, and the first document that has it."""
    table, count, total, first = documents.table, 0, 0, None
    size = int(table["first"][-1] + table["size"][-1] + table["other"][-1] * (documents.entries > 1))
    edges = np.linspace(0, size, _WINDOWS + 1 if size > sample else 2).astype(np.int64)
    for low, high in zip(edges, np.minimum(edges[1:], edges[:-1] + -(-sample // (len(edges) - 1))), strict=False):
        places = np.arange(low, high)
        numbers = np.maximum(table["first"].searchsorted(places, "right") - 1, 0)
        is_in_text = (places >= table["first"][numbers] + table["size"][numbers]) == bool(column)
        holders = numbers[is_in_text & (documents.tokens(places[:1], places[-1:] + 1) == unknown)]
        count, total = count + len(holders), total + int(is_in_text.sum())
        first = int(holders[0]) if first is None and len(holders) else first
    return count / max(total, 1), first
