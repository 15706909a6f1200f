"""The tokenizer itself, as the engine against which the others are checked."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

from hf_multifile.tokens.definition import Backend, Definition
from hf_multifile.tokens.engines.base import Engine
from hf_multifile.tokens.ragged import Ragged, flatten, join


class Reference(Engine):
    """A fast tokenizer uses every core on its own; a pure-Python one gets a pool of processes."""

    name = "tokenizer"
    batch_chars = 1 << 20

    def __init__(self, definition: Definition, workers: int, lock: threading.Lock) -> None:
        self.definition = definition
        self.lock = lock  # a call changes a tokenizer's padding and language state
        can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
        self.workers = workers if can_fork and not definition.is_fast else 1
        self.pool: ProcessPoolExecutor | None = None

    @property
    def backend(self) -> Backend:
        with self.lock:
            return self.definition.backend

    def encode(self, texts: list[str]) -> Ragged:
        if not texts:
            return flatten([])
        with self.lock:
            if self.workers == 1 or sum(map(len, texts)) < 1 << 16:
                rows = self.definition.call(texts)
            else:
                # Forked, because a spawned process would import the user's script again.
                context, state = multiprocessing.get_context("fork"), (self.definition,)
                self.pool = self.pool or ProcessPoolExecutor(self.workers, context, _start_worker, state)
                step = -(-len(texts) // (4 * self.workers))
                return join(list(self.pool.map(_encode, (texts[i : i + step] for i in range(0, len(texts), step)))))
        return flatten(rows)

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


_definition: list[Definition] = []  # in a process of the pool


def _start_worker(definition: Definition) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _definition[:] = [definition]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=die_with_parent, daemon=True).start()


def _encode(texts: list[str]) -> Ragged:
    return flatten(_definition[0].call(texts))
