"""Mixes several datasets into one, in which each has its share of the tokens."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hf_multifile.checks import checked, require, strict
from hf_multifile.data.collators import MASKED_ROWS, PAIR_ROWS
from hf_multifile.data.duplicates import deduplicate
from hf_multifile.data.mixing import MixTable, Phase
from hf_multifile.data.overlaps import decontaminate
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.data.rows import Rows, served_table, table_of, tables_against, with_table
from hf_multifile.data.selection import base_of, rows_in_base
from hf_multifile.data.table import Table
from hf_multifile.errors import printable


class Mix(Rows):
    """Serves rows that are drawn from several datasets and interleaved. `mix` makes one."""

    def __init__(self, table: MixTable, given: dict[str, Rows]) -> None:
        super().__init__(table)
        self._given = given  # each source keeps its class and attributes through a split

    @property
    def sources(self) -> dict[str, Rows]:
        """Return the source datasets by name. Pass this as `eval_dataset` to get a loss for each.

        After `select`, each source has only its selected rows.
        """
        table, whole = table_of(self), base_of(table_of(self))
        assert isinstance(whole, MixTable)
        named = zip(whole.part_names, whole.parts, strict=True)
        sources = {name: with_table(self._given[name], part) for name, part in named}
        if table is whole:
            return sources
        parts = whole.by_part(rows_in_base(table, np.arange(table.size)))
        return {whole.part_names[at]: sources[whole.part_names[at]].select(own) for at, _, own in parts}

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
            weights = dict.fromkeys(table.part_names, 0) | {str(name): weight for name, weight in weights.items()}
        phases = [*table.phases, _phase(weights, total_tokens, table.part_names)]
        longer = MixTable(table.part_names, table.parts, phases, table.seed)
        longer.against, longer.benchmarks, longer.budget = table.against, table.benchmarks, table.budget
        result: Table = longer
        if longer.used != table.used:  # a source that had no weight takes part now
            result = longer if table.against is None else deduplicate(longer, table.against)
            result = decontaminate(result, list(table.benchmarks)) if table.benchmarks else result
        return with_table(self, result)

    @functools.wraps(Rows.decontaminate)
    def decontaminate(self, against: Rows | Sequence[Rows]) -> "Mix":
        table = decontaminate(table_of(self), others := tables_against(against))
        assert isinstance(table, MixTable)
        table.benchmarks = (*table.benchmarks, *others)
        return with_table(self, table)

    def deduplicate(self, against: Rows | Sequence[Rows] | None = None) -> "Mix":
        """Return a mix whose sources share no document with each other, or with `against`. The earlier one keeps it."""
        table = deduplicate(table_of(self), others := tables_against(against))
        assert isinstance(table, MixTable)
        table.against = [*(table.against or []), *others]
        return with_table(self, table)

    @functools.wraps(Rows.collator)
    def collator(self, **options: Any) -> Any:
        table = table_of(self)
        widest = next(
            name for name, each in zip(table.names, table.sources, strict=True) if each.longest == table.longest
        )
        return self._given[widest].collator(**options)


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
    for name, dataset in zip(names, sources, strict=True):
        require(name.isprintable(), "a source's name", "free of control characters, since logs show it", name)
        require(isinstance(dataset, Rows), "every source", "a dataset of hf_multifile", type(dataset))
        if table_of(dataset).has_phases:
            raise ValueError("A mix with phases cannot be a source of another mix. Put all sources into one mix.")
    _require_one_kind(names, sources)
    _require_one_template(names, sources)
    table = MixTable(names, list(map(served_table, sources)), [_phase(weights, total_tokens, names)], seed)
    return Mix(table, dict(zip(names, sources, strict=True)))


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
        tuple(each.template.as_written): name
        for name, source in zip(names, sources, strict=True)
        for each in table_of(source).sources
        if isinstance(each, ChatSource) and each.template.as_written
    }
    if len(owners) > 1:
        first, second, *_ = owners.values()
        raise ValueError(
            printable(
                f"Sources {first} and {second} have different chat templates, but a model is saved and prompted with "
                "one. Give all conversations the same chat_template."
            )
        )


def _phase(weights: Any, total_tokens: float | None, names: list[str]) -> Phase:
    require(total_tokens is None or 0 < total_tokens < math.inf, "total_tokens", "positive", total_tokens)
    require(weights is not None or total_tokens is None, "total_tokens", "given with weights", total_tokens)
    return Phase(None if weights is None else _shares(weights, names), total_tokens)


def _shares(given: Any, names: list[str]) -> list[float]:
    if isinstance(given, Mapping):
        given = {str(name): weight for name, weight in given.items()}
        require(given.keys() == set(names), "weights", f"one for each of {names}", given)
        given = checked("weights", [given[name] for name in names], Iterable[float])
    require(len(given) == len(names), "weights", f"one for each of the {len(names)} datasets", given)
    valid = all(0 <= weight < math.inf for weight in given) and sum(given) > 0
    require(valid, "weights", "finite, at least 0, and not all 0", given)
    return [weight / sum(given) for weight in given]
