"""Checks that a model can learn from a dataset's rows."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hf_multifile.compat import uncompiled

Batch = Mapping[str, Any]

_TASKS = ("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "MULTIPLE_CHOICE")
_UNPACK = 'Leave out chunking="pack".'  # this suits text and conversations alike


class ModelKind(NamedTuple):
    model: str
    rows: str  # with the option that makes them


CAUSAL = ModelKind("a causal model", "causal rows (MultiFileDataset with mlm=False)")
MASKED = ModelKind("a masked model", "masked rows (MultiFileDataset with mlm=True, or --mlm)")
SEQ2SEQ = ModelKind("an encoder-decoder model", "pairs (MultiFilePairDataset, or --pairs)")


def bare(model: Any) -> Any:
    """Return the model inside PEFT's and `torch.compile`'s wrappers."""
    return uncompiled(model.get_base_model() if hasattr(model, "get_base_model") else model)


def kinds_of(model: Any) -> list[ModelKind]:
    """Return the kinds that transformers lists the model under. A model of the user's own has none."""
    from transformers.models.auto import modeling_auto  # it takes a second that workers need not spend

    model = bare(model)
    names = {kind.__name__ for kind in type(model).__mro__}
    if is_classifier(model):  # it may be an encoder-decoder too
        return []
    is_of = {
        SEQ2SEQ: getattr(getattr(model, "config", None), "is_encoder_decoder", False),
        MASKED: not names.isdisjoint(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()),
        CAUSAL: not names.isdisjoint(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()),
    }
    return [kind for kind, holds in is_of.items() if holds]


def is_classifier(model: Any) -> bool:
    """Tell whether transformers lists the model as one that picks a class or a span, and predicts no tokens."""
    from transformers.models.auto import modeling_auto

    names = {kind.__name__ for kind in type(bare(model)).__mro__}
    return any(
        names.intersection(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()) for task in _TASKS
    )


def refuse_classifier(model: Any) -> None:
    if is_classifier(model):
        raise ValueError(
            f"{type(bare(model)).__name__} is a classifier, but these rows have no class labels: their labels are "
            "tokens. Load a language model, as with AutoModelForCausalLM, or give the trainer a datasets.Dataset "
            "that has your labels."
        )


