"""Finds the file and line from which a part of a row comes, from the token cache alone."""

import logging
import weakref
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.index import Location
from hf_multifile.data.documents import Documents
from hf_multifile.errors import printable

logger = logging.getLogger(__name__)

_STRIDE = 1 << 14  # tokens between the places of an entry whose lines are remembered; no result depends on it


class Portion(NamedTuple):
    """Describes the part of one document that lies in one row."""

    documents: Documents
    number: int
    offset: int  # the document's own tokens before the portion
    length: int  # the positions that it takes in the row, with special tokens; for a pair, in its labels
    source: str | None = None  # its name in a mix

    def locate(self, precise: bool = False) -> Location:
        """Return where the document starts, or with `precise` where the portion does."""
        documents, corpus = self.documents, self.documents.corpus
        if not precise:
            return documents.place(self.number)
        if not corpus.tokenizers:
            raise ValueError("A copy that was pickled has no tokenizer. Ask the original dataset for precise lines.")
        if corpus not in _FINDERS:
            _FINDERS[corpus] = _LineFinder(corpus, documents.entries)
        is_past_the_end = self.offset > 0 and self.offset == documents.table["size"][self.number]
        entry, offset = documents.entry_at(self.number, self.offset - is_past_the_end)
        return _FINDERS[corpus].locate(entry, offset + is_past_the_end)


class _LineFinder:
    """Finds precise lines in one corpus, and remembers what it has counted.

    A huge file is stored in fragments whose first lines are known, so it never counts through more than one fragment.
    """

    def __init__(self, corpus: Corpus, entries_per_record: int) -> None:
        self._index, self._reader, self._tokenizer = corpus.token_index, corpus.reader, corpus.tokenizers[0]
        self._entries_per_record = entries_per_record
        self._has_formats = not self._reader.options.reader and corpus.listing.files[0].dataset is None
        self._has_warned = False
        self._letter = self._tokenizer.encode("a", add_special_tokens=False)
        self._line_ends_of_id = cache(self._decode_line_ends)
        self._counted = lru_cache(4096)(lambda entry: {0: 0})  # the line ends before some of an entry's tokens
        self._first_entries: dict[tuple[int, str], int | None] = {}  # of JSON files, by file and member

    def locate(self, entry: int, offset: int) -> Location:
        origin = self._index.origin(entry)
        name, line = self._index.name(origin.file, origin.member), self._index.lines(entry, 1).item()
        # `take_tokens` may name a part of a file as if it were a member of an archive.
        kind = self._has_formats and self._reader.format_of(name.partition("::lines from byte")[0])
        if kind == "text" and offset:
            line += self._line_ends_before(entry, offset)
        elif kind == "json":
            if (file := origin[:2]) not in self._first_entries:
                self._first_entries[file] = self._first_entry_if_numbered(entry)
            if (first := self._first_entries[file]) is not None:
                line = (entry - first) // self._entries_per_record + 1
        return Location(name, line)

    def _line_ends_before(self, entry: int, offset: int) -> int:
        """Count on from the nearest place that is remembered, so that many places of an entry take one pass."""
        counted, near = self._counted(entry), offset - offset % _STRIDE
        if near not in counted:
            known = max(place for place in counted if place < near)
            counted[near] = counted[known] + self._count_line_ends(entry, known, near)
        return counted[near] + self._count_line_ends(entry, near, offset)

    def _count_line_ends(self, entry: int, start: int, stop: int) -> int:
        """Count the line ends in an entry's tokens from `start` to `stop`."""
        piece, at = self._index.stored(entry)
        counts = np.bincount(piece.tokens[piece.starts[at] :][start:stop])
        ids = np.flatnonzero(counts)
        return int(counts[ids] @ list(map(self._line_ends_of_id, ids.tolist())))

    def _decode_line_ends(self, id_: int) -> int:
        """Count the line ends in one token. It is decoded between two letters, since a decoder may strip its text."""
        ids = [*self._letter, id_, *self._letter]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).count("\n")

    @cached_property
    def _files_with_gaps(self) -> set[tuple[int, str]]:
        """Return the files and members of which some record has no entry."""
        whole = self._index.whole
        noted = {(note.file, note.member) for note in whole.notes if note.kind in ("filtered", "blank")}
        return noted | {whole.origins[bad.origin][:2] for bad in whole.bad}

    def _first_entry_if_numbered(self, entry: int) -> int | None:
        """Return the first entry of an entry's JSON file if its records share a line and can be counted."""
        file, parts = self._index.origin(entry)[:2], self._index.parts_around(entry)
        lines = np.concatenate([self._index.lines(part.start, len(part)) for part in parts])
        if np.diff(lines[:: self._entries_per_record]).all():
            return None
        if file not in self._files_with_gaps:
            return parts[0].start
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The records of {printable(self._index.name(*file))} share a line, and cannot be numbered, "
                "since some were filtered, or skipped as bad or blank. So in such files only that line is given. "
                "Save them as JSONL for a line for each record."
            )
        return None


_FINDERS: weakref.WeakKeyDictionary[Corpus, _LineFinder] = weakref.WeakKeyDictionary()
