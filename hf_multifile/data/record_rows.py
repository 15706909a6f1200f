"""Computes the rows of pairs and of conversations, whose records are never cut into several rows."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hf_multifile.chat.masks import QUOTES, UNWRAPPED
from hf_multifile.chat.template import ChatTemplate
from hf_multifile.checks import require
from hf_multifile.data.arrays import blocks, count_up, offsets
from hf_multifile.data.collators import PACKED_ROWS, Columns, RowKind
from hf_multifile.data.cutting import Cut, rows_in_blocks
from hf_multifile.data.documents import Conversations
from hf_multifile.data.lines import Portion
from hf_multifile.data.packing import best_fit
from hf_multifile.data.source import Narrow, Source
from hf_multifile.data.table import Table
from hf_multifile.errors import BadRecordError
from hf_multifile.options import ChatOptions
from hf_multifile.utils import digest

logger = logging.getLogger(__name__)
_NO_TARGET = "Give every file two columns. If something other than a tab separates them, pass it as delimiter=."
_SHORT, _LONG, _UNSCORED = "under min_tokens", "over max_length", "truncated before any answer"
_WRAPS = np.array([0, 1, 1, 2])  # special tokens that a text has already, by its two flags


class RecordSource(Source):
    """Drops, truncates or refuses the records that are too long, and counts their tokens."""

    limit_name = "max_length"
    noun: ClassVar[str]  # what a record is called in the report
    columns: ClassVar[tuple[str, ...]]  # the names of a record's texts
    is_evaluated = False  # then it drops nothing

    def measure(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each record's tokens, and the special ones that it gets, with a column for each of its texts."""
        raise NotImplementedError

    def cutting_options(self) -> tuple:
        return *super().cutting_options(), self.is_evaluated

    def cut(self, spans: Iterable[np.ndarray]) -> Iterator[Cut]:
        return ((each, np.ones(len(each), np.int64)) for each in spans)

    def finished(self, spans: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return spans, counts, np.diff(offsets(self.served_lengths(spans).max(axis=1))[offsets(counts)])

    def served_lengths(self, spans: np.ndarray) -> np.ndarray:
        """Return the length that each text of these records has in its row."""
        lengths = np.add(*self.measure(spans))
        return np.minimum(lengths, self.limits[: lengths.shape[1]])

    def portions(self, row: int) -> list[Portion]:
        spans, _ = self.spans_of(np.array([row]))
        sized = zip(spans["document"].tolist(), self.served_lengths(spans)[:, -1].tolist(), strict=True)
        return [Portion(self.documents, number, 0, length) for number, length in sized]

    def count(self, spans: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        sizes, added, positions = (each.sum(axis=1) for each in (*self.measure(spans), self.served_lengths(spans)))
        return {"positions": positions, "served": positions - added, "truncated": sizes + added - positions}

    def in_rows(self, spans: np.ndarray) -> np.ndarray:
        return self.served_lengths(spans)[:, 0] / self.longest if self.row_kind == PACKED_ROWS else np.ones(len(spans))

    def dropped(self) -> dict[str, int]:
        counts, steps = self.leftovers["spans"], self.limit_steps()
        return {
            f"in {counts[reason]:,} {self.noun}(s) {reason}" if reason in steps else reason: tokens
            for reason, tokens in super().dropped().items()
        }

    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        lengths = np.concatenate([np.add(*self.measure(spans)) for spans in self.spans()])
        columns = zip(self.columns, self.limits, lengths.T, strict=False)
        return {name: (limit, iter([own])) for name, limit, own in columns}

    def for_evaluation(self) -> Table:
        drops_nothing = self.options.too_long == "error" and getattr(self.options, "min_tokens", 1) <= 1
        return self if drops_nothing or self.is_evaluated or self.given else self._evaluated

    def too_long_error(self) -> tuple[float, BadRecordError] | None:
        """Return the share of the records that are over the limit, and an error that names the longest, or None."""
        total = count = 0
        worst, needed = (0, 0, 0), np.array(self.limits)  # the largest excess, with its record and column
        for spans in filter(len, map(self._long_enough, self.spans())):
            excess = np.add(*self.measure(spans)) - self.served_lengths(spans)
            total, count = total + len(spans), count + int(excess.any(axis=1).sum())
            record, column = map(int, np.unravel_index(excess.argmax(), excess.shape))
            if excess[record, column] > worst[0]:
                worst = excess[record, column], spans["document"][record], column
            needed = np.maximum(needed[: excess.shape[1]], excess.max(axis=0) + self.limits[: excess.shape[1]])
        if not count:
            return None
        cause = (
            f"the {self.columns[worst[2]]} has {needed[worst[2]]:,} tokens. It is the longest of {count:,} "
            f"{self.noun}(s) over {self.limit_text()}, which are {count / total:.1%} of all"
        )
        is_one_limit = self.limits[0] == self.limits[-1]
        fits = f"max_length={max(needed) if is_one_limit else needed[0]}"
        fits += "" if is_one_limit or len(needed) == 1 else f" and max_target_length={needed[1]}"
        remedy = f'Pass {fits} to keep them whole, too_long="truncate" to keep their start, or too_long="drop".'
        return count / total, BadRecordError(*self.documents.place(worst[1]), cause, remedy)

    @cached_property
    def _evaluated(self) -> "RecordSource":
        source = self.keeping_all().changed(is_evaluated=True)
        count = lambda: sum(int(source._are_over(spans).sum()) for spans in source.spans())  # noqa: E731
        if cut := self.documents.store.value(digest("over", source.key), count):
            logger.warning(
                f"Evaluation truncates {cut:,} {self.noun}(s) to {self.limit_text()}, and drops none. "
                "The predictions have a row for each of them."
            )
        return source

    def _are_over(self, spans: np.ndarray) -> np.ndarray:
        return (np.add(*self.measure(spans)) > self.served_lengths(spans)).any(axis=1)

    def _long_enough(self, spans: np.ndarray) -> np.ndarray:
        return spans.compress((self.measure(spans)[0] >= getattr(self.options, "min_tokens", 0)).all(axis=1))

    def _short_enough(self, spans: np.ndarray) -> np.ndarray:
        is_over = self._are_over(spans)
        if self.options.too_long == "error" and is_over.any() and (found := self.too_long_error()):
            raise found[1]
        return spans.compress(~is_over) if self.options.too_long == "drop" else spans


class PairSource(RecordSource):
    """Serves a pair's input as `input_ids`, and its target as `labels`."""

    dataset_name = "MultiFilePairDataset"
    noun = "pair"
    columns = ("source", "target")

    def limit_steps(self) -> dict[str, Narrow]:
        return {_SHORT: self._long_enough, _LONG: self._short_enough}

    def measure(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table, around = self.documents.table.take(spans["document"]), self._around
        sizes = np.stack([table["size"], table["other"]][: len(around)], axis=1)
        own = _WRAPS[(table["flags"][:, None] >> 2 * np.arange(len(around))) & 3]
        return sizes, [len(prefix) + len(suffix) for prefix, suffix in around] - own

    def read(self, rows: np.ndarray) -> Columns:
        records, columns = self.documents.table.take(self.spans_of(rows)[0]["document"]).tolist(), Columns()
        for column, (prefix, suffix) in enumerate(self._around):
            parts, sizes, added = list[Any](), [], len(prefix) + len(suffix)
            for _, _, first, size, _, _, other, _, flags in records:
                start, stop = (first + size, first + size + other) if column else (first, first + size)
                start, stop = start + (flags >> 2 * column & 1), stop - (flags >> 2 * column + 1 & 1)
                stop = min(stop, start + self.limits[column] - added)
                parts.append(prefix)
                self.documents.append_tokens(parts, start, stop)
                parts.append(suffix)
                sizes.append(stop - start + added)
            columns["labels" if column else "input_ids"] = np.concatenate(parts, dtype=np.int64), sizes
        return columns

    def why_empty(self) -> str:
        counts = self.leftovers["spans"]
        return (
            f"No pair is left: {counts[_SHORT]:,} are under min_tokens={self.options.min_tokens} and "
            f"{counts[_LONG]:,} are over {self.limit_text()}."
        )

    def require_targets(self) -> None:
        """Raise if the files hold inputs alone, which serve only for predicting."""
        if len(self._around) == 1:
            remedy = 'If something other than a tab separates the two texts, pass it, as in delimiter=";". Or name '
            remedy += "the targets with columns= or target_files=."
            raise BadRecordError(*self.documents.place(0), "it has an input, but no target", remedy)

    @cached_property
    def _around(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the special tokens before and after each text. Inputs alone, for inference, have one entry."""
        targets, key = self.documents.table["other"], digest("targets", self.documents.key)
        has_any, first_without = self.documents.store.value(key, lambda: [int(targets.any()), int(targets.argmin())])
        if has_any and not targets[first_without]:
            where = self.documents.place(first_without)
            raise BadRecordError(*where, "it has no target, while other files have", _NO_TARGET)
        around = self.documents.specials[: 1 + has_any]
        names = "max_length", "max_length" if self.limits[0] == self.limits[1] else "max_target_length"
        for name, limit, (prefix, suffix) in zip(names, self.limits, around, strict=False):
            require(limit > len(prefix + suffix), name, f"over the {len(prefix + suffix)} special tokens", limit)
        return [(np.array(prefix, np.int64), np.array(suffix, np.int64)) for prefix, suffix in around]


class ChatSource(RecordSource):
    """Serves conversations as causal or packed rows, so that they share those collators and mix with plain text."""

    dataset_name = "MultiFileChatDataset"
    noun = "conversation"
    columns = ("conversation",)

    def __init__(
        self, documents: Conversations, kind: RowKind, max_length: int, options: ChatOptions, template: ChatTemplate
    ) -> None:
        super().__init__(documents, kind, (max_length,), options)
        self.template = template

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        size = len(self.plan.arrays["rows"])
        # Whoever asked for truncation does not expect this.
        if self.options.too_long == "truncate" and not self.given and (lost := self.leftovers["spans"].get(_UNSCORED)):
            logger.warning(
                f"{lost:,} of {self.leftovers['documents']:,} conversations lose every answer by truncation to "
                f"{self.limit_text()}, and are dropped. Raise max_length to keep them."
            )
        return size

    @cached_property
    def uses_template(self) -> bool:
        """Tell whether some record is a conversation, and not two strings of a prompt and a completion."""
        flags = self.documents.table["flags"]
        return not all((flags[block] & UNWRAPPED).all() for block in blocks(len(flags)))

    def limit_steps(self) -> dict[str, Narrow]:
        return {_LONG: self._short_enough} | ({} if self.is_evaluated else {_UNSCORED: self._with_an_answer})

    def measure(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = spans["stop"][:, None]
        return sizes, np.zeros_like(sizes)  # the template has added the special tokens

    def cut(self, spans: Iterable[np.ndarray]) -> Iterator[Cut]:
        if self.row_kind != PACKED_ROWS:
            yield from super().cut(spans)
        elif kept := list(spans):
            lengths = self.served_lengths(every := np.concatenate(kept))[:, 0]
            packed = best_fit(lengths, min(self.longest, int(lengths.sum())))
            yield from ((every.take(numbers), counts) for numbers, counts in rows_in_blocks(*packed))

    def read(self, rows: np.ndarray) -> Columns:
        spans, entries = self.spans_of(rows)
        table = self.documents.table.take(spans["document"])
        lengths, sizes = np.minimum(table["size"], self.longest), entries["length"].tolist()
        ids = self.documents.tokens(table["first"], table["first"] + lengths).astype(np.int64)
        labels, origins = np.full(len(ids), -100), offsets(lengths)
        owners, starts, stops = self._scored_ranges(table)
        for start, stop in zip((origins[owners] + starts).tolist(), (origins[owners] + stops).tolist(), strict=True):
            labels[start:stop] = ids[start:stop]
        columns = Columns(input_ids=(ids, sizes), labels=(labels, sizes))
        if self.row_kind == PACKED_ROWS:
            columns["position_ids"] = count_up(lengths), sizes
        return columns

    def scored(self, spans: np.ndarray, rows: Any = None) -> np.ndarray:
        owners, starts, stops = self._scored_ranges(self.documents.table.take(spans["document"]))
        follows = np.flatnonzero(owners[1:] == owners[:-1]) + 1  # a token may lie in two scored ranges
        starts[follows] = np.maximum(starts[follows], stops[follows - 1])
        return np.bincount(owners, np.maximum(stops - starts, 0), len(spans)).astype(np.int64)

    def count(self, spans: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        return super().count(spans, rows) | {"quoting": self.documents.table["flags"][spans["document"]] & QUOTES > 0}

    def why_empty(self) -> str:
        cause = "are over" if self.leftovers["spans"][_LONG] else "lose every answer by truncation to"
        count = self.leftovers["documents"]
        return f"No conversation is left: all {count:,} {cause} {self.limit_text()}. Raise max_length."

    def unused_keys(self) -> list[str]:
        """List the keys that some record has, and that no row takes anything from."""
        index, names = self.documents.index, set[str]()
        for run in index.runs:
            for findings, records in index.open(run).meta().findings:
                if any(run.first <= 2 * record < run.first + run.entries for record in records):
                    names.update(name for _, name in findings)
        return sorted(names)

    def _with_an_answer(self, spans: np.ndarray) -> np.ndarray:
        return spans.compress(self.scored(spans) > 0)

    def _scored_ranges(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each scored range's record, start and stop, within `max_length`. Nothing predicts a first token."""
        masks = table["first"] + table["size"]
        edges = self.documents.tokens(masks + 1, masks + table["other"]).astype(np.int64)
        edges = np.minimum(np.maximum(edges, 1), self.longest)
        return np.arange(len(table)).repeat(table["other"] // 2), edges[::2], edges[1::2]
