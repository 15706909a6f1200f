"""One process computes an array, and all others map it: with several ranks, after a kill, and in any cache."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import GPT2, documents, jsonl, real_tokenizer, rows, write

from hf_multifile import MultiFileDataset, mix
from hf_multifile.cache import arrays
from hf_multifile.cache.arrays import Store, verify_arrays
from hf_multifile.cache.folder import folders, prune
from hf_multifile.data import documents as documents_module
from hf_multifile.tokens import encoder


def counting(calls, seconds=0.0):
    def compute():
        calls.append(1)
        time.sleep(seconds)
        yield {"a": [1, 2], "b": [7]}
        yield {"a": [3]}

    return compute


def get(store, calls, key="key", seconds=0.0):
    return {
        name: array.tolist()
        for name, array in store.get(key, counting(calls, seconds), a="i8", b="u1", c="i4").arrays.items()
    }


EXPECTED = {"a": [1, 2, 3], "b": [7], "c": []}


def test_those_who_ask_at_once_wait_for_the_first(tmp_path):
    calls = []
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: get(Store(tmp_path), calls, seconds=0.2), range(4))) == [EXPECTED] * 4
    assert len(calls) == 1 and len(os.listdir(tmp_path / "arrays")) == 1


def test_jobs_are_shared_out(tmp_path):
    def ask(calls):
        return len(
            list(Store(tmp_path).share_out({str(key): counting(calls, 0.1) for key in range(6)}, a="i8", b="u1"))
        )

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, calls := [[], []])) == [6, 6]
    assert sum(map(len, calls)) == 6 and all(calls)


KILLED = """
import os, pathlib, signal, sys
from hf_multifile.cache.arrays import Store
def compute():
    yield {"a": range(10**6)}
    os.kill(os.getpid(), signal.SIGKILL)
Store(pathlib.Path(sys.argv[1])).get("key", compute, a="i8", b="u1", c="i4")
"""


def test_a_killed_process_leaves_nothing_that_counts(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    assert get(Store(tmp_path), []) == EXPECTED
    for path in tmp_path.glob("arrays/*.*"):
        os.utime(path, (1, 1))
    assert prune(tmp_path, 30) >= 7 * 10**6 and len(os.listdir(tmp_path / "arrays")) == 1


def test_a_cut_file_is_made_again_and_verify_finds_a_flipped_bit(tmp_path):
    get(Store(tmp_path), calls := [])
    (path,) = tmp_path.glob("arrays/*")
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        assert get(Store(tmp_path), calls) == EXPECTED and path.read_bytes() == whole
    assert verify_arrays(tmp_path, delete_all=False) == []
    path.write_bytes(b"\x09" + whole[1:])
    assert verify_arrays(tmp_path, delete_all=False) == [path] and not path.exists()


def split_mix(tok):
    sources = [MultiFileDataset(f"{at}.jsonl", tok, 8) for at in range(2)]
    return mix(sources, [1, 2]).deduplicate().train_test_split(0.2)["train"]


@pytest.fixture
def files():
    for at in range(2):
        write(f"{at}.jsonl", jsonl(documents(60, seed=at)))


@pytest.mark.parametrize("has_own_folder", [True, False])
def test_a_read_only_cache_keeps_its_arrays_elsewhere(has_own_folder, files, tok, cache, tmp_path, monkeypatch):
    def read_only(*args, dir, real=tempfile.TemporaryFile, **options):
        if Path(dir).is_relative_to(cache if has_own_folder else tmp_path):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(*args, dir=dir, **options)

    expected = rows(split_mix(tok))
    shutil.rmtree(folders(None)[0] / "arrays")
    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    monkeypatch.setattr(arrays, "DEFAULT_FOLDER", tmp_path / "own")
    assert rows(split_mix(tok)) == expected and not list(cache.glob("*/*/arrays/*"))
    assert bool(list(tmp_path.glob("own/*/*/arrays/*"))) == has_own_folder


def test_a_dataset_serves_on_while_its_arrays_are_pruned(files, tok):
    expected = rows(dataset := split_mix(tok))
    for path in folders(None)[0].glob("arrays/*"):
        os.utime(path, (1, 1))
    assert prune(folders(None)[0], 30) > 0 and not list(folders(None)[0].glob("arrays/*"))
    assert rows(dataset) == expected == rows(split_mix(tok))


def test_all_sources_share_one_limit_of_maps(tok, tiny_pieces, monkeypatch, cache):
    monkeypatch.setattr(documents_module, "_MAX_MAPS", 10)
    texts = [documents(100, seed=at) for at in range(6)]
    mixed = mix(
        [
            MultiFileDataset(write(f"{at}.jsonl", jsonl(each)), tok, 32, chunking="split")
            for at, each in enumerate(texts)
        ]
    )
    assert sorted(row[:-1] for row in rows(mixed)) == sorted(sum(texts, []))
    assert (
        Path("/proc/self/maps").read_text().count(f"{folders(None)[0]}/pieces")
        <= 10
        < len(list(cache.glob("*/*/pieces/*")))
    )


def test_the_sources_of_a_mix_load_their_engine_once(monkeypatch):
    loads, choose = [], encoder.choose_engine
    monkeypatch.setattr(encoder, "choose_engine", lambda fallback: loads.append(1) or choose(fallback))
    texts = [f"Line number {at}." for at in range(5)]
    mixed = mix(
        [
            MultiFileDataset(write(f"{at}.txt", each), real_tokenizer(GPT2), 32, chunking="split")
            for at, each in enumerate(texts)
        ]
    )
    assert [row[:-1] for row in rows(mixed)] == real_tokenizer(GPT2)(texts)["input_ids"] and len(loads) == 1
