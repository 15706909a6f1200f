"""Sums the evaluation loss over tokens, however they are batched, and puts predictions back into dataset order."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from accelerate.utils import gather_object
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, default_compute_objective, denumpify_detensorize

from hf_multifile.data.mix import Mix
from hf_multifile.data.models import CAUSAL, ModelKind
from hf_multifile.data.rows import Rows, table_of
from hf_multifile.training.loader import EvaluationSampler
from hf_multifile.training.losses import (
    LINE_COLUMNS,
    NO_LOGITS,
    Scores,
    SourceLosses,
    bytes_of_ids,
    lines_of_row,
    rows_of_labels,
    sources_of,
    sum_over_ranks,
)


class Evaluation:
    """Collects one rank's losses while the stock loop runs, and then joins the results of all ranks."""

    def __init__(self, loader: Any, check_model: Callable[[], None], kinds: list[ModelKind], by_line: bool) -> None:
        self.check_once = functools.cache(check_model)
        self._is_language_model, shifts = bool(kinds), CAUSAL in kinds
        self.dataset, self.sampler = loader.dataset.dataset, loader.batch_sampler
        self.prediction: Any = None
        self.stop_ids: list[int] = []  # for generated answers, once there are any
        self.lines: list[tuple] | None = [] if by_line else None  # each starts with the row's number
        self._batches = iter(self.sampler)  # the row numbers of those that the stock loop is yet to run
        self._means: list[float] = []  # each batch's loss
        self._sums: Any = Counter()  # of floats too
        self._sources = SourceLosses()
        tokenizers = table_of(self.dataset).corpora[0].tokenizers if shifts and isinstance(self.dataset, Rows) else []
        self._bytes = bytes_of_ids(tokenizers[0]) if tokenizers else None

    def add_batch(self, loss: torch.Tensor, tokens: int | None, scores: Scores | None) -> None:
        """Record the next batch's mean loss, its number of targets, and their scores if the model gave logits.

        A batch without `labels` has None targets. Its loss counts once for each row, as in the stock Trainer.
        """
        rows = list(next(self._batches, []))
        if tokens is None:
            self._means.append(loss.item())
            self._sums.update(rows=len(rows), loss=loss.item() * len(rows) if rows else 0.0)
            return
        self._means.append(loss.item() if tokens else 0.0)
        total = self._means[-1] * tokens
        self._sums.update(tokens=tokens, loss=total, plain=total if scores is None else float(scores.losses.sum()))
        if scores is None and self.lines is not None:
            raise ValueError(NO_LOGITS.format("loss_by_line"))
        if scores is None or not rows:
            return
        if self._bytes is not None:
            sizes = np.where(scores.targets == -100, 0, self._bytes.take(scores.targets, mode="clip"))
            self._sums.update(bytes=int(sizes.sum()), bits=float(scores.losses[sizes > 0].sum()) / math.log(2))
        if isinstance(self.dataset, Mix) or self.lines is not None:
            self._add_rows(rows, scores)

    def _add_rows(self, rows: list[int], scores: Scores) -> None:
        table = table_of(self.dataset)
        label_rows = rows_of_labels(table, np.array(rows), scores.targets.shape)
        if label_rows is None:
            return
        if self.lines is None:
            self._sources.add(scores, label_rows, sources_of(table, np.array(rows)))
            return
        for place, row in enumerate(rows):
            own = Scores(*(values[label_rows.numpy() == place] for values in scores))
            self.lines += [(row, *line) for line in lines_of_row(self.dataset, row, own)]

    def keep_prediction(self, prediction: Any) -> dict[str, float]:
        """Stand in for `compute_metrics`, which has to wait for the other ranks' rows."""
        self.prediction = prediction
        return {}

    def join_ranks(self, output: EvalLoopOutput, compute_metrics: Any, prefix: str, added: set[str]) -> EvalLoopOutput:
        """Return the output of all ranks, and put in `added` the metrics that only we report. Every rank calls it."""
        predictions = _in_dataset_order(output.predictions, self.sampler)
        labels = _in_dataset_order(output.label_ids, self.sampler)
        metrics = {prefix + name: value for name, value in self._metrics().items()}
        added |= metrics.keys() - {f"{prefix}loss"}
        if compute_metrics and self.prediction is not None:
            own = denumpify_detensorize(compute_metrics(EvalPrediction(predictions, labels, **self._extras())))
            own = {prefix + name.removeprefix(prefix): value for name, value in own.items()}
            added -= set(own)
            metrics |= own
        return EvalLoopOutput(predictions, labels, (output.metrics or {}) | metrics, output.num_samples)

    def join_lines(self, numbers: Sequence[int | None]) -> pa.Table:
        """Return the lines of all ranks in dataset order, with `numbers[row]` for each row. Every rank calls it."""
        if not self._means:
            raise ValueError("loss_by_line needs labels, and these rows have none that the model takes.")
        lines = sorted(gather_object(self.lines), key=lambda line: line[0])
        entries = [dict(zip(LINE_COLUMNS.names, (numbers[row], *rest), strict=True)) for row, *rest in lines]
        return pa.Table.from_pylist(entries, LINE_COLUMNS)

    def _metrics(self) -> dict[str, float]:
        """Return the losses, the perplexity and the number of target tokens, summed over all ranks in float64."""
        sums = sum_over_ranks(self._sums)
        if sums["rows"]:
            return {"loss": sums["loss"] / sums["rows"]}
        if not (tokens := sums["tokens"]):
            return {"loss": math.nan, "tokens": 0} if self._means else {}
        metrics = {"loss": sums["loss"] / tokens, "tokens": tokens}
        if self._is_language_model:
            metrics["perplexity"] = math.exp(sums["plain"] / tokens) if sums["plain"] / tokens < 700 else math.inf
        if sums["bytes"]:
            metrics["bits_per_byte"] = sums["bits"] / sums["bytes"]
        return metrics | {f"{name}_loss": mean for name, mean in self._sources.take_means().items()}

    def _extras(self) -> dict[str, Any]:
        """Return what `include_for_metrics` asked for, from all ranks and in dataset order."""
        extras = {"inputs": _in_dataset_order(self.prediction.inputs, self.sampler)}
        if self.prediction.losses is not None:
            losses = np.repeat(self._means, [len(batch) or 1 for batch in self.sampler])
            extras["losses"] = _in_dataset_order(losses, self.sampler)
        return extras


