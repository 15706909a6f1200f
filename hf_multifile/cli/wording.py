"""The findings of `inspect` in words, as labelled facts."""

from collections.abc import Iterator
from typing import Any

Facts = Iterator[tuple[str, str]]
_FEW = 3  # names of files
_PLAIN_DOCUMENTS = {"document": "each file", "paragraph": "each paragraph", "line": "each line"}
_SCORED = {"assistant": "every answer", "last": "the last answer", "all": "every token"}
_TOO_LONG = {"drop": "dropped", "truncate": "truncated", "error": "an error"}
_CHUNKINGS = {
    "concat": "the documents end to end, cut into rows of {}",
    "split": "each document in as many rows as it needs, of up to {}",
    "truncate": "the start of each document, up to {}",
    "pack": "as many whole documents as fit into {}; a longer one is split",
}


def counted(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """It rounds nothing to none or to all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def assumed(found: dict[str, Any]) -> Facts:
    formats = ", ".join(f"{name} ({counted(files, 'file')})" for name, files in found["formats"].items())
    yield "format", formats + ("" if found["encoding"] == "utf-8" else f", in {found['encoding']}")
    yield {"chat": "a conversation", "pairs": "a pair"}.get(found["kind"], "a document"), _record(found)
    if found["source_prefix"]:
        yield "source prefix", repr(found["source_prefix"])
    yield "tokenizer", f"{' to '.join(found['tokenizers'])} (engine: {found['engine']})"
    if found["kind"] == "chat":
        yield "chat template", f"{found['chat_template']}; {_SCORED[found['train_on']]} is scored"
    else:
        yield "special tokens", _special_tokens(found["special_tokens"], found["kind"] == "masked")
    yield "a row", _row(found)
    if found["take_tokens"]:
        yield "taken", f"a seeded part of the files, with about {found['take_tokens']:,} tokens"
    if found["files_left_out"]:
        yield "left out", _some(found["files_left_out"])


def report(found: dict[str, Any]) -> Facts:
    fresh = found["files_tokenized"]
    yield "files", f"{found['files']:,} " + (f"({fresh:,} tokenized now)" if fresh else "(from the cache)")
    if found["files_skipped"]:
        yield "  skipped", _some([f"{name} ({cause})" for name, cause in found["files_skipped"].items()])
    yield "documents", f"{found['documents']:,}"
    if found["records_filtered"]:
        yield "  filtered out", counted(found["records_filtered"], "record")
    for reason, count in found["skipped"].items():
        yield "  skipped", f"{count:,} {reason}"
    yield "tokens", f"{found['tokens']:,}" + ("" if found["dropped"] else ", none dropped")
    for reason, count in found["dropped"].items():
        yield "  dropped", f"{count:,} ({percent(count / found['tokens'])}) {reason}"
    parts = {"served": "tokens", "added": "special", "repeated": "repeated"}
    held = " + ".join(f"{found[f'tokens_{key}']:,} {word}" for key, word in parts.items() if found[f"tokens_{key}"])
    yield "rows", f"{found['rows']:,}, with {held}"
    if (scored := found["tokens_scored"]) is not None:
        yield "  scored", f"{scored:,} tokens ({percent(scored / _tokens_in_rows(found))})"
    if quoting := found["conversations_quoting_control_tokens"]:
        yield "  quoting", f"the template's control tokens stand in {counted(quoting, 'conversation')}"


def run(found: dict[str, Any], report: dict[str, Any], kind: str) -> Facts:
    is_pair = kind == "pairs"
    limits = [counted(found["batch_size"], "row")] if found["batch_size"] else []
    limits += [counted(found["max_tokens"], "token") + (" a side" if is_pair else "")] if found["max_tokens"] else []
    is_limit = found["max_tokens"] or found["tokens_per_step"]
    padding = f"about {found['padding']:.0%} padding" if found["padding"] >= 0.005 else "next to no padding"
    yield "a batch", f"{'up to ' if is_limit else ''}{' and '.join(limits)}, with {padding}"
    ranks, steps = counted(found["ranks"], "rank"), found["steps_per_epoch"]
    if found["tokens_per_step"]:
        step = f"about {found['tokens_per_step']:,} tokens{' of the longer sides' if is_pair else ''} on {ranks}"
    else:
        batches = "1 batch" if found["accumulation"] == 1 else f"{found['accumulation']:,} batches"
        step = f"{batches} on {'each of ' if found['ranks'] > 1 else ''}{ranks}"
    if steps and not found["drop_last"]:
        means = round(report["rows"] / steps), round(_tokens_in_rows(report) / steps)
        step += f"; on average {counted(means[0], 'row')} with {counted(means[1], 'token')}"
        step += " on both sides together" if is_pair else ""
    yield "a step", step
    yield "the run", f"{counted(found['epochs'], 'epoch')} of {counted(steps, 'step')}"


def _tokens_in_rows(report: dict[str, Any]) -> int:
    return report["tokens_served"] + report["tokens_added"] + report["tokens_repeated"]


def _some(names: list[str]) -> str:
    return ", ".join(names[:_FEW]) + (f" and {len(names) - _FEW:,} more" if len(names) > _FEW else "")


def _record(found: dict[str, Any]) -> str:
    columns, ways = [f'"{name}"' for name in found["columns"] or ()], []
    if found["has_target_files"]:
        return "each line, with the same line of its target file"
    if found["text_template"]:
        ways.append(f"each record, as {found['text_template']!r}")
    elif len(columns) > 2:
        ways.append(f"each record's {', '.join(found['columns'][:-1])} or {found['columns'][-1]}, whichever it has")
    elif columns:
        ways.append(f"each record's column{'s' if len(columns) > 1 else ''} {' and '.join(columns)}")
    if found["sample_by"]:
        ways.append(f"{_PLAIN_DOCUMENTS[found['sample_by']]} of plain text (--sample_by {found['sample_by']})")
    if found["delimiter"]:
        ways.append(f"each line, divided at {found['delimiter']!r}")
    return "; ".join(ways)


def _special_tokens(found: dict[str, dict[str, list[str]]], is_masked: bool) -> str:
    phrases = []
    for name, sides in found.items():
        places = " and ".join(f"{' '.join(tokens)} {side}" for side, tokens in sides.items() if tokens)
        if name == "document" and is_masked and sides["after"]:
            phrases.append(f"{' '.join(sides['after'])} between documents")
        elif places:
            phrases.append(f"{places} each {name}")
    return "; ".join(phrases) or "none"


def _row(found: dict[str, Any]) -> str:
    size = f"{found['block_size']:,} tokens"
    size += ", the tokenizer's maximum" if found["block_size_is_the_tokenizers"] else ""
    if found["too_long"] is None:
        overlap = f" --overlap {found['overlap']}" if found["overlap"] else ""
        return f"{_CHUNKINGS[found['chunking']].format(size)} (--chunking {found['chunking']}{overlap})"
    if found["kind"] == "chat":
        row = f"as many conversations as fit into {size}" if found["chunking"] else f"a conversation of up to {size}"
    elif found["max_target_length"] != found["block_size"]:
        row = f"a source of up to {size}, and a target of up to {found['max_target_length']:,}"
    else:
        row = f"a pair with sides of up to {size}"
    return f"{row}; a longer one is {_TOO_LONG[found['too_long']]}"
