"""The tokens of one corpus: its runs in order, and where each entry came from."""

import bisect
from typing import NamedTuple

import numpy as np

from hf_multifile.tokens.cache import Cache, Run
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
        self._origins: list[tuple[int, int, list]] = []  # for each memo: first file, lines before, parts
        self._origin_starts: list[int] = []

    def append(self, runs: list[list], first_file: int, lines_before: int, parts: list) -> None:
        self._origins.append((first_file, lines_before, parts))
        self._origin_starts.append(self.run_starts[-1])
        for run in map(Run._make, runs):
            self.runs.append(run)
            self.run_starts.append(self.run_starts[-1] + run.entries)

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
        origin = bisect.bisect_right(self._origin_starts, entry) - 1
        first_file, lines_before, parts = self._origins[origin]
        ends = np.cumsum([part[3] for part in parts])
        file, member, base, _ = parts[np.searchsorted(ends, entry - self._origin_starts[origin], "right")]
        # Only a whole file is stored in fragments, and that document starts at the top.
        return Location(self.name(first_file + file, member), 1 if run.continued else lines_before + base + line)
