"""Keeps evaluation data unseen: compares it with the training data by content, and narrows it after an edit."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.index import Location
from hf_multifile.data.arrays import intersect
from hf_multifile.data.content import EQUAL, LEAKING, Content, content_of, copies_of, names_in, union
from hf_multifile.data.duplicates import has_plain_text
from hf_multifile.data.mixing import MixTable
from hf_multifile.data.ranges import Filter, Found
from hf_multifile.data.selection import Usage, joined_by_name, layers, unselected
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.errors import printable
from hf_multifile.utils import digest

logger = logging.getLogger(__name__)

_SHORT = 50  # tokens. Shorter lines and paragraphs, such as headings and lines of code, are often equal by chance.
_MOST, _MOST_WITH_SHORT = 0.01, 0.5


class Leak(NamedTuple):
    """Describes the evaluation tokens that are also trained on."""

    documents: int
    share: float
    share_in_long: float  # the same without short lines and paragraphs of plain text
    example: tuple[Location, Location] | None  # in the evaluation data, and in the training data

    @property
    def is_refused(self) -> bool:
        return self.share_in_long > _MOST or self.share > _MOST_WITH_SHORT

    def __str__(self) -> str:
        assert self.example
        places = " is also in ".join(f"{file}, line {line}" for file, line in self.example)
        return printable(
            f"{self.share:.1%} of the evaluation tokens are also in the training data, so the evaluation loss would "
            f"look too good. For example, {places}. Take them out with train.deduplicate(against=evaluation) or "
            "--deduplicate, leave their files out with exclude=, or hold data out with train_test_split, without by."
        )


class Start(NamedTuple):
    """Describes the data that a run had at one of its starts."""

    names: list[Any]  # of the sources
    known: Content  # all that their files held
    trained: Content


def require_unseen(train: Table, evaluations: Mapping[str, Table], warns: bool = True, refuses: bool = True) -> None:
    """Refuse evaluation data of which much is trained on, and warn if a little is."""
    for name, evaluation in evaluations.items():
        where = printable(f"In {name}, ") if len(evaluations) > 1 else ""
        sources = evaluated_sources(evaluation)
        if not find_leak(train, sources).documents:
            continue
        meant = _are_meant(train, evaluation.for_evaluation())
        leak = find_leak(train, [each for each in sources if each.documents not in meant])
        if leak.is_refused and refuses:
            raise ValueError(f"{where}{leak}")
        if warns and meant:
            logger.warning(f"{where}The evaluation data is training data, so it measures the training loss.")
        if warns and leak.documents:
            logger.warning(f"{where}{leak}")


def evaluated_sources(evaluation: Table) -> list[Source]:
    return [source for _, source in layers(evaluation.for_evaluation())]


def find_leak(train: Table, evaluated: list[Source]) -> Leak:
    """Find the evaluation tokens that are trained on. Two ranges of one document are no copies of each other."""
    trained = unselected(train).sources if train.size else []
    vocabularies = {source.documents.corpus.vocabulary_key for source in evaluated if source.size}
    trained = [source for source in trained if source.documents.corpus.vocabulary_key in vocabularies]
    if not trained:
        return Leak(0, 0.0, 0.0, None)
    found = Found(copies_of, evaluated, content_of(trained, True, LEAKING), True, LEAKING)
    *counts, first = evaluated[0].documents.store.value(digest("leak", found.key), lambda: _measure(found, trained))
    if not first:
        return Leak(0, 0.0, 0.0, None)
    places = evaluated[first[0]].documents.place(first[1]), trained[first[2]].documents.place(first[3])
    return Leak(counts[0], counts[1], counts[2], places)


def still_held_out(evaluation: Table, starts: list[Start]) -> tuple[Table | None, int]:
    """Keep, of each test side of a split, what all earlier starts have held out. Also count the tokens that go.

    An edit may have moved a document there that was trained on. A source whose name and most of whose text were new
    at some start answers only for the starts since.
    """
    if not any(split.name == "test" for source in evaluation.sources for split in source.splits):
        return evaluation, 0
    named, kept, lost = layers(evaluation.for_evaluation()), [], 0
    for name, source in named:
        narrowed = source
        if any(split.name == "test" for split in source.splits):
            first = next((at for at, start in enumerate(starts) if name in start.names), len(starts))
            is_new = (
                first and _tokens(_within(source, union([each.known for each in starts[:first]]))) < _tokens(source) / 2
            )
            for start in starts[first if is_new else 0 :]:
                narrowed = _within(narrowed, start.known)
            narrowed = _within(narrowed, union([start.trained for start in starts]), keeps=False)
        lost += (tokens := _tokens(source)) - (left := _tokens(narrowed))
        kept += [(name, source if left == tokens else narrowed)] if left else []
    return (joined_by_name(kept) if kept else None) if lost else evaluation, lost


def refuse_shared_files(train: Table, evaluation: Table) -> None:
    """Refuse an evaluation file that a wider training pattern also takes. This reads nothing."""
    for held in (source.documents.corpus for source in evaluation.sources):
        files = {(file.path, file.members): file.label for file in held.listing.files if file.dataset is None}
        for source in train.sources:
            corpus = source.documents.corpus
            trained = {(file.path, file.members) for file in corpus.listing.files}
            is_whole = not corpus.take and not any(each.reason for each in source.filters)
            is_read_alike = corpus.reader.settings() == held.reader.settings() and not source.splits
            if is_whole and is_read_alike and trained - files.keys() and (shared := sorted(trained & files.keys())):
                raise ValueError(
                    printable(
                        f"{len(shared):,} evaluation file(s) are also training files, such as {files[shared[0]]}, so "
                        "the evaluation loss would look too good. Narrow the training pattern, or pass --exclude."
                    )
                )


def _within(source: Source, content: Content, keeps: bool = True) -> Source:
    return source.filtered(Filter(Found(copies_of, [source], content, False, EQUAL), 0, keeps))


def _tokens(source: Source) -> int:
    return source.leftovers["own"]


def _measure(found: Found, trained: list[Source]) -> list[Any]:
    """Return the counts of a `Leak`, and for its example the numbers of a source and a document on both sides."""
    documents = total = leaked = in_long = 0
    first = None
    for at, source in enumerate(found.sources):
        ranges, table = found.of(at), source.documents.table
        is_leak = np.zeros(len(table), bool)
        has_lines = has_plain_text(source) and source.documents.corpus.sample_by != "document"
        for spans in source.row_spans():
            starts, stops = source.documents.positions(spans)
            own, _, lows, highs = intersect(starts, stops, ranges["start"], ranges["stop"])
            numbers, lengths = spans["document"][own], highs - lows
            is_leak[numbers], is_long = True, table["size"][numbers] >= _SHORT * has_lines
            total, leaked = total + int((stops - starts).sum()), leaked + int(lengths.sum())
            if len(own) and not (in_long or (first and not is_long.any())):
                first = at, spans[own[is_long.argmax()]], lows[is_long.argmax()]
            in_long += int(lengths[is_long].sum())
        documents += int(is_leak.sum())
    if first is None:
        return [0, 0, 0, None]
    at, span, position = first
    return [
        documents,
        leaked / total,
        in_long / total,
        [at, span["document"], *_copy_of(found.sources[at], position, trained)],
    ]


def _copy_of(source: Source, position: int, trained: list[Source]) -> tuple[int, int]:
    """Return the numbers of a training source and of its document that holds the token at a position."""
    keys = [
        key
        for names in names_in(source, True, LEAKING, 0)
        for key in names["key"][
            (names["origin"] + names["low"] <= position) & (position < names["origin"] + names["high"])
        ]
    ]
    return next(
        (at, int(other.documents.at(origin)))
        for at, other in enumerate(trained)
        for names in names_in(other, True, LEAKING, 0)
        for origin in names["origin"][np.isin(names["key"], keys)]
    )


def _are_meant(train: Table, evaluation: Table) -> set[Any]:
    """Return the documents of the evaluation's sources that the user has plainly taken from the training data."""
    meant, whole = set(), [_files_of(source) for source in train.sources if not source.splits]
    rows = {source.key: times > 0 for source, times in zip(train.sources, _times_drawn_on(train), strict=True)}
    for source, times in zip(evaluation.sources, Usage(evaluation).times, strict=True):
        own = rows.get(source.key, rows.get(source.with_options(drop_remainder=True).key))
        is_part = own is not None and own[np.flatnonzero(times[: len(own)])].all()
        if is_part or (not source.splits and times.all() and _files_of(source) in whole):
            meant.add(source.documents)
    return meant


def _times_drawn_on(train: Table) -> list[np.ndarray]:
    """Count how often each row of each source may be trained on. A mix may draw on all rows of its parts."""
    parts = [train.parts[at] for at in train.used] if isinstance(train, MixTable) else None
    return [times for part in parts for times in _times_drawn_on(part)] if parts else Usage(train).times


def _files_of(source: Source) -> tuple:
    corpus = source.documents.corpus
    return [(file.path, file.members) for file in corpus.listing.files], repr(corpus.filters)
