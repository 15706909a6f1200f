"""Presents a corpus as a table with a line for each document. No code above this knows how the tokens are stored.

A *position* counts through all documents end to end, each with its special tokens. A record of two texts, such as a
pair, is one document whose positions merely weigh it, since it is never divided.
"""

import contextlib
import itertools
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import Store, Stored, verify_arrays
from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.format import Piece, Run, combine
from hf_multifile.cache.index import Location, TokenIndex
from hf_multifile.data.arrays import Recomputable, intersect, offsets, structured
from hf_multifile.errors import DamagedPieceError, printable
from hf_multifile.reading.records import require_filter_columns
from hf_multifile.tokens.spelling import Spelling
from hf_multifile.utils import digest

DOCUMENT = np.dtype(
    [
        ("start", "i8"),  # its first position
        ("width", "i8"),  # its number of positions
        ("first", "i8"),  # the number of its first own token among those of the corpus
        ("size", "i8"),  # its own tokens, or those of a record's first text
        ("line", "i8"),
        ("origin", "i4"),  # the part of a file from which it comes
        ("other", "i4"),  # the size of a record's second entry; for text, the wrapping that it had and loses
        ("head", "i4"),  # the special tokens in front of a text
        ("flags", "i4"),  # for text, 1 if it has lost such a token in front
    ]
)
# A span is a range of one document's positions, counted from its start. Its first `context` ones are not scored.
SPAN = np.dtype([("document", "i8"), ("start", "i8"), ("stop", "i8"), ("context", "i8")])

_MAX_MAPS = 16_384  # in this process, over all corpora; the kernel allows about 65,000
_FEW_SPANS, _LONG_SPAN = 40, 300  # a loop reads few or long spans faster than array operations; no result differs
_mapped: deque[tuple[weakref.ref, int]] = deque()  # the runs that are mapped, from the oldest


