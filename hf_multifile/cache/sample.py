"""Implements `take_tokens`: tokenizes files, and parts of large ones, in a seeded order until the budget is reached."""

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hf_multifile.cache.build import Build
from hf_multifile.cache.folder import memo_name
from hf_multifile.cache.format import Memo
from hf_multifile.cache.index import Indexer
from hf_multifile.cache.progress import showing
from hf_multifile.cache.tasks import StampedFiles, Task, text_size
from hf_multifile.reading import slices
from hf_multifile.reading.files import File
from hf_multifile.reading.reader import PartReader
from hf_multifile.utils import digest, permute

logger = logging.getLogger(__name__)

_AT_ONCE = 1 << 12  # places of the order that are computed together
_BYTES_A_TOKEN = 4  # a guess, which decides only how many cores are used
_FEW = 16  # tasks that may be ahead, however small the budget
_LONGEST_COUNT = 4 << 30  # bytes of a local file that are read only to count the lines before a part


class Take(NamedTuple):
    tokens: int
    seed: int
    # A stream's sample is not cut to its budget, and also takes parts of huge documents, each as a document.
    is_early: bool = False


def tears(reader: PartReader, file: File, size: int) -> bool:
    """Tell whether an early sample takes parts of this file although it is one document."""
    return size > slices.PART_BYTES and reader.can_seek(file) and not reader.has_independent_parts(file)


def index_sample(take: Take, files: StampedFiles, indexer: Indexer, new_build: Callable[[int], Build]) -> set[int]:
    """Fill an empty index with the documents up to the first that reaches the budget. Return the files tokenized.

    `new_build` starts a build for so many bytes of text. It is not called if the cache has the sample's memo.
    """
    cache, options = indexer.index.cache, files.reader.options
    key = digest(files.key, take[: 2 + take.is_early], options.on_bad_record, options.on_bad_file)
    tokenized: set[int] = set()
    if not (whole := cache.read(key)):
        sizes = (text_size(file, stamp[0]) for file, stamp in zip(files.files, files.stamps, strict=True))
        with contextlib.closing(new_build(min(take.tokens * _BYTES_A_TOKEN, sum(sizes)))) as build:
            whole = _join_until(take.tokens, _shuffled_memos(take, files, build), indexer)
        tokenized = build.tokenized.intersection(origin.file for origin in whole.origins)
        with contextlib.suppress(OSError):
            cache.write(whole, key)
    indexer.start_over(whole)
    if take.is_early:
        return tokenized
    if (tokens := indexer.index.tokens) < take.tokens:
        logger.warning(f"The corpus has {tokens:,} tokens, fewer than take_tokens={take.tokens:,}. All are used.")
    indexer.index.truncate(take.tokens)
    return tokenized


def _join_until(budget: int, memos: Iterator[tuple[str, Memo]], indexer: Indexer) -> Memo:
    """Join named memos until the documents that the indexer accepts from them have `budget` tokens."""
    whole, tokens = Memo(), 0
    with showing(budget, unit=" tokens") as progress:
        for name, memo in memos:
            whole.extend(memo)
            whole.memos.append(name)
            runs = len(indexer.index.runs)
            indexer.add(memo, ends_a_file=memo.last)
            tokens += sum(run.tokens for run in indexer.index.runs[runs:])
            progress.move_to(tokens)
            if tokens >= budget and not indexer.index.runs[-1].open:
                indexer.start_over(whole)  # a file that proves bad takes its earlier parts with it
                if (tokens := indexer.index.tokens) >= budget:
                    break
    return whole


def _shuffled_memos(take: Take, files: StampedFiles, build: Build) -> Iterator[tuple[str, Memo]]:
    """Yield the memos of the shuffled tasks, with their names. To read little in vain, each core is one task ahead."""
    width = min(build.cores, max(take.tokens * _BYTES_A_TOKEN // slices.PART_BYTES, _FEW))
    tasks = enumerate(_shuffled_tasks(files, take))
    ahead: deque[tuple[int, Task]] = deque()
    line_counts: dict[str, list[int]] = {}
    while True:
        added = dict(itertools.islice(tasks, width - len(ahead)))
        build.add(added)
        ahead.extend(added.items())
        if not ahead:
            return
        index, task = ahead.popleft()
        for number in itertools.count():
            while not (memo := build.memo(index, task, number)):
                if not build.is_open:
                    raise CancelledError
                build.wait()
            memo = memo.moved(task.first, 0)
            if task.only is not None:
                memo = replace(memo, runs=[run._replace(continued=False, open=False) for run in memo.runs])
            if task.only and files.reader.can_seek(task.files[0]):
                memo = _with_file_lines(memo, task.files[0], task.only, line_counts)
            yield memo_name(task.key, number), memo
            if memo.last:
                break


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
