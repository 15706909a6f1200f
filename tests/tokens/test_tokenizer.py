"""Tokenizers of each kind are loaded, copied or refused."""

import copy
import importlib.resources
import multiprocessing
import pickle
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import sentencepiece
import transformers
from chats import byte_tokenizer
from helpers import (
    T5,
    awkward_text,
    real_tokenizer,
    rows,
    tied_unigram,
    write,
)

from hf_multifile import BadRecordError, MultiFileDataset, MultiFilePairDataset, tokenizer_from_vocab
from hf_multifile.tokens.tokenizer import TokenizerSpec, in_languages


def own_ids(files, tokenizer, **options):
    return rows(MultiFileDataset(files, tokenizer, 10**6, chunking="split", add_eos=False, **options))


def test_dropout_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.model.dropout = 0.001
    with pytest.raises(ValueError, match="cannot be cached"):
        own_ids(write("a.txt", "a"), tokenizer)


def test_a_tokenizer_by_folder(tok):
    tok.save_pretrained("tok")
    assert own_ids(write("a.txt", "5 6"), "tok") == [[5, 6]]


def test_a_tokenizer_json_is_answered_with_the_line_that_loads_it(tok):
    tok.save_pretrained("tok")
    with pytest.raises(ValueError, match=r"PreTrainedTokenizerFast\(tokenizer_file='tok/tokenizer.json', eos_token="):
        own_ids(write("a.txt", "5 6"), "tok/tokenizer.json")


@pytest.mark.parametrize("model", ["tokenizer.model.v1", pytest.param("tekken_240911.json", marks=pytest.mark.slow)])
def test_mistral_commons_tokenizers(model, tiny_pieces):
    tokenizer = transformers.MistralCommonBackend(importlib.resources.files("mistral_common") / "data" / model)
    item = awkward_text(random.Random(0), 300)
    assert own_ids(write("a.txt", item), tokenizer, sample_by="document") == [tokenizer(item)["input_ids"]]
    pairs = MultiFilePairDataset(write("a.tsv", "Go.\tGeh."), tokenizer, 9)
    source, target = tokenizer(["Go.", "Geh."])["input_ids"]
    assert rows(pairs) + rows(pairs, "labels") == [source, [*target, tokenizer.eos_token_id]]


def test_pairs_without_a_target_language():
    sentencepiece.SentencePieceTrainer.train(input=write("a.tsv", "a b\tc"), model_prefix="m", model_type="char")
    vocabulary = write("vocab.json", '{"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "▁": 4, "a": 5}')
    with pytest.raises(ValueError, match="tgt_lang is None"):
        len(MultiFilePairDataset("a.tsv", transformers.M2M100Tokenizer(vocabulary, "m.model"), 9))


def test_tokenizer_from_vocab():
    tokenizer = tokenizer_from_vocab(write("v.txt", "\ufeff<s>\r\n<e>\r\n<unk>\r\ndon't\r\ngo\r\n\r\n"))
    assert tokenizer("go don't stop")["input_ids"] == [0, 4, 3, 2, 1]
    assert (tokenizer.pad_token_id, len(tokenizer)) == (5, 6)
    with pytest.raises(BadRecordError, match="line 5: 'a' is also on line 4"):
        tokenizer_from_vocab(write("v.txt", "<s>\n<e>\n<unk>\na\na\n"))
    with pytest.raises(ValueError, match="eos_token="):
        tokenizer_from_vocab(write("v.txt", "<s>\n</s>\n<unk>\n"))


@pytest.mark.parametrize(
    "make", [tied_unigram, pytest.param(lambda: real_tokenizer(T5), marks=pytest.mark.slow, id="t5")]
)
@pytest.mark.parametrize("way", ["stream", "pickle", "executor", "language"])
def test_copies_of_a_unigram_tokenizer_break_ties_as_it_does(make, way):
    tokenizer, item = make(), " ".join("-" * size for size in range(1, 40))
    expected = tokenizer(item, add_special_tokens=False)["input_ids"]
    assert copy.deepcopy(tokenizer)(item, add_special_tokens=False)["input_ids"] != expected
    dataset = MultiFileDataset(write("a.txt", item), tokenizer, len(expected), add_eos=False)
    if way == "stream":
        next(iter(dataset.stream()))
    elif way == "pickle":
        dataset = pickle.loads(pickle.dumps(dataset))
    elif way == "executor":
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            dataset.prepare(executor)
    else:
        copied = in_languages(tokenizer, {"src_lang": "de"})
        dataset = MultiFileDataset("a.txt", copied, len(expected), add_eos=False)
    assert rows(dataset)[0][:-1] == expected[:-1]


@pytest.mark.slow
def test_a_copy_of_t5s_tokenizer_has_its_vocabulary_but_another_fingerprint():
    original, copied = TokenizerSpec(real_tokenizer(T5)), TokenizerSpec(copy.deepcopy(real_tokenizer(T5)))
    assert original.vocabulary_hash() == copied.vocabulary_hash() and original.fingerprint() != copied.fingerprint()
