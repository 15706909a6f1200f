"""Several datasets as one, each with its share of the tokens."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hf_multifile.data.base import Item, Rows, Tally
from hf_multifile.data.permutation import permute
from hf_multifile.data.report import Report
from hf_multifile.options import require
from hf_multifile.tokens.corpus import Corpus
from hf_multifile.tokens.store import Location

logger = logging.getLogger(__name__)


def mix(datasets: Sequence[Rows], weights: Sequence[float], *, total_tokens: int | None = None, seed: int = 0) -> "Mix":
    """One dataset in which each source has its weight's share of the tokens, to within half a row.

    Tokens are counted as `lengths`. By default the mix is as long as it can be with no row repeated; with
    `total_tokens` a source that is too small is repeated, and says so. A source of weight 0 is never read.
    """
    datasets, weights = list(datasets), [float(weight) for weight in weights]
    require(len(weights) == len(datasets), "weights", f"one for each of the {len(datasets)} datasets", weights)
    valid = all(0 <= weight < math.inf for weight in weights) and sum(weights) > 0
    require(valid, "weights", "finite, at least 0, and not all 0", weights)
    require(total_tokens is None or total_tokens > 0, "total_tokens", "positive", total_tokens)
    for dataset in datasets:
        require(isinstance(dataset, Rows), "every source", "a dataset of hf_multifile", type(dataset))
    kinds = [dataset._kind for dataset in datasets]
    require(len(set(kinds)) == 1, "the sources' kind of row", "the same, since they share a collator", kinds)
    return Mix(datasets, [weight / sum(weights) for weight in weights], total_tokens, seed)


def draw(lengths: np.ndarray, tokens: float, *seed: object) -> np.ndarray:
    """Whole passes and then a random sample of the rows, as close to `tokens` as whole rows get."""
    passes, rest = divmod(tokens, int(lengths.sum()))
    orders = [permute(np.arange(len(lengths)), len(lengths), *seed, turn) for turn in range(int(passes) + 1)]
    sizes = lengths[orders[-1]]
    orders[-1] = orders[-1][np.cumsum(sizes) - sizes / 2 <= rest]
    return np.concatenate(orders)


class Mix(Rows):
    def __init__(self, sources: list[Rows], shares: list[float], total_tokens: int | None, seed: int) -> None:
        self._sources, self._shares, self._total_tokens, self._seed = sources, shares, total_tokens, seed
        self._used = [at for at, share in enumerate(shares) if share]

    def __len__(self) -> int:
        return len(self._plan[0])

    @cached_property
    def lengths(self) -> np.ndarray:
        """The length of every row. No token is read."""
        (sources, rows), lengths = self._plan, np.empty(len(self), np.int64)
        for at in self._used:
            lengths[sources == at] = self._sources[at].lengths[rows[sources == at]]
        return lengths

    @property
    def report(self) -> Report:
        """What became of every token, and the passes over each source. It prints as a table."""
        tally, reports = self._tally(np.arange(len(self))), [self._sources[at].report for at in self._used]
        dropped = sum((Counter(report.dropped) for report in reports), Counter[str]())
        dropped["not drawn into the mix"] += sum(report.tokens_served for report in reports) - tally.served
        drawn = np.bincount(self._plan[0], self.lengths, len(self._sources))
        passes = [float(n / source.lengths.sum()) if n else 0.0 for n, source in zip(drawn, self._sources, strict=True)]
        return self._report(sum(report.documents for report in reports), tally, dropped, passes=passes)

    def collator(self, **options: Any) -> Any:
        """The collator of the source with the longest rows."""
        sources = [self._sources[at] for at in self._used]
        return max(sources, key=lambda s: getattr(s, "block_size", getattr(s, "max_length", 0))).collator(**options)

    def train_test_split(self, test_size: float, seed: int = 0) -> dict[str, "Mix"]:
        """Splits every source and mixes each side, so that no repeated row is on both. Sizes are approximate."""
        fraction = test_size / len(self) if test_size >= 1 else test_size
        splits = [source.train_test_split(fraction, seed) for source in self._sources]
        total = int(self.lengths.sum()) if self._total_tokens or self._choices else 0
        totals = {"train": round(total * (1 - fraction)) or None, "test": None}
        return {side: Mix([s[side] for s in splits], self._shares, totals[side], self._seed) for side in totals}

    @property
    def _kind(self) -> str:
        return self._sources[0]._kind

    def _corpora(self) -> list[Corpus]:
        return [corpus for at in self._used for corpus in self._sources[at]._corpora()]

    @cached_property
    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and its row there."""
        for corpus in self._corpora():
            corpus.open()
        if len({corpus.tokenizer_key for corpus in self._corpora()}) > 1:
            raise ValueError("The sources of a mix have different tokenizers, so equal ids would mean different text.")
        most = min(int(self._sources[at].lengths.sum()) / self._shares[at] for at in self._used)
        total, drawn = self._total_tokens or most, []
        for at in self._used:
            source, tokens = self._sources[at], total * self._shares[at]
            drawn.append(draw(source.lengths, tokens, "mix", self._seed, at))
            name = f"Source {at} of the mix ({source.files[0]})"
            if not len(drawn[-1]):
                raise ValueError(f"{name} gets {tokens:.3g} tokens, under one row. Raise its weight or total_tokens.")
            if len(drawn[-1]) > len(source):
                logger.warning(f"{name} is repeated: {tokens / source.lengths.sum():.3g} passes fill its share.")
        order = np.argsort(np.concatenate([(np.arange(len(rows)) + 0.5) / len(rows) for rows in drawn]), kind="stable")
        for choice in self._choices:
            order = order[choice.rows(len(order))]
        return np.repeat(self._used, [len(rows) for rows in drawn])[order], np.concatenate(drawn)[order]

    def _item(self, row: int) -> Item:
        return self._sources[self._plan[0][row]][self._plan[1][row]]

    def _locate(self, row: int) -> list[Location]:
        return self._sources[self._plan[0][row]].locate(self._plan[1][row])

    def _tally(self, rows: np.ndarray) -> Tally:
        tallies = []
        for at in self._used:
            if len(drawn := self._plan[1][rows][self._plan[0][rows] == at]):
                every, once = self._sources[at]._tally(drawn), self._sources[at]._tally(np.unique(drawn))
                tallies.append((once.served, every.added, every.repeated + every.served - once.served))
        return Tally(*map(sum, zip(*tallies, strict=True)))

    def _identity(self) -> Any:
        counts = np.bincount(self._plan[0]).tolist()
        return [self._sources[at].fingerprint for at in self._used], counts, int(self._seed)
