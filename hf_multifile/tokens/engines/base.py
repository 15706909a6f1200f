"""What every engine can do."""

import abc
import os
from collections.abc import Callable

from hf_multifile.tokens.ragged import Ragged


class Engine(abc.ABC):
    """Turns texts into the tokenizer's ids. Its constructor raises ValueError for a tokenizer that it does not take."""

    name: str
    batch_chars: int  # how much text to hand over at once

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """May raise ValueError, and the tokenizer then encodes these texts."""

    def map(self, work: Callable[[range], Ragged], batches: list[range]) -> list[Ragged]:
        """Run `work`, which calls `encode`, on each batch."""
        return [work(batch) for batch in batches]

    @abc.abstractmethod
    def close(self) -> None: ...


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
