"""Weights a batch's loss by its share of the step's targets, whichever method of a subclass computes it."""

from collections.abc import Callable
from typing import Any

import torch

from hf_multifile.compat import overriding


class Weighting:
    """Applies the weight to what `compute_loss` returns. In a step without that, it applies it to the backward."""

    def __init__(self) -> None:
        self._weight: torch.Tensor | None = None  # of the batch that is running
        self._is_applied = False

    def run(self, training_step: Callable[[], torch.Tensor], weight: torch.Tensor, accelerator: Any) -> torch.Tensor:
        """Run a batch forward and backward, and return its weighted loss."""
        backward = accelerator.backward

        def weighted_backward(loss: torch.Tensor, **options: Any) -> None:
            backward(loss if self._is_applied else loss * weight, **options)

        self._weight, self._is_applied = weight, False
        try:
            with overriding(accelerator, {"backward": weighted_backward}):
                loss = training_step()
        finally:
            self._weight = None
        return loss if self._is_applied else loss * weight

    def compute_loss(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weight, self._weight = self._weight, None  # a method that calls itself is weighted once
        try:
            result = compute_loss(*args, **kwargs)
        finally:
            self._weight = weight
        if weight is None:
            return result
        self._is_applied = True
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight
