"""A corpus: files and a tokenizer, and the following of their memos, in order, into a store."""

import contextlib
import copy
import itertools
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from transformers.utils import logging as transformers_logging

from hf_multifile.errors import BadRecordError
from hf_multifile.reading.files import Patterns, find_files
from hf_multifile.reading.parts import PartReader, digest
from hf_multifile.tokens import definition
from hf_multifile.tokens.build import Build
from hf_multifile.tokens.cache import Cache, Memo, cache_root, memo_name
from hf_multifile.tokens.engines import cores
from hf_multifile.tokens.store import Store
from hf_multifile.tokens.tasks import Planner, Task
from hf_multifile.tokens.worker import Worker

logger = logging.getLogger(__name__)


class Corpus:
    """Lists its files when it is made, and reads nothing until `advance` or `finish`.

    `tokenizers` is one tokenizer, or for pairs the source's and the target's.
    """

    store: Store
    specials: list[definition.Specials]
    tokenizer_key: str

    def __init__(
        self,
        data_files: Patterns,
        tokenizers: list[Any],
        reader: PartReader,
        target_files: Patterns | None = None,
        prefix: str = "",
    ) -> None:
        options = reader.options
        self.files, left_out = find_files(data_files, options.storage_options, options.any_extension)
        self.targets = None
        if target_files is not None:
            self.targets, more = find_files(target_files, options.storage_options, options.any_extension)
            left_out += more
            if len(self.targets) != len(self.files):
                raise ValueError(
                    f"{data_files!r} matches {len(self.files)} file(s) but {target_files!r} matches "
                    f"{len(self.targets)}. Each source file needs one target file, in the same order."
                )
        self._unmatched = left_out
        self.tokenizers, self.reader, self.prefix = tokenizers, reader, prefix
        self.root = cache_root(options.token_cache_dir)
        self.complete = self._was_open = False
        self.tokenized: set[int] = set()
        self._sides: list[definition.Definition] = []
        self._key = ""
        self._tasks: list[Task] = []
        self._memo_names: list[str] = []
        self._task = self._number = self._lines = 0  # the next memo, and the lines of its file before it
        self._warned: set[str] = set()
        self._build: Build | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"_build": None}
        if self.complete:  # rows need neither, and a tokenizer takes megabytes
            state |= {"tokenizers": [], "reader": None, "_tasks": [], "_memo_names": []}
        return state

    @property
    def left_out(self) -> list[str]:
        """The files, folders and members that were passed over."""
        return list(dict.fromkeys([*self._unmatched, *itertools.starmap(self.store.name, self.store.left_out)]))

    @property
    def input_specials(self) -> definition.Specials:
        """Those of the first tokenizer, without opening the corpus."""
        return self.specials[0] if self.complete else definition.Specials.of(self.tokenizers[0])

    def open(self) -> None:
        """Settle the tokenizer and the files' stamps. A corpus that was finished before is then complete."""
        if self._tasks or self.complete:
            return
        self.specials = [definition.Specials.of(tokenizer, side == 1) for side, tokenizer in enumerate(self.tokenizers)]
        keys = self._define()
        self.tokenizer_key = digest(keys)
        cache = Cache(self.root / digest(keys, self.prefix), time.time() if self.reader.options.overwrite_cache else 0)
        self.store = Store(cache, [file.name for file in self.files])
        planner = Planner(self.files, self.targets, self.reader)
        if summary := cache.read_memo(planner.key, 0):
            self._append(summary)
            self._end()
        else:
            self._key, self._tasks, self._memo_names = planner.key, list(planner.tasks()), []

    def advance(self, wait: bool = False) -> None:
        """Take what is tokenized by now, have the rest done in the background, and raise the first error in it."""
        with self._starting_over_on_error():
            if not self._follow():
                build = self._running() or self._start(None, background=True)
                if wait:
                    build.news.wait(0.05)

    def finish(self, executor: Executor | None = None) -> None:
        """Tokenize all that is left."""
        with self._starting_over_on_error():
            if self._follow():
                return
            starts, shown = [0, *itertools.accumulate(task.size for task in self._tasks)], 0
            style = {"unit": "B", "unit_scale": True, "disable": int(os.environ.get("LOCAL_RANK", 0)) > 0}
            with transformers_logging.tqdm(total=starts[-1], desc="Tokenizing", **style) as bar:
                while not self.complete:
                    build = self._running() or self._start(executor)
                    build.news.wait(0.05)
                    self._follow()
                    ahead = (size for index, size in build.progress.copy().items() if index >= self._task)
                    done = starts[self._task] + sum(ahead)
                    bar.update(done - shown)
                    shown = done

    def stop(self) -> None:
        if build := self._running():
            build.close()
            self.tokenized |= build.tokenized
        self._build = None

    @contextlib.contextmanager
    def _starting_over_on_error(self) -> Iterator[None]:
        """So that another try sees the files as they are by then."""
        self._was_open = bool(self._tasks)
        try:
            yield
        except BaseException:
            self.stop()
            if not self.complete:
                self._tasks, self._task, self._number, self._lines = [], 0, 0, 0
            raise

    def _running(self) -> Build | None:
        return self._build if self._build and self._build.pid == os.getpid() else None  # a fork has no threads

    def _define(self) -> list[str]:
        """Take the tokenizers as they are now, and return their fingerprints."""
        self._sides = [definition.Definition(tokenizer, side == 1) for side, tokenizer in enumerate(self.tokenizers)]
        return [side.fingerprint() for side in self._sides]

    def _start(self, executor: Executor | None, background: bool = False) -> Build:
        if self._was_open and digest(self._define()) != self.tokenizer_key:
            raise ValueError("The tokenizer was changed while its corpus was half tokenized. Make the dataset anew.")
        # The copy keeps the user's own calls to the tokenizer from colliding with ours.
        sides = copy.deepcopy(self._sides) if background else self._sides
        worker = Worker(self.store.cache, self.reader, sides, self.prefix, self.reader.options.num_proc or cores())
        self._build = Build(worker, self._tasks, self._task, executor)
        return self._build

    def _follow(self) -> bool:
        self.open()
        while not self.complete:
            task, build = self._tasks[self._task], self._running()
            if build:
                build.news.clear()
                if self._task in build.awaited:
                    return False
            # Asked before the memo is looked for: whatever came before a failure, or the end, is there by then.
            idle, failure = (build.idle, build.failures.get(self._task)) if build else (False, None)
            memo = self.store.cache.read_memo(task.key, self._number)
            memo = (build.memos.pop((self._task, self._number), None) if build else None) or memo
            if memo is None:
                if build is not self._running():  # the garbage collector closed a stream meanwhile
                    return False
                if failure:
                    raise failure.moved(self._lines) if isinstance(failure, BadRecordError) else failure
                if idle:
                    raise OSError(f"The token cache at {self.root} lost pieces while it was built. Run again.")
                return False
            self._take(task, memo)
        return True

    def _take(self, task: Task, memo: Memo) -> None:
        parts = [
            [task.first + file, member, self._lines + line, entries] for file, member, line, entries in memo["parts"]
        ]
        self._append(memo | {"parts": parts, "left_out": [[task.first, member] for member in memo["left_out"]]})
        self._memo_names.append(memo_name(task.key, self._number))
        self._task, self._number = (self._task + 1, 0) if memo["last"] else (self._task, self._number + 1)
        if self._task < len(self._tasks):
            self._lines = self._lines + memo["lines"] if self._tasks[self._task].only else 0
            return
        self._end()
        with contextlib.suppress(OSError):  # a full disk must not keep a finished corpus from opening
            self.store.cache.write_memo(self._key, 0, self.store.summary() | {"memos": self._memo_names})

    def _append(self, summary: Memo) -> None:
        for at, _, line, cause, remedy in summary["bad"]:
            file, member, before, _ = summary["parts"][at]
            error = BadRecordError(self.store.name(file, member), before + line, cause, remedy)
            if self.reader.options.on_bad_record == "error":
                raise error
            if error.file not in self._warned:
                self._warned.add(error.file)
                logger.warning(f"Skipping the bad records of {error.file}. The first is at line {error.line}: {cause}.")
        self.store.append(summary)

    def _end(self) -> None:
        self.complete, self._sides = True, []
        self.stop()
        if left_out := self.left_out:
            logger.warning(f"Left out {len(left_out)} file(s) or folder(s), such as {left_out[:3]}.")
