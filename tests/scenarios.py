"""Holds checks of training that must pass on any number of ranks. As a script, it runs those that are named."""

import datetime
import gc
import itertools
import math
import os
import sys
import time
from functools import partial

import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from helpers import (
    SlowTokenizer,
    Trace,
    arguments,
    documents,
    jsonl,
    number_tokenizer,
    rows,
    same_weights,
    tiny_model,
    wrapping_tokenizer,
    write,
    write_pairs,
)
from transformers import Trainer

from hf_multifile import (
    UNKNOWN_STEPS,
    Batching,
    ExactStepsCallback,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileSeq2SeqTrainer,
    MultiFileTrainer,
    RowStream,
    TokenBatchSampler,
    count_training_steps,
    mix,
)
from hf_multifile.reading import slices

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
# With transformers 4.57 a resume on several CPU processes crashes in the stock Trainer, while it loads the optimizer.
CAN_RESUME = RANKS == 1 or not transformers.__version__.startswith("4.")
SCHEDULES = {
    **{name: {} for name in ("linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt")},
    **{name: {} for name in ("constant", "constant_with_warmup")},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 3},
}
MODELS = ("gpt2", "llama", "bert", "t5")
CASES = {}  # by name, which is the function's followed by the value


def cases(*values):
    """Register a check once for each value of its argument."""

    def register(function):
        CASES.update({f"{function.__name__}-{value}": partial(function, value) for value in values})
        return function

    return register


def barrier():
    if RANKS > 1:
        torch.distributed.barrier()


def once(function, *args):
    """Call the function on rank 0, while the other ranks wait."""
    if RANK == 0:
        function(*args)
    barrier()


def corpus(count=23, longest=20, block_size=12, tokenizer=None, **options):
    name = f"corpus-{count}-{longest}.jsonl"
    once(lambda: os.path.exists(name) or write(name, jsonl(documents(count, longest))))
    return MultiFileDataset(name, tokenizer or number_tokenizer(), block_size, **options)


def dataset_for(kind, count=23):
    if kind == "t5":
        once(write_pairs, "pairs.tsv", count)
        return MultiFilePairDataset("pairs.tsv", wrapping_tokenizer(), 20)
    return corpus(count, 20, 24, wrapping_tokenizer(), chunking="split", mlm=kind == "bert")


def fraction(share):
    """Return the argument for a fractional warm-up, whose name depends on the version of transformers."""
    return {"warmup_ratio" if transformers.__version__.startswith("4.") else "warmup_steps": share}


@cases(*SCHEDULES)
def schedule_from_the_document_count(name):
    """Chunking makes more rows than there are documents, or fewer; neither divides into batches or steps."""
    for count, longest in ((5, 60 * RANKS), (67 * RANKS, 3)):
        candidates = (corpus(count, longest, size) for size in itertools.count(6))
        dataset = next(data for data in candidates if len(data) % 3 and math.ceil(len(data) / (3 * RANKS)) % 3)
        settings = {"batch": 3, "accumulation": 3, "epochs": 2.5, "save_steps": 1}
        per_epoch = math.ceil(math.ceil(len(dataset) / (3 * RANKS)) / 3)
        wrong = math.ceil(2.5 * math.ceil(count / (9 * RANKS)))
        assert (wrong < math.ceil(2.5 * per_epoch)) == (count == 5)
        truth = Trace()
        args = arguments(lr_scheduler_type=name, lr_scheduler_kwargs=SCHEDULES[name], **fraction(0.3), **settings)
        Trainer(tiny_model(), args, dataset.collator(), dataset, callbacks=[truth]).train()
        assert len(truth.rates) == math.ceil(2.5 * per_epoch)
        for done in (0, per_epoch + 1)[: 1 + CAN_RESUME]:
            model, trace = tiny_model(), Trace()
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            schedule = transformers.get_scheduler(name, optimizer, math.ceil(0.3 * wrong), wrong, SCHEDULES[name])
            callbacks = [ExactStepsCallback(warmup=0.3), trace]
            args = arguments(**settings | {"save_strategy": "no" if done else "steps", "save_steps": per_epoch + 1})
            trainer = Trainer(
                model, args, dataset.collator(), dataset, callbacks=callbacks, optimizers=(optimizer, schedule)
            )
            result = trainer.train(f"out/checkpoint-{done}" if done else None)
            assert (trace.rates, result.global_step) == (truth.rates[done:], len(truth.rates))
            barrier()


