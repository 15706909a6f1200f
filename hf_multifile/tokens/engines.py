"""Engines turn a list of texts into one flat array of ids and the number of ids of each text."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, Protocol

import fastokens._native
import numpy as np
import orjson

from hf_multifile.tokens import definition

Ragged = tuple[np.ndarray, np.ndarray]  # ids (unsigned), counts (int64)


class Engine(Protocol):
    name: str
    batch_chars: int  # how much text to hand over at once

    def encode(self, texts: list[str]) -> Ragged: ...

    def close(self) -> None: ...


def flatten(rows: Sequence[Sequence[int]]) -> Ragged:
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(itertools.chain.from_iterable(rows), np.uint32, counts.sum()), counts


def narrow(ids: np.ndarray) -> np.ndarray:
    """In two bytes each, if every id fits."""
    return ids.astype("<u2" if ids.max(initial=0) < 1 << 16 else "<u4", copy=False)


def join(batches: Sequence[Ragged]) -> Ragged:
    if len(batches) < 2:
        return batches[0] if batches else flatten([])
    return np.concatenate([ids for ids, _ in batches]), np.concatenate([counts for _, counts in batches])


def take(ragged: Ragged, rows: np.ndarray) -> Ragged:
    """The given rows, in the given order."""
    ids, counts = ragged
    starts, wanted = (np.cumsum(counts) - counts)[rows], counts[rows]
    index = np.repeat(starts - (np.cumsum(wanted) - wanted), wanted)
    index += np.arange(len(index))
    return ids[index], wanted


def equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first[0], second[0]) and np.array_equal(first[1], second[1])


class Fastokens:
    """Byte-level BPE in Rust, on every core. Raises if it cannot load the tokenizer."""

    name = "fastokens"
    batch_chars = 3 << 20

    def __init__(self, steps: dict[str, Any], model: str, split_special_tokens: bool) -> None:
        parsed = orjson.loads(model)
        if not any(
            " " in token for token in parsed.get("vocab", ())
        ):  # merges as strings load in two thirds of the time
            parsed["merges"] = [
                merge if isinstance(merge, str) else " ".join(merge) for merge in parsed.get("merges", ())
            ]
        self.backend = fastokens._native.Tokenizer.from_json_str(orjson.dumps(steps | {"model": parsed}).decode())
        self.split_special_tokens = split_special_tokens
        # It spreads each call over the cores. Calls from several threads are no faster, and take more memory.
        self.caller = ThreadPoolExecutor(1)

    def encode(self, texts: list[str]) -> Ragged:
        call = self.caller.submit(self.backend.encode_batch_flat, texts, False, self.split_special_tokens)
        ids, offsets = call.result()
        return narrow(np.frombuffer(ids, "<u4")), np.diff(np.frombuffer(offsets, "<i8"))

    def close(self) -> None:
        self.caller.shutdown()


class Reference:
    """The tokenizer itself. A fast one uses every core on its own; a pure-Python one gets a pool of processes."""

    name = "tokenizer"
    batch_chars = 1 << 20

    def __init__(self, tokenizer: Any, target: bool, workers: int, lock: threading.Lock) -> None:
        self.tokenizer, self.target = tokenizer, target
        self.lock = lock  # a call changes a tokenizer's padding and language state
        can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
        self.workers = workers if can_fork and not hasattr(tokenizer, "backend_tokenizer") else 1
        self.pool: ProcessPoolExecutor | None = None

    def encode(self, texts: list[str]) -> Ragged:
        if not texts:
            return flatten([])
        with self.lock:
            if self.workers == 1 or sum(map(len, texts)) < 1 << 16:
                rows = definition.call(self.tokenizer, texts, self.target)
            else:
                # Forked, because a spawned process would import the user's script again.
                context, state = multiprocessing.get_context("fork"), (self.tokenizer, self.target)
                self.pool = self.pool or ProcessPoolExecutor(self.workers, context, _start_worker, state)
                step = -(-len(texts) // (4 * self.workers))
                return join(list(self.pool.map(_encode, (texts[i : i + step] for i in range(0, len(texts), step)))))
        return flatten(rows)

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


_worker_state: list[Any] = []


def _start_worker(tokenizer: Any, target: bool) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _worker_state[:] = tokenizer, target
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=die_with_parent, daemon=True).start()


def _encode(texts: list[str]) -> Ragged:
    return flatten(definition.call(_worker_state[0], texts, _worker_state[1]))
