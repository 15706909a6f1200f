"""Presents a corpus as one sequence in which every document has its special tokens. Nothing is copied until read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.index import TokenIndex
from hf_multifile.data.arrays import blocks, count_up, distinct, narrow_type, search
from hf_multifile.data.document_hashes import DocumentMask

_MAX_MAPS = 8192  # the kernel allows a process about 65,000
# Array operations are faster than a loop for over _MANY entries of under _SHORT tokens. No result depends on these.
_MANY, _SHORT = 12, 256
_GUESSES = 12  # that a search for an entry makes before it halves

Span = tuple[int, int, int]  # start, stop, and the number of leading tokens that are context
RowSpans = tuple["Layout", list[Span]]


class DocumentSpecials(NamedTuple):
    """Holds the special tokens that go around each document."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    merge_eos: bool = False  # the suffix is EOS, and a document that ends in EOS already goes without
    merge_bos: bool = False  # the same for the prefix and a document's start
    unwrap: tuple[int | None, int | None] | None = None  # these ids are left out at a document's start and end


class Sizes(NamedTuple):
    """Holds the sizes of some entries or documents. All three are 0 for one that is left out."""

    tokens: np.ndarray  # without special tokens
    widths: np.ndarray  # with special tokens
    prefixes: np.ndarray  # the special tokens in front


