"""Tokenizers, corpora, models and launchers that the tests share."""

import functools
import importlib.resources
import json
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

ROOT = Path(__file__).parent.parent
PAD, EOS, BOS, UNK, MASK = range(5)
VOCABULARY = 100
GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
XLMR, MISTRAL = "FacebookAI/xlm-roberta-base", "the vocabulary of Mistral 7B"


def number_tokenizer(wrap=None, size=VOCABULARY, **changes):
    """The word "17" has id 17, so that tests can spell ids out. `wrap` is a template, such as "<s> $A </s>"."""
    words = ["<pad>", "</s>", "<s>", "<unk>", "<mask>", *map(str, range(5, size))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if wrap:
        backend.post_processor = processors.TemplateProcessing(wrap, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    names = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token", "mask_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names | changes)


def wrapping_tokenizer():
    return number_tokenizer("<s> $A </s>")


def tied_unigram():
    """It has T5's scores for dashes, whose ties a plain copy of the tokenizer breaks in another way."""
    scores = {
        "<unk>": 0,
        "</s>": 0,
        "▁word": -5,
        "▁": -2.0122928619384766,
        "-": -5.129043102264404,
        "---": -12.130167007446289,
    }
    backend = Tokenizer(models.Unigram(list(scores.items()), 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.backend_tokenizer.model = models.Unigram(list(scores.items()), 0)  # the constructor made such a copy
    return tokenizer


class SlowTokenizer(transformers.PreTrainedTokenizer):
    """A pure-Python `number_tokenizer` that takes `delay` seconds a word."""

    def __init__(self, delay=0.0, offset=0):
        self.delay, self.offset = delay, offset
        super().__init__(eos_token="1")
        self.split_special_tokens = True

    vocab_size = VOCABULARY

    def get_vocab(self):
        return {str(id_): id_ for id_ in range(VOCABULARY)}

    def _tokenize(self, text, **options):
        time.sleep(self.delay * sum(word.isdecimal() for word in text.split()))
        return text.split()

    def _convert_token_to_id(self, token):
        return int(token) + self.offset if token.isdecimal() and int(token) < VOCABULARY else UNK

    def _convert_id_to_token(self, id_):
        return str(id_)


@functools.cache
def real_tokenizer(name):
    if name != MISTRAL:
        return transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        model = importlib.resources.files("mistral_common") / "data/tokenizer.model.v1"
        write(f"{folder}/tokenizer.model", model.read_bytes())
        return transformers.LlamaTokenizer.from_pretrained(folder)


def documents(count, longest=20, seed=0, shortest=1):
    rng = random.Random(seed)
    return [[rng.randrange(5, VOCABULARY) for _ in range(rng.randint(shortest, longest))] for _ in range(count)]


WORDS = [
    *("the", "The", "tokenizer's", "unbelievable", "I'll", "x", "3.14", "2024", "snake_case", "(a)", "...", "café"),
    *(
        "Привет",
        "中文没有空格",
        "，",
        "。",
        "日本語",
        "🙂",
        "e\u0301",
        "\u0301\u0308",
        "\u0600",
        "\uff9e",
        "\x7f",
        "\u0378",
    ),
    *("\u200b", "\u2028", "\u00a0", "\x0b", "▁", "a" * 130, "=" * 70, "ΟΔΟΣ", "İ", "\ufb01"),
]
GAPS = [" "] * 12 + ["", "", "  ", "\n", "\n\n", "\t", " \n ", " " * 9]


def awkward_text(rng, size, extra=()):
    return "a" + "".join(rng.choice(GAPS) + rng.choice([*WORDS, *extra]) for _ in range(size))


def text(ids):
    return " ".join({EOS: "</s>", BOS: "<s>"}.get(id_, str(id_)) for id_ in ids)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def jsonl(texts):
    return "".join(json.dumps({"text": item if isinstance(item, str) else text(item)}) + "\n" for item in texts)


def write_pairs(path, count, longest=12, seed=0):
    pairs = list(zip(documents(count, longest, seed), documents(count, longest, seed + 1), strict=True))
    write(path, "".join(f"{text(source)}\t{text(target)}\n" for source, target in pairs))
    return pairs


def rows(dataset, key="input_ids"):
    return [item[key].tolist() for item in dataset]


def pairs_in(dataset):
    """Return the input and the target of each pair, without the EOS in which every target must end."""
    labels = rows(dataset, "labels")
    assert all(ids[-1] == EOS for ids in labels)
    return [(source, ids[:-1]) for source, ids in zip(rows(dataset), labels, strict=True)]


def pieces(cache):
    return sorted(path for path in Path(cache).glob("v1/*/pieces/*") if not path.suffix)


def tiny_model(kind="gpt2", dropout=0.0, attention="eager"):
    torch.manual_seed(0)
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3, **ids}
    bert = {"intermediate_size": 16, "hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout, **sizes}
    settings = {
        "gpt2": {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout, **sizes},
        "llama": {"intermediate_size": 16, "attention_dropout": dropout, **sizes},
        "bloom": sizes,
        "bert": bert,
        "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": dropout, **ids},
    }[kind]
    if kind == "t5":
        settings["decoder_start_token_id"] = PAD
    auto = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(kind, "AutoModelForCausalLM")
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, auto).from_config(config, attn_implementation=attention)


def arguments(output_dir="out", batch=4, accumulation=1, epochs=2, **changes):
    settings = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": epochs,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "ddp_find_unused_parameters": False,
    }
    return transformers.Seq2SeqTrainingArguments(output_dir, **settings | changes)


class Trace(transformers.TrainerCallback):
    """The rate that each update really used, and the step and epoch of each evaluation."""

    def __init__(self):
        self.rates, self.evaluations = [], []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluations.append((state.global_step, round(state.epoch or 0, 9)))


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))
