"""A metric is that of all the evaluation data, and data that would make it meaningless is refused at once."""

import accelerate
import datasets
import pytest
import torch
import transformers
from chats import byte_tokenizer, save, turns
from helpers import EOS, arguments, documents, jsonl, number_tokenizer, text, tiny_model, write, write_pairs

from hf_multifile import (
    BadRecordError,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileSeq2SeqTrainer,
    MultiFileTrainer,
    MultiFileTrainerMixin,
    mix,
    to_hf_dataset,
)


def head(task, kind="bert"):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(tiny_model(kind).config)


@pytest.mark.parametrize("task", ["QuestionAnswering", "SequenceClassification"])
def test_a_model_that_is_no_language_model_gets_the_stock_loss_and_no_perplexity(task):
    targets = {"start_positions": [1, 2] * 5, "end_positions": [3] * 10} if "Q" in task else {"labels": [0, 1] * 5}
    data = datasets.Dataset.from_dict({"input_ids": documents(10, 6, shortest=6), **targets})
    args = arguments(
        per_device_eval_batch_size=4, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True
    )
    ours, stock = (kind(head(task), args, None, data, data) for kind in (MultiFileTrainer, transformers.Trainer))
    metrics = ours.evaluate()
    assert metrics["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"]) and "eval_perplexity" not in metrics
    ours.train()
    assert ours.state.best_model_checkpoint


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_trls_preference_trainers_get_their_own_loss(name, tok):
    trl = pytest.importorskip("trl")
    texts = [[text(ids) + " " for ids in documents(6, 5, seed=seed)] for seed in range(3)]
    data = datasets.Dataset.from_dict(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)))
    stock, losses = getattr(trl, f"{name}Trainer"), []
    for kind in stock, type("Exact", (MultiFileTrainerMixin, stock), {}):
        args = getattr(trl, f"{name}Config")(
            "out", bf16=False, use_cpu=True, report_to=[], per_device_eval_batch_size=4
        )
        if name == "DPO":
            models = {"model": tiny_model("llama"), "ref_model": tiny_model("gpt2")}
        else:
            (config := tiny_model("llama").config).num_labels = 1
            models = {"model": transformers.LlamaForSequenceClassification(config)}
        metrics = kind(**models, args=args, train_dataset=data, eval_dataset=data, processing_class=tok).evaluate()
        losses.append(metrics["eval_loss"])
    assert losses[1] == pytest.approx(losses[0]) and "eval_perplexity" not in metrics


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("mlm, collator", [(False, None), (True, None), (False, transformers.default_data_collator)])
def test_a_classifier_on_our_rows_is_an_error(task, mlm, collator, tok):
    data = MultiFileDataset(write("a.jsonl", jsonl(documents(20))), tok, 8, mlm=mlm)
    for method in "train", "evaluate":
        with pytest.raises(ValueError, match="is a classifier, but these rows have no class labels"):
            getattr(MultiFileTrainer(head(task), arguments(), collator, data, data), method)()


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: mix([rows])])
@pytest.mark.parametrize("size", [16, 64])
def test_evaluation_scores_the_last_partial_row(wrap, size, tok):
    (ids,), model = documents(1, 40, shortest=40), tiny_model().eval()
    data = wrap(MultiFileDataset(write("a.txt", text(ids)), tok, size))
    rows = torch.tensor([*ids, EOS]).split(size)
    total = sum(model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows)
    metrics = MultiFileTrainer(model, arguments(), eval_dataset=data).evaluate()
    assert metrics["eval_tokens"] == 41 - len(rows)
    assert metrics["eval_loss"] == pytest.approx(total / metrics["eval_tokens"])


