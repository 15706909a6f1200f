"""Fills the token cache in the background: one feeder thread hands jobs to one executor.

The cache is the only channel. A job writes pieces and memos, and returns nothing but whether it did its task.
Most tasks go to the executor whole. A big file that cannot be divided, a remote file, and one for a user's reader are
read by a thread of this process, which has the executor store each group of parts.
"""

import contextlib
import os
import queue
import threading
import time
import uuid
from collections import deque
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future

from hf_multifile import compat
from hf_multifile.cache.executors import Processes, choose_executor
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.worker import Group, Worker
from hf_multifile.errors import printable
from hf_multifile.process import DaemonThreads

_MAX_JOBS = 512  # for a user's executor, to which each job carries the tokenizer
_POLL = 0.05  # seconds between looks at what other processes have written
_PAUSE = 0.2  # seconds before a task that another rank holds is tried again
_LONGEST_CLOSE = 10.0  # seconds


class Build:
    """Does the tasks that are added, in the background. The caller reads their memos from the cache.

    `size` and `files` are the expected bytes of text and local files in all tasks. `executor` is the user's, if any.
    """

    def __init__(self, worker: Worker, cores: int, size: int, files: int, executor: Executor | None) -> None:
        self.worker, self.cores = worker, cores
        worker.cache.writer = uuid.uuid4().hex[:12]  # a DataLoader's workers each build with a copy of one Cache
        self._pid, self._started = os.getpid(), time.time()
        self._owns_executor = executor is None
        self._bytes_left = size  # of the tasks that have not started
        self._has_all_tasks = False

        # The feeder changes these, and the caller reads them. Tasks go by their keys.
        self.done: dict[str, int] = {}  # the size of each task that is finished
        self._unfinished: set[str] = set()
        self._failures: dict[str | None, BaseException] = {}  # under None, one that has ended the build
        self._news = threading.Event()

        self._new_tasks: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()  # an empty list just wakes the feeder
        self._jobs: dict[Future, list[Task]] = {}
        self._readers = DaemonThreads(cores)
        self._room_for_groups = threading.Semaphore(cores + 1)  # it bounds the text that all readers have handed on
        self._cancel_exit_hook = compat.call_at_exit(self.close)
        self._feeder = DaemonThreads(1)
        self._feeder.submit(self._run, executor, files)

    @property
    def is_open(self) -> bool:
        """Tell whether the build is still in use. In a fork it is not, since its threads stayed in the parent."""
        return self._pid == os.getpid() and not self.worker.stop.is_set()

    def add(self, tasks: list[Task], is_last: bool) -> None:
        """Queue tasks. After the last, idle workers are ended."""
        self._unfinished.update(task.key for task in tasks)
        self._new_tasks.put(tasks)
        self._has_all_tasks = is_last

    def failure_of(self, task: Task) -> BaseException | None:
        """Return why a memo of this task would be missing for good, or None if it may still come.

        Ask before reading the memo, since every memo that a task wrote before its end can be found by then.
        """
        self._news.clear()
        is_running, folder = task.key in self._unfinished, self.worker.cache.folder
        if (failure := self._failures.get(task.key) or self._failures.get(None)) or is_running:
            return failure
        if self._owns_executor:
            return OSError(f"The token cache at {folder} lost pieces while it was built. Run again.")
        return OSError(f"The executor's workers must share the token cache, {folder}.")

    def wait(self) -> None:
        """Wait for news, or for a moment in which another process may have written a memo."""
        self._news.wait(_POLL)

    def close(self) -> None:
        """End all work now. The finished pieces stay in the cache."""
        if self.is_open:
            self.worker.stop.set()
            self._new_tasks.put([])
            self._feeder.join(_LONGEST_CLOSE)

    def _run(self, users_executor: Executor | None, files: int) -> None:
        """Choose the executor, feed it, and end it. This is the feeder thread."""
        try:
            self._executor = users_executor or choose_executor(self.worker, self.cores, self._bytes_left, files)
            try:
                if isinstance(self._executor, Processes):
                    compat.call_before_pools_are_awaited(self.close)
                self._feed()
            except BrokenExecutor as error:
                if self._owns_executor:
                    raise self._lost_worker() from error
                raise
            finally:
                self._end_jobs()
        except BaseException as error:
            self._failures[None] = error
        finally:
            self._cancel_exit_hook()
            self._news.set()

    def _feed(self) -> None:
        """Start jobs and collect them, until the build is closed or no task is left."""
        todo: deque[Task] = deque()
        held: list[Task] = []  # by other ranks
        retry_at = 0.0
        while self.is_open and (not self._has_all_tasks or self._unfinished):
            if time.monotonic() >= retry_at:
                todo.extendleft(reversed(held))
                held, retry_at = [], time.monotonic() + _PAUSE
            self._start_jobs(todo)
            with contextlib.suppress(queue.Empty):
                todo += self._new_tasks.get(timeout=_POLL)
            for future in [future for future in self._jobs if future.done()]:
                held += self._collect(future)

    def _start_jobs(self, todo: deque[Task]) -> None:
        """Start the first of these tasks, as many as there is room for."""
        wake = self._new_tasks.put  # a user's executor may keep a future, which must not keep the build alive
        while todo and self.is_open:
            is_read_here = self._is_read_here(todo[0])
            is_bounded = self._owns_executor or is_read_here  # nothing tells how much a user's executor can do at once
            if is_bounded and len(self._jobs) >= self.cores:
                return
            count = 1 if is_bounded else (len(self._unfinished) + len(self.done)) // _MAX_JOBS + 1
            tasks = [todo.popleft() for _ in range(min(count, len(todo)))]
            self._bytes_left -= sum(task.text_size for task in tasks)
            if is_read_here:
                future = self._readers.submit(self.worker.do, tasks, self._started, self._hand_on)
            else:
                future = self._executor.submit(Worker.do, self.worker, tasks, self._started)
            self._jobs[future] = tasks
            future.add_done_callback(lambda _: wake([]))

    def _is_read_here(self, task: Task) -> bool:
        """Tell whether a thread of this process reads the task, so that the executor only tokenizes it."""
        if self.worker.reader.options.reader or task.files[0].dataset is not None:
            return True
        # A big task would keep one core busy long after the others have run out of work.
        is_big = task.only is None and len(task.files) <= 2 and task.text_size * self.cores > self._bytes_left
        is_remote = any(file.listed is not None for file in task.files)
        return self._owns_executor and (is_big or is_remote)

    def _hand_on(self, group: Group) -> Future:
        while not self._room_for_groups.acquire(timeout=_PAUSE) and self.is_open:
            pass
        if not self.is_open:
            raise CancelledError
        future, release = self._executor.submit(Worker.store, self.worker, group), self._room_for_groups.release
        future.add_done_callback(lambda _: release())
        return future

    def _collect(self, future: Future) -> list[Task]:
        """Note how a job has ended. Return those of its tasks that are to be tried again."""
        if isinstance(error := future.exception(), BrokenExecutor):
            raise error
        tasks = self._jobs.pop(future)
        count = len(tasks) if error else future.result()
        if error:
            self._failures |= {task.key: error for task in tasks}
        else:
            self.done |= {task.key: task.size for task in tasks[:count]}
        self._unfinished.difference_update(task.key for task in tasks[:count])
        self._bytes_left += sum(task.text_size for task in tasks[count:])
        self._news.set()
        return tasks[count:]

    def _lost_worker(self) -> ChildProcessError:
        """Return the error for a worker that died. loky does not tell which job it had, so all are named."""
        labels = dict.fromkeys(task.label for tasks in self._jobs.values() for task in tasks)
        cause = f"A process ended while it tokenized {printable(' or '.join(labels))}, perhaps for lack of memory"
        return ChildProcessError(f"{cause}. What was finished is kept: run again with a lower num_proc.")

    def _end_jobs(self) -> None:
        """End our executor or take our jobs from the user's, and delete what unfinished jobs left in the cache."""
        if self._owns_executor:
            self._executor.shutdown()
        else:
            for future in self._jobs:
                future.cancel()
        self._readers.shutdown()
        if self._owns_executor and self._jobs:
            self.worker.cache.discard_unfinished([task.key for tasks in self._jobs.values() for task in tasks])
