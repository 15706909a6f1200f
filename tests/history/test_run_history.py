"""Tests that `RunHistory` answers completely or not at all, also for a damaged folder or a stranger's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from chats import byte_tokenizer
from edits import tokenizer_of, train
from helpers import arguments, jsonl, pieces, text, tiny_model, write
from launch import python

from hf_multifile import MultiFileDataset, MultiFileTrainer, RunHistory, mix
from hf_multifile.history import format as stored

QUESTIONS = {
    "files": RunHistory.files,
    "steps": lambda history: history.steps(1, history.last_step),
    "text": lambda history: history.find("105 106"),
    "file": lambda history: history.find(file="a.jsonl"),
    "changes": RunHistory.changes,
}


def dataset(files="c/*", **options):
    return MultiFileDataset(files, tokenizer_of(1000), 10, **options)


@pytest.fixture(autouse=True)
def corpus(cache):
    """Each line of a JSONL file is one row, and so are three lines of the plain one."""
    write("c/a.jsonl", jsonl(range(first, first + 9) for first in range(100, 200, 10)))
    write("c/b.jsonl", jsonl(range(first, first + 9) for first in range(200, 300, 10)))


def test_a_checkpoint_covers_the_steps_up_to_it_wherever_it_is_moved():
    train(dataset(), batch=2, save_steps=3)
    whole = RunHistory("out").steps(1, 10).to_pylist()
    early = RunHistory(shutil.move("out/checkpoint-3", "moved"))
    shutil.rmtree("out")
    assert early.steps(1, 3).to_pylist() == whole[:6] and sum(early.files()["tokens_seen"].to_pylist()) == 6 * 9
    assert early.find(file=whole[6]["file"], line=whole[6]["line"])["step"].to_pylist() == [None]
    with pytest.raises(ValueError, match="from 1 to 3"):
        early.steps(4)


def test_a_run_that_saves_no_checkpoint_answers_too():
    train(dataset(), epochs=2, save_strategy="no")
    assert RunHistory("out").files()["tokens_seen"].to_pylist() == [180, 180]


@pytest.mark.parametrize("name, count", [("a.jsonl", 1), ("./c/a.jsonl", 1), ("*.jsonl", 2), ("c", 2), (".jsonl", 0)])
def test_a_file_is_given_by_its_name_a_pattern_or_the_end_of_its_path(name, count):
    train(dataset())
    assert len(set(RunHistory("out").find(file=name)["file"].to_pylist())) == count
    assert len(RunHistory("out").find(file=Path("c/a.jsonl").absolute())) == 10


def test_a_line_inside_a_long_plain_file_is_found_by_its_tokens_or_else_by_the_files_start(cache, tiny_pieces):
    write("long.txt", "".join(f"{number:09}\n" for number in range(1, 201)))  # a line is a row
    tokenizer = byte_tokenizer()
    trainer = train(MultiFileDataset("long.txt", tokenizer, 10), batch=1, stop=20)
    lines = [int(tokenizer.decode(batch["input_ids"][0])) for (batch,) in trainer.model.steps.values()]
    history = RunHistory("out")
    assert history.steps(1, 20)["line"].to_pylist() == lines
    for line in range(1, 201):
        step = lines.index(line) + 1 if line in lines else None
        assert history.find(file="long.txt", line=line).to_pylist() == [
            {"step": step, "source": None, "file": "long.txt", "line": line}
        ]
    shutil.rmtree(cache)
    assert set(RunHistory("out").find(file="long.txt", line=150)["line"].to_pylist()) == {1}


@pytest.mark.parametrize("damage", ["removed", "changed"])
def test_a_search_without_some_tokens_is_an_error_that_names_their_files(cache, damage):
    train(mix({"a": dataset("c/a*"), "b": dataset("c/b*")}))
    answers = {name: ask(RunHistory("out")) for name, ask in QUESTIONS.items()}
    shutil.copytree(cache, "copy")
    ids = np.arange(200, 209, dtype=np.uint16).tobytes()
    (piece,) = (path for path in pieces(cache) if ids in path.read_bytes())
    piece.chmod(0o644)
    piece.unlink() if damage == "removed" else piece.write_bytes(piece.read_bytes().replace(ids, ids[::-1]))
    with pytest.raises(FileNotFoundError, match="The tokens of c/b.jsonl are missing or damaged"):
        RunHistory("out").find("105 106")
    assert RunHistory("out").find("105 106", file="a.jsonl") == answers["text"]
    assert RunHistory("out", token_cache_dir="copy").find("105 106") == answers.pop("text")
    assert {name: QUESTIONS[name](RunHistory("out")) for name in answers} == answers


def test_any_damaged_file_gives_an_error_or_leaves_the_answer_as_it_was():
    train(dataset())
    answers, noticed = {name: ask(RunHistory("out")) for name, ask in QUESTIONS.items()}, set()
    for path in Path("out/_hf_multifile").iterdir():
        data = path.read_bytes()
        flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(5, len(data), len(data) // 6))
        for damaged in b"", data[: len(data) // 2], *flipped:
            path.write_bytes(damaged)
            for name, ask in QUESTIONS.items():
                try:
                    assert ask(RunHistory("out")) == answers[name]
                except ValueError as error:
                    assert f"{path}, is damaged" in str(error)
                    noticed.add(path.name.split("-")[0])
        path.write_bytes(data)
    assert noticed >= {"history.json", "picks", "bounds", "rows", "spans", "documents", "text"}


def forge(change):
    """Change the history's fields, and give it the hash that goes with them."""
    fields = json.loads(Path("out/_hf_multifile/history.json").read_bytes())
    del fields["check"]
    change(fields, next(iter(fields["parts"].values())))
    Path("out/_hf_multifile/history.json").write_bytes(stored.dumps(fields))


