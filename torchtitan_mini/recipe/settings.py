"""This module turns a Recipe into the keys of a config file, each with its reason."""

import math
import sys
from dataclasses import asdict

from torchtitan_mini.config.schema import Source
from torchtitan_mini.job.feature_checks import MIN_FLEX_HEAD_DIM
from torchtitan_mini.job.validation_cost import FORWARD_SHARE
from torchtitan_mini.parallel.layout import DEGREE_KEYS
from torchtitan_mini.planner.layouts import CHECKPOINTING
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.document import Document
from torchtitan_mini.recipe.recipe import Recipe, rounded
from torchtitan_mini.recipe.shapes import without_defaults
from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.utils.amounts import format_amount

SAVE_SECONDS = 1800
MIN_SAVES = 5
MIN_SAVE_STEPS = 100
KEPT_CHECKPOINTS = 3
RESTARTS = 3
# A CPU's time is not predicted. This rate only decides how often its run saves, and whether it restarts.
CPU_FLOPS = 1e11
VALIDATION_SHARE = 0.03
MAX_VALIDATIONS = 20
ROLE_REASONS = {
    "embedding": "Each row of the embedding is seldom used, so it takes no decay.",
    "head": "The head trains with AdamW, at a rate that suits its width.",
    "norm": "The norms' gains take no decay.",
    "bias": "Biases take no decay.",
    "router": "Routers and gates train with AdamW, slowly enough that their choices stay steady.",
    "other": "The remaining parameters, such as convolutions, train with AdamW.",
}


def document_of(recipe: Recipe) -> Document:
    """Return the config file of a recipe."""
    document = Document()
    document.add(
        "`torchtitan-mini init` wrote this config, and you may edit any key. The batch and the weight decay follow "
        "from the model and the run's length, so for another size or length, run init again."
    )
    _add_job(document, recipe)
    _add_model(document, recipe)
    _add_training(document, recipe)
    if recipe.start:
        _add_gentle_optimizer(document, recipe)
    else:
        _add_optimizer(document, recipe)
    _add_layout(document, recipe)
    _add_validation(document, recipe)
    _add_checkpoint(document, recipe)
    return document


def _step_seconds(recipe: Recipe) -> float:
    if recipe.timing:
        return recipe.timing.step_seconds
    return 6 * (recipe.active_size + recipe.head_size) * recipe.tokens_per_step / CPU_FLOPS


def _add_job(document: Document, recipe: Recipe) -> None:
    document.table("job")
    folder = {"dump_folder": str(recipe.dump_folder)}
    document.add("The run's metrics and checkpoints go here. The same command resumes it.", folder)
    if recipe.steps * _step_seconds(recipe) < SAVE_SECONDS:
        document.add("A run this short needs no automatic restarts.", {"max_restarts": 0})
    elif sys.platform != "linux":
        document.add("Automatic restarts need Linux.", {"max_restarts": 0})
    else:
        document.add("If a rank dies or hangs, go on from the newest checkpoint.", {"max_restarts": RESTARTS})


def _add_model(document: Document, recipe: Recipe) -> None:
    vocabulary = recipe.data.vocabulary
    document.table("model")
    size = f"{format_amount(recipe.size)} parameters outside the embedding and the head"
    if recipe.active_size < recipe.size:
        size += f", of which a token uses {format_amount(recipe.active_size)}"
    if not recipe.start:
        document.add(f"The model has {size}, in the proportions of published ones.", recipe.model_keys)
        document.add("The head has its own weights, so that it can have its own rate.", {"tie_embeddings": False})
    elif user_path(recipe.start.name).exists():
        document.add(f"The initial weights give the shape, with {size}.")
    else:
        shape = without_defaults(recipe.model_keys) | {"vocab_size": None}
        document.add(f"This is the initial weights' shape, which `plan` does not download. It has {size}.", shape)
    keys = {"tokenizer_path": vocabulary.path, "vocab_size": vocabulary.rows, "eos_id": vocabulary.eos_id}
    document.add(vocabulary.reason, keys)
    can_mask = vocabulary.tokenizer and recipe.model.args.head_dim >= MIN_FLEX_HEAD_DIM
    if recipe.data.is_chat and can_mask:
        document.add("Conversations share a sequence, and must not see each other.", {"document_masking": True})
    if not recipe.start:
        _add_rope(document, recipe)
        _add_initialization(document, recipe)


