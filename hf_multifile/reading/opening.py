"""From a file to streams of bytes: remote stores, codecs and archives. A stream is whole or it raises."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow

from hf_multifile.reading import names
from hf_multifile.reading.files import File, remote

# The zstandard package returns part of a truncated file in silence; this module raises.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[str, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": zstd.open}
DAMAGE = (
    *(OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(tarfile.TarError, zipfile.BadZipFile, pyarrow.ArrowException),
)


class _Download(io.RawIOBase):
    """A remote file whose early end is an error, never a shorter file."""

    def __init__(self, stream: Any, size: int) -> None:
        self.stream, self.size = stream, size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.stream.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.stream.read(len(buffer))
        except Exception as error:  # each store's client has error classes of its own
            raise OSError(f"the download failed: {error!r}") from error
        if not data and self.tell() < self.size:
            raise OSError(f"the download ended at byte {self.tell():,} of {self.size:,}")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self.stream.close()
        super().close()


class _StrictMember(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the archive's end. Only the end marker may be."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(f"the archive breaks off: {error}") from error


def open_file(file: File, storage_options: Any) -> BinaryIO:
    if file.listed is None:
        return open(file.path, "rb")
    filesystem, path = remote(file.path, storage_options)
    return io.BufferedReader(_Download(filesystem.open(path, "rb"), file.listed[0]))


def _decompressed(stream: Any, name: str) -> BinaryIO:
    codec = names.format_and_codec(name)[1]
    return _OPENERS[codec](stream, "rb") if codec else stream


def streams(
    file: File, raw: BinaryIO, *, any_extension: bool, left: list[str], ordered: bool = False
) -> Iterator[tuple[str, BinaryIO]]:
    """(member, decompressed bytes) for each wanted member of an archive, or ("", bytes) for another file.

    A tar is read in one pass, in stored order, unless `ordered`. Members that a bare archive leaves out go to `left`.
    """
    kind, stream = names.format_and_codec(file.name)[0], _decompressed(raw, file.name)
    if kind not in names.ARCHIVES:
        yield "", stream
        return
    seen, taken = [], 0
    for member, opener in _zip(stream) if kind == "zip" else _tar(stream, ordered):
        if names.is_hidden(member, file.members or ""):
            continue
        seen.append(member)
        if file.members is None and not names.is_data(member, any_extension):
            left.append(f"{file.name}::{member}")
        elif file.members is None or names.member_matches(member, file.members):
            taken += 1
            yield member, _decompressed(opener(), member)
    if not taken:
        raise ValueError(f'{file.label} matches no data among {seen[:10]}. Name members as "{file.name}::pattern".')


def _zip(stream: BinaryIO) -> Iterator[tuple[str, Callable[..., Any]]]:
    def extract(member: zipfile.ZipInfo) -> Any:
        try:
            return archive.open(member)
        except RuntimeError as error:  # a password, or a method that zipfile lacks
            raise OSError(str(error)) from error

    with zipfile.ZipFile(stream) as archive:
        for member in sorted(archive.infolist(), key=lambda member: names.natural_key(member.filename)):
            if not member.is_dir():
                yield member.filename, lambda member=member: extract(member)


def _tar(stream: BinaryIO, ordered: bool) -> Iterator[tuple[str, Callable[..., Any]]]:
    def extract(member: tarfile.TarInfo) -> Any:
        try:
            return archive.extractfile(member) or io.BytesIO()  # a link to a folder has no content
        except KeyError as error:
            raise OSError(f"{member.name} links to {member.linkname}, outside the archive") from error

    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictMember) as archive:
        for member in sorted(archive, key=lambda member: names.natural_key(member.name)) if ordered else archive:
            if member.isfile() or member.islnk() or member.issym():
                yield member.name.removeprefix("./"), lambda member=member: extract(member)
    while stream.read(1 << 20):  # a codec checks its checksum only at its end
        pass
