"""Runs a web server and a Hub on 127.0.0.1, which can be told to fail."""

import contextlib
import hashlib
import json
import re
import socket
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub

DROP = "drop"


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    time: float


class WebServer:
    """Serves `files`. To make a request fail, `trouble(request)` returns DROP, or a status and its headers."""

    def __init__(self):
        self.files, self.requests, self.sent = {}, [], 0
        self.has_ranges, self.tells_size, self.trouble = True, True, lambda request: None

    def answer(self, request):
        path = request.path.lstrip("/")
        if path in self.files:
            return self.download(request, self.files[path])
        folder = path.rstrip("/") + "/"
        names = {re.match("[^/]*/?", name[len(folder) :])[0] for name in self.files if name.startswith(folder)}
        links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "?C=N;O=D", *names])
        return (200, {"Content-Type": "text/html"}, f"<html>{links}</html>".encode()) if names else (404, {}, b"")

    def download(self, request, data):
        headers = {"ETag": hashlib.md5(data).hexdigest(), "Content-Type": "application/octet-stream"}
        if not self.has_ranges or "Range" not in request.headers:
            return 200, headers, data
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, headers | {"Content-Range": span}, data[first : last + 1]

    def send(self, stream, body):
        stream.write(body)

    @contextlib.contextmanager
    def running(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        server.request_queue_size, server.owner = 64, self
        server.server_bind()
        server.server_activate()
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield self
        finally:
            server.shutdown()
            server.server_close()


class HubServer(WebServer):
    """Serves one dataset repository, me/data. `push` makes a commit."""

    def __init__(self):
        super().__init__()
        self.commits, self.token = {}, None
        self.page_size = 1000

    def push(self, files):
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = self.commits["main"] = dict(files)

    @property
    def api_calls(self):
        return sum(request.path.startswith("/api/datasets/") for request in self.requests)

    def answer(self, request):
        found = re.fullmatch(r"(?:/api)?/datasets/me/data(?:/([\w-]+)/([^/]+)/?(.*))?", request.path)
        if not found or (self.token and request.headers.get("authorization") != f"Bearer {self.token}"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, path = found[1], found[2] or "main", found[3]
        if revision not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[revision]
        if action == "resolve":
            return self.download(request, files[path])
        if action != "tree":
            return 200, {}, json.dumps({"id": "me/data", "sha": self.head if revision == "main" else revision}).encode()
        prefix, deep = path and path + "/", request.query.get("recursive", [""])[0].lower() == "true"
        below = [name for name in files if name.startswith(prefix)]
        if not below:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        folders = {prefix + name[len(prefix) :].split("/")[0] for name in below if "/" in name[len(prefix) :]}
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
            for name in below
            if deep or "/" not in name[len(prefix) :]
        ]
        start = int(request.query.get("cursor", [0])[0])
        stop = start + self.page_size
        link = f'<{self.url}{request.path}?recursive={deep}&cursor={stop}>; rel="next"'
        return 200, {"Link": link} if stop < len(entries) else {}, json.dumps(entries[start:stop]).encode()


@contextlib.contextmanager
def local_hub(monkeypatch):
    """Run a HubServer, and let this process connect to nothing else. Its clock jumps over the library's waits."""

    def sleep(seconds):
        server.clock += seconds

    def connect(connection, address, real=socket.socket.connect):
        assert server.url == f"http://{address[0]}:{address[1]}"
        return real(connection, address)

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr("huggingface_hub.utils._http.time", types.SimpleNamespace(sleep=sleep, time=time.time))
    with HubServer().running() as server:
        server.clock = 0
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        # Its open connections go elsewhere. Before version 1.0, this function had another name.
        (getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions)()
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, url = self.server.owner, urlsplit(self.path)
        request = Request(self.command, unquote(url.path), parse_qs(url.query), self.headers, time.monotonic())
        owner.requests.append(request)
        trouble = owner.trouble(request)
        status, headers, body = (*trouble, b"") if trouble and trouble != DROP else owner.answer(request)
        if trouble == DROP and self.command == "HEAD":
            return
        self.send_response(status)
        for name, value in (headers | ({"Content-Length": len(body)} if owner.tells_size else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            owner.sent += len(body)
            with contextlib.suppress(ConnectionError):
                owner.send(self.wfile, body[: len(body) // 2] if trouble == DROP else body)

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *args):
        pass
