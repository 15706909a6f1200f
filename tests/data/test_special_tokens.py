"""One BOS, an EOS that is missing, and rows that would have nothing to score."""

import random
from collections import Counter

import pytest
from helpers import (
    BOS,
    EOS,
    GPT2,
    arguments,
    documents,
    jsonl,
    number_tokenizer,
    real_tokenizer,
    rows,
    text,
    tiny_model,
    write,
)
from transformers import Trainer

from hf_multifile import MultiFileDataset

WHOLE = [{"chunking": "split"}, {"chunking": "pack"}, {"drop_remainder": False}]


@pytest.mark.parametrize("options", WHOLE)
def test_a_last_token_takes_the_one_before_it_as_context(options):
    dataset = MultiFileDataset(write("a.txt", "a b c d"), real_tokenizer(GPT2), 4, **options)
    assert rows(dataset) == [[64, 275, 269, 288], [288, 50256]]
    assert rows(dataset, "labels")[1] == [-100, 50256]
    report = dataset.report
    assert (dataset.lengths.tolist(), report.tokens_served, report.tokens_repeated) == ([4, 2], 4, 1)


@pytest.mark.parametrize("options", WHOLE)
def test_the_stock_trainer_gets_no_nan(options, tok):
    dataset = MultiFileDataset(write("a.txt", "5 6 7 8"), tok, 4, **options)
    args = arguments(batch=1, logging_nan_inf_filter=False)
    assert Trainer(tiny_model(), args, dataset.collator(), dataset).train().training_loss > 0


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.mostly_slow
def test_every_row_scores_a_token_in_both_splits(seed):
    rng = random.Random(seed)
    size, options, ids = rng.randint(3, 6), rng.choice(WHOLE), iter(range(5, 1000))
    sizes = rng.choices([size, 2 * size, 2], [5, 2, seed % 2], k=rng.randint(3, 20))
    corpus = [[next(ids) for _ in range(length)] for length in sizes]
    dataset = MultiFileDataset(write("a.jsonl", jsonl(corpus)), number_tokenizer(size=1000), size, **options)
    sides = dataset.train_test_split(0.5, seed).values()
    for view in dataset, *sides:
        report, served = view.report, Counter(sum(rows(view), []))
        assert all(max(labels) >= 0 and len(labels) <= size for labels in rows(view, "labels"))
        assert view.lengths.tolist() == list(map(len, rows(view)))
        assert (report.tokens_added, report.tokens_served) == (served.pop(EOS, 0), len(served))
        assert report.tokens_repeated == served.total() - len(served)
    train, test = (set(sum(rows(side), [])) - {EOS} for side in sides)
    assert not train & test and train | test == set(sum(corpus, []))
    if options == {"chunking": "split"}:
        assert len(dataset) == sum(length // size + 1 for length in sizes)


@pytest.mark.parametrize("chunking", ["concat", "split", "truncate", "pack"])
@pytest.mark.parametrize("copies", [1, 50])
def test_a_document_that_starts_with_bos_gets_no_second(chunking, copies):
    write("a.jsonl", jsonl([[BOS, 5, 6], [7, BOS]] * copies))
    for _ in ("cold", "warm"):
        dataset = MultiFileDataset("a.jsonl", number_tokenizer("<s> $A"), 4, chunking=chunking)
        assert sorted(rows(dataset)) == [[BOS, 5, 6, EOS]] * copies + [[BOS, 7, BOS, EOS]] * copies
        assert (dataset.report.tokens_served, dataset.report.tokens_added) == (5 * copies, 3 * copies)


def test_only_a_corpus_with_its_own_bos_is_searched_for_it(monkeypatch):
    MultiFileDataset(write("a.jsonl", jsonl([[5, BOS], [EOS, 6]])), number_tokenizer("<s> $A"), 4).prepare()
    monkeypatch.setattr("hf_multifile.cache.index.TokenIndex.open", lambda *args: pytest.fail("a piece was opened"))
    assert len(MultiFileDataset("a.jsonl", number_tokenizer("<s> $A"), 4)) == 2


@pytest.mark.parametrize("wrap", [None, "<s> $A"])
def test_documents_that_nothing_would_separate_are_refused(wrap):
    with pytest.raises(ValueError, match="add_eos has no EOS to add.*add_eos=False"):
        MultiFileDataset(write("a.txt", "5 6"), number_tokenizer(wrap, eos_token=None), 2)
    assert len(MultiFileDataset("a.txt", number_tokenizer(wrap, eos_token=None), 2, add_eos=False)) == 1
    assert len(MultiFileDataset("a.txt", number_tokenizer("$A </s>", eos_token=None), 2)) == 1


@pytest.mark.parametrize("chunking", ["concat", "split", "truncate"])
@pytest.mark.parametrize("longest, sample_by", [(3, "line"), (30, "line"), (300, "document")])
@pytest.mark.parametrize("names", [{}, {"eos_token": None, "sep_token": "</s>"}])
@pytest.mark.mostly_slow
def test_masked_text_that_is_wrapped_already_gives_the_rows_of_clean_text(
    chunking, longest, sample_by, names, tiny_pieces
):
    clean = documents(90 if sample_by == "line" else 6, longest)
    own = [[BOS] * (at % 2) + ids + [EOS] * (at % 3 > 0) for at, ids in enumerate(clean)]
    for folder, texts in ("clean", map(text, clean)), ("own", [*map(text, own), "<s> </s>"]):
        for at, content in enumerate(["\n".join(texts)] if sample_by == "line" else texts):
            write(f"{folder}/{at}.txt", content)
    tokenizer, options = number_tokenizer("<s> $A </s>", **names), {"chunking": chunking, "sample_by": sample_by}
    first, second = (MultiFileDataset(name, tokenizer, 42, mlm=True, **options) for name in ("clean", "own"))
    for key in ("input_ids", "special_tokens_mask"):
        assert rows(second, key) == rows(first, key)
    assert second.lengths.tolist() == first.lengths.tolist()
    assert [second.locate(row)[-1].line for row in range(len(second))] == [
        first.locate(row)[-1].line for row in range(len(first))
    ]
    assert second.report.tokens == sum(map(len, own)) + 2
    assert second.report.tokens_served == first.report.tokens_served


@pytest.mark.parametrize("keeps_mask", [True, False])
def test_special_tokens_that_the_user_added_are_never_masked(keeps_mask):
    tokenizer = number_tokenizer("<s> $A </s>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["[E1]"]})
    tokenizer.add_tokens(["[E2]"], special_tokens=True)
    tokenizer.add_tokens(["word"])
    dataset = MultiFileDataset(write("a.txt", "5 [E1] word [E2] 6"), tokenizer, 9, mlm=True, drop_remainder=False)
    assert rows(dataset, "special_tokens_mask") == [[1, 0, 1, 0, 1, 0, 1]]
    item = dataset[0] if keeps_mask else {"input_ids": dataset[0]["input_ids"]}  # as the stock Trainer leaves it
    batch = dataset.collator(mlm_probability=1.0)([item])
    assert batch["labels"].tolist() == [[-100, 5, -100, 102, -100, 6, -100]]
    assert batch["input_ids"][0, ::2].tolist() == [BOS, 100, 101, EOS]
