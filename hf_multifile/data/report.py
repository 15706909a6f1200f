"""Reports what became of every token."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from hf_multifile.errors import encodable, printable

FileCounts = dict[str, list[int]]  # documents and tokens, by file


@dataclass
class Report:
    """Holds the counts of a dataset's files, documents, rows and tokens. It prints as a table.

    `tokens == tokens_served + tokens_dropped`, and the rows hold `tokens_served + tokens_added + tokens_repeated`.
    """

    files: int
    files_tokenized: int  # by this object: 0 from a warm cache
    documents: int
    rows: int
    tokens_served: int
    tokens_added: int  # special tokens
    tokens_repeated: int  # overlap, and a mix's later passes
    dropped: dict[str, int]  # tokens, by reason
    skipped: dict[str, int]  # records, by reason
    engine: str
    files_left_out: list[str]
    passes: list[float] = field(default_factory=list)  # over each source of a mix
    files_skipped: dict[str, str] = field(default_factory=dict)  # each one's name, and the cause
    tokens_scored: int | None = None  # in rows of conversations, or of a mix that holds some
    conversations_quoting_control_tokens: int = 0  # those that open or end a turn stay text, and others do not
    records_filtered: int = 0
    sources: dict[str, dict[str, float]] = field(default_factory=dict)  # "tokens", "share", "passes", "tokens_scored"
    records_skipped: int = field(init=False)
    tokens_dropped: int = field(init=False)
    tokens: int = field(init=False)  # the documents' own

    def __post_init__(self) -> None:
        self.dropped = {reason: int(count) for reason, count in self.dropped.items() if count}
        self.skipped = {reason: int(count) for reason, count in self.skipped.items() if count}
        self.records_skipped, self.tokens_dropped = sum(self.skipped.values()), sum(self.dropped.values())
        self.tokens = self.tokens_served + self.tokens_dropped
        self.count_files: Callable[[], list[FileCounts]] = list

    @property
    def by_file(self) -> pa.Table:
        """Count the `documents` and `tokens` of each `file`, before they are made into rows. This runs on demand."""
        rows = [
            {"file": encodable(name), "documents": documents, "tokens": tokens}
            for corpus in self.count_files()
            for name, (documents, tokens) in corpus.items()
        ]
        schema = pa.schema({"file": pa.string(), "documents": pa.int64(), "tokens": pa.int64()})
        return pa.Table.from_pylist(rows, schema)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        rows: list[tuple[str, Any]] = [("files", self.files), ("  tokenized now", self.files_tokenized)]
        if self.files_left_out:
            rows.append(("  left out", len(self.files_left_out)))
            rows += [(f"    {name!r}", "") for name in self.files_left_out[:5]]
        if self.files_skipped:
            rows.append(("  skipped", len(self.files_skipped)))
            rows += [(f"    {name!r}: {printable(cause)}", "") for name, cause in list(self.files_skipped.items())[:5]]
        rows += [
            ("documents", self.documents),
            ("records filtered out", self.records_filtered or None),
            ("records skipped", self.records_skipped),
            *((f"  {reason}", count) for reason, count in self.skipped.items()),
            ("rows", self.rows),
            ("tokens", self.tokens),
            ("  served", self.tokens_served),
            ("  dropped", self.tokens_dropped),
            *((f"    {reason}", count) for reason, count in self.dropped.items()),
            ("tokens scored", self.tokens_scored),
            ("quoting control tokens", self.conversations_quoting_control_tokens or None),
            ("special tokens added", self.tokens_added),
            ("tokens repeated", self.tokens_repeated),
        ]
        for name, source in self.sources.items():
            rows.append((f"tokens of source {printable(name)}", source["tokens"]))
            rows += [("  share", f"{source['share']:.1%}"), ("  passes", f"{source['passes']:.3g}")]
            rows.append(("  scored", source.get("tokens_scored")))
        rows.append(("engine", self.engine))
        cells = ((label, cell if isinstance(cell, str) else f"{cell:,}") for label, cell in rows if cell is not None)
        return "\n".join(f"{label} {text.rjust(47 - len(label))}".rstrip() for label, text in cells)
