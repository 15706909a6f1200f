"""A row as text, with each run of scored tokens between ⟦ and ⟧."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np


def show_item(item: Mapping[str, Any], tokenizers: list[Any], has_target_text: bool) -> str:
    ids = np.asarray(item["input_ids"]).tolist()
    if has_target_text:
        labels = [label for label in np.asarray(item.get("labels", [])).tolist() if label != -100]
        return _decode(tokenizers[0], ids) + (f"\n⟦{_decode(tokenizers[-1], labels)}⟧" if labels else "")
    return "".join(f"⟦{text}⟧" if nth % 2 else text for nth, text in enumerate(stretches_of(item, tokenizers[0])))


def stretches_of(item: Mapping[str, Any], tokenizer: Any) -> list[str]:
    """The text of `input_ids` in stretches, of which the second, the fourth and so on are scored."""
    ids = np.asarray(item["input_ids"]).tolist()
    is_scored = np.asarray(item["labels"]) != -100 if "labels" in item else np.asarray(item["special_tokens_mask"]) == 0
    text = _decode(tokenizer, ids)
    # A token's text may depend on those before it, so an edge is found by decoding all up to it.
    edges = np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
    places = (len(os.path.commonprefix([_decode(tokenizer, ids[:edge]), text])) for edge in edges)
    return [text[start:stop] for start, stop in itertools.pairwise([0, *places, len(text)])]


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
