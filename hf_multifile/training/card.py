"""Lets transformers write a true model card for our runs."""

import contextlib
from collections.abc import Iterator
from typing import Any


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
