"""Runs `hf-multifile inspect`. Its findings are one JSON object, which docs/inspect.md describes and `page` shows."""

import argparse
import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_multifile.arguments import DataArguments, config_of
from hf_multifile.cache.corpus import Corpus
from hf_multifile.checks import require
from hf_multifile.cli import as_json, page
from hf_multifile.cli.flags import Parser, TokenFlags, default_epochs, made
from hf_multifile.cli.histogram import document_histograms, row_histogram
from hf_multifile.cli.prepare import data_and_config, datasets_of
from hf_multifile.data.collators import MASKED_ROWS, PACKED_ROWS, PAIR_ROWS, Padding
from hf_multifile.data.counting import NOT_DRAWN
from hf_multifile.data.duplicates import DUPLICATES, Copies, find_duplicates
from hf_multifile.data.leaks import Leak, evaluated_sources, find_leak
from hf_multifile.data.mixing import MixTable
from hf_multifile.data.overlaps import CONTAMINATED, MOST_TOKENS, Against
from hf_multifile.data.record_rows import ChatSource, PairSource, RecordSource
from hf_multifile.data.report import Report
from hf_multifile.data.rows import Rows, decode_by_scoring, table_of, with_table
from hf_multifile.data.selection import base_of
from hf_multifile.data.source import Source
from hf_multifile.data.splits import HELD_OUT
from hf_multifile.data.text_rows import OWN_WRAPPING, TextSource
from hf_multifile.data.unknown import MANY_UNKNOWN, Unknown, find_unknown
from hf_multifile.reading.files import ARCHIVES, format_and_codec, public
from hf_multifile.reading.records import CHAT_COLUMNS
from hf_multifile.tokens.tokenizer import TokenizerSpec
from hf_multifile.training.batching import Batching
from hf_multifile.training.order import OrderSettings
from hf_multifile.training.planning import Plan
from hf_multifile.utils import permute

_LARGEST_FILES = 5
_TOKENS_SEARCHED = 1 << 26  # for unknown ones; in a larger corpus, a sample from all over stands for the rest
_ENOUGH_BATCHES, _ENOUGH_ROWS, _ENOUGH_TOKENS = 500, 20_000, 4_000_000  # any of them ends the sampling of the padding
# A larger fraction gets a warning.
_MUCH_DROPPED, _MANY_DUPLICATES, _MUCH_PADDING = 0.05, 0.05, 0.5
_REMEDIES = {  # by a phrase in the report's reason for dropping tokens
    "after the last full row": "Pass --no_drop_remainder, or lower --block_size.",
    "under min_tokens": "Lower --min_tokens.",
    "over max_length": "Raise --max_length, or pass --too_long truncate.",
    "truncated before any answer": "Raise --max_length.",
}


def run(argv: list[str]) -> str:
    """Examine the datasets that the flags describe, and return the findings as a page or as JSON."""
    flags = (parser := _parser()).parse(argv)
    with parser.respelling():
        return _inspect(flags)


def _inspect(flags: argparse.Namespace) -> str:
    (data, config), batching = data_and_config(flags), made(Batching, flags)
    _check_run(data, flags)
    seed = flags.seed if flags.data_seed is None else flags.data_seed
    reports: dict[str, Report] = {}
    findings: dict[str, page.Findings] = {}
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints is no part of the result
        # What training would refuse as too long is truncated here, so that it can be shown.
        is_strict = data.too_long == "error" and (data.pairs or data.chat or data.train_data_config)
        datasets = datasets_of(data, config, flags, seed=seed, **({"too_long": "truncate"} if is_strict else {}))
        for name, rows in datasets.items():
            reports[name] = report = rows.prepare()
            found: page.Findings = {"report": report.to_dict(), "unknown_tokens": _unknown_tokens(rows)}
            if not findings:
                found |= _details(rows, report, data, flags)
            if name == "train":
                found |= _count_steps(rows, data, batching, flags, seed)
                found["duplicates"] = _copies(find_duplicates(table_of(rows)))
            elif "train" in datasets:
                found["leaks"] = _leak(find_leak(table_of(datasets["train"]), evaluated_sources(table_of(rows))))
                found["overlaps"] = _overlaps(datasets["train"], rows)
            found["warnings"] = list(_warnings(rows, report, found, data))
            findings[name] = found
    return as_json(findings) if flags.json else page.render(findings, reports, shorten=not flags.row)


