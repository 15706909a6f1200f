"""The members of tar and zip archives. All of them come, or an error does."""

import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hf_multifile.reading import names

Members = Iterator[tuple[str, Callable[[], Any]]]  # each one's name, and a function that opens it
_ZIP_ENTRY = b"PK\x01\x02"


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:265]


def zip_members(stream: Any) -> Members:
    """In natural order."""
    try:
        archive = zipfile.ZipFile(stream)
    except NotImplementedError as error:
        raise OSError(str(error)) from error
    members = sorted(archive.infolist(), key=lambda member: names.natural_key(member.filename))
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
            yield member.filename, partial(_open_in_zip, archive, member)


def _open_in_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    try:
        return archive.open(member)
    except (RuntimeError, ValueError) as error:  # a password, a method that zipfile lacks, or a damaged offset
        raise OSError(str(error)) from error


def tar_members(stream: Any, ordered: bool) -> Members:
    """In one pass, in stored order; or in natural order."""
    found = _stored_members(stream)
    for archive, member in sorted(found, key=lambda pair: names.natural_key(pair[1].name)) if ordered else found:
        if member.isfile() or member.islnk() or member.issym():
            yield member.name.removeprefix("./"), partial(_open_in_tar, archive, member)


def _stored_members(stream: Any) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """tarfile stops at the first block of zeros. Whatever follows has to be zeros, or another archive."""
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
    """tarfile takes a missing or broken header for the archive's end. Only the end marker may be."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(f"the archive breaks off: {error}") from error
