"""A release's token cache gives right rows, and its documented names are there. Never make a fixture again to pass."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from helpers import pieces
from release import cases

from hf_multifile.reading import slices

DATASETS = {"aac33a6": cases.DATASETS, "b692919": cases.DATASETS | cases.SINCE_0_3}
# Some of the masked texts end in the separator already, and these pairs' targets had no EOS.
CORRECTED = ("masked concat", "masked split", "masked truncate", "head of pairs")
TOKENIZED_AGAIN = ("conversations", "packed conversations")
# Each of these has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {"too_long": "'error'", "by": "None", "validation_split_by": "None"}
REMOVED = {"--stream_pool_size", "--stream-pool-size", "stream_pool_size"}
INHERITED = {f"MultiFile{name}.training_step" for name in ("Trainer", "Seq2SeqTrainer", "TrainerMixin")}
RESHAPED = {"MultiFileDataset.stream", "RowStream", "Mix"}  # users call the constructors of neither class


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for release in DATASETS:
        shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.xz"), folder / release)
    return folder


@pytest.fixture
def answers(release, unpacked, cache, monkeypatch):
    """Put the release's files and cache in place, go offline, and return its answers."""
    monkeypatch.setattr(slices, "PART_BYTES", cases.PART_BYTES)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    shutil.copytree(unpacked / release / "cache", cache)
    Path("files").symlink_to(unpacked / release / "files")
    return json.loads((unpacked / release / "answers.json").read_text())


def restricted(found, expected):
    """Return `found` without the keys that a later release added."""
    if not isinstance(expected, dict) or not isinstance(found, dict):
        return found
    return {key: restricted(found[key], value) for key, value in expected.items() if key in found}


@pytest.mark.parametrize("release, name", [(release, name) for release in DATASETS for name in DATASETS[release]])
@pytest.mark.mostly_slow
def test_the_cache_gives_right_rows(release, name, answers, cache, monkeypatch):
    before = {path: path.stat().st_ino for path in pieces(cache)}
    dataset = DATASETS[release][name]()
    found = cases.describe_with_splits(dataset)
    if name not in TOKENIZED_AGAIN:
        assert dataset.report.files_tokenized == 0
        assert {path: path.stat().st_ino for path in pieces(cache)} == before
    if name in CORRECTED:
        monkeypatch.setenv("HF_MULTIFILE_CACHE", "empty")
        assert found == cases.describe_with_splits(DATASETS[release][name]())
    else:
        expected = answers["datasets"][name]
        for each in expected.values():
            each.pop("fingerprint", None)  # only a resume depends on it, and that has tests of its own
        assert restricted(found, expected) == expected


@pytest.mark.parametrize("release", ["b692919"])
def test_memos_still_save_reading_the_files(release, answers, monkeypatch):
    monkeypatch.setattr(cases.Stamped, "_open", lambda *args, **kwargs: pytest.fail("read again"))
    assert cases.describe(cases.remote())["items"] == answers["datasets"]["remote"]["whole"]["items"]


@pytest.mark.parametrize("release", ["b692919"])
def test_every_documented_name_argument_and_flag_is_still_there(answers):
    now = cases.surface()
    assert set(answers["surface"]) - REMOVED - INHERITED <= set(now)
    for name, parameters in answers["surface"].items():
        if parameters and name not in RESHAPED | INHERITED:
            positional = [parameter[:2] for parameter in parameters if parameter[1] == "POSITIONAL_OR_KEYWORD"]
            assert [parameter[:2] for parameter in now[name][: len(positional)]] == positional, name
            defaults = {parameter[0]: parameter[2] for parameter in now[name]}
            for key, _, default in parameters:
                assert default is None or key in REMOVED or defaults[key] in (default, CHANGED_DEFAULTS.get(key)), (
                    name,
                    key,
                )