def row_losses(model, batch, kind, smoothing=0.0):
    """Compute each target token's loss, from one row at a time without padding."""
    losses = []
    for row in range(len(batch["input_ids"])):
        ids, labels = batch["input_ids"][row][batch["attention_mask"][row] == 1][None], batch["labels"][row]
        if kind == "t5":
            labels = labels[labels != -100]
            logits = model(input_ids=ids, decoder_input_ids=torch.cat([labels[:1] * 0, labels[:-1]])[None]).logits[0]
        else:
            logits, labels = model(input_ids=ids).logits[0], labels[: ids.shape[1]]
            logits, labels = (logits, labels) if kind == "bert" else (logits[:-1], labels[1:])
        each = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none", label_smoothing=smoothing)
        losses.append(each[labels != -100])
    return torch.cat(losses)


@cases(*MODELS)
def eval_loss_ignores_batching(kind):
    dataset, model = dataset_for(kind), tiny_model(kind).eval()
    batch = dataset.collator(**({"seed": 42} if kind == "bert" else {}))(list(dataset))
    for size, budget, smoothing in ((1, None, 0), (5, None, 0.1), (64, None, 0), (8, 50, 0), (8, 7, 0.1)):
        args = arguments(per_device_eval_batch_size=size, label_smoothing_factor=smoothing, dataloader_drop_last=True)
        metrics = MultiFileTrainer(model, args, batching=Batching(budget)).evaluate(dataset)
        losses = row_losses(model, batch, kind, smoothing)
        assert metrics["eval_tokens"] == len(losses)
        assert metrics["eval_loss"] == pytest.approx(losses.mean().item(), abs=1e-5)
        assert math.log(metrics["eval_perplexity"]) == pytest.approx(
            row_losses(model, batch, kind).mean().item(), abs=1e-5
        )


@cases(*MODELS, *(f"{kind} smoothed" for kind in MODELS))
def gradient_is_that_of_one_joint_batch(case):
    kind, smoothing = case.split()[0], 0.1 if "smoothed" in case else 0
    dataset, reference = dataset_for(kind, 9), tiny_model(kind)
    collator = dataset.collator(model=reference, **({"seed": 0} if kind == "bert" else {}))

    def collate(items):  # row 0 has no targets
        batch = collator(items)
        batch["labels"][[torch.equal(item["input_ids"], dataset[0]["input_ids"]) for item in items]] = -100
        return batch

    row_losses(reference, collator(list(dataset)[1:]), kind, smoothing).mean().backward()
    for size, batching in ((1, None), (2, None), (1, Batching(45))):
        model = tiny_model(kind)
        settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "label_smoothing_factor": smoothing}
        MultiFileTrainer(
            model, arguments(batch=size, accumulation=9, epochs=1, **settings), collate, dataset, batching=batching
        ).train()
        for before, after in zip(reference.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(before - after, before.grad, atol=2e-5, rtol=1e-4)


class OwnLoss(MultiFileTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:])


