"""Computes the causal, packed and masked rows of a corpus of texts."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hf_multifile.checks import require
from hf_multifile.data import cutting
from hf_multifile.data.arrays import count_up, offsets
from hf_multifile.data.collators import MASKED_ROWS, PACKED_ROWS, Columns
from hf_multifile.data.cutting import Cut, Geometry, lengths_of
from hf_multifile.data.documents import SPAN, Texts
from hf_multifile.data.lines import Portion
from hf_multifile.data.source import Narrow, Source
from hf_multifile.data.table import Table
from hf_multifile.options import RowOptions
from hf_multifile.utils import digest

OWN_WRAPPING = "special tokens that the rows add anyway"  # a reason in the report
_SHORT = "in documents under min_tokens"


class TextSource(Source):
    """Cuts texts by `chunking`. A masked row is wrapped in special tokens, with a separator between two documents."""

    dataset_name = "MultiFileDataset"
    limit_name = "block_size"
    documents: Texts
    options: RowOptions

    @cached_property
    def geometry(self) -> Geometry:
        is_masked = self.row_kind == MASKED_ROWS
        least = self._wrapping + self.options.overlap + (2 if is_masked else 1)  # a row holds more than a separator
        require(self.longest >= least, "block_size", f"at least {least} with this tokenizer", self.longest)
        width = self.longest - self._wrapping
        return Geometry(width, self.options.overlap, width > 1 and not is_masked)  # a masked row scores its first token

    @cached_property
    def separator(self) -> int:
        """Count the tokens after each document that are served only between two documents of a row."""
        return len(self.documents.specials.suffix) if self.row_kind == MASKED_ROWS else 0

    def limit_steps(self) -> dict[str, Narrow]:
        steps: dict[str, Narrow] = {_SHORT: self._long_enough}
        return steps | {"truncated": self._truncated} if self.options.chunking == "truncate" else steps

    def cut(self, spans: Iterable[np.ndarray]) -> Iterator[Cut]:
        if self.options.chunking == "pack":
            return cutting.pack(spans, self.geometry, self._kept_on_disk)
        if self.options.chunking != "concat":
            return cutting.split(map(self._without_separators, spans), self.geometry)
        # Of a side of a split that fills no row, the partial one is all there is.
        drops = self.options.drop_remainder and not (self.splits and self._fills_no_row())
        return cutting.concat(self._without_last_separator(spans), self.documents.table["width"], self.geometry, drops)

    def finished(self, spans: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        bounds = offsets(counts)
        if self.separator:  # at a row's edge it separates nothing
            ends = self.documents.table["width"][spans["document"]] - self.separator
            edges = np.concatenate([bounds[:-1][(spans["start"] >= ends)[bounds[:-1]]], bounds[1:] - 1])
            spans["stop"][edges] = np.minimum(spans["stop"], ends)[edges]
            spans["context"] = np.minimum(spans["context"], lengths_of(spans))
            is_kept = lengths_of(spans) > 0
            spans, bounds = spans.compress(is_kept), np.unique(offsets(is_kept)[bounds])
        return spans, np.diff(bounds), np.diff(offsets(lengths_of(spans))[bounds]) + self._wrapping

    def read(self, rows: np.ndarray) -> Columns:
        spans, entries = self.spans_of(rows)
        ids, sizes = self.documents.read(spans), entries["length"].tolist()
        if self.row_kind == MASKED_ROWS:
            return self._masked(ids, spans, entries)
        labels = ids.copy()
        if self.row_kind == PACKED_ROWS:  # a token of context is the first of its span too
            labels[(positions := count_up(lengths_of(spans))) == 0] = -100
            return Columns(input_ids=(ids, sizes), labels=(labels, sizes), position_ids=(positions, sizes))
        start = 0
        for size in sizes:  # nothing predicts a row's first token
            labels[start] = -100
            start += size
        if self._has_overlap:
            labels[_context_places(spans)] = -100
        return Columns(input_ids=(ids, sizes), labels=(labels, sizes))

    def portions(self, row: int) -> list[Portion]:
        spans, _ = self.spans_of(np.array([row]))
        documents, lengths = self.documents.table.take(spans["document"]), lengths_of(spans)
        if self._wrapping:
            specials = self.documents.corpus.specials[0]
            lengths[0] += len(specials.prefix)
            lengths[-1] += len(specials.suffix)
        before = (spans["start"] - documents["head"]).clip(0, documents["size"])
        columns = spans["document"].tolist(), before.tolist(), lengths.tolist()
        return [Portion(self.documents, *each) for each in zip(*columns, strict=True)]

    def count(self, spans: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        positions, truncated = lengths_of(spans), np.zeros(len(spans), np.int64)
        positions[offsets(rows["spans"])[:-1]] += self._wrapping
        if self.options.chunking == "truncate":
            documents = self.documents.table.take(spans["document"])
            truncated = (documents["size"] + documents["head"] - self.geometry.width).clip(0, documents["size"])
        return {"positions": positions, "served": self.documents.own_tokens(spans), "truncated": truncated}

    def scored(self, spans: np.ndarray, rows: np.ndarray) -> np.ndarray:
        unscored, firsts = spans["context"].copy(), offsets(rows["spans"])[:-1]
        firsts = np.arange(len(spans)) if self.row_kind == PACKED_ROWS else firsts
        unscored[firsts] = unscored[firsts].clip(1)
        return lengths_of(spans) - unscored

    def in_rows(self, spans: np.ndarray) -> np.ndarray:
        width, overlap, _ = self.geometry
        if self.options.chunking in ("concat", "pack"):
            return lengths_of(spans) / (width - overlap)
        return np.ceil((lengths_of(spans) - self.separator - overlap) / (width - overlap)).clip(1)

    def tokens_in(self, spans: np.ndarray) -> int:
        unwrapped = self.documents.table["other"][spans["document"][spans["start"] == 0]]
        return super().tokens_in(spans) + int(unwrapped.sum())

    def dropped(self) -> dict[str, int]:
        def served() -> int:
            return sum(int(self.documents.own_tokens(spans).sum()) for spans in self.row_spans())

        found, kept, own = super().dropped(), self.leftovers["kept"], self.leftovers["own"]
        remainder = own - self.documents.store.value(digest("served", self.key), served)
        truncated = found.pop("truncated", 0)
        return found | {OWN_WRAPPING: kept - own, "after the last full row": remainder, "truncated": truncated}

    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        lengths = (lengths_of(spans)[self.documents.own_tokens(spans) > 0] for spans in self.spans())
        return {"document": (self.longest, (each + self._wrapping - self.separator for each in lengths))}

    def for_evaluation(self) -> Table:
        drops = self.options.chunking == "concat" and self.options.drop_remainder and not self.given
        return self.with_options(drop_remainder=False) if drops else self

    def why_empty(self) -> str:
        if not self.leftovers["own"]:
            return f"No document has min_tokens={self.options.min_tokens} tokens. Lower it."
        return (
            f"The corpus has {self.leftovers['own']:,} tokens, too few for one row of block_size={self.longest:,}. "
            "Lower block_size, add files, or pass drop_remainder=False."
        )

    @cached_property
    def _wrapping(self) -> int:
        self.documents.corpus.open()
        return len(self.row_kind.wrapping(self.documents.corpus.specials[0]))

    @cached_property
    def _has_overlap(self) -> bool:
        return self.options.overlap > 0 or self.given is not None  # a plan of an earlier time may have had another

    @cached_property
    def _is_mark(self) -> np.ndarray:
        """Tell, for each id up to one beyond the last special token, whether it must never be masked."""
        marks = self.documents.corpus.specials[0].marks
        return np.isin(np.arange(max(marks, default=0) + 2), marks).astype(np.int64)

    def _long_enough(self, spans: np.ndarray) -> np.ndarray:
        """Leave out short documents, and what a filter has left of a document if that is only special tokens."""
        is_long = self.documents.table["size"][spans["document"]] >= self.options.min_tokens
        return spans.compress(is_long & (self.documents.own_tokens(spans) > 0))

    def _truncated(self, spans: np.ndarray) -> np.ndarray:
        spans = spans.compress(spans["start"] < self.geometry.width)
        spans["stop"] = np.minimum(spans["stop"], self.geometry.width)
        return spans

    def _fills_no_row(self) -> bool:
        positions = 0
        return not any(
            (positions := positions + lengths_of(spans).sum()) >= self.geometry.width + self.separator
            for spans in self.kept_spans()
        )

    def _without_separators(self, spans: np.ndarray) -> np.ndarray:
        spans = spans.copy()
        spans["stop"] = np.minimum(spans["stop"], self.documents.table["width"][spans["document"]] - self.separator)
        return spans

    def _without_last_separator(self, given: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        last = None
        for spans in given:
            yield from [] if last is None else [last]
            last = spans
        if last is not None:
            yield np.concatenate([last[:-1], self._without_separators(last[-1:])])

    def _kept_on_disk(self, spans: Iterable[np.ndarray]) -> np.ndarray:
        blocks = lambda: ({"spans": each} for each in spans)  # noqa: E731
        return self.documents.store.get(digest("unpacked", self.key), blocks, spans=SPAN).arrays["spans"]

    def _masked(self, inner: np.ndarray, spans: np.ndarray, rows: np.ndarray) -> Columns:
        """Wrap each row in special tokens as BERT does, and mark those and the context."""
        specials, sizes = self.documents.corpus.specials[0], rows["length"].tolist()
        prefix, suffix = (np.array(ids, np.int64) for ids in (specials.prefix, specials.suffix))
        parts: list[Any] = []
        start = 0
        for size in sizes:
            parts += prefix, inner[start : (start := start + size - self._wrapping)], suffix
        ids = np.concatenate(parts)
        marks = self._is_mark.take(ids, mode="clip")
        if self._has_overlap:
            before = (np.arange(len(rows)) * self._wrapping + len(prefix)).repeat(rows["spans"])
            marks[_context_places(spans, before)] = 1
        return Columns(input_ids=(ids, sizes), special_tokens_mask=(marks, sizes))


def _context_places(spans: np.ndarray, shifts: Any = 0) -> np.ndarray:
    return count_up(spans["context"], offsets(lengths_of(spans))[:-1] + shifts)
