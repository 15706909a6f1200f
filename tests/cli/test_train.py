"""Tests `hf-multifile train` in this process: its file, its messages, its defaults, and the same command again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import documents, jsonl, number_tokenizer, text, tiny_model, write
from safetensors.torch import load_file

from hf_multifile import RunHistory
from hf_multifile.cli import main

RUN = """\
model_name_or_path: model
output_dir: out
block_size: 16
learning_rate: 1e-2
report_to: none
disable_tqdm: true
"""
FILES = "train_data_files: c/*.jsonl\nnum_train_epochs: 1\n"
SOURCES = "sources:\n  a: {train_data_files: c/0.jsonl}\n  b: {train_data_files: c/1.jsonl}\n"


@pytest.fixture(autouse=True)
def model_and_files(cache):
    tiny_model(dropout=0.1).save_pretrained("model")
    number_tokenizer().save_pretrained("model")
    for part in range(2):
        write(f"c/{part}.jsonl", jsonl(documents(40, seed=part)))


@pytest.fixture
def command(capsys):
    """Return a function that runs a command on `run.yaml`. It returns stdout, or after a failure the message."""

    def command(keys, flags="", status=0, name="train"):
        capsys.readouterr()
        try:
            found = main([name, write("run.yaml", keys), *flags.split()])
        except SystemExit as stop:
            found = stop.code
        output, errors = capsys.readouterr()
        assert found == status, errors
        assert "Traceback" not in errors
        return errors[errors.rindex("hf-multifile: ") :] if status else output

    return command


def state(folder="out"):
    return json.loads(Path(folder, "trainer_state.json").read_text())


def weights(folder="out"):
    return {name: values.tolist() for name, values in load_file(f"{folder}/model.safetensors").items()}


def test_a_key_does_what_its_flag_does_and_a_flag_overrides_it(command):
    keys = "per_device_train_batch_size: 4\nlr_scheduler_kwargs: {min_lr: 1e-3}\nlr_scheduler_type: cosine_with_min_lr"
    command(f"{RUN}{FILES}{keys}\nadd_eos: no\nseed: 1", "--seed 2")
    flags = "--per_device_train_batch_size 4 --lr_scheduler_type cosine_with_min_lr --add_eos false --seed 2"
    command(RUN + FILES, flags + ' --lr_scheduler_kwargs {"min_lr":0.001} --output_dir flags')
    command(RUN + FILES + keys + "\nadd_eos: no\nseed: 1", "--output_dir other")
    assert weights() == weights("flags") != weights("other")


def test_inspect_and_prepare_take_the_same_file_with_the_same_defaults(command):
    keys = f"{RUN}{SOURCES}weights: {{a: 3, b: 1}}\ntotal_tokens: 6.4e2\nper_device_train_batch_size: 2\nsave_steps: 9"
    assert json.loads(command(keys, "--json", name="prepare"))["train"]["report"]["rows"] == 40
    assert json.loads(command(keys, "--json", name="inspect"))["train"]["steps"] == 20
    command(keys)
    logs = [log for log in state()["log_history"] if "loss" in log]
    assert state()["global_step"] == 20 and len(logs) >= 10
    assert {key for log in logs for key in log if key.startswith("loss_")} == {"loss_a", "loss_b"}


@pytest.mark.parametrize(
    "keys, flags, status, message",
    [
        (FILES + "learning_rat: 1", "", 1, "run.yaml, line 9: The key 'learning_rat' is unknown. Did you mean 'learn"),
        (FILES, "--learning_rat 1", 2, "'--learning_rat' is no flag of hf-multifile train. Did you mean '--learning_"),
        (FILES + "save_steps: often", "", 1, "run.yaml, line 9: save_steps must be a number, but is 'often'."),
        (FILES, "--block_size big", 2, "--block_size"),
        (FILES + "chunking: dense", "", 1, "chunking must be one of"),
        (FILES + "overlap: 16", "", 1, ": block_size must be more than overlap"),
        (FILES, "--block_size 4 --overlap 4", 1, ": --block_size must be more"),
        (FILES + "merge_lora: true", "", 1, ": merge_lora needs --lora_r."),
        (FILES, "--merge_lora --lora_r 0", 1, ": --merge_lora needs --lora_r."),
        (FILES + "text_column: body", "", 1, "c/0.jsonl, line 1"),
        (FILES + "reader: nowhere.py:read", "", 1, "The reader nowhere.py:read cannot be loaded"),
        (FILES + SOURCES, "", 1, "train_data_files"),
        (FILES, "--model_name_or_path ./nothing", 1, "./nothing"),
        (FILES, "--eval_strategy steps", 1, "Evaluation needs --eval_data_files or --validation_split_percentage."),
        ("train_data_files: chat.jsonl", "", 1, "To read conversations, pass --chat."),
        ("train_data_files: nothing/*", "", 1, "nothing/*"),
    ],
)
def test_a_mistake_ends_in_one_line_that_spells_names_as_they_were_given(command, keys, flags, status, message):
    write("chat.jsonl", '{"messages": []}')
    said = command(RUN + keys, flags, status)
    assert message in said and said.count("\n") == 1 and "=" not in said
    assert not list(Path().glob("out/checkpoint-*"))


def test_the_help_is_short_and_the_long_one_has_every_flag(capsys):
    pages = []
    for flag in "--help", "--help_all":
        with pytest.raises(SystemExit):
            main(["train", flag])
        pages.append(capsys.readouterr().out)
    usual = [line.split()[0] for line in pages[0].splitlines() if line.startswith("  --")]
    assert len(usual) == 12 and pages[0].count("\n") < 30
    assert all(f"  {flag}" in pages[1] for flag in [*usual, "--merge_lora", "--warmup_steps", "--tokens_per_step"])


def test_the_same_command_goes_on_and_then_says_that_the_run_has_finished(command):
    keys = RUN + FILES + "save_steps: 3"
    assert "The model is in out." in command(keys)
    unbroken, steps = weights(), state()["global_step"]
    assert "has finished already" in command(keys) and weights() == unbroken
    for path in Path("out").glob("*.*"):
        path.unlink()
    Path(f"out/checkpoint-{steps}/trainer_state.json").unlink()
    assert "The model is in out." in command(keys) and weights() == unbroken
    command(keys, "--num_train_epochs 2")
    assert state()["global_step"] == 2 * steps
    assert RunHistory("out").changes().to_pylist() == [
        {"step": steps + 1, "change": "setting", "name": "num_train_epochs"}
    ]


def test_a_folder_without_checkpoints_trains_anew(command):
    command(RUN + FILES, "--save_strategy no --seed 1")
    assert "The model is in out." in command(RUN + FILES, "--save_strategy no")
    command(RUN + FILES, "--output_dir fresh")
    assert weights() == weights("fresh")


@pytest.mark.parametrize(
    "flags, name",
    [
        ("--model_name_or_path other", "model_name_or_path"),
        ("--from_scratch", "from_scratch"),
        ("--lora_r 2", "lora_r"),
        ("--learning_rate 0.5", "learning_rate"),
        ("--weight_decay 0.5", "weight_decay"),
        ("--num_train_epochs 0.5", "num_train_epochs"),
        ("--seed 1", "seed"),
        ("--block_size 8", "block_size"),
    ],
)
@pytest.mark.mostly_slow
def test_any_other_difference_from_a_finished_run_is_named(command, flags, name):
    command(RUN + FILES)
    shutil.copytree("model", "other")
    before = weights()
    said = command(RUN + FILES, flags, status=1)
    assert name in said and "another output_dir, or pass --resume_from_checkpoint no." in said
    assert weights() == before and "has finished already" in command(RUN + FILES)
    command(RUN + FILES, f"{flags} --resume_from_checkpoint no")
    assert "has finished already" in command(RUN + FILES, flags)


def test_other_data_needs_leave_and_then_only_the_new_file_is_trained_on(command):
    command(RUN + FILES)
    steps = state()["global_step"]
    write("c/2.jsonl", jsonl(documents(30, seed=2)))
    said = command(RUN + FILES, status=1)
    assert "c/2.jsonl" in said and "pass --on_changed_data continue" in said
    command(RUN + FILES, "--on_changed_data continue")
    later = RunHistory("out").steps(steps + 1, state()["global_step"]).to_pylist()
    assert {entry["line"] for entry in later if entry["file"] == "c/2.jsonl"} >= set(range(1, 29))
    assert sum(entry["tokens"] for entry in later if entry["file"] != "c/2.jsonl") < 16  # the earlier remainder


@pytest.mark.parametrize("keys", ["reader: own.py:read\ntrain_data_files: a.own", "sources: {a: {%s}}"])
def test_a_reader_is_named_for_the_run_or_for_a_source(command, keys):
    write("a.own", ";".join(text(ids) for ids in documents(20, shortest=8, longest=8)))
    keys = RUN + keys.replace("%s", 'reader: "own.py:read", train_data_files: a.own')
    for most in 20, 5:  # an edited reader is called again
        write("own.py", f"def read(file, name):\n    yield from file.read().decode().split(';')[:{most}]\n")
        assert json.loads(command(keys, "--json", name="prepare"))["train"]["report"]["documents"] == most


def test_the_history_has_the_settings_and_no_credential(command):
    secrets = '--hub_token hf_hidden --storage_options {"password":"hidden"}'
    command(RUN + FILES + "weight_decay: 0.25", secrets)
    settings = RunHistory("out").settings()
    assert (settings["weight_decay"], settings["block_size"], settings["lora_r"]) == ("0.25", "16", "0")
    assert [path for path in Path("out").rglob("*") if path.is_file() and b'hidden"' in path.read_bytes()] == []
    assert not any("hidden" in value for value in settings.values())
