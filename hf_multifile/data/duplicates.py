"""Finds equal documents by a 128-bit hash of their ids."""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hf_multifile.cache.arrays import in_partitions
from hf_multifile.cache.index import Location
from hf_multifile.data.arrays import among, structured
from hf_multifile.data.content import LEAKING, LaterContent, excluding
from hf_multifile.data.documents import require_one_vocabulary
from hf_multifile.data.hashes import hashes_of
from hf_multifile.data.ranges import Filter, Found, as_ranges, partitions_for
from hf_multifile.data.selection import unselected
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.reading.files import ARCHIVES, format_and_codec

logger = logging.getLogger(__name__)

DUPLICATES = "duplicates"  # a reason in the report
_COPY = np.dtype([("high", "u8"), ("low", "u8"), ("start", "i8"), ("stop", "i8"), ("is_dropped", "i8")])


class Copies(NamedTuple):
    """Describes documents that equal others."""

    documents: int
    share: float  # of the tokens
    example: tuple[Location, Location] | None  # one of them, and the document that it equals


def deduplicate(table: Table, against: list[Table]) -> Table:
    """Return a table without the documents that equal an earlier one, and without all that would leak `against`."""
    table, held_out = unselected(table), list[Source]()
    for other in map(unselected, against):
        if {type(each) for each in other.sources}.isdisjoint(map(type, table.sources)):
            raise ValueError("against must hold the same kind of record as the dataset: text, pairs or conversations.")
        held_out += other.sources
    _warn_of_other_documents(table.sources, held_out)
    sources = [source.filtered() for source in table.sources]
    if held_out:
        sources = excluding(sources, LaterContent(held_out, LEAKING), DUPLICATES)
    found = Found(_later_copies, sources)
    return table.with_sources(
        source.filtered(Filter(found, at, False, DUPLICATES)).changed(calls=f"{source.calls}.deduplicate()")
        for at, source in enumerate(sources)
    )


def find_duplicates(table: Table) -> Copies:
    """Describe the documents that equal an earlier one."""
    sources = [source.filtered() for source in unselected(table).sources]
    found, documents, tokens, total, example = Found(_later_copies, sources), 0, 0, 0, None
    for at, source in enumerate(sources):
        for spans in source.spans():
            copies = Filter(found, at, True).apply(source.documents, spans)
            documents, tokens = documents + len(copies), tokens + source.tokens_in(copies)
            total += source.tokens_in(spans)
            if len(copies) and not example:
                number = copies["document"][0]
                example = source.documents.place(number), _first_equal(sources, hashes_of(source.documents)[number])
    return Copies(documents, tokens / total, example)


def has_plain_text(source: Source) -> bool:
    """Tell whether `sample_by` may decide what the source's documents are."""
    formats = (format_and_codec(file.name)[0] for file in source.documents.corpus.listing.files)
    return source.documents.entries == 1 and any(name in ("text", None, *ARCHIVES) for name in formats)


def _later_copies(sources: list[Source], origins: np.ndarray) -> Iterator[np.ndarray]:
    """Find all of each set of equal documents but the first. One that its source drops for its length comes last."""
    require_one_vocabulary([source.documents.corpus for source in sources], "The datasets that deduplicate compares")
    count, every = partitions_for(sources), itertools.chain.from_iterable(map(_copies_in, sources, origins))
    for copies in in_partitions(sources[0].documents.store, every, count, lambda block: (block["low"] >> 32) % count):
        highs = np.sort(copies["high"])
        copies = copies.compress(among(copies["high"], highs[1:][highs[1:] == highs[:-1]]))
        copies = copies.take(np.lexsort((copies["is_dropped"], copies["low"], copies["high"])))
        later = copies[1:].compress((np.diff(copies["high"]) == 0) & (np.diff(copies["low"]) == 0))
        yield as_ranges(later["start"], later["stop"])


def _copies_in(source: Source, origin: int) -> Iterator[np.ndarray]:
    documents, truncating = source.documents, getattr(source.options, "too_long", None) == "error"
    steps = (source.with_options(too_long="truncate") if truncating else source).limit_steps().values()
    for spans in source.spans():
        kept = spans
        for narrow in steps:
            kept = narrow(kept)
        hashes, (starts, stops) = hashes_of(documents).take(spans["document"]), documents.positions(spans)
        # What a filter has left of a document equals only the same range of a copy.
        cut_off = spans["start"] + ((documents.table["width"][spans["document"]] - spans["stop"]) << 32)
        yield structured(
            _COPY,
            len(spans),
            high=hashes["high"] + cut_off.astype(np.uint64),
            low=hashes["low"],
            start=origin + starts,
            stop=origin + stops,
            is_dropped=~among(spans["document"], kept["document"]),
        )


def _first_equal(sources: list[Source], hashes: np.void) -> Location:
    return next(
        source.documents.place(number)
        for source in sources
        for spans in source.spans()
        for number in spans["document"][hashes_of(source.documents)["high"][spans["document"]] == hashes["high"]]
    )


def _warn_of_other_documents(own: list[Source], against: list[Source]) -> None:
    """Warn if two sources divide plain text into documents in different ways, so that equal text would not be found."""
    for sources in itertools.product(own, against):
        ways = [source.documents.corpus.sample_by for source in sources if source.documents.entries == 1]
        if len(set(ways)) == 2 and any(map(has_plain_text, sources)):
            logger.warning(
                f"deduplicate compares whole documents, but the dataset has sample_by={ways[0]!r} and against has "
                f"sample_by={ways[1]!r}, so it may miss text that both hold. Give them the same sample_by."
            )
            return
