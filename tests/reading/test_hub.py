import gzip
import random
import threading
from pathlib import Path

import datasets
import fsspec
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import documents, jsonl, number_tokenizer, rows, text
from samples import DOCUMENTS, FORMATS, read
from servers import DROP

from hf_multifile import read_documents
from hf_multifile.reading import hub as hub_module
from hf_multifile.reading.remote import Stores

ROOT = "hf://datasets/me/data"


def shards(many):
    return {f"data/part-{at}.jsonl": jsonl([ids]).encode() for at, ids in enumerate(many)}


def test_only_the_listing_calls_the_api_and_a_push_changes_nothing(hub, tok, several_parts):
    hub.push(shards(DOCUMENTS[:30]) | {"data/z.jsonl": jsonl(DOCUMENTS[30:]).encode()})
    first, dataset = hub.head, read(f"{ROOT}/data/*.jsonl", tok)
    hub.push(shards(DOCUMENTS[5:10]))
    assert (rows(dataset), hub.api_calls) == (DOCUMENTS, 2)
    assert dataset.locate(0) == [(f"{ROOT}/data/part-0.jsonl", 1)]
    assert rows(read(ROOT, tok)) == rows(read(f"{ROOT}/**/*.jsonl", tok)) == DOCUMENTS[5:10]
    assert rows(read(f"{ROOT}@{first}/data", tok)) == DOCUMENTS
    hub.requests.clear()
    assert len(read([f"{ROOT}/data/part-{at}.jsonl" for at in range(5)], tok).files) + hub.api_calls == 5 + 2


def test_formats_that_seek(hub, tok, tiny_pieces):
    hub.push({name: FORMATS[name] for name in ("a.parquet", "a.zip")})
    assert rows(read(ROOT, tok)) == DOCUMENTS * 2


def test_what_is_not_there(hub, tok):
    hub.push(shards(DOCUMENTS[:1]))
    for url, message in (f"{ROOT}/no/*", "No file matches"), (f"{ROOT}@v9/*", "'v9'"), (f"{ROOT}2", "private"):
        with pytest.raises(FileNotFoundError, match=message):
            read(url, tok)


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_many_files_under_a_rate_limit_and_random_failures(count, hub, tok):
    many, rng, window = documents(count), random.Random(0), []
    hub.page_size = count // 2

    def trouble(request):
        window[:] = [at for at in window if at > hub.clock - 300] + [hub.clock]
        if len(window) > count // 4:
            return 429, {"RateLimit": '"resolvers";r=0;t=300'}
        return rng.choices([None, (429, {}), DROP], [90, 5, 5])[0]

    hub.push(shards(many))
    hub.trouble = trouble
    assert rows(read(f"{ROOT}/data/*.jsonl", tok)) == many
    assert len(hub.requests) > 1.05 * count
    hub.trouble = lambda request: None
    hub.requests.clear()
    assert rows(read(f"{ROOT}/data/*.jsonl", tok)) == many
    assert len(hub.requests) == hub.api_calls == 3  # the commit, and two pages


def test_load_dataset_passes_its_token_on(hub, tok):
    hub.push(shards(DOCUMENTS[:3]))
    hub.token = "hf_private"
    options = {"tokenizer": tok, "block_size": 99, "chunking": "split", "add_eos": False, "cache_dir": "arrow"}
    loaded = datasets.load_dataset("hf_multifile", data_files=f"{ROOT}/data/*.jsonl", token=hub.token, **options)
    assert list(loaded["train"]["input_ids"]) == DOCUMENTS[:3]


def test_a_repository_in_braces_that_is_not_found_is_an_error(hub, tok):
    hub.push(shards(DOCUMENTS[:1]))
    for url in "hf://datasets/me/{data,closed}/data/*.jsonl", ROOT + "@{main,v9}/data/*.jsonl":
        with pytest.raises(FileNotFoundError, match="cannot be listed: the repository or its revision"):
            read(url, tok)
    assert rows(read(ROOT + "/{data,absent}/*.{jsonl,csv}", tok)) == DOCUMENTS[:1]


