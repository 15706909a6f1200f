"""Conversations that 0.2.0 read rightly and wrongly. As a script it stores that version's cache, rows and checkpoints:

PYTHONPATH=RELEASED_CHECKOUT:tests python tests/release/conversations.py tests/release/40d53de-conversations.tar.xz
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from chats import TOOLS, WITH_CALLS, byte_tokenizer, call, result, save, say, turns
from helpers import arguments, rows, write
from release import cases  # noqa: F401  It registers stamped://, whose memos are valid in any folder.

from hf_multifile import MultiFileChatDataset, MultiFileTrainer

ASK, REPLY = turns("Rain?", "Yes.")
RIGHT = [
    {"messages": turns("é <|im_end|>", " a\n", "b", "<think>c</think>d"), "id": 7, "label": True},
    [say("system", "Be brief."), ASK, REPLY | {"weight": 0}, ASK, REPLY | {"reasoning_content": "not printed"}],
    {"messages": [ASK, call({"city": "Bonn"}, {"days": 2}), result("rain"), REPLY], "tools": TOOLS},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "c"},
    {"instruction": "a", "input": "b", "output": "c"},
    {"prompt": "a", "completion": "b"},
    {"prompt": [ASK, REPLY, ASK], "completion": [REPLY]},
    turns("too long " * 99, "a"),
    [ASK],
]
FILES = {
    "right": RIGHT,
    "misread": [*RIGHT, {"messages": [ASK, REPLY], "system": "Be brief."}],
    "unprinted": [*RIGHT, [ASK, REPLY, say("critic", "No."), ASK, REPLY]],
}
TOKENIZER = byte_tokenizer(template=WITH_CALLS.replace("in messages", "in messages if m.role != 'critic'"))
# These ask for what 0.2.0 did by default. It recorded the fixture without them.
OPTIONS = {"too_long": "drop", "on_bad_record": "skip", "ignore_parts": ["tools", "reasoning"]}


def dataset(name):
    return MultiFileChatDataset(f"stamped://{name}.jsonl", TOKENIZER, 400, **OPTIONS)


def facts(name):
    found = dataset(name)
    return {"ids": rows(found), "labels": rows(found, "labels")}


def trainer(name, **settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(TOKENIZER), n_positions=400, n_embd=2, n_layer=1, n_head=1)
    args = arguments(f"runs/{name}", batch=2, optim="sgd", epochs=1, **settings)
    return MultiFileTrainer(transformers.GPT2LMHeadModel(config), args, train_dataset=dataset(name))


def main():
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w:xz", format=tarfile.GNU_FORMAT) as archive:
        os.chdir(folder)
        os.environ["HF_MULTIFILE_CACHE"] = "cache"
        for name, records in FILES.items():
            archive.add(save(records, f"{name}.jsonl"))
            trainer(name, save_strategy="steps", save_steps=2, save_only_model=True).train()
            for file in ("trainer_state.json", "model.safetensors"):
                archive.add(f"runs/{name}/checkpoint-2/{file}")
        archive.add(write("answers.json", json.dumps({name: facts(name) for name in FILES})))
        archive.add("cache")


if __name__ == "__main__":
    main()
