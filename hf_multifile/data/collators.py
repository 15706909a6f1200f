"""Lists the four kinds of row, and turns each kind into batches.

Padding is masked by position, so a pad id that equals EOS hides no label.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from hf_multifile.cache.corpus import Corpus
from hf_multifile.checks import require
from hf_multifile.compat import uses_flash_attention, wrapped
from hf_multifile.data.arrays import count_up
from hf_multifile.data.models import CAUSAL, MASKED, SEQ2SEQ, ModelKind, require_kind, require_separate_documents
from hf_multifile.options import CollatorOptions, changed
from hf_multifile.tokens.tokenizer import Specials

Item = dict[str, torch.Tensor]
Items = list[Any]
_Column = tuple[Any, list[int]]  # some rows' values for one key, as one array or a tensor each, and their lengths


class Columns(dict[str, _Column]):
    """Holds rows end to end, by key. Our collators also take them so, which spares a tensor for each row and key."""

    def as_items(self) -> Items:
        items: list[Item] = [{} for _ in self["input_ids"][1]]
        for key, (values, sizes) in self.items():
            for item, row in zip(items, torch.from_numpy(values).split_with_sizes(sizes), strict=True):
                item[key] = row
        return items

    def divided(self, counts: list[int]) -> list["Columns"]:
        """Return the columns of so many rows at a time."""
        parts, edges = [Columns() for _ in counts], [0, *itertools.accumulate(counts)]
        for key, (values, sizes) in self.items():
            starts = [0, *itertools.accumulate(sizes)]
            for part, first, stop in zip(parts, edges, edges[1:], strict=False):
                part[key] = values[starts[first] : starts[stop]], sizes[first:stop]
        return parts


class Padding(NamedTuple):
    """Describes what a collator adds beyond a batch's longest row."""

    pad_to: int = 0
    pad_to_multiple_of: int = 1

    def width(self, longest: Any) -> Any:
        """Return the width of a batch whose longest row has this length. It also takes an array of lengths."""
        return -(-np.maximum(self.pad_to, longest) // self.pad_to_multiple_of) * self.pad_to_multiple_of


@dataclass(kw_only=True)
class Collator:
    """Pads `input_ids` and `labels` on the right, and adds an `attention_mask`."""

    pad_id: int
    pad_to: int = 0
    pad_to_multiple_of: int | None = None
    pad_to_by_key: dict[str, int] = field(default_factory=dict)  # takes the place of `pad_to` for these keys

    def __call__(self, items: Items | Columns) -> dict[str, Any]:
        columns = _columns(items, "input_ids", "labels")
        rows, sizes = columns["input_ids"]
        is_joined = type(rows) is np.ndarray and "labels" in columns and columns["labels"][1] == sizes
        if is_joined and min(sizes) == max(sizes) and not (self.pad_to or self.pad_to_multiple_of):
            shape = len(sizes), sizes[0]  # these are full causal rows, the commonest batch, and need only a shape
            arrays = {"input_ids": rows.reshape(shape), "attention_mask": _ones(shape)}
            arrays["labels"] = columns["labels"][0].reshape(shape)
            return {key: torch.from_numpy(array) for key, array in arrays.items()}
        ids, filled = self.pad(columns, "input_ids", self.pad_id)
        mask = _ones(ids.shape) if filled is None else filled.astype(np.int64)
        batch = {"input_ids": ids, "attention_mask": torch.from_numpy(mask)}
        if "labels" in columns:
            batch["labels"] = self.pad(columns, "labels", -100)[0]
        return batch

    @property
    def padding(self) -> Padding:
        return Padding(self.pad_to, self.pad_to_multiple_of or 1)

    def pad(self, columns: dict[str, _Column], key: str, value: int) -> tuple[torch.Tensor, np.ndarray | None]:
        """Return the padded rows, and a mask of the places that are not padding, or None if none is."""
        rows, sizes = columns[key]
        width, is_joined = max(sizes), isinstance(rows, np.ndarray)
        if self.pad_to or self.pad_to_multiple_of:
            width = int(self.padding._replace(pad_to=self.pad_to_by_key.get(key, self.pad_to)).width(width))
        if min(sizes) == width:
            return torch.from_numpy(rows.reshape(-1, width)) if is_joined else torch.stack(rows), None
        filled = np.arange(width) < np.array(sizes)[:, None]
        padded = np.full(filled.shape, value, np.int64)
        padded[filled] = rows if is_joined else torch.cat(rows).numpy()
        return torch.from_numpy(padded), filled


@dataclass(kw_only=True)
class MaskingCollator(Collator):
    """Masks as BERT does: of the chosen tokens 80% become the mask token, 10% a random one, and 10% stay.

    Masks follow torch's random state. With a `seed` they depend on the row alone, however it is batched.
    """

    specials: Specials
    has_context: bool = False
    mlm_probability: float = 0.15
    continues_word: np.ndarray | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.mlm_probability <= 1, "mlm_probability", "above 0 and at most 1", self.mlm_probability)
        if self.specials.mask is None:
            raise ValueError("mlm needs a tokenizer with a mask token. Add one with add_special_tokens().")

    def __call__(self, items: Items | Columns, row_seeds: list[int] | None = None) -> dict[str, Any]:
        """Pad and mask the rows. Unless the collator has a `seed`, `row_seeds` gives each row's mask its own."""
        batch, specials = super().__call__(items), self.specials
        ids, filled = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
        if "special_tokens_mask" in (columns := _columns(items, "special_tokens_mask")):
            free = self.pad(columns, "special_tokens_mask", 1)[0].numpy() == 0
        elif self.has_context:
            remedy = "Set remove_unused_columns=False, or use MultiFileTrainer."
            raise ValueError(f"The Trainer removed special_tokens_mask, which marks the overlap. {remedy}")
        else:  # the stock Trainer removes what the model does not take
            free = (filled == 1) & ~np.isin(ids, specials.marks)
        seed = int(torch.randint(1 << 62, ())) if self.seed is None else self.seed
        draws = np.ones((3, *ids.shape))
        for row, size in enumerate(filled.sum(axis=1)):
            if self.seed is not None:
                entropy = [seed, xxhash.xxh64_intdigest(ids[row, :size])]
            else:
                entropy = [row_seeds[row]] if row_seeds else [seed, row]
            draws[:, row, :size] = np.random.default_rng(entropy).random((3, size))
        if self.continues_word is not None:  # every token takes the draw of its word's first token
            continues = self.continues_word[ids] & free & np.roll(free, 1, axis=1)
            first = np.maximum.accumulate(np.arange(ids.shape[1]) * ~continues, axis=1)
            draws[0] = np.take_along_axis(draws[0], first, axis=1)
        chosen = free & (draws[0] < self.mlm_probability)
        if self.seed is None and not row_seeds and not chosen.any():  # a model's loss is NaN with nothing to predict
            chosen = free & (draws[0] == draws[0][free].min(initial=1))
        batch["labels"] = torch.from_numpy(np.where(chosen, ids, -100))
        stand_ins = np.where(draws[1] < 0.8, specials.mask or 0, (draws[2] * specials.vocabulary).astype(np.int64))
        batch["input_ids"] = torch.from_numpy(np.where(chosen & (draws[1] < 0.9), stand_ins, ids))
        return batch


