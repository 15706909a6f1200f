"""Tests runs whose data changes, by what the model's forward pass receives."""

import itertools
import json
import math
import os
import pickle
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import datasets
import edits
import numpy as np
import pytest
import transformers
from edits import BATCHINGS, KINDS, ids_by_step, tokenizer_of, train, trainer_for
from helpers import Trace, arguments, jsonl, number_tokenizer, rows, same_weights, tiny_model, write
from launch import forked

from hf_multifile import Batching, ExactStepsCallback, MultiFileDataset, MultiFileTrainer, mix
from hf_multifile.data.table import Picked

OLD = transformers.__version__.startswith("4.")


def source(name, first, count, **options):
    """Write a file of `count` documents that have the ids from `first` on, two each. Each is a row."""
    write(f"{name}.jsonl", jsonl([id_, id_ + 1] for id_ in range(first, first + 2 * count, 2)))
    return dataset_of(f"{name}.jsonl", **options)


def dataset_of(pattern, block_size=8, **options):
    return MultiFileDataset(
        pattern, tokenizer_of(4000), block_size, **{"chunking": "split", "add_eos": False} | options
    )


def served(*trainers):
    return Counter(id_ for trainer in trainers for ids in ids_by_step(trainer).values() for id_ in ids)


def once_each(*ranges):
    return Counter(itertools.chain(*ranges))


def cases():
    for at, (kind, batching) in enumerate(itertools.product(KINDS, BATCHINGS)):
        is_quick = at % 3 == at // 3 % 3
        yield pytest.param(at, kind, batching, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("seed, kind, batching", list(cases()))
@pytest.mark.mostly_slow
def test_rounds_of_edits_miss_and_repeat_no_token(seed, kind, batching):
    edits.check_rounds_of_edits(seed, kind, batching)


@pytest.mark.parametrize(
    "kind", ["concat", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("split", "pack", "masked"))]
)
def test_an_edit_in_a_long_file_repeats_only_its_surroundings(kind, monkeypatch):
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 50_000)
    edits.check_rounds_of_edits(3, kind, "fixed", has_long_file=True)


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.skipif(OLD, reason="it cannot resume on several CPU processes")
def test_rounds_of_edits_on_two_ranks():
    assert forked(edits.__file__, "rounds", ranks=2).count("all passed") == 2


@pytest.mark.ranks
@pytest.mark.skipif(OLD, reason="it cannot resume on several CPU processes")
def test_an_edit_and_a_move_to_two_ranks_give_the_steps_of_the_edit_alone():
    alone = edits.edit_after_step_3(**edits.TOKEN_STEPS)
    forked(edits.__file__, "move", ranks=2)
    assert dict(json.loads(Path("steps.json").read_text())) == alone and len(alone) > 3


def test_the_total_the_rates_and_the_message(caplog):
    settings = {"batch": 2, "epochs": 2, "warmup_ratio" if OLD else "warmup_steps": 0.2}
    source("a", 100, 10), source("b", 200, 10)
    first = train(dataset_of("*.jsonl"), stop=6, **settings)
    os.remove("b.jsonl"), source("c", 300, 21)
    second = train(dataset_of("*.jsonl"), True, eval_strategy="no", logging_steps=1, **settings)
    left = 2 * 31 - sum(id_ < 200 for id_ in served(first))
    rest, total = math.ceil(left / 4), 6 + math.ceil(left / 4) + 16
    assert second.state.global_step == second.state.max_steps == total
    assert second.trace.rates == pytest.approx([0.01 * (total - step) / (total - 4) for step in range(6, total)])
    by_step = list(ids_by_step(second).values())
    assert Counter(sum(by_step[rest:], [])) == once_each(range(100, 120), range(300, 342))
    epochs = [log["epoch"] for log in second.state.log_history if "loss" in log]
    assert epochs[rest - 1 : rest + 1] == [1, 1 + 1 / 16] and epochs[-1] == 2
    assert (
        f"42 tokens are new, 20 are gone, and {left} are left in this epoch. The run now has {total} steps, and had "
        f"20. The next learning rate is {second.trace.rates[0]:.3g}, and was {0.01 * 14 / 16:.3g}."
    ) in caplog.text


