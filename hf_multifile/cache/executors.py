"""Chooses between threads and processes for tokenizing, and starts the processes.

The processes are new interpreters, never forks. A fork lacks the threads of every native library that its parent has
used, and waits for them for ever. loky starts them without importing the user's script, which needs no main guard.
"""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, wait
from functools import cache, partial
from pathlib import Path
from typing import Any

import loky
import psutil

from hf_multifile.cache.worker import Worker
from hf_multifile.process import WORKER_VARIABLE, DaemonThreads
from hf_multifile.reading import slices
from hf_multifile.tokens.tokenizer import PARALLELISM

logger = logging.getLogger(__name__)

# A process takes seconds to start. Processes repay that on more bytes of text, or more files, than these.
WORTH_PROCESSES = 256 << 20  # with four cores or more; with fewer, threads lose less, so it takes more text
WORTH_PROCESSES_FOR_PYTHON = 16 << 20  # for work that holds the GIL, which threads cannot share
WORTH_PROCESSES_FOR_FILES = 25_000  # opening and parsing each file holds the GIL too
_ENVIRONMENT = {
    WORKER_VARIABLE: "1",
    "PYTHONSAFEPATH": "1",  # files in the working folder must not be taken for modules while Python starts
    # Each process stands for one core.
    PARALLELISM: "false",
    "RAYON_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # transformers 4 imports every framework that it finds, and warns if it finds none.
    "USE_TORCH": "0",
    "USE_TF": "0",
    "USE_FLAX": "0",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    # loky would take a costly part for a leak, and replace the process with a warning.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}


def choose_executor(worker: Worker, cores: int, size: int, files: int) -> Executor:
    """Return processes if they repay their start on this much text and these files, and else threads."""
    count = min(cores, size // slices.PART_BYTES + 2 * files // WORTH_PROCESSES_FOR_FILES + 1)
    # The memos that a read-only cache does not take stay in the process that made them.
    may_start = count > 1 and not multiprocessing.current_process().daemon and not worker.cache.is_read_only()
    if may_start and (
        size * min(cores / 4, 1) > WORTH_PROCESSES
        or files > WORTH_PROCESSES_FOR_FILES
        or (size > WORTH_PROCESSES_FOR_PYTHON and worker.builder.holds_the_gil())
    ):
        try:
            return Processes(worker, count)
        except CancelledError:
            raise
        except Exception as error:  # a limit on processes or memory, or a tokenizer that does not pickle
            logger.warning(f"Tokenizing on threads, which is slower, since processes could not start: {error!r:.300}")
    return DaemonThreads(cores)


class Processes(Executor):
    """Runs jobs in processes that each load a copy of the worker once. The constructor raises if they cannot.

    The copy travels through a temporary folder, and a job returns only a number. A long message in a pipe would block
    this process for ever if its sender died half-way through it.
    """

    def __init__(self, worker: Worker, count: int) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="hf_multifile-"))
        self._pool: Any = None
        try:
            self._start(worker, count)
        except BaseException:
            self.shutdown()
            raise

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return self._pool.submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the processes, whatever they are doing."""
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, worker: Worker, count: int) -> None:
        """Start the processes, and check that one of them has an exact copy of the tokenizers."""
        (self._folder / "worker").write_bytes(worker.dumps(with_storage_options=False))
        handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
        self._pool = loky.ProcessPoolExecutor(
            count,
            job_reducers={Worker: partial(_pickle_as_folder, self._folder)},
            context=loky.backend.get_context("loky"),  # whatever start method the program has set
            initializer=_start_process,
            initargs=(self._folder, os.getpid(), handled),
            env=_ENVIRONMENT,
        )
        trial, expected = self._pool.submit(_fingerprints, worker), _fingerprints(worker)
        while not wait([trial], 0.05).done:
            if worker.stop.is_set():
                raise CancelledError
        if trial.result() != expected:
            raise ValueError("a pickled copy of the tokenizer differs from it")


def _fingerprints(worker: Worker) -> list[str]:
    return [spec.fingerprint() for spec in worker.builder.specs]


def _start_process(folder: Path, parent: int, handled_signals: list[int]) -> None:
    """Set a new process up. The parent alone decides what Ctrl-C or a scheduler's warning signal means."""
    for number in {signal.SIGINT, *handled_signals}:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(folder, parent), daemon=True).start()
    with contextlib.suppress(Exception):  # the first job meets the error again, and reports it
        _load_worker(folder)


def _end_with_parent(folder: Path, parent: int) -> None:
    """End this process once its parent has died, or has deleted the folder because not all processes could start."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and folder.exists():
            time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _pickle_as_folder(folder: Path, worker: Worker) -> tuple:
    """Make a job carry only the name of the folder that holds the worker's copy."""
    return _load_worker, (folder,)


@cache
def _load_worker(folder: Path) -> Worker:
    return Worker.loads((folder / "worker").read_bytes())
