"""Runs of every kind, each stopped at a checkpoint. As a script it stores a release's files and checkpoints:

PYTHONPATH=RELEASED_CHECKOUT:tests python tests/release/runs.py tests/release/COMMIT-runs.tar.xz

No id occurs twice in the files, so counting the ids that the model received shows each one that is missed or repeated.
The weights are all 0, which keeps the checkpoints small. A fixture is made once, and never made again.
"""

import functools
import importlib
import itertools
import json
import os
import random
import re
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from chats import save, say, turns
from helpers import EOS, PAD, SlowTokenizer, arguments, jsonl, number_tokenizer, text, write

import hf_multifile
from hf_multifile import (
    UNKNOWN_STEPS,
    Batching,
    ExactStepsCallback,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    mix,
)

STEP, EDITED_STEP = 3, 5  # of the checkpoint, and of the one after an edit
FIRST_WORD, VOCABULARY = 20, 13_000  # lower ids are special tokens, or those of the template
TEMPLATE = (
    "{% for m in messages %}<s> {{ {'user': 6, 'assistant': 7}.get(m.role, 8) }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> 7 {% endif %}"
)


@functools.cache
def tokenizer(wrap=None):
    return number_tokenizer(wrap, VOCABULARY, chat_template=TEMPLATE)


class SlowWords(SlowTokenizer):
    """It takes so long while recording that the checkpoint of a stream is older than the end of tokenizing."""

    vocab_size = VOCABULARY

    def get_vocab(self):
        return {str(id_): id_ for id_ in range(VOCABULARY)}

    def _convert_token_to_id(self, token):
        return int(token) if token.isdecimal() else 3


def write_files():
    # With this seed no row is an EOS alone, which would repeat the token before it as context.
    rng, ids = random.Random(1), itertools.count(FIRST_WORD)

    def texts(count, shortest=2, longest=14):
        return [text(itertools.islice(ids, rng.randint(shortest, longest))) for _ in range(count)]

    write("a.jsonl", jsonl(first := texts(40)))
    write("b.jsonl", jsonl(texts(30)))
    write("full.jsonl", jsonl(texts(64, 15, 15)))  # with its EOS each fills a row, and the rows fill every step
    write("long.txt", long := texts(1, 9000, 9000)[0])
    write("edited/a.jsonl", jsonl([*first[8:20], *texts(9), *first[24:]]))
    write("edited/long.txt", f"{long} {texts(1)[0]}")
    write("pairs.tsv", "".join(f"{a}\t{b}\n" for a, b in zip(texts(30, 2, 6), texts(30, 2, 6), strict=True)))
    save(chats := [turns(*texts(rng.choice([2, 4]), 1, 3)) for _ in range(30)], "chat.jsonl")
    # These are for the runs whose rows a later release has corrected.
    write("ended.tsv", Path("pairs.tsv").read_text().replace("\n", " </s>\n", 3))
    write("wrapped.jsonl", jsonl([f"<s> {each} </s>" if at < 3 else each for at, each in enumerate(first)]))
    save([*chats, [say("user", "9"), say("assistant", "10 </s>")]], "ended.jsonl")


def rows(files="a.jsonl", size=16, wrap=None, **options):
    return MultiFileDataset(files, tokenizer(wrap), size, **{"drop_remainder": False} | options)


def pairs(file, wrap="$A </s>"):
    return MultiFilePairDataset(file, tokenizer(wrap), 16)


def phases():
    """Each phase takes all of one source."""
    sources = {"a": rows("a.jsonl"), "b": rows("b.jsonl")}
    return mix(sources, {"a": 1, "b": 0}).then({"b": 1})


def edited(is_edited):
    folder = "edited/" if is_edited else ""
    return mix({"short": rows(f"{folder}a.jsonl", 256), "long": rows(f"{folder}long.txt", 256)})


# Each run is a dataset, the files whose every token it serves, and the trainer's settings.
RUNS = {
    "fixed size": (rows, ["a.jsonl"], {"accumulation": 2, "batch": 2}),
    "second epoch": (lambda: rows(size=64), ["a.jsonl"], {"epochs": 3}),
    "sequential": (rows, ["a.jsonl"], {"train_sampling_strategy": "sequential"}),
    "token budget": (lambda: rows(chunking="split"), ["a.jsonl"], {"batching": Batching(48, pool_size=16)}),
    "tokens per step": (lambda: rows(chunking="split"), ["a.jsonl"], {"batching": Batching(32, tokens_per_step=50)}),
    "packed": (lambda: rows(chunking="pack"), ["a.jsonl"], {}),
    "masked": (lambda: rows(wrap="<s> $A </s>", mlm=True), ["a.jsonl"], {"model": "bert"}),
    "mix": (lambda: mix([rows("a.jsonl"), rows("b.jsonl")]), ["a.jsonl", "b.jsonl"], {}),
    "stream": (lambda: rows("full.jsonl").stream(min_pool_size=8), ["full.jsonl"], {}),
    "early stream": (
        lambda delay=0: MultiFileDataset("full.jsonl", SlowWords(delay), 16, num_proc=1).stream(min_pool_size=4),
        ["full.jsonl"],
        {"lr_scheduler_type": "constant", "batch": 2},
    ),
    "stock": (rows, ["a.jsonl"], {"is_stock": True}),
    "stock stream": (
        lambda: rows("full.jsonl").stream(min_pool_size=8),
        ["full.jsonl"],
        {"is_stock": True, "max_steps": UNKNOWN_STEPS},
    ),
    "split by row": (lambda: rows().train_test_split(0.2, by="row"), ["a.jsonl"], {}),
    "split by document": (lambda: rows().train_test_split(0.2, by="document"), ["a.jsonl"], {}),
    "chat": (lambda: MultiFileChatDataset("chat.jsonl", tokenizer(), 32), ["chat.jsonl"], {}),
    "pairs": (lambda: pairs("pairs.tsv"), ["pairs.tsv"], {"model": "t5"}),
}
SINCE_0_3 = {
    "first phase": (phases, ["a.jsonl", "b.jsonl"], {}),
    "second phase": (phases, ["a.jsonl", "b.jsonl"], {"batch": 12}),
    "without a record": (rows, ["a.jsonl"], {"on_changed_data": "never"}),
    "before an edit": (lambda: edited(False), ["a.jsonl", "long.txt"], {}),
}
AFTER_AN_EDIT = (lambda: edited(True), ["edited/a.jsonl", "edited/long.txt"], {})
CORRECTED = {
    "targets without EOS": (lambda: pairs("pairs.tsv", wrap=None), ["pairs.tsv"], {"model": "t5"}),
    "pairs with EOS": (lambda: pairs("ended.tsv"), ["ended.tsv"], {"model": "t5"}),
    "wrapped masked": (lambda: rows("wrapped.jsonl", wrap="<s> $A </s>", mlm=True), ["a.jsonl"], {"model": "bert"}),
    "answer with EOS": (lambda: MultiFileChatDataset("ended.jsonl", tokenizer(), 32), ["ended.jsonl"], {}),
}


