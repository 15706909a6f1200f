"""Reads the documents that a source of a run had, and finds text and lines in their tokens, if the cache has those."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hf_multifile.cache.format import Piece, Run
from hf_multifile.errors import printable
from hf_multifile.history.format import Part, Reference
from hf_multifile.reading.files import format_and_codec, member_name
from hf_multifile.tokens.spelling import Spelling

Read = Callable[[Reference, tuple[str, ...]], dict[str, np.ndarray]]  # returns some columns of a stored array
_NAME_IN_CACHE = re.compile("g?[0-9a-f]{32}")
_AT_ONCE, _REACH = 1 << 18, 4096  # tokens; a match may have this many more than its phrase has bytes


class Texts:
    """Holds a corpus as it was at one time. A *token* here is a number that counts through its own tokens."""

    def __init__(self, part: Part, read: Read, cache: Path) -> None:
        self._part, self._read = part, read
        self.described = json.loads(read(part["tokens"], ())["value"].tobytes())
        self._runs, folder = list(map(Run._make, self.described["runs"])), self.described["folder"]
        if not all(map(_NAME_IN_CACHE.fullmatch, [folder, *(run.piece for run in self._runs)])):
            raise ValueError("The run's history is damaged: it names a path outside the token cache.")
        self._pieces, self.is_text = cache / folder / "pieces", part["documents are"] == "Texts"
        origins = self.described["origins"]
        self.files = [member_name(self.described["files"][file], member) for file, member, *_ in origins]  # by origin
        self._run_starts = np.cumsum([0, *(run.tokens for run in self._runs)])
        entries = np.cumsum([0, *(origin[3] for origin in origins)])
        self._origin_of_run = entries.searchsorted(np.cumsum([0, *(run.entries for run in self._runs)]), "right") - 1

    @cached_property
    def _table(self) -> dict[str, np.ndarray]:
        return self._read(self._part["documents"], ("first", "size", "line", "origin", "other", "head", "flags"))

    def column(self, name: str, documents: Any = slice(None)) -> np.ndarray:
        return self._table[name][documents].astype(np.int64)

    def sizes(self) -> np.ndarray:
        """Count each document's own tokens."""
        return self.column("size") + self.column("other") * (self._part["documents are"] == "Pairs")

    def held(self, spans: dict[str, np.ndarray], limits: list[int]) -> list[tuple[np.ndarray, ...]]:
        """Return, for each text of some spans, the tokens at which it starts, its context ends, and it stops."""
        first, size = (self.column(name, spans["document"]) for name in ("first", "size"))
        if self.is_text:
            edges = spans["start"], spans["start"] + spans["context"], spans["stop"]
            return [tuple(first + (edge - self.column("head", spans["document"])).clip(0, size) for edge in edges)]
        if self._part["documents are"] != "Pairs":
            return [(first, first, first + np.minimum(size, limits[0]))]
        found, flags = list[tuple[np.ndarray, ...]](), self.column("flags", spans["document"])
        texts = (first, size), (first + size, self.column("other", spans["document"]))
        for (start, own), limit, (prefix, suffix), shift in zip(
            texts, limits, self.described["specials"], (0, 2), strict=False
        ):
            room = limit - len(prefix) - len(suffix) + (flags >> shift & 1) + (flags >> shift + 1 & 1)
            found.append((start, start, start + np.minimum(own, room)))
        return found

    def lines_at(self, documents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the line of one token in each document. Without its tokens, that is the line at which it starts."""
        lines, firsts = self.column("line", documents), self.column("first", documents)
        tokens = np.minimum(tokens, firsts + self.column("size", documents) - 1)
        inside = np.flatnonzero(self._is_plain[self.column("origin", documents)] & (tokens > firsts))
        runs = self._run_starts.searchsorted(tokens[inside], "right") - 1
        for at in np.unique(runs).tolist():
            own, start = inside[runs == at], self._run_starts[at]
            lows, highs = (firsts[own] - start).clip(0), tokens[own] - start
            if (marks := self._line_ends_in(at, lows.min(), highs.max())) is not None:
                places = np.flatnonzero(marks)
                counts, places = np.append(0, marks[places].cumsum()), places + lows.min()
                lines[own] = np.where(firsts[own] < start, self._first_line(at), lines[own])
                lines[own] += counts[places.searchsorted(highs)] - counts[places.searchsorted(lows)]
        return lines

    def on_line(self, is_wanted: np.ndarray, line: int) -> tuple[np.ndarray, ...]:
        """Return the documents of the wanted origins that hold a line, the tokens of that line, and its number.

        Where those tokens cannot be told, the whole document and its first line stand for them.
        """
        found, origins, lines = [], self.column("origin"), self.column("line")
        documents = np.flatnonzero(is_wanted[origins] & (lines <= line))
        numbers = np.unique(self.files, return_inverse=True)[1][origins[documents]]
        for own in (documents[numbers == number] for number in np.unique(numbers)):
            for document in own[lines[own] == lines[own].max()].tolist():
                low, start = self._table["first"].item(document), lines.item(document)
                high = (
                    low + self._table["size"].item(document) + self._table["other"].item(document) * (not self.is_text)
                )
                may_go_on = self._is_plain[origins[document]]
                if may_go_on and (tokens := self._tokens_on_line(low, high, start, line)) is not None:
                    found += [(document, *tokens, line)] * bool(tokens[0] < tokens[1])
                elif may_go_on or start == line:
                    found.append((document, low, high, start))
        return tuple(np.array(found, np.int64).reshape(-1, 4).T)

    def search(self, phrase: str, done: Callable[[int], Any]) -> tuple[np.ndarray, ...]:
        """Return the document, the first token and the stop of each match. `done` is told of the tokens searched."""
        if not (spellings := self._spellings):
            raise ValueError("The run's history cannot spell its tokens, since its dataset had no tokenizer.")
        wanted = {each: each.normalized(phrase) for each in spellings}
        if all(lacking := [each.lacks(text) for each, text in wanted.items()]):
            raise ValueError(f"The run's tokenizer has no token for {lacking[0]!r}, so search for a phrase without it.")
        if not all(wanted.values()):
            raise ValueError(f"The phrase {phrase!r} has no text that the run's tokenizer keeps.")
        matches: list[list[tuple[int, int]]] = [[] for _ in wanted]
        patterns = [each.pattern(text) for each, text in wanted.items()]
        for start, ids, count in self._blocks(len(phrase.encode()) + _REACH):
            for own, spelling, pattern in zip(matches, wanted, patterns, strict=True):
                own += _matches(ids, count, spelling, pattern, start)
            done(count)
        found, firsts = [], self.column("first")
        for nth, spelling in enumerate(spellings):
            lows, highs = np.array(matches[list(wanted).index(spelling)], np.int64).reshape(-1, 2).T
            documents = (firsts.searchsorted(lows, "right") - 1).clip(0)
            starts = firsts[documents] + self.column("size", documents) * nth
            is_inside = (starts <= lows) & (highs <= starts + self.column(("size", "other")[nth], documents))
            found.append(np.stack([documents, lows, highs])[:, is_inside])
        return tuple(np.concatenate(found, axis=1))

    @property
    def tokens(self) -> int:
        return int(self._run_starts[-1])

    def require_tokens(self, lost: list[int] | None = None) -> None:
        """Raise for the files whose tokens are not in the cache, or for those of the `lost` runs."""
        lost = lost or [at for at in range(len(self._runs)) if self._piece(at) is None]
        ends = (self._origin_of_run[at : at + 2] for at in lost)
        entries = np.cumsum([0, *(run.entries for run in self._runs)])
        starts = np.cumsum([0, *(origin[3] for origin in self.described["origins"])])
        origins = (
            range(first, starts.searchsorted(entries[at + 1])) for at, (first, _) in zip(lost, ends, strict=True)
        )
        if files := list(dict.fromkeys(self.files[origin] for own in origins for origin in own)):
            named = ", ".join(files[:5]) + f" and {len(files) - 5:,} more" * (len(files) > 5)
            raise FileNotFoundError(
                printable(
                    f"The tokens of {named} are missing or damaged in the token cache at {self._pieces.parents[2]}. "
                    "Name the run's cache with --token_cache_dir or token_cache_dir=, or prepare those files again."
                )
            )

    @cached_property
    def _spellings(self) -> list[Spelling]:
        """Return the spelling of each text of a record. Equal ones are one object."""
        references = {each["check"]: each for each in self._part["spellings"]}
        loaded = {key: Spelling.loads(self._read(each, ())["value"].tobytes()) for key, each in references.items()}
        return [loaded[each["check"]] for each in self._part["spellings"]]

    @cached_property
    def _is_plain(self) -> np.ndarray:
        """Tell, for each origin, whether its documents may span lines, and the line ends in them are its file's."""
        names = (name.partition("::lines from byte")[0] for name in self.files)
        kinds = (self.described["format"] or format_and_codec(name)[0] for name in names)
        spans_lines = self.is_text and self.described["sample_by"] != "line"
        return np.array([spans_lines and kind in ("text", None) for kind in kinds])

    def _piece(self, at: int) -> Piece | None:
        try:
            piece = Piece(self._pieces / self._runs[at].piece)
        except OSError:
            return None
        return piece if piece.size == self._runs[at].size else None

    def _ids(self, at: int) -> np.ndarray | None:
        """Return the ids of a run, unless they are gone or do not have their checksum."""
        piece, run = self._piece(at), self._runs[at]
        return piece.tokens[piece.starts[run.first] :][: run.tokens] if piece and piece.holds(run) else None

    def _blocks(self, reach: int) -> Iterator[tuple[int, np.ndarray, int]]:
        """Yield each block's first token, its ids with `reach` more, and its own number of them."""
        start, held = 0, np.empty(0, np.uint16)
        for at in range(len(self._runs)):
            if (ids := self._ids(at)) is None:
                return self.require_tokens([at])
            held = np.concatenate([held, ids])
            while len(held) >= _AT_ONCE + reach:
                yield start, held[: _AT_ONCE + reach], _AT_ONCE
                start, held = start + _AT_ONCE, held[_AT_ONCE:]
        yield start, held, len(held)

    def _first_line(self, at: int) -> int:
        """Return the line at which a run starts that continues a document."""
        return int(self.described["origins"][self._origin_of_run[at]][2]) + 1

    def _line_ends_in(self, at: int, start: int, stop: int) -> np.ndarray | None:
        """Count the line ends in each token of a range of a run, if the tokens show them."""
        ends = self._spellings[0].line_ends if self._spellings else np.zeros(1)
        ids = self._ids(at) if ends.any() else None
        return None if ids is None else ends.take(ids[start:stop], mode="clip")

    def _tokens_on_line(self, low: int, high: int, first_line: int, line: int) -> tuple[int, int] | None:
        """Return the range of a document's tokens that hold anything of a line, or None if that cannot be told."""
        first, last = self._run_starts.searchsorted([low, high - 1], "right") - 1
        lines = [first_line, *map(self._first_line, range(first + 1, last + 1)), np.inf]
        start, stop = high, low
        for at, own, following in zip(range(first, last + 1), lines, lines[1:], strict=False):
            if own <= line <= following:
                origin = max(low, self._run_starts[at])
                if (
                    marks := self._line_ends_in(at, origin - self._run_starts[at], high - self._run_starts[at])
                ) is None:
                    return None
                after = own + marks.cumsum()  # the line at which each token ends
                # A token that merely ends the line before has nothing of this one, unless this one is blank.
                on_it = np.flatnonzero((after - marks == line) | ((after - marks < line) & (after > line)))
                start, stop = min([start, *(origin + on_it[:1])]), max([stop, *(origin + on_it[-1:] + 1)])
        return start, stop


def _matches(ids: np.ndarray, count: int, spelling: Spelling, pattern: re.Pattern, start: int) -> list[tuple[int, int]]:
    """Return the first token and the stop of each match that starts in the first `count` ids. Matches may overlap."""
    (data, edges), found, at = spelling.table.join(ids), [], 0
    while (match := pattern.search(data, at)) and match.start() < edges[count]:
        found.append(match.span())
        at = match.start() + 1
    lows, highs = np.array(found, np.int32).reshape(-1, 2).T
    return list(zip(start + edges.searchsorted(lows, "right") - 1, start + edges.searchsorted(highs), strict=True))
