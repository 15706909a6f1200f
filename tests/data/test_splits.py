"""The default split holds data out by content, and works wherever a split by row does."""

import random
from collections import Counter

import pytest
from chats import byte_tokenizer, save, turns
from helpers import documents, jsonl, number_tokenizer, pairs_in, real_tokenizer, rows, text, write

from hf_multifile import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix

BIG = number_tokenizer(size=70_000)


def ids_in(dataset):
    return {id_ for row in rows(dataset) for id_ in row if id_ > 4}


def lines_of(dataset):
    return [place.line - 1 for row in range(len(dataset)) for place in dataset.locate(row)]


def test_copies_stay_together_and_the_size_is_met(tok):
    texts = documents(300, 30, shortest=5)
    dataset = MultiFileDataset(write("a.jsonl", jsonl(texts * 2)), tok, 32, chunking="split")
    train, test = (Counter(map(tuple, rows(side))) for side in dataset.train_test_split(0.1).values())
    assert not train & test and set(test.values()) == {2} and (train.total(), test.total()) == (540, 60)


def test_new_files_move_only_a_few_documents(tok):
    texts = documents(1100, 30, shortest=5)
    before, after = (
        set(
            lines_of(
                MultiFileDataset(write("a.jsonl", jsonl(some)), tok, 32, chunking="split").train_test_split(0.1)["test"]
            )
        )
        for some in (texts[:1000], texts)
    )
    assert len(before ^ {line for line in after if line < 1000}) <= 10


@pytest.mark.parametrize("options", [{}, {"chunking": "pack"}, {"overlap": 9}, {"mlm": True}], ids=str)
@pytest.mark.parametrize("sizes", [[60_000], [150, 170, 160], [700]], ids=str)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.mostly_slow
def test_one_plain_file_and_a_few_short_ones_are_divided(sizes, options, seed):
    for at, size in enumerate(sizes):
        write(f"c/{at}.txt", text(range(5 + 200 * at, 5 + 200 * at + size)))
    train, test = MultiFileDataset("c", BIG, 32, drop_remainder=False, **options).train_test_split(0.1, seed).values()
    assert not ids_in(train) & ids_in(test) and len(ids_in(train) | ids_in(test)) == sum(sizes)
    assert 0.7 <= len(ids_in(test)) / (0.1 * sum(sizes)) <= 1.3
    for row in rows(train) * ("chunking" not in options):  # outside a packed row, the edges of a gap never meet
        assert all(b == a + 1 for a, b in zip(row, row[1:], strict=False) if min(a, b) > 4)


def test_a_number_counts_rows(tok):
    dataset = MultiFileDataset(write("a.jsonl", jsonl(documents(900, 30))), tok, 64)
    assert 19 <= len(dataset.train_test_split(20)["test"]) <= 22
    with pytest.raises(ValueError, match="leaves none for training"):
        len(dataset.train_test_split(len(dataset) + 1)["train"])


def test_a_line_that_is_everywhere_stays_in_training(tok):
    texts = [[5, 6]] * 500 + documents(100, shortest=9)
    dataset = MultiFileDataset(write("a.jsonl", jsonl(texts)), tok, 32, chunking="split")
    for seed in range(12):
        assert len(held := lines_of(dataset.train_test_split(0.05, seed)["test"])) == 30 and min(held) >= 500


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_conversations_go_by_their_first_prompt(train_on):
    more = (["a"], ["bb"], ["a", "and?", "c"])
    records = [turns(f"q{at}", *rest) for rest in more for at in range(50)]
    train, test = (
        MultiFileChatDataset(save(records), byte_tokenizer(), 99, train_on=train_on).train_test_split(0.2).values()
    )
    held = Counter(line % 50 for line in lines_of(test))
    assert (len(train), len(held), set(held.values())) == (120, 10, {3})


def test_a_group_over_the_size_stays_in_training_in_every_source():
    small = [turns(f"q{at}", "a") for at in range(9)] + [turns("Hi", "a")]
    large = [turns("Hi", f"b{at}") for at in range(30)] + [turns(f"r{at}", "a") for at in range(30)]
    sources = [MultiFileChatDataset(save(each, f"{len(each)}.jsonl"), byte_tokenizer(), 99) for each in (small, large)]
    for seed in range(10):
        train, test = mix(sources).train_test_split(0.3, seed).values()
        assert (len(train), len(test)) == (49, 21) and not any("Hi" in test.show(row) for row in range(21))


def test_conversations_that_all_open_alike_are_taken_one_by_one_with_their_copies():
    records = [turns("Hi", "Hello", f"q{at}", "a") for at in range(40)] * 2
    train, test = MultiFileChatDataset(save(records), byte_tokenizer(), 150).train_test_split(0.25).values()
    assert (len(train), set(Counter(line % 40 for line in lines_of(test)).values()), len(test)) == (60, {2}, 20)


def test_pairs_go_by_their_input(tok):
    write("a.tsv", "".join(f"{text(ids)}\t{target}\n" for target in (5, 6) for ids in documents(50, shortest=9)))
    train, test = map(pairs_in, MultiFilePairDataset("a.tsv", tok, 32).train_test_split(0.2).values())
    assert (len(train), len(test)) == (80, 20) and not {tuple(a) for a, _ in train} & {tuple(a) for a, _ in test}


@pytest.mark.parametrize("by", [None, "document"])
@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2"])
@pytest.mark.mostly_slow
def test_no_source_trains_on_a_test_pair_in_reverse(name, by):
    """Behind a prefix, GPT-2 cuts the first word into other tokens."""
    rng, words = random.Random(0), ["house", "tree", "unbelievable", "river", "green", "walks", "the", "quickly"]
    write(
        "a.tsv",
        "".join(
            f"{' '.join(rng.choices(words, k=5))} {at}\t{' '.join(rng.choices(words, k=4))} {at}\n" for at in range(200)
        ),
    )
    sources = [
        MultiFilePairDataset("a.tsv", real_tokenizer(name), 40, columns=columns, source_prefix=prefix)
        for columns, prefix in (((0, 1), "to German: "), ((1, 0), "to English: "))
    ]
    train, test = mix(sources).train_test_split(0.1, by=by).values()
    held = set(lines_of(test))
    assert len(held) >= 25 and sorted(lines_of(train)) == sorted([*set(range(200)) - held] * 2)
    assert train.report.tokens + test.report.tokens == mix(sources).report.tokens


def test_a_selection_of_a_mix_is_split(tok):
    sources = [
        MultiFileDataset(write(f"{at}.jsonl", jsonl(documents(50, shortest=5, seed=at))), tok, 32, chunking="split")
        for at in (0, 1)
    ]
    chosen = mix(sources).select([0, 0, *range(1, 40, 2)])
    train, test = (Counter(map(tuple, rows(side))) for side in chosen.train_test_split(0.25).values())
    assert not train & test and train + test == Counter(map(tuple, rows(chosen))) and test.total() == 5
