"""Turns patterns into an ordered list of files, local or remote, without opening a data file.

It walks the disk itself, because the standard glob passes over a folder that it cannot list in silence.
"""

import errno
import fnmatch
import itertools
import logging
import os
import posixpath
import re
import stat
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import datasets
import orjson
from huggingface_hub import constants as hub_constants

from hf_multifile.checks import require
from hf_multifile.errors import BadFileError, printable
from hf_multifile.options import Patterns, ReadOptions
from hf_multifile.reading import files
from hf_multifile.reading.files import File, Matches, cannot_list, is_url, natural_key, public
from hf_multifile.reading.pairing import pair_files
from hf_multifile.reading.remote import Stores, open_file
from hf_multifile.utils import digest

logger = logging.getLogger(__name__)
_WILDCARD = re.compile(r"[*?[]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_AT_A_COMMIT = re.compile(r"@[0-9a-f]{40}(/|$)")
DataFiles: TypeAlias = datasets.Dataset | Patterns


class CorpusFiles(NamedTuple):
    """Holds the files that a dataset's patterns match."""

    files: list[File]
    targets: list[File] | None  # for line-aligned pairs, the file of targets for each of `files`
    left_out: list[str]
    hub_listings: Mapping[Path, bytes] = {}  # what to write where once the tokens are cached, for offline runs


def list_files(
    data_files: DataFiles, target_files: Patterns | None, options: ReadOptions, cache_root: Path | None = None
) -> CorpusFiles:
    """List the files that the patterns match. Offline, the Hub's come from the listings under `cache_root`."""
    if isinstance(data_files, datasets.Dataset):
        require(target_files is None, "target_files", "left out for a datasets.Dataset; use columns=", target_files)
        kind = data_files.format["type"]
        require(kind != "custom", "data_files", "a Dataset without a transform; apply that with map()", data_files)
        # Its fingerprint may miss a change, so it is read on every run, and its pieces are found by their content.
        stamp = (data_files.data.nbytes, uuid.uuid4().hex)
        return CorpusFiles([File("Dataset", "Dataset", listed=stamp, has_ranges=False, dataset=data_files)], None, [])
    finder = _Finder(options, cache_root)
    by_pattern = finder.find(data_files)
    found = list(itertools.chain.from_iterable(by_pattern))
    targets = None if target_files is None else pair_files(by_pattern, finder.find(target_files))
    taken = {file.name for file in found + (targets or [])} if finder.left_out else ()
    left_out = sorted(set(finder.left_out).difference(taken), key=natural_key)
    return CorpusFiles(found, targets, left_out, finder.hub_listings)


class _Finder:
    """Matches patterns, and collects in `left_out` the files and folders that it passes over."""

    def __init__(self, options: ReadOptions, cache_root: Path | None) -> None:
        self.options, self.cache_root = options, cache_root
        self.stores = Stores(options.storage_options)
        self.exclusion = files.Exclusion(options.exclude)
        self.left_out: list[str] = []
        self.hub_listings: dict[Path, bytes] = {}

    def find(self, patterns: Patterns) -> list[list[File]]:
        """Return, for each pattern, the files that no earlier one matches, in natural order."""
        found: dict[Any, File] = {}
        counts = [0]
        patterns = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
        self.stores.require_one_owner_of_token(map(files.as_pattern, patterns))
        for given in patterns:
            pattern, members = _split_members(files.as_pattern(given))
            wanted, others = self._list_hub(pattern) if pattern.startswith("hf://") else self._list(pattern)
            unwanted = [file.name for file in others]
            self.left_out += unwanted
            if not wanted:
                hint = f" It holds no known data extension, only {unwanted[:3]}; a glob takes any." if unwanted else ""
                hint += f" Note exclude={self.options.exclude}." if self.options.exclude else ""
                raise FileNotFoundError(f"No file matches {public(os.fspath(given))!r} (from {os.getcwd()}).{hint}")
            wanted.sort(key=lambda file: natural_key(file.name))
            _refuse_doubtful(public(pattern), wanted, others)
            for file in wanted:
                found.setdefault((_identity(file), members), file._replace(members=members) if members else file)
            counts.append(len(found))
        if not found:
            raise ValueError("data_files is empty. Pass at least one glob, path, folder or URL.")
        every = list(found.values())
        return [every[start:stop] for start, stop in itertools.pairwise(counts) if stop > start]

    def _list(self, pattern: str) -> tuple[list[File], list[File]]:
        """Return the data files that one pattern matches, and the other files of the folders that it names."""
        depth, is_local = files.fixed_depth(pattern), not is_url(pattern)
        wanted, others = [], list[File]()
        for matched, is_folder, _ in self._match_braces(pattern):
            matched = [file for file in matched if not self.exclusion.covers(file.name, depth, is_local)]
            data = self._data_among(matched, is_folder)
            wanted += data
            others += set(matched).difference(data) if len(data) < len(matched) else ()
        return wanted, sorted(others, key=lambda file: file.name)

    def _list_hub(self, pattern: str) -> tuple[list[File], list[File]]:
        """List a pattern on the Hub, and keep the result. Under HF_HUB_OFFLINE, return what an earlier run kept."""
        key = digest(pattern, self.options.exclude, self.options.any_extension)
        path = self.cache_root and self.cache_root / "listings" / key
        if not hub_constants.HF_HUB_OFFLINE:
            both = self._list(pattern)
            if path:
                self.hub_listings[path] = orjson.dumps([[(file.name, file.listed) for file in each] for each in both])
            return both
        try:
            kept = orjson.loads(path.read_bytes() if path else b"")
        except (FileNotFoundError, ValueError):
            raise ConnectionError(
                f"HF_HUB_OFFLINE is set, and the token cache has no listing of {printable(pattern)}. On a machine that "
                "reaches the Hub, run `hf-multifile prepare` with the same pattern, options and token_cache_dir."
            ) from None
        if not _AT_A_COMMIT.search(pattern):
            remedy = "Name a full commit hash after @ to fix the version."
            logger.warning(f"HF_HUB_OFFLINE is set, so {printable(pattern)} is read as it was last prepared. {remedy}")
        wanted, others = ([File(name, name, listed=tuple(stamp)) for name, stamp in each] for each in kept)
        return wanted, others

    def _match_braces(self, pattern: str) -> list[Matches]:
        """Match a pattern as it stands, or else all that its braces stand for. Each number of a range must match."""
        numbered = files.expand_ranges(pattern)
        if files.expand_lists(numbered[0]) == [pattern]:
            return [self._match(pattern)]
        if (found := self._match(pattern, FileNotFoundError, ConnectionError)).files:  # a server may refuse braces
            return [found]
        every = []
        for one in numbered:
            choices = [self._match(each) for each in files.expand_lists(one)]
            if one != pattern and not any(each.files for each in choices):
                raise FileNotFoundError(f"No file matches {public(one)!r}, a member of {public(pattern)!r}.")
            every += choices
        return every

    def _match(self, pattern: str, *ignored: type[OSError]) -> Matches:
        """Match a pattern without expanding braces. A URL that raises one of `ignored` matches nothing."""
        if not is_url(pattern):
            return match_local(pattern, self.left_out, self.exclusion.matches)
        try:
            return self.stores.match(pattern, self.exclusion.covers)
        except ignored:
            return Matches([])

    def _data_among(self, matched: list[File], is_folder: bool) -> list[File]:
        """Drop a folder's files that are not data, and the copies that `map` writes into a `save_to_disk` folder."""
        if is_folder:
            _refuse_several_splits(matched)
            matched = [file for file in matched if files.is_data(file.name, self.options.any_extension)]
        copies: set[File] = set()
        arrows = {_folder_and_name(file)[0]: file for file in matched if file.name.endswith(".arrow")}
        for folder, arrow in arrows.items():
            inside = {_folder_and_name(file)[1]: file for file in matched if _folder_and_name(file)[0] == folder}
            shards = self._shards((arrow.path if arrow.listed else arrow.name).removesuffix(_folder_and_name(arrow)[1]))
            if is_folder and (missing := sorted(shards - inside.keys())):
                raise FileNotFoundError(f"{printable(folder)} lacks {missing[:3]} of its state.json. Copy it again.")
            if shards & inside.keys():
                copies.update(inside[name] for name in inside.keys() - shards if is_folder or name.endswith(".arrow"))
        return [file for file in matched if file not in copies] if copies else matched

    def _shards(self, folder: str) -> set[str]:
        """Return the file names that a folder's state.json lists, if `datasets` wrote one."""
        for file in self._match(f"{folder}state.json").files:
            with open_file(file, self.stores, threading.Event()) as stream:
                text = stream.read()
            try:
                return {shard["filename"] for shard in orjson.loads(text)["_data_files"]}
            except (ValueError, LookupError, TypeError) as error:
                if b"_data_files" in text:
                    raise BadFileError(file.name, "is damaged", "Copy the folder again.") from error
        return set()


def _refuse_doubtful(pattern: str, wanted: list[File], others: list[File]) -> None:
    """Raise if a pattern takes files that do not belong together, or if a folder would lose most of its bytes."""
    cause = files.why_not_together([file.name for file in wanted], pattern)
    if others and not cause:
        taken, sizes = sum(file.stamp()[0] for file in wanted), {file.name: file.stamp()[0] for file in others}
        cause = files.why_passed_over(taken, sizes, f"{pattern.rstrip('/')}/**/")
    if cause:
        raise ValueError(printable(f"{pattern} {cause}"))


def match_local(pattern: str, left_out: list[str], is_excluded: Callable[[str], bool]) -> Matches:
    """Match a pattern on the disk, entering no excluded folder. Add the folders that it passes over to `left_out`."""
    root, steps = pattern, list[str]()
    while _WILDCARD.search(root, len(files.drive_of(root))) and not os.path.lexists(root):
        root, step = os.path.split(root)
        steps.insert(0, step)
    is_folder = not steps and os.path.isdir(root)
    found: list[File] = []
    real_folders: dict[str, str] = {}
    for name in _walk(root, ["**", "*"] if is_folder else steps, is_excluded):
        if "__MACOSX" in name and files.is_hidden(name, pattern):
            continue
        mode = os.lstat(name).st_mode
        if stat.S_ISLNK(mode):  # a dangling link raises here, by name
            path, mode = os.path.realpath(name), os.stat(name).st_mode
        else:
            folder, base = os.path.split(name)
            if folder not in real_folders:
                real_folders[folder] = os.path.join(os.path.realpath(folder), "")
            path = real_folders[folder] + base
        if stat.S_ISREG(mode):
            found.append(File(name, path))
        elif not stat.S_ISDIR(mode):
            cause = "is a pipe or device, which cannot be read twice"
            raise ValueError(f"{printable(name)} {cause}. Save its content to a file.")
        elif "**" not in pattern and not is_folder:
            left_out.append(f"{name}/")
    return Matches(found, is_folder)


def _walk(path: str, steps: list[str], is_excluded: Callable[[str], bool], entered: set | None = None) -> Iterator[str]:
    """Yield the paths below `path` that match `steps`, a pattern's components.

    Links may lead in circles, so a ** enters each folder once, by its first name in natural order, and notes it.
    """
    try:
        if not steps:
            os.lstat(path)
            yield path
            return
        step, rest = steps[0], steps[1:]
        literal = _join(path, step)
        if not _WILDCARD.search(step) or ("*" not in step and os.path.lexists(literal)):
            yield from () if is_excluded(literal) else _walk(literal, rest, is_excluded)
            return
        with os.scandir(path or os.curdir) as listing:
            entries = {entry.name: entry for entry in listing if step[0] == "." or entry.name[0] != "."}
        if step == "**":
            entered = entered or set()
            if (real := os.path.realpath(path)) in entered:
                return
            entered.add(real)
            yield from _walk(path, rest or ["*"], is_excluded)
            rest = steps
        names = fnmatch.filter(entries, step)
        if rest:
            folders = (name for name in names if _is_folder(entries[name]))
            names = sorted(folders, key=lambda name: natural_key(f"{name}/"))
        for name in names:
            if not is_excluded(child := _join(path, name)):
                yield from _walk(child, rest, is_excluded, entered) if rest else [child]
    except PermissionError as error:
        if error.__cause__:  # it is this very error, from further down
            raise
        raise PermissionError(cannot_list((path if steps else os.path.dirname(path)) or os.curdir)) from error
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _is_folder(entry: os.DirEntry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises for a link to itself


def _join(path: str, name: str) -> str:
    return files.with_slashes(os.path.join(path, name))


def _folder_and_name(file: File) -> tuple[str, str]:
    return posixpath.split(file.name) if file.listed else os.path.split(file.name)


def _split_members(pattern: str) -> tuple[str, str | None]:
    """Split "archive::members" into its two patterns. A compressed file of no known format may be a tar, too."""
    archive, separator, members = pattern.rpartition("::")
    kind, codec = files.format_and_codec(public(archive))
    if separator and (kind in files.ARCHIVES or (codec and not kind)) and not os.path.exists(pattern):
        return archive, members
    return pattern, None


def _identity(file: File) -> str:
    """Return a path that all links to a file share. A Hub snapshot's links to one blob still count as several files."""
    if f"{os.sep}blobs{os.sep}" not in file.path or file.listed:
        return file.path
    folder, name = _folder_and_name(file)
    return os.path.join(os.path.realpath(folder), name)


def _refuse_several_splits(matched: list[File]) -> None:
    """Raise if the files hold a saved `DatasetDict` of more than one split, since these would be mixed."""
    for folder in [_folder_and_name(file)[0] for file in matched if file.name.endswith("dataset_dict.json")]:
        states = (os.path.split(inner) for inner, name in map(_folder_and_name, matched) if name == "state.json")
        if len(splits := sorted(split for parent, split in states if parent == folder)) > 1:
            example = f"{folder}/{'train' if 'train' in splits else splits[0]}"
            raise ValueError(f"{printable(folder)} holds the splits {splits}. Name one, such as {example!r}.")
