"""Checks a model that is sharded over the ranks, against plain training of the same steps on one process."""

import os
import sys

import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState
from gpu.devices import ON_CPU
from hardware import OPTIMIZER, TOKENS, data
from helpers import arguments, tiny_model
from scenarios import SUBCLASSES, corpus

from hf_multifile import Batching, MultiFileTrainer

RANKS = int(os.environ.get("WORLD_SIZE", 1))
# Both give the same steps on any number of ranks.
ORDERS = {
    "accumulation": ({"batch": 2 // RANKS, "accumulation": 3}, None),
    "tokens": ({}, Batching(30, tokens_per_step=TOKENS)),
}


def let_cpus_pass_for_gpus():
    """accelerate shards over accelerators only, although FSDP2 and DeepSpeed both run on gloo."""
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda state: torch.distributed.barrier()
    torch.distributed.init_process_group("gloo")


def deepspeed(stage, **more):
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {**dict.fromkeys(auto, "auto"), "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return {"deepspeed": config | more}


def settings_for(engine):
    if engine == "plain":
        return {"use_cpu": True}
    fsdp = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}
    return {"use_cpu": False, **(fsdp if engine == "fsdp2" else deepspeed(int(engine[-1])))}


def trainer_for(engine, order, dataset=None, kind=MultiFileTrainer, **changes):
    settings, batching = ORDERS[order]
    settings = {"output_dir": f"{engine}-{order}", "logging_steps": 1} | OPTIMIZER | settings
    args = arguments(**settings | settings_for(engine) | changes)
    # Under ZeRO-3 the arguments make this load shards only.
    model = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
    packed = data("packed")[0]
    return kind(model, args, None, packed if dataset is None else dataset, packed, batching=batching)


def run(engine, order, resume=None):
    """Train, and return the loss of each step, and of evaluations during and after training."""
    saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
    trainer = trainer_for(engine, order, eval_strategy="steps", eval_steps=3, **saving)
    trainer.train(resume)
    assert (trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled) == (engine == "fsdp2", "zero" in engine)
    weight = trainer.model.model.layers[0].mlp.up_proj.weight
    assert (hasattr(weight, "to_local"), hasattr(weight, "ds_id")) == (engine == "fsdp2", engine == "zero3")
    trainer.evaluate()
    return [log[key] for log in trainer.state.log_history for key in ("loss", "eval_loss") if key in log]


def run_with_an_edit(engine):
    """Train, add documents, go on, and return each step's loss. The rest of the epoch ends in a short step."""
    settings = {"output_dir": f"{engine}-edit", "epochs": 2, "max_steps": -1}
    trainer_for(engine, "accumulation", corpus(23), save_strategy="steps", save_steps=2, **settings).train()
    if RANKS > 1:
        torch.distributed.barrier()
    trainer = trainer_for(engine, "accumulation", corpus(31), **settings)
    trainer.on_changed_data = "continue"
    trainer.train(f"{engine}-edit/checkpoint-2")
    assert len(trainer._run.picks(trainer._run.history.origin[1] - 1)) in range(1, 5)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def training_losses(engine, order, kind=MultiFileTrainer):
    (trainer := trainer_for(engine, order, kind=kind)).train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def expected():
    tiny_model("llama").save_pretrained("model")
    untrained = trainer_for("plain", "tokens").evaluate()["eval_loss"]
    losses = {order: run("plain", order) for order in ORDERS}
    losses |= {(order, "steps"): training_losses("plain", order) for order in ORDERS}
    torch.save({"untrained": untrained, "edit": run_with_an_edit("plain"), **losses}, "expected.pt")


def training(engine, order):
    losses = torch.load("expected.pt")[order]
    assert len(losses) > 8
    assert run(engine, order) == pytest.approx(losses, abs=1e-4)
    torch.distributed.barrier()
    assert run(engine, order, f"{engine}-{order}/checkpoint-2") == pytest.approx(losses, abs=1e-4)


def edit(engine):
    assert run_with_an_edit(engine) == pytest.approx(torch.load("expected.pt")["edit"], abs=1e-4)


def subclasses(engine):
    """Each is compared with our own methods on one process, which `scenarios.py` compares with a plain loop."""
    for order in ORDERS:
        for kind in SUBCLASSES.values():
            assert training_losses(engine, order, kind) == pytest.approx(
                torch.load("expected.pt")[order, "steps"], abs=1e-4
            )


def evaluation_first(engine):
    trainer = trainer_for(engine, "tokens")
    assert trainer.model.lm_head.weight.numel() == 0
    trainer.eval_dataset.collator(model=trainer.model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(torch.load("expected.pt")["untrained"], abs=1e-4)


def stream_with_a_scheduler_of_deepspeed(engine):
    sizes = dict.fromkeys(("total_num_steps", "warmup_num_steps", "warmup_min_lr", "warmup_max_lr"), "auto")
    settings = deepspeed(2, scheduler={"type": "WarmupDecayLR", "params": sizes}) | {"warmup_steps": 2}
    with pytest.raises(ValueError, match="WarmupDecayLR was built for 1,000,000,000 steps"):
        trainer_for(engine, "accumulation", corpus().stream(), **settings).train()
    trainer = trainer_for(engine, "accumulation", corpus().stream(), warmup_steps=2)
    assert trainer.train().global_step == -(-len(corpus()) // 6) * 2
    assert trainer.lr_scheduler.get_last_lr()[0] == 0


if __name__ == "__main__":
    if ON_CPU and RANKS > 1:
        let_cpus_pass_for_gpus()
    globals()[sys.argv[1]](*sys.argv[2:])
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # freeing the engines after the process group can deadlock
