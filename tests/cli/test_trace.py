"""Tests `hf-multifile trace` on runs of `hf-multifile train`."""

import json
import random
import shutil
import string
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from chats import CHATML, byte_tokenizer, save, turns
from helpers import documents, jsonl, number_tokenizer, text, tiny_model, wrapping_tokenizer, write, write_pairs

from hf_multifile import RunHistory
from hf_multifile.cli import main

TRAIN = "train --model_name_or_path model --output_dir out --report_to none --disable_tqdm true --num_train_epochs 1"


@pytest.fixture
def trace(capsys):
    def trace(*flags, status=0):
        capsys.readouterr()
        assert main(["trace", "out", *flags]) == status
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in flags else output

    return trace


def train(flags, model=None, tokenizer=None):
    (model or tiny_model()).save_pretrained("model")
    (tokenizer or number_tokenizer()).save_pretrained("model")
    assert main(f"{TRAIN} {flags}".split()) == 0


def write_rows(count):
    """Write files of one line, which is a row of 8 tokens."""
    for number in range(count):
        write(f"c/{number:02}.jsonl", jsonl([[10 + number, *range(90, 96)]]))
    return "--train_data_files c --block_size 8 --per_device_train_batch_size 2 --save_steps 3"


def test_the_answer_comes_first_and_then_at_most_20_entries(trace):
    train(write_rows(30) + " --max_steps 12")
    lines = trace().splitlines()
    assert lines[0] == "In 12 steps the run saw 168 tokens of 24 of its 30 file(s)."
    assert sum(".jsonl" in line for line in lines) == 10 and "  ... and 20 more. Pass --json for all." in lines
    found = trace("--json")
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    losses = {log["step"]: log["loss"] for log in logs if "loss" in log}
    worst = max(range(2, 13), key=lambda step: losses[step] - losses[step - 1])
    assert len(found["files"]) == 30 and found["rises"][0]["steps"] == f"{worst}:{worst}"
    assert trace("--steps", "1:12").count(".jsonl") == 20
    assert trace("--steps", "2:4").startswith("Steps 2 to 4 had 42 tokens of 6 file(s).\n")


def test_a_phrase_or_a_file_gets_a_yes_with_the_last_checkpoint_before_it_or_a_no(trace):
    train(write_rows(30) + " --max_steps 12")
    files = RunHistory("out").files().to_pylist()
    seen, unseen = (next(at for at, each in enumerate(files) if each["first_step"] == step) for step in (9, None))
    yes = "Yes. It was served in 1 step(s), first in step 9 and last in 9."
    yes += " The last checkpoint before that is out/checkpoint-6."
    assert trace("--text", f"{10 + seen} 90").startswith(yes) and trace("--file", f"{seen:02}.jsonl:1").startswith(yes)
    assert trace("--text", f"{10 + unseen} 90").startswith("No. It is in the run's data, but was never served")
    assert trace("--text", "95 94").startswith("No. It is not in the run's data")
    assert "no token for 'x'" in trace("--text", "x", status=1)
    assert "--token_cache_dir" in trace("--text", "90", "--token_cache_dir", "nowhere", status=1)


def test_names_are_shown_escaped(trace):
    write("c/\x1b[2Ja\nb.jsonl", jsonl(documents(20)))
    train("--train_data_files c --block_size 8 --save_steps 1")
    for flags in [], ["--steps", "2"], ["--steps", "2", "--loss"], ["--file", "*.jsonl"]:
        assert "\x1b" not in (output := trace(*flags)) and "[2Ja\\nb.jsonl" in output


