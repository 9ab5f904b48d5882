"""This module checks that token files from `tokenize` have the run's vocabulary, by the note that it leaves."""

import json
import logging
import os
from typing import Any

from torchtitan_mini.data.cache.cache_folder import TOKENIZE_NOTE, digest_of
from torchtitan_mini.data.sequences import ids_of
from torchtitan_mini.data.sources.token_files import TokenFile
from torchtitan_mini.storage.paths import Location, user_path
from torchtitan_mini.tokenizer.tokenizers import Tokenizer, load_tokenizer
from torchtitan_mini.utils.errors import UserError, collect_problems

logger = logging.getLogger(__name__)

# One vocabulary gives this text the same ids from a .model and from a tokenizer.json, which may differ on white space.
SAMPLE = "The quick brown fox jumps over the lazy dog, and then writes a short program about international trade."
SAMPLE_KEY = "sample ids"
PATH_KEY = "tokenizer path"
EOS_KEY = "eos id"


def tokenizer_facts(tokenizer: Tokenizer, name: str, eos_id: int | None) -> dict[str, Any]:
    """Return what `tokenize` writes into its note to identify the vocabulary, and to find the tokenizer again."""
    is_local = name != "bytes" and user_path(name).exists()
    path = os.path.abspath(user_path(name)) if is_local else name
    return {SAMPLE_KEY: _sample_digest(tokenizer), PATH_KEY: path, EOS_KEY: eos_id}


def recorded_tokenizer(file: TokenFile) -> tuple[str, Tokenizer, int | None] | None:
    """Return the name of the tokenizer that made a file, the tokenizer, and any EOS that was chosen for it.

    Return None if the note does not name it, or if that name no longer gives the same tokenizer.
    """
    note = _note_beside(file) or {}
    name = note.get(PATH_KEY)
    tokenizer = collect_problems([], load_tokenizer, name, note.get(EOS_KEY)) if name else None
    if not (name and tokenizer and tokenizer.fingerprint == note["tokenizer"]):
        return None
    return name, tokenizer, note.get(EOS_KEY)


def _sample_digest(tokenizer: Tokenizer) -> str:
    return digest_of(tokenizer.encode(SAMPLE))


def _note_beside(file: TokenFile) -> dict[str, Any] | None:
    try:
        return json.loads((file.path.parent / TOKENIZE_NOTE).read_text())
    except (OSError, ValueError):
        return None


def check_tokenizer_of(
    file: TokenFile, tokenizer: Tokenizer | None, document_end: int | None, may_refuse: bool
) -> None:
    """Refuse token files that have another vocabulary, or another EOS than document masking looks for."""
    folder = file.path.parent
    note = _note_beside(file)
    if note is None:
        return
    has_other_tokenizer = tokenizer is not None and note["tokenizer"] != tokenizer.fingerprint
    if may_refuse and (has_other_tokenizer or document_end is not None):
        eos_id = int(ids_of(file.read(file.length - 1, 1))[0])
        if document_end not in (None, eos_id):
            raise UserError(
                f"{folder} ends its documents with token {eos_id}, and model.document_masking looks for "
                f"{document_end}. Set model.eos_id to {eos_id}"
            )
        if tokenizer and has_other_tokenizer:
            _require_vocabulary(folder, note, eos_id, tokenizer)
    if has_other_tokenizer:
        logger.warning("%s was tokenized with another tokenizer file, BOS or EOS than the model's", folder)


def _require_vocabulary(folder: Location, note: dict[str, str], eos_id: int, tokenizer: Tokenizer) -> None:
    advice = "Set model.tokenizer_path to the tokenizer that made it, or tokenize the text again"
    if SAMPLE_KEY in note:
        if note[SAMPLE_KEY] != _sample_digest(tokenizer):
            raise UserError(f"{folder} was tokenized with a different vocabulary from the model's. {advice}")
    elif eos_id != tokenizer.eos_id:  # An earlier release wrote this note, and left no other sign of the vocabulary.
        raise UserError(
            f"{folder} was made by a different tokenizer from the model's, with the EOS {eos_id} and not "
            f"{tokenizer.eos_id}. {advice}. If the vocabulary is the same, set model.eos_id to {eos_id}"
        )