def test_a_finished_run_goes_on_with_what_is_new(caplog):
    train(source("a", 100, 10), epochs=2, max_steps=-1)
    os.rename("a.jsonl", "z.jsonl"), source("b", 200, 5)
    assert served(train(dataset_of("*.jsonl"), True, epochs=2)) == once_each(range(200, 210))
    os.remove("b.jsonl")
    assert not served(train(dataset_of("*.jsonl"), True, epochs=2))
    assert "nothing is left in this epoch. The run ends at step 8, so nothing is left to train" in caplog.text


def test_max_steps_stays_and_a_removed_file_is_remembered():
    source("a", 100, 8), source("b", 200, 8)
    first = train(dataset_of("*.jsonl"), stop=4, batch=2, max_steps=20)
    os.rename("b.jsonl", "b.away")
    second = train(dataset_of("*.jsonl"), True, stop=5, batch=2, max_steps=20)
    os.rename("b.away", "b.jsonl")
    third = train(dataset_of("*.jsonl"), True, stop=8, batch=2, max_steps=20)
    assert served(first, second, third) == once_each(range(100, 116), range(200, 216))
    assert third.state.max_steps == 20


@pytest.mark.parametrize("copies, left", [(3, 2), (5, 4), (1, 0)])
def test_copies_count_separately(copies, left):
    train(dataset_of(write("a.jsonl", jsonl([[11, 12]] * 3))), stop=1, batch=1)
    write("a.jsonl", jsonl([[13, 14]] + [[11, 12]] * copies))
    assert served(train(dataset_of("a.jsonl"), True, batch=1)) == once_each([13, 14], [11, 12] * left)


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.mostly_slow
def test_a_plain_resume_after_an_edit_is_bit_for_bit(batching, workers):
    settings = BATCHINGS[batching](3) | {"epochs": 2, "warmup_ratio" if OLD else "warmup_steps": 0.3}
    settings |= {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)}
    train(source("a", 100, 25), stop=2, **settings)
    source("b", 200, 14)
    unbroken = train(dataset_of("*.jsonl"), True, save_steps=1, **settings)
    steps = ids_by_step(unbroken)
    end = next(step for step in steps if sum(len(steps[each]) for each in range(2, step + 1)) > 78 - 2 * 12)
    for step in sorted({3, end, end + 1, max(steps)}):
        resumed = train(dataset_of("*.jsonl"), f"out/checkpoint-{step}", on_changed_data="error", **settings)
        assert same_weights(unbroken.model, resumed.model)
        assert resumed.trace.rates == unbroken.trace.rates[step - 2 :]


def test_every_step_is_located_also_before_an_edit_and_with_other_settings():
    first = train(source("a", 100, 10), stop=2, batch=2, save_steps=1)
    os.rename("a.jsonl", "z.jsonl"), source("b", 200, 5)
    trained = train(dataset_of("*.jsonl"), True, batch=2, epochs=2)
    shutil.rmtree(os.environ["HF_MULTIFILE_CACHE"])
    for asker, options in [
        (trained, {}),
        (trainer_for(dataset_of("b.jsonl"), batch=3, seed=7), {}),
        (trainer_for(dataset_of("*.jsonl"), output_dir="other"), {"checkpoint": "out/checkpoint-16"}),
    ]:
        for step, ids in (ids_by_step(first) | ids_by_step(trained)).items():
            lines = {"a.jsonl" if step < 2 else "z.jsonl": 98, "b.jsonl": 198}
            assert sorted(lines[file] + 2 * line for file, line in asker.locate_step(step + 1, **options)) == ids[::2]
        with pytest.raises(ValueError, match="at most the run's 16"):
            asker.locate_step(17, **options)


def test_a_step_that_is_not_stored_needs_the_settings_of_the_run():
    trained = train(source("a", 100, 10), batch=2, epochs=3, save_steps=1, seed=7)
    asked = {"step": 12, "checkpoint": "out/checkpoint-1"}
    assert trainer_for(dataset_of("a.jsonl"), batch=2, seed=7).locate_step(**asked) == trained.locate_step(12)
    with pytest.raises(ValueError, match="checkpoint-1 was trained with another data_seed"):
        trainer_for(dataset_of("a.jsonl"), batch=2).locate_step(**asked)


