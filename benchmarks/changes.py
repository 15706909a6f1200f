"""What a run of a deduplicated, split mix costs at its first start, at a later one, at a save, and after an edit."""

import shutil
import string
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from benchmarks.measure import GPT2, Results, in_process, load_tokenizer, measure, timed
from hf_multifile import MultiFileDataset, MultiFileTrainer, mix
from hf_multifile.data.documents import Documents
from hf_multifile.data.hashes import sections_of
from hf_multifile.data.rows import table_of

FILES, BLOCK = 100, 1024
# The number of documents, and their mean number of tokens.
CORPORA = {
    "2 million lines of 10 tokens": (2 * 10**6, 10),
    "20 million lines of 10 tokens": (2 * 10**7, 10),
    "a billion tokens in documents of 1,000": (10**6, 1000),
}


def write_files(folder: Path, numbers: range, documents: int, mean: int) -> None:
    """Write lines of random words that are one token each. One line in 50 is a copy."""
    spelt = (token.replace("Ġ", " ") for token in load_tokenizer(GPT2).get_vocab())
    words = sorted(
        word for word in spelt if len(word) == 4 and word[0] == " " and {*word[1:]} <= {*string.ascii_letters}
    )
    for number in numbers:
        rng = np.random.default_rng(number)
        ends = rng.integers(mean // 2, mean * 3 // 2 + 1, documents // FILES * 50 // 51).cumsum()
        text = rng.choice(np.frombuffer("".join(words).encode(), np.uint32), ends[-1]).view(np.uint8)
        text[4 * ends[:-1]] = ord("\n")
        data = text.tobytes() + b"\n"
        (folder / f"{'ab'[number % 2]}{number:03}.txt").write_bytes(data + data[: 4 * ends[len(ends) // 50]])


def sources_in(folder: Path, tokenizer: Any) -> dict[str, MultiFileDataset]:
    options: dict[str, Any] = {"sample_by": "line", "token_cache_dir": folder / "cache"}
    return {name: MultiFileDataset(f"{folder}/{name}*.txt", tokenizer, BLOCK, **options) for name in "ab"}


def tokenize(_: str, tokenizer: Any, folder: Path) -> None:
    for source in sources_in(folder, tokenizer).values():
        table_of(source).corpora[0].finish()


class Clock(TrainerCallback):
    """Ends the run when its first step would begin, and counts the tokens that were read until its first epoch."""

    def __init__(self) -> None:
        self.start, self.tokens, read = time.perf_counter(), 0, Documents.append_tokens

        def counting(documents: Documents, parts: list, low: int, high: int) -> None:
            self.tokens += high - low
            read(documents, parts, low, high)

        Documents.append_tokens = counting

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.found = {"tokens read": self.tokens}

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.found["seconds"] = time.perf_counter() - self.start
        raise StopIteration


def trainer_for(folder: Path, tokenizer: Any, kind: type = MultiFileTrainer, **options: Any) -> Any:
    train, test = mix(sources_in(folder, tokenizer)).deduplicate().train_test_split(0.01).values()
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1))
    args = TrainingArguments(str(folder / "run"), num_train_epochs=1, report_to=[], disable_tqdm=True, use_cpu=True)
    return kind(model, args, train.collator(), train, test, **options)


def started(trainer: Any, resumes: bool = False) -> Any:
    try:
        trainer.train(resumes)
    except StopIteration:
        return trainer


def save_at(trainer: Any, step: int) -> float:
    trainer.is_in_train, trainer.state.global_step = True, step
    return timed(trainer._save_checkpoint, trainer.model, None)[0]


def _start(_: str, tokenizer: Any, folder: Path, resumes: bool = False) -> dict[str, float]:
    started(trainer_for(folder, tokenizer, callbacks=[clock := Clock()], on_changed_data="continue"), resumes)
    return clock.found


def _save(_: str, tokenizer: Any, folder: Path) -> dict[str, float]:
    """Save checkpoints as if the run had reached 60% of its epoch."""
    saves = []
    for kind in Trainer, MultiFileTrainer:
        shutil.rmtree(folder / "run")
        trainer = started(trainer_for(folder, tokenizer, kind, callbacks=[Clock()], processing_class=tokenizer))
        first, *later = (save_at(trainer, trainer.state.max_steps * 6 // 10 + nth) for nth in range(6))
        saves.append(np.array([first, np.median(later)]))
    table, files = table_of(trainer.train_dataset), list(folder.glob("run/_hf_multifile/*"))
    by_row = sum(path.stat().st_size for path in files if path.name.startswith(("rows", "picks", "bounds", "cuts")))
    by_section = sum(path.stat().st_size for path in files) - by_row
    return {
        "first save, more seconds": (saves[1] - saves[0])[0],
        "later save, more seconds": (saves[1] - saves[0])[1],
        "history MB": (by_row + by_section) / 1e6,
        "  bytes a section": by_section / sum(len(sections_of(source.documents)) for source in table.sources),
        "  bytes a row": by_row / table.size,
    }


def changed_data(flags: Any) -> Results:
    def start(label: str, resumes: bool = False) -> dict[str, float]:
        run = measure(_start, GPT2, folder, resumes)
        return {f"{label}, {key}": value for key, value in (run.value | {"peak MB": run.peak_mb}).items()}

    results = {}
    for name, size in CORPORA.items():
        with tempfile.TemporaryDirectory() as temporary:
            in_process(write_files, folder := Path(temporary), range(FILES), *size)
            measure(tokenize, GPT2, folder)
            found = start("first start") | start("later start") | measure(_save, GPT2, folder).value
            found |= start("resume", resumes=True)
            in_process(write_files, folder, range(FILES, FILES + 5), *size)
            (folder / "a000.txt").unlink(), (folder / "b001.txt").unlink()
            measure(tokenize, GPT2, folder)
            results[name] = found | start("after an edit", resumes=True) | start("that again", resumes=True)
    return results
