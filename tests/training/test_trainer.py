import datasets
import numpy as np
import peft
import pytest
import torch
from helpers import T5, arguments, real_tokenizer, rows, tiny_model, wrapping_tokenizer, write, write_pairs
from scenarios import corpus, dataset_for, row_losses
from transformers import AutoModelForSeq2SeqLM, Trainer

from hf_multifile import (
    Batching,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileSeq2SeqTrainer,
    MultiFileTrainer,
    MultiFileTrainerMixin,
)


@pytest.mark.slow
def test_t5_translates_the_same_in_input_order_however_batched():
    sources = [
        "The house is small.",
        "Yes.",
        "Two dogs are playing with a red ball in the park.",
        "Good morning!",
        "I read.",
    ]
    tokenizer, model = real_tokenizer(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    dataset = MultiFilePairDataset(
        write("a.en", "\n".join(sources)), tokenizer, 64, source_prefix="translate English to German: "
    )
    results = []
    for batching in (None, Batching(45)):
        args = arguments(
            per_device_eval_batch_size=1, predict_with_generate=True, generation_num_beams=2, generation_max_length=30
        )
        ids = MultiFileSeq2SeqTrainer(model, args, batching=batching).predict(dataset).predictions
        results.append(tokenizer.batch_decode(np.maximum(ids, 0), skip_special_tokens=True))
    assert results[0] == results[1]
    assert results[0][0] == "Das Haus ist klein." and "Hunde" in results[0][2]


def test_evaluation_drops_no_pair_for_its_length():
    write_pairs("a.tsv", 30)
    dataset = MultiFilePairDataset("a.tsv", wrapping_tokenizer(), 10, too_long="drop")
    output = MultiFileSeq2SeqTrainer(tiny_model("t5"), arguments(), batching=Batching(8)).predict(dataset)
    assert len(dataset) < len(output.label_ids) == 30


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_peft(kind):
    task, dataset = "CAUSAL_LM" if kind == "gpt2" else "SEQ_2_SEQ_LM", dataset_for(kind)
    model = peft.get_peft_model(tiny_model(kind), peft.LoraConfig(task_type=task, r=2))
    args = arguments(label_smoothing_factor=0.1)
    trainer = MultiFileTrainer(model, args, train_dataset=dataset, eval_dataset=dataset, batching=Batching(60))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    expected = row_losses(model.eval(), dataset.collator()(list(dataset)), kind, 0.1).mean().item()
    assert before > trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_the_mixin_with_a_loss_function_and_a_foreign_dataset():
    class Own(MultiFileTrainerMixin, Trainer):
        pass

    def loss(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    ours = dataset_for("gpt2")
    foreign = datasets.Dataset.from_dict({"input_ids": rows(ours), "labels": rows(ours), "note": ["x"] * len(ours)})
    args = arguments(batch=2, accumulation=3, optim="sgd")
    first = MultiFileTrainer(tiny_model(), args, train_dataset=ours)
    second = Own(tiny_model(), args, ours.collator(), foreign, compute_loss_func=loss)
    assert first.train().training_loss == pytest.approx(second.train().training_loss, abs=1e-5)
    assert first.evaluate(ours)["eval_loss"] == pytest.approx(second.evaluate(foreign)["eval_loss"], abs=1e-5)


def test_a_step_without_any_target_gives_no_nan():
    dataset, model = corpus(block_size=1), tiny_model()
    args = arguments(batch=99, epochs=1, label_smoothing_factor=0.1, logging_nan_inf_filter=False)
    collator = dataset.collator(pad_to_multiple_of=2)
    for collate in (collator, None):
        assert MultiFileTrainer(model, args, collate, dataset).train().training_loss == 0
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_the_steps_of_an_epoch_locate_every_line_once(tok):
    dataset = MultiFileDataset(write("a.txt", "5 6\n" * 21), tok, 8, chunking="split")
    trainer = MultiFileTrainer(tiny_model(), arguments(batch=2, accumulation=3), train_dataset=dataset)
    assert sorted(place.line for step in range(1, 5) for place in trainer.locate_step(step)) == list(range(1, 22))


def test_label_smoothing_without_decoder_inputs_is_refused():
    dataset = dataset_for("t5")
    with pytest.raises(ValueError, match="decoder_input_ids"):
        MultiFileTrainer(tiny_model("t5"), arguments(label_smoothing_factor=0.1), dataset.collator(), dataset).train()


def test_the_loaders_collate_function_still_takes_items():
    dataset = corpus(chunking="split")
    loader = MultiFileTrainer(tiny_model(), arguments(), train_dataset=dataset).get_train_dataloader()
    torch.testing.assert_close(
        loader.collate_fn([dataset[0], dataset[1]]), dataset.collator()([dataset[0], dataset[1]])
    )
