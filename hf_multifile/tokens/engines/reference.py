"""The tokenizer itself, as the engine against which the others are checked."""

import threading

from hf_multifile.tokens.definition import Backend, Definition
from hf_multifile.tokens.engines.base import Engine
from hf_multifile.tokens.forking import ForkedPool
from hf_multifile.tokens.ragged import Ragged, flatten, join


class Reference(Engine):
    """A fast tokenizer uses every core on its own; a pure-Python one gets a pool of processes."""

    name = "tokenizer"
    batch_chars = 1 << 20

    def __init__(self, definition: Definition, workers: int, lock: threading.Lock) -> None:
        self.definition = definition
        self.lock = lock  # a call changes a tokenizer's padding and language state
        self.pool = ForkedPool(lambda texts: flatten(definition.call(texts)), 1 if definition.is_fast else workers)

    @property
    def backend(self) -> Backend:
        with self.lock:
            return self.definition.backend

    def encode(self, texts: list[str]) -> Ragged:
        if not texts:
            return flatten([])
        with self.lock:
            if self.pool.size > 1 and sum(map(len, texts)) >= 1 << 16:
                step = -(-len(texts) // (4 * self.pool.size))
                return join(list(self.pool.map(texts[i : i + step] for i in range(0, len(texts), step))))
            rows = self.definition.call(texts)
        return flatten(rows)

    def close(self) -> None:
        self.pool.close()
