"""Tests `overlaps` and `decontaminate` on the text of Python's own manual, against a plain search."""

import csv
import functools
import itertools
import json
import random
import re
import sysconfig
import textwrap
from pydoc_data.topics import topics

import pytest
from chats import CHATML, byte_tokenizer, save, turns
from helpers import BERT, GPT2, MISTRAL, T5, jsonl, real_tokenizer, write

from hf_multifile import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix
from hf_multifile.cli import main
from hf_multifile.data import overlaps

DISGUISES = {
    "wrapped": lambda text: textwrap.fill(text, 30),
    "indented": lambda text: textwrap.indent(textwrap.fill(text, 50), "    > "),
    "in another case": str.upper,
    "without its end": lambda text: text[: len(text) * 3 // 4],
    "without its start": lambda text: text[len(text) // 4 :],
}


def letters(text):
    return "".join(filter(str.isalnum, text.lower()))


@functools.cache
def sentences():
    """Return different sentences in a fixed random order. The manual prints some of its sections twice."""
    every = re.split(r"(?<=[.:?]) (?=[A-Z])", " ".join(" ".join(topics.values()).split()))
    found = sorted(
        {
            letters(each): each
            for each in every
            if re.fullmatch(r"[\w .,:;()\"*=+/-]+", each, re.ASCII) and 30 < len(each) < 400
        }.values()
    )
    random.Random(0).shuffle(found)
    return found


def items(count):
    """Return sentences that are long enough for three quarters of them to be a match, and all others."""
    long = [each for each in sentences() if len(letters(each)) > 90][:count]
    return long, [each for each in sentences() if each not in long]


def plain_search(documents, items):
    """Return the share of each item that each document holds, by their lines, where that is at least half."""
    found, documents = {}, list(map(letters, documents))
    holders = {}
    for line, text in enumerate(documents, 1):
        for at in range(len(text) - 49):
            holders.setdefault(text[at : at + 50], set()).add(line)
    for number, item in enumerate(map(letters, items), 1):
        if 20 <= len(item) < 50:
            found |= {(line, number): 1.0 for line, text in enumerate(documents, 1) if item in text}
        covered = {}
        for at in range(len(item) - 49):
            for line in holders.get(item[at : at + 50], ()):
                covered.setdefault(line, set()).update(range(at, at + 50))
        found |= {(line, number): len(own) / len(item) for line, own in covered.items() if 2 * len(own) >= len(item)}
    return found


def pairs_of(table):
    return {(entry["line"], entry["against_line"]): entry["share"] for entry in table.to_pylist()}


def texts_in(name, texts, tokenizer, **options):
    return MultiFileDataset(write(name, jsonl(texts)), tokenizer, 64, drop_remainder=False, **options)


def decoded(dataset, tokenizer):
    return tokenizer.decode([id_ for row in dataset for id_ in row["input_ids"].tolist()])


@pytest.mark.parametrize("name", [GPT2, MISTRAL, T5, BERT])
@pytest.mark.parametrize("inside", ["documents", "conversations", "one long file"])
@pytest.mark.mostly_slow
def test_disguised_copies_are_all_found(name, inside):
    tokenizer, (questions, others) = real_tokenizer(name), items(50)
    copies = [disguise(each) for each, disguise in zip(questions[:40], itertools.cycle(DISGUISES.values()))]
    texts = [f"{others[2 * at]}\n{copy}\n{others[2 * at + 1]}" for at, copy in enumerate(copies)]
    with open("benchmark.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "question"), *enumerate(questions)])
    benchmark = MultiFileDataset("benchmark.csv", byte_tokenizer(), 64, text_column="question")
    if inside == "documents":
        train = texts_in("a.jsonl", texts, tokenizer)
    elif inside == "conversations":
        chats = [turns(*[text, "I see."][:: (-1) ** at]) for at, text in enumerate(texts)]
        template = CHATML.replace("<|im_end|>", tokenizer.eos_token or tokenizer.sep_token)
        train = MultiFileChatDataset(save(chats), tokenizer, 2000, chat_template=template)
    else:
        train = MultiFileDataset(write("a.txt", "\n".join(texts)), tokenizer, 64)
    found = train.overlaps(benchmark).sort_by("against_line").to_pylist()
    assert [(entry["against_file"], entry["against_line"]) for entry in found] == [
        ("benchmark.csv", n) for n in range(2, 42)
    ]
    assert all(letters(copy) in letters(entry["text"]) for copy, entry in zip(copies, found, strict=True))
    if inside != "one long file":
        assert [entry["line"] for entry in found] == list(range(1, 41))
    elif name in (GPT2, MISTRAL):  # the others drop line ends
        starts = itertools.accumulate((text.count("\n") + 1 for text in texts[:-1]), initial=2)
        assert all(0 <= start - entry["line"] <= 1 for start, entry in zip(starts, found, strict=True))


def test_at_most_one_in_a_hundred_honest_entries_is_flagged():
    """The entries are sentences of Python's manual, and the corpus is its library, which tells of the same things."""
    train = MultiFileDataset(f"{sysconfig.get_path('stdlib')}/*.py", GPT2, 64, exclude="pdb.py")  # it has copies
    held = texts_in("held.jsonl", sentences()[:1000], GPT2)
    assert held.report.documents == 1000 and len(set(train.overlaps(held)["against_line"].to_pylist())) <= 10


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.mostly_slow
def test_the_pairs_are_those_of_a_plain_search(seed, monkeypatch, tiny_pieces):
    monkeypatch.setattr(overlaps, "_AT_ONCE", 700)
    rng, tokenizer = random.Random(seed), real_tokenizer([GPT2, MISTRAL][seed % 2]) if seed < 4 else byte_tokenizer()
    foreign = ["\u0416\u0443\u043a", "\u4e2d\u6587", "\u00c9t\u00e9", "\u2014", "\U0001f642"]
    pool = [re.sub(" ", lambda _: f" {rng.choice(foreign)} ", each, count=2) for each in sentences()[:120]]
    entries = [rng.choice(pool)[: rng.choice([15, 26, 40, 60, 70, 400])] for _ in range(100)]

    def fragment():
        text = rng.choice(pool)
        return rng.choice([str, str.upper])(text[rng.choice([0, 0, rng.randrange(len(text))]) :][: rng.randint(1, 200)])

    documents = ["x " + " ".join(fragment() for _ in range(rng.choice([1, 3, 8, 60]))) for _ in range(60)]
    found = pairs_of(texts_in("a.jsonl", documents, tokenizer).overlaps(texts_in("b.jsonl", entries, tokenizer)))
    assert found == pytest.approx(plain_search(documents, entries)) and len(found) > 100


def test_a_templates_own_text_and_a_prefix_do_not_count():
    tokenizer, preamble = byte_tokenizer(), sentences()[0] * 4
    chats = [
        MultiFileChatDataset(save(records, f"{name}.jsonl"), tokenizer, 4000, chat_template=preamble + CHATML)
        for name, records in {
            "train": [turns("Name a bird that cannot fly.", "The kiwi."), turns("Hello", "Hi")],
            "test": [turns("Hello", "Hi"), turns("NAME A BIRD THAT CANNOT FLY", "An emu")],
        }.items()
    ]
    assert pairs_of(chats[0].overlaps(chats[1])).keys() == {(1, 2)}
    pairs = [
        MultiFilePairDataset(write(name, content), tokenizer, 4000, source_prefix=preamble)
        for name, content in (("a.tsv", f"a\tb\nc\t{sentences()[1]}"), ("b.tsv", f"{sentences()[1]}\td\ne\tf"))
    ]
    assert pairs_of(pairs[0].overlaps(pairs[1])).keys() == {(2, 1)}


def test_a_document_is_left_out_and_of_a_long_one_only_the_passage():
    tokenizer, (questions, others) = byte_tokenizer(), items(3)
    before, after = " ".join(others[:50]), " ".join(others[50:100])
    texts = [others[100], f"Quiz: {questions[0].upper()} Go!", f"{before} # {questions[1]} # {after}", others[101]]
    assert len(texts[2]) > 8192
    clean = texts_in("a.jsonl", texts, tokenizer).decontaminate(benchmark := texts_in("b.jsonl", questions, tokenizer))
    kept = decoded(clean, tokenizer)
    assert letters(kept.replace("</s>", "")) == letters(others[100] + before + after + others[101])
    served = len(kept.replace("</s>", ""))
    assert clean.report.dropped == {"overlapping a benchmark": len("".join(texts)) - served}
    assert len(clean.overlaps(benchmark)) == 0


def test_leaving_out_combines_with_the_rest_and_a_later_start_scans_nothing(monkeypatch):
    tokenizer, (questions, others) = byte_tokenizer(), items(10)
    write("a.jsonl", jsonl(others[:30] * 2 + questions[:5]))
    write("b.jsonl", jsonl([f"Q: {each}" for each in questions[5:]] + others[30:60]))
    write("c.jsonl", jsonl(questions))

    def kept():
        a, b, benchmark = (MultiFileDataset(f"{name}.jsonl", tokenizer, 512, chunking="split") for name in "abc")
        sides = mix({"a": a, "b": b}).deduplicate().decontaminate([benchmark]).train_test_split(0.2)
        return sorted(tokenizer.decode(row["input_ids"][:-1]) for side in sides.values() for row in side)

    assert kept() == sorted(others[:60])
    monkeypatch.setattr(overlaps, "_matches", None)
    assert kept() == sorted(others[:60])


def test_a_benchmark_of_another_kind_is_a_source_of_the_config_file(capsys):
    (questions, others), tokenizer = items(4), byte_tokenizer()
    tokenizer.save_pretrained("model")
    save([turns(each, "Yes.") for each in others[:20]] + [turns(f"Solve: {questions[2]}", "No.")])
    write("quiz.tsv", "id\tquestion\tanswer\n" + "".join(f"1\t{each.replace(chr(34), '')}\tB\n" for each in questions))
    sources = {"talk": {"train_data_files": "chat.jsonl", "chat": True}}
    sources["quiz"] = {"eval_data_files": "quiz.tsv", "text_column": "question"}
    keys = json.dumps({"tokenizer": "model", "block_size": 512, "sources": sources})

    def inspect(*flags):
        assert main(["inspect", write("run.yaml", keys), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    found = inspect()["eval"]
    assert found["overlaps"]["documents"] == 1 and "overlaps" in [each["kind"] for each in found["warnings"]]
    assert found["overlaps"]["examples"][0].items() >= {"file": "chat.jsonl", "line": 21, "against_line": 4}.items()
    clean = inspect("--decontaminate")
    assert clean["train"]["report"]["rows"] == 20 and clean["eval"]["overlaps"]["documents"] == 0


def test_a_benchmark_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(overlaps, "MOST_TOKENS", 100)
    train = texts_in("a.jsonl", sentences()[:9], byte_tokenizer())
    with pytest.raises(ValueError, match="over the limit of 100"):
        train.overlaps(train)
