"""python -m benchmarks --text "corpus/*.txt" [--jsonl "corpus/*.jsonl"] [--pairs train.en train.de]"""

import argparse
from typing import Any

import datasets
import transformers

from benchmarks import (
    asking,
    beside,
    changes,
    chat,
    choosing,
    duplicates,
    formats,
    losses,
    memory,
    overlaps,
    rows,
    scale,
    serving,
    tokenizing,
    translation,
)
from benchmarks.measure import CORES, Results

# Each job, by the flag that gives its data.
JOBS = {
    "text": (
        tokenizing.text,
        tokenizing.lines,
        tokenizing.small_files,
        serving.serving,
        scale.tenfold,
        overlaps.overlaps,
    ),
    "wordy": (tokenizing.wordy,),
    "jsonl": (tokenizing.jsonl, formats.formats, rows.packing, choosing.choosing),
    "pairs": (translation.training, translation.waste, chat.preparing, chat.preparing_tools, chat.tuning),
    "beside": (beside.beside, beside.serving_beside),
    "synthetic": (
        rows.planning,
        rows.step_planning,
        memory.memory,
        changes.changed_data,
        asking.asking,
        losses.by_source,
        duplicates.deduplicating,
    ),
}


def show(value: Any) -> str:
    if isinstance(value, list):
        return f"{show(value[0])} -> {show(value[1])} ({show(value[2])}x)"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def draw(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    jobs = {name: result for name, result in reversed(results.items()) if "recipe seconds" in result}
    figure = Figure((8, 0.9 + 0.45 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for shift, key, label, colour in (
        (0.2, "seconds", "hf_multifile", "#1f6fb2"),
        (-0.2, "recipe seconds", "datasets recipe", "#aaa"),
    ):
        rates = [result["MB"] / result[key] for result in jobs.values()]
        bars = axes.barh([at + shift for at in range(len(jobs))], rates, 0.4, label=label, color=colour)
        axes.bar_label(bars, [f"{rate:.1f}" for rate in rates], padding=3, fontsize=8)
    axes.set_yticks(range(len(jobs)), list(jobs))
    axes.set_xlabel(f"MB of text tokenized per second, cold cache, {CORES} cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--text", help="A glob of UTF-8 text files, about 100 MB in all.")
    parser.add_argument("--wordy", help="A glob of text files with many distinct words, such as dictionaries.")
    parser.add_argument("--jsonl", help='A glob of *.jsonl files in one folder, with a "text" field.')
    parser.add_argument("--pairs", nargs=2, help="A source file and its line-aligned target file.")
    parser.add_argument("--beside", help="Another checkout of this package to compare with. It needs --text.")
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for jobs in JOBS.values() for job in jobs])
    parser.add_argument("--tokenizers", nargs="+", choices=tokenizing.TOKENIZERS, default=list(tokenizing.TOKENIZERS))
    parser.add_argument("--chart", help="Where to draw the tokenizing speeds, such as docs/speed.png.")
    flags, results = parser.parse_args(), {}
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    for data, jobs in JOBS.items():
        for job in jobs:
            if getattr(flags, data, True) and job.__name__ in (flags.only or [job.__name__]):
                results |= (new := job(flags))
                for name, result in new.items():
                    print(name, *(f"  {key:<36}{show(value)}" for key, value in result.items()), sep="\n", flush=True)
    if flags.chart:
        draw(results, flags.chart)


if __name__ == "__main__":
    main()
