"""Conversations in a cache of 0.2.0 are tokenized once more. Those that were right keep their rows."""

import json
import shutil
from pathlib import Path

import pytest
from chats import say
from release import cases, conversations
from release.conversations import ASK, REPLY, TOKENIZER


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("40d53de-conversations.tar.xz"))
    monkeypatch.setenv("HF_MULTIFILE_CACHE", "cache")
    return json.loads(Path("answers.json").read_text())


@pytest.mark.parametrize(
    "name, last", [("right", []), ("misread", [[say("system", "Be brief."), ASK, REPLY]]), ("unprinted", [])]
)
def test_wrong_rows_are_corrected_and_their_checkpoints_name_that(name, last, stored):
    assert [conversations.dataset(name).report.files_tokenized for _ in range(2)] == [1, 0]
    found, right = conversations.facts(name), stored["right"]
    corrected = [TOKENIZER.apply_chat_template(messages, return_dict=True)["input_ids"] for messages in last]
    assert found["ids"][1:] == right["ids"][1:] + corrected
    assert found["labels"][1 : len(right["labels"])] == right["labels"][1:]
    quoting, before = found["ids"][0], right["ids"][0]  # its quote of the token that ends a turn is text now
    assert TOKENIZER.decode(quoting) == TOKENIZER.decode(before) and len(quoting) == len(before) + len("<|im_end|>") - 1
    folder = f"runs/{name}/checkpoint-2"
    cases.add_optimizer_state(conversations.trainer(name), folder)
    with pytest.raises(ValueError, match="read in more layouts.*would lose a part.*stays text.*ignore_data_skip"):
        conversations.trainer(name).train(folder)
    assert conversations.trainer(name, ignore_data_skip=True).train(folder).global_step > 2
