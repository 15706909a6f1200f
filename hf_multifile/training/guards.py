"""Refusing runs that would go wrong in silence: ranks that disagree, and a resume on other data."""

import json
import re
from typing import Any

from accelerate.utils import gather_object

from hf_multifile.training.orders.base import Facts, fixed_size_facts

_BUDGET_SENTENCE = re.compile(
    r"(?P<batches_per_step>\d+) of (?P<batches_per_epoch>\d+) batches, "
    r"max_tokens=(?P<max_tokens>.+), max_rows=(?P<max_rows>.+)"
)
STATE_KEY, STATE_VERSION = "hf_multifile", 2


def check_ranks(fingerprint: str) -> None:
    """A collective: every rank must call it at the same step."""
    found = gather_object([fingerprint])
    if len(set(found)) > 1:
        odd = [rank for rank, other in enumerate(found) if other != found[0]]
        raise ValueError(
            f"Rank(s) {odd} have other rows than rank 0 (another fingerprint), so some would be lost or repeated. "
            "Give every rank the same files, tokenizer and options; the Trainer divides the rows itself. "
            "To go on regardless, leave out ExactStepsCallback."
        )


def check_resume(args: Any, state: Any, **facts: Any) -> None:
    """Compare `facts` with those in the checkpoint, and put them into later checkpoints."""
    stored = _upgraded(state.stateful_callbacks.get(STATE_KEY, {"version": STATE_VERSION}))
    for name, value in facts.items():
        if stored.get(name, value) != value and not args.ignore_data_skip:
            what = "other rows" if name == "fingerprint" else f"another {name.replace('_', ' ')}"
            raise ValueError(
                f"The checkpoint was trained with {what} ({stored[name]}, now {value}), so its place in the epoch "
                "means nothing here. Restore that, or set ignore_data_skip=True to go on from the start of the epoch."
            )
    state.stateful_callbacks[STATE_KEY] = stored | facts


def _upgraded(stored: Facts) -> Facts:
    """Version 1 had only `global_batch` for the order: a number of rows, or a sentence about a token budget."""
    if stored["version"] > STATE_VERSION:
        raise ValueError("The checkpoint was written by a newer hf_multifile. Upgrade to resume it.")
    facts = stored | {"version": STATE_VERSION}
    if stored["version"] == 1 and "global_batch" in stored:
        if match := _BUDGET_SENTENCE.fullmatch(str(facts.pop("global_batch"))):
            numbers = {name: json.loads(text.replace("None", "null")) for name, text in match.groupdict().items()}
            return facts | {"batching": "budget", **numbers}
        return facts | fixed_size_facts(stored["global_batch"])
    return facts
