"""A dataset has the tokenizer's own ids, wherever its text is cut and whichever engine encodes it."""

import collections
import contextlib
import copy
import functools
import glob
import gzip
import itertools
import json
import os
import random
import threading
import zipfile
from pathlib import Path

import pytest
import transformers
from helpers import (
    BERT,
    GPT2,
    MISTRAL,
    T5,
    XLMR,
    SlowTokenizer,
    awkward_text,
    documents,
    jsonl,
    number_tokenizer,
    real_tokenizer,
    rows,
    text,
    write,
)
from tokenizers import Tokenizer

from hf_multifile import MultiFileDataset
from hf_multifile.reading import slices
from hf_multifile.tokens import bpe, encoder
from hf_multifile.tokens.engine import TokenizerEngine, equal, flatten
from hf_multifile.tokens.tokenizer import TokenizerSpec

ENGINES = {
    GPT2: "fastokens",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "fastokens",
    "FacebookAI/roberta-base": "fastokens",
    BERT: "words",
    T5: "words",
    XLMR: "words",
    MISTRAL: "fastokens",
}


def cases(names, quick):
    """Return the names as parameters, of which all but the `quick` ones are slow."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@functools.cache
def small_gpt2_json():
    settings = json.loads(real_tokenizer(GPT2).backend_tokenizer.to_str())
    model = settings["model"]
    model["merges"] = model["merges"][:2000]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 256 + 2000}
    return json.dumps(settings | {"added_tokens": []})


def small_gpt2():
    """Return a new GPT-2 tokenizer with only its first merges, which saves a second each time that an engine loads."""
    backend = Tokenizer.from_str(small_gpt2_json())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def own_ids(files, tokenizer, **options):
    dataset = MultiFileDataset(files, tokenizer, 10**6, chunking="split", add_eos=False, **options)
    return rows(dataset), dataset.report.engine


@pytest.mark.parametrize("name", cases(ENGINES, quick=[GPT2, BERT, T5, MISTRAL]))
@pytest.mark.mostly_slow
def test_ids_equal_the_tokenizers_however_documents_are_cut(name, tiny_pieces):
    rng, tokenizer = random.Random(name), real_tokenizer(name)
    shapes = itertools.product([1, 30, 300], [0, 0, 4, 4])  # the number of words, and of special tokens among them
    texts = [awkward_text(rng, size, tokenizer.all_special_tokens[:specials]) for size, specials in shapes]
    for at, item in enumerate(texts):
        data = item.replace("\n", "\r\n" if at % 3 == 0 else "\n").encode()
        write(f"{at}.txt.gz", gzip.compress(data)) if at % 2 else write(f"{at}.txt", data)
    write("z.jsonl", jsonl(texts))
    tokenizer("a b c d e f", truncation=True, max_length=4)
    found = own_ids("*", tokenizer, sample_by="document")
    assert found == (tokenizer(texts * 2)["input_ids"], ENGINES[name])


@pytest.mark.parametrize("name", cases([GPT2, BERT, T5], quick=[BERT]))
def test_blank_text_at_the_start_or_end_of_a_part(name, tiny_pieces):
    tokenizer, blanks = real_tokenizer(name), ["\n" * 200, " " * 900, " \n\u3000" * 40]
    shapes = ["{words}{blank}", "{blank}{words}", "{words}{blank}{words}"]
    texts = [s.format(words="word " * n + "end", blank=b) for s in shapes for b in blanks for n in (0, 79, 80, 160)]
    with zipfile.ZipFile("c.zip", "w") as archive:
        for at, item in enumerate(texts):
            archive.write(write(f"a{at}.txt", item))
            write(f"b{at}.txt.gz", gzip.compress(item.encode()))
    assert own_ids("*", tokenizer, sample_by="document")[0] == tokenizer(texts * 3)["input_ids"]


@pytest.mark.parametrize("name", cases([GPT2, BERT, T5, MISTRAL], quick=[GPT2, BERT]))
@pytest.mark.parametrize("added", [["snake_case", "Ab.c"], ["the The", "中文"]])
def test_added_tokens(name, added, tiny_pieces):
    tokenizer = small_gpt2() if name == GPT2 else copy.deepcopy(real_tokenizer(name))
    item = awkward_text(random.Random(0), 200, [*added, "AB.C"] * 3)
    before = own_ids(write("a.txt", item), tokenizer, sample_by="document")[0]
    tokenizer.add_tokens(added)
    assert own_ids("a.txt", tokenizer, sample_by="document")[0] == [tokenizer(item)["input_ids"]] != before


@pytest.mark.parametrize("name", cases([T5, XLMR], quick=[T5]))
def test_no_cut_falls_where_a_token_could_lie(name, tiny_pieces):
    tokenizer = real_tokenizer(name)
    texts = [f"{'word ' * n}{a}：{'0' * zeros}" for n in (18, 80) for a in (100, 10, 7) for zeros in (64, 65, 70, 71)]
    for at, item in enumerate(texts):
        write(f"{at}.txt", item)
    assert own_ids("*", tokenizer, sample_by="document")[0] == tokenizer(texts)["input_ids"]


LISTS = [
    "བོད་ཡིག།\n",
    "https://example.org/a/\n",
    "a/\r\n\r\n",
    "ดี\n",
    "हिन्दी ",
    "12;345;",
    "中文，没有空格。",
    "==\n",
    "ភាសាខ្មែរ។",
]


@pytest.mark.parametrize("name", cases(ENGINES, quick=[T5]))
def test_lists_and_scripts_without_spaces(name, monkeypatch):
    """Here 2,000 characters without a cut are too many, in place of 2 Mi."""
    monkeypatch.setattr(slices, "PART_BYTES", 9000)
    monkeypatch.setattr(slices, "MAX_UNCUT", 4096)
    monkeypatch.setattr(encoder, "MAX_UNCUT", 2000)
    monkeypatch.setattr(encoder, "SEGMENT_CHARS", 500)
    units = LISTS[:-1] if name == T5 else LISTS  # to T5, all of the Khmer is one unknown token
    tokenizer, texts = real_tokenizer(name), [unit * (10_000 // len(unit)) for unit in units]
    for at, item in enumerate(texts):
        write(f"a{at}.txt", item)
        write(f"b{at}.txt.gz", gzip.compress(item.encode()))
    expected = tokenizer([item.replace("\r\n", "\n") for item in texts * 2])["input_ids"]
    assert own_ids("*", tokenizer, sample_by="document")[0] == expected


def test_merges_with_quotes_and_backslashes_reach_the_engine_whole():
    signs = ['"', "\\", ",", "]", "[", "}", ":"]
    texts = ["".join(word) for size in (1, 2, 3, 4) for word in itertools.product(signs, repeat=size)]
    engine = bpe.Fastokens(TokenizerEngine(TokenizerSpec(real_tokenizer(GPT2)), threading.Lock()))
    assert equal(engine.encode(texts), flatten(real_tokenizer(GPT2)(texts)["input_ids"]))


def test_threads_are_replaced_and_none_is_left(monkeypatch, tiny_pieces):
    """Only a thread's end frees the words that fastokens remembered on it."""
    batches, encode = collections.Counter(), bpe.Fastokens.encode

    def counting(engine, texts):
        batches[threading.current_thread()] += 1
        return encode(engine, texts)

    monkeypatch.setattr(bpe.Fastokens, "encode", counting)
    monkeypatch.setattr(bpe.Fastokens, "batch_chars", 100)
    tokenizer, item, before = small_gpt2(), awkward_text(random.Random(0), 1200), dict(os.environ)
    found = own_ids(write("a.txt", item), tokenizer, sample_by="document", num_proc=2)
    assert found == ([tokenizer(item)["input_ids"]], "fastokens")
    assert len(batches) > 20 and not any(thread.is_alive() for thread in batches)
    assert dict(os.environ) == before
    for path in glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            assert not Path(path).read_text().startswith("fastokens")


