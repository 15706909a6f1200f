"""Tests the rows of a mix with several phases."""

import pickle
from collections import Counter

import pytest
from helpers import jsonl, rows, write

from hf_multifile import MultiFileDataset, mix


@pytest.fixture
def sources(tok):
    """Each source has 30 different rows of 4 tokens, which start with its own id."""
    files = {name: write(f"{name}.jsonl", jsonl([id_, 10 + n, 5, 5] for n in range(30))) for id_, name in NAMES.items()}
    return {name: MultiFileDataset(file, tok, 8, chunking="split", add_eos=False) for name, file in files.items()}


NAMES = {5: "web", 6: "math", 7: "code"}


def by_source(served):
    return Counter(NAMES[row[0]] for row in served)


def test_each_source_goes_on_where_it_stopped(sources, caplog):
    first = mix(sources, {"web": 3, "math": 1, "code": 0}, total_tokens=80)
    phased = first.then({"web": 1, "code": 1}, total_tokens=40).then({"web": 1, "math": 2})
    served = rows(phased)
    assert served[:20] == rows(first)
    assert by_source(served[20:30]) == {"web": 5, "code": 5}
    assert by_source(served[30:]) == {"web": 10, "math": 20}
    assert len(set(map(tuple, served))) == 60 and "repeated" not in caplog.text
    assert rows(pickle.loads(pickle.dumps(phased))) == served
    assert phased.report.sources["web"]["passes"] == 1
    assert repr(phased).endswith("total_tokens=80).then([0.5, 0.0, 0.5], total_tokens=40).then([0.3333, 0.6667, 0.0])")


def test_a_row_is_repeated_only_after_all_of_its_source(sources, caplog):
    served = rows(mix(sources, [1, 0, 0], total_tokens=80).then([1, 0, 0], total_tokens=100))
    assert len(set(map(tuple, served[:30]))) == 30 and len(set(map(tuple, served[30:]))) == 15
    assert "(web.jsonl) is repeated: 1.5 passes" in caplog.text


def test_a_last_source_without_weight_changes_no_row(sources):
    two = mix({name: sources[name] for name in ("web", "math")}, [1, 2])
    three = mix(sources, [1, 2, 0])
    assert rows(three) == rows(two) and three.fingerprint == two.fingerprint != three.then({"code": 1}).fingerprint


def test_phases_of_a_training_side_leave_the_test_side_alone(sources):
    sides = mix(sources, [1, 1, 1], total_tokens=120).train_test_split(0.2)
    train = rows(sides["train"].then({"web": 1}, total_tokens=200))
    assert not set(map(tuple, train)) & set(map(tuple, rows(sides["test"])))


def test_what_phases_refuse(sources):
    first = mix(sources, [1, 1, 1])
    phased = first.then({"web": 1}, total_tokens=8)
    for refused, reason in [
        (lambda: phased.train_test_split(0.1), "Split first"),
        (lambda: phased.select([0]), "Split first"),
        (lambda: first.select([0]).then({"web": 1}), "selected rows"),
        (lambda: mix([phased, first]), "source of another mix"),
        (lambda: first.then({"wbe": 1}), "weights must be"),
        (lambda: len(first.then({"web": 1})), "in phase 2, under one row. A source is used up"),
    ]:
        with pytest.raises(ValueError, match=reason):
            refused()
