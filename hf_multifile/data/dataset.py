"""MultiFileDataset: rows for causal and masked language modeling."""

import operator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_multifile.data import collators, plans
from hf_multifile.data.base import Item, Rows, Tally, refuse_unknown, require_text
from hf_multifile.data.isolation import check_isolation
from hf_multifile.data.layout import Documents, Frame, Layout
from hf_multifile.data.packing import pack
from hf_multifile.data.plans import Blocks, Spans
from hf_multifile.data.report import Report
from hf_multifile.data.stream import RowStream
from hf_multifile.data.windows import Windows
from hf_multifile.options import RowOptions, require
from hf_multifile.reading.files import Patterns
from hf_multifile.reading.parts import PartReader, Reading
from hf_multifile.tokens import definition
from hf_multifile.tokens.corpus import Corpus
from hf_multifile.tokens.store import Location


class MultiFileDataset(Rows):
    """The files that `data_files` matches, as rows of at most `block_size` token ids.

    The constructor lists the files and reads none. The first `len()`, item or `prepare()` tokenizes what the cache
    lacks. A document's ids are exactly `tokenizer(document, add_special_tokens=False)["input_ids"]`.

    Args:
        data_files: a glob, path, folder, fsspec URL or `"archive::pattern"`, or a list of them.
        tokenizer: a transformers tokenizer, or a name or folder for `AutoTokenizer`.
        block_size: the longest row, special tokens included.
        **options: for the rows `chunking`, `overlap`, `drop_remainder`, `mlm`, `add_eos`, `min_tokens`; for reading
            `sample_by`, `text_column`, `delimiter`, `file_format`, `encoding`, `reader`, `reader_version`,
            `on_bad_record`, `storage_options`; for the cache `token_cache_dir`, `overwrite_cache`, `num_proc`.
            `hf_multifile.options` has their defaults and meanings.
    """

    def __init__(self, data_files: Patterns, tokenizer: Any, block_size: int, **options: Any) -> None:
        self._options, reading = RowOptions.take(options), Reading.take(options)
        refuse_unknown(options, "MultiFileDataset")
        self.block_size = operator.index(block_size)
        require(
            block_size > self._options.overlap, "block_size", f"more than overlap ({self._options.overlap})", block_size
        )
        reading.sample_by = reading.sample_by or (
            "line" if self._options.chunking in ("split", "truncate") else "document"
        )
        self._corpus = Corpus(data_files, [definition.load(tokenizer)], PartReader(reading, [reading.text_column]))

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, rows: list[int]) -> list[Item]:
        """A DataLoader's way in. Full causal rows are read into one array, which takes half the time."""
        plan = self._plan
        usual = isinstance(plan, Blocks) and not (plan.overlap or self._options.mlm)
        # A subclass that changes the items must see each of them.
        if not (
            usual
            and type(self).__getitem__ is Rows.__getitem__
            and rows
            and 0 <= min(rows) <= max(rows) < self._size - 1
        ):
            return [self[row] for row in rows]
        ids = np.empty((len(rows), self.block_size), np.int64)
        self._layout.read_into(ids, [int(row) * self.block_size for row in rows])
        labels = ids.copy()
        labels[:, 0] = -100
        return collators.StackedItems(ids, labels)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The length of every row. No token is read."""
        lengths = (self._spans(np.arange(len(self))) if self._trims else self._plan).lengths()
        return lengths + (self.block_size - self._width) if self._options.mlm else lengths

    @property
    def report(self) -> Report:
        """What became of every token. It prints as a table."""
        plan, layout, options = self._plan, self._layout, self._options
        documents, dropped = self._corpus.store.documents, {}
        if self._owns_leftovers:
            dropped["in documents under min_tokens"] = self._corpus.store.tokens - layout.tokens
            dropped["after the last full row"] = self._remainder() if options.chunking == "concat" else 0
        if self._choices or (options.mlm and options.chunking == "concat"):
            rows = np.arange(len(self))
            tally, touched = self._tally(rows), self._documents.touched(*self._spans(rows)[:2])
            if options.chunking == "truncate":
                dropped["truncated"] = self._documents.sizes[touched].sum() - tally.served
            return self._report(int(touched.sum()) if self._choices else documents, tally, dropped)
        # The rest needs no array over the rows or the documents.
        if options.chunking == "truncate":
            room = max(self._width - len(layout.frame.prefix), 0)
            dropped["truncated"] = sum(int(np.maximum(sizes - room, 0).sum()) for sizes, _ in layout.stretches())
        served = self._corpus.store.tokens - sum(dropped.values())
        total = plan.total + plan.rows * (self.block_size - self._width)
        return self._report(documents, Tally(served, total - served - plan.repeated, plan.repeated), dropped)

    def collator(self, *, model: Any = None, pad_to_max_length: bool = False, **options: Any) -> collators.Collator:
        """The collator for these rows. It masks padding by position, and needs no pad token.

        All kinds take `pad_to_multiple_of` and `pad_to_max_length`. Masked rows take `mlm_probability`,
        `whole_word_mask` and `seed`. Packed rows take `flatten`, and `model`, to refuse one that would leak.
        """
        corpus, specials = self._corpus, self._corpus.input_specials
        options |= {"pad_id": specials.pad, "pad_to": self.block_size if pad_to_max_length else 0}
        if self._kind == "mlm":
            if options.pop("whole_word_mask", False):
                require(corpus.tokenizers, "whole_word_mask", "asked of the original dataset, not a pickled copy", True)
                options["continues_word"] = collators.continues_word(corpus.tokenizers[0])
            return collators.MaskingCollator(specials=specials, has_context=self._options.overlap > 0, **options)
        if self._kind == "causal":
            return collators.Collator(**options)
        collator = collators.PackedCollator(**options)
        if model is not None:
            check_isolation(model, collator)
        return collator

    def stream(self, min_pool_size: int = 10_000, pool_size: int = 100_000, seed: int = 0) -> RowStream:
        """The same rows as an endless shuffled stream that starts once `min_pool_size` of them are tokenized."""
        require(self._options.chunking == "concat", "chunking", '"concat" for a stream', self._options.chunking)
        if self._choices:
            raise ValueError("A split or a sample needs the number of rows, so it cannot stream. Use separate files.")
        return RowStream(self, min_pool_size, pool_size, seed)

    @property
    def _kind(self) -> str:
        return "mlm" if self._options.mlm else "packed" if self._options.chunking == "pack" else "causal"

    def _corpora(self) -> list[Corpus]:
        return [self._corpus]

    @property
    def _layout(self) -> Layout:
        self._corpus.open()
        if self._framed.store is not self._corpus.store:  # the corpus started over after an error
            del self._framed
        return self._framed

    @cached_property
    def _framed(self) -> Layout:
        specials, options = self._corpus.specials[0], self._options
        if options.mlm:
            separator = next((id_ for id_ in (specials.sep, *specials.suffix, specials.eos) if id_ is not None), None)
            frame = Frame(suffix=() if separator is None else (separator,))
        elif options.add_eos and specials.eos is not None:
            suffix = specials.suffix if specials.eos in specials.suffix else (*specials.suffix, specials.eos)
            frame = Frame(specials.prefix, suffix, merge_eos=len(suffix) == 1)
        else:
            frame = Frame(specials.prefix, specials.suffix)
        return Layout(self._corpus.store, frame, options.min_tokens)

    @cached_property
    def _width(self) -> int:
        """Stream positions in a full row."""
        specials, options = self._corpus.specials[0], self._options
        wrap = len(specials.prefix + specials.suffix) * options.mlm
        least = wrap + options.overlap + 1 + options.mlm
        require(self.block_size >= least, "block_size", f"at least {least} with this tokenizer", self.block_size)
        return self.block_size - wrap

    @property
    def _separator(self) -> int:
        """Positions after each document that a masked row holds only between two documents."""
        return len(self._layout.frame.suffix) * self._options.mlm

    @property
    def _documents(self) -> Documents:
        return self._layout.documents

    def _blocks(self) -> Blocks:
        """The concat rows of what is tokenized so far; a partial row only once that is everything."""
        self._layout.extend()
        drop_remainder = self._options.drop_remainder or not self._corpus.complete
        return Blocks(self._layout.length - self._separator, self._width, self._options.overlap, drop_remainder)

    @cached_property
    def _plan(self) -> Blocks | Windows | Spans:
        self._corpus.finish()
        require_text(self._corpus)
        options, plan = self._options, self._whole_plan()
        for choice in self._choices:
            rows = choice.rows(plan.rows)
            plan = plans.isolate(plan.take(rows), rows) if options.overlap else plan.take(rows)
        return plan

    def _whole_plan(self) -> Blocks | Windows | Spans:
        options, blocks = self._options, self._blocks()
        if not self._layout.tokens:
            raise ValueError(f"No document has min_tokens={options.min_tokens} tokens. Lower it.")
        if options.chunking == "concat":
            if not blocks.rows:
                raise ValueError(
                    f"The corpus has {self._layout.tokens:,} tokens, too few for one row of block_size="
                    f"{self.block_size:,}. Lower block_size, add files, or pass drop_remainder=False."
                )
            return blocks
        if options.chunking == "pack":
            return pack(self._documents.offsets[:-1], self._documents.offsets[1:], self._width)
        return Windows(self._layout, self._separator, self._width, options.overlap, options.chunking == "split")

    @cached_property
    def _size(self) -> int:
        return self._plan.rows

    @property
    def _trims(self) -> bool:
        """Whether a separator can fall at a row's edge."""
        return self._separator > 0 and self._options.chunking == "concat"

    def _spans(self, rows: np.ndarray) -> Spans:
        spans = self._plan.take(rows)
        return plans.trim_separators(spans, self._documents.offsets) if self._trims else spans

    def _remainder(self) -> int:
        """The documents' tokens after the last concat row."""
        blocks, added = self._blocks(), list[int]()
        return len(self._layout.read(blocks.end, blocks.length, added)) - len(added)

    def _item(self, row: int) -> Item:
        return self._read(self._plan.row(row))

    def _read(self, spans: list[tuple[int, int, int]]) -> Item:
        if self._options.chunking == "pack":
            ids = np.concatenate([self._layout.read(start, stop) for start, stop, _ in spans])
            positions = plans.ranks(np.array([stop - start for start, stop, _ in spans]))
            arrays = {"input_ids": ids, "labels": np.where(positions == 0, -100, ids), "position_ids": positions}
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        ((start, stop, context),) = spans
        if not self._options.mlm:
            ids = self._layout.read(start, stop)
            labels = ids.copy()
            labels[: context or 1] = -100
            return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
        specials, separators = self._corpus.specials[0], list[int]()
        ids = self._layout.read(start, stop, separators)
        mask = np.zeros_like(ids)
        mask[:context] = mask[separators] = 1
        inner = slice(0 in separators, len(ids) - (len(ids) - 1 in separators))
        ids = np.concatenate([specials.prefix, ids[inner], specials.suffix]).astype(np.int64)
        mask = np.pad(mask[inner], (len(specials.prefix), len(specials.suffix)), constant_values=1)
        return {"input_ids": torch.from_numpy(ids), "special_tokens_mask": torch.from_numpy(mask)}

    def _locate(self, row: int) -> list[Location]:
        return self._locate_spans(self._spans(np.array([row])).row(0) if self._trims else self._plan.row(row))

    def _locate_spans(self, spans: list[tuple[int, int, int]]) -> list[Location]:
        entries = (entry for start, stop, _ in spans for entry in self._layout.entries(start, stop))
        return [self._corpus.store.locate(entry) for entry in entries]

    def _tally(self, rows: np.ndarray) -> Tally:
        spans = self._spans(rows)
        served = int(self._documents.own_tokens(spans.starts + spans.context, spans.stops).sum())
        total = int(spans.lengths().sum()) + len(rows) * (self.block_size - self._width)
        return Tally(served, total - served - int(spans.context.sum()), int(spans.context.sum()))

    def _identity(self) -> Any:
        options, specials = self._options, self._corpus.specials[0]
        wrap = specials.prefix + specials.suffix if options.mlm else ()
        shape = (options.chunking, self.block_size, int(options.overlap), tuple(self._layout.frame[:2]), wrap)
        return self._corpus.store.checksum, shape, self._layout.length
