import copy
import re

import pytest
from chats import byte_tokenizer, save, turns
from helpers import arguments, documents, jsonl, number_tokenizer, rows, tied_unigram, tiny_model, write
from tokenizers.models import Unigram

from hf_multifile import (
    DataArguments,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileSeq2SeqTrainer,
    mix,
)


@pytest.fixture
def sources(tok):
    files = write("a.jsonl", jsonl([[5] * 10] * 3000)), write("b.jsonl", jsonl([[6] * 100] * 37))
    return [MultiFileDataset(file, tok, 128, chunking="split", add_eos=False) for file in files]


def counts(dataset):
    tokens = [id_ for row in rows(dataset) for id_ in row]
    return tokens.count(5), tokens.count(6)


def test_weights_are_shares_of_tokens(sources, caplog):
    mixed = mix(sources, [1, 1])
    assert counts(mixed) == (3700, 3700)
    assert mixed.report.passes == [3700 / 30000, 1.0]
    assert counts([mixed[row] for row in range(44)]) == (400, 400)
    assert rows(mix(sources, [0.5, 0.5])) == rows(mixed)
    assert mix(sources, [1, 1], seed=1).locate(0) != mixed.locate(0)
    assert "repeated" not in caplog.text


def test_a_repeated_source_is_announced(sources, caplog):
    mixed = mix(sources, [1, 1], total_tokens=18_600)
    assert counts(mixed) == (9300, 9300)
    assert "(b.jsonl) is repeated: 2.51 passes" in caplog.text
    assert mixed.report.tokens_repeated == 9300 - 3700


def test_extreme_weights(sources, tok):
    assert counts(mix(sources, [0.999, 0.001], total_tokens=100_000)) == (99_900, 100)
    with pytest.raises(ValueError, match=r"Source 1 of the mix \(b.jsonl\) gets 30 tokens, under one row"):
        len(mix(sources, [0.999, 0.001]))
    empty = MultiFileDataset(write("e.txt", ""), tok, 8)
    assert counts(mix([empty, *sources], [0, 0, 1])) == (0, 3700)
    with pytest.raises(ValueError, match="empty.*e.txt"):
        len(mix([empty, *sources], [1, 1, 1]))


def test_what_cannot_be_mixed(sources, tok):
    with pytest.raises(ValueError, match="different tokenizers"):
        len(mix([sources[0], MultiFileDataset("b.jsonl", number_tokenizer(size=9), 8)], [1, 1]))
    with pytest.raises(ValueError, match="kind of row"):
        mix([sources[0], MultiFileDataset("b.jsonl", tok, 8, chunking="pack")], [1, 1])
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")]):
        with pytest.raises(ValueError, match="weights must be"):
            mix(sources, weights)


def test_a_file_name_in_a_warning_is_escaped(tok, caplog):
    len(mix([MultiFileDataset(write("a\x1bc.txt", "5 6 7"), tok, 4)], [1], total_tokens=8))
    assert r"(a\x1bc.txt) is repeated" in caplog.text


def test_a_batch_keeps_its_order_and_passes_through_a_subclass(sources, tok):
    class Sevens(MultiFileDataset):
        def __getitem__(self, row):
            return {"input_ids": super().__getitem__(row)["input_ids"] * 0 + 7}

    mixed = mix([sources[1], Sevens("b.jsonl", tok, 128, chunking="split")])
    assert [ids[0] for ids in rows(mixed.__getitems__([1, 0, 2, 3, 1]))] == [7, 6, 6, 7, 7]


def test_sources_of_other_kinds_are_named_with_the_option_to_change(sources, tok):
    for other, remedy in [
        (MultiFileDataset("b.jsonl", tok, 8, chunking="pack"), 'Give chunking="pack" to all'),
        (MultiFileDataset("b.jsonl", tok, 8, mlm=True), "Give mlm=True to all"),
        (MultiFilePairDataset(write("a.tsv", "5\t6"), tok, 8), "Pairs mix only with pairs"),
    ]:
        with pytest.raises(ValueError, match=f"source odd has .* source a has 'causal'. {remedy}"):
            mix({"a": sources[0], "b": sources[1], "odd": other})


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_an_empty_source_is_named(sources, weights):
    with pytest.raises(ValueError, match=r"Source 1 of the mix \(a.jsonl\): It is empty"):
        len(mix([sources[0], sources[0].select([])], weights))


def test_a_source_that_is_too_small_to_split_is_named(tok):
    write("a.jsonl", jsonl(documents(500))), write("b.jsonl", jsonl(documents(3)))
    mixed = mix({name: MultiFileDataset(f"{name}.jsonl", tok, 4) for name in "ab"})
    for _ in ("lazily", "at once, now that it is tokenized"):
        with pytest.raises(ValueError, match=r"Source b of the mix \(b.jsonl\): Holding out 2% of 3 document"):
            len(mixed.train_test_split(0.02, by="document")["test"])
        len(mixed)


def test_a_copy_of_a_unigram_tokenizer_mixes_with_it():
    original, file = tied_unigram(), write("a.txt", "word --- word")
    copied = copy.deepcopy(original)
    assert copied.backend_tokenizer.to_str() != original.backend_tokenizer.to_str()
    assert len(mix([MultiFileDataset(file, each, 9, chunking="split") for each in (original, copied)])) == 2
    copied.backend_tokenizer.model = Unigram([("<unk>", 0), ("</s>", 0), ("▁ward", -5), ("▁", -2), ("-", -5)], 0)
    with pytest.raises(ValueError, match="different tokenizers"):
        len(mix([MultiFileDataset(file, each, 9, chunking="split") for each in (original, copied)]))


