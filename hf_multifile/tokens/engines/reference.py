"""The tokenizer itself, as the engine against which the others are checked."""

import os
import threading

import numpy as np

from hf_multifile.cores import visible_cores
from hf_multifile.tokens.definition import Backend, Definition
from hf_multifile.tokens.engines.base import Engine
from hf_multifile.tokens.forking import PARALLELISM, ForkedPool, can_fork
from hf_multifile.tokens.ragged import Ragged, flatten, join, put

_OFF = ("", "off", "false", "f", "no", "n", "0")  # as the tokenizers library reads its switch
_WORTH_A_PROCESS = 1 << 16  # characters


class Reference(Engine):
    """A fast tokenizer takes every core, and a pure-Python one takes one. Processes give it any other number."""

    name = "tokenizer"
    batch_chars = 1 << 20

    def __init__(self, definition: Definition, workers: int, lock: threading.Lock) -> None:
        self.definition, self.workers = definition, workers
        self.lock = lock  # a call changes a tokenizer's padding and language state
        self.pool = ForkedPool(definition, workers)

    @property
    def backend(self) -> Backend:
        with self.lock:
            return self.definition.backend

    def encode(self, texts: list[str]) -> Ragged:
        if not texts:
            return flatten([])
        with self.lock:
            if self._own_threads() != self.workers and can_fork() and sum(map(len, texts)) >= _WORTH_A_PROCESS:
                step = -(-len(texts) // (4 * self.workers))
                return join(list(self.pool.map(_encode, (texts[at : at + step] for at in range(0, len(texts), step)))))
            rows = self.definition.call(texts)
        return flatten(rows)

    def redo(self, result: Ragged, texts: list[str], rows: np.ndarray) -> Ragged:
        """Another engine's result, with the tokenizer's own ids for these of the texts."""
        if not len(rows):
            return result
        groups = np.split(rows, np.flatnonzero(np.diff(np.cumsum([len(texts[at]) for at in rows]) >> 20)) + 1)
        return put(result, rows, join([self.encode([texts[at] for at in group]) for group in groups]))

    def close(self) -> None:
        self.pool.close()

    def _own_threads(self) -> int:
        is_parallel = self.definition.is_fast and os.environ.get(PARALLELISM, "true").lower() not in _OFF
        return visible_cores() if is_parallel else 1


def _encode(definition: Definition, texts: list[str]) -> Ragged:
    return flatten(definition.call(texts))
