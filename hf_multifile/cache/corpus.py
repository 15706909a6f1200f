"""A corpus: files and a tokenizer, and the way from them to a complete store.

    unopened --open--> building --the last memo--> complete
        ^                  |
        +---- an error ----+

A corpus whose summary is in the cache is complete once it is open. One that is building has a cursor, and may have a
runner; stopping the runner, or a fork, leaves the cursor where it is.
"""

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

from hf_multifile.cache.cursor import Cursor
from hf_multifile.cache.folder import Cache, cache_root
from hf_multifile.cache.runners import ExecutorRunner, Runner, ThreadRunner
from hf_multifile.cache.schema import Memo, Stretch, Summary
from hf_multifile.cache.store import Store
from hf_multifile.cache.tasks import Snapshot
from hf_multifile.cache.tokenizing import PieceMaker
from hf_multifile.cache.worker import Worker
from hf_multifile.errors import BadRecordError
from hf_multifile.hashing import digest
from hf_multifile.options import CacheOptions
from hf_multifile.reading.files import Listing
from hf_multifile.reading.reader import PartReader
from hf_multifile.tokens.definition import Definition, Specials
from hf_multifile.tokens.engines.base import cores

logger = logging.getLogger(__name__)


class Corpus:
    """Files and their tokenizer, or for pairs the source's and the target's. It reads nothing until it is asked."""

    # These are settled by `open`.
    store: Store
    specials: list[Specials]
    tokenizer_key: str

    def __init__(
        self,
        listing: Listing,
        tokenizers: list[Any],
        reader: PartReader,
        options: CacheOptions,
        prefix: str | None = "",
    ) -> None:
        self.listing, self.tokenizers, self.reader, self.options = listing, tokenizers, reader, options
        self.prefix, self.root = prefix, cache_root(options.token_cache_dir)
        self.complete = False
        self.tokenized: set[int] = set()  # the files that this object had to tokenize
        self._cursor: Cursor | None = None
        self._runner: Runner | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"_runner": None}
        if self.complete:  # rows need neither, and a tokenizer takes megabytes
            state |= {"tokenizers": [], "reader": None}
        return state

    @property
    def left_out(self) -> list[str]:
        """The files, folders and members that were passed over."""
        members = itertools.starmap(self.store.name, self.store.whole.left_out)
        return list(dict.fromkeys([*self.listing.left_out, *members]))

    @property
    def input_specials(self) -> Specials:
        """Those of the first tokenizer, without opening the corpus."""
        return self.specials[0] if self.complete else Specials.of(self.tokenizers[0])

    def open(self) -> list[Definition] | None:
        """Settle the tokenizers and the files' stamps. Returns the tokenizers as they are, if it did that now."""
        if self._cursor or self.complete:
            return None
        self.specials = [Specials.of(tokenizer, side == 1) for side, tokenizer in enumerate(self.tokenizers)]
        sides, keys = self._define()
        self.tokenizer_key = digest(keys)
        cache = Cache(self.root / digest(keys, self.prefix), time.time() if self.options.overwrite_cache else 0)
        self.store = Store(cache, [file.name for file in self.listing.files])
        snapshot = Snapshot(self.listing.files, self.listing.targets, self.reader)
        if summary := cache.read(Summary, snapshot.key):
            self._append(summary.stretch)
            self._end()
        else:
            self._cursor = Cursor(snapshot)
        return sides

    def advance(self, wait: bool = False) -> None:
        """Take what is tokenized by now, have the rest done in the background, and raise the first error in it."""
        with self._starting_over_on_error():
            sides = self.open()
            if not self._follow():
                runner = self._running() or self._start(sides, None, background=True)
                if wait:
                    runner.wait()

    def finish(self, executor: Executor | None = None) -> None:
        """Tokenize all that is left."""
        with self._starting_over_on_error():
            sides, cursor = self.open(), self._cursor
            if self._follow() or cursor is None:
                return
            starts, shown = [0, *itertools.accumulate(task.size for task in cursor.tasks)], 0
            style = {"unit": "B", "unit_scale": True, "disable": int(os.environ.get("LOCAL_RANK", 0)) > 0}
            with transformers_logging.tqdm(total=starts[-1], desc="Tokenizing", **style) as bar:
                while not self.complete:
                    runner = self._running() or self._start(sides, executor)
                    runner.wait()
                    self._follow()
                    ahead = (size for index, size in runner.progress.copy().items() if index >= cursor.index)
                    done = starts[cursor.index] + sum(ahead)
                    bar.update(done - shown)
                    shown = done

    def stop(self) -> None:
        """End the work in the background. `advance` and `finish` go on from there."""
        if runner := self._running():
            runner.close()
            self.tokenized |= runner.tokenized
        self._runner = None

    @contextlib.contextmanager
    def _starting_over_on_error(self) -> Iterator[None]:
        """So that another try sees the files as they are by then."""
        try:
            yield
        except BaseException:
            self.stop()
            self._cursor = None
            raise

    def _running(self) -> Runner | None:
        runner = self._runner
        return runner if runner and runner.pid == os.getpid() else None  # a fork has no threads

    def _define(self) -> tuple[list[Definition], list[str]]:
        """The tokenizers as they are now, and their fingerprints."""
        sides = [Definition(tokenizer, side == 1) for side, tokenizer in enumerate(self.tokenizers)]
        return sides, [side.fingerprint() for side in sides]

    def _start(self, sides: list[Definition] | None, executor: Executor | None, background: bool = False) -> Runner:
        assert self._cursor
        if sides is None:  # the user's code has run since `open`
            sides, keys = self._define()
            if digest(keys) != self.tokenizer_key:
                raise ValueError(
                    "The tokenizer was changed while its corpus was half tokenized. Make the dataset anew."
                )
        if background:  # the copy keeps the user's own calls to the tokenizer from colliding with ours
            sides = copy.deepcopy(sides)
        worker = Worker(
            self.store.cache, self.reader, PieceMaker(sides, self.prefix or "", self.options.num_proc or cores())
        )
        tasks, first = self._cursor.tasks, self._cursor.index
        runner = ExecutorRunner(worker, tasks, first, executor) if executor else ThreadRunner(worker, tasks, first)
        self._runner = runner
        return runner

    def _follow(self) -> bool:
        """Take the memos that are there, in order. Returns whether the corpus is complete."""
        while (cursor := self._cursor) and (memo := self._next_memo(cursor)):
            self._append(cursor.step(memo))
            if cursor.at_end:
                self._end()
                with contextlib.suppress(OSError):  # a full disk must not keep a finished corpus from opening
                    self.store.cache.write(Summary(self.store.whole, cursor.passed), cursor.key)
        return self.complete

    def _next_memo(self, cursor: Cursor) -> Memo | None:
        if not (runner := self._running()):
            return self.store.cache.read(Memo, cursor.task.key, cursor.number)
        try:
            return runner.memo(cursor.index, cursor.number)
        except BadRecordError as error:
            raise error.moved(cursor.lines) from error.__cause__

    def _append(self, stretch: Stretch) -> None:
        for bad in stretch.bad:
            origin = stretch.origins[bad.origin]
            name, line = self.store.name(origin.file, origin.member), origin.line + bad.line
            if self.reader.options.on_bad_record == "error":
                raise BadRecordError(name, line, bad.cause, bad.remedy)
            if name not in self._warned:
                self._warned.add(name)
                logger.warning(f"Skipping the bad records of {name}. The first is at line {line}: {bad.cause}.")
        self.store.append(stretch)

    def _end(self) -> None:
        self.complete, self._cursor = True, None
        self.stop()
        if left_out := self.left_out:
            logger.warning(f"Left out {len(left_out)} file(s) or folder(s), such as {left_out[:3]}.")
