"""Reads the flags and the run's file for `train`, `inspect` and `prepare`, and builds the datasets that they describe.

Every flag is also a key of the file. Names, types and help come from the dataclasses.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from transformers import AutoConfig, HfArgumentParser
from transformers.hf_argparser import string_to_bool

from hf_multifile.arguments import DataArguments, RecordFlags, RowFlags, SourceFlags, StreamFlags, config_of
from hf_multifile.chat.turns import TAG
from hf_multifile.checks import require, suggestion
from hf_multifile.cli import COMMANDS
from hf_multifile.config import RunFile, Written, naming
from hf_multifile.errors import printable
from hf_multifile.options import CacheOptions, CollatorFlags, FileOptions, as_dict, option
from hf_multifile.reading.own import reader_options
from hf_multifile.tokens.tokenizer import load
from hf_multifile.training.batching import Batching
from hf_multifile.training.saving import ends_without_id

_DICT_FLAG = re.compile(r".*_(kwargs|options|config|overrides|args)|deepspeed")
_KEYWORD = re.compile(r'(?<![\w.-])(?<!\w\()(\w+)=("[^"]*"|\([^()]*\)|True|False|\d+(?:[,.]\d+)*|\.\.\.)?')
_FLAG = re.compile(r"(?<![\w-])--(\w+)")
_PYTHON_REMEDY = re.compile(r"use MultiFile\w+ \((--\w+)[^()]*\)")  # which names its flag in brackets


@dataclass(kw_only=True)
class TokenFlags:
    """Holds the flags that decide the datasets, and that `DataArguments` leaves to a script."""

    model_name_or_path: str | None = option(None, "Train this model: a name on the Hub, or a folder.")
    tokenizer: str | None = option(None, "Use this tokenizer. Default: the model's.", "--tokenizer_name")
    target_tokenizer: str | None = option(None, "Tokenize the targets of pairs with this tokenizer.")
    config_overrides: str = option("{}", 'Change the model\'s config, as in {"n_layer": 2}.')
    max_target_length: int | None = option(None, "Limit the targets of pairs to this length. Default: --max_length.")
    chat_template: str | None = option(None, "With --chat, use this template or file. Default: the tokenizer's.")
    template_kwargs: str | None = option(None, "With --chat, give the template these variables, as JSON.")
    reader: str | None = option(None, "Read the files with this function: package.module:name, or file.py:name.")
    deduplicate: bool = option(False, "Train on each document once, and on none that is evaluated.")
    decontaminate: bool = option(False, "Leave out the training text that holds half of an evaluation document.")


@dataclass(kw_only=True)
class TrainFlags:
    """Holds the flags of `train` that are neither about the data nor the Trainer's."""

    from_scratch: bool = option(False, "Start from random weights, and take only the model's config.")
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = option(
        None, "Load the weights as this type. Default: float32, or with LoRA as they are stored."
    )
    lora_r: int = option(0, "Train only LoRA adapters of this rank. It needs peft.")
    lora_alpha: int | None = option(None, "Scale the adapters by this over their rank. Default: twice the rank.")
    lora_target_modules: list[str] | None = option(None, "Adapt these modules. Default: all linear ones.")
    merge_lora: bool = option(False, "Save the model with the adapters merged in, and those in the folder adapter.")
    loss_by_source: bool | None = option(
        None, "Log a training loss for each source. Default: for a mix.", nargs="?", const=True
    )
    on_changed_data: Literal["error", "continue", "never"] = option(
        "error", "Refuse to go on with changed data, or continue with what is not yet served."
    )
    num_processes: int | None = option(None, "Train on this many processes. Default: one for each GPU.")


_HEADINGS: dict[Any, str] = {
    TokenFlags: "The model and its tokenizer",
    TrainFlags: "How the model is trained",
    SourceFlags: "Which data to use, and how much of it",
    FileOptions: "How files are read",
    RowFlags: "How documents become rows",
    RecordFlags: "Pairs and conversations",
    CacheOptions: "The token cache",
    CollatorFlags: "Padding and masking",
    StreamFlags: "Training while the files are tokenized",
    Batching: "How rows form batches",
}


