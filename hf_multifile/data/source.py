"""Defines a source, which cuts what some filters leave of one corpus into rows.

The rows are planned once and stored, as each row's spans. Every rank and every later start maps that plan.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from hf_multifile.cache.arrays import Stored
from hf_multifile.data import arrays
from hf_multifile.data.arrays import blocks, blocks_by_sum, count_up, offsets, structured
from hf_multifile.data.collators import Columns, Items, RowKind, make_collator
from hf_multifile.data.cutting import Cut
from hf_multifile.data.documents import SPAN, Documents
from hf_multifile.data.ranges import Filter, Split
from hf_multifile.data.table import Table
from hf_multifile.options import CollatorOptions, changed, dropping_nothing
from hf_multifile.utils import digest

S = TypeVar("S", bound="Source")
ROW = np.dtype([("first", "i8"), ("spans", "i4"), ("length", "i4")])  # `first` is the number of its first span
Narrow = Callable[[np.ndarray], np.ndarray]  # returns what is left of some spans


class Given(Protocol):
    """Supplies a plan that is not cut anew, such as some rows of another source."""

    @property
    def key(self) -> Any: ...

    def plan(self, source: "Source") -> Stored: ...


class Shell(Protocol):
    """Serves a source through a dataset class of the user's."""

    def items(self, source: "Source", rows: np.ndarray) -> Items: ...

    def lengths(self, source: "Source") -> np.ndarray | None: ...


