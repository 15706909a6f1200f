"""Defines the two kinds of file in the token cache: pieces, which hold token ids, and memos, which point into pieces.

docs/formats.md gives the format. Every later release must read it, so its keys and the order of its fields are fixed.
Named tuples, of which there may be millions, are stored as JSON lists.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from hf_multifile.errors import DamagedPieceError
from hf_multifile.reading.files import natural_key
from hf_multifile.reading.records import Note
from hf_multifile.tokens.engine import narrow
from hf_multifile.utils import digest

FORMAT_VERSION = 1
DAMAGE = (ValueError, LookupError, TypeError)  # what reading damaged JSON raises
_MAGIC = b"HFMULTI\0"
_HEADER = struct.Struct("<8sIIQQQQ")  # magic, version, bytes a token, tokens, entries, EOS entries, bytes of JSON
_OPTIONAL = "memos", "lines", "last", "bytes_read", "in_tar", "tokenized"  # the keys that a memo may lack
_BASE = 0x9E3779B97F4A7C15  # of the checksum's polynomial
_ENTRY_MARK = 0xD6E8FEB86659FD93
_MODULUS = 1 << 64
_BLOCK_BITS = 14  # the checksum works on blocks of 2^14 tokens
_BLOCK = 1 << _BLOCK_BITS
_POWERS = np.cumprod(np.array([1] + [_BASE] * (_BLOCK - 1), np.uint64))  # of the base, for each place in a block


class Run(NamedTuple):
    """Describes consecutive entries of one piece. An entry is a document, a fragment of one, or half of a record."""

    piece: str
    size: int  # of the piece's file
    first: int
    entries: int
    tokens: int
    eos: int  # entries that end in EOS
    checksum: int
    continued: bool  # a fragment whose document began earlier; a fragment is always a run of its own
    open: bool  # a fragment whose document goes on

    def joined(self, later: "Run") -> list["Run"]:
        """Return this run and a later one, as one if they are neighbours in a piece and no fragments."""
        is_apart = (self.piece, self.first + self.entries) != (later.piece, later.first)
        if is_apart or self.continued or self.open or later.continued or later.open:
            return [self, later]
        counts = self.entries + later.entries, self.tokens + later.tokens, self.eos + later.eos
        checksum = combine([(self.checksum, self.tokens), (later.checksum, later.tokens)])
        return [Run(*self[:3], *counts, checksum, False, False)]


class Origin(NamedTuple):
    """Names the part of a file from which the next `entries` entries come."""

    file: int
    member: str
    line: int  # lines before the part
    entries: int


class BadRecords(NamedTuple):
    """Counts the bad records of one part, and describes the first of them."""

    origin: int  # the part's index among the memo's origins
    records: int
    line: int  # in the part
    cause: str
    remedy: str


@dataclass
class Memo:
    """Records what consecutive parts gave: where their tokens are, where they came from, and what was skipped.

    A task gives one memo or several, which count files and lines from the task's start. A finished corpus gets one
    more, which joins those of its tasks, so that a warm start reads a single file.
    """

    runs: list[Run] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    bad: list[BadRecords] = field(default_factory=list)
    blank: int = 0  # pairs with a blank input or target
    engines: set[str] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)
    openers: set[int] = field(default_factory=set)  # the special tokens with which an entry starts
    lines: int = 0  # of a task's memo: the line ends in its parts
    last: bool = False  # of a task's memo: whether it ends the task
    memos: list[str] = field(default_factory=list)  # of a corpus's memo: the names of those it joins, for pruning
    bytes_read: int = 0  # of a task's memo: how far the task has come with it
    in_tar: bool = False  # of a task's memo: whether its members are in stored order, and then each has its own runs
    tokenized: dict[str, list[int]] = field(default_factory=dict)  # the files that its writer had to tokenize

    def extend(self, later: "Memo") -> None:
        self.bad += [bad._replace(origin=len(self.origins) + bad.origin) for bad in later.bad]
        self.runs += later.runs
        self.origins += later.origins
        self.blank += later.blank
        self.engines |= later.engines
        self.notes += later.notes
        self.openers |= later.openers

    @classmethod
    def in_order_of_members(cls, memos: list["Memo"]) -> "Memo":
        """Join all memos of a task that has read a tar, with the members of each file in natural order."""
        whole = cls(lines=sum(memo.lines for memo in memos), last=True)
        for memo in memos:
            whole.extend(memo)
        origins = whole.origins
        runs = dict(zip((at for at, origin in enumerate(origins) if origin.entries), whole.runs, strict=True))
        order = sorted(range(len(origins)), key=lambda at: (origins[at].file, natural_key(origins[at].member)))
        places = {old: new for new, old in enumerate(order)}
        whole.bad = sorted(bad._replace(origin=places[bad.origin]) for bad in whole.bad)
        whole.origins, whole.runs = [origins[at] for at in order], []
        for run in filter(None, map(runs.get, order)):
            whole.runs[-1:] = whole.runs[-1].joined(run) if whole.runs else [run]
        return whole

    def moved(self, files: int, lines: int) -> "Memo":
        """Return a copy with these amounts added to its file indices and line numbers."""
        origins = [Origin(files + file, member, lines + line, entries) for file, member, line, entries in self.origins]
        notes = [note._replace(file=files + note.file, line=note.line and lines + note.line) for note in self.notes]
        return replace(self, origins=origins, notes=notes)

    def dumps(self) -> bytes:
        fields = {
            "runs": self.runs,
            "parts": self.origins,
            "bad": self.bad,
            "blank": self.blank,
            "engines": sorted(self.engines),
            "remarks": self.notes,
            "openers": sorted(self.openers),
        }
        body = _dumps(fields | {key: value for key in _OPTIONAL if (value := getattr(self, key))})
        return b'%s,"check":"%s"}' % (body[:-1], digest(data=body).encode())

    @classmethod
    def loads(cls, data: bytes) -> "Memo":
        """Parse a stored memo. Raise one of `DAMAGE` if it is damaged."""
        fields = dict(orjson.loads(data))
        if fields.pop("check") != digest(data=_dumps(fields)):
            raise ValueError("the memo is damaged")
        return cls(
            runs=list(map(Run._make, fields["runs"])),
            origins=list(map(Origin._make, fields["parts"])),
            bad=list(map(BadRecords._make, fields["bad"])),
            blank=fields["blank"],
            engines=set(fields["engines"]),
            notes=list(map(Note._make, fields["remarks"])),
            openers=set(fields["openers"]),
            **{key: fields[key] for key in _OPTIONAL if key in fields},
        )


class StoredPart(NamedTuple):
    """Locates one part's entries in a piece, and counts its records that gave none."""

    first: int
    entries: int
    bad: int
    first_bad: tuple[int, str, str] | None  # line, cause, remedy; with `bad` 0 it is the whole file's
    blank: int
    filtered: int = 0
    filter_columns: Sequence[str] = ()


