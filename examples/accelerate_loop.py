"""Train in a hand-written loop, with token budgets, a token-weighted loss and an exact schedule, on one or more ranks.

torchrun --nproc_per_node 2 examples/accelerate_loop.py --model_name_or_path distilbert/distilgpt2 \
    --train_data_files "corpus/*.jsonl" --chunking split --max_tokens 4096

With --tokens_per_step the run is the same on any number of ranks and for any --max_tokens.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, get_scheduler, set_seed

from hf_multifile import Batching, DataArguments, TokenBatchSampler, TokenStepSampler, count_training_steps
from hf_multifile.arguments import config_of
from hf_multifile.training.saving import require_stop, set_up_for_inference


@dataclass
class LoopArguments:
    model_name_or_path: str = field(metadata={"help": "Train this causal model, with its tokenizer."})
    output_dir: str | None = field(default=None, metadata={"help": "Save the model here. Default: nowhere."})
    num_train_epochs: float = field(default=1.0, metadata={"help": "Go through the rows this many times."})
    gradient_accumulation_steps: int = field(default=1, metadata={"help": "Give each rank this many batches a step."})
    learning_rate: float = field(default=5e-5, metadata={"help": "Let the linear schedule peak at this rate."})
    warmup_steps: int = field(default=0, metadata={"help": "Reach the peak rate after this many steps."})
    seed: int = field(default=0, metadata={"help": "Seed dropout, the order of the rows and a mix with this."})
    use_cpu: bool = field(default=False, metadata={"help": "Train on the CPU. Several ranks without GPUs need this."})


def in_groups(batches: Iterable, size: int) -> Iterator[list]:
    batches = iter(batches)
    while group := list(itertools.islice(batches, size)):
        yield group


def main() -> Accelerator:
    args, data_args, batching = HfArgumentParser((LoopArguments, DataArguments, Batching)).parse_args_into_dataclasses()
    if data_args.mlm or data_args.streaming:
        raise SystemExit("This loop trains causal models on sized datasets: leave out --mlm and --streaming.")
    if data_args.train_data_config and len(config_of(data_args).phases) > 1:
        raise SystemExit("This loop would shuffle the phases together: use run_language_modeling.py.")
    accelerator = Accelerator(cpu=args.use_cpu)
    ranks = accelerator.num_processes
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype="float32").train()
    train, _ = data_args.build(tokenizer, config=model.config, seed=args.seed)
    if not batching.max_tokens and not batching.max_rows:
        batching.max_rows = 8

    require_stop(train, model)
    collate = data_args.collator(train, model=model)
    accumulation = args.gradient_accumulation_steps
    if batching.tokens_per_step and accumulation != 1:
        raise SystemExit("--tokens_per_step makes as many batches as a step needs: leave out the accumulation.")
    kind = TokenStepSampler if batching.tokens_per_step else TokenBatchSampler
    sampler = kind(train, batching, seed=args.seed, num_replicas=ranks, rank=accelerator.process_index)
    steps = count_training_steps(sampler, args.num_train_epochs, accumulation)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    schedule = get_scheduler("linear", optimizer, args.warmup_steps, steps)
    # Do not prepare the schedule, or it would step once for each rank.
    model, optimizer = accelerator.prepare(model, optimizer)

    def load(rows: list[int]) -> dict:
        batch = collate([train[row] for row in rows or [0]])
        if not rows:  # a step with too few rows for every rank: this batch only keeps the ranks together
            batch["labels"] = torch.full_like(batch["labels"], -100)
        return send_to_device(batch, accelerator.device)

    def groups() -> Iterator[list[dict]]:
        """Yield this rank's batches for each step, epoch after epoch."""
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            for group in sampler if batching.tokens_per_step else in_groups(sampler, accumulation):
                yield list(map(load, group))

    for step, group in enumerate(itertools.islice(groups(), steps), 1):
        targets = [(batch["labels"] != -100).sum() for batch in group]
        total = accelerator.reduce(sum(targets), "sum").clamp(min=1)
        step_loss = 0.0
        for batch in group:
            with contextlib.nullcontext() if batch is group[-1] else accelerator.no_sync(model):
                # Some models ignore num_items_in_batch, so the sum over tokens is taken here.
                labels = batch.pop("labels")[:, 1:].flatten()
                logits = model(**batch).logits[:, :-1].flatten(0, 1).float()
                loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / total
                accelerator.backward(loss * ranks)  # the ranks' gradients are averaged
            step_loss += loss.detach()
        log = {"step": step, "of": steps, "lr": schedule.get_last_lr()[0], "target_tokens": total.item()}
        accelerator.print(json.dumps(log | {"loss": accelerator.reduce(step_loss, "sum").item()}))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    if args.output_dir and accelerator.is_main_process:
        model = accelerator.unwrap_model(model)
        set_up_for_inference(train, model, tokenizer)  # so that it stops at the end of a turn
        model.save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)
    return accelerator


if __name__ == "__main__":
    accelerator = main()
    # The wrapped model must go before the process group: freeing it afterwards can deadlock with gloo's threads.
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    accelerator.end_training()
