"""Tests splits by document, a loss for each source of a mix, and the warning about leaked evaluation files."""

import json

import pytest
import xxhash
from chats import byte_tokenizer, save, turns
from helpers import arguments, documents, jsonl, rows, text, tiny_model, write

from hf_multifile import (
    DataArguments,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    mix,
)

CORPUS = documents(600, shortest=4) + documents(8, 500, seed=1, shortest=300)


def whole(files, tok, **options):
    return MultiFileDataset(files, tok, 999, chunking="split", add_eos=False, sample_by="document", **options)


def held_out(dataset, seed=0):
    return sorted(rows(dataset.train_test_split(0.3, seed, by="document")["test"]))


def test_a_split_depends_on_the_ids_and_the_seed_alone(tok, monkeypatch):
    def splitmix(value):
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    def is_split(ids):
        polynomial = sum((id_ + 1) * pow(0x9E3779B97F4A7C15, at, 2**64) for at, id_ in enumerate(ids)) % 2**64
        return splitmix(polynomial ^ xxhash.xxh64_intdigest(b"0 0")) < 0.3 * 2**64

    expected = sorted(filter(is_split, CORPUS))
    assert 140 < len(expected) < 220 and any(len(ids) > 99 for ids in expected)
    assert held_out(whole(write("a.jsonl", jsonl(CORPUS)), tok)) == expected != held_out(whole("a.jsonl", tok), 1)
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 400)
    monkeypatch.setattr("hf_multifile.data.hashes._TOKENS_AT_ONCE", 37)
    for at, ids in enumerate(CORPUS[600:]):
        write(f"copies/{at}.txt", text(ids))
    write("copies/b.jsonl", jsonl(CORPUS[599::-1]))
    assert held_out(whole(["copies", "a.jsonl"], tok)) == sorted(expected * 2)
    test = MultiFileDataset("copies", tok, 7).train_test_split(0.3, by="document")["test"]
    assert (test.report.tokens_served, test.report.tokens_dropped) == (sum(map(len, expected)), 0)


def test_pairs_go_by_their_source_and_conversations_whole(tok):
    write("a.tsv", "".join(f"{text(ids)}\t{target}\n" for target in (5, 6) for ids in CORPUS[:99]))
    assert held_out(MultiFilePairDataset("a.tsv", tok, 99)) == sorted(
        held_out(whole(write("a.jsonl", jsonl(CORPUS[:99])), tok)) * 2
    )
    chats = MultiFileChatDataset(save([turns("a", str(at)) for at in range(40)] * 2), byte_tokenizer(), 99)
    train, test = chats.train_test_split(0.3, by="document").values()
    assert sorted(rows(train) + rows(test)) == sorted(rows(chats)) and not any(row in rows(train) for row in rows(test))
    assert test.report.by_file.to_pylist() == [
        {"file": "chat.jsonl", "documents": len(test), "tokens": test.report.tokens}
    ]


def test_what_cannot_be_split_by_document(tok):
    dataset = MultiFileDataset(write("a.txt", "5 6 7 8\n" * 9), tok, 4)
    for side in dataset.train_test_split(0.5, by="document").values():
        with pytest.raises(ValueError, match="sample_by"):
            len(side)
    with pytest.raises(ValueError, match="a fraction"):
        dataset.train_test_split(2, by="document")


def test_the_flag(tok):
    data = DataArguments(
        train_data_files=write("a.jsonl", jsonl(CORPUS)),
        block_size=8,
        validation_split_percentage=30,
        validation_split_by="document",
    )
    expected = MultiFileDataset("a.jsonl", tok, 8).train_test_split(0.3, by="document").values()
    assert list(map(rows, data.build(tok))) == list(map(rows, expected))


