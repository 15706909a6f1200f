import errno
import functools
import gzip
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading

import in_workers
import pytest
import torch
from helpers import SlowTokenizer, documents, jsonl, number_tokenizer, pieces, rows, text, write
from launch import ENVIRONMENT

from hf_multifile import BadRecordError, MultiFileDataset
from hf_multifile.reading import slices
from hf_multifile.tokens import encoder

DOCUMENTS = documents(400)


@pytest.fixture(autouse=True)
def corpus(tiny_pieces):
    write("c/a.jsonl.gz", gzip.compress(jsonl(DOCUMENTS[:200]).encode()))
    write("c/b.jsonl", jsonl(DOCUMENTS[200:]))


def head(stream, count):
    return rows(itertools.islice(stream, count))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hf_multifile"]


def numbered(count, size):
    return [list(range(10 + size * at, 10 + size * at + size)) for at in range(count)]


def first_pass(stream, tokens):
    """Return the ids of the rows up to the one that makes them so many."""
    served = []
    for item in stream:
        served.append([id_ for id_ in item["input_ids"].tolist() if id_ >= 10])
        if (tokens := tokens - len(served[-1])) <= 0:
            return served


@pytest.mark.parametrize("options", [{"chunking": "split"}, {"chunking": "pack"}, {"mlm": True, "chunking": "split"}])
@pytest.mark.mostly_slow
def test_each_pass_serves_every_token_once_in_an_order_that_ignores_timing(options, cache):
    def stream(seed=0):
        return MultiFileDataset("d", number_tokenizer("<s> $A </s>", 4000), 16, **options).stream(4, seed=seed)

    write("d/a.jsonl.gz", gzip.compress(jsonl(numbered(400, 7)[:30]).encode()))
    write("d/b.jsonl", jsonl(numbered(400, 7)[30:]))
    ids = sum(cold := first_pass(stream(), 5600), [])
    assert sorted(ids[:2800]) == sorted(ids[2800:]) == list(range(10, 2810)) and ids[:2800] != ids[2800:]
    assert first_pass(stream(), 5600) == cold != first_pass(stream(1), 5600)
    for path in pieces(cache)[::2]:
        path.unlink()
    assert first_pass(stream(), 5600) == cold


def test_files_that_are_sorted_by_kind_are_sampled_from_all_over():
    for at, ids in enumerate(numbered(100, 31)):
        write(f"d/{at:03}.txt", text(ids))
    start = sum(head(MultiFileDataset("d", number_tokenizer(size=4000), 16).stream(40), 40), [])
    assert 0.25 < sum(id_ > 1560 for id_ in start) / len(start) < 0.75


def test_parts_of_one_huge_file_give_whole_sections_and_no_token_twice(monkeypatch):
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 70_000)
    write("huge.txt", "".join(f"{text(ids)}\n" for ids in numbered(9000, 10)))
    stream = MultiFileDataset("huge.txt", number_tokenizer(size=91_000), 128, drop_remainder=False).stream(20)
    served = first_pass(stream, 90_000)
    assert sorted(sum(served, [])) == list(range(10, 90_010))
    assert all(row == list(range(row[0], row[0] + len(row))) for row in served if row)
    assert max(sum(served[:20], [])) - min(sum(served[:20], [])) < 45_000  # it has started on some parts alone


def test_it_yields_before_tokenizing_ends(cache):
    stream = iter(MultiFileDataset("c", SlowTokenizer(2e-3), 16, num_proc=1).stream(4))
    next(stream)
    stream.close()
    assert 0 < len(pieces(cache)) < 15
    assert our_threads() == []


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_share_a_pass(context, tok):
    dataset = MultiFileDataset("c", tok, 16)
    # The workers of a fork server get a pickle, and would not inherit the size of parts, which decides the samples.
    start = functools.partial(in_workers.use_parts, slices.PART_BYTES, encoder.SEGMENT_CHARS)
    options = {"num_workers": 2, "multiprocessing_context": context, "worker_init_fn": start}
    loader = torch.utils.data.DataLoader(dataset.stream(8), None, **options)
    assert head(loader, 600) == head(MultiFileDataset("c", tok, 16).stream(8), 600)


