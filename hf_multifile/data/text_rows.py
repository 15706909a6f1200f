"""Computes the causal, packed and masked rows of a corpus of documents."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_multifile.cache.corpus import Corpus
from hf_multifile.checks import require
from hf_multifile.data.arrays import among, count_up, distinct, joined, narrow_type
from hf_multifile.data.chunking import (
    Chunking,
    Concat,
    Geometry,
    Isolation,
    Split,
    Truncate,
    context_positions,
    ending_no_span,
)
from hf_multifile.data.collators import MASKED_ROWS, PACKED_ROWS, EndToEnd, Item, Items, Joined, RowKind
from hf_multifile.data.layout import DocumentSpecials, Layout, RowSpans, Span, Spans
from hf_multifile.data.lines import Portion
from hf_multifile.data.packing import Pack
from hf_multifile.data.table import CorpusTable, RowTable
from hf_multifile.options import RowOptions
from hf_multifile.tokens.tokenizer import Specials

OWN_WRAPPING = "special tokens that the rows add anyway"  # a reason in the report
CHUNKINGS: dict[str, type[Chunking]] = {"concat": Concat, "split": Split, "truncate": Truncate, "pack": Pack}


class TextTable(CorpusTable):
    """Reads the spans that a chunking assigns to each row."""

    limit_name = "block_size"
    options: RowOptions
    isolation: Isolation | None = None

    def __init__(self, corpus: Corpus, kind: RowKind, block_size: int, options: RowOptions) -> None:
        super().__init__(corpus, kind, (block_size,), options)

    @cached_property
    def size(self) -> int:
        return self.chunking.rows

    @cached_property
    def chunking(self) -> Chunking:
        self.finish()
        layout = Layout(self.corpus.token_index, self.document_specials(), self.options.min_tokens, self.mask)
        geometry = self.geometry()
        if not layout.tokens:
            raise ValueError(f"No document has min_tokens={self.options.min_tokens} tokens. Lower it.")
        chunking = CHUNKINGS[self.options.chunking](layout, geometry)
        if not chunking.rows:
            raise ValueError(
                f"The corpus has {layout.tokens:,} tokens, too few for one row of block_size="
                f"{self.longest:,}. Lower block_size, add files, or pass drop_remainder=False."
            )
        return chunking

    def document_specials(self) -> DocumentSpecials:
        """Return the special tokens around each document.

        Masked rows have one separator after it, and leave out any wrapping that it has already. The others have what
        the tokenizer puts around a text, but no second BOS, and with `add_eos` one EOS at the end.
        """
        specials = self.corpus.specials[0]
        if self.kind == MASKED_ROWS:
            separators = [id_ for id_ in (specials.sep, *specials.suffix, specials.eos) if id_ is not None]
            unwrap = next(reversed(specials.prefix), None), next(iter(separators), None)
            return DocumentSpecials(suffix=tuple(separators[:1]), unwrap=unwrap)
        merge_bos = len(specials.prefix) == 1
        if not self.options.add_eos or specials.eos is None:
            return DocumentSpecials(specials.prefix, specials.suffix, merge_bos=merge_bos)
        suffix = specials.suffix if specials.eos in specials.suffix else (*specials.suffix, specials.eos)
        return DocumentSpecials(specials.prefix, suffix, merge_eos=len(suffix) == 1, merge_bos=merge_bos)

    def geometry(self) -> Geometry:
        is_masked = self.kind == MASKED_ROWS
        wrapping = len(self.kind.wrapping(self.corpus.specials[0]))
        least = wrapping + self.options.overlap + (2 if is_masked else 1)  # a row must hold more than a separator
        require(self.longest >= least, "block_size", f"at least {least} with this tokenizer", self.longest)
        width = self.longest - wrapping
        separator = len(self.document_specials().suffix) if is_masked else 0
        adds_context = width > 1 and not is_masked  # only a masked row scores its first token
        return Geometry(width, self.options.overlap, separator, self.options.drop_remainder, adds_context)

    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        if rows is None and not self._trims:
            lengths = self.chunking.lengths()  # equal lengths take no memory
            return lengths.astype(narrow_type(self.longest)) + self._wrapping if self._wrapping else lengths
        parts = (spans.lengths() + self._wrapping for spans in self._in_blocks(rows))
        return joined(parts, self.size if rows is None else len(rows), self.longest)

    def items(self, rows: list[int]) -> Items:
        layout = self.chunking.layout
        if self.kind == MASKED_ROWS:
            specials, is_mark = self.corpus.specials[0], self._is_mark
            return [_masked_row(layout, specials, is_mark, span) for (span,) in map(self._row, rows)]
        read = _packed_rows if self.kind == PACKED_ROWS else _causal_rows
        return Joined.of(read, [(layout, self._row(row)) for row in rows])

    def portions(self, row: int) -> list[Portion]:
        layout, spans = self.chunking.layout, self._row(row)
        if self._trims:
            [(start, stop, _)] = spans
            marks = np.zeros(stop - start, bool)
            layout.read(start, stop, marks)
            spans = [(start + marks.item(0), stop - marks.item(-1), 0)]
        parts = (part for start, stop, _ in spans for part in layout.portions(start, stop))
        found = [Portion(self.corpus, entry, offset, length) for entry, offset, length in parts]
        if self._wrapping and found:
            specials = self.corpus.specials[0]
            for at, added in (0, specials.prefix), (-1, specials.suffix):
                found[at] = found[at]._replace(length=found[at].length + len(added))
        return found

    def counts(self, rows: np.ndarray | None) -> dict[str, Any]:
        chunking, whole = self.chunking, self.mask or self.corpus.token_index
        truncated = chunking.truncated(rows)
        if rows is None and not self._trims:  # this needs no array over the rows or the documents
            served = whole.tokens - sum(self.leftovers().values()) - truncated
            total, repeated = chunking.total + chunking.rows * self._wrapping, chunking.repeated
        else:
            total, served, repeated, touched = self._count_spans(rows)
        return {
            "documents": whole.documents if rows is None else touched,
            "tokens_served": served,
            "tokens_added": total - served - repeated,
            "tokens_repeated": repeated,
            "dropped": {"truncated": truncated},
        }

    def scored_tokens(self, rows: np.ndarray | None) -> int:
        """Count the labels of causal or packed rows. A span's first token has none, and neither has its context."""
        return sum(int((spans.stops - spans.starts - spans.context.clip(1)).sum()) for spans in self._in_blocks(rows))

    def documents_in(self, rows: np.ndarray) -> np.ndarray:
        """Tell, for each document of the whole corpus, whether these rows hold a part of it."""
        layout = self.chunking.layout
        touched = np.zeros(layout.documents.total, bool)
        for spans in self._in_blocks(rows):
            layout.documents.mark(touched, spans.starts + spans.context, spans.stops)
        is_held = layout.is_kept()
        is_held[is_held.copy()] = touched
        return is_held

    def leftovers(self) -> dict[str, int]:
        layout = self.chunking.layout
        return {
            "in documents under min_tokens": (self.mask or layout.token_index).tokens
            - layout.tokens
            - layout.unwrapped,
            OWN_WRAPPING: layout.unwrapped,
            "after the last full row": self.chunking.remainder(),
        }

    def for_evaluation(self) -> RowTable:
        drops = self.options.chunking == "concat" and self.options.drop_remainder
        return self.with_options(drop_remainder=False) if drops else self

    def identity(self, rows: np.ndarray | None) -> Any:
        identity = self.corpus.token_index.checksum, self.shape(), self.chunking.layout.length
        return (*identity, "lent tokens") if self._has_lone_tokens else identity

    def shape(self) -> tuple:
        """Return the settings that turn the open corpus's documents into rows, for fingerprints."""
        around, wrapping = self.document_specials(), self.kind.wrapping(self.corpus.specials[0])
        return self.options.chunking, self.longest, self.options.overlap, (around.prefix, around.suffix), wrapping

    def isolated(self, rows: np.ndarray) -> RowTable:
        if not self.chunking.repeated:
            return self
        table = copy.copy(self)
        table.chunking = self.chunking
        table.isolation = Isolation(self.chunking, distinct(rows))
        return table

    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        added = self._wrapping - self.chunking.separator
        layout = Layout(self.corpus.token_index, self.document_specials(), 1, self.mask)
        return {"document": (self.longest, (block.widths + added for block in layout.sizes_in_blocks()))}

    @cached_property
    def _is_mark(self) -> np.ndarray:
        """Tell, for each id up to one beyond the last special token, whether it must never be masked."""
        marks = self.corpus.specials[0].marks
        return np.isin(np.arange(max(marks, default=0) + 2), marks)

    @property
    def _wrapping(self) -> int:
        return self.longest - self.chunking.width

    @property
    def _has_lone_tokens(self) -> bool:
        """Tell whether some row has the token before it as context, because it would have nothing to score."""
        return self.chunking.repeated > 0 and not self.options.overlap

    @property
    def _trims(self) -> bool:
        """Tell whether a separator can fall at a row's edge, where it separates nothing and is left out."""
        return self.chunking.separator > 0 and self.chunking.cuts_anywhere

    def _row(self, row: int) -> list[Span]:
        spans = self.chunking.row(row)
        return list(map(self.isolation.span, spans)) if self.isolation else spans

    def _take(self, rows: np.ndarray) -> Spans:
        """Return the spans of many rows as they are served, without a separator at a row's edge."""
        spans = self.chunking.take(rows)
        if self.isolation:
            spans = self.isolation.spans(spans)
        if not self._trims:
            return spans
        offsets = self.chunking.layout.documents.offsets
        leads, trails = among(spans.starts + 1, offsets), among(spans.stops, offsets)
        starts = spans.starts + leads
        stops = np.maximum(spans.stops - trails, starts)
        return Spans(starts, stops, np.clip(spans.context - leads, 0, stops - starts))

    def _in_blocks(self, rows: np.ndarray | None) -> Iterator[Spans]:
        return map(self._take, self.chunking.in_blocks(rows))

    def _count_spans(self, rows: np.ndarray | None) -> tuple[int, int, int, int]:
        """Count the rows' positions, the tokens that they serve and repeat, and the documents that they touch."""
        documents = self.chunking.layout.documents
        touched = np.zeros(documents.total, bool)
        total = served = repeated = 0
        for spans in self._in_blocks(rows):
            total += int(spans.lengths().sum()) + spans.rows * self._wrapping
            served += documents.own_tokens(spans.starts + spans.context, spans.stops)
            repeated += int(spans.context.sum())
            documents.mark(touched, spans.starts, spans.stops)
        if self._has_lone_tokens:  # a context token is no repeat unless the row that ends with it is among these
            own = ending_no_span(context_positions(self._in_blocks(rows)), self._in_blocks(rows))
            served += documents.own_tokens(own, own + 1)
            repeated -= len(own)
        return total, served, repeated, int(np.count_nonzero(touched))


