"""Searching a corpus for a benchmark of a million tokens, against a Python set of runs of 13 words."""

import json
import os
import random
import string
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any

from benchmarks.measure import GPT2, Results, measure, timed
from benchmarks.scale import write_copies
from benchmarks.tokenizing import BLOCK
from hf_multifile import MultiFileDataset

ITEMS, ITEM_CHARACTERS, PLANTED = 4200, 400, 100
_WITHOUT_MARKS = str.maketrans("", "", string.punctuation)


def _write_benchmark(folder: Path, other: Path) -> list[str]:
    """Write passages of a copy that the corpus lacks, and a few that it has."""
    rng, items = random.Random(0), []
    for path, count in (other, ITEMS - PLANTED), (folder / "one.txt", PLANTED):
        text = path.read_text()
        while count:
            passage = text[(start := rng.randrange(len(text))) : start + ITEM_CHARACTERS]
            if sum(map(str.islower, passage.encode("ascii", "ignore").decode())) > ITEM_CHARACTERS // 2:
                items.append(passage.swapcase() if path != other else passage)
                count -= 1
    (folder / "benchmark.jsonl").write_text("".join(json.dumps({"text": item}) + "\n" for item in items))
    return items


def _ours(cache: str, tokenizer: Any, files: str, benchmark: str, traces: bool) -> dict[str, float]:
    train, against = (MultiFileDataset(each, tokenizer, BLOCK, token_cache_dir=cache) for each in (files, benchmark))
    tokens = {"tokens": train.prepare().tokens, "against": against.prepare().tokens}
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if traces:
        tracemalloc.start()
    seconds, found = timed(train.overlaps, against)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    return tokens | {"seconds": seconds, "peak MB": peak, "found": len(set(found["against_line"].to_pylist()))}


def _runs_of_words(text: str) -> Any:
    words = text.lower().translate(_WITHOUT_MARKS).split()
    return zip(*(words[at:] for at in range(13)), strict=False)


def _python(_: str, tokenizer: Any, folder: Path, items: list[str]) -> int:
    runs = {run for item in items for run in _runs_of_words(item)}
    return sum(len(runs.intersection(_runs_of_words(path.read_text()))) for path in folder.glob("many/*.txt"))


def overlaps(flags: Any) -> Results:
    with tempfile.TemporaryDirectory() as name:
        small, large, other = (Path(name, each) for each in ("small", "large", "other"))
        for folder, copies in (small, [1]), (large, range(1, 11)), (other, [11]):
            write_copies(flags.text, folder, copies)
        items, benchmark = _write_benchmark(small, other / "one.txt"), f"{small}/benchmark.jsonl"
        runs, traced = (
            [
                measure(_ours, GPT2, f"{folder}/many/*.txt", benchmark, traces, repeats=1 if traces else 3).value
                for folder in (small, large)
            ]
            for traces in (False, True)
        )
        peers = [measure(_python, GPT2, folder, items).seconds for folder in (small, large)]
    figures = {
        "million tokens": [run["tokens"] / 1e6 for run in runs],
        "million tokens a second": [run["tokens"] / run["seconds"] / 1e6 for run in runs],
        "x Python": [peer / run["seconds"] for peer, run in zip(peers, runs, strict=True)],
        "peak MB": [run["peak MB"] for run in traced],
    }
    single = {"tokens of the benchmark": runs[0]["against"], "items found": runs[0]["found"]}
    return {"overlaps": {key: [*pair, pair[1] / pair[0]] for key, pair in figures.items()} | single}
