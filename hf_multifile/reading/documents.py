"""Reads the documents of files as strings, with no tokenizer and no cache."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

from hf_multifile.checks import strict
from hf_multifile.errors import BadRecordError, bad_file
from hf_multifile.options import Exclude, FormatName, OnBad, Reader, ReadOptions, SampleBy, describes, options_from
from hf_multifile.reading import slices
from hf_multifile.reading.files import File, member_name
from hf_multifile.reading.glob import CorpusFiles, DataFiles, list_files
from hf_multifile.reading.parts import Part, Parts
from hf_multifile.reading.reader import PartReader, RecordShape
from hf_multifile.reading.records import Note, NoteReporter, require_filter_columns
from hf_multifile.reading.remote import Stores


@describes(ReadOptions)
@strict
def read_documents(
    data_files: DataFiles,
    *,
    sample_by: SampleBy | None = None,
    text_column: str = "text",
    delimiter: str | None = None,
    file_format: FormatName | None = None,
    encoding: str = "utf-8",
    field: str | None = None,
    exclude: Exclude | None = None,
    filters: Any = None,
    text_template: str | None = None,
    on_bad_record: OnBad = "error",
    on_bad_file: OnBad = "error",
    storage_options: Mapping | str | None = None,
    reader: Reader | None = None,
    reader_version: Any = None,
) -> Iterator[str]:
    """Yield each document as a string, in order and in bounded memory, for example to train a tokenizer.

    A huge plain file comes in parts that end at line ends, and a tar's members come as they are stored.

    Args:
        data_files: as for `MultiFileDataset`.
    """
    sample_by = sample_by or "document"
    options = options_from(ReadOptions, locals())
    return _read_texts(list_files(data_files, None, options), PartReader(options, RecordShape([text_column])))


def _read_texts(listing: CorpusFiles, reader: PartReader) -> Iterator[str]:
    def read(file: File) -> Parts:
        return (found for _, found, _ in reader.read_files([file], stores, slices.LINE, threading.Event()))

    files, options, left_out = listing.files, reader.options, list(listing.left_out)
    stores = Stores(options.storage_options)
    reporter = NoteReporter(options, set())
    filter_columns: set[str] = set()
    kept = filtered = 0
    for file in files:
        # A skipped file gives no record at all, so it has to be checked to its end first.
        bad = dict(_find_bad_members(read(file), reporter)) if options.on_bad_file == "skip" else {}
        for member, cause in bad.items():
            message = f"Skipped the bad file {member_name(file.name, member)} ({cause})."
            reporter.warn(message, message)
        for found in () if "" in bad else read(file):
            name = member_name(file.name, found.member)
            if any(f"{found.member}::".startswith(f"{member}::") for member in bad):
                continue
            if isinstance(found, Note):
                left_out += [name] * (found.kind == "left out")
                continue
            records = found.parse()
            if records.first_bad:
                line, cause, remedy = records.first_bad
                if not records.bad:
                    raise bad_file(name, found.line + line, cause, remedy)
                reporter.bad_record(name, found.line + line, cause, remedy)
            filter_columns |= records.filter_columns
            kept, filtered = kept + len(records.lines), filtered + records.filtered
            for line, text in zip(records.lines, records.columns[0], strict=True):
                if not isinstance(text, str):
                    raise BadRecordError(name, found.line + line, "it holds ids, not text", "Give it to a dataset.")
                yield text
    reporter.warn_of_left_out(left_out)
    if kept or filtered:
        require_filter_columns(options.filters, filter_columns)
    if not kept:
        cause = f"filters left out all {filtered:,} records" if filtered else "they hold no text"
        reporter.warn("empty", f"The {len(files)} file(s), such as {files[0].name}, gave no document: {cause}.")


def _find_bad_members(parts: Parts, reporter: NoteReporter) -> Iterator[tuple[str, str]]:
    """Yield the name and the cause of each bad member of an archive. The name "" stands for the file itself."""
    for found in parts:
        if isinstance(found, Part):
            records = found.parse()
            cause = records.first_bad and records.first_bad[1]
            if cause and (not records.bad or reporter.makes_file_bad(cause)):
                yield found.member, cause
        elif found.kind == "bad file":
            yield found.member, found.cause
