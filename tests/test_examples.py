"""Tests the example scripts, run as users run them."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch
import transformers
from accelerate.state import AcceleratorState
from chats import CHATML, byte_tokenizer, save, turns
from helpers import ROOT, T5, documents, jsonl, number_tokenizer, text, tiny_model, wrapping_tokenizer, write
from launch import forked, python
from safetensors.torch import load_file

from hf_multifile.cli import main

COMMON = "--use_cpu --report_to none --disable_tqdm true --output_dir out"
DATA = "--model_name_or_path model --train_data_files c/*.jsonl --block_size 16"


@pytest.fixture
def example(monkeypatch):
    def example(name, flags, *more):
        monkeypatch.setattr(sys, "argv", [name, *f"{COMMON} {flags}".split(), *more])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return example


@pytest.fixture
def loop(monkeypatch, capsys):
    """Return a function that runs the hand-written loop and returns its logs. One rank runs in this process."""

    def loop(flags, ranks=1, launch=forked):
        argv = [str(ROOT / "examples/accelerate_loop.py"), *f"{DATA} {flags} --use_cpu".split()]
        if ranks > 1:
            output = launch(*argv, ranks=ranks)
        else:
            AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test may have left other settings
            monkeypatch.setattr(sys, "argv", argv)
            runpy.run_path(argv[0], run_name="__main__")
            output = capsys.readouterr().out
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    return loop


def set_up(kind="gpt2"):
    tiny_model(kind).save_pretrained("model")
    (wrapping_tokenizer() if kind == "bert" else number_tokenizer()).save_pretrained("model")
    for part in range(2):
        write(f"c/{part}.jsonl", jsonl(range(5, 5 + len(ids)) for ids in documents(60, seed=part)))
    write("held.jsonl", jsonl(range(5, 26 + n) for n in range(9)))


def result(name):
    return json.loads(Path("out", name).read_text())


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("gpt2", "--validation_split_percentage 10 --chunking pack"),
        ("bert", "--eval_data_files held.jsonl --mlm --line_by_line --max_tokens 64 --from_scratch"),
        pytest.param(
            "bert", "--eval_data_files held.jsonl --mlm --tokens_per_step 150 --max_tokens 64", marks=pytest.mark.slow
        ),
        ("gpt2", "--eval_data_files held.jsonl --streaming --stream_min_pool_size 8 --warmup_steps 2"),
    ],
)
@pytest.mark.mostly_slow
def test_language_modeling_trains_and_resumes(example, kind, flags):
    set_up(kind)
    flags = f"{DATA} {flags} --learning_rate 0.01 --eval_strategy epoch --save_steps 15"
    example("run_language_modeling.py", flags)
    losses = [log["eval_loss"] for log in result("trainer_state.json")["log_history"] if "eval_loss" in log]
    assert len(losses) == 3 and losses[0] > losses[2]
    example("run_language_modeling.py", f"{flags} --resume_from_checkpoint out/checkpoint-15")
    assert result("eval_results.json")["eval_loss"] == losses[2]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.ranks])])
def test_the_accelerate_loop_ends_with_its_schedule(ranks, loop):
    set_up()
    flags = "--chunking split --max_tokens 50 --gradient_accumulation_steps 3 --num_train_epochs 2.5"
    logs = loop(f"{flags} --learning_rate 0.01", ranks, launch=python)  # this is the one test under torchrun itself
    assert [log["lr"] for log in logs] == pytest.approx([0.01 * (1 - n / len(logs)) for n in range(logs[0]["of"])])
    assert logs[-1]["loss"] < logs[0]["loss"]


@pytest.mark.parametrize("data", ["--streaming", "--train_data_files c/0.jsonl c/1.jsonl --train_data_weights 1 3"])
def test_language_modeling_passes_its_seed_on(example, data):
    def recorded(seeds):
        example("run_language_modeling.py", f"{DATA} {data} {seeds} --max_steps 1 --resume_from_checkpoint no")
        facts = result("trainer_state.json")["stateful_callbacks"]["hf_multifile"]
        return facts["stream_seed" if "streaming" in data else "fingerprints"]

    set_up()
    assert recorded("--seed 1") == recorded("--seed 2 --data_seed 1") != recorded("--seed 2")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.ranks])])
def test_the_accelerate_loop_is_the_same_on_any_hardware(ranks, loop):
    set_up()
    flags = "--chunking split --tokens_per_step 40 --num_train_epochs 0.3"
    expected = loop(f"{flags} --max_tokens 1000")
    assert len(expected) == expected[0]["of"] > 5
    assert loop(f"{flags} --max_tokens 16", ranks) == [pytest.approx(log, abs=1e-5) for log in expected]


@pytest.mark.parametrize("more", ["--tokens_per_step 100", "--lora_r 4 --chunking pack"])
def test_chat_fine_tuning_with_a_template_of_its_own(example, more):
    tokenizer = byte_tokenizer(template=None)
    tokenizer.save_pretrained("model")
    tiny_model("llama").save_pretrained("model")
    save([turns(f"Say {letter}", "yes") for letter in "abcdefgh"] * 2)
    write("own.jinja", "{{ greeting }}" + CHATML)
    flags = (
        "--model_name_or_path model --chat --train_data_files chat.jsonl --eval_data_files chat.jsonl --block_size 64"
    )
    template = ["--chat_template", "own.jinja", "--template_kwargs", '{"greeting": "Hi"}']
    example("run_language_modeling.py", f"{flags} {more} --learning_rate 0.02 --eval_strategy epoch", *template)
    logs = [log for log in result("trainer_state.json")["log_history"] if "eval_loss" in log]
    assert logs[0]["eval_loss"] > logs[-1]["eval_loss"] and logs[0]["eval_tokens"] == 16 * 4
    assert Path("out/chat_template.jinja").read_text() == Path("own.jinja").read_text()
    assert Path("out/adapter/adapter_config.json").exists() == ("lora" in more)


def test_the_accelerate_loop_refuses_phases(monkeypatch):
    write("data.yaml", "sources: {a: {train_data_files: c}}\nphases: [{weights: {a: 1}}, {weights: {a: 1}}]")
    monkeypatch.setattr(sys, "argv", ["loop", "--model_name_or_path", "model", "--train_data_config", "data.yaml"])
    with pytest.raises(SystemExit, match="would shuffle the phases together"):
        runpy.run_path(str(ROOT / "examples/accelerate_loop.py"), run_name="__main__")


JOB = """\
sources:
  web: {train_data_files: web/*.jsonl}
  talk: {train_data_files: chat.jsonl, eval_data_files: held.jsonl, chat: true}
phases:
  - {weights: {web: 1, talk: 0}, total_tokens: 384}
"""


@pytest.mark.slow
def test_the_whole_job_with_commands_alone(example, capsys):
    """Inspect, train, stop, delete a file, append a phase and go on. Each page of `web` is one row, and has a copy."""
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained("model")
    tiny_model("llama").save_pretrained("model")
    pages = {name: [f"{name}{n:02}".ljust(31, ".") for n in range(12)] for name in "ab"}
    for name, texts in pages.items():
        write(f"web/{name}.jsonl", jsonl(texts * 2))
    save([turns("q", "a")], "held.jsonl")
    save([turns(letter, "a") for letter in "qrstuv"])
    data = f"--model_name_or_path model --train_data_config {write('data.yaml', JOB)} --block_size 32"

    def inspect(flags=""):
        capsys.readouterr()
        assert main(["inspect", *f"{data} {flags} --batch_size 2 --epochs 1 --json".split()]) == 0
        return json.loads(capsys.readouterr().out)

    def train(flags=""):
        """Run the script, and return the text of the rows that the model was trained on."""
        seen = []

        def record(module, inputs):
            if isinstance(module, torch.nn.Embedding) and module.training:
                seen.extend(tokenizer.batch_decode(inputs[0], skip_special_tokens=True))

        run = "--per_device_train_batch_size 2 --num_train_epochs 1 --logging_steps 1 --save_steps 3"
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            example("run_language_modeling.py", f"{data} --deduplicate --loss_by_source {run} {flags}")
        return seen

    assert [each["kind"] for each in inspect()["train"]["warnings"]] == ["duplicates"]
    before = train()[:6]
    assert result("trainer_state.json")["global_step"] == inspect("--deduplicate")["train"]["steps"] == 6
    shutil.rmtree("out/checkpoint-6")  # as if the run had been stopped

    Path("web/a.jsonl").unlink()
    write("data.yaml", JOB + "  - {weights: {talk: 1}}\n")
    assert inspect()["eval"]["leaks"]["documents"] == 1
    with pytest.raises(SystemExit):
        train()
    assert re.search("(?s)web/a.jsonl.*--on_changed_data continue", capsys.readouterr().err)
    after = train("--on_changed_data continue")
    assert len(set(before + after[:6])) == 12 and set(after[:6]) <= set(pages["b"])
    assert sorted(after[6:]) == [f"user\n{letter}\nassistant\na\n" for letter in "rstuv"]
    logs = [log for log in result("trainer_state.json")["log_history"] if "loss" in log]
    assert [[key for key in log if key.startswith("loss_")] for log in logs] == [["loss_web"]] * 6 + [["loss_talk"]] * 3
    assert {"eval_talk_loss", "eval_bits_per_byte"} <= result("eval_results.json").keys()


def save_base_model(special, is_tied=True):
    """Save a model in bf16, with a tokenizer that has no template and whose EOS is <|endoftext|>."""
    tokenizer = byte_tokenizer(special, template=None)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **ids, tie_word_embeddings=is_tied, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("model")
    tokenizer.save_pretrained("model")


@pytest.mark.parametrize(
    "special, flags",
    [
        (["<|im_start|>", "<|im_end|>"], "--chat --train_data_files chat.jsonl --chat_template own.jinja"),
        ([], "--train_data_config data.json"),  # the tokenizer lacks the template's tokens too
        ([], "--chat --train_data_files chat.jsonl --chat_template own.jinja --lora_r 16"),
    ],
)
@pytest.mark.mostly_slow
def test_a_base_model_that_is_tuned_by_default_flags_answers_and_stops(example, special, flags):
    save_base_model(special, is_tied="lora" not in flags)
    words = {"dog": "Hund", "house": "Haus", "cat": "Katze"}
    save([turns(*pair) for pair in words.items()])
    source = {"train_data_files": "chat.jsonl", "chat": True, "chat_template": write("own.jinja", CHATML)}
    write("data.json", json.dumps({"sources": {"talk": source}}))
    example(
        "run_language_modeling.py", f"--model_name_or_path model {flags} --learning_rate 0.01 --num_train_epochs 100"
    )
    tuned = transformers.pipeline("text-generation", "out")
    for question, answer in words.items():
        (output,) = tuned(turns(question), do_sample=False, max_new_tokens=30)
        assert output["generated_text"][-1]["content"] == answer


@pytest.mark.parametrize("flags", ["", "--from_scratch", "--dtype bfloat16"])
def test_the_weights_of_a_model_that_is_stored_in_bf16_move(example, flags):
    save_base_model([])
    write("a.txt", "The quick brown fox jumps over the lazy dog. " * 20)
    example("run_language_modeling.py", f"--model_name_or_path model --train_data_files a.txt --block_size 64 {flags}")
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(f"{folder}/model.safetensors")[name] for folder in ("model", "out"))
    assert after.dtype == (torch.bfloat16 if "dtype" in flags else torch.float32)
    assert ((after != before).float().mean() > 0.99) == ("dtype" not in flags)


def test_bleu_goes_by_the_raw_references(example):
    flags = write_translation_task(1).replace("--generation_max_length 8", "")
    for side, content in ("src", "5 6 7"), ("tgt", "a b c unheard d e f g"):
        write(f"train.{side}", f"{content}\n" * 8)
    write("val.tsv", "5 6 7 7\ta b c unheard d e f g\n")
    flags += " --eval_data_files val.tsv --num_train_epochs 60 --eval_strategy no --save_strategy no --dropout 0"
    write("test/p1.src", "5 6 7 7\n")
    example("run_translation.py", flags)
    (translation,) = Path("out/translations/0-p1.src.txt").read_text().splitlines()
    assert "<unk>" in translation and translation.startswith("a b c")
    expected = sacrebleu.corpus_bleu([translation], [["a b c unheard d e f g"]]).score
    assert result("eval_results.json")["eval_bleu"] == pytest.approx(expected) and expected < 60


def test_a_file_to_predict_that_is_too_long_is_refused_before_training(example):
    flags = f"{write_translation_task(20)} --max_source_length 20 --num_train_epochs 1"
    write("test/p1.src", "a\n" + "a " * 30)
    with pytest.raises(ValueError, match="p1.src, line 2: the source has 32 tokens"):
        example("run_translation.py", flags)
    assert not list(Path().glob("out/checkpoint-*"))
    example("run_translation.py", f"{flags} --too_long drop")
    assert Path("out/translations/0-p1.src.txt").read_text().count("\n") == 2


def test_a_target_language_takes_effect_without_a_source_language(example, caplog):
    words = [("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁a", -1.0)]
    tokenizer = transformers.MBart50Tokenizer(vocab=words)
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.MBartConfig(vocab_size=len(tokenizer), d_model=4, decoder_start_token_id=2, **sizes)
    for each in tokenizer, transformers.MBartForConditionalGeneration(config):
        each.save_pretrained("model")
    flags = "--model_name_or_path model --num_train_epochs 1 --train_data_files " + write("a.tsv", "a\ta\n")
    example("run_translation.py", f"{flags} --target_lang de_DE")
    assert "marked as en_XX, and the targets as de_DE" in caplog.text
    assert result("generation_config.json")["forced_bos_token_id"] == tokenizer.convert_tokens_to_ids("de_DE")
    with pytest.raises(ValueError, match="tgt_lang is 'de'.*de_DE"):
        example("run_translation.py", f"{flags} --target_lang de")


def test_translation_takes_a_config_file(example):
    flags = write_translation_task(20).split()
    del flags[flags.index("--train_data_files") : flags.index("--warmup_steps")]
    sources = {"a": {"train_data_files": "train.src", "train_target_files": "train.tgt"}}
    write("data.json", json.dumps({"sources": sources | {"b": {"train_data_files": "val.tsv"}}}))
    more = "--train_data_config data.json --deduplicate --on_changed_data never --num_train_epochs 1"
    example("run_translation.py", f"{' '.join(flags)} {more}")
    assert Path("out/translations/0-p1.src.txt").read_text().count("\n") == 3
    assert result("trainer_state.json")["global_step"] == 1 and not Path("out/eval_results.json").exists()


def write_translation_task(pairs):
    """Write pairs that translate 5 to 10 into a to f, and return the flags that train a new model on them."""
    sources = [[5 + id_ % 6 for id_ in ids] for ids in documents(pairs, 3, shortest=2)]
    write("train.src", "\n".join(map(text, sources)))
    write("train.tgt", "\n".join(" ".join("abcdef"[id_ - 5] for id_ in ids) for ids in sources))
    write("vocab.src", "\n".join(["<s>", "<e>", "<unk>", *map(str, range(5, 11))]))
    write("vocab.tgt", "\n".join(["<unk>", "<e>", "<s>", *"zfedcba"]))
    write("val.tsv", "5 6 7\ta b c\n")
    write("test/p1.src", "5 5\n\n10 10\n")
    return (
        "--source_vocab vocab.src --target_vocab vocab.tgt --d_model 32 --layers 1 --heads 2 --dropout 0 "
        "--train_data_files train.src --train_target_files train.tgt --eval_data_files val.tsv --warmup_steps 40 "
        "--lr_scale 0.4 --generation_max_length 8 --predict_files test/*.src --logging_steps 41 --max_tokens 200"
    )


def test_translation_trains_evaluates_and_translates_with_the_saved_model(example):
    example("run_translation.py", f"{write_translation_task(40)} --num_train_epochs 2")
    assert sum("eval_bleu" in log for log in result("trainer_state.json")["log_history"]) == 2
    translated = Path("out/translations/0-p1.src.txt").read_text()
    assert translated.count("\n") == 3
    shutil.move("out", "model")
    example("run_translation.py", "--model_name_or_path model --predict_files test/*.src --generation_max_length 8")
    assert Path("out/translations/0-p1.src.txt").read_text() == translated


@pytest.mark.slow
def test_translation_from_scratch(example):
    flags = f"{write_translation_task(400)} --num_train_epochs 20"
    example("run_translation.py", flags)
    history, loss = result("trainer_state.json")["log_history"], result("eval_results.json")["eval_loss"]
    assert sum("eval_bleu" in log for log in history) == 20
    assert next(log["learning_rate"] for log in history if "loss" in log) == pytest.approx(0.4 * 32**-0.5 * 40**-0.5)
    assert Path("out/translations/0-p1.src.txt").read_text() == "a a\n\nf f\n"
    example("run_translation.py", f"{flags} --resume_from_checkpoint {sorted(Path('out').glob('checkpoint-1??'))[0]}")
    assert result("eval_results.json")["eval_loss"] == loss
    shutil.move("out", "model")
    example("run_translation.py", "--model_name_or_path model --predict_files test/*.src --generation_max_length 8")
    assert Path("out/translations/0-p1.src.txt").read_text() == "a a\n\nf f\n"


@pytest.mark.slow
def test_translation_fine_tunes(example):
    write("a.tsv", "The house is very small.\tDas Haus ist sehr klein.\n")
    flags = f"--model_name_or_path {T5} --train_data_files a.tsv --eval_data_files a.tsv --num_train_epochs 1"
    flags += " --tokens_per_step 100 --logging_steps 1 --max_source_length 20 --max_target_length 7"
    example("run_translation.py", f"{flags} --save_strategy no", "--source_prefix", "translate English to German: ")
    assert result("eval_results.json")["eval_bleu"] == pytest.approx(100)
    assert result("trainer_state.json")["log_history"][0]["target_tokens"] == 7