def test_named_sources_and_a_loss_for_each(tok):
    web, code = (
        whole(write("web.jsonl", jsonl(CORPUS[:90])), tok),
        whole(write("code.jsonl", jsonl(CORPUS[90:120])), tok),
    )
    mixed = mix({"web": web, "code": code}, {"code": 3, "web": 7})
    assert rows(mixed) == rows(mix([web, code], [7, 3])) and mixed.sources == {"web": web, "code": code}
    tokens = sum(len(ids) for ids in rows(mixed) if ids in CORPUS[:90])
    share = {"tokens": tokens, "share": tokens / mixed.lengths.sum(), "passes": tokens / web.lengths.sum()}
    assert json.loads(json.dumps(mixed.report.to_dict()))["sources"]["web"] == pytest.approx(share)
    assert "source code" in str(mixed.report) and mixed.report.passes[0] == share["passes"]
    every = mix([web, code])
    assert sorted(rows(every)) == sorted(CORPUS[:120]) and list(every.sources) == ["0", "1"]
    assert sorted(sum(map(rows, every.select(range(9)).sources.values()), [])) == sorted(rows(every)[:9])
    train, test = mixed.train_test_split(0.3, by="document").values()
    trainer = MultiFileTrainer(tiny_model(), arguments(), None, train, test.sources)
    metrics, alone = trainer.evaluate(), trainer.evaluate(code.train_test_split(0.3, by="document")["test"])
    assert metrics["eval_web_loss"] != metrics["eval_code_loss"] == alone["eval_loss"]
    with pytest.raises(ValueError, match="one for each of"):
        mix({"web": web}, {"wbe": 1})


def test_the_report_by_file(tok, tiny_pieces):
    write("c/a.jsonl", jsonl(CORPUS[:50])), write("c/b.txt", text(CORPUS[-1])), write("c/c.txt", "")
    report = MultiFileDataset("c", tok, 8).report
    expected = [("c/a.jsonl", 50, sum(map(len, CORPUS[:50]))), ("c/b.txt", 1, len(CORPUS[-1])), ("c/c.txt", 0, 0)]
    assert [tuple(row.values()) for row in report.by_file.to_pylist()] == expected
    assert report.by_file.column_names == ["file", "documents", "tokens"] and "by_file" not in json.dumps(
        report.to_dict()
    )


def test_a_split_by_prompt_keeps_the_answers_to_a_prompt_together(tiny_pieces):
    records = [
        turns(f"q{at}", answer, *more) for answer, *more in (["a"], ["bb"], ["a", "and?", "c"]) for at in range(40)
    ]
    chats = MultiFileChatDataset(save(records), byte_tokenizer(), 99)

    def prompts(by, name, dataset=chats):
        side = dataset.train_test_split(0.3, by=by)[name]
        return sorted((side.locate(row)[0].line - 1) % 40 for row in range(len(side)))

    held = sorted(set(prompts("prompt", "test")))
    assert 4 < len(held) < 20 and prompts("prompt", "test") == sorted(held * 3)
    assert prompts("prompt", "train") == sorted([at for at in range(40) if at not in held] * 3)
    assert set(prompts("document", "train")) & set(prompts("document", "test"))
    assert prompts("prompt", "test", mix([chats])) == sorted(held * 3)
    shorter = MultiFileChatDataset(save(records[:40], "b.jsonl"), byte_tokenizer(), 60, chunking="pack")
    test = shorter.train_test_split(0.3, by="prompt")["test"]
    assert sorted(place.line - 1 for row in range(len(test)) for place in test.locate(row)) == held
    assert repr(test).endswith("""by="prompt")['test']""")
    for train_on in ("last", "all"):
        with pytest.raises(ValueError, match='needs train_on="assistant"'):
            MultiFileChatDataset("b.jsonl", byte_tokenizer(), 99, train_on=train_on).train_test_split(0.3, by="prompt")


def test_a_split_by_prompt_passes_over_conversations_without_an_answer():
    records = [turns(f"q{at}", "a") for at in range(20)]
    datasets = (
        MultiFileChatDataset(save(each), byte_tokenizer(), 99, on_bad_record="skip")
        for each in (records, [*records, turns("q")])
    )
    first, second = (rows(dataset.train_test_split(0.3, by="prompt")["test"]) for dataset in datasets)
    assert first == second


def test_text_and_pairs_split_by_prompt_as_by_document(tok):
    write("a.tsv", "".join(f"{text(ids)}\t5\n" for ids in CORPUS[:50]))
    for dataset in whole(write("a.jsonl", jsonl(CORPUS[:50])), tok), MultiFilePairDataset("a.tsv", tok, 99):
        first, second = (dataset.train_test_split(0.3, by=by)["test"] for by in ("prompt", "document"))
        assert (rows(first), first.fingerprint) == (rows(second), second.fingerprint)
