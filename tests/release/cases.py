"""What a release is asked, through its public surface. `record.py` stores its answers, and the test asks again."""

import dataclasses
import inspect
import itertools
import os

import fsspec
import torch
import transformers
from fsspec.implementations.local import LocalFileSystem
from helpers import arguments, number_tokenizer, wrapping_tokenizer

import hf_multifile
from hf_multifile import (
    Batching,
    DataArguments,
    ExactStepsCallback,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    TokenBatchSampler,
    mix,
)

PART_BYTES = 400
CHECKPOINT_STEP = 5


class Stamped(LocalFileSystem):
    """The current folder as a remote store. A memo is keyed by paths and stamps, which here are the same anywhere."""

    protocol = "stamped"
    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("stamped://")

    def unstrip_protocol(self, name):
        return f"stamped://{name}"

    def info(self, path, **options):
        path = self._strip_protocol(path)
        return {"name": path, "type": "file", "size": os.path.getsize(path), "ETag": "1"}


fsspec.register_implementation("stamped", Stamped, clobber=True)


def sections(file, name):
    yield from file.read().decode().split("|")


def text(files="files/text", size=16, wrap=False, **options):
    return MultiFileDataset(files, wrapping_tokenizer() if wrap else number_tokenizer(), size, **options)


def pairs(files="files/pairs.tsv", **options):
    return MultiFilePairDataset(files, wrapping_tokenizer(), 12, **options)


def from_flags(flags):
    (data,) = transformers.HfArgumentParser(DataArguments).parse_args_into_dataclasses(flags.split())
    return data.build(number_tokenizer())[0]


def remote():
    names = ("0.txt", "1.txt", "big.jsonl", "zipped.jsonl.gz")
    return text([f"stamped://files/text/{name}" for name in names])


MIXED = "--train_data_files files/text/big.jsonl files/text/long.txt --train_data_weights 2 1 --block_size 16"
DATASETS = {
    "concat": text,
    "concat by paragraph": lambda: text(sample_by="paragraph", add_eos=False, min_tokens=4),
    "concat with overlap": lambda: text(wrap=True, overlap=5, drop_remainder=False),
    "split": lambda: text(chunking="split", overlap=2),
    "truncate": lambda: text(size=8, chunking="truncate", min_tokens=3),
    "pack": lambda: text(size=32, chunking="pack", sample_by="line"),
    "masked concat": lambda: text(wrap=True, mlm=True, overlap=3, drop_remainder=False),
    "masked split": lambda: text(size=8, wrap=True, mlm=True, chunking="split"),
    "masked truncate": lambda: text(size=8, wrap=True, mlm=True, chunking="truncate"),
    "skipped records": lambda: text("files/bad.jsonl", on_bad_record="skip"),
    "a reader": lambda: text("files/own.bar", reader=sections, reader_version=1),
    "remote": remote,
    "pairs": pairs,
    "truncated pairs": lambda: pairs(too_long="truncate", min_tokens=2, source_prefix="7 "),
    "named pairs": lambda: pairs("files/pairs.csv", columns=("en", "de")),
    "aligned pairs": lambda: pairs("files/pairs.en", target_files="files/pairs.de"),
    "sources alone": lambda: pairs("files/pairs.en"),
    "mix": lambda: mix([text("files/text/big.jsonl", overlap=2), text("files/text/long.txt")], [1, 2], seed=3),
    "repeated mix": lambda: mix([pairs(), pairs("files/pairs.csv", columns=("de", "en"))], [1, 3], total_tokens=700),
    "head": lambda: from_flags("--train_data_files files/text --block_size 16 --overlap 2 --max_train_samples 30"),
    "head of a mix": lambda: from_flags(f"{MIXED} --max_train_samples 20"),
    "head of pairs": lambda: from_flags("--pairs --train_file files/pairs.tsv --max_length 9 --max_train_samples 9"),
}


def describe(dataset):
    report = dataset.report.to_dict()
    del report["files_tokenized"]
    return {
        "items": [{key: value.tolist() for key, value in item.items()} for item in dataset],
        "locations": [[list(location) for location in dataset.locate(row)] for row in range(len(dataset))],
        "lengths": dataset.lengths.tolist(),
        "fingerprint": dataset.fingerprint,
        "report": report,
    }


def describe_with_splits(dataset):
    train, test = dataset.train_test_split(0.3, seed=1).values()
    inner = train.train_test_split(0.3)["test"]
    return {"whole": describe(dataset), "train": describe(train), "test": describe(test), "inner": describe(inner)}


BATCHINGS = {
    "pool": Batching(60, pool_size=16),
    "global": Batching(60, max_rows=5, sort="global", shuffle_batches=False),
    "sum": Batching(50, sort="none", batch_cost="sum", allow_overshoot=True),
    "drop_last": Batching(max_rows=7, drop_last=True),
}


def batches(batching):
    """Of two epochs on two ranks."""
    lengths, found = DATASETS["split"]().lengths, []
    for epoch, rank in itertools.product((0, 1), (0, 1)):
        sampler = TokenBatchSampler(lengths, batching, seed=7, num_replicas=2, rank=rank)
        sampler.set_epoch(epoch)
        found.append(list(sampler))
    return found


def stream_rows():
    return [item["input_ids"].tolist() for item in itertools.islice(text().stream(4, 16, seed=2), 300)]


RUNS = ("stock", "fixed", "budget", "stream")


def trainer_for(run, **settings):
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=4, n_layer=1, n_head=1, **dropouts)
    model = transformers.GPT2LMHeadModel(config)
    settings = {"batch": 6, "accumulation": 2, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1} | settings
    args = arguments(f"runs/{run}", **settings)
    if run == "stock":
        dataset = text()
        return transformers.Trainer(model, args, dataset.collator(), dataset, callbacks=[ExactStepsCallback()])
    if run == "budget":
        return MultiFileTrainer(model, args, train_dataset=DATASETS["split"](), batching=Batching(90, pool_size=32))
    return MultiFileTrainer(model, args, train_dataset=text().stream(4, 16) if run == "stream" else text())


def train(trainer, checkpoint=None):
    """Each batch with its step, and each step's loss."""
    seen = []

    def note(module, args, kwargs):
        seen.append([trainer.state.global_step, kwargs["input_ids"].tolist()])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(checkpoint)
    return {"batches": seen, "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log]}


def located_steps(run):
    trainer = trainer_for(run)
    return [[list(location) for location in trainer.locate_step(step, 2)] for step in (1, 4, 9)]


def parameters(function):
    """The name, kind and default of each named parameter."""
    named = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in named]


def surface():
    """The parameters of every exported function, class and method that the package itself defines; and the flags."""
    found = {}
    for name in hf_multifile.__all__:
        value = getattr(hf_multifile, name)
        found[name] = parameters(value) if callable(value) else None
        own = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("hf_multifile")]
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in {member for kind in own for member in vars(kind) if not member.startswith("_")} - fields:
            method = getattr(value, member)
            found[f"{name}.{member}"] = parameters(method) if callable(method) else None
    usage = transformers.HfArgumentParser([DataArguments, Batching]).format_help()
    return found | {word.rstrip(","): None for word in usage.split() if word.startswith("--") and word[-1] != "."}
