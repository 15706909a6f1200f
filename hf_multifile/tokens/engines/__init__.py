"""Engines: faster ways to the tokenizer's ids, and the choice among them."""

import contextlib
from collections.abc import Callable

from hf_multifile.tokens.definition import AWKWARD
from hf_multifile.tokens.engines.base import Engine
from hf_multifile.tokens.engines.bpe import Fastokens
from hf_multifile.tokens.engines.metaspace import Metaspace
from hf_multifile.tokens.engines.reference import Reference
from hf_multifile.tokens.engines.words import Words
from hf_multifile.tokens.ragged import equal

ENGINES: tuple[Callable[[Reference], Engine], ...] = (Words, Metaspace, Fastokens)


def choose_engine(reference: Reference) -> Engine:
    """The first engine that takes the tokenizer and agrees with it on awkward text; else the tokenizer itself."""
    if not reference.definition.is_fast:
        return reference
    added = [token["content"] for token in reference.backend.steps["added_tokens"]]
    awkward = [*AWKWARD, *(f"{token}a {token} b{token}\n{token.upper()}  {token}" for token in added)]
    expected = reference.encode(awkward)
    for make in ENGINES:
        with contextlib.suppress(ValueError):
            if equal((engine := make(reference)).encode(awkward), expected):
                return engine
    return reference
