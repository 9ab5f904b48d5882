"""This module finds the model of a family that has a given number of parameters outside the embedding and the head."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torchtitan_mini.config.keys import nested_keys
from torchtitan_mini.config.model import ModelConfig
from torchtitan_mini.model.args import LayerSpec, ModelArgs, dotted
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import FAMILIES, model_args
from torchtitan_mini.model.families.family import Keys
from torchtitan_mini.recipe import rules
from torchtitan_mini.utils.errors import collect_problems

MIN_SIZE = 10_000
MAX_SIZE = 10**12
# From 2048 on, the heads of each width divide among 8 tensor-parallel ranks.
WIDTHS = [16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536]
WIDTHS += [2048, 3072, 4096, 5120, 6144, 7168, 8192, 10240, 12288, 14336, 16384, 20480, 24576]
# Every kind of layer of a family occurs among this many.
PROBED_LAYERS = 4
# These weights say how much a candidate's errors count beside that of its depth.
SIZE_WEIGHT = 12
FFN_WEIGHT = 2


class Candidate(NamedTuple):
    """A Candidate is a shape, with its distance from the wanted size and from the best proportions."""

    distance: float
    width: int
    layers: int
    hidden: int
    """`hidden` is the width of the feed-forward network, or of one expert."""


@cache
def shape_keys(family: str, size: int) -> Keys:
    """Return the dotted keys of [model] for the family's model of this size. All experts count towards the size."""

    def usual_size(width: int) -> float:
        return _count(family, width, round(rules.shape(width).n_layers), _usual_hidden(family, width))

    nearest = bisect_left(WIDTHS, float(size), key=usual_size)
    widths = WIDTHS[max(nearest - 1, 0) : nearest + 1]
    best = min(candidate for width in widths for candidate in _candidates(family, width, size))
    return _keys(family, best.width, best.layers, best.hidden)


def define(keys: Keys, vocab_size: int) -> ModelDefinition:
    """Return the model that these dotted keys of [model] describe."""
    return ModelDefinition(_args(keys, vocab_size))


def without_defaults(keys: Keys) -> Keys:
    """Return the keys of a model, without those that its family would give the same values."""
    wanted = _args(keys)
    for key in [key for key in keys if key not in ("name", "dim", "n_layers", "n_heads")]:
        fewer = {name: value for name, value in keys.items() if name != key}
        if collect_problems([], _args, fewer) == wanted:
            keys = fewer
    return keys


def _args(keys: Keys, vocab_size: int = 1) -> ModelArgs:
    return model_args(ModelConfig(**nested_keys(keys)), vocab_size)


def _candidates(family: str, width: int, size: int) -> Iterator[Candidate]:
    """Yield shapes of this width at several depths, each with the feed-forward width that best meets the size."""
    best_depth = rules.shape(width).n_layers
    usual = _usual_hidden(family, width)
    unit = _unit(usual)
    depth = round(size / _count(family, width, PROBED_LAYERS, usual) * PROBED_LAYERS)
    for layers in range(max(depth - 2, 2), depth + 3):
        fixed = _count(family, width, layers, 0)
        slope = _count(family, width, layers, 1) - fixed
        hidden = unit * max(round((size - fixed) / slope / unit), 1)
        distance = math.log(layers / best_depth) ** 2 + (FFN_WEIGHT * math.log(hidden / usual)) ** 2
        distance += (SIZE_WEIGHT * math.log((fixed + slope * hidden) / size)) ** 2
        args = _args(_keys(family, width, layers, hidden))
        if args.layers[-1].mixer != args.attention_mixer:  # Published hybrids end with attention.
            distance += 0.25
        yield Candidate(distance, width, layers, hidden)


def _unit(width: float) -> int:
    """Return the power of two to which a width is rounded. The kernels for experts need at least 8."""
    return min(2 ** max(int(math.log2(width / 12)), 3), 256)


def _count(family: str, width: int, layers: int, hidden: float) -> float:
    """Count the parameters outside the embedding and the head. The count is linear in `hidden`."""
    structures = [layer.structure for layer in _args(_keys(family, width, layers, 8)).layers]
    at_8, at_16 = (sum(map(_layer_sizes(family, width, probe).__getitem__, structures)) for probe in (8, 16))
    return width + at_8 + (at_16 - at_8) * (hidden - 8) / 8


@cache
def _layer_sizes(family: str, width: int, hidden: int) -> dict[LayerSpec, int]:
    model = define(_keys(family, width, PROBED_LAYERS, hidden), 1)
    blocks = zip(model.args.layers, model.meta.layers.values(), strict=True)
    return {layer.structure: sum(weight.numel() for weight in block.parameters()) for layer, block in blocks}


@cache
def _smallest_flavor(family: str) -> ModelArgs:
    """Return the flavor that a config gets by default, whose switches are the family's."""
    return _args({"name": family})


def _published(family: str, key: str) -> int:
    """Return a key's value in the first published flavor that sets it."""
    flavors = (keys for name, keys in FAMILIES[family].flavors.items() if not name.startswith("debug"))
    return next(keys[key] for keys in flavors if key in keys)


def _experts(family: str, width: int) -> tuple[int, int]:
    """Return the number of experts and of those that a token visits. Mixtral keeps its few large ones."""
    return min(rules.experts(width), (_published(family, "moe.num_experts"), _published(family, "moe.top_k")))


def _usual_hidden(family: str, width: int) -> float:
    """Return the feed-forward width. The experts that a token visits are together as wide as a dense network."""
    moe = _smallest_flavor(family).moe
    visited = _experts(family, width)[1] + moe.num_shared_experts if moe else 1
    return rules.shape(width).ffn_hidden_dim / visited


def _keys(family: str, width: int, layers: int, hidden: int) -> Keys:
    shape = rules.shape(width)
    base = _smallest_flavor(family)
    keys: Keys = {
        "name": family,
        "dim": width,
        "n_layers": layers,
        "n_heads": width // shape.head_dim,
        "n_kv_heads": shape.n_kv_heads,
    }
    if not base.moe:
        keys["ffn_hidden_dim"] = hidden
    elif base.moe.first_dense_layers:
        unit = _unit(shape.ffn_hidden_dim)
        keys["ffn_hidden_dim"] = unit * round(shape.ffn_hidden_dim / unit)
    if base.moe:
        count, top_k = _experts(family, width)
        keys |= dotted({"moe": {"num_experts": count, "top_k": top_k, "hidden_dim": hidden}})
    if base.sliding_window:
        keys["sliding_window"] = _published(family, "sliding_window")
    return keys | _mixer_keys(base, width, shape)


def _mixer_keys(base: ModelArgs, width: int, shape: rules.Shape) -> Keys:
    """Return the sizes of the mixers other than plain attention, in the proportions of the published models."""
    heads = width // shape.head_dim
    if base.latent_attention:
        table = {
            "kv_lora_rank": min(4 * shape.head_dim, width // 2),
            "qk_nope_head_dim": shape.head_dim,
            "qk_rope_head_dim": shape.head_dim // 2,
            "v_head_dim": shape.head_dim,
        }
        return {"n_kv_heads": heads} | dotted({"latent_attention": table})
    linear = base.linear_attention
    if not linear:
        return {}
    table = {
        "num_key_heads": heads if linear.num_key_heads == linear.num_value_heads else shape.n_kv_heads,
        "num_value_heads": heads,
        "key_head_dim": linear.key_head_dim * shape.head_dim // base.head_dim,
        "value_head_dim": linear.value_head_dim * shape.head_dim // base.head_dim,
    }
    return dotted({"linear_attention": table})
