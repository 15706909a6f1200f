"""Keeps in each checkpoint's state the facts that decide the data and its order, and refuses those that differ."""

import json
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from accelerate.utils import gather_object

from hf_multifile.compat import wrapped
from hf_multifile.data.stream import RowStream
from hf_multifile.data.table import Table
from hf_multifile.training.checkpoints import STATE_FILE, STATE_KEY
from hf_multifile.training.order import Facts, data_seed, fixed_size_facts, sampling_strategy
from hf_multifile.training.samplers import TokenBatchSampler

STATE_VERSION = 4
OTHER_ROWS = "other rows"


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
        facts = stored_facts(state.get("stateful_callbacks") or {})
        return cls(Path(folder), state["global_step"], state["max_steps"], state["epoch"] or 0, facts)

    def replace_facts(self, facts: Facts) -> None:
        path, new = self.folder / STATE_FILE, self.folder / f"{STATE_FILE}.new"
        state = json.loads(path.read_text("utf-8"))
        state["stateful_callbacks"][STATE_KEY] = facts
        new.write_text(json.dumps(state, indent=2, sort_keys=True) + "\n", "utf-8")
        new.replace(path)


def stored_facts(stateful_callbacks: dict[str, Any]) -> Facts:
    """Return a state's facts. One that has none resumes unchecked."""
    stored = dict(stateful_callbacks.get(STATE_KEY, {"version": STATE_VERSION}))
    if stored["version"] > STATE_VERSION:
        raise ValueError("The checkpoint was written by a newer hf_multifile. Upgrade to resume it.")
    return stored


def has_same_rows(stored: Facts, table: Table, phases: int | None = None) -> bool:
    """Tell whether the first so many phases, or all, have the stored rows. What cannot be compared passes."""
    return "fingerprints" not in stored or stored["fingerprints"][:phases] == table.phase_fingerprints()[:phases]


def refuse(changes: list[str], advice: str = "") -> NoReturn:
    raise ValueError(
        f"The checkpoint was trained with {' and '.join(changes)}, so its place in the epoch means nothing "
        f"here. {advice.strip() + ' Or restore' if advice.strip() else 'Restore'} what it had, or set "
        "ignore_data_skip=True to go on from the start of the epoch, which repeats some rows and misses others."
    )


def check_ranks(fingerprint: str) -> None:
    """Refuse ranks whose rows differ. Every rank must call it at the same step."""
    found = gather_object([fingerprint])
    if odd := [rank for rank, other in enumerate(found) if other != found[0]]:
        raise ValueError(
            f"Rank(s) {odd} have other rows than rank 0 (another fingerprint), so some would be lost or repeated. "
            "Give every rank the same files, tokenizer and options; the Trainer divides the rows itself. "
            "To go on regardless, leave out ExactStepsCallback."
        )


def stock_order_facts(loader: Any, dataset: Any, global_batch: int, args: Any) -> Facts:
    """Return what decides the order of a loader that is not ours, or nothing if its dataset is not ours either."""
    if dataset is None:
        return {}
    if isinstance(dataset, RowStream):  # each of the loader's workers iterates over it for batches of its own
        order = {"sampler": "stream", "stream_seed": dataset.seed}
        return fixed_size_facts(global_batch) | order | {"dataloader_num_workers": max(args.dataloader_num_workers, 1)}
    for sampler in wrapped(loader, "batch_sampler"):
        if isinstance(sampler, TokenBatchSampler):  # in a subclass of the stock Trainer
            return sampler.facts() | fixed_size_facts(global_batch)
    strategy = sampling_strategy(args)
    return {
        "sampler": "stock" if strategy in ("random", "sequential") else strategy,
        "shuffle": strategy != "sequential",
        "data_seed": None if strategy == "sequential" else data_seed(args),
        "drop_last": args.dataloader_drop_last,
        **fixed_size_facts(global_batch),
    }


def size_of_files(table: Table) -> str:
    """Describe a stream's files, which stands for their tokens until those are known."""
    files = [file for corpus in table.corpora for file in corpus.listing.files]
    return f"{len(files):,} of {sum(file.stamp()[0] or 0 for file in files):,} bytes"
