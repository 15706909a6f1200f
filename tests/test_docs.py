"""Tests that the examples of the README and the manual run, and do what their pages say."""

import json
import math
import random
import re
import runpy
import shlex
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import torch
from chats import CHATML
from helpers import ROOT, jsonl, real_tokenizer, write
from launch import python
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from hf_multifile import RunHistory
from hf_multifile.cli import main

PAGES = ["README.md", "CHANGELOG.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
MODEL = "distilbert/distilgpt2"
SENTENCES = [f"Sentence number {n} tells of a dog." for n in range(34)]
WITH_THE_REAL_MODEL = ("README.md", "docs/recipes/perplexity.md")
# The other pages take seconds each, to load real tokenizers or to train real models.
QUICK_PAGES = ("docs/benchmarks.md", "docs/cache.md", "docs/recipes/loop.md", "docs/recipes/trl.md")
CHECKS = {}


def source(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    return re.findall(r"^```(python|bash|yaml)\n(.*?)^```", source(page), re.MULTILINE | re.DOTALL)


def write_files():
    """Write the files that the pages take for granted."""
    write("corpus/a.txt", "\n".join(SENTENCES))
    write("corpus/b.jsonl", jsonl(SENTENCES))
    pages = [each[:3000] for each in topics.values() if len(each) > 3000]
    pages[23] = real_tokenizer(MODEL).decode(random.Random(0).sample(range(1000, 50000), 1500))
    for number, page in enumerate(pages[:28]):
        write(f"manuals/{number}.txt" if number < 20 else f"forum/{number - 20}.txt", re.sub(" +", " ", page))
    write("quiz.csv", f"question,answer\n{SENTENCES[7].upper()},A\nWhich of these birds cannot fly at all?,B\n")
    ids = [[*each, real_tokenizer(MODEL).eos_token_id] for each in real_tokenizer(MODEL)(SENTENCES)["input_ids"]]
    pq.write_table(pa.table({"input_ids": ids}), "ids.parquet")
    write_megatron_files(ids)
    for language, line in ("en", "a dog"), ("de", "ein Hund"):
        write(f"train.{language}", f"{line}\n" * 20)
        write(f"test.{language}", f"{line} {line}" if language == "en" else line)
    for name in (*(f"src/m{n}.py" for n in range(12)), "README.md", "app.min.js", "node_modules/pad.js", ".git/a.py"):
        write(f"repo/{name}", f"def name():\n    return '{name}'\n")
    write("repo/old.js", b"// caf\xe9\n")
    write("chats.jsonl", json.dumps({"instruction": "In German: dog", "output": "Hund"}))
    chats = ({"instruction": f"Double {n}.", "output": str(2 * n)} for n in range(20))
    write("talk.jsonl", "\n".join(map(json.dumps, chats)))
    write("chat.jinja", CHATML.replace("<|im_start|>", "").replace("<|im_end|>", "<|endoftext|>"))
    pages = [{"title": f"Page {n}", "text": f"It tells of {n} dogs.", "score": n % 5} for n in range(200)]
    pq.write_table(pa.Table.from_pylist(pages), "web.parquet")


def write_megatron_files(documents):
    """Write each document as two sequences."""
    lengths = [size for ids in documents for size in (3, len(ids) - 3)]
    offsets, firsts = [2 * sum(lengths[:at]) for at in range(len(lengths))], range(0, len(lengths) + 1, 2)
    layout = f"<QBQQ{len(lengths)}i{len(lengths)}q{len(firsts)}q"
    numbers = struct.pack(layout, 1, 8, len(lengths), len(firsts), *lengths, *offsets, *firsts)
    write("megatron/a.idx", b"MMIDIDX\x00\x00" + numbers)
    write("megatron/a.bin", struct.pack(f"<{sum(lengths)}H", *sum(documents, [])))


@pytest.fixture(scope="module")
def tiny_model_folder(tmp_path_factory):
    """Save a tiny GPT-2 with the real model's tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    real_tokenizer(MODEL).save_pretrained(folder)
    AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=16, n_head=2)).save_pretrained(folder)
    return folder


def serve_a_corpus(hub):
    hub.commits["v1.0"] = {f"data/{n}.parquet": Path("web.parquet").read_bytes() for n in range(40)}
    hub.push({"data/later.parquet": b"no Parquet"})
    return hub


def run_commands(code, monkeypatch):
    for program, *words in (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()):
        if program == "hf-multifile" and "--num_processes 2" in shlex.join(words):
            python("-m", "hf_multifile", *words)
        elif program == "hf-multifile":
            assert main(words) == 0
        elif program == "python":
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
        elif program in ("cp", "rm", "sed"):
            subprocess.run([program, *words], check=True)
        else:  # these install, and one of them is running now
            assert program == "make" and f"\n{words[0]}:" in source("Makefile")


def marked(page):
    marks = [] if page in QUICK_PAGES else [pytest.mark.slow]
    if any("--num_processes" in code for _, code in blocks(page)):
        marks.append(pytest.mark.ranks)
    return pytest.param(page, marks=marks)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if blocks(page)])
def test_examples_run(page, monkeypatch, tmp_path, request, capsys):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")
    write_files()
    if page not in WITH_THE_REAL_MODEL:
        Path(MODEL).parent.mkdir()
        Path(MODEL).symlink_to(request.getfixturevalue("tiny_model_folder"))  # a folder comes before the Hub's name
    names = {"hub": serve_a_corpus(request.getfixturevalue("hub"))} if page == "docs/recipes/hub.md" else {}
    for language, code in blocks(page):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            write(file[1], code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            assert language == "bash", "A YAML block starts with a comment that names its file."
            run_commands(code, monkeypatch)
    if page in CHECKS:
        CHECKS[page](**names | {"output": capsys.readouterr().out})


def after(recipe):
    """Register a function that checks a recipe's outcome. It gets the recipe's variables by name."""
    return lambda check: CHECKS.setdefault(f"docs/recipes/{recipe}.md", check)


def saved(path):
    return json.loads(Path("runs", path).read_text())


@after("pretraining")
def the_model_is_saved_and_evaluated(**_):
    assert saved("lm/eval_results.json")["eval_tokens"] == pytest.approx(645 / 5, rel=0.25)
    assert Path("runs/lm/model.safetensors").exists()


def tokens_seen(run, by="file", first_step=1):
    history, found = RunHistory(f"runs/{run}"), Counter()
    for entry in history.steps(first_step, history.last_step).to_pylist():
        found[entry[by]] += entry["tokens"]
    return found


@after("repository")
def only_the_sources_are_taken(output, **_):
    files = set(RunHistory("runs/code").files()["file"].to_pylist())
    assert files == {"repo/README.md", *(f"repo/src/m{n}.py" for n in range(12))} and "repo/old.js" in output


@after("hub")
def little_more_than_the_slice_is_downloaded(hub, **_):
    assert 500 <= sum(RunHistory("runs/hub").files()["tokens"].to_pylist()) < 510
    assert len({request.path for request in hub.requests if "/resolve/" in request.path}) < 20


@after("mixing")
def the_shares_are_those_of_the_weights(**_):
    seen = tokens_seen("mix", "source")
    assert seen["web"] / seen.total() == pytest.approx(0.7, abs=0.05)
    assert {"eval_web_loss", "eval_code_loss"} <= saved("mix/eval_results.json").keys()


@after("fix-data")
def the_new_file_is_trained_on_and_the_old_one_is_not(**_):
    assert set(tokens_seen("fix", first_step=3)) == {"corpus/b.jsonl", "corpus/new.txt"}


@after("annealing")
def only_the_ending_differs(**_):
    assert RunHistory("runs/phases").steps(1, 5) == RunHistory("runs/only-talk").steps(1, 5)
    assert set(tokens_seen("phases", "source", 6)) == {"web", "code", "talk"}
    assert set(tokens_seen("only-talk", "source", 6)) == {"talk"}
    logs = [log for log in saved("phases/trainer_state.json")["log_history"] if "loss" in log]
    assert min(log["step"] for log in logs if "loss_talk" in log) > 5
    assert logs[4]["learning_rate"] == 5e-5 > logs[-1]["learning_rate"]


@after("scratch")
def the_saved_model_has_learnt(trainer, test, **_):
    assert len(AutoTokenizer.from_pretrained("runs/scratch")) == trainer.model.config.vocab_size < 1000
    assert trainer.evaluate(test)["eval_perplexity"] < 30


@after("translation")
def the_model_translates(**_):
    assert Path("runs/mt/translations/0-test.en.txt").read_text() == "ein Hund\n"


@after("perplexity")
def it_is_that_of_a_sliding_window(results, **_):
    tokenizer, model = real_tokenizer(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    ids, losses = torch.tensor(tokenizer("\n".join(SENTENCES) + tokenizer.eos_token)["input_ids"]), []
    for start in range(0, len(ids) - 64, 64):
        window = ids[start : start + 128]
        each = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
        losses += each[63 if start else 0 :].tolist()
    assert results["eval_tokens"] == len(losses) == len(ids) - 1
    assert results["eval_perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)


@after("other-gpus")
def both_runs_end_at_the_same_step(**_):
    assert saved("one/trainer_state.json")["global_step"] == saved("two/trainer_state.json")["global_step"] > 2


@after("trl")
def trl_sees_the_documents_and_nothing_that_joins_them(train, trainer, **_):
    batch = trainer.data_collator([trainer.train_dataset[0]])
    assert batch["position_ids"].tolist() == [train[0]["position_ids"].tolist()] and "attention_mask" not in batch
    assert batch["labels"].tolist() == [train[0]["labels"].tolist()]


@after("peft")
def the_adapters_are_trained(model, **_):
    assert {bool(weight.any()) for name, weight in model.named_parameters() if "lora_B" in name} == {True}
    assert Path("runs/lora/adapter_config.json").exists()


@after("lightning")
def lightning_ends_with_its_schedule(trainer, **_):
    assert trainer.global_step == trainer.estimated_stepping_batches > 1


@after("loop")
def the_loop_ends_with_its_schedule(schedule, sampler, **_):
    assert schedule.last_epoch == len(sampler) > 1 and schedule.get_last_lr() == [0]


@after("loss-spike")
def the_garbled_file_is_found_and_the_run_goes_on_without_it(output, **_):
    assert "pass --steps 41:45 --loss" in output and "Most of the loss above it is in forum/3.txt." in output
    files = {entry["file"]: entry["tokens_seen"] for entry in RunHistory("runs/spike").files().to_pylist()}
    assert files["forum/3.txt"] == 0 < files["forum/4.txt"] and Path("loss.png").exists()
    old, new = (saved(f"spike/{name}trainer_state.json")["log_history"] for name in ("checkpoint-40/", ""))
    assert new[:8] == old and new[8]["loss"] < float(re.search(r"41:45 +([\d.]+)", output)[1]) - 0.3


@after("seen")
def the_answers_are_those_of_the_page(output, **_):
    assert re.search(r"```text\n(.*?)```", source("docs/recipes/seen.md"), re.DOTALL)[1] in output
    assert re.findall(r"^(Yes|No)\. ", output, re.MULTILINE) == ["Yes", "Yes", "No"]


@after("benchmark")
def the_question_is_found_and_not_trained_on(train, quiz, output, **_):
    assert train.overlaps(quiz)["line"].to_pylist() == [8, 8] and "Pass --decontaminate" in " ".join(output.split())
    assert RunHistory("runs/clean").find(SENTENCES[7])["step"].to_pylist() == [None, None]


@after("ids")
def each_document_has_its_ids(**_):
    history = RunHistory("runs/ids")
    assert set(history.find(SENTENCES[20])["line"].to_pylist()) == {21}
    assert history.files()["tokens"].to_pylist() == [sum(map(len, real_tokenizer(MODEL)(SENTENCES)["input_ids"])) + 34]


@after("fill-in-the-middle")
def some_files_are_reordered_and_all_have_their_names(**_):
    history = RunHistory("runs/fim")
    assert len(history.find("<filename>m")) == 12 and 2 < len(history.find("<fim_middle>")) < 10
    assert AutoModelForCausalLM.from_pretrained("runs/fim").config.vocab_size == len(real_tokenizer(MODEL)) + 4


def test_the_reference_is_that_of_the_code():
    remedy = "docs/reference.md is out of date. Run `make reference`, and commit the page."
    assert source("docs/reference.md").splitlines() == reference.page().splitlines(), remedy


def links(page):
    """Return each file that a page links to, with the anchor in it."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", source(page))
    return [(((ROOT / page).parent / target if target else ROOT / page).resolve(), at) for target, at in found]


def test_links_resolve():
    for page in PAGES:
        for target, at in links(page):
            assert target.exists(), f"{page} links to {target}"
            if at:
                headings = re.findall(r"^#+ (.*)", source(target), re.MULTILINE)
                assert at in map(reference.anchor, headings), f"{page} links to {target}#{at}"


def test_the_readme_links_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {target for target, _ in links("README.md")}
