"""Pipeline parallelism: each rank keeps some stages of the model, and torch's schedules run them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torchtitan_mini.internals.compiling import keep_saved_tensors
from torchtitan_mini.internals.pipelining import MendedStage, present_timeout
from torchtitan_mini.model.llama import Llama
from torchtitan_mini.parallel.passes import reshard
from torchtitan_mini.parallel.stages import Stages
from torchtitan_mini.parallel.tensor import SEQUENCE


class Stage(nn.Module):
    """Shares its layers with the model, and runs them through the model's own forward pass."""

    def __init__(self, model: Llama, index: int, stages: Stages, mesh: DeviceMesh) -> None:
        super().__init__()
        self.index, self.tensor_mesh = index, mesh["tensor"]
        self.part = copy.deepcopy(model, memo={id(child): child for child in model.children()})
        _keep_only(self.part, [index], stages)

    def forward(self, received: Tensor, tokens: Tensor, labels: Tensor) -> Tensor:
        stream = received if self.index else None
        if stream is not None and self.tensor_mesh.size() > 1:
            stream = DTensor.from_local(stream, self.tensor_mesh, [SEQUENCE])
        result = self.part(tokens, labels, stream)
        # torch detaches a stage's result in place, which a view does not allow.
        return result.to_local().clone() if isinstance(result, DTensor) else result


def split_into_stages(model: Llama, stages: Stages, mesh: DeviceMesh) -> list[Stage]:
    """This rank's stages. `model` keeps just their parameters, under the names that they have in the whole."""
    for name, _ in model.named_parameters():
        if name.split(".")[0] not in ("tok_embeddings", "layers", "norm", "output"):
            raise NotImplementedError(f"The parameter {name} needs a stage in {__name__}")
    own = [index for index, rank in enumerate(stages.ranks) if rank == mesh.get_local_rank("pipeline")]
    modules = [Stage(model, index, stages, mesh) for index in own]
    _keep_only(model, own, stages)
    return modules


def _keep_only(model: Llama, indices: list[int], stages: Stages) -> None:
    names = [str(layer) for index in indices for layer in stages.layers[index]]
    model.layers = nn.ModuleDict({name: model.layers[name] for name in names})
    last = len(stages.layers) - 1
    for name, stage in {"tok_embeddings": 0, "norm": last, "output": last}.items():
        if stage not in indices:
            model.register_module(name, None)


class PipelinedPasses:
    """`tokens` and `stream` show the form of one micro-batch, so that torch need not run a pass to learn it."""

    def __init__(self, modules: list[Stage], stages: Stages, mesh: DeviceMesh, tokens: Tensor, stream: Tensor) -> None:
        self._modules, self._divisor, number = modules, torch.ones((), device=stream.device), len(stages.layers)
        forms = [tokens, *[stream.requires_grad_()] * (number - 1), torch.zeros((), requires_grad=True)]
        self._group = group = mesh.get_group("pipeline")
        own = [
            MendedStage(m, m.index, number, stream.device, forms[m.index], forms[m.index + 1], group=group)
            for m in modules
        ]
        if stages.schedule.endswith("ZeroBubble"):
            keep_saved_tensors()  # For FlexAttention, which is compiled even in an eager block.
        # Left to itself, a schedule would also divide the gradients by its number of micro-batches.
        self._schedule: Any = getattr(pipelining, f"Schedule{stages.schedule}")(
            own if len(own) > 1 else own[0], stages.micro_batches, loss_fn=self._divide, scale_grads=False
        )

    def backward(self, inputs: Tensor, labels: Tensor, divisor: Tensor, is_last: bool) -> Tensor:
        return self._run(self._schedule.step, inputs, labels, divisor)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = self._run(self._schedule.eval, inputs, labels, torch.ones_like(self._divisor))
        for module in self._modules:
            reshard(module)
        return loss

    def _run(self, run: Any, inputs: Tensor, labels: Tensor, divisor: Tensor) -> Tensor:
        self._divisor = divisor
        losses: list[Tensor] = []
        received = [inputs] if self._modules[0].index == 0 else []
        with present_timeout(self._group):
            run(*received, tokens=inputs, labels=labels, target=labels, losses=losses, return_outputs=False)
        return sum((loss.detach() for loss in losses), torch.zeros_like(divisor))

    def _divide(self, summed_loss: Tensor, labels: Tensor) -> Tensor:
        return summed_loss / self._divisor
