"""ExactStepsCallback: the stopping step and the schedule, from the real dataloader."""

import logging
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback
from transformers.trainer_utils import has_length

from hf_multifile.callers import frames, wrapped
from hf_multifile.data.base import Rows
from hf_multifile.data.isolation import check_isolation
from hf_multifile.data.stream import RowStream
from hf_multifile.options import require
from hf_multifile.training import guards
from hf_multifile.training.schedules import Schedule
from hf_multifile.training.steps import UNKNOWN_STEPS, count_training_steps, steps_per_epoch

logger = logging.getLogger(__name__)


class ExactStepsCallback(TrainerCallback):
    """Makes the last step, the progress bar, the warm-up and the learning-rate schedule agree with the dataloader.

    It mends a schedule that was built from a wrong count, also after a resume, and logs what it changed.

    Args:
        override_max_steps: train for `num_train_epochs` although `max_steps` is set.
        warmup: steps, or a fraction of all steps. Without it the arguments' warm-up holds, else the schedule's own.
    """

    def __init__(self, override_max_steps: bool = False, warmup: float | None = None) -> None:
        valid = warmup is None or 0 <= warmup < 1 or (warmup >= 1 and warmup == int(warmup))
        require(valid, "warmup", "a number of steps or a fraction below 1", warmup)
        self.override_max_steps, self.warmup = override_max_steps, warmup
        self._used: weakref.WeakSet = weakref.WeakSet()  # schedulers that an earlier train() has run down
        self._stream: RowStream | None = None
        self._batches: int | None = None  # in an epoch, on one rank

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.override_max_steps and 0 < args.max_steps < UNKNOWN_STEPS:
            # The loop fixes its number of epochs before any later event.
            trainer = _caller("__init__", lambda owner: getattr(owner, "args", None) is args)
            _say(args, f"Training for {args.num_train_epochs:g} epochs, not for max_steps={args.max_steps:,}.")
            args.max_steps = -1 if has_length(getattr(trainer, "train_dataset", None)) else UNKNOWN_STEPS

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        self._handler = _caller("call_event", lambda owner: isinstance(owner, CallbackHandler))
        self._schedule, self._first_step = Schedule(kwargs["lr_scheduler"]), state.global_step
        self._by_epochs = self.override_max_steps or not 0 < args.max_steps < UNKNOWN_STEPS
        self._batches, self._stream, self._checked = None, None, False
        if self._schedule.functions and self._schedule.scheduler in self._used and not state.global_step:
            self._schedule.rewind()
        elif self._schedule.functions:
            self._used.add(self._schedule.scheduler)
        dataset = next((layer for layer in wrapped(loader, "dataset") if isinstance(layer, Rows | RowStream)), None)
        self._batch_rows = getattr(loader, "total_batch_size", None) or args.train_batch_size * args.world_size
        if isinstance(dataset, RowStream) and not has_length(loader):
            self._stream = dataset
        if dataset is not None:
            rows = self._batch_rows * args.gradient_accumulation_steps
            guards.check_resume(args, state, global_batch=getattr(loader.batch_sampler, "description", None) or rows)
        if self._stream:
            self._begin_stream(args, state)
            return
        if isinstance(dataset, Rows):
            guards.check_ranks(dataset.fingerprint)
            guards.check_resume(args, state, fingerprint=dataset.fingerprint)
            if dataset._kind == "packed":
                check_isolation(kwargs["model"], loader.collate_fn)
        if has_length(loader):
            self._adopt(args, state, len(loader), len(loader.dataset) if has_length(loader.dataset) else None)
        elif self._by_epochs:
            raise ValueError("The dataset has no length, so its steps cannot be counted. Set max_steps, and keep it.")
        else:
            _say(args, f"The dataset has no length, so max_steps={args.max_steps:,} cannot be checked against it.")
            self._resize(args, args.max_steps)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_start = state.global_step
        self._set_bar(state)
        if self._batches and not self._stream and (now := len(kwargs["train_dataloader"])) != self._batches:
            _say(
                args, f"This epoch has {now:,} batches, the first had {self._batches:,}. The Trainer keeps that count."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._stream:
            return
        self._follow_stream(args, state)
        if self._batches:
            # The Trainer sees one endless epoch, so the ends of epochs and of training are ours to announce.
            accumulation, flow = args.gradient_accumulation_steps, DefaultFlowCallback()
            epoch, step = divmod(state.global_step, steps_per_epoch(self._batches, accumulation))
            state.epoch = epoch + step * accumulation / self._batches
            flow.on_step_end(args, state, control)
            if not step and not control.should_training_stop:
                flow.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        if not self._batches or self._stream or not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            return
        if self._epoch_start == self._first_step != 0:  # a resumed epoch runs on a copy of the loader
            return
        made = state.global_step - self._epoch_start
        planned = steps_per_epoch(self._batches, args.gradient_accumulation_steps)
        ended = getattr(loader, "end_of_dataloader", made < planned)
        if (made != planned) if ended else (made >= planned):
            truth = f"it ended after {made:,} steps" if ended else "it had more rows when the epoch ended"
            _say(
                args,
                f"The dataset's length is false: it promises {planned:,} steps an epoch, but {truth}. Fix __len__.",
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for record in (logs, *state.log_history[-1:]):
            if self._stream and not self._batches:
                record.pop("epoch", None)
            if args.max_steps > 0 and self._batches and record.get("train_runtime"):  # the Trainer's go by max_steps
                steps = state.global_step - self._first_step
                record["train_samples_per_second"] = round(steps * self._step_rows / record["train_runtime"], 3)
                record["train_steps_per_second"] = round(steps / record["train_runtime"], 3)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._stream:
            self._stream.close()
        self._stream = self._batches = self._handler = None

    def _begin_stream(self, args: Any, state: Any) -> None:
        warmup = self._warmup_setting(args)
        self._deadline = math.inf  # the step by which the count has to be known
        if self._by_epochs:
            intervals = [getattr(args, f"{kind}_steps") or 1 for kind in ("logging", "eval", "save")]
            if self._schedule.has_length:
                self._deadline = self._schedule.warmup if warmup is None else warmup
            reasons = {
                "the warm-up is a fraction of it": 0 < (warmup or 0) < 1,
                "logging, evaluating or saving is set as a fraction of it": min(intervals) < 1,
                "the schedule has no warm-up and decays from the first step": self._deadline == 0,
            }
            for reason in [reason for reason, holds in reasons.items() if holds][:1]:
                self._deadline = 0
                _say(args, f"Waiting until all is tokenized: the step count is needed now, because {reason}.")
        if self._deadline > 0:
            self._resize(args, None if self._by_epochs else args.max_steps)
        if self._handler:  # the callbacks that report must see the mended epoch and speed
            self._handler.callbacks = sorted(self._handler.callbacks, key=self._goes_later)
        self._follow_stream(args, state)
        if state.global_step >= state.max_steps:
            raise ValueError(
                f"The checkpoint is at the last step, {state.max_steps:,}. Raise num_train_epochs to go on."
            )

    def _goes_later(self, callback: Any) -> bool:
        return callback is not self and not isinstance(callback, DefaultFlowCallback)

    def _follow_stream(self, args: Any, state: Any) -> None:
        """Adopt the count once it is known, waiting for it wherever the next step could depend on it.

        Adopting early changes no rate and no decision, so the ranks need not agree on when they do.
        """
        assert self._stream
        if self._checked:
            return
        step_rows = self._batch_rows * args.gradient_accumulation_steps
        # With this many rows, neither the epoch nor the run ends at this step.
        enough = (math.ceil(state.global_step / min(args.num_train_epochs or 1, 1)) + 1) * step_rows
        due = state.global_step >= self._deadline or self._stream._wait(enough) < enough
        if due:
            self._stream.dataset._corpus.finish()
        if not self._batches and (rows := self._stream._size()):
            batches = rows // self._batch_rows if args.dataloader_drop_last else -(-rows // self._batch_rows)
            self._adopt(args, state, batches)
        if due:  # this step is the same on every rank
            guards.check_ranks(self._stream.fingerprint)
            guards.check_resume(args, state, fingerprint=self._stream.fingerprint)
            self._checked = True

    def _adopt(self, args: Any, state: Any, batches: int, rows: int | None = None) -> None:
        if not batches:
            raise ValueError("The dataloader has no batch. Lower the batch size, or set dataloader_drop_last=False.")
        self._batches, per_epoch = batches, steps_per_epoch(batches, args.gradient_accumulation_steps)
        steps = count_training_steps(range(batches), args.num_train_epochs, args.gradient_accumulation_steps)
        self._step_rows = rows / per_epoch if rows else self._batch_rows * args.gradient_accumulation_steps
        if not self._by_epochs:
            steps = args.max_steps
            _say(
                args, f"max_steps={steps:,} is {steps / per_epoch:.3g} passes over the data ({per_epoch:,} steps each)."
            )
        elif steps > state.num_train_epochs * per_epoch:
            raise ValueError("To override max_steps, pass ExactStepsCallback to the Trainer's constructor.")
        elif 0 < args.max_steps < UNKNOWN_STEPS:
            _say(args, f"Training for {args.num_train_epochs:g} epochs, not for max_steps={args.max_steps:,}.")
        state.max_steps, state.num_train_epochs = steps, -(-steps // per_epoch)
        state.compute_steps(args, steps)
        self._set_bar(state)
        self._resize(args, steps)
        if self._schedule.is_opaque:
            _say(
                args, f"Cannot see or change the length of this {self._schedule.name}. It should span {steps:,} steps."
            )

    def _warmup_setting(self, args: Any) -> float | None:
        # transformers 4 has warmup_ratio; 5 takes a fraction in warmup_steps.
        given = args.warmup_steps or getattr(args, "warmup_ratio", None) or None
        return given if self.warmup is None else self.warmup

    def _resize(self, args: Any, steps: int | None) -> None:
        warmup = self._warmup_setting(args)
        if warmup is not None:
            warmup = int(warmup) if warmup >= 1 else math.ceil((steps or 0) * warmup)
        if changes := self._schedule.resize(steps, warmup, args.lr_scheduler_kwargs or ()):
            _say(args, f"Mended the learning-rate schedule: {', '.join(changes)}.")

    def _set_bar(self, state: Any) -> None:
        total = None if state.max_steps == UNKNOWN_STEPS else state.max_steps
        for callback in self._handler.callbacks if self._handler else ():
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = total
            if (tracker := getattr(callback, "training_tracker", None)) is not None:  # a notebook's needs a number
                tracker.total = state.max_steps


def _caller(method: str, fits: Callable[[Any], bool]) -> Any:
    """A callback is told neither the dataset at first nor its neighbours, one of which holds the progress bar."""
    owners = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == method)
    return next((owner for owner in owners if owner is not None and fits(owner)), None)


def _say(args: Any, message: str) -> None:
    if args.process_index == 0:
        logger.warning(message)
