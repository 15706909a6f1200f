"""Trainers whose loss and gradient do not depend on how rows are batched. They override public methods only."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import Seq2SeqTrainer, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from hf_multifile.data.base import Rows
from hf_multifile.data.collators import MaskingCollator
from hf_multifile.data.stream import RowStream
from hf_multifile.options import require
from hf_multifile.tokens.store import Location
from hf_multifile.training import loaders
from hf_multifile.training.batching import Batching, TokenBatchSampler
from hf_multifile.training.callback import ExactStepsCallback
from hf_multifile.training.evaluation import LossSums, in_dataset_order
from hf_multifile.training.steps import UNKNOWN_STEPS, steps_per_epoch

_Base: Any = Trainer if TYPE_CHECKING else object


class MultiFileTrainerMixin(_Base):
    """Put it before any Trainer subclass. It takes the usual arguments, and `batching`.

    It picks the collator, adds `ExactStepsCallback`, weights the gradient by target tokens over accumulation and ranks,
    and reports `eval_loss` per target token. Every row is served once, and predictions come in dataset order.
    """

    def __init__(self, *args: Any, batching: Batching | None = None, **kwargs: Any) -> None:
        given = dict(zip(("model", "args", "data_collator", "train_dataset"), args, strict=False)) | kwargs
        if isinstance(given.get("train_dataset"), RowStream):
            require(given.get("args"), "args", "given with a stream", None)
            if given["args"].max_steps <= 0:
                given["args"].max_steps = UNKNOWN_STEPS
        super().__init__(*args, **kwargs)
        self.batching = None if batching == Batching() else batching
        self._picks_collator = given.get("data_collator") is None
        self._step_weight: torch.Tensor | None = None
        self._sums: LossSums | None = None
        self.loss_is_scaled_for_ga = None
        # Asked now, while only PEFT or torch.compile can have wrapped the model.
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        base = getattr(base, "_orig_mod", base)
        self._shifts_labels = any(
            kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(base).__mro__
        )
        self._refuse_modes()
        if self._picks_collator and isinstance(self.train_dataset, Rows | RowStream):
            self.data_collator = self.train_dataset.collator(
                model=self.model if self._is_pairs(self.train_dataset) else None
            )
        if not any(isinstance(callback, ExactStepsCallback) for callback in self.callback_handler.callbacks):
            self.add_callback(ExactStepsCallback())

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if isinstance(self.train_dataset, RowStream):
                self.train_dataset.close()

    def locate_step(self, step: int, num_replicas: int | None = None) -> list[Location]:
        """The documents behind an optimizer step, on all ranks. `step` counts from 1, as in the logs.

        It is computed, so a new trainer with the run's arguments can ask; give `num_replicas` if the ranks differ.
        """
        require(step >= 1, "step", "at least 1", step)
        ranks, dataset = num_replicas or self.args.world_size, self.train_dataset
        plan, width = self._train_plan(ranks), self.args.gradient_accumulation_steps * ranks
        epoch, step = divmod(step - 1, steps_per_epoch(plan.count, width)) if plan.count else (0, step - 1)
        batches = range(step * width, min((step + 1) * width, plan.count or (step + 1) * width))
        rows = [row for index in batches for row in plan.batch(epoch, index)]
        if isinstance(dataset, RowStream):
            return [found for row in rows for found in dataset.dataset._locate_spans(dataset._spans(row))]
        return [found for row in rows for found in dataset.locate(row)]

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        dataset, args = self.train_dataset, self.args
        if dataset is None or (
            isinstance(dataset, torch.utils.data.IterableDataset) and not isinstance(dataset, RowStream)
        ):
            require(self.batching is None, "batching", "left out for a dataset without `lengths`", self.batching)
            return super().get_train_dataloader()
        plan = self._train_plan(args.world_size)
        steps = steps_per_epoch(plan.count or 0, args.gradient_accumulation_steps * args.world_size)
        dealer = loaders.Dealer(
            plan,
            args.process_index,
            args.world_size,
            self._data_seed,
            lambda: self.state.global_step // steps if steps else 0,
        )
        loader: Any = loaders.make_loader(dataset, dealer, self._collator_for(dataset), args, persistent=True)
        loader.total_batch_size = self._train_batch_size * args.world_size  # as accelerate's loaders have it
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> torch.utils.data.DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        return self.get_test_dataloader(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        if test_dataset is None or isinstance(test_dataset, torch.utils.data.IterableDataset):
            raise ValueError("Evaluation needs a map-style dataset: an IterableDataset has no order to keep.")
        args, dataset = self.args, test_dataset._for_evaluation() if isinstance(test_dataset, Rows) else test_dataset
        if self.batching:
            batching = dataclasses.replace(self._budget(args.eval_batch_size), drop_last=False)
            # A row over the budget is a batch of its own.
            lengths = np.minimum(_lengths(dataset), batching.max_tokens or np.iinfo(np.int64).max)
            sampler = TokenBatchSampler(lengths, batching, training=False, seed=self._data_seed)
            plan = loaders.Plan(sampler._batch, len(sampler))
        else:
            plan = loaders.fixed_plan(len(dataset), args.eval_batch_size, args.world_size, None, False)
        collator = self._collator_for(dataset)
        if isinstance(collator, MaskingCollator) and collator.seed is None:
            collator = dataclasses.replace(collator, seed=args.seed)
        dealer = loaders.Dealer(plan, args.process_index, args.world_size, args.seed, lambda: 0)
        return loaders.make_loader(dataset, dealer, collator, args, persistent=False)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        batches = list(itertools.islice(epoch_iterator, num_batches))
        self._step_weight = None
        if batches and "labels" in batches[0]:
            total = self.accelerator.reduce(torch.stack(list(map(self._targets, batches))).sum().to(device), "sum")
            # The ranks' gradients are averaged, and the Trainer divides a model's own loss by the number of batches.
            self._step_weight = (
                self.args.world_size * (1 if self.compute_loss_func else len(batches)) / total.clamp(min=1)
            )
        return batches, None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's mean loss; in training, times its share of the step's target tokens.

        No model is trusted with `num_items_in_batch`: BERT and T5 accept it and ignore it.
        """
        if "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs=return_outputs)
        targets, labels = self._targets(inputs), inputs["labels"].clone()
        labels.view(-1)[-1:].masked_fill_(targets == 0, 0)  # the mean of nothing is NaN, even at weight 0
        count = targets.clamp(min=1) if self.compute_loss_func else None
        is_void = self._shifts_labels and labels.shape[-1] == 1  # no label can be made up for rows of one token
        inputs = {**inputs, "labels": labels}
        result = super().compute_loss(model, inputs, return_outputs or is_void, num_items_in_batch=count)
        loss = (result[1]["logits"] * 0).sum() if is_void else result[0] if return_outputs else result
        if self.compute_loss_func and self.args.average_tokens_across_devices:
            loss = loss / self.args.world_size  # the Trainer took the count for that of all ranks
        if model.training and self._step_weight is not None:
            loss = loss * (targets * self._step_weight)
        return (loss, result[1]) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        targets = int(self._targets(inputs)) if "labels" in inputs else 0
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if self._sums is not None and loss is not None:
            self._sums.add(loss, targets)
        return loss, logits, labels

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """The stock loop runs on this rank's batches alone; the ranks' results are joined after it."""
        dealer, sums, seen = dataloader.batch_sampler, LossSums(self.label_smoother), list[Any]()
        require(isinstance(dealer, loaders.Dealer), "the dataloader", "one of get_test_dataloader", dataloader)
        own = {"gather_function": lambda value: value, "label_smoother": self.label_smoother and sums, "_sums": sums}
        own["compute_metrics"] = self.compute_metrics and (lambda prediction: seen.append(prediction) or {})  # type: ignore[func-returns-value]
        saved = {name: getattr(self, name) for name in own}
        self.__dict__.update(own)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.__dict__.update(saved)
        predictions, labels = in_dataset_order(output.predictions, dealer), in_dataset_order(output.label_ids, dealer)
        metrics = sums.metrics()
        if seen:
            more = {"inputs": in_dataset_order(seen[0].inputs, dealer)}
            if seen[0].losses is not None:
                losses = np.repeat([batch[0] for batch in sums.batches], [len(batch) or 1 for batch in dealer])
                more["losses"] = in_dataset_order(losses, dealer)
            metrics |= denumpify_detensorize(self.compute_metrics(EvalPrediction(predictions, labels, **more)))
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(predictions, labels, output.metrics | metrics, output.num_samples)

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    @staticmethod
    def _is_pairs(dataset: Any) -> bool:
        return isinstance(dataset, Rows) and dataset._kind == "pairs"

    def _budget(self, batch_size: int) -> Batching:
        assert self.batching
        sized = self.batching.max_tokens or self.batching.max_rows
        return self.batching if sized else dataclasses.replace(self.batching, max_rows=batch_size)

    def _train_plan(self, ranks: int) -> loaders.Plan:
        dataset, args, batch_size = self.train_dataset, self.args, self._train_batch_size
        if isinstance(dataset, RowStream):
            require(self.batching is None, "batching", "left out for a stream, whose rows have one size", self.batching)
            return loaders.stream_plan(dataset, batch_size)
        if self.batching is None:
            seed = None if getattr(args, "train_sampling_strategy", None) == "sequential" else self._data_seed
            return loaders.fixed_plan(len(dataset), batch_size, ranks, seed, args.dataloader_drop_last)
        batching = self._budget(batch_size)
        batching = dataclasses.replace(batching, drop_last=batching.drop_last or args.dataloader_drop_last)
        sampler = TokenBatchSampler(_lengths(dataset), batching, seed=self._data_seed, num_replicas=ranks)
        count, limits = len(sampler) * ranks, f"max_tokens={batching.max_tokens}, max_rows={batching.max_rows}"
        return loaders.Plan(
            sampler._batch, count, f"{args.gradient_accumulation_steps * ranks} of {count} batches, {limits}"
        )

    def _collator_for(self, dataset: Any) -> Any:
        if not isinstance(dataset, Rows | RowStream):
            return self._get_collator_with_removed_columns(self.data_collator)
        if self._picks_collator and dataset is not self.train_dataset:
            return dataset.collator(model=self.model)
        if (
            self._is_pairs(dataset)
            and self.args.label_smoothing_factor
            and getattr(self.data_collator, "shift", 1) is None
        ):
            raise ValueError(
                "Label smoothing needs decoder_input_ids. Pass dataset.collator(model=model), or no collator."
            )
        return self.data_collator

    def _targets(self, batch: Any) -> torch.Tensor:
        """The labels that the loss is a mean over. A causal model never predicts position 0."""
        return (batch["labels"][..., 1:] if self._shifts_labels else batch["labels"]).ne(-100).sum()

    def _refuse_modes(self) -> None:
        args, parallelism = self.args, getattr(self.accelerator, "parallelism_config", None)
        sizes = [getattr(parallelism, f"{kind}_size", 1) for kind in ("tp", "cp", "sp")] + [self.get_tp_size()]
        strategy = getattr(
            args, "train_sampling_strategy", "group_by_length" if getattr(args, "group_by_length", 0) else ""
        )
        refused = {
            "DataParallel over several GPUs averages their means. Start with torchrun or accelerate launch": args.n_gpu
            > 1,
            "Tensor, context and sequence parallelism need ranks that share a batch": max(sizes) > 1,
            "split_batches divides a batch that is one rank's share already": args.accelerator_config.split_batches,
            "batch_eval_metrics never sees the rows in dataset order": args.batch_eval_metrics,
            "eval_do_concat_batches=False cannot be put in dataset order": not args.eval_do_concat_batches,
            f"{strategy} is replaced by batching=Batching(...)": strategy in ("group_by_length", "batch_rebalance"),
        }
        for reason in (reason for reason, applies in refused.items() if applies):
            raise ValueError(f"{type(self).__name__} cannot be exact in this mode: {reason}.")


def _lengths(dataset: Any) -> np.ndarray:
    require(hasattr(dataset, "lengths"), "the dataset", "one with `lengths`, for batching=", type(dataset))
    return np.asarray(dataset.lengths)


class MultiFileTrainer(MultiFileTrainerMixin, Trainer):
    """`Trainer` with `MultiFileTrainerMixin`."""


class MultiFileSeq2SeqTrainer(MultiFileTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with `MultiFileTrainerMixin`."""
