"""Stores in each checkpoint what decides the data and its order, and refuses a resume or a rank that differs."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from hf_multifile.cache.format import combine
from hf_multifile.compat import wrapped
from hf_multifile.data.rows import Rows
from hf_multifile.data.stream import RowStream, StreamReader
from hf_multifile.training.checkpoints import STATE_FILE, STATE_KEY
from hf_multifile.training.loader import OrderSampler
from hf_multifile.training.order import Facts, data_seed, fixed_size_facts, sampling_strategy, stream_facts
from hf_multifile.training.released import CORRECTIONS, corrections_since, was_seeded
from hf_multifile.training.samplers import TokenBatchSampler
from hf_multifile.training.stages import Start
from hf_multifile.utils import digest

STATE_VERSION = 3
FACTS_OF_ROWS = ("fingerprint", "rows", "lengths", "batches_per_epoch", "batch_cost", "padding", "first_batch")
_VERSION_1_BUDGET = re.compile(
    r"(?P<batches_per_step>\d+) of (?P<batches_per_epoch>\d+) batches, "
    r"max_tokens=(?P<max_tokens>.+), max_rows=(?P<max_rows>.+)"
)
_WORDS = {  # for the facts whose names are not those of options
    "fingerprint": "other rows",
    "rows": "another number of rows",
    "lengths": "rows of other lengths",
    "files": "other files",
    "first_rows": "other rows at the start of the stream",
    "data_seed": "another data_seed, or seed without one",
    "stream_seed": "another seed of the stream",
    "global_batch": "another global batch",
    "batches_per_step": "another global batch, in batches a step",
    "batches_per_epoch": "another number of batches in an epoch",
    "first_batch": "another first batch, as other rows or another version of numpy give",
}
_HASH = re.compile("[0-9a-f]{32}")  # such a value would tell the user nothing


class Checkpoint(NamedTuple):
    """Holds what a checkpoint's `trainer_state.json` says."""

    folder: Path
    step: int
    total: int
    epoch: float
    facts: Facts

    @classmethod
    def read(cls, folder: Any) -> "Checkpoint | None":
        """Read a checkpoint's folder. Return None if there is none with a state."""
        if not folder or not Path(folder, STATE_FILE).is_file():
            return None
        state = json.loads(Path(folder, STATE_FILE).read_text("utf-8"))
        facts = _stored_facts(state.get("stateful_callbacks") or {})
        return cls(Path(folder), state["global_step"], state["max_steps"], state["epoch"] or 0, facts)

    @property
    def starts(self) -> list[Start]:
        return [Start(*start) for start in self.facts.get("starts", [Start()])]


class ResumeCheck:
    """Compares a run's facts with those of its checkpoint, if it has one, and saves them for later checkpoints.

    The facts named in `may_differ` are not compared, and `advice` goes into the error for other rows.
    """

    def __init__(self, args: Any, state: Any, may_differ: tuple[str, ...], advice: str) -> None:
        self._args, self._state, self._advice = args, state, advice
        self.stored = stored = _stored_facts(state.stateful_callbacks)
        compared = {name: value for name, value in stored.items() if name not in may_differ}
        self._compared = {} if args.ignore_data_skip else compared
        self._is_version_1 = stored["version"] == 1 and not args.ignore_data_skip
        self._facts: Facts = {"version": STATE_VERSION, "corrections": CORRECTIONS, "ranks": args.world_size}
        self._runs = self._tokens = self._checksum = 0  # of a stream's token index, as far as it has been followed

    def check_dataset(self, dataset: Rows | None, order: Facts) -> None:
        """Check the order, and the rows if the dataset is ours. Every rank must call it."""
        if dataset is not None:
            check_ranks(dataset.fingerprint)
            self._check_rows({"fingerprint": dataset.fingerprint}, dataset)
            if self._is_version_1 and order.get("padding"):  # it did not count against the budget then
                self._refuse(["other batches"], dataset)
        if order:
            self._check(order)

    def check_stream(self, reader: StreamReader, order: Facts) -> None:
        """Check a stream's order and rows, although the checkpoint may be older than the end of tokenizing.

        Such a checkpoint has the files' number and size, and a checksum of all that was tokenized by then. So every
        row that was trained on is compared, and a change that passes gives just the run that the new files would give.
        """
        if self._is_version_1 and was_seeded(reader.stream):
            self._refuse([_WORDS["stream_seed"]], reader.stream.dataset)
        self._check(order)
        if "fingerprint" in self._compared:
            reader.finish()
            self._check_rows({"fingerprint": reader.stream.fingerprint}, reader.stream.dataset)
            return
        corpus = reader.table.corpus
        files = corpus.listing.files
        self._check({"files": f"{len(files):,} of {sum(file.stamp()[0] or 0 for file in files):,} bytes"})
        if "tokenized" in self._compared:
            rows, tokens = self._compared["tokenized"]
            reader.wait(rows + 1)
            first_rows = _hash_of_rows(reader, corpus.token_index.checksum_of_first(tokens))
            self._check_rows({"first_rows": first_rows}, reader.stream.dataset)
            if "corrections" not in self.stored and reader.table.chunking.layout.unwrapped:
                self._refuse([_WORDS["first_rows"]], reader.stream.dataset)

    def follow_stream(self, reader: StreamReader) -> None:
        """Save a checksum of what is tokenized by now, or the fingerprint once all is. It does not wait."""
        if "fingerprint" in self._facts:
            return
        if reader.size():
            self.save({"fingerprint": reader.stream.fingerprint})
            return
        new = [(run.checksum, run.tokens) for run in reader.table.corpus.token_index.runs[self._runs :]]
        self._checksum = combine([(self._checksum, self._tokens), *new])
        self._runs += len(new)
        self._tokens += sum(tokens for _, tokens in new)
        tokenized = [reader.table.chunking.rows, self._tokens]
        self.save({"tokenized": tokenized, "first_rows": _hash_of_rows(reader, self._checksum)})

    def _check(self, facts: Facts) -> None:
        """Refuse facts that differ from the checkpoint's, or else save them. One that the checkpoint lacks passes."""
        if changes := differences(self._compared, facts):
            self._refuse(changes)
        self.save(facts)

    def _check_rows(self, facts: Facts, dataset: Rows) -> None:
        """Do `_check` for facts about the rows, which a correction may have changed."""
        if changes := differences(self._compared, facts):
            self._refuse(changes, dataset)
        self._advice = ""
        self.save(facts)

    def _refuse(self, changes: list[str], dataset: Rows | None = None) -> None:
        corrections = "" if dataset is None else corrections_since(self.stored, dataset)
        advice = f"{corrections} {self._advice}".strip()
        raise ValueError(
            f"The checkpoint was trained with {' and '.join(changes)}, so its place in the epoch means nothing "
            f"here. {advice + ' Or restore' if advice else 'Restore'} what it had, or set "
            "ignore_data_skip=True to go on from the start of the epoch, which repeats some rows and misses others."
        )

    def save(self, facts: Facts) -> None:
        """Put facts into the state that the next checkpoint gets."""
        self._facts |= facts
        self._state.stateful_callbacks[STATE_KEY] = self._facts


