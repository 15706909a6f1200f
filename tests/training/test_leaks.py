"""Evaluation data stays unseen: before the first step, in `load_dataset`, and after an edit."""

import json
from pathlib import Path

import datasets
import pytest
import transformers
from chats import byte_tokenizer, save, turns
from edits import StopAt
from helpers import arguments, documents, jsonl, number_tokenizer, rows, text, tiny_model, write

from hf_multifile import (
    BadRecordError,
    ExactStepsCallback,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    mix,
)
from hf_multifile.data.leaks import evaluated_sources, find_leak
from hf_multifile.data.rows import table_of

TEXTS = documents(400, 12, shortest=12)


def dataset_of(name, texts=None, **options):
    name = write(name, jsonl(texts)) if texts else name
    return MultiFileDataset(name, number_tokenizer(), 16, **{"chunking": "split"} | options)


def run(train, evaluation, kind=MultiFileTrainer, **settings):
    args = arguments(**{"max_steps": 1} | settings)
    trainer = kind(tiny_model(), args, train.collator(), train, evaluation, callbacks=[ExactStepsCallback()])
    return trainer.train().global_step


def said(caplog):
    return [message for message in caplog.messages if "look too good" in message or "training loss" in message]


@pytest.mark.parametrize("kind", [MultiFileTrainer, transformers.Trainer])
def test_documents_that_are_also_in_a_training_file_are_refused_with_both_places(kind):
    train = mix(
        {"a": dataset_of("a.jsonl", TEXTS[:50]), "b": dataset_of("b.jsonl", TEXTS[50:99], add_eos=False)}, [9, 1]
    )
    held = dataset_of("held.jsonl", [*TEXTS[100:103], TEXTS[52]])
    with pytest.raises(ValueError, match="^25.0% of .* held.jsonl, line 4 is also in b.jsonl, line 3.*--deduplicate"):
        run(train, held, kind)
    assert run(train.deduplicate(against=held), held, kind) == 1


def test_a_share_of_up_to_one_percent_gets_one_warning(caplog):
    run(dataset_of("a.jsonl", TEXTS[:201]), dataset_of("b.jsonl", TEXTS[200:]), eval_strategy="steps", eval_steps=1)
    assert [message[:7] for message in said(caplog)] == ["0.5% of"]


@pytest.mark.parametrize("shared, is_refused", [(4, False), (6, True)])
def test_short_lines_of_plain_text_are_refused_only_above_half(shared, is_refused):
    write("a.txt", "\n".join(map(text, TEXTS[:50]))), write("b.txt", "\n".join(map(text, TEXTS[50 - shared :][:10])))
    assert (
        find_leak(table_of(dataset_of("a.txt")), evaluated_sources(table_of(dataset_of("b.txt")))).is_refused
        == is_refused
    )


def test_a_passage_inside_a_long_file_is_found_and_removed():
    ids, tokenizer = list(range(5, 40_000)), number_tokenizer(size=40_000)
    write("a.txt", text(ids[:30_000])), write("b.txt", text(ids[15_000:]))
    train, held = (MultiFileDataset(name, tokenizer, 64) for name in ("a.txt", "b.txt"))
    assert 0.2 < find_leak(table_of(train), evaluated_sources(table_of(held))).share < 0.6
    clean = train.deduplicate(against=held)
    assert (
        not find_leak(table_of(clean), evaluated_sources(table_of(held))).documents
        and clean.report.tokens_served > 15_000
    )


def test_pairs_leak_by_their_input_and_conversations_whatever_is_scored(tok):
    write("a.tsv", "5 6\t7\n8\t9\n"), write("b.tsv", "5 6\t10\n11\t9\n")
    pairs = [table_of(MultiFilePairDataset(name, tok, 9)) for name in ("a.tsv", "b.tsv")]
    assert find_leak(pairs[0], evaluated_sources(pairs[1])).example == (("b.tsv", 1), ("a.tsv", 1))
    file = save([turns("a", "b", "c", "d")])
    chats = [table_of(MultiFileChatDataset(file, byte_tokenizer(), 99, train_on=each)) for each in ("last", "all")]
    assert find_leak(chats[0], evaluated_sources(chats[1])).share == 1


def test_what_is_no_leak(caplog):
    write("a.jsonl", "".join(json.dumps({"text": text(ids), "n": n}) + "\n" for n, ids in enumerate(TEXTS)))
    run(dataset_of("a.jsonl", filters=["n<300"]), dataset_of("a.jsonl", filters=["n>=300"]))
    whole = MultiFileDataset(write("long.txt", text(sum(TEXTS, []))), number_tokenizer(), 16)
    run(*whole.train_test_split(0.3, by="row").values())
    run(*whole.train_test_split(0.3).values())
    run(whole.select(range(9)), whole.select(range(9, 12)))
    assert not said(caplog)


def test_evaluation_on_the_training_data_is_taken_as_meant(caplog):
    data, other = dataset_of("a.jsonl", TEXTS[:50]), dataset_of("b.jsonl", TEXTS[50:99])
    train = data.train_test_split(0.2)["train"]
    mixed, joined = mix({"a": data, "b": other}, [9, 1]), dataset_of("a.jsonl", chunking="concat")
    for pair in (
        (data, data),
        (data, joined),
        (train, train.select([1, 2])),
        (mixed, other.select(range(40))),
        (joined, joined.select([0])),
    ):
        caplog.clear()
        run(*pair)
        assert said(caplog) == ["The evaluation data is training data, so it measures the training loss."]


