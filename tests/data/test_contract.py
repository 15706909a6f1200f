"""What every dataset promises, in every chunking."""

import copy
import pickle
from collections import Counter

import numpy as np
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


def make(kind, copies=1):
    def lines(files, **options):
        return MultiFileDataset(files, TOKENIZER, 10, sample_by="line", **options)

    if kind.startswith("pairs"):
        write(
            "p.tsv",
            "".join(f"{text(a)}\t{text(b)}\n" for a, b in zip(DOCUMENTS[::2], DOCUMENTS[1::2], strict=True)) * copies,
        )
        return MultiFilePairDataset("p.tsv", TOKENIZER, 10, too_long="truncate" if "truncate" in kind else "drop")
    write("0.txt", "\n".join(map(text, DOCUMENTS[:30] * copies)))
    write("1.txt", "\n".join(map(text, DOCUMENTS[30:] * copies)))
    if kind.startswith("mix"):
        sources = [lines("0.txt", chunking="split"), lines("1.txt")]
        return mix(sources, [1, 2], total_tokens=900 if "repeated" in kind else None)
    return lines("?.txt", **TEXT[kind])


@pytest.fixture(params=KINDS)
def dataset(request, tiny_pieces):
    return make(request.param)


def is_pairs(dataset):
    return isinstance(dataset, MultiFilePairDataset)


def own_tokens(dataset, item):
    ids = item["input_ids"].tolist() + (item["labels"].tolist() if is_pairs(dataset) else [])
    return [id_ for id_ in ids if id_ >= 5]


