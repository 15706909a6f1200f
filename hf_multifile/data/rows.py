"""Defines `Rows`, the base class of every map-style dataset."""

import copy
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import datasets
import numpy as np
import pyarrow as pa
import torch

from hf_multifile.cache.index import Location
from hf_multifile.checks import require, strict
from hf_multifile.data.arrays import Recomputable
from hf_multifile.data.collators import Item, Items
from hf_multifile.data.counting import report_of
from hf_multifile.data.duplicates import deduplicate
from hf_multifile.data.overlaps import decontaminate, overlaps
from hf_multifile.data.report import Report
from hf_multifile.data.selection import Indices, as_source, unselected
from hf_multifile.data.source import Source
from hf_multifile.data.splits import split
from hf_multifile.data.table import Table
from hf_multifile.options import CollatorOptions, SplitBy, describes, options_from
from hf_multifile.tokens.encoder import sharing_engines

T = TypeVar("T", bound="Rows")
# Control characters but for line ends and tabs, those that reorder text, and the marks of `show`.
_MISLEADING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069⟦⟧]")


class Advising:
    """Adds advice to the error for a missing dataset method. The method stays missing, since libraries probe for it."""

    def _advice(self) -> str:
        return "Call hf_multifile.to_hf_dataset(dataset) for a datasets.Dataset of the same rows."

    if not TYPE_CHECKING:  # a type checker would accept every name

        def __getattr__(self, name: str) -> Any:
            is_expected = not name.startswith("_") and (hasattr(datasets.Dataset, name) or hasattr(Rows, name))
            if is_expected and not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no {name!r}. {self._advice()}")
            # Raise Python's own error, or that of a property, unless a base class of the user's has an answer.
            return getattr(super(), "__getattr__", self.__getattribute__)(name)


