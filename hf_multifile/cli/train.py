"""Runs `hf-multifile train`. The same command again goes on from the last whole checkpoint."""

import argparse
import copy
import json
import os
import textwrap
from pathlib import Path
from typing import Any

import torch
from transformers import Seq2SeqTrainingArguments, TrainerCallback

from hf_multifile.checks import require
from hf_multifile.cli import launch, models
from hf_multifile.cli.flags import build_datasets, data_of, default_epochs, made, model_config, train_parser
from hf_multifile.data.mix import Mix
from hf_multifile.errors import printable
from hf_multifile.history import format as stored
from hf_multifile.training.batching import Batching
from hf_multifile.training.checkpoints import STATE_FILE, last_checkpoint
from hf_multifile.training.facts import Checkpoint
from hf_multifile.training.order import UNKNOWN_STEPS, data_seed
from hf_multifile.training.saving import set_up_for_inference
from hf_multifile.training.settings import differences
from hf_multifile.training.trainer import MultiFileSeq2SeqTrainer, MultiFileTrainer

_USUAL = {
    "--model_name_or_path NAME": "Train this model: a name on the Hub, or a folder.",
    "--train_data_files PATTERN ...": "Train on these globs, paths, folders or URLs.",
    "--output_dir FOLDER": "Save the model and its checkpoints here.",
    "--block_size N": "Put at most this many tokens in a row. Default: the model's maximum.",
    "--chat": "Read conversations, and score the answers.",
    "--validation_split_percentage P": "Hold out this much for evaluation. Or give --eval_data_files.",
    "--learning_rate RATE": "The peak learning rate. Default: 5e-5.",
    "--num_train_epochs N": "Go through the data this often. Default: 3, or 1 with total_tokens or phases.",
    "--per_device_train_batch_size N": "Put this many rows in a batch. Default: 8.",
    "--save_steps N": "Save a checkpoint after every N steps. Default: 500.",
    "--lora_r N": "Train only LoRA adapters of this rank.",
    "--on_changed_data continue": "Go on although the data has changed, with what is not yet served.",
}
_OF_LORA = ("lora_r", "lora_alpha", "lora_target_modules")
_OF_THE_MODEL = ("model_name_or_path", "from_scratch", "config_overrides", "dtype", *_OF_LORA)
_START_ANEW = "For a new run, give another --output_dir, or pass --resume_from_checkpoint no."


def run(argv: list[str]) -> str:
    """Train and evaluate as the flags say, and return what became of it."""
    parser = train_parser()
    parser.add_argument("--help_all", action="help", help="List every flag.")
    if "--help_all" not in argv:
        parser.format_help = lambda: _short_help(parser)  # type: ignore[method-assign]
    flags = parser.parse(argv)
    with parser.respelling():
        _check(flags)
        if not launch.is_under_launcher():
            if (count := flags.num_processes or (0 if flags.use_cpu else torch.cuda.device_count())) > 1:
                launch.run_ranks(count, argv)
                return ""
            if torch.cuda.device_count() > 1:  # or the Trainer would spread one process over all of them
                os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return _train(flags)


def _short_help(parser: Any) -> str:
    lines = (textwrap.fill(f"  {flag:<34}{text}", 100, subsequent_indent=" " * 36) for flag, text in _USUAL.items())
    more = (
        "Each flag is also a key of run.yaml, and overrides it. --help_all lists all, with those of TrainingArguments."
    )
    return "\n".join([parser.format_usage(), parser.description, "", *lines, "", textwrap.fill(more, 100), ""])


def _check(flags: argparse.Namespace) -> None:
    """Refuse what is wrong with the flags alone, before any rank starts."""
    require(flags.model_name_or_path, "--model_name_or_path", "given", None)
    require(flags.num_processes is None or flags.num_processes >= 1, "num_processes", "at least 1", flags.num_processes)
    require(flags.lora_r >= 0, "lora_r", "at least 0", flags.lora_r)
    for name in ("lora_alpha", "lora_target_modules", "merge_lora"):
        if getattr(flags, name) and not flags.lora_r:
            raise ValueError(f"--{name} needs --lora_r.")
    made(Batching, flags)
    default_epochs(data_of(copy.copy(flags), None))


