import gzip
import os
import traceback

import pytest
from helpers import jsonl, rows, write
from samples import DOCUMENTS, FORMATS, TEXTS, read
from servers import DROP, WebServer

from hf_multifile.reading import http, slices


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", (0.02, 0.04))
    monkeypatch.setattr(slices, "PART_BYTES", 4000)
    with WebServer().running() as running:
        running.files = {
            "c/p2.jsonl": jsonl(TEXTS[:200]).encode(),
            "c/sub/p10.jsonl.gz": gzip.compress(jsonl(TEXTS[200:]).encode()),
            "c/README.md": b"5",
        }
        yield running


def test_files_patterns_and_folders(server, tok):
    assert rows(read(f"{server.url}/c/p2.jsonl", tok)) == rows(read(f"{server.url}/c/*.jsonl", tok)) == DOCUMENTS[:200]
    assert rows(read(f"{server.url}/c/", tok)) == rows(read(f"{server.url}/c/**/p*", tok)) == DOCUMENTS
    for absent in "c/a.jsonl", "d/*.txt", "c/*.csv":
        with pytest.raises(FileNotFoundError, match="No file matches"):
            read(f"{server.url}/{absent}", tok)
    with pytest.raises(ValueError, match="/c cannot be listed: it is a web page"):
        read(f"{server.url}/c", tok)


def test_a_warm_run_downloads_nothing_and_a_change_is_noticed(server, tok):
    url = f"{server.url}/c/sub/p10.jsonl.gz"
    len(read(url, tok))
    server.sent = 0
    assert (rows(read(url, tok)), server.sent) == (DOCUMENTS[200:], 0)
    server.files["c/sub/p10.jsonl.gz"] = gzip.compress(jsonl(["5"]).encode())
    assert rows(read(url, tok)) == [[5]]


@pytest.mark.parametrize("tells_size", [True, False])
@pytest.mark.parametrize("name", ["a.JSONL", "a.parquet", "a.zip"])
def test_a_server_that_ignores_ranges(name, tells_size, server, tok):
    server.files[name], server.has_ranges, server.tells_size = FORMATS[name], False, tells_size
    assert rows(read(f"{server.url}/{name}", tok)) == DOCUMENTS
    assert sum(request.method == "GET" for request in server.requests) <= 2


def test_a_signed_url_is_read_and_its_secrets_stay_secret(server, tok, caplog):
    def signed(path):
        return server.url.replace("//", "//me:SECRET@") + path + "?signature=SECRET"

    def refuse_head(request):
        is_signed = request.query["signature"] == ["SECRET"] and "Authorization" in request.headers
        return None if is_signed and request.method == "GET" else (403, {})

    server.files["c/p2.jsonl"] += b"{\n"
    server.trouble = refuse_head
    dataset = read(signed("/c/p2.jsonl"), tok, on_bad_record="skip")
    assert (rows(dataset), dataset.files) == (DOCUMENTS[:200], [f"{server.url}/c/p2.jsonl"])
    shown = [repr(dataset), str(dataset.report), repr(dataset.locate(0))]
    for path, status, later in ("/c/p2.jsonl", 0, 0), ("/no", 0, 0), ("/c/p2.jsonl", 403, 0), ("/c/p2.jsonl", 503, 1):
        server.trouble = lambda request, status=status: status and (status, {})
        with pytest.raises((OSError, ValueError)) as error:
            trouble, server.trouble = server.trouble, refuse_head if later else server.trouble
            dataset, server.trouble = read(signed(path), tok, token_cache_dir=f"cache{status}"), trouble
            len(dataset)
        shown += traceback.format_exception(error.value, limit=0) + [repr(error.value.__context__)]
    assert "SECRET" not in "".join(shown) + caplog.text and "status 503" in caplog.text


def test_the_format_may_stand_in_the_query(server, tok):
    server.files["get"] = server.files["c/sub/p10.jsonl.gz"]
    dataset = read(f"{server.url}/get?key=SECRET&file=a.jsonl.gz", tok)
    assert (rows(dataset), dataset.files) == (DOCUMENTS[200:], [f"{server.url}/get?*.jsonl.gz"])


@pytest.mark.parametrize(
    "trouble", [DROP, *(pytest.param((status, {}), marks=pytest.mark.slow) for status in (429, 503))]
)
def test_any_one_request_may_fail(trouble, server, tok):
    len(read(f"{server.url}/c/", tok, num_proc=1))
    for unlucky in range(len(server.requests)):
        server.requests.clear()
        server.trouble = lambda request, at=unlucky: trouble if server.requests.index(request) == at else None
        assert rows(read(f"{server.url}/c/", tok, token_cache_dir=f"cache{unlucky}", num_proc=1)) == DOCUMENTS


