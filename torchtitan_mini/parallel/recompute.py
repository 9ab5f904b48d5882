"""Recomputation and compilation of the blocks. Both wrap `forward`, so that no wrapper shows in a name."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torchtitan_mini.compiler import Compiler
from torchtitan_mini.config.schema import RecomputeConfig


def recompute_and_compile(blocks: Iterable[nn.Module], config: RecomputeConfig, compiler: Compiler | None) -> None:
    compiled = compiler or (lambda function: function)
    for number, block in enumerate(blocks, start=1):
        if config.mode == "selective" and config.selective_ac_option == "op":
            # The compiler goes outside, or the policy would not see the operators.
            block.forward = compiled(_keeping_costly_results(block.forward))
        elif config.mode == "full" or (config.mode == "selective" and number % int(config.selective_ac_option) == 0):
            # The compiler goes inside, so that all blocks share one graph.
            block.forward = partial(checkpoint, compiled(block.forward), use_reentrant=False)
        else:
            block.forward = compiled(block.forward)


def _keeping_costly_results(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Under compile, torch advises every user against in-place operators, of which the blocks have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)

    def recomputing(*inputs: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_costly_results)

    return recomputing


def _costly_results() -> Any:
    aten = torch.ops.aten
    return create_selective_checkpoint_contexts(
        [
            aten.mm.default,
            aten._scaled_mm.default,
            # float8's scale: one number, for which a whole tensor is read.
            aten.max.default,
            aten._scaled_dot_product_cudnn_attention.default,
            aten._scaled_dot_product_flash_attention.default,
            aten._scaled_dot_product_efficient_attention.default,
            aten._scaled_dot_product_flash_attention_for_cpu.default,
            torch.ops.higher_order.flex_attention,
            torch.ops._c10d_functional.reduce_scatter_tensor.default,
        ]
    )
