"""What to do instead, for those who take one of our datasets for a `datasets.Dataset`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

_CONVERT = "Call hf_multifile.to_hf_dataset(dataset) for a datasets.Dataset of the same rows."
_OF_DATASETS = """
    add_column add_item batch cast cast_column column_names features flatten iter num_columns push_to_hub
    remove_columns rename_column rename_columns save_to_disk select_columns set_transform to_csv to_dict
    to_iterable_dataset to_json to_list to_pandas to_parquet unique with_transform
"""

FOR_ROWS = {
    **dict.fromkeys(_OF_DATASETS.split(), _CONVERT),
    **dict.fromkeys(("with_format", "set_format"), "Leave the call out, since items hold torch tensors already."),
    "map": "Its rows are tokenized already; to change them, call map on hf_multifile.to_hf_dataset(dataset).",
    "filter": "Choose records with the option filters=, or rows with select(indices).",
    "shuffle": "The Trainer shuffles; elsewhere, use select(numpy.random.permutation(len(dataset))).",
    "sort": "To order the rows by length, use select(dataset.lengths.argsort()).",
    "take": "Use select(range(n)).",
    "skip": "Use select(range(n, len(dataset))).",
    "shard": "The Trainer divides the rows among ranks; elsewhere, use select(range(index, len(dataset), shards)).",
    "num_rows": "Use len(dataset).",
}

OF_THE_DATASET = "A stream is endless, so use its map-style dataset, stream.dataset."
FOR_STREAMS = {
    **dict.fromkeys(FOR_ROWS, "A stream is endless, so use hf_multifile.to_hf_dataset(stream.dataset)."),
    **dict.fromkeys(("files", "lengths", "locate", "prepare", "report", "select", "show"), OF_THE_DATASET),
    **{name: FOR_ROWS[name] for name in ("with_format", "set_format")},
    "filter": "Choose records with the dataset's option filters=.",
    "shuffle": "It is shuffled already, by the seed= of stream().",
    "take": "Use itertools.islice(stream, n).",
    "skip": "Use itertools.islice(stream, n, None).",
    "train_test_split": "A split cannot stream, so evaluate on a dataset of other files.",
}


class Advising:
    """Adds a remedy to the error for a missing attribute. The attribute stays missing, since libraries probe for it."""

    def _advice(self) -> Mapping[str, str]:
        """The remedy for each name."""
        return FOR_ROWS

    if not TYPE_CHECKING:  # a type checker would accept every name

        def __getattr__(self, name: str) -> Any:
            if name in self._advice() and not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no {name!r}. {self._advice()[name]}")
            # Python's own error, or that of a property; unless a base class of the user's has an answer.
            return getattr(super(), "__getattr__", self.__getattribute__)(name)


def not_a_row(key: Any) -> TypeError:
    """The error for `dataset[key]`."""
    if isinstance(key, str) and key in ("train", "test", "validation"):
        remedy = "It has no splits, so use it as it is, or call train_test_split(0.1)."
    elif isinstance(key, str):
        remedy = f"For that column, use [item[{key!r}] for item in dataset]."
    elif isinstance(key, slice):
        remedy = f"For those rows, use dataset.select(range(len(dataset))[{_written(key)}])."
    elif isinstance(key, Iterable):
        remedy = "For several rows, use dataset.select(indices)."
    else:
        remedy = "Pass a whole number."
    return TypeError(f"A dataset's index is one row's number, not {key!r:.80}. {remedy}")


def _written(key: slice) -> str:
    return ":".join("" if part is None else str(part) for part in (key.start, key.stop, key.step)).removesuffix(":")
