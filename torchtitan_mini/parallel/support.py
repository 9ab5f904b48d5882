"""What float8 and async tensor parallelism need: of the config and of the cards.

Imports torch only to look at float8's layers, and never torchao or DTensor: a refusal comes at once, on any machine.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchtitan_mini.config.schema import Config, Float8Config
from torchtitan_mini.model.flavors import ModelShape
from torchtitan_mini.parallel.layout import Layout

if TYPE_CHECKING:
    from torch import nn

FLOAT8 = "quantize.linear.float8"
ASYNC = "parallelism.enable_async_tensor_parallel"
GATHER = f"{FLOAT8}.enable_fsdp_float8_all_gather"
TENSORWISE = f"{FLOAT8}.recipe_name = tensorwise"
CONVERTERS = ("float8", FLOAT8)
# The dimension of each weight that tensor.py splits.
TENSOR_SPLIT = {"wqkv": 0, "w13": 0, "wo": 1, "w2": 1}


def uses_float8(config: Config) -> bool:
    return any(name in CONVERTERS for name in config.model.converters)


def float8_layers(model: "nn.Module", config: Float8Config) -> "dict[str, nn.Linear]":
    """The linear layers that the filters leave. The output head is no `nn.Linear`."""
    from torch import nn

    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not any(_filtered_parts(name, layer, config.filter_fqns))
    }


def _filtered_parts(name: str, layer: "nn.Module", filters: list[str]) -> list[bool]:
    """`wq` lies within `wqkv`, but means one part. Only a filter that is within no part's name means the whole."""
    parts = [f"{name.rpartition('.')[0]}.{part}" for part in getattr(layer, "part_names", [])] or [name]
    whole = any(text in name and not any(text in part for part in parts) for text in filters)
    return [whole or any(text in part for text in filters) for part in parts]


def setting_problems(config: Config) -> Iterator[str]:
    for name in config.model.converters:
        if name not in CONVERTERS:
            yield f"model.converters: this version does not support {name!r}. The only converter is float8"
    float8, compile = config.quantize.linear.float8, config.compile
    is_tensorwise = float8.recipe_name in (None, "tensorwise")
    if uses_float8(config):
        if float8.enable_fsdp_float8_all_gather and not is_tensorwise:
            yield f"{GATHER}: needs one scale a weight. Set {TENSORWISE}, or turn this off"
        if float8.precompute_float8_dynamic_scale_for_fsdp:
            key = f"{FLOAT8}.precompute_float8_dynamic_scale_for_fsdp"
            if not float8.enable_fsdp_float8_all_gather:
                yield f"{key}: these scales serve only the float8 all-gather. Set {GATHER}, or turn this off"
            if config.training.enable_cpu_offload:
                yield f"{key}: a weight loses its scale as training.enable_cpu_offload moves it. Turn one of them off"
    if config.parallelism.enable_async_tensor_parallel:
        if config.parallelism.tensor_parallel_degree == 1:
            yield f"{ASYNC}: needs parallelism.tensor_parallel_degree above 1. Raise that, or turn this off"
        if not (compile.enable and "model" in compile.components and compile.backend == "inductor"):
            yield (
                f"{ASYNC}: is the compiler's work. Set compile.enable, with model among compile.components and "
                "inductor as compile.backend, or turn this off"
            )
        if uses_float8(config) and not is_tensorwise:
            yield f"{ASYNC}: overlaps next to nothing with a scale a row. Set {TENSORWISE}, or turn this off"


def float8_shape_problems(config: Config, shape: ModelShape, layout: Layout) -> Iterator[str]:
    if not uses_float8(config):
        return
    from torchtitan_mini.model.llama import meta_llama

    float8, model, key = config.quantize.linear.float8, meta_llama(shape), f"{FLOAT8}.filter_fqns"
    linear, chosen = float8_layers(model, Float8Config()), float8_layers(model, float8)
    names = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in linear))
    for text in float8.filter_fqns:
        if text not in "output" and not any(any(_filtered_parts(*item, [text])) for item in linear.items()):
            yield f"{key}: {text!r} is part of no linear layer's name. The names are {names}"
    if not chosen:
        yield f"{key}: leaves no layer in float8. Drop a filter, or empty model.converters"
    micro_batch = config.parallelism.pipeline_parallel_microbatch_size
    rows = micro_batch if layout.pipeline > 1 else config.training.local_batch_size
    tokens, shards = rows * config.training.seq_len // layout.context, layout.shard * layout.context
    if tokens % 16 and float8.recipe_name != "rowwise_with_gw_hp":
        yield (
            f"model.converters: float8 needs a multiple of 16 tokens in a rank's forward pass, not {tokens}. "
            f"Change training.seq_len, or set {FLOAT8}.recipe_name = rowwise_with_gw_hp"
        )
    for name, layer in linear.items():
        kind, size = name.rpartition(".")[2], list(layer.weight.shape)
        if kind in TENSOR_SPLIT:
            size[TENSOR_SPLIT[kind]] //= layout.tensor
        if len(set(_filtered_parts(name, layer, float8.filter_fqns))) > 1:
            yield f"{key}: names only some parts of {kind}, which is one matrix here. Name {kind}, or none of them"
        elif name in chosen and (size[0] % 16 or size[1] % 16):
            yield (
                f"model.converters: float8 needs sides that are multiples of 16, but a rank's part of {kind} is "
                f"{size[0]} x {size[1]}. Add {kind} to {key}, or change the model's shape or the tensor degree"
            )
        elif name in chosen and float8.enable_fsdp_float8_all_gather and size[0] % shards:
            yield (
                f"{GATHER}: needs even shards, but {shards} ranks share {size[0]} rows "
                f"of {kind}. Turn this off, or shard over fewer ranks with parallelism.data_parallel_replicate_degree"
            )


def card_problems(config: Config, capability: tuple[int, int] | None, ranks_on_node: int) -> Iterator[str]:
    """`capability` is the GPU's compute capability, or None for a CPU."""
    float8 = config.quantize.linear.float8
    if uses_float8(config) and not float8.emulate and (capability or (0, 0)) < (8, 9):
        this = f"this one has {capability[0]}.{capability[1]}" if capability else "there is no GPU"
        yield (
            f"model.converters: float8 needs a GPU of compute capability 8.9 or more, such as an H100, and {this}. "
            f"Set {FLOAT8}.emulate to try it slowly, or empty model.converters"
        )
    # Beside a norm's weight, FSDP sends a block as bytes.
    only_float8 = uses_float8(config) and config.model.norm_type == "np_layernorm"
    if only_float8 and float8.enable_fsdp_float8_all_gather and not capability:
        yield f"{GATHER}: on a CPU, this cannot carry blocks of model.norm_type np_layernorm. Turn this off"
    if config.parallelism.enable_async_tensor_parallel and not capability:
        yield f"{ASYNC}: needs CUDA, and there is no GPU. Turn this off: tensor parallelism gives the same run without"
    if config.parallelism.enable_async_tensor_parallel and ranks_on_node % config.parallelism.tensor_parallel_degree:
        yield (
            f"{ASYNC}: reads other GPUs' memory, so parallelism.tensor_parallel_degree must divide the "
            f"{ranks_on_node} ranks of a node. Lower that, or turn this off"
        )