class Around(NamedTuple):
    """Holds the special tokens that go around each document."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    merge_eos: bool = False  # the suffix is EOS, and a document that ends in EOS already goes without
    merge_bos: bool = False  # the same for the prefix and a document's start
    unwrap: tuple[int | None, int | None] | None = None  # these ids are left out at a document's start and end


class Documents(Recomputable):
    """Reads any tokens of a corpus. The first use tokenizes it, and computes the table once for every process."""

    entries: ClassVar[int] = 1  # that a document has in the cache

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @property
    def specials(self) -> Any:
        """Return the special tokens that rows add to the documents."""
        self.corpus.open()
        return [(each.prefix, each.suffix) for each in self.corpus.specials]

    @cached_property
    def index(self) -> TokenIndex:
        """Tokenize the corpus, and raise if it is empty."""
        self.corpus.finish()
        index = self.corpus.token_index
        if index.runs or index.notes("filtered"):  # without a record, no column is at fault
            require_filter_columns(self.corpus.filters, {note.cause for note in index.notes("filter column")})
        if not index.runs:
            raise ValueError(printable(f"The corpus is empty: {_why_empty(index)}"))
        return index

    @cached_property
    def store(self) -> Store:
        self.corpus.open()
        return Store(self.corpus.token_index.cache.folder, self.corpus.token_index.cache.not_before)

    @cached_property
    def content(self) -> str:
        """Return a hash of all tokens. Paths, formats and the division into pieces play no part."""
        return digest(type(self).__name__, self.index.checksum, self.specials)

    @cached_property
    def key(self) -> str:
        """Return the key of all that follows from the tokens and the tokenizer."""
        return digest(self.content, self.store.folder.name)

    @cached_property
    def stored(self) -> Stored:
        """Return the table, which also depends on the files and lines."""
        places = self.index.whole.origins, [(run.piece, run.first) for run in self.index.runs]
        return self.store.get(digest(self.key, places), self._measure_all, documents=DOCUMENT)

    @cached_property
    def table(self) -> np.ndarray:
        return self.stored.arrays["documents"]

    @cached_property
    def length(self) -> int:
        """Return the number of positions."""
        return int(self.table["start"][-1] + self.table["width"][-1])

    def __len__(self) -> int:
        return len(self.table)

    def recall(self, table: np.ndarray, specials: Any) -> None:
        """Take the table and the special tokens of an earlier time, for a corpus as it was then."""
        self.table = table

    def whole(self, block: slice) -> np.ndarray:
        """Return a span over each of these documents."""
        widths = self.table["width"][block]
        return structured(SPAN, len(widths), document=np.arange(block.start, block.stop), stop=widths)

    def positions(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where spans start and stop in the corpus, without their context."""
        origins = self.table["start"][spans["document"]]
        return origins + spans["start"] + spans["context"], origins + spans["stop"]

    def at(self, positions: Any) -> Any:
        """Return the number of the document at each position."""
        return self.table["start"].searchsorted(positions, "right") - 1

    def own_tokens(self, spans: np.ndarray) -> np.ndarray:
        """Count the tokens in each span that come from the file, without its context."""
        return self.table["width"][spans["document"]]

    def file_of(self, origin: int) -> str:
        return self.index.name(*self.index.whole.origins[origin][:2])

    def place(self, number: int) -> Location:
        """Return the file and the line at which a document starts."""
        return Location(self.file_of(self.table["origin"][number]), int(self.table["line"][number]))

    def entry_at(self, number: int, offset: int) -> tuple[int, int]:
        """Return the cache's entry that holds the token at an offset in a document, and the token's offset in that."""
        token = int(self.table["first"][number]) + offset
        at = bisect_right(self._run_starts, token) - 1
        run = self.index.runs[at]
        starts = self.index.open(run).starts[run.first : run.first + run.entries]
        token += int(starts[0]) - self._run_starts[at]
        entry = int(starts.searchsorted(token, "right")) - 1
        return self.index.run_starts[at] + entry, token - int(starts[entry])

    def tokens(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Concatenate ranges of the corpus's own tokens, in a narrow type. Neighbours are copied together."""
        if len(lows) > _FEW_SPANS:
            is_edge = np.ones(len(lows) + 1, bool)
            is_edge[1:-1] = lows[1:] != highs[:-1]
            lows, highs = lows[is_edge[:-1]], highs[is_edge[1:]]
        parts: list[np.ndarray] = []
        for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
            self.append_tokens(parts, low, high)
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.uint16)])

    def append_tokens(self, parts: list[Any], low: int, high: int) -> None:
        """Append views of one range of the corpus's own tokens."""
        starts, tokens_of = self._run_starts, self._tokens_of
        while low < high:
            at = bisect_right(starts, low) - 1
            if (tokens := tokens_of.get(at)) is None:
                tokens = self._map(at)
            parts.append(tokens[low - starts[at] : high - starts[at]])
            low = starts[at + 1]

    def spelling(self, column: int) -> Stored:
        """Return the stored `Spelling` of the tokenizer of each document's first or second text."""
        return self.store.text(digest("spelling", column), lambda: Spelling.of(self.corpus.tokenizers[column]).dumps())

    def require_sound(self, first: int, stop: int) -> None:
        """Check the tokens of some documents against their checksums. Delete a damaged piece, and raise."""
        index, last = self.index, self.table[stop - 1]
        tokens = self.table["first"][first], last["first"] + last["size"]
        low, high = (bisect_right(self._run_starts, token) for token in tokens)
        for run in index.runs[low - 1 : high]:
            if not index.open(run).holds(run):
                folder = index.cache.folder
                with contextlib.suppress(OSError):
                    index.cache.piece_path(run.piece).unlink()
                    verify_arrays(folder, delete_all=True)
                raise DamagedPieceError(
                    f"The piece {run.piece} of the token cache at {folder} is damaged, and was deleted if that is "
                    "allowed. Start again to make it anew."
                )

    def file_checksums(self) -> dict[str, int]:
        """Return a checksum of the tokens of each file that gave any. Only pieces that hold several files are read."""
        index, sums = self.index, dict[str, list[tuple[int, int]]]()
        runs, origins = np.array(index.run_starts), offsets([origin.entries for origin in index.whole.origins])
        overlaps = intersect(origins[:-1], origins[1:], runs[:-1], runs[1:])
        for origin, at, start, stop in zip(*(each.tolist() for each in overlaps), strict=True):
            run = index.runs[at]
            if stop - start < run.entries:
                first = run.first + start - index.run_starts[at]
                run = index.open(run).run(first, first + stop - start)
            sums.setdefault(self.file_of(origin), []).append((run.checksum, run.tokens))
        return {name: combine(each) for name, each in sums.items()}

    @cached_property
    def _run_starts(self) -> list[int]:
        return [0, *itertools.accumulate(run.tokens for run in self.index.runs)]

    @cached_property
    def _tokens_of(self) -> dict[int, np.ndarray]:
        return {}

    def _map(self, at: int) -> np.ndarray:
        while len(_mapped) >= _MAX_MAPS:
            owner, oldest = _mapped.popleft()
            if (documents := owner()) is not None:
                documents._tokens_of.pop(oldest, None)
        piece = self.index.open(run := self.index.runs[at])
        tokens = self._tokens_of[at] = piece.tokens[piece.starts[run.first] :][: run.tokens]
        _mapped.append((weakref.ref(self), at))
        return tokens

    def _measure_all(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield the table run by run. A document that is stored in fragments comes with its last one."""
        index, step, start = self.index, self.entries, 0
        origin_starts = offsets([origin.entries for origin in index.whole.origins])
        origin_lines = np.array([origin.line for origin in index.whole.origins])
        for at, run in enumerate(index.runs):
            sizes = index.sizes(run, piece := index.open(run))
            if not run.continued:
                entries = np.arange(0, run.entries, step)
                origins = origin_starts.searchsorted(index.run_starts[at] + entries, "right") - 1
                table = structured(DOCUMENT, len(entries), origin=origins)
                table["line"] = origin_lines[origins] + piece.lines[run.first + entries]
                table["first"] = self._run_starts[at] + offsets(sizes)[entries]
            table["size"] += sizes[::step]
            self._measure(table, run, piece, sizes)
            if not run.open:
                edges = start + offsets(table["width"])
                table["start"], start = edges[:-1], edges[-1]
                yield {"documents": table}

    def _measure(self, table: np.ndarray, run: Run, piece: Piece, sizes: np.ndarray) -> None:
        """Fill in `width`, and the columns that depend on the kind of document, for the entries of one run."""
        raise NotImplementedError


class Texts(Documents):
    """Reads documents of one text each, with their special tokens."""

    def __init__(self, corpus: Corpus, is_masked: bool, add_eos: bool) -> None:
        super().__init__(corpus)
        self.is_masked, self.add_eos = is_masked, add_eos

    @cached_property
    def specials(self) -> Around:
        """Return the special tokens around each document.

        Masked rows have one separator after it, and leave out any wrapping that it has already. The others have what
        the tokenizer puts around a text, but no second BOS, and with `add_eos` one EOS at the end.
        """
        self.corpus.open()
        specials = self.corpus.specials[0]
        if self.is_masked:
            separators = [id_ for id_ in (specials.sep, *specials.suffix, specials.eos) if id_ is not None]
            unwrap = next(reversed(specials.prefix), None), next(iter(separators), None)
            return Around(suffix=tuple(separators[:1]), unwrap=unwrap)
        merge_bos = len(specials.prefix) == 1
        if not self.add_eos or specials.eos is None:
            return Around(specials.prefix, specials.suffix, merge_bos=merge_bos)
        suffix = specials.suffix if specials.eos in specials.suffix else (*specials.suffix, specials.eos)
        return Around(specials.prefix, suffix, merge_eos=len(suffix) == 1, merge_bos=merge_bos)

    def recall(self, table: np.ndarray, specials: Any) -> None:
        self.table, self.specials = table, Around(tuple(specials[0]), tuple(specials[1]), *specials[2:])

    def own_tokens(self, spans: np.ndarray) -> np.ndarray:
        heads, sizes = (self.table[name][spans["document"]] for name in ("head", "size"))
        return (spans["stop"] - heads).clip(0, sizes) - (spans["start"] + spans["context"] - heads).clip(0, sizes)

    def read(self, spans: np.ndarray) -> np.ndarray:
        """Return the ids of the spans end to end, with their special tokens, as int64."""
        documents = self.table.take(spans["document"])
        if len(spans) > _FEW_SPANS and (spans["stop"] - spans["start"]).mean() < _LONG_SPAN:
            return self._read_many(spans, documents)
        (prefix, suffix), parts = self._around, [self._around[0][:0]]
        for (_, start, stop, _), (_, _, first, size, _, _, _, head, _) in zip(
            spans.tolist(), documents.tolist(), strict=True
        ):
            start, stop = start - head, stop - head
            if start < 0:
                parts.append(prefix[start + head : stop + head])
                start = 0
            self.append_tokens(parts, first + start, first + (stop if stop < size else size))
            if stop > size:
                parts.append(suffix[max(start - size, 0) : stop - size])
        return np.concatenate(parts, dtype=np.int64)

    @cached_property
    def _around(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.specials.prefix, np.int64), np.array(self.specials.suffix, np.int64)

    def _read_many(self, spans: np.ndarray, documents: np.ndarray) -> np.ndarray:
        first, size = documents["first"], documents["size"]
        start, stop = spans["start"] - documents["head"], spans["stop"] - documents["head"]  # 0 is the first own token
        ends = (stop - start).cumsum()
        ids, is_own, origins = np.empty(ends[-1], np.int64), np.ones(ends[-1], bool), ends - stop
        prefix, suffix = self.specials[:2]
        around = [*enumerate(prefix, -len(prefix)), *((size + nth, id_) for nth, id_ in enumerate(suffix))]
        for place, id_ in around:
            inside = (origins + place)[(start <= place) & (place < stop)]
            ids[inside], is_own[inside] = id_, False
        ids[is_own] = self.tokens(*(first + np.minimum(np.maximum(edge, 0), size) for edge in (start, stop)))
        return ids

    def _measure(self, table: np.ndarray, run: Run, piece: Piece, sizes: np.ndarray) -> None:
        prefix, suffix, merge_eos, merge_bos, unwrap = self.specials
        if unwrap:
            opens, closes = piece.own_wrapping(run, *unwrap)
            table["first"] += opens
            table["flags"] += opens
            table["size"] -= (lost := opens.astype(np.int32) + closes)
            table["other"] += lost
        if not run.continued:
            may_have_bos = merge_bos and prefix[0] in self.index.whole.openers
            table["head"] = len(prefix) - (piece.first_tokens(run) == prefix[0] if may_have_bos else 0)
        table["width"] = table["head"] + table["size"] + len(suffix)
        if merge_eos and run.eos:
            first = piece.eos_entries.searchsorted(run.first)
            table["width"][piece.eos_entries[first : first + run.eos] - run.first] -= 1


class Pairs(Documents):
    """Holds pairs of an input and a target. Four `flags` tell which special tokens the texts have already."""

    entries = 2

    def __init__(self, corpus: Corpus, source_prefix: str | None) -> None:
        super().__init__(corpus)
        self.source_prefix = source_prefix or ""

    def _measure(self, table: np.ndarray, run: Run, piece: Piece, sizes: np.ndarray) -> None:
        table["other"], table["width"] = sizes[1::2], sizes[::2] + sizes[1::2]
        for column, (prefix, suffix) in enumerate(self.specials):
            opens, closes = piece.own_wrapping(run, next(reversed(prefix), None), next(iter(suffix), None))
            table["flags"] |= (opens[column::2] + 2 * closes[column::2]) << 2 * column


class Conversations(Documents):
    """Holds conversations. The second entry is a mask: its `flags`, and the start and stop of each scored range."""

    entries = 2

    def __init__(self, corpus: Corpus, answer_header: tuple[int, ...] | None) -> None:
        super().__init__(corpus)
        self.answer_header = answer_header  # the ids that open an answer, unless the mask shows the first answer

    def _measure(self, table: np.ndarray, run: Run, piece: Piece, sizes: np.ndarray) -> None:
        table["other"], table["width"] = sizes[1::2], sizes[::2]
        table["flags"] = piece.tokens[piece.starts[run.first + 1 : run.first + run.entries : 2]]


def require_one_vocabulary(corpora: list[Corpus], whose: str) -> None:
    """Open the corpora, and raise if their ids do not mean the same."""
    for corpus in corpora:
        corpus.open()
    if len({corpus.vocabulary_key for corpus in corpora}) > 1:
        raise ValueError(f"{whose} have different tokenizers, so equal ids would mean different text.")


def _why_empty(index: TokenIndex) -> str:
    skipped = "".join(f" {count:,} {reason} were skipped." for reason, count in index.skipped.items() if count)
    if filtered := sum(note.amount for note in index.notes("filtered")):
        skipped += f" All {filtered:,} other records were left out by filters."
    if bad := index.files_skipped:
        skipped += " {:,} file(s) were skipped, such as {} ({}).".format(len(bad), *next(iter(bad.items())))
    return f"its {len(index.names)} file(s), such as {index.names[0]}, hold no text.{skipped}"
