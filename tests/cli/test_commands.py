"""Tests the `hf-multifile` command: its help and errors, `prepare` and `cache`."""

import importlib.metadata
import io
import json
import os

import pytest
from helpers import arguments, documents, jsonl, pieces, tiny_model, write, write_pairs
from launch import python

import hf_multifile
from hf_multifile import Batching, MultiFileDataset, MultiFileTrainer
from hf_multifile.cli import main

DATA = "--tokenizer tok --train_data_files a.jsonl --block_size 32 --chunking split"


@pytest.fixture
def run(tok, capsys):
    tok.save_pretrained("tok")
    write("a.jsonl", jsonl([[5, 6], *documents(50)]))

    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in command else output.out

    return run


def test_prepare_fills_the_cache_that_training_uses(run, tok):
    assert run(f"prepare {DATA} --json")["train"]["report"]["files_tokenized"] == 1
    assert MultiFileDataset("a.jsonl", tok, 8).report.files_tokenized == 0


@pytest.mark.parametrize("budget", [None, 40])
def test_inspect_gives_the_trainers_step_count(run, tok, budget):
    flags = "--batch_size 4 --gradient_accumulation_steps 3 --epochs 2.5" + f" --max_tokens {budget}" * bool(budget)
    result = run(f"inspect {DATA} {flags} --json")["train"]
    dataset, args = MultiFileDataset("a.jsonl", tok, 32, chunking="split"), arguments(accumulation=3, epochs=2.5)
    trainer = MultiFileTrainer(tiny_model(), args, train_dataset=dataset, batching=Batching(budget))
    assert result["steps"] == trainer.train().global_step
    assert sum(bar["rows"] for bar in result["histogram"]) == 51
    assert result["rows"][0] == {"row": 0, "text": "5 6 </s>", "documents": [{"file": "a.jsonl", "line": 1}]}


def test_inspect_as_text(run):
    output = run(f"inspect {DATA} --row 6 --ranks 2 --batch_size 4 --epochs 1")
    assert "row 6\n  a.jsonl, line 7\n" in output and "optimizer steps: 7" in output
    write_pairs("p.tsv", 3)
    assert "target: " in run("inspect --tokenizer tok --pairs --train_data_files p.tsv --max_length 20")


def test_inspect_on_an_ascii_terminal(run, monkeypatch):
    write("é.txt", "5")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run("inspect --tokenizer tok --train_data_files é.txt --block_size 2")
    assert b"\\xe9.txt, line 1" in terminal.buffer.getvalue()


def test_errors_are_one_message(run):
    assert run(f"inspect {DATA} --row 99", 1).endswith(
        "hf-multifile: Row 99 is out of range for a dataset of 51 rows.\n"
    )
    write("a.jsonl", '{"text": null}')
    expected = 'hf-multifile: a.jsonl, line 1: "text" is null. Fix the record, or pass --on_bad_record skip.\n'
    assert run(f"prepare {DATA}", 1).endswith(expected)


def test_prune_removes_only_what_is_unused(run, cache):
    write(cache / "v1" / "notes" / "pieces" / "mine", "keep")
    run(f"prepare {DATA}")
    run(f"prepare {DATA.replace('a.jsonl', write('b.txt', '7'))}")
    assert [(entry["tokenizer"], entry["pieces"]) for entry in run("cache --json")["caches"]] == [("tok", 2)]
    for path in cache.rglob("*"):
        os.utime(path, (1, 1))
    run(f"prepare {DATA}")
    assert run("cache prune --json")["caches"][0]["pieces"] == 1
    assert run(f"prepare {DATA} --json")["train"]["report"]["files_tokenized"] == 0
    assert run("cache prune --older_than 0 --json")["caches"] == []
    assert [path.name for path in pieces(cache)] == ["mine"]


LIGHT = """
import contextlib, sys
from hf_multifile.cli import main

for command in ("--version", "cache", "cache verify", "cache prune"):
    with contextlib.suppress(SystemExit):
        assert main(command.split()) == 0
print({"torch", "transformers"} & set(sys.modules))

import datasets
loaded = datasets.load_dataset("hf_multifile", data_files="a.jsonl", tokenizer="tok", block_size=2, cache_dir="arrow")
print(loaded["train"][0])
"""


def test_the_light_commands_import_neither_torch_nor_transformers_and_the_builder_is_registered(run):
    run(f"prepare {DATA}")
    lines = python("-c", LIGHT).splitlines()
    assert lines[0].startswith("hf-multifile 0.") and "0 damaged" in lines
    assert lines[-2] == "set()" and lines[-1].startswith("{'input_ids': [5, 6]")


def test_the_version_and_the_grouped_help(capsys):
    for words in (["--version"], ["inspect", "--help"]):
        with pytest.raises(SystemExit):
            main(words)
    version, _, page = capsys.readouterr().out.partition("\n")
    assert (
        version
        == f"hf-multifile {importlib.metadata.version('hf_multifile')}"
        == f"hf-multifile {hf_multifile.__version__}"
    )
    groups = {group.splitlines()[0]: group for group in page.split("\n\n")}
    assert "--encoding" in groups["How files are read:"] and "--max_tokens" in groups["How rows form batches:"]
    assert "--no_add_eos" in groups["How documents become rows:"]
    assert max(group.count("\n  --") for group in groups.values()) <= 15