def blank_model(kind):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    if kind == "t5":
        sizes = {"d_model": 2, "d_kv": 2, "d_ff": 2, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": PAD}
    else:
        sizes = {"hidden_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 2}
    auto = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(kind, "AutoModelForCausalLM")
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **ids, **sizes))
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def trainer_for(dataset, model="gpt2", is_stock=False, batching=None, on_changed_data=None, **settings):
    args = arguments("out", **{"epochs": 1, "learning_rate": 1e-9, "save_strategy": "no"} | settings)
    train = dataset["train"] if isinstance(dataset, dict) else dataset
    if is_stock:
        return transformers.Trainer(blank_model(model), args, train.collator(), train, callbacks=[ExactStepsCallback()])
    options = {"on_changed_data": on_changed_data} if on_changed_data else {}
    return MultiFileTrainer(blank_model(model), args, train_dataset=train, batching=batching, **options)


def train(trainer, checkpoint=None):
    """Return the ids that each step trained on."""
    steps = {}

    def note(module, args, batch):
        if module.training:
            ids, labels = batch["input_ids"], batch["labels"]
            if module.config.is_encoder_decoder:
                ids = torch.cat([ids, labels], dim=1)
            else:  # the label tells what a masked token was
                ids = labels.where(labels != -100, ids)
            steps.setdefault(trainer.state.global_step + 1, []).extend(ids[ids >= FIRST_WORD].tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(checkpoint)
    return steps


def ids_of(text):
    return {id_ for id_ in map(int, re.findall(r"\d+", text)) if id_ >= FIRST_WORD}


def ids_in(files):
    return ids_of(" ".join(Path(file).read_text() for file in files))


def expected(dataset, files, settings):
    """Count how often a whole run serves each id of the files. It serves none of a test split."""
    held_out = (
        {id_ for item in dataset["test"] for id_ in item["input_ids"].tolist()} if isinstance(dataset, dict) else set()
    )
    return Counter(dict.fromkeys(ids_in(files) - held_out, settings.get("epochs", 1)))


def record(name, dataset, settings, step=STEP, checkpoint=None):
    """Train, keep one checkpoint, and return the ids of the steps up to it and of those after it."""
    steps = train(trainer_for(dataset, **settings, save_strategy="steps", save_steps=step), checkpoint)
    shutil.move(f"out/checkpoint-{step}", f"checkpoints/{name}")
    os.remove(f"checkpoints/{name}/training_args.bin")  # a resume does not read it
    shutil.rmtree("out")
    assert max(steps) > step, name
    return ([id_ for at in steps if (at <= step) == is_before for id_ in steps[at]] for is_before in (True, False))


def main():
    target, is_0_2 = Path(sys.argv[1]).absolute(), hf_multifile.__version__ == "0.2.0"
    importlib.import_module(f"hf_multifile.reading.{'slicing' if is_0_2 else 'slices'}").PART_BYTES = 400
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_MULTIFILE_CACHE"] = "cache"
        write_files()
        served = {}
        for name, (make, files, settings) in (RUNS | CORRECTED | ({} if is_0_2 else SINCE_0_3)).items():
            dataset = make(0.02) if name == "early stream" else make()
            served[name], later = record(name, dataset, settings)
            found, wanted = Counter(served[name] + later), expected(dataset, files, settings)
            assert found == wanted, (name, found - wanted, wanted - found)
        assert '"tokenized"' in Path("checkpoints/early stream/trainer_state.json").read_text()
        if not is_0_2:
            start = {"on_changed_data": "continue"}, EDITED_STEP, "checkpoints/before an edit"
            served["after an edit"] = served["before an edit"] + next(record("after an edit", edited(True), *start))
        write("served.json", json.dumps({name: sorted(ids) for name, ids in served.items()}))
        shutil.rmtree("cache")
        with tarfile.open(target, "w:xz", format=tarfile.GNU_FORMAT) as archive:
            for name in sorted(os.listdir()):
                archive.add(name)


if __name__ == "__main__":
    main()
