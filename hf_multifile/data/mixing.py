"""Draws the rows of a mix, so that each source has its share of the tokens, phase after phase."""

import contextlib
import itertools
import logging
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.data import arrays
from hf_multifile.data.arrays import ROW_BITS, ROW_MASK, blocks, grouped, offsets
from hf_multifile.data.documents import require_one_vocabulary
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.errors import printable
from hf_multifile.tokens.encoder import sharing_engines
from hf_multifile.utils import digest, permute, permute_passes

logger = logging.getLogger(__name__)


class Phase(NamedTuple):
    """Says how many tokens each source gives to one phase of a mix."""

    shares: list[float] | None  # None: each source gives all of its rows
    total_tokens: float | None

    def wanted(self, left: dict[int, int]) -> dict[int, float]:
        """Return the tokens to draw from each source that has a share, given how many it has `left` to serve once."""
        if self.shares is None:
            return dict(left)
        shares = {at: share for at, share in enumerate(self.shares) if share}
        total = min(left[at] / shares[at] for at in shares) if self.total_tokens is None else self.total_tokens
        return {at: total * share for at, share in shares.items()}

    def __str__(self) -> str:
        shares = [str([round(share, 4) for share in self.shares])] if self.shares else []
        return ", ".join(shares + ([f"total_tokens={self.total_tokens}"] if self.total_tokens else []))


