"""Random runs that combine every feature, judged by what the model's forward received.

Every token has an id of its own, apart from planted copies. So the ids show what was missed, repeated or leaked.
"""

import itertools
import json
import os
import random
import shutil
from collections import Counter

import pytest
from edits import FIRST_ID, TEMPLATE, Listener, StopAt, tokenizer_of, trainer_for
from helpers import arguments, text, write

from hf_multifile import Batching, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, MultiFileTrainer, mix

KINDS = ["concat", "overlap", "split", "truncate", "pack", "masked", "masked split", "pairs", "chat", "chat pack"]
SHAPES = ["one", "selection", "mix", "nested", "weighted", "phases"]
NAMES = "abc"


class Recorder(Listener):
    """Notes the ids of each training step and of each evaluation, and those that were scored."""

    def __init__(self, world):
        super().__init__()
        self.world = world

    def forward(self, input_ids, labels=None, attention_mask=None, position_ids=None, use_cache=None):
        world = self.world
        if (
            labels is not None and max(input_ids.max(), labels.max()) >= FIRST_ID + 10
        ):  # a lower one is a probe of the trainer's
            if world.kind == "pairs":
                ids = scored = [*input_ids.flatten().tolist(), *labels.flatten().tolist()]
            elif "masked" in world.kind:
                ids = scored = labels.where(labels != -100, input_ids).flatten().tolist()
            else:
                ids, scored = input_ids.flatten().tolist(), labels.flatten().tolist()
            world.note(self.training and self.trainer.state.global_step + 1, own(ids), own(scored))
        return super().forward(input_ids, None, attention_mask, position_ids)


def own(ids):
    return [id_ for id_ in ids if id_ >= FIRST_ID + 10]


