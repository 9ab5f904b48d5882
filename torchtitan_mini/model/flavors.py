"""The published shapes, and how a config overrides them. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan_mini.config.schema import ModelConfig
from torchtitan_mini.errors import UserError, refuse


@dataclass(frozen=True)
class ModelShape:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_hidden_dim: int
    vocab_size: int
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling_factor: float = 1.0
    norm_eps: float = 1e-5
    norm_type: str = "rmsnorm"


_LLAMA2 = {"vocab_size": 32_000}
_LLAMA31 = {"vocab_size": 128_256, "n_kv_heads": 8, "rope_theta": 500_000.0, "rope_scaling_factor": 8.0}
_LLAMA32 = _LLAMA31 | {"rope_scaling_factor": 32.0, "tie_embeddings": True}

FLAVORS: dict[str, dict[str, dict[str, Any]]] = {
    "llama2": {
        "debugmodel": dict(dim=256, n_layers=6, n_heads=16),
        "7B": dict(_LLAMA2, dim=4096, n_layers=32, n_heads=32, ffn_hidden_dim=11008),
        "13B": dict(_LLAMA2, dim=5120, n_layers=40, n_heads=40, ffn_hidden_dim=13824),
        "70B": dict(_LLAMA2, dim=8192, n_layers=80, n_heads=64, ffn_hidden_dim=28672, n_kv_heads=8),
    },
    "llama3": {
        "debugmodel": dict(dim=256, n_layers=6, n_heads=16, rope_theta=500_000.0),
        "1B": dict(_LLAMA32, dim=2048, n_layers=16, n_heads=32, ffn_hidden_dim=8192),
        "3B": dict(_LLAMA32, dim=3072, n_layers=28, n_heads=24, ffn_hidden_dim=8192),
        "8B": dict(_LLAMA31, dim=4096, n_layers=32, n_heads=32, ffn_hidden_dim=14336),
        "70B": dict(_LLAMA31, dim=8192, n_layers=80, n_heads=64, ffn_hidden_dim=28672),
        "405B": dict(_LLAMA31, dim=16384, n_layers=126, n_heads=128, ffn_hidden_dim=53248),
    },
}


def written_shape(config: ModelConfig) -> dict[str, Any]:
    """The flavor's values under the config's own, before anything is derived."""
    flavors = FLAVORS[config.name]
    if config.flavor not in flavors:
        raise UserError(f"model.flavor: {config.name} has {', '.join(flavors)}, but no {config.flavor!r}")
    return flavors[config.flavor] | config.model_dump(include=set(ModelShape.__dataclass_fields__), exclude_none=True)


def model_shape(config: ModelConfig, tokenizer_vocab_size: int) -> ModelShape:
    values = written_shape(config)
    dim, n_heads = values["dim"], values["n_heads"]
    derived = {
        "n_kv_heads": n_heads,
        "head_dim": dim // n_heads,
        "ffn_hidden_dim": -(-(8 * dim // 3) // 256) * 256,
        "vocab_size": tokenizer_vocab_size,
    }
    shape = ModelShape(**(derived | values))
    refuse(_shape_problems(shape, head_dim_is_derived="head_dim" not in values))
    return shape


def _shape_problems(shape: ModelShape, head_dim_is_derived: bool) -> Iterator[str]:
    if head_dim_is_derived and shape.dim % shape.n_heads:
        yield f"model.n_heads: {shape.n_heads} does not divide model.dim {shape.dim}. Change one, or set model.head_dim"
    elif shape.head_dim % 2:
        yield f"model.head_dim: RoPE turns pairs, so it should be even, not {shape.head_dim}"
    if shape.n_heads % shape.n_kv_heads:
        yield f"model.n_kv_heads: {shape.n_kv_heads} does not divide model.n_heads {shape.n_heads}"
