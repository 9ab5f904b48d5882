"""This module fits the weights that `checkpoint.initial_load_path` names to the config."""

import math
from collections.abc import Iterator
from typing import Any

from torchtitan_mini.checkpoint.reading import Checkpoint
from torchtitan_mini.config.keys import nested_keys
from torchtitan_mini.config.schema import Config, ModelConfig
from torchtitan_mini.convert import origin
from torchtitan_mini.convert.formats import open_weights
from torchtitan_mini.convert.hf_config import export_family
from torchtitan_mini.convert.warm_start import WarmStart, is_dense, upcycling_problems
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.data import Tokenizer, TrainingData
from torchtitan_mini.data.chat.encode import chat_template
from torchtitan_mini.data.chat.turns import usual_turn_end
from torchtitan_mini.job.resume import ROPE_KEYS, changes
from torchtitan_mini.model.args import TRAINING_KEYS, ModelArgs, MoEArgs, dotted
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import FAMILIES, SHORTHANDS, family_of, model_args
from torchtitan_mini.model.freezing import EMBEDDING, HEAD
from torchtitan_mini.model.resolve import overlay
from torchtitan_mini.utils.errors import Problems, UserError, collect_problems, prefixed, raise_if_any

KEY = "checkpoint.initial_load_path"
PLAIN_TEXT = "The quick brown fox jumps over the lazy dog"
# An upcycled model has these keys unless the config sets them, whatever its family's flavor has.
UPCYCLING_KEYS = {"moe.route_norm": True, "moe.route_scale": 1.0, "moe.num_shared_experts": 0}


def open_initial_weights(config: Config, path: str, problems: Problems) -> Weights | None:
    """Open the weights, and add to `problems` whatever keeps this config from starting with them."""
    weights = collect_problems(problems, prefixed(f"{KEY}: ")(open_weights), path)
    if weights:
        problems += contradictions(weights, config)
        collect_problems(problems, prefixed(f"{KEY}: ")(weights.require_healthy))
    return weights


def with_args_of(weights: Weights | None, config: Config) -> Config:
    """Fill in the weights' family, and their value for every key of [model] that the config does not set."""
    if not weights:
        return config
    written = _written(config.model)
    stored = weights.model_keys
    if _upcycles(weights, config.model):
        width = dotted({"moe.hidden_dim": stored.get("ffn_hidden_dim")})
        stored = stored | width | UPCYCLING_KEYS | weights.family.upcycling_keys
    keys = overlay(stored, written)
    if "context_length" in keys:
        keys["context_length"] = max(keys["context_length"], config.training.seq_len)
    if config.model.name in FAMILIES and family_of(config.model.name).model_type != weights.family.model_type:
        flavor = config.model.flavor if config.model.flavor in weights.family.flavors else "debugmodel"
        keys |= {"name": weights.family.name, "flavor": flavor}
    taken = {f"model.{key}": value for key, value in keys.items() if key not in written or written[key] != value}
    return config.with_values(taken, "weights")


def _upcycles(weights: Weights, model: ModelConfig) -> bool:
    return is_dense(weights) and bool(_written(model).get("moe.num_experts"))


def _grows(weights: Weights, vocab_size: int | None) -> bool:
    return (vocab_size or 0) > weights.model_keys.get("vocab_size", math.inf)


def _written(model: ModelConfig) -> dict[str, Any]:
    kwargs = {"kwargs": model.kwargs} if model.kwargs else {}
    return dotted(model.model_dump(exclude_unset=True, exclude={"kwargs"})) | kwargs


def contradictions(weights: Weights, config: Config) -> Iterator[str]:
    """Yield a problem for each key of [model] that says something else than the weights do.

    A larger vocabulary contradicts nothing, and neither do experts that dense weights can be copied into.
    """
    changed = []
    if _grows(weights, config.model.vocab_size):
        changed += ["model.vocab_size", "model.pad_token_id"]
    if _upcycles(weights, config.model):
        changed.append("model.moe")
        args = collect_problems([], model_args, with_args_of(weights, config).model, 0)
        if args and args.moe:
            yield from upcycling_problems(args)
            # The config may name the sparse family that the result belongs to.
            if collect_problems([], export_family, args, weights.family) is family_of(config.model.name):
                changed.append("model.name")
    yield from _other_keys(weights, config.with_values({}, "derived", without=changed))


