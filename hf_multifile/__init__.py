"""Trains from a folder of files: lazy, exact tokenizing and exact step counts for transformers.

Each public name is imported when it is first used, since torch and transformers take seconds that worker processes and
the command line need not spend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hf_multifile import compat, process

if TYPE_CHECKING:  # type checkers and editors read this and `__all__`, but cannot follow `__getattr__`
    from hf_multifile.arguments import DataArguments
    from hf_multifile.builder import MultiFileBuilder, to_hf_dataset
    from hf_multifile.cache.index import Location
    from hf_multifile.data.datasets import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset
    from hf_multifile.data.mix import Mix, mix
    from hf_multifile.data.report import Report
    from hf_multifile.data.rows import Rows
    from hf_multifile.data.stream import RowStream
    from hf_multifile.errors import BadRecordError
    from hf_multifile.history.run_history import RunHistory
    from hf_multifile.reading.documents import read_documents
    from hf_multifile.tokens.tokenizer import tokenizer_from_vocab
    from hf_multifile.training.batching import Batching
    from hf_multifile.training.callback import ExactStepsCallback
    from hf_multifile.training.order import UNKNOWN_STEPS, count_training_steps
    from hf_multifile.training.samplers import TokenBatchSampler, TokenStepSampler
    from hf_multifile.training.trainer import MultiFileSeq2SeqTrainer, MultiFileTrainer, MultiFileTrainerMixin

__version__ = "0.4.0"
__all__ = [
    "UNKNOWN_STEPS",
    "BadRecordError",
    "Batching",
    "DataArguments",
    "ExactStepsCallback",
    "Location",
    "Mix",
    "MultiFileBuilder",
    "MultiFileChatDataset",
    "MultiFileDataset",
    "MultiFilePairDataset",
    "MultiFileSeq2SeqTrainer",
    "MultiFileTrainer",
    "MultiFileTrainerMixin",
    "Report",
    "RowStream",
    "Rows",
    "RunHistory",
    "TokenBatchSampler",
    "TokenStepSampler",
    "count_training_steps",
    "mix",
    "read_documents",
    "to_hf_dataset",
    "tokenizer_from_vocab",
]
_MODULES = {
    "arguments": ("DataArguments",),
    "builder": ("MultiFileBuilder", "to_hf_dataset"),
    "cache.index": ("Location",),
    "data.rows": ("Rows",),
    "data.datasets": ("MultiFileChatDataset", "MultiFileDataset", "MultiFilePairDataset"),
    "data.mix": ("Mix", "mix"),
    "data.report": ("Report",),
    "data.stream": ("RowStream",),
    "errors": ("BadRecordError",),
    "history.run_history": ("RunHistory",),
    "reading.documents": ("read_documents",),
    "tokens.tokenizer": ("tokenizer_from_vocab",),
    "training.batching": ("Batching",),
    "training.callback": ("ExactStepsCallback",),
    "training.samplers": ("TokenBatchSampler", "TokenStepSampler"),
    "training.order": ("UNKNOWN_STEPS", "count_training_steps"),
    "training.trainer": ("MultiFileSeq2SeqTrainer", "MultiFileTrainer", "MultiFileTrainerMixin"),
}

if not process.is_worker():  # registering imports datasets
    compat.register_builder("hf_multifile", "hf_multifile.builder")


def __getattr__(name: str) -> Any:
    if name == "builder":
        return importlib.import_module("hf_multifile.builder")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"hf_multifile.{module}"), name)
    raise AttributeError(f"module 'hf_multifile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
