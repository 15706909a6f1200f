"""Defines the datasets of text, of pairs and of conversations. Their constructors check options and list files."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.cursor import Take
from hf_multifile.cache.folder import cache_root
from hf_multifile.cache.tokenize import ChatPieceBuilder, PieceBuilder
from hf_multifile.chat.columns import conversation_shape
from hf_multifile.chat.probing import answer_header
from hf_multifile.chat.template import ChatTemplate
from hf_multifile.checks import require, strict
from hf_multifile.data.collators import CAUSAL_ROWS, MASKED_ROWS, PACKED_ROWS, PAIR_ROWS
from hf_multifile.data.documents import Conversations, Pairs, Texts
from hf_multifile.data.record_rows import ChatSource, PairSource
from hf_multifile.data.rows import Rows
from hf_multifile.data.stream import RowStream
from hf_multifile.data.text_rows import TextSource
from hf_multifile.options import (
    CacheOptions,
    ChatOptions,
    ChunkingName,
    Columns,
    Exclude,
    FormatName,
    OnBad,
    PairOptions,
    Parts,
    Patterns,
    Reader,
    ReadOptions,
    RowOptions,
    SampleBy,
    TooLong,
    TrainOn,
    describes,
    options_from,
)
from hf_multifile.reading.glob import DataFiles, list_files
from hf_multifile.reading.reader import PartReader, RecordShape
from hf_multifile.tokens.tokenizer import languages_of, load

logger = logging.getLogger(__name__)


@describes(RowOptions, ReadOptions, CacheOptions)
class MultiFileDataset(Rows):
    """Serves the files that `data_files` matches as rows of at most `block_size` token ids.

    The constructor lists the files and reads none. The first `len()`, item or `prepare()` tokenizes what the cache
    lacks. A document's ids are exactly `tokenizer(document, add_special_tokens=False)["input_ids"]`.

    Args:
        data_files: a glob, path, folder, fsspec URL or `"archive::pattern"`, or a list of them.
        tokenizer: a transformers tokenizer, or a name or folder for `AutoTokenizer`.
        block_size: the longest row, special tokens included.
        take_tokens: use a seeded part of the files with this many tokens, and read little more than that.
        take_seed: the seed that picks that part.
    """

    @strict
    def __init__(
        self,
        data_files: DataFiles,
        tokenizer: Any,
        block_size: int,
        *,
        chunking: ChunkingName = "concat",
        overlap: int = 0,
        drop_remainder: bool = True,
        mlm: bool = False,
        add_eos: bool = True,
        min_tokens: int | float = 1,
        take_tokens: int | None = None,
        take_seed: int = 0,
        sample_by: SampleBy | None = None,
        text_column: str = "text",
        delimiter: str | None = None,
        file_format: FormatName | None = None,
        encoding: str = "utf-8",
        field: str | None = None,
        exclude: Exclude | None = None,
        filters: Any = None,
        text_template: str | None = None,
        on_bad_record: OnBad = "error",
        on_bad_file: OnBad = "error",
        storage_options: Mapping | str | None = None,
        reader: Reader | None = None,
        reader_version: Any = None,
        token_cache_dir: str | os.PathLike | None = None,
        overwrite_cache: bool = False,
        num_proc: int | None = None,
    ) -> None:
        sample_by = sample_by or ("document" if chunking in ("concat", "pack") else "line")
        rows, reading = options_from(RowOptions, locals()), options_from(ReadOptions, locals())
        cache = options_from(CacheOptions, locals())
        require(block_size > overlap, "block_size", f"more than overlap ({overlap})", block_size)
        require(take_tokens is None or take_tokens >= 1, "take_tokens", "at least 1", take_tokens)
        take = None if take_tokens is None else Take(take_tokens, take_seed)
        tokenizers = [load(tokenizer)]
        part_reader = PartReader(reading, RecordShape([text_column]))
        files = list_files(data_files, None, reading, cache_root(cache.token_cache_dir))
        corpus = Corpus(files, tokenizers, part_reader, cache, PieceBuilder, take)
        unmasked = PACKED_ROWS if rows.chunking == "pack" else CAUSAL_ROWS
        documents = Texts(corpus, rows.mlm, rows.add_eos)
        super().__init__(TextSource(documents, MASKED_ROWS if rows.mlm else unmasked, (block_size,), rows))
        self.block_size = block_size
        if rows.add_eos and not rows.mlm and tokenizers[0].eos_token_id is None and not corpus.input_specials.suffix:
            raise ValueError(
                "add_eos has no EOS to add, and the tokenizer puts nothing after a text, so no token would mark where "
                "a document ends. Set tokenizer.eos_token, or pass add_eos=False."
            )

    @strict
    def stream(self, min_pool_size: int = 10_000, *, seed: int | None = 0) -> RowStream:
        """Return the rows as an endless shuffled stream that starts on a sample of at least `min_pool_size` of them."""
        return RowStream(self, min_pool_size, seed)


@describes(PairOptions, ReadOptions, CacheOptions)
class MultiFilePairDataset(Rows):
    """Serves pairs with `tokenizer(source)` as `input_ids`, and `tokenizer(text_target=target)` as `labels`.

    They come from lines of two tab-separated columns, from named `columns`, or from line-aligned `target_files`.
    One column gives rows without labels, for inference.

    Args:
        data_files: as for `MultiFileDataset`.
        tokenizer: a transformers tokenizer, or a name or folder for `AutoTokenizer`.
        max_length: the longest input or target, special tokens included.
        max_target_length: the longest target, if that is not `max_length`.
        target_files: files whose lines are the targets of the lines of `data_files`.
        target_tokenizer: the targets' own tokenizer, if they have one.
    """

    @strict
    def __init__(
        self,
        data_files: DataFiles,
        tokenizer: Any,
        max_length: int,
        *,
        max_target_length: int | None = None,
        target_files: Patterns | None = None,
        target_tokenizer: Any = None,
        columns: Columns | None = None,
        source_prefix: str | None = "",
        too_long: TooLong = "error",
        min_tokens: int | float = 1,
        sample_by: SampleBy | None = None,
        text_column: str = "text",
        delimiter: str | None = None,
        file_format: FormatName | None = None,
        encoding: str = "utf-8",
        field: str | None = None,
        exclude: Exclude | None = None,
        filters: Any = None,
        text_template: str | None = None,
        on_bad_record: OnBad = "error",
        on_bad_file: OnBad = "error",
        storage_options: Mapping | str | None = None,
        reader: Reader | None = None,
        reader_version: Any = None,
        token_cache_dir: str | os.PathLike | None = None,
        overwrite_cache: bool = False,
        num_proc: int | None = None,
    ) -> None:
        pairs, reading = options_from(PairOptions, locals()), options_from(ReadOptions, locals())
        cache = options_from(CacheOptions, locals())
        require(max_length > 0, "max_length", "positive", max_length)
        require(sample_by in (None, "line"), "sample_by", '"line" for pairs', sample_by)
        if target_files is not None and (columns or reader or filters):
            raise ValueError(
                "target_files are read line by line, so they do not go with columns=, reader= or filters=."
            )
        limits = max_length, max_length if max_target_length is None else max_target_length
        require(limits[1] > 0, "max_target_length", "positive", max_target_length)
        source = load(tokenizer)
        tokenizers = [source, source if target_tokenizer is None else load(target_tokenizer)]
        files = list_files(data_files, target_files, reading, cache_root(cache.token_cache_dir))
        part_reader = PartReader(reading, RecordShape(list(pairs.columns or ()) or None, is_pair=True))
        corpus = Corpus(files, tokenizers, part_reader, cache, partial(PieceBuilder, prefix=pairs.source_prefix))
        super().__init__(PairSource(Pairs(corpus, pairs.source_prefix), PAIR_ROWS, limits, pairs))
        self.max_length, self.max_target_length = limits
        if language := languages_of(source).get("src_lang"):  # such a tokenizer takes English for one that is not set
            own = languages_of(tokenizers[1])
            logger.warning(
                f"The inputs are marked as {language}, and the targets as {own.get('tgt_lang', own.get('src_lang'))}. "
                "If they are in other languages, set the tokenizer's src_lang and tgt_lang."
            )


@describes(ChatOptions, ReadOptions, CacheOptions)
class MultiFileChatDataset(Rows):
    """Serves conversations with the `input_ids` of `tokenizer.apply_chat_template`, and the answers as `labels`.

    A record has `messages`, ShareGPT's `conversations`, `instruction` and `output`, or `prompt` and `completion`. What
    is scored is what the model must write at inference, through the token that ends its turn. Any template will do.
    A conversation of which a part would be lost, as when the template does not print its tool calls, is a bad record.

    Args:
        data_files: as for `MultiFileDataset`.
        tokenizer: a transformers tokenizer, or a name or folder for `AutoTokenizer`.
        max_length: the longest row.
    """

    @strict
    def __init__(
        self,
        data_files: DataFiles,
        tokenizer: Any,
        max_length: int,
        *,
        train_on: TrainOn = "assistant",
        chunking: Literal["pack"] | None = None,
        too_long: TooLong = "error",
        ignore_parts: Parts | None = None,
        columns: Columns | None = None,
        chat_template: str | os.PathLike | None = None,
        template_kwargs: Mapping | str | None = None,
        sample_by: SampleBy | None = None,
        text_column: str = "text",
        delimiter: str | None = None,
        file_format: FormatName | None = None,
        encoding: str = "utf-8",
        field: str | None = None,
        exclude: Exclude | None = None,
        filters: Any = None,
        text_template: str | None = None,
        on_bad_record: OnBad = "error",
        on_bad_file: OnBad = "error",
        storage_options: Mapping | str | None = None,
        reader: Reader | None = None,
        reader_version: Any = None,
        token_cache_dir: str | os.PathLike | None = None,
        overwrite_cache: bool = False,
        num_proc: int | None = None,
    ) -> None:
        chat, reading = options_from(ChatOptions, locals()), options_from(ReadOptions, locals())
        cache = options_from(CacheOptions, locals())
        require(max_length > 1, "max_length", "at least 2", max_length)
        require(text_column == "text", "text_column", "left out for conversations, which take columns=", text_column)
        tokenizer = load(tokenizer)
        assert not isinstance(chat.template_kwargs, str)
        template = ChatTemplate(tokenizer, chat_template, chat.template_kwargs)
        new_builder = partial(ChatPieceBuilder, template=template, train_on=train_on, ignored=chat.ignore_parts or ())
        files = list_files(data_files, None, reading, cache_root(cache.token_cache_dir))
        corpus = Corpus(files, [tokenizer], PartReader(reading, conversation_shape(chat.columns)), cache, new_builder)
        kind = PACKED_ROWS if chat.chunking == "pack" else CAUSAL_ROWS
        header = None if train_on == "assistant" else answer_header(tokenizer, template)
        super().__init__(ChatSource(Conversations(corpus, header), kind, max_length, chat, template))
        self.max_length = max_length
