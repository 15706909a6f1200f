"""Keeps a resumed run from comparing a metric of other evaluation data with the best one in its checkpoint.

`load_best_model_at_end` would otherwise end the run on the old weights, and `save_total_limit` delete the new ones.
"""

from collections.abc import Mapping
from typing import Any

import datasets
from transformers.trainer_utils import has_length

from hf_multifile.data.rows import Rows, table_of
from hf_multifile.training.checks import warn
from hf_multifile.utils import digest


def evaluation_key(evaluation: Any, args: Any) -> str | None:
    """Return a hash of all that the best metric is measured on, or None if the run keeps no best one."""
    if args.metric_for_best_model is None:
        return None
    named = evaluation if isinstance(evaluation, Mapping) else {"": evaluation}
    contents = sorted((name, _content(dataset)) for name, dataset in named.items())
    return digest(args.metric_for_best_model.removeprefix("eval_"), bool(args.greater_is_better), contents)


def counts_other_tokens(metrics: dict[str, float], state: Any) -> bool:
    """Tell whether an evaluation scored another number of tokens than the one before it.

    That is the only trace of the evaluation data in a checkpoint of 0.3.0 or earlier.
    """
    for name in (name for name in metrics if name.endswith("_tokens")):
        earlier = [log[name] for log in state.log_history[:-1] if name in log]
        if earlier and earlier[-1] != metrics[name]:
            return True
    return False


def forget_best(args: Any, state: Any) -> None:
    if state.best_metric is not None:
        warn(args, "The evaluation data or the metric is not the checkpoint's, so the best metric starts afresh.")
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def _content(dataset: Any) -> Any:
    """Return what tells one dataset from another. A class of the user's may have random items, so its size must do."""
    if isinstance(dataset, Rows):
        return table_of(dataset).for_evaluation().fingerprint
    if isinstance(dataset, datasets.Dataset):  # its own fingerprint may be random
        return digest([digest(batch.to_pydict()) for batch in dataset.with_format("arrow").iter(1000)])
    return len(dataset) if has_length(dataset) else None
