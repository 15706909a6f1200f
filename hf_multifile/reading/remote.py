"""Lists and downloads remote files, and opens any file, local or remote, as a buffered stream that can seek."""

import ftplib
import io
import itertools
import os
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, BinaryIO, Protocol, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import fsspec

from hf_multifile.compat import overriding
from hf_multifile.errors import printable
from hf_multifile.process import DaemonThreads
from hf_multifile.reading import slices
from hf_multifile.reading.files import File, Matches, Stamp, cannot_list, is_hidden, is_url, public, without_secrets

T = TypeVar("T")
_CONTENT_TAGS = ("ETag", "etag", "blob_id", "generation")
_TIME_TAGS = ("mtime", "LastModified", "last_modified", "Last-Modified", "created", "modify")
_CHUNK = 16 << 20
_WEB = ("http", "https")
_HUB_OPTIONS = ("token", "endpoint")


def open_file(file: File, stores: "Stores", halt: threading.Event, in_order: bool = True) -> BinaryIO:
    """Open a file. A big remote one is downloaded as it is read: a part ahead if `in_order`, else hardly ahead."""
    if file.listed is None:
        return open(file.path, "rb")
    size = file.listed[0]
    if size > slices.PART_BYTES and file.has_ranges:
        ahead = slices.PART_BYTES if in_order else slices.PART_BYTES // 512 + 1
        return io.BufferedReader(_RangeReader(file, stores, halt), ahead)
    copy: Any = io.BytesIO() if 0 < size <= slices.PART_BYTES else tempfile.TemporaryFile()  # noqa: SIM115
    stores.download(file, 0, None, copy, halt)
    copy.seek(0)
    return io.BufferedReader(copy) if isinstance(copy, io.BytesIO) else copy


def open_each(files: Sequence[File], stores: "Stores", halt: threading.Event, in_order: bool) -> Iterator[BinaryIO]:
    """Open the files of one task in turn. Small remote files are downloaded in parallel."""
    width = min(stores.of(file.path).parallel_downloads if file.listed and file.listed[0] else 1 for file in files)
    if width == 1 or len(files) == 1:
        yield from (open_file(file, stores, halt, in_order) for file in files)
        return
    pool, ahead = DaemonThreads(width), deque[Future]()  # Ctrl-C must not wait for a download that is stalled
    for file in files:
        ahead.append(pool.submit(open_file, file, stores, halt, in_order))
        if len(ahead) > 2 * width:
            yield ahead.popleft().result()
    yield from (future.result() for future in ahead)


class Store(Protocol):
    """Lists and downloads the files of one kind of URL. It is thread-safe, and retries what is worth retrying."""

    parallel_downloads: int

    def match(self, url: str) -> Matches:
        """List a file, a folder or a pattern. Raise rather than return only some of the matches."""

    def stamp(self, file: File) -> Stamp:
        """Return the file's stamp as it is now, which is the size alone if the store cannot tell more."""

    def download(self, file: File, start: int, stop: int | None, sink: BinaryIO, halt: threading.Event) -> None: ...


