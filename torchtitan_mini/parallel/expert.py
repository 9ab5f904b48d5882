"""Expert parallelism: a rank has some of the experts, and tokens travel to them and back by all-to-all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan_mini.model.block import SparseBlock
from torchtitan_mini.model.experts import Experts, Routing
from torchtitan_mini.model.grouped import combine, dispatch, sorting
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.parallel.activation_checkpoint import with_policy
from torchtitan_mini.utils.compile import Compiler
from torchtitan_mini.utils.internals.compiling import with_any_rows


def sparse_blocks(model: Transformer) -> list[SparseBlock]:
    return [block for block in model.layers.values() if isinstance(block, SparseBlock)]


def apply_expert_parallel(block: SparseBlock, mesh: DeviceMesh, policy: str, compiler: Compiler | None) -> None:
    """After tensor parallelism. The host has to learn the loads, so the parts on either side of that are checkpointed
    and compiled each on its own. A recomputation then does not wait again."""
    experts = block.feed_forward.experts
    split = mesh["expert", "tensor"] if mesh["tensor"].size() > 1 else mesh["expert"]
    for layer in (experts.w13, experts.w2):
        placements = [Shard(0), *getattr(layer.weight, "placements", [])]
        values = distribute_tensor(
            torch.empty(layer.weight.shape, device="meta"), split, placements, src_data_rank=None
        )
        layer.weight = nn.Parameter(values, layer.weight.requires_grad)
    vars(block)["up_to_experts"] = with_policy(block.up_to_experts, policy, compiler)
    if compiler:
        experts.dispatch, experts.combine = compiler(experts.dispatch), compiler(experts.combine)
        experts.activate = partial(_for_any_load, experts.activate, compiler(experts.activate))
    elif policy == "op":  # The compiler recomputes it unasked.
        experts.activate = with_policy(experts.activate, "full", None)
    group = mesh.get_group("expert")
    # Per operator there is no more to gain: all else that this part keeps is an operand or a result of a product.
    at_experts = with_policy(partial(_at_experts, experts, group), "full" if policy == "full" else "none", None)

    def forward(tokens: Tensor, routing: Routing) -> Tensor:
        leaving = routing.counts.view(group.size(), -1)
        arriving = _AllToAll.apply(leaving, [1] * group.size(), [1] * group.size(), group)
        sent, received = rows_for_each_rank(leaving, arriving)
        rows = at_experts(tokens, routing, arriving, sent, received)
        return experts.combine(_AllToAll.apply(rows, received, sent, group), routing)

    experts.forward = forward


def rows_for_each_rank(leaving: Tensor, arriving: Tensor) -> list[list[int]]:
    """The one place in a layer where the host waits for the device."""
    return torch.stack([leaving, arriving]).sum(-1).tolist()


def _at_experts(
    experts: Experts,
    group: dist.ProcessGroup,
    tokens: Tensor,
    routing: Routing,
    arriving: Tensor,
    sent: list[int],
    received: list[int],
) -> Tensor:
    """`arriving` counts the rows by their rank and their expert here, and they come and go back in that order."""
    own_experts = torch.arange(arriving.shape[1], device=arriving.device).repeat(len(arriving))
    by_expert = sorting(own_experts.repeat_interleave(arriving.flatten(), output_size=sum(received)))
    rows = dispatch(_AllToAll.apply(experts.dispatch(tokens, routing), sent, received, group), *by_expert)
    weights = dispatch(_AllToAll.apply(routing.weights, sent, received, group), *by_expert)
    return combine(experts.multiply(rows, weights, arriving.sum(0)), *by_expert)


def _for_any_load(eager: Callable[..., Tensor], compiled: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The compiler would make graphs of their own for no row and for one."""
    return compiled(*map(with_any_rows, tensors)) if len(tensors[0]) > 1 else eager(*tensors)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
