"""Describes a dataset's settings for a run's history, and says what has changed since a checkpoint."""

import dataclasses
import re
from typing import Any

from hf_multifile.data.duplicates import has_plain_text
from hf_multifile.data.mixing import MixTable
from hf_multifile.data.selection import Selection, base_of
from hf_multifile.data.source import Source
from hf_multifile.data.table import Table
from hf_multifile.errors import printable
from hf_multifile.history.changes import DECIDE_RECORDS
from hf_multifile.training.batching import Batching
from hf_multifile.training.order import Facts

_WORDS = {  # for the facts whose names are not those of options
    "rows": "another number of rows",
    "lengths": "rows of other lengths",
    "files": "other files",
    "data_seed": "another data_seed, or seed without one",
    "stream_seed": "another seed of the stream",
    "global_batch": "another global batch",
    "batches_per_step": "another global batch, in batches a step",
    "batches_per_epoch": "another number of batches in an epoch",
    "first_batch": "another first batch, as other rows or another version of numpy give",
    "filters": "other filters",
}
_HASH = re.compile("[0-9a-f]{32}")  # such a value would tell the user nothing
_UNSAID = ("storage_options", "reader", "chat_template", "template_kwargs")  # these may hold a credential, or text
_TRAINING = (
    *("num_train_epochs", "max_steps", "seed", "data_seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "max_grad_norm"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "bf16", "fp16"),
    *("label_smoothing_factor", "neftune_noise_alpha", "dataloader_drop_last"),
)


def settings_of(table: Table) -> Facts:
    """Return what is "fixed" through a change of the data and what is "free", for the whole and for each source."""
    if not table.sources:
        return {}
    splits = sorted({str(split) for source in table.sources for split in source.splits})
    fixed = {"kind of model": table.kind.model_kind.model, "tokenizer": table.corpora[0].vocabulary_key}
    free: Facts = {"selection": table.call if isinstance(table, Selection) else None}
    if isinstance(mix := base_of(table), MixTable):
        free |= {"seed of the mix": mix.seed} | {f"phase {at}": str(each) for at, each in enumerate(mix.phases, 1)}
    sources = {str(name or ""): _of_source(source) for name, source in zip(table.names, table.sources, strict=True)}
    return {"fixed": fixed | {"split": " and ".join(splits) or None}, "free": free, "sources": sources}


def flat(settings: Facts) -> dict[str, str]:
    """Return what `settings_of` gives by single names, such as "web.filters" for a source of a mix."""
    groups = {"": settings} | {f"{name}." if name else ".": own for name, own in settings.get("sources", {}).items()}
    every = ((prefix, own.get("fixed", {}) | own.get("free", {})) for prefix, own in groups.items())
    return {f"{prefix}{name}".lstrip("."): str(value) for prefix, own in every for name, value in own.items()}


def training_settings(args: Any, batching: Any, collator: Any) -> dict[str, str]:
    """Return the settings that decide a run's weights, apart from its data and its model. None holds a credential."""
    values = {name: getattr(args, name) for name in _TRAINING if hasattr(args, name)} | vars(batching or Batching())
    values |= {"mlm_probability": getattr(collator, "mlm_probability", None)}
    values |= {"whole_word_mask": getattr(collator, "continues_word", None) is not None}
    return {name: str(getattr(value, "__name__", getattr(value, "value", value))) for name, value in values.items()}


def differences(stored: Facts, facts: Facts, where: str = "") -> list[str]:
    """Describe each fact that is not as stored. One that was not stored passes."""
    return [
        _WORDS.get(name, f"another {name}")
        + where
        + ("" if _HASH.fullmatch(str(value)) else f" ({stored[name]}, now {value})")
        for name, value in facts.items()
        if stored.get(name, value) != value
    ]


def changed_settings(old: Facts, new: Facts, which: str) -> list[str]:
    """Describe the "fixed" or the "free" settings that differ."""
    found = differences(old.get(which, {}), new.get(which, {}))
    for name, source in new.get("sources", {}).items():
        if earlier := _earlier_source(name, source, old.get("sources", {}), len(new["sources"])):
            found += differences(earlier[which], source[which], f" in source {name}" if name else "")
    return list(map(printable, found))


def changed_files(old: dict[str, int], new: dict[str, int], settings: list[str]) -> str:
    """Say which files were added, removed or changed, given their checksums and the `settings` that differ."""
    were, are = set(old.values()), set(new.values())  # a file that has only another name is no change
    is_read_alike = not any(name in each for name in DECIDE_RECORDS for each in settings)
    lists = {
        "Added": [name for name in new if name not in old and new[name] not in were],
        "Removed": [name for name in old if name not in new and old[name] not in are],
        "Changed": [name for name in new if old.get(name, new[name]) != new[name]],
    }
    found = [
        f"{what}: {', '.join(names[:5])}{f' and {len(names) - 5:,} more' if len(names) > 5 else ''}."
        for what, names in lists.items()
        if names and is_read_alike
    ]
    none = "No file has other tokens, so their order, their copies or a selection has changed."
    return printable(" ".join(found) or ("" if settings else none))


def _of_source(source: Source) -> Facts:
    corpus = source.documents.corpus
    groups = [source.options, *([corpus.reader.options] if corpus.reader else [])]
    free = {field.name: getattr(group, field.name) for group in groups for field in dataclasses.fields(group)}
    free |= {source.limit_name: "/".join(map(str, source.limits)), "take_tokens": corpus.take and corpus.take[:2]}
    free |= {"deduplicate": ".deduplicate()" in source.calls, "decontaminate": ".decontaminate()" in source.calls}
    fixed = {
        "set of special tokens": str(source.documents.specials[:2]),
        "chat template, train_on or source_prefix": corpus.builder_key,
    }
    return {
        "first file": corpus.listing.files[0].label,
        "fixed": fixed | ({"sample_by": corpus.sample_by} if has_plain_text(source) else {}),
        "free": {name: str(value) for name, value in free.items() if name not in _UNSAID},
    }


def _earlier_source(name: str, source: Facts, old: dict[str, Any], count: int) -> Facts | None:
    """Find what a source was before. One without a name of its own goes by its first file, or else by its place."""
    if name and not name.isdecimal():
        return old.get(name)
    by_file = [each for each in old.values() if each["first file"] == source["first file"]]
    by_place = old.get(name) if len(old) == count else None
    return by_place if by_place in by_file or not by_file else by_file[0]
