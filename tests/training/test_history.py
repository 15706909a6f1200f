"""A run is its stored stages: they go on whatever becomes of the cache, and say what each step held."""

import cProfile
import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import orjson
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from edits import ids_by_step, tokenizer_of, train, trainer_for
from helpers import arguments, documents, jsonl, number_tokenizer, pieces, rows, same_weights, text, tiny_model, write

from hf_multifile import Batching, MultiFileDataset, MultiFileTrainer, TokenBatchSampler, TokenStepSampler, mix
from hf_multifile.data import hashes


def source(name, first, count, size=2, **options):
    write(f"{name}.jsonl", jsonl(range(id_, id_ + size) for id_ in range(first, first + size * count, size)))
    return MultiFileDataset(f"{name}.jsonl", tokenizer_of(4000), 16, chunking="split", add_eos=False, **options)


def served(*trainers):
    return Counter(id_ for trainer in trainers for ids in ids_by_step(trainer).values() for id_ in ids)


def test_the_stored_stage_goes_on_after_a_bit_has_flipped_in_the_cache(cache):
    train(source("a", 100, 30), stop=2)
    edited = source("a", 100, 40)
    unbroken = ids_by_step(train(edited, True, save_steps=1))
    piece = max(pieces(cache), key=lambda path: path.stat().st_size)
    piece.write_bytes(piece.read_bytes().replace((179).to_bytes(2, "little"), (3999).to_bytes(2, "little")))
    resumed = train(
        MultiFileDataset("a.jsonl", tokenizer_of(4000), 16, chunking="split", add_eos=False), "out/checkpoint-3"
    )
    found = {step: sorted(179 if id_ == 3999 else id_ for id_ in ids) for step, ids in ids_by_step(resumed).items()}
    assert found == {step: ids for step, ids in unbroken.items() if step >= 3}


@pytest.mark.parametrize("stop", [5, 22, 32])
def test_a_source_that_is_mixed_for_two_passes_comes_twice_through_an_edit_of_another(stop):
    def data(count):
        return mix({"twice": source("a", 100, 40), "edited": source("b", 300, count)}, [1, 1], total_tokens=320)

    counts = served(train(data(90), stop=stop), train(data(95), True))
    times = Counter(counts[id_] for id_ in range(100, 180, 2))
    # Rows are shuffled across both passes, so the sources' shares of the first steps are not exactly equal.
    assert times[2] >= 32 and set(times) <= {1, 2, 3} and not (times[1] and times[3])


@pytest.mark.parametrize("batching", [None, Batching(max_tokens=12), Batching(tokens_per_step=12)])
@pytest.mark.mostly_slow
def test_each_epoch_of_a_weighted_mix_draws_on(batching):
    small = source("b", 1000, 8)
    counts = served(train(mix([source("a", 100, 200), small], [1, 1]), epochs=3, batching=batching))
    assert Counter(counts.values()) == {1: 48, 3: 16}
    nested = mix([mix([source("a", 100, 20), source("c", 500, 4)], [1, 1]), small])
    counts = served(train(nested, epochs=5, batching=batching, output_dir="nested"))
    assert Counter(counts.values()) == {1: 40, 5: 24}


def test_an_epoch_whose_rows_need_more_batches_has_as_many_steps():
    write("a.jsonl", jsonl(range(100 + 16 * at, 100 + 16 * at + (16 if at % 3 else 2)) for at in range(30)))
    uneven = MultiFileDataset("a.jsonl", tokenizer_of(4000), 16, chunking="split", add_eos=False)
    for seed in range(4):
        mixed = mix([uneven], [1], total_tokens=40, seed=seed)
        trainer = train(mixed, epochs=30, batching=Batching(max_tokens=16), output_dir=f"out{seed}")
        assert set(served(trainer).values()) == {len(mixed)} and len(served(trainer)) == uneven.report.tokens
        assert trainer.state.global_step == 30 * len(trainer.get_train_dataloader())