def require_kind(model: Any, wanted: ModelKind) -> None:
    """Raise if the model is known to be of another kind than `wanted`, or to see the tokens that it predicts."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    refuse_classifier(model := bare(model))
    kinds, name = kinds_of(model), type(model).__name__
    if kinds and wanted not in kinds:
        raise ValueError(
            f"{name} is {kinds[0].model}, but the dataset has {wanted.rows}. "
            f"Give it {kinds[0].rows}, or take {wanted.model}."
        )
    is_encoder = kinds == [CAUSAL] and model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not getattr(model.config, "is_decoder", True):
        raise ValueError(
            f"{name} has is_decoder=False, so it sees the tokens that it should predict. "
            f"Set is_decoder=True in its config, or take {MASKED.model} and {MASKED.rows}."
        )


def positions_of(model: Any) -> int | None:
    """Return the longest row that the model is made for, or None if it states no limit."""
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    stated = getattr(config, "max_position_embeddings", None)
    if not isinstance(stated, int) or stated <= 0:
        return None
    rope = getattr(config, "rope_scaling", None) or {}
    if rope.get("factor"):  # some configs state the number before it is stretched, and some after
        return max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))
    for name, module in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return stated - module.padding_idx - 1  # RoBERTa counts from behind its pad id
    return stated


def positions_of_config(config: Any) -> int | None:
    """Return the number of positions that a config states, less those that its model cannot use."""
    from transformers import AutoModel
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    stated = getattr(config, "max_position_embeddings", None)
    if not stated or getattr(config, "model_type", None) not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return stated
    with torch.device("meta"):  # only the modules show it, and on this device they take no memory
        return min(stated, positions_of(AutoModel.from_config(copy.deepcopy(config))) or stated)


def require_separate_documents(model: Any, collate: Callable[[Any], Batch]) -> None:
    """Raise unless a packed document gets the logits that it gets alone. It runs the model, so no list goes stale."""

    def logits(batch: Batch) -> torch.Tensor:
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        return model(**{key: value for key, value in inputs.items() if key != "labels"})["logits"][0].float()

    def around(neighbour: list[int]) -> Batch:
        ids, positions = torch.tensor(document + neighbour + document), torch.arange(9) % 3
        return {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}

    # An offloaded weight has no device. Its hook moves the inputs to where it runs.
    name, device = type(model).__name__, next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    document, neighbours = [5, 6, 7], [[8, 9, 10], [11, 4, 12]]
    # Both batches hold the same tokens in the same shape, so they round alike, also where int8 goes by the whole batch.
    batch, swapped = (collate(list(map(around, order))) for order in (neighbours, neighbours[::-1]))
    if "labels" not in batch or batch["labels"][0, 3] != -100:
        raise ValueError(f"The collator lets a label cross from one packed document to the next. {_advice_for(batch)}")
    lone = {"input_ids": torch.tensor([document])}
    with probing(model):
        alone = logits(lone)
        if len(alone) != len(document):
            raise ValueError(f"{name} adds tokens to a row, as prompt tuning does, not to each document. {_UNPACK}")
        try:
            packed, other = logits(batch), logits(swapped)
            numbered = logits(lone | {"position_ids": torch.arange(3)[None]})
        except ValueError as error:  # transformers refuses a flattened batch where a kernel is missing
            raise ValueError(f"{name} refuses this collator's packed rows ({error}). {_advice_for(batch)}") from error
    scale = (alone - alone.mean(-1, keepdim=True)).abs().max()
    leaks = (packed[6:9] - other[6:9]).abs().max() > 1e-4 * scale
    # A model may go by the place in the row, which also rounds differently, or count positions from 2 as RoBERTa does.
    shifts = torch.cat([packed[6:9] - packed[:3], numbered - alone]).abs().max() > 0.1 * scale
    if leaks or shifts:
        cause = f"With this collator, {name} lets packed documents attend to or shift each other."
        raise ValueError(f"{cause} {_advice_for(batch)}")


def _advice_for(batch: Batch) -> str:
    """Say what may keep packed documents apart, given a batch in which they are not."""
    if "attention_mask" in batch or batch.get("use_cache") is not False:
        return "Use the dataset's collator()."
    if len(batch["input_ids"]) == 1:
        return _UNPACK
    return f"{_UNPACK} Or, with flash attention or a hybrid model's GPU kernels, use dataset.collator(flatten=True)."


def misses_next_token(loss_of: Callable[[Batch], torch.Tensor], device: torch.device) -> bool:
    """Tell whether a loss scores each position by its own label, or by the one after the next.

    Each run has one label. With nothing to score, a loss is NaN, 0, or the little that a router adds.
    """

    def loss(at: int, label: int, first_input: int = 5) -> float:
        ids, labels = torch.tensor([[[first_input, 7, 8]], [[-100] * 3]], device=device)
        labels[0, at] = label
        return float(loss_of({"input_ids": ids, "labels": labels}))

    try:
        copied = loss(0, 5)
        if math.isnan(copied):  # it shifts, and must then score the second label if it scores the third
            return math.isnan(loss(1, 7)) and not math.isnan(loss(2, 8))
        # A loss that rewards copying changes with both the first label and the first input.
        return all(max(other, copied) > 1 and abs(other - copied) > 1e-4 for other in (loss(0, 6), loss(0, 5, 6)))
    except Exception:  # a model or a loss of the user's may need more than these three tokens
        return False


@contextlib.contextmanager
def probing(model: Any) -> Iterator[None]:
    """Let the model run without dropout, gradients or compiling, and then restore the mode of each of its modules."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
