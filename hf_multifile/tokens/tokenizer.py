"""Loads, calls, copies and fingerprints transformers tokenizers, and finds the special tokens that they add."""

import copy
import json
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import orjson
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hf_multifile import process
from hf_multifile.errors import BadRecordError
from hf_multifile.reading import slices
from hf_multifile.reading.records import first_undecodable
from hf_multifile.utils import digest

# Text on which tokenizers, and engines that imitate them, are known to differ. Its ids are part of the cache key,
# so it must not change.
AWKWARD = (
    "Hello, World! It's 3.14159 o'clock; they'll say \"NO\" (twice) 1234567890.",
    " leading  and   trailing ",
    "\t'll 'S\n\n\nlines\r\nand\rreturns \n \n\tx\ty",
    "café cafe\u0301 \u0301x ÅÄÖ İstanbul straße ΟΔΟΣ ﬁ ＡＢ ① ²",
    "中文，没有空格。日本語のテキスト 한국어 Привет, мир! مرحبا ไทย हिन्दी",
    "👩‍👩‍👧 🙂\u200b\u00a0\u2028\u0085\u3000\ufeff\ufffd\U000e0001\u0378",
    "a\x00b\x7fc\x0bd\x0ce\x1ff",
    "def f(x):\n    return x**2  # snake_case http://a.b/c?d=e",
    "a" * 150 + " " * 40 + "=" * 70,
)
# These attributes change with use, or say where the tokenizer was loaded from, so a fingerprint leaves them out.
_INCIDENTAL = re.compile(r"cache|file|path|pad|truncat|warn|init_|trie|in_target|max_length|special_tokens_map|verbose")
_SCORE = re.compile(r'",[-+.\de]+\]')  # the end of a Unigram token in JSON, as in ["a",-1.5]
_LANGUAGES = ("src_lang", "tgt_lang")
PARALLELISM = "TOKENIZERS_PARALLELISM"


class Backend(NamedTuple):
    """Holds the sections of a fast tokenizer's tokenizer.json that decide its ids."""

    steps: dict[str, Any]  # the pipeline before the model: added tokens, normalizer and pre-tokenizer
    model: str  # JSON, left as it was written: these bytes stand in the cache's keys, and a warm run parses none


