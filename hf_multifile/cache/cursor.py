"""Reads the memos of a corpus in order, whoever wrote them, and joins them.

A sample is a corpus with another order of tasks, and a stop: it takes files, and parts of large ones, in a seeded
order until it has its tokens.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hf_multifile.cache import migrate
from hf_multifile.cache.folder import memo_name
from hf_multifile.cache.format import Memo
from hf_multifile.cache.index import Indexer
from hf_multifile.cache.tasks import StampedFiles, Task, text_size
from hf_multifile.reading import slices
from hf_multifile.reading.files import File
from hf_multifile.reading.reader import PartReader
from hf_multifile.utils import digest, permute

_AT_ONCE = 1 << 12  # places of a sample's order that are computed together
_BYTES_A_TOKEN = 4  # a guess, which decides only how many cores are used
_FEW = 16  # tasks that may be ahead, however small the budget
_LONGEST_COUNT = 4 << 30  # bytes of a local file that are read only to count the lines before a part


class Take(NamedTuple):
    tokens: int
    seed: int
    # A stream's sample is not cut to its budget, and also takes parts of huge documents, each as a document.
    is_early: bool = False


class Cursor:
    """Points at the next memo of a corpus, which is memo `number` of the first task `ahead`."""

    unit = "B"  # of `total` and `done`

    def __init__(self, files: StampedFiles, indexer: Indexer) -> None:
        self.files, self.indexer, self.key = files, indexer, files.key
        self.ahead: deque[Task] = deque()
        self.has_all_tasks = self.is_at_end = False
        self.number = 0
        self.lines = 0  # of the task's file, in the tasks before it
        self.passed = Memo()
        self.total = self._bytes_passed = self._bytes_read = 0
        self._in_tars: list[Memo] = []

    def look_ahead(self) -> list[Task]:
        """Add the tasks that are worth starting now, and return them."""
        tasks = self._more_tasks()
        for task in tasks:
            migrate.adopt_memos(self.indexer.index.cache, self.files, task)
        self.ahead += tasks
        self.is_at_end |= not self.ahead
        return tasks

    def work(self, tasks: list[Task]) -> tuple[int, int]:
        """Return about how many bytes of text and local files are to be read, given the tasks that the cache lacks."""
        return sum(task.text_size for task in tasks), sum(file.listed is None for task in tasks for file in task.files)

    def done(self, finished: dict[str, int]) -> int:
        """Return how much of the `total` is done, given the sizes of some `finished` tasks by their keys."""
        later = itertools.islice(self.ahead, 1, 1 + len(finished))
        return self._bytes_passed + self._bytes_read + sum(finished.get(task.key, 0) for task in later)

    def step(self, memo: Memo) -> None:
        """Move past a memo, and index it with its files and lines counted from the start of the corpus and the file."""
        task, self._bytes_read = self.ahead[0], memo.bytes_read
        self.passed.memos.append(memo_name(task.key, self.number))
        self.number += 1
        if memo.in_tar or self._in_tars:  # a tar is read in stored order, and served in natural order
            self._in_tars.append(memo)
            if not memo.last:
                return
            memo, self._in_tars = Memo.in_order_of_members(self._in_tars), []
        if memo.last:
            self.ahead.popleft()
            self.number, self._bytes_passed, self._bytes_read = 0, self._bytes_passed + task.size, 0
        self._index(task, memo)

    def _more_tasks(self) -> list[Task]:
        tasks = [] if self.has_all_tasks else list(self.files.tasks())
        self.total, self.has_all_tasks = self.total + sum(task.size for task in tasks), True
        return tasks

    def _index(self, task: Task, memo: Memo) -> None:
        goes_on = bool(self.ahead and self.ahead[0].only)
        memo, self.lines = memo.moved(task.first, self.lines), (self.lines + memo.lines) * goes_on
        self.passed.extend(memo)
        self.indexer.add(memo, ends_a_file=memo.last and not goes_on)


class SampleCursor(Cursor):
    """Stops at the memo with which the documents that the indexer accepts have reached the budget."""

    unit = " tokens"

    def __init__(self, files: StampedFiles, indexer: Indexer, take: Take, cores: int) -> None:
        super().__init__(files, indexer)
        options = files.reader.options
        self.key = digest(files.key, take, options.on_bad_record, options.on_bad_file)
        self.take, self.total = take, take.tokens
        # To read little in vain, each core is one task ahead.
        self._width = min(cores, max(take.tokens * _BYTES_A_TOKEN // slices.PART_BYTES, _FEW))
        self._order = _ShuffledTasks(files, take)
        self._tokens = 0
        self._line_counts: dict[str, list[int]] = {}

    def work(self, tasks: list[Task]) -> tuple[int, int]:
        sizes = (text_size(file, stamp[0]) for file, stamp in zip(self.files.files, self.files.stamps, strict=True))
        return min(self.take.tokens * _BYTES_A_TOKEN, sum(sizes)), 0

    def done(self, finished: dict[str, int]) -> int:
        return self._tokens

    def _more_tasks(self) -> list[Task]:
        return [] if self.is_at_end else self._order.take(self._width - len(self.ahead))

    def _index(self, task: Task, memo: Memo) -> None:
        memo, index = memo.moved(task.first, 0), self.indexer.index
        if task.only is not None:
            memo = replace(memo, runs=[run._replace(continued=False, open=False) for run in memo.runs])
        if task.only and self.files.reader.can_seek(task.files[0]):
            memo = _with_file_lines(memo, task.files[0], task.only, self._line_counts)
        self.passed.extend(memo)
        runs = len(index.runs)
        self.indexer.add(memo, ends_a_file=memo.last)
        self._tokens += sum(run.tokens for run in index.runs[runs:])
        if self._tokens >= self.total and not index.runs[-1].open:
            self.indexer.start_over(self.passed)  # a file that proves bad takes its earlier parts with it
            self._tokens = index.tokens
            self.is_at_end = self._tokens >= self.total


def tears(reader: PartReader, file: File, size: int) -> bool:
    """Tell whether an early sample takes parts of this file although it is one document."""
    return size > slices.PART_BYTES and reader.can_seek(file) and not reader.has_independent_parts(file)


class _ShuffledTasks:
    """Hands out all tasks in an order that only the files and the seed decide. Unlike a generator, it pickles."""

    def __init__(self, files: StampedFiles, take: Take) -> None:
        self._arguments, self._taken = (files, take), 0
        self._rest: Iterator[Task] | None = None

    def __getstate__(self) -> dict:
        return self.__dict__ | {"_rest": None}

    def take(self, count: int) -> list[Task]:
        self._rest = self._rest or itertools.islice(_shuffled_tasks(*self._arguments), self._taken, None)
        tasks = list(itertools.islice(self._rest, count))
        self._taken += len(tasks)
        return tasks


def _shuffled_tasks(stamped: StampedFiles, take: Take) -> Iterator[Task]:
    """Yield all tasks in an order that only the files and the seed decide.

    A file that can be divided gets a place in the order for each PART_BYTES. A Parquet file's row groups are spread
    over its places.
    """
    reader, files, seed = stamped.reader, stamped.files, take.seed
    places = [
        -(-size // slices.PART_BYTES)
        if size > slices.PART_BYTES
        and (reader.has_independent_parts(file) or (take.is_early and reader.can_seek(file)))
        else 1
        for file, (size, *_) in zip(files, stamped.stamps, strict=True)
    ]
    starts = np.append(0, np.cumsum(places))
    groups: dict[int, int] = {}  # the number of row groups, by file
    for first in range(0, starts[-1], _AT_ONCE):
        for place in permute(np.arange(first, min(first + _AT_ONCE, starts[-1])), int(starts[-1]), "take", seed):
            index = int(starts.searchsorted(place, "right")) - 1
            nth = int(place - starts[index])
            if places[index] == 1 or reader.can_seek(files[index]):
                yield stamped.task(index, index + 1, nth if places[index] > 1 else None)
                continue
            if index not in groups:
                groups[index] = reader.count_row_groups(files[index])
            if not groups[index] and not nth:  # reading it whole says what is wrong with it
                yield stamped.task(index, index + 1)
            for group in permute(np.arange(nth, groups[index], places[index]), groups[index], "groups", seed, index):
                yield stamped.task(index, index + 1, int(group))


def _with_file_lines(memo: Memo, file: File, part: int, line_counts: dict[str, list[int]]) -> Memo:
    """Make the lines of a part's memo count from its file's start. Where that is too costly, name the part instead.

    `line_counts` remembers, for each file, the line ends up to one byte before each part's offset. The part starts
    after the next line end.
    """
    offset = part * slices.PART_BYTES
    if file.listed is not None or offset > _LONGEST_COUNT:
        return replace(memo, origins=[origin._replace(member=f"lines from byte {offset}") for origin in memo.origins])
    counts = line_counts.setdefault(file.path, [0])
    with open(file.path, "rb") as stream:
        stream.seek(max((len(counts) - 1) * slices.PART_BYTES - 1, 0))
        while len(counts) <= part:
            counts.append(counts[-1] + stream.read(slices.PART_BYTES - (len(counts) == 1)).count(b"\n"))
    return memo.moved(0, counts[part] + 1)
