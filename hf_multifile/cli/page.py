"""Lays out the findings of `inspect` as text, escaped so that no file's name or content can steer the terminal."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from hf_multifile.data.report import Report
from hf_multifile.errors import printable

Findings = dict[str, Any]  # a part of the JSON output
Facts = Iterator[tuple[str, str]]  # labels and their texts

_BOLD, _DIM, _GREEN, _YELLOW = 1, 2, 32, 33
_LABEL_WIDTH, _BAR_WIDTH = 16, 24
_FEW_DOCUMENTS = 2  # that a shortened row shows
_END_CHARS = 100  # that a shortened text keeps at each end
_TITLES = {"train": "Training data", "eval": "Evaluation data"}
_PLAIN_DOCUMENTS = {"document": "each file", "paragraph": "each paragraph", "line": "each line"}
_SCORED = {"assistant": "every answer", "last": "the last answer", "all": "every token"}
_TOO_LONG = {"drop": "dropped", "truncate": "truncated", "error": "an error"}
_CHUNKINGS = {
    "concat": "the documents end to end, cut into rows of {}",
    "split": "each document in as many rows as it needs, of up to {}",
    "truncate": "the start of each document, up to {}",
    "pack": "as many whole documents as fit into {}; a longer one is split",
}


def render(findings: dict[str, Findings], reports: dict[str, Report], shorten: bool) -> str:
    """Return the page for stdout. The warnings come last, where the reader looks when the command ends."""
    first = next(iter(findings.values()))
    patterns = dict(zip(first["report"]["sources"], first["sources"], strict=True))
    sections: list[Iterable[str]] = [
        _labelled(f"Assumed for source {printable(name)}", _assumed(assumed, {"files": patterns[name]}))
        for name, assumed in first.get("assumed_by_source", {}).items()
    ]
    if not sections:
        labelled = {f"source {name}": pattern for name, pattern in patterns.items()}
        sections.append(_labelled("Assumed", _assumed(first["assumed"], labelled)))
    for name, report in reports.items():
        sections.append([_paint(_TITLES[name], _BOLD), textwrap.indent(str(report), "  ")])
    if len(first["largest_files"]) > 1 and not first["sources"]:
        sections.append(_largest_files(first))
    sections += map(_histogram, first["document_lengths"])
    if copies := list(_copies(findings)):
        sections.append(_labelled("Duplicates", iter(copies)))
    sections.append(_rows(first, shorten))
    if "run" in first:
        total = _paint(f"  optimizer steps: {first['steps']:,}", _BOLD)
        sections.append([*_labelled("Steps", _steps(first)), total])
    sections.append(_warnings(findings))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _assumed(found: Findings, patterns: dict[str, str]) -> Facts:
    yield from patterns.items()
    formats = ", ".join(f"{name} ({_counted(files, 'file')})" for name, files in found["formats"].items())
    yield "format", formats + ("" if found["encoding"] == "utf-8" else f", in {found['encoding']}")
    yield {"chat": "a conversation", "pairs": "a pair"}.get(found["kind"], "a document"), _describe_record(found)
    if found["unused_keys"]:
        yield "unused keys", ", ".join(found["unused_keys"])
    if found["source_prefix"]:
        yield "source prefix", repr(found["source_prefix"])
    yield "tokenizer", " to ".join(found["tokenizers"])
    if found["kind"] == "chat":
        yield "chat template", f"{found['chat_template']}; {_SCORED[found['train_on']]} is scored"
    else:
        yield "special tokens", _describe_special_tokens(found)
    yield "a row", _describe_row(found)
    if found["take_tokens"]:
        yield "taken", f"a random sample of the files, with about {found['take_tokens']:,} tokens"


def _describe_record(found: Findings) -> str:
    if found["has_target_files"]:
        return "each line, with the same line of its target file"
    columns = [f'"{name}"' for name in found["columns"] or ()]
    phrases = []
    if found["text_template"]:
        phrases.append(f"each record, as {found['text_template']!r}")
    elif len(columns) > 2:
        phrases.append(f"each record's {', '.join(found['columns'][:-1])} or {found['columns'][-1]}, whichever it has")
    elif columns:
        phrases.append(f"each record's column{'s' if len(columns) > 1 else ''} {' and '.join(columns)}")
    if found["sample_by"]:
        phrases.append(f"{_PLAIN_DOCUMENTS[found['sample_by']]} of plain text (--sample_by {found['sample_by']})")
    if found["delimiter"]:
        phrases.append(f"each line, divided at {found['delimiter']!r}")
    return "; ".join(phrases)


def _describe_special_tokens(found: Findings) -> str:
    phrases = []
    for name, around in found["special_tokens"].items():
        places = " and ".join(f"{' '.join(tokens)} {where}" for where, tokens in around.items() if tokens)
        if name == "document" and found["kind"] == "masked" and around["after"]:
            phrases.append(f"{' '.join(around['after'])} between documents")
        elif places:
            phrases.append(f"{places} each {name.replace('source', 'input')}")
    return "; ".join(phrases) or "none"


def _describe_row(found: Findings) -> str:
    size = f"{found['block_size']:,} tokens"
    size += ", the tokenizer's maximum" if found["block_size_is_the_tokenizers"] else ""
    if found["too_long"] is None:
        overlap = f" --overlap {found['overlap']}" if found["overlap"] else ""
        return f"{_CHUNKINGS[found['chunking']].format(size)} (--chunking {found['chunking']}{overlap})"
    if found["kind"] == "chat":
        row = f"as many conversations as fit into {size}" if found["chunking"] else f"a conversation of up to {size}"
    else:
        row = f"an input of up to {size}, and a target of up to {found['max_target_length']:,}"
    return f"{row}; a longer one is {_TOO_LONG[found['too_long']]}"


def _largest_files(found: Findings) -> list[str]:
    rows = []
    for each in found["largest_files"]:
        share = _percent(each["tokens"] / found["tokens_in_files"])
        rows.append([f"{each['tokens']:,}", share, f"{each['documents']:,}", each["file"]])
    return [_paint("Largest files", _BOLD), *_table(["tokens", "share", "documents", "file"], rows)]


def _histogram(histogram: Findings) -> list[str]:
    bars, limit = histogram["bars"], histogram["limit"]
    name = histogram["of"].replace("source", "input")
    counts = [bar["documents"] for bar in bars]
    tokens = sum(bar["tokens"] for bar in bars)
    digits = len(f"{bars[-1]['to']:,}")
    rows = []
    for bar, count in zip(bars, counts, strict=True):
        drawn = _symbol("█", "#") * round(_BAR_WIDTH * count / max(counts)) or _symbol("▏", ".")
        lengths = f"{bar['from']:,} to {bar['to']:>{digits},}"
        rows.append([lengths, _percent(bar["tokens"] / tokens), f"{count:,}", drawn if count else ""])
    lines = _table(["length", "of tokens", f"{name}s", ""], rows)
    longer = [bar["documents"] for bar in bars if bar["from"] > limit]
    how_many = f"{_percent(sum(longer) / sum(counts))} are" if longer else "none is"
    flag = {"document": "block_size", "target": "max_target_length"}.get(name, "max_length")
    rule = _symbol("─", "-") * 4
    lines.insert(len(lines) - len(longer), _paint(f"  {rule} {flag} {limit:,}: {how_many} longer {rule}", _YELLOW))
    return [_paint(f"{name.capitalize()} lengths", _BOLD) + ", in tokens with the special ones", *lines]


def example(copies: Findings) -> str:
    """Name both places of a document that has a copy."""
    return " equals ".join(f"{place['file']}, line {place['line']}" for place in copies["example"])


def _copies(findings: dict[str, Findings]) -> Facts:
    if (found := findings.get("train", {}).get("duplicates")) and found["documents"]:
        amount = f"{_counted(found['documents'], 'document')}, with {_percent(found['share'])} of the tokens"
        yield "in training", f"{amount}; {example(found)}"
    if (near := findings.get("eval", {}).get("overlaps")) and near["documents"]:
        yield (
            "overlaps",
            f"{_counted(near['documents'], 'evaluation document')} of which a training document holds half",
        )
    if (found := findings.get("eval", {}).get("leaks")) and found["documents"]:
        amount = f"{_counted(found['documents'], 'document')} also in training"
        amount += f", with {_percent(found['share'])} of the tokens"
        yield "in evaluation", f"{amount}; {example(found)}"


def _rows(found: Findings, shorten: bool) -> Iterator[str]:
    kind = found["assumed"]["kind"]
    tokens = "tokens that may be masked" if kind == "masked" else "scored tokens"
    yield f"{_paint('Rows', _BOLD)}, with the {tokens} {_marked('marked')}, and where their documents start"
    most = _FEW_DOCUMENTS if shorten else None
    for row, passages in zip(found["rows"], found["passages"], strict=True):
        yield _paint(f"row {row['row']}", _BOLD) + (
            f", of source {printable(row['source'])}" if "source" in row else ""
        )
        yield from (f"  {printable(each['file'])}, line {each['line']}" for each in row["documents"][:most])
        if most and len(row["documents"]) > most:
            yield f"  and {_counted(len(row['documents']) - most, 'more document')}"
        for at, passage in enumerate(passages[:most]):
            label = ("input: ", "target: ")[at] if kind == "pairs" else ""
            yield f"    {label}" + "".join(_row_text(each["text"], each["scored"], shorten) for each in passage)


def _row_text(text: str, is_scored: bool, shorten: bool) -> str:
    """Escape a row's text, and mark it if it is scored. Shortening keeps both ends, where scoring starts and stops."""
    if shorten and len(text) > 3 * _END_CHARS:
        text = text[:_END_CHARS] + _symbol(" … ", " ... ") + text[-_END_CHARS:]
    # As in a Python string, so that a line end differs from a backslash and an n, and the data's ⟦ from ours.
    text = printable(text.replace("\\", "\\\\")).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
    return _marked(text) if is_scored else text


