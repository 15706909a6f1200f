"""Defines `RunHistory`, which says what a run was trained on."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hf_multifile.cache.folder import cache_root
from hf_multifile.cache.progress import showing
from hf_multifile.checks import require, strict
from hf_multifile.data.arrays import ROW_BITS, ROW_MASK, blocks, count_up, grouped, intersect, narrow_type
from hf_multifile.errors import encodable, printable
from hf_multifile.history import format as stored
from hf_multifile.history.changes import changes_between
from hf_multifile.history.format import Reference, Stage
from hf_multifile.history.texts import Texts

_TEXTS = ("source", "file", "change", "name")  # the other columns are numbers
_MANY = 50_000_000  # tokens, whose search takes about a second and gets a progress bar
Spans = dict[str, np.ndarray]  # with the "step" that served each, and its "place" in that stage


class RunHistory:
    """Opens a run of our trainers, or one of its checkpoints, and then covers the steps up to that one.

    It needs no arguments of the run, no model and no data files. An answer is a `pyarrow.Table` that is
    complete, or an error. Steps count from 1, and files and lines are those of the time.

    Args:
        folder: the run's `output_dir`, or a checkpoint.
        token_cache_dir: the run's token cache, if that is not the default one.
    """

    @strict
    def __init__(self, folder: str | os.PathLike, *, token_cache_dir: str | os.PathLike | None = None) -> None:
        self.folder, self._cache = Path(folder), cache_root(token_cache_dir)
        own = (self.folder / name for name in (stored.FOLDER, stored.SHARED_FOLDER))
        if not (found := next((each for each in own if (each / stored.FILE).exists()), None)):
            raise FileNotFoundError(
                f"{printable(str(folder))} holds no history. A run of MultiFileTrainer or `hf-multifile train` has one "
                "from its first checkpoint on, and one of version 0.3.0 or earlier has none."
            )
        self._folder, self._fields = found, stored.read_fields(found)
        self._texts: dict[str, Texts] = {}
        self._columns: dict[tuple, dict[str, np.ndarray]] = {}
        with self._reading():
            self._last = int(self._fields["steps"])

    @property
    def last_step(self) -> int:
        """Return the last step that it covers."""
        return self._last

    def files(self) -> pa.Table:
        """List each file that the run ever had: `source`, `file`, `tokens`, `tokens_seen`, `first_step`, `last_step`.

        Tokens count without special ones and repeated context. A second pass counts again in `tokens_seen`.
        """
        with self._reading():
            found: dict[tuple, list] = {}
            for key in self._parts():
                texts, tokens = self._texts_of(key), dict[str, int]()
                for file, count in zip(
                    texts.files, _sums(texts.column("origin"), texts.sizes(), len(texts.files)), strict=True
                ):
                    tokens[file] = tokens.get(file, 0) + count
                found |= {(self._name(key), file): [count, 0, None, None] for file, count in tokens.items()}
            for key, spans in self._served(1, self._last):
                texts = self._texts_of(key)
                origins, counts = texts.column("origin", spans["document"]), self._tokens_in(key, spans)
                steps = np.full((2, len(texts.files)), [[self._last], [0]])
                np.minimum.at(steps[0], origins[counts > 0], spans["step"][counts > 0])
                np.maximum.at(steps[1], origins[counts > 0], spans["step"][counts > 0])
                seen = _sums(origins, counts, len(texts.files))
                for origin in np.flatnonzero(steps[1]).tolist():
                    entry, (first, last) = found[self._name(key), texts.files[origin]], steps[:, origin].tolist()
                    entry[1:] = entry[1] + seen[origin], min(entry[2] or first, first), max(entry[3] or last, last)
            names = "source", "file", "tokens", "tokens_seen", "first_step", "last_step"
            return _table(names, ((*place, *entry) for place, entry in found.items()))

    @strict
    def steps(self, first: int, last: int | None = None) -> pa.Table:
        """List each document in each row of these steps: `step`, `source`, `file`, `line`, `tokens`.

        `last` is included.
        """
        last = first if last is None else last
        if not 1 <= first <= last <= self._last:
            raise ValueError(f"Ask for steps from 1 to {self._last:,}, in order, and not for {first:,} to {last:,}.")
        with self._reading():
            found: list[tuple] = []
            for key, spans in self._served(first, last):
                entries = self._entries(key, spans["step"], spans["document"], self._lines_of(key, spans))
                found += zip(spans["place"].tolist(), entries, self._tokens_in(key, spans).tolist(), strict=True)
            found.sort(key=lambda each: (each[1][0], each[0]))
            return _table(
                ("step", "source", "file", "line", "tokens"), ((*entry, tokens) for _, entry, tokens in found)
            )

    @strict
    def find(
        self, text: str | None = None, *, file: str | os.PathLike | None = None, line: int | None = None
    ) -> pa.Table:
        """List each place of a phrase or a file, with each step that held any of it: `step`, `source`, `file`, `line`.

        A place that was never served has one entry, with a null `step`. `file` is a name, a pattern or the end of a
        path. A phrase is searched in the token cache, and any white space in it stands for any other.
        """
        require(text is not None or file is not None, "text or file", "given", None)
        require(line is None or (file is not None and line >= 1), "line", "at least 1, and given with file", line)
        with self._reading():
            parts, served, every = self._parts(), set[tuple](), set[tuple]()
            hits = self._hits(parts, text, file, line)
            for key in parts:
                documents, _, _, lines = hits[self._fields["parts"][key]["places"]]
                every.update(self._entries(key, np.zeros_like(lines), documents, lines))
            is_whole, seen = text is None and line is None, set[tuple]()
            for key, spans in self._served(1, self._last):
                for some, own in self._touching(key, spans, hits):
                    found = list(self._entries(key, some["step"], own[0], own[3]))
                    seen.update(entry[1:] for entry in found)
                    if is_whole:  # each span of a document is a place of its own, which starts at its own line
                        found = list(self._entries(key, some["step"], own[0], self._lines_of(key, some)))
                        seen.update(entry[1:] for entry in found)
                    served.update(found)
            never = {(None, *entry[1:]) for entry in every if entry[1:] not in seen}
            order = sorted(served | never, key=lambda each: (each[0] is None, each[0], each[1] or "", *each[2:]))
            return _table(("step", "source", "file", "line"), order)

    def changes(self, since: "RunHistory | str | os.PathLike | None" = None) -> pa.Table:
        """List the differences at each resume, or those from another run's last start: `step`, `change`, `name`.

        A change is "added", "removed" or "edited" for a file, or "setting". `step` is the first that had it.
        """
        with self._reading():
            starts = self._starts()
            if since is not None:
                other = since if isinstance(since, RunHistory) else RunHistory(since)
                starts = [other._starts()[-1], starts[-1] | {"step": None}]
            elif starts[0]["step"] > 1:
                raise _unknown(1, starts[0]["step"] - 1)
            found = (
                (new["step"], *each) for old, new in itertools.pairwise(starts) for each in changes_between(old, new)
            )
            return _table(("step", "change", "name"), found)

    def settings(self, step: int | None = None) -> dict[str, str]:
        """Return the settings of the data and of the training at a step, or at the last."""
        with self._reading():
            earlier = [start for start in self._fields["log"] if start["step"] < (step or self._last)]
            return dict((earlier or self._fields["log"][:1])[-1]["settings"])

    def phases(self) -> list[int]:
        """Return the step at which each phase after the first began."""
        with self._reading():
            pairs = itertools.pairwise(stage for stage in self._fields["stages"] if stage.first < self._last)
            return [int(later.first) + 1 for earlier, later in pairs if later.phase > earlier.phase]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Take an entry that is missing, out of range or of another type for damage."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise stored.damaged(self._folder / stored.FILE) from error

    def _read(self, reference: Reference, names: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        """Return some columns of an array in narrow types, or under "value" an array that has none."""
        if (key := (reference["check"], names)) not in self._columns:
            found: dict[str, list[np.ndarray]] = {name: [] for name in names or ["value"]}
            for block in stored.read_array(self._folder, reference):
                for name, own in found.items():
                    own.append(block[name].astype(narrow_type(int(block[name].max()))) if names else block)
            self._columns[key] = {name: np.concatenate(own or [np.empty(0, int)]) for name, own in found.items()}
        return self._columns[key]

    def _name(self, key: str) -> str | None:
        return self._fields["parts"][key]["name"]

    def _texts_of(self, key: str) -> Texts:
        part = self._fields["parts"][key]
        if "tokens" not in part:
            raise ValueError('The run had on_changed_data="never", so its history does not say what it was trained on.')
        if part["places"] not in self._texts:
            self._texts[part["places"]] = Texts(part, self._read, self._cache)
        return self._texts[part["places"]]

    def _stages(self, first: int, last: int) -> list[Stage]:
        stages = [stage for stage in self._fields["stages"] if stage.first < last and stage.stop >= first]
        for stage in stages:
            if not stage.order:
                raise _unknown(stage.first + 1, stage.stop)
            if not stage.parts:
                raise ValueError("The run's dataset was not one of hf_multifile, so its files are not known.")
        if sum(min(stage.stop, last) - max(stage.first, first - 1) for stage in stages) != last - first + 1:
            raise stored.damaged(self._folder / stored.FILE)
        return stages

    def _parts(self) -> list[str]:
        """Return the keys of all sources that the run has had, from the earliest."""
        uses = [(stage.first, 0, stage.parts) for stage in self._stages(1, self._last)]
        uses += [(start["step"], 1, start["parts"]) for start in self._fields["log"] if start["step"] < self._last]
        keys = [key for *_, own in sorted(uses, key=lambda use: use[:2]) for key in own]
        samples = {key for stage in self._fields["stages"] if stage.sample for key in stage.parts}
        keys = list(dict.fromkeys(reversed(keys)))[::-1]  # by their last use
        return sorted(keys, key=lambda key: key not in samples)

    def _served(self, first: int, last: int) -> Iterator[tuple[str, Spans]]:
        """Yield the spans of all rows of these steps in blocks, each with the key of its source."""
        for stage in self._stages(first, last):
            assert stage.order
            begin, end = max(first - 1, stage.first), min(last, stage.stop)
            picks, bounds = (self._read(stage.order[name])["value"] for name in ("picks", "bounds"))
            bounds = bounds[stage.at + begin - stage.first :][: end - begin + 1]
            for block in blocks(int(bounds[end - begin] - bounds[0]), 16):
                places = bounds[0] + np.arange(block.start, block.stop)
                steps = begin + bounds.searchsorted(places, "right")
                for at, own in grouped(picks[places] >> ROW_BITS):
                    self._texts_of(key := stage.parts[at])
                    part, rows = self._fields["parts"][key], picks[places][own] & ROW_MASK
                    firsts, counts = (
                        each[rows].astype(int) for each in self._read(part["rows"], ("first", "spans")).values()
                    )
                    columns, numbers = (
                        self._read(part["spans"], ("document", "start", "stop", "context")),
                        count_up(counts, firsts),
                    )
                    spans = {name: values[numbers].astype(np.int64) for name, values in columns.items()}
                    yield key, spans | {"step": steps[own].repeat(counts), "place": places[own].repeat(counts)}

    def _ranges(self, key: str, spans: Spans) -> list[tuple[np.ndarray, ...]]:
        return self._texts_of(key).held(spans, self._fields["parts"][key]["limits"])

    def _tokens_in(self, key: str, spans: Spans) -> np.ndarray:
        return np.sum([stop - scored for _, scored, stop in self._ranges(key, spans)], axis=0)

    def _lines_of(self, key: str, spans: Spans) -> np.ndarray:
        return self._texts_of(key).lines_at(spans["document"], self._ranges(key, spans)[0][0])

    def _entries(self, key: str, steps: np.ndarray, documents: np.ndarray, lines: np.ndarray) -> Iterator[tuple]:
        texts = self._texts_of(key)
        files = map(texts.files.__getitem__, texts.column("origin", documents).tolist())
        return zip(steps.tolist(), itertools.repeat(self._name(key)), files, lines.tolist())

    def _hits(self, parts: list[str], text: str | None, file: Any, line: int | None) -> dict[str, np.ndarray]:
        """Return, for each corpus, the document, the first token, the stop and the line of all that is asked for."""
        found, corpora = {}, {self._fields["parts"][key]["places"]: self._texts_of(key) for key in parts}
        wanted = {
            key: np.array([file is None or _is_named(name, file) for name in each.files])
            for key, each in corpora.items()
        }
        searched = [texts for key, texts in corpora.items() if text is not None and wanted[key].any()]
        for texts in searched:
            texts.require_tokens()
        with showing(
            total := sum(texts.tokens for texts in searched), 0, " tokens", "Searching", total > _MANY
        ) as progress:
            for key, texts in corpora.items():
                if text is not None and texts in searched:
                    hits = np.stack(texts.search(text, lambda count: progress.move_to(progress.done + count)))
                    hits = hits[:, wanted[key][texts.column("origin", hits[0])]]
                    hits = np.vstack([hits, texts.lines_at(hits[0], hits[1])])
                    found[key] = hits if line is None else hits[:, hits[3] == line]
                elif line is not None:
                    found[key] = np.stack(texts.on_line(wanted[key], line))
                else:
                    documents = np.flatnonzero(wanted[key][texts.column("origin")])
                    lows, lines = texts.column("first", documents), texts.column("line", documents)
                    found[key] = np.stack([documents, lows, lows + texts.sizes()[documents], lines])
        return {key: hits[:, np.lexsort((hits[2], hits[1]))] for key, hits in found.items()}

    def _touching(self, key: str, spans: Spans, hits: dict[str, np.ndarray]) -> Iterator[tuple[Spans, np.ndarray]]:
        """Yield the spans that hold a token of some hit, once for each such hit, and those hits."""
        own = hits[self._fields["parts"][key]["places"]]
        for start, _, stop in self._ranges(key, spans) if own.shape[1] else ():
            at, nth, _, _ = intersect(start, stop, own[1], own[2])
            yield {name: values[at] for name, values in spans.items()}, own[:, nth]

    def _starts(self) -> list[dict[str, Any]]:
        """Return each start's first step, its settings, and a checksum of each file if all were tokenized."""
        log = self._fields["log"]
        found = []
        for start in [each for each in log if each["step"] < self._last] or log[:1]:
            sums = [self._texts_of(key).described["checksums"] for key in start["parts"]]
            files = {name: value for each in sums for name, value in each.items()} if sums else None
            found.append({"step": start["step"] + 1, "settings": start["settings"], "files": files})
        return found


