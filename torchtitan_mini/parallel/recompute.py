"""Recomputation and compilation of the blocks. Both wrap `forward`, so that no wrapper shows in a name."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torchtitan_mini.compiler import Compiler
from torchtitan_mini.config.schema import RecomputeConfig
from torchtitan_mini.internals.compiling import costly_operators, silence_in_place_advice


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
    silence_in_place_advice()

    def recomputing(*inputs: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_costly_results)

    return recomputing


def _costly_results() -> Any:
    return create_selective_checkpoint_contexts(costly_operators())
