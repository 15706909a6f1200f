import itertools
import runpy

import datasets
import pytest
import torch
from helpers import EOS, documents, jsonl, number_tokenizer, pieces, rows, write, write_pairs

import hf_multifile
from hf_multifile import MultiFileBuilder, MultiFileDataset, MultiFilePairDataset, mix, to_hf_dataset


@pytest.fixture(autouse=True)
def files():
    write("c/p2.jsonl", jsonl(documents(200)))
    write("c/p10.jsonl", jsonl(documents(200, seed=1)))


def load(**options):
    return datasets.load_dataset("hf_multifile", cache_dir="../arrow", **options)


def ids(dataset, key="input_ids"):
    return [row[key] for row in dataset]


@pytest.mark.parametrize("how", [{}, {"streaming": True}, {"num_proc": 2}])
def test_the_same_rows_in_the_same_order_from_the_same_cache(how, tok, cache):
    splits = {"train": ["c/*.jsonl", "c/p2.jsonl"], "test": ["d/p10.jsonl", "d/p2.jsonl"]}
    (
        write("d/p2.jsonl", jsonl(documents(9, seed=2, shortest=9))),
        write("d/p10.jsonl", jsonl(documents(9, seed=3, shortest=9))),
    )
    expected = {name: MultiFileDataset(files, tok, 8, overlap=2) for name, files in splits.items()}
    expected = {name: (rows(dataset), rows(dataset, "labels")) for name, dataset in expected.items()}
    before = pieces(cache)
    loaded = load(data_files=splits, tokenizer=tok, block_size=8, overlap=2, **how)
    assert {name: (ids(split), ids(split, "labels")) for name, split in loaded.items()} == expected
    assert pieces(cache) == before


def test_an_edited_file_and_a_retrained_tokenizer_are_noticed(tok):
    def first():
        return ids(load(data_files="a.txt", tokenizer="tok", block_size=3, split="train"))

    tok.save_pretrained("tok")
    write("a.txt", "5 60")
    assert first() == [[5, 60, 1]]
    write("a.txt", "5 70")
    assert first() == [[5, 70, 1]]
    number_tokenizer(size=50).save_pretrained("tok")
    assert first() == [[5, 3, 1]]


def test_it_refuses_to_run_without_data_files(tok):
    with pytest.raises(ValueError, match="needs data_files"):
        load(tokenizer=tok, block_size=8)
    expected = rows(MultiFileDataset("c", tok, 8))
    assert ids(load(data_dir="c", tokenizer=tok, block_size=8, split="train")) == expected
    assert ids(load(data_dir="c", data_files="*.jsonl", tokenizer=tok, block_size=8, split="train")) == expected


def test_pairs_and_packed_rows(tok):
    pairs = write_pairs("p.tsv", 9)
    loaded = load(data_files="p.tsv", tokenizer=tok, max_length=20, split="train")
    assert list(zip(ids(loaded), ids(loaded, "labels"), strict=True)) == [(a, [*b, EOS]) for a, b in pairs]
    assert ids(to_hf_dataset(MultiFilePairDataset("p.tsv", tok, 20), streaming=True, cache_dir="arrow")) == ids(loaded)
    write("a.jsonl", jsonl([[5, 6, 7], [8]]))
    assert ids(load(data_files="a.jsonl", tokenizer=tok, block_size=8, chunking="pack")["train"], "seq_lengths") == [
        [4, 2]
    ]


def test_the_class_takes_folders(tok):
    builder = MultiFileBuilder("c", tokenizer=tok, block_size=8, cache_dir="arrow")
    builder.download_and_prepare()
    assert ids(builder.as_dataset("train")) == rows(MultiFileDataset("c", tok, 8))


def test_importing_works_without_the_private_table(tok, monkeypatch):
    monkeypatch.delitem(datasets.packaged_modules._PACKAGED_DATASETS_MODULES, "hf_multifile")
    monkeypatch.delattr(datasets.packaged_modules, "_PACKAGED_DATASETS_MODULES")
    runpy.run_path(hf_multifile.__file__)
    builder = MultiFileBuilder(write("a.txt", "5"), tokenizer=tok, block_size=2, cache_dir="arrow")
    assert ids(builder.as_streaming_dataset("train")) == [[5, 1]]


def test_every_way_in_sees_a_subclass(tok):
    class Shifted(MultiFileDataset):
        shift = 100

        def __getitem__(self, row):
            ids = super().__getitem__(row)["input_ids"] + self.shift
            return {"input_ids": ids, "weight": torch.tensor(0.5), "scores": ids / 2, "source": "web"}

    plain, shifted = (kind("c/*.jsonl", tok, 64) for kind in (MultiFileDataset, Shifted))
    assert ids(to_hf_dataset(plain, cache_dir="arrow")) == rows(plain)
    for shifted.shift in (100, 200):
        expected = [[id_ + shifted.shift for id_ in row] for row in rows(plain)]
        assert rows(shifted) == expected
        assert sorted(rows(itertools.islice(shifted.stream(), len(plain)))) == sorted(expected)
        assert min(rows(itertools.islice(shifted.stream(1), 1))[0]) >= shifted.shift
        for streaming in (False, True):
            found = list(to_hf_dataset(shifted, streaming=streaming, cache_dir="arrow"))
            assert ids(found) == expected
            assert (found[0]["weight"], found[0]["source"], found[0]["scores"][0]) == (0.5, "web", expected[0][0] / 2)
        assert sorted(ids(to_hf_dataset(mix([shifted], [1]), cache_dir="arrow"))) == sorted(expected)
