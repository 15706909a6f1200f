"""Chooses what a split holds out of one source: by content until it has its size, or by a hash of each document.

A *passage* is what stays on one side: all records with one prompt or input, all copies of a text, or all copies of a
section of a long text. Passages are taken in the order of their hashes, so new files move only a few at the margin.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from hf_multifile.cache.arrays import in_partitions
from hf_multifile.data.arrays import Recomputable, among, blocks, structured
from hf_multifile.data.content import named
from hf_multifile.data.cutting import lengths_of
from hf_multifile.data.documents import SPAN
from hf_multifile.data.hashes import hashes_of, sections_of, side_hashes, uniform
from hf_multifile.data.ranges import Split, as_ranges, partitions_for
from hf_multifile.data.source import Source
from hf_multifile.utils import digest

# A range of a passage that starts at `origin`, and about how many rows it fills.
_PIECE = np.dtype([("key", "u8"), ("start", "i8"), ("stop", "i8"), ("origin", "i8"), ("rows", "f8")])
_SHORTEST_START = 50  # tokens that each copy of a text must give, if only its start is to be held out


class LargeGroups(Recomputable):
    """Finds the prompts and inputs whose records alone exceed the test size in some source. They stay in training."""

    def __init__(self, sources: list[Source], size: float) -> None:
        self.sources, self.size = [source for source in sources if source.documents.entries > 1], size

    @cached_property
    def key(self) -> str:
        return digest("large groups", [source.key for source in self.sources], self.size)

    @cached_property
    def keys(self) -> np.ndarray:
        if not self.sources:
            return np.empty(0, np.uint64)
        return np.sort(self.sources[0].documents.store.get(self.key, self._find, keys="u8").arrays["keys"])

    def _find(self) -> Iterator[dict[str, np.ndarray]]:
        count = partitions_for(self.sources)
        for source in self.sources:
            wanted, every = _rows_wanted(source, self.size)[0], _pieces(source, "group", 0)
            for pieces in in_partitions(source.documents.store, every, count, lambda own: own["key"] % count):
                keys, rows, members = _passages(pieces)
                yield {"keys": keys[(rows > wanted) & (members > 1)]}


def by_content(
    sources: list[Source], origins: np.ndarray, size: float, seed: int, large: LargeGroups
) -> Iterator[np.ndarray]:
    """Find about `size` of a source: a fraction, or a number of rows."""
    (source,) = sources
    wanted, total, positions = _rows_wanted(source, size)
    refusal = f"Holding out {wanted:,.3g} of {total:,.3g} row(s) leaves none for training. {source.split_remedy}"
    if wanted >= total:
        raise ValueError(refusal)
    longest, is_text = wanted / total * positions / 10, source.documents.entries == 1
    pieces = _first_pieces(source, "group", longest, seed, wanted, total, large.keys)
    if not len(pieces):  # every group is too large, so its records are taken one by one, with their copies
        pieces = _first_pieces(source, "high", longest, seed, wanted, total, large.keys[:0], takes_large=True)
    draws = uniform(pieces["key"], seed)
    order = np.argsort(draws, kind="stable")
    last = draws[order[min(int(pieces["rows"][order].cumsum().searchsorted(wanted)), len(order) - 1)]]
    taken, marginal = pieces.compress(draws < last), pieces.compress(draws == last)
    missing = wanted - taken["rows"].sum()
    excess = marginal["rows"].sum() - missing
    if is_text and min(excess, missing) > min(wanted, total - wanted) / 4:
        marginal = _start_of(source, marginal, missing)
    elif len(taken) and (excess > missing or wanted + excess >= total):
        marginal = marginal[:0]
    taken = np.concatenate([taken, marginal])
    if (taken["stop"] - taken["start"]).sum() >= positions:
        raise ValueError(refusal)
    yield as_ranges(taken["start"], taken["stop"])


def by_document(sources: list[Source], origins: np.ndarray, split: Split, depth: int) -> Iterator[np.ndarray]:
    """Find the documents whose hash falls below the size. `depth` counts the earlier splits of this kind."""
    (source,) = sources
    documents, only_prompts = source.documents, split.by == "prompt"
    for block in blocks(len(documents)):
        is_test = uniform(side_hashes(documents, block, only_prompts), split.seed, depth) < split.size
        table = documents.table[block].compress(is_test)
        yield as_ranges(table["start"], table["start"] + table["width"])


def _rows_wanted(source: Source, size: float) -> tuple[float, float, int]:
    """Return about how many rows to hold out, how many there are, and the number of their positions."""
    total, positions = 0.0, 0
    for spans in source.spans():
        total, positions = total + source.in_rows(spans).sum(), positions + int(lengths_of(spans).sum())
    has_whole_rows = getattr(source.options, "chunking", None) not in ("concat", "pack")
    return size if size >= 1 else max(size * total, has_whole_rows), total, positions


def _pieces(source: Source, column: str, longest: float) -> Iterator[np.ndarray]:
    """Yield the source's spans with the keys of their passages. A text over `longest` goes by its sections."""
    documents = source.documents
    for spans in source.spans():
        is_divided = (documents.table["width"][spans["document"]] > longest) & (documents.entries == 1)
        whole, names = (
            spans.compress(~is_divided),
            named(sections_of(documents), *documents.positions(spans.compress(is_divided)), 0),
        )
        starts, stops = documents.positions(whole)
        keys, origins = hashes_of(documents)[column][whole["document"]], starts - whole["start"]
        yield _as_pieces(source, keys, starts, stops, origins)
        origins = names["origin"]
        yield _as_pieces(source, names["key"], origins + names["low"], origins + names["high"], origins)