class GrowingTable(TextTable):
    """Serves the `concat` rows of a corpus that is still being tokenized. A row waits only for its own tokens."""

    def __init__(self, table: TextTable) -> None:
        super().__init__(table.corpus, table.kind, table.longest, table.options)
        self.whole = table

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.whole.size

    @property
    def chunking(self) -> Chunking:  # type: ignore[override]
        """Return the chunking of what is tokenized so far. It has no partial row until tokenizing has ended."""
        self.corpus.open()
        if self.corpus.complete:
            return self.whole.chunking
        if self._layout.token_index is not self.corpus.token_index:  # the corpus started over after an error
            del self._layout
        self._layout.extend()
        return Concat(self._layout, self.geometry()._replace(drop_remainder=True))

    def wait(self, rows: int) -> int:
        """Wait for that many rows and return their number, which is lower only if the corpus has no more."""
        while not self.corpus.complete and self.chunking.rows < rows:
            self.corpus.advance(wait=True)
        return min(rows, self.size) if self.corpus.complete else rows

    def checked(self, row: int) -> int:
        return row if row >= 0 and self.wait(row + 1) > row else super().checked(row)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.corpus.token_index, self.document_specials(), self.options.min_tokens)


def _causal_rows(rows: list[RowSpans]) -> EndToEnd:
    """Read rows whose `labels` are their ids, except that the first token and the context are not scored."""
    ids, sizes = Layout.read_rows(rows)
    labels, at = ids.copy(), 0
    if len(sizes) > len(rows):  # after a change of the data, a row may join several spans
        sizes = [sum(stop - start for start, stop, _ in spans) for _, spans in rows]
    for size, (_, spans) in zip(sizes, rows, strict=True):
        context = spans[0][2]
        labels[slice(at, at + context) if context else at] = -100
        at += size
    return {"input_ids": ids, "labels": labels}, sizes


