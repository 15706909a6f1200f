"""Counts what became of every token of a table, for its report."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from hf_multifile.data.mixing import MixTable
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.data.report import FileCounts, Report
from hf_multifile.data.selection import RowSide, Selection, Usage, base_of, lent_tokens, not_served_by
from hf_multifile.data.source import Source
from hf_multifile.data.table import Joined, Table
from hf_multifile.utils import digest

NOT_DRAWN = "not drawn into the mix"  # a reason in the report


def report_of(table: Table) -> Report:
    counts, base = _counts_by_source(table), base_of(table)
    totals = _summed(counts)
    indexes = [
        source.documents.index for source in {id(each.documents.corpus): each for each in table.sources}.values()
    ]
    has_conversations = any(isinstance(source, ChatSource) for source in table.sources)
    fields = _of_mix(table, base, counts) if isinstance(base, MixTable) else _of_source(table, totals)
    report = Report(
        files=sum(len(corpus.listing.files) for corpus in table.corpora),
        files_tokenized=sum(len(corpus.tokenized) for corpus in table.corpora),
        rows=table.size,
        tokens_served=totals["served"],
        tokens_added=totals["added"],
        tokens_repeated=totals["repeated"],
        tokens_scored=totals["scored"] if has_conversations else None,
        conversations_quoting_control_tokens=totals["quoting"],
        skipped={reason: sum(index.skipped[reason] for index in indexes) for reason in indexes[0].skipped},
        engine=", ".join(sorted({engine for index in indexes for engine in index.whole.engines})),
        files_left_out=[name for corpus in table.corpora for name in corpus.left_out],
        files_skipped={name: cause for index in indexes for name, cause in index.files_skipped.items()},
        records_filtered=sum(note.amount for index in indexes for note in index.notes("filtered")),
        **fields,
    )
    report.count_files = partial(_by_file, base)
    return report


def _of_source(table: Table, totals: Counter) -> dict[str, Any]:
    """Return the documents and the dropped tokens. Of a split by row, the training side has those in no row."""
    if isinstance(table, Joined):
        parts = list(map(report_of, table.parts))
        return {
            "documents": sum(part.documents for part in parts),
            "dropped": _summed([part.dropped for part in parts]),
        }
    if isinstance(table, Source) and not table.given:
        dropped = table.dropped()
        return {
            "documents": table.leftovers["documents"],
            "dropped": {**dropped, "truncated": dropped.get("truncated", totals["truncated"])},
        }
    while isinstance(table, RowSide) and table.split.name == "train":
        table = table.whole
    dropped = table.dropped() if isinstance(table, Source) and not table.given else {}
    return {"documents": totals["documents"], "dropped": dropped | {"truncated": totals["truncated"]}}


def _of_mix(table: Table, mix: MixTable, counts: list[dict[str, int]]) -> dict[str, Any]:
    by_name: dict[str, list[dict[str, int]]] = {name: [] for name in mix.part_names}
    for name, own in zip(table.names, counts, strict=True):
        by_name[name].append(own)
    sums, dropped, documents = {name: _summed(own) for name, own in by_name.items()}, Counter[str](), 0
    passes, total = [0.0] * len(mix.parts), max(sum(each["lengths"] for each in sums.values()), 1)
    for at in mix.used:
        report, own = report_of(mix.parts[at]), sums[mix.part_names[at]]
        documents += report.documents
        dropped.update(report.dropped)
        dropped[NOT_DRAWN] += report.tokens_served - own["served"]
        passes[at] = own["lengths"] / _summed(_counts_by_source(mix.parts[at]))["lengths"]
    has_conversations = any(isinstance(source, ChatSource) for source in table.sources)
    sources = {
        name: {"tokens": own["lengths"], "share": own["lengths"] / total, "passes": passes[at]}
        | ({"tokens_scored": own["scored"]} if has_conversations else {})
        for at, (name, own) in enumerate(sums.items())
    }
    return {"documents": documents, "dropped": dropped, "passes": passes, "sources": sources}


def _counts_by_source(table: Table) -> list[dict[str, int]]:
    def count() -> list[dict[str, int]]:
        is_whole = not isinstance(table, Selection | MixTable | Joined)
        return list(map(_count, table.sources, [None] if is_whole else Usage(table).times))

    _ = table.size  # its errors come first
    return table.sources[0].documents.store.value(digest("counts", table.key), count)


def _count(source: Source, times: np.ndarray | None) -> dict[str, int]:
    """Count the tokens of a source's rows, each of which is served so many `times`. A copy's count as repeated."""
    sums, rows = Counter[str](), None if times is None else np.flatnonzero(times)
    is_touched = np.zeros(len(source.documents), bool)
    for some in source.in_blocks(rows):
        spans, entries = source.spans_of(some)
        copies = np.ones(len(some), np.int64) if times is None else times[some].astype(np.int64)
        found, weights = source.count(spans, entries), copies.repeat(entries["spans"])
        sums.update({name: int(found[name].sum()) for name in ("served", "truncated", "quoting") if name in found})
        sums["positions"] += int(found["positions"] @ weights)
        sums["repeated"] += int(spans["context"] @ weights + found["served"] @ (weights - 1))
        sums["lengths"] += int(source.lengths(some) @ copies)
        sums["scored"] += 0 if source.row_kind.has_target_text else int(source.scored(spans, entries) @ weights)
        is_touched[spans["document"]] = True
    if rows is not None and sums["repeated"] and not getattr(source.options, "overlap", 0):
        # A token that a row has borrowed is served by that row, unless its own row is among these too.
        lent = not_served_by(lent_tokens(source, rows), source, rows)
        table = source.documents.table.take(source.documents.at(lent))
        sums["served"] += int((((at := lent - table["start"] - table["head"]) >= 0) & (at < table["size"])).sum())
        sums["repeated"] -= len(lent)
    return {**sums, "documents": int(is_touched.sum()), "added": sums["positions"] - sums["served"] - sums["repeated"]}


def _summed(counts: list[dict[str, int]]) -> Counter:
    total: Counter = Counter()
    for each in counts:
        total.update(each)
    return total


def _by_file(table: Table) -> list[FileCounts]:
    """Count the documents and tokens that the filters leave of each file, for each source."""
    if isinstance(table, MixTable):
        return [counts for at in table.used for counts in _by_file(base_of(table.parts[at]))]
    found = []
    for source in table.sources:
        documents = source.documents
        sums = np.zeros((2, len(documents.index.whole.origins)), np.int64)
        for spans in source.spans():
            own = documents.table.take(spans["document"])
            unwrapped = own["other"] * ((spans["start"] == 0) & (documents.entries == 1))
            np.add.at(sums[0], own["origin"], (np.diff(spans["document"], prepend=-1) > 0).astype(np.int64))
            np.add.at(sums[1], own["origin"], documents.own_tokens(spans) + unwrapped)
        counts: FileCounts = {}
        for origin, (count, tokens) in enumerate(sums.T.tolist()):
            total = counts.setdefault(documents.file_of(origin), [0, 0])
            total[:] = total[0] + count, total[1] + tokens
        found.append(counts)
    return found