def test_sides_of_other_splits_and_overlapping_selections_are_refused():
    data = dataset_of("a.jsonl", TEXTS[:50])
    sides, others = (data.train_test_split(0.3, seed) for seed in (0, 1))
    by_row = dataset_of("b.jsonl", TEXTS[:20] * 2).train_test_split(0.3, by="row").values()
    for pair in (
        (data, sides["test"]),
        (sides["train"], others["test"]),
        (data.select(range(9)), data.select(range(6, 12))),
        by_row,
    ):
        with pytest.raises(ValueError, match="also in the training data"):
            run(*pair)


def test_evaluating_outside_a_run_warns_once(caplog):
    train, held = dataset_of("a.jsonl", TEXTS[:9]), dataset_of("b.jsonl", TEXTS[8:10])
    train.prepare()
    trainer = MultiFileTrainer(tiny_model(), arguments(), train_dataset=train)
    trainer.evaluate(held), trainer.evaluate(held)
    assert [message[:8] for message in said(caplog)] == ["50.0% of"]


def test_a_stream_is_checked_when_tokenizing_ends(tiny_pieces):
    stream, held = dataset_of("a.jsonl", TEXTS).stream(8), dataset_of("b.jsonl", TEXTS[-3:])
    trainer = MultiFileTrainer(tiny_model(), arguments(warmup_steps=3), None, stream, held)
    with pytest.raises(ValueError, match="100.0% of the evaluation tokens"):
        trainer.train()
    assert trainer.state.global_step == 3


def test_load_dataset_refuses_a_leak(tok):
    files = {"train": write("a.jsonl", jsonl(TEXTS[:50])), "test": write("b.jsonl", jsonl(TEXTS[49:60]))}
    with pytest.raises(ValueError, match="b.jsonl, line 1 is also in a.jsonl, line 50"):
        datasets.load_dataset("hf_multifile", data_files=files, tokenizer=tok, block_size=16, cache_dir="arrow")


def test_a_bad_evaluation_record_is_found_before_the_first_step():
    write("b.jsonl", jsonl(TEXTS[60:70]) + "broken")
    trainer = MultiFileTrainer(
        tiny_model(), arguments(eval_strategy="epoch"), None, dataset_of("a.jsonl", TEXTS[:50]), dataset_of("b.jsonl")
    )
    with pytest.raises(BadRecordError, match="b.jsonl, line 11"):
        trainer.train()
    assert trainer.state.global_step == 0


def go_on(sides, stop=None):
    """Train or resume, and return the trainer and the rows that it evaluated."""
    args = arguments(epochs=1, save_strategy="steps", save_steps=10**6, eval_strategy="epoch")
    trainer = MultiFileTrainer(
        tiny_model(), args, None, *sides.values(), callbacks=[StopAt(stop)], on_changed_data="continue"
    )
    evaluated = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, batch: evaluated.extend([] if model.training else batch["input_ids"][:, :12].tolist()),
        with_kwargs=True,
    )
    trainer.train(any(Path("out").glob("checkpoint-*")))
    return trainer, sorted(ids for ids in evaluated if len(ids) == 12)


@pytest.mark.parametrize("by", [None, "document", "row"])
@pytest.mark.mostly_slow
def test_after_an_edit_only_what_was_always_held_out_is_evaluated(by, caplog):
    def sides(texts):
        return dataset_of("a.jsonl", texts).train_test_split(0.3, by=by)

    def held(texts):
        return [ids[:12] for ids in rows(sides(texts)["test"]) if len(ids) == 13]

    first, second = TEXTS[:100], [ids + [5] * (at % 2) for at, ids in enumerate(TEXTS[:120])]
    go_on(sides(first), stop=3)
    expected = sorted(ids for ids in held(second) if ids in held(first))
    assert go_on(sides(second), stop=6)[1] == expected != []
    assert "tokens of the test side were not held out at every start" in caplog.text
    assert go_on(sides(first))[1] == expected  # what has left the test side once never returns


def test_with_nothing_left_the_run_goes_on_without_evaluating(caplog):
    go_on(dataset_of("a.jsonl", TEXTS[:40]).train_test_split(0.3, by="document"), stop=2)
    edited = dataset_of("a.jsonl", [[*ids, 5] for ids in TEXTS[:40]]).train_test_split(0.3, by="document")
    trainer, evaluated = go_on(edited)
    assert not evaluated and trainer.state.global_step > 2 and "goes on without evaluating" in caplog.text
    with pytest.raises(ValueError, match="held out at every start"):
        trainer.evaluate(edited["test"])


def test_a_new_source_is_evaluated_and_a_renamed_one_is_not_taken_for_new():
    first = mix({"old": dataset_of("a.jsonl", TEXTS[:100])}).train_test_split(0.3)
    kept = [ids[:12] for ids in rows(first["test"])]
    go_on(first, stop=3)
    sources = {"renamed": dataset_of("a.jsonl", TEXTS[:130]), "new": dataset_of("b.jsonl", TEXTS[200:260])}
    sides = mix(sources).train_test_split(0.3)
    new, renamed = ([ids[:12] for ids in rows(sides["test"].sources[name])] for name in ("new", "renamed"))
    assert go_on(sides)[1] == sorted(new + [ids for ids in renamed if ids in kept])


def test_a_stream_that_stops_before_tokenizing_ends_is_checked_by_its_samples(tiny_pieces):
    stream, held = dataset_of("a.jsonl", TEXTS).stream(40), dataset_of("b.jsonl", TEXTS)
    with pytest.raises(ValueError, match="also in the training data"):
        MultiFileTrainer(tiny_model(), arguments(max_steps=2), None, stream, held).train()
