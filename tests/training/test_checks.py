"""Tests models and modes that do not fit the rows: by their kind, their positions or their embedding."""

import os
import types

import peft
import pytest
import torch
import transformers
from accelerate import DistributedType
from helpers import MASK, VOCABULARY, Trace, arguments, jsonl, number_tokenizer, tiny_model, write
from scenarios import corpus, dataset_for, row_losses
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Trainer

from hf_multifile import ExactStepsCallback, MultiFileDataset, MultiFilePairDataset, MultiFileTrainer, mix


def model_of(kind, positions=16, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, max_position_embeddings=positions, **sizes | settings
    )
    auto = transformers.AutoModelForMaskedLM if kind == "roberta" else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def train(model, data, kind=MultiFileTrainer, **options):
    args, callbacks = arguments(max_steps=1), [ExactStepsCallback()]
    trainer = kind(model, args, data.collator(**options), data, callbacks=callbacks)
    assert trainer.train().global_step == 1
    return trainer


@pytest.fixture
def said(caplog):
    return lambda: [record.message for record in caplog.records if record.funcName == "check_model"]


@pytest.mark.parametrize("kind", [Trainer, MultiFileTrainer])
@pytest.mark.parametrize("form", ["whole", "split", "mix", "stream"])
def test_too_few_positions_are_named_before_the_model_fails(kind, form, said):
    data = corpus(block_size=17)
    forms = {"whole": data, "split": data.train_test_split(2)["train"], "mix": mix([data]), "stream": data.stream()}
    with pytest.raises((IndexError, RuntimeError)):
        train(model_of("gpt2"), forms[form], kind)
    (message,) = said()
    assert "up to 17 tokens, but GPT2LMHeadModel is made for 16 positions" in message and message.endswith("to 16.")


def test_rotary_positions_go_on_with_one_warning(said):
    data = corpus(block_size=17)
    assert train(model_of("llama"), data).evaluate(data)["eval_loss"] > 0 and len(said()) == 1


def test_rows_that_fit_get_no_warning(said):
    train(model_of("gpt2"), corpus(block_size=16))
    train(model_of("gpt2"), corpus(longest=15, block_size=4096, chunking="split"))
    train(model_of("llama", rope_scaling={"rope_type": "linear", "factor": 2.0}), corpus(block_size=32))
    train(tiny_model("bloom"), corpus())
    train(tiny_model("t5"), dataset_for("t5"))
    assert said() == []


def test_padding_takes_positions_too(said):
    train(model_of("llama"), corpus(longest=15, block_size=40, chunking="split"), pad_to_max_length=True)
    assert "up to 40 tokens" in said()[0]


def test_a_collator_of_the_users_own_need_not_say_how_it_pads(said):
    class Own:
        padding = "max_length"

        def __call__(self, items):
            return transformers.default_data_collator(items)

    trainer = Trainer(tiny_model(), arguments(max_steps=1), Own(), corpus(), callbacks=[ExactStepsCallback()])
    assert trainer.train().global_step == 1 and said() == []


def test_roberta_has_two_positions_fewer_than_it_states(said):
    train(model_of("roberta"), corpus(block_size=14, mlm=True))
    assert said() == []
    with pytest.raises((IndexError, RuntimeError)):
        train(model_of("roberta"), corpus(block_size=15, mlm=True))
    assert "made for 14 positions" in said()[0]


def test_a_larger_tokenizer_is_named_and_may_still_work(said):
    larger, model = number_tokenizer(size=VOCABULARY + 1), tiny_model()
    train(model, corpus(tokenizer=larger))
    data = MultiFileDataset(write("last.jsonl", jsonl([[VOCABULARY] * 9])), larger, 4)
    with pytest.raises(IndexError):
        MultiFileTrainer(tiny_model(), arguments()).evaluate(data)
    assert [message.endswith("model.resize_token_embeddings(101).") for message in said()] == [True, True]
    model.resize_token_embeddings(101)
    train(model, data)
    assert len(said()) == 2


@pytest.mark.parametrize("source_size, words", [(VOCABULARY, "targets' tokenizer has 101"), (101, "embeds 100")])
def test_a_larger_tokenizer_of_pairs(source_size, words, said):
    source, target = number_tokenizer(size=source_size), number_tokenizer(size=101)
    train(tiny_model("t5"), MultiFilePairDataset(write("p.tsv", "5\t6\n"), source, 4, target_tokenizer=target))
    (message,) = said()
    assert words in message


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
@pytest.mark.mostly_slow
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