class Supply:
    """Hands out the rows of a table in shuffled passes. Some ranges of rows come once, and the last for ever."""

    def __init__(self, table: Table, ranges: list[range], *seed: Any) -> None:
        self.table, self.seed = table, seed
        totals = list(map(table.count_positions, ranges))
        self.fresh = totals[0]  # the tokens that it gives before it repeats any
        self._ranges = [(rows, total) for rows, total in zip(ranges, totals, strict=True) if rows]
        self._starts = offsets([len(rows) for rows, _ in self._ranges[:-1]])
        self.count = self.tokens = 0  # that it has handed out

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Return the rows at these places of the supply."""
        rows = np.empty(len(places), np.int64)
        for at, own in grouped(self._starts.searchsorted(places, "right") - 1):
            among = self._ranges[at][0]
            rows[own] = among.start + permute_passes(places[own] - self._starts[at], len(among), *self.seed)
        return rows

    def advance(self, tokens: float) -> None:
        """Hand out rows until their sum is as close to `tokens` as whole rows get."""
        while True:
            at = int(self._starts.searchsorted(self.count, "right")) - 1
            (rows, total), missing = self._ranges[at], max(tokens - self.tokens, 0)
            done = (self.count - self._starts.item(at)) % len(rows)
            if not done and missing >= total:
                passes = int(missing // total) if at == len(self._ranges) - 1 else 1
                self.count, self.tokens = self.count + passes * len(rows), self.tokens + passes * total
                continue
            count = min(int(1.1 * len(rows) * missing / total) + 8, len(rows) - done, arrays.BLOCK)
            lengths = self.table.lengths(self.rows(self.count + np.arange(count)))
            lengths = lengths[lengths.cumsum() - lengths / 2 <= tokens - self.tokens]
            self.count, self.tokens = self.count + len(lengths), self.tokens + int(lengths.sum())
            if len(lengths) < count:
                return


class MixTable(Table):
    """Stores, for each row, the part from which it is drawn and its row there. A part is any table."""

    against: list[Table] | None = None  # what the mix was deduplicated against, if it was deduplicated
    benchmarks: tuple[Table, ...] = ()  # what it was decontaminated against

    def __init__(self, part_names: list[str], parts: list[Table], phases: list[Phase], seed: int | None) -> None:
        self.part_names, self.parts, self.phases, self.seed = part_names, parts, phases, seed
        self.shares, self.total_tokens = phases[0]
        self.budget = self.total_tokens  # the user's `total_tokens`, or a split's part of it
        self.used, self.has_phases = _used_in(phases, len(parts)), len(phases) > 1
        self.sources = [source for at in self.used for source in parts[at].sources]
        self.names = [part_names[at] for at in self.used for _ in parts[at].sources]

    def over(self, parts: list[Table], total_tokens: float | None) -> "MixTable":
        """Return a mix of other parts with the same names, shares, later phases, seed and budget."""
        table = MixTable(self.part_names, parts, [Phase(self.shares, total_tokens), *self.phases[1:]], self.seed)
        table.against, table.benchmarks, table.budget = self.against, self.benchmarks, self.budget
        return table

    def with_parts(self, used: list[Table]) -> "MixTable":
        """Return this mix with other tables in place of the parts that have a share."""
        new = dict(zip(self.used, used, strict=True))
        return self.over([new.get(at, part) for at, part in enumerate(self.parts)], self.total_tokens)

    def with_sources(self, sources: Iterator[Source]) -> Table:
        return self.with_parts([self.parts[at].with_sources(sources) for at in self.used])

    def for_evaluation(self) -> Table:
        table = self.with_parts([self.parts[at].for_evaluation() for at in self.used])
        return self if table.parts == self.parts else table

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        keys = []
        with sharing_engines():
            for at in self.used:
                with self.naming(at):
                    keys.append(self.parts[at].key)
        return digest(type(self).__name__, keys, self.phases, self.seed, self.budget)

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return len(self._drawn["drawn"])

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.phase_fingerprints()[-1]

    @cached_property
    def counts(self) -> np.ndarray:
        """Return the number of rows that each phase takes of each part."""
        return self._drawn["counts"].reshape(-1, len(self.parts))

    def phase_rows(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(offsets(self.counts.sum(axis=1)).tolist())))

    def phase_fingerprints(self) -> list[str]:
        found = [str(self.seed)]
        for counts in self.counts.tolist():
            drawn = [(at, self.parts[at].fingerprint, count) for at, count in enumerate(counts) if count]
            found.append(digest(found[-1], drawn))
        return found[1:]

    def by_part(self, rows: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray]]:
        """Yield the number of each part of these rows, an index of its places among them, and its own rows."""
        drawn = self._drawn["drawn"][rows]
        return ((at, places, drawn[places] & ROW_MASK) for at, places in grouped(drawn >> ROW_BITS))

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        """In a later epoch, give each part as many rows as in the first, and go on round its first shuffle.

        A new shuffle for each pass would repeat rows in the epoch in which a pass ends.
        """
        if self._is_flat and not epoch:
            return self._drawn["drawn"][rows]
        picks = np.empty(len(rows), np.int64)
        for at, places, own in self.by_part(rows):
            part = self.parts[at]
            if epoch:
                passes, nth = np.divmod(epoch * self.counts[:, at].sum() + self._drawn["nth"][rows[places]], part.size)
                own = permute(nth, part.size, "mix", self.seed, at, 0)
            if epoch and not isinstance(part, Source):  # a pass over a mix is an epoch of it
                for later, some in grouped(passes - passes.min()):
                    own[some] = part.picks(own[some], int(passes.min()) + later)
            else:
                own = part.picks(own)
            picks[places] = own + (self._first_sources[at] << ROW_BITS)
        return picks

    def origins(self, rows: np.ndarray) -> np.ndarray:
        origins = np.empty(len(rows), np.int64)
        for at, places, own in self.by_part(rows):
            origins[places] = self.parts[at].origins(own) * len(self.parts) + at
        return origins

    def describe(self, name: str) -> str:
        parts = [part.describe("Mix" if part.names[0] else part.sources[0].dataset_name) for part in self.parts]
        shown = ", ".join(f"{name!r}: {part}" for name, part in zip(self.part_names, parts, strict=True))
        are_named = self.part_names != list(map(str, range(len(parts))))
        shown = f"{{{shown}}}" if are_named else f"[{', '.join(parts)}]"
        first = f", {self.phases[0]}" if self.shares else ""
        return f"{name}({shown}{first})" + "".join(f".then({phase})" for phase in self.phases[1:])

    def source_name(self, at: int) -> str:
        first = self.parts[at].corpora[0].listing.files[0].label
        return printable(f"Source {self.part_names[at]} of the mix ({first})")

    @contextlib.contextmanager
    def naming(self, at: int) -> Iterator[None]:
        """Put a source's name before its error. A bad record or file has an error of its own, which names the file."""
        try:
            yield
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise ValueError(f"{self.source_name(at)}: {error}") from error

    def supply(self, at: int) -> Supply:
        if not self.parts[at].size:
            raise ValueError("It is empty. Leave it out, or give it weight 0.")
        return Supply(self.parts[at], [range(self.parts[at].size)], "mix", self.seed, at)

    def refuse_no_row(self, at: int, phase: int, tokens: float) -> None:
        when = f" in phase {phase + 1}" if self.has_phases else ""
        remedy = "Raise its weight or total_tokens." if tokens else "A source is used up, so give it total_tokens."
        raise ValueError(f"{self.source_name(at)} gets {tokens:.3g} tokens{when}, under one row. {remedy}")

    def describe_repeats(self, tokens: int, fresh: int) -> str:
        return f"{tokens / fresh:.3g} passes fill its share"

    @cached_property
    def _is_flat(self) -> bool:
        """Tell whether each part is the source of the same number."""
        return self.used == list(range(len(self.used))) and all(isinstance(self.parts[at], Source) for at in self.used)

    @cached_property
    def _first_sources(self) -> dict[int, int]:
        return dict(zip(self.used, offsets([len(self.parts[at].sources) for at in self.used]).tolist(), strict=False))

    @cached_property
    def _drawn(self) -> dict[str, np.ndarray]:
        require_one_vocabulary(self.corpora, "The sources of a mix")
        dtypes = dict.fromkeys(("drawn", "nth", "counts", "tokens"), np.int64)
        key = self.key
        found = self.sources[0].documents.store.get(key, self._draw, **dtypes).arrays
        for at, (tokens, fresh) in zip(self.used, found["tokens"].reshape(-1, 2).tolist(), strict=True):
            if tokens > fresh:
                logger.warning(f"{self.source_name(at)} is repeated: {self.describe_repeats(tokens, fresh)}.")
            if self.budget and not self.total_tokens and not found["counts"][at :: len(self.parts)].any():
                size = f"the test split's {self.budget:,.0f} tokens"
                logger.warning(f"{self.source_name(at)} gets no row of {size}. Hold out more.")
        return found

    def _draw(self) -> Iterator[dict[str, Any]]:
        """Yield each phase's rows. A part goes on where it stopped."""
        supplies = {}
        for at in self.used:
            with self.naming(at):
                supplies[at] = self.supply(at)
        for number, phase in enumerate(self.phases):
            left, places = {at: max(each.fresh - each.tokens, 0) for at, each in supplies.items()}, {}
            for at, wanted in phase.wanted(left).items():
                first = supplies[at].count
                supplies[at].advance(supplies[at].tokens + wanted)
                places[at] = range(first, supplies[at].count)
                if not places[at]:
                    self.refuse_no_row(at, number, wanted)
            if number == 0 and self.budget and phase.total_tokens is None:  # a test split, which must repeat no row
                places = self._within_budget(places, supplies, self.budget)
            yield {"counts": [len(places.get(at, ())) for at in range(len(self.parts))]}
            for owners, nth in interleave(places):
                drawn = np.empty(len(nth), np.int64)
                for at, own in grouped(owners):
                    drawn[own] = (at << ROW_BITS) + supplies[at].rows(nth[own])
                yield {"drawn": drawn, "nth": nth}
        yield {"tokens": [value for each in supplies.values() for value in (each.tokens, each.fresh)]}

    def _within_budget(self, places: dict[int, range], supplies: dict[int, Supply], limit: float) -> dict[int, range]:
        """Keep the first rows of each part, in its share, so that together they have at most `limit` tokens."""
        assert self.shares
        sizes = {at: self.parts[at].lengths(supplies[at].rows(np.arange(len(own)))) for at, own in places.items()}
        # A row is due when the mix has grown so far that half of the row fits into its source's share.
        due = np.concatenate([(np.cumsum(own) - own / 2) / self.shares[at] for at, own in sizes.items()])
        order = np.argsort(due, kind="stable")
        fitting = order[np.cumsum(np.concatenate(list(sizes.values()))[order]) <= limit]
        if not len(fitting):
            raise ValueError(f"The test split gets {limit:.3g} of the mix's tokens, under one row. Hold out more.")
        counts = np.bincount(np.repeat(list(places), list(map(len, places.values())))[fitting])
        return {at: range(count) for at, count in enumerate(counts.tolist())}


