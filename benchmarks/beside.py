"""Compares tokenizing and serving with those of another checkout, such as the last release. The two take turns."""

import glob
import importlib
import json
import multiprocessing
import os
import statistics
import string
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import GPT2, Measured, Results, in_process, load_tokenizer, measure, timed

REPEATS = 3


class Case(NamedTuple):
    tokenizer: str
    pattern: str
    options: dict[str, Any] = {}
    repeats: int = REPEATS


def _use(checkout: str) -> None:
    """Import the package from this checkout. Nothing that this module imports at its top may have done so."""
    sys.path.insert(0, checkout)
    package = importlib.import_module("hf_multifile")
    assert Path(package.__file__).is_relative_to(checkout) and package.MultiFileDataset and package.MultiFileChatDataset
    importlib.import_module("transformers").logging.disable_progress_bar()


def _prepare(folder: str, tokenizer: Any, case: Case) -> tuple[int, list[int]]:
    from hf_multifile import MultiFileChatDataset, MultiFileDataset

    kind = MultiFileChatDataset if "chat" in Path(case.pattern).name else MultiFileDataset
    dataset = kind(case.pattern, tokenizer, 2048, token_cache_dir=folder, **case.options)
    return len(dataset), dataset[-1]["input_ids"].tolist()


def _measure(case: Case) -> Measured:
    return measure(_prepare, case.tokenizer, case)


def _warm_open(case: Case, folder: str) -> float:
    return in_process(_timed_open, case, f"{folder}/{os.getpid()}")


def _timed_open(case: Case, folder: str) -> float:
    return timed(_prepare, folder, load_tokenizer(case.tokenizer), case)[0]


def _write_csv(pattern: str, path: str) -> None:
    import pyarrow.csv

    records = [json.loads(line) for file in sorted(glob.glob(pattern)) for line in Path(file).read_bytes().splitlines()]
    pyarrow.csv.write_csv(pyarrow.Table.from_pylist(records), path)


def _cases(flags: Any, folder: str) -> Iterator[tuple[str, Case]]:
    from benchmarks import chat, formats, tokenizing

    for label in flags.tokenizers:
        yield f"text, {label}", Case(tokenizing.TOKENIZERS[label][0], flags.text)
    yield "line by line", Case(GPT2, flags.text, {"chunking": "truncate"})
    Path(folder, "small").mkdir()
    in_process(tokenizing.write_small_files, flags.text, f"{folder}/small")
    yield "files of 5 KB", Case(GPT2, f"{folder}/small/*.txt")
    for copy in range(4):
        letters = string.ascii_lowercase.encode()
        rotation = bytes.maketrans(letters, letters[copy:] + letters[:copy])  # so that no part is found in the cache
        for path in map(Path, glob.glob(flags.text)):
            Path(folder, f"{copy}-{path.name}").write_bytes(path.read_bytes().translate(rotation))
    yield "four times the text, num_proc=4", Case(GPT2, f"{folder}/*.txt", {"num_proc": 4}, 3)
    if flags.jsonl:
        in_process(formats.write_formats, flags.jsonl, folder)
        in_process(_write_csv, flags.jsonl, f"{folder}/one.csv")
        yield "JSONL", Case(GPT2, flags.jsonl)
        for label, name in ("gzip", "one.jsonl.gz"), ("Parquet", "one.parquet"), ("CSV", "one.csv"):
            yield f"one {label} file", Case(GPT2, f"{folder}/{name}")
    for count in (5_000, 15_000, 100_000) if flags.pairs else ():
        path = chat.write_conversations(Path(folder, f"chat{count}.jsonl"), flags.pairs, count)
        yield f"{count:,} conversations", Case(chat.SMOLLM, path, repeats=3)


def _pools(flags: Any) -> list[Any]:
    """Return a process for this checkout, and one for the other."""
    checkouts = Path(__file__).parent.parent, Path(flags.beside)
    return [
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use, (str(each.resolve()),)) for each in checkouts
    ]


def beside(flags: Any) -> Results:
    results, pools = {}, _pools(flags)
    with tempfile.TemporaryDirectory() as folder, pools[0], pools[1]:
        for name, case in _cases(flags, folder):
            rounds = [[pool.submit(_measure, case).result() for pool in pools] for _ in range(case.repeats)]
            assert rounds[0][0].value == rounds[0][1].value, f"{name}: the rows differ"
            by_time = (sorted(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True))
            own, other = (runs[case.repeats // 2] for runs in by_time)
            results[f"beside the other checkout: {name}"] = {
                "seconds": own.seconds,
                "its seconds": other.seconds,
                "x its time": own.seconds / other.seconds,
                "x its CPU time": (own.main_cpu + own.workers_cpu) / (other.main_cpu + other.workers_cpu),
                "peak MB": own.peak_mb,
                "its peak MB": other.peak_mb,
                "% of the CPU time in the main process": 100 * own.main_cpu / (own.main_cpu + own.workers_cpu),
            }
            if "5 KB" in name:
                opens = [[pool.submit(_warm_open, case, folder).result() for pool in pools] for _ in range(12)]
                warm = list(map(statistics.median, zip(*opens[1:], strict=True)))
                results[f"beside the other checkout: {name}"] |= {"warm open": warm[0], "its warm open": warm[1]}
    return results


def _serve(name: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("benchmarks.serving"), name)(*arguments)


def serving_beside(flags: Any) -> Results:
    from benchmarks import chat, serving

    results, pools = {}, _pools(flags)
    files = {kind: getattr(flags, case.flag) for kind, case in serving.CASES.items()}
    with tempfile.TemporaryDirectory() as folder, pools[0], pools[1]:
        files["pairs"] = files["pairs, by a token budget"] = flags.pairs
        files["conversations"] = files["packed conversations"] = flags.pairs and chat.write_conversations(
            Path(folder, "chat.jsonl"), flags.pairs, 20_000
        )
        files["a mix"] = flags.text
        for kind in filter(files.get, files):
            for at, pool in enumerate(pools):
                pool.submit(_serve, "open_feed", f"{folder}/{at}", kind, files[kind]).result()
            rounds = [[pool.submit(_serve, "time_feed").result() for pool in pools] for _ in range(serving.ROUNDS)]
            own, other = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(ours / theirs for ours, theirs in rounds)
            results[f"serving beside the other checkout: {kind}"] = {
                "µs": own,
                "its µs": other,
                "x its time": ratio,
            }
    return results
