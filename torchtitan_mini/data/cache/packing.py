"""This module encodes documents into one array of tokens: for each, the BOS if there is one, the text, and the EOS.

A long document is encoded in chunks, so that it takes constant memory and uses all cores. Each chunk is encoded after a
little of the preceding text, whose tokens are then dropped. Chunks are cut only between two tokens, so the result
equals that of encoding the whole document.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from torchtitan_mini.data.chat.conversations import Conversation
from torchtitan_mini.data.chat.encode import SPECIAL_TOKEN_IN_TEXT, chat_encoder
from torchtitan_mini.data.chat.targets import any_of
from torchtitan_mini.data.readers.documents import Document
from torchtitan_mini.data.readers.rows import Completion, Ids, Row, characters_in, has_own_targets
from torchtitan_mini.data.sources.token_files import CONVERSATION_TOKEN
from torchtitan_mini.tokenizer.tokenizers import Tokenizer, usable_cores
from torchtitan_mini.utils.errors import UserError

CHUNK_CHARS = 1 << 16
# The tokenizers library slows down on long texts. The others are so fast that finding more cuts would cost noticeable
# time.
MAX_HUGGINGFACE_CHUNK_CHARS = 1 << 13
CONTEXT_CHARS = 128
CUT_SEARCH_CHARS = 1 << 11
CUTS_TO_TRY = 16
BATCH_CHARS_PER_CORE = 1 << 18
CHUNK_OVERHEAD_CHARS = 32  # This overhead keeps a batch of very short rows from taking more memory than others.
BATCHES_AT_ONCE = 2  # One batch keeps the cores busy while Python reads, joins or writes another.
WORD_END = re.compile(r"(?<=\S)\s")


class TextChunk(NamedTuple):
    """A TextChunk is a document, or a part of a long one. Its first `context_tokens` tokens are dropped."""

    text: Row
    context_tokens: int = 0
    is_first: bool = True
    is_last: bool = True


class Packed(NamedTuple):
    """Packed is the result of encoding a list of chunks."""

    tokens: np.ndarray
    lengths: list[int]
    """`lengths` has the number of tokens of each chunk."""
    dropped: Counter[str]
    """`dropped` counts the conversations that lost each kind of content."""


def check_kind(document: Document, is_chat: bool, tokenizer: Tokenizer | None, where: object) -> None:
    """Refuse a document of another kind than the source's first, or one that the tokenizer cannot encode."""
    if tokenizer is None and not isinstance(document, Ids):
        raise UserError(f"{where}: one source cannot hold both text and input_ids. Mix them as two sources")
    if isinstance(document, Conversation) and tokenizer and not chat_encoder(tokenizer):
        raise UserError(
            f"{document.where} is a conversation, and the tokenizer has no chat template. Name a tokenizer that has "
            "one, or add one as docs/reference/huggingface.md shows under Tuning on conversations"
        )
    if has_own_targets(document) != is_chat:
        kinds = "rows with labels and rows without" if isinstance(document, Ids) else "text and conversations"
        raise UserError(f"{where}: one source cannot hold both {kinds}. Mix them as two sources")


def split_document(document: Document, tokenizer: Tokenizer | None) -> Iterator[TextChunk]:
    """Cut a long text into chunks. Any other document is one chunk."""
    if isinstance(document, Conversation | Completion | Ids):
        yield TextChunk(document)
        return
    assert tokenizer
    size = min(CHUNK_CHARS, MAX_HUGGINGFACE_CHUNK_CHARS) if tokenizer.kind == "huggingface" else CHUNK_CHARS
    text = ""
    start = 0
    context = ""
    context_tokens = 0
    is_first = True
    for block in [document] if isinstance(document, str) else document:
        text = text[start:] + block
        start = 0
        while len(text) - start > size + CUT_SEARCH_CHARS + CONTEXT_CHARS:
            cut, next_context, next_context_tokens = _find_cut(text, start + size, tokenizer)
            yield TextChunk(context + text[start:cut], context_tokens, is_first, is_last=False)
            start = cut
            context = next_context
            context_tokens = next_context_tokens
            is_first = False
    yield TextChunk(context + text[start:], context_tokens, is_first, is_last=True)


def _find_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, str, int]:
    """Return a position that no token spans, the text just before it, and the number of tokens in that text."""
    word_ends = (match.start() for match in WORD_END.finditer(text, near, near + CUT_SEARCH_CHARS))
    for cut in chain(islice(word_ends, CUTS_TO_TRY), range(near, near + CONTEXT_CHARS)):
        context = text[cut - CONTEXT_CHARS : cut]
        before = tokenizer.encode(context)
        if tokenizer.encode(text[cut - CONTEXT_CHARS : cut + CONTEXT_CHARS])[: len(before)] == before:
            return cut, context, len(before)
    return near, "", 0


