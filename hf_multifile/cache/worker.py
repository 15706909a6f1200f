"""Holds the two jobs that an executor runs, and the worker that does them.

`do` reads whole tasks in groups of parts, and stores each group. `store` is its second half alone, for a group that
another thread or process has read: it tokenizes the parts that the cache lacks, and writes the group's memo.
"""

import contextlib
import copy
import itertools
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from functools import cached_property, lru_cache
from typing import NamedTuple

import cloudpickle

from hf_multifile.cache import migrate
from hf_multifile.cache.folder import GROUP, Cache
from hf_multifile.cache.format import BadRecords, Memo, Origin, Piece, Run, StoredPart
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.errors import encodable, printable
from hf_multifile.reading import slices
from hf_multifile.reading.parts import Part, with_key
from hf_multifile.reading.reader import PartReader
from hf_multifile.reading.records import Note
from hf_multifile.reading.remote import Stores
from hf_multifile.utils import digest


class Group(NamedTuple):
    """Holds what gives one memo of a task: about PART_BYTES of parts, and the notes among them."""

    key: str  # of the task
    number: int
    parts: list[tuple[int, Part]]  # each with the index of its file in the task
    notes: list[Note]
    last: bool = False
    bytes_read: int = 0  # of the task, by the end of the group


class Worker:
    """Does tasks. The threads of one process share it, and an executor's processes each get a copy."""

    def __init__(self, cache: Cache, reader: PartReader, builder: PieceBuilder) -> None:
        self.cache, self.reader, self.builder = cache, reader, builder
        self.stop = builder.stop
        self._special_ids = builder.specs[0].special_ids
        self._stores = Stores(reader.options.storage_options)
        self._listing = threading.Lock()
        self._grouped_parts: dict[str, str] | None = None  # the cache is listed only once
        self._written: set[str] = set()

    def __reduce__(self) -> tuple:
        """Pickle the tokenizer only once, and load it only once in each process, however many jobs carry it."""
        return _load_once, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return self.dumps(with_storage_options=True)

    def dumps(self, with_storage_options: bool) -> bytes:
        """Pickle the worker for another process. A user's reader always stays behind, since it runs in this one."""
        reader = copy.copy(self.reader)
        reader.options = copy.copy(reader.options)
        reader.options.reader = None
        if not with_storage_options:
            reader.options.storage_options = None
        return cloudpickle.dumps((self.cache, reader, self.builder))

    @classmethod
    def loads(cls, data: bytes) -> "Worker":
        return cls(*pickle.loads(data))

    def do(self, tasks: list[Task], started: float, hand_on: Callable[[Group], Future] | None = None) -> int:
        """Do these tasks in turn, up to the first that another process holds. Return how many are done.

        `started` is when the caller began to wait, by which a lock is judged stale.
        """
        for count, task in enumerate(tasks):
            with self.cache.claim(task.key, started) as may_work:
                if self.cache.read_task(task.key):
                    continue
                if not may_work:
                    return count
                self.run(task, hand_on)
        return len(tasks)

    def run(self, task: Task, hand_on: Callable[[Group], Future] | None) -> None:
        """Read a task, and store each group or hand it on to be stored."""
        _let_stamps_settle(task)
        pending: deque[Future] = deque()
        try:
            with contextlib.closing(self._groups(task)) as groups:
                for group in groups:
                    pending.append(hand_on(group)) if hand_on else self.store(group)
                    del group
                    while pending and pending[0].done():
                        pending.popleft().result()
        finally:
            for future in () if self.stop.is_set() else pending:  # what came before an error still counts
                future.result()

    def store(self, group: Group) -> None:
        """Write one piece for those parts of a group that the cache lacks, and then the group's memo."""
        if self.stop.is_set():
            raise CancelledError
        parts = [(file, migrate.rekeyed(with_key(part), self.builder)) for file, part in group.parts]
        with self._listing:
            if self._grouped_parts is None:
                self._grouped_parts = self.cache.grouped_parts()
        names = {part.key: self._grouped_parts.get(part.key, part.key) for _, part in parts}
        possible = self.cache.possible_pieces(set(names.values()))
        pieces = {name: piece for name in possible if (piece := self.cache.open_piece(name))}
        pieces = {name: piece for name, piece in pieces.items() if not migrate.has_refused_ids(piece)}
        if missing := {part.key: part for _, part in parts if names[part.key] not in pieces}:
            name = next(iter(missing)) if len(missing) == 1 else GROUP + digest(*missing)
            buffers = self.builder.make(list(missing.values()))
            self.cache.write_label(self.builder.label)
            self._written.add(name)
            pieces[name] = self.cache.write_piece(name, buffers)
            names |= dict.fromkeys(missing, name)
        memo = self._memo(group._replace(parts=parts), [pieces[names[part.key]] for _, part in parts])
        self.cache.write(memo, group.key, group.number)

    def _groups(self, task: Task) -> Generator[Group, None, None]:
        group, size = Group(task.key, 0, [], []), 0
        read = self.reader.read_files(task.files, self._stores, self.builder.cuts, self.stop, task.only, task.aligned)
        for index, found, bytes_read in read:
            if self.stop.is_set():
                raise CancelledError
            if isinstance(found, Note):
                group.notes.append(found._replace(file=index))
                continue
            if group.parts and size + found.size > slices.PART_BYTES:
                yield self._unchanged(task, group._replace(bytes_read=bytes_read))
                group, size = Group(task.key, group.number + 1, [], []), 0
            group.parts.append((index, found))
            size += found.size + 256
        yield self._unchanged(task, group._replace(last=True))

    def _unchanged(self, task: Task, group: Group) -> Group:
        """Return the group, or raise if one of its files, or the file of its targets, no longer has its stamp."""
        files = {file for file, _ in group.parts} | {note.file for note in group.notes}
        for index in range(len(task.files)) if task.aligned else files:
            if self._stores.has_changed(task.files[index], task.stamps[index]):
                name = printable(task.files[index].name)
                raise OSError(f"{name} changed while it was read. Run again once it is complete.")
        return group

    def _memo(self, group: Group, pieces: list[Piece]) -> Memo:
        """Return the memo that says where a group's tokens are, and what it left out, given each part's piece."""
        metas = {piece: piece.meta() for piece in set(pieces)}
        parts = [part for _, part in group.parts]
        places = [metas[piece].parts[part.key] for part, piece in zip(parts, pieces, strict=True)]
        memo = Memo(_runs(parts, pieces, places), notes=list(group.notes), last=group.last, bytes_read=group.bytes_read)
        memo.lines, memo.in_tar = sum(part.lines for part in parts), any(part.in_tar for part in parts)
        memo.engines = {meta.engine for meta in metas.values()}
        memo.openers = self.cache.openers(memo.runs, self._special_ids)
        new = (file for (file, _), piece in zip(group.parts, pieces, strict=True) if piece.name in self._written)
        memo.tokenized = {self.cache.writer: sorted(set(new))}
        for (file, part), stored in zip(group.parts, places, strict=True):
            if stored.first_bad and stored.bad:
                memo.bad.append(BadRecords(len(memo.origins), stored.bad, *stored.first_bad))
            elif stored.first_bad:
                line, cause, remedy = stored.first_bad
                memo.notes.append(Note("bad file", part.member, cause, remedy, part.line + line, file=file))
            if stored.blank:
                memo.notes.append(Note("blank", part.member, amount=stored.blank, file=file))
            if stored.filtered:
                memo.notes.append(Note("filtered", part.member, amount=stored.filtered, file=file))
            memo.notes += [Note("filter column", part.member, name, file=file) for name in stored.filter_columns]
            memo.origins.append(Origin(file, part.member and encodable(part.member), part.line, stored.entries))
            memo.blank += stored.blank
        memo.notes = [
            note._replace(member=encodable(note.member), cause=encodable(note.cause), remedy=encodable(note.remedy))
            for note in memo.notes
        ]
        return memo