@dataclass
class TokenizerSpec:
    """Wraps a tokenizer for inputs or for targets. It caches `backend`, so make a new one if the tokenizer changes.

    Always copy or pickle a tokenizer inside one of these. On its own, a Unigram tokenizer comes back with the last
    digit of some scores changed, and then breaks ties differently: T5 gives other ids for a row of dashes.
    """

    tokenizer: Any
    target: bool = False

    def __reduce__(self) -> tuple:
        return _restore, (self.tokenizer, self.target, self.backend.model if self.is_unigram else None)

    @property
    def is_fast(self) -> bool:
        return hasattr(self.tokenizer, "backend_tokenizer")

    @property
    def is_unigram(self) -> bool:
        return self.is_fast and isinstance(self.tokenizer.backend_tokenizer.model, models.Unigram)

    @property
    def is_mistral_common(self) -> bool:
        return not hasattr(self.tokenizer, "get_added_vocab")

    @property
    def is_sentencepiece(self) -> bool:
        """Tell whether the vocabulary has ▁, which is how SentencePiece writes a space."""
        if self.is_fast:
            return self.tokenizer.backend_tokenizer.token_to_id("▁") is not None
        return "▁" in self.tokenizer.get_vocab()

    @property
    def name(self) -> str:
        return self.tokenizer.name_or_path or type(self.tokenizer).__name__

    @property
    def special_ids(self) -> list[int]:
        """Return the ids of the special and added tokens, and of any that the tokenizer puts before a text."""
        added = {} if self.is_mistral_common else self.tokenizer.get_added_vocab()
        return sorted({*self.tokenizer.all_special_ids, *added.values(), *Specials.of(self.tokenizer).prefix})

    def call(self, texts: list[str], special: bool = False) -> list[list[int]]:
        """Return the tokenizer's own ids for each text, with its special tokens if `special` is set."""
        if process.is_forked() and PARALLELISM in os.environ:
            os.environ[PARALLELISM] = "false"  # "true" would make the tokenizer wait for the parent's threads
        quiet = {"return_attention_mask": False, "verbose": False}
        if self.is_mistral_common:  # it takes no other option, and has no target mode
            return self.tokenizer(texts, add_special_tokens=special, **quiet)["input_ids"]
        given = {"text_target" if self.target else "text": texts, "return_token_type_ids": False}
        try:
            return self.tokenizer(**given, add_special_tokens=special, **quiet)["input_ids"]
        except KeyError as error:
            if self.target and hasattr(self.tokenizer, "tgt_lang") and error.args == (self.tokenizer.tgt_lang,):
                raise _unknown_language(self.tokenizer, "tgt_lang") from error
            raise

    def normalized(self, text: str) -> str:
        """Return the text as a SentencePiece vocabulary spells it."""
        if not self.is_fast:
            text = unicodedata.normalize("NFKC", text)
        elif normalizer := self.tokenizer.backend_tokenizer.normalizer:
            text = normalizer.normalize_str(text)
        return re.sub(r"\s", "▁", text)

    @cached_property
    def backend(self) -> Backend:
        head, _, model = self.tokenizer.backend_tokenizer.to_str().partition(',"model":')
        unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
        return Backend(json.loads(head + "}") | unused, model.removesuffix("}"))

    def fingerprint(self) -> str:
        """Return a hash of all that decides the ids. The tokenizer's path, padding and truncation do not count."""
        tokenizer, probe = self.tokenizer, self.call(list(AWKWARD))
        dropout = self.is_fast and getattr(tokenizer.backend_tokenizer.model, "dropout", None)
        if dropout or probe != self.call(list(AWKWARD)):
            raise ValueError(
                "The tokenizer is random (BPE dropout or sampling), so its ids cannot be cached. Turn that off."
            )
        if self.is_fast:
            pipeline, model = self.backend
        elif self.is_mistral_common:
            pipeline, model = {}, repr(sorted(tokenizer.get_vocab().items()))
        else:
            pipeline, model = {}, repr(_state([tokenizer.get_vocab(), tokenizer.added_tokens_decoder, tokenizer]))
        languages = [str(getattr(tokenizer, name, None)) for name in _LANGUAGES]
        settings = (type(tokenizer).__name__, tokenizer.split_special_tokens, tokenizer.eos_token_id)
        return digest((*settings, self.target, languages), probe, pipeline, data=model.encode())

    def vocabulary_hash(self) -> str:
        """Return a hash that is equal for tokenizers whose ids mean the same, whatever their languages and scores."""
        if self.is_unigram:  # a copy has other last digits in its scores
            return digest(self.backend.steps, data=_SCORE.sub('"]', self.backend.model).encode())
        if self.is_fast:
            return digest(self.backend.steps, data=self.backend.model.encode())
        return digest(sorted(self.tokenizer.get_vocab().items()))


@dataclass(frozen=True)
class Specials:
    """Holds all that rows and collators need of a tokenizer, so that a dataset pickles without it."""

    prefix: tuple[int, ...]  # the ids that the tokenizer puts before a text
    suffix: tuple[int, ...]  # and after it
    eos: int | None
    sep: int | None
    mask: int | None
    pad: int  # any valid id will do: padding is masked by position
    vocabulary: int  # the number of ids, with added tokens
    marks: tuple[int, ...]  # the ids of all special tokens that stand for no text

    @classmethod
    def of(cls, tokenizer: Any, target: bool = False) -> "Specials":
        (bare,), (wrapped,) = (TokenizerSpec(tokenizer, target).call(["a b c"], special) for special in (False, True))
        starts = [at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare]
        if not starts:
            raise ValueError(f"The tokenizer's special tokens must go around a text, but turn {bare} into {wrapped}.")
        eos, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
        prefix, suffix = tuple(wrapped[: starts[0]]), tuple(wrapped[starts[0] + len(bare) :])
        if target and not suffix and eos is not None:  # or the model would never learn to stop
            suffix = (eos,)
        unknown = tokenizer.unk_token_id
        if hasattr(tokenizer, "src_lang") and unknown in (*prefix, *suffix) and unknown != eos:
            raise _unknown_language(tokenizer, _LANGUAGES[target])
        pad = (eos or 0) if pad is None else pad
        sep, mask = (getattr(tokenizer, name, None) for name in ("sep_token_id", "mask_token_id"))
        added = {} if TokenizerSpec(tokenizer).is_mistral_common else tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)} - {unknown}
        marks: set[Any] = special | {*prefix, *suffix, sep, eos}
        return cls(prefix, suffix, eos, sep, mask, pad, len(tokenizer), tuple(sorted(marks - {None})))