def pack(chunks: Iterable[TextChunk], tokenizer: Tokenizer | None) -> Packed:
    """Encode chunks into one array. Either all of them choose their own targets, or none does."""
    chunks = list(chunks)
    texts: list[Any] = [chunk.text for chunk in chunks]
    dropped: Counter[str] = Counter()
    if texts and not isinstance(texts[0], str):
        parts = [part for _, run in groupby(texts, type) for part in _encode_whole(list(run), tokenizer, dropped)]
        return Packed(np.concatenate(parts), list(map(len, parts)), dropped)
    assert tokenizer
    bos = np.array(tokenizer.prefix, token_dtype(tokenizer))
    eos = np.array([tokenizer.eos_id], token_dtype(tokenizer))
    parts = [bos[:0]]
    lengths = []
    for chunk, ids in zip(chunks, tokenizer.encode_batch(texts), strict=True):
        own_parts = [ids[chunk.context_tokens :]]
        if chunk.is_first:
            own_parts.insert(0, bos)
        if chunk.is_last:
            own_parts.append(eos)
        parts += own_parts
        lengths.append(sum(map(len, own_parts)))
    return Packed(np.concatenate(parts, dtype=bos.dtype), lengths, dropped)


def _encode_whole(rows: list[Any], tokenizer: Tokenizer | None, dropped: Counter[str]) -> list[np.ndarray]:
    """Encode rows that are never cut into chunks. They are all of one type."""
    if isinstance(rows[0], Ids):
        return [row.ids if row.targets is None else _with_targets(row.ids, row.targets) for row in rows]
    assert tokenizer
    if isinstance(rows[0], Conversation):
        encoder = chat_encoder(tokenizer)
        assert encoder
        return encoder.encode_batch(rows, dropped)
    special = tokenizer.special_tokens()
    # Data sets often write out the EOS, which is added anyway.
    texts = [row.prompt + row.completion.removesuffix(special[tokenizer.eos_id]) for row in rows]
    special_pattern = re.compile(any_of(special.values()))
    dropped.update(SPECIAL_TOKEN_IN_TEXT for text in texts if special_pattern.search(text))
    prompts = tokenizer.encode_batch([row.prompt for row in rows])
    wholes = tokenizer.encode_batch(texts)
    encoded = []
    for row, prompt, whole in zip(rows, prompts, wholes, strict=True):
        # A token that joins the prompt's end to the completion's start is a target.
        shared = min(len(prompt), len(whole))
        first_target = len(tokenizer.prefix) + np.append(prompt[:shared] == whole[:shared], False).argmin()
        ids = np.array([*tokenizer.prefix, *whole.tolist(), tokenizer.eos_id])
        encoded.append(_with_targets(ids, np.arange(len(ids)) >= first_target))
        dropped.update(row.dropped)
    return encoded


def _with_targets(ids: np.ndarray, targets: np.ndarray) -> np.ndarray:
    tokens = np.zeros(len(ids), CONVERSATION_TOKEN)
    tokens["id"] = ids
    tokens["target"][1:] = targets[1:]
    tokens["first"][0] = True
    return tokens


def pack_in_batches(chunks: Iterable[TextChunk], tokenizer: Tokenizer | None) -> Iterator[Packed]:
    """Encode chunks on all cores, and yield the batches in order."""
    with ThreadPoolExecutor(BATCHES_AT_ONCE) as pool:
        running: deque[Future[Packed]] = deque()
        for batch in _batches(chunks, BATCH_CHARS_PER_CORE * usable_cores()):
            running.append(pool.submit(pack, batch, tokenizer))
            if len(running) > BATCHES_AT_ONCE:
                yield running.popleft().result()
        yield from (packed.result() for packed in running)


def _batches(chunks: Iterable[TextChunk], limit: int) -> Iterator[list[TextChunk]]:
    batch: list[TextChunk] = []
    chars = 0
    for chunk in chunks:
        batch.append(chunk)
        chars += characters_in(chunk.text) + CHUNK_OVERHEAD_CHARS
        if chars >= limit:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def token_dtype(tokenizer: Tokenizer | None, is_chat: bool = False) -> np.dtype:
    """Return the dtype in which the cache stores tokens."""
    if is_chat:
        return CONVERSATION_TOKEN
    return np.dtype("<u2" if tokenizer and tokenizer.vocab_size <= 1 << 16 else "<u4")