class Source(Table):
    """Computes the rows of one corpus. A subclass says how its kind of document is limited, cut and read."""

    dataset_name: ClassVar[str]  # of the class that users know
    limit_name: ClassVar[str]  # the option that limits a row's length
    filters: tuple[Filter, ...] = ()
    given: Given | None = None
    shell: Shell | None = None
    splits: tuple[Split, ...] = ()  # of which it is a side
    calls = ""  # that made it of the whole corpus, for `repr`
    may_be_empty = False
    is_repeat = False  # whether it holds rows that a selection names a second time
    # It ends the error for an empty split. `DataArguments` spells it in flags.
    split_remedy = 'Change test_size. A plain file is one document unless you pass sample_by="paragraph" or "line".'

    def __init__(self, documents: Documents, kind: RowKind, limits: tuple[int, ...], options: Any) -> None:
        self.documents, self.row_kind, self.options = documents, kind, options
        self.limits = limits  # the longest row, or for pairs the longest input and the longest target
        self.names = [None]

    def limit_steps(self) -> dict[str, Narrow]:
        """Return what the options leave out of the spans, in turn, by the reason that the report gives."""
        raise NotImplementedError

    def cut(self, spans: Iterable[np.ndarray]) -> Iterator[Cut]:
        raise NotImplementedError

    def finished(self, spans: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return some rows' spans as they are served, how many each row has, and the rows' lengths."""
        raise NotImplementedError

    def count(self, spans: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each span of some rows, its "positions", and its tokens that are "served" and "truncated"."""
        raise NotImplementedError

    def scored(self, spans: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Count the labels in each span of some causal or packed rows."""
        raise NotImplementedError

    def in_rows(self, spans: np.ndarray) -> np.ndarray:
        """Return about how many rows each span fills."""
        raise NotImplementedError

    def document_lengths(self) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        """Return the length limit, and the lengths of all documents in blocks.

        The key is "document" or "conversation", or for pairs "source" and "target". A length includes the special
        tokens, and is taken before the document is dropped or truncated.
        """
        raise NotImplementedError

    def why_empty(self) -> str:
        raise NotImplementedError

    @property
    def sources(self) -> list["Source"]:  # type: ignore[override]
        return [self]

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        filters = self.given.key if self.given else [each.key for each in self.filters]
        return digest(self.documents.key, self.row_kind.name, self.limits, self.cutting_options(), filters)

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        truncates = self.limits if self.documents.entries > 1 else ()
        return digest(self.documents.content, self.row_kind.name, truncates, self.plan.checks)

    @cached_property
    def plan(self) -> Stored:
        plan = self.given.plan(self) if self.given else self.stored_plan(lambda: self.cut(self.kept_spans()))
        if not (len(plan.arrays["rows"]) or self.given or self.may_be_empty):
            if self.filters and not any(map(len, self.spans())):
                if self.calls.endswith(".decontaminate()"):
                    raise ValueError("No document is left after decontaminate: each holds half of one in against.")
                cause = "each is in against, or in an earlier source"
                if any(each.reason == "duplicates" for each in self.filters):
                    raise ValueError(f"No document is left after deduplicate: {cause}.")
                raise ValueError("No document is left for training: each equals one that another source holds out.")
            raise ValueError(self.why_empty())
        return plan

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return len(self.plan.arrays["rows"])

    def cutting_options(self) -> tuple:
        names = "chunking", "overlap", "drop_remainder", "min_tokens", "too_long"
        return tuple(getattr(self.options, name, None) for name in names)

    def stored_plan(self, cut: Callable[[], Iterable[Cut]]) -> Stored:
        def compute() -> Iterator[dict[str, np.ndarray]]:
            first = 0
            for spans, counts, lengths in (self.finished(*each) for each in cut() if len(each[1])):
                rows = structured(ROW, len(counts), first=first + offsets(counts)[:-1], spans=counts, length=lengths)
                yield {"spans": spans, "rows": rows}
                first += len(spans)

        return self.documents.store.get(self.key, compute, spans=SPAN, rows=ROW)

    def whole_documents(self) -> Iterator[np.ndarray]:
        """Yield a span over each document, in blocks that give few enough rows."""
        stride = max(self.longest - getattr(self.options, "overlap", 0), 1)
        for block in blocks(len(self.documents)):
            spans = self.documents.whole(block)
            yield from (spans[some] for some in blocks_by_sum(spans["stop"], arrays.BLOCK * stride))

    def spans(self) -> Iterator[np.ndarray]:
        """Yield what the filters leave of the corpus, ascending, and before any limit of length."""
        for spans in self.whole_documents():
            for each in self.filters:
                spans = each.apply(self.documents, spans)
            yield from [spans] if len(spans) else []

    def kept_spans(self) -> Iterator[np.ndarray]:
        steps = self.limit_steps().values()
        for spans in self.spans():
            for narrow in steps:
                spans = narrow(spans)
            yield from [spans] if len(spans) else []

    def row_spans(self) -> Iterator[np.ndarray]:
        spans = self.plan.arrays["spans"]
        return (spans[block] for block in blocks(len(spans)))

    def spans_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the spans of these rows, and their entries in the plan."""
        spans, entries = self.plan.arrays["spans"], self.plan.arrays["rows"].take(rows)
        numbers = entries["first"] if len(spans) == self.size else count_up(entries["spans"], entries["first"])
        return spans.take(numbers), entries

    def in_blocks(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield these rows, or all, so few at a time that their spans take little memory."""
        weight = len(self.plan.arrays["spans"]) // max(self.size, 1)
        for block in blocks(self.size if rows is None else len(rows), max(weight, 1)):
            yield arrays.numbers_in(block) if rows is None else rows[block].astype(np.int64)

    def tokens_in(self, spans: np.ndarray) -> int:
        """Count the tokens that these spans have in the files."""
        return int(self.documents.own_tokens(spans).sum())

    @cached_property
    def leftovers(self) -> dict[str, Any]:
        """Count the "documents" that the filters leave, and the tokens and the spans that each reason leaves out."""
        return self.documents.store.value(digest("leftovers", self.key), self._count_leftovers)

    def dropped(self) -> dict[str, int]:
        """Count the tokens that belong to no row, by reason."""
        return dict(self.leftovers["tokens"])

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        return rows

    def by_source(self, rows: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray]]:
        return iter([(0, slice(None), rows)] if len(rows) else [])

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        own = self._own_lengths if self.shell else None
        return (self.plan.arrays["rows"]["length"] if own is None else own)[rows].astype(np.int64)

    def read(self, rows: np.ndarray) -> Columns:
        raise NotImplementedError

    def with_sources(self, sources: Iterator["Source"]) -> Table:
        return next(sources)

    def changed(self: S, **attributes: Any) -> S:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def filtered(self: S, *filters: Filter) -> S:
        """Return a source of what these filters leave of this one's spans, cut anew."""
        return self.changed(filters=(*self.filters, *filters), given=None)

    def with_options(self: S, **changes: Any) -> S:
        own = {name: value for name, value in changes.items() if hasattr(self.options, name)}
        return self.changed(options=dataclasses.replace(self.options, **own))

    def keeping_all(self: S) -> S:
        """Return a copy for evaluation, which drops no document for its length."""
        return self.with_options(**dropping_nothing(vars(self.options)))

    def collator(self, options: CollatorOptions) -> Any:
        has_overlap = getattr(self.options, "overlap", 0) > 0
        return make_collator(self.row_kind, self.documents.corpus, self.limits, options, has_overlap)

    def describe(self, name: str) -> str:
        files = self.documents.corpus.listing.files
        shown = [repr(file.label) for file in files[:3]] + ([f"... {len(files):,} files"] if len(files) > 3 else [])
        settings = "".join(f", {option}={value!r:.80}" for option, value in changed(self.options).items())
        return f"{name}([{', '.join(shown)}], {self.limit_text()}{settings}){self.calls}"

    def limit_text(self) -> str:
        """Spell the length limits as the user passes them, such as "block_size=512"."""
        first, last = self.limits[0], self.limits[-1]
        return f"{self.limit_name}={first}" + (f", max_target_length={last}" if last != first else "")

    @cached_property
    def _own_lengths(self) -> np.ndarray | None:
        return self.shell.lengths(self) if self.shell else None

    def _count_leftovers(self) -> dict[str, Any]:
        """Apply the filters that give no reason first, so that a side of a split counts only what it loses itself."""
        tokens, counts, limits = Counter[str](), Counter[str](), self.limit_steps()
        documents = kept = own = 0

        def narrowed(spans: np.ndarray, reason: str | None, left: np.ndarray) -> np.ndarray:
            if reason:
                tokens[reason] += self.tokens_in(spans) - self.tokens_in(left)
                counts[reason] += len(spans) - len(left)
            return left

        for spans in self.whole_documents():
            for each in sorted(self.filters, key=lambda each: each.reason is not None):
                spans = narrowed(spans, each.reason, each.apply(self.documents, spans))
            documents += int(np.count_nonzero(np.diff(spans["document"], prepend=-1)))
            for reason, narrow in limits.items():
                spans = narrowed(spans, reason, narrow(spans))
            kept, own = kept + self.tokens_in(spans), own + int(self.documents.own_tokens(spans).sum())
        return {"documents": documents, "tokens": tokens, "spans": counts, "kept": kept, "own": own}
