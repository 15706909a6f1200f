"""A hand-written loop with token-budget batches, a token-weighted loss and an exact schedule, on any number of ranks.

torchrun --nproc_per_node 2 examples/accelerate_loop.py --model_name_or_path distilbert/distilgpt2 \
    --train_data_files "corpus/*.jsonl" --chunking split --max_tokens 4096
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, get_scheduler, set_seed

from hf_multifile import Batching, DataArguments, TokenBatchSampler, count_training_steps


@dataclass
class LoopArguments:
    model_name_or_path: str
    output_dir: str | None = None
    num_train_epochs: float = 1.0
    gradient_accumulation_steps: int = 1
    learning_rate: float = 5e-5
    warmup_steps: int = 0
    seed: int = 0
    use_cpu: bool = field(default=False, metadata={"help": "Needed for several processes without GPUs."})


def main() -> Accelerator:
    args, data_args, batching = HfArgumentParser((LoopArguments, DataArguments, Batching)).parse_args_into_dataclasses()
    if data_args.mlm or data_args.streaming:
        raise SystemExit("This loop trains causal models on sized datasets: leave out --mlm and --streaming.")
    accelerator = Accelerator(cpu=args.use_cpu)
    ranks = accelerator.num_processes
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path).train()
    train, _ = data_args.build(tokenizer, config=model.config)
    if not batching.max_tokens and not batching.max_rows:
        batching.max_rows = 8

    sampler = TokenBatchSampler(
        train.lengths, batching, seed=args.seed, num_replicas=ranks, rank=accelerator.process_index
    )
    loader = torch.utils.data.DataLoader(
        train, batch_sampler=sampler, collate_fn=data_args.collator(train, model=model)
    )
    steps = count_training_steps(loader, args.num_train_epochs, args.gradient_accumulation_steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    schedule = get_scheduler("linear", optimizer, args.warmup_steps, steps)
    # Not the loader, which is this rank's share already; nor the schedule, which would then step once for each rank.
    model, optimizer = accelerator.prepare(model, optimizer)

    def groups() -> Iterator[list]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            batches = iter(loader)
            while group := list(itertools.islice(batches, args.gradient_accumulation_steps)):
                yield send_to_device(group, accelerator.device)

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
        log = {"step": step, "of": steps, "lr": schedule.get_last_lr()[0]}
        accelerator.print(json.dumps(log | {"loss": accelerator.reduce(step_loss, "sum").item()}))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    if args.output_dir and accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)
    return accelerator


if __name__ == "__main__":
    accelerator = main()
    # The wrapped model must go before the process group: freeing it afterwards can deadlock with gloo's threads.
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    accelerator.end_training()
