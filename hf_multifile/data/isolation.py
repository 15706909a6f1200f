"""The check that packed documents do not see each other. They would leak in silence."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def check_isolation(model: Any, collate: Callable[[Any], Mapping[str, Any]]) -> None:
    """Raise unless a packed document gets the logits that it gets alone. It asks the model, so no list can go stale."""

    def logits(batch: Mapping[str, Any]) -> torch.Tensor:
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        return model(**{key: value for key, value in inputs.items() if key != "labels"})["logits"].float()

    def after(neighbour: list[int]) -> torch.Tensor:
        ids, positions = torch.tensor(neighbour + document), torch.tensor([0, 1, 2, 0, 1, 2])
        item = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
        batch = collate([dict(item), dict(item)])
        if "labels" not in batch or batch["labels"][0, 3] != -100:
            raise ValueError(f"The collator lets a label cross from one packed document to the next. {remedy}")
        return logits(batch)[0, 3:6]

    remedy = 'Use the dataset\'s collator() (flatten=True for flash attention), or chunking="concat".'
    document, parameter = [5, 6, 7], next(model.parameters())
    device, modes = parameter.device, {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            first, second = after([8, 9, 10]), after([11, 4, 12])
            alone = logits({"input_ids": torch.tensor([document])})[0]
    finally:
        for module, mode in modes.items():
            module.training = mode
    scale = (alone - alone.mean(-1, keepdim=True)).abs().max()
    # The two packed runs have one shape and so one rounding; the lone run may round differently in half precision.
    if (first - second).abs().max() > 1e-4 * scale or (first - alone).abs().max() > 0.1 * scale:
        name = type(model).__name__
        raise ValueError(f"With this collator, {name} lets packed documents attend to or shift each other. {remedy}")
