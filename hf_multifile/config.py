"""Reads the YAML file that names the sources of a mix and gives their weights, and for a command also its flags.

It reads PyYAML's nodes, which have lines, and lets each option's type say what its text means. PyYAML's own loaders
would read `9e9` as a string and `no` as false, and would keep the last of two equal keys in silence.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hf_multifile.checks import WrongType, checked, require, suggestion
from hf_multifile.data.mix import Mix, mix
from hf_multifile.data.rows import Rows
from hf_multifile.errors import printable

_MOST_CHARACTERS = 1_000_000  # in a file with its aliases written out
_DEEPEST = 100
_MIX_KEYS = ("sources", "phases", "weights", "total_tokens")
_DICT_OPTIONS = ("storage_options", "template_kwargs")
_NUMBER = re.compile(r"[-+]?\.?\d[\d_.]*([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_YES_AND_NO = {"yes": True, "on": True, "no": False, "off": False}


class Phase(NamedTuple):
    weights: Any  # a dict with every source that has training files, or None to serve each row once
    total_tokens: float | None


class Written(NamedTuple):
    """Holds what a file has under a key."""

    place: str  # the file and the line
    value: Any  # with numbers, truth values and null read as such
    text: Any  # as it is written


class RunFile(os.PathLike):
    """Names a file that has the flags of a run as keys, beside those that describe its mix."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __fspath__(self) -> str:
        return self.path

    def read(self, flags: Collection[str]) -> tuple[dict[str, Written], bool]:
        """Return the keys that are flags, and whether the file has sources."""
        top = _entries(_root_of(self.path), self.path, {*flags, *_MIX_KEYS})
        for key in top.keys() & {"phases", "weights"} if "sources" not in top else ():
            raise _error(top[key], self.path, f"The key {key!r} needs the key 'sources'.")
        keys = {key: node for key, node in top.items() if key not in _MIX_KEYS or "sources" not in top}
        places = {key: f"{self.path}, line {node.start_mark.line + 1}" for key, node in keys.items()}
        words = {key: _WORDS if key == "filters" else _WORDS | _YES_AND_NO for key in keys}
        found = {
            key: Written(places[key], _value(node, self.path, words[key]), _value(node, self.path, None))
            for key, node in keys.items()
        }
        return found, "sources" in top


class DataConfig(NamedTuple):
    file: str
    sources: dict[str, dict[str, Any]]  # each source's options, by its name
    phases: list[Phase]

    def has_weight(self, name: str) -> bool:
        """Tell whether a source that has training files is drawn from in any phase."""
        return any(weights is None or weights[name] for weights, _ in self.phases)

    def mix(self, datasets: dict[str, Rows], seed: int) -> Mix:
        """Return the mix of the sources' datasets, with every phase."""
        with naming(self.file):
            mixed = mix(datasets, self.phases[0].weights, total_tokens=self.phases[0].total_tokens, seed=seed)
            for weights, total_tokens in self.phases[1:]:
                mixed = mixed.then(weights, total_tokens=total_tokens)
        return mixed


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Put a place in the file, such as "data.yaml, source web", before the message of an error in the block."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ValueError
        raise kind(printable(f"{place}: {error}")) from None


def read_config(path: str | os.PathLike, types: Mapping[str, Any], run_flags: Collection[str]) -> DataConfig:
    """Read and check the file. A source may have the keys in `types`, and none of `run_flags`."""
    file = os.fspath(path)
    top = _entries(_root_of(file), file, None if isinstance(path, RunFile) else _MIX_KEYS, run_flags)
    top = {key: node for key, node in top.items() if key in _MIX_KEYS}
    sources = {}
    for name, node in _entries(top.pop("sources"), f"{file}, sources").items() if "sources" in top else ():
        place = f"{file}, source {name}"
        entries = _entries(node, place, types, run_flags)
        sources[name] = {key: _option(key, value, types[key], place) for key, value in entries.items()}
        if not (sources[name].get("train_data_files") or sources[name].get("eval_data_files")):
            raise _error(node, place, "The key 'train_data_files' is missing or empty.")
    trained = [name for name, options in sources.items() if options.get("train_data_files")]
    with naming(file):
        require(trained, "sources", "at least one name with its train_data_files", list(sources))
    if "phases" not in top:
        phases = [_phase(top, trained, file) if top else Phase(None, None)]
        return DataConfig(file, sources, _naming_all(phases, trained, file))
    if len(top) > 1 or not isinstance(top["phases"], yaml.SequenceNode) or not top["phases"].value:
        raise _error(top["phases"], file, "phases must be a list, with weights and total_tokens only inside its items.")
    places = {f"{file}, phase {number}": node for number, node in enumerate(top["phases"].value, 1)}
    phases = [_phase(_entries(node, place, Phase._fields), trained, place) for place, node in places.items()]
    return DataConfig(file, sources, _naming_all(phases, trained, file))


def _root_of(file: str) -> yaml.Node:
    with Path(file).expanduser().open("rb") as stream:
        text = stream.read(_MOST_CHARACTERS + 1)
    with naming(file):
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"It has over {_MOST_CHARACTERS:,} characters. Pass a data file as --train_data_files.")
        return _parse(text.replace(b"\t", b" ") if file.endswith(".json") else text)  # YAML does not indent by tabs