def _other_keys(weights: Weights, config: Config) -> Iterator[str]:
    """Compare [model] with the weights. Llama and its debugmodel are only the defaults, so they contradict nothing."""
    source = f"{weights.name} ({KEY})"
    model = config.model
    family = family_of(model.name)
    kinds = {each.model_type.replace("_moe", "") for each in (family, weights.family)}
    if family.model_type != "llama" and len(kinds) > 1 and not weights.class_name:
        yield f"model.name: is {model.name}, but {source} is of the family {weights.family.name}"
        return
    if model.flavor not in family.flavors:
        yield f"model.flavor: {model.name} has {', '.join(family.flavors)}, but no {model.flavor!r}"
        return
    written = _written(model)
    asked = written if model.flavor == "debugmodel" else overlay(family.flavor(model.flavor), written)
    differences = changes(weights.model_keys, asked)
    has_shorthands = written.keys() & {*SHORTHANDS, "layer_types", "no_rope_layers"}
    if not differences and has_shorthands and "dim" in weights.model_keys:
        # The weights do not store a shorthand, so the two shapes are compared once it is expanded.
        args = collect_problems([], model_args, with_args_of(weights, config).model, 0)
        if args:
            differences = model_args(ModelConfig(**nested_keys(weights.model_keys)), 0).differences(args)
            written |= differences
    for key, (stored, wanted) in differences.items():
        if key.startswith((*ROPE_KEYS, "context_length", "init_gain", *TRAINING_KEYS)):
            continue
        subject = f"model.{key}: is" if key in written else f"model.flavor: {model.flavor} has {key}"
        advice = ". A vocabulary can only grow" if key == "vocab_size" and wanted < stored else ""
        yield f"{subject} {wanted}, but {source} has {stored}{advice}"


def origin_files(
    checkpoint: Checkpoint | None, initial: Weights | None, tokenizer: Tokenizer | None
) -> dict[str, bytes]:
    """Return the files of the original Hugging Face model, which each checkpoint carries along for an export."""
    if checkpoint:
        return checkpoint.origin_files()
    if not initial:
        return {}
    own = collect_problems([], initial.tokenizer) if tokenizer else None
    only_adds_tokens = own and tokenizer and own.vocab_size < tokenizer.vocab_size and own.eos_id == tokenizer.eos_id
    # The old ids have kept their meaning then, so the stop tokens that the configs name still hold.
    return initial.origin_files() if only_adds_tokens else origin.files_for(initial, tokenizer)


def chat_templates(
    checkpoint: Checkpoint | None, initial: Weights | None, tokenizer: Tokenizer | None, data: TrainingData
) -> list[str]:
    """List the templates that the weights have been trained with, so that an export knows how a turn ends."""
    start = checkpoint.manifest if checkpoint else initial
    earlier = list(start.chat_templates) if start else []
    if not any(source.is_chat for source in data.sources.values()):
        return earlier
    present = (chat_template(tokenizer) if tokenizer else None) or ""
    return [*(template for template in earlier if template != present), present]


def turn_ends(
    checkpoint: Checkpoint | None, initial: Weights | None, tokenizer: Tokenizer | None, data: TrainingData
) -> list[int]:
    """List the tokens that have ended the conversations of any source that the weights have been trained on."""
    start = checkpoint.manifest if checkpoint else initial
    ends = list(start.turn_ends) if start else []
    for source in data.sources.values():
        if source.is_chat:
            ends += usual_turn_end(source.first_tokens(), tokenizer)
    return list(dict.fromkeys(ends))


@prefixed(f"{KEY}: ")
def require_tensors(weights: Weights, model: ModelDefinition) -> None:
    """Refuse weights whose tensors do not have the model's names and sizes. This downloads a model from the hub."""
    raise_if_any(WarmStart(weights, model).tensor_problems())


