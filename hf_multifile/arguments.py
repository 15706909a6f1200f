"""Declares the dataset options as flags for `HfArgumentParser`, and builds the datasets that they describe."""

import dataclasses
import inspect
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from hf_multifile.checks import require
from hf_multifile.config import DataConfig, naming, read_config
from hf_multifile.data.datasets import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset
from hf_multifile.data.leaks import refuse_shared_files
from hf_multifile.data.mix import mix
from hf_multifile.data.models import positions_of_config
from hf_multifile.data.rows import Rows, table_of, with_table
from hf_multifile.data.selection import FirstRows, with_tails
from hf_multifile.data.splits import without_held_out
from hf_multifile.data.stream import RowStream
from hf_multifile.errors import printable
from hf_multifile.options import (
    CacheOptions,
    ChatFlags,
    ChatOptions,
    CollatorFlags,
    FileOptions,
    Options,
    PairOptions,
    ReadOptions,
    RowOptions,
    SplitBy,
    WithFlag,
    changed,
    dropping_nothing,
    option,
    options_from,
    strict_init,
)
from hf_multifile.reading.files import format_and_codec, public
from hf_multifile.reading.glob import DataFiles, list_files
from hf_multifile.reading.own import reader_options
from hf_multifile.tokens.tokenizer import load

logger = logging.getLogger(__name__)
_NO_LIMIT = 10**8  # tokenizers without a maximum say 10**30
Files = WithFlag[DataFiles | None, list[str] | None]
Count = WithFlag[int | float | None, int | None]
_Built = tuple[Any, Any, list[Rows]]  # the training data, the evaluation data, and benchmarks of another kind of row
_FILE_FLAGS = ("train_data_files", "eval_data_files", "train_target_files", "eval_target_files")
_CHAT_KEYS = ("chat_template", "template_kwargs")  # a source in a config file takes these, although they are no flags
_SPLIT_REMEDY = "Change --validation_split_percentage. To divide a plain file, pass --sample_by paragraph or line."
_DATASETS = (MultiFileDataset, MultiFilePairDataset, MultiFileChatDataset)


class _Shared(NamedTuple):
    """Holds what all datasets of one call of `build` have in common."""

    tokenizer: Any
    target_tokenizer: Any
    block_size: int


@dataclass(kw_only=True)
class SourceFlags(Options):
    """Holds the flags that say which data to use, and how much of it."""

    train_data_files: Files = option(
        None, "Train on these globs, paths, folders or URLs.", "--train_data_file", "--train_file", may_hold_secret=True
    )
    train_data_config: WithFlag[str | os.PathLike | None, str | None] = option(
        None, "Train on the sources of this YAML file, which gives their files, options, weights and phases."
    )
    eval_data_files: Files = option(
        None,
        "Evaluate on these globs, paths, folders or URLs.",
        "--eval_data_file",
        "--validation_file",
        may_hold_secret=True,
    )
    train_data_weights: WithFlag[Iterable[float] | None, list[float] | None] = option(
        None, "Mix the training patterns, so that their tokens are in these proportions."
    )
    total_tokens: Count = option(None, "Draw this many tokens into the mix. Default: the most that repeats no row.")
    validation_split_percentage: float | None = option(None, "Without evaluation files, hold out this percentage.")
    validation_split_by: SplitBy | None = option(
        None, "Hold out random rows, or let a hash of each document or first prompt pick its side. Default: by content."
    )
    take_tokens: WithFlag[int | Iterable[int] | None, list[float] | None] = option(
        None, "Train on a random sample of this many tokens. Give one number for all patterns, or one for each."
    )
    take_seed: int = option(0, "Choose the sample of --take_tokens by this seed.")
    max_train_samples: Count = option(None, "Train on only this many rows, from the start.")
    max_eval_samples: Count = option(None, "Evaluate on only this many rows, from the start.")


@dataclass(kw_only=True)
class RowFlags(RowOptions):
    """Holds the flags that say how documents become rows."""

    block_size: int = option(
        -1, "Put at most this many tokens in a row. Default: the model's maximum.", "--max_seq_length", "--max_length"
    )
    line_by_line: bool = option(False, "Make a row of each line. It is short for --chunking truncate.")
    keep_linebreaks: bool = option(True, "Keep the line ends of plain text. If false, each line is a document.")


