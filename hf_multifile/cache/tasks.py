"""Divides a corpus into tasks, in the same way in every process, so that ranks can share them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson
import xxhash

from hf_multifile.reading import slices
from hf_multifile.reading.files import ARCHIVES, File, Stamp, format_and_codec
from hf_multifile.reading.reader import PartReader
from hf_multifile.utils import digest

_MIN_WEIGHT = 2048  # opening a file costs about as much as tokenizing this many bytes
_COMPRESSION = 3  # about what gzip achieves on text
_NAMED_FILES = 10
_VERSION = 4  # raise it when a correction changes what some file gives, and let `migrate` adopt the other memos


class Task(NamedTuple):
    """Names what one job reads: a part of a big plain file, a file that is read from its start, or some small files."""

    key: str
    first: int  # the index of its first file in the corpus
    files: Sequence[File]
    stamps: Sequence[Stamp]
    size: int
    only: int | None = None  # the number of the part or row group, if the task is not the whole file
    aligned: bool = False  # whether `files` are a file of inputs and the file of their targets

    @property
    def text_size(self) -> int:
        """Guess the bytes of text in the task from its first file. The guess decides only who does the work."""
        return text_size(self.files[0], self.size)

    @property
    def label(self) -> str:
        """Name the task's files for a message."""
        if len(self.files) > _NAMED_FILES:
            return f"the {len(self.files):,} files from {self.files[0].name} to {self.files[-1].name}"
        return ", ".join(file.name for file in self.files)


class StampedFiles:
    """Holds the files of a corpus with their stamps at one moment. These decide its tasks and the keys of its memos."""

    def __init__(self, files: list[File], targets: list[File] | None, reader: PartReader) -> None:
        self.files, self.targets, self.reader = files, targets, reader
        self._settings = (*reader.settings(), _VERSION)
        self.stamps = [file.stamp() for file in files + (targets or [])]
        self.key = self._key(files + (targets or []), self.stamps, "corpus")

    def tasks(self) -> Iterator[Task]:
        if self.targets is None:
            yield from self._divide()
            return
        for index, pair in enumerate(zip(self.files, self.targets, strict=True)):
            stamps = self.stamps[index :: len(self.files)]
            yield Task(self._key(pair, stamps, None), index, pair, stamps, stamps[0][0], aligned=True)

    def task(self, first: int, stop: int, only: int | None = None) -> Task:
        """Return the task of the files from `first` to `stop`, or of part or row group `only` of one file."""
        files, stamps = self.files[first:stop], self.stamps[first:stop]
        return Task(self._key(files, stamps, only), first, files, stamps, sum(stamp[0] for stamp in stamps), only)

    def _key(self, files: Sequence[File], stamps: Sequence[Stamp], part: int | str | None) -> str:
        return key_of(self._settings, files, stamps, part, self.targets is None)

    def _divide(self) -> Iterator[Task]:
        """Yield a task for each big file or each of its parts, and one for each group of small files between them."""
        part_bytes = slices.PART_BYTES
        first = total = 0
        for index, (file, stamp) in enumerate(zip(self.files, self.stamps, strict=True)):
            size, stop = stamp[0], index + 1
            if size > part_bytes // 2 or format_and_codec(file.name)[0] in ARCHIVES:
                if first < index:
                    yield self.task(first, index)
                if size > part_bytes and self.reader.can_seek(file):
                    for only, start in enumerate(range(0, size, part_bytes)):
                        yield self.task(index, stop, only)._replace(size=min(part_bytes, size - start))
                else:
                    yield self.task(index, stop)
                first, total = stop, 0
                continue
            total += size
            # A file's own path and size decide whether it ends a group, so an added file leaves other memos valid.
            draw = xxhash.xxh32_intdigest(file.path.encode(errors="replace")) % part_bytes
            if draw < size + _MIN_WEIGHT or total > 2 * part_bytes or stop == len(self.files):
                yield self.task(first, stop)
                first, total = stop, 0


def key_of(settings: tuple, files: Sequence[File], stamps: Sequence[Stamp], part: Any, has_no_targets: bool) -> str:
    # A link's own name decides its format, so the name counts beside the path.
    places = "\0".join([f"{file.path}\0{file.name.rpartition('/')[2]}\0{file.members}" for file in files])
    return digest(settings, part, has_no_targets, data=os.fsencode(places) + orjson.dumps(stamps))


def text_size(file: File, size: int) -> int:
    """Guess the bytes of text that `size` stored bytes of this file hold."""
    kind, codec = format_and_codec(file.name)
    return size * _COMPRESSION if codec or kind in ("parquet", "zip") else size
