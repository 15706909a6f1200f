"""Processes that build one cache, and processes that die doing so."""

import copy
import gzip
import json
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import filelock
import in_workers
import pytest
from helpers import SlowTokenizer, documents, jsonl, pieces, rows, write

from hf_multifile import BadRecordError, MultiFileDataset
from hf_multifile.cache import build
from hf_multifile.cache.folder import Cache
from hf_multifile.cache.worker import Worker
from hf_multifile.cli import main
from hf_multifile.data.rows import table_of
from hf_multifile.process import DaemonThreads
from hf_multifile.reading import slices

DOCUMENTS = documents(400)
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def corpus(tiny_pieces):
    write("c/big.jsonl", jsonl(DOCUMENTS[:300]))
    write("c/zipped.jsonl.gz", gzip.compress(jsonl(DOCUMENTS[300:]).encode()))


def read(tokenizer=None, **options):
    return MultiFileDataset("c", tokenizer or SlowTokenizer(1e-4), 99, chunking="split", add_eos=False, **options)


def start(name, **options):
    def work():
        written, write_piece = [], Cache.write_piece
        Cache.write_piece = lambda self, piece, buffers: written.append(piece) or write_piece(self, piece, buffers)
        write(name, json.dumps({"rows": rows(read(num_proc=1, **options)), "written": written}))

    process = fork.Process(target=work)
    process.start()
    return process


def wait_for_pieces(cache, count, process):
    while len(pieces(cache)) < count and process.is_alive():
        time.sleep(0.001)


def results(processes):
    for process in processes.values():
        process.join(120)
    return [json.loads(Path(name).read_text()) for name in processes]


@pytest.mark.parametrize("moments", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_at_any_moment(moments):
    rng, clean = random.Random(0), read(token_cache_dir="clean")
    total = (clean.prepare(), len(pieces("clean")))[1]
    for moment in range(moments):
        folder = f"cache{moment}"
        process = start("unused", token_cache_dir=folder)
        wait_for_pieces(folder, rng.randrange(total - 3), process)
        time.sleep(rng.random() * 0.01)
        process.kill()
        process.join()
        kept = {path: path.stat().st_ino for path in pieces(folder)}
        again = read(token_cache_dir=folder)
        assert (rows(again), again.fingerprint) == (DOCUMENTS, clean.fingerprint)
        assert {path: path.stat().st_ino for path in kept} == kept


@pytest.mark.ranks
@pytest.mark.parametrize("locks", ["work", "raise", pytest.param("time out", marks=pytest.mark.slow), "succeed"])
def test_four_processes_agree(locks, monkeypatch):
    def acquire(self, **options):
        if locks != "succeed":
            raise filelock.Timeout("lock") if locks == "time out" else OSError("no locks here")

    if locks != "work":
        monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
        monkeypatch.setattr("hf_multifile.cache.folder.PATIENCE", 0.2)
    found = results(
        {f"result{n}": start(f"result{n}", tokenizer=SlowTokenizer(1e-3 if locks == "work" else 0)) for n in range(4)}
    )
    assert all(result["rows"] == DOCUMENTS for result in found)
    if locks == "work":
        written = [piece for result in found for piece in result["written"]]
        assert len(written) == len(set(written))
        assert sum(bool(result["written"]) for result in found) > 2  # two files, so the big one was shared


@pytest.mark.slow
@pytest.mark.ranks
def test_ranks_with_processes_of_their_own_share_the_work(tok, monkeypatch):
    in_workers.use_processes(in_workers.make_pieces_slowly, setattr=monkeypatch.setattr)
    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(rows, [read(copy.deepcopy(tok), num_proc=2) for _ in range(2)])) == [DOCUMENTS] * 2
    assert len(in_workers.notes()) == len(pieces(os.environ["HF_MULTIFILE_CACHE"]))


@pytest.mark.ranks
def test_the_others_finish_a_killed_process_work(cache):
    processes = {f"result{n}": start(f"result{n}", tokenizer=SlowTokenizer(1e-3)) for n in range(4)}
    wait_for_pieces(cache, 8, processes["result0"])
    os.kill(processes.pop("result0").pid, signal.SIGKILL)
    assert [result["rows"] for result in results(processes)] == [DOCUMENTS] * 3


def test_a_failed_task_that_another_rank_has_done_is_no_error(tok, monkeypatch):
    def fail_while_another_succeeds(worker, *args, real=Worker.run):
        real(worker, *args)
        raise OSError("only here")

    monkeypatch.setattr(Worker, "run", fail_while_another_succeeds)
    monkeypatch.setattr(build.Build, "wait", lambda self: time.sleep(0.3))
    found = DaemonThreads(1).submit(rows, read(tok, num_proc=1)).result(timeout=30)
    assert found == rows(read(tok, token_cache_dir="other"))


def test_closing_a_build_keeps_what_a_copy_of_its_corpus_is_writing(tok, monkeypatch):
    """Each worker of a DataLoader has such a copy."""

    def fsync(descriptor):
        writing.release()
        go_on.wait(30)

    writing, go_on = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(os, "fsync", fsync)
    (corpus,) = table_of(dataset := read(tok, num_proc=1)).corpora
    corpus.open()
    other = copy.deepcopy(corpus)
    for each in (corpus, other):
        each.advance()
        assert writing.acquire(timeout=30)
    other.stop()
    go_on.set()
    assert rows(dataset) == DOCUMENTS


@pytest.mark.parametrize("make", [ThreadPoolExecutor, lambda count: ProcessPoolExecutor(count, fork)])
def test_prepare_on_an_executor(make, tok):
    with make(2) as executor:
        dataset = read(tok)
        assert dataset.prepare(executor).files_tokenized == 2
        assert rows(dataset) == DOCUMENTS
        write("c/big.jsonl", jsonl(DOCUMENTS) + "broken")
        with pytest.raises(BadRecordError, match="big.jsonl, line 401"):
            read(tok).prepare(executor)


def test_prepare_on_a_dask_cluster(tok, monkeypatch, capsys):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(slices, "PART_BYTES", 8 << 20)  # as in the workers
    tok.save_pretrained("tok")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        monkeypatch.setattr(build, "choose_executor", lambda *args: pytest.fail("tokenized here"))
        dataset = read(tok)
        assert (dataset.prepare(client.get_executor()).files_tokenized, rows(dataset)) == (2, DOCUMENTS)
        flags = "--tokenizer tok --train_data_files c --block_size 9 --token_cache_dir other --json"
        assert main(["prepare", *flags.split(), "--dask_scheduler", cluster.scheduler_address]) == 0
    assert json.loads(capsys.readouterr().out)["train"]["report"]["files_tokenized"] == 2
