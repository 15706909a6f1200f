"""Running one job in a fresh process, with a cold cache, and measuring it."""

import gc
import importlib.resources
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))
GPT2 = "openai-community/gpt2"
MISTRAL = "Mistral 7B"  # SentencePiece BPE, as Llama 2 and Gemma; its makers ship it in mistral-common
Results = dict[str, dict[str, Any]]


@dataclass
class Measured:
    seconds: float
    peak_mb: float  # anonymous memory above that at the start; mapped files are the kernel's to drop
    disk_bytes: int
    value: Any
    main_cpu: float  # seconds
    workers_cpu: float  # those of the processes that the job started


def in_process(function: Callable[..., Any], *args: Any) -> Any:
    """Forked, so that imports are not counted; the parent never tokenizes, so no engine is warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def measure(job: Callable[..., Any], tokenizer_name: str, *args: Any, repeats: int = 1) -> Measured:
    """Times `job(empty folder, tokenizer, *args)`. With `repeats`, the run of median time."""
    return measure_in_turns([job], tokenizer_name, *args, repeats=repeats)[0]


def measure_in_turns(jobs: list[Callable[..., Any]], tokenizer_name: str, *args: Any, repeats: int) -> list[Measured]:
    """The jobs take turns, so that a slow minute of the machine falls on all of them."""
    rounds = [[in_process(_measure, job, tokenizer_name, args) for job in jobs] for _ in range(repeats)]
    return [sorted(runs, key=lambda run: run.seconds)[repeats // 2] for runs in zip(*rounds, strict=True)]


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer

    if name != MISTRAL:
        return AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        model = importlib.resources.files("mistral_common") / "data/tokenizer.model.v1"
        Path(folder, "tokenizer.model").write_bytes(model.read_bytes())
        return LlamaTokenizer.from_pretrained(folder)


def anonymous() -> int:
    """The whole machine's, so that worker processes count, and the pages that they share count once."""
    return int(Path("/proc/meminfo").read_text().partition("AnonPages:")[2].split()[0]) * 1024


def _measure(job: Callable[..., Any], tokenizer_name: str, args: tuple) -> Measured:
    def watch() -> None:
        while not done.wait(0.02):
            samples.append(anonymous())

    tokenizer, done = load_tokenizer(tokenizer_name), threading.Event()
    gc.collect()  # the first collection after a fork copies the whole heap, which is no job's own cost
    samples = [anonymous()]
    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        before = os.times()
        seconds, value = timed(job, folder, tokenizer, *args)
        spent = [now - then for now, then in zip(os.times(), before, strict=True)]
        done.set()
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return Measured(seconds, (max(samples) - samples[0]) / 1e6, size, value, sum(spent[:2]), sum(spent[2:4]))


def timed(function: Callable[..., Any], *args: Any, repeats: int = 1) -> tuple[float, Any]:
    """The median seconds of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        value = function(*args)
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2], value
