"""Changes that tests make inside the worker processes, which inherit no monkeypatch. It imports no heavy library."""

import json
import os
import select
import signal
import sys
import time
from functools import partial, partialmethod
from multiprocessing.connection import Connection
from pathlib import Path

from hf_multifile.cache import executors
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.reading import slices
from hf_multifile.tokens import encoder

_START, _MAKE = executors._start_process, PieceBuilder.make


def use_processes(*changes, setattr=setattr):
    """Have any corpus tokenized in processes, with this process's size of parts. Each of them first calls `changes`."""
    setattr(executors, "WORTH_PROCESSES", -1)
    setattr(executors, "_start_process", partial(_start, slices.PART_BYTES, encoder.SEGMENT_CHARS, changes))


def use_parts(part_bytes, segment_chars, *_):
    slices.PART_BYTES, encoder.SEGMENT_CHARS = part_bytes, segment_chars


def _start(part_bytes, segment_chars, changes, *args):
    use_parts(part_bytes, segment_chars)
    for change in changes:
        change()
    _START(*args)


def noting_make(builder, parts, delay=0.0):
    start = time.monotonic()
    time.sleep(delay)
    buffers = _MAKE(builder, parts)
    heavy = sorted({"torch", "datasets"} & set(sys.modules))
    with open("../notes", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "start": start, "end": time.monotonic(), "heavy": heavy}) + "\n")
    return buffers


def note_each_piece():
    PieceBuilder.make = noting_make


def make_pieces_slowly(setattr=setattr):
    """Take long enough over each piece for all workers to get some."""
    setattr(PieceBuilder, "make", partialmethod(noting_make, delay=0.02))


def notes():
    """Return the process, start, end and heavy imports of the making of each piece."""
    return list(map(json.loads, Path("../notes").read_text().splitlines()))


def wait_for_each_other():
    """Start no job before two processes have loaded the tokenizer, so that both get work."""
    load = executors._load_worker

    def loading(folder):
        worker = load(folder)
        Path(f"../ready {os.getpid()}").touch()
        while len(list(Path("..").glob("ready *"))) < 2:
            time.sleep(0.01)
        return worker

    executors._load_worker = loading


def die_in_the_fifth_piece():
    calls = iter(range(4))
    os.fsync = lambda file: next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL)


def die_in_any_message_that_a_pipe_may_divide():
    def send(connection, data, real=Connection._send):
        if len(data) > select.PIPE_BUF:
            real(connection, data[: select.PIPE_BUF])
            os.kill(os.getpid(), signal.SIGKILL)
        real(connection, data)

    Connection._send = send


def block_in_the_fifth_piece():
    calls = iter(range(4))

    def fsync(file):
        if next(calls, None) is None:
            Path(f"../blocked {os.getpid()}").touch()
            time.sleep(600)

    os.fsync = fsync
