"""Takes a corpus, which is files and a tokenizer, to a complete index of its tokens.

    unopened --open--> building --the last memo--> complete
        ^                  |
        +---- an error ----+

A corpus whose own memo is in the cache is complete once it is open. One that is building has a cursor, and may have a
build. Closing the build, or a fork, leaves the cursor where it is. One thread at a time moves it on.
"""

import contextlib
import copy
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from hf_multifile.cache import migrate
from hf_multifile.cache.build import Build
from hf_multifile.cache.cursor import Cursor, SampleCursor, Take
from hf_multifile.cache.folder import Cache, cache_root
from hf_multifile.cache.format import Memo, Origin, Run
from hf_multifile.cache.index import Indexer, TokenIndex
from hf_multifile.cache.progress import showing
from hf_multifile.cache.tasks import StampedFiles
from hf_multifile.cache.tokenize import NewBuilder
from hf_multifile.cache.worker import Worker
from hf_multifile.errors import BadRecordError
from hf_multifile.options import CacheOptions
from hf_multifile.process import own_cores
from hf_multifile.reading.glob import CorpusFiles
from hf_multifile.reading.reader import PartReader
from hf_multifile.reading.records import Note
from hf_multifile.tokens.tokenizer import Specials, TokenizerSpec, in_languages, languages_of
from hf_multifile.utils import digest

logger = logging.getLogger(__name__)


