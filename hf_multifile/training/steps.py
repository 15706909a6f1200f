"""Counting optimizer steps as the Trainer's loop does."""

import math
from collections.abc import Sized

from hf_multifile.checks import require

UNKNOWN_STEPS = 10**9
"""The `max_steps` for a stream. `ExactStepsCallback` replaces it with the count for `num_train_epochs`."""


def steps_per_epoch(batches: int, gradient_accumulation_steps: int) -> int:
    return -(-batches // gradient_accumulation_steps)


def count_training_steps(dataloader: Sized, num_train_epochs: float, gradient_accumulation_steps: int = 1) -> int:
    """The optimizer updates over this dataloader, which must be one rank's share already.

    An epoch's last update may hold fewer batches than the others, and a fractional epoch rounds up.
    """
    require(gradient_accumulation_steps >= 1, "gradient_accumulation_steps", "at least 1", gradient_accumulation_steps)
    require(num_train_epochs >= 0, "num_train_epochs", "at least 0", num_train_epochs)
    try:
        batches = len(dataloader)
    except TypeError as error:
        raise TypeError("The dataloader has no length, so its steps cannot be counted. Use a sized dataset.") from error
    return math.ceil(num_train_epochs * steps_per_epoch(batches, gradient_accumulation_steps))
