"""Mixes several datasets into one, in which each has its share of the tokens."""

import contextlib
import copy
import itertools
import logging
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.checks import checked, require, strict
from hf_multifile.data.arrays import blocks, joined, narrow_type, numbers_in, where
from hf_multifile.data.collators import MASKED_ROWS, PAIR_ROWS, Items, interleaved
from hf_multifile.data.duplicates import deduplicate, describe_shared_rows
from hf_multifile.data.lines import Portion
from hf_multifile.data.record_rows import ChatTable
from hf_multifile.data.report import FileCounts
from hf_multifile.data.rows import Rows, is_customized, narrow_lengths, table_of, tables_against, with_table
from hf_multifile.data.split import FirstRows, RowSplit, Selection
from hf_multifile.data.table import CorpusTable, RowTable, require_one_vocabulary
from hf_multifile.data.text_rows import TextTable
from hf_multifile.errors import printable
from hf_multifile.options import CollatorOptions, SplitBy, changed
from hf_multifile.utils import digest, permute

logger = logging.getLogger(__name__)

# The fields of `Report` that are the sum over the sources' drawn rows.
_SUMMED = ("tokens_served", "tokens_added", "tokens_repeated", "conversations_quoting_control_tokens")


class Mix(Rows):
    """Serves rows that are drawn from several datasets and interleaved. `mix` makes one."""

    @property
    def sources(self) -> dict[str, Rows]:
        """Return the source datasets by name. Pass this as `eval_dataset` to get a loss for each.

        After `select`, each source has only its selected rows.
        """
        table = table_of(self)
        if isinstance(table, Selection):
            whole, rows = table.selected
            assert isinstance(whole, MixTable)
            return {whole.names[at]: whole.sources[at].select(own) for at, _, own in whole.by_source(rows) if len(own)}
        assert isinstance(table, MixTable)
        return dict(zip(table.names, table.sources, strict=True))

    @strict
    def then(self, weights: Mapping | Iterable[float], *, total_tokens: int | float | None = None) -> "Mix":
        """Return a mix with one more phase, in which each source goes on where it stopped.

        A name that `weights` leaves out has weight 0. By default the phase is as long as it can be with no row
        repeated. The trainers shuffle within a phase, and run one epoch over all phases.
        """
        table = table_of(self)
        if not isinstance(table, MixTable):
            raise ValueError("A phase cannot follow selected rows of a mix. Give the mix total_tokens instead.")
        if isinstance(weights, Mapping):
            weights = dict.fromkeys(table.names, 0) | {str(name): weight for name, weight in weights.items()}
        phases = [*table.phases, _phase(weights, total_tokens, table.names)]
        longer = MixTable(table.names, table.sources, phases, table.seed)
        longer.against, longer.budget = table.against, table.budget
        if table.against is not None and longer.used != table.used:  # a source that had no weight takes part now
            if any(isinstance(table_of(source), Selection) for source in table.sources):
                raise ValueError(
                    "This phase brings in a source that deduplicate left out for its weight of 0, and rows that are "
                    'split cannot be deduplicated. Split with by="document".'
                )
            return with_table(self, deduplicate(longer, table.against))
        return with_table(self, longer)

    def deduplicate(self, against: Rows | Sequence[Rows] | None = None) -> "Mix":
        """Return a mix whose sources share no document with each other, or with `against`. The earlier one keeps it."""
        table = deduplicate(table_of(self), others := tables_against(against))
        assert isinstance(table, MixTable)
        table.against = [*(table.against or []), *others]
        return with_table(self, table)

    @strict
    def train_test_split(self, test_size: float, seed: int = 0, by: SplitBy = "row") -> dict[str, "Mix"]:
        """Split every source and mix each split, so that no repeated row is in both. Sizes are approximate.

        With `total_tokens`, the test split has at most `test_size` of them, and repeats no row.
        """
        table = whole = table_of(self)
        if table.has_phases:
            raise ValueError("A mix with phases cannot be split. Split first, and call then() on the training side.")
        if isinstance(table, Selection):
            is_only_shortened = all(isinstance(selector, FirstRows) for selector in table.selectors)
            if by != "row" or not is_only_shortened:
                return super().train_test_split(test_size, seed, by)
            whole = table.base
        assert isinstance(whole, MixTable)
        fraction = test_size / len(self) if test_size >= 1 and by == "row" else test_size
        require(fraction < 1 or by != "row", "test_size", "small enough to leave a row for training", test_size)
        splits = []
        for at, source in enumerate(whole.sources):
            with whole.naming(at):
                splits.append(source.train_test_split(fraction, seed, by))
            if isinstance(selection := table_of(splits[-1]["train"]), Selection):
                selection.given_test_size = test_size
        train, test = (whole.over([split[name] for split in splits], None) for name in ("train", "test"))
        if whole.shares and (whole.total_tokens or whole.budget or table is not whole):
            total = int(narrow_lengths(self).sum())
            train = train.over(train.sources, max(round(total * (1 - fraction)), 1))
        if whole.budget:
            train.budget, test.budget = (round(part * whole.budget, 6) for part in (1 - fraction, fraction))
        if len(set(whole.corpora)) < len(whole.corpora) and (warning := describe_shared_rows(train, test)):
            logger.warning(warning)
        return {"train": with_table(self, train), "test": with_table(self, test)}


