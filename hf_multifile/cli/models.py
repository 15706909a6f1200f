"""Loads the model of `hf-multifile train`, gives it adapters, and saves it so that `pipeline` takes the folder."""

import argparse
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, set_seed

from hf_multifile.training.saving import own_stop_ids, set_up_for_inference, turn_end_ids

logger = logging.getLogger(__name__)


def auto_class(config: Any, is_masked: bool) -> Any:
    if getattr(config, "is_encoder_decoder", False):
        return AutoModelForSeq2SeqLM
    return AutoModelForMaskedLM if is_masked else AutoModelForCausalLM


def load_model(flags: argparse.Namespace, config: Any, vocabulary: int) -> Any:
    """Load or make the model. In a type of 16 bits, most updates of a weight would be rounded away."""
    set_seed(flags.seed)
    auto, dtype = auto_class(config, flags.mlm), flags.dtype or ("auto" if flags.lora_r else "float32")
    if flags.from_scratch:
        model = auto.from_config(config, dtype=torch.float32 if dtype == "auto" else getattr(torch, dtype))
    else:
        model = auto.from_pretrained(flags.model_name_or_path, config=config, dtype=dtype)
    if vocabulary > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary)
    return model


def new_tokens(model: Any, first: int, tokenizer: Any, train: Any) -> list[int]:
    """Return the ids that the model has never had to write: those from `first` on, and one that newly ends a turn."""
    return sorted(set(turn_end_ids(train)[:1]).difference(own_stop_ids(model)).union(range(first, len(tokenizer))))


def with_lora(model: Any, flags: argparse.Namespace, tokens: list[int]) -> Any:
    """Add adapters, and train the embeddings of these tokens too."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise ImportError("--lora_r needs peft: pip install peft.") from error

    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if inputs.weight is outputs.weight else [inputs, outputs]
    trained = {name: tokens for name, module in model.named_modules() if module in layers} if tokens else None
    task = {AutoModelForCausalLM: "CAUSAL_LM", AutoModelForSeq2SeqLM: "SEQ_2_SEQ_LM"}
    config = LoraConfig(
        task_type=task.get(auto_class(model.config, flags.mlm)),
        r=flags.lora_r,
        lora_alpha=flags.lora_alpha or 2 * flags.lora_r,
        target_modules=flags.lora_target_modules or "all-linear",
        trainable_token_indices=trained,
    )
    return get_peft_model(model, config)


def save_merged(trainer: Any, flags: argparse.Namespace, config: Any) -> None:
    """Save the adapters, and the base model with them merged in. That is loaded anew, since ours may be sharded."""
    from peft import PeftModel

    folder, tokenizer = Path(trainer.args.output_dir), trainer.processing_class
    trainer.save_model(folder / "adapter")
    if trainer.args.should_save:
        merged = PeftModel.from_pretrained(
            load_model(flags, config, len(tokenizer)), folder / "adapter"
        ).merge_and_unload()
        set_up_for_inference(trainer.train_dataset, merged, None)
        merged.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if not flags.merge_lora:
            logger.warning(f"Adapters cannot change the base model's tokens or stops, so {folder} holds both merged.")