def test_split_special_tokens_is_another_tokenizer():
    tokenizer, item = small_gpt2(), "a <|endoftext|> b"
    unsplit = [[64, 220, tokenizer.eos_token_id, 275]]
    assert own_ids(write("a.txt", item), tokenizer)[0] == unsplit
    tokenizer.split_special_tokens = True
    assert own_ids("a.txt", tokenizer)[0] == [tokenizer(item)["input_ids"]] != unsplit


@pytest.mark.parametrize("word, engine", [("Hello", "tokenizer"), ("zebra", "tokenizer"), ("absent", "fastokens")])
def test_an_engine_that_disagrees_is_not_used(word, engine):
    """Hello is among the awkward strings; zebra is only in the corpus."""
    tokenizer = small_gpt2()

    class Rewriting(type(tokenizer)):
        def __call__(self, text, **options):
            return super().__call__([item.replace(word, "horse") for item in text], **options)

    tokenizer.__class__ = Rewriting
    assert own_ids(write("a.txt", "Hello zebra"), tokenizer) == (tokenizer(["Hello zebra"])["input_ids"], engine)


def test_a_pure_python_tokenizer_on_several_processes():
    many = documents(400, 200)
    assert own_ids(write("a.jsonl", jsonl(many)), SlowTokenizer(), num_proc=2) == (many, "tokenizer")
    assert own_ids("a.jsonl", SlowTokenizer(offset=1))[0] == [[id_ + 1 for id_ in ids] for ids in many]


def test_an_id_over_16_bits_survives():
    assert own_ids(write("a.txt", text([5, 65539, 65535])), number_tokenizer(size=65540))[0] == [[5, 65539, 65535]]


def test_only_the_text_around_a_byte_that_the_vocabulary_lacks_goes_to_the_tokenizer(monkeypatch):
    tokenizer, slow, encode = real_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), [], TokenizerEngine.encode
    monkeypatch.setattr(TokenizerEngine, "encode", lambda self, texts: slow.extend(texts) or encode(self, texts))
    text = "Some words here. " * 15_000 + "\x04" + " And more words." * 15_000
    dataset = MultiFileDataset(write("a.txt", text), tokenizer, 10**6, drop_remainder=False, add_eos=False)
    assert rows(dataset) == [tokenizer(text)["input_ids"]] and sum(map(len, slow)) < len(text) / 8
