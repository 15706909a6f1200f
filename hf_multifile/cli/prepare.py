"""Runs `hf-multifile prepare`. Its way from the flags to the datasets also serves `inspect`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from hf_multifile.arguments import DataArguments
from hf_multifile.cli import as_json
from hf_multifile.cli.flags import Parser, TokenFlags, build_datasets, data_of, model_config
from hf_multifile.data.rows import Rows


def run(argv: list[str]) -> str:
    """Tokenize the datasets that the flags describe, and return their reports as text or JSON."""
    parser = Parser("prepare", [TokenFlags, DataArguments])
    parser.add_argument("--dask_scheduler", metavar="ADDRESS", help="Tokenize on this Dask cluster.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    flags = parser.parse(argv)
    with parser.respelling(), contextlib.redirect_stdout(sys.stderr):  # what a library prints is no part of the result
        datasets = datasets_of(*data_and_config(flags), flags)
        with _executor(flags.dask_scheduler) as executor:
            reports = {name: rows.prepare(executor) for name, rows in datasets.items()}
    if flags.json:
        return as_json({name: {"report": report.to_dict()} for name, report in reports.items()})
    return "\n".join(f"{name}\n{report}\n" for name, report in reports.items())


def data_and_config(flags: argparse.Namespace) -> tuple[DataArguments, Any]:
    """Return the data flags, and the model's config if there is one. A tokenizer alone will do."""
    config, flags.streaming = None, False
    with contextlib.suppress(OSError, ValueError):
        config = flags.model_name_or_path and model_config(flags)
    return data_of(flags, config), config


def datasets_of(data: DataArguments, config: Any, flags: argparse.Namespace, **given: Any) -> dict[str, Rows]:
    """Return the datasets under the keys "train" and "eval". Either may be missing."""
    built = build_datasets(data, flags, config, **given)[1:]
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