def test_retry_after_is_honoured(server, tok, monkeypatch):
    server.trouble = lambda request: (429, {"Retry-After": "1"}) if len(server.requests) == 1 else None
    read(f"{server.url}/c/README.md", tok)
    assert server.requests[1].time - server.requests[0].time >= 1


def test_a_folder_that_fails_is_not_taken_for_an_empty_one(server, tok):
    server.trouble = lambda request: DROP if request.path == "/c/sub/" else None
    with pytest.raises(ConnectionError, match="cannot be listed"):
        read(f"{server.url}/c/", tok)


@pytest.mark.parametrize(
    "name",
    ["a.parquet"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("a.JSONL", "a.zip", "a.tar", "file.arrow", "stream.arrow")
    ],
)
def test_a_network_fault_is_never_a_bad_file(name, server, tok, monkeypatch):
    monkeypatch.setattr(http, "PAUSES", ())
    monkeypatch.setattr(slices, "PART_BYTES", 2000)
    server.files[name] = FORMATS[name]
    len(read(f"{server.url}/{name}", tok, num_proc=1))
    for first in range(2, len(server.requests), len(server.requests) // 8 + 1):
        server.trouble = lambda request: None
        server.requests.clear()
        dataset = read(f"{server.url}/{name}", tok, on_bad_file="skip", token_cache_dir=f"cache{first}", num_proc=1)
        server.trouble = lambda request, first=first: (500, {}) if len(server.requests) > first else None
        with pytest.raises(ConnectionError, match=name):
            len(dataset)
        server.trouble = lambda request: None
        assert rows(dataset) == DOCUMENTS


def test_a_proxy_from_the_environment_is_used(server, tok, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with WebServer().running() as proxy:
        proxy.files = server.files  # it answers for the server, as a caching proxy does
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert rows(read(f"{server.url}/c/", tok)) == DOCUMENTS
        assert not server.requests
        assert {request.headers["Host"] for request in proxy.requests} == {server.url.removeprefix("http://")}
        proxy.requests.clear()
        read(f"{server.url}/c/", tok, storage_options={"client_kwargs": {"trust_env": False}})
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        read(f"{server.url}/c/", tok)
        assert not proxy.requests


def test_an_https_url_asks_the_proxy_for_a_tunnel(server, tok, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with WebServer().running() as proxy:
        proxy.trouble = lambda request: (407, {})
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:SECRET@"))
        with pytest.raises(ConnectionError, match="407") as error:
            read(f"{server.url.replace('http', 'https')}/c/p2.jsonl", tok)
    assert {request.method for request in proxy.requests} == {"CONNECT"}
    assert "SECRET" not in "".join(traceback.format_exception(error.value, limit=0))


@pytest.mark.parametrize("name, compress", [("a.jsonl.gz", bytes), ("a.jsonl.gz", gzip.compress), ("a.jsonl", bytes)])
def test_content_encoding_may_name_the_files_own_compression_or_another(name, compress, server, tok):
    body = compress(gzip.compress(FORMATS["a.JSONL"]))
    server.answer = lambda request: (200, {"Content-Encoding": "gzip", "ETag": "1"}, body)
    assert rows(read(f"{server.url}/{name}", tok)) == DOCUMENTS


def test_a_cut_file_is_damaged_whatever_its_content_encoding(server, tok):
    body = gzip.compress(FORMATS["a.JSONL"])[:-500]
    server.answer = lambda request: (200, {"Content-Encoding": "gzip"}, body)
    with pytest.raises(OSError, match="cannot be read to its end"):
        len(read(f"{server.url}/a.jsonl.gz", tok))


@pytest.mark.parametrize("name", ["a.JSONL", "a.parquet", "a.zip"])
def test_a_server_that_sends_only_the_start_of_a_range(name, server, tok):
    def download(request, data, whole=server.download):
        if asked := request.headers["Range"]:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            request.headers.replace_header("Range", f"bytes={first}-{min(last, first + 1499)}")
        return whole(request, data)

    server.files[name], server.download = FORMATS[name], download
    assert rows(read(f"{server.url}/{name}", tok)) == DOCUMENTS


@pytest.mark.parametrize("has_login", [False, True])
def test_a_proxy_needs_no_scheme_and_the_users_login_comes_before_netrc(has_login, server, tok, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", os.path.abspath(write("netrc", "machine 127.0.0.1 login me password other\n")))
    with WebServer().running() as proxy:
        proxy.files, options = server.files, {"headers": {"Authorization": "Bearer mine"}} if has_login else None
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        assert rows(read(f"{server.url}/c/", tok, storage_options=options)) == DOCUMENTS and not server.requests
    assert {request.headers["Authorization"].split()[0] for request in proxy.requests} == {
        "Bearer" if has_login else "Basic"
    }
