"""An edit changes only the sections around it, in any text."""

import itertools
from collections import Counter

import numpy as np
import pytest

from hf_multifile.data import sections

RNG = np.random.default_rng(0)
LINE = RNG.integers(5, 50_000, 21)


def log(count, width=21):
    lines = np.resize(LINE, width)[None].repeat(count, 0)
    lines[:, 3], lines[:, 4] = np.divmod(np.arange(count), 100)
    return lines.ravel()


TEXTS = {
    "random": RNG.integers(5, 50_000, 100_000),
    "a log": log(4000),
    "a log of long lines": log(150, 800),
    "one token": np.full(100_000, 7),
    **{
        f"a period of {size}": np.resize(RNG.integers(5, 50_000, size), 120_000)
        for size in (2, 21, 511, 512, 1000, 3000)
    },
}


def divided(ids):
    edges = sections.section_edges(lambda start, stop: ids[start:stop], len(ids))
    return [ids[start:stop].tobytes() for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("name", TEXTS)
def test_at_most_about_16_000_tokens_around_an_edit_are_new(name):
    ids, rng = TEXTS[name], np.random.default_rng(1)
    before = Counter(divided(ids))
    assert max(map(len, before)) <= 6144 * 8
    for at in [0, len(ids), *rng.integers(0, len(ids), 12)]:
        for edited in np.insert(ids, at, 3), np.insert(ids, at, LINE), np.delete(ids, np.s_[at : at + 50]):
            assert sum(len(each) // 8 * count for each, count in (Counter(divided(edited)) - before).items()) <= 16_000


def test_sections_have_about_2_000_tokens_however_much_is_hashed_at_once(monkeypatch):
    whole = divided(TEXTS["random"])
    assert 1700 < 100_000 / len(whole) < 2400
    monkeypatch.setattr(sections, "_AT_ONCE", 5000)
    assert divided(TEXTS["random"]) == whole
