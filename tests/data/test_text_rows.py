import gzip
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import BERT, EOS, documents, jsonl, number_tokenizer, real_tokenizer, rows, text, wrapping_tokenizer, write

from hf_multifile import MultiFileDataset, mix
from hf_multifile.utils import permute


@pytest.fixture
def three_files():
    for name, ids in ("a", range(10, 14)), ("b", range(20, 24)), ("c", range(30, 37)):
        write(f"{name}.txt", text(ids))


def test_files_of_4_4_and_7_tokens(three_files, tok):
    dataset = MultiFileDataset("*.txt", tok, 8)
    assert rows(dataset) == [[10, 11, 12, 13, 1, 20, 21, 22], [23, 1, 30, 31, 32, 33, 34, 35]]
    report = dataset.report
    assert (report.tokens, report.tokens_served, report.tokens_dropped, report.tokens_added) == (15, 14, 1, 2)
    assert rows(MultiFileDataset("*.txt", tok, 8, drop_remainder=False))[2:] == [[36, 1]]


@pytest.mark.parametrize("pad", ["</s>", None])
def test_eos_is_a_label_whatever_the_pad_token(three_files, pad):
    dataset = MultiFileDataset("*.txt", number_tokenizer(pad_token=pad), 8, chunking="split")
    batch = dataset.collator()([dataset[0], dataset[2]])
    assert batch["labels"].tolist() == [[-100, 11, 12, 13, 1, -100, -100, -100], [-100, 31, 32, 33, 34, 35, 36, 1]]
    assert batch["attention_mask"].tolist() == [[1] * 5 + [0] * 3, [1] * 8]
    assert dataset.collator(pad_to_multiple_of=3)([dataset[0]])["input_ids"].shape == (1, 6)
    assert dataset.collator(pad_to_max_length=True)([dataset[0]])["labels"].shape == (1, 8)


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 40))])
@pytest.mark.mostly_slow
def test_causal_rows_equal_a_plain_computation(seed, tiny_pieces):
    rng = random.Random(seed)
    wrap, add_eos, least = rng.choice([None, "<s> $A", "<s> $A </s>"]), rng.random() < 0.7, rng.choice([1, 1, 4, 200])
    size, chunking = rng.randint(2, 40), rng.choice(["concat", "concat", "split", "truncate"])
    overlap, drop = 0 if chunking == "truncate" else rng.choice([0, rng.randrange(size)]), rng.random() < 0.5
    corpus = [ids + [EOS] * (rng.random() < 0.3) for ids in documents(5, 500, seed) + documents(150, 3, seed)]
    corpus = [[2] * (seed % 2 and rng.random() < 0.3) + ids for ids in corpus]
    corpus[2] = documents(1, 400, shortest=400)[0]
    for at, ids in enumerate(corpus[:5]):
        write(f"{at}.txt", text(ids))
    write("z.jsonl", jsonl(corpus[5:]))

    framed = []
    for ids in (ids for ids in corpus if len(ids) >= least):
        closes = ids[-1] != EOS if add_eos else wrap == "<s> $A </s>"
        framed.append([2] * bool(wrap and ids[0] != 2) + ids + [EOS] * closes)
    expected, labels = [], []
    for stream in [sum(framed, [])] if chunking == "concat" else framed:
        for start in range(0, 1 if chunking == "truncate" else max(len(stream) - overlap, 1), size - overlap):
            row, hidden = stream[start : start + size], max(overlap, 1) if start else 1
            if len(row) == size or chunking != "concat" or not drop:
                row = stream[start - 1 :] if start and len(row) == 1 else row
                expected.append(row)
                labels.append([-100] * hidden + row[hidden:])

    options = {"chunking": chunking, "overlap": overlap, "drop_remainder": drop, "min_tokens": least}
    dataset = MultiFileDataset("*", number_tokenizer(wrap), size, add_eos=add_eos, sample_by="document", **options)
    assert (rows(dataset), rows(dataset, "labels")) == (expected, labels)
    assert dataset.report.tokens == sum(map(len, corpus))
    assert dataset.lengths.tolist() == list(map(len, expected))
    for report in dataset.report, dataset.select(range(len(expected))).report:
        assert report.tokens_served + report.tokens_added + report.tokens_repeated == sum(map(len, expected))
        assert report.tokens_served == dataset.report.tokens_served
    assert rows(dataset.select(range(len(expected))), "labels") == labels
    loaded = [item for batch in torch.utils.data.DataLoader(dataset, 3, collate_fn=list) for item in batch]
    assert (rows(loaded), rows(loaded, "labels")) == (expected, labels)


def test_a_batch_that_is_read_at_once_can_still_be_edited(tok):
    dataset = MultiFileDataset(write("a.txt", text(range(10, 30))), tok, 2)
    items = dataset.__getitems__([3, 1])
    assert dataset.collator()(items)["input_ids"].tolist() == [[16, 17], [12, 13]]
    assert dataset.collator(pad_to_multiple_of=3)(items)["labels"].tolist() == [[-100, 17, -100], [-100, 13, -100]]
    items[0]["input_ids"] = items[0]["input_ids"][:1]
    assert dataset.collator()(items)["input_ids"].tolist() == [[16, 0], [12, 13]]