class World:
    """Holds three folders of documents, edits them, and makes one seeded kind of dataset of them."""

    def __init__(self, seed):
        self.rng, self.ids = random.Random(seed), itertools.count(FIRST_ID + 10)
        self.kind, self.shape = KINDS[seed % len(KINDS)], SHAPES[(seed + seed // 30) % len(SHAPES)]
        self.split = self.rng.choice([None, None, "document", "none"])
        self.deduplicates = self.rng.random() < 0.5
        self.files = {f"{name}/{at}.jsonl": self.documents(14) for name in NAMES for at in range(2)}
        self.edited, self.scored, self.trained, self.evaluated, self.places_by_step = Counter(), Counter(), set(), 0, {}

    def documents(self, count):
        return [list(itertools.islice(self.ids, self.rng.choice([2, 3, 7, 12, 25]))) for _ in range(count)]

    def edit(self):
        rng, name = self.rng, self.rng.choice(list(self.files))
        documents = self.files[name]
        match rng.choice(["add", "move", "reorder", "change", "change", "remove"]):
            case "add":
                self.files[f"{name[0]}/{rng.randrange(10**6)}.jsonl"] = self.documents(5)
            case "move":
                self.files[f"{rng.choice(NAMES)}/{rng.randrange(10**6)}.jsonl"] = [documents.pop() for _ in range(2)]
            case "reorder":
                rng.shuffle(documents)
            case "change":
                for document in documents[::3]:
                    document[rng.choice([0, -1])] = next(self.ids)
                    self.edited.update(document)
            case "remove":
                del documents[0]
        self.files = {name: documents for name, documents in self.files.items() if len(documents) > 1}

    def write(self):
        for folder in *NAMES, os.environ["HF_MULTIFILE_CACHE"]:
            shutil.rmtree(folder, ignore_errors=True)
        copies = {"c/z.jsonl": next(iter(self.files.values()))[:4]} if self.deduplicates else {}
        self.places = {}
        if self.shape == "selection":  # it may hold unlike parts of two copies, which are no equal documents
            self.edited.update(id_ for documents in copies.values() for ids in documents for id_ in ids)
        for name, documents in (self.files | copies).items():
            records = ({"text": text(ids), "input": text(ids[:1]), "target": text(ids[1:])} for ids in documents)
            write(name, "\n".join(map(json.dumps, records)))
            for line, ids in enumerate(documents, 1):
                self.places |= {id_: self.places.get(id_, set()) | {(name, line)} for id_ in ids}

    def source(self, files):
        kind, size = self.kind, self.rng.choice([16, 16, 20])
        tokenizer, columns = tokenizer_of(6000, wraps="masked" in kind or kind == "pairs"), ("input", "target")
        if kind == "pairs":
            return MultiFilePairDataset(files, tokenizer, 32, columns=columns)
        if "chat" in kind:
            chunking = "pack" if "pack" in kind else None
            return MultiFileChatDataset(
                files, tokenizer, 48, columns=columns, chat_template=TEMPLATE, chunking=chunking
            )
        chunking = kind.split()[-1] if kind.split()[-1] in ("split", "truncate", "pack") else "concat"
        options = {"chunking": chunking, "mlm": "masked" in kind, "overlap": 3 * (kind == "overlap")}
        return MultiFileDataset(files, tokenizer, 16 if kind == "truncate" else size, **options)

    def datasets(self):
        a, b, c = sources = [self.source(f"{name}/*") for name in NAMES]
        dataset = {
            "one": lambda: self.source(["a/*", "b/*", "c/*"]),
            "selection": lambda: (both := mix([a, b, c])).select(range(0, len(both), 2)),
            "mix": lambda: mix(dict(zip(NAMES, sources, strict=True))),
            "nested": lambda: mix([mix([a, b.select(range(3, len(b)))]), c]),
            "weighted": lambda: mix(dict(zip(NAMES, sources, strict=True)), [3, 2, 2]),
            "phases": lambda: mix(dict(zip(NAMES, sources, strict=True)), [1, 1, 1], total_tokens=150),
        }[self.shape]()
        dataset = dataset.deduplicate() if self.deduplicates else dataset
        train, test = (
            dataset.train_test_split(0.35, by=self.split).values() if self.split != "none" else (dataset, None)
        )
        return train.then([2, 1, 1]) if self.shape == "phases" else train, test

    def note(self, step, ids, scored):
        if not step:
            assert not self.trained.intersection(ids), "an evaluated token was trained on"
            self.evaluated += len(ids)
            return
        self.trained.update(ids)
        self.scored.update(scored)
        self.places_by_step.setdefault(step, []).extend(self.places[id_] for id_ in ids)

    def train(self, step, stop):
        self.write()
        rng, (train, test) = self.rng, self.datasets()
        batching = rng.choice([None, None, Batching(max_tokens=100), Batching(tokens_per_step=90, max_tokens=50)])
        settings = {"batch": rng.randint(1, 3), "accumulation": 1 if batching else rng.randint(1, 2), "epochs": 1}
        args = arguments(**settings, seed=rng.randrange(3), save_strategy="steps", save_steps=10**6, optim="sgd")
        # With a random token in place of a masked one, the label still tells what it was.
        options = {"batching": batching, "on_changed_data": "continue", "callbacks": [StopAt(stop)]}
        trainer = MultiFileTrainer(model := Recorder(self), args, train.collator(), train, test, **options)
        model.trainer = trainer
        trainer.train(bool(step))
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        return train, trainer.state.global_step


def ids_in(dataset):
    return {id_ for item in dataset for key in item if key != "position_ids" for id_ in own(item[key].tolist())}


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 180))])
@pytest.mark.mostly_slow
def test_no_token_is_missed_repeated_or_leaked_and_every_step_is_traced(seed):
    world, step = World(seed), 0
    for _ in range(world.rng.randint(1, 3)):
        _, step = world.train(step, stop=step + world.rng.randint(1, 2))
        for _ in range(world.rng.randint(1, 4)):
            world.edit()
    train, steps = world.train(step, stop=None)

    if world.shape in ("weighted", "phases"):  # the epoch ends when the first source has run out
        assert min(len(ids_in(source) - world.trained) for source in train.sources.values()) == 0
    else:
        assert ids_in(train) <= world.trained
    assert not [id_ for id_, count in world.scored.items() if count > 1 + world.edited[id_]]
    assert world.evaluated or world.split == "none"

    for folder in *NAMES, os.environ["HF_MULTIFILE_CACHE"]:
        shutil.rmtree(folder)
    asker = trainer_for(MultiFileDataset(write("other.txt", "5 6 7"), tokenizer_of(6000), 2))
    for step in range(1, steps + 1):
        located, received = set(asker.locate_step(step)), world.places_by_step.get(step, [])
        assert all(located & places for places in received)
        # A row may hold nothing of a document but its EOS.
        assert len(located - set().union(*received)) <= (0 if world.kind in ("pairs", "chat", "chat pack") else 6)