def test_the_default_names_the_files():
    for at, name in enumerate("abcd"):
        source(name, 100 * at + 100, 4)
    train(dataset_of("*.jsonl"), stop=1)
    os.remove("a.jsonl"), source("b", 500, 4), os.rename("c.jsonl", "x.jsonl"), source("e", 600, 4)
    named = 'Added: e.jsonl. Removed: a.jsonl. Changed: b.jsonl. To train .* on_changed_data="continue"'
    with pytest.raises(ValueError, match=named) as error:
        train(dataset_of("*.jsonl"), True, on_changed_data="error")
    assert not re.search("[0-9a-f]{16}", str(error.value))


@pytest.mark.parametrize("name", ["history.json", "picks-*", "sections-*", "spans-*"])
@pytest.mark.mostly_slow
def test_a_history_that_is_not_whole_is_an_error(name):
    train(source("a", 100, 10), stop=1)
    shutil.rmtree("out/_hf_multifile")
    (path,) = Path("out/checkpoint-1/hf_multifile").glob(name)
    whole = path.read_bytes()
    for content in None, b"", whole[:-30], whole[:30] + bytes(16) + whole[46:]:
        path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
        shutil.rmtree(os.environ["HF_MULTIFILE_CACHE"])
        with pytest.raises(ValueError, match=f"{path.name}, is {'missing' if content is None else 'damaged'}"):
            train(source("a", 100, 11), "out/checkpoint-1")
    path.write_bytes(whole)
    assert train(source("a", 100, 10), "out/checkpoint-1").state.global_step == 3


def test_a_checkpoint_without_a_record_gets_one_by_a_resume():
    first = train(source("a", 100, 20), stop=1, on_changed_data="never")
    assert {path.name.partition("-")[0] for path in Path("out/checkpoint-1/hf_multifile").glob("*.parquet")} == {
        "picks",
        "bounds",
        "cuts",
    }
    with pytest.raises(ValueError, match="no record of what was seen.*One resume"):
        train(source("a", 100, 21), True)
    second = train(source("a", 100, 20), True, stop=2)
    assert served(first, second, train(source("a", 100, 21), True)) == once_each(range(100, 142))


def test_a_finished_run_without_a_record_gets_one_by_a_resume():
    train(source("a", 100, 20), on_changed_data="never")
    assert not served(train(source("a", 100, 20), True))
    assert served(train(source("a", 100, 21), True)) == once_each([140, 141])


def test_shuffled_records_fill_rows_as_before():
    documents = [[id_, id_ + 1] for id_ in range(100, 500, 2)]

    def data():
        return dataset_of(write("a.jsonl", jsonl(documents)), 30, chunking="concat", add_eos=True)

    first = train(data(), stop=2)
    random.Random(0).shuffle(documents)
    second = train(data(), True)
    assert served(first, second) == once_each(range(100, 500)) and second.state.global_step == 5


@pytest.mark.parametrize("edit", ["deduplicate", "move", "rename"])
@pytest.mark.mostly_slow
def test_text_that_goes_to_another_source_stays_seen(edit):
    sources = {"a": source("a", 100, 12), "b": source("b", 100, 24)}
    first = served(train(mix(sources), stop=4))
    if edit == "deduplicate":
        edited = mix(sources).deduplicate()
        left = once_each(range(100, 148)) - first
    else:
        edited = mix({"a": dataset_of("?.jsonl")} if edit == "move" else {"c": sources["b"], "d": sources["a"]})
        left = once_each(range(100, 124), range(100, 148)) - first
    unbroken = train(edited, True, save_steps=1)
    assert served(unbroken) == left
    assert same_weights(unbroken.model, train(edited, "out/checkpoint-5").model)


def test_a_mix_that_is_split_by_a_number_of_rows_goes_on():
    def data(count):
        return mix({"a": source("a", 100, count), "b": source("b", 200, 20)}).train_test_split(6)["train"]

    first = train(data(20), stop=2)
    assert served(train(data(25), True)) == Counter(sum(rows(data(25)), [])) - served(first)


