"""Carrying out one task: read its parts, tokenize those that the cache lacks, and write the memos."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from hf_multifile.cache.folder import GROUP, Cache
from hf_multifile.cache.pieces import Piece
from hf_multifile.cache.schema import BadRecords, LeftOut, Memo, Origin, Run, StoredPart, Stretch
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.tokenizing import PieceMaker
from hf_multifile.hashing import digest
from hf_multifile.reading import names, slicing
from hf_multifile.reading.opening import open_file
from hf_multifile.reading.parts import Part
from hf_multifile.reading.reader import PartReader
from hf_multifile.reading.records import Records

T = TypeVar("T")
Group = list[tuple[int, Part]]  # each part with the index of its file in the task


class Result(NamedTuple):
    memo: Memo
    tokenized: set[int]  # the files of the corpus that had to be tokenized for it


class _Placed(NamedTuple):
    """A part, without its text, and where its tokens are."""

    file: int
    part: Part
    piece: str
    engine: str
    stored: StoredPart


@dataclass
class _Entries:
    """A run that may still grow."""

    piece: str
    first: int
    stop: int
    continued: bool
    open: bool


class Worker:
    """Does tasks. The threads of one process share it, and an executor's processes each get a copy."""

    def __init__(self, cache: Cache, reader: PartReader, maker: PieceMaker) -> None:
        self.cache, self.reader, self.maker, self.stop = cache, reader, maker, maker.stop
        self.id = uuid.uuid4().hex
        self._listing = threading.Lock()
        self._groups: dict[str, str] | None = None
        self._written: set[str] = set()
        self._cuts = slicing.safe_cuts(maker.encoders[0].find_cut)
        self._tasks_begun = itertools.count()

    def __reduce__(self) -> tuple:
        return Worker, (self.cache, self.reader, self.maker), {"id": self.id}

    def run(self, task: Task, progress: Callable[[int], None] = lambda size: None) -> Iterator[Result]:
        """Each memo of the task as it is published. `progress` hears how many bytes are read."""
        if next(self._tasks_begun) == 0:
            _ = self.maker.encoders[0].engine  # the first thread loads it at once, while the others read
        _let_stamps_settle(task)
        left: list[str] = []
        placed: list[_Placed] = []
        # A tar is read in stored order and served in natural order, which is known only at its end.
        is_tar = not task.aligned and names.format_and_codec(task.files[0].name)[0] == "tar"
        groups, number = self._grouped(task, left, progress), 0
        for group, last in _ahead(groups) if task.only is None and len(task.files) <= 2 else groups:
            placed += self._store(group)
            if is_tar and not last:
                continue
            if is_tar:
                placed.sort(key=lambda item: names.natural_key(item.part.member))
            for index in range(len(task.files)) if task.aligned else {item.file for item in placed}:
                if task.files[index].has_changed(task.stamps[index], self.reader.options.storage_options):
                    raise OSError(f"{task.files[index].name} changed while it was read. Run again once it is complete.")
            memo = self._memo(placed, [name.partition("::")[2] for name in left] if last else [], last)
            self.cache.write(memo, task.key, number)
            yield Result(memo, {task.first + item.file for item in placed if item.piece in self._written})
            placed, number = [], number + 1

    def _parts(self, task: Task, left: list[str], progress: Callable[[int], None]) -> Iterator[tuple[int, Part]]:
        options = self.reader.options.storage_options
        if task.aligned:
            with open_file(task.files[0], options) as raw, open_file(task.files[1], options) as target:
                yield from ((0, part) for part in self.reader.read_aligned(task.files, (raw, target), left))
            return
        for index, file in enumerate(task.files):
            with open_file(file, options) as raw:
                for part in self.reader.read(file, raw, self._cuts, left, task.only):
                    if len(task.files) == 1 and task.only is None and not raw.closed:
                        progress(raw.tell())
                    yield index, part

    def _grouped(self, task: Task, left: list[str], progress: Callable[[int], None]) -> Iterator[tuple[Group, bool]]:
        """The parts that go into one piece, and whether they are the last."""
        group: Group = []
        size = 0
        for index, part in self._parts(task, left, progress):
            if self.stop.is_set():
                raise CancelledError
            if group and size + part.size > slicing.PART_BYTES:
                yield group, False
                group, size = [], 0
            group.append((index, part))
            size += part.size + 256
        yield group, True

    def _store(self, group: Group) -> list[_Placed]:
        with self._listing:
            if self._groups is None:
                self._groups = self.cache.groups()
        homes = {part.key: self._groups.get(part.key, part.key) for _, part in group}
        present = self.cache.existing_pieces(set(homes.values()))
        metas = {name: piece.meta() for name in present if (piece := self.cache.open_piece(name))}
        if missing := {part.key: part for _, part in group if homes[part.key] not in metas}:
            name = next(iter(missing)) if len(missing) == 1 else GROUP + digest(*missing)
            buffers = self.maker.make(list(missing.values()))
            self.cache.label(self.maker.label)
            self._written.add(name)
            metas[name] = self.cache.write_piece(name, buffers).meta()
            homes |= dict.fromkeys(missing, name)
        placed = []
        for index, part in group:
            meta, light = metas[homes[part.key]], part._replace(parse=_no_records)
            placed.append(_Placed(index, light, homes[part.key], meta.engine, meta.parts[part.key]))
        return placed

    def _memo(self, placed: list[_Placed], left: list[str], last: bool) -> Memo:
        stretch = Stretch(self._runs(placed), left_out=[LeftOut(0, _text(member)) for member in left])
        for file, part, _, engine, stored in placed:
            if stored.first_bad:
                stretch.bad.append(BadRecords(len(stretch.origins), stored.bad, *stored.first_bad))
            stretch.origins.append(Origin(file, _text(part.member), part.line, stored.entries))
            stretch.blank += stored.blank
            stretch.engines.add(engine)
        return Memo(stretch, sum(item.part.lines for item in placed), last)

    def _runs(self, placed: list[_Placed]) -> list[Run]:
        """Neighbours in a piece are one run, unless one of them is a fragment."""
        joined: list[_Entries] = []
        for _, part, name, _, stored in placed:
            new = _Entries(name, stored.first, stored.first + stored.entries, bool(part.before), part.open)
            old = joined[-1] if joined else None
            if old and (old.piece, old.stop) == (name, new.first) and not (_is_fragment(old) or _is_fragment(new)):
                old.stop = new.stop
            elif stored.entries:
                joined.append(new)
        runs = []
        for name, same_piece in itertools.groupby(joined, lambda entries: entries.piece):
            piece = Piece(self.cache.piece_path(name))
            runs += [piece.run(each.first, each.stop, each.continued, each.open) for each in same_piece]
        return runs


def _is_fragment(entries: _Entries) -> bool:
    return entries.continued or entries.open


def _text(name: str) -> str:
    """A member's name as JSON can hold it, whatever its bytes."""
    return name.encode(errors="backslashreplace").decode()


def _no_records() -> Records:
    return Records([])


def _let_stamps_settle(task: Task) -> None:
    """A file written within one tick of the file system's clock could change again and keep its stamp. Wait it out."""
    local = [stamp[2] for file, stamp in zip(task.files, task.stamps, strict=True) if file.listed is None]
    if local:
        tick = 0.02 if max(local) % 10**9 else 2.0
        time.sleep(min(max(max(local) / 1e9 + tick - time.time(), 0), tick))


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Reads the next item while the caller works on this one."""
    with contextlib.closing(items), ThreadPoolExecutor(1) as pool:  # type: ignore[type-var]
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item
