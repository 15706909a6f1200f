"""Finds the training documents that hold half of a benchmark's document, and leaves them out."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hf_multifile.chat.probing import ProbedTemplate
from hf_multifile.data import letters
from hf_multifile.data.arrays import Recomputable, blocks_by_sum, offsets, structured
from hf_multifile.data.documents import Documents, Pairs
from hf_multifile.data.lines import Portion
from hf_multifile.data.ranges import Filter, Found, as_ranges
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.data.selection import unselected
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.errors import encodable
from hf_multifile.tokens.spelling import Spelling
from hf_multifile.utils import digest

CONTAMINATED = "overlapping a benchmark"  # a reason in the report
MOST_TOKENS = 20_000_000  # of `against`, whose index takes about 200 bytes for each
_LONGEST_LEFT_OUT = 8192  # tokens. Of a longer document only the passage goes.
_AT_ONCE = 1 << 17  # tokens; no result depends on it
_NEAR = 200  # tokens between two matches of one passage
# A passage of a training document, in its own tokens, and the share of the benchmark's document `item` that it holds.
_PASSAGE = np.dtype([("document", "i8"), ("item", "i8"), ("share", "f8"), ("low", "i8"), ("high", "i8")])
_MARK = "\ue000"


class _Ranges(NamedTuple):
    """Holds one range of own tokens for each of some documents."""

    documents: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


class Against(Recomputable):
    """Holds the documents that must not be trained on, which are called items here."""

    def __init__(self, tables: list[Table]) -> None:
        self.sources = [source.filtered() for table in tables for source in unselected(table).sources]

    @cached_property
    def key(self) -> str:
        return digest("items", [source.key for source in self.sources])

    @property
    def tokens(self) -> int:
        return sum(source.tokens_in(spans) for source in self.sources for spans in source.spans())

    @cached_property
    def places(self) -> list[tuple[Documents, int]]:
        return [
            (each.documents, number)
            for each in self.sources
            for spans in each.spans()
            for number in spans["document"].tolist()
        ]

    @cached_property
    def index(self) -> tuple[letters.Benchmark, np.ndarray, np.ndarray]:
        """Return the index of all texts, the item to which each belongs, and each item's number of letters."""
        if (tokens := self.tokens) > MOST_TOKENS:
            raise ValueError(
                f"against has {tokens:,} tokens, over the limit of {MOST_TOKENS:,}. Give a part at a time."
            )
        items = [texts for source in self.sources for texts in _items_of(source)]
        owners = np.arange(len(items)).repeat(list(map(len, items)))
        benchmark = letters.Benchmark([text for texts in items for text in texts])
        return benchmark, owners, np.bincount(owners, np.diff(benchmark.edges), len(items))


def overlaps(table: Table, tables: list[Table]) -> pa.Table:
    """Return an entry for each training document and each item of which it holds half."""
    against, entries, seen = Against(tables), [], set()
    for source in (source.filtered() for source in unselected(table).sources):
        documents = source.documents
        for number, item, share, low, high in _passages(source, against).tolist():
            if (key := (documents.stored.key, documents.place(number), item)) not in seen:
                seen.add(key)
                offset, size = low - documents.table["first"].item(number), documents.table["size"].item(number)
                place = Portion(documents, number, offset * (offset < size), 0).locate(precise=True)
                ids = documents.tokens(np.array([low]), np.array([high])).tolist()
                text = documents.corpus.tokenizers[-1 if offset >= size else 0].decode(ids)
                entries.append((*place, *Documents.place(*against.places[item]), share, text))
    kinds = {"file": pa.string(), "line": pa.int64(), "against_file": pa.string(), "against_line": pa.int64()}
    schema = pa.schema(kinds | {"share": pa.float64(), "text": pa.string()})
    escaped = ([encodable(each) if isinstance(each, str) else each for each in entry] for entry in entries)
    return pa.Table.from_pylist([dict(zip(schema.names, entry, strict=True)) for entry in escaped], schema)


