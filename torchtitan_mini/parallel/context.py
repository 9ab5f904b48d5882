"""Context parallelism: a rank has a part of each sequence, and in attention trades it for a part of the heads.

Every rank then attends over whole sequences, so causal work is balanced, and positions and masks need no change.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_mini.internals.meshes import all_to_all
from torchtitan_mini.model.llama import Attention, Llama


def apply_context_parallel(model: Llama, mesh: DeviceMesh, kv_heads: int) -> None:
    """After tensor parallelism, whose hooks then lie inside these. It has left each rank `kv_heads`."""
    degree, rank = mesh.size(), mesh.get_local_rank()

    def own_tokens(_: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].chunk(degree, dim=1)[rank]

    def own_labels(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        stream, labels, *rest = inputs
        return stream, labels.chunk(degree, dim=1)[rank], *rest

    model.tok_embeddings.register_forward_pre_hook(own_tokens, prepend=True)
    model.output.register_forward_pre_hook(own_labels, prepend=True)
    for module in model.modules():
        if isinstance(module, Attention):
            _trade_for_heads(module, mesh, copies=degree // math.gcd(kv_heads, degree))


def _trade_for_heads(attention: Attention, mesh: DeviceMesh, copies: int) -> None:
    """Where the KV heads are too few to go round, `copies` ranks get the same one, each with some of its queries."""
    degree, group, rows = mesh.size(), mesh.get_group(), attention.wqkv.rows_in_group
    attention.wqkv.outputs_in_group = [rows[0] // copies, *rows[1:]]

    def to_own_heads(_: Any, inputs: Any, fused: Tensor) -> Tensor:
        if copies > 1:
            q, *shared = fused.unflatten(-1, (-1, 1, sum(rows))).split(rows, dim=-1)
            shared = [part.expand(-1, -1, -1, copies, -1) for part in shared]
            fused = torch.cat([q.reshape(*q.shape[:3], copies, -1), *shared], dim=-1).flatten(2)
        return all_to_all(fused.unflatten(2, (degree, -1)).movedim(2, 0), group).movedim(0, 1).flatten(1, 2)

    def to_own_positions(_: Any, inputs: tuple[Tensor]) -> Tensor:
        return all_to_all(inputs[0].unflatten(1, (degree, -1)).movedim(1, 0), group).movedim(0, 2).flatten(2)

    attention.wqkv.register_forward_hook(to_own_heads)
    attention.wo.register_forward_pre_hook(to_own_positions, prepend=True)
