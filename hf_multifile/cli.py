"""The `hf-multifile` command: prepare, inspect and cache."""

import argparse
import contextlib
import inspect
import io
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from transformers import HfArgumentParser

from hf_multifile import __version__
from hf_multifile.arguments import DataArguments
from hf_multifile.cache import upkeep
from hf_multifile.cache.folder import cache_root
from hf_multifile.checks import require
from hf_multifile.data.base import Rows, table_of
from hf_multifile.data.collators import Padding
from hf_multifile.tokens import definition
from hf_multifile.training.batching import Batching
from hf_multifile.training.ordering import training_order
from hf_multifile.training.orders.base import Team

_COMMANDS = {
    "prepare": "tokenize ahead of time",
    "inspect": "show the report, row lengths, some rows and the exact step count",
    "cache": "list, verify or prune the token cache",
}


class _GroupingParser(HfArgumentParser):
    """Lists each flag under the first sentence of the docstring of the dataclass that declares it."""

    def __init__(self, classes: list[Any], **settings: Any) -> None:
        kinds = [kind for outer in classes for kind in outer.__mro__]
        self.titles = {name: kind.__doc__.split(".")[0] for kind in kinds for name in inspect.get_annotations(kind)}
        self.groups: dict[str, Any] = {}
        super().__init__(classes, usage="%(prog)s --tokenizer NAME --train_data_files PATTERN [options]", **settings)

    def add_argument(self, *flags: str, **settings: Any) -> Any:
        title = self.titles.get(settings.get("dest", flags[0].lstrip("-")))
        if title is None:
            return super().add_argument(*flags, **settings)
        if not self.groups:  # in the order of the classes; the fields come in reverse
            self.groups = {each: self.add_argument_group(each) for each in dict.fromkeys(self.titles.values())}
        return self.groups[title].add_argument(*flags, **settings)


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:<10}{text}" for name, text in _COMMANDS.items())
    parser = argparse.ArgumentParser("hf-multifile", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("--version", action="version", version=f"hf-multifile {__version__}")
    argv = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(argv[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack characters of the rows
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        (_cache if command == "cache" else _data)(command, argv[1:])
    except (OSError, ValueError, ImportError, IndexError) as error:
        print(f"hf-multifile: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hf-multifile: interrupted. The finished pieces are kept.", file=sys.stderr)
        return 130
    return 0


def _data(command: str, argv: list[str]) -> None:
    classes = [DataArguments, Batching] if command == "inspect" else [DataArguments]
    parser = _GroupingParser(classes, prog=f"hf-multifile {command}", description=_COMMANDS[command])
    parser.add_argument(
        "--tokenizer", "--tokenizer_name", "--model_name_or_path", required=True, help="A name or folder."
    )
    parser.add_argument("--target_tokenizer", help="For pairs whose targets have their own.")
    parser.add_argument("--chat_template", help="With --chat: a template, or its file. Default: the tokenizer's.")
    parser.add_argument("--template_kwargs", metavar="JSON", help="With --chat: the template's variables.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    if command == "prepare":
        parser.add_argument("--dask_scheduler", metavar="ADDRESS", help="Tokenize on this Dask cluster.")
    else:
        parser.add_argument("--row", type=int, nargs="+", help="Rows to decode and locate. Default: three.")
        run = parser.add_argument_group("The run whose steps are counted")
        run.add_argument("--per_device_train_batch_size", "--batch_size", type=int, default=8, help="Rows a batch.")
        run.add_argument("--gradient_accumulation_steps", type=int, default=1, help="Batches a step.")
        run.add_argument("--num_replicas", "--ranks", type=int, default=1, help="Processes that train.")
        run.add_argument("--num_train_epochs", "--epochs", type=float, default=3.0, help="Passes over the rows.")
        run.add_argument("--seed", type=int, default=42, help="The run's; a mix and a token budget depend on it.")
    data, *batching, flags = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    data.streaming = False
    tokenizers = [definition.load(name) for name in (flags.tokenizer, flags.target_tokenizer) if name]
    chat = {name: value for name in ("chat_template", "template_kwargs") if (value := getattr(flags, name))}
    require(data.chat or not chat, "--chat", f"given with --{next(iter(chat), '')}", False)
    built = data.build(tokenizers[0], target_tokenizer=tokenizers[-1], seed=getattr(flags, "seed", 0), **chat)
    datasets = {name: rows for name, rows in zip(("train", "eval"), built, strict=True) if rows is not None}
    with _executor(getattr(flags, "dask_scheduler", None)) as executor:
        reports = {name: rows.prepare(executor) for name, rows in datasets.items()}
    results: dict[str, Any] = {name: {"report": report.to_dict()} for name, report in reports.items()}
    if command == "inspect":
        name, rows = next(iter(datasets.items()))
        shown = flags.row or sorted({0, len(rows) // 2, len(rows) - 1})
        results[name] |= {
            "histogram": _histogram(rows.lengths),
            "rows": [_row(rows, row, tokenizers, data.chat) for row in shown],
        }
        if name == "train":
            padding = Padding(table_of(rows).longest if data.pad_to_max_length else 0)
            results[name]["steps"] = _steps(rows, batching[0], flags, padding)
    if flags.json:
        print(json.dumps(results, indent=2))
        return
    for name, result in results.items():
        print(f"{name}\n{reports[name]}\n")
        if "rows" in result:
            _print_inspection(result, whole=bool(flags.row or data.chat))


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError('--dask_scheduler needs Dask: pip install "dask[distributed]".') from error
    with Client(address) as client:
        yield client.get_executor(pure=False)


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    low, high = int(lengths.min()), int(lengths.max())
    step = math.ceil((high - low + 1) / 10)
    counts = np.bincount((lengths - low) // step).tolist() if high > low else [len(lengths)]
    return [
        {"from": low + i * step, "to": min(low + (i + 1) * step - 1, high), "rows": n} for i, n in enumerate(counts)
    ]


def _row(rows: Rows, row: int, tokenizers: list[Any], is_chat: bool) -> dict[str, Any]:
    item = rows[row]
    result = {"row": row, "text": rows.show(row) if is_chat else tokenizers[0].decode(item["input_ids"].tolist())}
    if table_of(rows).format.has_target_text and "labels" in item:
        result["target"] = tokenizers[-1].decode(item["labels"].tolist())
    return result | {"documents": [location._asdict() for location in rows.locate(row)]}


def _steps(rows: Rows, batching: Batching, flags: argparse.Namespace, padding: Padding) -> int:
    size, ranks = flags.per_device_train_batch_size, flags.num_replicas
    require(min(size, ranks) >= 1, "the batch size and the number of ranks", "at least 1", (size, ranks))
    accumulation, epochs = flags.gradient_accumulation_steps, flags.num_train_epochs
    require(accumulation >= 1, "gradient_accumulation_steps", "at least 1", accumulation)
    require(epochs >= 0, "num_train_epochs", "at least 0", epochs)
    budget, team = batching if batching.has_limit or batching.tokens_per_step else None, Team(ranks, accumulation)
    _, order = training_order(rows, budget, size, team, flags.seed, batching.drop_last, padding=padding)
    return math.ceil(epochs * (order.steps or 0))


def _print_inspection(result: dict[str, Any], whole: bool) -> None:
    most = max(bar["rows"] for bar in result["histogram"])
    print("row lengths")
    for bar in result["histogram"]:
        print(f"{bar['from']:>8} to {bar['to']:<8}{bar['rows']:>12,} {'#' * math.ceil(30 * bar['rows'] / most)}")
    for row in result["rows"]:
        print(f"\nrow {row['row']}")
        for document in row["documents"][: None if whole else 3]:
            print(f"  {repr(document['file'])[1:-1]}, line {document['line']}")
        for side in filter(row.get, ("text", "target")):  # repr keeps control characters from the terminal
            print(f"  {side}: {row[side][: None if whole else 200]!r}")
    if "steps" in result:
        print(f"\noptimizer steps: {result['steps']:,}")


def _cache(command: str, argv: list[str]) -> None:
    parser = argparse.ArgumentParser("hf-multifile cache", description=_COMMANDS[command])
    parser.add_argument("action", nargs="?", choices=("list", "verify", "prune"), default="list")
    parser.add_argument("--token_cache_dir", help="Default: as for the datasets.")
    parser.add_argument("--older_than", type=float, default=30, metavar="DAYS", help="Prune what is unused this long.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    flags = parser.parse_args(argv)
    require(flags.older_than >= 0, "--older_than", "at least 0", flags.older_than)
    pruned = upkeep.folders(flags.token_cache_dir) if flags.action == "prune" else []
    freed = sum(upkeep.prune(folder, flags.older_than) for folder in pruned)
    verified = upkeep.folders(flags.token_cache_dir) if flags.action == "verify" else []
    damaged = [str(piece) for folder in verified for piece in upkeep.verify(folder)]
    entries = [upkeep.describe(folder) for folder in upkeep.folders(flags.token_cache_dir)]
    if flags.json:
        print(json.dumps({"caches": entries, "bytes_freed": freed, "damaged": damaged}, indent=2))
        return
    print(cache_root(flags.token_cache_dir))
    for entry in entries:
        print("{bytes:>16,} bytes {pieces:>7,} pieces  {last_used}  {tokenizer!r}".format(**entry))
    if flags.action == "prune":
        print(f"freed {freed / 1e6:,.1f} MB")
    if flags.action == "verify":
        print(*(f"removed the damaged piece {piece}" for piece in damaged), f"{len(damaged)} damaged", sep="\n")
