"""Makes a saved model usable as it was trained: with its tokenizer, its chat template and the tokens that stop it."""

import logging
from pathlib import Path
from typing import Any

from hf_multifile.chat.probing import ProbedTemplate
from hf_multifile.compat import wrapped
from hf_multifile.data.collators import MASKED_ROWS
from hf_multifile.data.models import bare
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.data.rows import Rows, table_of
from hf_multifile.data.source import Source
from hf_multifile.errors import printable

logger = logging.getLogger(__name__)


def sources_in(dataset: Any) -> list[Source]:
    """List the sources of one of our datasets, also inside a stream or a wrapper such as `Subset`."""
    rows = next((each for each in (dataset, *wrapped(dataset, "dataset")) if isinstance(each, Rows)), None)
    sources = [] if rows is None else table_of(rows).sources
    return [source for source in sources if source.documents.corpus.tokenizers]  # a pickled copy has none


def save_tokenizers(dataset: Any, folder: Path) -> None:
    """Save the dataset's tokenizer. If the targets of pairs have another vocabulary, theirs goes into a subfolder."""
    for source in sources_in(dataset)[:1]:
        first, last = source.documents.corpus.tokenizers[0], source.documents.corpus.tokenizers[-1]
        try:
            first.save_pretrained(folder)
            if last is not first and last.get_vocab() != first.get_vocab():
                last.save_pretrained(folder / "target_tokenizer")
        except NotImplementedError:  # the weights must be saved all the same
            logger.warning(f"{type(first).__name__} cannot be saved, since it has no save_vocabulary().")


def set_up_for_inference(dataset: Any, model: Any, processing_class: Any) -> None:
    """Give the tokenizers the chat template of the rows, and let the model stop at the tokens that end them.

    The objects themselves change, so that they are right however they are saved or used afterwards.
    """
    for source in _chat_sources(dataset):
        plain, with_tools = source.template.as_written
        for owner in (source.documents.corpus.tokenizers[0], processing_class):
            own = getattr(owner, "chat_template", plain)  # a text, or several by name
            texts = (
                [own.get("default"), own.get("tool_use", own.get("default"))] if isinstance(own, dict) else [own] * 2
            )
            if owner is not None and texts != [plain, with_tools]:
                owner.chat_template = plain if plain == with_tools else {"default": plain, "tool_use": with_tools}
    if (ids := stop_ids(dataset, model)) != own_stop_ids(model):
        model.generation_config.eos_token_id = ids if len(ids) > 1 else ids[0]


def own_stop_ids(model: Any) -> list[int]:
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def stop_ids(dataset: Any, model: Any) -> list[int]:
    """Return the ids at which the model stops now, and then those that end a text or a turn in the rows."""
    ids = own_stop_ids(model)
    if getattr(model, "generation_config", None) is not None:
        ids += [id_ for source in sources_in(dataset)[:1] for id_ in _end_of_text(source)] + turn_end_ids(dataset)
    return list(dict.fromkeys(ids))


def turn_end_ids(dataset: Any) -> list[int]:
    """Return the ids that end an answer or its tool calls."""
    return [id_ for source in _chat_sources(dataset) for stop in _stops(source) for id_ in _ids_of(stop, source)]


def ends_without_id(dataset: Any) -> list[str]:
    """Return each text that ends an answer although it is no token. Generating can stop only at a token."""
    stops = ((stop, source) for source in _chat_sources(dataset) for stop in _stops(source)[:1])
    return list(dict.fromkeys(stop for stop, source in stops if not _ids_of(stop, source)))


def require_stop(dataset: Any, model: Any) -> None:
    """Refuse to train a model that could not be saved so that it stops."""
    for source in sources_in(dataset):
        if source.kind.has_target_text and not _end_of_text(source):
            raise ValueError(
                "The targets' tokenizer has no EOS and puts nothing after a text, so the model would never stop. "
                'Give it one, as with tokenizer.add_special_tokens({"eos_token": "</s>"}).'
            )
    if not any(source.uses_template for source in _chat_sources(dataset)):
        return
    for text in ends_without_id(dataset):
        remedy = "Let the template print {{ eos_token }} after each answer."
        if text.strip():
            remedy += (
                f" Or call tokenizer.add_tokens({text!r}, special_tokens=True) and "
                "model.resize_token_embeddings(len(tokenizer)) before you make the dataset."
            )
        cause = f"The chat template ends an answer with {text!r}, which is no token, so the model would never stop"
        raise ValueError(printable(f"{cause}. {remedy}"))
    ends = turn_end_ids(dataset)
    if (
        hasattr(model, "peft_config")
        and ends
        and hasattr(bare(model), "generate")
        and ends[0] not in own_stop_ids(model)
    ):
        raise ValueError(
            f"The chat template ends an answer with the id {ends[0]}, at which the base model does not stop. Saved "
            "adapters take their stop tokens from the base model, so they would never stop. Set "
            f"model.generation_config.eos_token_id = {stop_ids(dataset, model)} before training, and afterwards save "
            "model.merge_and_unload(). Or let the template print {{ eos_token }} after each answer."
        )


def _chat_sources(dataset: Any) -> list[ChatSource]:
    return [source for source in sources_in(dataset) if isinstance(source, ChatSource) and source.template.as_written]


def _stops(source: ChatSource) -> list[str]:
    return ProbedTemplate(source.documents.corpus.tokenizers[0], source.template, has_tools=False).stops


def _ids_of(stop: str, source: ChatSource) -> list[int]:
    """Return the ids that show that this text has been written: its last one if that is an added token, or its only."""
    tokenizer = source.documents.corpus.tokenizers[0]
    bare_ids, spaced_ids = tokenizer([stop, f" {stop}"], add_special_tokens=False)["input_ids"]
    if not (stop.strip() and bare_ids) or (bare_ids[-1] == tokenizer.unk_token_id and tokenizer.unk_token not in stop):
        return []
    if bare_ids[-1] in tokenizer.added_tokens_decoder:
        return bare_ids[-1:]
    return bare_ids + (spaced_ids if len(spaced_ids) == 1 else []) if len(bare_ids) == 1 else []


def _end_of_text(source: Source) -> list[int]:
    """Return the id that ends a document or a target, if there is one."""
    tokenizer = source.documents.corpus.tokenizers[-1]
    ends = (tokenizer.eos_token_id, getattr(tokenizer, "sep_token_id", None))
    return [] if source.kind == MASKED_ROWS else [id_ for id_ in ends if id_ is not None][:1]
