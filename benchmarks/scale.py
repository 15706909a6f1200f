"""What happens to time and memory when the corpus grows tenfold."""

import gzip
import shutil
import statistics
import string
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.measure import GPT2, Results, in_process, measure, timed
from benchmarks.tokenizing import BLOCK, ours, read_all
from hf_multifile import MultiFileDataset

FILES_PER_COPY = 8


def write_copies(pattern: str, folder: Path, copies: Iterable[int]) -> None:
    """Each copy has its letters rotated further, so that neither our cache nor an engine's knows its words."""
    corpus, letters = read_all(pattern), string.ascii_lowercase.encode()
    step = len(corpus) // FILES_PER_COPY + 1
    (folder / "many").mkdir(parents=True)
    with open(folder / "one.txt", "wb") as one:
        for copy in copies:
            cipher = bytes.maketrans(letters, letters[copy:] + letters[:copy])
            for number in range(FILES_PER_COPY):
                data = corpus[number * step : (number + 1) * step].encode().translate(cipher)
                one.write(data)
                (folder / "many" / f"{copy}-{number}.txt").write_bytes(data)


def _compress(folder: Path) -> None:
    with open(folder / "one.txt", "rb") as one, gzip.open(folder / "one.txt.gz", "wb", compresslevel=1) as zipped:
        shutil.copyfileobj(one, zipped)


def _warm_opens(folder: str, tokenizer: Any, patterns: list[str]) -> list[float]:
    """The corpora take turns. The first round fills the cache."""
    rounds = [[timed(ours, folder, tokenizer, pattern)[0] for pattern in patterns] for _ in range(42)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def _first_batch(folder: str, tokenizer: Any, pattern: str) -> float:
    def first() -> Any:
        return stream.collator()([next(rows) for _ in range(8)])

    stream = MultiFileDataset(pattern, tokenizer, BLOCK, token_cache_dir=folder).stream()
    rows = iter(stream)
    seconds = timed(first)[0]
    rows.close()
    return seconds


def tenfold(flags: Any) -> Results:
    results: Results = {}
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, "small"), Path(name, "large")]
        for folder, copies in zip(folders, (1, 10), strict=True):
            in_process(write_copies, flags.text, folder, range(1, copies + 1))
            in_process(_compress, folder)
        for label, pattern in ("many files", "many/*.txt"), ("one file", "one.txt"), ("one gzip file", "one.txt.gz"):
            patterns = [f"{folder}/{pattern}" for folder in folders]
            rounds = [[measure(ours, GPT2, each) for each in patterns] for _ in range(3)]
            cold = list(zip(*rounds, strict=True))
            figures = {
                "seconds": [statistics.median(run.seconds for run in runs) for runs in cold],
                "peak MB": [statistics.median(run.peak_mb for run in runs) for runs in cold],
                "CPU seconds": [statistics.median(run.main_cpu + run.workers_cpu for run in runs) for runs in cold],
                "warm open seconds": measure(_warm_opens, GPT2, patterns).value,
                "first batch seconds": [measure(_first_batch, GPT2, each, repeats=3).value for each in patterns],
            }
            results[f"tenfold, {label}"] = {key: [*pair, pair[1] / pair[0]] for key, pair in figures.items()}
    return results