def _parser() -> Parser:
    parser = Parser("inspect", [TokenFlags, DataArguments, Batching])
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--row", type=int, nargs="+", help="Show these rows in full. Default: three rows, shortened.")
    add = parser.add_argument
    add("--per_device_train_batch_size", "--batch_size", type=int, default=8, help="Put this many rows in a batch.")
    add("--gradient_accumulation_steps", type=int, default=1, help="Give each rank this many batches in a step.")
    add("--num_processes", "--num_replicas", "--ranks", type=int, default=1, help="Train on this many processes.")
    add(
        "--num_train_epochs",
        "--epochs",
        type=float,
        help="Go through the rows this often. Default: 3, or 1 with total_tokens or phases.",
    )
    add("--dataloader_drop_last", action="store_true", help="Drop each epoch's last partial batch.")
    add("--seed", type=int, default=42, help="Seed the rows of a mix and the batches of a token budget with this.")
    add("--data_seed", type=int, help="Use this in place of --seed, as the Trainer does.")
    add("--max_steps", type=int, default=-1, help="End the run after this many steps, in place of the epochs.")
    return parser


def _check_run(data: DataArguments, flags: argparse.Namespace) -> None:
    """Refuse an impossible run before anything is tokenized, and fill in its epochs."""
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes"):
        require(getattr(flags, name) >= 1, f"--{name}", "at least 1", getattr(flags, name))
    epochs = flags.num_train_epochs
    require(epochs is None or 0 <= epochs < math.inf, "--num_train_epochs", "finite and at least 0", epochs)
    has_phases = data.train_data_config and len(config_of(data).phases) > 1
    require(not has_phases or epochs is None or epochs <= 1, "--num_train_epochs", "at most 1 with phases", epochs)
    if epochs is None:
        flags.num_train_epochs = default_epochs(data)


def _sources(rows: Rows) -> dict[str | None, Rows]:
    """Return the whole sources that a mix uses, by name. Any other dataset is its own source, with the name None."""
    table = base_of(table_of(rows))
    if not isinstance(table, MixTable):
        return {None: rows}
    return {table.part_names[at]: with_table(Rows(table), table.parts[at]) for at in table.used}


def _corpus_tables(rows: Rows) -> list[Source]:
    """Return each source as it was before any rows were selected."""
    return [source for each in _sources(rows).values() for source in base_of(table_of(each)).sources]


def _is_split(rows: Rows) -> bool:
    return all(source.splits for source in table_of(rows).sources)


