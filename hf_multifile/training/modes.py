"""The Trainer's modes in which the trainers cannot be exact."""

from typing import Any


def refuse_inexact_modes(trainer: Any) -> None:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(parallelism, f"{kind}_size", 1) for kind in ("tp", "cp", "sp")] + [trainer.get_tp_size()]
    old_strategy = "group_by_length" if getattr(args, "group_by_length", False) else ""  # transformers 4
    strategy = getattr(args, "train_sampling_strategy", old_strategy)
    refusals = [
        (
            args.n_gpu > 1,
            "DataParallel over several GPUs averages their means. Start with torchrun or accelerate launch",
        ),
        (max(sizes) > 1, "Tensor, context and sequence parallelism need ranks that share a batch"),
        (args.accelerator_config.split_batches, "split_batches divides a batch that is one rank's share already"),
        (args.batch_eval_metrics, "batch_eval_metrics never sees the rows in dataset order"),
        (not args.eval_do_concat_batches, "eval_do_concat_batches=False cannot be put in dataset order"),
        (strategy in ("group_by_length", "batch_rebalance"), f"{strategy} is replaced by batching=Batching(...)"),
    ]
    for applies, reason in refusals:
        if applies:
            raise ValueError(f"{type(trainer).__name__} cannot be exact in this mode: {reason}.")