def test_pairs_for_two_target_languages_mix():
    german, french = tied_unigram(), copy.deepcopy(tied_unigram())
    german.tgt_lang, french.tgt_lang = "de", "fr"
    assert len(mix([MultiFilePairDataset(write("a.tsv", "word\t-"), each, 9) for each in (german, french)])) == 2


@pytest.fixture
def numbered(tok):
    """Each source has 900 different rows of 8 tokens, which start with its own id."""
    items = {id_: [[id_, 5 + at // 30, 5 + at % 30, *[5] * 5] for at in range(900)] for id_ in (5, 6, 7)}
    files = [write(f"{id_}.jsonl", jsonl(own)) for id_, own in items.items()]
    return [MultiFileDataset(file, tok, 8, chunking="split", add_eos=False) for file in files]


@pytest.mark.parametrize("by", ["row", "document"])
@pytest.mark.parametrize(
    ("weights", "expected"), [([1, 1, 0], [10, 10, 0]), ([7, 2, 1], [14, 4, 2]), ([1] * 3, [7, 7, 6])]
)
def test_the_test_split_has_its_part_of_total_tokens(numbered, weights, expected, by):
    train, test = map(rows, mix(numbered, weights, total_tokens=1600).train_test_split(0.1, by=by).values())
    assert [sum(row[0] == id_ for row in test) for id_ in (5, 6, 7)] == expected
    assert len(train) in (180, 183) and len(set(map(tuple, train + test))) == len(train + test)


def test_a_small_test_split_keeps_its_rows(numbered):
    test = mix(numbered, [1, 1, 1], total_tokens=50_000).train_test_split(0.1)["test"]
    assert rows(test) == rows(mix([source.train_test_split(0.1)["test"] for source in numbered], [1, 1, 1]))


def test_sizes_of_a_mixs_test_split(numbered, tok, caplog):
    mixed = mix(numbered[:2], [1, 1], total_tokens=1600)
    assert list(map(len, mixed.train_test_split(30).values())) == [170, 30]
    assert list(map(len, mixed.train_test_split(0.2)["test"].train_test_split(0.5).values())) == [20, 20]
    assert list(map(len, mixed.train_test_split(0.2)["train"].train_test_split(0.5).values())) == [80, 80]
    flags = {"train_data_weights": [1, 1], "total_tokens": 1600, "validation_split_percentage": 10, "add_eos": False}
    data = DataArguments(train_data_files=["5.jsonl", "6.jsonl"], block_size=8, line_by_line=True, **flags)
    train, test = data.build(tok)
    assert (len(train), len(test)) == (180, 20) and not set(map(tuple, rows(train))) & set(map(tuple, rows(test)))
    assert not caplog.messages
    assert len(mixed.train_test_split(1)["test"]) == 1 and "(6.jsonl) gets no row of the test split" in caplog.text
    for size, name in (200, "test"), (0.001, "test"), (0.9999, "train"):
        with pytest.raises(ValueError, match="under one row|leave a row|leaves none"):
            len(mixed.train_test_split(size)[name])


def test_what_one_source_holds_out_no_other_trains_on(numbered):
    whole = numbered[0]
    for mixed in mix([whole, whole]), mix([whole, whole.select(range(50, 100))]), mix([mix([whole], [1]), whole]):
        train, test = (set(map(tuple, rows(side))) for side in mixed.train_test_split(0.2).values())
        assert not train & test and len(train | test) == 900 and 170 < len(test) < 200


def test_evaluating_a_mix_keeps_long_pairs(tok):
    pairs = MultiFilePairDataset(write("a.tsv", "5\t6\n5 6 7 8 9\t6\n7\t8\n"), tok, 3, too_long="drop")
    trainer = MultiFileSeq2SeqTrainer(tiny_model("t5"), arguments(), train_dataset=pairs)
    assert len(mix([pairs])) == 2 and len(trainer.predict(mix([pairs])).label_ids) == 3
    assert trainer.evaluate(mix([pairs]))["eval_loss"] == pytest.approx(trainer.evaluate(pairs)["eval_loss"])


@pytest.mark.parametrize("options", [{}, {"overlap": 3}, {"chunking": "split"}, {"chunking": "pack"}])
def test_the_report_gives_the_scored_tokens_of_each_source(options):
    tokenizer, chunking = byte_tokenizer(), "pack" if options.get("chunking") == "pack" else None
    talk = MultiFileChatDataset(save([turns("why" * at, "so") for at in range(1, 9)]), tokenizer, 99, chunking=chunking)
    lines = write("a.txt", "".join("x" * at + "\n" for at in range(1, 30)))
    web = MultiFileDataset(lines, tokenizer, 9, sample_by="line", **options)
    assert mix([web]).report.tokens_scored is None and "scored" not in str(mix([web]).report)
    whole = mix({"talk": talk, "web": web}, [8, 2], total_tokens=3000)
    for mixed in whole, whole.train_test_split(0.3)["train"], whole.select([*range(20), 0, 1]):
        expected = {"talk": 0, "web": 0}
        for row, labels in enumerate(rows(mixed, "labels")):
            expected["web" if mixed.locate(row)[0].file == lines else "talk"] += sum(label != -100 for label in labels)
        report = mixed.report
        assert {name: source["tokens_scored"] for name, source in report.sources.items()} == expected
        assert report.tokens_scored == sum(expected.values())
        assert re.search(rf"\n  scored +{expected['web']}\nengine", str(report))
