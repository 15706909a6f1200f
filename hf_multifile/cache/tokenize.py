"""Turns parts of files into the bytes of one piece: for documents and pairs, and for conversations."""

import bisect
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.format import PieceMeta, StoredPart, serialize
from hf_multifile.chat.masks import QUOTES, UNWRAPPED, RecordRenderer, RenderedRecord, ScoredTokenFinder
from hf_multifile.chat.template import ChatTemplate
from hf_multifile.errors import SKIP_REMEDY
from hf_multifile.options import TrainOn
from hf_multifile.reading import slices
from hf_multifile.reading.parts import Part
from hf_multifile.reading.records import NO_CUT, NO_CUT_IN_FILE, Problem, Records, fold
from hf_multifile.tokens.encoder import Encoder, NoSafeCut, text_before
from hf_multifile.tokens.engine import Ragged, flatten, join, put, replace, take
from hf_multifile.tokens.tokenizer import Specials, TokenizerSpec

_CHAT_VERSION = 3  # it stands in the cache's keys, so it changes whenever a record's ids, mask or findings would

NewBuilder = Callable[[list[TokenizerSpec]], "PieceBuilder"]


class _Encoded(NamedTuple):
    columns: list[Ragged]  # the ids of each column of the records
    kept: np.ndarray  # a mask of the records to keep
    findings: Sequence[Any] = ()  # as `PieceMeta` holds them


class PieceBuilder:
    """Stores an entry for each document, or with two tokenizers one for each pair's input and one for its target.

    `prefix` goes before each record's first text. A builder is thread-safe, and pickles without its engines.
    """

    def __init__(self, specs: list[TokenizerSpec], prefix: str | None = "") -> None:
        self.specs, self.prefix = specs, prefix
        self.entries_a_record = len(specs)
        self.eos = specs[0].tokenizer.eos_token_id  # a piece lists the entries that end in it
        self.label = " to ".join(spec.name for spec in specs)
        self.stop = threading.Event()
        self.lock = threading.Lock()  # inputs and targets may have the same tokenizer
        self.encoders = [Encoder(spec, self.lock, self.stop) for spec in specs]
        find_cut = self.encoders[0].find_cut
        self.cuts = slices.safe_cuts(find_cut, slices.safe_cuts(partial(find_cut, second=True)))

    def __reduce__(self) -> tuple:
        return PieceBuilder, (self.specs, self.prefix)

    def key(self) -> Any:
        """Return what decides the entries, besides the tokenizers. It goes into the name of the cache's folder."""
        return self.prefix

    def settings(self) -> Any:
        """Return the user's choices among `key`. A resume compares them, so no correction may change this value."""
        return self.prefix

    def holds_the_gil(self) -> bool:
        """Tell whether the work is mostly Python's, so that threads cannot share it. This may load the engines."""
        return any(each.engine.holds_the_gil for each in self.encoders)

    def make(self, parts: list[Part]) -> list[Any]:
        """Return the buffers of the piece that holds these parts."""
        parsed = [part.parse() for part in parts]
        for records in parsed:
            self._reject_unknown_ids(records)
        while True:
            try:
                return self._serialize(parts, parsed, self._encode(parts, parsed))
            except NoSafeCut as error:
                _reject_uncut(parts, parsed, error.args[0])

    def _reject_unknown_ids(self, records: Records) -> None:
        """Count as bad the records that are given as ids, if the vocabulary lacks one or they are to be pairs."""
        texts = records.columns[0]
        for at in reversed(_given_as_ids(texts)):
            if unknown := [id_ for id_ in (texts[at].min(), texts[at].max()) if not 0 <= id_ < self._vocabulary]:
                cause = f"it has the id {unknown[0]}, and the tokenizer's go from 0 to {self._vocabulary - 1}"
                records.reject(
                    records.lines[at], Problem(cause, f"Give the tokenizer that made the ids. {SKIP_REMEDY}")
                )
            elif len(self.specs) > 1:
                records.reject(records.lines[at], Problem("it holds ids, and pairs must be text"))
            else:
                continue
            records.remove(at)

    @cached_property
    def _vocabulary(self) -> int:
        with self.lock:
            return len(self.specs[0].tokenizer)

    def _encode(self, parts: list[Part], parsed: list[Records]) -> _Encoded:
        """Tokenize the records. It may raise NoSafeCut."""
        sizes = [len(records.lines) for records in parsed]
        firsts = [0, *itertools.accumulate(sizes)]
        continuing = ((at, part) for at, part, size in zip(firsts, parts, sizes, strict=False) if part.before and size)
        contexts = {at: text_before(part.before) for at, part in continuing}
        columns = [_encoded(each, self.texts(parsed, column), contexts) for column, each in enumerate(self.encoders)]
        # A text that gives no ids is as blank as one without characters. Only a file of inputs may have empty targets.
        kept = columns[0][1] > 0
        if len(columns) == 2:
            kept &= (columns[1][1] > 0) | np.repeat([len(records.columns) == 1 for records in parsed], sizes)
        return _Encoded(columns, kept)

    def _serialize(self, parts: list[Part], parsed: list[Records], encoded: _Encoded) -> list:
        """Return the buffers of a piece that has, for each kept record, one entry from each column."""
        columns, kept, findings = encoded
        width = len(columns)
        if width == 1:
            ids, counts = columns[0][0], columns[0][1][kept]
        else:
            rows = np.flatnonzero(kept)
            ids, counts = take(join(columns), np.stack([rows, rows + len(kept)], 1).ravel())
        firsts = [0, *itertools.accumulate(len(records.lines) for records in parsed)]
        starts = np.concatenate([[0], np.cumsum(kept)])[firsts].tolist()
        meta = PieceMeta(self.encoders[0].engine.name, {}, findings)
        for part, records, (start, stop) in zip(parts, parsed, itertools.pairwise(starts), strict=True):
            blank = records.blank + (len(records.lines) - (stop - start) if width > 1 else 0)
            left_out = records.bad, records.first_bad, blank, records.filtered, sorted(records.filter_columns)
            meta.parts[part.key] = StoredPart(width * start, width * (stop - start), *left_out)
        lines = np.frombuffer(b"".join(records.lines for records in parsed), np.uintc)
        return serialize(ids, counts, np.repeat(lines[kept], width), self.eos, meta)

    def texts(self, parsed: list[Records], column: int) -> list[str]:
        """Return one column of all records. A missing target is empty, and the first column gets the prefix."""
        lists = [each.columns[column] if column < len(each.columns) else [""] * len(each.lines) for each in parsed]
        texts = lists[0] if len(lists) == 1 else list(itertools.chain.from_iterable(lists))
        return [self.prefix + text for text in texts] if self.prefix and column == 0 else texts


