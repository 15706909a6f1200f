"""Train a translation model, validate it each epoch, and translate files with beam search.

Fine-tune:     --model_name_or_path google-t5/t5-small --source_prefix "translate English to German: "
From scratch:  --tokenizer_name subwords, or for whole words --source_vocab vocab.en --target_vocab vocab.de
and then:      --train_data_files train.en --train_target_files train.de --eval_data_files val.en
               --eval_target_files val.de --predict_files "test/*.en" --max_tokens 4096 --output_dir runs/mt
"""

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sacrebleu
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    HfArgumentParser,
    IntervalStrategy,
    MarianConfig,
    MarianMTModel,
    Seq2SeqTrainingArguments,
    set_seed,
)

from hf_multifile import Batching, DataArguments, MultiFileSeq2SeqTrainer, tokenizer_from_vocab
from hf_multifile.data.references import read_references


@dataclass
class ModelArguments:
    model_name_or_path: str | None = field(default=None, metadata={"help": "Fine-tune or translate with this."})
    tokenizer_name: str | None = field(default=None, metadata={"help": "Train from scratch with this tokenizer."})
    source_vocab: str | None = field(default=None, metadata={"help": "Train from scratch on this file of words."})
    target_vocab: str | None = field(default=None, metadata={"help": "Give the targets their own file of words."})
    source_lang: str | None = field(default=None, metadata={"help": "Set the input language, such as en_XX."})
    target_lang: str | None = field(default=None, metadata={"help": "Set the target language, such as de_DE."})
    max_source_length: int | None = field(default=None, metadata={"help": "Limit the inputs. Default: --block_size."})
    max_target_length: int | None = field(default=None, metadata={"help": "Limit the targets. Default: as the inputs."})
    d_model: int = field(default=512, metadata={"help": "Give a new model this width."})
    layers: int = field(default=6, metadata={"help": "Give a new encoder and decoder this many layers each."})
    heads: int = field(default=8, metadata={"help": "Give a new model this many attention heads."})
    dropout: float = field(default=0.1, metadata={"help": "Give a new model this dropout rate."})
    lr_scale: float = field(default=1.0, metadata={"help": "A new model's peak rate is this / sqrt(d_model * warmup)."})
    predict_files: list[str] | None = field(default=None, metadata={"help": "Translate these files at the end."})
    loss_by_source: bool = field(default=False, metadata={"help": "Log a training loss for each source of a mix."})
    deduplicate: bool = field(
        default=False, metadata={"help": "Train on each pair once, and on none that is evaluated."}
    )
    on_changed_data: Literal["error", "continue", "never"] = field(
        default="error", metadata={"help": "Refuse to resume on changed data, or continue with what is not yet seen."}
    )


def from_scratch(model_args: ModelArguments, args: Seq2SeqTrainingArguments, max_length: int) -> tuple[Any, Any, Any]:
    """Return a new Transformer (Vaswani et al., 2017) and its two tokenizers. Put the paper's schedule into `args`."""
    if model_args.tokenizer_name:
        source = target = AutoTokenizer.from_pretrained(model_args.tokenizer_name)
    else:
        source = tokenizer_from_vocab(model_args.source_vocab)
        target = tokenizer_from_vocab(model_args.target_vocab or model_args.source_vocab)
    size = {"layers": model_args.layers, "attention_heads": model_args.heads, "ffn_dim": 4 * model_args.d_model}
    pad = max(len(source), len(target))  # Marian has one padding id for both embeddings, so no word may have it
    config = MarianConfig(
        vocab_size=pad + 1,
        pad_token_id=pad,
        d_model=model_args.d_model,
        dropout=model_args.dropout,
        activation_function="relu",
        scale_embedding=True,
        init_std=model_args.d_model**-0.5,
        share_encoder_decoder_embeddings=model_args.target_vocab is None,
        max_position_embeddings=max(max_length, args.generation_max_length),
        decoder_start_token_id=target.eos_token_id,
        eos_token_id=target.eos_token_id,
        forced_eos_token_id=target.eos_token_id,
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in size.items()},
    )
    args.warmup_steps = args.warmup_steps or 4000
    if args.warmup_steps < 1:
        raise SystemExit("From scratch the peak rate follows from --warmup_steps, so give it in steps.")
    args.lr_scheduler_type, args.adam_beta2, args.adam_epsilon = "inverse_sqrt", 0.98, 1e-9
    args.learning_rate = model_args.lr_scale * (model_args.d_model * args.warmup_steps) ** -0.5
    return MarianMTModel(config), source, target


