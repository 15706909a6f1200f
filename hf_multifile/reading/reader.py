"""Reads the parts of a file: opens it, unpacks its codec and archive, and hands it to its format."""

import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from hf_multifile.checks import require
from hf_multifile.errors import BadFileError, BadRecordError, bad_file, damaged, fault_behind, printable
from hf_multifile.filters import parse_template
from hf_multifile.options import ReadOptions
from hf_multifile.reading import compression, csv, files, json, own, pairing, parquet, records, slices, text
from hf_multifile.reading.files import ARCHIVES, File, format_and_codec, member_name
from hf_multifile.reading.parts import OpenedFile, Part, Parts, as_utf8, gather_into_parts
from hf_multifile.reading.records import ColumnSet, Note, TemplateColumnSet
from hf_multifile.reading.remote import Stores, open_each, open_file

FORMATS: dict[str, Callable[[OpenedFile], Parts]] = {
    "text": text.document_parts,
    "jsonl": json.jsonl_parts,
    "json": json.json_parts,
    "csv": csv.csv_parts,
    "tsv": csv.tsv_parts,
    "parquet": parquet.parquet_parts,
    "arrow": parquet.arrow_parts,
}
_MEMBER_DAMAGE = (*compression.DAMAGE, zipfile.BadZipFile, UnicodeDecodeError)
_DAMAGE = (*_MEMBER_DAMAGE, tarfile.TarError)  # if a member breaks off, the whole tar is damaged
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_EXTENSION_BY_START = {  # of files whose extension hides that they are no text
    b"\x1f\x8b\x08": ".gz",
    b"\xfd7zXZ\0": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"\x04\x22\x4d\x18": ".lz4",
    b"BZh91AY&SY": ".bz2",
    b"PK\x03\x04": ".zip",
    b"PAR1\x15": ".parquet",
}
_MAX_ARCHIVE_DEPTH = 2


class RecordShape(NamedTuple):
    """Says which texts of a record are tokenized."""

    columns: Sequence[Any] | None  # None: the files have no header, and the texts go by position
    is_pair: bool = False


