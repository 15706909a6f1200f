"""The options that choose data, at one size and at ten times that."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import GPT2, Results, measure
from hf_multifile import MultiFileDataset, read_documents


def _dataset(folder: str, tokenizer: Any, file: str, **options: Any) -> MultiFileDataset:
    return MultiFileDataset(file, tokenizer, 1024, token_cache_dir=folder, **options)


JOBS = {
    "plain": lambda *given: len(_dataset(*given)),
    "filters and a template": lambda *given: len(
        _dataset(*given, filters=["score>=1"], text_template="{score} {text}")
    ),
    "a split by document": lambda *given: (
        _dataset(*given).train_test_split(0.01, by="document")["train"].report.by_file
    ),
    "take_tokens": lambda *given: len(_dataset(*given, take_tokens=10**6)),
    "read_documents": lambda folder, tokenizer, file: sum(1 for _ in read_documents(file)),
}


def _job(folder: str, tokenizer: Any, name: str, file: str) -> None:
    JOBS[name](folder, tokenizer, file)


def choosing(flags: Any) -> Results:
    """Each record of the JSONL corpus's first 30 MB gets a score, and a tenfold copy gets each ten times."""
    texts, size, results = [], 0, {}
    for text in read_documents(flags.jsonl):
        if (size := size + len(text)) < 30e6:
            texts.append(text)
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{copies}.jsonl")) for copies in (1, 10)]
        for file, copies in zip(files, (1, 10), strict=True):
            with open(file, "w") as stream:
                for at, text in enumerate(texts * copies):
                    print(json.dumps({"text": f"{at} {text}", "score": at % 5}), file=stream)
        for name in JOBS:
            small, large = (measure(_job, GPT2, name, file) for file in files)
            pairs = {"seconds": (small.seconds, large.seconds), "peak MB": (small.peak_mb, large.peak_mb)}
            results[f"{name}, ten times"] = {key: [a, b, b / a] for key, (a, b) in pairs.items()}
    return results
