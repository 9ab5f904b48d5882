"""Tensor parallelism, with the sequence split between the products and the vocabulary split in the loss."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel, parallelize_module

from torchtitan_mini.internals.compiling import disable_autograd_cache
from torchtitan_mini.model.llama import Llama
from torchtitan_mini.model.loss import ChunkedLoss
from torchtitan_mini.parallel.float8 import tensor_styles
from torchtitan_mini.parallel.layout import vocabulary_share

SEQUENCE = Shard(1)


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, loss: ChunkedLoss) -> None:
    # The residual stream stays a DTensor. As a plain tensor, it loses the embedding's gradient under compile.
    plan: dict[str, ParallelStyle] = {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=SEQUENCE, use_local_output=False)
    }
    for name, layer in model.named_modules():
        from_stream, into_stream = tensor_styles(layer, mesh)
        if name.endswith((".attention.wqkv", ".feed_forward.w13")):
            plan[name] = from_stream(input_layouts=SEQUENCE)
        elif name.endswith((".attention.wo", ".feed_forward.w2")):
            plan[name] = into_stream(output_layouts=SEQUENCE, use_local_output=False)
    parallelize_module(model, mesh, plan, src_data_rank=None)
    # The embedding's result is still in flight, inside a wrapper without storage. A copy waits for it, so that the
    # first block gets what the others get, and shares their graph.
    model.tok_embeddings.register_forward_hook(lambda module, tokens, stream: stream.clone())
    disable_autograd_cache()

    if model.output.weight is not None:
        model.output.weight = nn.Parameter(distribute_tensor(model.output.weight, mesh, [Shard(0)], src_data_rank=None))
    first_id = vocabulary_share(model.shape, mesh.size()) * mesh.get_local_rank()
    model.output.loss = _VocabularyParallelLoss(loss, mesh, first_id)

    for name, module in model.named_modules():
        if any(not isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
            _replicate(name, module, mesh)


def _replicate(name: str, module: nn.Module, mesh: DeviceMesh) -> None:
    """Give each rank a copy of a norm, or of a layer that the plan does not name, and sum their gradients."""
    if any(module.children()):
        raise NotImplementedError(f"The parameters of {name or 'the model'} need a place in the plan of {__name__}")
    # Inside attention or the feed-forward layer, a rank has its own heads or columns as a plain tensor.
    sees_plain_tensors = ".attention." in name or ".feed_forward." in name

    def mark_as_own_part(_: nn.Module, inputs: tuple[Tensor, ...], mesh: DeviceMesh) -> Any:
        return tuple(x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Shard(0)]) for x in inputs)

    if sees_plain_tensors:
        distribute_module(module, mesh, input_fn=mark_as_own_part, output_fn=lambda _, y, mesh: y.to_local())
    else:
        distribute_module(module, mesh)


class _VocabularyParallelLoss:
    def __init__(self, loss: ChunkedLoss, mesh: DeviceMesh, first_id: int) -> None:
        self.group = mesh.get_group()
        self.loss = replace(loss, first_id=first_id, combine=self._combine)

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        assert isinstance(hidden, DTensor) and isinstance(weight, DTensor)
        whole_sequence = hidden.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return self.loss(whole_sequence, weight.to_local(), labels)

    def _combine(self, scores: Tensor) -> Tensor:
        parts = [torch.empty_like(scores) for _ in range(self.group.size())]
        dist.all_gather(parts, scores, group=self.group)
        log_totals, picked = torch.stack(parts, dim=1)
        return torch.stack([log_totals.logsumexp(0), picked.sum(0)])