def with_description(part, **changes):
    folder = Path("out/_hf_multifile")
    described = json.loads(np.concatenate(list(stored.read_array(folder, part["tokens"]))).tobytes())
    data = json.dumps(described | changes).encode()
    part["tokens"]["check"] = xxhash.xxh3_128_hexdigest(data)
    stored.write_array(np.frombuffer(data, np.uint8), folder / stored.file_name(part["tokens"]))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda fields, part: part["rows"].update(name="../../c/a"), "none of its arrays"),
        (lambda fields, part: with_description(part, folder="../../work/c"), "outside the token cache"),
        (lambda fields, part: with_description(part, runs=[["/c/a.jsonl", *[0] * 8]]), "outside the token cache"),
        (lambda fields, part: part.pop("spans"), "damaged"),
        (lambda fields, part: fields.update(steps=500), "damaged"),
        (lambda fields, part: fields.update(version=2), "newer hf_multifile"),
    ],
)
def test_a_strangers_history_cannot_name_other_paths(change, message):
    train(dataset())
    forge(change)
    with pytest.raises(ValueError, match=message):
        RunHistory("out").find("105 106")


def test_asking_imports_no_torch_and_unpickles_nothing():
    train(dataset())
    script = """
import sys
from hf_multifile import RunHistory
from hf_multifile.cli import main

sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
print(RunHistory("out").steps(1).num_rows, main(["trace", "out"]), main(["trace", "out", "--text", "105 106"]))
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    assert python("-c", script).endswith("4 0 0\n[]\n")


def test_what_a_history_does_not_hold_is_an_error():
    train(dataset(), on_changed_data="never")
    with pytest.raises(ValueError, match='on_changed_data="never"'):
        RunHistory("out").files()
    with pytest.raises(FileNotFoundError, match="c holds no history"):
        RunHistory("c")
    foreign = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4
    MultiFileTrainer(tiny_model(), arguments("foreign", save_strategy="epoch"), train_dataset=foreign).train()
    with pytest.raises(ValueError, match="not one of hf_multifile"):
        RunHistory("foreign").find("5 6")


def test_a_stream_is_traced_through_its_samples(tiny_pieces):
    write("c/more.jsonl", jsonl(range(first, first + 9) for first in range(300, 1000, 10)))
    trainer = train(dataset().stream(min_pool_size=8), batch=2)
    history = RunHistory("out")
    assert [(each["tokens"], each["tokens_seen"]) for each in history.files().sort_by("file").to_pylist()] == [
        (90, 90),
        (90, 90),
        (630, 630),
    ]
    for step, (batch,) in list(trainer.model.steps.items())[::5]:
        assert history.find(text(batch["input_ids"][0, :3].tolist()))["step"].to_pylist() == [step + 1]


def test_two_runs_are_compared_by_their_files_and_settings():
    train(dataset(), output_dir="first")
    Path("c/a.jsonl").rename("c/c.jsonl")
    write("c/b.jsonl", jsonl([range(500, 509)]))
    train(dataset(), learning_rate=0.5)
    assert [(each["change"], each["name"]) for each in RunHistory("out").changes("first").to_pylist()] == [
        ("added", "c/c.jsonl"),
        ("removed", "c/a.jsonl"),
        ("edited", "c/b.jsonl"),
        ("setting", "learning_rate"),
    ]


def test_the_model_card_says_what_was_trained_on_without_a_path():
    sources = {"web|news": dataset(str(Path("c/a*").absolute())), "books": dataset("c/b*")}
    model, mixed = tiny_model(), mix(sources, [3, 1], total_tokens=200)
    model.resize_token_embeddings(1000)
    (trainer := MultiFileTrainer(model, arguments(epochs=1), train_dataset=mixed)).train()
    trainer.create_model_card()
    card = Path("out/README.md").read_text()
    assert "| web\\|news | 1 | 90 | 135 | 1.50 |\n| books | 1 | 90 | 45 | 0.50 |" in card
    assert ".jsonl" not in card and str(Path.cwd()) not in card
