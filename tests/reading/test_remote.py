import gzip
import threading

import fsspec
import pytest
from helpers import documents, jsonl, rows, write
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer
from werkzeug.serving import make_server

from hf_multifile import MultiFileDataset
from hf_multifile.reading import slices

DOCUMENTS = documents(60)


class Store:
    """moto's S3 on 127.0.0.1, which counts downloads and can drop connections."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.app, self.drops = DomainDispatcherApplication(create_backend_app), False
        self.downloads = self.sent = 0

    def __call__(self, environ, start_response):
        body = b"".join(self.app(environ, start_response))
        if environ["REQUEST_METHOD"] == "GET" and ".jsonl" in environ["PATH_INFO"]:
            self.downloads, self.sent = self.downloads + 1, self.sent + len(body)
            if self.drops:
                return [body[: len(body) // 2]]
        return [body]


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    store.options = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "test", "secret": "test"}
    store.files = fsspec.filesystem("s3", **store.options)
    store.files.mkdir("bucket")
    store.files.pipe("bucket/c/p2.jsonl", jsonl(DOCUMENTS[:30]).encode())
    store.files.pipe("bucket/c/p10.jsonl.gz", gzip.compress(jsonl(DOCUMENTS[30:]).encode()))
    store.files.pipe("bucket/c/.hidden.jsonl", b"broken")
    yield store
    store.files.rm("bucket", recursive=True)
    server.shutdown()


def read(url, tok, options=None):
    return MultiFileDataset(url, tok, 99, chunking="split", add_eos=False, storage_options=options)


def test_a_warm_run_downloads_nothing_and_a_new_etag_is_noticed(s3, tok, tiny_pieces):
    assert rows(read("s3://bucket/c/*", tok, s3.options)) == DOCUMENTS
    assert s3.downloads
    s3.downloads = 0
    assert rows(read("s3://bucket/c", tok, s3.options)) == DOCUMENTS
    assert s3.downloads == 0
    s3.files.pipe("bucket/c/p2.jsonl", jsonl(DOCUMENTS[:30][::-1]).encode())
    assert rows(read("s3://bucket/c/p2.jsonl", tok, s3.options)) == DOCUMENTS[:30][::-1]


def test_a_dropped_connection_leaves_no_short_piece(s3, tok):
    s3.drops = True
    with pytest.raises(OSError, match="p2.jsonl cannot be read to its end"):
        len(read("s3://bucket/c/*", tok, s3.options))
    s3.drops = False
    assert rows(read("s3://bucket/c/*", tok, s3.options)) == DOCUMENTS


def test_a_store_that_ends_early_without_an_error(tok, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe("/short/a.txt", b"5\n6\n7\n")
    info = type(memory).info
    with monkeypatch.context() as patch:
        patch.setattr(type(memory), "info", lambda *args, **kwargs: info(*args, **kwargs) | {"size": 9})
        with pytest.raises(OSError, match="ended at byte 6 of 9"):
            len(read("memory://short/a.txt", tok))
    assert rows(read("memory://short/*.txt", tok)) == [[5], [6], [7]]


@pytest.mark.slow
def test_a_big_file_is_downloaded_once(s3, tok, monkeypatch):
    monkeypatch.setattr(slices, "PART_BYTES", 1 << 20)
    data = (b'{"text": "5", "padding": "%s"}\n' % (b"x" * 1000)) * 5000
    s3.files.pipe("bucket/big.jsonl", data)
    assert len(read("s3://bucket/big.jsonl", tok, s3.options)) == 5000
    assert len(data) <= s3.sent <= 1.2 * len(data)


def test_a_store_whose_host_is_part_of_the_address(tok, tmp_path):
    write(tmp_path / "ftp/c/p2.jsonl", jsonl(DOCUMENTS[:30]))
    write(tmp_path / "ftp/c/p10.jsonl", jsonl(DOCUMENTS[30:]))
    users = DummyAuthorizer()
    users.add_user("me", "SECRET", str(tmp_path / "ftp"))
    server = FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}))
    host = f"127.0.0.1:{server.address[1]}"
    threading.Thread(target=server.serve_forever, kwargs={"timeout": 0.05, "handle_exit": False}, daemon=True).start()
    try:
        for path, tokenized in ("c/*.jsonl", 2), ("c", 0):
            dataset = read(f"ftp://me:SECRET@{host}/{path}", tok)
            assert (rows(dataset), dataset.report.files_tokenized) == (DOCUMENTS, tokenized)
            assert dataset.files == [f"ftp://{host}/c/p2.jsonl", f"ftp://{host}/c/p10.jsonl"]
        write(closed := tmp_path / "ftp/c/closed/a.jsonl", jsonl(DOCUMENTS[:1]))
        users.override_perm("me", str(closed.parent), "")
        for path in "c", "c/**/*.jsonl":
            with pytest.raises(PermissionError, match="may not list the folder /c/closed"):
                read(f"ftp://me:SECRET@{host}/{path}", tok)
            assert len(MultiFileDataset(f"ftp://me:SECRET@{host}/{path}", tok, 8, exclude="closed").files) == 2
        assert len(read(f"ftp://me:SECRET@{host}/c/*.jsonl", tok).files) == 2
    finally:
        server.close_all()
