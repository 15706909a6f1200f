"""Scripts that could hang, or leave processes behind. Each runs in a new Python, with a timeout and no main guard."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from helpers import documents, jsonl, pieces, write
from launch import ENVIRONMENT, python, workers_of
from servers import WebServer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses forks and process groups")

AFTER_A_THREAD_POOL = """
import os, torch
os.environ["TOKENIZERS_PARALLELISM"] = "true"
from helpers import MISTRAL, jsonl, real_tokenizer, rows, write
from hf_multifile import MultiFileDataset
from hf_multifile.cache import executors

forks = []
os.register_at_fork(before=lambda: forks.append(1))
tokenizer, stretch, words = real_tokenizer(MISTRAL), "日本語の" * 10_000, "some plain words " * 500
tokenizer(["a", "b"] * 99), torch.ones(999, 999) @ torch.ones(999, 999)

def build(name, copies, **options):
    write(name, jsonl([name + stretch, *[words] * copies]))
    dataset = MultiFileDataset(name, tokenizer, 10**5, chunking="split", add_eos=False, **options)
    found = [dataset[row]["input_ids"].tolist() for row in (0, -1)]
    assert found == tokenizer([name + stretch, words])["input_ids"]
    assert len(dataset) == 1 + copies
    return dataset.report.engine

def in_a_loader(name):
    loader = torch.utils.data.DataLoader([name], None, num_workers=1, multiprocessing_context="fork",
                                         collate_fn=lambda name: build(name, 1), timeout=100)
    return next(iter(loader))

print(in_a_loader("early.jsonl"), build("small.jsonl", 1))
print(build("large.jsonl", 2100, num_proc=2))
executors.WORTH_PROCESSES = 0
print(build("other.jsonl", 2100, num_proc=4), len(forks))
print(in_a_loader("late.jsonl"))
"""


@pytest.mark.slow
def test_builds_after_native_thread_pools_have_started():
    """A fork keeps the fast engine until its parent has started that engine's pool. Only the loader forks."""
    output = python(write("run.py", AFTER_A_THREAD_POOL), timeout=240)
    assert output.splitlines() == ["fastokens fastokens", "fastokens", "fastokens 1", "tokenizer"]


@contextlib.contextmanager
def started(script, *words):
    command = [sys.executable, write("run.py", script), *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    os.mkdir("temporary")
    environment = os.environ | ENVIRONMENT | {"TMPDIR": os.path.abspath("temporary")}
    with subprocess.Popen(command, env=environment, start_new_session=True, text=True, **pipes) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def wait_for_files(pattern, count, child):
    deadline = time.monotonic() + 120
    while len(list(Path("..").glob(pattern))) < count:
        assert child.poll() is None, child.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


BLOCKED_READER = """
import pathlib, threading
from helpers import number_tokenizer
from hf_multifile import MultiFileDataset
from hf_multifile.cache import folder

def read(file, name):
    yield "5 6"
    if not pathlib.Path("../blocked").exists():
        pathlib.Path("../blocked").touch()
        threading.Event().wait()

folder.PATIENCE = 1e9
dataset = MultiFileDataset("a.db", number_tokenizer(), 3, reader=read, reader_version=1)
try:
    len(dataset)
finally:
    print(len(dataset))  # as in a notebook, where the blocked thread lives on
"""


@pytest.mark.slow
def test_ctrl_c_while_a_reader_blocks():
    write("a.db", "any")
    with started(BLOCKED_READER) as child:
        wait_for_files("blocked", 1, child)
        os.killpg(child.pid, signal.SIGINT)
        output, errors = child.communicate(timeout=30)
    assert (bool(child.returncode), output, errors.splitlines()[-1]) == (True, "1\n", "KeyboardInterrupt")


STALLED_DOWNLOADS = """
import sys
from helpers import number_tokenizer
from hf_multifile import MultiFileDataset

len(MultiFileDataset([f"{sys.argv[1]}/{at}.txt" for at in range(3)], number_tokenizer(), 3))
"""


@pytest.mark.slow
def test_ctrl_c_while_parallel_downloads_stall():
    class Stalling(WebServer):
        def send(self, stream, body):
            if body:
                write(stalled, "")
                ended.wait(120)

    stalled, ended = Path("../stalled").absolute(), threading.Event()
    with Stalling().running() as server, started(STALLED_DOWNLOADS, server.url) as child:
        server.files = {f"{at}.txt": b"5 6" for at in range(3)}
        wait_for_files("stalled", 1, child)
        os.killpg(child.pid, signal.SIGINT)
        errors = child.communicate(timeout=30)[1]
        ended.set()
    assert errors.splitlines()[-1] == "KeyboardInterrupt"


BLOCKED_WORKERS = """
import multiprocessing, pathlib, signal, sys, time
import in_workers
from helpers import number_tokenizer
from hf_multifile import MultiFileDataset
from hf_multifile.reading import slices

def leave_a_stream_open():
    global stream
    stream = iter(dataset.stream(2))
    next(stream)
    while not pathlib.Path("../go on").exists():
        time.sleep(0.02)

signal.signal(signal.SIGUSR1, lambda *args: None)
slices.PART_BYTES = 400
in_workers.use_processes(in_workers.block_in_the_fifth_piece)
print("started", flush=True)
dataset = MultiFileDataset("a.jsonl", number_tokenizer(), 8, num_proc=2)
if sys.argv[1] == "stream":
    leave_a_stream_open()
elif sys.argv[1] == "stream in a child":
    multiprocessing.get_context("fork").Process(target=leave_a_stream_open).start()
else:
    len(dataset)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill", "stream", "stream in a child"])
def test_busy_workers_end_with_their_parent(ending, cache):
    write("a.jsonl", jsonl(documents(400)))
    with started(BLOCKED_WORKERS, ending) as child:
        wait_for_files("blocked *", 2, child)
        workers = workers_of(psutil.Process(child.pid))
        for worker in workers:  # as a scheduler's warning, which the script handles
            worker.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        assert len(workers_of(psutil.Process(child.pid))) == 2
        if ending == "Ctrl-C":
            os.killpg(child.pid, signal.SIGINT)
        elif ending == "kill":
            child.kill()
        else:
            write("../go on", "")
        output, errors = child.communicate(timeout=30)  # the pipes end when the last process that holds them does
    assert (output, child.returncode == 0) == ("started\n", ending.startswith("stream"))
    assert len(pieces(cache)) == 8 + 2 * ending.startswith("stream")  # whose first sample has two
    assert list(Path("temporary").glob("hf_multifile*")) == []
    if ending != "kill":
        assert list(cache.rglob("*.tmp")) == []
        assert errors.count("Traceback") == (ending == "Ctrl-C") and "Warning" not in errors
