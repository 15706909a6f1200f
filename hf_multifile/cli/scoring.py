"""Scores the rows of some steps of a run for `hf-multifile trace --loss`, from its history and the token cache."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, TrainingArguments

from hf_multifile.cache.arrays import Store
from hf_multifile.cli.models import auto_class
from hf_multifile.data.collators import KINDS, MASKED_ROWS
from hf_multifile.data.rows import Rows
from hf_multifile.data.table import Picked
from hf_multifile.history import format as stored
from hf_multifile.history.run_history import RunHistory
from hf_multifile.training import parts
from hf_multifile.training.history import History
from hf_multifile.training.trainer import MultiFileTrainer


def score(run: RunHistory, first: int, last: int, name: Any, cache: str | None) -> list[dict[str, Any]]:
    """Return the entries of `loss_by_line` for these steps, each with its `step` in place of its row."""
    found, trainer = [], None
    # A stranger's arrays must not get into the user's cache.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        history, own = History(Store(Path(folder, "arrays"))), run.folder / stored.FOLDER
        history.load(own if own.exists() else run.folder / stored.SHARED_FOLDER)
        tokenizer, targets = AutoTokenizer.from_pretrained(name), Path(name, "target_tokenizer")
        tokenizers = [tokenizer, AutoTokenizer.from_pretrained(targets) if targets.exists() else tokenizer]
        for stage in (stage for stage in history.stages if stage.first < last and stage.stop >= first):
            assert stage.order
            described = [history.parts[key] for key in stage.parts]
            sources = [parts.reopened(history, part, tokenizers, cache) for part in described]
            steps = np.arange(max(first - 1, stage.first), min(last, stage.stop) + 1)
            bounds = history.array(stage.order["bounds"])[stage.at + steps - stage.first]
            picks = history.array(stage.order["picks"])[bounds[0] : bounds[-1]]
            trainer = trainer or _trainer(name, KINDS[described[0]["kind"]] == MASKED_ROWS, folder)
            rows = Rows(Picked(sources, [part["name"] for part in described], picks))
            for entry in trainer.loss_by_line(rows).to_pylist():
                step = int(steps[0] + bounds.searchsorted(bounds[0] + entry.pop("row"), "right"))
                found.append({"step": step} | entry)
    return found


def _trainer(name: Any, is_masked: bool, folder: str) -> MultiFileTrainer:
    """Load the model without code and without pickles. Of adapters, transformers also loads the base model."""
    adapters = Path(name, "adapter_config.json")
    base = json.loads(adapters.read_bytes())["base_model_name_or_path"] if adapters.exists() else name
    auto = auto_class(AutoConfig.from_pretrained(base, trust_remote_code=False), is_masked)
    model = auto.from_pretrained(name, dtype="auto", use_safetensors=True, trust_remote_code=False)
    settings: dict[str, Any] = {"report_to": [], "use_cpu": not torch.accelerator.is_available()}
    return MultiFileTrainer(model, TrainingArguments(folder, per_device_eval_batch_size=2, **settings))
