"""Opens what earlier releases stored in the cache. Nothing else in the package knows of them.

Their memos have other keys. Those that are still right are copied to today's keys, and the files of all others are read
once more. Pieces are found by their content either way, so what is right is not tokenized again.
"""

import contextlib
import datetime
import itertools
import re
from pathlib import Path

from huggingface_hub import constants as hub_constants

from hf_multifile.cache.folder import Cache, pieces_in
from hf_multifile.cache.format import Memo, Piece
from hf_multifile.cache.tasks import StampedFiles, Task, key_of
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.reading import files
from hf_multifile.reading.parts import Part
from hf_multifile.reading.reader import PartReader
from hf_multifile.reading.records import ColumnSet, keeps_digits
from hf_multifile.tokens import encoder
from hf_multifile.utils import digest

_REFUSED_IDS = re.compile(r'".*" is list \[.*, not text')


def adopt_memos(cache: Cache, stamped: StampedFiles, task: Task) -> None:
    """Give a task the memos that 0.3.0 stored for it, unless a correction may change them."""
    reader = stamped.reader
    old_key = key_of(_settings_in_0_3(reader, task), task.files, task.stamps, task.only, not task.aligned)
    if (memos := cache.read_task(old_key)) and not cache.read_task(task.key) and _are_right(memos, reader, task):
        for number, memo in enumerate(memos):
            cache.write(memo, task.key, number)


def rekeyed(part: Part, builder: PieceBuilder) -> Part:
    """Give a part a new key if 0.1.0 may have cut it inside a token, so that its piece of that time is not found."""
    is_short = part.size + len(builder.prefix or "") < encoder.SEGMENT_CHARS
    is_chat = builder.entries_a_record > len(builder.specs)
    if is_short or is_chat or not any(each.checks_vocabulary for each in builder.encoders):
        return part
    records = part.parse()
    texts = ((each, text) for column, each in enumerate(builder.encoders) for text in builder.texts([records], column))
    key = (
        digest(part.key, "recut")
        if any(isinstance(text, str) and each.has_usual_cut_in_a_token(text) for each, text in texts)
        else part.key
    )
    return part._replace(key=key, parse=lambda: records)


def has_refused_ids(piece: Piece) -> bool:
    """Tell whether a piece is from a release that took a list of ids for a bad record."""
    return any(part.first_bad and _REFUSED_IDS.fullmatch(part.first_bad[1]) for part in piece.meta().parts.values())


def remove_unigram_pieces(folder: Path, builder: PieceBuilder) -> None:
    """Empty a Unigram tokenizer's folder that no release since 0.3.0 has marked. Some ids in it may be wrong."""
    marker = folder / "checked"
    if not any(spec.is_unigram for spec in builder.specs) or marker.exists():
        return
    try:
        for path in [*folder.glob("memos/*"), *pieces_in(folder)]:
            if not marker.exists():  # another rank may have finished first, and made these files again
                path.unlink(missing_ok=True)
    except OSError as error:
        cause = f"The token cache at {folder} may hold wrong ids of an earlier release, and cannot be changed"
        raise OSError(f"{cause}. Run once with the right to write to it, or pass token_cache_dir=.") from error
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _are_right(memos: list[Memo], reader: PartReader, task: Task) -> bool:
    notes = {note.kind for memo in memos for note in memo.notes}
    members = list(dict.fromkeys(origin.member for memo in memos for origin in memo.origins if origin.member))
    names, options = members or [file.name for file in task.files], reader.options
    formats, is_remote = set(map(reader.format_of, names)), task.files[0].listed is not None
    if any(_REFUSED_IDS.fullmatch(bad.cause) for memo in memos for bad in memo.bad):
        return False
    if "doubt" in notes or (members and (task.aligned or files.why_not_together(members, ""))):
        return False
    if is_remote and hub_constants.HF_HUB_OFFLINE:  # nothing could be read again
        return True
    if options.reader or "left out" in notes or any(".warc" in name.lower() for name in names):
        return False
    if (options.field and formats & {"json", "jsonl"}) or (
        formats & {"parquet", "arrow"} and _may_have_compared_json(memos, reader)
    ):
        return False
    # A BOM inside a file, or a title or a header that was taken for a record, is too rare to download all again.
    is_by_line = reader.shape.is_pair or options.sample_by != "document"
    return is_remote or not (formats & {"csv", "tsv"} or ("text" in formats and is_by_line))


def _may_have_compared_json(memos: list[Memo], reader: PartReader) -> bool:
    """0.2.0 compared a column of JSON with its quotes, and its memos have the keys of 0.3.0's.

    No such value equals a text. So if a record has passed conditions that all ask for equal text, they were right.
    """
    groups = reader.options.filters or []
    operators = {each.operator for each in itertools.chain(*groups) if any(isinstance(v, str) for v in each.values)}
    is_proven = len(groups) == 1 and operators <= {"==", "in"} and any(memo.runs for memo in memos)
    return bool(operators) and not is_proven


def _settings_in_0_3(reader: PartReader, task: Task) -> tuple:
    options, shape, corrected = reader.options, reader.shape, set[str]()
    if keeps_digits(shape.columns or ()):
        corrected |= {"jsonl", "json"} | ({"parquet", "arrow"} if options.text_template else set())
    column_set = next(iter(shape.columns or ()), None)
    for each in itertools.chain(*column_set.filters or ()) if isinstance(column_set, ColumnSet) else ():
        has_dates = any(isinstance(value, datetime.date) for value in each.values)
        corrected |= {"parquet", "arrow"} if has_dates or each != each.for_float32() or "." in each.column else set()
    formats = {reader.format_of(file.name) for file in task.files}
    is_corrected = bool(corrected and (options.reader or formats & {"text", *corrected}))
    settings = reader.settings()
    reader_key = settings[4] and settings[4][:2]
    later = [options.field] * (options.field is not None) + [options.exclude] * bool(options.exclude)
    return *settings[:4], reader_key, *settings[5:8], *later, *["corrected"] * is_corrected