class Layout:
    """Puts the documents end to end, each with its special tokens. Positions count those tokens too.

    It leaves out the documents of fewer than `min_tokens`, and those that are not in `mask`.
    """

    def __init__(
        self, token_index: TokenIndex, specials: DocumentSpecials, min_tokens: float, mask: DocumentMask | None = None
    ) -> None:
        self.token_index, self.specials, self.min_tokens, self.mask = token_index, specials, min_tokens, mask
        self._has_gaps = min_tokens > 1 or mask is not None
        self.run_offsets = [0]
        self._run_documents = [0]  # how many documents begin before each run
        self.tokens = 0  # the own tokens of the documents in the layout
        self.unwrapped = 0  # those that `specials.unwrap` leaves out
        self._short: set[int] = set()  # runs that are fragments of a document that is left out
        self._mapped: dict[int, _MappedRun] = {}
        self.extend()

    @property
    def length(self) -> int:
        return self.run_offsets[-1]

    @property
    def _bos(self) -> int | None:
        """Return the BOS id if some document starts with it already, and so must not get a second one."""
        specials = self.specials
        return (
            specials.prefix[0] if specials.merge_bos and specials.prefix[0] in self.token_index.whole.openers else None
        )

    def extend(self) -> None:
        """Add the runs that were tokenized since the last call."""
        runs, specials = self.token_index.runs, self.specials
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
            is_plain = self._bos is None and not self.mask and not specials.unwrap
            if index in self._short:
                own = width = begun = 0
            elif (self.min_tokens <= 1 or run.continued or run.open) and is_plain:
                # The run's counts are enough, so its piece is not opened.
                suffixes = run.entries * len(specials.suffix) - run.eos * specials.merge_eos
                own = run.tokens
                width = own + begun * len(specials.prefix) + suffixes * (not run.open)
            else:
                sizes, widths, _ = self._measure(index, piece := self.token_index.open(run))
                if specials.unwrap:
                    self.unwrapped += int((self.token_index.sizes(run, piece) - sizes)[widths > 0].sum())
                own, width = int(sizes.sum()), int(widths.sum())
                begun = 0 if run.continued else int(np.count_nonzero(widths))
            self.tokens += own
            self.run_offsets.append(self.length + width)
            self._run_documents.append(self._run_documents[-1] + begun)

    def sizes_in_blocks(self) -> Iterator[Sizes]:
        """Yield the sizes of all documents that are not left out, a block at a time."""
        fragments, may_lack = [], self._has_gaps or self.specials.unwrap
        for index, run in enumerate(self.token_index.runs):
            fragments.append(self._measure(index, self.token_index.open(run)))
            if not run.open:
                whole = Sizes(*np.sum(fragments, axis=0)) if run.continued else fragments[0]
                kept = Sizes(*(each[whole.widths > 0] for each in whole)) if may_lack else whole
                yield from (Sizes(*(each[block] for each in kept)) for block in blocks(len(kept.tokens)))
                fragments = []

    def is_kept(self) -> np.ndarray:
        """Tell, for each document of the corpus, whether it is in the layout."""
        runs = ((index, run) for index, run in enumerate(self.token_index.runs) if not run.continued)
        return np.concatenate([self._measure(index, self.token_index.open(run)).widths > 0 for index, run in runs])

    @cached_property
    def documents(self) -> Documents:
        """Build the array of all documents' positions. Tokenizing must have ended."""
        total = self._run_documents[-1]
        prefix, suffix = len(self.specials.prefix), len(self.specials.suffix)
        offsets, at = np.zeros(total + 1, narrow_type(self.length)), 0
        own_bos, own_eos = [], []
        for sizes, widths, prefixes in self.sizes_in_blocks():
            numbers = np.arange(at, at + len(sizes), dtype=narrow_type(total))
            own_bos.append(numbers[prefixes < prefix])
            own_eos.append(numbers[widths - sizes - prefixes < suffix])
            offsets[at + 1 : at + 1 + len(sizes)] = offsets.item(at) + np.cumsum(widths)
            at += len(sizes)
        return Documents(offsets, prefix, suffix, np.concatenate(own_bos), np.concatenate(own_eos))

    def start_of(self, document: int) -> int:
        """Return `documents.offsets[document]`, without building that array."""
        index = bisect_right(self._run_documents, document) - 1
        if index == len(self.token_index.runs):
            return self.length
        mapped = self._mapped.get(index) or self._map(index)
        return self.run_offsets[index] + mapped.kept_offset(document - self._run_documents[index])

    def read(self, start: int, stop: int, added: np.ndarray | None = None) -> np.ndarray:
        """Return the ids from `start` to `stop` as int64, and set `added`, if given, at the special tokens."""
        return self.read_all([(start, stop, 0)], added)[0]

    def read_all(self, spans: list[Span], added: np.ndarray | None = None) -> tuple[np.ndarray, list[int]]:
        """Return the ids of the spans end to end, and the size of each span."""
        return self.read_rows([(self, spans)], added)

    @staticmethod
    def read_rows(rows: list[RowSpans], added: np.ndarray | None = None) -> tuple[np.ndarray, list[int]]:
        """Do `read_all` for the spans of several rows, each of which may lie in another layout."""
        sizes = [stop - start for _, spans in rows for start, stop, _ in spans]
        ids, at = np.empty(sum(sizes), np.int64), 0
        postponed: dict[Layout, list[_ShortEntries]] = defaultdict(list)
        for layout, spans in rows:
            run_offsets = layout.run_offsets
            for start, stop, _ in spans:
                while start < stop:
                    index = bisect_right(run_offsets, start) - 1
                    run, origin = layout._mapped.get(index) or layout._map(index), run_offsets[index]
                    end, head = stop, origin + run.head_start
                    if head <= start and stop - head <= len(run.head):  # as nearly all rows of a huge file
                        ids[at : at + stop - start] = run.head[start - head : stop - head]
                    else:
                        end = min(stop, run_offsets[index + 1])
                        if short := run.fill(ids, added, at - start + origin, start - origin, end - origin):
                            postponed[layout].append(short)
                    at, start = at + end - start, end
        for layout, groups in postponed.items():
            layout._fill_short(ids, added, groups)
        return ids, sizes

    def portions(self, start: int, stop: int) -> list[list[int]]:
        """Return, for each document in the range, its first entry there, that entry's tokens before, and its length."""
        found: list[list[int]] = []
        while start < stop:
            index = bisect_right(self.run_offsets, start) - 1
            origin, end = self.run_offsets[index], min(stop, self.run_offsets[index + 1])
            if found and self.token_index.runs[index].continued:
                found[-1][2] += end - start
            else:
                run, first = self._mapped.get(index) or self._map(index), self.token_index.run_starts[index]
                found += [[first + entry, *rest] for entry, *rest in run.portions(start - origin, end - origin)]
            start = end
        return found

    def unmap(self) -> None:
        """Close the pieces that were opened for reading."""
        self._mapped = {}

    def _fill_short(self, ids: np.ndarray, added: np.ndarray | None, groups: list[_ShortEntries]) -> None:
        """Put the special tokens around the short entries of all spans at once, and copy out what each span wants."""
        (prefix, suffix, merge_eos, *_), bos = self.specials, self._bos
        own = np.concatenate([group.tokens for group in groups], dtype=np.uint32)
        sizes = np.concatenate([group.sizes for group in groups], dtype=np.int64)
        own_stops, widths = sizes.cumsum(), sizes + len(prefix + suffix)
        has_prefix: Any = slice(None)  # all entries
        has_suffix: Any = slice(None)
        if bos is not None:
            has_prefix = own[own_stops - sizes] != bos
            widths -= ~has_prefix
        if merge_eos:
            has_suffix = own[own_stops - 1] != suffix[0]
            widths -= ~has_suffix
        stops = widths.cumsum()
        wrapped, is_own = np.empty(stops[-1], np.uint32), np.ones(stops[-1], bool)
        specials = [((stops - widths)[has_prefix] + nth, id_) for nth, id_ in enumerate(prefix)]
        specials += [(stops[has_suffix] + nth, id_) for nth, id_ in enumerate(suffix, -len(suffix))]
        for places, id_ in specials:
            wrapped[places], is_own[places] = id_, False
        wrapped[is_own] = own
        entries = begin = 0
        for _, group_sizes, skipped, at, length in groups:
            wanted = slice(begin + skipped, begin + skipped + length)
            ids[at : at + length] = wrapped[wanted]
            if added is not None:
                added[at : at + length] = ~is_own[wanted]
            entries += len(group_sizes)
            begin = stops.item(entries - 1)

    def _measure(self, index: int, piece: Any) -> Sizes:
        """Return the sizes of the entries of run `index`, which lies in `piece`."""
        run, specials = self.token_index.runs[index], self.specials
        sizes = self.token_index.sizes(run, piece)
        if specials.unwrap:
            sizes = sizes - np.sum(piece.own_wrapping(run, *specials.unwrap), axis=0)
        prefixes = np.full(len(sizes), 0 if run.continued else len(specials.prefix), np.uint8)
        if self._bos is not None:
            prefixes[piece.first_tokens(run) == self._bos] = 0
        widths = sizes + prefixes + len(specials.suffix) * (not run.open)
        if specials.merge_eos and run.eos and not run.open:
            at = np.searchsorted(piece.eos_entries, run.first)
            widths[piece.eos_entries[at : at + run.eos] - run.first] -= 1
        least = max(self.min_tokens, bool(specials.unwrap))
        kept = index not in self._short if run.continued or run.open else sizes >= least
        kept = kept & self.mask.of_run(self.token_index, index) if self.mask else kept
        return Sizes(sizes * kept, widths * kept, prefixes * kept)

    def _map(self, index: int) -> _MappedRun:
        """Open run `index` for reading, and keep it for later calls."""
        run, specials = self.token_index.runs[index], self.specials
        piece = self.token_index.open(run)
        starts = piece.starts[run.first : run.first + run.entries + 1].data
        gapped, ranges = None, 1
        if specials.unwrap and np.any(wrapping := piece.own_wrapping(run, *specials.unwrap)):
            # Each entry is read as three, of which the outer two are left out.
            (opens, closes), bounds, ranges = wrapping, np.asarray(starts), 3
            starts = np.append(np.stack([bounds[:-1], bounds[:-1] + opens, bounds[1:] - closes], 1), bounds[-1:]).data
            gapped = np.append(0, np.cumsum(np.outer(self._measure(index, piece).widths, [0, 1, 0])))
            offset: Any = gapped.item
        elif not self._has_gaps and run.entries > 64 and self._bos is None:
            eos_entries = piece.eos_entries.data if specials.merge_eos and run.eos else ()
            offset = _computed_offset(starts, eos_entries, run.first, len(specials.prefix + specials.suffix))
        else:
            ends = np.append(0, np.cumsum(self._measure(index, piece).widths))
            ends = ends.astype(narrow_type(ends.item(-1)))
            offset, gapped = ends.item, ends if self._has_gaps else None
        if len(self._mapped) >= _MAX_MAPS:
            self._mapped.pop(next(iter(self._mapped)), None)
        around = () if run.continued else specials.prefix, specials.suffix
        mapped = self._mapped[index] = _MappedRun(piece.tokens, starts, offset, gapped, *around, self._bos, ranges)
        return mapped


