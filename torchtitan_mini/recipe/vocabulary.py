"""This module chooses a run's tokenizer: the user's, the initial model's, the token files', or a newly trained one."""

import math
from dataclasses import dataclass
from pathlib import Path

from torchtitan_mini.config.model import ModelConfig
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.data import Tokenizer, load_tokenizer
from torchtitan_mini.data.chat.conversations import Conversation
from torchtitan_mini.data.sources.tokenize_note import check_tokenizer_of, recorded_tokenizer
from torchtitan_mini.data.tokenizer_training import chunks_of_document, smallest_vocabulary, train_sentencepiece
from torchtitan_mini.job.initial_weights import require_fitting_tokenizer
from torchtitan_mini.recipe.survey import Survey
from torchtitan_mini.tokenizer.files import MODEL_FILE
from torchtitan_mini.tokenizer.tokenizers import tokenizer_of
from torchtitan_mini.utils.errors import UserError

# A tokenizer learns from this many characters for each of its ids, and needs at least that many.
CHARS_PER_ID = 1000
MIN_CHARS_PER_ID = 50
# A large embedding is padded to a multiple of this many rows, which a GPU multiplies faster.
ROW_UNIT = 128
MIN_PADDED_ROWS = 8192
UNSEEN_IDS = 1024


@dataclass(frozen=True)
class Vocabulary:
    """A Vocabulary is a tokenizer, with the number of rows that the embedding needs for it."""

    rows: int
    reason: str
    path: str | None = None
    """`path` is the value of `model.tokenizer_path`. Token files and initial weights may need none."""
    tokenizer: Tokenizer | None = None
    eos_id: int | None = None
    """`eos_id` is set if documents end with another token than the tokenizer's own."""
    content: bytes | None = None
    """A newly trained tokenizer has this content, which has yet to be written to `path`."""


def existing_vocabulary(
    name: str | None, eos_id: int | None, data: Survey, weights: Weights | None
) -> Vocabulary | None:
    """Return the vocabulary that the flags or the data decide, or None if a tokenizer has to be trained."""
    if weights:
        vocabulary = _of_weights(name, eos_id, data, weights)
    elif name:
        tokenizer = load_tokenizer(name, eos_id)
        reason = "This is the tokenizer that you named."
        vocabulary = Vocabulary(_padded(tokenizer.vocab_size), reason, name, tokenizer, eos_id)
    elif data.holds_ids:
        vocabulary = _of_ids(data)
    elif isinstance(data.rows[0], Conversation):
        raise UserError(
            f"--tokenizer: {data.name} holds conversations, which need a tokenizer with a chat template. Name one, or "
            "fine-tune a model that has one with --from"
        )
    else:
        return None
    if data.token_file:
        check_tokenizer_of(data.token_file, vocabulary.tokenizer, None, may_refuse=True)
    if data.largest_id >= vocabulary.rows:
        raise UserError(
            f"--tokenizer: {data.name} holds the id {data.largest_id:,}, and the vocabulary has only "
            f"{vocabulary.rows:,}. Name the tokenizer that made it"
        )
    return vocabulary


def affordable_size(data: Survey, wanted: int) -> int:
    """Return the wanted vocabulary size, or a smaller one if the text is too short to teach that many ids."""
    return min(wanted, 2 ** max(int(math.log2(data.characters / MIN_CHARS_PER_ID)), 9))


def trained_vocabulary(data: Survey, wanted: int, path: Path) -> Vocabulary:
    """Train a tokenizer on the sample. It is to be written to `path`."""
    size = affordable_size(data, wanted)
    sample = [text for row in data.first_rows(size * CHARS_PER_ID) for text in chunks_of_document(row)]
    # A script with thousands of characters needs room for them, and for some merges.
    size = max(size, 2 ** math.ceil(math.log2(1.25 * smallest_vocabulary(sample))))
    content = train_sentencepiece(sample, size, is_exact=False)
    tokenizer = tokenizer_of({MODEL_FILE: content})
    reason = "This tokenizer was trained on your text, with as many ids as the model and the text can use."
    return Vocabulary(tokenizer.vocab_size, reason, str(path), tokenizer, content=content)


def _of_weights(name: str | None, eos_id: int | None, data: Survey, weights: Weights) -> Vocabulary:
    rows = weights.model_keys["vocab_size"]
    if name:
        tokenizer = load_tokenizer(name, eos_id)
        rows = max(rows, tokenizer.vocab_size)
        require_fitting_tokenizer(weights, ModelConfig(tokenizer_path=name, eos_id=eos_id), rows, tokenizer)
        return Vocabulary(rows, "This tokenizer takes the place of the model's own.", name, tokenizer, eos_id)
    own = weights.tokenizer(eos_id)
    if not (own or data.holds_ids):
        raise UserError(f"--tokenizer: {weights.name} comes with none. Name the one that it was trained with")
    return Vocabulary(rows, "The model brings its own tokenizer.", tokenizer=own, eos_id=eos_id)


def _of_ids(data: Survey) -> Vocabulary:
    recorded = recorded_tokenizer(data.token_file) if data.token_file else None
    if recorded:
        name, tokenizer, eos_id = recorded
        return Vocabulary(
            _padded(tokenizer.vocab_size), "This tokenizer made the token files.", name, tokenizer, eos_id
        )
    advice = "Set tokenizer_path to their tokenizer, which export and generate need."
    if data.share_read == 1 and not data.is_chat:
        return Vocabulary(_padded(data.largest_id + 1), f"The vocabulary covers the data's ids. {advice}")
    rows = UNSEEN_IDS * math.ceil((data.largest_id + 1) / UNSEEN_IDS)
    return Vocabulary(rows, f"The vocabulary covers the ids in a sample of the data, and may be too small. {advice}")


def _padded(ids: int) -> int:
    return ids if ids < MIN_PADDED_ROWS else ROW_UNIT * math.ceil(ids / ROW_UNIT)
