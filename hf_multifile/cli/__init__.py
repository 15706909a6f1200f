"""Runs the `hf-multifile` command.

It imports neither torch nor transformers, so that `--version`, `cache` and `trace` start at once. Each other command
has a module of its own, which is imported only to run it.
"""

import argparse
import importlib
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from hf_multifile import __version__
from hf_multifile.cache.arrays import verify_arrays
from hf_multifile.cache.folder import cache_root, describe, folders, prune, verify
from hf_multifile.checks import require
from hf_multifile.cli.launch import end_with_the_command
from hf_multifile.errors import encodable, printable

COMMANDS = {
    "inspect": "Show what the model will see, what is lost on the way, and the exact step count.",
    "train": "Train a model. The same command again goes on from the last checkpoint.",
    "trace": "Say what a run was trained on, and when.",
    "prepare": "Tokenize ahead of time.",
    "cache": "List, verify or prune the token cache.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, print its result, and return the exit status."""
    end_with_the_command()
    argv = list(sys.argv[1:] if argv is None else argv)
    epilog = "\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser("hf-multifile", epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--version", action="version", version=f"hf-multifile {__version__}")
    command = parser.parse_args(argv[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack characters of the rows
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("hf_multifile"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        run = _run_cache if command == "cache" else importlib.import_module(f"hf_multifile.cli.{command}").run
        if result := run(argv[1:]):
            print(result, flush=True)
    except BrokenPipeError:  # as after `| head`; Python would flush once more when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, ImportError, IndexError) as error:
        _print_message(getattr(error, "respelt", None) or str(error))
        return 1
    except KeyboardInterrupt:
        _print_message("interrupted. The finished pieces are kept.")
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def as_json(value: Any) -> str:
    """Return JSON in ASCII, without the lone surrogates of undecodable file names, which strict parsers refuse."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {escaped(key): escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(escaped, value))
        return encodable(value) if isinstance(value, str) else value

    return json.dumps(escaped(value), indent=2)


def _run_cache(argv: list[str]) -> str:
    parser = argparse.ArgumentParser("hf-multifile cache", description=COMMANDS["cache"])
    parser.add_argument("action", nargs="?", choices=("list", "verify", "prune"), default="list")
    parser.add_argument("--token_cache_dir", help="Use the cache in this folder. Default: as for the datasets.")
    parser.add_argument("--older_than", type=float, default=30, metavar="DAYS", help="Prune what is unused this long.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    flags = parser.parse_args(argv)
    require(flags.older_than >= 0, "--older_than", "at least 0", flags.older_than)
    freed, damaged, unreadable, outcome = 0, [], [], []
    if flags.action == "prune":
        freed = sum(prune(folder, flags.older_than) for folder in folders(flags.token_cache_dir))
        outcome = [f"freed {freed / 1e6:,.1f} MB"]
    elif flags.action == "verify":
        verified = list(map(_verify, folders(flags.token_cache_dir)))
        damaged = [str(piece) for pieces, _ in verified for piece in pieces]
        unreadable = [str(piece) for _, pieces in verified for piece in pieces]
        outcome = [*(f"removed the damaged piece {piece}" for piece in damaged), f"{len(damaged)} damaged"]
        outcome += [f"{len(unreadable)} could not be read"] if unreadable else []
    caches = [describe(folder) for folder in folders(flags.token_cache_dir)]
    if flags.json:
        return as_json({"caches": caches, "bytes_freed": freed, "damaged": damaged, "unreadable": unreadable})
    lines = ["{bytes:>16,} bytes {pieces:>7,} pieces  {last_used}  {tokenizer!r}".format(**each) for each in caches]
    return "\n".join(map(printable, [str(cache_root(flags.token_cache_dir)), *lines, *outcome]))


def _print_message(message: str) -> None:
    """Print to stderr, above the progress bar, and with control characters escaped."""
    tqdm.write("hf-multifile: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_message(printable(record.getMessage()))


def _verify(folder: Any) -> tuple[list[Any], list[Any]]:
    damaged, unreadable = verify(folder)
    return damaged + verify_arrays(folder, delete_all=bool(damaged)), unreadable
