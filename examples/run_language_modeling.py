"""Train a causal or masked language model on files, from a pretrained model or from scratch.

python examples/run_language_modeling.py --model_name_or_path distilbert/distilgpt2 \
    --train_data_files "corpus/**/*.txt" --validation_split_percentage 5 --output_dir runs/lm

With --chat it fine-tunes on conversations, with the loss on the answers. With --train_data_config it trains on unlike
sources, in phases. Evaluation gives a loss for each source of a mix, and bits per byte for a causal model.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

from hf_multifile import Batching, DataArguments, MultiFileTrainer
from hf_multifile.chat.turns import TAG
from hf_multifile.training.saving import ends_without_id, own_stop_ids, set_up_for_inference, turn_end_ids


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "Load this model, or with --from_scratch only its config."})
    tokenizer_name: str | None = field(default=None, metadata={"help": "Use this tokenizer, not the model's."})
    from_scratch: bool = field(default=False, metadata={"help": "Start from random weights."})
    config_overrides: str = field(default="{}", metadata={"help": 'Change the config, as in {"n_layer": 2}.'})
    dtype: str | None = field(
        default=None, metadata={"help": "Load the weights as this type. Default: float32, or with LoRA as stored."}
    )
    chat_template: str | None = field(default=None, metadata={"help": "With --chat, use this template or file."})
    template_kwargs: str | None = field(default=None, metadata={"help": "Give the template these JSON variables."})
    lora_r: int = field(default=0, metadata={"help": "Train only LoRA adapters of this rank. It needs peft."})
    loss_by_source: bool = field(default=False, metadata={"help": "Log a training loss for each source of a mix."})
    deduplicate: bool = field(
        default=False, metadata={"help": "Train on each text once, and on none that is evaluated."}
    )
    on_changed_data: Literal["error", "continue", "never"] = field(
        default="error", metadata={"help": "Refuse to resume on changed data, or continue with what is not yet seen."}
    )


def load_model(model_args: ModelArguments, config: Any, is_masked: bool, vocabulary: int) -> Any:
    """Load or make the model. In a type of 16 bits, most updates of a weight would be rounded away."""
    auto = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
    dtype = model_args.dtype or ("auto" if model_args.lora_r else "float32")
    if model_args.from_scratch:
        model = auto.from_config(config, dtype=torch.float32 if dtype == "auto" else getattr(torch, dtype))
    else:
        model = auto.from_pretrained(model_args.model_name_or_path, config=config, dtype=dtype)
    if vocabulary > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary)
    return model


def with_lora(model: Any, rank: int, is_masked: bool, new_tokens: list[int]) -> Any:
    """Add adapters, and train the embeddings of tokens that the model has never had to write."""
    from peft import LoraConfig, get_peft_model

    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if inputs.weight is outputs.weight else [inputs, outputs]
    tokens = {name: new_tokens for name, module in model.named_modules() if module in layers}
    settings = {"r": rank, "lora_alpha": 2 * rank, "trainable_token_indices": tokens if new_tokens else None}
    task = None if is_masked else "CAUSAL_LM"
    return get_peft_model(model, LoraConfig(task_type=task, target_modules="all-linear", **settings))


def save_merged(trainer: MultiFileTrainer, base: Any) -> None:
    """Save the base model with the adapters merged in, since adapters alone cannot change its tokens or its stops."""
    from peft import PeftModel

    folder = Path(trainer.args.output_dir)
    merged = PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload()
    set_up_for_inference(trainer.train_dataset, merged, None)
    merged.save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)
    print(f"The run has changed the tokens of the base model, so {folder} holds it with the adapters merged in.")


def main() -> None:
    parser = HfArgumentParser((ModelArguments, DataArguments, Batching, TrainingArguments))
    model_args, data_args, batching, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    tokenizer = AutoTokenizer.from_pretrained(model_args.tokenizer_name or model_args.model_name_or_path)
    may_have_chat = data_args.chat or data_args.train_data_config
    if (model_args.chat_template or model_args.template_kwargs) and not may_have_chat:
        parser.error("--chat_template and --template_kwargs need --chat.")
    config = AutoConfig.from_pretrained(model_args.model_name_or_path, **json.loads(model_args.config_overrides))

    def build() -> tuple[Any, Any]:
        seed = args.seed if args.data_seed is None else args.data_seed
        chat = {name: getattr(model_args, name) for name in ("chat_template", "template_kwargs") if may_have_chat}
        return data_args.build(tokenizer, config=config, seed=seed, deduplicate=model_args.deduplicate, **chat)

    train, evaluation = build()
    # Generating stops only at a token, and a base model's tokenizer may lack the tag that ends a turn.
    if tags := [text for text in ends_without_id(train) if re.fullmatch(TAG, text)]:
        tokenizer.add_tokens(tags, special_tokens=True)
        train, evaluation = build()
    model = load_model(model_args, config, data_args.mlm, len(tokenizer))
    new_stops = set(turn_end_ids(train)[:1]) - set(own_stop_ids(model))
    new_tokens = sorted(new_stops.union(range(config.get_text_config().vocab_size, len(tokenizer))))
    if model_args.lora_r:
        set_up_for_inference(train, model, tokenizer)
        model = with_lora(model, model_args.lora_r, data_args.mlm, new_tokens)

    if args.do_eval and evaluation is None:
        parser.error("Evaluation needs --eval_data_files or --validation_split_percentage.")
    trainer = MultiFileTrainer(
        model,
        args,
        data_collator=data_args.collator(evaluation if train is None else train, model=model),
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=tokenizer,
        batching=batching,
        loss_by_source=model_args.loss_by_source,
        on_changed_data=model_args.on_changed_data,
    )
    if train is not None:
        if not data_args.streaming:
            trainer.accelerator.print(train.report)
        if data_args.chat:
            trainer.accelerator.print(f"Row 0, with its scored tokens in brackets: {train.show(0)!r:.2000}")
        trainer.save_metrics("train", trainer.train().metrics)
        merges = model_args.lora_r and new_tokens
        trainer.save_model(Path(args.output_dir, "adapter") if merges else None)
        if merges and args.should_save:
            save_merged(trainer, load_model(model_args, config, data_args.mlm, len(tokenizer)))
        trainer.save_state()
    if trainer.eval_dataset is not None:  # after a change of the data, nothing may be left of a test side
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