class ChatPieceBuilder(PieceBuilder):
    """Stores two entries for each conversation: its ids, and its mask.

    A mask is a number of flags, and then the start and stop of each scored range of the ids.
    """

    def __init__(
        self, specs: list[TokenizerSpec], template: ChatTemplate, train_on: TrainOn, ignored: Iterable[str]
    ) -> None:
        super().__init__(specs)
        self.template, self.train_on = template, train_on
        self.ignored = sorted(set(map(fold, ignored)))
        self.entries_a_record = 2
        self.eos = None
        self.label += ", chat"
        self.specials = Specials.of(specs[0].tokenizer)
        self.renderer = RecordRenderer(specs[0].tokenizer, template, train_on, self.ignored, self.lock)
        self.scored_tokens = ScoredTokenFinder(specs[0], self.lock)

    def __reduce__(self) -> tuple:
        return ChatPieceBuilder, (self.specs, self.template, self.train_on, self.ignored)

    def key(self) -> Any:
        return self.settings(), _CHAT_VERSION, self.ignored

    def settings(self) -> Any:
        template = self.template.key(self.specs[0].tokenizer)  # checkpoints of 0.3.0 hashed the 2 along with these
        return "chat", 2, template, self.train_on, self.specials.prefix, self.specials.suffix

    def holds_the_gil(self) -> bool:
        return True

    def _encode(self, parts: list[Part], parsed: list[Records]) -> _Encoded:
        rendered = self._render(parsed)
        tokens = self.encoders[0].encode([each.text for each in rendered], {})
        if self.template.sanitizes:
            tokens = self._sanitized(rendered, self.texts(parsed, 0), tokens)
        scored = self.scored_tokens.find(rendered, tokens)
        spelt = {at: each.spelt for at, each in enumerate(rendered) if each.spelt}
        tokens = replace(tokens, {at: ids for at, (ids, _) in spelt.items()})
        scored = [spelt[at][1] if at in spelt else ranges for at, ranges in enumerate(scored)]
        tokens = self._with_special_tokens(rendered, tokens, scored)
        masks = flatten([[each.flags, *ranges] for each, ranges in zip(rendered, scored, strict=True)])
        by_findings = defaultdict(list)
        for number, each in enumerate(rendered):
            if each.unused_keys:
                by_findings[each.unused_keys].append(number)
        return _Encoded([tokens, masks], np.ones(len(rendered), bool), list(by_findings.items()))

    def _render(self, parsed: list[Records]) -> list[RenderedRecord]:
        """Apply the chat template to all records. Those on which it fails become bad records of `parsed`."""
        rendered: list[RenderedRecord | Problem] = []
        for text in self.texts(parsed, 0):
            if self.stop.is_set():
                raise CancelledError
            rendered.append(self.renderer(text))
        backwards = reversed(rendered)  # so that removing a record moves none that is still to come
        for records in reversed(parsed):
            for at in reversed(range(len(records.lines))):
                if isinstance(problem := next(backwards), Problem):
                    records.reject(records.lines[at], problem)
                    records.remove(at)
        return [each for each in rendered if isinstance(each, RenderedRecord)]

    def _sanitized(self, rendered: list[RenderedRecord], records: list[str], tokens: Ragged) -> Ragged:
        """Tokenize again the conversations that quote a control token, with that token spelt out as text."""
        quoting = (at for at, each in enumerate(rendered) if each.flags & (QUOTES | UNWRAPPED) == QUOTES)
        with self.lock:
            return replace(tokens, {at: self.renderer.sanitized_ids(records[at]) for at in quoting})

    def _with_special_tokens(self, rendered: list[RenderedRecord], tokens: Ragged, scored: list[list[int]]) -> Ragged:
        """Put the tokenizer's special tokens and one EOS around each prompt and completion, and update `scored`."""
        ids, counts = tokens
        prefix, suffix, eos = self.specials.prefix, self.specials.suffix, self.specials.eos
        stops = np.cumsum(counts).tolist()
        rows = {}
        for at in (at for at, each in enumerate(rendered) if each.flags & UNWRAPPED and not each.spelt):
            own = ids[stops[at] - counts[at] : stops[at]].tolist()
            before = prefix[:-1] if prefix and own[:1] == [prefix[-1]] else prefix
            row = [*before, *own]
            if not (suffix == (eos,) and row[-1:] == [eos]):
                row += suffix
            rows[at] = row if eos is None or row[-1:] == [eos] or eos in suffix else [*row, eos]
            scored[at] = [0 if self.train_on == "all" else scored[at][0] + len(before), len(rows[at])]
        return replace(tokens, rows)