class Stores:
    """Hands each URL to its store. A failure becomes a ConnectionError that holds no secret of the URL."""

    def __init__(self, storage_options: Any) -> None:
        given = dict(storage_options or {})
        protocols = {*fsspec.available_protocols(), *fsspec.registry} if given else ()
        self._by_protocol = {key: given[key] for key in given if key in protocols and isinstance(given[key], Mapping)}
        self._shared = {key: given[key] for key in given if key not in self._by_protocol}
        token = self._shared.get("token")  # S3 and GCS have an option of this name too
        self._has_hub_token = isinstance(token, bool) or str(token).startswith("hf_")

    def options_for(self, url: str) -> dict[str, Any]:
        """Return the options under a URL's protocol, over those of the other options that may be meant for it."""
        protocol, *chained = (link.partition("://")[0] for link in url.split("::"))
        lacks_hub_options = protocol in _WEB or (self._has_hub_token and protocol != "hf")
        options = {key: value for key, value in self._shared.items() if not (lacks_hub_options and key in _HUB_OPTIONS)}
        options.update(self._by_protocol.get(protocol, {}))
        inner = {each: dict(self._by_protocol.get(each, {})) for each in chained if each in (*self._by_protocol, *_WEB)}
        for link in url.split("::"):
            if (each := link.partition("://")[0]) in _WEB:
                _set_proxy(options if each == protocol else inner[each], link)
        return options | inner

    def require_one_owner_of_token(self, patterns: Iterable[str]) -> None:
        """Raise if a token that stands under no protocol would go both to the Hub and to another store."""
        urls = filter(is_url, patterns) if self._shared.get("token") and not self._has_hub_token else ()
        protocols = {url.partition("://")[0] for url in urls}.difference(_WEB)
        takers = {each for each in protocols if "token" not in self._by_protocol.get(each, {})}
        if "hf" in takers and len(takers) > 1:
            remedy = 'Put it under its protocol, as in {"hf": {"token": ...}}.'
            raise ValueError(f"The token in storage_options could be for any of {sorted(takers)}. {remedy}")

    @cached_property
    def _own_stores(self) -> list[Any]:
        """Import our stores when the first URL needs them. That takes half a second, which local files can save."""
        from hf_multifile.reading import http, hub

        return [hub.HubStore(self.options_for("hf://")), http.HttpStore(self.options_for)]

    def of(self, url: str) -> Store:
        return next((store for store in self._own_stores if store.takes(url)), _FsspecStore(self.options_for(url)))

    def match(self, url: str, is_excluded: Callable[[str], bool] = lambda folder: False) -> Matches:
        kept = (ImportError, FileNotFoundError, ValueError)
        found = _call_store(url, "cannot be listed", lambda: self.of(url).match(url), kept)
        for folder in itertools.filterfalse(is_excluded, found.denied):
            raise PermissionError(cannot_list(folder))
        for at, file in enumerate(found.files):
            if len(file.stamp()) == 1:  # the store cannot tell when the file changes, so every run has to read it
                found.files[at] = file._replace(listed=(*file.stamp(), uuid.uuid4().hex))
        return found

    def download(self, file: File, start: int, stop: int | None, sink: BinaryIO, halt: threading.Event) -> None:
        """Fill an empty sink with the file's bytes from `start` to `stop`, or to its end.

        A server may send only the start of a range. Raise if none of a range came, or not all of a whole file.
        """

        def fill() -> None:
            self.of(file.path).download(file, start, stop, sink, halt)
            end, size = start + sink.tell(), file.stamp()[0]
            if end < size and (stop is None or end == start):
                raise EOFError(f"the download ended at byte {end:,} of {size:,}")

        _call_store(file.path, "cannot be read to its end", fill)

    def has_changed(self, file: File, stamp: Stamp) -> bool:
        if file.listed is None or file.dataset is not None:
            return file.stamp() != stamp
        now = _call_store(file.path, "cannot be checked", lambda: self.of(file.path).stamp(file))
        return now != stamp[: len(now)]


def _set_proxy(options: dict[str, Any], url: str) -> None:
    """Let aiohttp use the proxy and the netrc file of the environment.

    It takes both or neither, and refuses a netrc entry beside the user's own login, and a proxy without a scheme.
    """
    client = options.get("client_kwargs", {})
    has_login = any(name.lower() == "authorization" for each in (options, client) for name in each.get("headers") or ())
    options["client_kwargs"] = {"trust_env": not has_login, **client}
    proxy = "" if "trust_env" in client else getproxies().get(url.partition("://")[0], "")
    if proxy and (has_login or "://" not in proxy) and not proxy_bypass(urlsplit(url).hostname or ""):
        options.setdefault("proxy", proxy if "://" in proxy else f"http://{proxy}")


def _call_store(url: str, failure_text: str, call: Callable[[], T], kept: tuple[type[Exception], ...] = ()) -> T:
    """Return `call()`, or raise its error without the URL's secrets: as one of `kept`, or else as a ConnectionError."""
    try:
        return call()
    except CancelledError:
        raise
    except Exception as error:  # each store's client has error classes of its own
        kind = next((kind for kind in kept if isinstance(error, kind)), ConnectionError)
        remedy = " Check the address and storage_options=, or run again: the finished pieces are kept."
        cause = without_secrets(" ".join(str(error).split()) or type(error).__name__).rstrip(".")
        failure = kind(printable(f"{public(url)} {failure_text}: {cause}.{remedy if kind is ConnectionError else ''}"))
        if public(url) == url:
            raise failure from error
    raise failure  # raised out here, it is not chained to the original error, which may show the whole URL


