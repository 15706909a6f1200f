"""Refuses, before the first step, data from which a model would learn nothing or get a meaningless metric."""

from collections.abc import Mapping
from typing import Any

from hf_multifile.data.record_rows import PairTable
from hf_multifile.data.rows import Rows, is_customized, table_of
from hf_multifile.data.unknown import MANY_UNKNOWN, find_unknown
from hf_multifile.errors import printable
from hf_multifile.training.checks import warn
from hf_multifile.training.saving import tables_in

_SAMPLE = 1 << 22  # tokens of each corpus that are searched for the unknown one


def check_data(train: Any, evaluation: Any, args: Any) -> None:
    """Check the training data, and make the rows of the evaluation data now, so that no error waits for an epoch."""
    _check_texts(train, "training", args)
    for dataset in evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]:
        if isinstance(dataset, Rows):
            _ = table_of(dataset).for_evaluation().size
            _check_texts(dataset, "evaluation", args)


def _check_texts(dataset: Any, use: str, args: Any) -> None:
    tables = tables_in(dataset)
    for table in () if isinstance(dataset, Rows) and is_customized(dataset) else tables:
        if isinstance(table, PairTable):
            table.require_targets()
    found = [unknown for table in tables for unknown in find_unknown(table, _SAMPLE)]
    if found and (worst := max(found, key=lambda unknown: unknown.share)).share > MANY_UNKNOWN:
        message = printable(f"In the {use} data, {worst.share:.1%} of the {worst.describe()}.")
        if worst.share > 0.5:
            raise ValueError(
                f"{message} The model would see next to nothing of the text. Take a tokenizer that knows its "
                "language, with the letter case and accents that it was made for."
            )
        warn(args, f"{message} Check that the tokenizer knows this language.")
