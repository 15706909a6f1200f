"""Takes the last step and the length of the learning-rate schedule from the real dataloader."""

import math
import weakref
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import DefaultFlowCallback, TrainerCallback
from transformers.trainer_utils import has_length

from hf_multifile.checks import require, strict
from hf_multifile.compat import (
    calling_handler,
    resumed_folder,
    running_trainer,
    trainer_being_made,
    withhold_next_step,
    wrapped,
)
from hf_multifile.data.rows import Rows, table_of
from hf_multifile.data.stream import RowStream
from hf_multifile.training import best, checkpoints, migrate
from hf_multifile.training.checkpoints import STATE_KEY
from hf_multifile.training.checks import check_training, is_ours, rows_of, warn
from hf_multifile.training.data_checks import check_data, check_unseen
from hf_multifile.training.facts import (
    OTHER_ROWS,
    STATE_VERSION,
    check_ranks,
    has_same_rows,
    refuse,
    stock_order_facts,
    stored_facts,
)
from hf_multifile.training.lr_schedule import Schedule, peak_rates
from hf_multifile.training.order import UNKNOWN_STEPS, Facts, count_training_steps, steps_per_epoch
from hf_multifile.training.resume import Change, facts_of
from hf_multifile.training.run import Run
from hf_multifile.training.saving import require_stop, set_up_for_inference
from hf_multifile.training.settings import differences

_OVERRIDE_EARLIER = "To override max_steps, pass ExactStepsCallback to the Trainer's constructor."


