"""Lists the entries of a corpus in order, and applies `on_bad_record` and `on_bad_file` as they are added."""

import bisect
import itertools
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hf_multifile.cache.folder import Cache
from hf_multifile.cache.format import BadRecords, Memo, Origin, Piece, Run, combine
from hf_multifile.errors import bad_file
from hf_multifile.options import FileOptions
from hf_multifile.reading.files import member_name
from hf_multifile.reading.records import Note, NoteReporter


class Location(NamedTuple):
    """Tells where a document starts. `line` is 1-based; in a format without lines it is the record's number."""

    file: str
    line: int


class TokenIndex:
    """Knows where each entry of a corpus is stored and where it came from. It grows while the corpus is tokenized."""

    def __init__(self, cache: Cache, names: list[str]) -> None:
        self.cache, self.names = cache, names
        self.clear()

    def clear(self) -> None:
        self.whole = Memo()
        self.runs = self.whole.runs
        self.run_starts = [0]  # in entries
        self._origin_starts = [0]

    def append(self, memo: Memo) -> None:
        self.whole.extend(memo)
        for starts, more in ((self.run_starts, memo.runs), (self._origin_starts, memo.origins)):
            starts[-1:] = itertools.accumulate([each.entries for each in more], initial=starts[-1])

    def truncate(self, tokens: int) -> None:
        """Keep the documents up to the first that reaches this many tokens."""
        for index, run in enumerate(self.runs):
            if run.tokens >= tokens and not run.open:
                self.runs[index:] = [self._truncated(run, tokens)]
                entries = self.run_starts[index] + self.runs[index].entries
                self.run_starts[index + 1 :] = [entries]
                last = bisect.bisect_left(self._origin_starts, entries) - 1
                origins = self.whole.origins
                origins[last:] = [origins[last]._replace(entries=entries - self._origin_starts[last])]
                self._origin_starts[last + 1 :] = [entries]
                return
            tokens -= run.tokens

    @property
    def tokens(self) -> int:
        return sum(run.tokens for run in self.runs)

    @property
    def documents(self) -> int:
        return sum(run.entries - run.continued for run in self.runs)

    @property
    def checksum(self) -> tuple[int, int, int]:
        """Return the checksum of all tokens, their number, and the number of documents."""
        return combine((run.checksum, run.tokens) for run in self.runs), self.tokens, self.documents

    def checksum_of_first(self, tokens: int) -> int:
        """Return the checksum of the entries that hold the first `tokens`, however they are divided into runs."""
        sums = []
        for run in self.runs:
            if tokens <= 0:
                break
            run = self._truncated(run, tokens) if run.tokens > tokens else run
            sums.append((run.checksum, run.tokens))
            tokens -= run.tokens
        return combine(sums)

    @property
    def skipped(self) -> dict[str, int]:
        """Count the skipped records by reason."""
        return {
            "bad records": sum(bad.records for bad in self.whole.bad),
            "pairs with a blank side": self.whole.blank,
            "lines above a header": sum(note.amount for note in self.notes("titles")),
        }

    @property
    def files_skipped(self) -> dict[str, str]:
        """Map the name of each skipped file to the cause."""
        return {
            self.name(note.file, note.member): f"line {note.line}: {note.cause}" if note.line else f"it {note.cause}"
            for note in self.notes("bad file")
        }

    def notes(self, kind: str) -> list[Note]:
        return [note for note in self.whole.notes if note.kind == kind]

    def open(self, run: Run) -> Piece:
        try:
            return Piece(self.cache.piece_path(run.piece))
        except OSError as error:
            raise OSError(f"The token cache lost a piece in use ({error}). Start again to rebuild it.") from error

    def sizes(self, run: Run, piece: Piece) -> np.ndarray:
        """Return the number of tokens in each entry of a run."""
        return np.diff(piece.starts[run.first : run.first + run.entries + 1]).astype(np.int64)

    def name(self, file: int, member: str) -> str:
        """Return the name of the file with this index, or of a member of that archive."""
        return member_name(self.names[file], member)

    def origin(self, entry: int) -> Origin:
        return self.whole.origins[bisect.bisect_right(self._origin_starts, entry) - 1]

    def parts_around(self, entry: int) -> list[range]:
        """Return the entries of each part that has any, of the file or archive member from which `entry` comes."""
        origins, starts, file = self.whole.origins, self._origin_starts, self.origin(entry)[:2]
        first = stop = bisect.bisect_right(starts, entry) - 1
        while first and origins[first - 1][:2] == file:
            first -= 1
        while stop < len(origins) and origins[stop][:2] == file:
            stop += 1
        return [range(starts[at], starts[at + 1]) for at in range(first, stop) if origins[at].entries]

    def stored(self, entry: int) -> tuple[Piece, int]:
        """Return the piece that holds an entry, and the entry's number in it."""
        index = bisect.bisect_right(self.run_starts, entry) - 1
        return self.open(self.runs[index]), self.runs[index].first + entry - self.run_starts[index]

    def lines(self, entry: int, count: int) -> np.ndarray:
        """Return the line at which each of `count` entries starts, from `entry` on. They must be of one part."""
        piece, at = self.stored(entry)
        return self.origin(entry).line + piece.lines[at : at + count].astype(np.int64)

    def locate(self, entry: int) -> Location:
        """Return where an entry's document starts. Only a whole file is stored in fragments, so that is line 1."""
        origin, run = self.origin(entry), self.runs[bisect.bisect_right(self.run_starts, entry) - 1]
        return Location(self.name(origin.file, origin.member), 1 if run.continued else self.lines(entry, 1).item())

    def _truncated(self, run: Run, tokens: int) -> Run:
        """Return a run's entries up to the first that reaches this many tokens."""
        piece = self.open(run)
        entries = int(np.searchsorted(np.cumsum(self.sizes(run, piece)), tokens)) + 1
        return piece.run(run.first, run.first + entries, run.continued, run.open)


