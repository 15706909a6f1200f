"""Runs whose rows or batches version 0.1.0 got wrong. As a script it stores that version's cache and checkpoints:

PYTHONPATH=RELEASED_CHECKOUT:tests python tests/release/corrected.py tests/release/aac33a6-corrected.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from helpers import BOS, arguments, documents, jsonl, number_tokenizer, write
from release import cases  # noqa: F401  (it registers stamped://)

from hf_multifile import Batching, DataArguments, MultiFileDataset, MultiFileTrainer, mix

RUNS = (
    "lone token",
    "lone token, split",
    "two BOS",
    "two BOS, stream",
    "padding",
    "mix",
    "stream",
    "right",
    "own seed",
)


def dataset_for(run, seed):
    """`seed` is what the run script passes to `build`, which version 0.1.0 did not take."""
    tokenizer = number_tokenizer("<s> $A")
    if "BOS" in run:
        dataset = MultiFileDataset("stamped://bos.jsonl", tokenizer, 8)
        return dataset.stream(4) if "stream" in run else dataset
    if run in ("mix", "stream"):
        flags = {"train_data_weights": [1, 2]} if run == "mix" else {"streaming": True}
        return DataArguments(train_data_files=["a.jsonl", "b.jsonl"], block_size=8, **flags).build(tokenizer, **seed)[0]
    if run == "own seed":
        return mix([MultiFileDataset(name, tokenizer, 8) for name in ("a.jsonl", "b.jsonl")], [1, 2], **seed)
    dataset = MultiFileDataset("a.jsonl", tokenizer, 8 if "lone" in run else 24, chunking="split")
    return dataset.train_test_split(0.2, by="row")["train"] if "split" in run else dataset


def trainer_for(run, seed, **settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=100, n_positions=24, n_embd=2, n_layer=1, n_head=1)
    dataset, args = dataset_for(run, seed), arguments(f"runs/{run}", optim="sgd", epochs=1, **settings)
    collator = dataset.collator(pad_to_multiple_of=8 if run == "padding" else None)
    batching = None if "stream" in run else Batching(48)
    return MultiFileTrainer(transformers.GPT2LMHeadModel(config), args, collator, dataset, batching=batching)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_MULTIFILE_CACHE"] = "cache"
        write("a.jsonl", jsonl(documents(40)))
        write("b.jsonl", jsonl(documents(40, seed=1)))
        write("bos.jsonl", jsonl([BOS] * (at % 2) + ids for at, ids in enumerate(documents(40, seed=2))))
        with tarfile.open(target, "w:xz", format=tarfile.GNU_FORMAT) as archive:
            for run in RUNS:
                trainer_for(run, {}, save_strategy="steps", save_steps=2, save_only_model=True).train()
                for name in ("trainer_state.json", "model.safetensors"):
                    archive.add(f"runs/{run}/checkpoint-2/{name}")
            for path in (*Path().glob("*.jsonl"), *Path().glob("cache/v1/*/[pm]*")):
                archive.add(path)
