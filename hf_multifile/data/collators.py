"""From items to batches. Padding is masked by position, so a pad id that equals EOS hides no label."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from hf_multifile.options import require
from hf_multifile.tokens.definition import Specials

Items = Sequence[Mapping[str, Any]]
_KEEP_COLUMNS = "Set remove_unused_columns=False, or use MultiFileTrainer."


class StackedItems(list):
    """Items that are the rows of whole arrays, so that a collator need not join them again."""

    def __init__(self, ids: np.ndarray, labels: np.ndarray) -> None:
        whole = self.whole = {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
        self.views = {key: tensor.unbind() for key, tensor in whole.items()}
        self.extend([{"input_ids": a, "labels": b} for a, b in zip(*self.views.values(), strict=True)])

    def joined(self, key: str, rows: list[Any]) -> torch.Tensor | None:
        """The array of `rows`, unless someone has swapped one of them."""
        views = self.views.get(key, ())
        return self.whole[key] if len(views) == len(rows) and all(map(operator.is_, rows, views)) else None


@dataclass(kw_only=True)
class Collator:
    pad_id: int
    pad_to: int = 0
    pad_to_multiple_of: int | None = None

    def __call__(self, items: Items) -> dict[str, Any]:
        ids, filled = self._pad(items, "input_ids", self.pad_id)
        mask = torch.ones_like(ids) if filled is None else torch.from_numpy(filled.astype(np.int64))
        batch = {"input_ids": ids, "attention_mask": mask}
        if "labels" in items[0]:
            batch["labels"] = self._pad(items, "labels", -100)[0]
        return batch

    def _pad(self, items: Items, key: str, value: int) -> tuple[torch.Tensor, np.ndarray | None]:
        """The padded rows, and which places are not padding; None if all."""
        rows, multiple = [item[key] for item in items], self.pad_to_multiple_of or 1
        whole = items.joined(key, rows) if isinstance(items, StackedItems) else None
        if whole is not None and multiple == 1 and self.pad_to <= whole.shape[1]:
            return whole, None
        if not isinstance(rows[0], torch.Tensor):  # rows of a datasets.Dataset
            rows = [torch.tensor(row, dtype=torch.int64) for row in rows]
        sizes, flat = list(map(torch.Tensor.numel, rows)), torch.cat(rows)
        width = -(-max(self.pad_to, *sizes) // multiple) * multiple
        if min(sizes) == width:
            return flat.view(-1, width), None
        padded, filled = np.full((len(rows), width), value, np.int64), np.arange(width) < np.array(sizes)[:, None]
        padded[filled] = flat.numpy()
        return torch.from_numpy(padded), filled


@dataclass(kw_only=True)
class MaskingCollator(Collator):
    """BERT's masking: of the chosen tokens 80% become the mask token, 10% a random one, and 10% stay.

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

    def __call__(self, items: Items) -> dict[str, Any]:
        batch, specials = super().__call__(items), self.specials
        ids, filled = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
        if "special_tokens_mask" in items[0]:
            free = self._pad(items, "special_tokens_mask", 1)[0].numpy() == 0
        elif self.has_context:
            raise ValueError(f"The Trainer removed special_tokens_mask, which marks the overlap. {_KEEP_COLUMNS}")
        else:  # the stock Trainer removes what the model does not take
            marks = [id_ for id_ in (*specials.prefix, *specials.suffix, specials.sep, specials.eos) if id_ is not None]
            free = (filled == 1) & ~np.isin(ids, marks)
        seed = int(torch.randint(1 << 62, ())) if self.seed is None else self.seed
        draws = np.ones((3, *ids.shape))
        for row, size in enumerate(filled.sum(axis=1)):
            own = xxhash.xxh64_intdigest(ids[row, :size]) if self.seed is not None else row
            draws[:, row, :size] = np.random.default_rng([seed, own]).random((3, size))
        if self.continues_word is not None:  # every token takes the draw of its word's first token
            continues = self.continues_word[ids] & free & np.roll(free, 1, axis=1)
            first = np.maximum.accumulate(np.arange(ids.shape[1]) * ~continues, axis=1)
            draws[0] = np.take_along_axis(draws[0], first, axis=1)
        chosen = free & (draws[0] < self.mlm_probability)
        if self.seed is None and not chosen.any():  # a model's loss is NaN with nothing to predict
            chosen = free & (draws[0] == draws[0][free].min(initial=1))
        batch["labels"] = torch.from_numpy(np.where(chosen, ids, -100))
        stand_ins = np.where(draws[1] < 0.8, specials.mask or 0, (draws[2] * specials.vocabulary).astype(np.int64))
        batch["input_ids"] = torch.from_numpy(np.where(chosen & (draws[1] < 0.9), stand_ins, ids))
        return batch


def continues_word(tokenizer: Any) -> np.ndarray:
    """For each id, whether its token goes on with the word before it."""
    vocabulary = tokenizer.get_vocab()
    marked = sum(token.startswith("##") for token in vocabulary) > sum(token[:1] in "Ġ▁" for token in vocabulary)
    result = np.zeros(max(vocabulary.values()) + 1, bool)
    for token, id_ in vocabulary.items():
        # Byte-level vocabularies write a space, a line feed, a tab and a return as these four letters.
        result[id_] = (
            token.startswith("##") if marked else token[:1] not in "ĠĊĉč▁" and (token[0].isalnum() or token > "~")
        )
    return result


@dataclass(kw_only=True)
class PackedCollator(Collator):
    """transformers keeps documents apart where `position_ids` restart, but only without attention mask and cache.

    `flatten` gives one long row, as flash attention needs.
    """

    flatten: bool = False

    def __call__(self, items: Items) -> dict[str, Any]:
        if "position_ids" not in items[0]:
            raise ValueError("The model takes no position_ids, so packed documents would attend to each other.")
        fills = {"input_ids": self.pad_id, "labels": -100, "position_ids": -1}
        if self.flatten:
            items = [{key: torch.cat([torch.as_tensor(item[key]) for item in items]) for key in fills}]
        batch = {key: self._pad(items, key, fill)[0] for key, fill in fills.items()}
        padding = batch["position_ids"] < 0  # it becomes a document of its own
        batch["position_ids"] = torch.where(padding, padding.cumsum(1) - 1, batch["position_ids"])
        return {**batch, "use_cache": False}


@dataclass(kw_only=True)
class PairCollator(Collator):
    shift: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __call__(self, items: Items) -> dict[str, Any]:
        batch = super().__call__(items)
        if self.shift and "labels" in batch:
            batch["decoder_input_ids"] = self.shift(batch["labels"])
        return batch


def label_shifter(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The model's own way from labels to decoder inputs, without its weights, which workers should not receive."""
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
