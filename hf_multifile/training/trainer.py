"""Makes the Trainer's loss and gradient independent of how rows are batched, by overriding public methods only."""

import contextlib
import copy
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
from hf_multifile.compat import generation_options, overriding, without_unused_columns
from hf_multifile.data.collators import Collator, MaskingCollator, PackedCollator, innermost, padding_of
from hf_multifile.data.mix import Mix
from hf_multifile.data.models import CAUSAL, bare, kinds_of
from hf_multifile.data.rows import Rows, table_of, with_table
from hf_multifile.data.stream import RowStream
from hf_multifile.training import resume, tracing
from hf_multifile.training.accumulation import MemoryLimit, run_step
from hf_multifile.training.answers import generate_answers, holds_its_answers
from hf_multifile.training.batching import Batching
from hf_multifile.training.callback import ExactStepsCallback
from hf_multifile.training.card import add_training_data, as_the_card_expects
from hf_multifile.training.checkpoints import STATE_KEY, begin_save, checkpoint_to_resume
from hf_multifile.training.checks import (
    check_model,
    is_ours,
    is_sharded,
    model_kind_for,
    refuse_inexact_modes,
    rows_of,
    warn,
)
from hf_multifile.training.data_checks import by_name, warn_of_leak
from hf_multifile.training.evaluation import Evaluation, stock_objective
from hf_multifile.training.facts import STATE_VERSION, Checkpoint
from hf_multifile.training.loader import (
    TOKENS,
    BatchReader,
    EvaluationSampler,
    RunSampler,
    Step,
    joined_inputs,
    make_loader,
)
from hf_multifile.training.losses import LABEL_ROWS, NO_LOGITS, SOURCES, Scorer, Smoother, SourceLosses, with_sources
from hf_multifile.training.order import UNKNOWN_STEPS, OrderSettings, data_seed, sampling_strategy
from hf_multifile.training.planning import table_for
from hf_multifile.training.resume import Change, OnChangedData
from hf_multifile.training.run import Run
from hf_multifile.training.saving import save_tokenizers, set_up_for_inference, stop_ids
from hf_multifile.training.settings import training_settings
from hf_multifile.training.weighting import Weighting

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
    eval_dataset: Any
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
        self.noted_settings: dict[str, str] = {}
        self._picks_collator = given.get("data_collator") is None
        self._held_batches: list[Any] = []  # of the step, until its last has come
        self._memory: MemoryLimit | None = None
        self._evaluation: Evaluation | None = None
        self._checkpoint: Checkpoint | None = None  # from which the latest `train()` resumed
        self._run: Run | None = None  # of the latest `train()`
        self._change: Change | None = None  # with which that went on
        self._is_training = False
        self._iterators: tuple[Any, Iterator] | None = None  # the Trainer's of this epoch, and the one that we read
        self._weighting = Weighting()
        self._source_losses = SourceLosses()  # since the last log
        self._added_metrics: set[str] = set()
        self.loss_is_scaled_for_ga = None
        self._model_kinds = kinds_of(self.model)  # asked now, while only PEFT or torch.compile can have wrapped it
        self._step_targets: torch.Tensor | None = None  # in the latest step with labels, on all ranks
        self._token_weight: torch.Tensor | None = None  # of one target in this step; None if it has no labels
        refuse_inexact_modes(self)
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
            resume.require_continuable(self.train_dataset, self.args)
        if resume_from_checkpoint is None and not self.hp_search_backend:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        if resume_from_checkpoint:  # a rank may still be writing its part of an earlier run's last checkpoint
            self.accelerator.wait_for_everyone()
        resumed = checkpoint_to_resume(resume_from_checkpoint, self.args)
        self._checkpoint, self._run, self._is_training = Checkpoint.read(resumed), None, True
        auto_find, batching = self.args.auto_find_batch_size, self.batching
        lowers_budget = auto_find and batching and (batching.has_limit or batching.tokens_per_step)
        self._source_losses = SourceLosses()
        self._memory = MemoryLimit(self._source_losses.undo_step) if lowers_budget and not is_sharded(self) else None
        self._held_batches = []
        self.args.auto_find_batch_size = auto_find and not lowers_budget
        # A subclass's own methods come before ours, yet must see real batches alone, and have their loss weighted.
        wrappers = {
            "training_step": partial(self._run_sample, self.training_step),
            "compute_loss": partial(self._weighting.compute_loss, self.compute_loss),
        }
        try:
            with overriding(self, wrappers):
                output = super().train(resumed, *args, **kwargs)
        finally:
            self.args.auto_find_batch_size, self._is_training, self._iterators = auto_find, False, None
            if isinstance(self.train_dataset, RowStream):
                self.train_dataset.close()
        if self._run and self.args.should_save and not self.state.is_hyper_param_search:
            self._save_history_at_end(self._run)
        self.accelerator.wait_for_everyone()  # any rank may read the history next
        return output

    def _save_history_at_end(self, run: Run) -> None:
        """Also give it to the checkpoint of a finished run that lacks one, since its resume saves no new checkpoint."""
        run.history.save(self.state.global_step, Path(self.args.output_dir))
        checkpoint = self._checkpoint
        is_finished = checkpoint and checkpoint.step == checkpoint.total == self.state.global_step
        if checkpoint and is_finished and run.keeps_all and not (self._change or checkpoint.facts.get("keeps_all")):
            with contextlib.suppress(OSError):  # the checkpoint may be read-only
                facts = self._save_history(run, Path(self.args.output_dir), checkpoint.folder)
                checkpoint.replace_facts(facts)

    def _save_history(self, run: Run, output_dir: Path, checkpoint: Path) -> dict[str, Any]:
        """Link the history into a checkpoint, and return the state's facts, which now name it."""
        facts = self.state.stateful_callbacks.setdefault(STATE_KEY, {"version": STATE_VERSION})
        facts |= resume.facts_of(run, self.state.global_step)
        facts |= {
            "history": run.history.save(self.state.global_step, output_dir, checkpoint),
            "keeps_all": run.keeps_all,
        }
        return facts

    def set_initial_training_values(self, args: Any, *others: Any, **kwargs: Any) -> Any:
        epochs, *middle, steps = super().set_initial_training_values(args, *others, **kwargs)
        if self._run and not self._run.is_plain and not self._run.is_sampling:
            steps, done = self._run.total(args) or 0, self._checkpoint.step if self._checkpoint else 0
            # No epoch must begin after the last step: it would end at once, and be evaluated and saved.
            epochs = 0 if done >= steps else self._run.epoch_at(steps - 1).number + 1 + bool(args.ignore_data_skip)
        return epochs, *middle, steps

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model with its tokenizer, and in a checkpoint also the run's history.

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
        if is_checkpoint and self.args.should_save and self._run:
            self._save_history(self._run, folder.parent, folder)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with as_the_card_expects(self.args, self.state):
            super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            add_training_data(Path(self.args.output_dir))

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

        It reads the run's history: that of `checkpoint`, or by default the last in `output_dir`. So a new trainer can
        ask, also after the data has changed. Steps that are not stored are computed from this trainer's data and
        arguments; give `num_replicas` if the ranks differ. `precise` is as for `Rows.locate`.
        """
        return tracing.locate(self._run_with(step, num_replicas, checkpoint), step, precise)

    def loss_by_line(
        self, dataset: Any = None, *, step: int | None = None, num_replicas: int | None = None, checkpoint: Any = None
    ) -> pa.Table:
        """Score each document in each row with the model as it is. Every rank calls it, and gets the whole table.

        The rows are those of `dataset`, by default the evaluation set, or with `step` those that `locate_step` finds.
        The columns are `row`, `source`, `file`, `line`, `tokens` (the document's targets), `loss` (their mean) and
        `text`. `row` is null for a row that today's dataset lacks.
        """
        if step is None:
            require(checkpoint is None and num_replicas is None, "step", "given with checkpoint or num_replicas", step)
            dataset = self.eval_dataset if dataset is None else dataset
            dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        else:
            require(dataset is None, "dataset", "left out with step=, which scores training rows", type(dataset))
            dataset, rows = tracing.rows_of_step(self._run_with(step, num_replicas, checkpoint), step)
        require(isinstance(dataset, Rows), "the dataset", "one map-style dataset of hf_multifile", type(dataset))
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
        if self._is_training:
            run = self._begin_run(settings)
            sampler = RunSampler(run, self, self._checkpoint.step if self._checkpoint else 0)
        else:
            (run := Run(given, settings, keeps_all=False)).end_sampling()
            run.reach(0)
            sampler = RunSampler(run, self, None)
        annotate = with_sources if self.loss_by_source and isinstance(given, Mix) else None
        reader = BatchReader(rows_of(given), self._collator_for(given), run.tables, annotate)
        loader: Any = make_loader(reader, sampler, args, persistent=run.stream is None)
        is_packed = isinstance(innermost(self.data_collator), PackedCollator)
        loader.collate_fn.counts_tokens = is_packed and args.include_num_input_tokens_seen == "non_padding"
        loader.run, loader.change = run, self._change  # for `ExactStepsCallback`
        loader.total_batch_size = settings.batch_size * args.world_size  # as accelerate's loaders have it
        return loader

    def training_settings(self) -> dict[str, str]:
        """Return the settings that go into the run's history beside those of the data, with any in `noted_settings`."""
        model = {"model_name_or_path": str(getattr(bare(self.model), "name_or_path", ""))}
        return training_settings(self.args, self.batching, innermost(self.data_collator)) | model | self.noted_settings

    def _begin_run(self, settings: OrderSettings) -> Run:
        """Return the run of this `train()`. It begins anew if `auto_find_batch_size` has changed the settings."""
        args = self.args
        if self._run and self._run.settings.batch_size == settings.batch_size:
            return self._run
        run = Run(self.train_dataset, settings, keeps_all=self.on_changed_data != "never")
        self._change = resume.begin(run, self._checkpoint, self.on_changed_data, args.ignore_data_skip)
        run.log_start(self._checkpoint.step if self._checkpoint else 0, self.training_settings())
        self.eval_dataset, lost = resume.held_out_so_far(run, self.eval_dataset)
        if lost:
            cause = f"{lost:,} tokens of the test side were not held out at every start, and may have been trained on"
            is_empty = self.eval_dataset is None
            warn(args, f"{cause}. {'The run goes on without evaluating' if is_empty else 'They are not evaluated'}.")
        if lost and self.eval_dataset is None:
            args.eval_strategy, args.eval_on_start = type(args.eval_strategy)("no"), False
        if args.should_save and args.save_strategy != "no" and not self.hp_search_backend:
            run.history.compress(Path(args.output_dir))  # so that no save waits for the documents and their hashes
        self._run = run
        return run

    def get_eval_dataloader(self, eval_dataset: Any = None) -> torch.utils.data.DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if (
            self._run
            and dataset is not None
            and not any(dataset is each for each in by_name(self.eval_dataset).values())
        ):
            dataset, _ = resume.held_out_so_far(self._run, dataset)
            require(dataset is not None, "eval_dataset", "held out at every start of this run, at least in part", None)
        warn_of_leak(self.train_dataset, dataset, self.args)
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        if test_dataset is None or isinstance(test_dataset, torch.utils.data.IterableDataset):
            raise ValueError("Evaluation needs a map-style dataset: an IterableDataset has no order to keep.")
        if isinstance(test_dataset, Rows):
            test_dataset = with_table(test_dataset, table_of(test_dataset).for_evaluation())
        return self._evaluation_loader(test_dataset, self._collator_for(test_dataset))

    def _evaluation_loader(self, dataset: Any, collator: Any) -> torch.utils.data.DataLoader:
        args = self.args
        batching = self._memory.for_evaluation(self.batching) if self._memory and self.batching else self.batching
        batching = batching and dataclasses.replace(batching, tokens_per_step=None)
        settings = OrderSettings(
            batching, args.eval_batch_size, args.world_size, seed=data_seed(args), padding=padding_of(collator)
        )
        if isinstance(collator, MaskingCollator) and collator.seed is None:
            collator = dataclasses.replace(collator, seed=args.seed)
        sampler = EvaluationSampler(table_for(dataset, settings), settings, args.process_index)
        return make_loader(BatchReader(dataset, collator), sampler, args, persistent=False)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """Fetch the next step's batches, and count their target tokens on all ranks."""
        fetched = (
            self._fetch_step(self._run, epoch_iterator) if self._run else list(islice(epoch_iterator, num_batches))
        )
        if len(fetched) > num_batches:  # the Trainer takes no more samples, so the last holds the surplus
            fetched[num_batches - 1 :] = [step := Step(fetched[num_batches - 1 :])]
            step.joined = joined_inputs(step, [True] * len(step))
        samples = [{_STEP_BATCHES: list(each), **each.joined} if isinstance(each, Step) else each for each in fetched]
        samples = [_with_mask(_batches_in(each)) if TOKENS in _batches_in(each)[0] else each for each in samples]
        batches = [batch for sample in samples for batch in _batches_in(sample)]
        if self._run and samples:  # the gaps come first, since the last batch joins the ranks
            samples = [_GAP] * (num_batches - len(samples)) + samples
        self._source_losses.begin_step()
        self._token_weight = None
        if batches and "labels" in batches[0]:
            own = torch.stack(list(map(self._count_targets, batches))).sum().to(device)
            self._step_targets = total = self.accelerator.reduce(own, "sum")
            # The ranks' gradients are averaged, and the Trainer divides a model's own loss by the number of samples.
            scale = self.args.world_size * (1 if self.compute_loss_func else len(samples))
            self._token_weight = scale / total.clamp(min=1)
        return samples, None

    def _fetch_step(self, run: Run, epoch_iterator: Iterator) -> list[Any]:
        if not (self._iterators and self._iterators[0] is epoch_iterator):
            self._iterators = epoch_iterator, epoch_iterator
        step = self.state.global_step
        count = 1 if run.settings.has_token_steps else len(run.batches(step)[1]) // run.settings.ranks
        fetched = list(islice(self._iterators[1], count))
        if not fetched and run.stream:  # the loader's workers start anew for each sample of a stream
            self._iterators = epoch_iterator, iter(self.callback_handler.train_dataloader)
            fetched = list(islice(self._iterators[1], count))
        return fetched

    def _run_sample(self, training_step: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Run a batch. With `tokens_per_step` or a memory limit, run all of a step's batches in its last call."""
        if inputs is _GAP:
            return torch.zeros((), device=self.args.device)
        run_batch = partial(self._run_batch, partial(training_step, model), model, num_items_in_batch)
        if self._token_weight is None or not (self._memory or _STEP_BATCHES in inputs):
            return run_step(_batches_in(inputs), run_batch, self.accelerator, model)
        self._held_batches += _batches_in(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._held_batches = self._held_batches, []
        return (self._memory.run_step if self._memory else run_step)(batches, run_batch, self.accelerator, model)

    def _run_batch(self, training_step: Any, model: Any, num_items_in_batch: Any, batch: Any) -> torch.Tensor:
        """Run the step at the batch's weight, and with `loss_by_source` add its losses to those of its sources."""
        if self._token_weight is None:
            return training_step(batch, num_items_in_batch)
        inputs, targets = copy.copy(batch), self._count_targets(batch)
        label_rows, sources = inputs.pop(LABEL_ROWS, None), inputs.pop(SOURCES, None)
        # A batch without targets gets a made-up one: the mean of nothing is NaN even at weight 0.
        inputs["labels"] = batch["labels"].clone()
        inputs["labels"].view(-1)[-1:].masked_fill_(targets == 0, 0)
        scorer = Scorer(batch["labels"], self._shifts_labels)
        with scorer.watching(model) if sources else contextlib.nullcontext():
            step = partial(training_step, inputs, num_items_in_batch)
            loss = self._weighting.run(
                step, targets.to(self._token_weight.device) * self._token_weight, self.accelerator
            )
        if sources:
            if (scores := scorer.result()) is None:
                raise ValueError(NO_LOGITS.format("loss_by_source"))
            self._source_losses.add(scores, label_rows, sources)
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the batch's mean loss.

        No model is trusted with `num_items_in_batch`: BERT and T5 accept it and ignore it.
        """
        if "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs=return_outputs)
        inputs, labels = dict(inputs), inputs["labels"]
        count = self._count_targets(inputs).clamp(min=1) if self.compute_loss_func else None
        if self._evaluation and self._evaluation.lines is not None:
            inputs.pop("skip_logits", None)  # the Trainer adds it for Liger
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch=count)
        loss = result[0] if return_outputs else result
        if self._shifts_labels and labels.shape[-1] == 1:  # not even the made-up label was scored
            loss = loss.nan_to_num()
        if self.compute_loss_func and self.args.average_tokens_across_devices:
            loss = loss / self.args.world_size  # the Trainer took the count for that of all ranks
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
        require(
            isinstance(loader.batch_sampler, EvaluationSampler), "the dataloader", "one of get_test_dataloader", loader
        )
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

    def _run_with(self, step: int, num_replicas: int | None, checkpoint: Any) -> Run:
        """Return the run that holds a step: the one that this trainer has trained, or else the stored one."""
        run, args = self._run, self.args
        if run and not checkpoint and run.dataset is self.train_dataset:
            tracing.require_step(step, max(self.state.global_step, run.total(args) or run.steps))
            return run
        run = Run(self.train_dataset, self._order_settings(num_replicas or args.world_size), keeps_all=False)
        return tracing.stored_run(run, step, checkpoint, args)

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
