"""Loads, names and calls a reader of the user's own."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_multifile.checks import require
from hf_multifile.errors import BadRecordError, printable
from hf_multifile.reading import records
from hf_multifile.reading.parts import NumberedRecords, OpenedFile
from hf_multifile.utils import digest


def reader_options(name: str) -> dict[str, Any]:
    """Return a dataset's options for the reader that a flag names. Its module's text stands for its version."""
    place, _, function = name.rpartition(":")
    require(place and function, "reader", 'named as "package.module:function" or "file.py:function"', name)
    try:
        reader = functools.reduce(getattr, function.split("."), _import(place))
    except Exception as error:
        raise ValueError(printable(f"The reader {name} cannot be loaded: {error!r}.")) from error
    return {"reader": reader, "reader_version": 0}


def call_reader(reader: Callable[..., Iterable[Any]], file: OpenedFile, columns: Sequence[Any]) -> NumberedRecords:
    """Yield the records that a reader finds in a file."""
    number = 0
    try:
        for number, parsed in enumerate(reader(file.stream, file.name), 1):
            ids = records.as_ids(parsed)
            yield number, records.pick(parsed if ids is None else ids, columns)
    except Exception as error:
        cause = f"the reader raised {error!r}"
        raise BadRecordError(file.name, number + 1, cause, "Fix the file or the reader.") from error


def _import(place: str) -> types.ModuleType:
    if not place.endswith(".py"):
        sys.path += [os.getcwd()] * (os.getcwd() not in sys.path)  # as under `python -m`
        return importlib.import_module(place)
    spec = importlib.util.spec_from_file_location(f"reader_{digest(os.path.abspath(place))}", place)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(Path(place).read_bytes(), place, "exec"), vars(module))  # cached bytecode may miss a quick edit
    return module


def key_of_reader(reader: Callable[..., Any], version: Any) -> tuple:
    """Return the reader's import path, its version and a hash of its module, for the keys of memos.

    A lambda, a closure, an object and a function of the main script get a random key instead. The files are then read
    on every run, but not tokenized again.
    """
    module, name = sys.modules.get(getattr(reader, "__module__", "")), getattr(reader, "__qualname__", "")
    named = functools.reduce(lambda owner, key: getattr(owner, key, None), name.split("."), module)
    if module and named is reader and module.__name__ not in ("__main__", "__mp_main__"):
        with contextlib.suppress(OSError, AttributeError, TypeError):
            source = Path(inspect.getfile(module)).read_bytes()
            # The file may have been edited since it was imported, so the code that will run counts too.
            return f"{module.__name__}.{name}", version, digest(_running_code(reader.__code__), data=source)
    return uuid.uuid4().hex, version


def _running_code(code: types.CodeType) -> list[Any]:
    inner = (_running_code(each) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return [
        code.co_code,
        code.co_names,
        *(sorted(map(repr, each)) if type(each) is frozenset else each for each in inner),
    ]
