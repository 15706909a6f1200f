"""Refuses, or warns of, a run that would go wrong in silence: by its model or its mode."""

import logging
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from hf_multifile.compat import running_trainer
from hf_multifile.data.collators import Collator, Padding, innermost, padding_of
from hf_multifile.data.models import (
    CAUSAL,
    ModelKind,
    bare,
    kinds_of,
    misses_next_token,
    positions_of,
    probing,
    refuse_classifier,
    require_kind,
)
from hf_multifile.data.rows import Rows, is_customized, narrow_lengths, table_of
from hf_multifile.data.stream import RowStream
from hf_multifile.training.order import sampling_strategy

logger = logging.getLogger(__name__)

_warned: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # for a model, its warnings so far


def warn(args: Any, message: str) -> None:
    """Log a warning on the first rank only."""
    if args.process_index == 0:
        logger.warning(message)


def is_ours(dataset: Any) -> bool:
    return isinstance(dataset, Rows | RowStream)


def rows_of(dataset: Any) -> Any:
    """Return the dataset behind a stream, or any other dataset as it is."""
    return dataset.dataset if isinstance(dataset, RowStream) else dataset


def refuse_inexact_modes(trainer: Any) -> None:
    args, strategy = trainer.args, sampling_strategy(trainer.args)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(parallelism, f"{kind}_size", 1) for kind in ("tp", "cp", "sp")] + [trainer.get_tp_size()]
    loaded_with = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    sizes.append(getattr(loaded_with, "pp_size", 1))
    is_xla = "XLA" in (args.device.type.upper(), trainer.accelerator.distributed_type)
    refusals = {
        "DataParallel over several GPUs averages their means. Start with torchrun or accelerate launch": args.n_gpu > 1,
        "XLA devices (TPUs) need a loader that accelerate prepared. Use the stock Trainer with the callback": is_xla,
        "Tensor, pipeline, context and sequence parallelism need ranks that share a batch": max(sizes) > 1,
        "split_batches divides a batch that belongs to one rank already": args.accelerator_config.split_batches,
        "batch_eval_metrics never sees the rows in dataset order": args.batch_eval_metrics,
        "eval_do_concat_batches=False cannot be put in dataset order": not args.eval_do_concat_batches,
        f"{strategy} is replaced by batching=Batching(...)": strategy in ("group_by_length", "batch_rebalance"),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(f"{type(trainer).__name__} cannot be exact in this mode: {reason}.")


def is_sharded(trainer: Any) -> bool:
    loaded_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)  # transformers 5
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or loaded_sharded


def model_kind_for(dataset: Any, collate: Any) -> ModelKind | None:
    """Return the kind of model that the batches' labels are made for, or None if the user makes the labels."""
    if is_ours(dataset) and isinstance(innermost(collate), Collator) and not is_customized(rows_of(dataset)):
        return table_of(rows_of(dataset)).kind.model_kind
    return None


def check_training(dataset: Any, collate: Any, args: Any) -> None:
    """Check the running Trainer, which may be a stock one, against its training rows."""
    if trainer := running_trainer(args):
        check_model(dataset, trainer, collate)
        _warn_of_narrow_weights(trainer)


def _warn_of_narrow_weights(trainer: Any) -> None:
    """Warn of weights that train in 16 bits. transformers 5 loads them so by default, but it may also be meant."""
    types = {each.dtype for each in trainer.model.parameters() if each.requires_grad}
    if types and types <= {torch.bfloat16, torch.float16} and not is_sharded(trainer):  # those keep float32 copies
        warn(
            trainer.args,
            "The weights train in 16 bits, in which most small updates are rounded away. Unless you mean that, load "
            'the model with dtype="float32", and set bf16=True for speed.',
        )


def check_model(dataset: Any, trainer: Any, collate: Any) -> None:
    """Refuse a model that would learn the wrong thing from our rows. It must be ready to run, on every rank.

    Rows with too many positions or ids for the model only get a warning, once for each model: rotary positions go on
    past the stated number, and a tokenizer's last ids may never occur.
    """
    if not is_ours(dataset):
        return
    rows, model, inner = rows_of(dataset), trainer.model, bare(trainer.model)
    if wanted := model_kind_for(rows, collate):
        require_kind(model, wanted)
    elif _is_stock(collate) and not is_customized(rows):
        refuse_classifier(model)
    if wanted == CAUSAL or (_keeps_causal_labels(rows, collate) and kinds_of(model) in ([], [CAUSAL])):
        _require_next_token_loss(trainer)
    warned = _warned.setdefault(inner, set())
    for message in (*_too_long(rows, inner, padding_of(collate)), *_too_many_ids(rows, inner)):
        if message not in warned:
            warned.add(message)
            logger.warning(message)
    table_of(rows).kind.check_model(model, collate)


