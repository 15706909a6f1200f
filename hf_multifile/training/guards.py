"""Refusing runs that would go wrong in silence: ranks that disagree, and a resume on other data."""

from typing import Any

from accelerate.utils import gather_object

STATE_KEY, STATE_VERSION = "hf_multifile", 1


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
    stored = state.stateful_callbacks.setdefault(STATE_KEY, {"version": STATE_VERSION})
    for name, value in facts.items():
        if stored.get(name, value) != value and not args.ignore_data_skip:
            what = "other rows" if name == "fingerprint" else f"another {name.replace('_', ' ')}"
            raise ValueError(
                f"The checkpoint was trained with {what} ({stored[name]}, now {value}), so its place in the epoch "
                "means nothing here. Restore that, or set ignore_data_skip=True to go on from the start of the epoch."
            )
    stored.update(facts)