class Renamed(transformers.GPT2LMHeadModel):
    pass


class Unlisted(torch.nn.Module):
    """A causal model that transformers knows nothing of."""

    def __init__(self):
        super().__init__()
        self.inner, self.config = tiny_model(), transformers.PretrainedConfig()

    def forward(self, input_ids, attention_mask=None, labels=None):
        return self.inner(input_ids, attention_mask=attention_mask, labels=labels)


def mistral3():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "mistral", "vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.3}
    vision = {"model_type": "pixtral", "head_dim": 8}
    config = transformers.Mistral3Config(vision_config=sizes | vision, text_config=sizes | text, image_token_index=MASK)
    return transformers.Mistral3ForConditionalGeneration(config)


def bart():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "dropout": 0.0}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=VOCABULARY, **sizes))


def next_token_loss(model, dataset, smoothing=0.0):
    return row_losses(model.eval(), dataset.collator()(list(dataset)), "gpt2", smoothing).mean().item()


UNDER_OTHER_NAMES = {
    "subclass": (lambda: Renamed(tiny_model().config), {}),
    "compiled": (tiny_model, {"torch_compile": True, "torch_compile_backend": "eager"}),
    "text and vision": (mistral3, {}),
    "unlisted": (Unlisted, {}),
}


@pytest.mark.parametrize("name", UNDER_OTHER_NAMES)
def test_label_smoothing_scores_the_next_token_whatever_the_class(name, monkeypatch):
    monkeypatch.setattr("os.environ", os.environ.copy())  # the arguments leave the compiler's settings there
    make, settings = UNDER_OTHER_NAMES[name]
    dataset, model = dataset_for("gpt2"), make()
    expected = pytest.approx(next_token_loss(model, dataset, 0.1), abs=1e-5)
    args = arguments(batch=99, epochs=1, learning_rate=0.0, label_smoothing_factor=0.1, **settings)
    with torch.compiler.set_stance("force_eager"):  # the wrapper matters here, and compiling takes seconds
        with pytest.raises(ValueError, match="With label smoothing, Trainer does not shift.*Use MultiFileTrainer"):
            Trainer(model, args, dataset.collator(), dataset, callbacks=[ExactStepsCallback()]).train()
        assert MultiFileTrainer(model, args, train_dataset=dataset).train().training_loss == expected
        assert MultiFileTrainer(model, args).evaluate(dataset)["eval_loss"] == expected


@pytest.mark.parametrize("kind", [Trainer, MultiFileTrainer])
def test_a_model_that_does_not_shift_its_labels_is_refused(kind):
    with pytest.raises(ValueError, match="BartForCausalLM does not shift its labels.*compute_loss_func"):
        train(bart(), corpus(), kind)
    with pytest.raises(ValueError, match="does not shift its labels"):
        MultiFileTrainer(bart(), arguments()).evaluate(corpus())
    for collator in None, transformers.DataCollatorForLanguageModeling(number_tokenizer(), mlm=False):
        with pytest.raises(ValueError, match="does not shift its labels"):
            kind(bart(), arguments(), collator, corpus(), callbacks=[ExactStepsCallback()]).train()


@pytest.mark.parametrize("kind", [Trainer, MultiFileTrainer])
@pytest.mark.parametrize("way", ["smoothing", "function", "method"])
def test_such_a_model_trains_with_a_loss_that_shifts(kind, way):
    def shifted(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    class Shifting(kind):
        def compute_loss(self, model, inputs, **options):
            return shifted(model(inputs["input_ids"]), inputs["labels"])

    dataset, model, smoothing = dataset_for("gpt2"), bart(), 0.1 * (way == "smoothing")
    expected = next_token_loss(model, dataset, smoothing)
    trainer = (Shifting if way == "method" else kind)(
        model,
        arguments(batch=99, epochs=1, label_smoothing_factor=smoothing),
        dataset.collator(),
        dataset,
        compute_loss_func=shifted if way == "function" else None,
        callbacks=[ExactStepsCallback()],
    )
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)