class PartReader:
    """Reads records of one shape from files of any format."""

    def __init__(self, options: ReadOptions, shape: RecordShape) -> None:
        self.options = options
        self.shape = _with_template_and_filters(shape, options)
        self._exclusion = files.Exclusion(options.exclude)
        self._reader_key = options.reader and own.key_of_reader(options.reader, options.reader_version)

    def read_files(
        self,
        to_read: Sequence[File],
        stores: Stores,
        cuts: slices.CutRule,
        halt: threading.Event,
        only: int | None = None,
        aligned: bool = False,
    ) -> Iterator[tuple[int, Part | Note, int]]:
        """Open the files in turn, and yield each part or note with its file's index and the bytes read so far.

        Bytes are counted only while a single file is read whole. `only` selects one part or row group of a file.
        With `aligned`, the files are one of inputs and one of targets. Setting `halt` cancels the reading.
        """
        first = to_read[0]
        if first.dataset is not None:
            require(self.shape.columns, "columns", "given for pairs from a datasets.Dataset", None)
            parts = parquet.dataset_parts(first.dataset, first.name, self.shape.columns or ())
            yield from ((0, found, 0) for found in parts)
        elif aligned:
            with open_file(first, stores, halt) as inputs, open_file(to_read[1], stores, halt) as targets:
                yield from ((0, found, 0) for found in self._read_aligned(to_read, (inputs, targets), halt))
        else:
            in_order = only is None and self._stored_format(first) != "parquet"  # of which only some columns are read
            for index, raw in enumerate(open_each(to_read, stores, halt, in_order)):
                with raw:
                    for found in self.read(to_read[index], raw, cuts, halt, only):
                        is_counted = len(to_read) == 1 and only is None and not raw.closed
                        yield index, found, raw.tell() if is_counted else 0

    def settings(self) -> tuple:
        """Return all that decides which parts a file's bytes give. It stands in the keys of memos."""
        options = self.options
        reading = (options.sample_by, options.delimiter, options.file_format, options.encoding, self._reader_key)
        return (*reading, self.shape.columns, self.shape.is_pair, slices.PART_BYTES, options.field, options.exclude)

    def can_seek(self, file: File) -> bool:
        """Tell whether each part of this file can be read from its byte offset, without the parts before it."""
        return self._stored_format(file) in ("text", "jsonl") and self.options.encoding == "utf-8" and file.has_ranges

    def has_independent_parts(self, file: File) -> bool:
        """Tell whether the file has parts of whole documents that can be read alone: lines, or row groups."""
        kind = self._stored_format(file)
        if kind == "parquet":
            return file.has_ranges
        return self.can_seek(file) and (kind != "text" or self.options.sample_by == "line")

    def count_row_groups(self, file: File) -> int:
        """Return the number of row groups of a Parquet file, or 0 if it is damaged."""
        with open_file(file, Stores(self.options.storage_options), threading.Event(), in_order=False) as raw:
            try:
                return parquet.count_row_groups(raw)
            except _DAMAGE as error:
                if fault_behind(error):
                    raise
                return 0

    def read(
        self, file: File, raw: BinaryIO, cuts: slices.CutRule, halt: threading.Event, only: int | None = None
    ) -> Parts:
        """Yield the parts and notes of one open file, or of the wanted members if it is an archive."""

        def read_member(member: str, opener: Callable[[], BinaryIO], pattern: str | None, in_tar: bool) -> Parts:
            name = member_name(file.name, member)
            stream, archive = self._decompress(opener(), name, halt) if only is None else (opener(), None)
            if archive is None:
                opened = OpenedFile(stream, name, self.shape.columns or (), self.options, cuts, only, stream is raw)
                for found in self._read_format(opened):
                    if in_tar and isinstance(found, Part):
                        found = found._replace(in_tar=True)
                    yield found._replace(member=member) if member else found
                return
            if member.count("::") >= _MAX_ARCHIVE_DEPTH:
                raise BadFileError(name, "lies too deep in other archives", "Unpack the outer ones.")
            for inner, open_inner in self._members(stream, archive, name, pattern):
                inner = f"{member}::{inner}" if member else inner
                if open_inner is None:
                    yield Note("left out", inner)
                else:
                    parts = read_member(inner, open_inner, None, in_tar or archive == "tar")
                    yield from self._handle_bad_file(parts, file, inner)

        return self._handle_bad_file(read_member("", lambda: raw, file.members, False), file, "")

    def _read_aligned(self, pair: Sequence[File], raws: Sequence[BinaryIO], halt: threading.Event) -> Parts:
        """Yield the parts of an open file of inputs and its file of targets. Members of archives go by name."""
        left_out: list[Note] = []

        def lines(opener: Callable[[], BinaryIO], name: str) -> Iterator[str]:
            yield from slices.lines_of(as_utf8(self._decompress(opener(), name, halt)[0], self.options.encoding), name)

        def members(file: File, raw: BinaryIO) -> Iterator[tuple[str, Iterator[str]]]:
            stream, archive = self._decompress(raw, file.name, halt)
            if archive is None:
                yield "", _name_damage(slices.lines_of(as_utf8(stream, self.options.encoding), file.name), file.name)
                return
            for member, opener in self._members(stream, archive, file.name, file.members, aligned=True):
                if opener is None:
                    left_out.append(Note("left out", member))
                else:
                    name = member_name(file.name, member)
                    yield member, _name_damage(lines(opener, name), name)

        def read_pairs() -> Parts:
            inputs, targets = (
                list(_name_damage(members(*each), each[0].name)) for each in zip(pair, raws, strict=True)
            )
            if len(inputs) != len(targets):
                cause = f"and {pair[1].label} must hold equally many files, but do not"
                raise BadFileError(pair[0].label, cause, "Give each source one target.")
            listed = [member for member, _ in inputs], [member for member, _ in targets]
            if (order := pairing.order_by_name(*listed)) is None:
                cause = f"and {pair[1].label} {pairing.cannot_pair(*listed)}"
                raise BadFileError(pair[0].label, cause, 'Name the members one by one, as "archive::member".')
            for (member, own_inputs), (other, own_targets) in zip(inputs, (targets[at] for at in order), strict=True):
                names = member_name(pair[0].name, member), member_name(pair[1].name, other)
                for found in gather_into_parts(text.aligned_pairs(own_inputs, own_targets, *names), names):
                    yield found._replace(member=member)
            yield from left_out

        return self._handle_bad_file(read_pairs(), pair[0], "")

    def _handle_bad_file(self, parts: Parts, file: File, member: str) -> Parts:
        """Pass the parts on. If the file or member turns out bad, raise or yield a note, as `on_bad_file` says."""
        name = member_name(file.name, member)
        try:
            yield from _name_damage(parts, name, _MEMBER_DAMAGE if member else _DAMAGE)
        except (BadFileError, BadRecordError) as error:
            is_about_the_archive = member and not error.file.startswith(name)
            if fault_behind(error) or is_about_the_archive:
                raise
            line, cause = getattr(error, "line", 0), error.cause
            if self.options.on_bad_file == "error":
                raise error if member else bad_file(error.file, line, cause, error.remedy) from error.__cause__
            if error.file != name:
                line, cause = 0, f"cannot be used: {error.file}{f', line {line}:' if line else ''} {cause}"
            yield Note("bad file", member, cause, error.remedy, line)

    def _decompress(self, stream: Any, name: str, halt: threading.Event) -> tuple[BinaryIO, str | None]:
        """Return the decompressed stream, and "tar" or "zip" if it is an archive."""
        kind, codec = format_and_codec(name)
        head = stream.peek(512)[:512]
        if head.startswith(_LFS_POINTER) and b"\noid " in head and len(head) < 512:
            raise BadFileError(name, "is a Git LFS pointer, not the data", "Fetch the file with `git lfs pull`.")
        if not (codec or self.options.reader) and head.startswith(tuple(_EXTENSION_BY_START)):
            right = next(extension for start, extension in _EXTENSION_BY_START.items() if head.startswith(start))
            if right[1:] not in (kind, self.options.file_format):
                raise BadFileError(name, f"is a {right} file, which its name does not say", f"Add {right} to its name.")
        if codec and not (kind == "parquet" and head.startswith(b"PAR1")):  # a.parquet.gzip may name its inner codec
            if not head:
                raise damaged(name, EOFError("it is empty, which a compressed file never is"))
            stream = compression.decompress(stream, codec, name, halt)
            if kind is None:
                head = stream.read(512)
                stream.seek(0)
        if kind is None and not self.options.reader and compression.is_tar(head):
            kind = "tar"
        return stream, kind if kind in ARCHIVES else None

    def _members(
        self, stream: BinaryIO, archive: str, name: str, pattern: str | None, aligned: bool = False
    ) -> Iterator[tuple[str, Callable[[], BinaryIO] | None]]:
        """Yield each wanted member with its opener. Without a pattern, members that are not data come with None."""
        members = compression.zip_members(stream) if archive == "zip" else compression.tar_members(stream, sort=aligned)
        taken, others = dict[str, int](), dict[str, int]()  # the members' sizes
        for member, size, opener in members:
            if files.is_hidden(member, pattern or "") or self._exclusion.covers(member):
                continue
            any_extension = aligned or self.options.any_extension
            is_taken = (
                files.is_data(member, any_extension) if pattern is None else files.member_matches(member, pattern)
            )
            (taken if is_taken else others)[member] = size
            if is_taken or pattern is None:
                yield member, opener if is_taken else None
        label = member_name(name, pattern or "")
        if not taken:
            raise BadFileError(
                label, f"matches no data among {list(others)[:10]}", f'Name members as "{name}::pattern".'
            )
        cause = files.why_not_together(list(taken), pattern or "")
        if cause := cause or files.why_passed_over(sum(taken.values()), {} if pattern else others, f"{name}::"):
            raise ValueError(printable(f"{label} {cause}"))

    def _stored_format(self, file: File) -> str | None:
        """Return the format of the file's stored bytes, or None if a codec, an archive or `reader=` is in between."""
        kind, codec = format_and_codec(file.name)
        return None if codec or kind in ARCHIVES or self.options.reader else self.format_of(file.name)

    def format_of(self, name: str) -> str:
        """Return the format in which a file or member of this name is read."""
        kind = self.options.file_format or format_and_codec(name)[0]
        is_tsv_without_header = kind == "tsv" and not self.shape.columns
        return "text" if kind is None or kind in ARCHIVES or is_tsv_without_header else kind

    def _read_format(self, file: OpenedFile) -> Parts:
        options, kind = self.options, self.format_of(file.name)
        if options.reader:
            columns = file.columns or records.PAIR_COLUMNS
            return gather_into_parts(own.call_reader(options.reader, file, columns), columns)
        if kind == "text" and file.columns and isinstance(file.columns[0], ColumnSet):
            if not file.stream.peek(1):
                return gather_into_parts(iter(()), file.columns)
            has_options = options.filters or options.text_template is not None
            lack = "has no columns for filters or text_template" if has_options else "holds no conversations"
            remedy = 'Leave it out of the pattern, or name its format, as in file_format="jsonl".'
            raise BadFileError(file.name, f"is plain text, which {lack}", remedy)
        if kind == "text" and self.shape.is_pair:
            return text.pair_parts(file)
        if not file.columns:
            remedy = 'Say which hold the pair, such as columns=("en", "de") or columns=(0, 1).'
            raise ValueError(f"{printable(file.name)} has named columns. {remedy}")
        return FORMATS[kind](file)