def check_ranks(fingerprint: str) -> None:
    """Refuse ranks whose rows differ. Every rank must call it at the same step."""
    found = gather_object([fingerprint])
    if odd := [rank for rank, other in enumerate(found) if other != found[0]]:
        raise ValueError(
            f"Rank(s) {odd} have other rows than rank 0 (another fingerprint), so some would be lost or repeated. "
            "Give every rank the same files, tokenizer and options; the Trainer divides the rows itself. "
            "To go on regardless, leave out ExactStepsCallback."
        )


def order_facts(loader: Any, dataset: Rows | RowStream | None, global_batch: int, args: Any) -> Facts:
    """Return what decides a dataloader's order, or nothing if neither it nor its dataset is ours."""
    if isinstance(dataset, RowStream):
        return stream_facts(dataset, global_batch, max(args.dataloader_num_workers, 1))
    if isinstance(sampler := getattr(loader, "batch_sampler", None), OrderSampler):
        return sampler.order.facts()
    if dataset is None:
        return {}
    for sampler in wrapped(loader, "batch_sampler"):
        if isinstance(sampler, TokenBatchSampler):  # in a subclass of the stock Trainer
            return sampler.order.facts() | fixed_size_facts(global_batch)
    strategy = sampling_strategy(args)
    return {
        "sampler": "stock" if strategy in ("random", "sequential") else strategy,
        "shuffle": strategy != "sequential",
        "data_seed": None if strategy == "sequential" else data_seed(args),
        "drop_last": args.dataloader_drop_last,
        **fixed_size_facts(global_batch),
    }


def differences(stored: Facts, facts: Facts) -> list[str]:
    """Describe each fact that is not as stored. One that was not stored passes."""
    return [
        _WORDS.get(name, f"another {name}") + ("" if _HASH.fullmatch(str(value)) else f" ({stored[name]}, now {value})")
        for name, value in facts.items()
        if stored.get(name, value) != value
    ]


def _stored_facts(stateful_callbacks: dict[str, Any]) -> Facts:
    """Return a state's facts in today's form. Version 1 had only `global_batch`: a number, or a budget in words."""
    stored = stateful_callbacks.get(STATE_KEY, {"version": STATE_VERSION})
    if stored["version"] > STATE_VERSION:
        raise ValueError("The checkpoint was written by a newer hf_multifile. Upgrade to resume it.")
    facts = dict(stored)
    if stored["version"] == 1 and "global_batch" in stored:
        if match := _VERSION_1_BUDGET.fullmatch(str(facts.pop("global_batch"))):
            numbers = {name: json.loads(text.replace("None", "null")) for name, text in match.groupdict().items()}
            return facts | {"batching": "budget", **numbers}
        return facts | fixed_size_facts(stored["global_batch"])
    return facts


def _hash_of_rows(reader: StreamReader, checksum: int) -> str:
    """Hash the checksum of a stream's first tokens together with the options that make rows of them."""
    table = reader.table
    return digest(checksum, table.kind.name, table.shape(), max(table.options.min_tokens, 1))