class Indexer:
    """Adds memos to an index, and raises, skips or warns for the bad records and files in them.

    A memo records what was wrong whatever the options are, so a warm run does all this just as a cold one does.
    """

    def __init__(self, index: TokenIndex, options: FileOptions, warned: set[str]) -> None:
        self.index = index
        self._skips_files = options.on_bad_file == "skip"
        self._reporter = NoteReporter(options, warned)
        self._held = Memo()

    def add(self, memo: Memo, ends_a_file: bool) -> None:
        """Add the next memo. A skipped file gives no record, so where files are skipped, each is held until its end."""
        name = self.index.name
        if self._skips_files:
            self._held.extend(memo)
            if not ends_a_file:
                return
            memo, self._held = self._without_bad_files(self._held), Memo()
        elif bad := next((note for note in memo.notes if note.kind == "bad file"), None):
            raise bad_file(name(bad.file, bad.member), bad.line, bad.cause, bad.remedy)
        for records in memo.bad:
            first = _as_bad_file(records, memo)
            self._reporter.bad_record(name(first.file, first.member), first.line, first.cause, records.remedy)
        self.index.append(memo)

    def start_over(self, whole: Memo) -> None:
        """Replace all that has been added by this memo."""
        self.index.clear()
        self._held = Memo()
        self.add(whole, ends_a_file=True)

    def warn_at_end(self, left_out: list[str]) -> None:
        """Warn of the files that were left out or skipped."""
        warn = self._reporter.warn
        self._reporter.warn_of_left_out(left_out)
        if skipped := self.index.files_skipped:
            examples = "; ".join(f"{name} ({cause})" for name, cause in itertools.islice(skipped.items(), 3))
            warn("skipped", f"Skipped {len(skipped):,} bad file(s), all in report.files_skipped: {examples}.")

    def _without_bad_files(self, memo: Memo) -> Memo:
        """Return the memo with nothing left of each bad file but one note, which gives the cause."""
        causes = [note for note in memo.notes if note.kind == "bad file"]
        causes += [_as_bad_file(each, memo) for each in memo.bad if self._reporter.makes_file_bad(each.cause)]
        if not causes:
            return memo
        bad = {(note.file, note.member): note for note in reversed(causes)}

        def is_bad(file: int, member: str) -> bool:
            """Tell whether a member, or an archive around it, is bad."""
            nested = itertools.accumulate(member.split("::"), lambda archive, inner: f"{archive}::{inner}")
            return any((file, name) in bad for name in ("", *nested))

        kept = [not is_bad(origin.file, origin.member) for origin in memo.origins]
        places = [0, *itertools.accumulate(kept)]
        notes = [note for note in memo.notes if not is_bad(note.file, note.member)]
        for file, member in sorted(bad):  # the note of a bad archive stands for its bad members too
            notes += [] if member and is_bad(file, member.rpartition("::")[0]) else [bad[file, member]]
        return replace(
            memo,
            runs=self._kept_runs(memo, kept),
            origins=list(itertools.compress(memo.origins, kept)),
            bad=[records._replace(origin=places[records.origin]) for records in memo.bad if kept[records.origin]],
            blank=memo.blank - sum(note.amount for note in memo.notes if note.kind == "blank" and note not in notes),
            notes=notes,
        )

    def _kept_runs(self, memo: Memo, kept: list[bool]) -> list[Run]:
        """Return the runs of the origins that `kept` marks. A run that holds several files may have to be divided."""
        waiting = deque(memo.runs)
        runs = []
        filled = ((keep, origin.entries) for keep, origin in zip(kept, memo.origins, strict=True) if origin.entries)
        for keep, neighbours in itertools.groupby(filled, lambda pair: pair[0]):
            entries = sum(count for _, count in neighbours)
            while entries:
                run = waiting.popleft()
                if run.entries > entries:
                    piece = self.index.open(run)
                    waiting.appendleft(piece.run(run.first + entries, run.first + run.entries))
                    run = piece.run(run.first, run.first + entries)
                entries -= run.entries
                if keep:
                    runs.append(run)
        return runs


def _as_bad_file(records: BadRecords, memo: Memo) -> Note:
    """Return a note that gives the file, line and cause of the first of these bad records."""
    origin = memo.origins[records.origin]
    return Note("bad file", origin.member, records.cause, "", origin.line + records.line, file=origin.file)