def _packed_rows(rows: list[RowSpans]) -> EndToEnd:
    """Read rows whose `position_ids` restart at each document, whose first token is not scored."""
    ids, sizes = Layout.read_rows(rows)
    positions, labels = count_up(np.array(sizes, np.int64)), ids.copy()
    labels[positions == 0] = -100
    lengths = [sum(stop - start for start, stop, _ in spans) for _, spans in rows]
    return {"input_ids": ids, "labels": labels, "position_ids": positions}, lengths


def _masked_row(layout: Layout, specials: Specials, is_mark: np.ndarray, span: Span) -> Item:
    """Read a row and wrap it in special tokens as BERT does. A separator at the row's edge is left out."""
    start, stop, context = span
    marks = np.zeros(stop - start, bool)
    ids = layout.read(start, stop, marks)
    inner = slice(1 if marks[0] else 0, -1 if marks[-1] else None)
    marks[:context] = True
    ids = np.concatenate([specials.prefix, ids[inner], specials.suffix]).astype(np.int64, copy=False)
    mask = np.ones(len(ids), np.int64)
    mask[len(specials.prefix) : len(ids) - len(specials.suffix)] = marks[inner]
    mask |= is_mark.take(ids, mode="clip")
    return {"input_ids": torch.from_numpy(ids), "special_tokens_mask": torch.from_numpy(mask)}
