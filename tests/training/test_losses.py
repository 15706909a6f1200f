"""Compares the losses by source and by line with a plain loop's. As a script, it runs the checks for several ranks."""

import gc
import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import gather_object
from chats import byte_tokenizer, save, turns
from helpers import (
    BERT,
    EOS,
    GPT2,
    MISTRAL,
    arguments,
    documents,
    jsonl,
    number_tokenizer,
    real_tokenizer,
    same_weights,
    tiny_model,
    write,
)
from launch import forked
from scenarios import RANKS, corpus, dataset_for, once, row_losses
from torch.nn.functional import cross_entropy

from hf_multifile import (
    Batching,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFileSeq2SeqTrainer,
    MultiFileTrainer,
    mix,
)

# Each document repeats one id, so that every token tells its file and line: a.jsonl has 11 to 29, and b.jsonl 51 to 69.
FIRST_IDS = {"a": 10, "b": 50}
LAYOUTS = {"concat": {}, "overlap": {"overlap": 3}, "pack": {"chunking": "pack"}, "flattened": {"chunking": "pack"}}


def two_sources(layout="concat", **options):
    sources = {}
    for name, first in FIRST_IDS.items():
        lengths = map(len, documents(19, 14, seed=first))
        once(write, f"{name}.jsonl", jsonl([[first + line] * length for line, length in enumerate(lengths, 1)]))
        sources[name] = MultiFileDataset(f"{name}.jsonl", number_tokenizer(), 12, **LAYOUTS[layout])
    return mix(sources, **options)


def collator_of(dataset, layout):
    return dataset.collator(flatten=True, pad_to_multiple_of=5) if layout == "flattened" else None


@torch.no_grad()
def losses_of(model, item):
    """Return each position's loss or None, from a pass over each packed document alone."""
    starts = (item["position_ids"] == 0).nonzero().flatten()[1:] if "position_ids" in item else []
    found = []
    for ids, labels in zip(item["input_ids"].tensor_split(starts), item["labels"].tensor_split(starts), strict=True):
        losses = cross_entropy(model(ids[None]).logits[0, :-1].double(), labels[1:], reduction="none").tolist()
        found += [None, *(None if label == -100 else loss for label, loss in zip(labels[1:], losses, strict=True))]
    return found


def plain_lines(model, dataset, rows):
    """Return (row, source, file, line, tokens, loss) for each document. One that has only its EOS there is located."""
    lines = []
    for row in rows:
        ids, losses = dataset[row]["input_ids"].tolist(), losses_of(model, dataset[row])
        is_first = [before == EOS for before in [EOS, *ids[:-1]]]
        if "position_ids" in dataset[row]:
            is_first = (dataset[row]["position_ids"] == 0).tolist()
        bounds = [*np.flatnonzero(is_first), len(ids)]
        for (start, stop), located in zip(itertools.pairwise(bounds), dataset.locate(row), strict=True):
            name = "ab"[ids[start] > 50]
            file, line = located if ids[start] == EOS else (f"{name}.jsonl", ids[start] - FIRST_IDS[name])
            own = [loss for loss in losses[start:stop] if loss is not None]
            lines.append((row, file[0], file, line, len(own), np.mean(own) if own else None))
    return lines


def by_source(lines):
    sums = defaultdict(lambda: np.zeros(2))
    for _, source, _, _, tokens, loss in lines:
        sums[source] += (loss or 0) * tokens, tokens
    return {source: loss / tokens for source, (loss, tokens) in sums.items()}


