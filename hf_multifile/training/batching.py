"""Batching: the options for batches by token budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hf_multifile.checks import require
from hf_multifile.options import Options, WithFlag, option, strict_init


@strict_init
@dataclass
class Batching(Options):
    """How rows form batches.

    It also serves as flags for `HfArgumentParser`.
    """

    max_tokens: WithFlag[int | float | None, int | None] = option(
        None, "The budget of one batch on one device, in units of batch_cost."
    )
    max_rows: int | None = option(None, "The most rows in one batch on one device.")
    sort: Literal["pool", "global", "none"] = option("pool", "Where rows are sorted by length before they are batched.")
    pool_size: int = option(10_000, "Rows that are sorted together.")
    shuffle: bool | None = option(None, "Shuffle rows. Default: in training only.", nargs="?", const=True)
    shuffle_batches: bool | None = option(None, "Shuffle batches. Default: as shuffle.", nargs="?", const=True)
    drop_last: bool = option(False, "Drop the last partial batch, and batches that the ranks cannot share.")
    allow_overshoot: bool = option(False, "Keep the row that crosses the budget.")
    batch_cost: WithFlag[str | Callable, str] = option(
        "padded", 'Either "padded" (rows x longest) or "sum" of the lengths.'
    )
    tokens_per_step: WithFlag[int | float | None, int | None] = option(
        None, "Tokens in an optimizer step, on all ranks together. The run is then the same on any hardware."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_tokens", "max_rows", "pool_size", "tokens_per_step"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, name, "at least 1", getattr(self, name))
        known = callable(self.batch_cost) or self.batch_cost in ("padded", "sum")
        require(known, "batch_cost", '"padded", "sum" or a function of the lengths', self.batch_cost)

    @property
    def has_limit(self) -> bool:
        return bool(self.max_tokens or self.max_rows)
