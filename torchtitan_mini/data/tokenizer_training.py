"""This module trains a lossless SentencePiece model on a sample of a corpus."""

import io
import random
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_mini.data.chat.conversations import Conversation
from torchtitan_mini.data.readers.documents import Document, read_documents
from torchtitan_mini.data.readers.rows import Completion, Ids
from torchtitan_mini.tokenizer.conversion import ESCAPES, sentencepiece_proto
from torchtitan_mini.utils.errors import UserError

CHUNK_CHARS = 1024
CHARACTER_COVERAGE = 0.9995  # SentencePiece gives ids to the characters that make up this share of the text.
SMALLEST_VOCABULARY = 260  # A vocabulary needs the bytes, <unk>, <s>, </s> and the space.


def chunks_of(files: list[Path], column: str) -> Iterator[str]:
    """Yield the text in chunks of a fixed size. With lines, the model would not learn line breaks or indentation."""
    for path in files:
        with path.open("rb") as raw:
            for document in read_documents(path, raw, column):
                if isinstance(document, Ids):
                    raise UserError(f"{path} holds tokens, not text")
                yield from chunks_of_document(document)


def chunks_of_document(document: Document) -> Iterator[str]:
    """Yield the chunks of one document, which does not hold ids."""
    assert not isinstance(document, Ids)
    if isinstance(document, Conversation):
        fields = ("reasoning_content", "content")
        document = (str(each[field]) for each in document.messages for field in fields if field in each)
    elif isinstance(document, Completion):
        document = document.prompt + document.completion
    for block in [document] if isinstance(document, str) else document:
        yield from (block[start : start + CHUNK_CHARS] for start in range(0, len(block), CHUNK_CHARS))


def even_sample(chunks: Iterator[str], size: int) -> list[str]:
    """Draw a uniform sample by reservoir sampling. It is the same in every run."""
    sample = list(islice(chunks, size))
    rng = random.Random(0)
    for seen, chunk in enumerate(chunks, size + 1):
        slot = rng.randrange(seen)
        if slot < size:
            sample[slot] = chunk
    return sample


def smallest_vocabulary(sample: list[str]) -> int:
    """Return how many ids the bytes and the sample's common characters take, before any merges."""
    counts = np.bincount(np.frombuffer("".join(sample).encode("utf-32-le"), "<u4"))
    covered = np.sort(counts)[::-1].cumsum()
    return SMALLEST_VOCABULARY + int(np.searchsorted(covered, CHARACTER_COVERAGE * covered[-1])) + 1


def train_sentencepiece(sample: list[str], vocab_size: int, is_exact: bool = True) -> bytes:
    """Train a BPE model with byte fallback, and return the content of its .model file.

    Unless `is_exact` is set, a text that is too short for `vocab_size` gives fewer ids.
    """
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    # The model stores each option that is passed, so passing a default would change its fingerprint.
    limit: dict[str, Any] = {} if is_exact else {"hard_vocab_limit": False}
    rules = [[" ".join(f"{ord(char):X}" for char in side) for side in rule] for rule in ESCAPES.items()]
    with tempfile.TemporaryDirectory() as scratch:
        escape = Path(scratch, "escape.tsv")
        unescape = Path(scratch, "unescape.tsv")
        escape.write_text("".join(f"{text}\t{escaped}\n" for text, escaped in rules))
        unescape.write_text("".join(f"{escaped}\t{text}\n" for text, escaped in rules))
        try:
            SentencePieceTrainer.train(
                sentence_iterator=iter(sample),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                byte_fallback=True,
                split_digits=True,
                allow_whitespace_only_pieces=True,
                remove_extra_whitespaces=False,
                normalization_rule_tsv=str(escape),
                denormalization_rule_tsv=str(unescape),
                minloglevel=2,
                **limit,
            )
        except RuntimeError as error:
            raise UserError(f"--vocab-size: does not suit this text. {str(error).rpartition('] ')[2]}") from None
    # The names of the scratch files would give each run's model a different fingerprint.
    proto = sentencepiece_proto(model.getvalue())
    proto.normalizer_spec.ClearField("normalization_rule_tsv")
    proto.denormalizer_spec.ClearField("normalization_rule_tsv")
    return proto.SerializeToString()
