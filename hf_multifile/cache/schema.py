"""What the cache stores as JSON, as typed records. docs/cache.md gives the format, which is a promise.

Rows of which there may be millions are stored as lists, in the order of their fields here.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

FORMAT_VERSION = 1


class Run(NamedTuple):
    """Consecutive entries of one piece. An entry is a document, a fragment of one, or one side of a pair."""

    piece: str
    size: int  # of the piece's file
    first: int
    entries: int
    tokens: int
    eos: int  # entries that end in EOS
    checksum: int
    continued: bool  # a fragment whose document began earlier; a fragment is always a run of its own
    open: bool  # a fragment whose document goes on


class Origin(NamedTuple):
    """Where the next `entries` entries come from: one part of a file."""

    file: int
    member: str
    line: int  # lines before the part
    entries: int


class BadRecords(NamedTuple):
    """The bad records of one part, and the first of them."""

    origin: int
    records: int
    line: int  # in the part
    cause: str
    remedy: str


class LeftOut(NamedTuple):
    """A member that an archive's default choice passed over."""

    file: int
    member: str


@dataclass
class Stretch:
    """Consecutive parts of a corpus: where their tokens are, where they came from, and what was skipped."""

    runs: list[Run] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    bad: list[BadRecords] = field(default_factory=list)
    blank: int = 0  # pairs with a blank side
    engines: set[str] = field(default_factory=set)
    left_out: list[LeftOut] = field(default_factory=list)

    def extend(self, later: "Stretch") -> None:
        self.bad += [bad._replace(origin=len(self.origins) + bad.origin) for bad in later.bad]
        self.runs += later.runs
        self.origins += later.origins
        self.blank += later.blank
        self.engines |= later.engines
        self.left_out += later.left_out

    def moved(self, files: int, lines: int) -> "Stretch":
        """The same, with this many files and lines before it."""
        origins = [Origin(files + file, member, lines + line, entries) for file, member, line, entries in self.origins]
        left_out = [LeftOut(files + file, member) for file, member in self.left_out]
        return Stretch(self.runs, origins, self.bad, self.blank, self.engines, left_out)


class Memo(NamedTuple):
    """The next result of one task. Files and lines count from the task's start."""

    stretch: Stretch
    lines: int  # line ends in it
    last: bool

    def dumps(self) -> bytes:
        members = [left.member for left in self.stretch.left_out]
        return _dumps(_fields(self.stretch) | {"lines": self.lines, "left_out": members, "last": self.last})

    @classmethod
    def loads(cls, data: bytes) -> "Memo":
        fields = orjson.loads(data)
        return cls(
            _stretch(fields, [LeftOut(0, member) for member in fields["left_out"]]), fields["lines"], fields["last"]
        )


class Summary(NamedTuple):
    """All memos of a corpus in one, so that a warm start reads one file."""

    stretch: Stretch
    memos: list[str]  # their names, so that pruning keeps them

    def dumps(self) -> bytes:
        return _dumps(_fields(self.stretch) | {"left_out": self.stretch.left_out, "memos": self.memos})

    @classmethod
    def loads(cls, data: bytes) -> "Summary":
        fields = orjson.loads(data)
        return cls(_stretch(fields, list(map(LeftOut._make, fields["left_out"]))), fields["memos"])


class StoredPart(NamedTuple):
    """One part's entries in a piece, and its records that gave none."""

    first: int
    entries: int
    bad: int
    first_bad: tuple[int, str, str] | None  # line, cause, remedy
    blank: int


class PieceMeta(NamedTuple):
    """The JSON at the end of a piece."""

    engine: str
    parts: dict[str, StoredPart]  # by key

    def dumps(self) -> bytes:
        return _dumps(self._asdict())

    @classmethod
    def loads(cls, data: bytes) -> "PieceMeta":
        fields = orjson.loads(data)
        return cls(fields["engine"], {key: StoredPart._make(part) for key, part in fields["parts"].items()})


def names_in_use(data: bytes) -> list[str]:
    """The pieces and memos that a memo or a summary points to."""
    fields = orjson.loads(data)
    return [Run._make(run).piece for run in fields["runs"]] + fields.get("memos", [])


def _dumps(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, default=list)


def _fields(stretch: Stretch) -> dict[str, Any]:
    engines = sorted(stretch.engines)
    return {
        "runs": stretch.runs,
        "parts": stretch.origins,
        "bad": stretch.bad,
        "blank": stretch.blank,
        "engines": engines,
    }


def _stretch(fields: dict[str, Any], left_out: list[LeftOut]) -> Stretch:
    runs, origins = list(map(Run._make, fields["runs"])), list(map(Origin._make, fields["parts"]))
    bad = list(map(BadRecords._make, fields["bad"]))
    return Stretch(runs, origins, bad, fields["blank"], set(fields["engines"]), left_out)
