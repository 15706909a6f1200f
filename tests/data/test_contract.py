"""What every dataset promises, in every chunking."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from helpers import (
    arguments,
    number_tokenizer,
    rows,
    same_weights,
    text,
    tiny_model,
    write,
)

from hf_multifile import MultiFileDataset, MultiFilePairDataset, MultiFileTrainer, mix, to_hf_dataset

SIZES = [1, 7, 8, 9, 2, 30, 6, 16, 3, 5, 15, 4] * 4
# Every token of the corpus has an id of its own, so a row shows exactly what it holds.
DOCUMENTS = [list(range(5 + sum(SIZES[:at]), 5 + sum(SIZES[: at + 1]))) for at in range(len(SIZES))]
LINE_OF = {id_: at for at, ids in enumerate(DOCUMENTS) for id_ in ids}
TOKENIZER = number_tokenizer("<s> $A </s>", size=1000)
TEXT = {
    "concat": {},
    "concat, all": {"drop_remainder": False, "min_tokens": 3},
    "concat, overlap": {"overlap": 3},
    "split": {"chunking": "split", "overlap": 2},
    "truncate": {"chunking": "truncate", "min_tokens": 2},
    "pack": {"chunking": "pack"},
    "mlm": {"mlm": True},
    "mlm, overlap": {"mlm": True, "overlap": 4, "drop_remainder": False},
    "mlm, split": {"mlm": True, "chunking": "split"},
    "mlm, truncate": {"mlm": True, "chunking": "truncate"},
}
KINDS = [*TEXT, "mix", "mix, repeated", "pairs", "pairs, truncate"]


def make(kind):
    def lines(files, **options):
        return MultiFileDataset(files, TOKENIZER, 10, sample_by="line", **options)

    if kind.startswith("pairs"):
        write("p.tsv", "".join(f"{text(a)}\t{text(b)}\n" for a, b in zip(DOCUMENTS[::2], DOCUMENTS[1::2], strict=True)))
        return MultiFilePairDataset("p.tsv", TOKENIZER, 10, too_long="truncate" if "truncate" in kind else "drop")
    write("0.txt", "\n".join(map(text, DOCUMENTS[:30])))
    write("1.txt", "\n".join(map(text, DOCUMENTS[30:])))
    if kind.startswith("mix"):
        sources = [lines("0.txt", chunking="split"), lines("1.txt")]
        return mix(sources, [1, 2], total_tokens=900 if "repeated" in kind else None)
    return lines("?.txt", **TEXT[kind])


@pytest.fixture(params=KINDS)
def dataset(request, tiny_pieces):
    return make(request.param)


def own_tokens(dataset, item):
    ids = item["input_ids"].tolist() + (item["labels"].tolist() if dataset._kind == "pairs" else [])
    return [id_ for id_ in ids if id_ >= 5]


def check(dataset):
    items, report, pairs = list(dataset), dataset.report, dataset._kind == "pairs"
    sides = [[len(item["input_ids"]), len(item["labels"]) if pairs else 0] for item in items]
    assert len(dataset) == len(items) == report.rows
    assert dataset.lengths.tolist() == list(map(max, sides))
    assert max(dataset.lengths) <= 10
    assert all(value.dtype == torch.int64 and value.dim() == 1 for item in items for value in item.values())
    served = Counter(id_ for item in items for id_ in own_tokens(dataset, item))
    assert report.tokens_served == len(served)
    assert sum(map(sum, sides)) == report.tokens_served + report.tokens_added + report.tokens_repeated
    assert report.tokens == report.tokens_served + report.tokens_dropped
    assert served.total() - len(served) <= report.tokens_repeated
    for row, item in enumerate(items):
        lines = {LINE_OF[id_] for id_ in own_tokens(dataset, item)}
        places = {("p.tsv", n // 2 + 1) if pairs else (f"{n // 30}.txt", n % 30 + 1) for n in lines}
        found = dataset.locate(row)
        assert places <= set(found)
        assert len(found) <= len(places) + 2  # a row may hold just the BOS or EOS of a neighbour
    return set(served)


def test_every_token_is_accounted_for(dataset):
    check(dataset)
    assert dataset.report.tokens == sum(SIZES)
    assert f"{dataset.report.tokens_served:,}" in str(dataset.report)
    assert rows([dataset[-1]]) == rows(dataset)[-1:]
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_a_split_shares_nothing_and_loses_nothing(dataset, request):
    train, test = dataset.train_test_split(0.3, seed=1).values()
    assert not check(train) & check(test)
    assert rows(dataset.train_test_split(0.3, seed=1)["test"]) == rows(test)
    assert len({train.fingerprint, test.fingerprint, dataset.train_test_split(0.3, 2)["test"].fingerprint}) == 3
    assert train.report.tokens + test.report.tokens == sum(SIZES)
    if "mix" not in request.node.name:
        assert check(train) | check(test) == check(dataset)
        assert len(dataset.train_test_split(3)["test"]) == 3
        inner = train.train_test_split(2)
        assert not check(inner["train"]) & check(inner["test"])


def test_it_pickles_small(dataset):
    assert rows(pickle.loads(pickle.dumps(dataset))) == rows(copy.deepcopy(dataset)) == rows(dataset)
    data = pickle.dumps(dataset)
    assert len(data) < 6000
    again = pickle.loads(data)
    assert (rows(again), again.fingerprint) == (rows(dataset), dataset.fingerprint)
    assert again.collator()([again[0], again[1]])["input_ids"].shape[0] == 2


def test_it_converts_to_datasets(dataset):
    converted = to_hf_dataset(dataset, cache_dir="arrow")
    for key in dataset[0]:
        assert list(converted[key]) == rows(dataset, key)
    assert dataset.collator()([converted[0], converted[1]])["labels"].shape[0] == 2


def test_a_resume_is_exact(dataset):
    def train(resume):
        model = tiny_model({"pairs": "t5", "mlm": "bert"}.get(dataset._kind, "gpt2"), dropout=0.1)
        model.resize_token_embeddings(1000, mean_resizing=False)
        steps = -(-len(dataset) // 4) + 1
        args = arguments(save_strategy="steps", save_steps=steps)
        MultiFileTrainer(model, args, train_dataset=dataset).train(resume and f"out/checkpoint-{steps}")
        return model

    assert same_weights(train(None), train(True))


def test_fingerprints_differ_between_kinds():
    assert len({make(kind).fingerprint for kind in KINDS}) == len(KINDS)
