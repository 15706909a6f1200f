"""Real training tokens per second, by token budget and with the stock Seq2SeqTrainer."""

import dataclasses
from typing import Any

import numpy as np

from benchmarks.measure import Results, measure, timed
from hf_multifile import Batching, MultiFilePairDataset, MultiFileSeq2SeqTrainer, TokenBatchSampler, TokenStepSampler

BUDGET, TOKENIZER = 4096, "google-t5/t5-small"


def _dataset(folder: str, tokenizer: Any, files: list[str]) -> MultiFilePairDataset:
    """A vocabulary of 8,000 from the corpus, since a general one would make the softmax the whole cost."""
    whole = MultiFilePairDataset(files[0], tokenizer, 256, target_files=files[1], token_cache_dir=folder)
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for item in whole for ids in item.values())
    own = tokenizer.train_new_from_iterator(texts, 8000, show_progress=False)
    own.save_pretrained(f"{folder}/tokenizer")
    return MultiFilePairDataset(files[0], f"{folder}/tokenizer", 256, target_files=files[1], token_cache_dir=folder)


def _training(folder: str, tokenizer: Any, files: list[str]) -> dict[str, float]:
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration

    dataset, result = _dataset(folder, tokenizer, files), {}
    batches = list(TokenBatchSampler(dataset.lengths, Batching(BUDGET)))
    result["padding %"] = 100 - 100 * dataset.lengths.sum() / sum(len(b) * dataset.lengths[b].max() for b in batches)
    # The stock Trainer gets our mean number of rows, though its largest batches then take far more memory.
    rows = result["rows a batch"] = round(np.mean(list(map(len, batches))))
    plain = Seq2SeqTrainingArguments(
        folder, per_device_train_batch_size=rows, max_steps=50, save_strategy="no", report_to=[], disable_tqdm=True
    )
    runs = {
        "ours": (MultiFileSeq2SeqTrainer, plain, {"batching": Batching(BUDGET)}),
        "plain": (Seq2SeqTrainer, plain, {}),
        "grouped": (Seq2SeqTrainer, dataclasses.replace(plain, train_sampling_strategy="group_by_length"), {}),
    }
    for label, (kind, args, options) in runs.items():
        sizes = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4}
        model, tokens = T5ForConditionalGeneration(T5Config(vocab_size=8200, decoder_start_token_id=0, **sizes)), []

        def count(module: Any, args: Any, batch: dict, tokens: list[int] = tokens) -> None:
            tokens.append(int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum()))

        model.register_forward_pre_hook(count, with_kwargs=True)
        trainer = kind(model, args, dataset.collator(model=model), dataset, **options)
        seconds = timed(trainer.train)[0]
        result[f"{label} tokens/s"] = sum(tokens) / seconds
    return result | {
        f"x {label}": result["ours tokens/s"] / result[f"{label} tokens/s"] for label in ("plain", "grouped")
    }


def training(flags: Any) -> Results:
    return {f"translation, budget {BUDGET:,}": measure(_training, TOKENIZER, flags.pairs).value}


def _waste(folder: str, tokenizer: Any, files: list[str]) -> dict[str, float]:
    """Planned, not run: every pass takes each rank as long as its largest padded batch takes one."""
    lengths = MultiFilePairDataset(files[0], tokenizer, 256, target_files=files[1], token_cache_dir=folder).lengths
    result, ranks = {}, 8
    for budget in (8192, 4096, 2048, 1024):
        batching = Batching(budget, tokens_per_step=25_000)
        samplers = [TokenStepSampler(lengths, batching, num_replicas=ranks, rank=rank) for rank in range(ranks)]
        passes = (batches for step in zip(*samplers, strict=True) for batches in zip(*step, strict=True))
        paid = sum(ranks * max(len(rows) * lengths[rows].max(initial=0) for rows in batches) for batches in passes)
        result[f"% wasted at max_tokens={budget}"] = 100 - 100 * lengths.sum() / paid
    return result


def waste(flags: Any) -> Results:
    return {"padding and waiting, 8 ranks, 25,000 tokens a step": measure(_waste, TOKENIZER, flags.pairs).value}
