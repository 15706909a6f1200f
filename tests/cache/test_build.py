"""Processes give what threads give, threads take over where processes cannot, and neither leaves anything behind."""

import contextlib
import errno
import gzip
import itertools
import multiprocessing
import os
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import fsspec
import in_workers
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from chats import byte_tokenizer, save, turns
from helpers import (
    BERT,
    GPT2,
    MISTRAL,
    T5,
    SlowTokenizer,
    documents,
    jsonl,
    pieces,
    real_tokenizer,
    rows,
    text,
    write,
    write_pairs,
)
from launch import workers_of

from hf_multifile import BadRecordError, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset
from hf_multifile.cache import build, executors
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.process import DaemonThreads
from hf_multifile.reading import slices

MANY = documents(80, 80, shortest=20)
WRITERS = {
    "a.jsonl": lambda: write("a.jsonl", jsonl(MANY)),
    "a.jsonl.gz": lambda: write("a.jsonl.gz", gzip.compress(jsonl(MANY).encode(), 0)),
    "a.csv": lambda: write("a.csv", "\n".join(["text", *map(text, MANY)])),
    "a.parquet": lambda: pq.write_table(pa.table({"text": list(map(text, MANY))}), "a.parquet", row_group_size=7),
    "*.txt": lambda: [write(f"{at}.txt", text(ids)) for at, ids in enumerate(MANY)],
}


@pytest.fixture(autouse=True)
def processes(monkeypatch, tiny_pieces, tmp_path):
    """Use processes for any corpus. Call it to make changes inside them."""
    use = partial(in_workers.use_processes, in_workers.note_each_piece, setattr=monkeypatch.setattr)
    use()
    monkeypatch.setattr(PieceBuilder, "make", in_workers.noting_make)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield use
    assert workers_of(psutil.Process()) == [] == list((tmp_path / "temporary").glob("hf_multifile*"))


def dataset(files, tokenizer, **options):
    return MultiFileDataset(files, tokenizer, 10**4, chunking="split", add_eos=False, **options)


def tokenizing_pids():
    return {note["pid"] for note in in_workers.notes()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write_long_jobs():
    """Write four files, each of which is one job of about 30 pieces. Return their documents."""
    for at in range(4):
        write(f"{at}.jsonl.gz", gzip.compress(jsonl(MANY[at:]).encode(), 0))
    return [ids for at in range(4) for ids in MANY[at:]]


def write_gzip_files():
    for at in range(8):
        write(f"{at}.jsonl.gz", gzip.compress(jsonl(MANY[at * 10 : at * 10 + 10]).encode(), 0))
    return "*.gz"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("pattern", ["a.jsonl", *map(slow, list(WRITERS)[1:])])
def test_every_format_is_shared_among_light_processes(pattern, tok, cache, processes):
    processes(in_workers.wait_for_each_other, in_workers.make_pieces_slowly)
    WRITERS[pattern]()
    found = dataset(pattern, tok, num_proc=2)
    assert rows(found) == MANY
    assert found.report.files_tokenized == found.report.files
    assert os.getpid() not in tokenizing_pids() and len(tokenizing_pids()) == 2
    assert not any(note["heavy"] for note in in_workers.notes())
    assert rows(dataset(pattern, tok, num_proc=1, token_cache_dir="alone")) == MANY
    assert [path.name for path in pieces(cache)] == [path.name for path in pieces("alone")]


@pytest.mark.parametrize("cores, on_threads", [(1, True), (3, True), slow(2, False)])
def test_num_proc_bounds_the_pieces_in_work(cores, on_threads, tok, monkeypatch, processes):
    processes(in_workers.wait_for_each_other, in_workers.make_pieces_slowly)
    in_workers.make_pieces_slowly(monkeypatch.setattr)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", on_threads)
    assert rows(dataset(write_gzip_files(), tok, num_proc=cores)) == MANY
    notes = in_workers.notes()
    assert max(sum(other["start"] <= note["start"] < other["end"] for other in notes) for note in notes) == cores
    assert (tokenizing_pids() == {os.getpid()}) == on_threads


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, BERT, MISTRAL, T5])
def test_engines_work_in_the_processes_after_they_were_used_here(name):
    tokenizer, item = real_tokenizer(name), "Some words, ---- again ------- and again. " * 100
    expected = tokenizer(item, verbose=False)["input_ids"]
    for cores in (1, 2):
        found = MultiFileDataset(write("a.txt", item), tokenizer, len(expected), num_proc=cores, overwrite_cache=True)
        assert rows(found)[0][:-1] == expected[:-1]
        assert found.report.engine != "tokenizer"
    assert len(tokenizing_pids()) > 1


