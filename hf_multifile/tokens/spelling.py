"""Turns ids back into bytes without the tokenizer, so that text can be found in tokens however they were cut."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import Tokenizer

from hf_multifile.tokens.tokenizer import TokenizerSpec

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_UNKNOWN = b"\xff"  # stands for the unknown token, and is in no text
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]  # a byte-level vocabulary writes the others from 256 on
_BYTE_OF = {256 + nth: byte for nth, byte in enumerate(sorted(set(range(256)) - set(_SHOWN)))}
_STANDS_ALONE = re.compile(r"[\W_\u2e80-\U0010ffff]")  # where a tokenizer that splits into words may split


class Words:
    """Holds some bytes for each id, and joins those of many ids at once."""

    def __init__(self, words: list[bytes]) -> None:
        edges = np.cumsum([0, *map(len, words), 0], dtype=np.int32)  # any larger id gets the last word, which is empty
        self._words = pa.Array.from_buffers(
            pa.binary(), len(words) + 1, [None, *map(pa.py_buffer, (edges, b"".join(words)))]
        )

    def join(self, ids: np.ndarray) -> tuple[bytes, np.ndarray]:
        """Return the bytes of these ids, and where each starts in them, followed by their end."""
        ids = np.minimum(ids, len(self._words) - 1, dtype=np.uint32)
        _, edges, data = self._words.take(
            pa.Array.from_buffers(pa.uint32(), len(ids), [None, pa.py_buffer(ids)])
        ).buffers()
        starts = np.frombuffer(edges, np.int32, len(ids) + 1)
        return data[: starts[-1]].to_pybytes(), starts


class Spelling:
    """Knows the text of each id, and how a tokenizer changes text on the way.

    `spaces` says what became of white space: it is "kept", "added" before every word and mark, or "lost".
    """

    def __init__(self, words: list[bytes], spaces: str, normalizer: Any) -> None:
        self.words, self.spaces, self.normalizer = words, spaces, normalizer

    @classmethod
    def of(cls, tokenizer: Any) -> "Spelling":
        spec, vocabulary = TokenizerSpec(tokenizer), tokenizer.get_vocab()
        spell, spaces = _scheme(spec, vocabulary)
        words = [b""] * max(len(tokenizer), max(vocabulary.values()) + 1)
        added = {} if spec.is_mistral_common else tokenizer.get_added_vocab()
        for token, id_ in vocabulary.items():
            words[id_] = token.replace("▁", " ").encode() if token in added else spell(token)
        if spec.is_mistral_common and spaces == "kept" and not spec.is_sentencepiece:  # its vocabulary loses bytes
            inner = tokenizer.tokenizer.instruct_tokenizer.tokenizer
            first = inner.num_special_tokens
            words[first:] = map(inner.id_to_byte_piece, range(first, len(words)))
        if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id):
            words[tokenizer.unk_token_id] = _UNKNOWN
        return cls(words, spaces, spec.backend.steps["normalizer"] if spec.is_fast else _normalizer_of_slow(spec))

    def dumps(self) -> bytes:
        return orjson.dumps([[word.decode("latin-1") for word in self.words], self.spaces, self.normalizer])

    @classmethod
    def loads(cls, data: bytes) -> "Spelling":
        words, spaces, normalizer = orjson.loads(data)
        return cls([word.encode("latin-1") for word in words], spaces, normalizer)

    @cached_property
    def table(self) -> Words:
        return Words(self.words)

    @cached_property
    def line_ends(self) -> np.ndarray:
        """Return how many line ends each id holds."""
        return np.array([word.count(b"\n") for word in self.words] + [0], np.int32)

    def normalized(self, text: str) -> str:
        """Return a text as the ids spell it, such as in lower case, and without outer white space."""
        if self.normalizer:
            model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
            try:
                own = Tokenizer.from_str(orjson.dumps({"normalizer": self.normalizer, "model": model}).decode())
            except Exception as error:  # tokenizers raises no narrower class
                raise ValueError(f"The tokenizer's normalizer cannot be read: {error}") from error
            text = own.normalizer.normalize_str(text)
        return text.replace("▁", " ").strip(" \t\n\r\f\v")

    def lacks(self, text: str) -> str | None:
        """Return a character of a normalized text for which there is no token."""
        every = b"\0".join(self.words)
        singles = {word for word in self.words if len(word) == 1}
        has = (char.encode() in every or all(bytes([byte]) in singles for byte in char.encode()) for char in text)
        return next((char for char, is_there in zip(text, has, strict=True) if not (is_there or char.isspace())), None)

    def pattern(self, text: str, ignores_spaces: bool = False) -> re.Pattern[bytes]:
        """Return a regex for a normalized text. Any white space in it stands for any other, as after wrapping."""
        parts, before = [], ""
        for gap, char in re.findall(r"(\s*)(\S)", text, re.ASCII):
            is_split = self.spaces == "added" and _STANDS_ALONE.search(before + char)
            is_free = is_split or ignores_spaces or self.spaces == "lost"
            parts += [b"" if not before else rb"\s*" if is_free else rb"\s+" if gap else b"", re.escape(char.encode())]
            before = char
        return re.compile(b"".join(parts))


def _scheme(spec: TokenizerSpec, vocabulary: dict[str, int]) -> tuple[Any, str]:
    """Return a function from a token to its bytes, and what becomes of white space."""
    model = spec.tokenizer.backend_tokenizer.model if spec.is_fast else None
    if (
        "ByteLevel" in str(spec.backend.steps["pre_tokenizer"])
        if spec.is_fast
        else "Ġ" in vocabulary and "Ċ" in vocabulary
    ):
        return lambda token: token.translate(_BYTE_OF).encode("latin-1", "replace"), "kept"
    if not spec.is_fast and len(vocabulary) < 1000 and all(chr(byte) in vocabulary for byte in range(256)):  # ByT5
        return lambda token: token.encode("latin-1", "replace"), "kept"
    if spec.is_mistral_common or any(token.startswith(("▁", " ")) for token in vocabulary):
        return _spelt_out, "kept"
    if end := getattr(model, "end_of_word_suffix", None):
        return lambda token: token.replace(end, " ").encode(), "added"
    inside = getattr(model, "continuing_subword_prefix", None) or "##"
    if type(model).__name__ == "WordLevel" or any(token.startswith(inside) for token in vocabulary):
        return lambda token: (token.removeprefix(inside) if token.startswith(inside) else f" {token}").encode(), "added"
    return _spelt_out, "lost"


def _spelt_out(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode(errors="replace")


def _normalizer_of_slow(spec: TokenizerSpec) -> Any:
    is_lower = getattr(spec.tokenizer, "do_lower_case", False)
    steps = ["NFKC"] * (spec.is_sentencepiece and not spec.is_mistral_common) + ["Lowercase"] * bool(is_lower)
    return {"type": "Sequence", "normalizers": [{"type": step} for step in steps]}