def _add_rope(document: Document, recipe: Recipe) -> None:
    args = recipe.model.args
    # A family with two bases keeps its own.
    if any(layer.has_rope for layer in args.layers) and not args.rope_local_theta:
        theta = rounded(rules.rope_theta(recipe.data.seq_len))
        document.add("RoPE's base suits the length of a sequence.", {"rope_theta": theta})


def _embedding_scale(recipe: Recipe) -> float:
    """Return the factor by which the model multiplies its embedding, and so its initial values and updates too."""
    args = recipe.model.args
    return math.sqrt(args.dim) if args.scale_embeddings else 1


def _add_initialization(document: Document, recipe: Recipe) -> None:
    document.add(
        "Each projection starts at this gain over the root of its fan-in, and the embedding at this deviation.",
        {"init_gain": rules.INIT_GAIN, "init_std": rounded(rules.EMBEDDING_STD / _embedding_scale(recipe))},
    )
    document.add("The head starts at 0, so that training has no noise to undo.", {"zero_init": list(rules.ZERO_INIT)})


def _source_keys(source: Source) -> dict[str, str]:
    return source.model_dump(exclude_defaults=True) or {"dataset": source.dataset}


def _add_training(document: Document, recipe: Recipe) -> None:
    data = recipe.data
    document.table("training")
    length = f"The data has about {format_amount(data.training_tokens)} tokens to train on"
    if recipe.epochs > 1.05:
        length += f", which the run reads {format_amount(rounded(recipe.epochs))} times"
    document.add(f"{length}.", _source_keys(data.source))
    document.add(recipe.length_reason, {"tokens": recipe.tokens})
    document.add("The model learns to use a context of this many tokens.", {"seq_len": data.seq_len})
    document.add(
        f"The run has {recipe.steps:,} steps of {recipe.tokens_per_step:,} tokens, since the best batch grows with its "
        f"length. {recipe.batch_reason}",
        {"global_batch_size": recipe.batch_size},
    )
    document.add(
        "A rank takes this many sequences at a time, which changes only the speed and the memory. Times the number of "
        "data-parallel ranks, it must divide the global batch.",
        {"local_batch_size": recipe.choice.local_batch_size if recipe.choice else 1},
    )


def _add_optimizer(document: Document, recipe: Recipe) -> None:
    args = recipe.model.args
    document.table("optimizer")
    if recipe.optimizer == "Muon":
        kwargs = {f"kwargs.{key}": value for key, value in rules.MUON_KWARGS.items()}
        reason = "Muon trains the blocks' matrices, with updates that are scaled so that one rate suits every width."
        document.add(reason, {"name": "Muon"} | kwargs)
        lr = rounded(rules.muon_lr(args.n_layers, recipe.steps))
    else:
        document.add("AdamW's best rate falls as the model grows.", {"name": "AdamW"})
        lr = rounded(rules.adamw_lr(recipe.active_size))
    document.add("The groups' rates are multiples of this one, so it scales the whole recipe.", {"lr": lr})
    beta1, beta2 = rules.betas(recipe.steps, recipe.optimizer)
    document.add("These are the decay rates of Adam's moments.", {"beta1": rounded(beta1), "beta2": beta2})
    decay = rounded(rules.weight_decay(lr, recipe.steps, recipe.tokens / (recipe.active_size + recipe.head_size)))
    reason = "With this decay, the weights average over the share of the run that is best at its length."
    document.add(reason, {"weight_decay": decay})
    role_lrs = rules.role_lrs(args.dim, recipe.steps, recipe.optimizer)
    role_lrs["embedding"] /= _embedding_scale(recipe)
    _add_groups(document, recipe, {role: role_lr / lr for role, role_lr in role_lrs.items()}, decay)
    document.table("lr_scheduler")
    document.add(
        "After a short warm-up, the rate stays at its peak, and then falls linearly to 0 over this share of the run.",
        {
            "warmup_steps": rules.warmup_steps(recipe.steps, recipe.optimizer),
            "decay_type": "linear",
            "decay_ratio": rules.DECAY_RATIO,
        },
    )