def _train(flags: argparse.Namespace) -> str:
    config = model_config(flags)
    data, args = data_of(flags, config), _training_arguments(flags)
    last = _last_checkpoint(flags, args)
    if last and flags.logging_steps is None:  # or the Trainer would warn of the value that `_TenLosses` has set
        args.logging_steps = json.loads((last.folder / STATE_FILE).read_bytes())["logging_steps"]
    tokenizer, train, evaluation = build_datasets(data, flags, config, seed=data_seed(args))
    if args.do_eval and evaluation is None:
        raise ValueError("Evaluation needs --eval_data_files or --validation_split_percentage.")
    vocabulary = config.get_text_config().vocab_size
    model = models.load_model(flags, config, len(tokenizer))
    if tokens := models.new_tokens(model, vocabulary, tokenizer, train) if flags.lora_r else []:
        set_up_for_inference(train, model, tokenizer)
    model = models.with_lora(model, flags, tokens) if flags.lora_r else model
    by_source = isinstance(train, Mix) and not args.use_liger_kernel  # whose loss comes without logits
    trainer = (MultiFileSeq2SeqTrainer if data.pairs else MultiFileTrainer)(
        model,
        args,
        data.collator(evaluation if train is None else train, model=model),
        train,
        evaluation,
        processing_class=tokenizer,
        callbacks=[_TenLosses()] if flags.logging_steps is None else [],
        batching=made(Batching, flags),
        loss_by_source=by_source if flags.loss_by_source is None else flags.loss_by_source,
        on_changed_data=flags.on_changed_data,
    )
    trainer.noted_settings = _model_settings(flags)
    outcome = ""
    if train is not None:
        if not data.streaming:
            trainer.accelerator.print(train.report)
        if data.chat and not data.streaming:
            trainer.accelerator.print(f"Row 0, with its scored tokens in brackets: {train.show(0)!r:.2000}")
        has_trained, folder = _go_on(trainer, last), printable(args.output_dir)
        outcome = f"The model is in {folder}." if has_trained else f"The run in {folder} has finished already."
        # The state is written last, so without it the model may be half saved.
        if has_trained or flags.merge_lora or not Path(args.output_dir, STATE_FILE).exists():
            trainer.accelerator.wait_for_everyone()
            models.save_merged(trainer, flags, config) if flags.merge_lora or tokens else trainer.save_model()
            trainer.save_state()
    if trainer.eval_dataset is not None:  # after a change of the data, nothing may be left of a test side
        trainer.log_metrics("eval", metrics := trainer.evaluate())
        trainer.save_metrics("eval", metrics)
    trainer.accelerator.wait_for_everyone()
    return outcome if args.process_index == 0 else ""


def _training_arguments(flags: argparse.Namespace) -> Any:
    """Return the Trainer's arguments, with the defaults that depend on the data and on the machine."""
    given = copy.copy(flags)
    given.num_train_epochs = (
        default_epochs(data_of(given, None)) if flags.num_train_epochs is None else flags.num_train_epochs
    )
    given.use_cpu = not torch.accelerator.is_available() if flags.use_cpu is None else flags.use_cpu
    if flags.bf16 is None and not (given.use_cpu or flags.fp16 or flags.dtype == "float16"):
        given.bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return made(Seq2SeqTrainingArguments, given)


def _model_settings(flags: argparse.Namespace) -> dict[str, str]:
    """Return the settings that the trainers cannot see. A folder counts by its place, however it is spelt."""
    settings = {name: str(getattr(flags, name)) for name in _OF_THE_MODEL}
    name = flags.model_name_or_path
    return settings | {"model_name_or_path": os.path.realpath(name) if os.path.isdir(name) else name}


def _last_checkpoint(flags: argparse.Namespace, args: Any) -> Checkpoint | None:
    """Return the checkpoint from which the same command goes on. Raise if it is one of another model."""
    has_training = flags.train_data_files or flags.train_data_config
    last = Checkpoint.read(last_checkpoint(args)) if has_training and args.resume_from_checkpoint is None else None
    for change in differences(_settings_in(last), _model_settings(flags)):
        raise ValueError(printable(f"The run in {args.output_dir} was trained with {change}. {_START_ANEW}"))
    return last


def _settings_in(checkpoint: Checkpoint | None) -> dict[str, str]:
    if not (checkpoint and "history" in checkpoint.facts):
        return {}
    return stored.read_fields(checkpoint.folder / stored.FOLDER)["log"][-1]["settings"]


def _go_on(trainer: Any, last: Checkpoint | None) -> bool:
    """Train, and tell whether there was anything to train. A finished run with other settings is an error."""
    folder = trainer.args.output_dir
    trainer.add_callback(_ForgetSavedModel())
    try:
        metrics = trainer.train(last and str(last.folder)).metrics
    except ValueError as error:
        if last and str(error).startswith("The checkpoint was trained with"):
            raise ValueError(f"{str(error).partition(' Or restore')[0]} {_START_ANEW}") from None
        raise
    if last and trainer.state.global_step == last.step:
        for change in differences(_settings_in(last), trainer.training_settings()):
            raise ValueError(printable(f"The run in {folder} has finished with {change}. {_START_ANEW}"))
        return False
    trainer.save_metrics("train", metrics)
    return True


class _TenLosses(TrainerCallback):
    """Logs so often that even a short run has ten losses. A stream's length is not known at first."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        steps = state.global_step if state.max_steps == UNKNOWN_STEPS else state.max_steps
        state.logging_steps = args.logging_steps = min(max(steps // 10, 1), 500)


class _ForgetSavedModel(TrainerCallback):
    """Removes the state that marks the model in `output_dir` as the run's last, as soon as the run goes on."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            Path(args.output_dir, STATE_FILE).unlink(missing_ok=True)