def _given_as_ids(texts: list[Any]) -> list[int]:
    return (
        [at for at, text in enumerate(texts) if type(text) is np.ndarray] if np.ndarray in {*map(type, texts)} else []
    )


def _encoded(encoder: Encoder, texts: list[Any], contexts: dict[int, str]) -> Ragged:
    """Return the ids of each text. Some may be given as ids already."""
    if not (given := _given_as_ids(texts)):
        return encoder.encode(texts, contexts)
    own = np.concatenate([texts[at] for at in given]).astype(np.uint32), np.array([len(texts[at]) for at in given])
    if len(given) == len(texts):
        return own
    return put(
        encoder.encode([text if isinstance(text, str) else "" for text in texts], contexts), np.array(given), own
    )


def _reject_uncut(parts: list[Part], parsed: list[Records], uncut: dict[int, int]) -> None:
    """Turn the texts that have no safe cut into bad records. If one is a fragment of a file, the whole file is bad."""
    firsts = [0, *itertools.accumulate(len(records.lines) for records in parsed)]
    for at, offset in sorted(uncut.items(), reverse=True):
        place = bisect.bisect_right(firsts, at) - 1
        part, records = parts[place], parsed[place]
        index = at - firsts[place]
        line = records.lines[index] + (records.columns[0][index].count("\n", 0, offset) if part.is_whole_file else 0)
        records.remove(index)
        if part.before or part.open:
            records.first_bad = (line, NO_CUT_IN_FILE.cause, slices.NO_CUT_REMEDY)
        else:
            records.reject(line, NO_CUT_IN_FILE if part.is_whole_file else NO_CUT)
