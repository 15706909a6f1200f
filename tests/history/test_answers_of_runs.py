"""Compares each answer of `RunHistory` with what the model received. As a script, it runs on several ranks."""

import copy
import itertools
import random
import re
import shutil
import sys
from collections import Counter

import pytest
from accelerate import PartialState
from accelerate.utils import gather_object
from edits import BATCHINGS, FIRST_ID, KINDS, Folder, train
from helpers import BERT, GPT2, MISTRAL, ROOT, T5, jsonl, real_tokenizer, text, write
from launch import forked
from scenarios import once

from hf_multifile import MultiFileDataset, RunHistory, mix

ROW_KINDS = [kind for kind in KINDS if kind not in ("mix", "deduplicated")]
WIDTH = 16


def entries(table, *names):
    return [tuple(entry[name] for name in names) for entry in table.to_pylist()]


class EditedRun:
    """Trains while its files are edited. Every token has an id of its own, which tells its place at that time."""

    def __init__(self, seed, kind):
        self.folder, self.kind, self.output = Folder(seed, kind), kind, f"out{seed}"
        self.rng, self.shape = self.folder.rng, ("one", "epochs", "phases", "split")[(seed + seed // 12) % 4]
        self.fixed = {"fixed.jsonl": self.folder.new_documents()}  # it stays, so that no source is ever empty
        self.starts, self.held, self.counted, self.files_at = {}, {}, {}, {}
        self.unsure = {}
        settings = self.rng.choice(list(BATCHINGS.values()))(2 * WIDTH) | {"output_dir": self.output}
        settings |= {"epochs": 3 if self.shape == "epochs" else 1}
        step = 0
        for is_last in [False] * self.rng.randint(1, 2) + [True]:
            stop = None if is_last and self.rng.random() < 0.6 else step + self.rng.randint(1, 2)
            trainer = train(self.dataset(), bool(step), stop=stop, **settings)
            if trainer.state.global_step > step:
                self.note(step + 1, trainer)
            step = trainer.state.global_step
            for _ in range(self.rng.randint(1, 3)):
                self.folder.edit()

    def dataset(self):
        self.folder.files |= self.fixed
        once(self.folder.write)
        self.files = {f"corpus/{name}": copy.deepcopy(documents) for name, documents in self.folder.files.items()}
        del self.folder.files["fixed.jsonl"]
        if self.shape == "phases":
            sources = {name: self.folder.source(f"corpus/{name}*", WIDTH) for name in ("f", "[0-9]")}
            return mix(sources, [1, 3], total_tokens=250).then([2, 1], total_tokens=400)
        dataset = self.folder.source("corpus/*", WIDTH)
        return dataset.train_test_split(0.25)["train"] if self.shape == "split" else dataset

    def note(self, first_step, trainer):
        self.starts[first_step] = self.files
        for steps in gather_object([trainer.model.steps]):
            for step, batch in ((step + 1, batch) for step, batches in steps.items() for batch in batches):
                ids, labels = batch["input_ids"], batch["labels"]
                if PartialState().num_processes > 1 and not labels.gt(0).any():  # a filler
                    continue
                ids = labels.where(labels != -100, ids) if "masked" in self.kind else ids
                held = [*ids.flatten().tolist(), *(labels.flatten().tolist() if self.kind == "pairs" else ())]
                counted = labels.flatten().tolist() if "overlap" in self.kind else held  # without the context
                unsure = self.first_tokens(batch)
                counted = Counter(counted) - Counter([] if "overlap" in self.kind else unsure)
                self.held.setdefault(step, set()).update(held)
                self.counted.setdefault(step, []).extend(counted.elements())
                self.unsure.setdefault(step, []).extend(unsure)
                self.files_at[step] = self.files

    def first_tokens(self, batch):
        """Return the tokens of which a batch does not show whether they are context, as the first of two may be."""
        if self.kind == "pairs" or "chat" in self.kind or "masked" in self.kind:
            return []
        rows = [[id_ for id_ in row if id_] for row in batch["input_ids"].tolist()]
        if batch["position_ids"] is not None:
            places = zip(
                batch["input_ids"].flatten().tolist(),
                batch["position_ids"].eq(0).flatten().cumsum(0).tolist(),
                strict=True,
            )
            rows = [[id_ for id_, _ in own if id_] for _, own in itertools.groupby(places, lambda each: each[1])]
        return [row[0] for row in rows if len(row) == 2 or (row and "overlap" in self.kind)]

    def source_of(self, file):
        return None if self.shape != "phases" else "f" if "fixed" in file else "[0-9]"

    def tokens_by_place(self, step, ids):
        """A conversation also has the template's four tokens."""
        places = {id_: (file, line) for file, line, ids in documents_in(self.files_at[step]) for id_ in ids}
        first_ids = {ids[0] for *_, ids in documents_in(self.files_at[step])} if "chat" in self.kind else ()
        return Counter(places[id_] for id_ in ids if id_ >= FIRST_ID for _ in range(5 if id_ in first_ids else 1))

    def found(self, hits_in):
        """Return the entries for a function that yields, from some files, each hit's file, line and ids."""
        served = {
            (step, file, line)
            for step, held in self.held.items()
            for file, line, ids in hits_in(self.files_at[step])
            if held.intersection(ids)
        }
        every = {(file, line) for files in self.starts.values() for file, line, _ in hits_in(files)}
        return served | {(None, *place) for place in every - {entry[1:] for entry in served}}


def documents_in(files):
    return [(file, line, ids) for file, documents in files.items() for line, ids in enumerate(documents, 1)]


def hits_of(phrase, texts_of):
    def hits(files):
        for file, line, ids in documents_in(files):
            for own in texts_of(ids):
                owners = [id_ for id_ in own for _ in f"{id_} "]
                for match in re.finditer(f"(?={phrase})", text(own)):
                    yield file, line, owners[match.start() : match.start() + len(phrase)]

    return hits


def check_a_run(seed, kind):
    run = EditedRun(seed, kind)
    once(shutil.rmtree, "corpus")
    history, rng = RunHistory(run.output), random.Random(seed)
    assert history.last_step == max(run.held)

    seen, steps_of = Counter(), {}
    for step in sorted(run.held):
        sure, unsure = (run.tokens_by_place(step, each[step]) for each in (run.counted, run.unsure))
        answered = Counter()
        for source, file, line, tokens in entries(history.steps(step), "source", "file", "line", "tokens"):
            answered[file, line] += tokens
            assert source == run.source_of(file)
        assert sure <= answered <= sure + unsure
        for (file, _), tokens in (+answered).items():
            seen[file] += tokens
            steps_of.setdefault(file, []).append(step)
    every = [entry for step in sorted(run.held) for entry in history.steps(step).to_pylist()]
    assert history.steps(1, history.last_step).to_pylist() == every

    latest = {file: documents for files in run.starts.values() for file, documents in files.items()}
    assert sorted(entries(history.files(), "file", "tokens", "tokens_seen", "first_step", "last_step")) == [
        (file, sum(len(ids) + 4 * ("chat" in kind) for ids in latest[file]), seen[file], steps[0], steps[-1])
        for file in sorted(latest)
        for steps in [steps_of.get(file, [None])]
    ]

    for name, line, ids in rng.sample(documents_in(latest), 8):
        for wanted in line, None:
            expected = run.found(
                lambda files, name=name, wanted=wanted: [
                    each for each in documents_in(files) if each[0] == name and wanted in (None, each[1])
                ]
            )
            assert set(entries(history.find(file=name, line=wanted), "step", "file", "line")) == expected
        start = rng.randrange(len(whole := text(ids)) - 2)
        phrase = whole[start : start + rng.choice([3, 9, 90])].strip()
        is_record = kind == "pairs" or "chat" in kind
        expected = run.found(hits_of(phrase, (lambda ids: [ids[:1], ids[1:]]) if is_record else lambda ids: [ids]))
        answer = entries(history.find(phrase), "step", "file", "line")
        if not ("chat" in kind and re.search("^[67] | [67]$", phrase)):  # the template prints 6 and 7
            assert len(answer) == len(expected) and set(answer) == expected

    assert set(entries(history.changes(), "step", "change", "name")) == {
        (step, "added" if file not in old else "removed" if file not in new else "edited", file)
        for (_, old), (step, new) in itertools.pairwise(run.starts.items())
        for file in old | new
        if old.get(file) != new.get(file)
    }


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 96))])
@pytest.mark.mostly_slow
def test_every_answer_is_what_the_model_received(seed):
    check_a_run(seed, ROW_KINDS[seed % len(ROW_KINDS)])