@pytest.mark.slow
def test_pairs_and_conversations(tok):
    pairs = write_pairs("a.tsv", 100)
    found = MultiFilePairDataset("a.tsv", tok, 99, num_proc=2)
    assert [row[: len(target)] for row, (_, target) in zip(rows(found, "labels"), pairs, strict=True)] == [
        target for _, target in pairs
    ]
    save([turns(f"Say {number}", str(number)) for number in range(50)])
    chat = partial(MultiFileChatDataset, "chat.jsonl", byte_tokenizer(), 200)
    labels = rows(chat(num_proc=2), "labels")
    assert os.getpid() not in tokenizing_pids() and not any(note["heavy"] for note in in_workers.notes())
    assert labels == rows(chat(num_proc=1, token_cache_dir="alone"), "labels")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["remote", "Dataset"])
def test_what_only_this_process_can_read(kind, tok):
    source = datasets.Dataset.from_dict({"text": list(map(text, MANY))})
    if kind == "remote":
        fsspec.filesystem("memory").pipe_file(source := "memory://build/a.jsonl", jsonl(MANY).encode())
    assert rows(dataset(source, tok, num_proc=2)) == MANY
    assert os.getpid() not in tokenizing_pids() and not any(note["heavy"] for note in in_workers.notes())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "*.gz"])
def test_a_sample_is_the_same_on_any_cores(name, tok):
    write_gzip_files() if name == "*.gz" else WRITERS[name]()
    many = dataset(name, tok, take_tokens=2200, num_proc=2)
    assert len(many) and os.getpid() not in tokenizing_pids()
    one = dataset(name, tok, take_tokens=2200, num_proc=1, token_cache_dir="alone")
    assert (rows(many), many.report.files_tokenized) == (rows(one), one.report.files_tokenized)


def test_a_sample_that_ends_before_the_damage_in_a_file_does_not_fail(tok, monkeypatch):
    monkeypatch.setattr(build, "choose_executor", lambda worker, cores, size, files: DaemonThreads(cores))
    monkeypatch.setattr(slices, "PART_BYTES", 40_000)
    in_workers.make_pieces_slowly(monkeypatch.setattr)
    write("a.jsonl.gz", gzip.compress(jsonl(MANY * 30).encode(), 0)[:-9])
    assert rows(dataset("a.jsonl.gz", tok, take_tokens=len(MANY[0]), num_proc=10**4)) == MANY[:1]


@pytest.mark.slow
@pytest.mark.parametrize("name, pack", [("a.jsonl", bytes), ("a.jsonl.gz", lambda data: gzip.compress(data, 0))])
def test_a_bad_record_has_its_line(name, pack, tok):
    write(name, pack((jsonl(MANY) + "{\n" + jsonl(MANY)).encode()))
    with pytest.raises(BadRecordError, match="line 81"):
        len(dataset(name, tok, num_proc=2))


def test_a_stream_gets_the_rows_of_an_unfinished_job(tok, processes):
    processes(in_workers.block_in_the_fifth_piece)
    write_long_jobs()
    stream = iter(MultiFileDataset("*.gz", tok, 8, num_proc=2).stream(2))
    first = next(stream)["input_ids"].tolist()
    stream.close()
    assert text(first) in " </s> ".join(map(text, MANY))


