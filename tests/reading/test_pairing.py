"""Each file of inputs gets the targets of its own name, in whatever order the names sort."""

import shutil
from pathlib import Path

import pytest
from helpers import pairs_in, write

from hf_multifile import MultiFilePairDataset

STEMS = ["train", "train.extra", "train-2", "train.10"]


def write_sides(inputs, targets, stems=STEMS):
    """Write files of one line, whose target is its input plus 50."""
    for at, stem in enumerate(stems, 5):
        write(inputs.replace("*", stem), str(at))
        write(targets.replace("*", stem), str(at + 50))


def right(count=4):
    return [([at], [at + 50]) for at in range(5, 5 + count)]


@pytest.mark.parametrize(
    "inputs, targets",
    [
        ("*.en", "*.fr"),
        ("*.en", "*.es"),
        ("src-*", "tgt-*"),
        ("en/*.txt", "other/fr/*.txt"),
        ("en/*.en", "fr/*.fr"),
        ("*.en-fr.en", "*.en-fr.fr"),
        ("*.txt", "*.txt.out"),
    ],
)
def test_files_are_paired_by_name(inputs, targets, tok):
    write_sides(inputs, targets)
    assert sorted(pairs_in(MultiFilePairDataset(inputs, tok, 9, target_files=targets))) == right()


@pytest.mark.parametrize("kind, name", [("zip", "w.zip"), ("gztar", "w.tar.gz")])
def test_members_of_archives_are_paired_by_name(kind, name, tok):
    write_sides("w/*.en", "w/*.fr")
    shutil.make_archive("w", kind, "w")
    assert sorted(pairs_in(MultiFilePairDataset(f"{name}::*.en", tok, 9, target_files=f"{name}::*.fr"))) == right()
    Path("w/train.fr").rename("w/other.fr")
    shutil.make_archive("w", kind, "w")
    with pytest.raises(ValueError, match="cannot be paired by name"):
        len(MultiFilePairDataset(f"{name}::*.en", tok, 9, target_files=f"{name}::*.fr"))


def test_each_pattern_goes_with_its_own(tok):
    write_sides("*.en", "*.fr")
    dataset = MultiFilePairDataset(["*.en", "*.fr"], tok, 9, target_files=["*.fr", "*.en"])
    assert sorted(pairs_in(dataset)) == right() + [(b, a) for a, b in right()]


def test_patterns_of_one_file_each_go_by_position(tok):
    files = [write(name, content) for name, content in (("a", "5"), ("b", "6"), ("z", "55"), ("y", "56"))]
    assert pairs_in(MultiFilePairDataset(files[:2], tok, 9, target_files=files[2:])) == right(2)


@pytest.mark.parametrize("targets", [["one.fr", "two.fr"], ["a.fr", "c.fr"], ["x/a.fr", "x/b.fr"]])
def test_names_that_do_not_correspond_are_an_error(targets, tok):
    for name in ["a.en", "b.en", *targets]:
        write(name, "5")
    with pytest.raises(ValueError, match="cannot be paired by name.*a.en.*list the files"):
        MultiFilePairDataset("*.en", tok, 9, target_files="**/*.fr")


def test_patterns_that_a_shell_has_expanded_in_two_orders_are_an_error(tok):
    write_sides("*.en", "*.fr", STEMS[:2])
    inputs, targets = ["train.en", "train.extra.en"], ["train.extra.fr", "train.fr"]
    with pytest.raises(ValueError, match="train.en would get the targets of train.extra.fr.*Quote the patterns"):
        MultiFilePairDataset(inputs, tok, 9, target_files=targets)
    assert pairs_in(MultiFilePairDataset(inputs, tok, 9, target_files=targets[::-1])) == right(2)
