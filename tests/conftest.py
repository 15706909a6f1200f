import gc
import os
import random
import signal

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"

import pytest  # noqa: E402
from helpers import number_tokenizer  # noqa: E402
from servers import local_hub  # noqa: E402

from hf_multifile.reading import slices  # noqa: E402
from hf_multifile.tokens import encoder  # noqa: E402


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and the tests that send one would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Mark three quarters of a mostly slow test's cases as slow. They are drawn, so that every parameter varies."""
    cases = {}
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            cases.setdefault(item.function, []).append(item)
    for own in cases.values():
        for item in random.Random(0).sample(own, len(own) * 3 // 4):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # every train() collects garbage twice, and the libraries' own objects would make that take a second


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test runs in its own folder, with its own token cache."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HF_MULTIFILE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tok():
    return number_tokenizer()


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Makes a few kilobytes behave like gigabytes."""
    monkeypatch.setattr(slices, "PART_BYTES", 400)
    monkeypatch.setattr(encoder, "SEGMENT_CHARS", 90)


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as server:
        yield server
