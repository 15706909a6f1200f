"""Computes the rows of pairs and of conversations, whose records are never cut into several rows.

Each record has two entries in the token cache: a pair's input and target, or a conversation's ids and mask.
"""

import abc
import copy
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.format import Run
from hf_multifile.cache.index import TokenIndex
from hf_multifile.chat.masks import QUOTES, UNWRAPPED
from hf_multifile.chat.template import ChatTemplate
from hf_multifile.checks import require
from hf_multifile.data.arrays import count_up, ranges_of
from hf_multifile.data.collators import PACKED_ROWS, Item, Items, RowKind
from hf_multifile.data.layout import DocumentSpecials, Layout
from hf_multifile.data.lines import Portion
from hf_multifile.data.packing import best_fit
from hf_multifile.data.table import CorpusTable, RowTable
from hf_multifile.errors import BadRecordError
from hf_multifile.options import ChatOptions

logger = logging.getLogger(__name__)
_NO_TARGET = "Give every file two columns. If something other than a tab separates them, pass it as delimiter=."


class RecordTable(CorpusTable):
    """Drops, truncates or refuses the records that are too long, and counts their tokens."""

    limit_name = "max_length"
    entries_per_record = 2
    noun: ClassVar[str]  # what a record is called in the report
    columns: ClassVar[tuple[str, ...]]  # the names of a record's texts
    only_records: np.ndarray | None = None
    is_evaluated = False  # then it drops nothing

    @property
    @abc.abstractmethod
    def _sizes(self) -> np.ndarray:
        """Return each record's number of tokens, with a column for each of its texts."""

    @property
    @abc.abstractmethod
    def _specials(self) -> np.ndarray:
        """Return how many special tokens are added to each text, in the shape of `_sizes`."""

    @property
    @abc.abstractmethod
    def _dropped(self) -> dict[str, np.ndarray]:
        """Return a mask of the dropped records for each reason."""

    def records(self, rows: np.ndarray | None) -> np.ndarray:
        """Return the numbers of the records in these rows."""
        return self._kept if rows is None else self._kept[rows]

    def only(self, records: np.ndarray) -> "RecordTable":
        """Return a table that makes its rows of these ascending records alone."""
        table = copy.copy(self)
        table.only_records = records
        return table

    @cached_property
    def _layout(self) -> Layout:
        self.finish()
        return Layout(self.corpus.token_index, DocumentSpecials(), 0)

    @cached_property
    def _in_split(self) -> np.ndarray:
        """Tell, for each record, whether it remains after the splits by document and deduplication."""
        return self.documents_held()

    def portions(self, row: int) -> list[Portion]:
        records = self.records(np.array([row]))
        lengths = self._lengths(records)[:, -1].tolist()
        sized = zip(records.tolist(), lengths, strict=True)
        return [Portion(self.corpus, 2 * at, 0, length, entries_per_record=2) for at, length in sized]

    def counts(self, rows: np.ndarray | None) -> dict[str, Any]:
        records = self.records(rows)
        sizes, added = self._sizes[records], int(self._specials[records].sum())
        served = int(self._lengths(records).sum()) - added
        return {
            "documents": int(self._in_split.sum()) if rows is None else len(sizes),
            "tokens_served": served,
            "tokens_added": added,
            "tokens_repeated": 0,
            "dropped": {"truncated": int(sizes.sum()) - served},
        }

    def documents_in(self, rows: np.ndarray) -> np.ndarray:
        is_held = np.zeros(len(self._sizes), bool)
        is_held[self.records(rows)] = True
        return is_held

    def leftovers(self) -> dict[str, int]:
        reasons = self._dropped.items()
        return {f"in {mask.sum():,} {self.noun}(s) {reason}": self._sizes[mask].sum() for reason, mask in reasons}

    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        columns = zip(self.columns, self.limits, (self._sizes + self._specials)[self._in_split].T, strict=False)
        return {name: (limit, iter([lengths])) for name, limit, lengths in columns}

    def for_evaluation(self) -> RowTable:
        drops_nothing = self.options.too_long == "error" and getattr(self.options, "min_tokens", 1) <= 1
        return self if drops_nothing or self.is_evaluated else self._evaluated

    @cached_property
    def _evaluated(self) -> "RecordTable":
        table = self.keeping_all()
        assert isinstance(table, RecordTable)
        table.is_evaluated = True
        if cut := int(table._are_over(table._in_split).sum()):
            logger.warning(
                f"Evaluation truncates {cut:,} {self.noun}(s) to {self.limit_text()}, and drops none. "
                "The predictions have a row for each of them."
            )
        return table

    def too_long_error(self) -> tuple[float, BadRecordError] | None:
        """Return the share of the records that are over the limit, and an error that names the longest, or None."""
        candidates = self._in_split & ~self._are_short()
        if not (count := int((is_over := self._are_over(candidates)).sum())):
            return None
        excess = (self._sizes + self._specials - self._limits) * is_over[:, None]
        record, column = map(int, np.unravel_index(excess.argmax(), excess.shape))
        share, needed = count / candidates.sum(), (self._limits + excess.max(axis=0).clip(0)).tolist()
        cause = (
            f"the {self.columns[column]} has {needed[column]:,} tokens. It is the longest of {count:,} {self.noun}(s) "
            f"over {self.limit_text()}, which are {share:.1%} of all"
        )
        is_one_limit = self.limits[0] == self.limits[-1]
        fits = f"max_length={max(needed) if is_one_limit else needed[0]}"
        fits += "" if is_one_limit or len(needed) == 1 else f" and max_target_length={needed[1]}"
        remedy = f'Pass {fits} to keep them whole, too_long="truncate" to keep their start, or too_long="drop".'
        return float(share), BadRecordError(*self.corpus.token_index.locate(2 * record), cause, remedy)

    @property
    def _limits(self) -> np.ndarray:
        return np.array(self.limits[: self._sizes.shape[1]])

    def _lengths(self, records: np.ndarray) -> np.ndarray:
        """Return the length that each text of these records has in its row."""
        return np.minimum(self._sizes[records] + self._specials[records], self._limits)

    def _are_over(self, candidates: np.ndarray) -> np.ndarray:
        return (self._sizes + self._specials > self._limits).any(axis=1) & candidates

    def _are_short(self) -> np.ndarray:
        return (self._sizes < getattr(self.options, "min_tokens", 0)).any(axis=1) & self._in_split

    @cached_property
    def _kept(self) -> np.ndarray:
        """Return the numbers of the records that are in this split and are not dropped."""
        if self.only_records is not None:
            return self.only_records
        return np.flatnonzero(self._in_split & ~np.logical_or.reduce(list(self._dropped.values())))

    def _too_long(self, candidates: np.ndarray) -> np.ndarray:
        """Return a mask of the candidates that are dropped for being too long, or raise with `too_long="error"`."""
        if self.options.too_long == "error" and (found := self.too_long_error()):
            raise found[1]
        return self._are_over(candidates) & (self.options.too_long == "drop")


