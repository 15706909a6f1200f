"""Tests `deduplicate`, and what `inspect` and the trainers learn about duplicates and leaks."""

import pickle
import random

import pytest
from chats import byte_tokenizer, save, say, turns
from helpers import (
    arguments,
    documents,
    jsonl,
    number_tokenizer,
    pairs_in,
    rows,
    same_weights,
    text,
    tiny_model,
    write,
)

from hf_multifile import (
    DataArguments,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    mix,
)
from hf_multifile.data.duplicates import find_duplicates
from hf_multifile.data.rows import table_of

DIFFERENT = documents(120, shortest=5)
CORPUS = random.Random(0).choices(DIFFERENT, k=200)


def firsts(items, without=()):
    return [item for at, item in enumerate(items) if item not in items[:at] and item not in without]


def tokens(items):
    return sum(map(len, items))


@pytest.fixture
def whole(tok):
    """Make a dataset in which each document is one row."""

    def make(name, items=None, tokenizer=tok, **options):
        if items is not None:
            write(name, jsonl(items))
        options = {"chunking": "split", "sample_by": "document"} | options
        return MultiFileDataset(name, tokenizer, 9999, add_eos=False, **options)

    return make


@pytest.mark.parametrize("options", [{}, {"chunking": "pack"}, {"mlm": True}, {"overlap": 2, "min_tokens": 9}])
def test_the_rows_are_those_of_a_corpus_without_the_copies(options, tok, tiny_pieces):
    dataset = MultiFileDataset(write("a.jsonl", jsonl(CORPUS)), tok, 16, **options)
    unique, clean = dataset.deduplicate(), MultiFileDataset(write("b.jsonl", jsonl(firsts(CORPUS))), tok, 16, **options)
    assert type(unique) is MultiFileDataset and repr(unique).endswith(".deduplicate()")
    assert rows(unique) == rows(clean) == rows(unique.deduplicate()) == rows(pickle.loads(pickle.dumps(unique)))
    dropped = {"duplicates": tokens(CORPUS) - tokens(firsts(CORPUS))} | clean.report.dropped
    assert unique.report.dropped == unique.deduplicate().report.dropped == dropped
    assert (unique.report.tokens, unique.report.documents) == (tokens(CORPUS), len(firsts(CORPUS)))
    assert unique.fingerprint != dataset.fingerprint and clean.deduplicate().fingerprint == clean.fingerprint
    for by in ("row", "document"):
        train, test = unique.train_test_split(0.3, by=by).values()
        assert [rows(train), rows(test)] == list(map(rows, clean.train_test_split(0.3, by=by).values()))
        assert train.report.tokens + test.report.tokens == tokens(CORPUS)


def test_how_a_document_is_stored_plays_no_part(whole, tiny_pieces):
    long, other = documents(2, 900, shortest=900)
    write("c/a.jsonl", jsonl([[5, 6], long])), write("c/b.txt", text(long)), write("c/c.txt", text(other))
    write("c/d.txt", text(long[:-1])), write("c/e.jsonl", jsonl([[70_000], [5, 6], other]))  # ids of 32 bits
    dataset = whole("c", tokenizer=number_tokenizer(size=70_001))
    unique = dataset.deduplicate()
    assert rows(unique) == [[5, 6], long, other, long[:-1], [70_000]]
    assert [unique.locate(row) for row in (2, 4)] == [[("c/c.txt", 1)], [("c/e.jsonl", 1)]]
    assert find_duplicates(table_of(dataset)) == (3, 1802 / 4504, (("c/b.txt", 1), ("c/a.jsonl", 2)))


def test_documents_that_the_splits_hash_confuses_are_different(whole):
    sequence = [at.bit_count() % 2 for at in range(1024)]  # Thue-Morse
    items = [[5 + bit for bit in sequence], [6 - bit for bit in sequence]]
    assert rows(whole("a.jsonl", items).deduplicate()) == items


def test_pairs_are_equal_by_both_texts(tok):
    write("a.tsv", "5 6\t7\n5\t6 7\n5 6\t8\n5 6\t7\n9\t7\n")
    pairs = MultiFilePairDataset("a.tsv", tok, 9)
    unique = pairs.deduplicate(against=MultiFilePairDataset(write("b.tsv", "9\t7\n6\t9\n"), tok, 9))
    assert pairs_in(unique) == [([5, 6], [7]), ([5], [6, 7]), ([5, 6], [8])]
    assert unique.report.dropped == {"duplicates": 5}
    against = MultiFilePairDataset(write("b.tsv", "5 6\t9\n7\t9\n"), tok, 9)  # an equal input, and a pair in reverse
    assert pairs_in(pairs.deduplicate(against)) == [([5], [6, 7])]


