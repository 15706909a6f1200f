"""Deduplicating a warm cache."""

import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Results, in_process
from hf_multifile import MultiFileDataset, tokenizer_from_vocab

_WORDS = 1000


def _deduplicating(documents: int, tokens: int) -> dict[str, float]:
    """Time the first `len()` of a deduplicated dataset, in which every tenth document is a copy, and trace its peak."""
    with tempfile.TemporaryDirectory() as folder:
        vocabulary, corpus = Path(folder, "vocabulary.txt"), Path(folder, "corpus.txt")
        words = np.array([f"w{number}" for number in range(_WORDS)], object)
        vocabulary.write_text("\n".join(["<s>", "<e>", "<unk>", *words]))
        rng = np.random.default_rng(0)
        with corpus.open("w") as file:
            for _ in range(documents // 10):
                lines = [" ".join(each) + "\n" for each in words[rng.integers(_WORDS, size=(9, tokens))]]
                file.writelines([*lines, lines[0]])
        tokenizer = tokenizer_from_vocab(vocabulary)
        make = partial(MultiFileDataset, corpus, tokenizer, 1024, sample_by="line", token_cache_dir=folder)
        make().prepare()
        times, planned = [], set(Path(folder).glob("*/*/arrays/*"))

        def forget() -> MultiFileDataset:
            for path in set(Path(folder).glob("*/*/arrays/*")) - planned:
                path.unlink()
            len(fresh := make())
            return fresh

        for _ in range(3):
            dataset = forget()
            start = time.process_time()
            len(dataset.deduplicate())
            times.append(time.process_time() - start)
        dataset = forget()
        tracemalloc.start()
        len(unique := dataset.deduplicate())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert unique.report.dropped["duplicates"] == documents // 10 * tokens
    return {
        "million tokens a second": documents * tokens / sorted(times)[1] / 1e6,
        "peak MB": peak / 1e6,
    }


def deduplicating(flags: Any) -> Results:
    return {
        f"deduplicating {documents:,} documents of {tokens:,} tokens": in_process(_deduplicating, documents, tokens)
        for documents, tokens in ((30_000, 1000), (1_000_000, 10))
    }