class Parser(HfArgumentParser):
    """Parses a command's flags, after those in the run's file. Its help lists the dataclasses' flags under headings."""

    def __init__(self, command: str, classes: list[Any]) -> None:
        self.groups: dict[Any, Any] = {}
        self.actions: dict[str, argparse.Action] = {}  # by each name that a flag or a key may have
        self._as_keys: set[str] = set()  # the names that messages spell as keys of the file
        usage, prog = "%(prog)s [run.yaml] [flags]", f"hf-multifile {command}"
        super().__init__(classes, prog=prog, usage=usage, description=COMMANDS[command], allow_abbrev=False)

    def add_argument(self, *flags: str, **settings: Any) -> Any:
        if settings.get("type") is int:
            settings["type"] = _whole_number
        name, add = settings.get("dest", flags[0].lstrip("-")), super().add_argument
        for kind in _HEADINGS:
            if any(field.name == name for field in dataclasses.fields(kind)):
                if not self.groups:  # all at once, to keep their order; argparse hides an empty one
                    self.groups = {each: self.add_argument_group(heading) for each, heading in _HEADINGS.items()}
                add = self.groups[kind].add_argument
        action = add(*flags, **settings)
        self.actions |= {flag[2:]: action for flag in flags if flag.startswith("--") and "-" not in flag[2:]}
        return action

    def error(self, message: str) -> NoReturn:
        print(f"hf-multifile: {printable(message.removeprefix('argument '))}. See {self.prog} --help.", file=sys.stderr)
        raise SystemExit(2)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        """Return the value of every flag. The first word may name a file, whose keys the flags override."""
        if argv and not argv[0].startswith("-"):
            file, argv = RunFile(argv[0]), argv[1:]
            values = _values_in(file)
            self.set_defaults(**{self.actions[key].dest: value for key, value in values.items() if key in self.actions})
            self._as_keys = values.keys() - {word[2:].partition("=")[0] for word in argv}
        flags, unknown = self.parse_known_args(argv)
        for word in unknown:
            near = suggestion(word.lstrip("-").partition("=")[0], self.actions).replace(" '", " '--")
            self.exit(2, printable(f"hf-multifile: {word!r} is no flag of {self.prog}.{near}") + "\n")
        if not (flags.tokenizer or flags.model_name_or_path):
            self.error(self.respelt("--model_name_or_path is missing"))
        return flags

    @contextlib.contextmanager
    def respelling(self) -> Iterator[None]:
        """Spell the options in an error of the block as this user gives them."""
        try:
            yield
        except (OSError, ValueError) as error:
            error.respelt = self.respelt(str(error))  # type: ignore[union-attr]
            raise

    def respelt(self, message: str) -> str:
        """Turn Python's `name="value"` into a flag, and a flag into a key if the run's file has it."""

        def as_given(found: re.Match) -> str:
            if found[1] not in self.actions or found[1] == "tokenizer":
                return found[0]
            value = re.sub(r'[(")]', "", found[2] or "")
            value = {"True": "true", "False": "false"}.get(value, value)
            value = value.replace(",", "") if re.fullmatch(r"[\d,]+", value) else value
            if found[1] in self._as_keys:
                return f"{found[1]}: {f'[{value}]' if (found[2] or '').startswith('(') else value}".strip(": ")
            return f"--{found[1]} {shlex.quote(value) if len(value) == 1 else value.replace(',', '')}".strip()

        message = _PYTHON_REMEDY.sub(r"pass \1", message)
        message = re.sub(
            r"^(\w+)(?= must be )", lambda found: f"--{found[1]}" if found[1] in self.actions else found[1], message
        )
        return _KEYWORD.sub(as_given, _FLAG.sub(lambda found: found[found[1] in self._as_keys], message))


def train_parser() -> Parser:
    """Return the parser of `train`. A flag whose default depends on the run has the default None."""
    from transformers import Seq2SeqTrainingArguments

    parser = Parser("train", [TokenFlags, TrainFlags, DataArguments, Batching, Seq2SeqTrainingArguments])
    parser.set_defaults(**dict.fromkeys(("num_train_epochs", "logging_steps", "bf16", "use_cpu")))
    return parser


def made(kind: Any, flags: argparse.Namespace) -> Any:
    """Return a dataclass of its flags. One that is None keeps its default."""
    names = (field.name for field in dataclasses.fields(kind) if field.init)
    return kind(**{name: value for name in names if (value := getattr(flags, name, None)) is not None})