@pytest.mark.slow
def test_the_processes_end_with_the_work_although_nobody_asks_the_stream(tok, processes):
    processes(in_workers.make_pieces_slowly)
    stream = iter(MultiFileDataset(WRITERS["a.jsonl"](), tok, 8, num_proc=2).stream(2))
    next(stream)
    wait_until(lambda: len(workers_of(psutil.Process())) == 2)  # those of the first sample have ended
    wait_until(lambda: not any(thread.name == "hf_multifile" for thread in threading.enumerate()))
    assert workers_of(psutil.Process()) == []
    assert len(list(itertools.islice(stream, 999))) == 999


@pytest.mark.parametrize("is_users_executor", [slow(False), True])
def test_a_users_reader_stays_on_one_thread_of_this_process_and_is_not_pickled(is_users_executor, tok):
    unpicklable = threading.Lock()

    def from_sqlite(stream, name):
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:  # it refuses every other thread
            with unpicklable:
                Path(f"read by {os.getpid()}").touch()
            for line in stream:
                yield connection.execute("select ?", [line.decode()]).fetchone()[0]

    for at in range(8):
        write(f"{at}.db", "\n".join(map(text, MANY[at * 10 : at * 10 + 10])))
    found = dataset("*.db", tok, reader=from_sqlite, reader_version=1, num_proc=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        found.prepare(executor if is_users_executor else None)
    assert rows(found) == MANY and os.getpid() not in tokenizing_pids()
    assert [path.name for path in Path().glob("read by *")] == [f"read by {os.getpid()}"]


def test_a_users_executor_gets_a_bounded_number_of_jobs(tok, monkeypatch):
    class Counting(ThreadPoolExecutor):
        jobs = 0

        def submit(self, *args):
            self.jobs += 1
            return super().submit(*args)

    monkeypatch.setattr(build, "_MAX_JOBS", 5)
    write("a.jsonl", jsonl(MANY) + "{\n" + jsonl(MANY))
    with Counting(2) as executor:
        with pytest.raises(BadRecordError, match="line 81"):
            dataset("a.jsonl", tok).prepare(executor)
        assert executor.jobs == 5


def test_an_executor_that_has_another_cache_is_refused(tok, cache):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, job, worker, *args):
            copy = type(worker).loads(worker.dumps(with_storage_options=True))
            copy.cache.folder = Path("elsewhere")
            return super().submit(job, copy, *args)

    for _ in ("they make the pieces", "they have the pieces"):
        with Elsewhere(1) as executor, pytest.raises(OSError, match="must share the token cache"):
            dataset(write("a.txt", "5 6"), tok).prepare(executor)


@pytest.mark.parametrize("allowed", [0, 1])
def test_threads_take_over_where_processes_cannot_start(allowed, monkeypatch, caplog):
    from loky.backend import fork_exec

    def limited(*args, calls=itertools.count(), real=fork_exec.fork_exec, **options):  # noqa: B008
        if next(calls) >= allowed:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return real(*args, **options)

    monkeypatch.setattr(fork_exec, "fork_exec", limited)
    monkeypatch.setattr(PieceBuilder, "make", in_workers._MAKE)
    save([turns("Say yes", "yes")] * 1000)
    assert len(MultiFileChatDataset("chat.jsonl", byte_tokenizer(), 200, num_proc=2)) == 1000
    assert "processes could not start: BlockingIOError" in caplog.text
    wait_until(lambda: not workers_of(psutil.Process()))


class RefusesToLoad:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("fault", ["does not pickle", slow("does not load"), slow("differs")])
def test_a_tokenizer_that_cannot_be_copied_gets_threads(fault, tok, monkeypatch, caplog):
    if fault == "differs":
        monkeypatch.setattr(type(tok), "eos_token_id", 7, raising=False)
    else:
        tok.extra = threading.Lock() if fault == "does not pickle" else RefusesToLoad()
    assert rows(dataset(WRITERS["a.jsonl"](), tok, num_proc=2)) == MANY
    assert tokenizing_pids() == {os.getpid()} and "Tokenizing on threads" in caplog.text
    if fault != "differs":
        streamed = MultiFileDataset("a.jsonl", tok, 8, token_cache_dir="streamed").stream()
        assert rows(itertools.islice(streamed, 9)) == rows(
            itertools.islice(MultiFileDataset("a.jsonl", tok, 8).stream(), 9)
        )