@pytest.fixture
def set_offline(monkeypatch):
    return lambda is_offline: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)


def test_offline_the_listing_comes_from_the_cache(hub, tok, set_offline, caplog):
    state = b'{"_data_files": [{"filename": "a.arrow"}]}'
    saved = {"saved/a.arrow": FORMATS["stream.arrow"], "saved/state.json": state}
    hub.push(shards(DOCUMENTS[:9]) | saved | {"data/x.py": b"5"})
    cases = [
        (f"{ROOT}/data", {}),
        (f"{ROOT}@{hub.head}/data/*.jsonl", {"exclude": "part-0*"}),
        (ROOT + "/data/part-{0..8}.jsonl", {"take_tokens": 20}),
        (f"{ROOT}/saved", {}),
    ]

    def outcome(url, options):
        dataset = read(url, tok, **options)
        return rows(dataset), dataset.fingerprint, dataset.files, dataset.report.files_left_out

    online = [outcome(*case) for case in cases]
    hub.push(shards(DOCUMENTS[9:12]))
    read(f"{ROOT}/data", tok)  # it lists the new commit, but tokenizes nothing
    hub.requests.clear()
    set_offline(True)
    for (url, options), expected in zip(cases, online, strict=True):
        caplog.clear()
        assert outcome(url, options) == expected
        assert ("as it was last prepared" in caplog.text) == ("@" not in url)
    assert (online[0][0], hub.requests) == (DOCUMENTS[:9], [])
    set_offline(False)
    assert rows(read(f"{ROOT}/data", tok)) == DOCUMENTS[9:12]
    set_offline(True)
    assert rows(read(f"{ROOT}/data", tok)) == DOCUMENTS[9:12]


def test_offline_what_was_not_prepared_is_an_error(hub, tok, set_offline, cache):
    hub.push(shards(DOCUMENTS[:2]))
    len(read(ROOT, tok))
    set_offline(True)
    with pytest.raises(ConnectionError, match="no listing of hf://datasets/me/data/data.*hf-multifile prepare"):
        read(f"{ROOT}/data", tok)
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE is set"):
        read_documents(ROOT)
    with pytest.raises(ConnectionError, match="part-0.jsonl.*lacks its tokens"):
        len(read(ROOT, number_tokenizer(size=101), on_bad_file="skip"))
    next(cache.glob("v1/listings/*")).write_bytes(b"[[")
    with pytest.raises(ConnectionError, match="no listing of"):
        read(ROOT, tok)