def require_fitting_tokenizer(weights: Weights, config: ModelConfig, vocab_size: int, tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer whose ids stand for other text than the weights have learnt. One with more tokens passes."""
    own = weights.tokenizer(config.eos_id)
    stored_size = weights.model_keys.get("vocab_size", vocab_size)
    if not own and config.tokenizer_path is None and stored_size > tokenizer.vocab_size:
        raise UserError(
            f"model.tokenizer_path: {weights.name} comes with no tokenizer. Set this key to the one that it was "
            'trained with, or to "bytes" if you do want text read as bytes'
        )
    if not own:
        return
    ids = own.encode(PLAIN_TEXT)
    if tokenizer.decode(ids) != own.decode(ids):
        raise UserError(
            f"model.tokenizer_path: its ids stand for other text than those that {weights.name} was trained on. Leave "
            "the key out. If you do want to change the tokenizer, start from the folder that "
            "`torchtitan-mini export MODEL OUT_DIR --tokenizer T` writes"
        )
    adds_tokens = tokenizer.vocab_size > own.vocab_size or _grows(weights, vocab_size)
    moved = _moved_token(own, tokenizer) if adds_tokens and tokenizer.files != own.files else None
    if moved:
        raise UserError(
            f"model.tokenizer_path: {moved}. Every token that {weights.name} was trained on has to keep its id, so "
            "add the new ones at the end"
        )


def _moved_token(old: Tokenizer, new: Tokenizer) -> str | None:
    """Describe the first old id that has another meaning now. A special token may be renamed, as reserved ones are."""
    old_special = old.special_tokens()
    new_special = new.special_tokens()
    new_ids = {text: token for token, text in new_special.items()}
    for token in range(old.vocab_size):
        if token in old_special:
            if new_ids.get(old_special[token], token) != token:
                return f"{old_special[token]!r} had the id {token}, and has {new_ids[old_special[token]]} now"
        elif token not in new_special:
            # Two libraries may differ in the space that they decode before a single token.
            before = old.decode([token]).strip()
            after = new.decode([token]).strip()
            if before != after:
                return f"id {token} was {before!r}, and is {after!r} now"
    return None


def initial_notes(
    weights: Weights, config: ModelConfig, model: ModelDefinition, tokenizer: Tokenizer | None
) -> Iterator[str]:
    """Yield a warning for each way in which the run differs from how the weights were trained."""
    args = model.args
    yield from weights.notes()
    yield from _rope_notes(weights.model_keys, args)
    if args.moe and is_dense(weights):
        yield from _upcycling_notes(args.moe)
    idle = list(_idle_init_keys(weights, model))
    if idle:
        yield f"No effect while {KEY} gives the initial weights: {', '.join(idle)}"
    unknown = [key for key in ("n_heads", "rope_theta", "norm_eps") if key not in weights.model_keys]
    if unknown:
        taken = ", ".join(f"model.{key} {getattr(args, key)}" for key in unknown)
        yield f"Those weights do not record these, so make sure that they were trained with them: {taken}"
    if weights.class_name != config.class_name:
        yield f"model.name is {config.name}, and those weights are of {weights.class_name or 'a built-in model'}"
    own = weights.tokenizer(config.eos_id) if tokenizer else None
    old_size = weights.model_keys.get("vocab_size", args.vocab_size)
    if old_size < args.vocab_size:
        yield f"The vocabulary grows from {old_size:,} to {args.vocab_size:,}. Each new row is the mean of the old ones"
        for name in sorted(model.frozen & {EMBEDDING, HEAD}):
            yield f"training.freeze: while {name} is frozen, its new rows stay equal and learn nothing"
    if tokenizer and own and own.vocab_size < tokenizer.vocab_size:
        yield from _added_token_notes(range(own.vocab_size, tokenizer.vocab_size), old_size, args.vocab_size)
    elif tokenizer and own and own.fingerprint != tokenizer.fingerprint:
        yield "model.tokenizer_path: those weights were trained with another tokenizer"
    if tokenizer and tokenizer.vocab_size <= old_size < args.vocab_size:
        yield (
            f"The tokenizer has only {tokenizer.vocab_size:,} ids, so no text reaches the new rows. If you added "
            "tokens to a tokenizer.json, name that file in model.tokenizer_path, or tokenizer_config.json may hide them"
        )
    if tokenizer and not own and config.tokenizer_path is None:
        yield "Those weights come with no tokenizer. Their vocabulary is that of bytes, so text is read as bytes"


def _idle_init_keys(weights: Weights, model: ModelDefinition) -> Iterator[str]:
    """Yield the keys for random weights that the config sets in vain. Only upcycling draws some, such as routers."""
    stored = weights.model_keys
    draws = model.args.moe and is_dense(weights)
    if model.args.init_std != stored.get("init_std", ModelArgs.init_std) and (model.init.gain or not draws):
        yield "model.init_std"
    if model.init.gain != stored.get("init_gain") and not draws:
        yield "model.init_gain"
    if model.init.zero:
        yield "model.zero_init"


def _upcycling_notes(moe: MoEArgs) -> Iterator[str]:
    yield f"Upcycling: each of a layer's {moe.num_experts} experts starts as its dense feed-forward network"
    if moe.top_k == 1 and moe.route_norm:
        yield "model.moe.top_k is 1, so every routing weight is 1, and only the balance loss trains the routers"


def _added_token_notes(added: range, old_size: int, size: int) -> Iterator[str]:
    """Say which rows the tokenizer's added ids get. A padded embedding has rows for some of them already."""
    yield f"model.tokenizer_path: adds {len(added):,} tokens, from the id {added.start:,} on"
    if added.start < old_size:
        yield f"The added ids below {old_size:,} take rows that those weights have, which keep their stored values"
    if added.stop > size:
        yield f"Ids from {size:,} on have no row, so no data may hold one. Set model.vocab_size = {added.stop}"


def _rope_notes(stored: dict[str, Any], args: ModelArgs) -> Iterator[str]:
    """Yield a line for each setting of RoPE that differs from what the weights state. The scaling counts as one."""
    now = nested_keys(args.as_keys())
    for key, trained in nested_keys(stored).items():
        if key in ROPE_KEYS and now.get(key) != trained:
            yield f"model.{key} is {now.get(key, 'unset')}, and those weights were trained with {trained}"
