"""Causal rows: `input_ids`, and the same ids as `labels`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_multifile.cache.corpus import Corpus
from hf_multifile.data.collators import Collator
from hf_multifile.data.layout import Frame, Layout
from hf_multifile.data.row_formats.base import Item, TextFormat
from hf_multifile.data.spans import Span
from hf_multifile.options import CollatorOptions
from hf_multifile.tokens.definition import Specials


@dataclass
class Causal(TextFormat):
    """A row's first token and its overlap are not scored."""

    name = "causal"
    add_eos: bool

    def frame(self, specials: Specials) -> Frame:
        return document_frame(specials, self.add_eos)

    def item(self, layout: Layout, specials: Specials, spans: list[Span]) -> Item:
        ((start, stop, context),) = spans
        ids = layout.read(start, stop)
        labels = ids.copy()
        labels[: context or 1] = -100
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}

    def items(self, layout: Layout, specials: Specials, rows: list[list[Span]]) -> list[Item]:
        """Rows of one shape are read into one array, which takes half the time and which the collator need not join."""
        shapes = {(stop - start, context) for ((start, stop, context),) in rows}
        if len(shapes) != 1:
            return super().items(layout, specials, rows)
        ((width, context),) = shapes
        ids = np.empty((len(rows), width), np.int64)
        layout.read_into(ids, [spans[0][0] for spans in rows])
        labels = ids.copy()
        labels[:, : context or 1] = -100
        views = zip(torch.from_numpy(ids).unbind(), torch.from_numpy(labels).unbind(), strict=True)
        return [{"input_ids": a, "labels": b} for a, b in views]

    def make_collator(self, corpus: Corpus, options: CollatorOptions, padding: dict[str, Any]) -> Collator:
        return Collator(**padding)


def document_frame(specials: Specials, add_eos: bool) -> Frame:
    """What the tokenizer puts around a text, but no second BOS; with `add_eos`, ending in one EOS."""
    merge_bos = len(specials.prefix) == 1
    if not add_eos or specials.eos is None:
        return Frame(specials.prefix, specials.suffix, merge_bos=merge_bos)
    suffix = specials.suffix if specials.eos in specials.suffix else (*specials.suffix, specials.eos)
    return Frame(specials.prefix, suffix, merge_eos=len(suffix) == 1, merge_bos=merge_bos)
