"""Tests `hf-multifile train` as it is installed from a wheel, in processes of its own and outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from chats import byte_tokenizer, save, turns
from helpers import ROOT, documents, jsonl, number_tokenizer, tiny_model, wrapping_tokenizer, write
from safetensors.torch import load_file

from hf_multifile import RunHistory

pytestmark = pytest.mark.slow
RUN = "model_name_or_path: model\noutput_dir: out\nreport_to: none\ndisable_tqdm: true\nuse_cpu: true\n"
# It halts the command, or its first rank, when that touches a file for the nth time.
HALT = """
import os, sys, time

def halt(event, arguments, touched=[]):
    if event in ("open", "os.remove") and str(arguments[0]).endswith(os.environ["HALT_AT"]):
        if touched.append(event) or len(touched) == int(os.environ["HALT_NTH"]):
            os.mkdir("halted")
            time.sleep(600)

if os.environ.get("HALT_AT") and os.environ.get("RANK", "0") == "0":
    sys.addaudithook(halt)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Build a wheel of a copy of the package, and install it into a folder of its own."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "hf_multifile", source / "hf_multifile")
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", source, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *source.glob("*.whl")], check=True)
    write(site / "sitecustomize.py", HALT)
    where = [sys.executable, "-c", "import hf_multifile; print(hf_multifile.__file__)"]
    assert subprocess.check_output(where, env={"PYTHONPATH": str(site)}, cwd=site.parent).startswith(bytes(site))
    return site


def start(site, *flags, **variables):
    command = [site / "bin/hf-multifile", "train", "run.yaml", *flags]
    with open("log", "wb") as log:
        return subprocess.Popen(command, env=os.environ | variables | {"PYTHONPATH": str(site)}, stdout=log, stderr=log)


def train(site, *flags, status=0):
    assert start(site, *flags).wait(500) == status, Path("log").read_text()[-5000:]
    return Path("log").read_text()


def set_up(model, tokenizer, keys):
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    write("run.yaml", RUN + keys)


def test_a_causal_model_learns_from_a_mix_in_phases(site):
    write("up.jsonl", jsonl([range(10, 25)] * 50))
    write("down.jsonl", jsonl([range(60, 45, -1)] * 50))
    keys = """
block_size: 16
learning_rate: 3e-2
sources: {up: {train_data_files: up.jsonl}, down: {train_data_files: down.jsonl}}
phases: [{weights: {up: 1}, total_tokens: 1280}, {weights: {up: 1, down: 1}, total_tokens: 6400}]
"""
    set_up(tiny_model(), number_tokenizer(), keys)
    train(site)
    generate = transformers.pipeline("text-generation", "out")
    for start, end in ("10 11", "23 24"), ("60 59", "47 46"):
        assert generate(start, do_sample=False, max_new_tokens=30)[0]["generated_text"].endswith(end)
    assert RunHistory("out").phases() == [11] and RunHistory("out").last_step == 60


def test_a_masked_model_fills_a_gap(site):
    write("a.jsonl", jsonl([range(10, 16)] * 400))
    keys = "train_data_files: a.jsonl\nmlm: true\nchunking: split\nblock_size: 16\nlearning_rate: 2e-2"
    set_up(tiny_model("bert"), wrapping_tokenizer(), keys)
    train(site)
    assert transformers.pipeline("fill-mask", "out")("10 11 <mask> 13 14 15")[0]["token_str"] == "12"


def test_a_chat_model_with_merged_adapters_answers_and_stops(site):
    tokenizer, words = byte_tokenizer(), {"dog": "Hund", "house": "Haus"}
    save([turns(*pair) for pair in words.items()])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>")}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ids, initializer_range=0.2))
    keys = "train_data_files: chat.jsonl\nchat: true\nlearning_rate: 1e-2\nnum_train_epochs: 100\nmerge_lora: true\n"
    set_up(model, tokenizer, keys + "lora_r: 8\nlora_alpha: 24\nlora_target_modules: [v_proj, up_proj, down_proj]")
    train(site)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("model", "out"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"v_proj", "up_proj", "down_proj"} and not Path("out/adapter_config.json").exists()
    assert json.loads(Path("out/adapter/adapter_config.json").read_text())["lora_alpha"] == 24
    shutil.rmtree("model")
    tuned = transformers.pipeline("text-generation", "out")
    for question, answer in words.items():
        assert tuned(turns(question), do_sample=False)[0]["generated_text"][-1]["content"] == answer


def test_a_summarizer_learns_from_two_columns(site):
    summaries = {"10 11 12 13 14 15": "10 15", "20 21 22 23 24": "20 24"}
    write("news.csv", "id,article,summary\n" + "".join(f"1,{a},{b}\n" for a, b in summaries.items()) * 200)
    keys = "train_data_files: news.csv\ncolumns: [article, summary]\nmax_length: 16\nlearning_rate: 2e-2"
    set_up(tiny_model("t5"), number_tokenizer("$A </s>"), keys)
    train(site)
    # transformers 5 has no task for summaries, so its pipeline loads the folder for another, and the model generates.
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    tokenizer = transformers.pipeline("feature-extraction", "out").tokenizer
    for article, summary in summaries.items():
        ids = model.generate(tokenizer(article, return_tensors="pt")["input_ids"], max_new_tokens=9)[0]
        assert tokenizer.decode(ids[1:]) == f"{summary} </s>"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_command_that_is_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(site, ranks, cache):
    for part in range(2):
        write(f"c/{part}.jsonl", jsonl(documents(100, seed=part)))
    keys = f"train_data_files: c\nblock_size: 16\nnum_train_epochs: 2\nsave_steps: 4\nnum_processes: {ranks}\n"
    set_up(tiny_model(dropout=0.1), number_tokenizer(), keys + "learning_rate: 1e-2\nsave_total_limit: 2")
    train(site, "--output_dir", "unbroken")
    shutil.rmtree(cache)
    moments = [
        ("model/config.json", 1),  # before there is a token
        ("checkpoint-4/trainer_state.json", 1),  # inside the first save
        ("out/trainer_state.json", 7),  # between two saves: each step removes the mark of a finished run
        ("checkpoint-12/config.json", 1),  # inside a later save
        ("out/config.json", 1),  # inside the save of the final model
    ]
    for path, nth in moments:
        command = start(site, HALT_AT=path, HALT_NTH=str(nth))
        while not Path("halted").exists():
            assert command.poll() is None, Path("log").read_text()[-5000:]
            time.sleep(0.05)
        below = psutil.Process(command.pid).children(recursive=True)
        command.kill()
        command.wait()
        assert len(below) >= ranks * (ranks > 1)
        left = psutil.wait_procs(below, timeout=20)[1]
        assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
        Path("halted").rmdir()
    train(site)
    assert Path("out/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
    assert RunHistory("out").files() == RunHistory("unbroken").files()


@pytest.mark.ranks
def test_a_mistake_that_the_ranks_find_ends_without_a_traceback(site):
    set_up(tiny_model(), number_tokenizer(), f"train_data_files: {write('a.jsonl', '{')}\nblock_size: 16")
    said = train(site, "--num_processes", "2", status=1)
    assert "hf-multifile: a.jsonl, line 1" in said and "Traceback" not in said