def interleave(places: dict[int, range]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of the part and the place in its supply for each row, with every part's rows spread evenly.

    The nth of a part's n rows is due at the time (nth + 0.5) / n. At equal times, the earlier part comes first.
    """
    total = sum(map(len, places.values()))
    for block in blocks(total):
        due = {at: _due(len(own), block.start / total, block.stop / total) for at, own in places.items()}
        order = np.argsort(np.concatenate([(nth + 0.5) / len(places[at]) for at, nth in due.items()]), kind="stable")
        owners = np.repeat(list(due), list(map(len, due.values())))
        yield owners[order], np.concatenate([places[at].start + nth for at, nth in due.items()])[order]


def _due(count: int, start: float, stop: float) -> np.ndarray:
    """Return those of `count` evenly spread rows that are due from the time `start` until before `stop`."""
    first, end = (bisect_left(range(count), time, key=lambda nth: (nth + 0.5) / count) for time in (start, stop))
    return np.arange(first, end)


def _used_in(phases: list[Phase], parts: int) -> list[int]:
    """Return the numbers of the parts that have a share in any of these phases."""
    return [at for at in range(parts) if any(phase.shares is None or phase.shares[at] for phase in phases)]


def unweighted(parts: dict[str, Table]) -> MixTable:
    return MixTable(list(parts), list(parts.values()), [Phase(None, None)], 0)