def _add_gentle_optimizer(document: Document, recipe: Recipe) -> None:
    is_chat = recipe.data.is_chat
    lr = rules.continuing_lr(recipe.active_size, is_chat, recipe.tokens_per_step)
    document.table("optimizer")
    document.add(
        "A small share of the pretraining rate keeps the model from forgetting what it knows.",
        {"name": recipe.optimizer, "lr": rounded(lr)},
    )
    if is_chat:
        document.add("A fine-tuning run is too short to need weight decay.", {"weight_decay": 0.0})
    else:
        document.add(
            "Most published models were pretrained with this decay.", {"weight_decay": rules.USUAL_WEIGHT_DECAY}
        )
        _add_groups(document, recipe, {}, rules.USUAL_WEIGHT_DECAY)
    document.table("lr_scheduler")
    document.add(
        "The optimizer's state is new, so the rate warms up. It then falls linearly to 0.",
        {"warmup_steps": rules.warmup_steps(recipe.steps, "AdamW"), "decay_type": "linear"},
    )


def _add_groups(document: Document, recipe: Recipe, lr_factors: dict[str, float], decay: float) -> None:
    """Add a group for each of the model's roles that has its own rate or weight decay."""
    present = set(recipe.model.roles.values())
    for role, reason in ROLE_REASONS.items():
        factor = rounded(lr_factors[role]) if role in lr_factors else None
        own_decay = rules.role_weight_decay(role, factor or 1, decay)
        if role in present and (factor or own_decay != decay):
            written_decay = None if own_decay == decay else own_decay
            document.item("optimizer.param_groups")
            document.add(reason, {"role": role, "lr_factor": factor, "weight_decay": written_decay})


def _add_layout(document: Document, recipe: Recipe) -> None:
    choice = recipe.choice
    if not choice:
        return
    degrees = {DEGREE_KEYS[name]: degree for name, degree in asdict(choice.layout).items() if degree > 1}
    document.table("parallelism")
    document.add("FSDP shards the model over all ranks that other degrees leave.", {DEGREE_KEYS["shard"]: -1})
    degrees.pop(DEGREE_KEYS["shard"], None)
    if degrees:
        document.add(f"Of the layouts that fit {choice.layout.world_size:,} GPUs, this is about the fastest.", degrees)
    if choice.recompute != "none":
        document.table("activation_checkpoint")
        document.add("The activations fit only if some are recomputed.", CHECKPOINTING[choice.recompute][0])


def validation_count(recipe: Recipe) -> int:
    """Return how many times the run validates at most."""
    cost = max(recipe.data.validation_tokens, 1) * FORWARD_SHARE
    return min(max(int(VALIDATION_SHARE * recipe.tokens / cost), 1), MAX_VALIDATIONS)


def _add_validation(document: Document, recipe: Recipe) -> None:
    data = recipe.data
    document.table("validation")
    if not data.validation_tokens:
        document.add("The data is too short to hold any of it out.", {"enable": False})
        return
    if data.holdout:
        reason = "This share at the end of the data is never trained on, and gives val_loss."
        document.add(reason, {"enable": True, "holdout": data.holdout})
    else:
        document.add("The data's own held-out split gives val_loss.", {"enable": True} | _source_keys(data.source))
    freq = math.ceil(recipe.steps / validation_count(recipe))
    document.add(
        "Validation scores up to this many tokens, seldom enough to cost little, and at the end.",
        {"tokens": data.validation_tokens, "freq": freq},
    )


def _add_checkpoint(document: Document, recipe: Recipe) -> None:
    document.table("checkpoint")
    if recipe.start:
        document.add("The run starts from these weights.", {"initial_load_path": recipe.start.name})
    most = min(SAVE_SECONDS / _step_seconds(recipe), max(recipe.steps / MIN_SAVES, MIN_SAVE_STEPS))
    interval = math.ceil(rounded(most, 1))
    document.add(
        "The run saves about every half hour, or more often if it is short, and at its end. It keeps the newest few.",
        {"interval": interval, "keep_latest_k": KEPT_CHECKPOINTS},
    )
    before_decay = interval * int((1 - rules.DECAY_RATIO) * recipe.steps / interval)
    if before_decay and not recipe.start:
        reason = "The last save before the decay stays too, so that a longer run or an anneal can branch from it."
        document.add(reason, {"keep_every": before_decay})
