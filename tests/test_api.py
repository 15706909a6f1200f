"""Tests the public signatures, the refusal of wrong arguments, and `repr`."""

import dataclasses
import inspect
import typing
from pathlib import Path

import numpy as np
import pytest
from helpers import arguments, number_tokenizer, pieces, rows, tiny_model, write

import hf_multifile
from hf_multifile import (
    Batching,
    DataArguments,
    ExactStepsCallback,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    Rows,
    RowStream,
    TokenBatchSampler,
    mix,
    options,
)
from hf_multifile.reading.reader import FORMATS


def text(block_size=4, **settings):
    return MultiFileDataset(write("a.txt", "5 6 7 8 9 10 11 12 13 14 15"), number_tokenizer(), block_size, **settings)


def pairs(**settings):
    return MultiFilePairDataset(write("p.tsv", "5\t6\n"), number_tokenizer(), 4, **settings)


@pytest.mark.parametrize(
    "function, groups",
    [
        (MultiFileDataset, (options.RowOptions, options.ReadOptions, options.CacheOptions)),
        (MultiFilePairDataset, (options.PairOptions, options.ReadOptions, options.CacheOptions)),
        (MultiFileChatDataset, (options.ChatOptions, options.ReadOptions, options.CacheOptions)),
        (hf_multifile.read_documents, (options.ReadOptions,)),
        (Rows.collator, (options.CollatorOptions,)),
    ],
)
def test_the_signature_and_the_help_show_every_option(function, groups):
    parameters, described = inspect.signature(function).parameters, " ".join(function.__doc__.split())
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    for field in (field for group in groups for field in dataclasses.fields(group)):
        parameter = parameters[field.name]
        assert (parameter.kind, parameter.default) == (parameter.KEYWORD_ONLY, field.default)
        assert parameter.annotation is not parameter.empty
        assert f"{field.name}: {field.metadata['help']}".replace("- ", "-") in described.replace("- ", "-")


def test_lists_that_are_written_twice_agree():
    assert typing.get_args(options.FormatName) == tuple(FORMATS)
    assert list(inspect.signature(RowStream.collator).parameters) == list(inspect.signature(Rows.collator).parameters)


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda: text(mlm="false"), "mlm"),
        (lambda: text(add_eos=2), "add_eos"),
        (lambda: text("4"), "block_size"),
        (lambda: text(overlap=1.5), "overlap"),
        (lambda: text(text_column=["a"]), "text_column"),
        (lambda: text(chunking="packed"), "chunking"),
        (lambda: text(reader="mine", reader_version=1), "reader"),
        (lambda: text(token_cache_dir=3), "token_cache_dir"),
        (lambda: MultiFileDataset(7, number_tokenizer(), 4), "data_files"),
        (lambda: pairs(source_prefix=1), "source_prefix"),
        (lambda: text().collator(pad_to_max_length="no"), "pad_to_max_length"),
        (lambda: text().train_test_split("0.1"), "test_size"),
        (lambda: text().stream(seed="a"), "seed"),
        (lambda: mix([text()], "1"), "weights"),
        (lambda: Batching(drop_last="false"), "drop_last"),
        (lambda: Batching("4096"), "max_tokens"),
        (lambda: DataArguments(streaming="false"), "streaming"),
        (lambda: TokenBatchSampler([1], 8), "batching"),
        (lambda: MultiFileTrainer(tiny_model(), arguments(), batching={"max_tokens": 8}), "batching"),
        (lambda: ExactStepsCallback(override_max_steps="no"), "override_max_steps"),
    ],
)
def test_a_wrong_type_is_refused_by_name(call, name):
    with pytest.raises(TypeError, match=f"^{name} must be .*, but is "):
        call()


def test_near_types_work():
    plain = text(overlap=1, add_eos=False, drop_remainder=True)
    near = text(np.int64(4), overlap=np.int8(1), add_eos=0, drop_remainder=np.True_, token_cache_dir=Path("c"))
    assert rows(near) == rows(plain) == [[5, 6, 7, 8], [8, 9, 10, 11], [11, 12, 13, 14]]
    assert near.fingerprint == plain.fingerprint
    assert len(MultiFileDataset((Path("a.txt"),), number_tokenizer(), 4)) == 3
    assert mix((plain,), np.array([2]), total_tokens=2e1).lengths.sum() == 20
    assert list(TokenBatchSampler([2, 2, 2], Batching(4.0), training=0)) == [[0, 1], [2]]
    assert len(DataArguments(train_data_files=Path("a.txt"), block_size=4).build(number_tokenizer())[0]) == 3


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda: text(drop_remainer=False),
            "MultiFileDataset has no option 'drop_remainer'. Did you mean 'drop_remainder'",
        ),
        (lambda: pairs(column=("a", "b")), "Did you mean 'columns'"),
        (lambda: Batching(max_token=3), "Did you mean 'max_tokens'"),
        (lambda: text().collator(flatten=True), "causal rows has no option 'flatten'"),
    ],
)
def test_an_unknown_option_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_repr_tokenizes_nothing(cache):
    dataset = text(overlap=1, storage_options={"secret": "hidden"})
    call = "MultiFileDataset(['a.txt'], block_size=4, overlap=1)"
    assert repr(dataset) == call
    assert repr(dataset.train_test_split(0.5)["train"].select([0])) == (
        f"{call}.train_test_split(0.5, seed=0)['train'].select(1 rows)"
    )
    assert repr(mix([dataset, dataset], [1, 3])) == f"Mix([{call}, {call}], [0.25, 0.75])"
    assert repr(dataset.stream(2)) == f"{call}.stream(2, seed=0)"
    assert repr(pairs(too_long="drop")) == "MultiFilePairDataset(['p.tsv'], max_length=4, too_long='drop')"
    many = MultiFileDataset([write(f"c/{n}.txt", "5") for n in range(50)], number_tokenizer(), 4)
    assert "'c/2.txt', ... 50 files]" in repr(many)
    assert pieces(cache) == []


def test_a_subclass_survives_a_split_and_a_selection():
    class Tagged(MultiFileDataset):
        def __getitem__(self, row):
            return super().__getitem__(row) | {"tag": self.tag}

    dataset = Tagged(text().files, number_tokenizer(), 2)
    dataset.tag = 7
    for view in (dataset, dataset.select([1, 2]), dataset.train_test_split(2)["test"], mix([dataset], [1])):
        assert [item["tag"] for item in (*view, *view.__getitems__([0, 1]))] == [7] * (len(view) + 2)
    assert next(iter(dataset.stream(2)))["tag"] == 7


def test_changed_items_are_collated_as_they_are():
    dataset = text(2)
    assert dataset.__getitems__([0]) != []
    items = dataset.__getitems__([0, 1, 2])
    assert dataset.collator()(items[::-1])["input_ids"].tolist() == [[9, 10], [7, 8], [5, 6]]
    assert dataset.collator()(items[:2])["input_ids"].tolist() == [[5, 6], [7, 8]]
    items[1]["input_ids"] = items[1]["input_ids"][:1]
    assert dataset.collator()(items)["input_ids"].tolist() == [[5, 6], [7, 0], [9, 10]]
