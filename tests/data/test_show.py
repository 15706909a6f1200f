import pickle

import pytest
from chats import SMOLLM, save, turns
from helpers import BERT, GPT2, T5, real_tokenizer, write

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