def _is_named(name: str, given: str | os.PathLike) -> bool:
    """Tell whether a file, or an archive around it, has this name, end of a path or pattern, or lies in this folder."""
    pattern = os.fspath(given).replace(os.sep, "/").removeprefix("./").rstrip("/")
    paths = [*itertools.accumulate(name.split("::"), "{}::{}".format), *name.split("::")[1:]]
    is_its_path = os.path.isabs(pattern) and not os.path.isabs(name) and pattern.endswith("/" + name.removeprefix("./"))
    return is_its_path or any(
        f"/{pattern.lstrip('/')}/" in f"/{path}/" or fnmatchcase(f"/{path}", f"*/{each.lstrip('/')}")
        for path in paths
        for each in (pattern, pattern.replace("**/", ""))
    )


def _sums(keys: np.ndarray, values: np.ndarray, size: int) -> list[int]:
    return np.bincount(keys, values, size).astype(np.int64).tolist()


def _table(names: tuple[str, ...], entries: Iterable[tuple]) -> pa.Table:
    """Return a table of entries. A name that is no UTF-8 is escaped, since Arrow takes no other."""
    columns: list[Any] = list(zip(*entries, strict=True)) or [()] * len(names)
    for at in (at for at, name in enumerate(names) if name in _TEXTS):
        escaped = {text: text and encodable(text) for text in set(columns[at])}
        columns[at] = list(map(escaped.get, columns[at]))
    kinds = (pa.string() if name in _TEXTS else pa.int64() for name in names)
    return pa.table(list(map(pa.array, columns, kinds)), names=list(names))


def _unknown(first: int, last: int) -> ValueError:
    cause = "were run by version 0.3.0 or earlier, or by the stock Trainer, which did not store their rows"
    return ValueError(f"Steps {first:,} to {last:,} {cause}. Ask for the later ones with steps().")