def _steps(found: Findings) -> Facts:
    run, report = found["run"], found["report"]
    is_pair = found["assumed"]["kind"] == "pairs"
    limits = [_counted(run["batch_size"], "row")] if run["batch_size"] else []
    if run["max_tokens"]:
        limits.append(_counted(run["max_tokens"], "token") + (" each of inputs and targets" if is_pair else ""))
    up_to = "up to " if run["max_tokens"] or run["tokens_per_step"] else ""
    padding = f"about {run['padding']:.0%} padding" if run["padding"] >= 0.005 else "next to no padding"
    yield "a batch", f"{up_to}{' and '.join(limits)}, with {padding}"
    ranks, steps = _counted(run["ranks"], "rank"), run["steps_per_epoch"]
    if run["tokens_per_step"]:
        step = (
            f"about {run['tokens_per_step']:,} tokens{' in the longer text of each pair' if is_pair else ''} on {ranks}"
        )
    else:
        batches = "1 batch" if run["accumulation"] == 1 else f"{run['accumulation']:,} batches"
        step = f"{batches} on {'each of ' if run['ranks'] > 1 else ''}{ranks}"
    if steps and not run["drop_last"]:
        tokens = round((report["tokens_served"] + report["tokens_added"] + report["tokens_repeated"]) / steps)
        step += f"; on average {_counted(round(report['rows'] / steps), 'row')} with {_counted(tokens, 'token')}"
        step += " in inputs and targets together" if is_pair else ""
    yield "a step", step
    for number, phase in enumerate(found.get("phases", ()), 1):
        shares = ", ".join(f"{name} {_percent(source['share'])}" for name, source in phase["sources"].items())
        yield f"phase {number}", f"{_counted(phase['tokens'], 'token')} from step {phase['first_step']:,}: {shares}"
    yield "the run", f"{_counted(run['epochs'], 'epoch')} of {_counted(steps, 'step')}"


