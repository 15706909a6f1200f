"""Refuses, before the first step, data from which a model would learn nothing or get a meaningless metric."""

import weakref
from collections.abc import Mapping
from typing import Any

from hf_multifile.data.leaks import require_unseen
from hf_multifile.data.record_rows import PairSource
from hf_multifile.data.rows import Rows, is_customized, table_of
from hf_multifile.data.source import Source
from hf_multifile.data.unknown import MANY_UNKNOWN, find_unknown
from hf_multifile.errors import printable
from hf_multifile.training.checks import rows_of, warn
from hf_multifile.training.saving import sources_in

_SAMPLE = 1 << 22  # tokens of each corpus that are searched for the unknown one
_compared: weakref.WeakSet = weakref.WeakSet()  # evaluation tables


def by_name(evaluation: Any) -> Mapping[str, Any]:
    return evaluation if isinstance(evaluation, Mapping) else {"": evaluation}


def check_data(train: Any, evaluation: Any, args: Any, sample: list[Source] | None = None) -> None:
    """Check the training data, or a stream's `sample`. Make the evaluation rows now, so that no error comes late."""
    _check_texts(sample or sources_in(train), train, "training", args)
    for dataset in by_name(evaluation).values():
        if isinstance(dataset, Rows):
            _ = table_of(dataset).for_evaluation().size
            _check_texts(sources_in(dataset), dataset, "evaluation", args)


def check_unseen(train: Any, evaluation: Any, args: Any, sample: Source | None = None) -> None:
    """Refuse evaluation data that is trained on. Without a stream's `sample`, this waits for all tokens."""
    if isinstance(train := rows_of(train), Rows):
        tables = {name: table_of(each) for name, each in by_name(evaluation).items() if isinstance(each, Rows)}
        require_unseen(sample or table_of(train), tables, warns=args.process_index == 0 and not sample)
        _compared.update(tables.values())


def warn_of_leak(train: Any, evaluation: Any, args: Any) -> None:
    """Warn, once, of a leak in data that is evaluated outside a run. This tokenizes no training data."""
    is_ready = isinstance(train := rows_of(train), Rows) and table_of(train).is_complete
    if is_ready and isinstance(evaluation, Rows) and table_of(evaluation) not in _compared:
        _compared.add(table_of(evaluation))
        require_unseen(table_of(train), {"": table_of(evaluation)}, warns=args.process_index == 0, refuses=False)


def _check_texts(sources: list[Source], dataset: Any, use: str, args: Any) -> None:
    for source in () if isinstance(dataset, Rows) and is_customized(dataset) else sources:
        if isinstance(source, PairSource):
            source.require_targets()
    found = [unknown for source in sources for unknown in find_unknown(source, _SAMPLE)]
    if found and (worst := max(found, key=lambda unknown: unknown.share)).share > MANY_UNKNOWN:
        message = printable(f"In the {use} data, {worst.share:.1%} of the {worst.describe()}.")
        if worst.share > 0.5:
            raise ValueError(
                f"{message} The model would see next to nothing of the text. Take a tokenizer that knows its "
                "language, with the letter case and accents that it was made for."
            )
        warn(args, f"{message} Check that the tokenizer knows this language.")