def check(dataset, distinct=True):
    """Without `distinct`, a row's overlap may be context that no other row serves."""
    items, report, pairs = list(dataset), dataset.report, is_pairs(dataset)
    sides = [[len(item["input_ids"]), len(item["labels"]) if pairs else 0] for item in items]
    assert len(dataset) == len(items) == report.rows
    assert dataset.lengths.tolist() == list(map(max, sides))
    assert max(dataset.lengths) <= 10
    assert all(value.dtype == torch.int64 and value.dim() == 1 for item in items for value in item.values())
    served = Counter(id_ for item in items for id_ in own_tokens(dataset, item))
    assert report.tokens_served == len(served) or (not distinct and report.tokens_served < len(served))
    assert sum(map(sum, sides)) == report.tokens_served + report.tokens_added + report.tokens_repeated
    assert served.total() - len(served) <= report.tokens_repeated
    for row, item in enumerate(items):
        lines = {LINE_OF[id_] for id_ in own_tokens(dataset, item)}
        places = {("p.tsv", n // 2 + 1) if pairs else (f"{n // 30}.txt", n % 30 + 1) for n in lines}
        found = dataset.locate(row)
        assert places <= set(found)
        assert len(found) <= len(places) + 2  # a row may hold just the BOS or EOS of a neighbour
    return set(served)


def test_every_token_is_accounted_for(dataset):
    assert dataset.report.tokens_dropped == len(set(LINE_OF) - check(dataset))
    assert dataset.report.tokens == sum(SIZES)
    assert f"{dataset.report.tokens_served:,}" in str(dataset.report)
    assert rows([dataset[-1]]) == rows(dataset)[-1:]
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_a_split_by_row_shares_nothing_and_loses_nothing(dataset, request):
    train, test = dataset.train_test_split(0.3, seed=1, by="row").values()
    assert not check(train) & check(test)
    assert rows(dataset.train_test_split(0.3, seed=1, by="row")["test"]) == rows(test)
    assert (
        len({train.fingerprint, test.fingerprint, dataset.train_test_split(0.3, 2, by="row")["test"].fingerprint}) == 3
    )
    assert train.report.tokens + test.report.tokens == sum(SIZES)
    if "mix" not in request.node.name:
        assert check(train) | check(test) == check(dataset)
        assert len(dataset.train_test_split(3, by="row")["test"]) == 3
        inner = train.train_test_split(2, by="row")
        assert not check(inner["train"]) & check(inner["test"])


def test_the_default_split_shares_nothing_and_loses_nothing(dataset, request):
    train, test = dataset.train_test_split(0.3, seed=1).values()
    assert not check(train) & check(test)
    assert train.report.tokens + test.report.tokens == sum(SIZES)
    assert rows(pickle.loads(pickle.dumps(test))) == rows(test) != rows(dataset.train_test_split(0.3)["test"])
    if "mix" not in request.node.name:
        assert is_pairs(dataset) or test.report.tokens_dropped == 0
        assert 2 <= len(dataset.train_test_split(3)["test"]) <= 5
        inner = train.train_test_split(0.3, seed=1)
        assert not check(inner["train"]) & check(inner["test"]) and not check(inner["test"]) & check(test)


@pytest.mark.mostly_slow
def test_a_split_by_document_shares_nothing_and_loses_nothing(dataset, request):
    train, test = dataset.train_test_split(0.4, seed=1, by="document").values()
    assert not {LINE_OF[id_] for id_ in check(train)} & {LINE_OF[id_] for id_ in check(test)}
    assert train.report.tokens + test.report.tokens == sum(SIZES)
    assert len({train.fingerprint, test.fingerprint, dataset.fingerprint}) == 3
    for side in train, test:
        assert sum(side.report.by_file["tokens"].to_pylist()) == side.report.tokens
        assert sum(side.report.by_file["documents"].to_pylist()) == side.report.documents
        assert rows(pickle.loads(pickle.dumps(side))) == rows(side)
    if "mix" not in request.node.name:
        assert is_pairs(dataset) or test.report.tokens_dropped == 0
        for by in ("row", "document"):
            inner = train.train_test_split(0.4, seed=1, by=by)
            assert not check(inner["train"]) & check(inner["test"])
            assert not (check(inner["train"]) | check(inner["test"])) & check(test)


@pytest.mark.parametrize("kind", TEXT)
def test_a_sample_accounts_for_every_token(kind, tiny_pieces):
    dataset = MultiFileDataset(make(kind).files, TOKENIZER, 10, sample_by="line", take_tokens=200, **TEXT[kind])
    assert 200 <= dataset.report.tokens < 200 + max(SIZES)
    assert len(check(dataset)) == dataset.report.tokens - dataset.report.tokens_dropped
    assert rows(pickle.loads(pickle.dumps(dataset))) == rows(dataset)


def test_it_pickles(dataset):
    assert rows(pickle.loads(pickle.dumps(dataset))) == rows(copy.deepcopy(dataset)) == rows(dataset)
    again = pickle.loads(pickle.dumps(dataset))
    assert (rows(again), again.fingerprint) == (rows(dataset), dataset.fingerprint)
    assert again.collator()([again[0], again[1]])["input_ids"].shape[0] == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.mostly_slow
def test_a_pickle_holds_no_tokens_rows_or_tokenizer(kind, monkeypatch):
    # Otherwise a hash of the temporary path now and then parts the two larger files, which then take a run each.
    monkeypatch.setattr("hf_multifile.cache.tasks._MIN_WEIGHT", -(1 << 30))

    def sizes(copies):
        dataset = make(kind, copies)
        views = [dataset, dataset.train_test_split(0.3)["train"], dataset.select(range(2, len(dataset)))]
        assert all(view.report.rows == len(view.lengths) and view[0] for view in views)
        return np.array([len(pickle.dumps(view)) for view in views])

    small, large = sizes(1), sizes(100)
    assert (large - small).max() < 60  # larger counts take a few more bytes
    assert large.max() < len(TOKENIZER.backend_tokenizer.to_str()) / 2


def test_select_serves_the_named_rows(dataset):
    last = len(dataset) - 1
    for indices, wanted in (([3, -1, 0, 3], [3, last, 0, 3]), (range(1, 6, 2), [1, 3, 5]), (torch.tensor([2]), [2])):
        chosen = dataset.select(indices)
        check(chosen, distinct=False)
        assert type(chosen) is type(dataset)
        for key in dataset[0]:
            assert rows(chosen, key) == rows([dataset[row] for row in wanted], key)
        assert [chosen.locate(at) for at in range(len(wanted))] == list(map(dataset.locate, wanted))
    assert rows(dataset.select([4, 2, 0]).select([2, 1])) == rows([dataset[0], dataset[2]])
    assert len({dataset.select(indices).fingerprint for indices in ([0, 1], [1, 0], [0, 2], [])}) == 4
    assert (dataset.select([]).report.rows, list(dataset.select([]))) == (0, [])
    with pytest.raises(IndexError, match=f"Row {last + 1} is out of range"):
        dataset.select([0, last + 1])
    with pytest.raises(TypeError, match="indices must be row numbers"):
        dataset.select([True, False])


def test_a_split_of_a_selection_shares_nothing(dataset):
    chosen = dataset.select([*range(len(dataset) - 1, -1, -1), *range(4)])
    train, test = chosen.train_test_split(0.4, by="row").values()
    assert len(train) + len(test) == len(chosen)
    assert not check(train, distinct=False) & check(test, distinct=False)
    assert rows(train.select([1, 0])) == rows(train)[1::-1]
    train, test = (
        {id_ for item in side for id_ in own_tokens(side, item)} for side in chosen.train_test_split(0.4).values()
    )
    assert test and not train & test and train | test == check(chosen, distinct=False)


def test_a_batch_is_the_same_however_it_is_fetched(dataset):
    collate = dataset.collator(**({} if "labels" in dataset[0] else {"seed": 0}))
    for wanted in ([1, 2, 3], [3, 0, len(dataset) - 1], [2, 2], [1]):
        together, singly = collate(dataset.__getitems__(wanted)), collate([dataset[row] for row in wanted])
        assert together.keys() == singly.keys()
        assert all(torch.equal(torch.as_tensor(together[key]), torch.as_tensor(singly[key])) for key in singly)
    first, second, third = dataset.__getitems__([1, 2, 3])
    swapped = collate([first, third, second])
    assert torch.equal(swapped["input_ids"], collate([dataset[row] for row in (1, 3, 2)])["input_ids"])


def test_it_converts_to_datasets(dataset):
    converted = to_hf_dataset(dataset, cache_dir="arrow")
    for key in dataset[0]:
        assert list(converted[key]) == rows(dataset, key)
    assert dataset.collator()([converted[0], converted[1]])["labels"].shape[0] == 2


@pytest.mark.parametrize(
    "dataset",
    [kind if "," not in kind else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
    indirect=True,
)
@pytest.mark.mostly_slow
def test_a_resume_is_exact(dataset):
    def train(resume):
        model = tiny_model("t5" if is_pairs(dataset) else "gpt2" if "labels" in dataset[0] else "bert", dropout=0.1)
        model.resize_token_embeddings(1000, mean_resizing=False)
        steps = -(-len(dataset) // 4) + 1
        args = arguments(save_strategy="steps", save_steps=steps)
        MultiFileTrainer(model, args, train_dataset=dataset).train(resume and f"out/checkpoint-{steps}")
        return model

    assert same_weights(train(None), train(True))


def test_fingerprints_differ_between_kinds():
    assert len({make(kind).fingerprint for kind in KINDS}) == len(KINDS)
