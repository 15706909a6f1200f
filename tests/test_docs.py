"""The examples of the README and the manual run."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import datasets
import pytest
from helpers import ROOT, jsonl, write
from launch import torchrun

from hf_multifile.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")
    sentences = [f"Sentence number {n} tells of a dog." for n in range(34)]
    write("corpus/a.txt", "\n".join(sentences))
    write("corpus/b.jsonl", jsonl(sentences))
    for language, line in ("en", "a dog"), ("de", "ein Hund"):
        write(f"train.{language}", f"{line}\n" * 20)
        write(f"test.{language}", line)
        write(f"vocab.{language}", "\n".join(["<s>", "<e>", "<unk>", *line.split()]))
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()):
            if program == "hf-multifile":
                assert main(words) == 0
            elif program == "python":
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(str(ROOT / words[0]), run_name="__main__")
            elif program == "torchrun":
                _, ranks, script, *flags = words
                torchrun(ROOT / script, *flags, ranks=int(ranks))
            else:  # these install, and one of them is running now
                assert program == "make" and f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    if page.name == "hardware.md":
        one, two = (json.loads(Path(f"runs/{name}/trainer_state.json").read_text()) for name in ("one", "two"))
        assert one["global_step"] == two["global_step"] > 2
    if "packed" in names:  # TRL must see our documents, and nothing that would let them attend to each other
        rows = list(names["packed"]["train"])[:1]
        batch = names["trainer"].data_collator([names["trainer"].train_dataset[0]])
        assert batch["position_ids"].tolist() == [rows[0]["position_ids"]] and "attention_mask" not in batch


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
