"""Unpacks compressed files and tar and zip archives. It gives all of their content, or raises.

The standard library often stops early in silence: bz2, lzma and zstd take a damaged later stream for trailing rubbish,
and tarfile and zipfile take some damage for the end of the archive.
"""

import bz2
import io
import lzma
import sys
import tarfile
import threading
import types
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
from isal import igzip, isal_zlib

from hf_multifile.errors import damaged
from hf_multifile.reading.files import natural_key

# The zstandard package returns part of a truncated file in silence, whereas these two raise.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ISAL_ERROR: Any = isal_zlib.error  # its type stub calls it an instance
DAMAGE = (OSError, EOFError, zlib.error, _ISAL_ERROR, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)
_CHUNK = 256 << 10
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
_ZIP_ENTRY = b"PK\x01\x02"
Members = Iterator[tuple[str, int, Callable[[], Any]]]  # each member's name and size, and a function that opens it


def decompress(raw: BinaryIO, codec: str, name: str, halt: threading.Event) -> BinaryIO:
    return io.BufferedReader(_Decompressed(raw, codec, name, halt))


def _streams(new_decompressor: Callable[[], Any], raw: BinaryIO, padded: bool = False) -> Iterator[bytes]:
    """Decompress all concatenated streams of a file. Zeros may follow the last one, or with `padded` any one."""
    data = raw.read(_CHUNK)
    while data:
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or raw.read(_CHUNK)):
                raise EOFError("it breaks off inside a compressed stream")
            yield decompressor.decompress(data, _CHUNK)
            data = b""
        data, gap = decompressor.unused_data or raw.read(_CHUNK), False
        while data.startswith(b"\0"):
            data, gap = data.lstrip(b"\0") or raw.read(_CHUNK), True
            yield b""  # lets the caller check `halt` during a long run of zeros
        if data and gap and not padded:
            raise EOFError("zeros stand where a compressed stream should start")


def _gzip(raw: BinaryIO) -> Iterator[bytes]:
    """Decompress with ISA-L, which is three times as fast as zlib and refuses the same damaged files."""
    return iter(partial(igzip.IGzipFile(fileobj=raw, mode="rb").read, _CHUNK), b"")


def _lz4(raw: BinaryIO) -> Iterator[bytes]:
    unclosable = types.SimpleNamespace(read=raw.read, closed=False, close=lambda: None)  # pyarrow would close the file
    return iter(partial(pa.CompressedInputStream(pa.PythonFile(unclosable, "r"), "lz4").read, _CHUNK), b"")


_CODECS: dict[str, Callable[[BinaryIO], Iterator[bytes]]] = {
    "gz": _gzip,
    "bz2": partial(_streams, bz2.BZ2Decompressor),
    "xz": partial(_streams, lzma.LZMADecompressor, padded=True),
    "zst": partial(_streams, partial(zstd.ZstdDecompressor, options=_LONG_WINDOW)),
    "lz4": _lz4,
}


class _Decompressed(io.RawIOBase):
    """Reads a compressed file. Seeking forwards decompresses what lies between, and seeking backwards starts again."""

    def __init__(self, raw: BinaryIO, codec: str, name: str, halt: threading.Event) -> None:
        self.raw, self.codec, self.name, self.halt = raw, codec, name, halt
        self.failure: Exception | None = None
        self._start()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._take(_CHUNK):
            pass
        goal = offset if whence == io.SEEK_SET else self.position + offset
        if goal < self.position:
            self.raw.seek(0)
            self._start()
        while self.position < goal and self._take(goal - self.position):
            pass
        return self.position

    def _start(self) -> None:
        self.chunks = _CODECS[self.codec](self.raw)
        self.pending, self.position = memoryview(b""), 0

    def _take(self, size: int) -> memoryview:
        while not self.pending and (chunk := self._next_chunk()) is not None:
            self.pending = memoryview(chunk)
        data, self.pending = self.pending[:size], self.pending[size:]
        self.position += len(data)
        return data

    def _next_chunk(self) -> bytes | None:
        if self.halt.is_set():
            raise CancelledError
        if self.failure is None:  # after a failure, a decompressor would report a clean end
            try:
                return next(self.chunks, None)
            except DAMAGE as error:
                self.failure = error
        raise damaged(self.name, self.failure) from self.failure


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:265]


def zip_members(stream: Any) -> Members:
    """Yield the files of a zip archive in natural order."""
    try:
        archive = zipfile.ZipFile(stream)
    except NotImplementedError as error:
        raise OSError(str(error)) from error
    members = sorted(archive.infolist(), key=lambda member: natural_key(member.filename))
    for member in members:  # zipfile does not count the entries, so a damaged length can swallow the later ones
        swallows = _ZIP_ENTRY in member.comment + member.extra or _ZIP_ENTRY.decode() in member.orig_filename
        if swallows or not member.filename or (member.is_dir() and member.file_size):
            raise EOFError("its list of members is damaged")
    if not members or min(member.header_offset for member in members):
        stream.seek(0)
        if stream.read(4) == b"PK\x03\x04":
            raise EOFError("its list of members misses the first ones, as when two zip files are joined")
    for member in members:
        if not member.is_dir():
            yield member.filename, member.file_size, partial(_open_in_zip, archive, member)


def _open_in_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    try:
        return archive.open(member)
    except (RuntimeError, ValueError) as error:  # a password, a method that zipfile lacks, or a damaged offset
        raise OSError(str(error)) from error


def tar_members(stream: Any, sort: bool) -> Members:
    """Yield the files of a tar in stored order, which reads it only once, or with `sort` in natural order."""
    found = _stored_members(stream)
    for archive, member in sorted(found, key=lambda pair: natural_key(pair[1].name)) if sort else found:
        if member.isfile() or member.islnk() or member.issym():
            yield member.name.removeprefix("./"), member.size, partial(_open_in_tar, archive, member)


def _stored_members(stream: Any) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield the members of all concatenated tars in a stream. tarfile alone stops at the first block of zeros."""
    while True:
        archive = tarfile.TarFile(fileobj=stream, mode="r", tarinfo=_StrictMember)
        yield from ((archive, member) for member in archive)
        stream.seek(archive.offset + tarfile.BLOCKSIZE)
        while (ahead := stream.peek(1)).startswith(b"\0"):
            stream.read(len(ahead) - len(ahead.lstrip(b"\0")))
        if not ahead:
            return


def _open_in_tar(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Any:
    try:
        return archive.extractfile(member) or io.BufferedReader(io.BytesIO())  # a link to a folder has no content
    except (KeyError, RecursionError) as error:
        raise OSError(f"it links to {member.linkname}, which the archive lacks") from error


class _StrictMember(tarfile.TarInfo):
    """Raises for a missing or broken header, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(f"the archive breaks off: {error}") from error