def test_an_error_in_the_background_stops_the_stream_before_its_rows_are_due(tok, monkeypatch):
    def serve(error, message):
        served = 0
        with pytest.raises(error, match=message):
            for served, _ in enumerate(MultiFileDataset("c", tok, 2).stream(2)):  # noqa: B007
                for thread in our_threads():
                    thread.join()
        assert served < 40
        assert our_threads() == []

    def fsync(descriptor, calls=itertools.count()):  # noqa: B008
        if next(calls) > 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        serve(OSError, "No space left")
    write("c/z.jsonl", "broken")
    serve(BadRecordError, "z.jsonl, line 1")


def test_a_stream_goes_on_once_the_file_is_fixed(tok):
    write("c/z.jsonl", "broken")
    stream = MultiFileDataset("c", tok, 16).stream(8)
    with pytest.raises(BadRecordError):
        head(stream, 900)
    write("c/z.jsonl", jsonl(DOCUMENTS[:9]))
    write("c/b.jsonl", jsonl(DOCUMENTS[300:]))
    assert head(stream, 900) == head(MultiFileDataset("c", tok, 16).stream(8), 900)


def test_a_tokenizer_that_changes_half_way_is_refused():
    tokenizer = SlowTokenizer(2e-3)
    dataset = MultiFileDataset("c", tokenizer, 16, num_proc=1)
    head(dataset.stream(2), 1)
    tokenizer.offset = 1
    with pytest.raises(ValueError, match="tokenizer was changed"):
        dataset.prepare()


ENDING = """
import atexit, os, psutil, sys, threading, time
atexit.register(lambda: print("left", [t.name for t in threading.enumerate() if t.name == "hf_multifile"],
                              workers_of(psutil.Process()), flush=True))
import in_workers
from helpers import number_tokenizer
from launch import workers_of
from hf_multifile import MultiFileDataset
from hf_multifile.reading import slices

slices.PART_BYTES = 90_000
in_workers.use_processes(lambda: setattr(os, "fsync", lambda file: time.sleep(0.2)))
stream = iter(MultiFileDataset("big.jsonl", number_tokenizer(), 16, num_proc=2).stream(4))
next(stream)
while len(workers_of(psutil.Process())) < 2:  # those of the first sample have ended
    time.sleep(0.02)
print("started", len(workers_of(psutil.Process())), flush=True)
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [False, True])
def test_ctrl_c_and_exit_leave_nothing_behind(interrupt, cache):
    write("big.jsonl", jsonl(documents(6000, 400)))
    command = [sys.executable, write("script.py", ENDING), str(60 * interrupt)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True, **pipes) as child:
        assert child.stdout.readline() == b"started 2\n"
        if interrupt:
            os.killpg(child.pid, signal.SIGINT)
        assert child.stdout.read() == b"left [] []\n"
        assert b"Exception ignored" not in child.stderr.read()
    assert bool(child.returncode) == interrupt
    assert 0 < len(pieces(cache)) < 30
    assert list(cache.rglob("*.tmp")) == []


def test_a_pickled_stream_serves_the_same_rows(tok):
    stream = MultiFileDataset("c", tok, 16).stream(8)
    assert head(stream, 300) == head(pickle.loads(pickle.dumps(stream)), 300)


def test_a_split_streams_once_all_is_tokenized(tok):
    train = MultiFileDataset("c", tok, 16).train_test_split(0.1)["train"]
    assert sorted(head(train.stream(2), len(train))) == sorted(rows(train))
    with pytest.raises(ValueError, match="too few for one row"):
        head(MultiFileDataset("c", tok, 10**6).stream(), 1)
