"""Tokenizing in forked processes gives what threads give, and leaves nothing behind."""

import contextlib
import errno
import gzip
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import BERT, GPT2, MISTRAL, SlowTokenizer, documents, jsonl, pieces, real_tokenizer, rows, text, write

from hf_multifile import BadRecordError, MultiFileDataset
from hf_multifile.cache import crew
from hf_multifile.cache.tokenizing import PieceMaker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
MANY = documents(80, 80, shortest=20)
WRITERS = {
    "a.jsonl": lambda: write("a.jsonl", jsonl(MANY)),
    "a.jsonl.gz": lambda: write("a.jsonl.gz", gzip.compress(jsonl(MANY).encode(), 0)),
    "a.csv": lambda: write("a.csv", "\n".join(["text", *map(text, MANY)])),
    "a.parquet": lambda: pq.write_table(pa.table({"text": list(map(text, MANY))}), "a.parquet", row_group_size=7),
    "*.txt": lambda: [write(f"{at}.txt", text(ids)) for at, ids in enumerate(MANY)],
}


@pytest.fixture(autouse=True)
def processes(monkeypatch, tiny_pieces):
    monkeypatch.setattr(crew, "WORTH_PROCESSES", 0)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def spells(monkeypatch, tmp_path):
    """The process, start and end of the making of each piece."""
    make = PieceMaker.make

    def noting(maker, group):
        start = time.monotonic()
        time.sleep(0.03)
        buffers = make(maker, group)
        with open(tmp_path / "spells", "a") as file:
            print(os.getpid(), start, time.monotonic(), file=file)
        return buffers

    monkeypatch.setattr(PieceMaker, "make", noting)
    return lambda: [tuple(map(float, line.split())) for line in (tmp_path / "spells").read_text().splitlines()]


def dataset(files, tokenizer, **options):
    return MultiFileDataset(files, tokenizer, 10**4, chunking="split", add_eos=False, **options)


@pytest.mark.parametrize("pattern", WRITERS)
@pytest.mark.parametrize("cores", [2, 20])
def test_every_format_is_shared_among_the_processes(pattern, cores, tok, spells, cache):
    WRITERS[pattern]()
    found = dataset(pattern, tok, num_proc=cores)
    assert rows(found) == MANY
    assert found.report.files_tokenized == found.report.files
    used = {process for process, _, _ in spells()}
    assert os.getpid() not in used and cores // 2 < len(used) <= cores
    assert rows(dataset(pattern, tok, num_proc=1, token_cache_dir="alone")) == MANY
    assert [path.name for path in pieces(cache)] == [path.name for path in pieces("alone")]


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("forks", [True, False])
def test_num_proc_bounds_the_pieces_in_work(cores, forks, tok, spells, monkeypatch):
    monkeypatch.setattr(crew, "can_fork", lambda: forks)
    for at in range(4):
        write(f"{at}.jsonl.gz", gzip.compress(jsonl(MANY[at * 10 : at * 10 + 10]).encode(), 0))
    assert rows(dataset("*.gz", tok, num_proc=cores)) == MANY[:40]
    assert max(sum(start <= at < end for _, start, end in spells()) for _, at, _ in spells()) == cores


@pytest.mark.parametrize("name", [GPT2, BERT, MISTRAL])
def test_engines_work_in_the_processes_after_they_were_used_here(name):
    tokenizer, item = real_tokenizer(name), "Some words, again and again. " * 200
    expected = tokenizer(item, verbose=False)["input_ids"]
    for cores in (1, 2, 40):  # 40 leaves several to each process
        found = dataset(write("a.txt", item), tokenizer, num_proc=cores, overwrite_cache=True)
        assert rows(found) == [expected]
        assert found.report.engine != "tokenizer"


def test_a_sample_is_the_same_on_any_cores(tok, spells):
    WRITERS["a.parquet"]()
    many = rows(dataset("a.parquet", tok, take_tokens=2000, num_proc=5))
    assert os.getpid() not in {process for process, _, _ in spells()}
    assert many == rows(dataset("a.parquet", tok, take_tokens=2000, num_proc=1, token_cache_dir="alone"))


@pytest.mark.parametrize("name, pack", [("a.jsonl", bytes), ("a.jsonl.gz", lambda data: gzip.compress(data, 0))])
def test_a_bad_record_has_its_line(name, pack, tok):
    write(name, pack((jsonl(MANY) + "{\n" + jsonl(MANY)).encode()))
    with pytest.raises(BadRecordError, match="line 81"):
        len(dataset(name, tok, num_proc=3))


def from_sqlite(stream, name):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:  # it refuses every other thread
        Path(f"read by {os.getpid()}").touch()
        for line in stream:
            yield connection.execute("select ?", [line.decode()]).fetchone()[0]


def test_a_users_reader_stays_on_one_thread_of_this_process(tok):
    for at in range(8):
        write(f"{at}.db", "\n".join(map(text, MANY[at * 10 : at * 10 + 10])))
    assert rows(dataset("*.db", tok, reader=from_sqlite, reader_version=1, num_proc=2)) == MANY
    assert [path.name for path in Path().glob("read by *")] == [f"read by {os.getpid()}"]


def test_threads_take_over_where_no_process_may_start(tok, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    assert rows(dataset(WRITERS["a.jsonl"](), tok, num_proc=3)) == MANY


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_killed_process_is_named_and_its_half_written_piece_is_removed(name, tok, cache, monkeypatch):
    WRITERS[name]()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(ChildProcessError, match="lack of memory.*lower num_proc"):
            len(dataset(name, tok, num_proc=2))
    assert list(cache.rglob("*.tmp")) == []
    assert rows(dataset(name, tok, num_proc=2)) == MANY


def test_a_pure_python_tokenizer():
    assert rows(dataset(WRITERS["a.jsonl"](), SlowTokenizer(), num_proc=3)) == MANY


SCRIPT = """
from helpers import SlowTokenizer
from hf_multifile import MultiFileDataset
from hf_multifile.cache import crew
from hf_multifile.reading import slicing

crew.WORTH_PROCESSES, slicing.PART_BYTES = 0, 400
print("started", flush=True)
print(MultiFileDataset("a.jsonl", SlowTokenizer(), 8, num_proc=2).report.documents, flush=True)
len(MultiFileDataset("a.jsonl", SlowTokenizer(delay=60, offset=1), 8, num_proc=2))
"""


def test_a_script_needs_no_main_guard_and_its_processes_die_with_it():
    WRITERS["a.jsonl"]()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    with subprocess.Popen([sys.executable, write("run.py", SCRIPT)], stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert [script.stdout.readline(), script.stdout.readline()] == [b"started\n", b"80\n"]
            while len(psutil.Process(script.pid).children()) < 2:
                assert script.poll() is None
                time.sleep(0.05)
        finally:
            script.kill()
        assert script.communicate(timeout=30)[0] == b""  # the pipe ends when the last process that holds it does
