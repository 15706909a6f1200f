"""Defines the tables that compute a dataset's rows.

A dataset is a thin shell around a table, so a split or a selection is a copy of that shell around another table.
"""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.index import Location
from hf_multifile.data.arrays import distinct
from hf_multifile.data.collators import Items, RowKind, make_collator
from hf_multifile.data.document_hashes import DocumentMask, DocumentSplit, documents_by_run, mask_documents
from hf_multifile.data.lines import Portion
from hf_multifile.data.report import FileCounts, Report, count_by_file
from hf_multifile.errors import printable
from hf_multifile.options import CollatorOptions, changed, dropping_nothing
from hf_multifile.reading.records import require_filter_columns
from hf_multifile.utils import digest


class Recomputable:
    """Leaves its cached properties out of pickles and copies. They are computed from the token cache again."""

    def __getstate__(self) -> dict[str, Any]:
        derived = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in derived}


def require_one_vocabulary(corpora: list[Corpus], whose: str) -> None:
    """Open the corpora, and raise if their ids do not mean the same."""
    for corpus in corpora:
        corpus.open()
    if len({corpus.vocabulary_key for corpus in corpora}) > 1:
        raise ValueError(f"{whose} have different tokenizers, so equal ids would mean different text.")


class RowTable(Recomputable, abc.ABC):
    """Computes rows by number. An argument `rows` may have a narrow type, and None means all rows."""

    kind: RowKind
    corpora: list[Corpus]
    longest: int  # the limit of a row's length
    document_splits: tuple[DocumentSplit, ...] = ()
    is_split = False  # whether it comes from a split, and so shares its files with the other one but no row
    has_phases = False
    is_customized = False  # whether its rows pass through a `__getitem__` of the user's
    removed: frozenset[Corpus] = frozenset()  # the corpora whose documents `deduplicate(against=)` has removed
    duplicate_tokens = 0  # that deduplication removes
    # It ends the error for an empty split. `DataArguments` spells it in flags.
    split_remedy = 'Change test_size. A plain file is one document unless you pass sample_by="paragraph" or "line".'

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Return the number of rows, after tokenizing what the cache lacks."""

    @abc.abstractmethod
    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        """Return the rows' lengths, perhaps in a narrow type."""

    @abc.abstractmethod
    def items(self, rows: list[int]) -> Items: ...

    @abc.abstractmethod
    def portions(self, row: int) -> list[Portion]:
        """Return the part of each document that the row holds, in the row's order."""

    @abc.abstractmethod
    def collator(self, options: CollatorOptions) -> Any: ...

    @abc.abstractmethod
    def counts(self, rows: np.ndarray | None) -> dict[str, Any]:
        """Return the fields of `Report` that depend on the rows. A row that is named twice may count twice."""

    @abc.abstractmethod
    def by_file(self) -> list[FileCounts]:
        """Return the documents and tokens of each file, for each corpus."""

    @abc.abstractmethod
    def identity(self, rows: np.ndarray | None) -> Any:
        """Return the part of the fingerprint that decides the rows, apart from how they were selected."""

    @abc.abstractmethod
    def describe(self, name: str) -> str:
        """Return the `repr` of a dataset of class `name`, without tokenizing."""

    @abc.abstractmethod
    def corpus_rows(self, rows: np.ndarray | None) -> list[tuple["CorpusTable", np.ndarray | None]]:
        """Return the corpus tables under this one, each with its part of the rows. None gives a mix's sources whole."""

    def with_corpus_tables(self, change: Callable[["CorpusTable"], "CorpusTable"]) -> "RowTable":
        """Return this table with `change` applied to each corpus table under it, in order."""
        raise ValueError(
            "deduplicate needs whole documents, in the dataset and in against, but these rows were selected or split "
            'by row. Deduplicate first, or split with by="document".'
        )

    def split_by_document(self, split: DocumentSplit) -> "RowTable":
        raise ValueError(f'These are chosen rows, and by="{split.by}" needs whole documents. Split before you select.')

    def leftovers(self) -> dict[str, int]:
        """Count the tokens that belong to no row, by reason."""
        return {}

    def origins(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for each row that is equal for rows that are copies of each other."""
        return rows

    def isolated(self, rows: np.ndarray) -> "RowTable":
        """Return a table in which these rows share no token with the others. Ask it for no other row."""
        return self

    def for_evaluation(self) -> "RowTable":
        """Return a table that keeps the last partial row, and drops no pair or conversation for its length."""
        return self

    def phase_rows(self) -> list[range]:
        """Return the rows of each phase. Only a mix can have several."""
        return [range(self.size)]

    def phase_fingerprints(self) -> list[str]:
        """Return, for each phase, the fingerprint that the table would have if that phase were its last."""
        return [self.fingerprint()]

    def selection_keys(self) -> list[tuple]:
        """Return the part of the fingerprint that says how the rows were selected from another table."""
        return []

    def checked(self, row: int) -> int:
        """Return the row's number counted from the start, or raise IndexError."""
        size = self.size
        if not -size <= row < size:
            raise IndexError(f"Row {row} is out of range for a dataset of {size:,} rows.")
        return row % size

    def fingerprint(self) -> str:
        return digest(self.size, self.kind.name, self.identity(None), self.selection_keys())

    def counts_with_copies(self, rows: np.ndarray) -> dict[str, Any]:
        """Return `counts` for rows that may be named twice. A copy's tokens count as repeated."""
        different = distinct(rows)
        once = self.counts(different)
        if len(different) == len(rows):
            return once
        every = self.counts(rows)
        every["tokens_repeated"] += every["tokens_served"] - once["tokens_served"]
        counted_once = ("documents", "tokens_served", "dropped", "conversations_quoting_control_tokens")
        return every | {name: once[name] for name in counted_once if name in once}

    def report(self) -> Report:
        counts = self.counts(None)
        corpora = {id(corpus): corpus for corpus in self.corpora}.values()
        indexes = [corpus.token_index for corpus in corpora]
        report = Report(
            files=sum(len(corpus.listing.files) for corpus in corpora),
            files_tokenized=sum(len(corpus.tokenized) for corpus in corpora),
            rows=self.size,
            dropped={"duplicates": self.duplicate_tokens} | self.leftovers() | counts.pop("dropped"),
            skipped={reason: sum(index.skipped[reason] for index in indexes) for reason in indexes[0].skipped},
            engine=", ".join(sorted({engine for index in indexes for engine in index.whole.engines})),
            files_left_out=[name for corpus in corpora for name in corpus.left_out],
            files_skipped={name: cause for index in indexes for name, cause in index.files_skipped.items()},
            records_filtered=sum(note.amount for index in indexes for note in index.notes("filtered")),
            **counts,
        )
        report.count_files = self.by_file
        return report


class CorpusTable(RowTable):
    """Computes the rows of one corpus, or of one of its splits by document."""

    limit_name: ClassVar[str]  # the option that limits a row's length
    entries_per_record: ClassVar[int] = 1
    has_masks: ClassVar[bool] = False  # whether a record's second entry is a mask, not text
    deduplication: Callable[[], np.ndarray] | None = None  # tells, for each document of the corpus, whether it remains

    def __init__(self, corpus: Corpus, kind: RowKind, limits: tuple[int, ...], options: Any) -> None:
        self.corpus, self.kind, self.options = corpus, kind, options
        self.corpora = [corpus]
        self.limits = limits  # the longest row, or for pairs the longest input and the longest target
        self.longest = max(limits)

    @abc.abstractmethod
    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        """Return the length limit, and the lengths of all documents in blocks.

        The key is "document" or "conversation", or for pairs "source" and "target". A length includes the special
        tokens, and is taken before the document is dropped or truncated.
        """

    @abc.abstractmethod
    def documents_in(self, rows: np.ndarray) -> np.ndarray:
        """Tell, for each document of the corpus, whether these rows hold a part of it."""

    def scored_tokens(self, rows: np.ndarray | None) -> int:
        """Count the labels of these causal or packed rows."""
        return self.counts(rows)["tokens_scored"]

    @cached_property
    def mask(self) -> DocumentMask | None:
        """Return the documents that remain after the splits and deduplication, or None if all do."""
        if not (self.deduplication and self.duplicate_tokens):
            return self._split_mask
        is_held, width = self._as_flags(self._split_mask) & self.deduplication(), self.entries_per_record
        if not is_held.any():
            raise ValueError("No document is left after deduplicate: each is in against, or in an earlier source.")
        bits = [np.packbits(is_held[own].repeat(width)) for own in documents_by_run(self.corpus.token_index, width)]
        return DocumentMask(bits, int(np.count_nonzero(is_held)), self.count_tokens(is_held))

    @cached_property
    def duplicate_tokens(self) -> int:  # type: ignore[override]
        return self.count_tokens(~self.deduplication() & self._as_flags(self._split_mask)) if self.deduplication else 0

    def documents_held(self) -> np.ndarray:
        """Return `mask` as one flag for each document of the corpus."""
        self.finish()
        return self._as_flags(self.mask)

    def count_tokens(self, is_counted: np.ndarray) -> int:
        """Count the tokens of the documents that have their flag set."""
        token_index, width, total = self.corpus.token_index, self.entries_per_record, 0
        for run, own in zip(token_index.runs, documents_by_run(token_index, width), strict=True):
            sizes = token_index.sizes(run, token_index.open(run)).reshape(-1, width)[is_counted[own]]
            total += int((sizes[:, 0] if self.has_masks else sizes).sum())
        return total

    def locate_document(self, document: int) -> Location:
        token_index, width = self.corpus.token_index, self.entries_per_record
        runs = zip(token_index.run_starts, documents_by_run(token_index, width), strict=False)
        entry = next(first + (document - own.start) * width for first, own in runs if document < own.stop)
        return token_index.locate(entry)

    def corpus_rows(self, rows: np.ndarray | None) -> list[tuple["CorpusTable", np.ndarray | None]]:
        return [(self, rows)]

    def with_corpus_tables(self, change: Callable[["CorpusTable"], "CorpusTable"]) -> RowTable:
        return change(self)

    def selection_keys(self) -> list[tuple]:
        keys = [split.key() for split in self.document_splits]
        if self.duplicate_tokens:
            keys.append(("deduplicated", digest(data=np.packbits(self.documents_held()).tobytes())))
        return keys

    @cached_property
    def _split_mask(self) -> DocumentMask | None:
        if not (splits := self.document_splits):
            return None
        return mask_documents(self.corpus.token_index, splits, self.entries_per_record, self.split_remedy)

    def _as_flags(self, mask: DocumentMask | None) -> np.ndarray:
        token_index, width = self.corpus.token_index, self.entries_per_record
        if mask is None:
            return np.ones(token_index.documents // width, bool)
        ending = (index for index, run in enumerate(token_index.runs) if not run.open)
        return np.concatenate([mask.of_run(token_index, index)[::width] for index in ending])

    def collator(self, options: CollatorOptions) -> Any:
        has_overlap = getattr(self.options, "overlap", 0) > 0
        return make_collator(self.kind, self.corpus, self.limits, options, has_overlap)

    def by_file(self) -> list[FileCounts]:
        self.finish()
        return [count_by_file(self.corpus.token_index, self.mask, self.entries_per_record, self.has_masks)]

    def describe(self, name: str) -> str:
        files = self.corpus.listing.files
        shown = [repr(file.label) for file in files[:3]] + ([f"... {len(files):,} files"] if len(files) > 3 else [])
        settings = "".join(f", {option}={value!r:.80}" for option, value in changed(self.options).items())
        calls = ".deduplicate()" * bool(self.deduplication) + "".join(map(str, self.document_splits))
        return f"{name}([{', '.join(shown)}], {self.limit_text()}{settings}){calls}"

    def limit_text(self) -> str:
        """Spell the length limits as the user passes them, such as "block_size=512"."""
        first, last = self.limits[0], self.limits[-1]
        return f"{self.limit_name}={first}" + (f", max_target_length={last}" if last != first else "")

    def split_by_document(self, split: DocumentSplit) -> RowTable:
        if not self.has_masks:  # text and pairs go by their first text anyway
            split = split._replace(by="document")
        elif split.by == "prompt" and self.options.train_on != "assistant":
            raise ValueError(
                'by="prompt" takes the ids before the first scored token as the prompt, so it needs '
                f'train_on="assistant", not {self.options.train_on!r}. Use that, or by="document".'
            )
        table = self.keeping_all() if split.name == "test" else copy.copy(self)
        table.document_splits = (*self.document_splits, split)
        table.is_split = True
        return table

    def keeping_all(self) -> "CorpusTable":
        """Return a copy for evaluation, which drops no document for its length."""
        return self.with_options(**dropping_nothing(vars(self.options)))

    def with_options(self, **changes: Any) -> "CorpusTable":
        table = copy.copy(self)
        table.options = dataclasses.replace(self.options, **changes)
        return table

    def finish(self) -> None:
        """Tokenize the corpus, and raise if it is empty."""
        self.corpus.finish()
        index = self.corpus.token_index
        if index.runs or index.notes("filtered"):  # without a record, no column is at fault
            require_filter_columns(self.corpus.filters, {note.cause for note in index.notes("filter column")})
        if index.runs:
            return
        skipped = "".join(f" {count:,} {reason} were skipped." for reason, count in index.skipped.items() if count)
        if filtered := sum(note.amount for note in index.notes("filtered")):
            skipped += f" All {filtered:,} other records were left out by filters."
        if bad := index.files_skipped:
            skipped += " {:,} file(s) were skipped, such as {} ({}).".format(len(bad), *next(iter(bad.items())))
        cause = f"its {len(index.names)} file(s), such as {index.names[0]}, hold no text"
        raise ValueError(printable(f"The corpus is empty: {cause}.{skipped}"))
