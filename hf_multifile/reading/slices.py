"""Cuts a stream of text into parts, at places that independent readers agree on.

Part k runs from the first cut at or after byte k * PART_BYTES to the first at or after (k + 1) * PART_BYTES.
A reader that seeks straight to part k thus gets the same bytes as one that reads the whole stream.
"""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.errors import SKIP_REMEDY, BadRecordError

PART_BYTES = 8 << 20
MAX_RECORD_BYTES = 64 << 20
MAX_UNCUT = 2 << 20  # the most text without a safe cut; a tokenizer needs about 150 times that in memory
ENCODING_REMEDY = 'If the file has another encoding, pass encoding=, such as "cp1252" or "utf-16".'
NO_CUT = f"the text runs on for over {MAX_UNCUT >> 20} MiB with no place where it can be cut safely"
NO_CUT_REMEDY = 'Such a stretch is seldom language. Remove it, or break it into records (sample_by="line").'
TOO_LONG = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
TOO_LONG_REMEDY = (
    'Break it up, read plain text with sample_by="document", which has no limit, '
    "or pass field= if a .json file has its records under a key."
)
_LOOK_BACK = 512  # the bytes before an offset that a search for a cut sees
_LOOK_AHEAD = 4096  # the bytes after it that the search sees at first
_BLANK_LINE = re.compile(rb"\n(?=([ \t\r]{0,64}\n))")
_NOT_TEXT = re.compile("[\0-\b\x0e-\x1a\udc80-\udcff]")


class CutRule(NamedTuple):
    """Says where a text may be cut, and what to report if it runs on for `limit` bytes without such a place."""

    find: Callable[[bytes, int], int | None]  # returns the first cut at or after an offset
    find_last: Callable[[bytes], int] | None = None  # returns the last cut, or 0; needed to skip a long record
    limit: int = MAX_RECORD_BYTES
    cause: str = TOO_LONG
    remedy: str = TOO_LONG_REMEDY
    second_choice: "CutRule | None" = None  # applies where `find` has no cut within the limit


LINE = CutRule(lambda data, at: data.find(b"\n", at - 1) + 1 or None, lambda data: data.rfind(b"\n") + 1)
PARAGRAPH = CutRule(
    lambda data, at: next((match.end(1) for match in _BLANK_LINE.finditer(data) if match.end(1) >= at), None),
    lambda data: max((match.end(1) for match in _BLANK_LINE.finditer(data)), default=0),
)


class RawPart(NamedTuple):
    data: bytes
    before: bytes = b""  # the last bytes before the part
    has_more: bool = False  # whether it ends at a cut, and not at the end of the stream
    line: int = 0  # the line ends that were read before it
    lines: int = 0  # the line ends in it
    too_long: bool = False  # whether it ends in a record over the limit, which `data` lacks


