"""Runs `hf-multifile trace`, which asks a run's history. The answer comes first, and then at most 20 entries."""

import argparse
import importlib
import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from hf_multifile.checks import require
from hf_multifile.cli import COMMANDS, as_json
from hf_multifile.errors import printable
from hf_multifile.history.run_history import RunHistory
from hf_multifile.training.checkpoints import ABANDONED_FILE, STATE_FILE

_MOST_ENTRIES, _MOST_RISES = 20, 3
Entries = list[dict[str, Any]]


class Answer(NamedTuple):
    key: str  # of its table in the JSON
    sentence: str
    entries: Entries


def run(argv: list[str]) -> str:
    """Answer the question that the flags ask, as text or as JSON."""
    flags = _parser().parse_args(argv)
    require(flags.steps or not flags.loss, "--steps", "given with --loss", None)
    require(
        not flags.steps or (flags.text, flags.file) == (None, None),
        "--steps",
        "given without --text or --file",
        flags.steps,
    )
    history = RunHistory(flags.run, token_cache_dir=flags.token_cache_dir)
    answers = []
    if flags.steps:
        answers += _losses(history, flags) if flags.loss else [_steps(history, *_range(flags.steps))]
    if flags.text is not None or flags.file is not None:
        answers.append(_found(history, flags))
    if flags.since:
        changes = history.changes(flags.since).to_pylist()
        answers.append(Answer("changes", f"Differences from {flags.since}: {len(changes):,}.", changes))
    if flags.plot:
        importlib.import_module("hf_multifile.cli.plot").draw(history, logs_of(history), flags.plot)
        answers.append(Answer("plot", f"The plot is in {flags.plot}.", []))
    answers = answers or _overview(history)
    if flags.json:
        return as_json({answer.key: answer.entries for answer in answers})
    most = _MOST_ENTRIES if len(answers) == 1 else _MOST_ENTRIES // 2
    return "\n\n".join("\n".join(map(printable, [each.sentence, *_lines(each.entries, most)])) for each in answers)


def logs_of(history: RunHistory) -> Entries:
    """Return the training logs up to the history's last step. A run that was cut off has them in its checkpoint."""
    for folder in history.folder / f"checkpoint-{history.last_step}", history.folder:
        try:
            logs = json.loads((folder / STATE_FILE).read_bytes())["log_history"]
            numbers = ({key: value for key, value in log.items() if type(value) in (int, float)} for log in logs)
            return [log for log in numbers if 0 < log["step"] <= history.last_step]
        except FileNotFoundError:
            continue
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{folder / STATE_FILE} is damaged.") from error
    return []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hf-multifile trace", description=COMMANDS["trace"], allow_abbrev=False)
    add = parser.add_argument
    add("run", help="The run's output_dir, or one of its checkpoints.")
    add("--steps", metavar="FIRST[:LAST]", help="List the documents of these steps.")
    add("--loss", action="store_true", help="With --steps, rank their files and lines by the loss above the mean.")
    add("--model", help="With --loss, score with this model. Default: the last checkpoint before the steps.")
    add("--file", metavar="NAME[:LINE]", help="Say when this file, or this line of it, was served.")
    add("--text", metavar="PHRASE", help="Say where this phrase stands, and when it was served.")
    add("--since", metavar="OTHER_RUN", help="List the files and settings that differ from another run's.")
    add(
        "--plot", metavar="FILE", help="Draw the loss of each source, with the phases and changes. It needs matplotlib."
    )
    add("--token_cache_dir", help="Read the tokens from this cache. Default: as for the datasets.")
    add("--json", action="store_true", help="Print the whole tables as JSON.")
    return parser


def _overview(history: RunHistory) -> list[Answer]:
    files, changes = history.files().to_pylist(), history.changes().to_pylist()
    files.sort(key=lambda entry: -entry["tokens_seen"])
    sources = [
        {
            "source": name,
            **{key: sum(each[key] for each in files if each["source"] == name) for key in ("tokens", "tokens_seen")},
        }
        for name in dict.fromkeys(entry["source"] for entry in files)
    ]
    seen, used = sum(entry["tokens_seen"] for entry in files), sum(entry["tokens_seen"] > 0 for entry in files)
    sentence = f"In {history.last_step:,} steps the run saw {seen:,} tokens of {used:,} of its {len(files):,} file(s)."
    rises = _rises(logs_of(history))
    remedy = f" To see why, pass --steps {rises[0]['steps']} --loss." if rises else ""
    return [
        Answer("sources", sentence, sources),
        Answer("files", "Files, by the tokens seen:", files),
        Answer("changes", "Changes at resumes:" if changes else "No resume has changed anything.", changes),
        Answer("rises", f"The loss rose most at these steps.{remedy}" if rises else "No logged loss rose.", rises),
    ]


def _rises(logs: Entries) -> Entries:
    """Return the largest rises from one logged loss to the next, which is a mean over the steps between them."""
    pairs = itertools.pairwise(log for log in logs if math.isfinite(log.get("loss", math.nan)))
    found = [
        {"steps": f"{a['step'] + 1}:{b['step']}", "loss": b["loss"], "rise": b["loss"] - a["loss"]} for a, b in pairs
    ]
    return sorted((each for each in found if each["rise"] > 0), key=lambda each: -each["rise"])[:_MOST_RISES]


