"""Shows how far a corpus is tokenized: as a bar on a terminal or in a notebook, and as a few lines in a log.

A thread of its own does the drawing, so that the clock moves while the caller waits for a download.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

FIRST_LINE = 10.0  # seconds before a log gets a line; each further one comes when the time has doubled
_LONGEST_SILENCE = 1800.0
_FRAME = 0.2
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")  # the first that is set counts
_LINE = "{desc}: {percentage:.0f}% {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"

# A process that is forked in the middle of a frame would find stderr locked for good.
_DRAWING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_DRAWING.acquire, after_in_parent=_DRAWING.release, after_in_child=_DRAWING.release)


@contextlib.contextmanager
def showing(
    total: int, done: int = 0, unit: str = "B", title: str = "Tokenizing", is_wanted: bool = True
) -> Iterator["Progress"]:
    """Draw progress during the block: only on the first rank, and not if transformers' progress bars are off."""
    if sys.stderr is None or not is_wanted or not _is_first_rank() or not _are_bars_on():
        yield Progress(total, done, unit)
        return
    progress = (Bar if _is_interactive() else Progress)(total, done, unit, title)
    ended = threading.Event()

    def follow() -> None:
        while not ended.wait(_FRAME):
            with _DRAWING:
                progress.draw()

    thread = threading.Thread(target=follow, name="hf_multifile progress", daemon=True)
    thread.start()
    has_failed = True
    try:
        yield progress
        has_failed = False
    finally:
        ended.set()
        thread.join()
        progress.close(has_failed)


class Progress:
    """Counts bytes of the files, or tokens, and draws them as lines of a log. A `total` of 0 is unknown."""

    def __init__(self, total: int, done: int, unit: str, title: str = "Tokenizing") -> None:
        self.title, self.total, self.done = title, total or None, done
        # What the cache had at the start counts for neither the rate nor the time left.
        self.style: dict[str, Any] = {"total": self.total, "initial": done, "unit": unit, "unit_scale": True}
        self.start = time.monotonic()
        self.due = FIRST_LINE

    def move_to(self, done: int) -> None:
        """Set the amount to show, which never goes back and never passes the total."""
        self.done = max(self.done, min(done, self.total or done))

    def draw(self) -> None:
        if (elapsed := time.monotonic() - self.start) >= self.due:
            self.due = elapsed + min(elapsed, _LONGEST_SILENCE)
            layout = _LINE if self.total else None
            line = tqdm.format_meter(self.done, elapsed=elapsed, prefix=self.title, bar_format=layout, **self.style)
            with contextlib.suppress(OSError, ValueError):  # a full or closed log must not end the run
                print(line, file=sys.stderr, flush=True)

    def close(self, has_failed: bool) -> None:
        if not has_failed:
            self.due = 0
            self.draw()


class Bar(Progress):
    def __init__(self, total: int, done: int, unit: str, title: str) -> None:
        super().__init__(total, done, unit, title)
        self.shown = done
        # Pieces end in bursts, so the rate is that of the whole run.
        pace = {"smoothing": 0, "miniters": 0, "mininterval": 0}
        self.bar = tqdm(desc=self.title, dynamic_ncols=True, **self.style, **pace)

    def draw(self) -> None:
        step = self.done - self.shown
        self.bar.update(step)
        self.shown += step

    def close(self, has_failed: bool) -> None:
        self.draw()
        self.bar.close()


def _are_bars_on() -> bool:
    """Obey the switch of transformers, without importing that for a command that does not need it."""
    logging = sys.modules.get("transformers.utils.logging")
    return logging.is_progress_bar_enabled() if logging else not are_progress_bars_disabled()


def _is_first_rank() -> bool:
    ranks = (os.environ.get(name, "") for name in _RANKS)
    return int(next(filter(str.isdecimal, ranks), 0)) == 0


def _is_interactive() -> bool:
    """Tell whether stderr can redraw a line, as a terminal's and a notebook's can."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or bool(getattr(sys.stderr, "isatty", bool)())