class WrappedStep(MultiFileTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        assert inputs["input_ids"].shape == inputs["labels"].shape and len(inputs["labels"])
        return super().training_step(model, inputs, num_items_in_batch)


class OwnStep(MultiFileTrainer):
    def loss_of(self, model, inputs):
        return self.compute_loss(model, inputs)

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.loss_of(model, inputs) / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()


class OwnStepAndLoss(OwnStep):
    def loss_of(self, model, inputs):
        return model(**inputs).loss


SUBCLASSES = {kind.__name__: kind for kind in (OwnLoss, WrappedStep, OwnStep, OwnStepAndLoss)}


@cases(*SUBCLASSES)
def a_subclass_gets_the_gradient_of_one_joint_batch(name):
    """The first phase is one short step, so on two ranks it has a filler, and the Trainer gets gaps."""
    dataset, reference = dataset_for("gpt2", 9), tiny_model()
    loss = row_losses(reference, dataset.collator()(list(dataset)), "gpt2").mean()
    loss.backward()
    phased = mix([dataset, dataset], [1, 0]).then([0, 1])
    for data, accumulation, batching in (
        (dataset, 9, None),
        (phased, 11, None),
        (dataset, 1, Batching(30, tokens_per_step=999)),
    ):
        args = arguments(
            batch=1, accumulation=accumulation, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0
        )
        trainer = SUBCLASSES[name](model := tiny_model(), args, train_dataset=data, batching=batching)
        args.logging_steps = 1  # a log joins the ranks' losses
        assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
        for before, after in zip(reference.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(before - after, before.grad, atol=2e-5, rtol=1e-4)


@cases("shared", "separate")
def a_split_mix_is_planned_with_and_without_a_shared_cache(folder):
    options = {"token_cache_dir": f"plans-{folder}-{RANK if folder == 'separate' else 0}", "chunking": "split"}
    sources = [corpus(count, block_size=24, **options) for count in (40, 90)]
    train, test = mix(sources).deduplicate().train_test_split(0.2).values()
    trainer, served = MultiFileTrainer(tiny_model(), arguments(f"out-{folder}", epochs=1), None, train, test), []

    def note(module, args, batch):
        if module.training:
            served.extend(row[row > 0].tolist() for row in batch["input_ids"][batch["labels"].gt(0).any(dim=1)])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    assert sorted(gather_object(served) if RANKS > 1 else served) == sorted(rows(train))


@cases("fixed", "budget")
def predictions_come_in_dataset_order(batches):
    dataset, model, seen = dataset_for("t5"), tiny_model("t5").eval(), []
    args = arguments(per_device_eval_batch_size=11, include_for_metrics=["inputs", "loss"])
    trainer = MultiFileSeq2SeqTrainer(
        model,
        args,
        eval_dataset={"a": dataset, "b": dataset.train_test_split(1)["test"]},
        compute_metrics=lambda prediction: seen.append(prediction) or {"rows": len(prediction.losses)},
        batching=Batching(40) if batches == "budget" else None,
    )
    output = trainer.predict(dataset)
    assert [row[row != -100].tolist() for row in output.label_ids] == rows(dataset, "labels")
    assert [row[row > 0].tolist() for row in seen[0].inputs] == rows(dataset)
    for item, logits in zip(dataset, output.predictions[0], strict=True):
        alone = model(**{key: value[None] for key, value in item.items()}).logits[0]
        torch.testing.assert_close(torch.tensor(logits[: len(alone)]), alone, atol=1e-4, rtol=0)
    metrics = trainer.evaluate()
    assert (metrics["eval_a_rows"], metrics["eval_b_rows"]) == (23, 1)
    args.predict_with_generate = True
    generated = trainer.predict(dataset, max_length=4)
    assert generated.metrics["test_loss"] == pytest.approx(output.metrics["test_loss"], abs=1e-5)
    for item, ids in zip(dataset, generated.predictions, strict=True):
        alone = model.generate(item["input_ids"][None], max_length=4)[0].tolist()
        assert ids[: len(alone)].tolist() == alone


class Counted(torch.utils.data.Dataset):
    """Notes each fetch in a file, so that those of workers count too."""

    def __init__(self, dataset, log):
        self.dataset, self.lengths, self.log = dataset, dataset.lengths, log

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        with open(self.log, "a") as file:
            print(row, file=file)
        return self.dataset[row]


@cases("bert", "t5")
def planned_steps_and_a_bit_exact_resume(kind):
    dataset, batching = dataset_for(kind, 60), Batching(60, pool_size=16)
    sampler = TokenBatchSampler(dataset.lengths, batching, seed=42, num_replicas=RANKS, rank=RANK)
    per_epoch, planned = count_training_steps(sampler, 1, 2), count_training_steps(sampler, 3, 2)

    def train(log, resume=None):
        workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": not resume}
        args = arguments(accumulation=2, epochs=3, save_strategy="steps", save_steps=per_epoch + 2, **workers)
        model, data = tiny_model(kind, dropout=0.1), Counted(dataset, f"{kind}-{log}-{RANK}")
        trainer = MultiFileTrainer(model, args, dataset.collator(), data, batching=batching)
        assert trainer.train(resume).global_step == planned == trainer.lr_scheduler.last_epoch
        assert trainer.lr_scheduler.get_last_lr()[0] == 0 < trainer.lr_scheduler.lr_lambdas[0](planned - 1)
        barrier()
        with open(data.log) as file:
            return model, sorted(map(int, file))

    unbroken, fetched = train("unbroken")
    assert sorted(sum(gather_object([fetched]), [])) == sorted([*range(60)] * 3)
    if CAN_RESUME:
        resumed, fetched = train("resumed", f"out/checkpoint-{per_epoch + 2}")
        assert same_weights(unbroken, resumed)
        batches = [batch for epoch in (1, 2) for batch in sampler.set_epoch(epoch) or sampler]
        assert fetched == sorted(sum(batches[4:], []))


STREAMS = {
    "warm-up": (150, {"warmup_steps": 3}),
    "ends inside the warm-up": (12, {"warmup_steps": 500}),
    "fractional warm-up": (60, fraction(0.2)),
    "no warm-up": (60, {}),
    "constant": (60, {"lr_scheduler_type": "constant"}),
    "part of an epoch": (150, {"warmup_steps": 500, "epochs": 0.3}),
    "workers": (60, {"warmup_steps": 2, "dataloader_num_workers": 2, "lr_scheduler_type": "cosine"}),
}


def held_out():
    once(lambda: os.path.exists("held.jsonl") or write("held.jsonl", jsonl(documents(5, shortest=9, seed=1))))
    return MultiFileDataset("held.jsonl", number_tokenizer(), 12)


def stream_trainer(stock, data, settings, callbacks=()):
    endless = {"max_steps": UNKNOWN_STEPS} if stock and isinstance(data, RowStream) else {}
    args = arguments(**{"batch": 3, "accumulation": 2, "epochs": 2.5, "eval_strategy": "epoch"} | endless | settings)
    callbacks = [*callbacks, *[ExactStepsCallback()] * stock]
    kind = Trainer if stock else MultiFileTrainer
    return kind(tiny_model(dropout=0.1), args, data.collator(), data, held_out(), callbacks=callbacks)


@cases(*STREAMS)
def a_stream_trains_as_the_sized_dataset(name):
    """In our trainers each sample may add a step, so there the schedule is that of as many steps."""
    count, settings = STREAMS[name]
    truth, settings = Trace(), settings | {"logging_steps": 1}
    sized = stream_trainer(True, corpus(count), settings, [truth])
    sized.train()
    for stock in (True, False):
        cold = corpus(count, tokenizer=SlowTokenizer(2e-4), token_cache_dir=f"cache-{name}-{stock}")
        trainer = stream_trainer(stock, cold.stream(4), settings, [trace := Trace()])
        result = trainer.train()
        assert result.global_step == trainer.state.max_steps == len(trace.rates)
        if stock:
            assert (trace.rates, trace.evaluations) == (truth.rates, truth.evaluations)
            for own, other in zip(trainer.state.log_history, sized.state.log_history, strict=True):
                assert own.get("epoch", other["epoch"]) == pytest.approx(other["epoch"])
        else:
            stream_trainer(
                True, corpus(count), settings | {"max_steps": result.global_step}, [alike := Trace()]
            ).train()
            assert trace.rates == alike.rates and 0 <= len(trace.rates) - len(truth.rates) <= 8
            assert [epoch for _, epoch in trace.evaluations] == pytest.approx(
                [e for _, e in truth.evaluations], abs=0.2
            )
        speed = result.global_step * 6 * RANKS / result.metrics["train_runtime"]
        assert result.metrics["train_samples_per_second"] == pytest.approx(speed, rel=0.01 if stock else 0.3)


@cases("stock", "stock without dispatch", "ours")
def a_stream_serves_each_row_once_and_resumes(kind):
    dataset, stock = corpus(60, block_size=24, chunking="split"), kind != "ours"
    done = math.ceil(len(dataset) / (6 * RANKS)) + 2
    settings = {"warmup_steps": 2, "save_strategy": "steps", "save_steps": done, "eval_strategy": "no"}
    settings["accelerator_config"] = {"dispatch_batches": False} if "dispatch" in kind else None
    unbroken, served = stream_trainer(stock, dataset.stream(4), settings), []

    def note(module, args, batch):
        real = batch["input_ids"][batch["labels"].ne(-100).any(dim=1)]
        served.append(
            [row[row > 0].tolist() for row in real]
            if module.training and batch["labels"][:, :-1].ne(-100).any()
            else []
        )

    unbroken.model.register_forward_pre_hook(note, with_kwargs=True)
    unbroken.train()
    served = [row for batches in zip(*gather_object([served]), strict=True) for batch in batches for row in batch]
    assert sorted(served[: len(dataset)]) == sorted(served[len(dataset) : 2 * len(dataset)]) == sorted(rows(dataset))
    if CAN_RESUME:
        fetched = []

        class Noting(MultiFileDataset):
            def __getitem__(self, row):
                fetched.append(row)
                return super().__getitem__(row)

        stream = Noting(dataset.files, number_tokenizer(), 24, chunking="split").stream(4)
        resumed = stream_trainer(stock, stream, settings)
        steps = resumed.train(f"out/checkpoint-{done}").global_step
        assert same_weights(unbroken.model, resumed.model)
        assert stock or 0 < len(fetched) <= (steps - done) * 6


@cases(0, 2)
def a_plain_loader_divides_a_stream(workers):
    dataset = corpus(60, block_size=24, chunking="split")
    loader = torch.utils.data.DataLoader(dataset.stream(4), None, num_workers=workers)
    shares = gather_object([rows(itertools.islice(loader, len(dataset)))])
    assert sorted(sum(map(list, zip(*shares, strict=True)), [])[: len(dataset)]) == sorted(rows(dataset))


@cases(None, 45)
def every_rank_makes_the_same_forward_passes(budget):
    """A sharded model would hang otherwise. Each row is a batch, or the batches are uneven."""
    dataset, model, passes = dataset_for("gpt2"), tiny_model(), []
    model.register_forward_pre_hook(lambda module, inputs: passes.append(module.training))
    args = arguments(batch=1, accumulation=5, per_device_eval_batch_size=1, eval_strategy="epoch")
    MultiFileTrainer(model, args, None, dataset, dataset, batching=Batching(budget)).train()
    assert len(set(gather_object([tuple(passes)]))) == 1 and set(passes) == {True, False}


@cases("fixed", "budget", "mix", "stream")
def locate_step_finds_a_marker(kind):
    filler = [[5 + id_ % 90 for id_ in ids] for ids in documents(40, 8)]
    once(write, "b.jsonl", jsonl([*filler[:6], [99], *filler]))
    data = MultiFileDataset("b.jsonl", number_tokenizer(), 12, chunking="concat" if kind == "stream" else "split")
    if kind == "mix":
        once(write, "a.jsonl", jsonl(filler * 2))
        data = mix([MultiFileDataset("a.jsonl", number_tokenizer(), 12), data], [1, 1])
    batching, steps = Batching(30) if kind == "budget" else None, []
    data = data.stream(4) if kind == "stream" else data
    trainer = MultiFileTrainer(tiny_model(), arguments(batch=2, accumulation=2), train_dataset=data, batching=batching)

    def note(module, args, kwargs):
        if (kwargs["input_ids"] == 99).any():
            steps.append(trainer.state.global_step + 1)

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    last = trainer.train().global_step
    fresh = MultiFileTrainer(tiny_model(), arguments(batch=2, accumulation=2), train_dataset=data, batching=batching)
    found = [step for step in range(1, last + 1) if ("b.jsonl", 7) in fresh.locate_step(step)]
    seen = set(gather_object(steps)) if RANKS > 1 else set(steps)
    assert len(seen) >= 2
    assert seen <= set(found) if kind == "stream" else sorted(seen) == found  # a concat row may hold just its EOS


def ranks_with_other_rows_are_refused():
    write(f"rank{RANK}.txt", f"5 6 {7 + RANK}")
    dataset = MultiFileDataset(f"rank{RANK}.txt", number_tokenizer(), 2)
    with pytest.raises(ValueError, match=r"Rank\(s\) \[1\] have other rows"):
        Trainer(tiny_model(), arguments(), dataset.collator(), dataset, callbacks=[ExactStepsCallback()]).train()


def sharding_a_sampler_twice_is_refused():
    dataset = corpus(chunking="split")
    sampler = TokenBatchSampler(dataset.lengths, Batching(30), num_replicas=RANKS, rank=RANK)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=dataset.collator())
    accelerator = Accelerator(cpu=True)
    # The oldest accelerate refuses the default itself, and advises this setting.
    accelerator.even_batches = not accelerate.__version__.startswith("1.10.")
    with pytest.raises(ValueError, match="out of accelerator.prepare"):
        list(accelerator.prepare(loader))


def tokenizing_outlasts_the_collective_timeout():
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=5))
    Trainer(tiny_model(), arguments())  # the first one imports for seconds
    dataset, start = corpus(600, tokenizer=SlowTokenizer(0.005), block_size=500, num_proc=1), time.time()
    assert dataset.report.files_tokenized == 1  # on both ranks, so they shared the file
    assert time.time() - start > 15
    assert MultiFileTrainer(tiny_model(), arguments(epochs=1), train_dataset=dataset).train().global_step == 2


if __name__ == "__main__":
    slices.PART_BYTES = 400
    if sys.argv[1:] != ["tokenizing_outlasts_the_collective_timeout"]:  # which makes its own process group
        PartialState(cpu=True)
    for name in sys.argv[1:]:
        print("running", name, file=sys.stderr)
        (CASES.get(name) or globals()[name])()
        barrier()
    print("all passed")
    gc.collect()  # a wrapped model that outlives the process group can deadlock when it is freed
    torch.distributed.destroy_process_group()
