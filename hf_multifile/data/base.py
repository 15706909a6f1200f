"""What all of our map-style datasets share."""

import abc
import copy
import operator
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from hf_multifile.data.permutation import permute
from hf_multifile.data.report import Report
from hf_multifile.options import require
from hf_multifile.reading.parts import digest
from hf_multifile.tokens.corpus import Corpus
from hf_multifile.tokens.store import Location

Item = dict[str, torch.Tensor]
T = TypeVar("T", bound="Rows")


class Choice(NamedTuple):
    """A subset of rows, as a recipe, so that it is lazy and pickles small."""

    side: str  # "train" or "test" of a split, or "head"
    size: float
    seed: int = 0

    def rows(self, total: int) -> np.ndarray:
        if self.side == "head":
            return np.arange(min(int(self.size), total))
        count = int(self.size) if self.size >= 1 else max(round(self.size * total), 1)
        require(count < total, "test_size", f"small enough to leave one of the {total} rows for training", self.size)
        is_test = np.zeros(total, bool)
        is_test[permute(np.arange(count), total, "split", self.seed)] = True
        return np.flatnonzero(is_test if self.side == "test" else ~is_test)


class Tally(NamedTuple):
    served: int
    added: int
    repeated: int


class Rows(torch.utils.data.Dataset, abc.ABC):
    """Every cached property is derived from the cache and the settings, and is left out of pickles and copies."""

    _choices: tuple[Choice, ...] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def lengths(self) -> np.ndarray:
        """The length of every row. No token is read."""

    @property
    @abc.abstractmethod
    def report(self) -> Report:
        """What became of every token. It prints as a table."""

    @abc.abstractmethod
    def collator(self, **options: Any) -> Any:
        """The collator for these rows. It masks padding by position, never by pad id."""

    @property
    @abc.abstractmethod
    def _kind(self) -> str:
        """One of "causal", "mlm", "packed" and "pairs"."""

    @abc.abstractmethod
    def _corpora(self) -> list[Corpus]: ...

    @abc.abstractmethod
    def _item(self, row: int) -> Item: ...

    @abc.abstractmethod
    def _locate(self, row: int) -> list[Location]: ...

    @abc.abstractmethod
    def _tally(self, rows: np.ndarray) -> Tally: ...

    @abc.abstractmethod
    def _identity(self) -> Any:
        """What decides the rows, `_choices` aside."""

    def __getitem__(self, row: int) -> Item:
        return self._item(self._checked(row))

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        derived = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in derived}

    @property
    def files(self) -> list[str]:
        """The matched files, in order."""
        return [file.label for corpus in self._corpora() for file in corpus.files]

    @property
    def fingerprint(self) -> str:
        """It changes when the rows do. Paths, formats, codecs and engines play no part."""
        return digest(len(self), self._kind, self._identity(), [tuple(choice) for choice in self._choices])

    def prepare(self, executor: Executor | None = None) -> Report:
        """Tokenize now whatever the cache lacks, here or on `executor`, whose workers must share the cache folder."""
        for corpus in self._corpora():
            corpus.finish(executor)
        return self.report

    def locate(self, row: int) -> list[Location]:
        """The documents in a row, each with the `.file` and `.line` where it starts."""
        return self._locate(self._checked(row))

    def train_test_split(self: T, test_size: float, seed: int = 0) -> dict[str, T]:
        """Two datasets with no token of the corpus in common. `test_size` is a fraction or a number of rows."""
        whole = test_size >= 1 and test_size == int(test_size)
        require(0 < test_size < 1 or whole, "test_size", "a fraction between 0 and 1, or a number of rows", test_size)
        return {side: self._choose(Choice(side, float(test_size), int(seed))) for side in ("train", "test")}

    def _choose(self: T, choice: Choice) -> T:
        chosen = copy.copy(self)
        chosen._choices += (choice,)
        return chosen

    def _for_evaluation(self: T) -> T:
        return self

    @property
    def _owns_leftovers(self) -> bool:
        """Tokens that are in no row at all are reported by a whole dataset, and by the train side of a split."""
        return all(choice.side == "train" for choice in self._choices)

    def _checked(self, row: int) -> int:
        row, size = operator.index(row), len(self)
        if not -size <= row < size:
            raise IndexError(f"Row {row} is out of range for a dataset of {size:,} rows.")
        return row % size

    def _report(self, documents: int, tally: Tally, dropped: dict[str, int], **more: Any) -> Report:
        corpora = list({id(corpus): corpus for corpus in self._corpora()}.values())
        stores = [corpus.store for corpus in corpora]
        return Report(
            sum(len(corpus.files) for corpus in corpora),
            sum(len(corpus.tokenized) for corpus in corpora),
            documents,
            len(self),
            tally.served,
            tally.added,
            tally.repeated,
            dropped=dropped,
            skipped={reason: sum(store.skipped[reason] for store in stores) for reason in stores[0].skipped},
            engine=", ".join(sorted({engine for store in stores for engine in store.engines})),
            files_left_out=[name for corpus in corpora for name in corpus.left_out],
            **more,
        )


def refuse_unknown(options: dict[str, Any], owner: str) -> None:
    if options:
        raise TypeError(f"{owner} has no option {next(iter(options))!r}.")


def require_text(corpus: Corpus) -> None:
    if not corpus.store.runs:
        names, counts = corpus.store.names, corpus.store.skipped
        skipped = "".join(f" {count:,} {reason} were skipped." for reason, count in counts.items() if count)
        raise ValueError(f"The corpus is empty: its {len(names)} file(s), such as {names[0]}, hold no text.{skipped}")
