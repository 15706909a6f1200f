"""Models and modes that do not fit the rows."""

import pytest
import torch
import transformers
from accelerate import DistributedType
from helpers import MASK, Trace, arguments, tiny_model
from scenarios import corpus, dataset_for
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Trainer

from hf_multifile import UNKNOWN_STEPS, ExactStepsCallback, MultiFileDataset, MultiFileTrainer


def roberta(auto, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return auto.from_config(transformers.RobertaConfig(vocab_size=100, **sizes, **settings))


MISFITS = {
    "masked model, causal rows": (lambda: roberta(AutoModelForMaskedLM), "gpt2", "masked model.*mlm=True"),
    "encoder as a causal model": (lambda: roberta(AutoModelForCausalLM), "gpt2", "is_decoder=False.*mlm=True"),
    "causal model, masked rows": (tiny_model, "bert", "causal model.*mlm=True.*mlm=False"),
    "causal model, pairs": (tiny_model, "t5", "causal model.*--pairs"),
    "masked model, pairs": (lambda: tiny_model("bert"), "t5", "masked model.*--pairs"),
    "encoder-decoder, causal rows": (lambda: tiny_model("t5"), "gpt2", "encoder-decoder.*--pairs"),
    "masked model, stream": (lambda: tiny_model("bert"), None, "masked model.*mlm=True"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_model_that_does_not_fit_is_refused_before_the_first_step(name):
    make, kind, message = MISFITS[name]
    data, trace = dataset_for(kind) if kind else corpus().stream(), Trace()
    padded = data.collator(pad_to_max_length=True)
    for trainer, collator in (Trainer, padded), (MultiFileTrainer, padded), (MultiFileTrainer, None):
        with pytest.raises(ValueError, match=message):
            trainer(make(), arguments(max_steps=1), collator, data, callbacks=[ExactStepsCallback(), trace]).train()
    assert trace.rates == []
    if kind:
        with pytest.raises(ValueError, match=message):
            MultiFileTrainer(make(), arguments()).evaluate(data)


def test_labels_of_the_users_own_may_fit_any_model(tok):
    class Masking(MultiFileDataset):
        def __getitem__(self, row):
            item = super().__getitem__(row)
            return item | {"input_ids": torch.full_like(item["input_ids"], MASK)}

    dataset = corpus()
    for model, collator, data in (
        (tiny_model("bert"), transformers.DataCollatorForLanguageModeling(tok), dataset),
        (tiny_model("bert"), None, Masking(dataset.files, tok, 12)),
        (roberta(AutoModelForCausalLM, is_decoder=True), None, dataset),
    ):
        assert MultiFileTrainer(model, arguments(max_steps=1), collator, data).train().training_loss > 0


def test_packed_rows_are_flattened_for_flash_attention():
    """The attention is a stand-in with flash attention's rule: it sees documents only in a batch of one row."""

    def flash(module, query, key, value, attention_mask, position_ids, **kwargs):
        document = (position_ids[0] == 0).cumsum(0) * (len(query) == 1)
        mask = (document[:, None] == document).tril()
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None

    dataset, model, batches = corpus(chunking="pack", block_size=23), tiny_model("llama"), []
    expected = MultiFileTrainer(model, arguments()).evaluate(dataset)["eval_loss"]
    transformers.AttentionInterface.register("like_flash", flash)
    model.config._attn_implementation = "like_flash"
    model.register_forward_pre_hook(lambda _, args, kwargs: batches.append(kwargs["input_ids"]), with_kwargs=True)
    trainer = MultiFileTrainer(model, arguments(epochs=1), train_dataset=dataset)
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(expected, abs=1e-5)
    trainer.train()
    assert all(len(ids) == 1 and ids.all() for ids in batches) and max(ids.numel() for ids in batches) > 23
    assert len(dataset.collator(model=model)(list(dataset))["input_ids"]) == 1


def test_the_isolation_check_waits_for_sharded_weights():
    """As under ZeRO-3, a weight is empty until the model has been prepared. tests/gpu has the real one."""
    dataset, model = corpus(chunking="pack"), tiny_model("llama")
    trainer, weight = MultiFileTrainer(model, arguments()), model.lm_head.weight
    whole, weight.data = weight.data, torch.empty(0)
    assert dataset.collator(model=model) and len(loader := trainer.get_eval_dataloader(dataset))
    weight.data = whole
    assert trainer.evaluation_loop(loader, "").metrics["eval_loss"] > 0
    with pytest.raises(ValueError, match="lets packed documents"):
        MultiFileTrainer(tiny_model("bloom"), arguments(remove_unused_columns=False)).evaluate(dataset)


def test_a_stream_refuses_a_schedule_that_spans_its_placeholder():
    stream, model = corpus().stream(), tiny_model()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizers = optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UNKNOWN_STEPS)
    with pytest.raises(ValueError, match="CosineAnnealingLR was built for 1,000,000,000 steps.*set max_steps"):
        MultiFileTrainer(model, arguments(), train_dataset=stream, optimizers=optimizers).train()


def test_xla_is_refused(monkeypatch):
    monkeypatch.setattr("accelerate.Accelerator.distributed_type", DistributedType.XLA)
    with pytest.raises(ValueError, match="XLA devices"):
        MultiFileTrainer(tiny_model(), arguments())
