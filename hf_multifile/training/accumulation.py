"""Runs all of a step's batches in one `training_step`, and divides them further when memory runs out.

That is `auto_find_batch_size` for token budgets, and it leaves the run unchanged. The Trainer's own way starts over at
step 0, with the weights that it has trained by then.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import DistributedType, gather_object
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from hf_multifile.data.collators import document_bounds
from hf_multifile.training.batching import Batching
from hf_multifile.training.loader import as_filler

logger = logging.getLogger(__name__)

RunBatch = Callable[[Any], torch.Tensor]  # runs a batch forward and backward, and returns its weighted loss

_LOWERING = 0.9  # of the limit, after running out of memory; accelerate has the same factor


def run_step(batches: list[Any], run_batch: RunBatch, accelerator: Any, model: Any) -> torch.Tensor:
    """Run the batches and sum their losses. The ranks average their gradients in the last, as in the Trainer."""
    always_syncs = (
        accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        or accelerator.distributed_type == DistributedType.DEEPSPEED
    )
    if len(batches) == 1:
        return run_batch(batches[0])
    losses = []
    for batch in batches[:-1]:
        with _accumulating(accelerator), contextlib.nullcontext() if always_syncs else accelerator.no_sync(model):
            losses.append(run_batch(batch))
    return torch.stack([*losses, run_batch(batches[-1])]).sum()


class MemoryLimit:
    """Learns how many tokens, with padding, fit one batch. It cannot serve a model that is sharded over the ranks."""

    def __init__(self, start_over: Callable[[], None]) -> None:
        self.tokens = math.inf
        self._start_over = start_over  # it forgets what the step's batches have recorded
        self._fitted = 1  # the tokens of the largest batch that has run

    def for_evaluation(self, batching: Batching) -> Batching:
        """Return `batching` with a budget that is known to fit, since evaluation does not try again."""
        if self.tokens == math.inf:
            return batching
        return dataclasses.replace(batching, max_tokens=self._fitted, batch_cost="padded", allow_overshoot=False)

    def run_step(self, batches: list[Any], run_batch: RunBatch, accelerator: Any, model: Any) -> torch.Tensor:
        """Run the batches until all fit. A rank repeats its work alone, so no batch that may fail talks to another."""
        with _accumulating(accelerator), accelerator.no_sync(model):
            while (loss := self._attempt(batches, run_batch)) is None:
                model.zero_grad()
                self._start_over()
                clear_device_cache(garbage_collection=True)
                if accelerator.num_processes > 1:  # DistributedDataParallel has sent this step's buffers already
                    model.require_forward_param_sync = False
        if accelerator.num_processes > 1:
            run_batch(as_filler(_divide(batches[0], 0)[0]))  # it averages the ranks' gradients
            self.tokens, self._fitted = map(min, zip(*gather_object([(self.tokens, self._fitted)]), strict=True))
        return loss

    def _attempt(self, batches: list[Any], run_batch: RunBatch) -> torch.Tensor | None:
        """Run the batches within the limit, and sum their losses. Without the memory, lower it and return None."""
        losses = []
        for batch in [small for whole in batches for small in _divide(whole, self.tokens)]:
            try:
                losses.append(run_batch(batch))
            except RuntimeError as error:
                if not should_reduce_batch_size(error) or not _halves(batch):
                    raise
                self.tokens = int(_size(batch) * _LOWERING)
                logger.warning(f"Out of memory at {_size(batch):,} tokens. Lowered max_tokens to {self.tokens:,}.")
                return None
            self._fitted = max(self._fitted, _size(batch))
        return torch.stack(losses).sum()


@contextlib.contextmanager
def _accumulating(accelerator: Any) -> Iterator[None]:
    """Tell accelerate that the step goes on. Without this, DeepSpeed updates the weights after every batch."""
    accelerator.sync_gradients = False
    try:
        yield
    finally:
        accelerator.sync_gradients = True


def _size(batch: Any) -> int:
    return max(batch[key].numel() for key in ("input_ids", "labels") if key in batch)


def _divide(batch: Any, tokens: float) -> list[Any]:
    """Halve a batch again and again, until each part is within `tokens` or cannot be divided."""
    halves = _halves(batch) if _size(batch) > tokens else []
    return [small for half in halves for small in _divide(half, tokens)] or [batch]


def _halves(batch: Any) -> list[Any]:
    """Divide a batch between two rows, or a single packed row between two documents. Return [] if neither works."""
    tensors = {key: value for key, value in batch.items() if torch.is_tensor(value) and "cu_seq_lens" not in key}
    rows = len(batch["labels"])
    if rows > 1:
        middle, axis = (rows + 1) // 2, 0
    elif "position_ids" in batch and len({tensor.shape for tensor in tensors.values()}) == 1:
        starts = (batch["position_ids"][0, 1:] == 0).nonzero().flatten() + 1
        if not len(starts):
            return []
        middle, axis = int(starts[(starts - _size(batch) / 2).abs().argmin()]), 1
    else:
        return []
    divided = {key: tensor.tensor_split([middle], axis) for key, tensor in tensors.items()}
    halves = [{**batch, **{key: both[half] for key, both in divided.items()}} for half in (0, 1)]
    return [half | document_bounds(half["position_ids"]) if "cu_seq_lens_q" in half else half for half in halves]
