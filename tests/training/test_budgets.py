"""Tests a token budget in the trainers: padding, long rows, too little memory, and others' datasets and loops."""

import datasets
import pytest
import torch
import transformers
from hardware import run_out_of_memory
from helpers import arguments, jsonl, rows, tiny_model, write
from scenarios import corpus, dataset_for

from hf_multifile import Batching, MultiFileDataset, MultiFileTrainer, TokenBatchSampler, mix, to_hf_dataset


def sizes_seen(trainer):
    """Return a list that collects the padded size of each batch's ids and labels."""
    sizes = []

    def note(module, args, kwargs):
        sizes.extend(kwargs[key].numel() for key in ("input_ids", "labels"))

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return sizes


@pytest.mark.parametrize("tokens_per_step", [None, 400])
@pytest.mark.parametrize("kind", ["multiple", "full", "stock multiple", "stock full"])
@pytest.mark.mostly_slow
def test_the_collators_padding_counts(kind, tokens_per_step, tok):
    dataset = corpus(40, block_size=30, chunking="split")
    collator = {
        "multiple": dataset.collator(pad_to_multiple_of=8),
        "full": dataset.collator(pad_to_max_length=True),
        "stock multiple": transformers.DataCollatorForSeq2Seq(tok, pad_to_multiple_of=8),
        "stock full": transformers.DataCollatorForSeq2Seq(tok, padding="max_length", max_length=30),
    }[kind]
    batching = Batching(128, tokens_per_step=tokens_per_step)
    trainer = MultiFileTrainer(tiny_model(), arguments(), collator, dataset, dataset, batching=batching)
    sizes = sizes_seen(trainer)
    trainer.train(), trainer.evaluate()
    assert 96 <= max(sizes) <= 128


def test_a_row_over_the_budget_is_named_by_file_and_line(tok):
    dataset = MultiFileDataset(write("a.jsonl", jsonl([[5], [6] * 21])), tok, 30, chunking="split")
    for data in dataset, mix([dataset], [1]), dataset.select([1]):
        with pytest.raises(ValueError, match=r"\(a.jsonl, line 2\) alone costs 22, over max_tokens=16"):
            MultiFileTrainer(tiny_model(), arguments(), train_dataset=data, batching=Batching(16)).train()
    with pytest.raises(ValueError, match="line 2.*costs 24 with the collator's padding, over max_tokens=22"):
        collator = dataset.collator(pad_to_multiple_of=8)
        MultiFileTrainer(tiny_model(), arguments(), collator, dataset, batching=Batching(22)).train()


@pytest.mark.parametrize("budget, cost", [(400, lambda n: n**2), (16, "padded"), (16, "sum")])
def test_evaluation_gives_a_row_over_the_budget_a_batch_of_its_own(budget, cost, tok):
    dataset = MultiFileDataset(write("a.jsonl", jsonl([[5], [6] * 21, [7]])), tok, 30, chunking="split")
    trainer = MultiFileTrainer(tiny_model(), arguments(), batching=Batching(budget, batch_cost=cost))
    sizes = sizes_seen(trainer)
    assert (trainer.evaluate(dataset)["eval_tokens"], sizes) == (23, [22, 22, 4, 4])


@pytest.mark.parametrize("batch, accumulation", [pytest.param(1, 1, marks=pytest.mark.slow), (8, 3)])
def test_auto_find_batch_size_lowers_the_budget(batch, accumulation, caplog):
    def train(memory, resume=None):
        dataset, model = corpus(120, chunking="split"), tiny_model()
        run_out_of_memory(model, memory)
        saving = {"save_strategy": "steps", "save_steps": 1}
        args = arguments(batch=batch, accumulation=accumulation, optim="sgd", auto_find_batch_size=True, **saving)
        trainer = MultiFileTrainer(model, args, None, dataset, dataset, batching=Batching(256))
        steps = trainer.train(resume).global_step
        assert args.auto_find_batch_size
        return steps, trainer.evaluate()["eval_loss"], model.state_dict()

    expected = train(256)
    assert "Lowered" not in caplog.text
    torch.testing.assert_close(train(200), expected)
    assert "Lowered max_tokens" in caplog.text
    torch.testing.assert_close(train(200, "out/checkpoint-1"), expected)


def test_a_dataset_of_datasets_is_batched_by_its_longer_side():
    def batches(data):
        trainer = MultiFileTrainer(tiny_model("t5"), arguments(), pairs.collator(), data, batching=Batching(40))
        return [batch["labels"].tolist() for batch in trainer.get_train_dataloader()]

    pairs, picked = dataset_for("t5"), range(20, 2, -1)
    assert batches(to_hf_dataset(pairs, cache_dir="arrow").select(picked)) == batches(pairs.select(picked))
    with pytest.raises(ValueError, match="a datasets.Dataset with input_ids"):
        batches(datasets.Dataset.from_dict({"text": rows(pairs)}))


def test_lightning_reshuffles_the_sampler():
    lightning = pytest.importorskip("pytorch_lightning")
    dataset, epochs = corpus(60, chunking="split"), [[], []]

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            epochs[self.current_epoch].append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])

    sampler = TokenBatchSampler(dataset.lengths, Batching(40))
    loader = torch.utils.data.DataLoader(range(len(dataset)), batch_sampler=sampler, collate_fn=list)
    lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(Module(), loader)
    assert epochs[0] != epochs[1] == list(sampler)