def test_a_model_that_shifts_its_labels_twice_is_refused():
    """Moshi does so in transformers 4.57."""

    class Twice(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels, attention_mask=None):
            return super().forward(input_ids[:, :-1], labels=labels[:, 1:])

    with pytest.raises(ValueError, match="Twice does not shift its labels by one"):
        train(Twice(tiny_model().config), corpus())


def test_a_loss_that_takes_no_notice_of_the_labels_is_the_users_own():
    class Own(torch.nn.Linear):
        def forward(self, input_ids, labels, attention_mask=None):
            logits = super().forward(input_ids[..., None].float())
            return {"loss": 1 + logits.square().mean(), "logits": logits}

    assert train(Own(1, 2), corpus()).evaluate(corpus())["eval_loss"] > 1


def test_a_batch_one_token_wide_needs_no_logits():
    class Fused(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels, attention_mask=None):
            return {"loss": super().forward(input_ids, labels=labels).loss, "logits": None}

    dataset, model = corpus(5, block_size=1), Fused(tiny_model().config)
    trainer = MultiFileTrainer(model, arguments(epochs=1, logging_nan_inf_filter=False), train_dataset=dataset)
    assert trainer.train().training_loss == 0 == trainer.evaluate(dataset)["eval_tokens"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("flatten", [False, True])
def test_rounding_that_goes_by_the_whole_batch_is_no_leak(flatten):
    """As int8 does with its outliers, each layer rounds its input by the largest values in the whole batch."""

    def rounded(module, inputs):
        step = inputs[0].abs().flatten(0, -2).amax(0) / 20
        return (inputs[0] / step).round() * step

    dataset, models = corpus(chunking="pack"), [tiny_model("llama"), tiny_model("bloom")]
    for module in (module for model in models for module in model.modules() if isinstance(module, torch.nn.Linear)):
        module.register_forward_pre_hook(rounded)
    assert dataset.collator(model=models[0], flatten=flatten)
    with pytest.raises(ValueError, match='Leave out chunking="pack"'):
        dataset.collator(model=models[1], flatten=flatten)


def test_a_model_that_counts_positions_from_2_is_refused_for_packed_rows():
    with pytest.raises(ValueError, match="attend to or shift each other"):
        corpus(chunking="pack").collator(model=roberta(AutoModelForCausalLM, is_decoder=True, initializer_range=0.3))


def test_the_advice_on_packing_fits_the_batch():
    dataset = corpus(chunking="pack")
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    hybrid = model_of("lfm2", num_key_value_heads=2, initializer_range=0.3, **layers)
    with pytest.raises(ValueError, match=r'other. Leave out chunking="pack". Or, .* hybrid .*\(flatten=True\).$'):
        train(hybrid, dataset)
    with pytest.raises(ValueError, match='packed .*. Leave out chunking="pack".$'):
        train(hybrid, dataset, flatten=True)

    def with_a_mask(items):
        batch = dataset.collator()(items)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    with pytest.raises(ValueError, match=r"other. Use the dataset's collator\(\).$"):
        MultiFileTrainer(tiny_model("llama"), arguments(), with_a_mask, dataset).train()


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_virtual_tokens_are_refused_for_packed_rows_alone(method):
    model = peft.get_peft_model(tiny_model("llama"), method(task_type="CAUSAL_LM", num_virtual_tokens=2))
    train(model, corpus())
    with pytest.raises(ValueError, match='Leave out chunking="pack"'):
        train(model, corpus(chunking="pack"))


def test_pipeline_parallelism_is_refused():
    model = tiny_model()
    model.config.distributed_config = types.SimpleNamespace(pp_size=2)  # where `from_pretrained` leaves it
    with pytest.raises(ValueError, match="pipeline"):
        MultiFileTrainer(model, arguments())


def test_xla_is_refused(monkeypatch):
    monkeypatch.setattr("accelerate.Accelerator.distributed_type", DistributedType.XLA)
    with pytest.raises(ValueError, match="XLA devices"):
        MultiFileTrainer(tiny_model(), arguments())


@pytest.mark.parametrize(
    "settings, name",
    [
        ({"batch_eval_metrics": True}, "batch_eval_metrics"),
        ({"eval_do_concat_batches": False}, "eval_do_concat_batches"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
    ],
)
def test_a_mode_that_cannot_be_right_is_refused(settings, name):
    with pytest.raises(ValueError, match=name):
        MultiFileTrainer(tiny_model(), arguments(**settings))
