"""Lets transformers write a true model card for our runs."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_multifile.history.run_history import RunHistory


@contextlib.contextmanager
def as_the_card_expects(args: Any, state: Any) -> Iterator[None]:
    """Give every evaluation in the log the same metrics, and put the true number of steps into the arguments.

    The card's table takes its columns from the first evaluation, but a resume may add a source or lose one.
    """
    history, max_steps = state.log_history, args.max_steps
    missing = {name: "No log" for log in history if "eval_loss" in log for name in log}
    state.log_history = [missing | log if "eval_loss" in log else log for log in history]
    if max_steps > 0:  # it may be a stream's placeholder, or have been overridden
        args.max_steps = state.global_step or -1
    try:
        yield
    finally:
        state.log_history, args.max_steps = history, max_steps


def add_training_data(folder: Path) -> None:
    """Say in a folder's card what its run was trained on, if its history tells. No path goes into it."""
    try:
        files, card = RunHistory(folder).files().to_pylist(), (folder / "README.md").read_text("utf-8")
    except (OSError, ValueError):
        return
    lines = ["| source | files | tokens | tokens seen | passes |", "|:--|--:|--:|--:|--:|"]
    for name in dict.fromkeys(entry["source"] for entry in files):
        own = [entry for entry in files if entry["source"] == name]
        tokens, seen = (sum(entry[key] for entry in own) for key in ("tokens", "tokens_seen"))
        shown = re.sub(r"([^\w .-])", r"\\\1", re.split(r"[/\\]", name or "all")[-1])
        lines.append(f"| {shown} | {len(own):,} | {tokens:,} | {seen:,} | {seen / max(tokens, 1):.2f} |")
    heading, table = "## Training and evaluation data\n\n", "\n".join(lines)
    empty = f"{heading}More information needed"
    card = card.replace(empty, heading + table) if empty in card else f"{card}\n{heading}{table}\n"
    (folder / "README.md").write_text(card, "utf-8")