@dataclass(kw_only=True)
class PackedCollator(Collator):
    """Leaves out the attention mask and the cache, since either would let packed documents attend to each other."""

    flatten: bool = False  # give one long row, as flash attention and the kernels of hybrid models need

    def __call__(self, items: Items | Columns) -> dict[str, Any]:
        columns = _columns(items, "input_ids", "labels", "position_ids")
        if "position_ids" not in columns:
            raise ValueError("The model takes no position_ids, so packed documents would attend to each other.")
        fills = {"input_ids": self.pad_id, "labels": -100}
        if self.flatten:
            columns = {
                key: (rows if isinstance(rows, np.ndarray) else [torch.cat(rows)], [sum(sizes)])
                for key, (rows, sizes) in columns.items()
            }
        batch = {key: self.pad(columns, key, fill)[0] for key, fill in fills.items()}
        batch["position_ids"], filled = self.pad(columns, "position_ids", 0)
        if filled is not None:  # the padding becomes a document of its own
            batch["position_ids"].numpy()[~filled] = count_up(filled.shape[1] - filled.sum(axis=1))
        return {**batch, "use_cache": False, **(document_bounds(batch["position_ids"]) if self.flatten else {})}


def document_bounds(position_ids: torch.Tensor) -> dict[str, Any]:
    """Return the arguments that tell kernels where a flattened batch's documents are, as transformers names them.

    The kernels of hybrid models' convolutions and recurrent layers go by these, and do not read `position_ids`.
    """
    is_first = position_ids == 0
    bounds = torch.nn.functional.pad(is_first[0], (0, 1), value=True).nonzero().flatten().int()
    longest = int(position_ids.max()) + 1
    return {
        "seq_idx": is_first.cumsum(1, dtype=torch.int32) - 1,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


@dataclass(kw_only=True)
class PairCollator(Collator):
    """Pads inputs and targets, and with `shift` adds `decoder_input_ids`."""

    shift: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __call__(self, items: Items | Columns) -> dict[str, Any]:
        batch = super().__call__(items)
        if self.shift and "labels" in batch:
            batch["decoder_input_ids"] = self.shift(batch["labels"])
        return batch


class RowKind(NamedTuple):
    """Says what a dataset's rows hold. Datasets of one kind can share a collator, and so a mix."""

    name: str  # it is part of fingerprints
    model_kind: ModelKind
    collator_options: tuple[str, ...] = ()  # besides `model` and the padding
    has_target_text: bool = False  # whether `labels` are a text of their own, for a decoder

    def wrapping(self, specials: Specials) -> tuple[int, ...]:
        """Return the special tokens that go around each row of text, rather than around each document."""
        return specials.prefix + specials.suffix if self == MASKED_ROWS else ()

    def options_for(self, model: Any) -> dict[str, Any]:
        """Return the options of the collator that a trainer makes. They must not make it run the model."""
        if self == PACKED_ROWS:
            return {"flatten": uses_flash_attention(model)}
        return {"model": model} if self == PAIR_ROWS else {}

    def check_model(self, model: Any, collate: Callable[[Any], Any]) -> None:
        """Raise ValueError if the model would learn the wrong thing from these batches. It may run the model."""
        if self == PACKED_ROWS:
            require_separate_documents(model, collate)


CAUSAL_ROWS = RowKind("causal", CAUSAL)
MASKED_ROWS = RowKind("mlm", MASKED, ("mlm_probability", "whole_word_mask", "seed"))
PACKED_ROWS = RowKind("packed", CAUSAL, ("flatten",))
PAIR_ROWS = RowKind("pairs", SEQ2SEQ, has_target_text=True)
KINDS = {kind.name: kind for kind in (CAUSAL_ROWS, MASKED_ROWS, PACKED_ROWS, PAIR_ROWS)}


def make_collator(
    kind: RowKind, corpus: Corpus, limits: tuple[int, ...], options: CollatorOptions, has_overlap: bool
) -> Collator:
    """Return the collator for rows of this kind. `limits` holds the longest row, or the longest input and target."""
    for name in changed(options):
        if name not in ("model", "pad_to_max_length", "pad_to_multiple_of", *kind.collator_options):
            raise TypeError(f"The collator of {kind.name} rows has no option {name!r}.")
    model = options.model
    padding: dict[str, Any] = {
        "pad_id": corpus.input_specials.pad,
        "pad_to": max(limits) if options.pad_to_max_length else 0,
        "pad_to_multiple_of": options.pad_to_multiple_of,
    }
    if kind == MASKED_ROWS:
        if options.whole_word_mask:
            require(corpus.tokenizers, "whole_word_mask", "asked of the original dataset, not a pickled copy", True)
        return MaskingCollator(
            specials=corpus.input_specials,
            has_context=has_overlap,
            mlm_probability=options.mlm_probability,
            continues_word=continues_word(corpus.tokenizers[0]) if options.whole_word_mask else None,
            seed=options.seed,
            **padding,
        )
    if kind == PACKED_ROWS:
        is_flash = uses_flash_attention(model)
        collator = PackedCollator(flatten=options.flatten or is_flash, **padding)
        # Flash attention may still lack its device and half precision, and ZeRO-3 and FSDP their weights.
        if model is not None and not is_flash and all(each.numel() and not each.is_meta for each in model.parameters()):
            require_separate_documents(model, collator)
        return collator
    if kind == PAIR_ROWS:
        if model is not None:
            require_kind(model, SEQ2SEQ)
        if options.pad_to_max_length:
            padding["pad_to_by_key"] = {"input_ids": limits[0], "labels": limits[1]}
        return PairCollator(shift=None if model is None else label_shifter(model), **padding)
    return Collator(**padding)


def innermost(collate: Any) -> Any:
    """Return the collator inside the trainers' wrappers."""
    return [collate, *wrapped(collate, "data_collator")][-1]


def padding_of(collate: Any) -> Padding:
    """Return the padding of one of our collators, or of one from transformers."""
    collator = innermost(collate)
    if isinstance(collator, Collator):
        return collator.padding
    is_fixed = getattr(collator, "padding", None) == "max_length"
    default = getattr(getattr(collator, "tokenizer", None), "model_max_length", 0)
    pad_to = (getattr(collator, "max_length", None) or default) if is_fixed else 0
    return Padding(pad_to, getattr(collator, "pad_to_multiple_of", None) or 1)


def continues_word(tokenizer: Any) -> np.ndarray:
    """Tell, for each id, whether its token continues the word before it."""
    vocabulary = tokenizer.get_vocab()
    marked = sum(token.startswith("##") for token in vocabulary) > sum(token[:1] in "Ġ▁" for token in vocabulary)
    result = np.zeros(max(vocabulary.values()) + 1, bool)
    for token, id_ in vocabulary.items():
        if marked:
            result[id_] = token.startswith("##")
        else:  # byte-level vocabularies write a space, a line feed, a tab and a return as the first four letters
            result[id_] = token[:1] not in "ĠĊĉč▁" and (token[0].isalnum() or token > "~")
    return result


def label_shifter(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the model's function from labels to decoder inputs, without its weights, which workers should not get."""
    method = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if method is None:
        return partial(_shift_right, model.config.decoder_start_token_id, model.config.pad_token_id)
    shell: Any = object.__new__(type(method.__self__))
    torch.nn.Module.__init__(shell)
    shell.config = copy.copy(method.__self__.config)
    return shell.prepare_decoder_input_ids_from_labels


def _shift_right(start_id: int, pad_id: int, labels: torch.Tensor) -> torch.Tensor:
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start_id)
    return shifted.masked_fill(shifted == -100, pad_id)


def _ones(shape: tuple[int, ...]) -> np.ndarray:
    ones = np.empty(shape, np.int64)
    ones.fill(1)  # twice as fast as `np.ones`
    return ones


def _columns(items: Items | Columns, *keys: str) -> dict[str, _Column]:
    """Return the rows' values for those of the keys that they have."""
    if isinstance(items, Columns):
        return {key: items[key] for key in keys if key in items}
    columns = {}
    for key in filter(items[0].__contains__, keys):
        rows = [item[key] for item in items]
        if not isinstance(rows[0], torch.Tensor):  # rows of a datasets.Dataset
            rows = [torch.tensor(row, dtype=torch.int64) for row in rows]
        columns[key] = rows, list(map(torch.Tensor.numel, rows))
    return columns