class Rows(Recomputable, Advising, torch.utils.data.Dataset):
    """Serves rows that are computed from the token cache.

    The first `len()`, item or `prepare()` tokenizes what the cache lacks. It holds no token, so it pickles small.
    """

    def __init__(self, table: Table) -> None:
        self._row_table = table

    def __len__(self) -> int:
        return self._row_table.size

    def __getitem__(self, row: int) -> Item:
        try:
            row = operator.index(row)
        except TypeError:
            raise TypeError(
                f"A dataset's index is one row's number, not {row!r:.80}. Use dataset.select(indices) for several "
                "rows, [item[key] for item in dataset] for a column, and train_test_split(0.1) for splits."
            ) from None
        (item,) = self._read([self._row_table.checked(row)])
        return item

    def __getitems__(self, rows: list[int]) -> list[Item]:
        """Read a batch for a DataLoader, which is faster than reading its rows one by one."""
        if type(self).__getitem__ is not Rows.__getitem__:  # a subclass that changes the items must see each of them
            return [self[row] for row in rows]
        table, rows = self._row_table, list(map(operator.index, rows))
        if not rows or min(rows) < 0:
            return self._read(list(map(table.checked, rows)))
        table.checked(max(rows))  # the others are in range if this one is
        return self._read(rows)

    def _read(self, rows: list[int]) -> Items:
        """A class that changes the items is itself the shell through which a source passes them."""
        return self._row_table.items(np.array(rows, np.int64), through_shells=not _changes_items(self))

    def __iter__(self) -> Iterator[Item]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return self._row_table.describe(type(self).__name__)

    @property
    def files(self) -> list[str]:
        """List the matched files, in order."""
        return [file.label for source in self._row_table.sources for file in source.documents.corpus.listing.files]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Return the length of every row, without reading a token. For a pair it is the longer of input and target."""
        return self._row_table.all_lengths().astype(np.int64)

    @property
    def report(self) -> Report:
        """Report what became of every token. The report prints as a table."""
        return report_of(self._row_table)

    @property
    def fingerprint(self) -> str:
        """Return a hash that changes when the rows do. Paths, formats, codecs and engines play no part."""
        return self._row_table.fingerprint

    def prepare(self, executor: Executor | None = None) -> Report:
        """Tokenize now whatever the cache lacks, here or on `executor`, whose workers must share the cache folder."""
        with sharing_engines():
            for corpus in self._row_table.corpora:
                corpus.finish(executor)
        return self.report

    def locate(self, row: int, *, precise: bool = False) -> list[Location]:
        """Return the documents in a row, each with the `.file` and `.line` where it starts.

        With `precise`, the line is the one at which this row's part of the document starts.
        """
        portions = self._row_table.portions(self._row_table.checked(operator.index(row)))
        return [portion.locate(precise) for portion in portions]

    def show(self, row: int) -> str:
        """Return the row as text, with the tokens that are scored, or may be masked, between ⟦ and ⟧.

        Control characters in the text, and these two marks, are shown escaped.
        """
        tokenizers = self._row_table.corpora[0].tokenizers
        if not tokenizers:
            raise ValueError("A copy that was pickled has no tokenizer. Call show() on the original dataset.")
        item = self[row]
        if not self._row_table.kind.has_target_text:
            texts = map(shown, decode_by_scoring(item, tokenizers[0]))
            return "".join(f"⟦{text}⟧" if nth % 2 else text for nth, text in enumerate(texts))
        text = shown(decode(tokenizers[0], np.asarray(item["input_ids"]).tolist()))
        labels = [label for label in np.asarray(item.get("labels", [])).tolist() if label != -100]
        return f"{text}\n⟦{shown(decode(tokenizers[-1], labels))}⟧" if labels else text

    @describes(CollatorOptions)
    @strict
    def collator(
        self,
        *,
        model: Any = None,
        pad_to_max_length: bool = False,
        pad_to_multiple_of: int | None = None,
        mlm_probability: float = 0.15,
        whole_word_mask: bool = False,
        seed: int | None = None,
        flatten: bool = False,
    ) -> Any:
        """Return the collator for these rows. It masks padding by position, and needs no pad token.

        Args:
        """
        return self._row_table.sources[0].collator(options_from(CollatorOptions, locals()))

    @strict
    def train_test_split(self: T, test_size: float, seed: int = 0, by: SplitBy | None = None) -> dict[str, T]:
        """Split into two datasets that share no text. `test_size` is a fraction or a number of rows, met approximately.

        It holds out conversations by their first prompt, pairs by their input, and text by document, or a long text by
        section. Copies stay together, also across the sources of a mix. Rows are made afterwards.
        `by="document"` and `by="prompt"` divide nothing, and let a hash of each document or first prompt pick its side.
        `by="row"` holds out random rows, whose documents and copies may be trained on.
        """
        train, test = split(self._row_table, test_size, seed, by)
        if by in ("document", "prompt") and test.is_complete:
            _ = test.size  # an empty split is refused now, if that tokenizes nothing
        return {"train": with_table(self, train), "test": with_table(self, test)}

    def deduplicate(self: T, against: "Rows | Sequence[Rows] | None" = None) -> T:
        """Return a dataset that keeps the first of each set of equal documents, and nothing that `against` holds.

        Equal means the same ids: of both texts for a pair, and with the same labels for a conversation. Rows are made
        afterwards. In a mix it acts across the sources, and the earlier source keeps the document.
        """
        return with_table(self, deduplicate(self._row_table, tables_against(against)))

    def overlaps(self, against: "Rows | Sequence[Rows]") -> pa.Table:
        """List each document that holds at least half of a document of `against`, which may be of any kind.

        Only letters and digits count, in any case. A match is a run of 50, or a whole text of 20 to 50. The columns are
        `file`, `line`, `against_file`, `against_line`, `share`, and the `text` of the passage.
        """
        return overlaps(self._row_table, tables_against(against))

    def decontaminate(self: T, against: "Rows | Sequence[Rows]") -> T:
        """Return a dataset without the documents that `overlaps` finds. Over 8,192 tokens, only the passage goes."""
        return with_table(self, decontaminate(self._row_table, tables_against(against)))

    def select(self: T, indices: Iterable[int]) -> T:
        """Return a dataset of these rows, in this order. It is of this class, and has this dataset's attributes."""
        selection = Indices(self._row_table, indices)
        if selection.is_complete:
            _ = selection.size  # a row out of range is refused now, if that tokenizes nothing
        return with_table(self, selection)


