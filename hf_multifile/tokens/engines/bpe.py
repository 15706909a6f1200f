"""An engine for byte-level BPE: fastokens, on threads of ours.

Each thread that runs fastokens remembers the words it has seen, in up to about 100 MB that only the thread's end frees.
The threads of fastokens' own pool never end. So it is kept off them, and ours are replaced before they have seen much.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import fastokens
import numpy as np
import orjson

from hf_multifile.tokens.engines.base import Batch, Done, Engine
from hf_multifile.tokens.engines.reference import Reference
from hf_multifile.tokens.ragged import Ragged, narrow

_POOL_SIZE = "FASTOKENS_BPE_THREADS"
LIFETIME = 32  # batches for each thread; twice as many take an eighth more memory


def load(steps: dict[str, Any], model: dict[str, Any]) -> fastokens.Tokenizer:
    """Raises ValueError if fastokens does not take this tokenizer."""
    merges = [" ".join(pair) for pair in model.get("merges", ())]
    if merges and "".join(merges).count(" ") == len(merges):  # as "a b" they load faster than as ["a", "b"]
        model["merges"] = merges
    return fastokens.Tokenizer.from_json_str(orjson.dumps(steps | {"model": model}).decode())


class Fastokens(Engine):
    """`encode` works on the calling thread, so the bulk of the text should come through `map`."""

    name = "fastokens"
    batch_chars = 512 << 10

    def __init__(self, reference: Reference) -> None:
        steps, model = reference.backend.steps, orjson.loads(reference.backend.model)
        self.backend = load(self.adapted(steps, model), model)
        self.split_special_tokens = reference.definition.tokenizer.split_special_tokens
        self.size = reference.workers
        self.threads, self.batches, self.lock = ThreadPoolExecutor(self.size), 0, threading.Lock()
        if _POOL_SIZE not in os.environ:  # a process reads it once, at its first batch; child processes need not see it
            os.environ[_POOL_SIZE] = "1"
            self.encode(["", ""])
            os.environ.pop(_POOL_SIZE, None)

    def adapted(self, steps: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """The steps before the model, as fastokens is given them."""
        return steps

    def encode(self, texts: list[str]) -> Ragged:
        ids, offsets = self.backend.encode_batch_flat(texts, False, self.split_special_tokens)
        return narrow(np.frombuffer(ids, "<u4")), np.diff(np.frombuffer(offsets, "<i8"))

    def map(self, work: Callable[[Batch], Done], batches: list[Batch]) -> list[Done]:
        with self.lock:
            if self.batches >= self.size * LIFETIME:
                self.threads.shutdown()
                self.threads, self.batches = ThreadPoolExecutor(self.size), 0
            self.batches += len(batches)
            futures = [self.threads.submit(work, batch) for batch in batches]
        wait(futures)  # waking for each result would take the GIL from those who work
        return [future.result() for future in futures]

    def close(self) -> None:
        self.threads.shutdown()
