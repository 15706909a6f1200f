"""Folders that tools wrote, and folders that cannot be listed."""

import glob
import os
import random
import shutil

import datasets
import pytest
from helpers import rows, write
from samples import read, tar

from hf_multifile import read_documents
from hf_multifile.reading.glob import match_local


def saved(*texts):
    return datasets.Dataset.from_dict({"text": list(texts)})


def test_a_saved_dataset_gives_the_shards_of_its_state(tok):
    saved("5", "6").save_to_disk("c", num_shards=2)
    datasets.load_from_disk("c").map(lambda record: {"n": 1})
    datasets.load_from_disk("c").map(lambda record: {"n": 2}, cache_file_name="c/mine.arrow")
    assert len(glob.glob("c/*.arrow")) == 4
    assert rows(read("c", tok)) == rows(read("c/*.arrow", tok)) == rows(read("c/cache-*.arrow", tok)) == [[5], [6]]
    assert "c/mine.arrow" in read("c", tok).report.files_left_out
    os.remove("c/data-00001-of-00002.arrow")
    with pytest.raises(FileNotFoundError, match="c lacks .*data-00001"):
        read("c", tok)


def test_a_saved_dataset_dict_lists_its_splits(tok):
    datasets.DatasetDict(train=saved("5"), test=saved("6")).save_to_disk("c")
    with pytest.raises(ValueError, match=r"c holds the splits \['test', 'train'\]. Name one, such as 'c/train'"):
        read("c", tok)
    assert rows(read("c/train", tok)) == [[5]]
    shutil.rmtree("c/test")
    assert rows(read("c", tok)) == [[5]]


def test_a_hub_snapshot_keeps_files_that_share_a_blob(tok):
    write("repo/blobs/1", "5")
    write("repo/blobs/2", "{}")
    os.makedirs("repo/snapshots/abc")
    for name, blob in {"a.txt": 1, "b.txt": 1, "README.md": 1, ".gitattributes": 1, "dataset_infos.json": 2}.items():
        os.symlink(f"../../blobs/{blob}", f"repo/snapshots/abc/{name}")
    assert rows(read(["repo/snapshots/abc", "repo/snapshots/abc/a.txt"], tok)) == [[5], [5]]


def test_a_folder_that_may_not_be_listed_is_named(tok, caplog, monkeypatch):
    def scandir(path, real=os.scandir):  # permission bits would not stop root
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    write("c/a.txt", "5")
    write("c/closed/b.txt", "6")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="may not list the folder c/closed.*exclude="):
        read("c/**/*.txt", tok)
    assert rows(read("c/**/*.txt", tok, exclude="closed")) == [[5]]


def test_brackets_in_a_folder_that_exists(tok):
    write("x/runs[2024]/a.txt", "5")
    write("x/runs2/a.txt", "6")
    assert rows(read("x/runs[2024]/*.txt", tok)) == rows(read("*/runs[2024]/*.txt", tok)) == [[5]]
    assert rows(read("x/runs[23]/*.txt", tok)) == [[6]]


def test_patterns_match_as_in_the_standard_glob():
    rng = random.Random(0)
    for _ in range(60):
        write(os.path.join(*rng.choices(["a", "ab", ".h"], k=rng.randrange(4)), rng.choice(["x.txt", "y", ".z"])), "5")
    for _ in range(300):
        pattern = "/".join(rng.choices(["*", "**", "a", "a?", "[ab]*", ".*", "*.txt", "."], k=rng.randint(1, 4)))
        if not os.path.exists(pattern):
            expected = {name for name in glob.glob(pattern, recursive=True) if os.path.isfile(name)}
            assert {file.name for file in match_local(pattern, [], lambda path: False).files} == expected, pattern


@pytest.mark.parametrize("pattern", ["corpus/**/*.txt", "corpus", "corpus/{a,held}/*.txt", "link/*/*.txt", "./corpus"])
def test_exclude_may_spell_a_place_in_another_way_than_the_pattern(pattern, tmp_path, monkeypatch):
    write("corpus/a/1.txt", "kept")
    write("corpus/held/2.txt", "held")
    os.symlink("corpus", "link")
    monkeypatch.setenv("HOME", str(tmp_path))
    here = os.getcwd()
    places = f"{here}/corpus/held", f"{here}/link/held/", f"{here}/corpus/*/2.txt", "~/work/corpus/held/**"
    for exclude in (*places, "../work/corpus/held"):
        assert list(read_documents(pattern, exclude=exclude)) == ["kept"], exclude
    assert list(read_documents(pattern, exclude=f"{tmp_path}/corpus/held")) == ["kept", "held"]


def test_an_absolute_exclude_is_no_member_of_an_archive():
    write("a.tar", tar({"held/1.txt": b"kept"}))
    assert list(read_documents("a.tar", exclude=os.path.abspath("held"))) == ["kept"]


def test_links_in_circles_give_each_file_once_under_its_first_name(tok):
    for at in range(12):
        write(f"c/d{at}/a.txt", str(at + 5))
        for other in range(12):
            os.symlink(f"../d{other}", f"c/d{at}/to{other}")
    for name, target in ("one", "."), ("two", "."), ("up", ".."), ("self", "self"), ("b", "d11"):
        os.symlink(target, f"c/{name}")
    dataset = read("c/**/*.txt", tok)
    assert rows(dataset) == [[16], *([at] for at in range(5, 16))]
    assert dataset.files[:2] == ["c/b/a.txt", "c/b/to0/a.txt"]
