"""A Llama's config.json, to and from our [model] keys."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from torchtitan_mini.config.schema import ModelConfig
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.model import rope
from torchtitan_mini.model.flavors import ModelShape

THEIR_KEY = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
THEIR_DEFAULTS = {"tie_word_embeddings": False, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6}

# Settings of which one value is implemented. An export states the first group.
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
}
ABSENT = {"quantization_config": None, "auto_map": None, "partial_rotary_factor": 1.0, "rope_interleaved": False}
LLAMA3_ROPE = {
    "original_max_position_embeddings": rope.ORIGINAL_CONTEXT,
    "low_freq_factor": rope.LOW_FREQUENCY_TURNS,
    "high_freq_factor": rope.HIGH_FREQUENCY_TURNS,
}


def model_keys(config: dict[str, Any], file: str) -> dict[str, Any]:
    if config.get("model_type") != "llama":
        raise UserError(f"{file}: model_type is {config.get('model_type')!r}, and only 'llama' is implemented")
    # transformers 4 writes rope_scaling beside rope_theta, and 5 writes rope_parameters with rope_theta inside.
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(scaling, dict):
        raise UserError(f"{file}: the RoPE settings should be an object, not {scaling!r}")
    theirs = THEIR_DEFAULTS | {key: value for key, value in (config | scaling).items() if value is not None}
    rope_type = scaling.get("rope_type", scaling.get("type", "default"))
    refuse(f"{file}: {problem}" for problem in _problems(theirs, rope_type))

    keys: dict[str, Any] = {ours: theirs.get(key) for ours, key in THEIR_KEY.items()}
    keys["rope_scaling_factor"] = theirs["factor"] if rope_type == "llama3" else 1.0
    keys["context_length"] = theirs.get("max_position_embeddings")
    try:
        model = ModelConfig(**keys)
    except ValidationError as error:
        ours, detail = str(error.errors()[0]["loc"][0]), error.errors()[0]
        raise UserError(f"{file}: {THEIR_KEY.get(ours, ours)} is {detail['input']!r}. {detail['msg']}") from None
    derived = {"n_kv_heads": keys["n_heads"], "head_dim": keys["dim"] // keys["n_heads"], "norm_type": "rmsnorm"}
    return derived | model.model_dump(include=set(keys), exclude_none=True)


def _problems(theirs: dict[str, Any], rope_type: Any) -> Iterator[str]:
    scaled = rope_type == "llama3"
    for key in (*REQUIRED, *(["factor", *LLAMA3_ROPE] if scaled else [])):
        if key not in theirs:
            yield f"{key} is missing"
    if not scaled and rope_type != "default":
        yield f"rope_type is {rope_type!r}, and only 'default' and 'llama3' are implemented"
    for key, implemented in (LLAMA | ABSENT | (LLAMA3_ROPE if scaled else {})).items():
        if theirs.get(key, implemented) != implemented:
            only = "that is not implemented" if implemented is None else f"only {implemented!r} is implemented"
            yield f"{key} is {theirs[key]!r:.80}, and {only}"


def config_json(shape: ModelShape, context_length: int, dtype: str) -> dict[str, Any]:
    """In transformers 4's spelling, which 5, vLLM and llama.cpp read too."""
    if not shape.norm_type.endswith("rmsnorm"):
        raise UserError(f"model.norm_type is {shape.norm_type}, and a Hugging Face Llama has only RMSNorm")
    if shape.dim % shape.n_heads:
        raise UserError(f"transformers needs model.n_heads {shape.n_heads} to divide model.dim {shape.dim}")
    scaling = None
    if shape.rope_scaling_factor != 1:
        scaling = {"rope_type": "llama3", "factor": shape.rope_scaling_factor} | LLAMA3_ROPE
        if context_length <= rope.ORIGINAL_CONTEXT:  # transformers wants a scaled model's context to be longer.
            context_length = round(rope.ORIGINAL_CONTEXT * shape.rope_scaling_factor)
    values = {key: getattr(shape, ours) for ours, key in THEIR_KEY.items()}
    return LLAMA | values | {"rope_scaling": scaling, "max_position_embeddings": context_length, "torch_dtype": dtype}