@pytest.mark.ranks
def test_every_answer_is_what_two_ranks_received():
    assert forked(__file__, ranks=2).count("all passed") == 2


@pytest.mark.parametrize("name", [GPT2, MISTRAL, T5, BERT])
@pytest.mark.mostly_slow
def test_a_phrase_is_found_however_the_tokenizer_cut_it_and_across_rows(name, tiny_pieces):
    tokenizer, rng = real_tokenizer(name), random.Random(0)
    words = re.findall("[A-Za-z]+", (ROOT / "LICENSE").read_text()) + ["na\u00efvet\u00e9", "\u4e2d\u6587"] * 40
    words = [word for word in words if name in (GPT2, MISTRAL) or word.isascii()]
    words = [word.lower() if name == BERT else word for word in words]
    texts = [" ".join(rng.choices(words, k=40)) for _ in range(20)]
    # The lines of a plain file are known if the tokens show its line ends.
    long = "\n".join(texts[:8]) if name in (GPT2, MISTRAL) else " ".join(texts[:8])
    documents = [("a.txt", 1, long), *(("b.jsonl", line, each) for line, each in enumerate(texts[8:], 1))]
    files = write("a.txt", long), write("b.jsonl", jsonl(texts[8:]))
    trainer = train(MultiFileDataset(files, tokenizer, 8, drop_remainder=False), batch=2, stop=45)
    step_of_row = {
        tuple(row): step + 1
        for step, batches in trainer.model.steps.items()
        for row in batches[0]["input_ids"].tolist()
    }
    ids, tokens = [], []  # for each token its document and its characters
    for number, (_, _, content) in enumerate(documents):
        encoded = tokenizer(content, return_offsets_mapping=True)
        eos = [tokenizer.eos_token_id] * (name in (GPT2, MISTRAL))
        ids += encoded["input_ids"] + eos
        spans = zip(encoded["input_ids"] + eos, encoded["offset_mapping"] + [(0, 0)] * len(eos), strict=True)
        tokens += [(number, *span) if tokenizer.convert_ids_to_tokens(id_) != "\u2581" else None for id_, span in spans]
    rows = [tuple(ids[start : start + 8]) for start in range(0, len(ids), 8)]
    step_of_row |= {row[: len(rows[-1])]: step for row, step in step_of_row.items()}  # the last row was padded

    history, crossing = RunHistory("out"), 0
    for _ in range(40):
        start = rng.randrange(len(content := rng.choice(documents)[2]) - 5)
        phrase, served, places = content[start : start + rng.choice([5, 20, 60])].strip(), set(), set()
        for number, (file, line, content) in enumerate(documents):
            for match in re.finditer("(?=(" + r"\s".join(phrase.split()) + "))", content):
                place = file, line + content.count("\n", 0, match.start())
                is_in = (
                    each and each[0] == number and each[1] < match.end(1) and each[2] > match.start() for each in tokens
                )
                steps = {step_of_row.get(rows[at // 8]) for at, each in enumerate(is_in) if each} - {None}
                served |= {(step, *place) for step in steps}
                places.add(place)
                crossing += len(steps) > 1
        never = {(None, *place) for place in places - {entry[1:] for entry in served}}
        assert set(entries(history.find(phrase), "step", "file", "line")) == served | never
    assert crossing > 2 and len(history.find("such words are nowhere")) == 0


if __name__ == "__main__":
    PartialState(cpu=True)
    for seed, kind in enumerate(["concat", "pairs", "chat packed", "split with overlap"]):
        check_a_run(seed, kind)
    sys.stdout.write("all passed\n")