class _FsspecStore:
    """Serves any other store that fsspec has, such as S3, GCS, Azure and FTP. Their clients retry by themselves."""

    parallel_downloads = 1

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def match(self, url: str) -> Matches:
        filesystem, pattern = fsspec.core.url_to_fs(url, **self.options)
        filesystem.invalidate_cache()
        denied: list[str] = []
        with overriding(filesystem, {"ls": partial(_strict_ls, filesystem, filesystem.ls, denied)}):
            found, is_folder = self._find(filesystem, pattern)
        files = []
        for path, info in found.items():
            if info["type"] != "directory" and not path.endswith("/") and not is_hidden(path, pattern):
                stamp = _stamp_from(info if any(map(info.get, _CONTENT_TAGS)) else filesystem.info(path))
                address = _url_of(filesystem, url, pattern, path)
                files.append(File(public(address), address, listed=stamp))
        return Matches(files, is_folder, [path for path in denied if _may_hold_matches(path, pattern, is_folder)])

    def _find(self, filesystem: Any, pattern: str) -> tuple[dict[str, Any], bool]:
        """Return what a file's name, a folder's or a pattern matches, and whether it is a folder's."""
        is_file = filesystem.isfile(pattern)
        is_folder = not is_file and filesystem.isdir(pattern)
        if is_file:
            found = {pattern: filesystem.info(pattern)}
        elif is_folder:
            found = filesystem.find(pattern, detail=True)
        else:  # brackets may be part of a name, so they are tried as text first
            found = filesystem.glob(pattern.replace("[", "[[]"), detail=True) if "[" in pattern else {}
            found = found or filesystem.glob(pattern, detail=True)
        return found, is_folder

    def stamp(self, file: File) -> Stamp:
        filesystem, path = fsspec.core.url_to_fs(file.path, **self.options)
        filesystem.invalidate_cache()
        return _stamp_from(filesystem.info(path))

    def download(self, file: File, start: int, stop: int | None, sink: BinaryIO, halt: threading.Event) -> None:
        filesystem, path = fsspec.core.url_to_fs(file.path, **self.options)
        with filesystem.open(path, "rb", cache_type="none") as stream:  # s3fs would read 50 MiB ahead
            if start:
                stream.seek(start)
            while data := stream.read(_CHUNK if stop is None else stop - start - sink.tell()):
                if halt.is_set():
                    raise CancelledError
                sink.write(data)


def _strict_ls(filesystem: Any, ls: Callable[..., Any], denied: list[str], path: str, *args: Any, **kwargs: Any) -> Any:
    """List a folder, and note it if that is denied. fsspec would pass over it, or on FTP take it for empty."""
    try:
        if not (found := ls(path, *args, **kwargs)) and hasattr(filesystem, "ftp"):
            filesystem.ftp.dir(path, lambda line: None)
    except (PermissionError, ftplib.Error):
        denied.append(path)
        return []
    return found


def _may_hold_matches(folder: str, pattern: str, is_folder: bool) -> bool:
    """Tell whether a pattern leads into a folder. fsspec also lists others."""
    names, steps = folder.rstrip("/").split("/"), [*pattern.rstrip("/").split("/"), *["**"] * is_folder]
    before = list(itertools.takewhile("**".__ne__, steps))
    is_in_reach = len(before) < len(steps) or len(names) < len(steps)
    return is_in_reach and all(map(fnmatchcase, names, before)) and not is_hidden(folder, pattern)


def _stamp_from(info: dict[str, Any]) -> Stamp:
    tags = [str(info[key]) for key in _CONTENT_TAGS + _TIME_TAGS if info.get(key)]
    return (info.get("size") or 0, *tags[:1])


def _url_of(filesystem: Any, url: str, pattern: str, path: str) -> str:
    """Return the URL of a path that `url` matched. fsspec's own way loses the host of ftp://host/path."""
    if "::" in url or urlsplit(url).netloc in filesystem.unstrip_protocol(pattern):
        return filesystem.unstrip_protocol(path)
    url, pattern = url.rstrip("/"), pattern.rstrip("/")
    shared = len(os.path.commonprefix([url[::-1], pattern[::-1]]))
    return url[: len(url) - shared] + path[len(pattern) - shared :]


class _RangeReader(io.RawIOBase):
    """Reads a remote file by downloading one range for each read."""

    def __init__(self, file: File, stores: Stores, halt: threading.Event) -> None:
        self.file, self.stores, self.halt = file, stores, halt
        self.position, self.size = 0, file.stamp()[0]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.size)[whence], 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self.size - self.position), 0)
        if size:
            sink = io.BytesIO()
            self.stores.download(self.file, self.position, self.position + size, sink, self.halt)
            size = sink.tell()
            buffer[:size] = sink.getbuffer()
            self.position += size
        return size

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(max(self.size - self.position, 0)) or b"", b""))
