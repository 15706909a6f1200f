"""Keeps a token that opens or ends a turn as text where a message quotes it.

The tokenizer would take it for the real token, and the model would learn to end its turn in the middle of a sentence.
Other special tokens in a message stay what they are, since answers rightly hold such tokens as <think>.
"""

import itertools
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from hf_multifile.chat.messages import BadConversation, Conversation, Message
from hf_multifile.tokens.tokenizer import any_of

Quote = tuple[int, int]  # its start and stop in the render
_FIRST_STAND_IN = 0x10F000  # a character for private use


def without_own_endings(messages: list[Message], endings: list[str]) -> list[Message]:
    """Remove the end tokens in which answers end, since the template adds one."""

    def trimmed(content: str) -> str:
        while ending := next(filter(content.rstrip().endswith, endings), None):
            content = content.rstrip().removesuffix(ending)
        return content

    return [each | {"content": trimmed(each["content"])} if each["role"] == "assistant" else each for each in messages]


def find_quotes(record: Conversation, text: str, render: Callable[..., str], tokens: list[str]) -> list[Quote]:
    """Return where the render `text` has one of these tokens from the record, and not from the template.

    It renders the record again, with a marker before each such token.
    """
    pattern = any_of(tokens)
    marker = next(each for size in itertools.count() if (each := "qzxj" + "v" * size + "x") not in text)
    plain = [record.messages, record.tools]
    if (marked := _marked(plain, pattern, marker)) == plain:
        return []
    chunks = render(*marked).split(marker)
    if "".join(chunks) != text:
        raise BadConversation("it quotes a token that opens or ends a turn, and the template treats that specially")
    found = (pattern.match(text, at) for at in itertools.accumulate(map(len, chunks[:-1])))
    return [match.span() for match in found if match]  # a template may have escaped it


def _marked(value: Any, pattern: re.Pattern[str], marker: str) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda token: marker + token[0], value)
    if isinstance(value, list):
        return [_marked(item, pattern, marker) for item in value]
    if isinstance(value, dict):
        return {_marked(key, pattern, marker): _marked(item, pattern, marker) for key, item in value.items()}
    return value


class Speller:
    """Tokenizes a text in which some occurrences of these tokens are plain text.

    No tokenizer can be told that. So this one shares the real tokenizer's vocabulary and rules, but knows each of the
    tokens only under a stand-in of the same length, which takes its place wherever it is not quoted.
    """

    def __init__(self, tokenizer: Any, tokens: list[str]) -> None:
        self._tokenizer, self._pattern = tokenizer, any_of(tokens)
        self._stand_ins = {token: chr(_FIRST_STAND_IN + at) * len(token) for at, token in enumerate(tokens)}

    def encode(self, text: str, quotes: list[Quote]) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids and their offsets in the text. Raise BadConversation if a quote cannot be spelt as text."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            ids, offsets = self._encode(text, set(quotes))
            inside = {id_ for id_, (a, b) in zip(ids, offsets, strict=True) if any(a < y and x < b for x, y in quotes)}
            # A vocabulary may hold the token itself, as T5's does, or lack its characters.
            is_text = inside and inside.isdisjoint(self._no_text)
            real = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            if is_text and self._encode(text, set())[0] == real:
                return ids, offsets
        token = text[slice(*quotes[0])]
        raise BadConversation(f"a message quotes {token}, which opens or ends a turn, and cannot be tokenized as text")

    def _encode(self, text: str, quotes: set[Quote]) -> tuple[list[int], list[tuple[int, int]]]:
        backend, real_ids = self._backend
        text = self._pattern.sub(lambda token: token[0] if token.span() in quotes else self._stand_ins[token[0]], text)
        encoding = backend.encode(text, add_special_tokens=False)
        return [real_ids.get(id_, id_) for id_ in encoding.ids], encoding.offsets

    @cached_property
    def _no_text(self) -> set[int]:
        return {self._tokenizer.unk_token_id, *self._tokenizer.convert_tokens_to_ids(list(self._stand_ins))}

    @cached_property
    def _backend(self) -> tuple[Tokenizer, dict[Any, int]]:
        """Return the tokenizer with the stand-ins, and the real id of each of its added tokens."""
        real = self._tokenizer.backend_tokenizer
        backend, added = Tokenizer(real.model), real.get_added_tokens_decoder()
        backend.normalizer, backend.pre_tokenizer = real.normalizer, real.pre_tokenizer
        contents = {id_: self._stand_ins.get(token.content, token.content) for id_, token in added.items()}
        settings = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [AddedToken(contents[id_], **{name: getattr(added[id_], name) for name in settings}) for id_ in added]
        )
        return backend, {backend.token_to_id(content): id_ for id_, content in contents.items()}
