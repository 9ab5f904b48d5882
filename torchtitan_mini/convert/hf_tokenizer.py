"""This module writes any of our tokenizers as files from which transformers gives the same ids."""

import json
from contextlib import suppress
from typing import Any

import tokenizers

from torchtitan_mini.data import Tokenizer
from torchtitan_mini.tokenizer import conversion
from torchtitan_mini.tokenizer.auto import TOKEN_FLAGS, AutoSettings, prefixing
from torchtitan_mini.tokenizer.files import (
    CONFIG_FILE,
    JSON_FILE,
    MAP_FILE,
    MODEL_CONFIG_FILE,
    MODEL_FILE,
    PLAIN_CLASS,
    Files,
)
from torchtitan_mini.tokenizer.tokenizers import HuggingFaceTokenizer, tokenizer_of
from torchtitan_mini.utils.errors import UserError

PROBE = " The 12345 rank's  tokens,  2\n\n\tif x:\n        return 'naïve 語 🦩' "


def tokenizer_files(tokenizer: Tokenizer, model_type: str = "llama") -> Files:
    """Return the tokenizer's files by path. The export's `model_type` affects which class transformers chooses."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return _converted(tokenizer)
    files = {name: content for name, content in tokenizer.files.items() if name != MODEL_CONFIG_FILE}
    if not _gives(tokenizer, files, model_type):
        files |= _as_trained(tokenizer)
    changes = _config_for_added_tokens(tokenizer)
    if changes:
        files[CONFIG_FILE] = _json(AutoSettings(files).config | changes)
    return files


def splits_as_trained(tokenizer: Tokenizer, model_type: str) -> bool:
    """Return whether AutoTokenizer gives the ids of training. For a qwen2, it always splits text as Qwen does."""
    read_back = _opened(tokenizer_files(tokenizer, model_type), model_type)
    return not read_back or read_back.encode(PROBE) == tokenizer.encode(PROBE)


def _opened(files: Files, model_type: str) -> HuggingFaceTokenizer | None:
    with suppress(Exception):  # `tokenizers` raises nothing narrower.
        tokenizer = tokenizer_of(files | {MODEL_CONFIG_FILE: _json({"model_type": model_type})})
        return tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None
    return None


def _gives(tokenizer: HuggingFaceTokenizer, files: Files, model_type: str) -> bool:
    """Return whether transformers finds this very tokenizer in the files."""
    found = _opened(files, model_type)
    # Without a tokenizer.json, or a class to read the other files, it may look for them under other names.
    if not found or (JSON_FILE not in files and found.settings.class_name == PLAIN_CLASS):
        return False
    return found.fingerprint == tokenizer.fingerprint and "eos_token" in found.settings.named_tokens


def _config_for_added_tokens(tokenizer: HuggingFaceTokenizer) -> dict[str, Any]:
    """Return the config fields without which another library would read the run's added tokens as ordinary text."""
    config = tokenizer.settings.config
    fields: dict[str, Any] = {}
    # Training keeps a template's special tokens whole, and with this field `apply_chat_template` would split them.
    if tokenizer.settings.chat_template and config.get("split_special_tokens"):
        fields["split_special_tokens"] = False
    # llama.cpp prefers a .model file to tokenizer.json, and then looks here for the tokens that were added to it.
    added = tokenizer.spec["added_tokens"]
    appended = {str(token["id"]) for token in added if token["id"] >= len(tokenizer.spec["model"]["vocab"])}
    if MODEL_FILE in tokenizer.files and appended - config.get("added_tokens_decoder", {}).keys():
        fields["added_tokens_decoder"] = {
            str(token["id"]): {field: token[field] for field in ("content", *TOKEN_FLAGS)} for token in added
        }
    return fields


def _as_trained(tokenizer: HuggingFaceTokenizer) -> Files:
    """Return the files that have to change if training chose another EOS, added a BOS, or split text differently."""
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.spec))
    roles = tokenizer.settings.named_tokens | _roles(pipeline, tokenizer)
    files = _plain_files(pipeline, tokenizer, json.loads(tokenizer.files.get(CONFIG_FILE, "{}")) | roles)
    if MAP_FILE in tokenizer.files:
        files[MAP_FILE] = _json(json.loads(tokenizer.files[MAP_FILE]) | _roles(pipeline, tokenizer))
    return files


def _converted(tokenizer: Tokenizer) -> Files:
    if tokenizer.kind == "bytes":
        pipeline = conversion.from_bytes()
    elif tokenizer.kind == "tiktoken":
        pipeline = conversion.from_tiktoken(tokenizer.files[MODEL_FILE], conversion.LLAMA3_SPECIAL)
    else:
        pipeline = conversion.from_sentencepiece(tokenizer.files[MODEL_FILE])
    if pipeline.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode(PROBE):
        raise UserError(f"This {tokenizer.kind} tokenizer has settings that a {JSON_FILE} cannot express")
    config = {
        "bos_token": pipeline.id_to_token(tokenizer.eos_id),
        **_roles(pipeline, tokenizer),
        # Neither training nor this tokenizer's own library reads a special token out of text.
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    # llama.cpp reads a SentencePiece model itself.
    return _plain_files(pipeline, tokenizer, config) | (tokenizer.files if tokenizer.kind == "sentencepiece" else {})


def _roles(pipeline: tokenizers.Tokenizer, tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return {role: pipeline.id_to_token(token) for role, token in ids.items() if token is not None}


def _plain_files(pipeline: tokenizers.Tokenizer, tokenizer: Tokenizer, config: dict[str, Any]) -> Files:
    pipeline.post_processor = prefixing(pipeline, tokenizer.prefix)
    plain = {"tokenizer_class": PLAIN_CLASS, "add_bos_token": bool(tokenizer.prefix), "add_eos_token": False}
    return {JSON_FILE: pipeline.to_str().encode(), CONFIG_FILE: _json(config | plain)}


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()
