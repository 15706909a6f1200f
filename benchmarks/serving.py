"""Shuffled batches through each loader, against an Arrow copy of the same rows in the same loader, by CPU time."""

import itertools
import statistics
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    DataCollatorForLanguageModeling,
    Seq2SeqTrainingArguments,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from benchmarks.chat import SMOLLM
from benchmarks.measure import GPT2, Results, load_tokenizer, measure
from hf_multifile import (
    Batching,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileSeq2SeqTrainer,
    MultiFileTrainer,
    mix,
    to_hf_dataset,
)

BATCH_ROWS, BATCHES, ROUNDS = 8, 100, 101
T5 = "google-t5/t5-small"
_feeds: list[Iterator[Any]] = []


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
# Each of our loaders, and the loader of the copy with which it is compared.
PEERS = {"DataLoader": "datasets, DataLoader", "Trainer": "datasets, Trainer", "MultiFileTrainer": "datasets, Trainer"}


def _peer_collator(kind: str, tokenizer: Any) -> Any:
    if kind == "packed":
        from trl.trainer import sft_trainer

        warnings.filterwarnings("ignore", "To copy construct from a tensor")
        return sft_trainer.DataCollatorForLanguageModeling(tokenizer.eos_token_id)
    return DataCollatorForLanguageModeling(tokenizer) if kind == "masked" else default_data_collator


def _bare_loader(rows: Any, collator: Any) -> Any:
    return torch.utils.data.DataLoader(rows, BATCH_ROWS, shuffle=True, collate_fn=collator)


def _trainer_loader(trainer: type, folder: str, case: Case, rows: Any, collator: Any = None, **changes: Any) -> Any:
    auto = AutoModelForMaskedLM if case.options.get("mlm") else AutoModelForCausalLM
    config = AutoConfig.from_pretrained(case.tokenizer, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    args = TrainingArguments(folder, per_device_train_batch_size=BATCH_ROWS, report_to=[], use_cpu=True, **changes)
    return trainer(auto.from_config(config), args, collator, rows).get_train_dataloader()


def _our_loaders(folder: str, case: Case, dataset: Any) -> dict[str, Any]:
    return {
        "DataLoader": _bare_loader(dataset, dataset.collator()),
        "Trainer": _trainer_loader(Trainer, folder, case, dataset, dataset.collator()),
        "MultiFileTrainer": _trainer_loader(MultiFileTrainer, folder, case, dataset),
    }


def loaders(folder: str, tokenizer: Any, kind: str, pattern: str) -> dict[str, Any]:
    """The copy is in torch format. It keeps the columns that its collator reads, and no others."""
    case, peer = CASES[kind], _peer_collator(kind, tokenizer)
    dataset = MultiFileDataset(pattern, tokenizer, case.block_size, token_cache_dir=folder, **case.options)
    copy = to_hf_dataset(dataset, cache_dir=folder)
    copy = (copy.remove_columns("position_ids") if kind == "packed" else copy).with_format("torch")
    return _our_loaders(folder, case, dataset) | {
        "datasets, DataLoader": _bare_loader(copy, peer),
        "datasets, Trainer": _trainer_loader(Trainer, folder, case, copy, peer, remove_unused_columns=False),
    }


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def _microseconds(batches: Iterator[Any]) -> float:
    start = time.process_time()
    for _ in itertools.islice(batches, BATCHES):
        pass
    return (time.process_time() - start) / BATCHES * 1e6


def in_turns(by_name: dict[str, Any], ratios: dict[str, tuple[str, str]]) -> dict[str, float]:
    """Return each loader's median CPU time a batch, and the median of each ratio of two loaders' times.

    The loaders take turns, so that a slow second of the machine falls on all of them.
    """
    feeds = {name: _endless(loader) for name, loader in by_name.items()}
    rounds = [{name: _microseconds(batches) for name, batches in feeds.items()} for _ in range(ROUNDS)]
    times = {f"{name} µs": statistics.median(each[name] for each in rounds) for name in feeds}
    return times | {name: statistics.median(each[a] / each[b] for each in rounds) for name, (a, b) in ratios.items()}


def _serving(folder: str, tokenizer: Any, kind: str, pattern: str) -> dict[str, float]:
    torch.set_num_threads(1)  # an idle thread that spins would count as CPU time
    ratios = {f"{name} x datasets": (peer, name) for name, peer in PEERS.items()}
    return in_turns(loaders(folder, tokenizer, kind, pattern), ratios)


def _mixed(folder: str, tokenizer: Any, pattern: str) -> dict[str, float]:
    """The files are dealt out to two sources. Alone, the sources' batches come in turn, as many of each."""
    torch.set_num_threads(1)
    case, files = CASES["causal"], MultiFileDataset(pattern, tokenizer, 1).files
    sources = [MultiFileDataset(files[at::2], tokenizer, case.block_size, token_cache_dir=folder) for at in (0, 1)]
    alone = [_our_loaders(folder, case, source) for source in sources]
    by_name = {f"mix, {name}": loader for name, loader in _our_loaders(folder, case, mix(sources, [1, 1])).items()}
    for name in PEERS:
        in_turn = zip(*(_endless(each[name]) for each in alone), strict=True)
        by_name[f"sources, {name}"] = itertools.chain.from_iterable(in_turn)
    return in_turns(by_name, {f"mix / sources, {name}": (f"mix, {name}", f"sources, {name}") for name in PEERS})


def open_feed(folder: str, kind: str, files: Any) -> None:
    """Make our trainer's loader for `time_feed`. This also runs on another checkout, so it uses only public names."""
    torch.set_num_threads(1)
    case, options = CASES.get(kind, CASES["causal"]), {"token_cache_dir": folder}
    if kind.startswith("pairs"):
        dataset = MultiFilePairDataset(files[0], load_tokenizer(T5), 256, target_files=files[1], **options)
        model = T5ForConditionalGeneration(AutoConfig.from_pretrained(T5, d_model=4, num_layers=1))
        args = Seq2SeqTrainingArguments(folder, per_device_train_batch_size=BATCH_ROWS, report_to=[], use_cpu=True)
        batching = Batching(4096) if "budget" in kind else None
        _feeds[:] = [
            _endless(MultiFileSeq2SeqTrainer(model, args, None, dataset, batching=batching).get_train_dataloader())
        ]
        return
    if "conversations" in kind:
        case, options = case._replace(tokenizer=SMOLLM), options | ({"chunking": "pack"} if "packed" in kind else {})
        dataset = MultiFileChatDataset(files, load_tokenizer(SMOLLM), 2048, **options)
    else:
        make = partial(MultiFileDataset, tokenizer=load_tokenizer(case.tokenizer), block_size=case.block_size)
        dataset = make(files, **options, **case.options)
        if kind == "a mix":
            dataset = mix([make(dataset.files[at::2], **options) for at in (0, 1)], [1, 1])
    _feeds[:] = [_endless(_trainer_loader(MultiFileTrainer, folder, case, dataset))]


def time_feed() -> float:
    return _microseconds(_feeds[0])


def serving(flags: Any) -> Results:
    results: Results = {}
    for kind, case in CASES.items():
        if pattern := getattr(flags, case.flag):
            name = f"batches of {BATCH_ROWS} x {case.block_size:,}, {kind}"
            results[name] = measure(_serving, case.tokenizer, kind, pattern).value
    return results | {f"batches of {BATCH_ROWS} x 1,024, a mix of two sources": measure(_mixed, GPT2, flags.text).value}
