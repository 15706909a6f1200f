"""Holds every use of another library's private name, and every look at the call stack, each with its reason.

When a new release of transformers, accelerate, datasets or torch breaks the package, look here first.
"""

import contextlib
import multiprocessing.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def wrapped(outer: Any, attribute: str) -> Iterator[Any]:
    """Yield `outer.attribute`, then that object's `attribute`, and so on through every wrapper."""
    while (outer := getattr(outer, attribute, None)) is not None:
        yield outer


def sharded_by_accelerate(inner: Any, attribute: str) -> bool:
    """Tell whether accelerate divides `inner`, a dataset or batch sampler, among the ranks, which it does silently."""
    from accelerate.state import GradientState, PartialState

    loader = GradientState().active_dataloader
    return any(layer is inner for layer in wrapped(loader, attribute)) and PartialState().num_processes > 1


def trainer_being_made(args: Any) -> Any:
    """Return the Trainer being constructed. `on_init_end` is not given the dataset, and later events are too late."""
    return _trainer_in("__init__", args)


def running_trainer(args: Any) -> Any:
    """Return the Trainer whose `train` is running. No event tells a callback how that computes its loss."""
    return _trainer_in("train", args)


def resumed_folder(args: Any) -> Any:
    """Return the checkpoint from which the running Trainer has resumed, or None. No event names it."""
    trains = (frame.f_locals for frame in _frames() if frame.f_code.co_name == "train")
    own = (names for names in trains if getattr(names.get("self"), "args", None) is args)
    return next(own, {}).get("resume_from_checkpoint")


def withhold_next_step(args: Any) -> None:
    """Make the running Trainer find no batch, once. Its loop looks at `should_training_stop` only after a step."""
    trainer = running_trainer(args)

    def nothing(*arguments: Any) -> tuple[list, None]:
        del trainer.get_batch_samples
        return [], None

    if trainer is not None:
        trainer.get_batch_samples = nothing


@contextlib.contextmanager
def overriding(owner: Any, methods: dict[str, Any]) -> Iterator[None]:
    """Give one object other methods for a while. They come before those of any subclass."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(before)


def calling_handler() -> Any:
    """Return the running CallbackHandler. No event names the other callbacks, one of which has the progress bar."""
    from transformers.trainer_callback import CallbackHandler

    return next((owner for owner in _running("call_event") if isinstance(owner, CallbackHandler)), None)


def data_files_as_written(resolved: Any) -> Any:
    """Return `data_files` as the user wrote it. `load_dataset` puts p10 before p2, and reads None as all files."""
    callers = {frame.f_code.co_name: frame for frame in _frames() if frame.f_globals.get("__name__") == "datasets.load"}
    if "load_dataset" in callers:
        return callers["load_dataset"].f_locals["data_files"]
    if callers:
        raise ValueError("load_dataset_builder loses the order of the files. Use MultiFileBuilder(...) itself.")
    return resolved


def register_builder(name: str, module: str) -> None:
    """Let `load_dataset(name)` find the builder in `module`, if datasets has this table. It has no plugin API."""
    with contextlib.suppress(ImportError, TypeError):
        from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

        _PACKAGED_DATASETS_MODULES[name] = (module, "1")


def call_at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Call `function` when this process ends, and return a function that undoes this.

    A process that multiprocessing started ignores `atexit`, and waits for its children. Its own hook is not public.
    """
    return multiprocessing.util.Finalize(None, function, exitpriority=20).cancel


def call_before_pools_are_awaited(method: Callable[[], None]) -> None:
    """Call `method` when Python ends, before the process pools that exist now wait for their jobs.

    `atexit` would come after that wait. This hook cannot be undone, so it does not keep the method's owner alive.
    """
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    with contextlib.suppress(RuntimeError):  # Python is ending already
        threading._register_atexit(call)  # type: ignore[attr-defined]


def chat_environment() -> Any:
    """Return the Jinja sandbox, with its filters and globals, in which transformers renders chat templates."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template("").environment


def without_unused_columns(trainer: Any, collator: Any) -> Any:
    """Wrap a collator so that it honours `remove_unused_columns`. The Trainer does so only for its own loaders."""
    return trainer._get_collator_with_removed_columns(collator)


def generation_options(trainer: Any) -> dict[str, Any]:
    """Return the options that a Seq2SeqTrainer's `evaluate` or `predict` has gathered for `generate`."""
    return getattr(trainer, "_gen_kwargs", {})


def uncompiled(model: Any) -> Any:
    """Return the model inside `torch.compile`'s wrapper, which has no public name for it."""
    return getattr(model, "_orig_mod", model)


def uses_flash_attention(model: Any) -> bool:
    """Tell whether a model uses flash attention. That setting has a public setter, but no getter."""
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def set_last_rates(scheduler: Any, rates: list[float]) -> None:
    """Set the rates that `get_last_lr` returns and the Trainer logs. Only a step would otherwise change them."""
    scheduler._last_lr = rates


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _trainer_in(method: str, args: Any) -> Any:
    return next((owner for owner in _running(method) if getattr(owner, "args", None) is args), None)


def _running(method: str) -> Iterator[Any]:
    """Yield the objects whose `method` is on the call stack, innermost first."""
    return (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name == method)