def _runs(parts: list[Part], pieces: list[Piece], places: list[StoredPart]) -> list[Run]:
    """Return the runs of these parts. Neighbours in a piece form one, unless they are fragments or in a tar."""
    ranges: list[tuple[Piece, int, int, bool, bool]] = []  # the arguments of `Piece.run`
    for part, piece, stored in zip(parts, pieces, places, strict=True):
        first, stands_alone = stored.first, part.before or part.open or part.in_tar
        if stored.entries:
            if ranges and not stands_alone and ranges[-1][0] is piece and ranges[-1][2:] == (first, False, False):
                first = ranges.pop()[1]
            ranges.append((piece, first, stored.first + stored.entries, bool(part.before), part.open))
    return list(itertools.starmap(Piece.run, ranges))


@lru_cache(1)
def _load_once(data: bytes) -> Worker:
    return Worker.loads(data)


def _let_stamps_settle(task: Task) -> None:
    """Wait until the file system's clock has ticked since the last change. Until then a change may keep the stamp."""
    local = [stamp[2] for file, stamp in zip(task.files, task.stamps, strict=True) if file.listed is None]
    if local:
        tick = 0.02 if max(local) % 10**9 else 2.0
        time.sleep(min(max(max(local) / 1e9 + tick - time.time(), 0), tick))