class _Shell(NamedTuple):
    """Serves a source through a dataset whose class changes the items or their lengths."""

    dataset: Rows

    def items(self, source: Source, rows: np.ndarray) -> Items:
        shell = with_table(self.dataset, source)
        return shell.__getitems__(rows.tolist()) if _changes_items(shell) else source.read(rows).as_items()

    def lengths(self, source: Source) -> np.ndarray | None:
        if type(self.dataset).lengths is Rows.lengths:
            return None
        return np.asarray(with_table(self.dataset, source.changed(shell=None)).lengths)


def table_of(dataset: Rows) -> Table:
    return dataset._row_table


def served_table(dataset: Rows) -> Table:
    """Return the dataset's table, whose sources pass their rows through the dataset's class if that changes them."""
    table = table_of(dataset)
    if not _changes_items(dataset) and type(dataset).lengths is Rows.lengths:
        return table
    if len(table.sources) == 1:  # so the class sees the row numbers that it knows
        return as_source(table).changed(shell=_Shell(dataset))
    return unselected(table).with_sources(each.changed(shell=_Shell(dataset)) for each in unselected(table).sources)


def tables_against(against: Any) -> list[Table]:
    """Return the tables of `against`, which is None, a dataset or a list of them."""
    listed = [] if against is None else against if isinstance(against, list | tuple) else [against]
    for each in listed:
        require(isinstance(each, Rows), "against", "a dataset of hf_multifile that is no stream, or a list", type(each))
    return list(map(table_of, listed))


def fetch(dataset: Any, rows: list[int]) -> Items:
    """Read rows from any dataset, as a DataLoader does."""
    return dataset.__getitems__(rows) if hasattr(dataset, "__getitems__") else [dataset[row] for row in rows]


def narrow_lengths(dataset: Rows) -> np.ndarray:
    """Return the values of `dataset.lengths`, without making that array of eight bytes a row."""
    is_ours = "lengths" not in vars(dataset) and type(dataset).lengths is Rows.lengths
    return table_of(dataset).all_lengths() if is_ours else np.asarray(dataset.lengths)


def is_customized(dataset: Rows) -> bool:
    """Tell whether a subclass changes the rows, so that neither their kind nor the fingerprint says what they hold."""
    shells = (source.shell for source in table_of(dataset).sources)
    return _changes_items(dataset) or any(isinstance(each, _Shell) and _changes_items(each.dataset) for each in shells)


def _changes_items(dataset: Rows) -> bool:
    kind = type(dataset)
    return kind.__getitem__ is not Rows.__getitem__ or kind.__getitems__ is not Rows.__getitems__


def with_table(dataset: T, table: Table) -> T:
    """Return a copy of the dataset, with its class and attributes, that serves the rows of `table`."""
    if table is dataset._row_table:
        return dataset
    other = copy.copy(dataset)
    other._row_table = table
    return other


def decode_by_scoring(item: Mapping[str, Any], tokenizer: Any) -> list[str]:
    """Decode `input_ids` into texts that are unscored and scored in turn. The first is unscored, and may be empty."""
    ids = np.asarray(item["input_ids"]).tolist()
    is_scored = np.asarray(item["labels"]) != -100 if "labels" in item else np.asarray(item["special_tokens_mask"]) == 0
    changes = np.flatnonzero(np.diff(is_scored, prepend=False, append=False)).tolist()
    bounds, texts = [0, 0, *changes, len(ids), len(ids)], []
    # A token's text may depend on its neighbours, so each range is decoded with the ranges before and after it.
    for first, start, stop, end in zip(bounds, bounds[1:], bounds[2:], bounds[3:], strict=False):
        text = decode(tokenizer, ids[first:end])
        left, right = (len(os.path.commonprefix([decode(tokenizer, ids[first:at]), text])) for at in (start, stop))
        texts.append(text[left:right])
    return texts


def shown(text: str) -> str:
    """Escape the characters that could steer a terminal, or pass for the marks of `show`."""
    return _MISLEADING.sub(lambda match: ascii(match[0])[1:-1], text)


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