def _keeps_causal_labels(dataset: Rows, collate: Any) -> bool:
    """Tell whether causal rows go through a collator of transformers, none of which shifts labels."""
    is_causal = table_of(dataset).kind.model_kind == CAUSAL and not is_customized(dataset)
    return _is_stock(collate) and is_causal and not getattr(innermost(collate), "mlm", False)


def _is_stock(collate: Any) -> bool:
    return getattr(innermost(collate), "__module__", None) == "transformers.data.data_collator"


def _require_next_token_loss(trainer: Any) -> None:
    """Raise if the trainer's loss is not that of the next token. Unshifted labels teach a model to copy its input."""
    model, device, name = trainer.model, trainer.args.device, type(bare(trainer.model)).__name__
    forward = model if is_sharded(trainer) else bare(model).forward  # without hooks, unless they gather the weights
    with probing(model), probing(trainer.model_wrapped):
        # `compute_loss` may be the user's, and keep records. So it is asked only where there is a doubt.
        is_in_doubt = trainer.label_smoother or misses_next_token(lambda batch: _loss_in(forward(**batch)), device)
        if not (is_in_doubt and misses_next_token(partial(trainer.compute_loss, trainer.model_wrapped), device)):
            return
    if trainer.label_smoother:
        raise ValueError(
            f"With label smoothing, {type(trainer).__name__} does not shift the labels of this {name}, so it would "
            "learn to copy its input. Use MultiFileTrainer, or set label_smoothing_factor=0."
        )
    raise ValueError(
        f"{name} does not shift its labels by one, so it would learn to copy its input, or to skip a token. "
        "Take another model, or pass a compute_loss_func that scores each position by the next label."
    )


def _loss_in(output: Any) -> Any:
    return output["loss"] if isinstance(output, Mapping) else output[0]


def _too_long(dataset: Rows, model: Any, padding: Padding) -> Iterator[str]:
    """Yield a warning if rows are longer than the model's positions. It tokenizes nothing."""
    table, positions = table_of(dataset), positions_of(model)
    if positions is None or padding.width(table.longest) <= positions:
        return
    width = padding.width(int(narrow_lengths(dataset).max(initial=0)) if table.is_complete else table.longest)
    if width > positions:
        yield (
            f"Rows have up to {width:,} tokens, but {type(model).__name__} is made for {positions:,} positions, and "
            f"may fail or predict badly beyond them. Lower block_size (for pairs and chat, max_length) to {positions}."
        )


def _too_many_ids(dataset: Rows, model: Any) -> Iterator[str]:
    """Yield a warning for each tokenizer that has more ids than the model embeds or predicts."""
    corpus, name = table_of(dataset).corpora[0], type(model).__name__
    ids, room = corpus.input_specials.vocabulary, _layer_size(model, "get_input_embeddings", "num_embeddings")
    if room is not None and ids > room:
        yield (
            f"The tokenizer has {ids:,} ids, but {name} embeds {room:,}, and fails on a row that holds a later one. "
            f"Use the model's own tokenizer, or call model.resize_token_embeddings({ids})."
        )
    if corpus.complete and table_of(dataset).kind.has_target_text:
        target_ids = corpus.specials[-1].vocabulary
        outputs = _layer_size(model, "get_output_embeddings", "out_features")
        if outputs is not None and target_ids > outputs and (target_ids, outputs) != (ids, room):
            yield (
                f"The targets' tokenizer has {target_ids:,} ids, but {name} predicts {outputs:,}, and fails on a row "
                f"that holds a later one. Give its decoder a vocabulary of {target_ids}."
            )


def _layer_size(model: Any, getter: str, attribute: str) -> int | None:
    """Return a layer's stated size, which holds even while its weights are sharded. A user's model may have none."""
    try:
        return getattr(getattr(model, getter)(), attribute)
    except (AttributeError, NotImplementedError):
        return None