@pytest.fixture
def vault():
    """Return the options with which vault://, a store in memory, was opened."""
    seen = []

    class Vault(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "vault", False, {}, [""]

        def __init__(self, **options):
            seen.append(options)
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("vault://").strip("/")

    fsspec.register_implementation("vault", Vault, clobber=True)
    Vault().pipe("/a.txt", b"7")
    seen.clear()
    return seen


@pytest.mark.parametrize(
    "options, for_vault",
    [
        ({"token": "hf_private"}, {}),
        ({"hf": {"token": "hf_private"}, "token": "own"}, {"token": "own"}),
        ({"token": "hf_private", "vault": {"token": "own"}, "s3": {"key": "other"}}, {"token": "own"}),
    ],
)
def test_a_token_goes_only_to_its_own_store(options, for_vault, hub, tok, vault):
    hub.push({"a.txt": b"5"})
    hub.token = "hf_private"
    urls = [f"{ROOT}/a.txt", f"{hub.url}/web.txt", "vault://a.txt"]
    hub.answer = lambda request, answer=hub.answer: (
        hub.download(request, b"6") if request.path == "/web.txt" else answer(request)
    )
    assert rows(read(urls, tok, storage_options=options)) == [[5], [6], [7]]
    assert vault and all(each == for_vault for each in vault)
    assert not any("Authorization" in request.headers for request in hub.requests if request.path == "/web.txt")


def test_a_token_that_is_not_plainly_the_hubs(hub, tok, vault):
    hub.push({"a.txt": b"5"})
    hub.token, options = "mirror", {"storage_options": {"token": "mirror"}}
    assert rows(read(ROOT, tok, **options)) + rows(read("vault://a.txt", tok, **options)) == [[5], [7]]
    assert vault[0] == {"token": "mirror"}
    hub.requests.clear()
    with pytest.raises(ValueError, match=r"could be for any of \['hf', 'vault'\]"):
        read([ROOT, "vault://a.txt"], tok, **options)
    assert not hub.requests


def test_a_bucket_and_a_chained_url_get_the_options_of_their_protocols():
    stores = Stores({"hf": {"token": "hf_private"}, "s3": {"anon": True}})
    assert stores.of("hf://buckets/me/data/a.txt").options == {"token": "hf_private"}
    assert stores.of("zip://a.txt::s3://bucket/a.zip").options == {"s3": {"anon": True}}


def test_a_mirror_that_compresses_and_then_ignores_the_range(hub, tok, several_parts):
    def download(request, data, plain=hub.download):
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return 200, {"Content-Encoding": "gzip"}, gzip.compress(data, 0)
        return plain(request, data)

    hub.push({"a.jsonl": FORMATS["a.JSONL"]})
    hub.download = download
    assert rows(read(ROOT, tok)) == DOCUMENTS
    assert {request.headers["Accept-Encoding"] for request in hub.requests if "resolve" in request.path} == {"identity"}


@pytest.mark.parametrize("trouble", [DROP, (429, {}), (503, {})])
def test_any_one_request_may_fail(trouble, hub, tok):
    hub.push(shards(DOCUMENTS[:2]))
    hub.page_size = 1
    for unlucky in range(5):  # the commit, two pages and two files
        hub.requests.clear()
        hub.trouble = lambda request, at=unlucky: trouble if hub.requests.index(request) == at else None
        assert rows(read(f"{ROOT}/data/*.jsonl", tok, token_cache_dir=f"cache{unlucky}")) == DOCUMENTS[:2]
        assert len(hub.requests) == 6


def test_a_listing_that_stalls_times_out(hub, tok, monkeypatch):
    def stall(request):
        if "/tree/" in request.path and hub.api_calls == 2:
            released.wait()

    released = threading.Event()
    monkeypatch.setattr(hub_module, "_TIMEOUT", 0.5)
    hub.push(shards(DOCUMENTS[:2]))
    hub.trouble = stall
    try:
        assert rows(read(f"{ROOT}/data/*.jsonl", tok)) == DOCUMENTS[:2]
    finally:
        released.set()


def test_a_hub_that_keeps_failing_ends_in_an_error(hub, tok):
    hub.trouble = lambda request: (503, {})
    with pytest.raises(ConnectionError, match="cannot be listed.*503.*HF_HUB_OFFLINE=1"):
        read(ROOT, tok)
    assert (hub.api_calls, hub.clock) == (12, 47)


def test_neighbouring_row_groups_come_in_one_request(hub, tok, monkeypatch):
    monkeypatch.setattr("hf_multifile.reading.slices.PART_BYTES", 100_000)
    many = documents(20_000)
    pq.write_table(
        pa.table({"id": range(len(many)), "text": list(map(text, many))}).cast(
            pa.schema({"id": pa.int16(), "text": pa.string()})
        ),
        "a.parquet",
        200,
    )
    hub.push({"a.parquet": Path("a.parquet").read_bytes()})
    assert rows(read(ROOT, tok)) == many
    assert sum("/resolve/" in request.path for request in hub.requests) <= 6  # for 100 groups


def test_a_revision_under_refs_convert_is_asked_for_whole(hub, tok):
    hub.push(shards(DOCUMENTS[:1]))
    with pytest.raises(FileNotFoundError, match="'refs/convert/parquet-v2'"):
        read(f"{ROOT}@refs/convert/parquet-v2/data/*", tok)