def default_epochs(data: DataArguments) -> float:
    """Return 1 if `total_tokens` or phases give the run's length, and else the Trainer's default."""
    phases = config_of(data).phases if data.train_data_config else []
    return 1.0 if data.total_tokens or len(phases) > 1 or any(phase.total_tokens for phase in phases) else 3.0


def model_config(flags: argparse.Namespace) -> Any:
    return AutoConfig.from_pretrained(
        flags.model_name_or_path, **as_dict("config_overrides", flags.config_overrides) or {}
    )


def data_of(flags: argparse.Namespace, config: Any) -> DataArguments:
    """Return the data flags. An encoder-decoder takes pairs without being told."""
    flags.pairs |= bool(getattr(config, "is_encoder_decoder", False) and not flags.chat)
    return made(DataArguments, flags)


def build_datasets(data: DataArguments, flags: argparse.Namespace, config: Any, **given: Any) -> tuple[Any, Any, Any]:
    """Return the tokenizer, and the training and the evaluation dataset, of which either may be None."""
    options = {name: value for name in ("chat_template", "template_kwargs") if (value := getattr(flags, name))}
    for name in options:
        require(data.chat or data.train_data_config, "--chat", f"given with --{name}", False)
    if flags.max_target_length is not None:
        require(data.pairs or data.train_data_config, "--pairs", "given with --max_target_length", False)
        options["max_target_length"] = flags.max_target_length
    options |= (reader_options(flags.reader) if flags.reader else {}) | given
    options |= {"deduplicate": flags.deduplicate, "decontaminate": flags.decontaminate, "config": config}
    tokenizer = load(flags.tokenizer or flags.model_name_or_path)
    options["target_tokenizer"] = load(flags.target_tokenizer or tokenizer)
    train, evaluation = data.build(tokenizer, **options)
    # Generating stops only at a token, and a base model's tokenizer may lack the tag that ends a turn.
    if config and (tags := [text for text in ends_without_id(train) if re.fullmatch(TAG, text)]):
        tokenizer.add_tokens(tags, special_tokens=True)
        train, evaluation = data.build(tokenizer, **options)
    return tokenizer, train, evaluation


def _values_in(file: RunFile) -> dict[str, Any]:
    """Return the value of each of the file's keys that is a flag of `train`, by the flag's name."""
    actions = {name: action for name, action in train_parser().actions.items() if name != "help"}
    keys, has_sources = file.read(actions)
    values: dict[str, Any] = {}
    for key, written in keys.items():
        with naming(written.place):
            if actions[key].dest in values:
                raise ValueError(f"The key {key!r} is another name for {actions[key].dest!r}, which is given already.")
            values[actions[key].dest] = _typed(key, written, actions[key])
    if has_sources:
        require(not values.get("train_data_config"), "train_data_config", "left out beside sources", file.path)
        values["train_data_config"] = file
    return {name: value for name, value in values.items() if value is not None}


def _typed(key: str, written: Written, action: argparse.Action) -> Any:
    """Read a key's value as its flag would read the same text."""
    if written.value is None or key == "filters":
        return written.value
    if isinstance(written.value, dict):
        require(_DICT_FLAG.fullmatch(key), key, "no dict (quote a text with {)", written.value)
        return json.dumps(written.value)
    texts = written.text if isinstance(written.text, list) else [written.text]
    takes_list = action.nargs in ("+", "*")
    require(takes_list or not isinstance(written.text, list), key, "one value", written.text)
    convert: Any = action.type or (string_to_bool if action.nargs == 0 else str)
    try:
        values = [
            convert({"on": "true", "off": "false"}.get(each, each) if convert is string_to_bool else each)
            for each in texts
        ]
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        kind = {string_to_bool: "true or false", _whole_number: "a whole number"}.get(convert, "a number")
        raise ValueError(f"{key} must be {kind}, but is {written.text!r}.") from None
    require(not action.choices or {*values} <= {*action.choices}, key, f"one of {action.choices}", written.text)
    return values if takes_list else not values[0] if action.const is False else values[0]


def _whole_number(text: str) -> int:
    """Read an integer, also one that is written as 9e9."""
    with contextlib.suppress(ValueError):
        return int(text) if text.lstrip("+-").isdecimal() or not float(text).is_integer() else int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number")
