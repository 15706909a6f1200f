"""Generates answers for `predict_with_generate` where a row holds its own answer, as a conversation does.

The stock step would generate from the whole row, and return the true answer as part of the prediction.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_multifile.data.collators import PACKED_ROWS
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.training.saving import sources_in

_ONE_IN_A_ROW = 'predict_with_generate needs one conversation in each row. Leave out chunking="pack".'
_ALL_SCORED = (
    'predict_with_generate finds an answer by its labels, but train_on="all" and plain text score every token. '
    'Evaluate conversations alone, with train_on="assistant".'
)


def holds_its_answers(batch: Any, dataset: Any, model: Any) -> bool:
    """Tell whether the labels are a part of the inputs. Raise if they are, but there is no last answer to generate."""
    ids, labels = batch.get("input_ids"), batch.get("labels")
    is_decoder = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not (is_decoder and torch.is_tensor(ids) and torch.is_tensor(labels) and ids.shape == labels.shape):
        return False
    if not ((labels == ids) | (labels == -100)).all():
        return False
    sources = sources_in(dataset)
    if any(source.kind == PACKED_ROWS for source in sources) or "attention_mask" not in batch:
        raise ValueError(_ONE_IN_A_ROW)
    if sources:
        has_prompts = all(isinstance(source, ChatSource) and source.options.train_on != "all" for source in sources)
    else:
        has_prompts = bool((((labels == -100) & (batch["attention_mask"] == 1)).sum(dim=1) > 1).any())
    if not has_prompts:
        raise ValueError(_ALL_SCORED)
    return True


def generate_answers(model: Any, batch: Any, device: Any, options: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Generate each conversation's last answer from what comes before it. Return the new tokens and the true ones."""
    prompts, answers = [], []
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        ids, labels = ids[mask == 1].to(device), labels[mask == 1].to(device)
        bounds = np.flatnonzero(np.diff((labels != -100).cpu().numpy(), prepend=False, append=False))
        start, stop = bounds[-2:] if len(bounds) else (1, 1)  # a filler has no answer
        prompts.append(ids[:start])
        answers.append(labels[start:stop])
    padded = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, prompts)), batch_first=True, padding_side="left")
    # Pad with the prompt's first token, since a repetition penalty counts the padding too.
    padded = padded.where(mask == 1, torch.stack([prompt[:1] for prompt in prompts]))
    options = {name: value for name, value in options.items() if value is not None}
    if "max_length" in options:  # with the padded prompts counted in, an answer's room would depend on its batch
        options.setdefault("max_new_tokens", options.pop("max_length"))
    generated = model.generate(input_ids=padded, attention_mask=mask, **options)
    return generated[:, padded.shape[1] :], pad_sequence(answers, batch_first=True, padding_value=-100)