class _ShortEntries(NamedTuple):
    """Holds the whole entries that a range of one run touches, and says where the range goes."""

    tokens: np.ndarray
    sizes: np.ndarray
    skipped: int  # the first entry's positions before the range
    at: int  # where the range goes among the ids
    length: int


@dataclass
class _MappedRun:
    """Reads one run of entries with their special tokens. Positions count from the run's start."""

    tokens: np.ndarray
    starts: Any  # where each entry starts in `tokens`
    offset: Callable[[int], int]  # the position of an entry; one that is left out starts where the next does
    gapped_offsets: np.ndarray | None  # every entry's offset, if some may be left out
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]  # an entry has it if its width leaves room
    bos: int | None  # an entry that starts with it goes without the prefix
    ranges: int  # of `starts` for each stored entry

    def __post_init__(self) -> None:
        self.width = self.offset(len(self.starts) - 1)
        # This is `offset`, if only the entries that are kept are numbered.
        self.kept_offset = self.offset if self.gapped_offsets is None else distinct(self.gapped_offsets).item
        # These are the first entry's own tokens, unless it is left out, and their position.
        self.head, self.head_start = self.tokens[self.starts[0] : self.starts[1]][: self.offset(1)], self._body(0, 0)

    def portions(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield each entry that has positions in the range, with its tokens before those, and their number."""
        for entry in range(self._entry_at(start)[0], self._entry_at(stop - 1)[0] + 1):
            begin, end = self.offset(entry), self.offset(entry + 1)
            if end > begin:
                before = min(max(start - self._body(entry, begin), 0), self.starts[entry + 1] - self.starts[entry])
                yield entry // self.ranges, before, min(end, stop) - max(begin, start)

    def fill(
        self, ids: np.ndarray, added: np.ndarray | None, shift: int, start: int, stop: int
    ) -> _ShortEntries | None:
        """Write each position from `start` to `stop` to `ids[position + shift]`, and mark special ones in `added`.

        If the range holds many short entries, write nothing and return them.
        """
        starts, offset = self.starts, self.offset
        entry, begin = self._entry_at(start)
        is_many = entry + _MANY < len(starts) and offset(entry + _MANY) < stop
        if is_many and (short := self._short_entries(entry, begin, stop)):
            return _ShortEntries(*short, start - begin, start + shift, stop - start)
        while begin < stop:
            first, body, end = starts[entry], self._body(entry, begin), offset(entry + 1)
            tail = body + starts[entry + 1] - first
            if begin < end:
                low, high = body if body > start else start, tail if tail < stop else stop  # min and max are slower
                if low < high:
                    ids[low + shift : high + shift] = self.tokens[first + low - body : first + high - body]
                for at in (*range(begin, body), *range(tail, end)) if start < body or tail < stop else ():
                    if start <= at < stop:
                        ids[at + shift] = self.prefix[at - begin] if at < body else self.suffix[at - tail]
                        if added is not None:
                            added[at + shift] = True
            entry, begin = entry + 1, end
        return None

    def _entry_at(self, position: int, low: int = 0, begin: int = 0) -> tuple[int, int]:
        """Return the entry at a position, and where it begins. The search starts from entry `low`, at `begin`.

        It guesses from the entries' mean width, which takes a third of the steps of halving. If that fails, it halves.
        """
        offset, high, end, guesses = self.offset, len(self.starts) - 1, self.width, _GUESSES
        while (between := high - low - 1) > 0:
            middle = low + 1 + ((position - begin) * between // (end - begin) if guesses > 0 else between // 2)
            guesses -= 1
            if (found := offset(middle)) <= position:
                low, begin = middle, found
            else:
                high, end = middle, found
        return low, begin

    def _body(self, entry: int, begin: int) -> int:
        """Return the position of the first own token of an entry that starts at `begin`."""
        has_own_bos = self.bos is not None and self.tokens[self.starts[entry]] == self.bos
        return begin if has_own_bos else begin + len(self.prefix)

    def _short_entries(self, first: int, begin: int, stop: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the tokens and sizes of the kept entries from `first`, at `begin`, to `stop`, if they are short."""
        starts, gapped, after = self.starts, self.gapped_offsets, self._entry_at(stop - 1, first, begin)[0] + 1
        if starts[after] - starts[first] > _SHORT * (after - first):
            return None
        bounds = np.asarray(starts[first : after + 1])
        tokens, sizes = self.tokens[starts[first] : starts[after]], bounds[1:] - bounds[:-1]
        if gapped is None:
            return tokens, sizes
        is_kept = gapped[first + 1 : after + 1] > gapped[first:after]
        return tokens[is_kept.repeat(sizes)], sizes[is_kept]


def _computed_offset(starts: Any, eos_entries: Any, first: int, extra: int) -> Callable[[int], int]:
    """Return a function from a run's entry to its position. It reads the piece's memory map, and so takes no memory.

    Each entry has `extra` special tokens, or one less if `first + entry` is in `eos_entries`.
    """
    origin, eos_entries = starts[0], eos_entries[bisect_left(eos_entries, first) :]
    if not eos_entries:
        return lambda entry: starts[entry] - origin + entry * extra
    return lambda entry: starts[entry] - origin + entry * extra - bisect_left(eos_entries, first + entry)


class Documents(NamedTuple):
    """Holds where each document of a layout is, in about four bytes each. Every method takes and returns int64."""

    offsets: np.ndarray  # where each starts, and then where the last one ends; narrow
    prefix: int  # positions before a document's own tokens
    suffix: int
    own_bos: np.ndarray  # the documents that go without their prefix of one token, ascending
    own_eos: np.ndarray  # the same for the suffix

    @property
    def total(self) -> int:
        return len(self.offsets) - 1

    def starts(self, documents: np.ndarray) -> np.ndarray:
        return self.offsets[documents].astype(np.int64)

    def tokens(self, documents: np.ndarray) -> np.ndarray:
        """Return each document's number of tokens, without special tokens."""
        return self._tokens_before(documents + 1) - self._tokens_before(documents)

    def prefixes(self, documents: np.ndarray) -> np.ndarray:
        """Return the number of special tokens before each document."""
        return self.prefix - (search(self.own_bos, documents, "right") - search(self.own_bos, documents))

    def containing(self, positions: np.ndarray) -> np.ndarray:
        return np.minimum(search(self.offsets, positions, "right"), self.total) - 1

    def mark(self, touched: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Set `touched` for each document of which some range holds a part."""
        firsts, ends = self.containing(starts), self.containing(stops - 1) + 1
        touched[firsts[firsts < ends]] = True
        several = ends - firsts > 1
        for first, end in zip(firsts[several].tolist(), ends[several].tolist(), strict=True):
            touched[first:end] = True

    def own_tokens(self, starts: np.ndarray, stops: np.ndarray) -> int:
        """Count the tokens in these ranges, without special tokens."""
        return int((self._tokens_up_to(stops) - self._tokens_up_to(starts)).sum())

    def _tokens_up_to(self, positions: np.ndarray) -> np.ndarray:
        documents = self.containing(positions)
        inside = np.maximum(positions - self.offsets[documents] - self.prefixes(documents), 0)
        return np.minimum(self._tokens_before(documents) + inside, self._tokens_before(documents + 1))

    def _tokens_before(self, documents: np.ndarray) -> np.ndarray:
        merged = search(self.own_bos, documents) + search(self.own_eos, documents)
        return self.starts(documents) - documents * (self.prefix + self.suffix) + merged


class Spans(NamedTuple):
    """Holds rows as ranges of the layout. Row r is span r, or with `bounds` spans bounds[r] to bounds[r + 1]."""

    starts: np.ndarray
    stops: np.ndarray
    context: np.ndarray  # leading tokens that repeat the row before
    bounds: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.starts) if self.bounds is None else len(self.bounds) - 1

    def lengths(self) -> np.ndarray:
        widths = self.stops - self.starts
        return widths if self.bounds is None else np.add.reduceat(widths, self.bounds[:-1])

    def with_context(self, which: np.ndarray) -> Spans:
        """Start the spans marked in `which` one token earlier, with that token as context."""
        return self._replace(starts=self.starts - which, context=self.context + which)


def cut_spans(starts: np.ndarray, stops: np.ndarray, width: int, overlap: int) -> Spans:
    """Cut each range into spans of `width`, of which only the last may be shorter."""
    stride = width - overlap
    counts = np.maximum(-((starts + overlap - stops) // stride), 1)
    nth = count_up(counts)
    begins = np.repeat(starts, counts) + nth * stride
    return Spans(begins, np.minimum(begins + width, np.repeat(stops, counts)), np.minimum(nth, 1) * overlap)