def _warnings(findings: dict[str, Findings]) -> Iterator[str]:
    for name, found in findings.items():
        for warning in found["warnings"]:
            message = ("In evaluation, " if name == "eval" else "") + warning["message"]
            yield from (_paint(line, _YELLOW) for line in _wrapped("Warning: ", message))


def _labelled(title: str, facts: Facts) -> Iterator[str]:
    yield _paint(title, _BOLD)
    for label, text in facts:
        yield from _wrapped(f"  {label:<{_LABEL_WIDTH}}", text)


def _wrapped(label: str, text: str) -> list[str]:
    """Wrap a text beside its label. Lines break only at spaces, so that a path can be copied."""
    width = min(max(shutil.get_terminal_size().columns, 60), 120) if sys.stdout.isatty() else 100
    wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return a table's lines. All columns are aligned to the right, except the last, which may have any width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join([*map(str.rjust, row[:-1], widths), printable(row[-1])]) for row in (header, *rows)]
    return [_paint(lines[0].rstrip(), _DIM), *map(str.rstrip, lines[1:])]


def _counted(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def _percent(share: float) -> str:
    """Format a fraction as a percentage, without rounding it to 0% or 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _marked(text: str) -> str:
    return _paint(f"{_symbol('⟦', '[[')}{text}{_symbol('⟧', ']]')}", _GREEN)


def _paint(text: str, code: int) -> str:
    """Give a text this ANSI style, if stdout is a terminal that shows colour."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{code}m{text}\x1b[0m" if has_colour else text


def _symbol(in_unicode: str, in_ascii: str) -> str:
    """Return the form that stdout's encoding can show."""
    return in_unicode if "utf" in (sys.stdout.encoding or "utf-8").lower() else in_ascii