class PairTable(RecordTable):
    """Serves a pair's input as `input_ids`, and its target as `labels`."""

    noun = "pair"
    columns = ("source", "target")

    @cached_property
    def size(self) -> int:
        return len(self._kept)

    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        return self._lengths(self.records(rows)).max(axis=1)

    def items(self, rows: list[int]) -> Items:
        items: list[Item] = [{} for _ in rows]
        offsets = self._layout.documents.offsets
        for column, limit in enumerate(self._limits.tolist()):
            specials = self.corpus.specials[column]
            room = limit - len(specials.prefix + specials.suffix)
            for item, row in zip(items, rows, strict=True):
                entry = 2 * self._kept.item(row) + column
                start, stop = offsets[entry : entry + 2].tolist()
                start, stop = start + self._own_wrapping.item(0, entry), stop - self._own_wrapping.item(1, entry)
                ids = self._layout.read(start, min(stop, start + room))
                wrapped = np.concatenate([specials.prefix, ids, specials.suffix]).astype(np.int64)
                item["labels" if column else "input_ids"] = torch.from_numpy(wrapped)
        return items

    def identity(self, rows: np.ndarray | None) -> Any:
        lengths = self.lengths(rows)
        wraps = [(specials.prefix, specials.suffix) for specials in self.corpus.specials]
        identity = self.corpus.token_index.checksum, wraps, int(lengths.max(initial=0)), int(lengths.sum())
        return identity if self.limits[0] == self.limits[1] else (*identity, self.limits)

    def require_targets(self) -> None:
        """Raise if the files hold inputs alone, which serve only for predicting."""
        if self._sizes.shape[1] == 1:
            remedy = 'If something other than a tab separates the two texts, pass it, as in delimiter=";". Or name '
            remedy += "the targets with columns= or target_files=."
            raise BadRecordError(*self.corpus.token_index.locate(0), "it has an input, but no target", remedy)

    @cached_property
    def _own_wrapping(self) -> np.ndarray:
        """Tell, in two rows, which entries have the special token before or after them already."""
        index, found = self._layout.token_index, []
        for run in index.runs:
            piece, own = index.open(run), np.empty((2, run.entries), bool)
            for column, specials in enumerate(self.corpus.specials):
                ids = next(reversed(specials.prefix), None), next(iter(specials.suffix), None)
                own[:, column::2] = np.array(piece.own_wrapping(run, *ids))[:, column::2]
            found.append(own)
        return np.concatenate(found, axis=1)

    @cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.diff(self._layout.documents.offsets).astype(np.int64).reshape(-1, 2)
        if not sizes[:, 1].any():  # inputs alone, for inference
            return sizes[:, :1]
        if not sizes[:, 1].all():
            where = self.corpus.token_index.locate(2 * int(sizes[:, 1].argmin()))
            raise BadRecordError(*where, "it has no target, while other files have", _NO_TARGET)
        return sizes

    @cached_property
    def _specials(self) -> np.ndarray:
        columns = self._sizes.shape[1]
        counts = [len(specials.prefix + specials.suffix) for specials in self.corpus.specials[:columns]]
        names = "max_length", "max_length" if self.limits[0] == self.limits[1] else "max_target_length"
        for name, limit, count in zip(names, self.limits, counts, strict=False):
            require(limit > count, name, f"over the {count} special tokens", limit)
        return np.array(counts, np.int8) - self._own_wrapping.sum(axis=0, dtype=np.int8).reshape(-1, 2)[:, :columns]

    @cached_property
    def _dropped(self) -> dict[str, np.ndarray]:
        short = self._are_short()
        long = self._too_long(self._in_split & ~short)
        if short.sum() + long.sum() == self._in_split.sum():
            raise ValueError(
                f"No pair is left: {short.sum():,} are under min_tokens={self.options.min_tokens} and "
                f"{long.sum():,} are over {self.limit_text()}."
            )
        return {"under min_tokens": short, "over max_length": long}


