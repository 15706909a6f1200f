"""Starts on seeded samples of a corpus, while the rest is tokenized.

Samples of one seed hold each other. Each serves what the earlier ones have not, and the rest of the first epoch follows
as after a change of the data. So the order never depends on timing: when rows are not ready, the stream waits.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from hf_multifile.cache.cursor import Take, tears
from hf_multifile.checks import require, strict
from hf_multifile.compat import sharded_by_accelerate
from hf_multifile.data.arrays import blocks, numbers_in
from hf_multifile.data.collators import Item
from hf_multifile.data.content import content_of
from hf_multifile.data.hashes import reader_of
from hf_multifile.data.ranges import Filter, Found, as_ranges
from hf_multifile.data.rest import rest_of
from hf_multifile.data.rows import Advising, Rows, served_table, table_of
from hf_multifile.data.sections import anchors
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.data.text_rows import TextSource
from hf_multifile.options import CollatorOptions, changed, describes, options_from
from hf_multifile.utils import permute

_ROWS_BETWEEN_CHECKS = 16


class RowStream(Advising, torch.utils.data.IterableDataset):
    """Serves a dataset's rows as an endless shuffled stream. `Rows.stream` makes one.

    Each pass serves every token once, over all ranks and workers. Stop it with a step count.
    """

    # A Trainer that counts equal epochs sets this. It takes the number of rows, and returns the first pass's order.
    first_pass: Callable[[int], Iterator[np.ndarray]] | None = None

    def __init__(self, dataset: Rows, min_pool_size: int, seed: int | None) -> None:
        require(min_pool_size >= 1, "min_pool_size", "at least 1", min_pool_size)
        self.dataset, self.min_pool_size, self.seed = dataset, min_pool_size, seed
        self._pickled_ranks: tuple[int, int] | None = None
        # Only whole texts can be sampled. A split, a mix or deduplication needs all documents before its first row.
        table, corpus = table_of(dataset), table_of(dataset).corpora[0]
        is_plain = isinstance(table, TextSource) and not (table.filters or corpus.take) and corpus.tokenizers
        self._files = corpus.sample(Take(0, 0)) if is_plain else None  # unlike a complete corpus, it pickles whole

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return self.__dict__ | {"_pickled_ranks": self._rank_and_ranks()}

    def __iter__(self) -> Iterator[Item]:
        rank, ranks = self._rank_and_ranks()
        worker = torch.utils.data.get_worker_info()
        first, step = (rank + ranks * worker.id, ranks * worker.num_workers) if worker else (rank, ranks)
        try:
            for table, rows in self._blocks():
                for nth, at in enumerate(range(first, len(rows), step)):
                    if nth % _ROWS_BETWEEN_CHECKS == 0:
                        self.advance()
                    yield from table.items(rows[at : at + 1])
                first = (first - len(rows)) % step
        finally:
            if not sys.is_finalizing():  # by then tokenizing has been stopped, and modules are half gone
                self.close()

    def __getitem__(self, key: Any) -> Item:
        raise TypeError(f"{type(self).__name__} has no index. {self._advice()}")

    def __repr__(self) -> str:
        return f"{self.dataset!r}.stream({self.min_pool_size}, seed={self.seed})"

    @property
    def fingerprint(self) -> str:
        """Return the dataset's fingerprint, after waiting for tokenizing to end."""
        return self.dataset.fingerprint

    @describes(CollatorOptions)
    @strict
    def collator(
        self,
        *,
        model: Any = None,
        pad_to_max_length: bool = True,
        pad_to_multiple_of: int | None = None,
        mlm_probability: float = 0.15,
        whole_word_mask: bool = False,
        seed: int | None = None,
        flatten: bool = False,
    ) -> Any:
        """Return the dataset's collator. By default it pads to one width, since accelerate joins the ranks' batches.

        Args:
        """
        return self.dataset.collator(**changed(options_from(CollatorOptions, locals())))

    def close(self) -> None:
        """Stop tokenizing in the background. The finished pieces stay, and iterating again goes on from them."""
        for corpus in table_of(self.dataset).corpora:
            corpus.stop()

    def advance(self) -> None:
        """Have the rest tokenized in the background, and raise the first error in it. This does not wait."""
        for corpus in table_of(self.dataset).corpora:
            corpus.advance()

    def sample(self, tokens: int) -> Source | None:
        """Return the rows of a sample of at least so many tokens, or None if that would be the whole dataset."""
        whole = served_table(self.dataset)
        if self._files is None or not isinstance(whole, Source):
            return None
        documents = copy.copy(whole.documents)
        documents.corpus = self._files.sample(Take(tokens, self.seed or 0, is_early=True))
        with whole.documents.corpus.starting_over_on_error():
            documents.corpus.finish()
        if documents.corpus.token_index.tokens < tokens:
            return None
        source = whole.changed(documents=documents, may_be_empty=True)
        files = documents.corpus.listing.files
        torn = [at for at, file in enumerate(files) if tears(documents.corpus.reader, file, file.stamp()[0] or 0)]
        return source.filtered(Filter(Found(_torn_ends, [source], torn), 0, False)) if torn else source

    def next_sample(self, after: int) -> tuple[int, Source] | None:
        """Return the sample that follows one of so many tokens, with its own number, or None if the rest follows."""
        tokens = 2 * after or self.min_pool_size * table_of(self.dataset).longest
        while (source := self.sample(tokens)) and source.size < self.min_pool_size:
            tokens = 2 * source.documents.index.tokens
        return (source.documents.index.tokens, source) if source else None

    def shuffled(self, size: int, nth: int = 0) -> Iterator[np.ndarray]:
        return (permute(numbers_in(block), size, "pass", self.seed, nth) for block in blocks(size))

    def _blocks(self) -> Iterator[tuple[Table, np.ndarray]]:
        """Yield the stream in blocks of rows, each with the table that has them."""
        whole, served, tokens = served_table(self.dataset), list[Source](), 0
        while not self.first_pass and (found := self.next_sample(tokens)):
            tokens, table = found[0], rest_of(found[1], content_of(served, True)) if served else found[1]
            yield from ((table, rows) for rows in self.shuffled(table.size))
            served = served + table.sources
        table = rest_of(whole, content_of(served, True)) if served else whole
        yield from ((table, rows) for rows in (self.first_pass or self.shuffled)(table.size))
        for nth in itertools.count(1):
            yield from ((whole, rows) for rows in self.shuffled(whole.size, nth))

    def _advice(self) -> str:
        return "A stream is endless, so use stream.dataset, or hf_multifile.to_hf_dataset(stream.dataset)."

    def _rank_and_ranks(self) -> tuple[int, int]:
        if sharded_by_accelerate(self, "dataset"):
            return 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._pickled_ranks or (0, 1)


def _torn_ends(sources: list[Source], origins: np.ndarray, files: list[int]) -> Iterator[np.ndarray]:
    """Find what lies outside the whole sections of each part of these files.

    The whole file has all the other sections too, so it knows them as served. The ends come with the rest.
    """
    documents = sources[0].documents
    file_of = np.array([origin.file for origin in documents.index.whole.origins])
    for number in np.flatnonzero(np.isin(file_of, files)[documents.table["origin"]]).tolist():
        start, width, size, head = (int(documents.table[name][number]) for name in ("start", "width", "size", "head"))
        inner = [start + head + at for at in anchors(reader_of(documents, number), size)] or [start + width]
        ranges = as_ranges(np.array([start, inner[-1]]), np.array([inner[0], start + width]))
        yield ranges.compress(ranges["start"] < ranges["stop"])
