"""A seeded part of a corpus: files, and parts of large ones, in an order that only the files and the seed decide."""

import contextlib
import itertools
import queue
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.crew import Crew
from hf_multifile.cache.schema import Memo, Stretch
from hf_multifile.cache.tasks import Snapshot, Task
from hf_multifile.cache.worker import Result, Worker
from hf_multifile.permutation import permute
from hf_multifile.reading import slicing
from hf_multifile.reading.files import File

_AT_ONCE = 1 << 12  # places of the order that are computed together
_BYTES_A_TOKEN = 4  # a guess, which decides only how many cores are used
_FEW = 16  # tasks that may be ahead, however small the budget
_LONGEST_COUNT = 4 << 30  # bytes of a local file that are read only to count the lines before a part


class Take(NamedTuple):
    tokens: int
    seed: int


class Taken(NamedTuple):
    """One memo of the sample."""

    stretch: Stretch  # with files and lines counted from the very start
    task: Task
    number: int
    last: bool
    tokenized: set[int]


def sample(snapshot: Snapshot, take: Take, worker: Worker) -> Generator[Taken, None, None]:
    """Each of the maker's workers is at most one task ahead. Close it to stop them."""
    size = min(take.tokens * _BYTES_A_TOKEN, sum(stamp[0] for stamp in snapshot.stamps))
    width = min(worker.maker.workers, max(size // slicing.PART_BYTES, _FEW))
    tasks, lines, crew = _tasks(snapshot, take.seed), _LineCounter(), Crew(worker, size)
    ahead: deque[tuple[Task, queue.SimpleQueue]] = deque()
    with contextlib.closing(worker.maker), ThreadPoolExecutor(width) as pool:
        try:
            while True:
                for task in itertools.islice(tasks, width - len(ahead)):
                    ahead.append((task, queue.SimpleQueue()))
                    pool.submit(_produce, crew, *ahead[-1])
                if not ahead:
                    return
                task, results = ahead.popleft()
                for number in itertools.count():
                    if isinstance(result := results.get(), BaseException):
                        raise result
                    stretch = lines.placed(result.memo.stretch, task, snapshot.reader.can_seek(task.files[0]))
                    yield Taken(stretch, task, number, result.memo.last, result.tokenized)
                    if result.memo.last:
                        break
        finally:
            crew.close()


def _tasks(snapshot: Snapshot, seed: int) -> Iterator[Task]:
    """A file gets a place in the order for each PART_BYTES, if it can be divided."""
    reader, files, sizes = snapshot.reader, snapshot.files, [stamp[0] for stamp in snapshot.stamps]
    places = [
        -(-size // slicing.PART_BYTES) if size > slicing.PART_BYTES and reader.has_independent_parts(file) else 1
        for file, size in zip(files, sizes, strict=True)
    ]
    starts, groups = np.append(0, np.cumsum(places)), dict[int, int]()
    for first in range(0, starts[-1], _AT_ONCE):
        for place in permute(np.arange(first, min(first + _AT_ONCE, starts[-1])), int(starts[-1]), "take", seed):
            index = int(starts.searchsorted(place, "right")) - 1
            nth = int(place - starts[index])
            if places[index] == 1 or reader.can_seek(files[index]):
                yield snapshot.task_of(index, nth if places[index] > 1 else None)
                continue
            if index not in groups:
                groups[index] = reader.count_row_groups(files[index])
            if not groups[index] and not nth:  # reading it whole says what is wrong with it
                yield snapshot.task_of(index, None)
            for group in permute(np.arange(nth, groups[index], places[index]), groups[index], "groups", seed, index):
                yield snapshot.task_of(index, int(group))


def _produce(crew: Crew, task: Task, results: queue.SimpleQueue) -> None:
    """From the cache, after waiting for another rank that is at it; or else by doing the task."""
    cache, start = crew.worker.cache, time.time()
    try:
        while not cache.has_task(task.key):
            with cache.claim(task.key, start) as ours:
                if ours and not cache.has_task(task.key):
                    for result in crew.run(task):
                        results.put(result)
                    return
            if crew.worker.stop.wait(0.05):
                return
        for number in itertools.count():
            if (memo := cache.read(Memo, task.key, number)) is None:
                raise OSError(f"The token cache at {cache.folder} lost pieces while it was built. Run again.")
            results.put(Result(memo, set()))
            if memo.last:
                return
    except BaseException as error:
        results.put(error)


class _LineCounter:
    """A part counts lines from its own start. Where those before it are too dear to count, its name says so."""

    def __init__(self) -> None:
        self._counts: dict[str, list[int]] = {}  # for each file, the line ends before each part but the last of them

    def placed(self, stretch: Stretch, task: Task, is_of_lines: bool) -> Stretch:
        file, offset = task.files[0], (task.only or 0) * slicing.PART_BYTES
        if not offset or not is_of_lines:
            return stretch.moved(task.first, 0)
        if file.listed is None and offset <= _LONGEST_COUNT:
            return stretch.moved(task.first, self._before(file, task.only or 0) + 1)
        moved: Any = stretch.moved(task.first, 0)
        moved.origins = [origin._replace(member=f"lines from byte {offset}") for origin in moved.origins]
        return moved

    def _before(self, file: File, part: int) -> int:
        """A part starts after the first line end from one byte before its offset."""
        counts = self._counts.setdefault(file.path, [0])
        with open(file.path, "rb") as stream:
            stream.seek(max((len(counts) - 1) * slicing.PART_BYTES - 1, 0))
            while len(counts) <= part:
                counts.append(counts[-1] + stream.read(slicing.PART_BYTES - (len(counts) == 1)).count(b"\n"))
        return counts[part]