def _with_template_and_filters(shape: RecordShape, options: ReadOptions) -> RecordShape:
    if options.text_template is None and not options.filters:
        return shape
    require(shape.columns, "columns", "given for pairs with filters or text_template", None)
    assert shape.columns
    column_set = shape.columns[0]
    if options.text_template is not None:
        is_document = not shape.is_pair and not isinstance(column_set, ColumnSet)
        require(is_document, "text_template", "left out for pairs and conversations", options.text_template)
        template = tuple(parse_template(options.text_template))
        names = {name: name for _, name in template if name}
        column_set = TemplateColumnSet(names, (tuple(names),), template=template)
    elif not isinstance(column_set, ColumnSet):
        names = {str(at): name for at, name in enumerate(shape.columns)}
        column_set = ColumnSet(names, (tuple(names),))
    if options.filters:
        column_set = column_set.with_filters(options.filters)
    return shape._replace(columns=[column_set, *shape.columns[1:]])


def _name_damage(items: Iterator[Any], name: str, kinds: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[Any]:
    """Pass the items on. Turn a library's error into a BadFileError, or into the disk or network fault behind it."""
    try:
        yield from items
        return
    except kinds as error:
        if (fault := fault_behind(error)) is None:
            if isinstance(error, BadFileError):
                raise
            raise damaged(name, error) from error
    if isinstance(fault, OSError) and fault.errno and not fault.filename:
        fault.filename = name
    raise fault
