"""A saved folder holds the tokenizer, the template and the stop tokens of the run, and a true model card."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chats import CHATML, byte_tokenizer, control_tokens, save, trl_templates, turns
from helpers import GPT2, arguments, documents, jsonl, number_tokenizer, real_tokenizer, tiny_model, write, write_pairs
from transformers import AutoTokenizer, GenerationConfig

from hf_multifile import (
    DataArguments,
    ExactStepsCallback,
    MultiFileChatDataset,
    MultiFileDataset,
    MultiFilePairDataset,
    MultiFileTrainer,
    mix,
)

OTHER = "Hi " + CHATML


def model_for(tokenizer, kind="llama"):
    model = tiny_model(kind)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model


def chats(tokenizer, **options):
    return MultiFileChatDataset(save([turns("a", "b"), turns("c", "d")]), tokenizer, 99, **options)


def train(dataset, model, **options):
    args = arguments(epochs=1, save_strategy="epoch")
    trainer = MultiFileTrainer(model, args, train_dataset=dataset, **options)
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: rows.stream(1), lambda rows: mix([rows])])
@pytest.mark.mostly_slow
def test_the_datasets_tokenizer_is_saved(wrap):
    tokenizer = real_tokenizer(GPT2)
    train(wrap(MultiFileDataset(write("a.txt", "Hello world. " * 4), tokenizer, 4)), model_for(tokenizer, "gpt2"))
    for folder in "out", "out/checkpoint-1":
        assert AutoTokenizer.from_pretrained(folder)("Hello").input_ids == [15496]


def test_the_targets_own_tokenizer_is_saved_beside_it_and_ends_generating():
    write_pairs("a.tsv", 4)
    target = number_tokenizer(size=120, eos_token="110")
    train(MultiFilePairDataset("a.tsv", number_tokenizer(), 20, target_tokenizer=target), model_for(target, "t5"))
    assert [len(AutoTokenizer.from_pretrained(name)) for name in ("out", "out/target_tokenizer")] == [100, 120]
    assert GenerationConfig.from_pretrained("out").eos_token_id == 110


@pytest.mark.parametrize("way", ["option", "name", "config", "processing_class", "stock"])
def test_the_template_and_the_token_that_ends_a_turn_are_saved(way):
    tokenizer = byte_tokenizer(template={"default": CHATML, "other": OTHER} if way == "name" else None)
    dataset, model = chats(tokenizer, chat_template="other" if way == "name" else OTHER), model_for(tokenizer)
    if way == "config":
        source = f"{{train_data_files: chat.jsonl, chat: true, chat_template: {write('t.jinja', OTHER)}}}"
        config = write("data.yaml", f"sources: {{talk: {source}}}")
        dataset, _ = DataArguments(train_data_config=config, block_size=99).build(tokenizer)
    if way == "stock":
        options = {"processing_class": tokenizer, "callbacks": [ExactStepsCallback()]}
        trainer = transformers.Trainer(model, arguments(), dataset.collator(), dataset, **options)
        trainer.train()
        trainer.save_model()
    else:
        train(dataset, model, processing_class=copy.deepcopy(tokenizer) if way == "processing_class" else None)
    assert AutoTokenizer.from_pretrained("out").chat_template == OTHER
    assert GenerationConfig.from_pretrained("out").eos_token_id == tokenizer("</s><|im_end|>").input_ids


def test_a_token_that_ends_only_an_inner_part_of_a_turn_does_not_stop_the_model():
    template = CHATML.replace("<|im_end|>", "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}")
    tokenizer = byte_tokenizer(["<|im_start|>", "<|end|>", "<|return|>"], template)
    train(chats(tokenizer), model_for(tokenizer))
    assert GenerationConfig.from_pretrained("out").eos_token_id == tokenizer("</s><|return|>").input_ids


def test_a_mix_of_two_templates_is_an_error():
    tokenizer = byte_tokenizer()
    with pytest.raises(ValueError, match="Sources a and b have different chat templates"):
        mix({"a": mix([chats(tokenizer)]), "b": chats(tokenizer, chat_template=OTHER).select([0])})
    assert len(mix([chats(tokenizer), chats(tokenizer, chat_template=CHATML, train_on="last")])) == 4


def test_a_model_that_could_never_stop_is_refused():
    tokenizer = byte_tokenizer(special=())
    with pytest.raises(ValueError, match=r"ends an answer with '<\|im_end\|>', which is no token.*add_tokens"):
        train(chats(tokenizer), model_for(tokenizer))
    tokenizer.add_tokens("<|im_end|>", special_tokens=True)
    train(chats(tokenizer), model_for(tokenizer))
    write_pairs("a.tsv", 4)
    with pytest.raises(ValueError, match="has no EOS and puts nothing after a text"):
        train(MultiFilePairDataset("a.tsv", number_tokenizer(eos_token=None), 20), tiny_model("t5"))


def test_adapters_that_would_not_stop_are_refused():
    tokenizer = byte_tokenizer()
    model = peft.get_peft_model(model_for(tokenizer), peft.LoraConfig(task_type="CAUSAL_LM"))
    stops = tokenizer("</s><|im_end|>").input_ids
    with pytest.raises(ValueError, match=rf"eos_token_id = \[{stops[0]}, {stops[1]}\].*merge_and_unload"):
        train(chats(tokenizer), model)
    model.generation_config.eos_token_id = stops
    train(chats(tokenizer), model)
    model.merge_and_unload().save_pretrained("merged")
    assert GenerationConfig.from_pretrained("merged").eos_token_id == stops


def test_the_model_card_survives_a_resume_that_adds_a_source(tok):
    def trainer(names, epochs):
        data = mix({name: MultiFileDataset(f"{name}.jsonl", tok, 8) for name in names})
        args = arguments(epochs=epochs, eval_strategy="epoch", save_strategy="epoch")
        return MultiFileTrainer(tiny_model(), args, None, data, data, on_changed_data="continue")

    for seed, name in enumerate("abc"):
        write(f"{name}.jsonl", jsonl(documents(9, seed=seed)))
    trainer("ac", 1).train()
    (second := trainer("ab", 2)).train(True)
    second.create_model_card()
    results = Path("out/README.md").read_text().partition("Training results")[2]
    table = [line.split("|")[1:-1] for line in results.splitlines() if line.startswith("|")]
    first, last = (
        {name.strip(): cell.strip() for name, cell in zip(table[0], table[at], strict=True)} for at in (2, -1)
    )
    assert (first["B Loss"], last["C Loss"]) == ("No log",) * 2
    assert float(last["B Loss"]) == pytest.approx(second.evaluate()["eval_b_loss"], abs=1e-4)
    assert not any("No log" in log.values() for log in second.state.log_history)


def test_the_model_card_of_a_stream_has_the_true_steps(tok):
    stream = MultiFileDataset(write("a.jsonl", jsonl(documents(20, 7, shortest=7))), tok, 8).stream(4)
    train(stream, tiny_model()).create_model_card()
    assert "- training_steps: 5\n" in Path("out/README.md").read_text()


def test_a_wrapper_hides_no_template():
    tokenizer = byte_tokenizer(template=None)
    dataset = chats(tokenizer, chat_template=OTHER)
    train(torch.utils.data.Subset(dataset, [0]), model_for(tokenizer), data_collator=dataset.collator())
    assert AutoTokenizer.from_pretrained("out").chat_template == OTHER


@pytest.mark.parametrize(
    "name, stops",
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("deepseek_r1_distill_training", ["<｜end▁of▁sentence｜>"]),  # each of several calls has an end token
    ],
)
def test_the_stop_tokens_of_real_templates(name, stops):
    template = trl_templates()[name]
    tokenizer = byte_tokenizer(control_tokens(template), template)
    dataset = MultiFileChatDataset(save([turns("a", "b")]), tokenizer, 999)
    MultiFileTrainer(model_for(tokenizer), arguments(), train_dataset=dataset).save_model()
    assert tokenizer.convert_ids_to_tokens(GenerationConfig.from_pretrained("out").eos_token_id) == ["</s>", *stops]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_train_in_16_bits_are_pointed_out(dtype, tok, caplog):
    train(MultiFileDataset(write("a.txt", "5 " * 20), tok, 8), tiny_model().to(dtype))
    assert ('dtype="float32"' in caplog.text) == (dtype == torch.bfloat16)