def raw_parts(
    stream: Any, name: str, cuts: CutRule, *, by_line: bool, only: int | None = None, skip_long: bool = False
) -> Iterator[RawPart]:
    """Yield every part of a UTF-8 stream without its BOM, or part `only` of a seekable one. There is at least one.

    A record over the limit raises BadRecordError, unless `skip_long` is set.
    """
    start, line = (only or 0) * PART_BYTES, 0
    buffer = _Buffer(stream, max(start - _LOOK_BACK, 0))
    if start:
        stream.seek(buffer.origin)
        buffer.fill(start + PART_BYTES + _LOOK_AHEAD)  # in one read, since each further one copies the buffer
        found = buffer.find_cut(start, cuts, cuts.limit if cuts.second_choice else PART_BYTES + _LOOK_BACK)
        if found is None or not found[1] or found[0] >= start + PART_BYTES:  # an earlier part runs through this one
            yield RawPart(b"")
            return
        start = found[0]
    elif len(data := buffer.get(0, min(PART_BYTES, 1 << 16))) < PART_BYTES and buffer.ended:  # most files are small
        require_text(data, name, by_line)
        yield RawPart(data.removeprefix(codecs.BOM_UTF8), lines=data.count(b"\n"))
        return
    while True:
        goal = (start // PART_BYTES + 1) * PART_BYTES
        before = buffer.get(start - _LOOK_BACK, start)
        found = buffer.find_cut(goal, cuts, cuts.limit)
        data = buffer.get(start, found[0] if found else goal)
        lines = count_lines(data)
        if not start:
            require_text(data, name, by_line)
        if found:
            stop, has_more = found
        elif skip_long and cuts.find_last:
            stop, has_more, skipped = buffer.skip_to_cut(goal, cuts)
            data, lines = data[: cuts.find_last(data)], lines + skipped
        else:
            remedy = f"{cuts.remedy} {SKIP_REMEDY}" if cuts.find_last else cuts.remedy
            raise BadRecordError(name, line + lines + 1, cuts.cause, remedy)
        buffer.forget(stop - _LOOK_BACK)
        yield RawPart(data if start else data.removeprefix(codecs.BOM_UTF8), before, has_more, line, lines, not found)
        if not has_more or only is not None:
            return
        start, line = stop, line + lines


def safe_cuts(find_cut: Callable[[str, int], int | None], second_choice: CutRule | None = None) -> CutRule:
    """Return the rule for cutting inside a document, given a function that finds a cut in decoded text."""

    def find(data: bytes, at: int) -> int | None:
        while at < len(data) and data[at] & 0xC0 == 0x80:  # inside a character
            at += 1
        left, right = data[:at].decode(errors="surrogateescape"), data[at:].decode(errors="surrogateescape")
        cut = find_cut(left + right, len(left))
        return None if cut is None else at + len(right[: cut - len(left)].encode(errors="surrogateescape"))

    return CutRule(find, None, MAX_UNCUT, NO_CUT, NO_CUT_REMEDY, second_choice)


def text_blocks(stream: Any, name: str) -> Iterator[str]:
    """Yield the text of a UTF-8 stream in blocks of whole lines."""
    parts = raw_parts(stream, name, LINE._replace(find_last=None), by_line=True)
    return (decode(part.data) for part in parts if part.data)


def lines_of(stream: Any, name: str) -> Iterator[str]:
    """Yield the lines of a UTF-8 stream, without their ends and BOMs."""
    blocks = (text.removeprefix("\ufeff").replace("\n\ufeff", "\n") for text in text_blocks(stream, name))
    return itertools.chain.from_iterable(text.removesuffix("\n").split("\n") for text in blocks)


def without_boms(data: bytes) -> bytes:
    """Remove the BOMs at the starts of lines, which `cat` leaves when it joins files."""
    return data.replace(b"\n" + codecs.BOM_UTF8, b"\n").removeprefix(codecs.BOM_UTF8) if b"\xef" in data else data


def decode(data: bytes, errors: str = "surrogateescape") -> str:
    """Decode UTF-8 and turn CRLF into LF. Undecodable bytes become lone surrogates, which no record may hold."""
    return (data.replace(b"\r\n", b"\n") if b"\r" in data else data).decode(errors=errors)


def require_text(head: bytes, name: str, by_line: bool) -> None:
    """Raise if a file's first bytes show that it is binary or UTF-16, or with `by_line` that its lines end in CR."""
    if (at := head.find(b"\0", 0, 8192)) >= 0:
        # A stray NUL is text. UTF-16 and binary files have many control characters, or are not UTF-8.
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample := head[:8192])
        if len(_NOT_TEXT.findall(text)) > max(len(sample) // 200, 1) or len(sample) <= 2:
            cause = "the file holds NUL bytes, so it is binary or UTF-16"
            remedy = f"Leave it out of the pattern. {ENCODING_REMEDY}"
            raise BadRecordError(name, head.count(b"\n", 0, at) + 1, cause, remedy)
    if by_line and head.find(b"\n", 0, -1) < 0 and b"\r" in head.rstrip():
        raise BadRecordError(name, 1, "its lines end in CR alone", "Convert the line ends to LF or CRLF.")


@dataclass
class _Buffer:
    """Holds the bytes of a stream from the offset `origin` on, and reads more of them when they are needed."""

    stream: Any
    origin: int
    data: bytes = b""
    ended: bool = False

    def fill(self, stop: int) -> None:
        missing = stop - self.origin - len(self.data)
        if missing > 0 and not self.ended:
            more = self.stream.read(missing)
            self.ended = len(more) < missing
            self.data += more

    def get(self, start: int, stop: int) -> bytes:
        self.fill(stop)
        return self.data[max(start - self.origin, 0) : stop - self.origin]

    def forget(self, stop: int) -> None:
        if stop > self.origin:
            self.data, self.origin = self.data[stop - self.origin :], stop

    def find_cut(self, offset: int, cuts: CutRule, limit: int) -> tuple[int, bool] | None:
        """Return (the first cut from `offset` on, True), (the stream's end, False), or None if `limit` has neither."""
        back, ahead = min(_LOOK_BACK, offset), _LOOK_AHEAD
        while True:
            data = self.get(offset - back, offset + ahead)
            if len(data) > back and (found := cuts.find(data, back)) is not None:
                return offset - back + found, True
            if len(data) < back + ahead:
                return self.origin + len(self.data), False
            if ahead >= limit:
                return self.find_cut(offset, cuts.second_choice, limit) if cuts.second_choice else None
            ahead = min(ahead * 4, limit)

    def skip_to_cut(self, offset: int, cuts: CutRule) -> tuple[int, bool, int]:
        """Do `find_cut` with no limit and in bounded memory, and also return the number of line ends on the way."""
        lines = 0
        while (found := self.find_cut(offset, cuts, 1 << 20)) is None:
            lines += count_lines(self.get(offset, offset + (1 << 20)))
            offset += 1 << 20
            self.forget(offset - _LOOK_BACK)
        return *found, lines + count_lines(self.get(offset, found[0]))


def count_lines(data: bytes) -> int:
    """Count the line ends, five times as fast as bytes.count does."""
    if len(data) < 4096:
        return data.count(b"\n")
    array, step = np.frombuffer(data, np.uint8), 1 << 20
    return sum(int(np.count_nonzero(array[at : at + step] == 10)) for at in range(0, len(array), step))
