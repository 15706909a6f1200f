"""The datasets whose tokens a release has cached. `record.py` stores their rows, and the tests ask for them again."""

import dataclasses
import inspect
import os

import fsspec
import torch
import transformers
from chats import byte_tokenizer
from fsspec.implementations.local import LocalFileSystem
from helpers import number_tokenizer, wrapping_tokenizer

import hf_multifile
from hf_multifile import Batching, DataArguments, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix

PART_BYTES = 400
HUB = "hf://datasets/me/data/data/*"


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


def add_optimizer_state(trainer, folder):
    """Complete a checkpoint that was stored without an optimizer to keep it small. Plain SGD has no state to lose."""
    trainer.create_optimizer_and_scheduler(10)
    torch.save(trainer.optimizer.state_dict(), f"{folder}/optimizer.pt")
    torch.save(trainer.lr_scheduler.state_dict(), f"{folder}/scheduler.pt")


def sections(file, name):
    yield from file.read().decode().split("|")


def text(files="files/text", size=16, wrap=False, **options):
    return MultiFileDataset(files, wrapping_tokenizer() if wrap else number_tokenizer(), size, **options)


def pairs(files="files/pairs.tsv", **options):
    return MultiFilePairDataset(files, wrapping_tokenizer(), 12, **{"too_long": "drop"} | options)


def from_flags(flags):
    (data,) = transformers.HfArgumentParser(DataArguments).parse_args_into_dataclasses(flags.split())
    return data.build(number_tokenizer())[0]


def remote():
    names = ("0.txt", "1.txt", "big.jsonl", "zipped.jsonl.gz")
    return text([f"stamped://files/text/{name}" for name in names])


MIXED = "--train_data_files files/text/big.jsonl files/text/long.txt --train_data_weights 2 1 --block_size 16"
PAIRS = "--pairs --train_file files/pairs.tsv"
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
    "head of pairs": lambda: from_flags(f"{PAIRS} --max_length 9 --too_long drop --max_train_samples 9"),
}
SINCE_0_3 = {
    "filters": lambda: text("files/scored.jsonl", filters=[("score", ">=", 2)]),
    "a template": lambda: text("files/scored.jsonl", text_template="{title} {text}"),
    "a sample": lambda: text("files/text/big.jsonl", take_tokens=150, take_seed=1),
    "deduplicated": lambda: text(["files/text/big.jsonl", "files/scored.jsonl"], chunking="split").deduplicate(),
    "the Hub": lambda: text(HUB),
    "conversations": lambda: MultiFileChatDataset("files/chat.jsonl", byte_tokenizer(), 200),
    "packed conversations": lambda: MultiFileChatDataset("files/chat.jsonl", byte_tokenizer(), 200, chunking="pack"),
}


def describe(dataset):
    report = dataset.report.to_dict()
    del report["files_tokenized"]
    return {
        "items": [{key: value.tolist() for key, value in item.items()} for item in dataset],
        "locations": [[list(location) for location in dataset.locate(row)] for row in range(len(dataset))],
        "lengths": dataset.lengths.tolist(),
        "report": report,
    }


def describe_with_splits(dataset):
    train, test = dataset.train_test_split(0.3, seed=1, by="row").values()
    inner = train.train_test_split(0.3, by="row")["test"]
    return {"whole": describe(dataset), "train": describe(train), "test": describe(test), "inner": describe(inner)}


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
