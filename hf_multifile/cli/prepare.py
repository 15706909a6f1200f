"""Runs `hf-multifile prepare`. Its flags, and the way from them to the datasets, also serve `inspect`."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from transformers import HfArgumentParser

from hf_multifile.arguments import DataArguments, RecordFlags, RowFlags, SourceFlags, StreamFlags
from hf_multifile.checks import require
from hf_multifile.cli import COMMANDS, as_json
from hf_multifile.data.rows import Rows
from hf_multifile.options import CacheOptions, CollatorFlags, FileOptions
from hf_multifile.tokens.tokenizer import load
from hf_multifile.training.batching import Batching

_HEADINGS: dict[Any, str] = {
    SourceFlags: "Which data to use, and how much of it",
    FileOptions: "How files are read",
    RowFlags: "How documents become rows",
    RecordFlags: "Pairs and conversations",
    CacheOptions: "The token cache",
    CollatorFlags: "Padding and masking",
    StreamFlags: "Training while the files are tokenized",
    Batching: "How rows form batches",
}


def run(argv: list[str]) -> str:
    """Tokenize the datasets that the flags describe, and return their reports as text or JSON."""
    parser = DataParser("prepare", [DataArguments])
    parser.add_argument("--dask_scheduler", metavar="ADDRESS", help="Tokenize on this Dask cluster.")
    data, flags = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints is no part of the result
        datasets = build_datasets(data, flags, seed=0)
        with _executor(flags.dask_scheduler) as executor:
            reports = {name: rows.prepare(executor) for name, rows in datasets.items()}
    if flags.json:
        return as_json({name: {"report": report.to_dict()} for name, report in reports.items()})
    return "\n".join(f"{name}\n{report}\n" for name, report in reports.items())


class DataParser(HfArgumentParser):
    """Parses the flags of a command that builds datasets. Its help lists the dataclasses' flags under headings."""

    def __init__(self, command: str, classes: list[Any]) -> None:
        self.groups: dict[Any, Any] = {}
        usage = "%(prog)s --tokenizer NAME --train_data_files PATTERN [options]"
        super().__init__(classes, prog=f"hf-multifile {command}", usage=usage, description=COMMANDS[command])
        add = self.add_argument
        add("--tokenizer", "--tokenizer_name", "--model_name_or_path", required=True, help="Load this name or folder.")
        add("--target_tokenizer", help="Tokenize the targets of pairs with this tokenizer.")
        add("--max_target_length", type=int, help="Limit the targets of pairs to this length. Default: --max_length.")
        add("--chat_template", help="With --chat, use this template or template file. Default: the tokenizer's.")
        add("--template_kwargs", metavar="JSON", help="With --chat, give the template these variables.")
        add("--deduplicate", action="store_true", help="Train on each document once, and on none that is evaluated.")
        add("--json", action="store_true", help="Print JSON.")

    def add_argument(self, *flags: str, **settings: Any) -> Any:
        name = settings.get("dest", flags[0].lstrip("-"))
        for kind in _HEADINGS:
            if any(field.name == name for field in dataclasses.fields(kind)):
                if not self.groups:  # all at once, to keep their order; argparse hides an empty one
                    self.groups = {each: self.add_argument_group(heading) for each, heading in _HEADINGS.items()}
                return self.groups[kind].add_argument(*flags, **settings)
        return super().add_argument(*flags, **settings)


def build_datasets(data: DataArguments, flags: argparse.Namespace, seed: int, **given: Any) -> dict[str, Rows]:
    """Return the datasets that the flags describe, under the keys "train" and "eval". Either may be missing."""
    data.streaming = False
    options = {name: value for name in ("chat_template", "template_kwargs") if (value := getattr(flags, name))}
    for name in options:
        require(data.chat or data.train_data_config, "--chat", f"given with --{name}", False)
    if flags.max_target_length is not None:
        require(data.pairs or data.train_data_config, "--pairs", "given with --max_target_length", False)
        options["max_target_length"] = flags.max_target_length
    tokenizers = [load(name) for name in (flags.tokenizer, flags.target_tokenizer) if name]
    built = data.build(
        tokenizers[0], target_tokenizer=tokenizers[-1], seed=seed, deduplicate=flags.deduplicate, **options, **given
    )
    return {name: rows for name, rows in zip(("train", "eval"), built, strict=True) if rows is not None}


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    """Yield the executor of the Dask cluster at `address`, or None if there is no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError('--dask_scheduler needs Dask: pip install "dask[distributed]".') from error
    with Client(address) as client:
        yield client.get_executor(pure=False)
