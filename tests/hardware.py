"""Makes runs with `tokens_per_step`, for tests that compare them. As a script, it makes them as one of the ranks."""

import gc
import json
import sys

import datasets
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import gather_object
from helpers import arguments, documents, jsonl, rows, tiny_model, wrapping_tokenizer, write, write_pairs

from hf_multifile import Batching, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, MultiFileTrainer, mix

TOKENS = 100
MODELS = {
    "causal": "gpt2",
    "masked": "bert",
    "packed": "llama",
    "pairs": "t5",
    "mix": "gpt2",
    "chat": "llama",
    "foreign": "gpt2",
    "foreign masked": "bert",
}
# With its usual epsilon, Adam makes whole steps of the rounding noise in gradients that should be 0.
OPTIMIZER = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.0, "max_grad_norm": 1.0}


def write_files():
    write("a.jsonl", jsonl(documents(25, 30)))
    write("b.jsonl", jsonl(documents(20, 10, seed=1)))
    write_pairs("pairs.tsv", 35, 20)


def data(kind):
    """Return a dataset of this kind, and its collator."""
    tokenizer = wrapping_tokenizer()
    if kind == "pairs":
        dataset = MultiFilePairDataset("pairs.tsv", tokenizer, 24)
    elif kind == "chat":
        template = "{% for m in messages %}<s> {{ 5 if m.role == 'user' else 6 }} {{ m.content }} </s> {% endfor %}"
        dataset = MultiFileChatDataset(
            "pairs.tsv", tokenizer, 24, columns=(0, 1), chat_template=template, chunking="pack", too_long="drop"
        )
    elif kind == "mix":
        dataset = mix([MultiFileDataset(f"{name}.jsonl", tokenizer, 24, chunking="split") for name in "ab"], [2, 1])
    else:
        chunking = "pack" if kind == "packed" else "split"
        dataset = MultiFileDataset("a.jsonl", tokenizer, 24, chunking=chunking, mlm="masked" in kind)
    if "foreign" not in kind:
        return dataset, dataset.collator()
    foreign = datasets.Dataset.from_dict({"input_ids": rows(dataset), "note": ["x"] * len(dataset)}).shuffle(0)
    return foreign, transformers.DataCollatorForLanguageModeling(tokenizer, mlm="masked" in kind)


def trainer_for(kind, max_tokens, folder="out", dropout=0.0, **settings):
    dataset, collator = data(kind)
    counts = {"logging_steps": 1, "include_num_input_tokens_seen": "non_padding"}
    args = arguments(folder, **{"batch": 3} | counts | OPTIMIZER | settings)
    batching = Batching(max_tokens, tokens_per_step=TOKENS)
    return MultiFileTrainer(tiny_model(MODELS[kind], dropout), args, collator, dataset, batching=batching)


def run_out_of_memory(model, tokens, in_backward=False):
    """Make the model fail on any batch of more than `tokens`, as a GPU would."""

    def fail(*arguments):
        raise RuntimeError("CUDA out of memory.")

    def check(module, args, kwargs, output):
        if kwargs["input_ids"].numel() > tokens:
            if not in_backward or not module.training:
                fail()
            next(module.parameters()).register_hook(lambda _: failing.pop()() if failing else None)
            failing.append(fail)

    failing = []
    model.register_forward_hook(check, with_kwargs=True)


def train(kind, max_tokens, resume=None, memory=None, in_backward=False, **settings):
    """Train, and return the logs, the weights and each rank's batches. `memory` limits the last rank's tokens."""
    trainer, batches = trainer_for(kind, max_tokens, **settings), []
    if memory and trainer.args.process_index == trainer.args.world_size - 1:
        run_out_of_memory(trainer.model, memory, in_backward)

    def note(module, args, kwargs):
        if module.training:
            batches.append([trainer.state.global_step, kwargs["input_ids"].tolist(), kwargs["labels"].tolist()])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {
        **{name: [log[name] for log in logs] for name in ("loss", "target_tokens", "num_input_tokens_seen")},
        "weights": torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist(),
        "batches": gather_object([batches]),
        "located": [trainer.locate_step(step) for step in (1, len(logs))],
    }


if __name__ == "__main__":
    state = PartialState(cpu=True)
    results = [train(**run) for run in json.loads(sys.argv[1])]
    if state.is_main_process:
        write("results.json", json.dumps(results))
    gc.collect()  # a wrapped model that outlives the process group can deadlock when it is freed
    state.destroy_process_group()