def _details(rows: Rows, report: Report, data: DataArguments, flags: argparse.Namespace) -> page.Findings:
    """Return the findings that only the first dataset gets: how it was read, its lengths, and some of its rows."""
    shown = flags.row or sorted({0, len(rows) // 2, len(rows) - 1})
    files = report.by_file.sort_by([("tokens", "descending")])
    patterns: Any = data.train_data_files if report.sources else []
    sources = _sources(rows)
    assumed = _assumed(rows, report, data, _too_long(data, next(iter(sources))))
    found: page.Findings = {"assumed": assumed, "sources": list(map(public, patterns or []))}
    if data.train_data_config:
        for keys in config_of(data).sources.values():
            if patterns := keys.get("train_data_files"):
                found["sources"].append(" ".join(map(public, [patterns] if isinstance(patterns, str) else patterns)))
        found["assumed_by_source"] = {
            name: _assumed(each, each.report, data, _too_long(data, name)) for name, each in sources.items()
        }
    return found | {
        "largest_files": files.slice(0, _LARGEST_FILES).to_pylist(),
        "tokens_in_files": int(files["tokens"].to_numpy().sum()),
        "document_lengths": document_histograms(_corpus_tables(rows)),
        **({"histogram": row_histogram(rows.lengths)} if flags.json else {}),  # it takes an array over the rows
        "rows": [_decode_row(rows, row) for row in shown],
        "passages": [_passages(rows, row) for row in shown],
    }


def _too_long(data: DataArguments, source: str | None) -> str:
    """Return the run's own value of `too_long` for a source."""
    keys = config_of(data).sources[source] if data.train_data_config and source else {}
    return keys.get("too_long", data.too_long)


def _assumed(rows: Rows, report: Report, data: DataArguments, too_long: str) -> page.Findings:
    """Return the settings, given or by default, that turned the files into rows. One that does not apply is None.

    Where the sources of a mix differ, the settings are the first one's.
    """
    tables = _corpus_tables(rows)
    first, corpus = tables[0], tables[0].documents.corpus
    options, reading = vars(first.options), corpus.reader.options
    formats = sum((_formats(table.documents.corpus) for table in tables), Counter[str]())
    has_plain_text = "text" in formats
    has_target_files = corpus.listing.targets is not None
    chats = [table for table in tables if isinstance(table, ChatSource)]
    is_chat, is_pair = isinstance(first, ChatSource), isinstance(first, PairSource)
    kinds = {"chat": is_chat, "pairs": is_pair, "masked": first.kind == MASKED_ROWS, "causal": True}
    template = options.get("chat_template") or "the tokenizer's"
    if options.get("chat_template") and not os.path.isfile(template):
        template = "given"
    return {
        "kind": next(kind for kind, applies in kinds.items() if applies),
        "formats": dict(formats.most_common()),
        "encoding": reading.encoding,
        "columns": _columns_read(first) if formats.keys() - {"text"} or options.get("columns") else None,
        "unused_keys": sorted({key for table in chats for key in table.unused_keys()}) if chats else None,
        "text_template": reading.text_template,
        "sample_by": reading.sample_by if has_plain_text and isinstance(first, TextSource) else None,
        "delimiter": (reading.delimiter or "\t") if has_plain_text and is_pair and not has_target_files else None,
        "has_target_files": has_target_files,
        "source_prefix": options.get("source_prefix") or None,
        "tokenizers": list(dict.fromkeys(TokenizerSpec(tokenizer).name for tokenizer in corpus.tokenizers)),
        "engine": report.engine,
        "special_tokens": _special_tokens(first),
        "chat_template": template if is_chat else None,
        **{name: options.get(name) for name in ("train_on", "chunking", "overlap")},
        "too_long": too_long if "too_long" in options else None,
        "block_size": first.limits[0],
        "block_size_is_the_tokenizers": data.block_size <= 0,
        "max_target_length": first.limits[1] if is_pair else None,
        "take_tokens": sum(table.documents.corpus.take.tokens for table in tables if table.documents.corpus.take)
        or None,
        "files_left_out": report.files_left_out,
    }


def _formats(corpus: Corpus) -> Counter[str]:
    """Count the files and archive members that were read, by their format."""
    read = set()
    for origin in corpus.token_index.whole.origins:
        file = corpus.token_index.names[origin.file]
        may_have_members = format_and_codec(file)[0] in (None, *ARCHIVES)
        read.add((file, origin.member if may_have_members else ""))
    formats = []
    for file, member in read:
        kind = corpus.reader.options.file_format or format_and_codec(member or file)[0] or "text"
        is_by_line = corpus.listing.targets is not None or (kind == "tsv" and not corpus.reader.shape.columns)
        formats.append("text" if is_by_line else kind)
    return Counter(sorted(formats))


def _columns_read(table: Source) -> list[Any] | None:
    if not isinstance(table, TextSource):
        return list(table.options.columns or map(" + ".join, CHAT_COLUMNS))
    reading = table.documents.corpus.reader.options
    return None if reading.text_template else [reading.text_column]


def _special_tokens(table: Source) -> dict[str, dict[str, list[str]]]:
    """Return the tokens that are put before and after each document, row, input or target. Chat gets none."""
    tokenizers, specials = table.documents.corpus.tokenizers, table.documents.corpus.specials

    def as_tokens(tokenizer: Any, around: Any) -> dict[str, list[str]]:
        spell = tokenizer.convert_ids_to_tokens
        return {"before": spell(list(around.prefix)), "after": spell(list(around.suffix))}

    if isinstance(table, PairSource):
        return dict(zip(table.columns, map(as_tokens, tokenizers, specials), strict=True))
    found = {}
    if isinstance(table, TextSource):
        if table.options.chunking == "concat" or not table.separator:  # else no two documents meet in a row
            found["document"] = as_tokens(tokenizers[0], table.documents.specials)
        if table.kind.wrapping(specials[0]):
            found["row"] = as_tokens(tokenizers[0], specials[0])
    return found


def _decode_row(rows: Rows, row: int) -> page.Findings:
    """Return a row's text, a pair's target, its source in a mix, and where its share of each document starts."""
    table = table_of(rows)
    item, tokenizers, source = rows[row], table.corpora[0].tokenizers, table.portions(table.checked(row))[0].source
    is_chat = isinstance(_corpus_tables(_sources(rows)[source])[0], ChatSource)
    found = {"row": row, "text": rows.show(row) if is_chat else tokenizers[0].decode(item["input_ids"].tolist())}
    if table.kind.has_target_text and "labels" in item:
        found["target"] = tokenizers[-1].decode(item["labels"].tolist())
    if source is not None:
        found["source"] = source
    return found | {"documents": [location._asdict() for location in rows.locate(row, precise=True)]}


def _passages(rows: Rows, row: int) -> list[list[page.Findings]]:
    """Return a row's text, divided as `show` marks it. Each packed document and each half of a pair gets a list."""
    item = {name: np.asarray(values) for name, values in rows[row].items()}
    if table_of(rows).kind.has_target_text:
        pair = _decode_row(rows, row)
        return [[{"text": pair[key], "scored": key == "target"}] for key in ("text", "target") if key in pair]
    starts = np.flatnonzero(item["position_ids"] == 0)[1:].tolist() if "position_ids" in item else []
    passages = []
    for columns in zip(*(np.split(values, starts) for values in item.values()), strict=True):
        texts = decode_by_scoring(dict(zip(item, columns, strict=True)), table_of(rows).corpora[0].tokenizers[0])
        passages.append([{"text": text, "scored": at % 2 == 1} for at, text in enumerate(texts) if text])
    return passages


def _count_steps(
    rows: Rows, data: DataArguments, batching: Batching, flags: argparse.Namespace, seed: int
) -> page.Findings:
    """Count the optimizer steps by the order that the trainers use, and return them with the settings of the run."""
    size = flags.per_device_train_batch_size
    ranks, accumulation = flags.num_processes, flags.gradient_accumulation_steps
    drop_last = batching.drop_last or flags.dataloader_drop_last
    is_fixed = not (batching.has_limit or batching.tokens_per_step)
    has_no_step = is_fixed and drop_last and len(rows) < size * ranks  # a budget's order would refuse that
    given = None if batching == Batching() or has_no_step else batching
    padding = Padding(table_of(rows).longest if data.pad_to_max_length else 0)
    run = OrderSettings(given, size, ranks, accumulation, seed, drop_last=drop_last, padding=padding)
    (plan := Plan(table_of(rows), run)).require_fit()
    steps, sizes = plan.steps, [len(own) / len(rows) for own, _ in plan.phases]
    if flags.max_steps > 0 and steps:
        flags.num_train_epochs = flags.max_steps / steps
    settings = {
        "epochs": flags.num_train_epochs,
        "steps_per_epoch": steps,
        "ranks": ranks,
        "accumulation": accumulation,
        "batch_size": batching.max_rows if batching.has_limit else size,
        "max_tokens": batching.max_tokens,
        "tokens_per_step": batching.tokens_per_step,
        "drop_last": drop_last,
        "padding": sum(
            _estimate_padding(rows, plan, at, data.pad_to_max_length) * size for at, size in enumerate(sizes)
        ),
    }
    phases = {"phases": [_describe_phase(plan, at) for at in range(len(sizes))]} if len(sizes) > 1 else {}
    return {
        "steps": flags.max_steps if flags.max_steps > 0 else math.ceil(flags.num_train_epochs * steps),
        "run": settings,
        **phases,
    }


def _describe_phase(plan: Plan, phase: int) -> page.Findings:
    """Return a phase's first step, counted from 1 as in the logs, and its tokens by source."""
    table, (rows, order) = plan.table, plan.phases[phase]
    assert isinstance(table, MixTable)
    parts = table.by_part(np.arange(rows.start, rows.stop))
    tokens = {table.part_names[at]: int(table.parts[at].lengths(own).sum()) for at, _, own in parts}
    first = sum(each.steps for _, each in plan.phases[:phase])
    total = sum(tokens.values())
    sources = {name: {"tokens": own, "share": own / total} for name, own in tokens.items()}
    return {"first_step": first + 1, "steps": order.steps, "tokens": total, "sources": sources}


def _estimate_padding(rows: Rows, plan: Plan, phase: int, pad_to_max_length: bool) -> float:
    """Return the fraction of the positions in some random batches that is padding. A pair's target counts too."""
    limits = _corpus_tables(rows)[0].limits
    seen = tokens = positions = 0
    for batch in filter(None, _random_batches(plan, phase)):
        items = rows.__getitems__(batch)
        for key, limit in zip(("input_ids", "labels"), limits, strict=False):
            lengths = [len(item[key]) for item in items if key in item]
            tokens += sum(lengths)
            positions += len(lengths) * (limit if pad_to_max_length else max(lengths, default=0))
        seen += len(batch)
        if seen >= _ENOUGH_ROWS or tokens >= _ENOUGH_TOKENS:
            break
    return 1 - tokens / positions if positions else 0.0


def _random_batches(plan: Plan, phase: int) -> Iterator[list[int]]:
    """Yield the row numbers of a seeded sample of a phase's batches."""
    steps = plan.phases[phase][1].steps
    for batches in plan.batches(0, phase, permute(np.arange(min(steps, _ENOUGH_BATCHES)), steps, "padding")):
        yield from (batches[at].tolist() for at in permute(np.arange(len(batches)), len(batches), "padding"))


def _unknown_tokens(rows: Rows) -> list[page.Findings]:
    """Return the fraction of unknown tokens, and an example, for each corpus that has any. The worst comes first."""
    found = [unknown for table in _corpus_tables(rows) for unknown in find_unknown(table, _TOKENS_SEARCHED)]
    return [each._asdict() for each in sorted(found, key=lambda each: -each.share)]


def _copies(copies: Copies) -> page.Findings:
    return copies._asdict() | {"example": copies.example and [place._asdict() for place in copies.example]}


def _overlaps(train: Rows, evaluation: Rows) -> page.Findings | None:
    """Count the evaluation documents of which a training document holds half, unless there are too many to index."""
    if (against := Against([table_of(evaluation)])).tokens > MOST_TOKENS:
        return None
    found = train.overlaps(evaluation).to_pylist()
    count = len({(entry["against_file"], entry["against_line"]) for entry in found})
    return {"documents": count, "share": count / len(against.places), "examples": found[:5]}


def _leak(leak: Leak) -> page.Findings:
    return _copies(Copies(leak.documents, leak.share, leak.example)) | {"refused": leak.is_refused}


def _warnings(rows: Rows, report: Report, found: page.Findings, data: DataArguments) -> Iterator[page.Findings]:
    """Yield each warning about a dataset. The sources of a config file are unlike, so each is judged alone."""
    is_training = "run" in found
    for name, source in (_sources(rows) if data.train_data_config else {None: rows}).items():
        tables, own = _corpus_tables(source), report if source is rows else source.report
        is_strict = _too_long(data, name) == "error"
        warnings = (is_strict and list(_refused(tables))) or list(_dropped(tables[0], own))
        if is_training or not _is_split(source):  # a test split would repeat those about the training files
            warnings += _misread(tables, own)
        for each in warnings:
            yield each if name is None else each | {"source": name, "message": f"Source {name}: {each['message']}"}
    has_own_files = is_training or not _is_split(rows)
    if has_own_files and found["unknown_tokens"] and (worst := found["unknown_tokens"][0])["share"] > MANY_UNKNOWN:
        whose = "one source's" if report.sources else "the"
        remedy = "Check that the tokenizer knows this language." + " The trainers refuse it." * (worst["share"] > 0.5)
        yield _warning("unknown", worst["share"], f"{whose} {Unknown(**worst).describe()}. {remedy}")
    if is_training:
        yield from _badly_mixed(rows, report, data)
        yield from _badly_batched(rows, found["run"], data)
    if is_training and (copies := found["duplicates"])["share"] > _MANY_DUPLICATES:
        message = f"the tokens are in duplicate documents: {page.example(copies)}. Pass --deduplicate."
        yield _warning("duplicates", copies["share"], message)
    if "leaks" in found and (copies := found["leaks"])["documents"]:
        message = f"the tokens are also in training: {page.example(copies)}. Pass --deduplicate."
        message += " The trainers refuse so many." * copies["refused"]
        yield _warning("leaks", copies["share"], message)
    if (near := found.get("overlaps")) and near["documents"] > found["leaks"]["documents"]:
        places = "{against_file}, line {against_line} is in {file}, line {line}".format(**near["examples"][0])
        message = f"the evaluation documents are in the training data by half or more. For example, {places}."
        yield _warning("overlaps", near["share"], f"{message} Pass --decontaminate.")


def _warning(kind: str, share: float, of_what: str) -> page.Findings:
    return {"kind": kind, "share": share, "message": f"{share:.1%} of {of_what}"}


def _refused(tables: list[Source]) -> Iterator[page.Findings]:
    """Yield a warning for the records that would stop the run by their length."""
    for table in tables:
        if isinstance(table, RecordSource) and (found := table.too_long_error()):
            yield {"kind": "too_long", "share": found[0], "message": f"The run would stop with this error: {found[1]}"}


def _dropped(table: Source, report: Report) -> Iterator[page.Findings]:
    """Yield a warning if many tokens are in no row, apart from duplicates and those that a mix does not draw."""
    harmless = (NOT_DRAWN, DUPLICATES, CONTAMINATED, HELD_OUT, OWN_WRAPPING)
    dropped = {reason: tokens for reason, tokens in report.dropped.items() if reason not in harmless}
    if (share := sum(dropped.values()) / max(report.tokens, 1)) > _MUCH_DROPPED:
        reason = max(dropped, key=dropped.__getitem__)
        remedy = "Raise --block_size, or pass --chunking split."
        remedy = remedy if isinstance(table, TextSource) else "Raise --max_length."
        remedy = next((each for phrase, each in _REMEDIES.items() if phrase in reason), remedy)
        if isinstance(table, PairSource):
            remedy = remedy.replace("Raise --max_length", "Raise --max_length or --max_target_length")
        which = reason if len(dropped) == 1 else f"most of all {reason}"
        yield _warning("dropped", share, f"the tokens are dropped ({which}). {remedy}")


def _misread(tables: list[Source], report: Report) -> Iterator[page.Findings]:
    """Yield the warnings about skipped records and about files that are passed over."""
    usable = [len(table.documents) for table in tables]
    if (share := report.records_skipped / (report.records_skipped + sum(usable))) > _MUCH_DROPPED:
        reason = max(report.skipped, key=report.skipped.__getitem__)
        yield _warning("skipped", share, f"the records are skipped ({reason}). Check the format and the columns.")


def _badly_mixed(rows: Rows, report: Report, data: DataArguments) -> Iterator[page.Findings]:
    """Yield a warning if a mix leaves out much although it was given no size, and one for each repeated source."""
    table = table_of(rows)
    weights, total = (
        ("weights", "total_tokens") if data.train_data_config else ("--train_data_weights", "--total_tokens")
    )
    has_size = not isinstance(table, MixTable) or any(phase.total_tokens for phase in table.phases)
    if not has_size and (share := report.dropped.get(NOT_DRAWN, 0) / report.tokens) > _MUCH_DROPPED:
        yield _warning("dropped", share, f"the tokens are dropped ({NOT_DRAWN}). Change {weights}, or set {total}.")
    for name, source in report.sources.items():
        if (passes := source["passes"]) > 1:
            cause = f"the tokens of source {name} are repeats, since {passes:.3g} passes fill its share"
            yield _warning("repeated", 1 - 1 / passes, f"{cause}. Change {weights}, or lower {total}.")


def _badly_batched(rows: Rows, run: page.Findings, data: DataArguments) -> Iterator[page.Findings]:
    """Yield a warning if the batches are mostly padding, or if there are none."""
    if run["padding"] > _MUCH_PADDING:
        remedy = "Lower --max_tokens" if run["max_tokens"] else "Pass --max_tokens, which batches rows of like length"
        if table_of(rows).kind not in (PAIR_ROWS, PACKED_ROWS):
            remedy += f", or pass --chunking {'concat' if data.mlm else 'pack'}"
        remedy = "Leave out --pad_to_max_length" if data.pad_to_max_length else remedy
        yield _warning("padding", run["padding"], f"the positions in the batches are padding. {remedy}.")
    if not run["steps_per_epoch"]:
        remedy = "Lower --batch_size, or leave out --drop_last and --dataloader_drop_last."
        yield _warning(
            "no_step", 1.0, f"the rows are dropped, since they do not fill one batch on every rank. {remedy}"
        )
