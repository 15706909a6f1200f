"""Makes the Trainer's loss and gradient independent of how rows are batched, by overriding public methods only."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective

from hf_multifile.cache.index import Location
from hf_multifile.checks import checked, require
from hf_multifile.compat import generation_options, without_unused_columns
from hf_multifile.data.collators import Collator, MaskingCollator, PackedCollator, innermost, padding_of
from hf_multifile.data.mix import Mix
from hf_multifile.data.models import CAUSAL, kinds_of
from hf_multifile.data.rows import Rows, table_of, with_table
from hf_multifile.data.split import Indices, Selection
from hf_multifile.data.stream import RowStream
from hf_multifile.training.accumulation import MemoryLimit, run_step
from hf_multifile.training.answers import generate_answers, holds_its_answers
from hf_multifile.training.batching import Batching
from hf_multifile.training.callback import ExactStepsCallback
from hf_multifile.training.card import as_the_card_expects
from hf_multifile.training.changes import DataHistory, OnChangedData, require_continuable
from hf_multifile.training.checkpoints import STATE_KEY, begin_save, checkpoint_to_resume, last_checkpoint
from hf_multifile.training.checks import (
    check_model,
    is_ours,
    is_sharded,
    model_kind_for,
    refuse_inexact_modes,
    rows_of,
    warn,
    warn_of_leaks,
)
from hf_multifile.training.evaluation import Evaluation, stock_objective
from hf_multifile.training.loader import TOKENS, OrderSampler, StageSampler, Step, make_loader
from hf_multifile.training.losses import LABEL_ROWS, NO_LOGITS, SOURCES, Scorer, Smoother, SourceLosses, with_sources
from hf_multifile.training.order import UNKNOWN_STEPS, OrderSettings, data_seed, sampling_strategy
from hf_multifile.training.resume import Checkpoint
from hf_multifile.training.saving import save_tokenizers, set_up_for_inference, stop_ids

_Base: Any = Trainer if TYPE_CHECKING else object
_STEP_BATCHES = "step_batches"  # the Trainer takes only dicts, so a Step becomes one with its batches under this key
# The Trainer counts a step's batches, so gaps fill up the short last step of a stage. Nothing runs for them.
_GAP = {"input_ids": torch.empty(1, 0, dtype=torch.long)}


class MultiFileTrainerMixin(_Base):
    """Makes any Trainer subclass exact, if it comes first among the bases. It adds three arguments.

    It picks the collator, adds `ExactStepsCallback`, weights the gradient by target tokens over accumulation and ranks,
    and reports `eval_loss` per target token. Every row is served once, and predictions come in dataset order.

    Args:
        batching: how rows form batches, if not by `per_device_train_batch_size`.
        on_changed_data: what a resume does if the data is not the checkpoint's. "continue" serves, once, what this
            epoch has not served. "never" refuses as "error" does, and saves no record of what was seen.
        loss_by_source: add `loss_<name>` to each training log, for each source of a mix.
    """

    compute_metrics: Any
    label_smoother: Any
    chooses_checkpoint = True  # so `ExactStepsCallback` need not check the choice, as it does for the stock Trainer

    def __init__(
        self,
        *args: Any,
        batching: Batching | None = None,
        on_changed_data: OnChangedData = "error",
        loss_by_source: bool = False,
        **kwargs: Any,
    ) -> None:
        self.loss_by_source = checked("loss_by_source", loss_by_source, bool)
        self.on_changed_data = checked("on_changed_data", on_changed_data, OnChangedData)
        batching = checked("batching", batching, Batching | None)
        given = dict(zip(("model", "args", "data_collator", "train_dataset"), args, strict=False)) | kwargs
        if isinstance(given.get("train_dataset"), RowStream):
            require(given.get("args"), "args", "given with a stream", None)
            if given["args"].max_steps <= 0:
                given["args"].max_steps = UNKNOWN_STEPS
        super().__init__(*args, **kwargs)
        self.batching = None if batching == Batching() else batching
        self._picks_collator = given.get("data_collator") is None
        self._held_batches: list[Any] = []  # of the step, until its last has come
        self._memory: MemoryLimit | None = None
        self._evaluation: Evaluation | None = None
        self._checkpoint: Checkpoint | None = None  # from which the latest `train()` resumed
        self._history: DataHistory | None = None
        self._step_samples = 0  # in this step, without gaps
        self._source_losses = SourceLosses()  # since the last log
        self._added_metrics: set[str] = set()
        self.loss_is_scaled_for_ga = None
        self._model_kinds = kinds_of(self.model)  # asked now, while only PEFT or torch.compile can have wrapped it
        self._step_targets: torch.Tensor | None = None  # in the latest step with labels, on all ranks
        self._token_weight: torch.Tensor | None = None  # of one target in this step; None if it has no labels
        refuse_inexact_modes(self)
        warn_of_leaks(self.train_dataset, self.eval_dataset)
        if (self.args.metric_for_best_model or "").endswith(("perplexity", "bits_per_byte")):
            self.args.greater_is_better = False  # the arguments assume so only of a loss
        if loss_by_source and self.train_dataset is not None and not isinstance(self.train_dataset, Mix):
            warn(self.args, "loss_by_source logs nothing, since the training dataset is not a mix.")
        if self._picks_collator and is_ours(self.train_dataset):
            self.data_collator = _pick_collator(self.train_dataset, self.model)
        self._learn_model_kind(self.train_dataset, self.data_collator)
        if not any(isinstance(callback, ExactStepsCallback) for callback in self.callback_handler.callbacks):
            self.add_callback(callback := ExactStepsCallback())
            callback.on_init_end(self.args, self.state, self.control, optimizer=self.optimizer)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, or go on from the checkpoint that is given here or else in the arguments.

        True means the last whole checkpoint of the run that was last trained in `output_dir`, and False a new run.
        """
        if self.on_changed_data == "continue":
            require_continuable(self.train_dataset, self.args)
        if resume_from_checkpoint is None and not self.hp_search_backend:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        if resume_from_checkpoint:  # a rank may still be writing its part of an earlier run's last checkpoint
            self.accelerator.wait_for_everyone()
        resumed = checkpoint_to_resume(resume_from_checkpoint, self.args)
        self._checkpoint, self._history = Checkpoint.read(resumed), None
        auto_find, batching = self.args.auto_find_batch_size, self.batching
        lowers_budget = auto_find and batching and (batching.has_limit or batching.tokens_per_step)
        self._source_losses = SourceLosses()
        self._memory = MemoryLimit(self._source_losses.undo_step) if lowers_budget and not is_sharded(self) else None
        self._held_batches = []
        self.args.auto_find_batch_size = auto_find and not lowers_budget
        try:
            output = super().train(resumed, *args, **kwargs)
        finally:
            self.args.auto_find_batch_size = auto_find
            if isinstance(self.train_dataset, RowStream):
                self.train_dataset.close()
        checkpoint, facts = self._checkpoint, self.state.stateful_callbacks.get(STATE_KEY)
        is_finished = checkpoint and checkpoint.step == checkpoint.total == self.state.global_step
        if checkpoint and is_finished and self._history and facts and self.args.should_save:
            with contextlib.suppress(OSError):  # the checkpoint may be read-only
                self._history.complete(checkpoint, facts)
        return output

    def set_initial_training_values(self, args: Any, *others: Any, **kwargs: Any) -> Any:
        epochs, *middle, steps = super().set_initial_training_values(args, *others, **kwargs)
        if self._history and not self._history.stages.is_plain and not isinstance(self.train_dataset, RowStream):
            steps = self._history.stages.total(args)
            epochs = self._history.stages.epoch_at(steps - 1).number + 1
            if self._checkpoint and self._checkpoint.step >= steps:
                epochs = 0  # else an empty epoch would end, and be evaluated and saved
        return epochs, *middle, steps

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model with its tokenizer, and in a checkpoint also what the epoch has served.

        No callback comes in time for the last: by `on_save`, `save_total_limit` has deleted the older checkpoints.
        """
        folder, step = Path(output_dir or self.args.output_dir), self.state.global_step
        is_checkpoint = self.is_in_train and folder.name == f"checkpoint-{step}"
        if is_checkpoint:
            begin_save(folder, self.args)
        set_up_for_inference(self.train_dataset, self.model, self.processing_class)
        if self.processing_class is None and self.args.should_save:
            save_tokenizers(self.eval_dataset if self.train_dataset is None else self.train_dataset, folder)
        super().save_model(output_dir, *args, **kwargs)
        facts = self.state.stateful_callbacks.get(STATE_KEY)
        if is_checkpoint and self.args.should_save and self._history and facts:
            facts |= self._history.save(folder, step)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with as_the_card_expects(self.args, self.state):
            super().create_model_card(*args, **kwargs)

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if compute_objective in (None, default_compute_objective):
            compute_objective = partial(stock_objective, self._added_metrics)
        return super().hyperparameter_search(hp_space, compute_objective, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.batching and self.batching.tokens_per_step and self._step_targets is not None:
            logs["target_tokens"] = int(self._step_targets)
        if "loss" in logs and self.loss_by_source:
            logs |= {f"loss_{name}": mean for name, mean in self._source_losses.take_means().items()}
        super().log(logs, *args, **kwargs)

    def locate_step(
        self, step: int, num_replicas: int | None = None, *, checkpoint: Any = None, precise: bool = False
    ) -> list[Location]:
        """Return the documents behind an optimizer step, on all ranks. `step` counts from 1, as in the logs.

        It is computed, so a new trainer with the run's arguments can ask; give `num_replicas` if the ranks differ.
        It takes the stages from `checkpoint`, by default the last in `output_dir`. `precise` is as for `Rows.locate`.
        """
        dataset, rows = self._rows_of_step(step, num_replicas, checkpoint)
        if not hasattr(dataset, "locate"):
            return [Location("train_dataset", row + 1) for row in rows]
        locate = partial(dataset.locate, precise=True) if precise else dataset.locate
        return [found for row in rows for found in locate(row)]

    def loss_by_line(
        self, dataset: Any = None, *, step: int | None = None, num_replicas: int | None = None, checkpoint: Any = None
    ) -> pa.Table:
        """Score each document in each row with the model as it is. Every rank calls it, and gets the whole table.

        The rows are those of `dataset`, by default the evaluation set, or with `step` those that `locate_step` finds.
        The columns are `row`, `source`, `file`, `line`, `tokens` (the document's targets) and `loss` (their mean).
        """
        if step is None:
            require(checkpoint is None and num_replicas is None, "step", "given with checkpoint or num_replicas", step)
            dataset = self.eval_dataset if dataset is None else dataset
            dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        else:
            require(dataset is None, "dataset", "left out with step=, which scores training rows", type(dataset))
            dataset, rows = self._rows_of_step(step, num_replicas, checkpoint)
        require(isinstance(dataset, Rows), "the dataset", "one map-style dataset of hf_multifile", type(dataset))
        if step is not None:
            dataset = with_table(dataset, Selection(table_of(dataset), Indices(rows)))
        collator = self._collator_for(dataset)
        if not isinstance(innermost(collator), Collator):  # another may move the tokens, as by padding on the left
            collator = _pick_collator(dataset, self.model)
        loader = self._evaluation_loader(dataset, collator)
        evaluation = self._evaluation_of(loader, by_line=True)
        self._run_stock_loop(evaluation, loader, "Loss by line", True)
        self.callback_handler.on_predict(self.args, self.state, self.control, {})  # it closes the progress bar
        return evaluation.join_lines(range(len(dataset)) if step is None else rows)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        args, given = self.args, self.train_dataset
        if given is None or (isinstance(given, torch.utils.data.IterableDataset) and not is_ours(given)):
            require(self.batching is None, "batching", "left out for a dataset without `lengths`", self.batching)
            return super().get_train_dataloader()
        settings = self._order_settings(args.world_size)
        history = DataHistory(given, settings, args, self.on_changed_data)
        if self.is_in_train:
            if self._checkpoint:
                history.resume(self._checkpoint)
            self._history = history
        first, rank = history.stages.whole[0], args.process_index
        if history.stages.is_plain:
            sampler = OrderSampler(first.order, rank, settings.seed, trainer=self)
        else:
            sampler = StageSampler(history.stages, rank, self, self._checkpoint.step if self._checkpoint else 0)
        annotate = with_sources if self.loss_by_source and isinstance(given, Mix) else None
        loader: Any = make_loader(first.dataset, sampler, self._collator_for(given), args, True, annotate)
        is_packed = isinstance(innermost(self.data_collator), PackedCollator)
        loader.collate_fn.counts_tokens = is_packed and args.include_num_input_tokens_seen == "non_padding"
        loader.history = history  # for `ExactStepsCallback`
        loader.total_batch_size = settings.batch_size * args.world_size  # as accelerate's loaders have it
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> torch.utils.data.DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        warn_of_leaks(self.train_dataset, dataset, may_tokenize=True)
        return self.get_test_dataloader(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        if test_dataset is None or isinstance(test_dataset, torch.utils.data.IterableDataset):
            raise ValueError("Evaluation needs a map-style dataset: an IterableDataset has no order to keep.")
        if isinstance(test_dataset, Rows):
            test_dataset = with_table(test_dataset, table_of(test_dataset).for_evaluation())
        return self._evaluation_loader(test_dataset, self._collator_for(test_dataset))

    def _evaluation_loader(self, dataset: Any, collator: Any) -> torch.utils.data.DataLoader:
        args = self.args
        batching = self._memory.for_evaluation(self.batching) if self._memory and self.batching else self.batching
        settings = OrderSettings(
            batching, args.eval_batch_size, args.world_size, seed=data_seed(args), padding=padding_of(collator)
        )
        if isinstance(collator, MaskingCollator) and collator.seed is None:
            collator = dataclasses.replace(collator, seed=args.seed)
        sampler = OrderSampler(settings.evaluation_order(dataset), args.process_index, args.seed)
        return make_loader(dataset, sampler, collator, args, persistent=False)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """Fetch the next step's batches, and count their target tokens on all ranks."""
        gaps, history, step = 0, self._history, self.state.global_step
        if history and not history.stages.is_plain:
            gaps = num_batches - history.stages.batches_in(step)
        if history and step and self.args.should_save and self.args.save_strategy != "no":
            history.start_hashing()
        samples = [
            {_STEP_BATCHES: list(each), **each.joined} if isinstance(each, Step) else each
            for each in islice(epoch_iterator, num_batches - gaps)
        ]
        samples = [_with_mask(_batches_in(each)) if TOKENS in _batches_in(each)[0] else each for each in samples]
        batches = [batch for sample in samples for batch in _batches_in(sample)]
        self._source_losses.begin_step()
        self._token_weight = None
        if batches and "labels" in batches[0]:
            own = torch.stack(list(map(self._count_targets, batches))).sum().to(device)
            self._step_targets = total = self.accelerator.reduce(own, "sum")
            # The ranks' gradients are averaged, and the Trainer divides a model's own loss by the number of samples.
            scale = self.args.world_size * (1 if self.compute_loss_func else len(samples))
            self._token_weight = scale / total.clamp(min=1)
        self._step_samples = len(samples)
        return [_GAP] * gaps + samples, None  # the gaps come first, since the last batch joins the ranks

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Run a batch. With `tokens_per_step` or a memory limit, run all of a step's batches in its last call."""
        if inputs is _GAP:
            return torch.zeros((), device=self.args.device)
        if self._step_samples:
            self.current_gradient_accumulation_steps = self._step_samples  # the Trainer divides the loss by it
        run_batch = partial(self._run_batch, model, num_items_in_batch)
        if self._token_weight is None or not (self._memory or _STEP_BATCHES in inputs):
            return run_batch(inputs)
        self._held_batches += _batches_in(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._held_batches = self._held_batches, []
        return (self._memory.run_step if self._memory else run_step)(batches, run_batch, self.accelerator, model)

    def _run_batch(self, model: Any, num_items_in_batch: Any, batch: Any) -> torch.Tensor:
        """Run the stock step, and with `loss_by_source` add the batch's losses to those of its sources."""
        if SOURCES not in batch:
            return super().training_step(model, batch, num_items_in_batch)
        scorer = Scorer(batch["labels"], self._shifts_labels)
        with scorer.watching(model):
            inputs = {key: value for key, value in batch.items() if key not in (SOURCES, LABEL_ROWS)}
            loss = super().training_step(model, inputs, num_items_in_batch)
        if (scores := scorer.result()) is None:
            raise ValueError(NO_LOGITS.format("loss_by_source"))
        self._source_losses.add(scores, batch[LABEL_ROWS], batch[SOURCES])
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the batch's mean loss. In training, weight it by its fraction of the step's target tokens.

        No model is trusted with `num_items_in_batch`: BERT and T5 accept it and ignore it.
        """
        if "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs=return_outputs)
        targets, labels = self._count_targets(inputs), inputs["labels"].clone()
        if model.training:  # a batch without targets gets a made-up one: the mean of nothing is NaN even at weight 0
            labels.view(-1)[-1:].masked_fill_(targets == 0, 0)
        count = targets.clamp(min=1) if self.compute_loss_func else None
        inputs = {**inputs, "labels": labels}
        if self._evaluation and self._evaluation.lines is not None:
            inputs.pop("skip_logits", None)  # the Trainer adds it for Liger
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch=count)
        loss = result[0] if return_outputs else result
        if self._shifts_labels and labels.shape[-1] == 1:  # not even the made-up label was scored
            loss = loss.nan_to_num()
        if self.compute_loss_func and self.args.average_tokens_across_devices:
            loss = loss / self.args.world_size  # the Trainer took the count for that of all ranks
        if model.training and self._token_weight is not None:
            loss = loss * (targets * self._token_weight)
        return (loss, result[1]) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (evaluation := self._evaluation) is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        evaluation.check_once()  # only now is a sharded model ready to run
        is_loss_only = args[0] if args else kwargs.get("prediction_loss_only")
        generates = isinstance(self, Seq2SeqTrainer) and self.args.predict_with_generate and not is_loss_only
        if answers := generates and holds_its_answers(inputs, evaluation.dataset, self.model):
            args, kwargs = (), {"prediction_loss_only": True}  # the stock step would generate from the whole row
        targets = int(self._count_targets(inputs)) if "labels" in inputs else None
        scorer = Scorer(inputs.get("labels"), self._shifts_labels)
        can_score = "labels" in inputs and (self._model_kinds or self.label_smoother)
        with scorer.watching(model) if can_score else contextlib.nullcontext():
            loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            evaluation.add_batch(loss, targets, scorer.result())
        if answers:
            evaluation.stop_ids = evaluation.stop_ids or stop_ids(evaluation.dataset, self.model)
            options = {"eos_token_id": evaluation.stop_ids or None} | generation_options(self)
            logits, labels = generate_answers(self.model, inputs, self.args.device, options)
        return loss, logits, labels

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Run the stock loop on this rank's batches alone, and join the ranks' results after it."""
        evaluation = self._evaluation_of(dataloader)
        output = self._run_stock_loop(
            evaluation, dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        return evaluation.join_ranks(output, self.compute_metrics, f"{metric_key_prefix}_", self._added_metrics)

    def _evaluation_of(self, loader: Any, by_line: bool = False) -> Evaluation:
        require(isinstance(loader.batch_sampler, OrderSampler), "the dataloader", "one of get_test_dataloader", loader)
        dataset, collate = loader.dataset.dataset, loader.collate_fn
        self._learn_model_kind(dataset, collate)
        return Evaluation(loader, partial(check_model, dataset, self, collate), self._model_kinds, by_line)

    def _run_stock_loop(self, evaluation: Evaluation, *args: Any) -> EvalLoopOutput:
        compute_metrics, self._evaluation = self.compute_metrics, evaluation
        self.gather_function = lambda value: value  # gather nothing; the stock loop sets it back
        self.compute_metrics = evaluation.keep_prediction if compute_metrics else None
        try:
            return super().evaluation_loop(*args)
        finally:
            self.compute_metrics, self._evaluation = compute_metrics, None

    @property
    def _shifts_labels(self) -> bool:
        """Tell whether each position predicts the next label, so that the first label is never scored."""
        return CAUSAL in self._model_kinds

    def _learn_model_kind(self, dataset: Any, collate: Any) -> None:
        """Take the model's kind from our rows, which also tell it for a class that transformers does not list."""
        kind = model_kind_for(dataset, collate)
        if kind and (kind in self._model_kinds or not self._model_kinds):  # else `check_model` refuses the rows
            self._model_kinds = [kind]
        if type(self.label_smoother) in (LabelSmoother, Smoother) and self._model_kinds:
            self.label_smoother = Smoother(self.args.label_smoothing_factor, shifts=self._shifts_labels)

    def _count_targets(self, batch: Any) -> torch.Tensor:
        """Count the labels that the batch's loss is a mean over."""
        return (batch["labels"][..., 1:] if self._shifts_labels else batch["labels"]).ne(-100).sum()

    def _rows_of_step(self, step: int, num_replicas: int | None, checkpoint: Any) -> tuple[Any, list[int]]:
        """Return the dataset from which an optimizer step took its rows, and their numbers in it."""
        args, dataset, history = self.args, self.train_dataset, self._history
        ranks, steps = num_replicas or args.world_size, self.state.global_step
        if checkpoint or not history or history.dataset is not dataset or ranks != args.world_size:
            history = DataHistory(dataset, self._order_settings(ranks), args, self.on_changed_data)
            found = Checkpoint.read(last_checkpoint(args) if checkpoint in (None, True) else checkpoint)
            require(found or not checkpoint, "checkpoint", "a folder with a trainer_state.json", checkpoint)
            if found and (mismatch := history.mismatch(found)):
                if checkpoint:
                    raise ValueError(mismatch)
                warn(args, mismatch)
            elif found:
                history.recall(found)
                steps = found.total
        steps = max(steps, history.stages.total(args))
        require(1 <= step <= steps, "step", f"at least 1 and at most the run's {steps:,}", step)
        return history.stages.rows_of_step(step - 1)

    def _order_settings(self, ranks: int) -> OrderSettings:
        args, accumulation = self.args, self.args.gradient_accumulation_steps
        return OrderSettings(
            self.batching,
            # This is `per_device_train_batch_size`, or what `auto_find_batch_size` has made of it.
            batch_size=self.get_total_train_batch_size(args) // (accumulation * args.world_size),
            ranks=ranks,
            accumulation=accumulation,
            seed=data_seed(args),
            shuffle=self.batching is not None or sampling_strategy(args) != "sequential",
            drop_last=args.dataloader_drop_last,
            padding=padding_of(self.data_collator),
        )

    def _collator_for(self, dataset: Any) -> Any:
        if not is_ours(dataset):
            return without_unused_columns(self, self.data_collator)
        if self._picks_collator and dataset is not self.train_dataset:
            return _pick_collator(dataset, self.model)
        hides_labels = self.args.label_smoothing_factor and table_of(rows_of(dataset)).kind.has_target_text
        if hides_labels and getattr(self.data_collator, "shift", 1) is None:
            raise ValueError(
                "Label smoothing needs decoder_input_ids. Pass dataset.collator(model=model), or no collator."
            )
        return self.data_collator


class MultiFileTrainer(MultiFileTrainerMixin, Trainer):
    """Combines `Trainer` with `MultiFileTrainerMixin`."""


class MultiFileSeq2SeqTrainer(MultiFileTrainerMixin, Seq2SeqTrainer):
    """Combines `Seq2SeqTrainer` with `MultiFileTrainerMixin`."""


def _pick_collator(dataset: Rows | RowStream, model: Any) -> Any:
    return dataset.collator(**table_of(rows_of(dataset)).kind.options_for(model))


def _batches_in(sample: Any) -> list[Any]:
    """Return the batches in a sample of `get_batch_samples`: one, or with `tokens_per_step` those of a whole step."""
    return sample.get(_STEP_BATCHES, [sample]) if isinstance(sample, dict) else [sample]


def _with_mask(batches: list[Any]) -> dict[str, Any]:
    """Return a sample of packed batches that has a mask. The Trainer counts by it, and the model must not get one."""
    ids = torch.cat([batch["input_ids"].flatten() for batch in batches])
    mask = torch.arange(len(ids)) < sum(batch.pop(TOKENS) for batch in batches)
    return {_STEP_BATCHES: batches, "input_ids": ids[None], "attention_mask": mask[None]}
