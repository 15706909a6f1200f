"""The peak memory of what keeps arrays over all rows, at 20 million short lines and from a warm cache."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from benchmarks.measure import GPT2, Results, measure
from hf_multifile import Batching, MultiFileDataset, MultiFileTrainer, TokenBatchSampler, mix

FILES, LINES_PER_FILE = 20, 10**6
WORDS = "the of and to in is that for it as was with be by on not he this are or his from at which but have an had"
Lines = Callable[..., MultiFileDataset]  # takes the options, and `files`


def write_lines(folder: Path) -> None:
    """About 10 tokens each. One in 5,000 is longer than a row, so that rows are split and lend tokens."""
    for number in range(FILES):
        rng = np.random.default_rng(number)
        sizes = [*rng.lognormal(np.log(8), 0.5, 4999).astype(int).clip(1), 512]
        lines = np.array([" ".join(rng.choice(WORDS.split(), size)) + "\n" for size in sizes], object)
        (folder / f"{number}.txt").write_text("".join(rng.choice(lines, LINES_PER_FILE)))


def _packed(folder: str, lines: Lines) -> None:
    dataset = lines(chunking="pack")
    for row in range(0, len(dataset), len(dataset) // 1000):
        dataset[row]
    str(dataset.report)


def _two_epochs(folder: str, lines: Lines, batching: Batching) -> None:
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1))
    args = TrainingArguments(folder, report_to=[], use_cpu=True)
    trainer = MultiFileTrainer(model, args, train_dataset=lines(), batching=batching)
    loader = trainer.get_train_dataloader()
    for trainer.state.global_step in (0, len(loader)):
        list(itertools.islice(loader, 10))


def _sampler(folder: str, lines: Lines) -> None:
    sampler = TokenBatchSampler((dataset := lines()).lengths, Batching(4096))
    for epoch in range(2):
        sampler.set_epoch(epoch)
        dataset.__getitems__(next(iter(sampler)))


def _split(folder: str, lines: Lines) -> None:
    for side in lines().train_test_split(0.1).values():
        str(side.report)


def _mix(folder: str, lines: Lines, weights: list[float] | None) -> None:
    str(mix([lines(files="?.txt"), lines(files="??.txt")], weights).report)


CASES: dict[str, Callable[[str, Lines], None]] = {
    "pack: length, rows and report": _packed,
    "a token budget in the trainer": partial(_two_epochs, batching=Batching(4096)),
    "the same, sorted over all rows": partial(_two_epochs, batching=Batching(4096, sort="global")),
    "tokens_per_step in the trainer": partial(_two_epochs, batching=Batching(4096, tokens_per_step=25_000)),
    "lengths and TokenBatchSampler": _sampler,
    "the reports of a split": _split,
    "the report of a mix of every row": partial(_mix, weights=None),
    "the report of a mix by weight": partial(_mix, weights=[0.55, 0.45]),
}


def _prepare(folder: str, lines: Lines) -> None:
    for files in ("*.txt", "?.txt", "??.txt"):
        lines(files=files).prepare()


def run_case(folder: str, tokenizer: Any, case: Callable[[str, Lines], None], corpus: str) -> None:
    def lines(files: str = "*.txt", chunking: Any = "split") -> MultiFileDataset:
        pattern, cache = f"{corpus}/{files}", f"{corpus}/cache"
        return MultiFileDataset(pattern, tokenizer, 512, chunking=chunking, sample_by="line", token_cache_dir=cache)

    case(folder, lines)


def memory(flags: Any) -> Results:
    with tempfile.TemporaryDirectory() as corpus:
        write_lines(Path(corpus))
        measure(run_case, GPT2, _prepare, corpus)
        runs = {name: measure(run_case, GPT2, case, corpus) for name, case in CASES.items()}
    return {f"20 million lines, {name}": {"peak MB": run.peak_mb, "seconds": run.seconds} for name, run in runs.items()}