def _as_pieces(
    source: Source, keys: np.ndarray, starts: np.ndarray, stops: np.ndarray, origins: np.ndarray
) -> np.ndarray:
    return structured(
        _PIECE, len(keys), key=keys, start=starts, stop=stops, origin=origins, rows=_rows(source, starts, stops)
    )


def _rows(source: Source, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return about how many rows each range of one document fills."""
    spans = structured(SPAN, len(starts), document=source.documents.at(starts), stop=stops - starts)
    return source.in_rows(spans) * (stops > starts)


def _passages(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ascending keys of the pieces' passages, with the rows and the number of copies of each."""
    keys, owners = np.unique(pieces["key"], return_inverse=True)
    is_new = np.diff(pieces["origin"], prepend=-1) != 0
    return keys, np.bincount(owners, pieces["rows"], len(keys)), np.bincount(owners, is_new, len(keys))


def _first_pieces(
    source: Source,
    column: str,
    longest: float,
    seed: int,
    wanted: float,
    total: float,
    barred: np.ndarray,
    takes_large: bool = False,
) -> np.ndarray:
    """Return the pieces of enough passages from the start of the order, without those that are too large."""
    limit = 1.2 * wanted / total
    while True:
        every = _pieces(source, column, longest)
        pieces = np.concatenate([each.compress(uniform(each["key"], seed) < limit) for each in every])
        keys, rows, copies = _passages(pieces)
        is_large = (rows > wanted) & (copies > 1)
        if source.documents.entries == 1 and len(pieces):  # of a long text with few copies, the start will do
            is_large &= copies * _SHORTEST_START > wanted * (pieces["stop"] - pieces["start"]).sum() / rows.sum()
        fitting = pieces.compress(~(among(pieces["key"], keys[is_large]) | among(pieces["key"], barred)))
        if fitting["rows"].sum() >= wanted or limit >= 1:
            return pieces if takes_large and not len(fitting) else fitting
        limit *= 4


def _start_of(source: Source, pieces: np.ndarray, rows: float) -> np.ndarray:
    """Return as much of the start of each copy of one passage as fills so many rows."""

    def stops(length: int) -> np.ndarray:
        return np.clip(pieces["origin"] + length, pieces["start"], pieces["stop"])

    lengths = range(1, (pieces["stop"] - pieces["origin"]).max())
    length = bisect_right(lengths, rows, key=lambda each: _rows(source, pieces["start"], stops(each)).sum())
    pieces["stop"] = stops(max(length, (pieces["start"] - pieces["origin"]).min() + 2))  # one token scores nothing
    return pieces.compress(pieces["stop"] > pieces["start"])
