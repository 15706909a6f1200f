"""MultiFilePairDataset: sources and targets for translation and other sequence-to-sequence tasks."""

import copy
import dataclasses
import logging
import operator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_multifile.data.base import Item, Rows, Tally, refuse_unknown, require_text
from hf_multifile.data.collators import PairCollator, label_shifter
from hf_multifile.data.layout import Documents, Frame, Layout
from hf_multifile.data.report import Report
from hf_multifile.errors import BadRecordError
from hf_multifile.options import PairOptions, require
from hf_multifile.reading.files import Patterns
from hf_multifile.reading.parts import PartReader, Reading
from hf_multifile.tokens import definition
from hf_multifile.tokens.corpus import Corpus
from hf_multifile.tokens.store import Location

logger = logging.getLogger(__name__)


class MultiFilePairDataset(Rows):
    """Pairs whose `input_ids` equal `tokenizer(source)` and whose `labels` equal `tokenizer(text_target=target)`.

    They come from lines of two tab-separated columns, from named `columns`, or from line-aligned `target_files`.
    One column gives rows without labels, for inference.

    Args:
        max_length: the longest side, special tokens included.
        **options: `columns`, `source_prefix`, `min_tokens`, `too_long`, and `MultiFileDataset`'s options for reading
            and for the cache.
    """

    def __init__(
        self,
        data_files: Patterns,
        tokenizer: Any,
        max_length: int,
        *,
        target_files: Patterns | None = None,
        target_tokenizer: Any = None,
        **options: Any,
    ) -> None:
        self._options, reading = PairOptions.take(options), Reading.take(options)
        refuse_unknown(options, "MultiFilePairDataset")
        self.max_length = operator.index(max_length)
        require(max_length > 0, "max_length", "positive", max_length)
        require(reading.sample_by in (None, "line"), "sample_by", '"line" for pairs', reading.sample_by)
        if target_files is not None and (self._options.columns or reading.reader):
            raise ValueError("target_files are read line by line, so they do not go with columns= or reader=.")
        source = definition.load(tokenizer)
        tokenizers = [source, source if target_tokenizer is None else definition.load(target_tokenizer)]
        reader = PartReader(reading, self._options.columns, pairs=True)
        self._corpus = Corpus(data_files, tokenizers, reader, target_files, self._options.source_prefix)

    def __len__(self) -> int:
        return len(self._kept)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The longer side of every row. No token is read."""
        return np.minimum(self._sizes[self._kept] + self._specials, self.max_length).max(axis=1)

    @property
    def report(self) -> Report:
        """What became of every token, on both sides. It prints as a table."""
        tally, (short, long) = self._tally(np.arange(len(self))), self._left_out
        dropped = {"truncated": self._sizes[self._kept].sum() - tally.served}
        if self._owns_leftovers:
            dropped[f"in {short.sum():,} pair(s) under min_tokens"] = self._sizes[short].sum()
            dropped[f"in {long.sum():,} pair(s) over max_length"] = self._sizes[long].sum()
        return self._report(len(self) if self._choices else len(self._sizes), tally, dropped)

    def collator(self, *, model: Any = None, pad_to_max_length: bool = False, **options: Any) -> PairCollator:
        """The collator for these rows. With `model` it adds `decoder_input_ids`, which label smoothing needs."""
        shift, pad_to = None if model is None else label_shifter(model), self.max_length * pad_to_max_length
        return PairCollator(pad_id=self._corpus.input_specials.pad, pad_to=pad_to, shift=shift, **options)

    @property
    def _kind(self) -> str:
        return "pairs"

    def _corpora(self) -> list[Corpus]:
        return [self._corpus]

    @cached_property
    def _layout(self) -> Layout:
        self._corpus.finish()
        require_text(self._corpus)
        layout = Layout(self._corpus.store, Frame(), 0)
        layout.extend()
        return layout

    @property
    def _sides(self) -> Documents:
        """Source and target take turns."""
        return self._layout.documents

    @cached_property
    def _sizes(self) -> np.ndarray:
        """Each pair's own tokens, in two columns, or in one for sources alone."""
        sizes = self._sides.sizes.reshape(-1, 2)
        if not sizes[:, 1].any():
            return sizes[:, :1]
        if not sizes[:, 1].all():
            where = self._corpus.store.locate(2 * int(sizes[:, 1].argmin()))
            raise BadRecordError(*where, "it has no target, while other files have", "Give every file two columns.")
        return sizes

    @cached_property
    def _specials(self) -> np.ndarray:
        counts = np.array([len(side.prefix + side.suffix) for side in self._corpus.specials[: self._sizes.shape[1]]])
        require(
            self.max_length > counts.max(), "max_length", f"over the {counts.max()} special tokens", self.max_length
        )
        return counts

    @cached_property
    def _left_out(self) -> tuple[Any, Any]:
        """Which pairs are dropped as too short, and which as too long."""
        short = (self._sizes < self._options.min_tokens).any(axis=1)
        long = (self._sizes + self._specials > self.max_length).any(axis=1) & ~short
        if self._options.too_long == "error" and long.any():
            pair = int(long.argmax())
            cause = f"a side has {(self._sizes[pair] + self._specials).max()} tokens, over max_length={self.max_length}"
            remedy = 'Raise max_length, or pass too_long="drop" or "truncate".'
            raise BadRecordError(*self._corpus.store.locate(2 * pair), cause, remedy)
        return short, long & (self._options.too_long == "drop")

    @cached_property
    def _kept(self) -> np.ndarray:
        short, long = self._left_out
        kept = np.flatnonzero(~(short | long))
        if not len(kept):
            raise ValueError(
                f"No pair is left: {short.sum():,} are under min_tokens={self._options.min_tokens} and "
                f"{long.sum():,} are over max_length={self.max_length}."
            )
        for choice in self._choices:
            kept = kept[choice.rows(len(kept))]
        return kept

    def _for_evaluation(self) -> "MultiFilePairDataset":
        if self._choices or len(self) == len(self._sizes):
            return self
        logger.warning(
            f"Evaluation keeps the {len(self._sizes) - len(self):,} pair(s) that this dataset drops for their length, "
            f"truncated to max_length={self.max_length}. Its predictions have a row for each of them too."
        )
        whole = copy.copy(self)
        whole._options = dataclasses.replace(self._options, too_long="truncate", min_tokens=1)
        return whole

    def _item(self, row: int) -> Item:
        item, entry = {}, 2 * self._kept.item(row)
        for side, extra in enumerate(self._specials.tolist()):
            specials, (start, stop) = self._corpus.specials[side], self._sides.offsets[entry + side :][:2].tolist()
            ids = self._layout.read(start, min(stop, start + self.max_length - extra))
            wrapped = np.concatenate([specials.prefix, ids, specials.suffix]).astype(np.int64)
            item["labels" if side else "input_ids"] = torch.from_numpy(wrapped)
        return item

    def _locate(self, row: int) -> list[Location]:
        return [self._corpus.store.locate(2 * self._kept.item(row))]

    def _tally(self, rows: np.ndarray) -> Tally:
        served = np.minimum(self._sizes[self._kept[rows]], self.max_length - self._specials).sum()
        return Tally(int(served), len(rows) * int(self._specials.sum()), 0)

    def _identity(self) -> Any:
        wraps = [(side.prefix, side.suffix) for side in self._corpus.specials]
        return self._corpus.store.checksum, wraps, int(self.lengths.max()), int(self.lengths.sum())
