"""Declares every dataset option, with its default and meaning, for the datasets, the flags and the builder."""

import codecs
import contextlib
import dataclasses
import inspect
import json
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from hf_multifile.checks import checked, require, strict
from hf_multifile.filters import parse_filters, parse_template

if TYPE_CHECKING:
    from typing import Annotated as WithFlag
else:

    class WithFlag:
        """Gives an option two types, as `WithFlag[in Python, as a flag]`. `HfArgumentParser` sees the second."""

        def __class_getitem__(cls, types):
            return Annotated[types[1], types[0]]


T = TypeVar("T", bound="Options")
C = TypeVar("C", bound=type)

Patterns = str | os.PathLike | Iterable[str | os.PathLike]
Exclude = str | Iterable[str]
Columns = str | Iterable[str | int]
Parts = str | Iterable[str]
Reader = Callable[..., Iterable[Any]]
SampleBy = Literal["document", "paragraph", "line"]
FormatName = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
ChunkingName = Literal["concat", "split", "truncate", "pack"]
OnBad = Literal["error", "skip"]
TooLong = Literal["drop", "truncate", "error"]
SplitBy = Literal["row", "document", "prompt"]
TrainOn = Literal["assistant", "last", "all"]


def option(default: Any, text: str, *aliases: str, may_hold_secret: bool = False, **argparse_options: Any) -> Any:
    """Return a dataclass field that `HfArgumentParser` turns into a flag. No generated `repr` shows a secret one."""
    metadata = {"help": text, "aliases": list(aliases), **argparse_options}
    return dataclasses.field(default=default, repr=not may_hold_secret, metadata=metadata)


def describes(*groups: type["Options"]) -> Callable[[Any], Any]:
    """Return a decorator that appends these options to the `Args` section at the end of a docstring."""

    def decorate(documented: Any) -> Any:
        texts = [f"{field.name}: {field.metadata['help']}" for group in groups for field in dataclasses.fields(group)]
        lines = [textwrap.fill(text, 110, initial_indent=" " * 4, subsequent_indent=" " * 8) for text in texts]
        documented.__doc__ = "\n".join([inspect.cleandoc(documented.__doc__ or ""), *lines])
        return documented

    return decorate


def strict_init(kind: C) -> C:
    """Make the constructor that `dataclass` wrote check its arguments, as `strict` does."""
    kind.__init__ = strict(kind.__init__)  # type: ignore[misc]
    return kind


