"""Arrays over all rows are narrow, and are worked on a block at a time. No result may show either."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import BOS, EOS, documents, rows, text, wrapping_tokenizer, write

from hf_multifile import Batching, MultiFileDataset, TokenBatchSampler, TokenStepSampler, mix
from hf_multifile.data import arrays
from hf_multifile.data.mixing import interleave

OPTIONS = [
    pytest.param({"drop_remainder": False}, marks=pytest.mark.slow),
    {"overlap": 3},
    {"chunking": "split"},
    pytest.param({"chunking": "split", "overlap": 2}, marks=pytest.mark.slow),
    {"chunking": "truncate", "min_tokens": 2},
    {"chunking": "pack"},
    {"mlm": True},
    pytest.param({"mlm": True, "chunking": "split"}, marks=pytest.mark.slow),
]


def at_each_block_size(monkeypatch, compute):
    whole = compute()
    for size in (3, 16):
        monkeypatch.setattr(arrays, "BLOCK", size)
        monkeypatch.setattr("hf_multifile.data.ranges.PARTITION", 8 * size)
        monkeypatch.setattr("hf_multifile.data.hashes._JOB", 100 * size)
        for folder in Path(os.environ["HF_MULTIFILE_CACHE"]).glob("*/*/arrays"):
            shutil.rmtree(folder)
        assert compute() == whole


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.mostly_slow
def test_rows_and_reports_do_not_depend_on_the_block_size(options, monkeypatch):
    def views():
        first, second = (MultiFileDataset(f"{n}.txt", tokenizer, 7, sample_by="line", **options) for n in (0, 1))
        chosen, mixed = first.select([*range(20), 3, 3]), mix([first, second], [3, 1], total_tokens=1500)
        found = [first, chosen, mixed, mix([first, second]), *first.train_test_split(0.3, by="document").values()]
        for whole in first, chosen, mixed:
            found += whole.train_test_split(0.3, by="row").values()
        found += [*mixed.train_test_split(0.3).values(), mix([chosen, second]).deduplicate()]
        return [(rows(view), view.lengths.tolist(), view.fingerprint, view.report.to_dict()) for view in found]

    tokenizer = wrapping_tokenizer()
    for number in (0, 1):
        lines = [*documents(40, 16, number), [BOS, 7], [8, EOS], [BOS, 9, EOS]]
        write(f"{number}.txt", "\n".join(map(text, random.Random(number).sample(lines, len(lines)))))
        MultiFileDataset(f"{number}.txt", tokenizer, 7, sample_by="line").prepare()
    at_each_block_size(monkeypatch, views)


@pytest.mark.parametrize("sort", ["none", "pool", "global"])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_cost": "sum"}, {"allow_overshoot": True}, {"drop_last": True}, {"tokens_per_step": 300}],
    ids=str,
)
def test_batches_do_not_depend_on_the_block_size(sort, options, monkeypatch):
    def epochs():
        sampler = (TokenStepSampler if batching.tokens_per_step else TokenBatchSampler)(lengths, batching)
        return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(2)]

    lengths = np.random.default_rng(0).integers(1, 30, 200)
    batching = Batching(120, sort=sort, pool_size=7, **options)
    at_each_block_size(monkeypatch, epochs)


@pytest.mark.parametrize("size", [126, 127, 128, 255, 256])
@pytest.mark.parametrize("chunking", ["concat", "split", "truncate", "pack"])
def test_lengths_are_int64_at_the_edges_of_narrow_types(size, chunking, tok):
    write("a.txt", "\n".join([text([9] * (size - 1))] * size))
    dataset = MultiFileDataset("a.txt", tok, size, chunking=chunking, sample_by="line")
    for view in dataset, dataset.train_test_split(1, by="row")["train"], mix([dataset, dataset]):
        assert view.lengths.dtype == np.int64
        assert (view.lengths**4).tolist() == [size**4] * len(view)
        assert view.report.tokens_served == (size - 1) * len(view)
        assert view[-1]["input_ids"].tolist() == [9] * (size - 1) + [EOS]


@pytest.mark.parametrize("seed", range(5))
def test_the_counting_sort_is_a_stable_sort(seed, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 7)
    rng = np.random.default_rng(seed)
    values, order, found = rng.integers(1, 9, 100).astype(np.uint8), rng.permutation(100), np.empty(100, int)
    for indices, ranks in arrays.ranks_from_largest(values, order):
        found[ranks] = indices
    assert found.tolist() == sorted(order.tolist(), key=lambda at: -int(values[at]))


@pytest.mark.parametrize("counts", [(1, 1), (5, 15, 1), (40, 3, 40), (130, 7)])
def test_interleaving_spreads_each_source_evenly(counts, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 4)
    due = sorted(((nth + 0.5) / count, source, nth) for source, count in enumerate(counts) for nth in range(count))
    sources, drawn = map(np.concatenate, zip(*interleave(dict(enumerate(map(range, counts)))), strict=True))
    assert list(zip(sources.tolist(), drawn.tolist(), strict=True)) == [entry[1:] for entry in due]