@strict
def mix(
    datasets: Mapping | Iterable[Any],
    weights: Mapping | Iterable[float] | None = None,
    *,
    total_tokens: int | float | None = None,
    seed: int | None = 0,
) -> Mix:
    """Return one dataset in which each source has its weight's share of the tokens, to within half a row.

    Sources and weights are lists, or dicts by name. Without weights, every row of every source is served once.
    Tokens are counted as `lengths`. By default the mix is as long as it can be with no row repeated; with
    `total_tokens` a source that is too small is repeated, and says so. A source of weight 0 is never read.
    """
    named = datasets if isinstance(datasets, Mapping) else dict(enumerate(datasets))
    names, sources = list(map(str, named)), list(named.values())
    require(sources, "datasets", "at least one dataset", datasets)
    for dataset in sources:
        require(isinstance(dataset, Rows), "every source", "a dataset of hf_multifile", type(dataset))
        if table_of(dataset).has_phases:
            raise ValueError("A mix with phases cannot be a source of another mix. Put all sources into one mix.")
    _require_one_kind(names, sources)
    _require_one_template(names, sources)
    return Mix(MixTable(names, sources, [_phase(weights, total_tokens, names)], seed))


def _require_one_kind(names: list[str], sources: list[Rows]) -> None:
    first = table_of(sources[0]).kind
    for name, source in zip(names, sources, strict=True):
        if (kind := table_of(source).kind) != first:
            option = "mlm=True" if MASKED_ROWS in (first, kind) else 'chunking="pack"'
            remedy = (
                "Pairs mix only with pairs." if PAIR_ROWS in (first, kind) else f"Give {option} to all, or to none."
            )
            kinds = f"source {name} has the kind {kind.name!r} and source {names[0]} has {first.name!r}"
            raise ValueError(printable(f"A mix needs one kind of row for its one collator, but {kinds}. {remedy}"))


def _require_one_template(names: list[str], sources: list[Rows]) -> None:
    owners = {
        tuple(table.template.as_written): name
        for name, source in zip(names, sources, strict=True)
        for table in whole_tables(table_of(source))
        if isinstance(table, ChatTable) and table.template.as_written
    }
    if len(owners) > 1:
        first, second, *_ = owners.values()
        raise ValueError(
            printable(
                f"Sources {first} and {second} have different chat templates, but a model is saved and prompted with "
                "one. Give all conversations the same chat_template."
            )
        )


def whole_tables(table: RowTable) -> list[CorpusTable]:
    """List the tables of the corpora from which a table takes rows, without reading any."""
    if isinstance(table, Selection):
        return whole_tables(table.base)
    if isinstance(table, MixTable):
        return [each for at in table.used for each in whole_tables(table_of(table.sources[at]))]
    assert isinstance(table, CorpusTable)
    return [table]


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


def _phase(weights: Any, total_tokens: float | None, names: list[str]) -> Phase:
    require(total_tokens is None or 0 < total_tokens < math.inf, "total_tokens", "positive", total_tokens)
    require(weights is not None or total_tokens is None, "total_tokens", "given with weights", total_tokens)
    return Phase(None if weights is None else _shares(weights, names), total_tokens)