class _Conversations(NamedTuple):
    """Holds one value for each conversation."""

    tokens: np.ndarray
    scored: np.ndarray  # the tokens that count in the loss, within `max_length`
    flags: np.ndarray


class ChatTable(RecordTable):
    """Serves conversations as causal or packed rows, so that they share those collators and mix with plain text."""

    has_masks = True
    noun = "conversation"
    columns = ("conversation",)

    def __init__(
        self, corpus: Corpus, kind: RowKind, max_length: int, options: ChatOptions, template: ChatTemplate
    ) -> None:
        super().__init__(corpus, kind, (max_length,), options)
        self.template = template

    @cached_property
    def size(self) -> int:
        return len(self._rows[1]) - 1

    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        records, bounds = self._rows
        lengths = np.add.reduceat(np.minimum(self._sizes[records, 0], self.longest), bounds[:-1], dtype=np.int64)
        return lengths if rows is None else lengths[rows]

    def items(self, rows: list[int]) -> Items:
        return list(map(self._item, rows))

    def counts(self, rows: np.ndarray | None) -> dict[str, Any]:
        records = self.records(rows)
        return super().counts(rows) | {
            "tokens_scored": int(self._conversations.scored[records].sum()),
            "conversations_quoting_control_tokens": int(np.count_nonzero(self._conversations.flags[records] & QUOTES)),
        }

    def identity(self, rows: np.ndarray | None) -> Any:
        return "chat", self.corpus.token_index.checksum, self.longest, len(self._kept)

    @property
    def uses_template(self) -> bool:
        """Tell whether some record is a conversation, and not two strings of a prompt and a completion."""
        return not (self._conversations.flags & UNWRAPPED).all()

    def unused_keys(self) -> list[str]:
        """List the keys that some record has, and that no row takes anything from."""
        index, names = self._layout.token_index, set[str]()
        for run in index.runs:
            for findings, records in index.open(run).meta().findings:
                if any(run.first <= 2 * record < run.first + run.entries for record in records):
                    names.update(name for _, name in findings)
        return sorted(names)

    def _item(self, row: int) -> Item:
        records, bounds = self._rows
        ids, labels = [], []
        for record in records[bounds[row] : bounds[row + 1]].tolist():
            start, mask, stop = map(self._layout.start_of, range(2 * record, 2 * record + 3))
            ids.append(self._layout.read(start, min(mask, start + self.longest)))
            labels.append(np.full(len(ids[-1]), -100))
            # A mask holds the flags, and then the start and stop of each scored range.
            for first, end in self._layout.read(mask + 1, stop).reshape(-1, 2).tolist():
                labels[-1][first:end] = ids[-1][first:end]
            labels[-1][0] = -100  # nothing predicts the first token
        columns = {"input_ids": ids, "labels": labels}
        if self.kind == PACKED_ROWS:
            columns["position_ids"] = [np.arange(len(each)) for each in ids]
        return {key: torch.from_numpy(np.concatenate(parts)) for key, parts in columns.items()}

    def records(self, rows: np.ndarray | None) -> np.ndarray:
        records, bounds = self._rows
        return records if rows is None else records[ranges_of(bounds, rows)]

    @cached_property
    def _conversations(self) -> _Conversations:
        token_index = self._layout.token_index
        runs = (_read_masks(token_index, run, self.longest) for run in token_index.runs)
        return _Conversations(*map(np.concatenate, zip(*runs, strict=True)))

    @property
    def _sizes(self) -> np.ndarray:
        return self._conversations.tokens[:, None]

    @property
    def _specials(self) -> np.ndarray:
        return np.broadcast_to(np.int8(0), self._sizes.shape)  # the template has added them

    @cached_property
    def _dropped(self) -> dict[str, np.ndarray]:
        long = self._too_long(self._in_split)
        unscored = (self._conversations.scored == 0) & self._in_split & ~long & (not self.is_evaluated)
        if long.sum() + unscored.sum() == self._in_split.sum():
            cause = "are over" if long.any() else "lose every answer by truncation to"
            raise ValueError(
                f"No conversation is left: all {self._in_split.sum():,} {cause} {self.limit_text()}. Raise max_length."
            )
        if unscored.any():  # whoever asked for truncation does not expect this
            logger.warning(
                f"{unscored.sum():,} of {self._in_split.sum():,} conversations lose every answer by truncation to "
                f"{self.limit_text()}, and are dropped. Raise max_length to keep them."
            )
        return {"over max_length": long, "truncated before any answer": unscored}

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the conversations row by row, and where each row starts among them."""
        if self.kind != PACKED_ROWS:
            return self._kept, np.arange(len(self._kept) + 1)
        lengths = np.minimum(self._sizes[self._kept, 0], self.longest).astype(np.int64)
        order, bounds = best_fit(lengths, min(self.longest, int(lengths.sum())))
        return self._kept[order], bounds


def _read_masks(token_index: TokenIndex, run: Run, longest: int) -> _Conversations:
    """Measure the conversations of one run from their masks, without reading their ids."""
    piece = token_index.open(run)
    sizes = token_index.sizes(run, piece)
    masks = piece.starts[run.first + 1 : run.first + run.entries : 2].astype(np.int64)
    ranges = sizes[1::2] // 2
    places = np.repeat(masks + 1, ranges) + 2 * count_up(ranges)
    owners = np.repeat(np.arange(len(masks)), ranges)
    starts, stops = (piece.tokens[at].astype(np.int64).clip(1, longest) for at in (places, places + 1))
    follows = np.flatnonzero(owners[1:] == owners[:-1]) + 1  # a token may lie in two scored ranges
    starts[follows] = np.maximum(starts[follows], stops[follows - 1])
    scored = np.bincount(owners, np.maximum(stops - starts, 0), len(masks))
    tokens, flags = sizes[::2].astype(np.int32), piece.tokens[masks].astype(np.uint8)
    return _Conversations(tokens, scored.astype(np.int32), flags)
