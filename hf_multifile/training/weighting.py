"""Each batch's weight in its step: its share of the target tokens, over accumulation and ranks."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Weighting:
    """It follows the step that is running."""

    shifts_labels: bool  # as a causal model does, which never predicts position 0
    token_weight: torch.Tensor | None = None  # None if the step has no labels
    step_targets: torch.Tensor | None = None  # on all ranks

    def targets(self, batch: Any) -> torch.Tensor:
        """How many labels the loss is a mean over."""
        return (batch["labels"][..., 1:] if self.shifts_labels else batch["labels"]).ne(-100).sum()

    def begin_step(self, batches: list[Any], scale: int, accelerator: Any, device: Any) -> None:
        """The weights of the step's batches on all ranks then sum to `scale`. A collective."""
        self.token_weight = None
        if batches and "labels" in batches[0]:
            total = accelerator.reduce(torch.stack(list(map(self.targets, batches))).sum().to(device), "sum")
            self.token_weight, self.step_targets = scale / total.clamp(min=1), total

    def weighted(self, mean_loss: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return mean_loss if self.token_weight is None else mean_loss * (targets * self.token_weight)

    def is_void(self, batch: Any) -> bool:
        """Whether its rows have one token, so that not even a made-up label would be scored."""
        return self.shifts_labels and batch["labels"].shape[-1] == 1


def with_a_target(batch: Any, targets: torch.Tensor) -> dict[str, Any]:
    """A batch without targets gets a made-up one, since the mean of nothing is NaN even at weight 0."""
    labels = batch["labels"].clone()
    labels.view(-1)[-1:].masked_fill_(targets == 0, 0)
    return {**batch, "labels": labels}
