"""Getting tasks done: on threads that share them with other processes through the cache, or on an executor."""

import atexit
import os
import threading
import time
from concurrent.futures import Executor, Future
from functools import partial

from hf_multifile.tokens.cache import Memo
from hf_multifile.tokens.tasks import Task
from hf_multifile.tokens.worker import Worker

PATIENCE = 60.0  # seconds without a new piece from anyone, after which a lock counts as stale
_MAX_THREADS = 8  # each holds a piece in memory, and the engines spread over the cores by themselves
_MAX_SUBMISSIONS = 512  # each carries the tokenizer

Outcome = tuple[int, list[tuple[Memo, set[int]]], Exception | None]


class Build:
    """Work in progress on the tasks from `first` on. Its results and failures wait here for the corpus to take them."""

    def __init__(self, worker: Worker, tasks: list[Task], first: int, executor: Executor | None) -> None:
        self.worker, self.tasks, self.pid = worker, tasks, os.getpid()
        self.memos: dict[tuple[int, int], Memo] = {}
        self.failures: dict[int, BaseException] = {}
        self.tokenized: set[int] = set()
        self.progress: dict[int, int] = {}  # bytes read of each task
        self.awaited: set[int] = set()  # tasks on an executor, whose memos appear before their results come back
        self.news = threading.Event()
        self._pending, self._lock = list(range(first, len(tasks))), threading.Lock()
        self._started = time.time()
        self._futures: list[Future] = []
        self._threads: list[threading.Thread] = []
        atexit.register(self.close)
        if executor is None:
            for _ in range(min(worker.workers, _MAX_THREADS, len(self._pending))):
                self._threads.append(threading.Thread(target=self._work, name="hf_multifile", daemon=True))
                self._threads[-1].start()
            return
        todo = [(index, tasks[index]) for index in self._pending if not worker.cache.has_task(tasks[index].key)]
        self.awaited.update(index for index, _ in todo)
        step = len(todo) // _MAX_SUBMISSIONS + 1
        for start in range(0, len(todo), step):
            self._futures.append(executor.submit(_run_elsewhere, worker, todo[start : start + step]))
            self._futures[-1].add_done_callback(partial(self._collect, todo[start : start + step]))

    @property
    def idle(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads) and not self._futures

    def close(self) -> None:
        """Stop soon and wait for the threads. The pieces that are finished stay."""
        atexit.unregister(self.close)
        if self.pid != os.getpid():
            return
        self.worker.stop.set()
        for future in list(self._futures):
            future.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self.worker.close()

    def _keep(self, index: int, number: int, memo: Memo, tokenized: set[int]) -> None:
        with self._lock:
            self.tokenized |= tokenized
        self.memos[index, number] = memo
        if memo["last"]:
            self.progress[index] = self.tasks[index].size
        self.news.set()

    def _work(self) -> None:
        after = -1  # tasks up to this one were found in other hands; come back to them later
        while not self.worker.stop.is_set():
            with self._lock:
                limit = min(self.failures, default=len(self.tasks))  # only earlier tasks can have an earlier error
                if not self._pending or self._pending[0] > limit:
                    return
                index = next((index for index in self._pending if after < index < limit), None)
                if index is not None:
                    self._pending.remove(index)
            if index is None:
                after = -1
                self.worker.stop.wait(0.05)
            elif self._attempt(index):
                after = -1
            else:
                after = index
                with self._lock:
                    self._pending = sorted([index, *self._pending])

    def _attempt(self, index: int) -> bool:
        task, cache = self.tasks[index], self.worker.cache
        try:
            if cache.has_task(task.key):
                return True
            with cache.claim(task.key) as ours:
                if not ours and time.time() - max(self._started, cache.last_write()) < PATIENCE:
                    return False
                if not cache.has_task(task.key):
                    for number, result in enumerate(self.worker.run(task, partial(self.progress.__setitem__, index))):
                        self._keep(index, number, *result)
        except BaseException as error:
            with self._lock:
                self.failures[index] = error
        finally:
            self.news.set()
        return True

    def _collect(self, tasks: list[tuple[int, Task]], future: Future) -> None:
        try:
            for index, results, error in future.result():
                for number, (memo, tokenized) in enumerate(results):
                    if not self.worker.cache.has_pieces(memo):
                        raise OSError(f"The executor's workers must share the token cache, {self.worker.cache.folder}.")
                    self._keep(index, number, memo, tokenized)
                if error:
                    self.failures[index] = error
        except BaseException as failure:
            self.failures[tasks[0][0]] = failure
        self.awaited.difference_update([index for index, _ in tasks])
        self._futures.remove(future)
        self.news.set()


_last_worker: list[Worker] = []  # in an executor's process: loading an engine takes longer than a task


def _run_elsewhere(worker: Worker, tasks: list[tuple[int, Task]]) -> list[Outcome]:
    worker = next((known for known in _last_worker if known.id == worker.id), worker)
    _last_worker[:] = [worker]
    outcomes: list[Outcome] = []
    for index, task in tasks:
        results: list[tuple[Memo, set[int]]] = []
        try:
            results.extend(worker.run(task))
        except (OSError, ValueError) as error:
            return [*outcomes, (index, results, error)]
        outcomes.append((index, results, None))
    return outcomes