class PieceMeta(NamedTuple):
    """Holds the JSON at the end of a piece."""

    engine: str
    parts: dict[str, StoredPart]  # by key
    # Each set of keys that conversations have and do not use, with the numbers of those in the piece that have it.
    findings: Sequence[tuple[Sequence[Sequence[str]], list[int]]] = ()


class Piece:
    """Maps a piece into memory, and keeps no file descriptor. Raises OSError if the file is missing or damaged."""

    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()
        self.size = len(buffer)
        if not is_whole(buffer[: _HEADER.size], self.size, buffer[-1:].to_pybytes() if self.size else b""):
            raise DamagedPieceError(f"{path} is damaged")
        _, _, width, tokens, entries, eos_entries, meta_bytes = _HEADER.unpack_from(buffer)
        index_size = 2 * entries + 1 + eos_entries
        index = np.frombuffer(buffer, "<u4", index_size, _HEADER.size)
        self.name = path.name
        self.starts = index[: entries + 1]
        self.lines = index[entries + 1 : 2 * entries + 1]
        self.eos_entries = index[2 * entries + 1 :]
        self.tokens = np.frombuffer(buffer, f"<u{width}", tokens, _HEADER.size + 4 * index_size)
        self._meta = buffer[self.size - meta_bytes :]

    def run(self, first: int, stop: int, continued: bool = False, is_open: bool = False) -> Run:
        """Return the run of the entries from `first` to `stop`. This reads their tokens, for the checksum."""
        starts = self.starts[first : stop + 1].astype(np.int64)
        tokens = self.tokens[starts[0] : starts[-1]]
        total = checksum(tokens, starts[continued:-1] - starts[0])
        return Run(self.name, self.size, first, stop - first, *self.count(first, stop), total, continued, is_open)

    def holds(self, run: Run) -> bool:
        """Tell whether the piece still gives a run's counts and checksum. This reads the run's tokens."""
        try:  # a sample takes a fragment for a document of its own, and keeps its checksum
            found = (self.run(run.first, run.first + run.entries, continued) for continued in (run.continued, True))
            return any(each[:7] == run[:7] for each in found)
        except DAMAGE:
            return False

    def count(self, first: int, stop: int) -> tuple[int, int]:
        """Count the tokens of the entries from `first` to `stop`, and those of the entries that end in EOS."""
        eos = int(np.diff(np.searchsorted(self.eos_entries, [first, stop]))[0])
        return int(self.starts[stop]) - int(self.starts[first]), eos

    def first_tokens(self, run: Run) -> np.ndarray:
        """Return the first token of each entry of a run. For an empty entry the value means nothing."""
        return self.tokens.take(self.starts[run.first : run.first + run.entries], mode="clip")

    def own_wrapping(self, run: Run, first: int | None, last: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Tell which entries of a run start a text with the id `first`, and which end one with the id `last`."""
        starts = self.starts[run.first : run.first + run.entries + 1].astype(np.int64)
        sizes, (opens, closes) = np.diff(starts), np.zeros((2, run.entries), bool)
        if first is not None and run.tokens and not run.continued:
            opens = (self.first_tokens(run) == first) & (sizes > 0)
        if last is not None and run.tokens and not run.open:
            closes = (self.tokens.take(starts[1:] - 1, mode="clip") == last) & (sizes > opens)
        return opens, closes

    def meta(self) -> PieceMeta:
        try:
            fields = orjson.loads(self._meta.to_pybytes())
            parts = {key: StoredPart(*part) for key, part in fields["parts"].items()}
            return PieceMeta(fields["engine"], parts, fields.get("findings", ()))
        except (*DAMAGE, AttributeError) as error:
            raise DamagedPieceError("the piece is damaged") from error


def is_whole(head: Any, size: int, last: bytes) -> bool:
    """Tell whether a piece's header fits its size, and its last byte ends its JSON. A crash may leave zeros there."""
    if len(head) < _HEADER.size:
        return False
    magic, version, width, tokens, entries, eos_entries, meta_bytes = _HEADER.unpack_from(head)
    expected = _HEADER.size + 4 * (2 * entries + 1 + eos_entries) + width * tokens + meta_bytes
    return (magic, version, size, last) == (_MAGIC, FORMAT_VERSION, expected, b"}") and width in (2, 4)


def serialize(ids: np.ndarray, counts: np.ndarray, lines: np.ndarray, eos: int | None, meta: PieceMeta) -> list[Any]:
    """Return the buffers of a piece whose entries have `counts` ids each."""
    tokens = narrow(ids)
    starts = np.concatenate([[0], np.cumsum(counts)])
    filled = np.flatnonzero(counts)
    eos_entries = filled[ids[starts[filled + 1] - 1] == eos] if eos is not None else filled[:0]
    parts = {key: part if part.filtered or part.filter_columns else part[:5] for key, part in meta.parts.items()}
    text = _dumps({"engine": meta.engine, "parts": parts} | ({"findings": meta.findings} if meta.findings else {}))
    index = np.concatenate([starts, lines, eos_entries]).astype("<u4")
    return [header(tokens.itemsize, len(tokens), len(counts), len(eos_entries), len(text)), index, tokens, text]


def header(width: int, tokens: int, entries: int, eos_entries: int, meta_bytes: int) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, width, tokens, entries, eos_entries, meta_bytes)


