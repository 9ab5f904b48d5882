"""This module opens the model that `objective.teacher` names, and checks it against the run."""

from collections.abc import Iterator

from torchtitan_mini.config.objective import ObjectiveConfig
from torchtitan_mini.convert.formats import open_weights, recorded_args
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.utils.errors import Problem, UserError, prefixed, raise_if_any

KEY = "objective.teacher"
SAMPLE_TEXT = "The quick brown fox jumps over 1234 lazy dogs, as it's said."


@prefixed(f"{KEY}: ")
def open_teacher(config: ObjectiveConfig) -> Weights:
    """Open the teacher's files. Of a model on the hub, this downloads only config.json."""
    assert config.teacher
    weights = open_weights(config.teacher)
    weights.require_healthy()
    return weights


def define_teacher(config: ObjectiveConfig) -> ModelDefinition | None:
    """Return the teacher's model, if the objective has one."""
    if not config.used_teacher:
        return None
    weights = open_teacher(config)
    if weights.class_name and not config.teacher_class:
        raise UserError(
            f"objective.teacher_class: {weights.name} was trained as {weights.class_name!r}, and a checkpoint imports "
            "nothing. If you trust that code, name it with this key"
        )
    with prefixed(f"{KEY}: "):
        teacher = ModelDefinition(recorded_args(weights), config.teacher_class, weights.kwargs)
        if teacher.has_own_forward:
            raise UserError(
                f"{config.teacher_class} has a forward of its own, so its logits cannot be computed chunk by chunk"
            )
    return teacher


def checked_teacher(spec: RunSpec) -> Weights:
    """Open the teacher's files, and refuse tensors that do not fit its model. This downloads a model on the hub."""
    assert spec.teacher
    weights = open_teacher(spec.config.objective)
    with prefixed(f"{KEY}: "):
        raise_if_any(weights.tensor_problems(spec.teacher))
    return weights


def vocabulary_problems(spec: RunSpec, tokenizer: Tokenizer | None, may_download: bool) -> Iterator[Problem]:
    """Refuse a teacher whose ids are not the model's. Without a tokenizer on both sides, only sizes are compared."""
    if not spec.teacher:
        return
    config = spec.config.objective
    is_at_hand = may_download or user_path(config.teacher or "").exists()
    theirs = teacher_tokenizer(open_teacher(config)) if tokenizer and is_at_hand else None
    difference = _first_difference(tokenizer, theirs) if tokenizer and theirs else None
    size = spec.teacher.args.vocab_size
    if difference:
        message = f"{config.teacher} has a different tokenizer from this run: {difference}"
        yield Problem(KEY, message, "Set model.tokenizer_path to the teacher's, or choose another teacher")
    elif size != spec.args.vocab_size:
        message = f"{config.teacher} has {size:,} ids, and the model has {spec.args.vocab_size:,}"
        fix = f"Give the run the teacher's tokenizer, and set model.vocab_size = {size}"
        if size < spec.args.vocab_size and spec.config.checkpoint.initial_load_path:
            fix += ". Initial weights cannot lose rows, so if they have more, choose another teacher"
        yield Problem(KEY, message, fix)


@prefixed(f"{KEY}: ")
def teacher_tokenizer(weights: Weights) -> Tokenizer | None:
    """Load the teacher's tokenizer for a comparison of vocabularies, which needs no EOS and so takes any."""
    return weights.tokenizer(eos_id=0)


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """Describe how two tokenizers differ. One may be a conversion of the other, or have more tokens at its end.

    A special token may be renamed, since a tuned model often uses those that its base model has reserved.
    """
    if ours.files == theirs.files:
        return None
    special = ours.special_tokens() | theirs.special_tokens()
    for token in range(min(ours.vocab_size, theirs.vocab_size)):
        # Two libraries may differ in the space that they decode before a single token.
        if token not in special and ours.decode([token]).strip() != theirs.decode([token]).strip():
            return f"id {token} is {theirs.decode([token])!r} there, and {ours.decode([token])!r} here"
    our_special = ours.special_tokens()
    our_ids = {text: token for token, text in our_special.items()}
    for token, text in theirs.special_tokens().items():
        # The teacher's EOS is arbitrary here, and the releases of one family number their reserved tokens differently.
        is_comparable = token != theirs.eos_id and "reserved" not in text
        if is_comparable and text in our_ids and our_special.get(token) != text:
            return f"{text!r} has the id {token} there, and {our_ids[text]} here"
    if ours.encode(SAMPLE_TEXT) != theirs.encode(SAMPLE_TEXT):
        return "it cuts the same text into other tokens"
    return None
