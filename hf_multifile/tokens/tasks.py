"""Dividing a corpus into tasks, in the same way in every process."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import orjson
import xxhash

from hf_multifile.reading import names, slicing
from hf_multifile.reading.files import File, Stamp
from hf_multifile.reading.parts import PartReader, digest

_MIN_WEIGHT = 2048  # opening a file costs about as much as tokenizing this many bytes


class Task(NamedTuple):
    """One part of a big plain file, one file that has to be read from its start, or a group of small files."""

    key: str
    first: int  # the index of its first file in the corpus
    files: Sequence[File]
    stamps: Sequence[Stamp]
    size: int
    only: int | None = None
    aligned: bool = False  # `files` are a source file and its target file


def plan(files: list[File], targets: list[File] | None, reader: PartReader) -> Iterator[Task]:
    settings, part_bytes = reader.settings(), slicing.PART_BYTES
    stamps = [file.stamp() for file in files]

    def task(first: int, members: Sequence[File], marks: Sequence[Stamp], size: int, only: int | None = None) -> Task:
        # A link's own name decides its format, so the name counts beside the path.
        places = "\0".join([f"{file.path}\0{file.name.rpartition(os.sep)[2]}\0{file.members}" for file in members])
        key = digest(settings, only, targets is None, data=os.fsencode(places) + orjson.dumps(marks))
        return Task(key, first, members, marks, size, only, targets is not None)

    if targets is not None:
        for index, pair in enumerate(zip(files, targets, strict=True)):
            yield task(index, pair, (stamps[index], pair[1].stamp()), stamps[index][0])
        return
    first = total = 0
    for index, (file, stamp) in enumerate(zip(files, stamps, strict=True)):
        size, stop = stamp[0], index + 1
        alone = size > part_bytes // 2 or names.format_and_codec(file.name)[0] in names.ARCHIVES
        if alone and first < index:
            yield task(first, files[first:index], stamps[first:index], total)
        if alone:
            starts = range(0, size, part_bytes) if size > part_bytes and reader.can_seek(file) else ()
            for only, start in enumerate(starts):
                yield task(index, [file], [stamp], min(part_bytes, size - start), only)
            if not starts:
                yield task(index, [file], [stamp], size)
            first, total = stop, 0
            continue
        total += size
        # A file's own path and size decide whether it ends a group, so an added file leaves the other memos valid.
        draw = xxhash.xxh32_intdigest(file.path.encode(errors="replace")) % part_bytes
        if draw < size + _MIN_WEIGHT or total > 2 * part_bytes or stop == len(files):
            yield task(first, files[first:stop], stamps[first:stop], total)
            first, total = stop, 0
