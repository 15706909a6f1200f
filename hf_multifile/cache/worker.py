"""Carrying out one task: read its parts, tokenize those that the cache lacks, and write the memos."""

import itertools
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import NamedTuple

from hf_multifile.cache.folder import Cache
from hf_multifile.cache.pieces import Piece
from hf_multifile.cache.placing import Group, Placed, PlacedGroup, Placer
from hf_multifile.cache.schema import BadRecords, Memo, Origin, Run, Stretch
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.tokenizing import PieceMaker
from hf_multifile.errors import printable
from hf_multifile.reading import names, slicing
from hf_multifile.reading.opening import open_each, open_file
from hf_multifile.reading.parts import Part, Remark
from hf_multifile.reading.reader import PartReader
from hf_multifile.reading.stores import Stores

PlaceAll = Callable[[Generator[Group, None, None]], Iterator[PlacedGroup]]


class Result(NamedTuple):
    memo: Memo
    tokenized: set[int]  # the files of the corpus that had to be tokenized for it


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
        self.placer, self._stores = Placer(cache, maker), Stores(reader.options.storage_options)

    def __reduce__(self) -> tuple:
        return Worker, (self.cache, self.reader, self.maker), {"id": self.id}

    def run(
        self,
        task: Task,
        progress: Callable[[int], None] = lambda size: None,
        place_all: PlaceAll | None = None,
        readers: int = 0,
    ) -> Iterator[Result]:
        """Each memo of the task as it is published.

        `progress` hears how many bytes are read. `place_all` has the groups placed elsewhere than on this thread, and
        `readers` further threads may decode a local file ahead.
        """
        _let_stamps_settle(task)
        placed: list[Placed] = []
        remarks: list[Remark] = []
        groups, number = self._grouped(self._findings(task, progress, readers)), 0
        for group in place_all(groups) if place_all else map(self.placer.place, groups):
            placed, remarks = placed + group.parts, remarks + group.remarks
            # A tar is read in stored order and served in natural order, which is known only at its end.
            if not group.last and placed[-1].part.in_tar:
                continue
            if any(item.part.in_tar for item in placed):
                placed.sort(key=lambda item: (item.file, names.natural_key(item.part.member)))
            touched = {item.file for item in placed} | {remark.file for remark in remarks}
            for index in range(len(task.files)) if task.aligned else touched:
                if self._stores.has_changed(task.files[index], task.stamps[index]):
                    name = printable(task.files[index].name)
                    raise OSError(f"{name} changed while it was read. Run again once it is complete.")
            memo = self._memo(placed, remarks, group.last)
            self.cache.write(memo, task.key, number)
            yield Result(memo, {task.first + item.file for item in placed if item.is_new})
            placed, remarks, number = [], [], number + 1

    def _findings(
        self, task: Task, progress: Callable[[int], None], readers: int
    ) -> Iterator[tuple[int, Part | Remark]]:
        files, stores, halt = task.files, self._stores, self.stop
        if files[0].dataset is not None:
            yield from ((0, found) for found in self.reader.read_dataset(files[0]))
            return
        if task.aligned:
            with open_file(files[0], stores, halt) as raw, open_file(files[1], stores, halt) as target:
                yield from ((0, found) for found in self.reader.read_aligned(files, (raw, target), halt))
            return
        in_order = task.only is None and self.reader.reads_in_order(files[0])
        for index, raw in enumerate(open_each(files, stores, halt, in_order)):
            with raw:
                for found in self.reader.read(files[index], raw, self.maker.cuts, halt, task.only, readers):
                    if len(files) == 1 and task.only is None and not raw.closed:
                        progress(raw.tell())
                    yield index, found

    def _grouped(self, findings: Iterator[tuple[int, Part | Remark]]) -> Generator[Group, None, None]:
        group, size = Group([], []), 0
        for index, found in findings:
            if self.stop.is_set():
                raise CancelledError
            if isinstance(found, Remark):
                group.remarks.append(found._replace(file=index))
                continue
            if group.parts and size + found.size > slicing.PART_BYTES:
                yield group
                group, size = Group([], []), 0
            group.parts.append((index, found))
            size += found.size + 256
        yield group._replace(last=True)

    def _memo(self, placed: list[Placed], remarks: list[Remark], last: bool) -> Memo:
        stretch = Stretch(self._runs(placed), remarks=list(remarks))
        stretch.openers = self.cache.openers(stretch.runs, self.maker.special_ids)
        for file, part, _, engine, stored, _ in placed:
            if stored.first_bad and stored.bad:
                stretch.bad.append(BadRecords(len(stretch.origins), stored.bad, *stored.first_bad))
            elif stored.first_bad:
                line, cause, remedy = stored.first_bad
                stretch.remarks.append(Remark("bad file", part.member, cause, remedy, part.line + line, file=file))
            if stored.blank:
                stretch.remarks.append(Remark("blank", part.member, amount=stored.blank, file=file))
            if stored.filtered:
                stretch.remarks.append(Remark("filtered", part.member, amount=stored.filtered, file=file))
            stretch.remarks += [Remark("filter column", part.member, name, file=file) for name in stored.filter_columns]
            stretch.origins.append(Origin(file, _text(part.member), part.line, stored.entries))
            stretch.blank += stored.blank
            stretch.engines.add(engine)
        stretch.remarks = [
            each._replace(member=_text(each.member), cause=_text(each.cause), remedy=_text(each.remedy))
            for each in stretch.remarks
        ]
        return Memo(stretch, sum(item.part.lines for item in placed), last)

    def _runs(self, placed: list[Placed]) -> list[Run]:
        """Neighbours in a piece are one run, unless one of them is a fragment."""
        joined: list[_Entries] = []
        for _, part, name, _, stored, _ in placed:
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
    """A name or a message as JSON can hold it, whatever its bytes."""
    return name.encode(errors="backslashreplace").decode()


def _let_stamps_settle(task: Task) -> None:
    """A file written within one tick of the file system's clock could change again and keep its stamp. Wait it out."""
    local = [stamp[2] for file, stamp in zip(task.files, task.stamps, strict=True) if file.listed is None]
    if local:
        tick = 0.02 if max(local) % 10**9 else 2.0
        time.sleep(min(max(max(local) / 1e9 + tick - time.time(), 0), tick))