def decontaminate(table: Table, tables: list[Table]) -> Table:
    """Return a table without the documents that `overlaps` finds, or for long ones without their passages."""
    against, table = Against(tables), unselected(table)
    return table.with_sources(
        source.filtered(Filter(Found(_contaminated, [source.filtered()], against), 0, False, CONTAMINATED)).changed(
            calls=f"{source.calls}.decontaminate()"
        )
        for source in table.sources
    )


def _contaminated(sources: list[Source], origins: np.ndarray, against: Against) -> Iterator[np.ndarray]:
    passages = _passages(sources[0], against)
    table = sources[0].documents.table.take(passages["document"])
    is_long = (table["size"] > _LONGEST_LEFT_OUT) & (sources[0].documents.entries == 1)
    shift = table["start"] + table["head"] - table["first"]
    starts = np.where(is_long, shift + passages["low"], table["start"])
    stops = np.where(is_long, shift + passages["high"], table["start"] + table["width"])
    yield as_ranges(*_union(np.zeros_like(starts), starts, stops)[1:])


def _passages(source: Source, against: Against) -> np.ndarray:
    def scan() -> Iterator[dict[str, np.ndarray]]:
        pending: list[np.ndarray] = []
        for column in range(2 if isinstance(source.documents, Pairs) else 1):
            table = letters.letter_table(_spelling(source, column), source.documents.corpus.specials[column].marks)
            matches = [np.empty((6, 0), np.int64)]
            for spans in source.spans():
                for found in _matches(source.documents, _ranges_of(source, spans, column), table, against):
                    matches.append(found)
                    if not isinstance(source.documents, Pairs):  # whose targets are still to come
                        # Only the last document can have more matches, so memory does not grow with the corpus.
                        every = np.concatenate(matches, axis=1)
                        is_last = every[0] == every[0].max()
                        yield {"passages": _with_half(every[:, ~is_last], against)}
                        matches = [every[:, is_last]]
            pending.append(np.concatenate(matches, axis=1))
        yield {"passages": _with_half(np.concatenate(pending, axis=1), against)}

    key = digest("passages", source.key, against.key)
    return source.documents.store.get(key, scan, passages=_PASSAGE).arrays["passages"]


