"""The table of a corpus of pairs, in whose store sources and targets take turns."""

import dataclasses
import logging
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.store import Location
from hf_multifile.checks import require
from hf_multifile.data.layout import Frame, Layout
from hf_multifile.data.row_formats.base import Item
from hf_multifile.data.row_formats.pair import Pair
from hf_multifile.data.table import Account, RowTable, call_text, finish_text
from hf_multifile.errors import BadRecordError
from hf_multifile.options import PairOptions

logger = logging.getLogger(__name__)


class PairTable(RowTable):
    def __init__(self, corpus: Corpus, max_length: int, options: PairOptions) -> None:
        self.corpus, self.longest, self.options = corpus, max_length, options
        self.corpora, self.format = [corpus], Pair()

    @cached_property
    def size(self) -> int:
        return len(self._kept)

    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        return np.minimum(self._sizes_of(rows) + self._specials, self.longest).max(axis=1)

    def item(self, row: int) -> Item:
        item, entry = {}, 2 * self._kept.item(row)
        for side, extra in enumerate(self._specials.tolist()):
            specials, (start, stop) = (
                self.corpus.specials[side],
                self._layout.documents.offsets[entry + side :][:2].tolist(),
            )
            ids = self._layout.read(start, min(stop, start + self.longest - extra))
            wrapped = np.concatenate([specials.prefix, ids, specials.suffix]).astype(np.int64)
            item["labels" if side else "input_ids"] = torch.from_numpy(wrapped)
        return item

    def locate(self, row: int) -> list[Location]:
        return [self.corpus.store.locate(2 * self._kept.item(row))]

    def account(self, rows: np.ndarray | None) -> Account:
        sizes = self._sizes_of(rows)
        served = int(np.minimum(sizes, self.longest - self._specials).sum())
        documents, added = len(self._sizes if rows is None else rows), len(sizes) * int(self._specials.sum())
        return Account(documents, served, added, 0, {"truncated": sizes.sum() - served})

    def leftovers(self) -> dict[str, int]:
        short, long = self._left_out
        return {
            f"in {short.sum():,} pair(s) under min_tokens": self._sizes[short].sum(),
            f"in {long.sum():,} pair(s) over max_length": self._sizes[long].sum(),
        }

    def identity(self, rows: np.ndarray | None) -> Any:
        lengths, wraps = self.lengths(rows), [(side.prefix, side.suffix) for side in self.corpus.specials]
        return self.corpus.store.checksum, wraps, int(lengths.max(initial=0)), int(lengths.sum())

    def describe(self, name: str) -> str:
        return call_text(name, self.corpus, f"max_length={self.longest}", self.options)

    def for_evaluation(self) -> RowTable:
        if self.size == len(self._sizes):
            return self
        logger.warning(
            f"Evaluation keeps the {len(self._sizes) - self.size:,} pair(s) that this dataset drops for their length, "
            f"truncated to max_length={self.longest}. Its predictions have a row for each of them too."
        )
        return PairTable(
            self.corpus, self.longest, dataclasses.replace(self.options, too_long="truncate", min_tokens=1)
        )

    def _sizes_of(self, rows: np.ndarray | None) -> np.ndarray:
        return self._sizes[self._kept if rows is None else self._kept[rows]]

    @cached_property
    def _layout(self) -> Layout:
        finish_text(self.corpus)
        layout = Layout(self.corpus.store, Frame(), 0)
        layout.extend()
        return layout

    @cached_property
    def _sizes(self) -> np.ndarray:
        """Each pair's own tokens, in two columns, or in one for sources alone."""
        sizes = self._layout.documents.sizes.reshape(-1, 2)
        if not sizes[:, 1].any():
            return sizes[:, :1]
        if not sizes[:, 1].all():
            where = self.corpus.store.locate(2 * int(sizes[:, 1].argmin()))
            raise BadRecordError(*where, "it has no target, while other files have", "Give every file two columns.")
        return sizes

    @cached_property
    def _specials(self) -> np.ndarray:
        counts = np.array([len(side.prefix + side.suffix) for side in self.corpus.specials[: self._sizes.shape[1]]])
        require(self.longest > counts.max(), "max_length", f"over the {counts.max()} special tokens", self.longest)
        return counts

    @cached_property
    def _left_out(self) -> tuple[Any, Any]:
        """Which pairs are dropped as too short, and which as too long."""
        short = (self._sizes < self.options.min_tokens).any(axis=1)
        long = (self._sizes + self._specials > self.longest).any(axis=1) & ~short
        if self.options.too_long == "error" and long.any():
            pair = int(long.argmax())
            cause = f"a side has {(self._sizes[pair] + self._specials).max()} tokens, over max_length={self.longest}"
            remedy = 'Raise max_length, or pass too_long="drop" or "truncate".'
            raise BadRecordError(*self.corpus.store.locate(2 * pair), cause, remedy)
        return short, long & (self.options.too_long == "drop")

    @cached_property
    def _kept(self) -> np.ndarray:
        short, long = self._left_out
        kept = np.flatnonzero(~(short | long))
        if not len(kept):
            raise ValueError(
                f"No pair is left: {short.sum():,} are under min_tokens={self.options.min_tokens} and "
                f"{long.sum():,} are over max_length={self.longest}."
            )
        return kept
