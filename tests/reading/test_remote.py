import gzip
import threading

import fsspec
import pytest
from helpers import documents, jsonl, rows
from werkzeug.serving import make_server

from hf_multifile import MultiFileDataset

DOCUMENTS = documents(60)


class Store:
    """moto's S3 on 127.0.0.1, which counts downloads and can drop connections."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.app, self.downloads, self.drops = DomainDispatcherApplication(create_backend_app), 0, False

    def __call__(self, environ, start_response):
        body = b"".join(self.app(environ, start_response))
        if environ["REQUEST_METHOD"] == "GET" and ".jsonl" in environ["PATH_INFO"]:
            self.downloads += 1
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