@dataclass(kw_only=True)
class RecordFlags(PairOptions, ChatFlags):
    """Holds the flags that say how records become pairs or conversations."""

    pairs: bool = option(False, "Read pairs of an input and a target. --columns and target files imply it.")
    train_target_files: Files = option(
        None, "Read the target of each training line from the same line of these.", may_hold_secret=True
    )
    eval_target_files: Files = option(
        None, "Read the target of each evaluation line from the same line of these.", may_hold_secret=True
    )
    chat: bool = option(False, "Read conversations. It takes --columns, --too_long and --chunking pack.")


@dataclass(kw_only=True)
class StreamFlags(Options):
    """Holds the flags for training while the files are tokenized."""

    streaming: bool = option(False, "Start training before tokenizing ends.")
    stream_min_pool_size: int = option(10_000, "Start the stream on a sample of at least this many rows.")


@strict_init
@dataclass(kw_only=True, repr=False)
class DataArguments(SourceFlags, RowFlags, RecordFlags, FileOptions, CacheOptions, CollatorFlags, StreamFlags):
    """Holds every dataset option as a flag, and the data flags of the transformers example scripts."""

    def __post_init__(self) -> None:
        if self.line_by_line and self.chunking == "concat":
            self.chunking = "truncate"
        if self.line_by_line or not self.keep_linebreaks:
            self.sample_by = self.sample_by or "line"
        if self.text_template and "\n" not in self.text_template:  # a shell passes the backslashes on
            self.text_template = self.text_template.replace("\\n", "\n").replace("\\t", "\t")
        super().__post_init__()
        has_targets = self.train_target_files or self.eval_target_files
        self.pairs = bool(self.pairs or has_targets or (self.columns and not self.chat))
        not_with_chat = {
            "--pairs or target files": self.pairs,
            "--mlm": self.mlm,
            "--line_by_line": self.line_by_line,
            f"--chunking {self.chunking}": self.chunking not in ("concat", "pack"),
        }
        for flag, is_given in not_with_chat.items():
            if self.chat and is_given:
                raise ValueError(f"--chat reads whole conversations, so it does not go with {flag}.")
        for name in (*_FILE_FLAGS, "train_data_weights", "total_tokens"):
            if self.train_data_config and getattr(self, name):
                raise ValueError(f"--train_data_config describes a whole mix, so it does not go with --{name}.")
        percent, total = self.validation_split_percentage, self.total_tokens
        require(percent is None or 0 <= percent < 100, "validation_split_percentage", "from 0 to below 100", percent)
        require(self.train_data_weights or not total, "total_tokens", "given with weights", total)
        for name in ("max_train_samples", "max_eval_samples"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, name, "at least 1", getattr(self, name))

    def __repr__(self) -> str:
        """Show every flag, but no login or query of a URL, and nothing of `storage_options`."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
        values |= {name: _public(getattr(self, name)) for name in _FILE_FLAGS}
        values["storage_options"] = self.storage_options and "<hidden>"
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def build(
        self,
        tokenizer: Any,
        *,
        config: Any = None,
        target_tokenizer: Any = None,
        seed: int = 0,
        deduplicate: bool = False,
        decontaminate: bool = False,
        **dataset_options: Any,
    ) -> tuple[Any, Any]:
        """Return the training and the evaluation dataset, with None for one that has no data. Evaluation drops nothing.

        The model's `config` caps the default `block_size`, which is otherwise the tokenizer's maximum. `seed` draws
        the training rows of a mix and orders a stream; it does not change the test split. `deduplicate` removes
        repeated documents, and those of the evaluation files, from the training data before it is split.
        `decontaminate` removes the training text that holds half of an evaluation document.
        `dataset_options`, such as `reader` and `chat_template`, go to every dataset, or with `--train_data_config` to
        the sources that take them.
        """
        tokenizer = load(tokenizer)
        if not (self.train_data_files or self.eval_data_files or self.train_data_config):
            raise ValueError('There are no files. Pass --train_data_files, such as --train_data_files "corpus/*.txt".')
        size = self.block_size
        if size <= 0:
            size = min(tokenizer.model_max_length, positions_of_config(config) or _NO_LIMIT)
            require(size < _NO_LIMIT, "--block_size", "given, since the tokenizer states no maximum", self.block_size)
        make = self._from_config if self.train_data_config else self._from_flags
        train, evaluation, benchmarks = make(
            _Shared(tokenizer, target_tokenizer, size), dataset_options, seed, deduplicate
        )
        if decontaminate and train is not None:
            require(benchmarks or evaluation is not None, "--decontaminate", "given with evaluation data", True)
            train = train.decontaminate(benchmarks + [evaluation] * (evaluation is not None))
        elif benchmarks:
            raise ValueError(
                "A source that is only evaluated has another kind of row than the training data. "
                "To use it as a benchmark, pass --decontaminate."
            )
        if train is not None and evaluation is not None:
            refuse_shared_files(table_of(train), table_of(evaluation))
        train = _first_rows(train, self.max_train_samples)
        evaluation = _first_rows(evaluation, self.max_eval_samples)
        if self.streaming and train is not None:
            train = RowStream(train, self.stream_min_pool_size, seed)
        return train, evaluation

    def collator(self, dataset: Rows | RowStream, **options: Any) -> Any:
        """Return the dataset's collator, set up by these flags. `options`, such as `model`, go to it as they are."""
        if self.mlm and self.pairs:
            raise ValueError("--mlm masks single texts, so it does not go with --pairs. Leave out one of them.")
        if self.mlm:
            options = {"mlm_probability": self.mlm_probability, "whole_word_mask": self.whole_word_mask, **options}
        if self.pad_to_max_length:  # otherwise the dataset's default holds, which for a stream is True
            options.setdefault("pad_to_max_length", True)
        return dataset.collator(**options)

    def _from_flags(self, shared: _Shared, options: dict[str, Any], seed: int, deduplicate: bool) -> _Built:
        for name, when in self._unused().items():
            logger.warning(f"--{name} will have no effect {when}.")
        sources, evaluation = self._datasets(shared, options)

        def mixed(seed: int) -> Rows:
            rows = sources[0]
            if len(sources) > 1 or self.train_data_weights:
                rows = mix(sources, self.train_data_weights or None, total_tokens=self.total_tokens, seed=seed)
            return rows.deduplicate(evaluation) if deduplicate else rows

        if evaluation is None and self.validation_split_percentage:
            return self._split(mixed(seed))[0], self._split(mixed(0))[1], []  # every seed evaluates on the same rows
        return mixed(seed) if sources else None, evaluation, []

    def _from_config(self, shared: _Shared, options: dict[str, Any], seed: int, deduplicate: bool) -> _Built:
        config = config_of(self)
        if len(config.phases) > 1:
            require(not self.max_train_samples, "--max_train_samples", "left out with phases", self.max_train_samples)
        sources, train, held_out = {}, dict[str, Rows](), dict[str, Any]()
        for name, keys in config.sources.items():
            with naming(f"{config.file}, source {name}"):
                sources[name] = source = self._as_source(keys, is_plain_text=False)
                if (
                    (self.filters or self.text_template)
                    and not (options | keys).get("reader")
                    and source._is_plain_text()
                ):
                    sources[name] = source = self._as_source(keys, is_plain_text=True)
                datasets, held_out[name] = source._datasets(shared, source._own_options(options, keys))
                require(len(datasets) <= 1, "take_tokens", "one number", source.take_tokens)
            if datasets:
                train[name] = datasets[0]
        self._warn_of_unused_in(config, sources)
        if deduplicate:
            kinds = {type(rows) for name, rows in train.items() if config.has_weight(name)}
            against = [rows for rows in held_out.values() if type(rows) in kinds]
            train = config.mix(train, seed).deduplicate(against).sources
        if to_split := [name for name in train if held_out[name] is None and self.validation_split_percentage]:
            sides = self._split(mix({name: train[name] for name in to_split}))
            held_out |= sides[1].sources
            if self.validation_split_by is None and (others := [name for name in train if name not in to_split]):
                tables = without_held_out([table_of(train[name]) for name in others], table_of(sides[1]))
                train |= {name: with_table(train[name], table) for name, table in zip(others, tables, strict=True)}
            train |= sides[0].sources
        evaluated = {name: rows for name, rows in held_out.items() if rows is not None}
        kind = table_of(next(iter(train.values()))).kind
        others = [name for name, rows in evaluated.items() if name not in train and table_of(rows).kind != kind]
        benchmarks = list(map(evaluated.pop, others))  # the model could not be evaluated on these
        with naming(config.file):
            evaluation = mix(evaluated) if evaluated else None
        return config.mix(train, seed), evaluation, benchmarks

    def _as_source(self, keys: dict[str, Any], is_plain_text: bool) -> "DataArguments":
        """Return the flags for one source of the config file: its own keys, and those of these flags that suit it."""
        chat = keys.get("chat", self.chat and not keys.get("pairs"))
        implies_pairs = any(map(keys.get, ("columns", "train_target_files", "eval_target_files")))
        pairs = not chat and (keys.get("pairs", self.pairs) or implies_pairs)
        for name in keys.keys() & _CHAT_KEYS:
            require(chat, "chat", f"true beside {name}", chat)
        unsuited = {
            "train_data_config": True,
            "sample_by keep_linebreaks line_by_line text_column text_template take_tokens": chat or pairs,
            "filters text_template": is_plain_text,
            "columns": not (chat or pairs),
            "chunking": chat and self.chunking != "pack",
            "text_column text_template": keys.keys() & {"text_column", "text_template"},
            "overlap": keys.get("chunking") in ("truncate", "pack") or keys.get("line_by_line"),
            "line_by_line": "chunking" in keys,
            "chunking sample_by": self.line_by_line and keys.get("line_by_line") is False,
            "sample_by": keys.get("line_by_line") or keys.get("keep_linebreaks") not in (None, self.keep_linebreaks),
        }
        left_out = {name for names, applies in unsuited.items() if applies for name in names.split()}
        flags = {name: value for name, value in vars(self).items() if name not in left_out}
        return options_from(DataArguments, flags | {"chat": chat, "pairs": pairs} | keys)

    def _is_plain_text(self) -> bool:
        """Tell whether all files are plain text, which has no columns."""
        options = options_from(ReadOptions, vars(self) | {"reader": None, "reader_version": None})
        files = list_files(self.train_data_files or self.eval_data_files, None, options).files
        return all((self.file_format or format_and_codec(file.name)[0]) in ("text", None) for file in files)

    def _own_options(self, options: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        """Return a source's options that are no flags: its `keys`, and the `options` of `build` that it takes."""
        taken = {kind: inspect.signature(kind).parameters.keys() for kind in _DATASETS}
        of_others = set().union(*taken.values()) - taken[self._dataset_class()]
        if self.chat or self.pairs:
            of_others |= {"text_column", "text_template", "sample_by"}
        if self.chat and options.get("chunking") != "pack":
            of_others |= {"chunking"}
        own = {name: value for name, value in options.items() if name not in of_others and name not in keys}
        own |= reader_options(keys["reader"]) if keys.get("reader") else {}
        return own | {name: keys[name] for name in _CHAT_KEYS if name in keys}

    def _warn_of_unused_in(self, config: DataConfig, sources: dict[str, "DataArguments"]) -> None:
        """Warn of each key that has no effect on its source, and of each flag that has none on any."""
        idle = changed(options_from(DataArguments, vars(self))).keys() - {"train_data_config"}
        for name, source in sources.items():
            place, unused = printable(f"{config.file}, source {name}"), source._unused()
            for key in sorted(config.sources[name].keys() & unused):
                logger.warning(f"{place}: {key} will have no effect {unused[key]}.")
            idle = {flag for flag in idle if flag in unused or getattr(source, flag) != getattr(self, flag)}
        for flag in sorted(idle):
            logger.warning(f"--{flag} will have no effect, since no source of {printable(config.file)} takes it.")

    def _dataset_class(self) -> Any:
        return MultiFileChatDataset if self.chat else MultiFilePairDataset if self.pairs else MultiFileDataset

    def _datasets(self, shared: _Shared, dataset_options: dict[str, Any]) -> tuple[list[Rows], Rows | None]:
        """Return a dataset for each training source, and one of the evaluation files if there are any."""

        def dataset(files: Any, targets: Any, take_tokens: int | None = None, is_evaluated: bool = False) -> Rows:
            group = ChatOptions if self.chat else PairOptions if self.pairs else RowOptions
            options = FileOptions.within(vars(self)) | CacheOptions.within(vars(self)) | group.within(vars(self))
            options |= dataset_options
            if is_evaluated:
                options |= dropping_nothing(options)
            if self.chat and options["chunking"] == "concat":  # the flag's default
                options["chunking"] = None
            if self.pairs:
                options |= {"target_files": targets, "target_tokenizer": shared.target_tokenizer}
            if take_tokens:
                options |= {"take_tokens": take_tokens, "take_seed": self.take_seed}
            return self._dataset_class()(files, shared.tokenizer, shared.block_size, **options)

        sources = [dataset(*source) for source in self._training_sources()] if self.train_data_files else []
        if not self.eval_data_files:
            for source in sources if self.validation_split_percentage else ():
                table_of(source).sources[0].split_remedy = _SPLIT_REMEDY
            return sources, None
        return sources, dataset(self.eval_data_files, self.eval_target_files, is_evaluated=True)

    def _split(self, rows: Rows) -> tuple[Any, Any]:
        assert self.validation_split_percentage
        splits = rows.train_test_split(self.validation_split_percentage / 100, by=self.validation_split_by)
        return splits["train"], with_table(rows, with_tails(table_of(splits["test"])))

    def _training_sources(self) -> list[tuple[Any, Any, int | None]]:
        """Return each source's files, target files and `take_tokens`. Weights or budgets make each pattern a source."""
        budgets: list[Any] = _as_list(self.take_tokens or [])
        require(not budgets or not (self.pairs or self.chat), "--take_tokens", "left out for pairs and chat", budgets)
        require(all(each >= 1 for each in budgets), "--take_tokens", "at least 1", budgets)
        if not self.train_data_weights and len(budgets) <= 1:
            return [(self.train_data_files, self.train_target_files, next(iter(budgets), None))]
        patterns = _as_list(self.train_data_files)
        weights = list(self.train_data_weights or [])
        rule = f"one for each of the {len(patterns)} patterns (quote a glob, or the shell expands it)"
        require(len(weights) in (0, len(patterns)), "--train_data_weights", rule, weights)
        require(len(budgets) in (0, 1, len(patterns)), "--take_tokens", f"one number, or {rule}", budgets)
        targets = _as_list(self.train_target_files or []) or [None] * len(patterns)
        require(len(targets) == len(patterns), "--train_target_files", rule, len(targets))
        if len(budgets) == 1:
            budgets = [max(math.ceil(budgets[0] * weight / (sum(weights) or 1)), 1) for weight in weights]
        return list(zip(patterns, targets, budgets or [None] * len(patterns), strict=True))

    def _unused(self) -> dict[str, str]:
        """Return each flag that is given and has no effect, with the reason, such as "with --pairs"."""
        unused = {
            "with --pairs": (self.pairs, "chunking overlap drop_remainder mlm add_eos line_by_line"),
            "without --pairs": (not self.pairs, "source_prefix" if self.chat else "source_prefix too_long"),
            "with --chat": (self.chat, "overlap drop_remainder add_eos min_tokens"),
            "without --take_tokens": (not self.take_tokens, "take_seed"),
            "without --validation_split_percentage": (not self.validation_split_percentage, "validation_split_by"),
            "without --chat": (not self.chat, "train_on ignore_parts"),
            "with --mlm": (self.mlm, "add_eos"),
            "without --mlm": (not self.mlm, "mlm_probability whole_word_mask"),
            "without --streaming": (not self.streaming, "stream_min_pool_size"),
            f"with --chunking {self.chunking}": (self.chunking != "concat", "drop_remainder"),
            "with --eval_data_files": (self.eval_data_files, "validation_split_percentage"),
            "without --eval_data_files": (not self.eval_data_files, "eval_target_files"),
        }
        given = {name for name, value in changed(self).items() if value is not None}
        reasons = {name: when for when, (applies, names) in unused.items() if applies for name in names.split()}
        return {name: when for name, when in reasons.items() if name in given}


def config_of(data: DataArguments) -> DataConfig:
    """Read the file of `--train_data_config`."""
    assert data.train_data_config
    types = get_type_hints(ChatOptions, include_extras=True) | get_type_hints(DataArguments, include_extras=True)
    types["reader"] = str | None
    names = {*_FILE_FLAGS, "take_tokens", "take_seed", "reader", *_CHAT_KEYS}
    names |= {name for group in (FileOptions, RowFlags, RecordFlags) for name in group.within(types)}
    names -= {"block_size", "mlm"}  # all rows share a collator
    run_flags = types.keys() - names - {"train_data_config", "train_data_weights"}
    return read_config(data.train_data_config, {name: types[name] for name in names}, run_flags)


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _public(patterns: Any) -> Any:
    if isinstance(patterns, list):
        return list(map(_public, patterns))
    return public(patterns) if isinstance(patterns, str) else patterns


def _first_rows(dataset: Rows | None, count: float | None) -> Any:
    return dataset if dataset is None or count is None else with_table(dataset, FirstRows(table_of(dataset), count))