@pytest.mark.parametrize("name", [slow("a.jsonl"), "a.jsonl.gz"])
def test_a_killed_process_is_an_error_that_names_the_file(name, tok, cache, processes):
    processes(in_workers.die_in_the_fifth_piece)
    WRITERS[name]()
    with pytest.raises(ChildProcessError, match=f"tokenized {name}, perhaps for lack of memory.*lower num_proc"):
        len(dataset(name, tok, num_proc=2))
    assert list(cache.rglob("*.tmp")) == [] == list(cache.glob("*/*/locks/*"))
    kept = {path: path.stat().st_ino for path in pieces(cache)}
    assert rows(dataset(name, tok, num_proc=1)) == MANY
    assert len(kept) >= 4 and {path: path.stat().st_ino for path in kept} == kept


def test_a_process_sends_no_message_in_which_its_death_would_block_the_reader(tok, processes):
    """This also shows that any thread may start the processes."""
    processes(in_workers.die_in_any_message_that_a_pipe_may_divide)
    expected = write_long_jobs()
    assert DaemonThreads(1).submit(rows, dataset("*.gz", tok, num_proc=2)).result(timeout=100) == expected
    assert os.getpid() not in tokenizing_pids()


@pytest.mark.slow
def test_a_pure_python_tokenizer():
    tokenizer = transformers.ByT5Tokenizer()
    assert rows(dataset(WRITERS["a.jsonl"](), tokenizer, num_proc=2)) == tokenizer(list(map(text, MANY)))["input_ids"]
    assert os.getpid() not in tokenizing_pids()


@pytest.mark.parametrize(
    "kind, cores, mebibytes, expected",
    [
        ("engine", 2, 512, None),
        ("engine", 2, 513, 2),
        ("files", 2, 1, 2),
        ("engine", 4, 256, None),
        ("engine", 4, 257, 4),
        ("engine", 200, 400, 51),
        ("python", 1, 10**6, None),
        ("python", 2, 16, None),
        ("python", 2, 17, 2),
        ("chat", 2, 17, 2),
    ],
)
@pytest.mark.mostly_slow
def test_processes_start_only_where_they_repay_it(kind, cores, mebibytes, expected, monkeypatch, cache):
    def noting(worker, cores, size, files):
        chosen.append(executors.choose_executor(worker, cores, mebibytes << 20, 25_001 if kind == "files" else files))
        return DaemonThreads(1)

    monkeypatch.undo()
    monkeypatch.setattr(executors, "Processes", lambda worker, count: count)
    monkeypatch.setattr(build, "choose_executor", noting)
    monkeypatch.chdir(cache.parent / "work")
    chosen, options = [], {"num_proc": cores, "token_cache_dir": cache}
    if kind == "chat":
        save([turns("Say yes", "yes")])
        MultiFileChatDataset("chat.jsonl", byte_tokenizer(), 200, **options).prepare()
    else:
        dataset(write("a.txt", "5"), real_tokenizer(GPT2) if kind != "python" else SlowTokenizer(), **options).prepare()
    assert [None if isinstance(each, DaemonThreads) else each for each in chosen] == [expected]


def test_only_the_text_that_is_left_counts(tok, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        build, "choose_executor", lambda worker, cores, size, files: sizes.append(size) or DaemonThreads(2)
    )
    dataset(WRITERS["a.jsonl"](), tok).prepare()
    dataset(["a.jsonl", write("b.txt", "5 " * 500)], tok).prepare()
    assert sizes == [os.path.getsize("a.jsonl"), 1000]