class ExactStepsCallback(TrainerCallback):
    """Makes the last step, the progress bar, the warm-up and the learning-rate schedule agree with the dataloader.

    It mends a schedule that was built from a wrong count, also after a resume, and logs what it changed.

    Args:
        override_max_steps: train for `num_train_epochs` although `max_steps` is set.
        warmup: steps, or a fraction of all steps. Without it the arguments' warm-up holds, else the schedule's own.
    """

    @strict
    def __init__(self, override_max_steps: bool = False, warmup: int | float | None = None) -> None:
        valid = warmup is None or 0 <= warmup < 1 or (warmup >= 1 and warmup == int(warmup))
        require(valid, "warmup", "a number of steps or a fraction below 1", warmup)
        self.override_max_steps, self.warmup = override_max_steps, warmup
        self._used: weakref.WeakSet = weakref.WeakSet()  # schedulers that an earlier train() has run down
        self._own_rates: list[float] = []  # of an optimizer that the user made, before a checkpoint overwrites them
        self._reset()

    def _reset(self) -> None:
        """Forget the last `train()`, so that its optimizer and its data can be freed."""
        self._schedule = Schedule(None)
        self._stored: Facts = {}  # those of the checkpoint
        self._facts: Facts = {}  # for the next checkpoints
        self._run: Run | None = None  # of our trainers
        self._announces_epochs = False  # since the Trainer sees epochs that are longer than the run
        self._stream: RowStream | None = None
        self._batches: int | None = None  # in an epoch, on one rank, if the Trainer's count decides
        self._deadline = math.inf  # the step by which a stream's size has to be known
        self._awaits_size = False  # of a stream
        self._step_rows = 0.0
        self._kept_warmup: int | None = None  # the warm-up's steps, which a change of the data does not move
        self._doubts_best = False  # whether the checkpoint does not say what its best metric was measured on

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._own_rates = peak_rates(kwargs.get("optimizer"))
        if self.override_max_steps and 0 < args.max_steps < UNKNOWN_STEPS:
            # The loop fixes its number of epochs before any later event.
            trainer = trainer_being_made(args)
            warn(args, f"Training for {args.num_train_epochs:g} epochs, not for max_steps={args.max_steps:,}.")
            args.max_steps = -1 if has_length(getattr(trainer, "train_dataset", None)) else UNKNOWN_STEPS

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reset()
        trainer, folder = running_trainer(args), resumed_folder(args)
        resumed = Path(folder) if folder else None
        if not (state.is_hyper_param_search or getattr(trainer, "chooses_checkpoint", False)):
            checkpoints.refuse_stock_choice(resumed, args)
        if resumed and state.global_step:
            checkpoints.require_optimizer_state(resumed)
        self._first_step = state.global_step
        self._schedule = schedule = Schedule(kwargs["lr_scheduler"])
        if schedule.functions:
            if schedule.scheduler in self._used and not state.global_step:
                schedule.rewind()
            self._used.add(schedule.scheduler)

        loader = kwargs["train_dataloader"]
        dataset = next(filter(is_ours, wrapped(loader, "dataset")), None)
        self._batch_rows = getattr(loader, "total_batch_size", None) or args.train_batch_size * args.world_size
        run, change = getattr(loader, "run", None), getattr(loader, "change", None)
        self._run = run
        if isinstance(dataset, RowStream) and has_length(loader):  # a wrapper has given it an end
            self._stream, rows = None, None
        else:
            self._stream, rows = dataset if isinstance(dataset, RowStream) else None, rows_of(dataset)
        check_training(self._stream or rows, getattr(loader, "collate_fn", None), args)

        self._stored, self._facts = (
            stored_facts(state.stateful_callbacks),
            {"version": STATE_VERSION, "ranks": args.world_size},
        )
        state.stateful_callbacks[STATE_KEY] = self._facts
        self._keep_warmup(args, change)
        old_rate = schedule.rate
        self._take_new_rate(args, state)
        if state.global_step and schedule.functions:
            schedule.refresh()  # the optimizer has loaded a rate of the old total
        if run:
            self._begin_run(args, state, run)
        else:
            self._begin_stock_run(args, state, loader, dataset, rows)
        self._facts["warmup"] = schedule.warmup
        if change:
            warn(args, _describe(change, state, old_rate, schedule.rate))
        if args.ignore_data_skip and state.global_step >= state.max_steps:
            _refuse_too_few_steps(state, rows, self._stored)
        evaluation = getattr(trainer, "eval_dataset", None)
        check_data(dataset, evaluation, args, run.samples[-1:] if run and run.is_sampling else None)
        self._check_unseen(args, rows)
        require_stop(dataset, kwargs["model"])
        set_up_for_inference(dataset, kwargs["model"], kwargs.get("processing_class"))
        self._check_best(args, state, evaluation)
        if args.should_save and not state.is_hyper_param_search:  # only now, since a refused run abandons nothing
            checkpoints.abandon_others(resumed, args.output_dir)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_start = step = state.global_step
        _update_progress_bar(state)
        loader, first = kwargs["train_dataloader"], self._batches
        if first and has_length(loader) and (now := len(loader)) != first:
            warn(args, f"This epoch has {now:,} batches, the first had {first:,}. The Trainer keeps that count.")
        if step >= state.max_steps:  # a resume from the last step, inside an epoch
            control.should_training_stop = True
            withhold_next_step(args)
        elif self._run and step != self._first_step and self._run.epoch_at(step - 1).stop != step:
            raise ValueError(
                f"A callback has set should_epoch_stop at step {step:,}, but the steps and the schedule count on whole "
                "epochs. To stop early, set should_training_stop. For shorter epochs, give a mix total_tokens."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (run := self._run) and self._awaits_size:
            samples = len(run.samples)
            if self._follow_stream(args, state, run):
                DefaultFlowCallback().on_step_end(args, state, control)
            if not run.is_sampling or len(run.samples) > samples:
                self._check_unseen(args, run.dataset)
        if self._run and self._announces_epochs:
            number, first, stop = self._run.epoch_at(state.global_step - 1)
            state.epoch = number + (state.global_step - first) / (stop - first) if stop else state.epoch
            control.should_epoch_stop |= state.global_step == stop
        elif self._stream and self._batches:
            # The stock Trainer sees one endless epoch, so the ends of epochs and of training are ours to announce.
            accumulation, flow = args.gradient_accumulation_steps, DefaultFlowCallback()
            epoch, step = divmod(state.global_step, steps_per_epoch(self._batches, accumulation))
            state.epoch = epoch + step * accumulation / self._batches
            if not step and not control.should_training_stop:
                flow.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Warn if an iterable dataset did not have the length that it claimed.
        loader = kwargs["train_dataloader"]
        if not (self._batches and has_length(loader) and isinstance(loader.dataset, torch.utils.data.IterableDataset)):
            return
        if self._epoch_start == self._first_step != 0:  # a resumed epoch runs on a copy of the loader
            return
        made = state.global_step - self._epoch_start
        planned = steps_per_epoch(self._batches, args.gradient_accumulation_steps)
        ended = getattr(loader, "end_of_dataloader", made < planned)
        if (made != planned) if ended else (made >= planned):
            truth = f"it ended after {made:,} steps" if ended else "it had more rows when the epoch ended"
            promise = f"it promises {planned:,} steps an epoch"
            warn(args, f"The dataset's length is false: {promise}, but {truth}. Fix __len__.")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for log in (logs, *state.log_history[-1:]):
            if self._awaits_size:
                log.pop("epoch", None)
            if (args.max_steps > 0 or self._announces_epochs) and self._step_rows and log.get("train_runtime"):
                # The Trainer computes its speeds from `args.max_steps`. Recompute them from the steps that ran.
                steps = state.global_step - self._first_step
                log["train_samples_per_second"] = round(steps * self._step_rows / log["train_runtime"], 3)
                log["train_steps_per_second"] = round(steps / log["train_runtime"], 3)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._doubts_best and best.counts_other_tokens(metrics or {}, state):
            best.forget_best(args, state)
            self._doubts_best = False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and not state.is_hyper_param_search:
            checkpoints.reclaim(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._stream:
            self._stream.close()
            self._stream.first_pass = None
        self._reset()

    def _goes_by_epochs(self, args: Any) -> bool:
        """Tell whether `num_train_epochs` ends the run, and not `max_steps`."""
        return self.override_max_steps or not 0 < args.max_steps < UNKNOWN_STEPS

    def _warmup(self, args: Any) -> float | None:
        """Return the warm-up in steps or as a fraction, or None if the schedule's own holds."""
        # transformers 4 has warmup_ratio; 5 takes a fraction in warmup_steps.
        given = args.warmup_steps or getattr(args, "warmup_ratio", None) or None
        given = given if self.warmup is None else self.warmup
        return given if self._kept_warmup is None or (given or 0) >= 1 else self._kept_warmup

    def _keep_warmup(self, args: Any, change: Change | None) -> None:
        """From the first change of the data on, keep the warm-up's steps, which might otherwise move with the total."""
        if change or self._stored.get("keeps_warmup"):
            self._kept_warmup = self._stored.get("warmup")
            if change and self._kept_warmup is None and (fraction := self._warmup(args)):  # 0.2.0 did not store it
                self._kept_warmup = math.ceil(fraction * change.old_total)
            self._facts["keeps_warmup"] = True

    def _take_new_rate(self, args: Any, state: Any) -> None:
        """Go on at the rate that is given now. The Trainer has just replaced it with the checkpoint's."""
        optimizer, new = self._schedule.optimizer, self._own_rates or [args.learning_rate]
        old = self._stored.get("rates")
        if old is None and self._own_rates:  # 0.3.0 and earlier stored them only in the optimizer
            old = peak_rates(optimizer)
        elif old is None and getattr(optimizer, "defaults", {}).get("lr") == args.learning_rate:
            old = list(set(peak_rates(optimizer)))
        if state.global_step and optimizer and old and len(old) == len(new) and old != new:
            self._schedule.rescale(old, new)
            now, was = (", ".join(f"{rate:g}" for rate in dict.fromkeys(rates)) for rates in (new, old))
            warn(args, f"The run goes on with a peak learning rate of {now}. The checkpoint's was {was}.")
        self._facts["rates"] = new

    def _check_unseen(self, args: Any, dataset: Any) -> None:
        """Compare the evaluation data with the training data, or with a stream's latest and largest sample."""
        sample = self._run.samples[-1] if self._run and self._run.is_sampling else None
        check_unseen(dataset, getattr(running_trainer(args), "eval_dataset", None), args, sample)

    def _check_best(self, args: Any, state: Any, evaluation: Any) -> None:
        key = best.evaluation_key(evaluation, args)
        if key and self._stored.get("evaluation", key) != key:
            best.forget_best(args, state)
        self._doubts_best = state.best_metric is not None and "evaluation" not in self._stored
        self._facts |= {"evaluation": key} if key else {}

    def _begin_run(self, args: Any, state: Any, run: Run) -> None:
        """Count the steps of one of our trainers, which has compared its checkpoint already."""
        self._announces_epochs = not run.is_plain
        if self._announces_epochs:
            self._come_first()
        if not run.is_sampling:
            return self._count_run(args, state, run)
        # Start without the number of steps, for as long as no rate and no decision can depend on it.
        if self._goes_by_epochs(args):
            self._schedule.refuse_placeholder(UNKNOWN_STEPS, self._warmup(args))
            self._deadline = self._find_deadline(args)
        if self._deadline > 0:
            self._resize_schedule(args, None if self._goes_by_epochs(args) else args.max_steps)
        self._awaits_size = True
        self._follow_stream(args, state, run)

    def _follow_stream(self, args: Any, state: Any, run: Run) -> bool:
        """Take another sample, or wait for all tokens, if the next step could depend on it. Tell whether all are known.

        That goes by the steps alone, so every rank does it at the same one.
        """
        assert run.stream
        run.stream.advance()
        samples = len(run.samples)
        if state.global_step >= self._deadline:
            run.end_sampling()
        run.look_ahead(state.global_step, args.num_train_epochs if self._goes_by_epochs(args) else 1)
        if run.is_sampling:
            for sample in run.samples[samples:]:
                check_ranks(sample.fingerprint)
            return False
        self._awaits_size = False
        self._count_run(args, state, run)
        return True

    def _count_run(self, args: Any, state: Any, run: Run) -> None:
        if run.table.sources:
            check_ranks(run.table.fingerprint)
        run.reach(0)
        self._facts |= facts_of(run, state.global_step)  # also for a subclass whose `save_model` does not call ours
        steps, per_epoch = run.steps_in(args.num_train_epochs), sum(run.phase_steps)
        self._step_rows = run.table.size / max(per_epoch, 1)
        if not self._goes_by_epochs(args):
            steps = self._keep_max_steps(args, per_epoch)
        elif 0 < args.max_steps < steps and args.max_steps < UNKNOWN_STEPS:
            raise ValueError(_OVERRIDE_EARLIER)
        state.num_train_epochs = -(-steps // per_epoch) if run.is_plain else math.ceil(args.num_train_epochs)
        self._set_total(args, state, steps)
        if run.table.has_phases:
            stops = {
                stage.phase: stage.stop for stage in run.stages if stage.epoch == 0 and stage.stop > state.global_step
            }
            self._check_phases(args, state, stops)

    def _begin_stock_run(self, args: Any, state: Any, loader: Any, dataset: Any, rows: Rows | None) -> None:
        """Compare the checkpoint of a Trainer that is not ours, and count its steps. A stream waits for all tokens."""
        table, stream = None if rows is None else table_of(rows), self._stream
        facts = stock_order_facts(loader, dataset, self._batch_rows * args.gradient_accumulation_steps, args)
        self._stored = stored = migrate.upgrade_facts(self._stored, table, stream)
        if table is not None:
            check_ranks(table.fingerprint)
            self._facts["fingerprints"] = table.phase_fingerprints()
        if not args.ignore_data_skip:
            if table is not None and not has_same_rows(stored, table):
                refuse([OTHER_ROWS], stored.get("advice", ""))
            if changes := differences(stored, facts):
                refuse(changes, stored.get("advice", ""))
        self._facts |= facts | {name: stored[name] for name in ["first_pass"] if name in stored}
        if stream and table:
            stream.first_pass = migrate.first_pass(stored) or stream.shuffled
            self._come_first()
            if self._goes_by_epochs(args):
                self._schedule.refuse_placeholder(UNKNOWN_STEPS, self._warmup(args))
            batches = (
                table.size // self._batch_rows if args.dataloader_drop_last else -(-table.size // self._batch_rows)
            )
            return self._set_steps(args, state, batches)
        self._begin_epochs(args, state, loader)
        if table is not None and table.has_phases:
            if facts.get("shuffle"):
                raise ValueError(
                    "The stock Trainer would shuffle the phases of this mix together. Use MultiFileTrainer."
                )
            stops = {phase: math.ceil(each.stop / self._step_rows) for phase, each in enumerate(table.phase_rows())}
            self._check_phases(args, state, stops)

    def _begin_epochs(self, args: Any, state: Any, loader: Any) -> None:
        if has_length(loader):
            self._set_steps(args, state, len(loader), len(loader.dataset) if has_length(loader.dataset) else None)
        elif self._goes_by_epochs(args):
            raise ValueError("The dataset has no length, so its steps cannot be counted. Set max_steps, and keep it.")
        else:
            warn(args, f"The dataset has no length, so max_steps={args.max_steps:,} cannot be checked against it.")
            self._resize_schedule(args, args.max_steps)

    def _check_phases(self, args: Any, state: Any, stops: dict[int, int]) -> None:
        """Refuse a run that would repeat a mix's phases, which end at these steps, and warn of one that cuts them."""
        last = max(stops.values(), default=state.global_step)
        if state.max_steps > last:
            remedy = "Give num_train_epochs=1" + ("." if self._goes_by_epochs(args) else " in place of max_steps.")
            raise ValueError(f"A mix with phases has one epoch, of {last:,} steps, not {state.max_steps:,}. {remedy}")
        if cut := [str(phase + 1) for phase, stop in stops.items() if stop > state.max_steps]:
            warn(args, f"The run ends at step {state.max_steps:,} of {last:,}, which cuts phase(s) {', '.join(cut)}.")

    def _come_first(self) -> None:
        """Move ahead of the callbacks that report, so that they see the mended epoch and speed."""
        if handler := calling_handler():
            handler.callbacks = sorted(
                handler.callbacks, key=lambda other: other is not self and not isinstance(other, DefaultFlowCallback)
            )

    def _set_steps(self, args: Any, state: Any, batches: int, rows: int | None = None) -> None:
        """Count the run's steps from an epoch's batches."""
        if not batches:
            raise ValueError("The dataloader has no batch. Lower the batch size, or set dataloader_drop_last=False.")
        accumulation = args.gradient_accumulation_steps
        per_epoch = steps_per_epoch(batches, accumulation)
        self._batches = batches
        self._step_rows = rows / per_epoch if rows else self._batch_rows * accumulation
        steps = count_training_steps(range(batches), args.num_train_epochs, accumulation)
        if not self._goes_by_epochs(args):
            steps = self._keep_max_steps(args, per_epoch)
        elif steps > state.num_train_epochs * per_epoch:
            raise ValueError(_OVERRIDE_EARLIER)
        elif 0 < args.max_steps < UNKNOWN_STEPS:
            warn(args, f"Training for {args.num_train_epochs:g} epochs, not for max_steps={args.max_steps:,}.")
        state.num_train_epochs = -(-steps // per_epoch)
        self._set_total(args, state, steps)

    def _keep_max_steps(self, args: Any, per_epoch: int) -> int:
        passes = f"{args.max_steps / per_epoch:.3g} passes over the data"
        warn(args, f"max_steps={args.max_steps:,} is {passes} ({per_epoch:,} steps each).")
        return args.max_steps

    def _set_total(self, args: Any, state: Any, steps: int) -> None:
        """Tell the state, the progress bar and the schedule the run's number of steps."""
        state.max_steps, schedule = steps, self._schedule
        state.compute_steps(args, steps)
        _update_progress_bar(state)
        self._resize_schedule(args, steps)
        if schedule.is_opaque:
            warn(args, f"Cannot see or change the length of this {schedule.name}. It should span {steps:,} steps.")

    def _resize_schedule(self, args: Any, steps: int | None) -> None:
        """Set the schedule's warm-up, and its length if `steps` is known."""
        warmup = self._warmup(args)
        if warmup is not None:
            warmup = int(warmup) if warmup >= 1 else math.ceil((steps or 0) * warmup)
        if changes := self._schedule.resize(steps, warmup, args.lr_scheduler_kwargs or ()):
            warn(args, f"Mended the learning-rate schedule: {', '.join(changes)}.")

    def _find_deadline(self, args: Any) -> float:
        """Return the first step that depends on the total number of steps. If that is step 0, say why."""
        warmup, deadline = self._warmup(args), math.inf
        if self._schedule.has_length:
            deadline = self._schedule.warmup if warmup is None else warmup
        if 0 < (warmup or 0) < 1:
            reason = "the warm-up is a fraction of it"
        elif any((getattr(args, f"{kind}_steps") or 1) < 1 for kind in ("logging", "eval", "save")):
            reason = "logging, evaluating or saving is set as a fraction of it"
        elif deadline == 0:
            reason = "the schedule has no warm-up and decays from the first step"
        else:
            return deadline
        warn(args, f"Waiting until all is tokenized: the step count is needed now, because {reason}.")
        return 0


def _refuse_too_few_steps(state: Any, dataset: Rows | None, stored: Facts) -> None:
    """Raise for a resume with `ignore_data_skip` that has no step left, unless it is just that of a finished run."""
    is_other_data = dataset is not None and not has_same_rows(stored, table_of(dataset))
    if state.global_step > state.max_steps or is_other_data:
        raise ValueError(
            f"The checkpoint is at step {state.global_step:,}, but with this data the run has only "
            f"{state.max_steps:,} steps, so nothing would be trained. Raise num_train_epochs or max_steps, or in "
            'place of ignore_data_skip give MultiFileTrainer on_changed_data="continue".'
        )


def _describe(change: Change, state: Any, old_rate: float, rate: float) -> str:
    counts = f"{change.what} changed: {change.new:,} tokens are new, {change.gone:,} are gone, and "
    counts += f"{change.left:,} are left in this epoch." if change.left else "nothing is left in this epoch."
    if state.global_step >= state.max_steps:
        return f"{counts} The run ends at step {state.max_steps:,}, so nothing is left to train."
    steps = f"The run now has {state.max_steps:,} steps, and had {change.old_total:,}."
    return f"{counts} {steps} The next learning rate is {rate:.3g}, and was {old_rate:.3g}."


def _update_progress_bar(state: Any) -> None:
    handler = calling_handler()
    for callback in handler.callbacks if handler else ():
        if (bar := getattr(callback, "training_bar", None)) is not None:
            bar.total = None if state.max_steps == UNKNOWN_STEPS else state.max_steps
        if (tracker := getattr(callback, "training_tracker", None)) is not None:  # a notebook's needs a number
            tracker.total = state.max_steps