@dataclass(kw_only=True)
class Options:
    """Holds a group of options, and checks their types. It does not check the fields that a user's subclass adds."""

    def __post_init__(self) -> None:
        declared = {name: kind for kind in reversed(type(self).__mro__) for name in inspect.get_annotations(kind)}
        for name, kind in declared.items():
            if kind.__module__.startswith("hf_multifile."):
                setattr(self, name, checked(name, getattr(self, name), inspect.get_annotations(kind)[name]))

    @classmethod
    def within(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `values` that are options of this class."""
        return {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}


def options_from(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """Build a group of options from a function's arguments, ignoring those that are not in the group."""
    return kind(**kind.within(arguments))


def changed(options: Options) -> dict[str, Any]:
    """Return the options that differ from their defaults, by name."""
    values = {field.name: (getattr(options, field.name), field.default) for field in dataclasses.fields(options)}
    return {name: value for name, (value, default) in values.items() if value != default}


def dropping_nothing(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes to these options of a dataset under which it drops nothing, as evaluation needs."""
    changes = {name: value for name, value in (("min_tokens", 1), ("drop_remainder", False)) if name in options}
    changes_if = {("chunking", "truncate"): "split", ("too_long", "drop"): "truncate"}
    return changes | {name: new for (name, old), new in changes_if.items() if options.get(name) == old}


@dataclass(kw_only=True)
class FileOptions(Options):
    """Holds the options that say how files are read."""

    sample_by: SampleBy | None = option(
        None, "Choose what a document is in plain text. Default: the file for concat and pack, else a line."
    )
    text_column: str = option(
        "text", "Read the text, or a list of its ids, from this column. Dots reach into nested fields."
    )
    delimiter: str | None = option(None, "Separate columns by this. Default: a tab, or what a CSV header uses.")
    file_format: FormatName | None = option(None, "Read all files in this format, whatever their extensions.")
    encoding: str = option("utf-8", "Decode text files with this encoding.")
    field: str | None = option(None, "Take a JSON file's list of records from under this key.")
    exclude: WithFlag[Exclude | None, list[str] | None] = option(
        None, "Leave out the files and folders that match. A pattern without a slash matches any part of a path."
    )
    filters: WithFlag[Any, list[str] | None] = option(
        None, 'Keep the records that pass, as in [("score", ">=", 3)]. As a flag, write "score>=3" "meta.lang==en".'
    )
    text_template: str | None = option(None, 'Make a document of several columns, as in "{title}: {body}".')
    on_bad_record: OnBad = option("error", "Stop at a bad record, or count it and go on.")
    on_bad_file: OnBad = option("error", "Stop at a bad file, or list it in the report and take none of its records.")
    storage_options: WithFlag[Mapping | str | None, str | None] = option(
        None,
        "Pass these options to fsspec, which reads remote files. As a flag, write them as JSON.",
        may_hold_secret=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exclude is not None:
            self.exclude = [self.exclude] if isinstance(self.exclude, str) else list(self.exclude)
            require(all(each.strip("/.") for each in self.exclude), "exclude", "patterns of names", self.exclude)
        is_empty = self.filters is None or (isinstance(self.filters, list | tuple) and not self.filters)
        self.filters = None if is_empty else parse_filters(self.filters)
        if self.text_template is not None:
            parse_template(self.text_template)
            require(self.text_column == "text", "text_column", "left out with text_template", self.text_column)
        require(self.delimiter != "", "delimiter", "at least one character", self.delimiter)
        try:
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
        except LookupError:
            require(False, "encoding", 'a Python codec, such as "utf-16" or "cp1252"', self.encoding)
        if self.delimiter == "\\t":  # what a shell passes for '\t'
            self.delimiter = "\t"
        self.storage_options = as_dict("storage_options", self.storage_options)


@dataclass(kw_only=True)
class ReadOptions(FileOptions):
    """Adds the options for a reader of the user's own, which no flag can carry."""

    reader: Reader | None = option(
        None, "Read a format of your own: reader(file, name) yields a binary file's records."
    )
    reader_version: Any = option(
        None, "Change this value whenever the reader's results do for a cause outside its own module."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reader is not None:
            rule = "given with reader=, and changed whenever the reader does"
            require(self.reader_version is not None, "reader_version", rule, None)

    @property
    def any_extension(self) -> bool:
        """Tell whether files are read even if their extension names no known format."""
        return bool(self.reader or self.file_format)


@dataclass(kw_only=True)
class CacheOptions(Options):
    """Holds the options that say where tokens are kept, and how many cores tokenize."""

    token_cache_dir: WithFlag[str | os.PathLike | None, str | None] = option(
        None,
        "Keep the tokens in this folder. Default: $HF_MULTIFILE_CACHE, or else under the Hugging Face assets cache.",
    )
    overwrite_cache: bool = option(False, "Tokenize again although the cache has the tokens.")
    num_proc: int | None = option(
        None,
        "Tokenize on at most this many threads or processes at once. Default: this rank's part of the cores that "
        "the affinity mask and a container's CPU quota allow.",
        "--preprocessing_num_workers",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.num_proc is None or self.num_proc >= 1, "num_proc", "at least 1", self.num_proc)


@dataclass(kw_only=True)
class LengthOptions(Options):
    """Holds the option that text and pairs share."""

    min_tokens: WithFlag[int | float, int] = option(
        1, "Leave out a document, or a pair with a text, shorter than this."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_tokens >= 0, "min_tokens", "at least 0", self.min_tokens)


@dataclass(kw_only=True)
class RowOptions(LengthOptions):
    """Holds the options that say how documents become rows."""

    chunking: ChunkingName = option("concat", "Choose how documents are cut or joined into rows.")
    overlap: int = option(0, "Repeat this many tokens of the previous row as unscored context (concat, split).")
    drop_remainder: bool = option(True, "Leave out the corpus's last partial row (concat).")
    mlm: bool = option(False, "Make rows for masked language modeling, each wrapped in CLS and SEP.")
    add_eos: bool = option(True, "End each document in one EOS (causal rows).")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.overlap >= 0, "overlap", "at least 0", self.overlap)
        if self.chunking in ("truncate", "pack"):
            require(self.overlap == 0, "overlap", f'0 with chunking="{self.chunking}"', self.overlap)
        if self.mlm:
            require(self.chunking != "pack", "chunking", "concat, split or truncate with mlm", self.chunking)


@dataclass(kw_only=True)
class PairOptions(LengthOptions):
    """Holds the options that say how records become pairs of an input and a target."""

    columns: WithFlag[Columns | None, list[str] | None] = option(
        None, "Read the input and the target, or the input alone, from these columns. Give names or positions from 0."
    )
    source_prefix: WithFlag[str | None, str] = option("", "Put this text, such as T5's task, before every input.")
    too_long: TooLong = option(
        "error", "Refuse a pair or a conversation over the length limit, drop it, or truncate it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.columns = _column_list(self.columns)


@dataclass(kw_only=True)
class ChatFlags(Options):
    """Holds the options that only conversations have and that are also flags."""

    train_on: TrainOn = option("assistant", "Score every answer, the last one, or all tokens.")
    ignore_parts: WithFlag[Parts | None, list[str] | None] = option(
        None,
        'Train on a conversation although it loses these: "system", "tools" or "reasoning" where the template does '
        "not print them, or keys such as images. Without this it is a bad record.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ignore_parts, str):
            self.ignore_parts = [self.ignore_parts]


@dataclass(kw_only=True)
class ChatOptions(ChatFlags):
    """Holds the options that say how records become rows of conversations."""

    chunking: Literal["pack"] | None = option(None, 'A row is one conversation, or with "pack" as many as fit.')
    too_long: TooLong = option("error", "Refuse a conversation over max_length, drop it, or keep its start.")
    columns: Columns | None = option(None, "Read a user turn and an answer from two columns, or messages from one.")
    chat_template: str | os.PathLike | None = option(
        None, "Use this template: its text, its file, or its name among the tokenizer's. Default: the tokenizer's own."
    )
    template_kwargs: Mapping | str | None = option(
        None, 'Give the template these variables, as a dict or as JSON, such as {"enable_thinking": false}.'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.columns = _column_list(self.columns)
        self.template_kwargs = as_dict("template_kwargs", self.template_kwargs)


def as_dict(name: str, given: Mapping | str | None) -> Mapping | None:
    """Parse an option that may be JSON text. The error leaves out the text, which may hold a password."""
    if not isinstance(given, str):
        return given
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(parsed := json.loads(given), dict | None):
            return parsed
    raise ValueError(f'{name} must be a dict or a JSON object, such as {{"name": true}}.')


def _column_list(given: Columns | None) -> list[Any] | None:
    if given is None:
        return None
    columns = [given] if isinstance(given, str) else list(given)
    require(len(columns) in (1, 2), "columns", "one or two names", columns)
    is_negative = any(isinstance(column, int) and column < 0 for column in columns)
    require(not is_negative, "columns", "names, or positions from 0", columns)
    return columns


@dataclass(kw_only=True)
class CollatorFlags(Options):
    """Holds the collator's options that are also flags."""

    pad_to_max_length: bool = option(False, "Pad every batch to the longest row that the dataset allows.")
    mlm_probability: float = option(0.15, "Mask this fraction of the tokens (mlm).")
    whole_word_mask: bool = option(False, "Mask all tokens of a word together, where words end at spaces (mlm).")


@dataclass(kw_only=True)
class CollatorOptions(CollatorFlags):
    """Holds the options that say how rows are padded and masked in a batch."""

    model: Any = option(
        None,
        "Suit the batches to this model. Pairs get the decoder_input_ids that label smoothing needs. Packed rows are "
        "refused if attention would cross documents, and are flattened for flash attention.",
    )
    pad_to_multiple_of: int | None = option(None, "Pad every batch to a multiple of this.")
    seed: int | None = option(None, "Make masks depend on the row alone, not on torch's random state (mlm).")
    flatten: bool = option(False, "Join a batch into one long row, as flash attention needs (pack).")