def assert_lines(table, expected):
    found = list(zip(*table.drop_columns(["text"]).to_pydict().values(), strict=True))
    assert table.column_names == ["row", "source", "file", "line", "tokens", "loss", "text"]
    assert [line[:-1] for line in found] == [line[:-1] for line in expected]
    assert [line[-1] for line in found] == pytest.approx([line[-1] for line in expected], abs=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluation_gives_a_plain_loops_losses(layout):
    dataset, model = two_sources(layout), tiny_model("llama", attention="sdpa").eval()
    expected = plain_lines(model, dataset, range(len(dataset)))
    whole = mix(
        {
            name: MultiFileDataset(f"{name}.jsonl", number_tokenizer(), 12, drop_remainder=False, **LAYOUTS[layout])
            for name in "ab"
        }
    )
    every_line = plain_lines(model, whole, range(len(whole)))  # evaluation keeps the last partial rows
    for size, budget in ((1, None), (7, None), (8, 40)):
        args = arguments(per_device_eval_batch_size=size, label_smoothing_factor=0.1 * (size == 7))
        trainer = MultiFileTrainer(model, args, collator_of(dataset, layout), None, dataset, batching=Batching(budget))
        assert_lines(trainer.loss_by_line(), expected)
        metrics = trainer.evaluate()
        assert {name: metrics[f"eval_{name}_loss"] for name in "ab"} == pytest.approx(by_source(every_line), abs=1e-5)
        assert "eval_bits_per_byte" not in metrics


@pytest.mark.parametrize("layout", ["concat", pytest.param("pack", marks=pytest.mark.slow), "flattened"])
def test_each_log_has_a_plain_loops_loss_for_each_source(layout):
    """The rate is 0, so that the model that scores the steps afterwards is the one that saw them."""
    dataset, model = two_sources(layout), tiny_model("llama", attention="sdpa")
    for batch, accumulation, batching in (1, 1, None), (2, 3, None), (2, 1, Batching(30, tokens_per_step=70)):
        args = arguments(batch=batch, accumulation=accumulation, epochs=1, learning_rate=0.0, logging_steps=2)
        collator = collator_of(dataset, layout)
        trainer = MultiFileTrainer(model, args, collator, dataset, batching=batching, loss_by_source=True)
        trainer.train()
        logs = [log for log in trainer.state.log_history if "loss" in log]
        for log in logs[:3]:
            lines = []
            for step in log["step"] - 1, log["step"]:
                table = trainer.loss_by_line(step=step)
                lines += (expected := plain_lines(model, dataset, dict.fromkeys(table["row"].to_pylist())))
                assert_lines(table, expected)
                assert [line[2:4] for line in expected] == trainer.locate_step(step)
            found = {key.removeprefix("loss_"): value for key, value in log.items() if key.startswith("loss_")}
            assert found == pytest.approx(by_source(lines), abs=1e-5)
        assert logs and gather_object([logs[0]])[0] == logs[0]


def test_loss_by_source_changes_no_weight():
    dataset, models = two_sources(), [tiny_model(dropout=0.1), tiny_model(dropout=0.1)]
    for model, wanted in zip(models, (False, True), strict=True):
        args = arguments(accumulation=2, logging_steps=1, dataloader_num_workers=int(wanted))
        MultiFileTrainer(model, args, train_dataset=dataset, loss_by_source=wanted).train()
    assert same_weights(*models)


@pytest.mark.parametrize("layout", ["concat", "flattened"])
def test_a_batch_that_runs_again_for_want_of_memory_counts_once(layout):
    dataset, model, sizes = two_sources(layout), tiny_model("llama", attention="sdpa"), []
    expected = by_source(plain_lines(model, dataset, range(len(dataset))))

    def run_out(module, args, kwargs):
        sizes.append(kwargs["input_ids"].numel())
        if module.training and len(sizes) > 4 and sizes[-1] > 20:
            raise RuntimeError("CUDA out of memory.")

    model.register_forward_pre_hook(run_out, with_kwargs=True)
    args = arguments(accumulation=99, epochs=1, logging_steps=1, auto_find_batch_size=True)
    collator = collator_of(dataset, layout)
    trainer = MultiFileTrainer(model, args, collator, dataset, batching=Batching(50), loss_by_source=True)
    trainer.train()
    log = trainer.state.log_history[0]
    assert {name: log[f"loss_{name}"] for name in "ab"} == pytest.approx(expected, abs=1e-5)
    assert max(sizes) > 20 >= sizes[-1]


def test_a_step_of_a_later_phase_has_its_own_source():
    dataset = two_sources(weights={"a": 1, "b": 0}).then({"b": 1})
    trainer = MultiFileTrainer(tiny_model(), arguments(epochs=1, logging_steps=1), None, dataset, loss_by_source=True)
    last = trainer.train().global_step
    for step, name in (1, "a"), (last, "b"):
        assert [key for key in trainer.state.log_history[step - 1] if key.startswith("loss_")] == [f"loss_{name}"]
        assert set(trainer.loss_by_line(step=step)["source"].to_pylist()) == {name}


def test_the_step_of_a_stream_is_scored():
    dataset, model = two_sources().sources["a"], tiny_model().eval()
    MultiFileTrainer(tiny_model(), arguments(), train_dataset=dataset.stream(4)).train()
    table = MultiFileTrainer(model, arguments(), train_dataset=dataset.stream(4)).loss_by_line(step=2)
    rows = dict.fromkeys(table["row"].to_pylist())
    assert_lines(table, [(row, None, *rest) for row, _, *rest in plain_lines(model, dataset, rows)])
    assert len(rows) == 4


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_masked_rows_and_pairs_have_losses_too(kind):
    dataset, model = mix({"only": dataset_for(kind)}), tiny_model(kind).eval()
    collator = dataset.collator(**({"seed": 42} if kind == "bert" else {}))
    losses = [row_losses(model, collator([item]), kind) for item in dataset]
    expected = [
        (row, "only", *dataset.locate(row)[0], len(own), own.mean().item() if len(own) else None)
        for row, own in enumerate(losses)
    ]
    trainer = MultiFileTrainer(model, arguments(), eval_dataset={"held": dataset})
    assert_lines(trainer.loss_by_line("held"), expected)
    assert trainer.evaluate()["eval_held_only_loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def test_lines_do_not_go_by_a_collator_that_pads_on_the_left():
    dataset, model = two_sources("concat"), tiny_model().eval()
    collator = transformers.DataCollatorForSeq2Seq(number_tokenizer(padding_side="left"), pad_to_multiple_of=16)
    table = MultiFileTrainer(model, arguments(), collator).loss_by_line(dataset)
    assert_lines(table, plain_lines(model, dataset, range(len(dataset))))


def test_what_cannot_be_scored_by_line_is_refused(caplog):
    class Prefixed(MultiFileDataset):
        def __getitem__(self, row):
            return {key: torch.cat([value[:1], value]) for key, value in super().__getitem__(row).items()}

    dataset = corpus()
    trainer = MultiFileTrainer(tiny_model(), arguments(), None, dataset, {"a": dataset}, loss_by_source=True)
    assert "not a mix" in caplog.text
    for options, message in (
        ({}, "one map-style dataset"),
        ({"dataset": dataset, "step": 1}, "left out with step="),
        ({"dataset": dataset, "checkpoint": "out"}, "given with checkpoint"),
        ({"dataset": Prefixed(dataset.files, number_tokenizer(), 12)}, "__getitem__ changes"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer.loss_by_line(**options)


def test_without_logits_evaluation_goes_on_and_the_rest_says_so():
    class Fused(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels, attention_mask=None):
            return {"loss": super().forward(input_ids, labels=labels).loss, "logits": None}

    dataset = two_sources()
    trainer = MultiFileTrainer(Fused(tiny_model().config), arguments(), None, dataset, dataset, loss_by_source=True)
    metrics = trainer.evaluate()
    assert "eval_a_loss" not in metrics and metrics["eval_perplexity"] == pytest.approx(math.exp(metrics["eval_loss"]))
    for method, name in (trainer.train, "loss_by_source"), (trainer.loss_by_line, "loss_by_line"):
        with pytest.raises(ValueError, match=f"{name} needs logits"):
            method()


def model_for(tokenizer):
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes, **ends)).eval()


TEXTS = ["A naïve café.", "In 中文 and 🦜, twice: 🦜\nA new line", "x <added> é", "Short"]


@pytest.mark.parametrize(
    "name", ["bytes", "ByT5", *(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, MISTRAL))]
)
def test_bits_per_byte_go_by_the_bytes_of_the_text(name):
    """Each text is a row, so all of it is scored but its first token. None of these tokenizers adds a BOS."""
    makers = {"bytes": byte_tokenizer, "ByT5": transformers.ByT5Tokenizer}
    tokenizer = makers[name]() if name in makers else real_tokenizer(name)
    if name == "bytes":
        tokenizer.add_tokens(["<added> é"])
    once(write, "texts.jsonl", jsonl(TEXTS))
    dataset, model = MultiFileDataset("texts.jsonl", tokenizer, 64, chunking="split"), model_for(tokenizer)
    nats = size = 0
    for text, item in zip(TEXTS, dataset, strict=True):
        nats += sum(losses_of(model, item)[1:-1])
        size += len(text.removeprefix(tokenizer.decode(item["input_ids"][:1])).encode())
    for batch in 1, 3:
        args = arguments(per_device_eval_batch_size=batch, metric_for_best_model="bits_per_byte")
        trainer = MultiFileTrainer(model, args)
        assert trainer.evaluate(dataset)["eval_bits_per_byte"] == pytest.approx(nats / math.log(2) / size, abs=1e-5)
        assert trainer.args.greater_is_better is False


@pytest.mark.slow
def test_wordpiece_has_no_bits_per_byte():
    tokenizer = real_tokenizer(BERT)
    dataset = MultiFileDataset(write("texts.jsonl", jsonl(TEXTS)), tokenizer, 16)
    assert "eval_bits_per_byte" not in MultiFileTrainer(model_for(tokenizer), arguments()).evaluate(dataset)


def test_the_new_metrics_are_no_part_of_a_searchs_objective():
    pytest.importorskip("optuna").logging.set_verbosity(40)
    tokenizer = byte_tokenizer()
    dataset = mix({"a": MultiFileDataset(write("texts.jsonl", jsonl(TEXTS)), tokenizer, 16)})
    trainer = MultiFileTrainer(None, arguments(), None, dataset, dataset, model_init=lambda: model_for(tokenizer))
    best, log = trainer.hyperparameter_search(lambda trial: {}, n_trials=1), trainer.state.log_history[-1]
    assert best.objective == log["eval_loss"] and {"eval_a_loss", "eval_bits_per_byte"} <= log.keys()


@pytest.mark.parametrize("layout", ["pack", "flattened"])
def test_packed_rows_count_an_eos_that_is_also_the_pad_token(layout):
    tokenizer = number_tokenizer(pad_token="</s>")
    dataset = corpus(tokenizer=tokenizer, chunking="pack", block_size=10)
    assert any(item["position_ids"][-1] == 0 for item in dataset)  # a lone EOS, which looks like padding
    for batching in None, Batching(50, tokens_per_step=120):
        args = arguments(batch=3, accumulation=1 if batching else 2, epochs=1)
        counted, plain = (tiny_model("llama", attention="sdpa") for _ in range(2))
        MultiFileTrainer(plain, args, collator_of(dataset, layout), dataset, batching=batching).train()
        args.include_num_input_tokens_seen = "non_padding"
        options = {"processing_class": tokenizer, "batching": batching}
        trainer = MultiFileTrainer(counted, args, collator_of(dataset, layout), dataset, **options)
        trainer.train()
        assert trainer.state.num_input_tokens_seen == dataset.lengths.sum() and same_weights(counted, plain)


CHATS = [turns("Hi", "Yes"), turns("A much longer question", "One", "And?", "Two more"), turns("Q", "Answer", "Thanks")]


def chats(tokenizer, **options):
    once(save, CHATS)
    return MultiFileChatDataset("chat.jsonl", tokenizer, 200, **options)


def test_the_last_answer_is_generated_from_what_comes_before_it():
    tokenizer = byte_tokenizer()
    dataset, model = mix({"talk": chats(tokenizer)}), model_for(tokenizer)
    expected_loss = MultiFileTrainer(model, arguments()).evaluate(dataset)["eval_loss"]
    for batch, options in (1, {"max_new_tokens": 6}), (3, {"max_length": 6}):
        args = arguments(per_device_eval_batch_size=batch, predict_with_generate=True)
        output = MultiFileSeq2SeqTrainer(model, args).predict(dataset, repetition_penalty=1.5, **options)
        assert output.metrics["test_loss"] == pytest.approx(expected_loss, abs=1e-5)
        for row, (new, answer) in enumerate(zip(output.predictions, output.label_ids, strict=True)):
            messages = CHATS[dataset.locate(row)[0].line - 1]
            last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
            text = tokenizer.apply_chat_template(messages[:last], add_generation_prompt=True, tokenize=False)
            prompt = torch.tensor([tokenizer(text)["input_ids"]])
            alone = model.generate(prompt, max_new_tokens=6, repetition_penalty=1.5)[0, prompt.shape[1] :]
            assert new.tolist() == alone.tolist()
            assert tokenizer.decode(answer[answer != -100]) == messages[last]["content"] + "<|im_end|>"


def test_rows_without_one_last_answer_are_not_generated_from():
    tokenizer = byte_tokenizer()
    text = MultiFileDataset(write("texts.jsonl", jsonl(TEXTS)), tokenizer, 16)
    trainer = MultiFileSeq2SeqTrainer(model_for(tokenizer), arguments(predict_with_generate=True))
    for dataset, message in (
        (chats(tokenizer, chunking="pack"), 'Leave out chunking="pack"'),
        (chats(tokenizer, train_on="all").select([0]), 'train_on="assistant"'),
        (mix([chats(tokenizer), text]), "conversations alone"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer.predict(dataset)
        assert trainer.evaluate(dataset)["eval_loss"] > 0  # without metrics, nothing is generated


@pytest.mark.slow
@pytest.mark.ranks
def test_on_two_ranks():
    assert forked(__file__, ranks=2).count("all passed") == 2


if __name__ == "__main__":
    PartialState(cpu=True)
    assert RANKS == 2
    for each in "concat", "pack":
        test_evaluation_gives_a_plain_loops_losses(each)
        test_each_log_has_a_plain_loops_loss_for_each_source(each)
    test_bits_per_byte_go_by_the_bytes_of_the_text("bytes")
    test_packed_rows_count_an_eos_that_is_also_the_pad_token("pack")
    test_the_last_answer_is_generated_from_what_comes_before_it()
    print("all passed")
    gc.collect()  # a wrapped model that outlives the process group can deadlock when it is freed
    torch.distributed.destroy_process_group()
