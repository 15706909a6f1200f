"""Trains while the files are edited, and checks what the model received. As a script, it runs on several ranks.

Every token of a corpus has an id of its own, so that a token that is missed or repeated can be told from all others.
"""

import functools
import gzip
import itertools
import json
import os
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from helpers import Trace, arguments, number_tokenizer, text, write
from scenarios import RANK, once
from transformers import TrainerCallback

from hf_multifile import Batching, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, MultiFileTrainer, mix

FIRST_ID, LONG = 10, 40_000  # the ids below the first are special, or belong to the template
TEMPLATE = (
    "{% for m in messages %}{{ 6 if m.role == 'user' else 7 }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}7 {% endif %}"
)
KINDS = {
    "concat": {},
    "concat with its remainder": {"drop_remainder": False},
    "concat with overlap": {"overlap": 5},
    "split": {"chunking": "split"},
    "split with overlap": {"chunking": "split", "overlap": 3},
    "truncate": {"chunking": "truncate"},
    "pack": {"chunking": "pack"},
    "masked": {"mlm": True},
    "masked split": {"mlm": True, "chunking": "split"},
    "pairs": {},
    "chat": {},
    "chat packed": {"chunking": "pack"},
    "mix": {},
    "deduplicated": {"chunking": "pack"},
}
BATCHINGS = {
    "fixed": lambda width: {"batch": 2, "accumulation": 3},
    "budget": lambda width: {"batching": Batching(max_tokens=3 * width), "accumulation": 2},
    "tokens per step": lambda width: {"batching": Batching(tokens_per_step=5 * width, max_tokens=2 * width)},
}


@functools.cache
def tokenizer_of(size, wraps=False):
    return number_tokenizer("<s> $A </s>" if wraps else None, size)


class Listener(torch.nn.Module):
    """Keeps each training step's batches. Its weights depend on every id, on their order, and on dropout."""

    def __init__(self):
        super().__init__()
        self.scale, self.steps, self.trainer = torch.nn.Parameter(torch.linspace(1, 2, 4)), {}, None

    def forward(self, input_ids, labels=None, attention_mask=None, position_ids=None, use_cache=None):
        if self.training and labels is not None:
            batch = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
            self.steps.setdefault(self.trainer.state.global_step, []).append(batch)
        logits = torch.nn.functional.dropout(torch.sin(input_ids[..., None] * self.scale / 100), 0.2, self.training)
        return {"loss": logits.mean(), "logits": logits}


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def trainer_for(dataset, batching=None, stop=None, on_changed_data="continue", **settings):
    """Return a trainer of one epoch that saves at its last step. It has the rates that it used as `trace`."""
    settings = {"epochs": 1, "save_strategy": "steps", "save_steps": 10**6, "optim": "sgd"} | settings
    model, trace = Listener(), Trace()
    options = {"batching": batching, "on_changed_data": on_changed_data, "callbacks": [StopAt(stop), trace]}
    trainer = MultiFileTrainer(model, arguments(**settings), dataset.collator(), dataset, **options)
    model.trainer, trainer.trace = trainer, trace
    return trainer


def train(dataset, resume=None, **settings):
    trainer = trainer_for(dataset, **settings)
    trainer.train(resume)
    trainer.accelerator.wait_for_everyone()
    return trainer


def ids_by_step(trainer):
    """Return the corpus's ids that each step served on all ranks, sorted. A filler has no label, and is left out."""
    found = {}
    for steps in gather_object([trainer.model.steps]):
        for step, batches in steps.items():
            real = (batch["input_ids"] for batch in batches if batch["labels"].gt(0).any())
            found.setdefault(step, []).extend(id_ for ids in real for id_ in ids.flatten().tolist() if id_ >= FIRST_ID)
    return {step: sorted(ids) for step, ids in sorted(found.items())}


