"""Getting tasks done: on threads that share them with other processes through the cache, or on an executor."""

import abc
import atexit
import os
import threading
import time
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

from hf_multifile.cache.crew import THREAD_NAME, Crew
from hf_multifile.cache.schema import Memo
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.worker import Result, Worker

_MAX_SUBMISSIONS = 512  # each carries the tokenizer


class Runner(abc.ABC):
    """Does the tasks from `first` on, in any order, and hands out each memo or failure when it is asked for."""

    def __init__(self, worker: Worker, tasks: list[Task]) -> None:
        self.worker, self.tasks, self.pid = worker, tasks, os.getpid()
        self.tokenized: set[int] = set()  # files
        self.progress: dict[int, int] = {}  # bytes read of each task
        self._memos: dict[tuple[int, int], Memo] = {}  # a read-only cache does not get them
        self._failures: dict[int, BaseException] = {}
        self._awaited: set[int] = set()  # tasks whose memos are on disk before the news of what they tokenized is here
        self._news, self._lock = threading.Event(), threading.Lock()
        atexit.register(self.close)

    def memo(self, index: int, number: int) -> Memo | None:
        """Memo `number` of a task, or None if it is still to come. Raises the failure that came in its place."""
        self._news.clear()
        # Asked before the memo is looked for: whatever came before a failure, or the end, is there by then.
        idle, failure = self._is_idle(), self._failures.get(index)
        on_disk = self.worker.cache.read(Memo, self.tasks[index].key, number)
        memo = self._memos.pop((index, number), None if index in self._awaited else on_disk)
        if memo or self.worker.stop.is_set():  # the garbage collector may close a stream at any time
            return memo
        if failure:
            raise failure
        if idle:
            raise OSError(f"The token cache at {self.worker.cache.folder} lost pieces while it was built. Run again.")
        return None

    def wait(self) -> None:
        """Until there is news, or a moment has passed in which another process may have written a memo."""
        self._news.wait(0.05)

    def close(self) -> None:
        """Stop soon. The pieces that are finished stay."""
        atexit.unregister(self.close)
        if self.pid == os.getpid():
            self.worker.stop.set()
            self._end_work()
            self.worker.maker.close()

    @abc.abstractmethod
    def _is_idle(self) -> bool: ...

    @abc.abstractmethod
    def _end_work(self) -> None: ...

    def _keep(self, index: int, number: int, result: Result) -> None:
        with self._lock:
            self.tokenized |= result.tokenized
        self._memos[index, number] = result.memo
        if result.memo.last:
            self.progress[index] = self.tasks[index].size
        self._news.set()


class ThreadRunner(Runner):
    def __init__(self, worker: Worker, tasks: list[Task], first: int) -> None:
        self._crew = Crew(worker, sum(task.size for task in tasks[first:]))
        super().__init__(worker, tasks)
        self._pending, self._started = list(range(first, len(tasks))), time.time()
        self._threads: list[threading.Thread] = []
        for _ in range(min(worker.maker.workers, len(self._pending))):
            thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _is_idle(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _end_work(self) -> None:
        self._crew.close()
        if not threading.current_thread().name.startswith(THREAD_NAME):  # the garbage collector runs on any thread
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        after = -1  # tasks up to this one were found in other hands; come back to them later
        while not self.worker.stop.is_set():
            with self._lock:
                limit = min(self._failures, default=len(self.tasks))  # only earlier tasks can have an earlier error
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
        """False if another process is doing the task."""
        task, cache = self.tasks[index], self.worker.cache
        try:
            if cache.has_task(task.key):
                return True
            with cache.claim(task.key, self._started) as ours:
                if not ours:
                    return False
                if not cache.has_task(task.key):
                    self._awaited.add(index)
                    for number, result in enumerate(self._crew.run(task, partial(self.progress.__setitem__, index))):
                        self._keep(index, number, result)
        except BaseException as error:
            with self._lock:
                self._failures[index] = error
        finally:
            self._news.set()
        return True


class _Outcome(NamedTuple):
    task: int
    results: list[Result]
    failure: Exception | None


class ExecutorRunner(Runner):
    def __init__(self, worker: Worker, tasks: list[Task], first: int, executor: Executor) -> None:
        super().__init__(worker, tasks)
        todo = {
            index: tasks[index] for index in range(first, len(tasks)) if not worker.cache.has_task(tasks[index].key)
        }
        self._awaited.update(todo)
        self._futures: list[Future] = []
        items, step = list(todo.items()), len(todo) // _MAX_SUBMISSIONS + 1
        for share in (dict(items[start : start + step]) for start in range(0, len(items), step)):
            future = executor.submit(_run_elsewhere, worker, share)
            self._futures.append(future)
            future.add_done_callback(partial(self._collect, list(share)))

    def _is_idle(self) -> bool:
        return not self._awaited

    def _end_work(self) -> None:
        for future in list(self._futures):
            future.cancel()

    def _collect(self, indices: list[int], future: Future) -> None:
        cache = self.worker.cache
        try:
            for index, results, failure in future.result():
                for number, result in enumerate(results):
                    if not cache.has_pieces(result.memo.stretch):
                        raise OSError(f"The executor's workers must share the token cache, {cache.folder}.")
                    self._keep(index, number, result)
                if failure:
                    self._failures[index] = failure
        except BaseException as error:
            self._failures[indices[0]] = error
        self._awaited.difference_update(indices)
        self._futures.remove(future)
        self._news.set()


_last_worker: list[Worker] = []  # in an executor's process: loading an engine takes longer than a task


def _run_elsewhere(worker: Worker, tasks: dict[int, Task]) -> list[_Outcome]:
    worker = next((known for known in _last_worker if known.id == worker.id), worker)
    _last_worker[:] = [worker]
    outcomes: list[_Outcome] = []
    for index, task in tasks.items():
        results: list[Result] = []
        try:
            results.extend(worker.run(task))
        except (OSError, ValueError) as error:
            return [*outcomes, _Outcome(index, results, error)]
        outcomes.append(_Outcome(index, results, None))
    return outcomes
