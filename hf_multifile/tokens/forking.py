"""Processes for work that holds the GIL.

They are forked, since a spawned one would import the user's script, which a notebook or a script without a main guard
does not allow. They never touch torch, so CUDA may have started. Each has a socket of its own, which the thread that
wants something of it writes and reads: no thread or pipe carries the traffic of all.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, NoReturn

PARALLELISM = "TOKENIZERS_PARALLELISM"


def can_fork() -> bool:
    return hasattr(os, "fork") and not multiprocessing.current_process().daemon


class _End(NamedTuple):
    """A process's last word on a request."""

    error: BaseException | None = None
    trace: str = ""


class _Channel:
    def __init__(self, end: socket.socket) -> None:
        self.end, self.incoming = end, end.makefile("rb")

    def write(self, data: bytes) -> None:
        self.end.sendall(data)

    def send(self, message: Any) -> None:
        pickle.dump(message, self, protocol=5)  # it hands large buffers to `write` uncopied

    def receive(self) -> Any:
        return pickle.load(self.incoming)

    def close(self) -> None:
        self.incoming.close()
        self.end.close()


class ForkedPool:
    """Processes that each inherit `owner`. They start when it is first used, and any thread may use it.

    A request is a function that pickles by name, such as a method of the owner's class. It is given the owner first.
    """

    def __init__(self, owner: Any, size: int) -> None:
        self.owner, self.size = owner, size
        self._lock, self._parent, self._closed = threading.RLock(), 0, False
        self._children: list[int] = []
        self._idle: queue.SimpleQueue[_Channel | None] = queue.SimpleQueue()

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise CancelledError
            if self._parent != os.getpid():  # those that a fork has inherited are not its own
                self._parent, self._children, self._idle = os.getpid(), [], queue.SimpleQueue()
                try:
                    for _ in range(self.size):
                        self._fork()
                except BaseException:
                    self.close()
                    raise

    def stream(self, function: Callable[..., Iterable[Any]], *args: Any) -> Iterator[Any]:
        """What `function` yields in a free process. One that is left before its end is lost to the pool."""
        self.start()
        channel, answer = self._idle.get(), None
        try:
            if channel is None:
                raise EOFError
            channel.send((function, args))
            while not isinstance(answer := channel.receive(), _End):
                yield answer
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            if self._closed:
                raise CancelledError from None
            cause = "A process that tokenizes has ended, perhaps for lack of memory"
            raise ChildProcessError(f"{cause}. What it finished is kept: run again with a lower num_proc.") from error
        finally:
            if channel and not isinstance(answer, _End):
                channel.close()
            self._idle.put(channel if isinstance(answer, _End) else None)
        if answer.error:
            raise answer.error from ChildProcessError(answer.trace)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        (result,) = self.stream(_once, function, *args)
        return result

    def map(self, function: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """All items are handed out at once."""
        self.start()
        threads = ThreadPoolExecutor(self.size)
        results = threads.map(partial(self.call, function), items)
        threads.shutdown(wait=False)
        return results

    def close(self) -> None:
        """Ends the processes at once. Those who wait for one get a CancelledError."""
        with self._lock:
            self._closed, children, self._children = True, self._children, []
        if self._parent != os.getpid():
            return
        for child in children:
            with contextlib.suppress(ProcessLookupError):  # a program that ignores SIGCHLD keeps no ended child
                os.kill(child, signal.SIGKILL)  # type: ignore[attr-defined]  # Windows has no children here
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
        with contextlib.suppress(queue.Empty):
            while True:
                if channel := self._idle.get_nowait():
                    channel.close()
        self._idle.put(None)

    def _fork(self) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.settimeout(None)  # whatever default the program has set
        if not (child := os.fork()):  # type: ignore[attr-defined]  # callers ask `can_fork` first
            ours.close()
            _serve(self.owner, _Channel(theirs), self._parent)
        theirs.close()
        self._children.append(child)
        self._idle.put(_Channel(ours))


def _once(owner: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    return [function(owner, *args)]


def _serve(owner: Any, channel: _Channel, parent: int) -> NoReturn:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    try:
        gc.freeze()  # a collection would copy the parent's whole heap
        os.environ[PARALLELISM] = "false"
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():  # the parent decides what Ctrl-C, or a scheduler's warning, means
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=die_with_parent, daemon=True).start()
        while True:
            _answer(owner, channel, *channel.receive())
    finally:
        os._exit(0)


def _answer(owner: Any, channel: _Channel, function: Callable[..., Iterable[Any]], args: tuple) -> None:
    try:
        for item in function(owner, *args):
            channel.send(item)
    except BaseException as error:
        channel.send(_End(_portable(error), traceback.format_exc()))
    else:
        channel.send(_End())


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
