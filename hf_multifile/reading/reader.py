"""From a file to its parts: the codec and archive, the file format and the record shape, put together."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from hf_multifile.options import ReadOptions
from hf_multifile.reading import names, opening, slicing
from hf_multifile.reading.files import File
from hf_multifile.reading.formats import FORMATS, aligned, custom
from hf_multifile.reading.parts import Input, Part
from hf_multifile.reading.shapes import RecordShape


@dataclass
class PartReader:
    """Reads records of one shape from files of any format."""

    options: ReadOptions
    shape: RecordShape

    def settings(self) -> tuple:
        """Everything but the bytes that decides which parts a file gives. It stands in the keys of memos."""
        options = self.options
        reader = options.reader and (getattr(options.reader, "__qualname__", ""), options.reader_version)
        reading = (options.sample_by, options.delimiter, options.file_format, options.encoding)
        return (*reading, reader, self.shape.columns, self.shape.is_pair, slicing.PART_BYTES)

    def can_seek(self, file: File) -> bool:
        """Whether the parts of this file can be read independently of each other."""
        kind, codec = names.format_and_codec(file.name)
        as_stored = not codec and kind not in names.ARCHIVES and self.options.encoding == "utf-8"
        return as_stored and not self.options.reader and FORMATS[self._format(file.name)].can_seek

    def read(
        self, file: File, raw: BinaryIO, cuts: slicing.Boundary, left: list[str], only: int | None = None
    ) -> Iterator[Part]:
        """The parts of a file, or part `only` of one that `can_seek`. Every member gives at least one."""
        with _naming_damage(file.name):
            for member, stream in opening.streams(file, raw, any_extension=self.options.any_extension, left=left):
                name, columns = file.member_name(member), self.shape.columns or ()
                is_plain = not self.options.reader and self._format(name) == "text"
                for part in self._parts(Input(stream, name, columns, self.options, cuts, only, stream is raw)):
                    yield part._replace(name=name, member=member, is_plain=is_plain)

    def read_aligned(self, files: Sequence[File], raws: Sequence[BinaryIO], left: list[str]) -> Iterator[Part]:
        """The parts of a source file and the target file whose lines go with its lines."""

        def lines(stream: BinaryIO, name: str) -> Iterator[str]:
            with _naming_damage(name):
                yield from slicing.lines_of(slicing.as_utf8(stream, self.options.encoding), name)

        def members(file: File, raw: BinaryIO) -> Iterator[tuple[str, Iterator[str]]]:
            with _naming_damage(file.name):
                for member, stream in opening.streams(file, raw, any_extension=True, left=left, ordered=True):
                    yield member, lines(stream, file.member_name(member))

        for source, target in itertools.zip_longest(*map(members, files, raws)):
            if source is None or target is None:
                raise ValueError(f"{files[0].label} and {files[1].label} must hold equally many files, but do not.")
            sides = files[0].member_name(source[0]), files[1].member_name(target[0])
            for part in aligned.parts(source[1], target[1], *sides):
                yield part._replace(name=sides[0], member=source[0])

    def _format(self, name: str) -> str:
        kind = self.options.file_format or names.format_and_codec(name)[0]
        headless = kind == "tsv" and not self.shape.columns
        return "text" if kind is None or kind in names.ARCHIVES or headless else kind

    def _parts(self, source: Input) -> Iterator[Part]:
        if self.options.reader:
            return custom.parts(source)
        read = FORMATS[self._format(source.name)].parts
        if read is None:
            return self.shape.plain(source)
        if not source.columns:
            raise ValueError(f'{source.name} has named columns. Say which hold the pair, such as columns=("en", "de").')
        return read(source)


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except opening.DAMAGE as error:
        raise OSError(f"{name} cannot be read to its end ({error}). Fetch it again, or leave it out.") from error
