"""Read-only looks at who is calling, for the facts that the libraries keep from a plugin."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """The call stack, innermost frame first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def wrapped(outer: Any, attribute: str) -> Iterator[Any]:
    """`outer.attribute`, then that object's `attribute`, and so on through every wrapper."""
    while (outer := getattr(outer, attribute, None)) is not None:
        yield outer


def sharded_by_accelerate(inner: Any, attribute: str) -> bool:
    """Whether `inner`, a dataset or batch sampler, is being read by a loader that accelerate divides among ranks."""
    from accelerate.state import GradientState, PartialState

    loader = GradientState().active_dataloader
    return any(layer is inner for layer in wrapped(loader, attribute)) and PartialState().num_processes > 1