def checksum(tokens: np.ndarray, entry_starts: np.ndarray) -> int:
    """Hash the tokens and the places in them where documents start.

    The hash is a polynomial modulo 2^64. So `combine` can join the hashes of runs without reading a token again, and
    the result does not depend on where the corpus was divided into pieces.
    """
    blocks, rest = divmod(len(tokens), _BLOCK)
    block_powers = np.cumprod(np.array([1] + [pow(_BASE, _BLOCK, _MODULUS)] * blocks, np.uint64))
    sums = np.einsum("ij,j->i", tokens[: blocks * _BLOCK].reshape(blocks, _BLOCK), _POWERS)
    total = int(sums @ block_powers[:-1]) + int(tokens[blocks * _BLOCK :] @ _POWERS[:rest]) * int(block_powers[-1])
    marks = int(_POWERS[entry_starts & (_BLOCK - 1)] @ block_powers[entry_starts >> _BLOCK_BITS])
    return (total + marks * _ENTRY_MARK) % _MODULUS


def combine(sums_and_lengths: Iterable[tuple[int, int]]) -> int:
    """Return the checksum of consecutive runs, from each one's checksum and number of tokens."""
    total, power = 0, 1
    for value, length in sums_and_lengths:
        total = (total + value * power) % _MODULUS
        power = power * pow(_BASE, length, _MODULUS) % _MODULUS
    return total


def _dumps(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, default=list)