def test_the_record_is_there_before_older_checkpoints_go():
    class Killed(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    first = trainer_for(source("a", 100, 20), save_steps=1, save_total_limit=1)
    first.callback_handler.callbacks.insert(0, Killed())
    with pytest.raises(KeyboardInterrupt):
        first.train()
    assert sorted(os.listdir("out")) == ["_hf_multifile", "checkpoint-2"]
    assert served(first, train(source("a", 100, 21), True)) == once_each(range(100, 142))


def test_the_training_side_of_any_split_goes_on():
    for by in "document", "row", None:
        first = train(source("a", 100, 30).train_test_split(0.3, by=by)["train"], stop=2, output_dir=str(by))
        sides = source("a", 100, 40).train_test_split(0.3, by=by)
        second = train(sides["train"], True, output_dir=str(by))
        assert served(second) == Counter(sum(rows(sides["train"]), [])) - served(first)


class Doubled(MultiFileDataset):
    def __getitem__(self, row):
        return super().__getitem__(row)


def plain_text(sample_by):
    return dataset_of(write("a.txt", "5 6\n7 8\n\n" * 9), sample_by=sample_by)


def two(**options):
    return mix([dataset_of("a.jsonl"), dataset_of("a.jsonl")], **options)


@pytest.mark.parametrize(
    "before, after, settings, reason",
    [
        (None, lambda: MultiFileDataset("a.jsonl", number_tokenizer(size=300), 8), {}, "another tokenizer"),
        (None, lambda: dataset_of("a.jsonl", mlm=True), {}, "another kind of model"),
        (None, lambda: dataset_of("a.jsonl", add_eos=True), {}, "another set of special tokens"),
        (None, lambda: mix([dataset_of("a.jsonl", add_eos=True), source("b", 9, 3)]), {}, "special tokens in source 0"),
        (lambda: plain_text("line"), lambda: plain_text("paragraph"), {}, "another sample_by"),
        (None, None, {"ignore_data_skip": True}, "ignore_data_skip"),
        (None, lambda: dataset_of("a.jsonl").train_test_split(0.3)["train"], {}, "another split"),
        (None, lambda: Doubled("a.jsonl", tokenizer_of(4000), 8), {}, "overrides __getitem__"),
    ],
)
@pytest.mark.mostly_slow
def test_what_may_not_change(before, after, settings, reason):
    plain = source("a", 100, 20)
    train(before() if before else plain, stop=1)
    plain = source("a", 100, 21)
    with pytest.raises(ValueError, match=reason):
        train(after() if after else plain, True, **settings)


def sampled():
    return dataset_of("a.jsonl", take_tokens=30)


@pytest.mark.parametrize(
    "before, after, settings",
    [
        (None, lambda: dataset_of("a.jsonl", 9, chunking="pack"), {}),
        (None, lambda: dataset_of("a.jsonl", 4, chunking="concat", drop_remainder=False), {"seed": 1}),
        (None, lambda: dataset_of("a.jsonl"), {"accumulation": 2, "batching": Batching(max_tokens=8)}),
        (
            lambda: dataset_of("a.jsonl").select([*range(9), 3, 3]),
            lambda: dataset_of("a.jsonl").select([*range(12), 3]),
            {},
        ),
        (sampled, sampled, {}),
        (None, two, {}),
        (two, lambda: mix([two(seed=1), dataset_of("a.jsonl")]), {}),
    ],
)
@pytest.mark.mostly_slow
def test_what_may_change(before, after, settings):
    plain = source("a", 100, 20)
    first = served(train(before() if before else plain, stop=1))
    source("a", 102, 21)
    assert served(train(after(), True, **settings)) == Counter(sum(rows(after()), [])) - first


@pytest.mark.parametrize("stop", [2, 6])
def test_a_stream_goes_on_after_an_edit(stop, tiny_pieces):
    """The first checkpoint is older than the end of tokenizing."""
    first = train(source("a", 100, 200).stream(8), stop=stop, warmup_steps=4)
    assert served(first, train(source("a", 100, 230).stream(8), True, warmup_steps=4)) == once_each(range(100, 560))


def test_another_library_s_dataset_is_refused():
    data = datasets.Dataset.from_dict({"input_ids": [[5, 6]], "labels": [[5, 6]]})
    with pytest.raises(ValueError, match="not one of hf_multifile"):
        MultiFileTrainer(tiny_model(), arguments(), train_dataset=data, on_changed_data="continue").train()


def by_hundreds(counts):
    return Counter(id_ // 100 for id_ in counts.elements())


def test_a_mix_fills_its_shares_from_unseen_tokens(caplog):
    first = train(mix({"a": source("a", 100, 40), "b": source("b", 200, 10)}, [3, 1], total_tokens=80), stop=4)
    sources = {"b": dataset_of("b.jsonl"), "c": source("c", 300, 40)}
    second = train(mix(sources, [1, 1], total_tokens=80).then({"c": 1}), True)
    assert by_hundreds(served(second)) == {2: 24, 3: 80}
    assert by_hundreds(Counter(sum(list(ids_by_step(second).values())[:6], []))) == {2: 24, 3: 24}
    assert (
        set(range(200, 220)) <= set(served(first, second)) and max(served(second)[id_] for id_ in range(300, 380)) == 1
    )
    assert "Source b of the mix (b.jsonl) is repeated" in caplog.text


def test_without_total_tokens_the_rest_of_a_mix_repeats_nothing():
    first = train(mix({"a": source("a", 100, 20), "b": source("b", 200, 20)}, [1, 1]), stop=4)
    second = train(mix({"a": dataset_of("a.jsonl"), "b": source("b", 200, 50)}, [1, 2]), True)
    left = 40 - by_hundreds(served(first))[1]
    assert by_hundreds(served(second)) == {1: left, 2: 2 * left} and max(served(first, second).values()) == 1


@pytest.mark.parametrize("kind", ["mix", "masked", "pairs", "chat packed"])
@pytest.mark.mostly_slow
def test_the_rest_of_an_epoch_reaches_spawned_workers(kind):
    folder = edits.Folder(0, kind)
    train(folder.dataset(16), stop=1)
    folder.files["new.jsonl"] = folder.new_documents()
    run = train(folder.dataset(16), True, stop=2).callback_handler.train_dataloader.run
    key, (batch,) = run.batches(1)
    tables = [Picked(*each[key], batch) for each in (run.tables, pickle.loads(pickle.dumps(run.tables)))]
    assert rows(tables[0].items(np.arange(len(batch)))) == rows(tables[1].items(np.arange(len(batch)))) != []


def phased(*later):
    sources = {"a": source("a", 100, 30), "b": source("b", 200, 30), "c": source("c", 300, 30)}
    mixed = mix(sources, [3, 1, 0], total_tokens=56)
    for weights in later:
        mixed = mixed.then(weights, total_tokens=28)
    return mixed


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.mostly_slow
def test_phases_are_trained_in_turn_and_resume_bit_for_bit(batching):
    settings = BATCHINGS[batching](2) | {"warmup_steps": 2}
    alone = ids_by_step(train(phased(), output_dir="alone", **settings))
    unbroken = train(phased({"b": 1}, {"c": 1}), save_steps=1, **settings)
    steps, total = ids_by_step(unbroken), unbroken.state.global_step
    assert {step: steps[step] for step in alone} == alone and max(served(unbroken).values()) == 1
    later = [sorted({id_ // 100 for id_ in steps[step]}) for step in range(len(alone), total)]
    assert later == [[2]] * (len(later) // 2) + [[3]] * (len(later) // 2)
    assert by_hundreds(served(unbroken)) == {1: 42, 2: 42, 3: 28}
    assert unbroken.trace.rates == pytest.approx([0.01 * min(n / 2, (total - n) / (total - 2)) for n in range(total)])
    for step in len(alone), len(alone) + 1:
        resumed = train(phased({"b": 1}, {"c": 1}), f"out/checkpoint-{step}", on_changed_data="error", **settings)
        assert same_weights(unbroken.model, resumed.model)


def test_a_phase_is_appended_with_no_option(caplog):
    settings = {"on_changed_data": "error", "batch": 2, "accumulation": 3, "lr_scheduler_type": "constant"}
    planned = train(phased({"c": 1}), output_dir="planned", **settings)
    train(mix({name: phased().sources[name] for name in "ab"}, [3, 1], total_tokens=56), **settings)
    assert same_weights(planned.model, train(phased({"c": 1}), True, save_steps=1, **settings).model)
    assert "28 tokens are new, 0 are gone, and 28 are left in this epoch. The run now has 8 steps" in caplog.text
    assert by_hundreds(served(train(phased({"b": 1}), "out/checkpoint-5", output_dir="b", **settings))) == {2: 28}
    with pytest.raises(ValueError, match="other rows.*on_changed_data"):
        train(phased({"b": 1}), "out/checkpoint-6", **settings)
    changed = train(phased({"b": 1}), "out/checkpoint-6", **settings | {"on_changed_data": "continue"})
    assert by_hundreds(served(changed)) == {2: 16}
    appended = train(phased({"b": 1}, {"c": 1}), True, **settings)
    assert by_hundreds(served(appended)) == {3: 28}
    assert not set(served(appended)) & set(ids_by_step(planned)[5])


def test_finished_phases_with_nothing_left_are_not_trained_again(caplog):
    train(phased({"b": 1}))
    edited = mix(phased().sources | {"a": source("a", 100, 29)}, [3, 1, 0], total_tokens=56).then(
        [0, 1, 0], total_tokens=28
    )
    assert not served(train(edited, True)) and "cuts" not in caplog.text
    with pytest.raises(ValueError, match="one epoch"):
        train(edited, True, epochs=2)


def test_what_a_run_with_phases_refuses(caplog):
    dataset = phased({"b": 1}, {"c": 1})
    for settings in {"epochs": 3}, {"max_steps": 16}:
        with pytest.raises(ValueError, match="one epoch, of 15 steps.*num_train_epochs=1"):
            train(dataset, **settings)
    train(dataset, max_steps=9)
    assert "ends at step 9 of 15, which cuts phase(s) 2, 3" in caplog.text
    assert (
        len(trainer_for(dataset).get_train_dataloader()) == len(list(trainer_for(dataset).get_train_dataloader())) == 15
    )
    model = edits.Listener().eval()
    stock = transformers.Trainer(
        model, arguments(epochs=1), dataset.collator(), dataset, callbacks=[ExactStepsCallback()]
    )
    with pytest.raises(ValueError, match="would shuffle the phases"):
        stock.train()


@pytest.mark.parametrize("is_stream", [False, True])
def test_ignore_data_skip_starts_a_stage(is_stream):
    def data():
        dataset = source("a", 100, 11, chunking="concat", block_size=2)
        return dataset.stream(4) if is_stream else dataset

    settings = {"on_changed_data": "error", "batch": 1, "accumulation": 2, "epochs": 2}
    first = ids_by_step(train(data(), stop=4, **settings))
    again = train(data(), True, ignore_data_skip=True, save_steps=1, **settings)
    steps = ids_by_step(again)
    assert [steps[step + 4] for step in first] == list(first.values()) and list(steps) == list(range(4, 12))
    for step, ids in (first | steps).items():
        assert sorted(98 + 2 * line for _, line in again.locate_step(step + 1)) == ids[::2]
    for step in 5, 10:
        assert same_weights(again.model, train(data(), f"out/checkpoint-{step}", **settings).model)


@pytest.mark.parametrize("steps", [2, 4])
def test_ignore_data_skip_onto_too_few_steps_says_so(steps):
    train(source("a", 100, 20), stop=4)
    with pytest.raises(ValueError, match=f"only {steps} steps.*num_train_epochs.*on_changed_data"):
        train(source("a", 100, 4 * steps), True, ignore_data_skip=True, on_changed_data="error")


def test_a_finished_run_with_more_epochs_starts_at_the_new_rate():
    train(source("a", 100, 20))
    assert train(source("a", 100, 20), True, epochs=2).trace.rates[0] == pytest.approx(0.005)


def test_a_stored_stage_goes_on_under_another_shuffle(monkeypatch):
    settings = {"batching": Batching(max_tokens=8), "on_changed_data": "error", "save_steps": 2}
    unbroken = train(source("a", 100, 20), **settings)
    monkeypatch.setattr(np.random, "default_rng", lambda seed: np.random.Generator(np.random.Philox(seed)))
    shutil.rmtree(os.environ["HF_MULTIFILE_CACHE"])
    assert same_weights(unbroken.model, train(source("a", 100, 20), "out/checkpoint-2", **settings).model)


def test_a_real_model_is_evaluated_at_the_end_of_each_epoch():
    def run(count, resume, stop=None):
        write("a.jsonl", jsonl([10 + n, 5, 6] for n in range(count)))
        dataset, trace = MultiFileDataset("a.jsonl", number_tokenizer(), 4), Trace()
        args = arguments(batch=2, accumulation=2, eval_strategy="epoch")
        options = {"callbacks": [trace, edits.StopAt(stop)], "on_changed_data": "continue"}
        MultiFileTrainer(tiny_model(), args, None, dataset, dataset.select([0]), **options).train(resume)
        return trace.evaluations

    run(12, None, stop=2)
    assert run(17, True) == [(5, 1), (10, 2)]