@pytest.mark.parametrize("chunking", [None, "pack"])
def test_conversations_are_equal_by_ids_and_labels(chunking):
    unscored = [say("user", "a"), say("assistant", "b", weight=0), *turns("c", "d")]
    records = [turns("a", "b", "c", "d"), unscored, turns("a", "b", "c", "d"), turns("a", "b"), unscored]
    chats, clean = (
        MultiFileChatDataset(save(each, name), byte_tokenizer(), 200, chunking=chunking)
        for name, each in {"a.jsonl": records, "b.jsonl": firsts(records)}.items()
    )
    unique = chats.deduplicate()
    assert (rows(unique), rows(unique, "labels")) == (rows(clean), rows(clean, "labels"))
    assert unique.report.dropped == {"duplicates": chats.report.tokens - clean.report.tokens}


def test_against(whole, cache, caplog):
    dataset, first, second = (
        whole("a.jsonl", CORPUS),
        whole("b.jsonl", DIFFERENT[:9]),
        whole("c.jsonl", DIFFERENT[9:30]),
    )
    unique = dataset.deduplicate(against=[first, second])
    assert not cache.exists()
    assert rows(unique) == firsts(CORPUS, DIFFERENT[:30]) == rows(dataset.deduplicate(mix([first, second], [1, 1])))
    assert unique.files == ["a.jsonl"] and unique.report.dropped == {
        "duplicates": tokens(CORPUS) - tokens(rows(unique))
    }
    train, test = dataset.train_test_split(0.3, by="document").values()
    assert rows(dataset.deduplicate(against=test)) == rows(train.deduplicate(test)) == firsts(rows(train))
    assert (
        train.deduplicate().fingerprint
        == dataset.deduplicate().train_test_split(0.3, by="document")["train"].fingerprint
    )
    assert not caplog.messages


def test_the_fingerprint_tells_which_documents_are_gone(whole):
    dataset = whole("a.jsonl", [[5], [6], [7]])
    assert len({dataset.deduplicate(whole(f"{id_}.jsonl", [[id_]])).fingerprint for id_ in (5, 6, 7)}) == 3


def test_another_sample_by_is_warned_of_where_it_matters(whole, caplog):
    dataset = whole("a.jsonl", CORPUS)
    dataset.deduplicate(against=whole("a.jsonl", sample_by="line"))
    assert not caplog.messages
    whole(write("a.txt", "5 6\n7")).deduplicate(against=whole(write("b.txt", "7"), sample_by="line"))
    assert "sample_by='document' and against has sample_by='line'" in caplog.text


def test_in_a_mix_the_earlier_source_keeps_the_document(whole):
    items = {"a": CORPUS[:60], "b": CORPUS[60:130], "c": CORPUS[130:]}
    sources = {name: whole(f"{name}.jsonl", own) for name, own in items.items()}
    kept = {"a": firsts(items["a"]), "b": firsts(items["b"], items["a"]), "c": firsts(items["c"], CORPUS[:130])}
    clean = {name: whole(f"clean-{name}.jsonl", own) for name, own in kept.items()}
    unique = mix(sources).deduplicate()
    assert {name: rows(source) for name, source in unique.sources.items()} == kept
    assert rows(unique) == rows(mix(clean)) == rows(pickle.loads(pickle.dumps(unique)))
    assert unique.report.dropped == {"duplicates": tokens(CORPUS) - tokens(firsts(CORPUS))}
    nested = mix([mix([sources["a"], sources["b"]]), sources["c"]]).deduplicate()
    assert sorted(rows(nested)) == sorted(firsts(CORPUS))
    first, later = mix(sources, [0, 1, 1], total_tokens=300), {"a": 1, "c": 2}
    assert rows(first.deduplicate().sources["b"]) == firsts(items["b"])
    expected = rows(mix(clean, [0, 1, 1], total_tokens=300).then(later))
    assert rows(first.then(later).deduplicate()) == rows(first.deduplicate().then(later)) == expected