def _used_in(phases: list[Phase], sources: int) -> list[int]:
    """Return the numbers of the sources that have a share in any of these phases."""
    return [at for at in range(sources) if any(phase.shares is None or phase.shares[at] for phase in phases)]


def _shares(given: Any, names: list[str]) -> list[float]:
    if isinstance(given, Mapping):
        given = {str(name): weight for name, weight in given.items()}
        require(given.keys() == set(names), "weights", f"one for each of {names}", given)
        given = checked("weights", [given[name] for name in names], Iterable[float])
    require(len(given) == len(names), "weights", f"one for each of the {len(names)} datasets", given)
    valid = all(0 <= weight < math.inf for weight in given) and sum(given) > 0
    require(valid, "weights", "finite, at least 0, and not all 0", given)
    return [weight / sum(given) for weight in given]


class MixTable(RowTable):
    """Reads its rows from the source datasets, not from their tables, so that a subclass's `__getitem__` holds."""

    against: list[RowTable] | None = None  # what the mix was deduplicated against, if it was deduplicated

    def __init__(self, names: list[str], sources: list[Rows], phases: list[Phase], seed: int | None) -> None:
        self.names, self.sources, self.phases, self.seed = names, sources, phases, seed
        self.shares, self.total_tokens = phases[0]
        self.budget = self.total_tokens  # the user's `total_tokens`, or a split's part of it
        self.used, self.has_phases = _used_in(phases, len(sources)), len(phases) > 1
        tables = [table_of(sources[at]) for at in self.used]
        self.corpora = [corpus for table in tables for corpus in table.corpora]
        self.kind, self.longest = tables[0].kind, max(table.longest for table in tables)
        self.is_customized = any(map(is_customized, sources))
        self.removed = frozenset.intersection(*(table.removed for table in tables))
        self.is_split = all(table_of(source).is_split for source in sources)

    def over(self, sources: list[Rows], total_tokens: float | None) -> "MixTable":
        """Return a mix of other sources with the same names, shares, later phases, seed and budget."""
        table = MixTable(self.names, sources, [Phase(self.shares, total_tokens), *self.phases[1:]], self.seed)
        table.against, table.budget = self.against, self.budget
        return table

    def with_corpus_tables(self, change: Callable[[CorpusTable], CorpusTable]) -> RowTable:
        return self._with_tables(lambda table: table.with_corpus_tables(change))

    def for_evaluation(self) -> RowTable:
        table = self._with_tables(lambda table: table.for_evaluation())
        return self if table.sources == self.sources else table

    def corpus_rows(self, rows: np.ndarray | None) -> list[tuple[CorpusTable, np.ndarray | None]]:
        own = dict.fromkeys(self.used) if rows is None else {at: drawn for at, _, drawn in self.by_source(rows)}
        return [each for at in own for each in table_of(self.sources[at]).corpus_rows(own[at])]

    @contextlib.contextmanager
    def naming(self, at: int) -> Iterator[None]:
        """Put a source's name before its error. A bad record or file has an error of its own, which names the file."""
        try:
            yield
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise ValueError(f"{self.source_name(at)}: {error}") from error

    def by_file(self) -> list[FileCounts]:
        return [counts for at in self.used for counts in table_of(self.sources[at]).by_file()]

    @cached_property
    def size(self) -> int:
        return len(self._drawn[0])

    def lengths(self, rows: np.ndarray | None) -> np.ndarray:
        lengths = np.empty(self.size if rows is None else len(rows), narrow_type(self.longest))
        for at, places, drawn in self.by_source(rows):
            lengths[places] = table_of(self.sources[at]).lengths(drawn)
        return lengths

    def items(self, rows: list[int]) -> Items:
        source_of, row_in_source = self._drawn[0].data, self._drawn[1].data  # faster to index than arrays
        sources, wanted = [source_of[row] for row in rows], defaultdict(list)
        for row in rows:
            wanted[source_of[row]].append(row_in_source[row])
        read = Rows.__getitems__ if self.is_customized else lambda source, own: table_of(source).items(own)
        return interleaved({at: read(self.sources[at], own) for at, own in wanted.items()}, sources)

    def portions(self, row: int) -> list[Portion]:
        at = self._drawn[0].item(row)
        found = table_of(self.sources[at]).portions(self._drawn[1].item(row))
        return [portion._replace(source=self.names[at]) for portion in found]

    def counts(self, rows: np.ndarray | None) -> dict[str, Any]:
        totals, dropped = Counter[str](), Counter[str]()
        tokens, passes = [0] * len(self.sources), [0.0] * len(self.sources)
        scored = [0] * len(self.sources)
        has_conversations = any(table.has_masks for table, _ in self.corpus_rows(None))
        for at, _, drawn in self.by_source(rows):
            drawn.sort()  # in place, which spares a copy when counting
            whole, table = self._whole_sources[at], table_of(self.sources[at])
            report, own = whole.report, table.counts_with_copies(drawn)
            totals.update({name: own.get(name, 0) for name in _SUMMED}, documents=report.documents)
            if has_conversations:
                scored[at] = sum(each.scored_tokens(own_rows) for each, own_rows in table.corpus_rows(drawn))
            dropped.update(report.dropped)
            dropped["not drawn into the mix"] += report.tokens_served - own["tokens_served"]
            tokens[at] = int(table.lengths(drawn).sum())
            passes[at] = float(tokens[at] / narrow_lengths(whole).sum())
        sources = {
            name: {"tokens": tokens[at], "share": tokens[at] / max(sum(tokens), 1), "passes": passes[at]}
            | ({"tokens_scored": scored[at]} if has_conversations else {})
            for at, name in enumerate(self.names)
        }
        total_scored = sum(scored) if has_conversations else None
        return {**totals, "tokens_scored": total_scored, "dropped": dropped, "passes": passes, "sources": sources}

    def identity(self, rows: np.ndarray | None) -> Any:
        return self._identity(self.phase_rows() if rows is None else [rows])

    def phase_rows(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(self._drawn[2])))

    def phase_fingerprints(self) -> list[str]:
        phases = self.phase_rows()
        identities = (self._identity(phases[: at + 1]) for at in range(len(phases)))
        return [digest(rows.stop, self.kind.name, each, []) for rows, each in zip(phases, identities, strict=True)]

    def describe(self, name: str) -> str:
        first = f", {self.phases[0]}" if self.shares else ""
        are_named = self.names != list(map(str, range(len(self.names))))
        sources = dict(zip(self.names, self.sources, strict=True)) if are_named else self.sources
        return f"{name}({sources}{first})" + "".join(f".then({phase})" for phase in self.phases[1:])

    def collator(self, options: CollatorOptions) -> Any:
        widest = next(self.sources[at] for at in self.used if table_of(self.sources[at]).longest == self.longest)
        return widest.collator(**changed(options))

    def origins(self, rows: np.ndarray) -> np.ndarray:
        origins = np.empty(len(rows), np.int64)
        for at, places, drawn in self.by_source(rows):
            origins[places] = table_of(self.sources[at]).origins(drawn).astype(np.int64) * len(self.sources) + at
        return origins

    def isolated(self, rows: np.ndarray) -> RowTable:
        table = copy.copy(self)
        table.sources = list(self.sources)
        table._drawn, table._whole_sources = self._drawn, self._whole_sources
        for at, _, drawn in self.by_source(rows):
            table.sources[at] = with_table(self.sources[at], table_of(self.sources[at]).isolated(drawn))
        return table

    def by_source(self, rows: np.ndarray | None) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each used source's number, a mask of the `rows` that come from it, and their numbers in that source."""
        sources, drawn = (array if rows is None else array[rows] for array in self._drawn[:2])
        for at in self.used:
            places = sources == at
            yield at, places, drawn[places]

    def _with_tables(self, change: Callable[[RowTable], RowTable]) -> "MixTable":
        """Return this mix with `change` applied to the table of each source that has a share."""
        sources = list(self.sources)
        for at in self.used:
            with self.naming(at):
                sources[at] = with_table(sources[at], change(table_of(sources[at])))
        return self.over(sources, self.total_tokens)

    def _identity(self, phases: list[Any]) -> tuple:
        """Return the identity of the first phases, each of which is given as a range or an array of its rows."""
        counts = []
        for rows in phases:
            sources = self._drawn[0][slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
            counts.append([int(np.count_nonzero(sources == at)) for at in range(sources.max(initial=-1) + 1)])
        used = _used_in(self.phases[: len(phases)], len(self.sources))
        return [self._whole_sources[at].fingerprint for at in used], counts[0], self.seed, *counts[1:]

    @cached_property
    def _whole_sources(self) -> list[Rows]:
        """Return the sources as they were before `isolated`, after which they serve only some rows."""
        return self.sources

    @cached_property
    def _drawn(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return each row's source, its number in that source, and the row at which each phase starts or ends."""
        require_one_vocabulary(self.corpora, "The sources of a mix")
        sources, rows = zip(*map(interleave, self._draw_phases()), strict=True)
        return np.concatenate(sources), np.concatenate(rows), [0, *itertools.accumulate(map(len, rows))]

    def _draw_phases(self) -> Iterator[dict[int, np.ndarray]]:
        """Yield, for each phase, the rows that fill each source's share. A source goes on where it stopped."""
        lengths = {at: self._source_lengths(at) for at in self.used}
        fresh = {at: self._fresh_tokens(at, lengths[at]) for at in self.used}
        tokens, rows = dict.fromkeys(self.used, 0), dict.fromkeys(self.used, 0)  # that earlier phases have drawn
        for number, phase in enumerate(self.phases):
            drawn = {}
            for at, wanted in phase.wanted({at: max(fresh[at] - tokens[at], 0) for at in self.used}).items():
                drawn[at] = self._draw(at, lengths[at], tokens[at] + wanted)[rows[at] :]
                tokens[at] += int(lengths[at][drawn[at]].sum(dtype=np.int64))
                rows[at] += len(drawn[at])
                if not len(drawn[at]):
                    self._refuse_no_row(at, number, wanted)
            # A test split has a budget but no total, since it must repeat no row.
            limit = self.budget if number == 0 and phase.total_tokens is None else None
            yield drawn if limit is None else self._within_limit(drawn, lengths, limit)
        for at in self.used:
            if tokens[at] > fresh[at]:
                self._warn_of_repeats(at, tokens[at], fresh[at])

    def _source_lengths(self, at: int) -> np.ndarray:
        with self.naming(at):
            if not len(lengths := narrow_lengths(self.sources[at])):
                raise ValueError("It is empty. Leave it out, or give it weight 0.")
        return lengths

    def _within_limit(self, drawn: dict[int, np.ndarray], lengths: dict[int, np.ndarray], limit: float) -> dict:
        """Keep the first rows of each source, in its share, so that together they have at most `limit` tokens."""
        assert self.shares
        sizes = {at: lengths[at][rows].astype(np.int64) for at, rows in drawn.items()}
        # A row is due when the mix has grown so far that half of the row fits into its source's share.
        due = np.concatenate([(np.cumsum(own) - own / 2) / self.shares[at] for at, own in sizes.items()])
        order = np.argsort(due, kind="stable")
        fitting = order[np.cumsum(np.concatenate(list(sizes.values()))[order]) <= limit]
        if not len(fitting):
            raise ValueError(f"The test split gets {limit:.3g} of the mix's tokens, under one row. Hold out more.")
        counts = Counter(np.repeat(list(drawn), list(map(len, drawn.values())))[fitting].tolist())
        for at in drawn.keys() - counts.keys():
            logger.warning(
                f"{self.source_name(at)} gets no row of the test split's {limit:,.0f} tokens. Hold out more."
            )
        return {at: rows[: counts[at]] for at, rows in drawn.items() if counts[at]}

    def _fresh_tokens(self, at: int, lengths: np.ndarray) -> int:
        """Count the tokens that a source can give before it repeats a row."""
        return int(lengths.sum())

    def _draw(self, at: int, lengths: np.ndarray, tokens: float) -> np.ndarray:
        return draw(lengths, tokens, "mix", self.seed, at)

    def _refuse_no_row(self, at: int, phase: int, tokens: float) -> None:
        when = f" in phase {phase + 1}" if self.has_phases else ""
        remedy = "Raise its weight or total_tokens." if tokens else "A source is used up, so give it total_tokens."
        raise ValueError(f"{self.source_name(at)} gets {tokens:.3g} tokens{when}, under one row. {remedy}")

    def _warn_of_repeats(self, at: int, tokens: int, fresh: int) -> None:
        logger.warning(f"{self.source_name(at)} is repeated: {tokens / fresh:.3g} passes fill its share.")

    def source_name(self, at: int) -> str:
        return printable(f"Source {self.names[at]} of the mix ({self.sources[at].files[0]})")


def draw(lengths: np.ndarray, tokens: float, *seed: object) -> np.ndarray:
    """Return whole shuffled passes over the rows and then a random sample, as close to `tokens` as whole rows get."""

    def shuffled(nth: int) -> Iterator[np.ndarray]:
        return (permute(numbers_in(block), size, *seed, nth) for block in blocks(size))

    size = len(lengths)
    passes, rest = divmod(tokens, int(lengths.sum()))
    sample, sampled = [], 0
    for rows in shuffled(int(passes)):
        sizes = lengths[rows]
        ends = sampled + np.cumsum(sizes, dtype=np.int64)
        sample.append(rows[ends - sizes / 2 <= rest].astype(narrow_type(size)))
        sampled = ends.item(-1)
        if sampled > rest:
            break
    parts = itertools.chain(*map(shuffled, range(int(passes))), sample)
    return joined(parts, int(passes) * size + sum(map(len, sample)), size)


def interleave(drawn: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and the row at each place of the mix, with every source's rows spread evenly.

    The nth of a source's n rows is due at the time (nth + 0.5) / n. At equal times, the earlier source comes first.
    """
    total = sum(map(len, drawn.values()))
    sources = np.empty(total, narrow_type(max(drawn)))
    rows, at = np.empty(total, np.result_type(*{own.dtype for own in drawn.values()})), 0
    for block in blocks(total):
        due = {source: _due(len(own), block.start / total, block.stop / total) for source, own in drawn.items()}
        times = np.concatenate([(nth + 0.5) / len(drawn[source]) for source, nth in due.items()])
        order, places = np.argsort(times, kind="stable"), slice(at, at + len(times))
        sources[places] = np.repeat(list(due), list(map(len, due.values())))[order]
        rows[places] = np.concatenate([drawn[source][nth] for source, nth in due.items()])[order]
        at = places.stop
    return sources, rows


def _due(count: int, start: float, stop: float) -> np.ndarray:
    """Return those of `count` evenly spread rows that are due from the time `start` until before `stop`."""
    first, end = (bisect_left(range(count), time, key=lambda nth: (nth + 0.5) / count) for time in (start, stop))
    return np.arange(first, end)


def with_tails(test: Rows) -> Rows:
    """Add the truncated rest of each document to a dataset's or mix's first test split, so evaluation drops nothing."""
    table = table_of(test)
    if isinstance(table, MixTable):
        return with_table(test, table.over(list(map(with_tails, table.sources)), table.total_tokens))
    if not isinstance(table, Selection):  # a split by document, which truncates nothing
        return test
    base, (split,) = table.base, table.selectors
    if not (isinstance(base, TextTable) and base.options.chunking == "truncate" and isinstance(split, RowSplit)):
        return test
    return with_table(test, Selection(base.with_options(chunking="split"), _DocumentRows(split)))


class _DocumentRows(NamedTuple):
    """Selects all rows of the documents that `split` selects when each document is truncated to one row."""

    split: RowSplit

    def apply(self, table: RowTable, rows: np.ndarray | None) -> np.ndarray:
        assert isinstance(table, TextTable) and rows is None
        chunking, documents = table.chunking, table.chunking.layout.documents
        mask = self.split.mask(documents.total, table.split_remedy)
        parts = [mask[documents.containing(chunking.take(block).starts)] for block in chunking.in_blocks(None)]
        return where(np.concatenate(parts))

    def key(self) -> tuple:
        return "documents", *self.split

    def __str__(self) -> str:
        return str(self.split)