def _range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)(?:[:-](\d+))?", text)
    require(found, "--steps", "a step, or the first and the last, as in 40:60", text)
    assert found
    return int(found[1]), int(found[2] or found[1])


def _steps(history: RunHistory, first: int, last: int) -> Answer:
    entries = history.steps(first, last).to_pylist()
    tokens, files = sum(entry["tokens"] for entry in entries), len({entry["file"] for entry in entries})
    return Answer("steps", f"Steps {first:,} to {last:,} had {tokens:,} tokens of {files:,} file(s).", entries)


def _found(history: RunHistory, flags: argparse.Namespace) -> Answer:
    named = re.fullmatch(r"(.*[^:]):(\d+)", flags.file or "")
    file, line = (named[1], int(named[2])) if named else (flags.file, None)
    entries = history.find(flags.text, file=file, line=line).to_pylist()
    if not (steps := sorted({entry["step"] for entry in entries} - {None})):
        where = "It is in the run's data, but was" if entries else "It is not in the run's data, and was"
        caveat = " Letter case counts." if flags.text and not entries else ""
        return Answer("found", f"No. {where} never served in {history.last_step:,} steps.{caveat}", entries)
    sentence = f"Yes. It was served in {len(steps):,} step(s), first in step {steps[0]:,} and last in {steps[-1]:,}."
    if before := checkpoint_before(history, steps[0]):
        sentence += f" The last checkpoint before that is {before}."
    return Answer("found", sentence, entries)


def checkpoint_before(history: RunHistory, step: int) -> Path | None:
    """Return the run's last checkpoint that had not been trained on a step."""
    run = history.folder.parent if re.fullmatch(r"checkpoint-\d+", history.folder.name) else history.folder
    found = {int(path.name[11:]): path for path in run.glob("checkpoint-*") if path.name[11:].isdecimal()}
    whole = (found[at] for at in sorted(found, reverse=True) if at < step and (found[at] / STATE_FILE).exists())
    return next((path for path in whole if not (path / ABANDONED_FILE).exists()), None)


def _losses(history: RunHistory, flags: argparse.Namespace) -> list[Answer]:
    """Rank by the summed loss above the mean, so that a fragment of one token never leads."""
    first, last = _range(flags.steps)
    history.steps(first, last)  # it refuses steps that are not known
    if not (model := flags.model or checkpoint_before(history, first)):
        raise ValueError(f"The run has no checkpoint before step {first:,}. Name a model to score with by --model.")
    score = importlib.import_module("hf_multifile.cli.scoring").score
    lines = [entry for entry in score(history, first, last, model, flags.token_cache_dir) if entry["tokens"]]
    mean = sum(entry["loss"] * entry["tokens"] for entry in lines) / max(sum(entry["tokens"] for entry in lines), 1)
    tokens, excess = Counter[tuple](), Counter[tuple]()
    for entry in lines:
        entry["above_mean"] = (entry["loss"] - mean) * entry["tokens"]
        entry["text"] = entry.pop("text")
        tokens[entry["source"], entry["file"]] += entry["tokens"]
        excess[entry["source"], entry["file"]] += entry["above_mean"]
    files = [
        {
            "source": key[0],
            "file": key[1],
            "tokens": tokens[key],
            "loss": mean + above / tokens[key],
            "above_mean": above,
        }
        for key, above in excess.most_common()
    ]
    sentence = f"Under {model}, steps {first:,} to {last:,} have a mean loss of {mean:.2f}."
    sentence += f" Most of the loss above it is in {files[0]['file']}." if files else ""
    return [
        Answer("files", sentence, files),
        Answer("lines", "Lines:", sorted(lines, key=lambda each: -each["above_mean"])),
    ]


def _lines(entries: Entries, most: int) -> list[str]:
    """Lay out the first entries as a table, without the columns that are empty throughout."""
    shown = entries[:most]
    names = [
        name for name in (shown[0] if shown else ()) if name == "step" or any(each[name] is not None for each in shown)
    ]
    if names[:1] == ["step"] and "change" in names and shown[0]["step"] is None:
        names = names[1:]
    columns = []
    for name in names:
        cells = [name, *(_cell(name, entry[name]) for entry in shown)]
        align = str.ljust if any(isinstance(entry[name], str) for entry in shown) else str.rjust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    more = [f"  ... and {len(entries) - len(shown):,} more. Pass --json for all."] * (len(entries) > len(shown))
    return ["  " + "  ".join(cells).rstrip() for cells in zip(*columns, strict=True)] + more


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "never" if name.endswith("step") else ""
    if isinstance(value, str):
        return printable(value) if name != "text" or len(value) <= 40 else f"{printable(value[:40])}..."
    return f"{value:,.2f}" if isinstance(value, float) else str(value) if name in ("line", "step") else f"{value:,}"
