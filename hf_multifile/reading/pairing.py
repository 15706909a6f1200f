"""Finds the file of targets that belongs to each file of inputs.

Sorting both sides is not enough: `train.en` comes before `train.extra.en`, but `train.fr` after `train.extra.fr`. So
paths go by name. Two belong together if they are equal apart from the one part in which the sides differ.
"""

import os
import re
from collections.abc import Callable, Iterator

from hf_multifile.errors import printable
from hf_multifile.reading.files import File, natural_key

_WORD = re.compile(r"([^\W_]+)")
_RULE = "Their paths must be equal apart from one part, as in a.en and a.fr, src-a and tgt-a, or en/a and fr/a."
# A shell sorts by bytes or, in most locales, by letters and digits alone.
_SHELL_ORDERS: tuple[Callable[[str], str], ...] = (str, lambda name: "".join(_WORD.findall(name)).lower(), natural_key)


def pair_files(inputs: list[list[File]], targets: list[list[File]]) -> list[File]:
    """Return the file of targets for each file of inputs. Each side has a list of files for each of its patterns."""
    every_input, every_target = ([file for files in side for file in files] for side in (inputs, targets))
    if len(every_input) != len(every_target):
        raise ValueError(
            f"data_files matches {len(every_input)} file(s), such as {every_input[0].label!r}, but target_files "
            f"matches {len(every_target)}, such as {every_target[0].label!r}. Each file of inputs needs one of targets."
        )
    if all(len(files) == 1 for files in inputs + targets):
        _refuse_crossed_lists([file.label for file in every_input], [file.label for file in every_target])
        return every_target
    if list(map(len, inputs)) != list(map(len, targets)):
        inputs, targets = [every_input], [every_target]
    paired = []
    for own_inputs, own_targets in zip(inputs, targets, strict=True):
        names = [file.label for file in own_inputs], [file.label for file in own_targets]
        if (order := order_by_name(*names)) is None:
            remedy = "Rename them, or list the files of both sides one by one, in the same order."
            raise ValueError(printable(f"data_files and target_files {cannot_pair(*names)}. {remedy}"))
        paired += [own_targets[at] for at in order]
    return paired


def order_by_name(inputs: list[str], targets: list[str]) -> list[int] | None:
    """Return the index of each input's target, or None unless the names allow exactly one pairing."""
    if len(inputs) <= 1:
        return list(range(len(inputs)))
    places = {name: at for at, name in enumerate(targets)}
    if places.keys() == set(inputs):
        return [places[name] for name in inputs]
    differences = {each for target in targets for each in _differences(inputs[0], target)}
    orders = {order for old, new in differences if (order := _order_under(old, new, inputs, places))}
    return list(orders.pop()) if len(orders) == 1 else None


def cannot_pair(inputs: list[str], targets: list[str]) -> str:
    return f"cannot be paired by name, since they have {inputs[:3]} and {targets[:3]}. {_RULE.removesuffix('.')}"


def _differences(name: str, other: str) -> Iterator[tuple[str, str]]:
    """Yield the part in which two names differ. If that is one word in several places, yield the word too."""
    start = len(os.path.commonprefix([name, other]))
    end = len(os.path.commonprefix([name[start:][::-1], other[start:][::-1]]))
    yield name[start : len(name) - end], other[start : len(other) - end]
    words, other_words = _WORD.split(name), _WORD.split(other)
    changed = {pair for pair in zip(words, other_words, strict=False) if pair[0] != pair[1]}
    if len(changed) == 1:
        yield from changed


def _order_under(old: str, new: str, inputs: list[str], places: dict[str, int]) -> tuple[int, ...] | None:
    """Return the order in which each input finds exactly one target of its own once `old` becomes `new`, or None."""
    order = []
    for name in inputs:
        starts = (at for at in range(len(name) + 1) if name.startswith(old, at))
        renamed = {name[:at] + new + name[at + len(old) :] for at in starts}
        renamed.add("".join(new if word == old else word for word in _WORD.split(name)))  # as in en/train.en
        if len(found := [places[each] for each in renamed if each in places]) != 1:
            return None
        order += found
    return tuple(order) if len(set(order)) == len(order) else None


def _refuse_crossed_lists(inputs: list[str], targets: list[str]) -> None:
    """Refuse two lists that a shell may have made of two patterns, if their names contradict their order."""
    are_sorted = any(inputs == sorted(inputs, key=key) and targets == sorted(targets, key=key) for key in _SHELL_ORDERS)
    order = order_by_name(inputs, targets) if are_sorted else None
    for at, named in enumerate(order or ()):
        if named != at:
            raise ValueError(
                printable(
                    f"By its place {inputs[at]} would get the targets of {targets[at]}, but by its name those of "
                    f"{targets[named]}. Quote the patterns, so that the shell does not expand them, or list the files "
                    "of both sides in the same order."
                )
            )