def chat_model(tokenizer):
    model = tiny_model("llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model


def test_evaluation_data_that_is_too_long_is_refused_before_the_first_step():
    tokenizer = byte_tokenizer()
    train = MultiFileChatDataset(save([turns("a", "b")]), tokenizer, 40)
    test = MultiFileChatDataset(save([turns("a", "b"), turns("a", "b" * 99)], "test.jsonl"), tokenizer, 40)
    trainer = MultiFileTrainer(chat_model(tokenizer), arguments(eval_strategy="epoch"), None, train, {"test": test})
    with pytest.raises(BadRecordError, match="test.jsonl, line 2: the conversation has 121 tokens"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_with_too_long_evaluation_truncates_and_drops_nothing(too_long):
    tokenizer = byte_tokenizer()
    save([turns("a", "bb"), turns("a", "b" * 99), turns("a" * 99, "b")])
    test = MultiFileChatDataset("chat.jsonl", tokenizer, 40, too_long=too_long)
    output = MultiFileTrainer(chat_model(tokenizer), arguments()).predict(test)
    assert (output.label_ids != -100).sum(axis=1).tolist() == [3, 20, 0] and output.metrics["test_tokens"] == 23


def generating(tokenizer, collator):
    args = arguments(predict_with_generate=True, generation_max_length=3)
    return MultiFileSeq2SeqTrainer(chat_model(tokenizer), args, collator)


@pytest.mark.parametrize("wrap", [torch.utils.data.ConcatDataset, None, to_hf_dataset])
def test_no_wrapper_lets_the_true_answer_into_a_prediction(wrap):
    def wrapped(rows):
        if wrap is to_hf_dataset:
            return to_hf_dataset(rows, cache_dir="arrow")
        return wrap([rows]) if wrap else torch.utils.data.Subset(rows, range(len(rows)))

    tokenizer = byte_tokenizer()
    data = MultiFileChatDataset(save([turns("a", "secret"), turns("bbb", "hidden")]), tokenizer, 99)
    trainer = generating(tokenizer, data.collator())
    expected, found = trainer.predict(data), trainer.predict(wrapped(data))
    assert found.predictions.tolist() == expected.predictions.tolist() and found.predictions.shape == (2, 3)
    assert tokenizer.batch_decode(found.label_ids) == ["secret<|im_end|>", "hidden<|im_end|>"]
    for options, cause in ({"train_on": "all"}, "score every token"), ({"chunking": "pack"}, "one conversation in"):
        other = MultiFileChatDataset("chat.jsonl", tokenizer, 99, **options)
        with pytest.raises(ValueError, match=cause):
            generating(tokenizer, other.collator()).predict(wrapped(other))


@pytest.mark.parametrize("way", ["text", "stream", "targets", "evaluation"])
@pytest.mark.parametrize("unknown", [0, 5, 60])
@pytest.mark.mostly_slow
def test_text_that_is_mostly_the_unknown_token_is_refused(way, unknown, tok, caplog):
    lines = ["5 " * 10] * 4 + [" ".join(["한국어"] * unknown + ["5"] * (60 - unknown))]
    clean = MultiFileDataset(write("clean.txt", "6 " * 50), tok, 8)
    data = MultiFileDataset(write("a.txt", "\n".join(lines)), tok, 8, sample_by="line")
    if way == "targets":
        data = MultiFilePairDataset(write("in.txt", "5\n" * 5), tok, 64, target_files="a.txt")
    datasets = {"stream": [data.stream(99)], "evaluation": [clean, data]} if way != "targets" else {}
    trainer = MultiFileTrainer(
        tiny_model("t5" if way == "targets" else "gpt2"), arguments(), None, *datasets.get(way, [data])
    )
    message = f"{unknown}.0% of the .*tokens are <unk>, as in .*txt, line 5"
    if unknown > 50:
        with pytest.raises(ValueError, match=message):
            trainer.train()
    else:
        trainer.train()
        assert caplog.text.count("are <unk>") == (unknown > 1) == (f"{unknown}.0% of the" in caplog.text)


@pytest.mark.parametrize("delimiter", ";,")
def test_training_pairs_with_another_separator_are_an_error_that_names_delimiter(delimiter):
    write_pairs("tabs.tsv", 4)
    tabs = MultiFilePairDataset("tabs.tsv", number_tokenizer(), 20)
    other = MultiFilePairDataset(write("a.txt", f"5 {delimiter} 6\n"), number_tokenizer(), 20)
    for train, evaluation in (other, None), (mix([tabs, other]), None), (tabs, other):
        with pytest.raises(BadRecordError, match="a.txt, line 1: it has an input, but no target.*delimiter="):
            MultiFileSeq2SeqTrainer(tiny_model("t5"), arguments(), None, train, evaluation).train()


def test_packed_rows_are_evaluated_by_a_model_whose_first_weight_is_offloaded(tok):
    data = MultiFileDataset(write("a.jsonl", jsonl(documents(9))), tok, 24, chunking="pack")
    expected = MultiFileTrainer(tiny_model("llama"), arguments()).evaluate(data)["eval_loss"]
    places = dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    model = accelerate.dispatch_model(tiny_model("llama"), {"model.embed_tokens": "disk", **places}, offload_dir="disk")
    assert next(model.parameters()).is_meta
    assert MultiFileTrainer(model, arguments()).evaluate(data)["eval_loss"] == pytest.approx(expected)
