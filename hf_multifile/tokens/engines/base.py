"""What every engine can do."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

from hf_multifile.tokens.ragged import Ragged

Batch = TypeVar("Batch")
Done = TypeVar("Done")


class Engine(abc.ABC):
    """Turns texts into the tokenizer's ids. Its constructor raises ValueError for a tokenizer that it does not take."""

    name: str
    batch_chars: int  # how much text to hand over at once

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """May raise ValueError, and the tokenizer then encodes these texts."""

    def map(self, work: Callable[[Batch], Done], batches: list[Batch]) -> list[Done]:
        """Run `work`, which calls `encode`, on each batch."""
        return [work(batch) for batch in batches]

    @abc.abstractmethod
    def close(self) -> None: ...


def stages(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Those of a normalizer or pre-tokenizer, as the tokenizers library writes it."""
    if step and step["type"] == "Sequence":
        return [inner for outer in step.get("normalizers") or step.get("pretokenizers", ()) for inner in stages(outer)]
    return [step] if step else []
