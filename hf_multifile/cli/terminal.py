"""What reaches the terminal or a script. A file's name or content can steer neither."""

import contextlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

from hf_multifile.errors import printable

BOLD, DIM, GREEN, YELLOW = 1, 2, 32, 33


class Style(NamedTuple):
    """What stdout can show."""

    has_colour: bool
    has_unicode: bool
    width: int

    @classmethod
    def of_stdout(cls) -> "Style":
        is_terminal = sys.stdout.isatty()
        has_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = min(max(shutil.get_terminal_size().columns, 60), 120) if is_terminal else 100
        return cls(has_colour, "utf" in (sys.stdout.encoding or "utf-8").lower(), width)

    def paint(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self.has_colour and text else text

    def symbol(self, wanted: str, in_ascii: str) -> str:
        return wanted if self.has_unicode else in_ascii


def as_json(value: Any) -> str:
    """In ASCII, and without the lone surrogates of undecodable file names, which strict parsers refuse."""

    def encodable(value: Any) -> Any:
        if isinstance(value, dict):
            return {encodable(key): encodable(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(encodable, value))
        return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

    return json.dumps(encodable(value), indent=2)


def tell(message: str) -> None:
    """On stderr, above the progress bar."""
    tqdm.write("hf-multifile: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(printable(record.getMessage()))


@contextlib.contextmanager
def telling_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("hf_multifile"), _Teller(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