class Folder:
    """Holds files of documents, edits them at random, and knows which tokens an edit lets come again."""

    def __init__(self, seed, kind, has_long_file=False):
        self.rng, self.kind, self.ids = random.Random(seed), kind, itertools.count(FIRST_ID)
        self.vocabulary = 4000 + LONG * has_long_file
        self.files = {self.new_name(): self.new_documents() for _ in range(4)}
        if has_long_file:
            self.files["5long.txt"] = [list(itertools.islice(self.ids, LONG))]
        self.edited, self.long_edits = Counter(), 0

    def new_name(self):
        return f"{self.rng.randrange(10**6):06}.jsonl"

    def new_documents(self):
        sizes = [self.rng.choice([2, 3, 7, 15, 16, 17, 40]) for _ in range(self.rng.randint(3, 9))]
        return [list(itertools.islice(self.ids, size)) for size in sizes]

    def edit(self):
        rng, files = self.rng, self.files
        name = rng.choice([name for name in files if "long" not in name])
        documents, at = files[name], rng.randrange(len(files[name]))
        match rng.choice(["add", "delete", "rename", "reorder", "recompress", "change", "insert", "remove"]):
            case "add":
                files[self.new_name()] = self.new_documents()
            case "delete" if len(files) > 3:
                del files[name]
            case "rename":
                files[self.new_name()] = files.pop(name)
            case "reorder":
                rng.shuffle(documents)
            case "recompress":
                files[name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"] = files.pop(name)
            case "change":
                documents[at][rng.randrange(len(documents[at]))] = next(self.ids)
                self.edited.update(documents[at])
            case "insert":
                documents[at:at] = self.new_documents()[:1]
            case "remove" if len(documents) > 1:
                del documents[at]

    def edit_long_file(self):
        (document,) = self.files["5long.txt"]
        at = self.rng.randrange(len(document))
        document[at : at + self.rng.choice([0, 50])] = itertools.islice(self.ids, self.rng.choice([1, 30]))
        self.long_edits += 1

    def source(self, files, width):
        kind, options = self.kind, KINDS[self.kind]
        tokenizer = tokenizer_of(self.vocabulary, wraps="mlm" in options or kind == "pairs")
        if kind == "pairs":
            return MultiFilePairDataset(files, tokenizer, width, columns=("input", "target"), too_long="drop")
        if kind.startswith("chat"):
            options = options | {"columns": ("input", "target"), "chat_template": TEMPLATE}
            return MultiFileChatDataset(files, tokenizer, 2 * width, too_long="drop", **options)
        return MultiFileDataset(files, tokenizer, width, sample_by="document", **options)

    def dataset(self, width):
        once(shutil.rmtree, os.environ["HF_MULTIFILE_CACHE"], True)
        once(self.write)
        dataset = self.source("corpus/*", width)
        if self.kind == "mix":
            fixed = write(f"fixed{RANK}.txt", text(range(3900, 4000)))
            return mix({"fixed": self.source(fixed, width), "edited": dataset})
        return dataset.deduplicate() if self.kind == "deduplicated" else dataset

    def write(self):
        shutil.rmtree("corpus", ignore_errors=True)
        copies = {"5copy.jsonl": next(iter(self.files.values()))[::2]} if self.kind == "deduplicated" else {}
        for name, documents in (self.files | copies).items():
            records = ({"text": text(ids), "input": text(ids[:1]), "target": text(ids[1:])} for ids in documents)
            content = text(documents[0]) if "long" in name else "\n".join(map(json.dumps, records))
            write(f"corpus/{name}", gzip.compress(content.encode()) if name.endswith(".gz") else content)

    def neighbours(self):
        documents = [range(3900, 4000), *itertools.chain(*self.files.values())]
        return {pair for ids in documents for pair in itertools.pairwise(ids)}


def tokens_in(kind, item):
    """Return a row's ids of the corpus without its context, and the pairs of ids that touch."""
    ids, labels = item["input_ids"].tolist(), item["labels"].tolist() if "labels" in item else None
    if kind == "pairs":
        ids = ids + labels
    elif kind.startswith("masked") and labels:
        ids = [id_ if label == -100 else label for id_, label in zip(ids, labels, strict=True)]
    positions = item.get("position_ids")
    pairs = [pair for at, pair in enumerate(itertools.pairwise(ids), 1) if positions is None or positions[at]]
    return [id_ for id_ in ids if id_ >= FIRST_ID], {pair for pair in pairs if min(pair) >= FIRST_ID}


def check_rounds_of_edits(seed, kind, batching, has_long_file=False):
    folder, width = Folder(seed, kind, has_long_file), 256 if has_long_file else 16
    has_context = "overlap" in kind or kind.split()[0] in ("concat", "split", "pack", "deduplicated", "mix")
    settings = BATCHINGS[batching](2 * width) | {"output_dir": f"out{seed}"}
    received, counted, step = set(), Counter(), 0
    for is_last in [False] * folder.rng.randint(1, 3) + [True]:
        dataset = folder.dataset(width)
        stop = None if is_last else step + folder.rng.randint(1, 12 if has_long_file else 3)
        trainer = train(dataset, bool(step), stop=stop, **settings)
        wanted, step = {id_ for item in dataset for id_ in tokens_in(kind, item)[0]}, trainer.state.global_step
        neighbours = folder.neighbours()
        for batch in itertools.chain(
            *(each for steps in gather_object([trainer.model.steps]) for each in steps.values())
        ):
            if os.environ.get("WORLD_SIZE") and not batch["labels"].gt(0).any():  # a filler
                continue
            for row in range(len(batch["input_ids"])):
                item = {key: value[row] for key, value in batch.items() if value is not None}
                ids, pairs = tokens_in(kind, item)
                assert set(ids) <= wanted and pairs <= neighbours
                received.update(ids)
                counted.update(id_ for id_ in (item["labels"].tolist() if has_context else ids) if id_ >= FIRST_ID)
        for _ in range(0 if is_last else folder.rng.randint(1, 4)):
            folder.edit()
        if has_long_file and not is_last:
            folder.edit_long_file()
    assert wanted <= received
    repeated = [id_ for id_, count in counted.items() if count > 1 + folder.edited[id_]]
    in_long_file = set(folder.files.get("5long.txt", [[]])[0])
    assert not set(repeated) & {
        id_ for name, each in folder.files.items() if "long" not in name for id_ in sum(each, [])
    }
    assert len(set(repeated) & in_long_file) <= 12_000 * folder.long_edits
    assert has_long_file or not repeated


def edit_after_step_3(**settings):
    """Edit a folder after a checkpoint, which is made if it is not there, and return the ids of each later step."""
    folder = Folder(1, "split")
    if not Path("out/checkpoint-3").exists():
        train(folder.dataset(16), stop=3, **settings)
    for _ in range(6):
        folder.edit()
    return ids_by_step(train(folder.dataset(16), "out/checkpoint-3", **settings))


TOKEN_STEPS = {"batching": Batching(tokens_per_step=40, max_tokens=16)}

if __name__ == "__main__":
    PartialState(cpu=True)
    if sys.argv[1] == "move":
        once(write, "steps.json", json.dumps(list(edit_after_step_3(**TOKEN_STEPS).items())))
    else:
        for seed, (kind, batching) in enumerate(zip(("concat", "pairs", "chat"), BATCHINGS, strict=True)):
            check_rounds_of_edits(seed, kind, batching)
    print("all passed")