@pytest.mark.parametrize("kind", ["causal", "lora", "masked", "pairs", "chat"])
@pytest.mark.mostly_slow
def test_the_losses_are_those_of_the_checkpoint_before_without_the_files(trace, kind):
    model, tokenizer, flags = tiny_model(), number_tokenizer(), "--chunking split"
    texts = documents(24, 12, shortest=6)
    write("c/a.jsonl", jsonl(texts))
    if kind == "pairs":
        model, tokenizer, flags = tiny_model("t5"), number_tokenizer("$A </s>"), ""
        texts = write_pairs(Path("c/a.jsonl").rename("c/a.tsv"), 24)
    elif kind == "chat":
        tokenizer, flags = byte_tokenizer(), "--chat"
        save(texts := [turns(str(number), "yes" * (number % 3 + 1)) for number in range(24)], "c/a.jsonl")
    elif kind == "masked":
        model, tokenizer, flags = tiny_model("bert"), wrapping_tokenizer(), f"{flags} --mlm"
    flags += " --lora_r 2" * (kind == "lora")
    train(f"--train_data_files c --block_size 40 --save_steps 1 --learning_rate 0.05 {flags}", model, tokenizer)
    shutil.rmtree("c")
    lines = trace("--steps", "2:3", "--loss", "--json")["lines"]
    served = RunHistory("out").steps(2, 3).to_pylist()
    scored, held = ({(each["step"], each["line"]) for each in entries} for entries in (lines, served))
    assert scored == held or (kind == "masked" and set() < scored < held)  # a short line may get no mask
    auto = transformers.AutoModelForSeq2SeqLM if kind == "pairs" else transformers.AutoModelForCausalLM
    before = auto.from_pretrained("out/checkpoint-1") if kind != "masked" else None  # whose masks are random
    for entry in lines if before else ():
        record = texts[entry["line"] - 1]
        if kind == "pairs":
            ids, labels = ([*each, 1] for each in record)
        elif kind == "chat":
            ids = tokenizer(tokenizer.apply_chat_template(record, chat_template=CHATML, tokenize=False))["input_ids"][
                :-1
            ]
            labels = [-100] * (len(ids) - len(record[1]["content"]) - 1) + ids[-len(record[1]["content"]) - 1 :]
        else:
            ids = labels = [*record, 1]
            assert entry["text"] == text(ids)
        assert entry["loss"] == pytest.approx(
            before(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item(), 1e-4
        )
    assert "no checkpoint before step 1" in trace("--steps", "1", "--loss", status=1)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_garbage_file_among_real_text_is_ranked_first_where_the_loss_rose_most(trace, seed):
    rng = random.Random(seed)
    texts = [" ".join(each.split())[:4000] for each in topics.values() if len(each) > 5000][:20]
    garbage = rng.randrange(len(texts))
    texts[garbage] = "".join(rng.choices(string.ascii_letters + string.digits + "+/ ", k=4000))
    for number, content in enumerate(texts):
        write(f"c/{number}.txt", content)
    tokenizer = byte_tokenizer()
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2)
    )
    flags = f"--train_data_files c --block_size 64 --learning_rate 5e-3 --save_steps 5 --logging_steps 5 --seed {seed}"
    train(f"{flags} --from_scratch", model, tokenizer)
    steps = trace("--json")["rises"][0]["steps"]
    assert f"Most of the loss above it is in c/{garbage}.txt." in trace("--steps", steps, "--loss").splitlines()[0]


def test_the_plot_has_each_source_and_marks_phases_and_changes(trace):
    write("a.jsonl", jsonl(documents(60)))
    write("b.jsonl", jsonl(documents(60, seed=1)))
    sources = "sources: {web: {train_data_files: a.jsonl}, $code: {train_data_files: b.jsonl}}\n"
    phases = "phases: [{weights: {web: 1}, total_tokens: 320}, {weights: {web: 1, $code: 1}, total_tokens: 320}]"
    flags = f"--train_data_config {write('data.yaml', sources + phases)} --block_size 8 --save_steps 2"
    train(flags)
    write("a.jsonl", jsonl(documents(60, seed=2)))
    train(f"{flags} --resume_from_checkpoint out/checkpoint-2 --on_changed_data continue")
    assert trace("--plot", "loss.svg") == "The plot is in loss.svg.\n"
    labels = ("web", "\\$code", "phase 2", "data changed")  # matplotlib writes each text into a comment
    assert [
        label for label in labels if f"<!-- {label}" not in Path("loss.svg").read_text().replace("!-- $", "!-- \\$")
    ] == []
