"""Keeping `num_proc` cores busy with tasks.

Decoding, parsing and handing text to an engine hold the GIL for a quarter of the time, so threads alone stop gaining at
four cores. A corpus that repays it is therefore tokenized in forked processes, which inherit the loaded engine.

A task is done in one of two ways. One that is a small share of the work runs whole on one core. Any other is read by
one thread, which hands each group of parts to whichever core is free.
"""

import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from hf_multifile.cache.folder import Cache
from hf_multifile.cache.placing import Group, PlacedGroup
from hf_multifile.cache.tasks import Task
from hf_multifile.cache.worker import Result, Worker
from hf_multifile.reading import slicing
from hf_multifile.tokens.forking import ForkedPool, can_fork

THREAD_NAME = "hf_multifile"
WORTH_PROCESSES = 16 << 20  # bytes


class Crew:
    """Does tasks of about `size` bytes in all, for any number of calling threads. Close it to end the work."""

    def __init__(self, worker: Worker, size: int) -> None:
        self.worker, self.cores = worker, worker.maker.workers
        self._left, self._begun = size, itertools.count()
        self._free_cores = threading.Semaphore(self.cores)
        self._threads = ThreadPoolExecutor(self.cores, THREAD_NAME)
        self._pool: ForkedPool | None = None
        processes = min(self.cores, size // slicing.PART_BYTES + 1)
        # On macOS the system's own libraries do not survive a fork.
        if processes > 1 and size > WORTH_PROCESSES and sys.platform == "linux" and can_fork():
            self._fork(processes)

    def run(self, task: Task, progress: Callable[[int], None] = lambda size: None) -> Iterator[Result]:
        """As `Worker.run`. Take all that it yields."""
        is_small = task.only is not None or len(task.files) > 2 or task.size * self.cores <= self._left
        is_local = all(file.listed is None for file in task.files)
        self._left -= task.size
        if not self._pool and next(self._begun) == 0:
            self.worker.maker.warm_up()  # so that the engine loads while the other threads read
        if not (is_small and is_local):
            readers = self.cores // 4 if is_local else 0
            yield from self.worker.run(task, progress, partial(self._spread, is_local), readers)
            return
        with self._free_cores:
            # A user's reader may hold connections and threads, which a fork does not copy.
            if self._pool and not self.worker.reader.options.reader:
                for result, read in self._pool.stream(_run_whole, task):
                    progress(read)
                    yield result
            else:
                yield from self.worker.run(task, progress, partial(map, self._place))

    def close(self) -> None:
        """Those who are in `run` soon get a CancelledError. The pieces that are finished stay."""
        self.worker.stop.set()
        self._threads.shutdown(wait=False)
        if self._pool:
            self._pool.close()
            self._pool.owner.maker.close()
            self._pool.owner.cache.discard_unfinished()

    def _fork(self, processes: int) -> None:
        """Where there are fewer parts than cores, each process has several cores for its engine."""
        cache, maker = self.worker.cache, self.worker.maker.sized(self.cores // processes)
        inherited = Worker(Cache(cache.folder, cache.not_before), self.worker.reader, maker)
        maker.load_engines()
        inherited.placer.homes()
        pool = ForkedPool(inherited, processes)
        with contextlib.suppress(OSError):  # at a limit on processes, open files or memory, threads do the work
            pool.start()
            self._pool = pool

    def _place(self, group: Group) -> PlacedGroup:
        return self._pool.call(_place, group) if self._pool else self.worker.placer.place(group)

    def _spread(self, is_local: bool, groups: Generator[Group, None, None]) -> Iterator[PlacedGroup]:
        """Reading a local file takes a core, and waiting for a download does not."""

        def read() -> None:
            try:
                with contextlib.closing(groups):
                    while not ended.is_set():
                        with self._free_cores if is_local else contextlib.nullcontext():
                            group = next(groups)
                        self._free_cores.acquire()
                        placing.put(self._start_placing(group))
                        if group.last:
                            return
                        del group
            except BaseException as error:
                placing.put(error)

        placing: queue.SimpleQueue[Future[PlacedGroup] | BaseException] = queue.SimpleQueue()
        ended, reader = threading.Event(), threading.Thread(target=read, name=THREAD_NAME, daemon=True)
        reader.start()
        try:
            while not isinstance(future := placing.get(), BaseException):
                yield (placed := future.result())
                if placed.last:
                    return
            raise future
        finally:
            ended.set()
            reader.join()

    def _start_placing(self, group: Group) -> Future[PlacedGroup]:
        """On a core that the caller has taken."""
        try:
            future = self._threads.submit(self._place, group)
        except RuntimeError:  # the crew is closed, or the interpreter is ending
            self._free_cores.release()
            raise
        future.add_done_callback(lambda _: self._free_cores.release())
        return future


def _run_whole(worker: Worker, task: Task) -> Iterator[tuple[Result, int]]:
    """Each result with the bytes that are read by then."""
    read = [0]
    for result in worker.run(task, read.append):
        yield result, read[-1]


def _place(worker: Worker, group: Group) -> PlacedGroup:
    return worker.placer.place(group)