def test_a_callback_that_ends_an_epoch_early_is_refused():
    class Short(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 2 == 0

    trainer = trainer_for(source("a", 100, 40), epochs=3)
    trainer.add_callback(Short())
    with pytest.raises(ValueError, match="should_epoch_stop at step 2"):
        trainer.train()


@pytest.mark.parametrize(
    "kind, batching", [(TokenStepSampler, Batching(tokens_per_step=6)), (TokenBatchSampler, Batching(6))]
)
def test_a_sampler_that_gets_the_dataset_keeps_its_phases_apart(kind, batching):
    phased = mix([source("a", 100, 20), source("b", 200, 10)], [1, 0]).then([0, 1])
    sampler = kind(phased, batching)
    steps = [sum(step, []) if kind is TokenStepSampler else step for step in sampler]
    assert len(steps) == len(sampler) and sorted(sum(steps, [])) == list(range(30))
    assert [key for key, _ in itertools.groupby({row >= 20 for row in step} for step in steps)] == [{False}, {True}]


def test_a_step_before_an_edit_is_scored_with_the_text_and_the_lines_of_its_time():
    def trainer(count, first, **settings):
        write("a.jsonl", jsonl([id_, id_ + 1, 7] for id_ in range(first, first + 2 * count, 2)))
        dataset = MultiFileDataset("a.jsonl", number_tokenizer(), 8, chunking="split")
        args = arguments(epochs=1, save_strategy="steps", save_steps=1, **settings)
        return MultiFileTrainer(tiny_model(), args, train_dataset=dataset, on_changed_data="continue")

    (first := trainer(20, 10, max_steps=2)).train()
    before = first.loss_by_line(step=2).to_pylist()
    assert all(f"{8 + 2 * each['line']} {9 + 2 * each['line']} 7 </s>" == each["text"] for each in before)
    assert [each["row"] for each in before] == [each["line"] - 1 for each in before]
    (second := trainer(25, 20)).train(True)
    after, keys = second.loss_by_line(step=2).to_pylist(), ("file", "line", "text", "tokens")
    assert [[each[key] for key in keys] for each in after] == [[each[key] for key in keys] for each in before]
    assert {each["row"] for each in after} == {None}
    assert all(each["text"].startswith(str(18 + 2 * each["line"])) for each in second.loss_by_line(step=3).to_pylist())


def test_a_resume_with_another_filter_names_the_filter_and_no_file():
    write("a.jsonl", "".join(json.dumps({"text": text([10 + n, 5]), "score": n % 4}) + "\n" for n in range(40)))
    first, second = (MultiFileDataset("a.jsonl", tokenizer_of(4000), 4, filters=[f"score>={n}"]) for n in (1, 2))
    train(first, stop=1)
    with pytest.raises(ValueError, match=r"other filters \(.*1.*, now .*2") as error:
        train(second, True, on_changed_data="error")
    assert "Changed" not in str(error.value)


def test_a_file_name_that_is_no_utf_8_is_traced_and_a_sources_name_is_no_escape_code():
    name = write(os.fsdecode(b"caf\xe9.txt"), "5 6 7 8 9 10 11")
    dataset = MultiFileDataset(name, number_tokenizer(), 4)
    (trainer := MultiFileTrainer(tiny_model(), arguments(), train_dataset=dataset)).train()
    assert set(trainer.loss_by_line(step=1)["file"].to_pylist()) == {r"caf\udce9.txt"}
    assert MultiFileTrainer(tiny_model(), arguments(), train_dataset=dataset).locate_step(1)[0].file == name
    with pytest.raises(ValueError, match="free of control characters") as error:
        mix({"a\x1b[2J": dataset})
    assert "\x1b" not in str(error.value)


def test_the_history_is_written_once_and_holds_no_text_and_no_credential():
    write("a.jsonl", jsonl(["5 6 needle 7"] * 30) + '{"text": ["needle"]}')
    options = {"on_bad_record": "skip", "storage_options": {"secret": "needle"}}
    train(MultiFileDataset("a.jsonl", tokenizer_of(4000), 4, **options), save_steps=2)
    shared = {path.name: path.stat().st_ino for path in Path("out/_hf_multifile").glob("*.parquet")}
    for folder in Path("out").glob("checkpoint-*/hf_multifile"):
        assert {path.name: path.stat().st_ino for path in folder.glob("*.parquet")} == shared
    texts = [pq.read_table(path)["value"].to_numpy().tobytes() for path in Path("out/_hf_multifile").glob("text-*")]
    for content in b"".join(texts), Path("out/_hf_multifile/history.json").read_bytes():
        assert b"a.jsonl" in content and b"needle" not in content


def test_without_links_the_history_is_copied(monkeypatch):
    def link(*args):
        raise PermissionError

    monkeypatch.setattr(os, "link", link)
    unbroken = train(source("a", 100, 20), save_steps=2)
    shutil.rmtree("out/_hf_multifile"), shutil.rmtree(os.environ["HF_MULTIFILE_CACHE"])
    assert same_weights(unbroken.model, train(source("a", 100, 20), "out/checkpoint-2").model)


def test_no_save_and_no_later_start_hashes_anything(monkeypatch):
    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            monkeypatch.setattr(hashes, "_hash", lambda *args: pytest.fail("hashed after the first step began"))

    def sides():
        sources = [MultiFileDataset(f"{name}.jsonl", tokenizer_of(4000), 4) for name in "ab"]
        return mix(sources, [1, 2]).deduplicate().train_test_split(0.2)

    source("a", 100, 90), source("b", 200, 90)
    (trainer := trainer_for(sides()["train"], stop=2)).add_callback(Watch())
    trainer.train()
    with monkeypatch.context() as patch:
        patch.setattr("hf_multifile.cache.index.TokenIndex.open", lambda *args: pytest.fail("a piece was opened"))
        assert len(trainer_for(sides()["train"]).get_train_dataloader())
    assert train(sides()["train"], True).state.global_step > 2


def test_a_thousand_epochs_make_few_stages():
    trainer = train(source("a", 100, 2), epochs=1000)
    assert set(served(trainer).values()) == {1000} and len(list(Path("out/_hf_multifile").glob("picks-*"))) <= 11
    assert sorted(line for _, line in trainer.locate_step(777)) == [1, 2]


def calls_in(job):
    """Count the calls of Python functions in this package, which unlike seconds do not depend on the machine."""
    (profile := cProfile.Profile()).runcall(job)
    return sum(
        entry.callcount for entry in profile.getstats() if "hf_multifile" in getattr(entry.code, "co_filename", "")
    )


def test_the_work_grows_in_step_with_the_sources_and_the_phases_and_not_with_the_passes(tok):
    def source(name, seed):
        return MultiFileDataset(write(f"{name}.jsonl", jsonl(documents(9, seed=seed))), tok, 8)

    def run(dataset, folder, steps, resumes=False):
        args = arguments(folder, max_steps=steps, save_strategy="steps", save_steps=1)
        MultiFileTrainer(tiny_model(), args, None, dataset, on_changed_data="continue").train(resumes)

    def after_an_edit(count):
        run(mix([source(at, at) for at in range(count)]), f"{count} sources", 1)
        (edited := mix([source(at, at or 99) for at in range(count)])).prepare()
        return calls_in(lambda: run(edited, f"{count} sources", 2, True))

    def with_phases(count):
        phased = mix([source("a", 0), source("b", 1)], [1, 1], total_tokens=64)
        for _ in range(count):
            phased = phased.then([1, 2], total_tokens=64)
        return calls_in(lambda: run(phased, f"{count} phases", 1))

    assert after_an_edit(24) < 4.4 * after_an_edit(6) and with_phases(60) < 4.4 * with_phases(15)
    (six := source("c", 0).select(range(6))).prepare()
    assert calls_in(lambda: len(mix([six], [1], total_tokens=48 * 10_000))) < 5 * 10_000


def test_a_collate_fn_gets_a_plain_list(tok):
    dataset = MultiFileDataset(write("a.jsonl", jsonl(documents(40))), tok, 8)
    loader = torch.utils.data.DataLoader(dataset, 4, collate_fn=lambda batch: orjson.dumps(batch, torch.Tensor.tolist))
    assert [item["input_ids"] for item in orjson.loads(next(iter(loader)))] == rows(dataset)[:4]
