"""Evaluation sums that do not depend on batching, and predictions put back into dataset order."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers.trainer_pt_utils import nested_concat

from hf_multifile.training.loaders import Dealer


class LossSums:
    """Loss and target tokens in float64. It stands in for the label smoother, to note the unsmoothed loss too."""

    def __init__(self, smoother: Any) -> None:
        self.smoother = smoother
        self.unsmoothed: torch.Tensor | None = None
        self.batches: list[tuple[float, float, int]] = []  # mean loss, unsmoothed mean loss, target tokens

    def __call__(self, outputs: Any, labels: torch.Tensor, **options: Any) -> torch.Tensor:
        self.unsmoothed = dataclasses.replace(self.smoother, epsilon=0.0)(outputs, labels, **options)
        return self.smoother(outputs, labels, **options)

    def add(self, loss: torch.Tensor, tokens: int) -> None:
        plain = loss if self.unsmoothed is None else self.unsmoothed
        self.batches.append((loss.item(), plain.item(), tokens) if tokens else (0.0, 0.0, 0))

    def metrics(self) -> dict[str, float]:
        """A collective."""
        own = [math.fsum(batch[at] * batch[2] for batch in self.batches) for at in (0, 1)]
        loss, plain, tokens = map(sum, zip(*gather_object([(*own, sum(b[2] for b in self.batches))]), strict=True))
        if not tokens:
            return {"loss": math.nan, "tokens": 0} if self.batches else {}
        perplexity = math.exp(plain / tokens) if plain / tokens < 700 else math.inf
        return {"loss": loss / tokens, "tokens": tokens, "perplexity": perplexity}


def in_dataset_order(arrays: Any, dealer: Dealer) -> Any:
    """This rank's per-row outputs joined with the other ranks', less the fillers. A collective."""
    if arrays is None:
        return None
    own = np.array([row for batch in dealer for row in batch or [-1]])
    shares = gather_object([(own, arrays)])
    arrays = functools.reduce(nested_concat, (share[1] for share in shares))
    rows = np.concatenate([share[0] for share in shares])
    return _pick(arrays, np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :], len(rows))


def _pick(arrays: Any, order: np.ndarray, size: int) -> Any:
    if isinstance(arrays, tuple | list):
        return type(arrays)(_pick(inner, order, size) for inner in arrays)
    if isinstance(arrays, dict):
        return {key: _pick(inner, order, size) for key, inner in arrays.items()}
    if len(arrays) != size:
        raise ValueError(
            f"A model output has {len(arrays)} entries for {size} rows, so it cannot be put in dataset order. "
            "Leave it out with ignore_keys= or preprocess_logits_for_metrics, and do not flatten batches."
        )
    return arrays[order]
