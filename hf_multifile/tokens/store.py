"""The tokens of one corpus: its runs in order, where each entry came from, and what was skipped."""

import bisect
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hf_multifile.tokens.cache import Cache, Memo, Run
from hf_multifile.tokens.checksum import combine
from hf_multifile.tokens.pieces import Piece


class Location(NamedTuple):
    """Where a document starts. `line` is 1-based; in a format without lines it is the record's number."""

    file: str
    line: int


class Store:
    """It grows at its end while the corpus is tokenized."""

    def __init__(self, cache: Cache, names: list[str]) -> None:
        self.cache, self.names = cache, names
        self.runs: list[Run] = []
        self.run_starts = [0]  # in entries
        self.parts: list[list] = []  # file, member, lines before, entries
        self.bad: list[list] = []  # part, bad records, and the first one's line, cause and remedy
        self.blank = 0
        self.engines: set[str] = set()
        self.left_out: list[list] = []  # file, member
        self._part_starts = [0]

    def append(self, summary: Memo) -> None:
        """Add the next stretch of the corpus, given in the form of `summary`."""
        runs = list(map(Run._make, summary["runs"]))
        self.runs += runs
        self.run_starts[-1:] = accumulate([run.entries for run in runs], initial=self.run_starts[-1])
        self.bad += [[len(self.parts) + part, *rest] for part, *rest in summary["bad"]]
        self.parts += summary["parts"]
        self._part_starts[-1:] = accumulate([part[3] for part in summary["parts"]], initial=self._part_starts[-1])
        self.blank += summary["blank"]
        self.engines.update(summary["engines"])
        self.left_out += summary["left_out"]

    def summary(self) -> Memo:
        """All of its memos in one, with files counted from the corpus's start and lines from each file's."""
        kept = {name: getattr(self, name) for name in ("parts", "bad", "blank", "left_out")}
        return kept | {"runs": list(map(list, self.runs)), "engines": sorted(self.engines)}

    @property
    def skipped(self) -> dict[str, int]:
        return {"bad records": sum(entry[1] for entry in self.bad), "pairs with a blank side": self.blank}

    @property
    def tokens(self) -> int:
        return sum(run.tokens for run in self.runs)

    @property
    def documents(self) -> int:
        return sum(run.entries - run.continued for run in self.runs)

    @property
    def checksum(self) -> tuple[int, int, int]:
        return combine((run.checksum, run.tokens) for run in self.runs), self.tokens, self.documents

    def open(self, run: Run) -> Piece:
        try:
            return Piece(self.cache.piece_path(run.piece))
        except OSError as error:
            raise OSError(f"The token cache lost a piece in use ({error}). Start again to rebuild it.") from error

    def sizes(self, run: Run, piece: Piece) -> np.ndarray:
        return np.diff(piece.starts[run.first : run.first + run.entries + 1]).astype(np.int64)

    def name(self, file: int, member: str) -> str:
        return f"{self.names[file]}::{member}" if member else self.names[file]

    def locate(self, entry: int) -> Location:
        index = bisect.bisect_right(self.run_starts, entry) - 1
        run = self.runs[index]
        line = int(self.open(run).lines[run.first + entry - self.run_starts[index]])
        file, member, before, _ = self.parts[bisect.bisect_right(self._part_starts, entry) - 1]
        # Only a whole file is stored in fragments, and that document starts at the top.
        return Location(self.name(file, member), 1 if run.continued else before + line)
