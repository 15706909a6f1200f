"""Processes for work that holds the GIL. They are forked, since a spawned one would import the user's script."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_function: list[Callable[[Any], Any]] = []  # in a process of a pool


class ForkedPool:
    """Its processes start when it is first used, and each inherits `function`. `size` is 1 where none can start."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
        self.function, self.size = function, size if can_fork else 1
        self._pool: ProcessPoolExecutor | None = None
        self._starting = threading.Lock()

    def map(self, items: Iterable[Any]) -> Iterator[Any]:
        """All items are handed out at once."""
        with self._starting:
            context = multiprocessing.get_context("fork")
            self._pool = self._pool or ProcessPoolExecutor(self.size, context, _start, (self.function,))
            return self._pool.map(_call, items)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _function[:] = [function]
    gc.freeze()  # a collection would copy the parent's whole heap
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=die_with_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function[0](item)