def test_many_documents_in_one_piece(tok):
    corpus = [ids + [EOS] * (at % 3 == 0) for at, ids in enumerate(documents(500))]
    write("a.jsonl", jsonl(corpus[:200]))
    write("b.jsonl", jsonl(corpus[200:]))
    stream = [id_ for ids in corpus for id_ in ids + [EOS] * (ids[-1] != EOS)]
    assert sum(rows(MultiFileDataset("*.jsonl", tok, 9, drop_remainder=False)), []) == stream
    assert (
        sum(rows(MultiFileDataset("b.jsonl", tok, 99, chunking="split")), [])
        == stream[sum(len(ids) + (ids[-1] != EOS) for ids in corpus[:200]) :]
    )


def test_masked_rows_are_wrapped_with_separators_only_between_documents(three_files):
    dataset = MultiFileDataset("*.txt", wrapping_tokenizer(), 9, mlm=True, drop_remainder=False)
    assert rows(dataset) == [[2, 10, 11, 12, 13, 1, 20, 21, 1], [2, 22, 23, 1, 30, 31, 32, 33, 1], [2, 34, 35, 36, 1]]
    assert rows(dataset, "special_tokens_mask")[0] == [1, 0, 0, 0, 0, 1, 0, 0, 1]
    edges = MultiFileDataset("*.txt", wrapping_tokenizer(), 6, mlm=True)
    assert rows(edges)[:3] == [[2, 10, 11, 12, 13, 1], [2, 20, 21, 22, 1], [2, 23, 1, 30, 31, 1]]


def test_masking_with_bert():
    tokenizer = real_tokenizer(BERT)
    write("a.txt", "".join(f"The unaffable tokenizer sings {n}.\n" for n in range(1500)))
    dataset = MultiFileDataset("a.txt", tokenizer, 64, mlm=True)
    assert {(row[0], row[-1]) for row in rows(dataset)} == {(101, 102)}
    ids = np.array(rows(dataset))
    for items in (list(dataset), [{"input_ids": item["input_ids"]} for item in dataset]):
        batch = {key: value.numpy() for key, value in dataset.collator(seed=1)(items).items()}
        chosen = batch["labels"] != -100
        assert not chosen[:, [0, -1]].any()
        assert (batch["labels"][chosen] == ids[chosen]).all() and (batch["input_ids"][~chosen] == ids[~chosen]).all()
        assert 0.1 < chosen.mean() < 0.2 and 0.7 < (batch["input_ids"][chosen] == 103).mean() < 0.9
    chosen = dataset.collator(whole_word_mask=True)(list(dataset))["labels"].numpy() != -100
    inside = np.vectorize(lambda id_: tokenizer.convert_ids_to_tokens(int(id_)).startswith("##"))(ids[:, 2:])
    assert chosen.any() and (chosen[:, 2:] == chosen[:, 1:-1])[inside].all()
    assert (dataset.collator(mlm_probability=1e-9)([dataset[0]])["labels"] != -100).sum() == 1


def test_a_planted_marker_is_located(tok, tiny_pieces):
    filler = [text(ids) for ids in documents(400) if not {97, 98, 99} & set(ids)]
    write("b.jsonl.gz", gzip.compress(jsonl([*filler[:6], "97", *filler]).encode()))
    write("src/m.txt", "\n".join([*filler[:40], "", "98", *filler]))
    shutil.make_archive("c", "gztar", "src")
    write("d.txt", "\n".join([*filler, "99", "5"]))
    places = {97: ("b.jsonl.gz", 7), 98: ("c.tar.gz::m.txt", 42), 99: ("d.txt", len(filler) + 1)}
    for chunking in ("concat", "split", "truncate", "pack"):
        options = {"chunking": chunking, "sample_by": "line", "drop_remainder": False}
        dataset = MultiFileDataset("?.*", tok, 16, **options)
        for parts in ([dataset], dataset.train_test_split(0.5).values()):
            found = {
                m: part.locate(at) for part in parts for at, row in enumerate(rows(part)) for m in places if m in row
            }
            assert all(places[marker] in found[marker] for marker in places)
    sources = [MultiFileDataset(name, tok, 99, chunking="split") for name in ("b.jsonl.gz", "c.tar.gz", "d.txt")]
    mixed = mix(sources, [1, 1, 1], total_tokens=20_000)
    found = {m: mixed.locate(at) for at, row in enumerate(rows(mixed)) for m in places if m in row}
    assert found == {marker: [place] for marker, place in places.items()}
    whole = MultiFileDataset("d.txt", tok, 300)
    assert {tuple(whole.locate(row)) for row in range(len(whole))} == {(("d.txt", 1),)}


def test_the_permutation_is_one_and_never_changes():
    for size in (1, 2, 63, 64, 65, 1000):
        assert sorted(permute(np.arange(size), size, 0).tolist()) == list(range(size))
    assert permute(np.arange(3), 10**9, "epoch", 42, 0).tolist() == [302128827, 392318776, 112361349]