def load(tokenizer: Any) -> Any:
    """Load a tokenizer by its name or folder. Return a tokenizer object as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                f"tokenizer must be a transformers tokenizer, a name or a folder, but is {tokenizer!r:.80}."
            )
        return tokenizer
    if os.path.isfile(tokenizer) and (path := os.fspath(tokenizer)).endswith(".json"):
        raise ValueError(
            f"{path!r} does not say which token is EOS. Pass its folder, if that has a tokenizer_config.json; or else "
            f'transformers.PreTrainedTokenizerFast(tokenizer_file={path!r}, eos_token="...").'
        )
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer)


def languages_of(tokenizer: Any) -> dict[str, str]:
    """Return the `src_lang` and `tgt_lang` of a multilingual tokenizer, where they are set."""
    return {name: getattr(tokenizer, name) for name in _LANGUAGES if getattr(tokenizer, name, None)}


def _unknown_language(tokenizer: Any, name: str) -> ValueError:
    given = getattr(tokenizer, name)
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens)
    near = [code for code in codes if code.lower().startswith(str(given).lower()[:2])] or codes[-1:]
    return ValueError(
        f"The tokenizer's {name} is {given!r}, which is none of its languages. "
        f'Set one of its own codes, as in tokenizer.{name} = "{near[0]}".'
    )


def in_languages(tokenizer: Any, languages: dict[str, str]) -> Any:
    """Return the tokenizer if it is set to these languages, or else a copy that is."""
    if languages.items() <= languages_of(tokenizer).items():
        return tokenizer
    tokenizer = copy.deepcopy(TokenizerSpec(tokenizer)).tokenizer
    for name, language in languages.items():
        setattr(tokenizer, name, language)
    return tokenizer


def tokenizer_from_vocab(
    path: str | os.PathLike, bos_token: str = "<s>", eos_token: str = "<e>", unk_token: str = "<unk>"
) -> Any:
    """Return a tokenizer that splits at whitespace and wraps a text in BOS and EOS.

    The file has one word a line, and a word's id is its line number less one. `<pad>` is appended if it is missing.
    """
    from transformers import PreTrainedTokenizerFast

    name = os.fspath(path)
    with open(path, "rb") as file:
        words = [line.strip() for line in slices.lines_of(file, name)]
    while words and not words[-1]:
        words.pop()
    ids: dict[str, int] = {}
    for index, word in enumerate(words):
        if first_undecodable(word) is not None:
            raise BadRecordError(name, index + 1, "the line holds undecodable bytes", "Save the file as UTF-8.")
        if len(word.split()) != 1 or word in ids:
            cause = f"{word!r} is also on line {ids[word] + 1}" if word in ids else f"{word!r} is not one word"
            raise BadRecordError(name, index + 1, cause, "Line numbers are ids, so give each line one new word.")
        ids[word] = index
    specials = {"bos_token": bos_token, "eos_token": eos_token, "unk_token": unk_token}
    for argument, token in specials.items():
        if token not in ids:
            raise ValueError(f"{name} has no line {token!r}. Add it, or name the file's own with {argument}=.")
    ids.setdefault("<pad>", len(ids))
    backend = Tokenizer(models.WordLevel(ids, unk_token=unk_token))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"bos": bos_token, "eos": eos_token}
    tokens = [{"id": role, "ids": [ids[word]], "tokens": [word]} for role, word in ends.items()]
    backend.post_processor = processors.TemplateProcessing(single="bos $A eos", special_tokens=tokens)
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_input_names=inputs, **specials)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex that matches any of these texts, and prefers the longest. Without texts it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def components(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the JSON of a normalizer or pre-tokenizer as a flat list, with each Sequence replaced by its members."""
    if component and component["type"] == "Sequence":
        members = component.get("normalizers") or component.get("pretokenizers", ())
        return [inner for member in members for inner in components(member)]
    return [component] if component else []


def _restore(tokenizer: Any, target: bool, unigram_json: str | None) -> TokenizerSpec:
    """Wrap a copied tokenizer, and give it the original's exact scores if it is a Unigram one."""
    if unigram_json:
        model = orjson.loads(unigram_json)
        scores = [(token, score) for token, score in model["vocab"]]
        tokenizer.backend_tokenizer.model = models.Unigram(scores, model["unk_id"], model["byte_fallback"])
    return TokenizerSpec(tokenizer, target)


def _state(value: Any, depth: int = 3) -> Any:
    """Turn an object's attributes into plain values. A pure-Python tokenizer has no standard serialization to hash."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, dict):
        return sorted(repr((key, _state(item, depth))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_state(item, depth) for item in value]
    if hasattr(value, "serialized_model_proto"):  # SentencePiece
        return digest(data=value.serialized_model_proto())
    if hasattr(value, "pattern") or type(value).__name__ == "AddedToken":
        return getattr(value, "pattern", repr(value))
    attributes = getattr(value, "__dict__", {}) if depth else {}
    return _state({key: item for key, item in attributes.items() if not _INCIDENTAL.search(key)}, depth - 1)
