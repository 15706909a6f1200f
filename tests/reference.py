"""Writes docs/reference.md from the signatures, docstrings, option descriptions and parsers: `make reference`."""

import argparse
import contextlib
import dataclasses
import inspect
import json
import re
import runpy
import sys
import textwrap
import typing
from pathlib import Path
from unittest import mock

from transformers import HfArgumentParser

import hf_multifile
from hf_multifile import DataArguments, options
from hf_multifile.cli import main
from hf_multifile.cli.flags import TokenFlags, TrainFlags

ROOT = Path(__file__).parent.parent
HEAD = """# Reference

This page lists every public name, member, option, default and flag. `make reference` writes it from the code, so change
the descriptions there. [Words](words.md) defines the terms. Every name imports from `hf_multifile`, as does
`__version__`."""
SECTIONS = {
    "Datasets": "MultiFileDataset MultiFilePairDataset MultiFileChatDataset Rows mix Mix RowStream Report Location",
    "Reading": "read_documents tokenizer_from_vocab BadRecordError",
    "Training": "MultiFileTrainer MultiFileSeq2SeqTrainer MultiFileTrainerMixin ExactStepsCallback Batching "
    "TokenBatchSampler TokenStepSampler count_training_steps UNKNOWN_STEPS",
    "Asking a run": "RunHistory",
    "The datasets library": "MultiFileBuilder to_hf_dataset",
    "Flags": "DataArguments",
}
SHARED = {
    "Reading options": options.ReadOptions,
    "Cache options": options.CacheOptions,
    "Collator options": options.CollatorOptions,
}
NOT_CONSTRUCTED = {"Rows", "Mix", "RowStream", "Report", "Location", "BadRecordError", "DataArguments"}
# These are members that only this package and Lightning use.
INTERNAL = {"within", "has_limit", "moved", "sampler", "facts", "advance", "sample", "next_sample", "shuffled"}
INTERNAL |= {"training_settings"}
# What the code does not say in a form that can be read from it.
NOTES = {
    "UNKNOWN_STEPS": "The `max_steps` for a [stream](training.md#starting-before-tokenizing-ends) in a stock Trainer.",
    "BadRecordError": "It is a `ValueError` with the attributes `file`, `line` and `cause`.",
    "MultiFileBuilder": f"These arguments go to datasets: `{'`, `'.join(hf_multifile.builder._OWN_ARGUMENTS)}`.",
}
# The meanings of the members that have no docstring. A field cannot have one.
MEANINGS = {
    "files": "The number of matched files.",
    "files_tokenized": "How many of them this dataset had to tokenize: 0 from a warm cache.",
    "documents": "The number of documents, pairs or conversations.",
    "rows": "The number of rows.",
    "tokens_served": "The documents' own tokens that are in a row, each counted once.",
    "tokens_added": "The special tokens that the rows add.",
    "tokens_repeated": "The tokens that overlap, or a mix's later passes, serve again.",
    "dropped": "The tokens that are in no row, by reason.",
    "skipped": "The records that were skipped, by reason.",
    "engine": "The name of the [engine](cache.md#exact-ids) that made the ids.",
    "files_left_out": "The names of what a pattern covers and the dataset did not take, such as a folder's README.",
    "passes": "For a mix, the passes over each source.",
    "files_skipped": "The name of each bad file that was skipped, with the cause.",
    "tokens_scored": "For conversations, the tokens that count in the loss.",
    "conversations_quoting_control_tokens": "The conversations whose messages hold the template's own tokens.",
    "records_filtered": "The records that `filters` left out.",
    "sources": 'For a mix, the `"tokens"`, `"share"` and `"passes"` of each source, by name.',
    "records_skipped": "The sum of `skipped`.",
    "tokens_dropped": "The sum of `dropped`.",
    "tokens": "All of the documents' own tokens.",
    "to_dict": "The fields as a dict that can be saved as JSON.",
    "file": "The file's name.",
    "line": "The line in it.",
    "set_epoch": "Call it before each epoch, on every rank. The order of the rows follows it.",
}


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def joined(words):
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def wrapped(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def table(header, rows):
    lines = [" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def literal(value):
    return json.dumps(value) if isinstance(value, str) else repr(value)


def prose(text):
    """Escape the characters of a description that Markdown would take for markup, except between backticks."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*<$])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def row(name, default, text, choices=()):
    allowed = f" One of {', '.join(f'`{literal(choice)}`' for choice in choices)}." if choices else ""
    return [name, "required" if default is inspect.Parameter.empty else f"`{literal(default)}`", prose(text) + allowed]


def choices_of(hint):
    inner = typing.get_args(hint)
    return inner if typing.get_origin(hint) is typing.Literal else [each for one in inner for each in choices_of(one)]


def option_rows(group):
    fields = dataclasses.fields(group)
    return {
        each.name: row(f"`{each.name}`", each.default, each.metadata["help"], choices_of(each.type)) for each in fields
    }


def docstring(value):
    """Return the paragraphs of a value's docstring, and the description of each of its `Args`."""
    text, _, arguments = inspect.cleandoc(value.__doc__ or "").partition("Args:")
    described = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.MULTILINE)
    texts = {name: " ".join(text.split()) for name, text in described}
    return text.strip().split("\n\n"), {
        name: re.sub("^[a-z](?![a-z_]*\\()", lambda c: c[0].upper(), text) for name, text in texts.items()
    }


def parameters(function):
    return {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}


def shared_groups(function):
    return [title for title, group in SHARED.items() if option_rows(group).keys() <= parameters(function).keys()]


def call(name, function):
    """Return a function's signature without types, and with `**options` for the keywords that a table lists."""
    listed = docstring(function)[1]
    given = parameters(function).values()
    shown = [each for each in given if each.kind != each.KEYWORD_ONLY or each.name not in listed]
    signature = str(inspect.Signature([each.replace(annotation=each.empty) for each in shown])).replace("'", '"')
    words = [signature[1:-1], "**options" if len(shown) < len(given) else ""]
    return f"{name}({', '.join(filter(None, words))})"


def also_takes(function):
    groups = shared_groups(function)
    if not groups:
        return ""
    usual = {each.name: each.default for title in groups for each in dataclasses.fields(SHARED[title])}
    own = {name: each.default for name, each in parameters(function).items()}
    other = "".join(f", with `{name}={literal(own[name])}`" for name in usual if own[name] != usual[name])
    return f"It takes the {joined([f'[{title.lower()}](#{anchor(title)})' for title in groups])}{other}."


def own_options(function):
    if dataclasses.is_dataclass(function):
        return list(option_rows(function).values())
    texts = docstring(function)[1]
    shared = {name for title in shared_groups(function) for name in option_rows(SHARED[title])}
    return [
        row(f"`{name}`", each.default, texts[name], choices_of(each.annotation))
        for name, each in parameters(function).items()
        if name in texts.keys() - shared
    ]


def is_ours(kind):
    return kind.__module__.startswith("hf_multifile")


def meaning(name, member=None):
    if member and member.__doc__:
        return prose(" ".join(docstring(member)[0]))
    assert name in MEANINGS, (
        f"Give {name} a docstring, or if it is a field, put it into MEANINGS in tests/reference.py."
    )
    return MEANINGS[name]


def members(kind):
    """Yield a table row for each public member, unless an exported base class or another library's class has it."""
    if kind in (hf_multifile.Report, hf_multifile.Location):
        yield from ([f"`{name}`", meaning(name)] for name in inspect.get_annotations(kind))
    bases = [base for base in kind.__mro__[1:] if base.__name__ in hf_multifile.__all__]
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    if kind is hf_multifile.MultiFileTrainerMixin:
        foreign.append(hf_multifile.MultiFileTrainer.__bases__[-1])
    for owner in (each for each in kind.__mro__ if is_ours(each) and not any(issubclass(base, each) for base in bases)):
        for name, member in vars(owner).items():
            if name.startswith("_") or name in INTERNAL or any(hasattr(base, name) for base in foreign):
                continue
            if inspect.isfunction(member):
                yield [f"`{call(name, member)}`", f"{meaning(name, member)} {also_takes(member)}"]
            elif hasattr(member, "fget") or hasattr(member, "func"):  # a property, cached or not
                yield [f"`{name}`", meaning(name, member)]


def entry(name):
    value = getattr(hf_multifile, name)
    yield f"### {name}"
    if callable(value):
        if name not in NOT_CONSTRUCTED:
            yield f"```text\n{wrapped(call(name, value))}\n```"
        yield from (wrapped(prose(paragraph)) for paragraph in docstring(value)[0])
    yield wrapped(NOTES.get(name, ""))
    if value is DataArguments:
        yield from data_flags()
    elif callable(value) and name not in NOT_CONSTRUCTED:
        if rows := own_options(value):
            yield table(["argument", "default", "meaning"], rows)
        yield wrapped(also_takes(value))
    if inspect.isclass(value):
        if bases := [base.__name__ for base in value.__bases__ if base.__name__ in hf_multifile.__all__]:
            yield f"It has the members of [`{bases[0]}`](#{anchor(bases[0])})."
        if rows := list(members(value)):
            yield table(["member", "meaning"], rows)


def flags_of(parser):
    """Return each flag's action by its destination, without --help, --version and the --no_ forms."""
    actions = {}
    for action in parser._actions:
        actions.setdefault(action.dest, action)
    return {name: action for name, action in actions.items() if name not in ("help", "help_all", "version")}


def spellings(action):
    return ", ".join(f"`{flag}`" for flag in action.option_strings if "-" not in flag[2:]) or f"`{action.dest.upper()}`"


def flag_table(actions):
    rows = [
        row(
            spellings(each),
            inspect.Parameter.empty if each.required and not each.default else each.default,
            each.help or "",
            each.choices,
        )
        for each in actions
    ]
    return table(["flag", "default", "meaning"], rows)


def data_flags():
    datasets = (hf_multifile.MultiFileDataset, hf_multifile.MultiFilePairDataset, hf_multifile.MultiFileChatDataset)
    known = {text for kind in (*datasets, hf_multifile.Rows.collator) for text in docstring(kind)[1].items()}
    flags = flags_of(HfArgumentParser(DataArguments))
    groups = [kind for kind in DataArguments.__mro__ if is_ours(kind)]
    actions = [flags[name] for kind in groups for name in inspect.get_annotations(kind)]
    same = [action for action in actions if (action.dest, action.help) in known]
    yield "Each flag is also a keyword of its constructor. A flag that is on by default is turned off by `--no_NAME`."
    yield flag_table(action for action in actions if action not in same)
    named = [spellings(action).replace(", ", " or ") for action in same]
    yield wrapped(f"These flags have the meaning and the default of the option of that name: {joined(named)}.")


def parser_behind(program):
    """Return the parser whose help the program would print."""
    patched = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with patched as print_help, contextlib.suppress(SystemExit):
        program()
    return print_help.call_args.args[0]


def inherited(parser):
    """Return the dataclasses from which the parser has flags that are listed elsewhere."""
    own = (TokenFlags, TrainFlags) if parser.prog.endswith(" train") else ()
    kinds = getattr(parser, "dataclass_types", [])
    return [kind for kind in kinds if kind.__module__ != "__main__" and kind not in own]


def own_flags(parser):
    taken = {field.name for kind in inherited(parser) for field in dataclasses.fields(kind)}
    return {name: action for name, action in flags_of(parser).items() if name not in taken}


def takes_flags(parser):
    names = [kind.__name__ for kind in inherited(parser)]
    linked = [f"[`{name}`](#{anchor(name)})" if name in hf_multifile.__all__ else f"`{name}`" for name in names]
    shared = "`train` that decide the tokens (from `--model_name_or_path` to `--decontaminate`)"
    linked = [shared if name == "`TokenFlags`" else name for name in linked]
    return f"It takes the flags of {joined(linked)}." if names else ""


def commands():
    yield "## Commands"
    yield "`hf-multifile --version` prints the version, and `--help` after a command lists its flags."
    for command in flags_of(parser_behind(lambda: main(["--help"])))["command"].choices:
        parser = parser_behind(lambda command=command: main([command, "--help"]))
        yield f"### hf-multifile {command}"
        yield wrapped(f"{parser.description} {takes_flags(parser)}".strip())
        yield flag_table(own_flags(parser).values())


def scripts():
    yield "## Example scripts"
    for script in sorted(ROOT.glob("examples/*.py")):
        with mock.patch.object(sys, "argv", [script.name, "--help"]):
            parser = parser_behind(lambda script=script: runpy.run_path(str(script), run_name="__main__"))
        summary = script.read_text("utf-8").splitlines()[0].strip('"')
        if parser.prog == "hf-multifile train":
            yield from (f"### {script.name}", summary)
            continue
        defaults = [f"`--{name} {value}`" for name, value in parser._defaults.items() if value is not None]
        changed = f" Its defaults include {joined(defaults)}." if defaults else ""
        yield f"### {script.name}"
        yield wrapped(f"{summary} {takes_flags(parser)}{changed}")
        yield flag_table(own_flags(parser).values())


def paragraphs():
    placed = " ".join(SECTIONS.values()).split()
    assert sorted(placed) == sorted(hf_multifile.__all__), "Put each export into SECTIONS in tests/reference.py."
    yield HEAD
    for section, names in SECTIONS.items():
        yield f"## {section}"
        for name in names.split():
            yield from entry(name)
        for title, group in SHARED.items() if section == "Datasets" else ():
            yield f"### {title}"
            yield table(["option", "default", "meaning"], option_rows(group).values())
    yield from commands()
    yield from scripts()


def page():
    return "\n\n".join(filter(None, paragraphs())) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(page(), "utf-8")
