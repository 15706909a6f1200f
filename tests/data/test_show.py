import pickle

import pytest
from chats import SMOLLM, byte_tokenizer, save, turns
from helpers import BERT, GPT2, MISTRAL, T5, real_tokenizer, write

from hf_multifile import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix


def test_every_kind_of_row_shows_its_scored_tokens():
    gpt2, file = real_tokenizer(GPT2), write("a.txt", "One two , three\nFour five")
    lines = MultiFileDataset(file, gpt2, 4, chunking="split", overlap=2)
    assert [lines.show(0), lines.show(1)] == ["One⟦ two , three⟧", " , three⟦<|endoftext|>⟧"]
    assert mix([lines.select([2])], [1]).show(-1) == "Four⟦ five<|endoftext|>⟧"
    packed = MultiFileDataset(file, gpt2, 9, chunking="pack", sample_by="line")
    assert packed.show(0) == "One⟦ two , three<|endoftext|>⟧Four⟦ five<|endoftext|>⟧"
    masked = MultiFileDataset(file, real_tokenizer(BERT), 9, chunking="split", mlm=True)
    assert masked.show(1) == "[CLS]⟦ four five⟧ [SEP]"
    pairs = MultiFilePairDataset(write("a.tsv", "A dog\tEin Hund\n"), real_tokenizer(T5), 9)
    assert pairs.show(0) == "A dog</s>\n⟦Ein Hund</s>⟧"
    chat = MultiFileChatDataset(save([turns("Hi", "中文")]), real_tokenizer(SMOLLM), 99)
    assert chat.show(0).endswith("Hi<|im_end|>\n<|im_start|>assistant\n⟦中文<|im_end|>⟧\n")
    with pytest.raises(ValueError, match="original dataset"):
        pickle.loads(pickle.dumps(chat)).show(0)


def test_text_cannot_steer_the_terminal_or_pass_for_a_mark():
    tokenizer, odd = byte_tokenizer(), "a\x1b[2J⟦b⟧\u202e\x9b中"
    escaped = r"\x1b[2J\u27e6b\u27e7\u202e\x9b中"
    assert MultiFileDataset(write("a.txt", odd), tokenizer, 99, chunking="split").show(0) == f"a⟦{escaped}</s>⟧"
    pairs = MultiFilePairDataset(write("a.tsv", f"{odd}\t{odd}"), tokenizer, 99)
    assert pairs.show(0) == f"a{escaped}\n⟦a{escaped}</s>⟧"


def test_a_long_conversation_decodes_each_token_a_few_times(monkeypatch):
    tokenizer, decoded = byte_tokenizer(), []
    chat = MultiFileChatDataset(save([turns(*["é?", "中!"] * 200)]), tokenizer, 10**5)
    len(chat)
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: decoded.append(len(ids)) or decode(ids, **options))
    assert chat.show(0) == "<|im_start|>user\né?<|im_end|>\n<|im_start|>assistant\n⟦中!<|im_end|>⟧\n" * 200
    assert sum(decoded) <= 6 * chat.lengths[0]


def test_sentencepiece_keeps_its_spaces_at_the_marks():
    pytest.importorskip("mistral_common")
    tokenizer = real_tokenizer(MISTRAL)
    packed = MultiFileDataset(write("a.txt", "One  two 𝔘\n𝔘 three"), tokenizer, 99, chunking="pack", sample_by="line")
    assert packed.show(0).count("⟦") == 2
    assert packed.show(0).replace("⟦", "").replace("⟧", "") == tokenizer.decode(packed[0]["input_ids"])
