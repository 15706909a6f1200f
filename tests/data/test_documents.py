"""Rows of many short documents, which are read by array operations, against a plain list."""

import random

import pytest
from helpers import BOS, EOS, arguments, documents, number_tokenizer, rows, text, tiny_model, write

from hf_multifile import MultiFileDataset, MultiFileTrainer, mix

BLOCK = 90


def write_lines(count, own_bos):
    rng = random.Random(count)
    lines = [[BOS] * (rng.random() < own_bos) + ids + [EOS] * (rng.random() < 0.3) for ids in documents(count, 4)]
    lines[count // 2] = [9] * 200
    write("a.txt", "\n".join(map(text, lines)))
    return lines


@pytest.mark.parametrize("count", [60, 400])
@pytest.mark.parametrize("min_tokens", [1, 3])
@pytest.mark.parametrize("wrap, own_bos", [(None, 0), ("<s> $A </s>", 0), ("<s> $A </s>", 0.3), ("<s> <s> $A", 0)])
def test_causal_rows(count, min_tokens, wrap, own_bos):
    lines, prefix = write_lines(count, own_bos), [BOS] * (wrap or "").count("<s>")
    framed = [
        (number, id_)
        for number, ids in enumerate(lines, 1)
        for id_ in prefix * (ids[0] != BOS) + ids + [EOS] * (ids[-1] != EOS)
        if len(ids) >= min_tokens
    ]
    expected = [framed[start : start + BLOCK] for start in range(0, len(framed) - BLOCK + 1, BLOCK)]
    dataset = MultiFileDataset("a.txt", number_tokenizer(wrap), BLOCK, sample_by="line", min_tokens=min_tokens)
    assert rows(dataset) == rows(dataset.__getitems__(range(len(dataset)))) == [[i for _, i in row] for row in expected]
    for at, row in enumerate(expected):
        assert [found.line for found in dataset.locate(at)] == sorted({number for number, _ in row})


@pytest.mark.parametrize("min_tokens", [1, 3])
@pytest.mark.parametrize("own_bos", [0, 0.5])
def test_masked_rows_mark_their_separators(min_tokens, own_bos):
    lines = [[id_ for id_ in ids if id_ not in (BOS, EOS)] for ids in write_lines(400, own_bos)]
    marked = [pair for ids in lines if len(ids) >= min_tokens for pair in [*((id_, 0) for id_ in ids), (EOS, 1)]]
    tokenizer = number_tokenizer("<s> $A </s>")
    dataset = MultiFileDataset("a.txt", tokenizer, BLOCK + 2, sample_by="line", min_tokens=min_tokens, mlm=True)
    assert len(dataset) == (len(marked) - 1) // BLOCK
    for at, item in enumerate(dataset):
        inner = marked[at * BLOCK : (at + 1) * BLOCK]
        inner = inner[inner[0][1] : BLOCK - inner[-1][1]]
        served = zip(item["input_ids"].tolist(), item["special_tokens_mask"].tolist(), strict=True)
        assert list(served) == [(BOS, 1), *inner, (EOS, 1)]


@pytest.mark.parametrize("long", [2, 300, 20_000])
@pytest.mark.parametrize("wrap", [None, "<s> $A </s>"])
def test_a_mix_of_uneven_lines_is_read_in_one_batch(wrap, long):
    """A long line misleads the search for an entry, and each source has its own special tokens."""
    lines, tokenizer, prefix = documents(900, 3), number_tokenizer(wrap), [BOS] * bool(wrap)
    lines[5] = lines[880] = [9] * long
    write("a.txt", "\n".join(map(text, lines)))
    sources, expected = [], []
    for add_eos, least in (True, 1), (False, 2):
        sources.append(MultiFileDataset("a.txt", tokenizer, BLOCK, sample_by="line", add_eos=add_eos, min_tokens=least))
        ids = [id_ for own in lines if len(own) >= least for id_ in prefix + own + [EOS] * (add_eos or bool(wrap))]
        expected += [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK + 1, BLOCK)]
    mixed = mix(sources)
    batch = mixed.collator()(mixed.__getitems__(range(len(mixed))))["input_ids"].tolist()
    assert batch == rows(mixed) and sorted(batch) == sorted(expected)


def test_the_trainer_serves_what_a_subclass_fetches(tok):
    class Sevens(MultiFileDataset):
        def __getitems__(self, wanted):
            return [item | {"input_ids": item["input_ids"] * 0 + 7} for item in super().__getitems__(wanted)]

    write_lines(60, 0)
    trainer = MultiFileTrainer(tiny_model(), arguments(), train_dataset=Sevens("a.txt", tok, 8))
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].tolist() == [[7] * 8] * 4


@pytest.mark.parametrize("options", [{"overlap": 3}, {"chunking": "split"}, {"chunking": "pack"}], ids=str)
def test_the_trainer_collates_joined_rows_as_it_would_single_ones(options, tok):
    write_lines(60, 0)
    dataset = MultiFileDataset("a.txt", tok, 11, sample_by="line", **options)
    loader = MultiFileTrainer(tiny_model(), arguments(), train_dataset=dataset).get_train_dataloader()
    for wanted, batch in zip(loader.batch_sampler, loader, strict=True):
        for key, fill in ("input_ids", 0), ("labels", -100):
            single = rows([dataset[row] for row in wanted], key)
            assert batch[key].tolist() == [ids + [fill] * (max(map(len, single)) - len(ids)) for ids in single]