def test_a_mix_of_text_and_conversations():
    tokenizer = byte_tokenizer()
    chats = MultiFileChatDataset(save([turns("a", "b"), turns("a", "c"), turns("a", "b")]), tokenizer, 99)
    lines = MultiFileDataset(write("a.txt", "x\ny\nx\n"), tokenizer, 99, chunking="split")
    held_out = MultiFileChatDataset(save([turns("a", "c")], "b.jsonl"), tokenizer, 99)
    assert list(map(len, mix([chats, lines]).deduplicate(held_out).sources.values())) == [1, 2]


def test_what_deduplicate_refuses(whole, tok):
    dataset, pairs = whole("a.jsonl", CORPUS), MultiFilePairDataset(write("a.tsv", "5\t6"), tok, 9)
    stream = MultiFileDataset("a.jsonl", tok, 8).stream()
    for refused, reason in [
        (lambda: dataset.deduplicate(stream), "against must be a dataset"),
        (lambda: dataset.deduplicate("a.jsonl"), "against must be a dataset"),
        (lambda: dataset.deduplicate(pairs), "same kind of record"),
        (
            lambda: len(dataset.deduplicate(whole("a.jsonl", tokenizer=number_tokenizer(size=9)))),
            "different tokenizers",
        ),
        (lambda: len(dataset.deduplicate(dataset)), "No document is left"),
        (lambda: len(pairs.deduplicate(pairs)), "No document is left"),
        (lambda: len(mix({"web": dataset, "copy": dataset}).deduplicate()), r"Source copy .*: No document is left"),
    ]:
        with pytest.raises(ValueError, match=reason):
            refused()


@pytest.mark.parametrize("flags", [{}, {"train_data_weights": [1], "max_train_samples": 5}])
def test_an_evaluation_file_that_was_removed_is_no_leak(flags, tok, caplog):
    write("c/a.jsonl", jsonl(DIFFERENT[:50])), write("c/b.jsonl", jsonl(DIFFERENT[50:60]))
    data = DataArguments(train_data_files="c", eval_data_files="c/b.jsonl", block_size=8, **flags)
    MultiFileTrainer(tiny_model(), arguments(), None, *data.build(tok, deduplicate=True)).evaluate()
    assert not [record for record in caplog.records if record.name.startswith("hf_multifile")]
    with pytest.raises(ValueError, match="also training files, such as c/b.jsonl"):
        data.build(tok)


def test_it_pickles_small(whole):
    def size(name, items):
        unique = mix([whole(f"{name}.jsonl", items), whole("b.jsonl", DIFFERENT[:3] + [[5]])]).deduplicate()
        return len(unique) and len(pickle.dumps(unique))

    assert size("l", documents(9000, shortest=2)) - size("s", CORPUS) < 60  # larger counts take a few more bytes


def test_a_resume_is_exact_and_notices_other_documents(whole):
    def train(against, resume=None):
        model, args = tiny_model(dropout=0.1), arguments(max_steps=4, save_strategy="steps", save_steps=2)
        dataset = whole("a.jsonl", [[5, 5 + at % 20] for at in range(30)]).deduplicate(whole("b.jsonl", [against]))
        MultiFileTrainer(model, args, train_dataset=dataset).train(resume)
        return model

    assert same_weights(train([5, 6]), train([5, 6], "out/checkpoint-2"))
    with pytest.raises(ValueError, match="checkpoint"):
        train([5, 7], "out/checkpoint-2")


def test_selections_and_splits_are_deduplicated_too(whole):
    dataset = whole("a.jsonl", DIFFERENT[:20] * 2)
    assert sorted(rows(dataset.select([21, 3, 1, 3]).deduplicate())) == sorted([DIFFERENT[1], DIFFERENT[3]])
    train, test = dataset.train_test_split(0.3, by="row").values()
    assert sorted(rows(train.deduplicate(test))) == sorted(ids for ids in DIFFERENT[:20] if ids not in rows(test))


def test_a_document_that_the_first_source_drops_is_served_by_the_second(whole):
    first = whole("a.jsonl", [[5, 6], [7, 8, 9, 10]], min_tokens=3)
    assert sorted(rows(mix([first, whole("b.jsonl", [[5, 6], [7, 8, 9, 10]])]).deduplicate())) == [
        [5, 6],
        [7, 8, 9, 10],
    ]