def _matches(documents: Documents, ranges: _Ranges, table: Any, against: Against) -> Iterator[np.ndarray]:
    """Yield matches as six rows: the document, the item, the item's letters from and to, and the tokens from and to."""
    benchmark, owners, _ = against.index

    def scanned(own: _Ranges) -> tuple[np.ndarray, np.ndarray]:
        found, firsts = (
            letters.letters_of_ids(documents.tokens(own.lows, own.highs), table),
            offsets(own.highs - own.lows),
        )
        shared = benchmark.shared_with(found.letters, found.starts[firsts].astype(np.int64))
        text, start, ours, length = np.concatenate([np.empty((4, 0), np.int64), *shared], axis=1)
        tokens = found.starts.searchsorted(start, "right") - 1, found.starts.searchsorted(start + length)
        items = owners[benchmark.edges.searchsorted(ours, "right") - 1]
        shift = own.lows[text] - firsts[text]
        return np.stack(
            [own.documents[text], items, ours, ours + length, *(each + shift for each in tokens)]
        ), found.starts

    for some in blocks_by_sum(ranges.highs - ranges.lows, _AT_ONCE):
        own = _Ranges(*(each[some].copy() for each in ranges))
        while True:  # only the last range can be long
            stop, own.highs[-1] = own.highs[-1], min(own.highs[-1], own.lows[-1] + _AT_ONCE)
            found, starts = scanned(own)
            yield from [found] if found.size else []
            if own.highs[-1] == stop:
                break
            again = min(len(starts) + 4 - int(starts.searchsorted(starts[-1] - 2 * letters.RUN)), _AT_ONCE // 2)
            own = _Ranges(own.documents[-1:], own.highs[-1:] - again, np.array([stop]))


def _with_half(matches: np.ndarray, against: Against) -> np.ndarray:
    """Return the passages of those documents whose matches cover half of an item."""
    sizes = against.index[2]
    pairs, numbers = np.unique(matches[0] * len(sizes) + matches[1], return_inverse=True)
    covered, starts, stops = _union(numbers, matches[2], matches[3])
    shares = np.bincount(covered, stops - starts, len(pairs)) / sizes[pairs % max(len(sizes), 1)]
    is_enough = shares[numbers] >= 0.5
    at, lows, highs = _union(numbers[is_enough], matches[4][is_enough], matches[5][is_enough] + _NEAR)
    document, item = np.divmod(pairs[at], max(len(sizes), 1))
    return structured(_PASSAGE, len(at), document=document, item=item, share=shares[at], low=lows, high=highs - _NEAR)


def _union(groups: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join the ranges of each group that touch, and return the group, the start and the stop of each result."""
    if not len(starts):
        return groups, starts, stops
    order, step = np.lexsort((starts, groups)), int(stops.max() - starts.min()) + 1
    groups, starts = groups[order], starts[order]
    reached = np.maximum.accumulate(stops[order] + groups * step) - groups * step
    is_first = np.append(True, (groups[1:] != groups[:-1]) | (starts[1:] > reached[:-1]))
    return groups[is_first], starts[is_first], reached[np.append(is_first[1:], True)]


def _ranges_of(source: Source, spans: np.ndarray, column: int) -> _Ranges:
    """Return the own tokens that some spans have of their documents' first or second texts."""
    table = source.documents.table.take(spans["document"])
    if source.documents.entries == 1:
        lows, highs = (
            table["first"] + (spans[edge] - table["head"]).clip(0, table["size"]) for edge in ("start", "stop")
        )
        return _Ranges(spans["document"], lows, highs)
    lows = table["first"] + table["size"] * column
    return _Ranges(spans["document"], lows, lows + table["other" if column else "size"])


def _spelling(source: Source, column: int) -> Spelling:
    return Spelling.loads(source.documents.spelling(column).arrays["text"].tobytes())


def _items_of(source: Source) -> Iterator[list[np.ndarray]]:
    """Yield the letters of each text of each document: of both of a pair, and of each message of a conversation."""
    documents, spellings = (
        source.documents,
        [_spelling(source, at) for at in range(len(source.documents.corpus.specials))],
    )
    frames = [_frame_of(source, spelling, column) for column, spelling in enumerate(spellings)]
    for spans in source.spans():
        columns = [_ranges_of(source, spans, column) for column in range(len(spellings))]
        for at in range(len(spans)):
            ids = (documents.tokens(own.lows[at : at + 1], own.highs[at : at + 1]) for own in columns)
            texts = (spelling.table.join(each)[0] for spelling, each in zip(spellings, ids, strict=True))
            parts = (part for frame, text in zip(frames, texts, strict=True) for part in frame.split(text))
            yield list(map(letters.letters_of_text, parts))


def _frame_of(source: Source, spelling: Spelling, column: int) -> re.Pattern[bytes]:
    """Return a regex for what the records do not hold themselves: special tokens, a prefix, and a template's text."""
    texts = [spelling.words[id_].decode(errors="replace") for id_ in source.documents.corpus.specials[column].marks]
    texts += [getattr(source.documents, "source_prefix", "")] * (not column)
    texts += _template_texts(source) if isinstance(source, ChatSource) and source.template.as_written else []
    normalized = sorted({spelling.normalized(text) for text in texts} - {""}, key=len, reverse=True)
    return re.compile(b"|".join(spelling.pattern(text, ignores_spaces=True).pattern for text in normalized) or b"(?!)")


def _template_texts(source: ChatSource) -> list[str]:
    """Return what a template prints around the messages, and its long lines, since others may hold today's date."""
    turns, texts = [{"role": role, "content": _MARK} for role in ("user", "assistant") * 2], list[str]()
    tool = {
        "type": "function",
        "function": {"name": _MARK, "description": _MARK, "parameters": {"type": "object", "properties": {}}},
    }
    for tools in None, [tool]:
        for messages in turns, [{"role": "system", "content": _MARK}, *turns]:
            with contextlib.suppress(Exception):  # a template may refuse tools or a system message, in any way
                probed = ProbedTemplate(source.documents.corpus.tokenizers[0], source.template, has_tools=bool(tools))
                texts += probed.render(messages, tools).split(_MARK)
    lines = [line for text in texts for line in text.splitlines() if len(line) >= letters.SHORTEST]
    return [text for text in texts if any(map(str.isalnum, text))] + lines
