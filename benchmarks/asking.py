"""Asking a finished run for a phrase, its files and its steps."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.changes import FILES, Clock, save_at, started, tokenize, trainer_for, write_files
from benchmarks.measure import GPT2, Results, in_process, measure

# The number of documents, and their mean number of tokens.
CORPORA = {"100 million tokens": (10**5, 1000), "a billion tokens": (10**6, 1000)}
# Each question runs in a new Python on one core, so that its imports and all of its memory count.
ASK = """
import os, sys, time

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
start = time.perf_counter()
from hf_multifile import RunHistory

imports = time.perf_counter() - start
history = RunHistory(sys.argv[1] + "/run", token_cache_dir=sys.argv[1] + "/cache")
entries, peak = len(eval("history." + sys.argv[2])), open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print([time.perf_counter() - start, imports, int(peak) / 1e3, entries])
"""


def _finish(_: str, tokenizer: Any, folder: Path) -> tuple[int, int]:
    """Save a checkpoint as if the run had reached its end, and return its steps and its tokens."""
    trainer = started(trainer_for(folder, tokenizer, callbacks=[Clock()]))
    save_at(trainer, trainer.state.max_steps)
    return trainer.state.max_steps, trainer.train_dataset.report.tokens


def asking(flags: Any) -> Results:
    results: Results = {}
    for name, size in CORPORA.items():
        with tempfile.TemporaryDirectory() as temporary:
            in_process(write_files, folder := Path(temporary), range(FILES), *size)
            measure(tokenize, GPT2, folder)
            steps, tokens = measure(_finish, GPT2, folder).value
            phrase = (folder / "a050.txt").read_text().splitlines()[500][42:102]
            questions = {
                "a phrase": f"find({phrase!r})",
                "files()": "files()",
                "find(file=)": "find(file='a050.txt')",
                "steps()": f"steps({steps // 2}, {steps // 2 + 20})",
            }
            found = results[f"asking a run of {name}"] = {}
            for label, question in questions.items():
                command = [sys.executable, "-c", ASK, temporary, question]
                runs = sorted(json.loads(subprocess.check_output(command)) for _ in range(3))
                seconds, imports, peak, entries = runs[1]
                assert entries
                found |= {f"{label}, seconds": seconds, f"{label}, peak MB": peak}
                if label == "a phrase":
                    found["million tokens a second, searching"] = tokens / (seconds - imports) / 1e6
    return results
