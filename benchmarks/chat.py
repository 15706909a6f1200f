"""Conversations made of translation pairs: preparing them against TRL, and fine-tuning on them."""

import gzip
import itertools
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import CORES, Results, in_process, load_tokenizer, measure, timed
from hf_multifile import MultiFileChatDataset

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST, OUR_COUNT, PEER_COUNT = 2048, 500_000, 5_000  # TRL gets the first of the same conversations


def _pairs(files: list[str]) -> list[tuple[str, str]]:
    sides = (gzip.open(file, "rt") if file.endswith(".gz") else open(file) for file in files)  # noqa: SIM115
    return [(source.strip(), target.strip()) for source, target in zip(*sides, strict=True)]


def _conversations(pairs: list[tuple[str, str]], count: int, exchanges: tuple[int, int]) -> Iterator[list[dict]]:
    rng = random.Random(0)
    for _ in range(count):
        chosen = rng.sample(pairs, rng.randint(*exchanges))
        turns = (
            turn for source, target in chosen for turn in (("user", f"In German: {source}"), ("assistant", target))
        )
        yield [{"role": role, "content": content} for role, content in turns]


def _tool(name: str, description: str, *parameters: str) -> dict:
    properties = {each: {"type": "string", "description": f"The {each}."} for each in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _tool_uses(pairs: list[tuple[str, str]], count: int) -> Iterator[list[dict]]:
    """Yield conversations of one to three rounds, each a question, a call, its result and an answer."""
    for plain in _conversations(pairs, count, (1, 3)):
        messages = []
        for question, answer in zip(plain[::2], plain[1::2], strict=True):
            function = {"name": "translate", "arguments": {"text": question["content"], "language": "de"}}
            call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
            messages += [question, call, {"role": "tool", "content": answer["content"]}, answer]
        yield messages


def _write(path: Path, conversations: Any, **keys: Any) -> str:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"messages": each, **keys}, ensure_ascii=False) + "\n" for each in conversations)
    return str(path)


def write_conversations(path: Path, files: list[str], count: int) -> str:
    """Write `count` conversations of two to six exchanges, made of the pairs in these files."""
    return _write(path, _conversations(_pairs(files), count, (2, 6)))


def _ours(folder: str, tokenizer: Any, file: str, template: str) -> int:
    return len(MultiFileChatDataset(file, tokenizer, LONGEST, chat_template=template, token_cache_dir=folder))


def _trl(folder: str, tokenizer: Any, file: str, template: str, processes: int | None) -> float:
    """Only the trainer's constructor is timed, not loading the file."""
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer.chat_template, data = template, load_dataset("json", data_files=file, cache_dir=folder)["train"]
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
    )
    settings = {"assistant_only_loss": True, "max_length": LONGEST, "dataset_num_proc": processes}
    config = SFTConfig(folder, bf16=False, use_cpu=True, report_to=[], **settings)
    return len(data) / timed(lambda: SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer))[0]


def _qwen3() -> str:
    import trl

    return Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()


def _against_trl(conversations: Iterator[list[dict]], templates: dict[str, str], **keys: Any) -> Results:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        first = list(itertools.islice(conversations, PEER_COUNT))
        small = _write(Path(folder, "small.jsonl"), first, **keys)
        large = _write(Path(folder, "large.jsonl"), itertools.chain(first, conversations), **keys)
        for name, template in templates.items():
            own, alike = (measure(_ours, SMOLLM, file, template) for file in (large, small))
            assert (own.value, alike.value) == (OUR_COUNT, PEER_COUNT)
            peer = max(measure(_trl, SMOLLM, small, template, processes).value for processes in {None, CORES})
            results[name] = {
                "a second": own.value / own.seconds,
                "a second, of TRL's share": alike.value / alike.seconds,
                "TRL a second": peer,
                "x TRL": own.value / own.seconds / peer,
                "x TRL, on its share": alike.value / alike.seconds / peer,
                "peak MB": own.peak_mb,
            }
    return results


def preparing(flags: Any) -> Results:
    templates = {"conversations, SmolLM2's template": load_tokenizer(SMOLLM).chat_template}
    templates["conversations, Qwen3's template"] = _qwen3()
    return _against_trl(_conversations(_pairs(flags.pairs), OUR_COUNT, (2, 6)), templates)


def preparing_tools(flags: Any) -> Results:
    tools = [_tool("translate", "Translates a text.", "text", "language"), _tool("define", "Explains a word.", "word")]
    templates = {"conversations with tools, Qwen3's template": _qwen3()}
    return _against_trl(_tool_uses(_pairs(flags.pairs), OUR_COUNT), templates, tools=tools)


def _plain_loss(model: Any, tokenizer: Any, conversations: list[list[dict]]) -> float:
    """One answer at a time, after its prompt, with no part of this package."""
    total, tokens = 0.0, 0
    for messages in conversations:
        for at in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
            answer = tokenizer(messages[at]["content"] + tokenizer.eos_token)["input_ids"]
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
            tokens += len(answer)
    return total / tokens


@torch.no_grad()
def _judge(name: str, conversations: list[list[dict]]) -> dict[str, float]:
    import sacrebleu
    from transformers import AutoModelForCausalLM

    tokenizer, model = load_tokenizer(SMOLLM), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [each[:1] for each in conversations]
    settings = {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, **settings)
    new = model.generate(**batch, max_new_tokens=80, do_sample=False)[:, batch["input_ids"].shape[1] :]
    answers, references = (
        tokenizer.batch_decode(new, skip_special_tokens=True),
        [each[1]["content"] for each in conversations],
    )
    return {
        "plain loop's loss": _plain_loss(model, tokenizer, conversations),
        "% that stop": 100 * (new == tokenizer.eos_token_id).any(1).float().mean().item(),
        "chrF": sacrebleu.corpus_chrf(answers, [references]).score,
    }


def tuning(flags: Any) -> Results:
    pairs, results = _pairs(flags.pairs), {}
    held_out = list(_conversations(pairs[-1000:], 32, (2, 2)))
    results["SmolLM2-135M-Instruct as it comes"] = in_process(_judge, SMOLLM, held_out)
    with tempfile.TemporaryDirectory() as folder:
        train = _write(Path(folder, "train.jsonl"), _conversations(pairs[:-1000], 120, (2, 2)))
        data = ["--train_data_files", train, "--eval_data_files", _write(Path(folder, "test.jsonl"), held_out)]
        common = f"--chat --tokens_per_step 1000 --max_tokens 1200 --num_train_epochs 1 --token_cache_dir {folder} "
        common += "--save_strategy no --report_to none --use_cpu --dtype float32"
        for name, more in ("in full", "--learning_rate 1e-4"), ("with LoRA", "--lora_r 16 --learning_rate 1e-3"):
            output = f"{folder}/{name}"
            words = ["--model_name_or_path", SMOLLM, *data, *f"{common} {more}".split(), "--output_dir", output]
            subprocess.run([sys.executable, "-m", "hf_multifile", "train", *words], check=True, capture_output=True)
            loss, found = (
                json.loads(Path(output, "eval_results.json").read_text())["eval_loss"],
                in_process(_judge, output, held_out),
            )
            results[f"tuned {name}"] = {
                "eval_loss": loss,
                **found,
                "difference": abs(loss - found["plain loop's loss"]),
            }
    return results
