"""Compares each engine with the tokenizer, without the encoder's checks, which would hide a wrong one.

With HF_MULTIFILE_TEST_ALL=1 the slow sweep covers every code point.
"""

import functools
import json
import os
import random
import sys
import threading

import pytest
import transformers
from helpers import BERT, MISTRAL, T5, XLMR, awkward_text, real_tokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from hf_multifile.tokens.bpe import Metaspace
from hf_multifile.tokens.encoder import choose_engine
from hf_multifile.tokens.engine import TokenizerEngine, equal, flatten
from hf_multifile.tokens.tokenizer import TokenizerSpec
from hf_multifile.tokens.words import Words

CASED_BERT = "google-bert/bert-base-cased"
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
# The ways in which Llama 2, Mistral and Gemma have been converted: a normalizer and a pre-tokenizer.
STYLES = {
    "first": (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}),
    "always": (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}),
    "legacy": ({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}, None),
    "gemma": (REPLACE, SPLIT),
}


@functools.cache
def small_mistral_json():
    """Keep only the characters and the 4,000 first tokens, so that each changed tokenizer loads quickly."""
    settings = json.loads(real_tokenizer(MISTRAL).backend_tokenizer.to_str())
    model = settings["model"]
    kept = [token for token, id_ in model["vocab"].items() if id_ < 4000 or len(token) == 1]
    vocabulary = model["vocab"] = {token: id_ for id_, token in enumerate(kept)}
    model["merges"] = [[a, b] for a, b in model["merges"] if {a, b, a + b} <= vocabulary.keys()]
    return json.dumps(settings)


def sentencepiece_bpe(style, merges=(), added=()):
    settings = json.loads(small_mistral_json())
    settings["normalizer"], settings["pre_tokenizer"] = STYLES[style]
    for left, right in merges:
        settings["model"]["vocab"].setdefault(left + right, len(settings["model"]["vocab"]))
        settings["model"]["merges"].insert(0, [left, right])
    backend = Tokenizer.from_str(json.dumps(settings))
    backend.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def fallback_of(tokenizer):
    return TokenizerEngine(TokenizerSpec(tokenizer), threading.Lock())


def differing(kind, tokenizer, texts):
    """Return the first texts to which this kind of engine gives other ids than the tokenizer."""
    fallback = fallback_of(tokenizer)
    ids, counts = kind(fallback).encode(texts)
    expected = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    if equal((ids, counts), flatten(expected)):
        return []
    rows = zip(texts, counts.cumsum(), counts, expected, strict=True)
    return [item for item, stop, count, right in rows if ids[stop - count : stop].tolist() != right][:5] or ["more ids"]


def code_points():
    if os.environ.get("HF_MULTIFILE_TEST_ALL"):
        return [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]
    return [*range(0x3100), *range(0xFB00, 0x10000), *range(0x3100, 0xD800, 37), *range(0x10000, sys.maxunicode, 499)]


@pytest.mark.parametrize(
    "name, step",
    [
        *((name, 17) for name in (BERT, T5, MISTRAL)),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in (BERT, CASED_BERT, T5, XLMR, MISTRAL)),
    ],
)
def test_a_sweep_of_code_points(name, step):
    points, kind = code_points()[::step], Metaspace if name == MISTRAL else Words
    for start in range(0, len(points), 100_000):
        texts = [f"{c}a {c} b{c}\n{c}c{c},{c}" for c in map(chr, points[start : start + 100_000])]
        assert differing(kind, real_tokenizer(name), texts) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, T5, MISTRAL])
def test_the_vocabulary_as_text(name):
    tokenizer, rng = real_tokenizer(name), random.Random(0)
    tokens = sorted(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()))
    words = [token.removeprefix("##").replace("▁", " ") for token in tokens]
    texts = tokens + ["".join(rng.choices(words, k=6)) for _ in range(5000)]
    assert differing(Metaspace if name == MISTRAL else Words, tokenizer, texts) == []


@pytest.mark.parametrize("split_special_tokens", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.mostly_slow
def test_sentencepiece_bpe_in_every_style(style, split_special_tokens):
    added = [
        AddedToken("<tool>", normalized=False),
        AddedToken("[L]", lstrip=True, normalized=False),
        AddedToken("[R]", rstrip=True, normalized=False),
        AddedToken("\n\n", normalized=False),
    ]
    tokenizer, rng = sentencepiece_bpe(style, [(">", "▁"), (">▁", "<"), ("x", "▁")], added), random.Random(style)
    tokenizer.split_special_tokens = split_special_tokens
    extra = ["<s>", "</s>", "<tool>", "[L]", "[R]", "> <", ">", "<", "x"] * 3
    texts = [awkward_text(rng, rng.choice([1, 2, 3, 30]), extra)[rng.randrange(2) :] for _ in range(1500)]
    assert differing(Metaspace, tokenizer, ["", " ", "▁", "  a", *texts]) == []
    assert type(choose_engine(fallback_of(tokenizer))) is Metaspace


def test_bytes_that_merge_leave_the_work_to_the_tokenizer():
    fallback = fallback_of(sentencepiece_bpe("first", [("<0x0A>", "▁")]))
    assert choose_engine(fallback) is fallback


def random_tokens(rng, letters):
    return sorted({"".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in range(rng.choice([8, 60, 400]))})


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 12))])
@pytest.mark.parametrize("model", ["WordPiece", "Unigram"])
def test_random_vocabularies(model, seed):
    """Few letters and few scores make for many ties, dead ends and unknown characters."""
    rng, letters = random.Random(seed), "abcé中"
    if model == "WordPiece":
        tokens = ["<unk>", *random_tokens(rng, letters), *("##" + token for token in random_tokens(rng, letters))]
        vocabulary = {token: id_ for id_, token in enumerate(tokens)}
        backend = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>", max_input_chars_per_word=9))
        backend.normalizer = normalizers.BertNormalizer(lowercase=bool(seed % 2), handle_chinese_chars=bool(seed % 3))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokens = [*random_tokens(rng, letters), *("▁" + token for token in random_tokens(rng, letters)), "▁"]
        scored = [(token, -rng.choice([1.0, 2.0, 3.0, 0.1, 0.2, 0.3])) for token in tokens[: len(tokens) - seed % 2]]
        backend = Tokenizer(models.Unigram([("<unk>", 0.0), *scored], unk_id=0))
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    texts = ["".join(rng.choices(letters * 4 + "Az,▁  ", k=rng.randint(0, 30))) for _ in range(1500)]
    assert differing(Words, tokenizer, texts) == []
    assert Words(fallback_of(tokenizer)).subwords


def test_a_wordpiece_vocabulary_of_whole_words():
    backend = Tokenizer(models.WordPiece({"<unk>": 0, "a": 1, "ab": 2}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    assert differing(Words, tokenizer, ["a ab aba b", ""]) == []
    assert Words(fallback_of(tokenizer)).subwords


@pytest.mark.parametrize("name", [BERT, T5])
def test_the_tokenizer_is_not_asked_about_ordinary_words(name, monkeypatch):
    tokenizer, item = real_tokenizer(name), "An unforeseeable Übermaß, of (rare) слова: 3.14!"
    engine, expected = Words(fallback_of(tokenizer)), tokenizer(item, add_special_tokens=False)["input_ids"]
    engine.encode([item])  # it asks about each character once
    monkeypatch.setattr(TokenizerEngine, "encode", lambda *args: pytest.fail("asked"))
    assert engine.encode([item])[0].tolist() == expected
