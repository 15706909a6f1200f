"""The store seen as one sequence in which every document has its special tokens. Nothing is copied until it is read."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.store import Store
from hf_multifile.data.blocks import blocks, distinct, narrow_type
from hf_multifile.data.documents import Documents
from hf_multifile.data.holding import Chosen

_MAX_MAPS = 8192  # the kernel allows a process about 65,000


class Frame(NamedTuple):
    """What goes around each document."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    merge_eos: bool = False  # the suffix is EOS, and a document that ends in EOS already goes without
    merge_bos: bool = False  # the same for the prefix and a document's start


class _Offsets:
    """Where each entry of a run starts in the layout, computed from the mapped index so that it takes no memory."""

    def __init__(self, starts: Any, eos_entries: Any, first: int, extra: int) -> None:
        self.starts, self.eos_entries, self.first, self.extra = starts, eos_entries, first, extra
        self.origin = starts[0] - bisect_left(eos_entries, first)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, entry: int) -> int:
        merged = bisect_left(self.eos_entries, self.first + entry)
        return self.starts[entry] + entry * self.extra - merged - self.origin


class Measures(NamedTuple):
    """Of some entries or documents. All are 0 for one that is left out."""

    sizes: np.ndarray  # its own tokens
    widths: np.ndarray  # in the layout
    prefixes: np.ndarray  # the positions before its own tokens


class _MappedRun(NamedTuple):
    tokens: np.ndarray
    starts: Any  # of the entries in `tokens`
    offsets: Any  # of the entries in the layout, from the run's start
    prefix: tuple[int, ...]
    kept_offsets: Any  # without the entries that are left out
    bos: int | None  # an entry that starts with it goes without the prefix


