"""Every dataset option, declared once. The datasets, the flags and the builder all take them from here."""

import codecs
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

T = TypeVar("T", bound="Options")


def option(default: Any, text: str, *aliases: str, **argparse_options: Any) -> Any:
    """A dataclass field that `HfArgumentParser` turns into a flag."""
    return dataclasses.field(default=default, metadata={"help": text, "aliases": list(aliases), **argparse_options})


def require(holds: Any, name: str, rule: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{name} must be {rule}, but is {value!r}.")


@dataclass(kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            for kind in (field.type, *get_args(field.type)):
                value = getattr(self, field.name)
                if get_origin(kind) is Literal and value != field.default:
                    require(value in get_args(kind), field.name, f"one of {get_args(kind)}", value)

    @classmethod
    def within(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that this class declares."""
        return {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}

    @classmethod
    def take(cls: type[T], values: dict[str, Any]) -> T:
        """Build from keyword arguments, removing those that this class declares."""
        return cls(**{name: values.pop(name) for name in cls.within(values)})


@dataclass(kw_only=True)
class FileOptions(Options):
    """How files are read and where their tokens are kept."""

    sample_by: Literal["document", "paragraph", "line"] | None = option(
        None, "What a document is in plain text. Default: document for concat and pack, line for split and truncate."
    )
    text_column: str = option("text", "The column that holds the text; dots reach into nested fields.")
    delimiter: str | None = option(None, "The column separator. Default: a tab; in CSV, the one the header uses.")
    file_format: Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] | None = option(
        None, "The format of every file. Default: by extension."
    )
    encoding: str = option("utf-8", "The encoding of text files.")
    on_bad_record: Literal["error", "skip"] = option("error", "Stop at a bad record, or count it and go on.")
    storage_options: dict | str | None = option(None, "fsspec options for remote files; JSON as a flag.")
    token_cache_dir: str | None = option(
        None, "The token cache. Default: $HF_MULTIFILE_CACHE, else under the Hugging Face assets cache."
    )
    overwrite_cache: bool = option(False, "Tokenize again although the cache has the tokens.")
    num_proc: int | None = option(None, "Workers that tokenize. Default: every core.", "--preprocessing_num_workers")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.num_proc is None or self.num_proc >= 1, "num_proc", "at least 1", self.num_proc)
        require(self.delimiter != "", "delimiter", "at least one character", self.delimiter)
        try:
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
        except LookupError:
            require(False, "encoding", 'a Python codec, such as "utf-16" or "cp1252"', self.encoding)
        if self.delimiter == "\\t":  # what a shell passes for '\t'
            self.delimiter = "\t"
        if isinstance(self.storage_options, str):
            self.storage_options = json.loads(self.storage_options)


@dataclass(kw_only=True)
class LengthOptions(Options):
    min_tokens: int = option(1, "Leave out documents, and pairs with a side, of fewer tokens.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_tokens >= 0, "min_tokens", "at least 0", self.min_tokens)


@dataclass(kw_only=True)
class RowOptions(LengthOptions):
    """How documents become rows. None of these tokenizes again."""

    chunking: Literal["concat", "split", "truncate", "pack"] = option("concat", "How documents become rows.")
    overlap: int = option(0, "Tokens of the row before that a row repeats as unscored context (concat, split).")
    drop_remainder: bool = option(True, "Leave out the corpus's last partial row (concat).")
    mlm: bool = option(False, "Rows for masked language modeling: every row is wrapped in CLS and SEP.")
    add_eos: bool = option(True, "End each document in one EOS (causal).")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.overlap >= 0, "overlap", "at least 0", self.overlap)
        if self.chunking in ("truncate", "pack"):
            require(self.overlap == 0, "overlap", f'0 with chunking="{self.chunking}"', self.overlap)
        if self.mlm:
            require(self.chunking != "pack", "chunking", "concat, split or truncate with mlm", self.chunking)


@dataclass(kw_only=True)
class PairOptions(LengthOptions):
    """How records become source and target pairs."""

    columns: list[str] | None = option(None, "The source and target columns, or the source column alone.")
    source_prefix: str = option("", "Text put before every source, such as T5's task.")
    too_long: Literal["drop", "truncate", "error"] = option("drop", "What happens to a pair over the length limit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            self.columns = [self.columns] if isinstance(self.columns, str) else list(self.columns)
            require(len(self.columns) in (1, 2), "columns", "one or two names", self.columns)