def stock_objective(added: set[str], metrics: dict[str, float]) -> float:
    """Return the default objective of a hyperparameter search, which sums the metrics, without those we `added`."""
    return default_compute_objective({name: value for name, value in metrics.items() if name not in added})


def _in_dataset_order(arrays: Any, sampler: EvaluationSampler) -> Any:
    """Gather per-row outputs from all ranks, drop those of fillers, and sort the rest by row number."""
    if arrays is None:
        return None
    own = np.array([row for batch in sampler for row in list(batch) or [-1]])
    rows_by_rank, arrays_by_rank = zip(*gather_object([(own, arrays)]), strict=True)
    rows, arrays = np.concatenate(rows_by_rank), functools.reduce(nested_concat, arrays_by_rank)
    return _take(arrays, np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :], len(rows))


def _take(arrays: Any, order: np.ndarray, size: int) -> Any:
    """Index each of the nested arrays by `order`. Each must have `size` entries."""
    if isinstance(arrays, tuple | list):
        return type(arrays)(_take(inner, order, size) for inner in arrays)
    if isinstance(arrays, dict):
        return {key: _take(inner, order, size) for key, inner in arrays.items()}
    if len(arrays) != size:
        raise ValueError(
            f"A model output has {len(arrays)} entries for {size} rows, so it cannot be put in dataset order. "
            "Leave it out with ignore_keys= or preprocess_logits_for_metrics. Flattened batches may hold one row only."
        )
    return arrays[order]