def _naming_all(phases: list[Phase], names: list[str], file: str) -> list[Phase]:
    """Give a source the weight 0 in each phase that leaves it out. Refuse one that all of them do."""
    for name in (name for name in names if all(each.weights and name not in each.weights for each in phases)):
        remedy = f"Give it a weight, or write {name}: 0 if it is not to be trained on."
        raise ValueError(printable(f"{file}, source {name}: No weights name it. {remedy}"))
    return [each._replace(weights=each.weights and dict.fromkeys(names, 0.0) | each.weights) for each in phases]


def _parse(text: bytes) -> yaml.Node:
    """Return the root node. Refuse tags, and aliases that would expand into too much."""
    try:
        nodes = [yaml.compose(text, yaml.BaseLoader)]
    except yaml.MarkedYAMLError as error:
        cause = f"in line {error.problem_mark.line + 1}: {error.problem}"
        raise ValueError(f"It is not valid YAML, {cause}. Indent by spaces, and quote text with * or {{.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"It is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if nodes == [None]:
        raise ValueError("It is empty. Give it sources, each with a name and its train_data_files.")
    size, depths = 0, [0]
    for node, depth in zip(nodes, depths, strict=False):  # both grow by each node's children
        if depth > _DEEPEST:
            raise ValueError(f"With its aliases written out, it is nested over {_DEEPEST} levels deep.")
        if (size := size + len(node.value)) > _MOST_CHARACTERS:
            raise ValueError(f"With its aliases written out, it has over {_MOST_CHARACTERS:,} characters.")
        if node.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
            raise ValueError(f"The tag {node.tag} in line {node.start_mark.line + 1} is not read. Leave it out.")
        if isinstance(node, yaml.MappingNode):
            nodes += [each for entry in node.value for each in entry]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        depths += [depth + 1] * (len(nodes) - len(depths))
    return nodes[0]


def _entries(
    node: yaml.Node, place: str, known: Collection[str] | None = None, run_flags: Collection[str] = ()
) -> dict[str, yaml.Node]:
    """Return a mapping's values by key, with those that `<<` merges in. Each key must be `known`, and given once."""
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise _error(node, place, 'This must be keys with values, each written as "key: value".')
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _text(key)
        if name == "<<":
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged |= {k: v for k, v in _entries(other, place, known, run_flags).items() if k not in merged}
        elif name in own:
            raise _error(key, place, f"The key {name!r} is given twice.")
        elif known is None or name in known:
            own[name] = value
        elif name in run_flags:
            remedy = "Put it beside weights" if name == "total_tokens" else f"Pass it as the flag --{name}"
            raise _error(key, place, f"The key {name!r} belongs to the whole run. {remedy}.")
        else:
            raise _error(key, place, f"The key {name!r} is unknown.{suggestion(name, known)}")
    return merged | own


def _phase(entries: dict[str, yaml.Node], names: list[str], place: str) -> Phase:
    """Return the phase that these entries describe."""
    if "weights" not in entries:
        raise ValueError(printable(f"{place}: The key 'weights' is missing, as in weights: {{{names[0]}: 1}}."))
    weights = {}
    for name, node in _entries(entries["weights"], f"{place}, weights").items():
        if name not in names:
            raise _error(node, place, f"weights names {name!r}, which is none of the training sources {names}.")
        weights[name] = _option(f"{name} in weights", node, float, place)
    total = _option("total_tokens", entries["total_tokens"], int | None, place) if "total_tokens" in entries else None
    with naming(place):
        require(
            min(weights.values(), default=0) >= 0 and any(weights.values()),
            "weights",
            "at least 0, and not all 0",
            weights,
        )
        require(total is None or total > 0, "total_tokens", "positive", total)
    return Phase(weights, total)


def _option(name: str, node: yaml.Node, hint: Any, place: str) -> Any:
    """Return an option's value as the type `hint`. If that admits text, a number or `no` stays text."""
    value = _value(node, place, _WORDS if name == "filters" else _WORDS | _YES_AND_NO)  # "no" is a language
    with naming(f"{place}, line {node.start_mark.line + 1}"):
        require(name in _DICT_OPTIONS or not isinstance(value, dict), name, "no dict (quote a text with {)", value)
        require(value is not None or hint is not bool, name, "True or False", value)
        if value is not None and not isinstance(value, dict) and name != "filters":
            with contextlib.suppress(WrongType):
                return checked(name, _value(node, place, None), hint)
        return checked(name, value, hint)


def _value(node: yaml.Node, place: str, words: Mapping[str, Any] | None) -> Any:
    """Return a node's content. Unquoted text is read as a number or as one of `words`, unless that is None."""
    if isinstance(node, yaml.MappingNode):
        return {key: _value(value, place, words) for key, value in _entries(node, place).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_value(each, place, words) for each in node.value]
    text = _text(node)
    if words is None or node.style:
        return text
    for number in (int, float) if _NUMBER.fullmatch(text) else ():
        with contextlib.suppress(ValueError):
            return number(text)
    return words.get(text.lower(), text)


def _text(node: yaml.Node) -> str:
    """Return a scalar's text. JSON escapes an emoji as two surrogates, which PyYAML does not join."""
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _error(node: yaml.Node, place: str, message: str) -> ValueError:
    return ValueError(printable(f"{place}, line {node.start_mark.line + 1}: {message}"))
