"""Makes the rest of an epoch: the rows of all that a dataset holds and that the epoch has not served."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_multifile.data.arrays import offsets
from hf_multifile.data.content import Content, times_served
from hf_multifile.data.mixing import MixTable, Phase, Supply
from hf_multifile.data.ranges import Filter, Found
from hf_multifile.data.selection import layers
from hf_multifile.data.source import Source
from hf_multifile.data.table import Joined, Table


def rest_of(table: Table, served: Content, phase: int = 0, tokens_done: int = 0) -> Table:
    """Return what is left to serve. A mix goes on in a `phase` that has had so many tokens, and has its later ones."""
    named = sources_to_serve(table)
    found = Found(times_served, [source for _, source in named], served)
    if not isinstance(table, MixTable):
        rest = Joined([only(source, found, at, 1) for at, (_, source) in enumerate(named)])
        rest.names = [name for name, _ in named]
        return rest
    numbers: dict[str, list[int]] = {}
    for at, (name, _) in enumerate(named):
        numbers.setdefault(name, []).append(at)
    parts = list(table.parts)
    for at in table.used:
        own = numbers[table.part_names[at]]
        passes = _passes_begun([found.of(each) for each in own])
        turns = [Joined([only(named[each][1], found, each, below) for each in own]) for below in sorted({1, passes})]
        parts[at] = Joined([*turns, parts[at]])
    shares, total = table.phases[phase]
    over = [Phase(each.shares or [1] * len(parts), 0) for each in table.phases[:phase]]
    current = Phase(shares, total and max(total - tokens_done, 0))
    return _RestOfMix(table.part_names, parts, [*over, current, *table.phases[phase + 1 :]], table.seed, phase)


def sources_to_serve(table: Table) -> list[tuple[Any, Source]]:
    """Return sources of all that an epoch may serve, each with its name. A mix may draw on all of its parts."""
    if not isinstance(table, MixTable):
        return layers(table)
    return [(table.part_names[at], source) for at in table.used for _, source in layers(table.parts[at])]


def count_unseen(table: Table, served: Content) -> tuple[int, int]:
    """Count the positions that an epoch may serve and `served` lacks, and then all of them."""
    sources = [source for _, source in sources_to_serve(table)]
    found, unseen, total = Found(times_served, sources, served), 0, 0
    for ranges in map(found.of, range(len(sources))):
        lengths = ranges["stop"] - ranges["start"]
        unseen, total = unseen + int(lengths[ranges["count"] == 0].sum()), total + int(lengths.sum())
    return unseen, total


def only(source: Source, found: Found, at: int, below: int | None = None) -> Source:
    """Return a source of just some ranges that were found in its rows, which may be none."""
    filters = (Filter(found, at, True, below=below),)
    return source.with_options(drop_remainder=False).changed(filters=filters, given=None, may_be_empty=True)


def _passes_begun(found: list[np.ndarray]) -> int:
    """Return how many passes over a part have begun, from the counts of the tokens that were served."""
    served = (ranges := np.concatenate(found)).compress(ranges["count"] > 0)
    lengths = served["stop"] - served["start"]
    return math.ceil(lengths @ served["count"] / lengths.sum()) if len(served) else 1


class _RestOfMix(MixTable):
    """Draws from each part its unseen rows first, then what its last pass has left, and then all of it again."""

    def __init__(self, names: list[str], parts: list[Table], phases: list[Phase], seed: int | None, phase: int) -> None:
        super().__init__(names, parts, phases, seed)
        self.phase, self.budget = phase, None

    def supply(self, at: int) -> Supply:
        part = self.parts[at]
        assert isinstance(part, Joined)
        return Supply(part, list(_ranges([turn.size for turn in part.parts])), "rest", self.seed, at)

    def refuse_no_row(self, at: int, phase: int, tokens: float) -> None:
        if phase > self.phase:
            super().refuse_no_row(at, phase, tokens)

    def describe_repeats(self, tokens: int, fresh: int) -> str:
        return f"it has {fresh:,} unseen tokens, and its share is {tokens:,}"


def _ranges(sizes: list[int]) -> Iterator[range]:
    edges = offsets(sizes).tolist()
    return map(range, edges, edges[1:])
