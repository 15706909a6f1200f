"""Lists and downloads files on the Hugging Face Hub. A repository is read at the one commit that was listed.

HfFileSystem asks the API about a file whenever it opens one, which runs into the Hub's rate limit. Here only the
listing calls the API. HfApi's own requests have no timeout, and in older versions no retries, so these are ours.
"""

import contextlib
import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from fsspec.utils import glob_translate
from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from hf_multifile.reading.files import File, Matches, Stamp, is_hidden
from hf_multifile.reading.http import TRANSIENT

_TIMEOUT = 60  # seconds without a byte
_EXHAUSTED_LIMIT = re.compile(r"\br=0;\s*t=(\d+)")  # in the RateLimit header: no request is left for t seconds
_PREFIXES = {"model": "", "dataset": "datasets/", "space": "spaces/"}
_URL = re.compile(
    r"(?P<root>hf://(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/[^/]+|[^/]+))?)/?(?P<path>.*)"
)


class HubStore:
    parallel_downloads = 8

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.api = HfApi(options.get("endpoint"), options.get("token"))
        self._commits: dict[str, str] = {}
        self._folders: dict[tuple[str, str, bool], dict[str, Stamp]] = {}

    def takes(self, url: str) -> bool:
        return bool(_URL.fullmatch(url))

    def match(self, url: str) -> Matches:
        place = _URL.fullmatch(url)
        assert place
        repo, kind, pattern = place["repo"], place["kind"] or "model", place["path"].rstrip("/")
        commit = self._commit(repo, kind, unquote(place["revision"] or "main"))
        list_folder = partial(self._list_folder, repo, kind, commit)
        found: dict[str, Stamp] = {}
        is_folder = False
        if "*" not in pattern:
            siblings = list_folder(pattern.rpartition("/")[0], False) if pattern else {}
            is_folder = pattern not in siblings
            found = list_folder(pattern, True) if is_folder else {pattern: siblings[pattern]}
        if not found:
            folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
            below = list_folder(folder, "**" in pattern or "/" in pattern[len(folder) + 1 :])
            for spelling in (pattern.replace("[", "[[]"), pattern):  # brackets may be part of a name
                matcher = re.compile(glob_translate(spelling))
                found = found or {path: stamp for path, stamp in below.items() if matcher.match(path)}
            is_folder = False
        files = []
        for path, stamp in found.items():
            if not is_hidden(path, pattern):
                name = f"{place['root']}/{path}"
                pinned = f"{self.api.endpoint}/{_PREFIXES[kind]}{repo}/resolve/{commit}/{quote(path)}"
                files.append(File(name, name, listed=stamp, pinned=pinned))
        return Matches(files, is_folder)

    def stamp(self, file: File) -> Stamp:
        return file.stamp()  # a commit never changes

    def download(self, file: File, start: int, stop: int | None, sink: BinaryIO, halt: threading.Event) -> None:
        if not file.pinned:  # it comes from a listing that the cache kept
            raise OSError("HF_HUB_OFFLINE is set, and the cache lacks its tokens for this tokenizer and these options")
        headers = {"Accept-Encoding": "identity"}  # a server that compresses may ignore the range
        reply = self._get(file.pinned, headers | ({} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}))
        sink.write(reply.content if reply.status_code == 206 else reply.content[start:stop])

    def _get(self, url: str, headers: dict[str, str], rounds: int = 4, pause: int = 1) -> Any:
        """Send a request, in rounds of three tries. Older versions of huggingface_hub do not read the rate limit."""
        retries: dict[str, Any] = {"max_retries": 2, "base_wait_time": pause, "retry_on_status_codes": TRANSIENT}
        retries["retry_on_exceptions"] = Exception  # the class for a download that is cut off depends on the version
        all_headers = build_hf_headers(token=self.api.token) | headers
        try:
            reply = http_backoff("GET", url, headers=all_headers, timeout=_TIMEOUT, **retries)
        except Exception as error:
            if rounds == 1:
                raise
            refusal = getattr(getattr(error, "response", None), "headers", {})
            limit = _EXHAUSTED_LIMIT.search(refusal.get("RateLimit", ""))
            return self._get(url, headers, rounds - 1, int(limit[1]) + 1 if limit else min(4 * pause, 8))
        hf_raise_for_status(reply)
        return reply

    def _commit(self, repo: str, kind: str, revision: str) -> str:
        """Return the commit of a revision."""
        url = f"{self.api.endpoint}/api/{kind}s/{repo}/revision/{quote(revision, safe='')}?expand=sha"
        if url not in self._commits:
            try:
                self._commits[url] = self._get(url, {}).json()["sha"]
            except (RepositoryNotFoundError, RevisionNotFoundError) as error:
                hint = 'If it is private, log in, or pass storage_options={"token": ...}'
                raise FileNotFoundError(f"the repository or its revision {revision!r} was not found. {hint}") from error
            except Exception as error:
                raise OSError(f"{error}. Without a network, HF_HUB_OFFLINE=1 serves what was prepared") from error
        return self._commits[url]

    def _list_folder(self, repo: str, kind: str, commit: str, folder: str, recursive: bool) -> dict[str, Stamp]:
        """Return the stamp of each file in a folder, by its path. A folder that does not exist has no files."""
        key = (f"{kind}/{repo}/{commit}", folder, recursive)
        if key not in self._folders:
            tree = f"{self.api.endpoint}/api/{kind}s/{repo}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
            url, entries = f"{tree}?recursive={recursive}&expand=False", []
            with contextlib.suppress(EntryNotFoundError):
                while url:
                    page = self._get(url, {})
                    entries += page.json()
                    url = page.links.get("next", {}).get("url")
            self._folders[key] = {
                each["path"]: (each["size"], each["oid"]) for each in entries if each["type"] == "file"
            }
        return self._folders[key]