class Layout:
    """The documents of a store end to end, each in its frame. Positions count the frames' tokens too.

    It leaves out documents of fewer than `min_tokens`, and those not `chosen`. `extend` follows a growing store.
    """

    def __init__(self, store: Store, frame: Frame, min_tokens: float, chosen: Chosen | None = None) -> None:
        self.store, self.frame, self.min_tokens, self.chosen = store, frame, min_tokens, chosen
        self._has_gaps = min_tokens > 1 or chosen is not None
        self.run_offsets = [0]
        self._run_documents = [0]  # begun before each run
        self.tokens = 0  # the own tokens of the documents in the layout
        self._short: set[int] = set()  # runs that are fragments of a document that is left out
        self._mapped: dict[int, _MappedRun] = {}

    @property
    def length(self) -> int:
        return self.run_offsets[-1]

    @property
    def _bos(self) -> int | None:
        """The prefix, if some document starts with that token itself."""
        frame = self.frame
        return frame.prefix[0] if frame.merge_bos and frame.prefix[0] in self.store.whole.openers else None

    def extend(self) -> None:
        runs, frame = self.store.runs, self.frame
        for index in range(len(self.run_offsets) - 1, len(runs)):
            run = runs[index]
            if run.open and not run.continued:
                stop, tokens = index + 1, run.tokens
                while tokens < self.min_tokens and runs[stop - 1].open:
                    if stop == len(runs):
                        return  # whether the document is long enough is not known yet
                    stop, tokens = stop + 1, tokens + runs[stop].tokens
                self._short.update(range(index, stop) if tokens < self.min_tokens else ())
            begun = run.entries - run.continued
            if index in self._short:
                own = width = begun = 0
            elif (self.min_tokens <= 1 or run.continued or run.open) and self._bos is None and not self.chosen:
                # No piece is opened.
                suffixes = run.entries * len(frame.suffix) - run.eos * frame.merge_eos
                own = run.tokens
                width = own + begun * len(frame.prefix) + suffixes * (not run.open)
            else:
                sizes, widths, _ = self._measure(index, self.store.open(run))
                own, width, begun = (
                    int(sizes.sum()),
                    int(widths.sum()),
                    0 if run.continued else int(np.count_nonzero(widths)),
                )
            self.tokens += own
            self.run_offsets.append(self.length + width)
            self._run_documents.append(self._run_documents[-1] + begun)

    def stretches(self) -> Iterator[Measures]:
        """Of every document, a block at a time."""
        fragments = []
        for index, run in enumerate(self.store.runs):
            fragments.append(self._measure(index, self.store.open(run)))
            if not run.open:
                whole = Measures(*np.sum(fragments, axis=0)) if run.continued else fragments[0]
                kept = Measures(*(each[whole.widths > 0] for each in whole)) if self._has_gaps else whole
                yield from (Measures(*(each[block] for each in kept)) for block in blocks(len(kept.sizes)))
                fragments = []

    @cached_property
    def documents(self) -> Documents:
        """Of a finished store."""
        total, prefix, suffix = self._run_documents[-1], len(self.frame.prefix), len(self.frame.suffix)
        offsets, at = np.zeros(total + 1, narrow_type(self.length)), 0
        own_bos, own_eos = [], []
        for sizes, widths, prefixes in self.stretches():
            numbers = np.arange(at, at + len(sizes), dtype=narrow_type(total))
            own_bos.append(numbers[prefixes < prefix])
            own_eos.append(numbers[widths - sizes - prefixes < suffix])
            offsets[at + 1 : at + 1 + len(sizes)] = offsets.item(at) + np.cumsum(widths)
            at += len(sizes)
        return Documents(offsets, prefix, suffix, np.concatenate(own_bos), np.concatenate(own_eos))

    def start_of(self, document: int) -> int:
        """`documents.offsets[document]`, without that array."""
        index = bisect_right(self._run_documents, document) - 1
        if index == len(self.store.runs):
            return self.length
        mapped = self._mapped.get(index) or self._map(index)
        return self.run_offsets[index] + mapped.kept_offsets[document - self._run_documents[index]]

    def read(self, start: int, stop: int, added: list[int] | None = None) -> np.ndarray:
        """Positions `start` to `stop` as int64. `added` receives the places of the special tokens."""
        ids = np.empty(stop - start, np.int64)
        self._fill(ids, start, added)
        return ids

    def read_into(self, rows: np.ndarray, starts: list[int]) -> None:
        """Fill each of `rows` from its start in the layout."""
        run_offsets, mapped, size = self.run_offsets, self._mapped, rows.shape[1]
        for row, start in enumerate(starts):
            index = bisect_right(run_offsets, start) - 1
            tokens, entry_starts, offsets, prefix, _, bos = mapped.get(index) or self._map(index)
            entry = bisect_right(offsets, start - run_offsets[index]) - 1
            skip = start - run_offsets[index] - offsets[entry] - len(prefix)
            first = entry_starts[entry] + skip
            if skip >= 0 and first + size <= entry_starts[entry + 1] and bos is None:  # as most rows of long documents
                rows[row] = tokens[first : first + size]
            else:
                self._fill(rows[row], start, None)

    def _fill(self, ids: np.ndarray, start: int, added: list[int] | None) -> None:
        size, suffix = len(ids), self.frame.suffix
        for (tokens, starts, _, prefix, _, bos), _, entry, begin, end in self._entries(start, start + size):
            first = starts[entry]
            body = begin if bos is not None and tokens[first] == bos else begin + len(prefix)
            tail = body + starts[entry + 1] - first
            low, high = max(body, 0), min(tail, size)
            if low < high:
                ids[low:high] = tokens[first + low - body : first + high - body]
            if body > 0 or tail < size:
                for at in (*range(max(begin, 0), min(body, size)), *range(max(tail, 0), min(end, size))):
                    ids[at] = prefix[at - begin] if at < body else suffix[at - tail]
                    if added is not None:
                        added.append(at)

    def entries(self, start: int, stop: int) -> list[int]:
        """An entry of the store for each document in a range."""
        found = [(index, entry) for _, index, entry, _, _ in self._entries(start, stop)]
        runs, starts = self.store.runs, self.store.run_starts
        return [starts[run] + entry for at, (run, entry) in enumerate(found) if not (at and runs[run].continued)]

    def _entries(self, start: int, stop: int) -> Iterator[tuple[_MappedRun, int, int, int, int]]:
        """(mapped, run, entry, begin, end) for each entry in a range, with begin and end counted from `start`."""
        position = start
        while position < stop:
            index = bisect_right(self.run_offsets, position) - 1
            mapped = self._mapped.get(index) or self._map(index)
            offsets, shift = mapped.offsets, self.run_offsets[index] - start
            entry = bisect_right(offsets, position - start - shift) - 1
            begin, position = offsets[entry] + shift, min(stop, self.run_offsets[index + 1])
            while begin < position - start:
                end = offsets[entry + 1] + shift
                if end > begin:
                    yield mapped, index, entry, begin, end
                begin, entry = end, entry + 1

    def _measure(self, index: int, piece: Any) -> Measures:
        run, frame = self.store.runs[index], self.frame
        sizes = self.store.sizes(run, piece)
        prefixes = np.full(len(sizes), 0 if run.continued else len(frame.prefix), np.uint8)
        if self._bos is not None:
            prefixes[piece.first_tokens(run) == self._bos] = 0
        widths = sizes + prefixes + len(frame.suffix) * (not run.open)
        if frame.merge_eos and run.eos and not run.open:
            at = np.searchsorted(piece.eos_entries, run.first)
            widths[piece.eos_entries[at : at + run.eos] - run.first] -= 1
        kept = index not in self._short if run.continued or run.open else sizes >= self.min_tokens
        kept = kept & self.chosen.of(self.store, index) if self.chosen else kept
        return Measures(sizes * kept, widths * kept, prefixes * kept)

    def _map(self, index: int) -> _MappedRun:
        run, frame = self.store.runs[index], self.frame
        piece = self.store.open(run)
        starts = piece.starts[run.first : run.first + run.entries + 1].data
        if not self._has_gaps and run.entries > 64 and self._bos is None:
            eos_entries = piece.eos_entries.data if frame.merge_eos else ()
            offsets: Any = _Offsets(starts, eos_entries, run.first, len(frame.prefix + frame.suffix))
        else:
            ends = np.append(0, np.cumsum(self._measure(index, piece).widths))
            offsets = ends.astype(narrow_type(ends.item(-1))).data
        if len(self._mapped) >= _MAX_MAPS:
            self._mapped.pop(next(iter(self._mapped)), None)
        kept = distinct(np.asarray(offsets)).data if self._has_gaps else offsets
        mapped = self._mapped[index] = _MappedRun(
            piece.tokens, starts, offsets, () if run.continued else frame.prefix, kept, self._bos
        )
        return mapped
