"""Batches through the trainers' own loaders, against an Arrow copy of the same rows in the stock Trainer."""

import itertools
import statistics
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from benchmarks.measure import GPT2, Results, measure, timed
from hf_multifile import MultiFileDataset, MultiFileTrainer, to_hf_dataset

BATCH_ROWS, BATCHES, ROUNDS = 8, 200, 15


class Case(NamedTuple):
    flag: str  # that gives its files
    tokenizer: str
    block_size: int
    options: dict[str, Any]


CASES = {
    "causal": Case("text", GPT2, 1024, {}),
    "causal, JSONL": Case("jsonl", GPT2, 1024, {}),
    "causal, line by line": Case("text", GPT2, 1024, {"sample_by": "line"}),
    "masked": Case("text", "google-bert/bert-base-uncased", 512, {"mlm": True}),
    "packed": Case("jsonl", GPT2, 2048, {"chunking": "pack"}),
}


class _Ready:
    """One batch that is made beforehand and served for any rows, so that only the loader's own time is left."""

    def __init__(self, dataset: MultiFileDataset) -> None:
        self.size, self.items = len(dataset), [dataset[row] for row in range(BATCH_ROWS)]
        self.batch = dataset.collator()(self.items)

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return self.items

    def collate(self, items: list[Any]) -> Any:
        return self.batch


def _peer_collator(kind: str, tokenizer: Any) -> Any:
    if kind == "packed":
        from trl.trainer import sft_trainer

        warnings.filterwarnings("ignore", "To copy construct from a tensor")
        return sft_trainer.DataCollatorForLanguageModeling(tokenizer.eos_token_id)
    return DataCollatorForLanguageModeling(tokenizer) if kind == "masked" else default_data_collator


def loaders(folder: str, tokenizer: Any, kind: str, pattern: str) -> dict[str, Any]:
    """The peer keeps the columns that its collator reads, and no others."""

    def loader(trainer: type, rows: Any, collator: Any = None, **changes: Any) -> Any:
        settings = {"per_device_train_batch_size": BATCH_ROWS, "report_to": [], "use_cpu": True}
        return trainer(model, TrainingArguments(folder, **settings, **changes), collator, rows).get_train_dataloader()

    case, auto = CASES[kind], AutoModelForMaskedLM if kind == "masked" else AutoModelForCausalLM
    model = auto.from_config(
        AutoConfig.from_pretrained(case.tokenizer, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    )
    dataset = MultiFileDataset(pattern, tokenizer, case.block_size, token_cache_dir=folder, **case.options)
    copy = to_hf_dataset(dataset, cache_dir=folder)
    copy = copy.remove_columns("position_ids") if kind == "packed" else copy
    peer, ready = _peer_collator(kind, tokenizer), _Ready(dataset)
    return {
        "MultiFileTrainer": loader(MultiFileTrainer, dataset),
        "Trainer": loader(Trainer, dataset, dataset.collator()),
        "idle Trainer": loader(Trainer, ready, ready.collate),
        "datasets, torch": loader(Trainer, copy.with_format("torch"), peer, remove_unused_columns=False),
        "datasets, lists": loader(Trainer, copy, peer, remove_unused_columns=False),
    }


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def _serve(batches: Iterator[Any]) -> int:
    return sum(batch["input_ids"].numel() for batch in itertools.islice(batches, BATCHES))


def _serving(folder: str, tokenizer: Any, kind: str, pattern: str) -> dict[str, float]:
    """The loaders take turns, so that a slow second of the machine falls on all of them."""
    feeds = {name: _endless(loader) for name, loader in loaders(folder, tokenizer, kind, pattern).items()}
    rounds = [{name: timed(_serve, batches) for name, batches in feeds.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(each[name][1] / each[name][0] for each in rounds) / 1e6 for name in feeds}
    peer = max(rates["datasets, torch"], rates["datasets, lists"])
    ratios = {f"{name} x datasets": rate / peer for name, rate in rates.items() if "Trainer" in name}
    return {f"{name} M tokens/s": rate for name, rate in rates.items()} | ratios


def serving(flags: Any) -> Results:
    results: Results = {}
    for kind, case in CASES.items():
        if pattern := getattr(flags, case.flag):
            name = f"batches of {BATCH_ROWS} x {case.block_size:,}, {kind}"
            results[name] = measure(_serving, case.tokenizer, kind, pattern).value
    return results
