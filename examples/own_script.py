"""Trains a causal model with the stock Trainer, as a start for a script of your own.

python examples/own_script.py --model_name_or_path distilbert/distilgpt2 --train_data_files "corpus/*.txt" \
    --block_size 128 --output_dir runs/own
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from hf_multifile import DataArguments, ExactStepsCallback

parser = HfArgumentParser((DataArguments, TrainingArguments))
parser.add_argument("--model_name_or_path", required=True, help="Train this model.")
data, args, flags = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(flags.model_name_or_path)
model = AutoModelForCausalLM.from_pretrained(flags.model_name_or_path, dtype="float32")
train, evaluation = data.build(tokenizer, config=model.config, seed=args.seed)
callbacks = [ExactStepsCallback()]  # it takes the number of steps from the real dataloader
trainer = Trainer(model, args, data.collator(train), train, evaluation, processing_class=tokenizer, callbacks=callbacks)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