class Corpus:
    """Holds files and their tokenizer, or for pairs the inputs' and the targets'. It reads nothing until asked."""

    # `open` sets these.
    token_index: TokenIndex
    specials: list[Specials]
    vocabulary_key: str  # equal for corpora whose ids mean the same
    builder_key: str  # of the other settings that decide the ids, such as a chat template
    _tokenizer_key: str
    _indexer: Indexer

    def __init__(
        self,
        listing: CorpusFiles,
        tokenizers: list[Any],
        reader: PartReader,
        options: CacheOptions,
        new_builder: NewBuilder,
        take: Take | None = None,
    ) -> None:
        self.listing, self.tokenizers, self.reader = listing, tokenizers, reader
        self.options, self.new_builder, self.take = options, new_builder, take
        self.filters, self.sample_by = reader.options.filters, reader.options.sample_by
        has_lines = not reader.options.reader and not any(file.dataset is not None for file in listing.files[:1])
        self._format = reader.options.file_format if has_lines else "arrow"  # which numbers its records
        self.complete = False
        self.tokenized: set[int] = set()  # the files that this object had to tokenize
        self._root = cache_root(options.token_cache_dir)
        self._languages = list(map(languages_of, tokenizers))  # one tokenizer may be set anew for each dataset
        self._cursor: Cursor | None = None
        self._build: Build | None = None
        self._warned: set[str] = set()
        self._locks: dict[int, Any] = {}  # by process, since a fork copies a lock that is held

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = self.__dict__ | {"_build": None, "_locks": {}}
        if self.complete:  # rows need none of these, and a tokenizer takes megabytes
            state |= {"tokenizers": [], "reader": None, "new_builder": None, "_indexer": None}
            if (file := self.listing.files[0]).dataset is not None:
                state["listing"] = self.listing._replace(files=[file._replace(dataset=None)])
        return state | {"tokenizers": list(map(TokenizerSpec, state["tokenizers"]))}  # so that the copies are exact

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"tokenizers": [spec.tokenizer for spec in state["tokenizers"]]}

    @property
    def left_out(self) -> list[str]:
        """List the files, folders and archive members that were passed over."""
        members = (self.token_index.name(note.file, note.member) for note in self.token_index.notes("left out"))
        return list(dict.fromkeys([*self.listing.left_out, *members]))

    @property
    def input_specials(self) -> Specials:
        """Return the special tokens of the first tokenizer, without opening the corpus."""
        return self.specials[0] if self.complete else Specials.of(self.tokenizers[0])

    def sample(self, take: Take) -> "Corpus":
        """Return a corpus of a sample of these files, which repeats none of this one's warnings."""
        other = Corpus(self.listing, self.tokenizers, self.reader, self.options, self.new_builder, take)
        other._root, other._languages, other._warned = self._root, self._languages, self._warned
        return other

    def describe_tokens(self) -> dict[str, Any]:
        """Return JSON that says where the tokens are, and from which files and lines they came. It holds no text."""
        whole = self.token_index.whole
        gaps = [(note.file, note.member) for note in whole.notes if note.kind in ("filtered", "blank")]
        gaps += [whole.origins[bad.origin][:2] for bad in whole.bad]
        fields = {"folder": self.token_index.cache.folder.name, "files": self.token_index.names, "gaps": gaps}
        return fields | {
            "format": self._format,
            "sample_by": self.sample_by,
            "runs": whole.runs,
            "origins": whole.origins,
        }

    def as_it_was(self, described: dict[str, Any]) -> "Corpus":
        """Return a corpus with this one's tokenizers, and the tokens that `describe_tokens` gave at an earlier time."""
        other = object.__new__(Corpus)
        other.__dict__ |= vars(self) | {"complete": True, "filters": None, "_cursor": None, "_build": None}
        other.token_index = TokenIndex(Cache(self._root / Path(described["folder"]).name), described["files"])
        notes = [Note("filtered", member, file=file) for file, member in described["gaps"]]
        runs, origins = map(Run._make, described["runs"]), map(Origin._make, described["origins"])
        other.token_index.append(Memo(list(runs), list(origins), notes=notes))
        return other

    def open(self) -> None:
        """Fingerprint the tokenizers, stamp the files, and look the corpus up in the cache."""
        with self.starting_over_on_error():
            self._open()

    def advance(self, wait: bool = False) -> None:
        """Index what is tokenized by now, have the rest done in the background, and raise the first error in it."""
        with self.starting_over_on_error():
            specs = self._open()
            if self._follow():
                return
            if not (build := self._running()):
                specs = specs or self._unchanged_specs()
                try:
                    specs = copy.deepcopy(specs)  # so that the user's own calls to the tokenizer cannot disturb ours
                except Exception as error:
                    cause = f"The tokenizer cannot be copied ({error!r:.300})"
                    logger.warning(f"{cause}, so the stream waits for all tokens.")
                    return self.finish()
                build = self._start(specs, None)
            if wait:
                build.wait()

    def finish(self, executor: Executor | None = None) -> None:
        """Tokenize all that is left."""
        with self.starting_over_on_error():
            specs = self._open()
            if self._follow() or (cursor := self._cursor) is None:
                return
            with showing(cursor.total, cursor.done({}), cursor.unit) as progress:
                while not self.complete:
                    build = self._running() or self._start(specs or self._unchanged_specs(), executor)
                    build.wait()
                    self._follow()
                    progress.move_to(cursor.done(build.done))

    def stop(self) -> None:
        """End the work in the background. `advance` and `finish` go on from there."""
        # The garbage collector may call this on a build's thread, for which the thread that has the lock waits.
        if self._lock.acquire(blocking=False):
            try:
                if self._build:
                    self._build.close()
                self._build = None
            finally:
                self._lock.release()

    @property
    def _lock(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @contextlib.contextmanager
    def starting_over_on_error(self) -> Iterator[None]:
        """Hold the lock. After an error, forget the stamps, so that another try sees the files as they are by then."""
        with self._lock:
            try:
                yield
            except BaseException:
                self.stop()
                self._cursor = None
                raise

    def _open(self) -> list[TokenizerSpec] | None:
        """Open the corpus and return its tokenizers. Return None if it was open already."""
        if self._cursor or self.complete:
            return None
        specs, keys = self._fingerprinted_specs()
        self.specials = [Specials.of(spec.tokenizer, spec.target) for spec in specs]
        self._tokenizer_key = digest(keys)
        self.vocabulary_key = digest([spec.vocabulary_hash() for spec in specs])
        builder = self.new_builder(specs)
        self.builder_key = digest(builder.settings())
        cache = Cache(self._root / digest(keys, builder.key()), time.time() if self.options.overwrite_cache else 0)
        migrate.remove_unigram_pieces(cache.folder, builder)
        self.token_index = TokenIndex(cache, [file.name for file in self.listing.files])
        self._indexer = Indexer(self.token_index, self.reader.options, self._warned)
        files = StampedFiles(self.listing.files, self.listing.targets, self.reader)
        cursor = (
            SampleCursor(files, self._indexer, self.take, self._cores) if self.take else Cursor(files, self._indexer)
        )
        if whole := cache.read(cursor.key):
            self._indexer.add(whole, ends_a_file=True)
            self._end()
        else:
            self._cursor = cursor
        return specs

    def _fingerprinted_specs(self) -> tuple[list[TokenizerSpec], list[str]]:
        """Return the tokenizers as they are now, but set to their first languages, and their fingerprints."""
        self.tokenizers = list(map(in_languages, self.tokenizers, self._languages))
        specs = [TokenizerSpec(tokenizer, at == 1) for at, tokenizer in enumerate(self.tokenizers)]
        return specs, [spec.fingerprint() for spec in specs]

    def _unchanged_specs(self) -> list[TokenizerSpec]:
        """Return the tokenizers, after checking that the user's code has not changed them since `open`."""
        specs, keys = self._fingerprinted_specs()
        if digest(keys) != self._tokenizer_key:
            raise ValueError("The tokenizer was changed while its corpus was half tokenized. Make the dataset anew.")
        return specs

    @property
    def _cores(self) -> int:
        return self.options.num_proc or own_cores()

    def _start(self, specs: list[TokenizerSpec], executor: Executor | None) -> Build:
        """Start a build of those tasks ahead of the cursor that the cache lacks."""
        cursor, cache = self._cursor, self.token_index.cache
        assert cursor
        tasks = [task for task in cursor.ahead if not cache.read_task(task.key)]
        executor = None if executor and cache.is_read_only() else executor
        worker = Worker(cache, self.reader, self.new_builder(specs))
        self._build = build = Build(worker, self._cores, *cursor.work(tasks), executor)
        build.add(tasks, cursor.has_all_tasks)
        return build

    def _running(self) -> Build | None:
        return self._build if self._build and self._build.is_open else None

    def _follow(self) -> bool:
        """Index the memos that are ready, in order. Return whether the corpus is complete."""
        while cursor := self._cursor:
            if (tasks := cursor.look_ahead()) and (build := self._running()):
                build.add(tasks, cursor.has_all_tasks)
            if cursor.is_at_end:
                with contextlib.suppress(OSError):  # a full disk must not keep a finished corpus from opening
                    self.token_index.cache.write(cursor.passed, cursor.key)
                self._end()
            elif memo := self._next_memo(cursor):
                cursor.step(memo)
            else:
                break
        return self.complete

    def _next_memo(self, cursor: Cursor) -> Memo | None:
        """Return the memo at the cursor, or None if it is still to come. Raise the error that came in its place."""
        cache, task, build = self.token_index.cache, cursor.ahead[0], self._running()
        failure = build and build.failure_of(task)
        if memo := cache.read(task.key, cursor.number):  # after a failure too, since another rank may have done it
            self.tokenized.update(task.first + file for file in memo.tokenized.get(cache.writer, ()))
        elif isinstance(failure, BadRecordError):
            raise failure.moved(cursor.lines) from failure.__cause__
        elif failure and self._running():  # the garbage collector may close a stream at any time
            raise failure
        return memo

    def _end(self) -> None:
        self.stop()
        self.complete = True
        self._cursor = None
        if self.take and not self.take.is_early:
            if (tokens := self.token_index.tokens) < (wanted := self.take.tokens):
                logger.warning(f"The corpus has {tokens:,} tokens, fewer than take_tokens={wanted:,}. All are used.")
            self.token_index.truncate(wanted)
        # Only now, so that a listing never replaces an older one before its own tokens are there.
        for path, listing in self.listing.hub_listings.items():
            self.token_index.cache.keep_listing(path, listing)
        self.listing = self.listing._replace(hub_listings={})
        self._indexer.warn_at_end(self.left_out)