def pretrained(model_args: ModelArguments) -> tuple[Any, Any, Any]:
    """Return a saved model, the tokenizer of its inputs, and that of its targets."""
    name = model_args.model_name_or_path
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    source = AutoTokenizer.from_pretrained(name)
    if (model_args.source_lang or model_args.target_lang) and not hasattr(source, "src_lang"):
        raise SystemExit(f"{type(source).__name__} marks no languages. Leave out --source_lang and --target_lang.")
    if model_args.source_lang:
        source.src_lang = model_args.source_lang
    if model_args.target_lang:
        source.tgt_lang = model_args.target_lang
    if getattr(source, "tgt_lang", None):
        marks = source(text_target="")["input_ids"]  # the language stands before EOS, or in the first mBART after it
        if marks[0] == source.eos_token_id:
            model.generation_config.decoder_start_token_id = marks[-1]
        else:
            model.generation_config.forced_bos_token_id = marks[0]
    own = Path(name, "target_tokenizer")
    return model, source, AutoTokenizer.from_pretrained(own) if own.is_dir() else source


def write_translations(dataset: Any, texts: list[str], folder: Path) -> None:
    """Write one file for each input file, in which line n translates line n."""
    files: dict[str, dict[int, str]] = defaultdict(dict)
    for row, text in enumerate(texts):
        ((file, line),) = dataset.locate(row)
        files[file][line] = " ".join(text.split())
    folder.mkdir(parents=True, exist_ok=True)
    for number, (file, lines) in enumerate(files.items()):
        text = "".join(lines.get(line, "") + "\n" for line in range(1, max(lines) + 1))
        (folder / f"{number}-{Path(file.replace('::', '/')).name}.txt").write_text(text, encoding="utf-8")


def main() -> None:
    parser = HfArgumentParser((ModelArguments, DataArguments, Batching, Seq2SeqTrainingArguments))
    parser.set_defaults(pairs=True, block_size=256, generation_num_beams=4, generation_max_length=256)
    parser.set_defaults(
        predict_with_generate=True, label_smoothing_factor=0.1, eval_strategy=None, save_strategy="epoch"
    )
    flags = vars(parser.parse_args())
    validates = flags["train_data_files"] and (flags["eval_data_files"] or flags["validation_split_percentage"])
    strategy = flags["eval_strategy"]
    flags["eval_strategy"] = strategy or ("epoch" if validates or flags["train_data_config"] else "no")
    model_args, data_args, batching, args = parser.parse_dict(flags)
    if sum(map(bool, (model_args.model_name_or_path, model_args.tokenizer_name, model_args.source_vocab))) != 1:
        parser.error("Give exactly one of --model_name_or_path, --tokenizer_name and --source_vocab.")
    data_args.block_size = model_args.max_source_length or data_args.block_size
    longest = model_args.max_target_length or data_args.block_size
    set_seed(args.seed)
    if model_args.model_name_or_path:
        model, source, target = pretrained(model_args)
    else:
        model, source, target = from_scratch(model_args, args, max(longest, data_args.block_size))

    def decode(ids: np.ndarray) -> list[str]:
        rows = [row[(row >= 0) & (row < len(target))].tolist() for row in ids]
        marks = set(target.all_special_ids) - {target.unk_token_id}  # an unknown word still counts against BLEU
        return [target.decode([id_ for id_ in row if id_ not in marks]) for row in rows]

    references_of = functools.cache(read_references)

    def bleu(prediction: Any) -> dict[str, float]:
        references = references_of(trainer.eval_dataset)  # a change of the data may have narrowed it
        return {"bleu": sacrebleu.corpus_bleu(decode(prediction.predictions), [references], force=True).score}

    train = evaluation = sources = None
    has_data = data_args.train_data_files or data_args.eval_data_files or data_args.train_data_config
    if has_data or not model_args.predict_files:
        seed = args.seed if args.data_seed is None else args.data_seed
        train, evaluation = data_args.build(
            source, target_tokenizer=target, seed=seed, deduplicate=model_args.deduplicate, max_target_length=longest
        )
    if model_args.predict_files:
        files = {"train_data_files": None, "eval_data_files": model_args.predict_files, "eval_target_files": None}
        columns = (data_args.columns or ["source"])[:1]
        every_row = {"max_eval_samples": None, "validation_split_percentage": None, "filters": None}
        inputs = dataclasses.replace(data_args, **files, **every_row, train_data_config=None, columns=columns)
        _, sources = inputs.build(source)
        len(sources)  # a bad line or one that is too long must not wait for the end of training
    if evaluation is not None and args.predict_with_generate:
        references_of(evaluation)  # nor must a target that cannot be read again
    if evaluation is None and not strategy:  # a config file may name no evaluation data
        args.eval_strategy, args.do_eval = IntervalStrategy.NO, False
    trainer = MultiFileSeq2SeqTrainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=evaluation,
        compute_metrics=bleu if args.predict_with_generate else None,
        batching=batching,
        loss_by_source=model_args.loss_by_source,
        on_changed_data=model_args.on_changed_data,
    )
    if train is not None:
        trainer.accelerator.print(train.report)
        trainer.save_metrics("train", trainer.train().metrics)
        trainer.save_model()
        trainer.save_state()
    if trainer.eval_dataset is not None:
        trainer.save_metrics("eval", trainer.evaluate())
    if sources is not None:
        args.predict_with_generate = True
        texts = decode(trainer.predict(sources).predictions)
        if args.should_save:
            write_translations(sources, texts, Path(args.output_dir, "translations"))


if __name__ == "__main__":
    main()
