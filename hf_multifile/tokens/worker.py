"""Carrying out one task: read its parts, tokenize those that the cache lacks, and write the memos."""

import bisect
import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hf_multifile.errors import BadRecordError
from hf_multifile.reading import names, slicing
from hf_multifile.reading.opening import open_file
from hf_multifile.reading.parts import Part, PartReader, digest
from hf_multifile.reading.records import Records
from hf_multifile.tokens import engines, pieces
from hf_multifile.tokens.cache import GROUP, Cache, Memo, Run
from hf_multifile.tokens.checksum import checksum
from hf_multifile.tokens.definition import Definition
from hf_multifile.tokens.encoder import Encoder, NoSafeCut, context_of
from hf_multifile.tokens.tasks import Task

T = TypeVar("T")
Group = list[tuple[int, Part]]  # each part with the index of its file in the task


class Stored(NamedTuple):
    """A part, without its text, and where its tokens are."""

    file: int
    part: Part
    piece: str
    engine: str
    first: int
    entries: int
    bad: int
    first_bad: list | None
    blank: int


class Worker:
    """Shared by the threads of one process. It pickles, for an executor, without its engines."""

    def __init__(self, cache: Cache, reader: PartReader, sides: list[Definition], prefix: str, workers: int) -> None:
        self.cache, self.reader, self.sides, self.prefix, self.workers = cache, reader, sides, prefix, workers
        self.id = uuid.uuid4().hex
        self.stop = threading.Event()
        self._setup, self._calls = threading.Lock(), threading.Lock()
        self._encoders: dict[int, Encoder] = {}
        self._groups: dict[str, str] | None = None
        self._written: set[str] = set()
        self._cuts = slicing.safe_cuts(lambda text, start: self._encoder(0).find_cut(text, start))

    def __reduce__(self) -> tuple:
        return Worker, (self.cache, self.reader, self.sides, self.prefix, 1), {"id": self.id}

    def close(self) -> None:
        for encoder in self._encoders.values():
            encoder.close()
        self._encoders.clear()

    def run(self, task: Task, progress: Callable[[int], None] = lambda size: None) -> Iterator[tuple[Memo, set[int]]]:
        """Each memo of the task as it is published, with the files that had to be tokenized for it."""
        if not self._encoders:
            _ = self._encoder(0).engine  # the first thread loads it at once, while the others read
        _let_stamps_settle(task)
        left: list[str] = []
        stored: list[Stored] = []
        # A tar is read in stored order and served in natural order, which is known only at its end.
        is_tar = not task.aligned and names.format_and_codec(task.files[0].name)[0] == "tar"
        groups, number = self._grouped(task, left, progress), 0
        for group, last in _ahead(groups) if task.only is None and len(task.files) <= 2 else groups:
            stored += self._store(task, group)
            if is_tar and not last:
                continue
            if is_tar:
                stored.sort(key=lambda item: names.natural_key(item.part.member))
            for index in range(len(task.files)) if task.aligned else {item.file for item in stored}:
                if task.files[index].has_changed(task.stamps[index], self.reader.options.storage_options):
                    raise OSError(f"{task.files[index].name} changed while it was read. Run again once it is complete.")
            memo = self._memo(stored, [name.partition("::")[2] for name in left] if last else [], last)
            self.cache.write_memo(task.key, number, memo)
            yield memo, {task.first + item.file for item in stored if item.piece in self._written}
            stored, number = [], number + 1

    def _encoder(self, side: int) -> Encoder:
        with self._setup:
            if side not in self._encoders:
                self._encoders[side] = Encoder(self.sides[side], self.workers, self._calls, self.stop)
        return self._encoders[side]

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

    def _store(self, task: Task, group: Group) -> list[Stored]:
        with self._setup:
            if self._groups is None:
                self._groups = self.cache.groups()
        homes = {part.key: self._groups.get(part.key, part.key) for _, part in group}
        present = self.cache.existing_pieces(set(homes.values()))
        metas = {name: piece.meta() for name in present if (piece := self.cache.open_piece(name))}
        if missing := {part.key: (index, part) for index, part in group if homes[part.key] not in metas}:
            name = next(iter(missing)) if len(missing) == 1 else GROUP + digest(*missing)
            buffers = self._tokenize(task, list(missing.values()))
            self.cache.describe(" to ".join(side.name for side in self.sides))
            self._written.add(name)
            metas[name] = self.cache.write_piece(name, buffers).meta()
            homes |= dict.fromkeys(missing, name)
        stored = []
        for index, part in group:
            meta, light = metas[homes[part.key]], part._replace(parse=_no_records)
            stored.append(Stored(index, light, homes[part.key], meta["engine"], *meta["parts"][part.key]))
        return stored

    def _tokenize(self, task: Task, group: Group) -> list[Any]:
        parsed = []
        for _, part in group:
            try:
                parsed.append(part.parse())
            except BadRecordError as error:
                raise error.moved(part.line) from None
        sizes = [len(records.lines) for records in parsed]
        firsts = [0, *itertools.accumulate(sizes)]
        lines = np.frombuffer(b"".join(records.lines for records in parsed), np.uintc)
        contexts = {at: context_of(part.before) for at, (_, part) in zip(firsts, group, strict=False) if part.before}
        sides = []
        for side in range(len(self.sides)):
            columns = [r.columns[side] if side < len(r.columns) else [""] * len(r.lines) for r in parsed]
            texts = columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(columns))
            texts = [self.prefix + text for text in texts] if self.prefix and not side else texts
            try:
                sides.append(self._encoder(side).encode(texts, contexts))
            except NoSafeCut as error:
                at, offset = error.args
                index, part = group[bisect.bisect_right(firsts, at) - 1]
                name = "::".join(filter(None, (task.files[index].name, part.member)))
                is_plain = self.reader.is_plain(name)
                line = part.line + int(lines[at]) + (texts[at].count("\n", 0, offset) if is_plain else 0)
                raise BadRecordError(name, line, slicing.NO_CUT, slicing.NO_CUT_REMEDY) from None
        # A text that gives no ids is as blank as one without characters. Sources alone have targets of no ids.
        kept, width = sides[0][1] > 0, len(sides)
        if width == 1:
            ids, counts = sides[0][0], sides[0][1][kept]
        else:
            kept &= (sides[1][1] > 0) | np.repeat([len(records.columns) == 1 for records in parsed], sizes)
            rows = np.flatnonzero(kept)
            ids, counts = engines.take(engines.join(sides), np.stack([rows, rows + len(kept)], 1).ravel())
        starts = np.concatenate([[0], np.cumsum(kept)])[firsts].tolist()
        parts = {}
        for (_, part), records, (start, stop) in zip(group, parsed, itertools.pairwise(starts), strict=True):
            blank = records.blank + (width - 1) * (len(records.lines) - (stop - start))
            parts[part.key] = [width * start, width * (stop - start), records.bad, records.first_bad, blank]
        meta = {"engine": self._encoder(0).engine.name, "parts": parts}
        eos = self.sides[0].tokenizer.eos_token_id
        return pieces.serialize(ids, counts, np.repeat(lines[kept], width), eos, meta)

    def _memo(self, stored: list[Stored], left: list[str], last: bool) -> Memo:
        spans: list[list[Any]] = []
        for item in stored:
            flags = [bool(item.part.before), item.part.open]
            if spans and spans[-1] == [item.piece, spans[-1][1], item.first, False, False] and not any(flags):
                spans[-1][2] += item.entries
            elif item.entries:
                spans.append([item.piece, item.first, item.first + item.entries, *flags])
        runs = []
        for name, same_piece in itertools.groupby(spans, lambda span: span[0]):
            piece = pieces.Piece(self.cache.piece_path(name))
            for _, first, stop, continued, is_open in same_piece:
                starts = piece.starts[first : stop + 1].astype(np.int64)
                tokens = piece.tokens[starts[0] : starts[-1]]
                eos = int(np.diff(np.searchsorted(piece.eos_entries, [first, stop]))[0])
                total = checksum(tokens, starts[continued:-1] - starts[0])
                runs.append(
                    list(Run(name, piece.size, first, stop - first, len(tokens), eos, total, continued, is_open))
                )
        return {
            "runs": runs,
            "parts": [[item.file, _text(item.part.member), item.part.line, item.entries] for item in stored],
            "bad": [[at, item.bad, *item.first_bad] for at, item in enumerate(stored) if item.first_bad],
            "blank": sum(item.blank for item in stored),
            "lines": sum(item.part.lines for item in stored),
            "engines": sorted({item.engine for item in stored}),
            "left_out": list(map(_text, left)),
            "last": last,
        }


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
