"""The Trainer's modes in which the trainers cannot be exact."""

from typing import Any

from hf_multifile.training.feeds import sampling_strategy


def refuse_inexact_modes(trainer: Any) -> None:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(parallelism, f"{kind}_size", 1) for kind in ("tp", "cp", "sp")] + [trainer.get_tp_size()]
    strategy, is_xla = (
        sampling_strategy(args),
        "XLA" in (args.device.type.upper(), trainer.accelerator.distributed_type),
    )
    refusals = [
        (
            args.n_gpu > 1,
            "DataParallel over several GPUs averages their means. Start with torchrun or accelerate launch",
        ),
        (
            is_xla,
            "XLA devices (TPUs) need a loader that accelerate has prepared. Use the stock Trainer with the callback",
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


def is_sharded(trainer: Any) -> bool:
    """Whether the ranks talk to each other within a pass."""
    loaded_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)  # transformers 5
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or loaded_sharded
