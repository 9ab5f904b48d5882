"""This module applies pipeline parallelism: each rank keeps some stages, and torch's schedules run them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torchtitan_mini.config.parallelism import ZERO_BUBBLE_SCHEDULES
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.parallel.forward_backward import reshard
from torchtitan_mini.parallel.stages import Stages
from torchtitan_mini.parallel.tensor import SEQUENCE
from torchtitan_mini.parallel.tied import TiedEnds
from torchtitan_mini.utils.internals.compiling import keep_saved_tensors
from torchtitan_mini.utils.internals.pipelining import (
    FrozenStage,
    LowestTrainedStage,
    PatchedPipelineStage,
    using_group_timeout,
)

# The objective's extras go to the schedule as keywords, with this prefix to keep them apart from its own.
EXTRA = "extra_"


class Stage(nn.Module):
    """A Stage shares some layers with the model, and runs them through the model's own forward pass."""

    def __init__(self, model: Transformer, index: int, stages: Stages, mesh: DeviceMesh, loss: ChunkedLoss) -> None:
        super().__init__()
        self.index = index
        self.tensor_mesh = mesh["tensor"]
        self.loss = loss
        self.frozen_stages = _frozen_stages(model, stages)
        shared = [*model.children(), model.sums]
        self.part = copy.deepcopy(model, memo={id(child): child for child in shared})
        _keep_only(self.part, [index], stages)
        self._is_training = lambda: model.training

    def forward(self, received: Tensor, input_ids: Tensor, labels: Tensor, **keywords: Tensor) -> Tensor:
        self.part.training = self._is_training()
        hidden_states = received if self.index else None
        if hidden_states is not None and self.index <= self.frozen_stages:
            hidden_states = hidden_states.detach()
        if hidden_states is not None and self.tensor_mesh.size() > 1:
            hidden_states = DTensor.from_local(hidden_states, self.tensor_mesh, [SEQUENCE])
        extras = {name.removeprefix(EXTRA): values for name, values in keywords.items()}
        with self.loss.training_on(input_ids, labels, extras):
            result = self.part(input_ids, labels, hidden_states)
        # torch detaches a stage's result in place, which a view does not allow.
        return result.to_local().clone() if isinstance(result, DTensor) else result


def keep_own_stages(model: Transformer, stages: Stages, mesh: DeviceMesh, loss: ChunkedLoss) -> list[Stage]:
    """Return this rank's stages. `model` keeps only their parameters, under their names in the whole model."""
    own = [index for index, rank in enumerate(stages.ranks) if rank == mesh.get_local_rank("pipeline")]
    modules = [Stage(model, index, stages, mesh, loss) for index in own]
    _keep_only(model, own, stages)
    return modules


def _frozen_stages(model: Transformer, stages: Stages) -> int:
    """Count the stages before the first that has a trainable parameter."""
    modules = [[f"layers.{layer}" for layer in layers] for layers in stages.layers]
    modules[0] += model.first_stage
    modules[-1] += model.last_stage
    for index, names in enumerate(modules):
        if any(weight.requires_grad for name in names for weight in model.get_submodule(name).parameters()):
            return index
    return len(modules)


def _stage_class(module: Stage) -> type[PatchedPipelineStage]:
    if module.index < module.frozen_stages:
        return FrozenStage
    return LowestTrainedStage if 0 < module.frozen_stages == module.index else PatchedPipelineStage


def _keep_only(model: Transformer, indices: list[int], stages: Stages) -> None:
    """Remove from a model all modules but those of the given stages."""
    names = [str(layer) for index in indices for layer in stages.layers[index]]
    model.layers = nn.ModuleDict({name: model.layers[name] for name in names})
    for stage, ends in [(0, model.first_stage), (len(stages.layers) - 1, model.last_stage)]:
        if stage not in indices:
            for name in ends:
                model.register_module(name, None)


class Pipeline:
    """A Pipeline runs a local batch through this rank's stages, cut into micro-batches."""

    def __init__(
        self,
        modules: list[Stage],
        stages: Stages,
        mesh: DeviceMesh,
        *,
        tied: TiedEnds | None,
        input_ids: Tensor,
        hidden_states: Tensor,
    ) -> None:
        """Take examples of one micro-batch's ids and hidden states, so that torch need not run a pass for shapes."""
        device = hidden_states.device
        count = len(stages.layers)
        self._modules = modules
        self._tied = tied
        self._is_within_step = False
        self._divisor = torch.ones((), device=device)
        self._group = mesh.get_group("pipeline")
        # These are the examples of what enters each stage, and of the loss that leaves the last.
        between = [hidden_states.detach().requires_grad_(index > modules[0].frozen_stages) for index in range(1, count)]
        examples = [input_ids, *between, torch.zeros((), requires_grad=True)]
        own = []
        for module in modules:
            received, sent = examples[module.index : module.index + 2]
            own.append(_stage_class(module)(module, module.index, count, device, received, sent, group=self._group))
        if stages.schedule in ZERO_BUBBLE_SCHEDULES:
            keep_saved_tensors()  # FlexAttention is compiled even in an eager block.
        # By default, a schedule would also divide the gradients by its number of micro-batches.
        self._schedule: Any = getattr(pipelining, f"Schedule{stages.schedule}")(
            own if len(own) > 1 else own[0], stages.micro_batches, loss_fn=self._divide, scale_grads=False
        )

    def __call__(self, inputs: Tensor, labels: Tensor, divisor: Tensor, is_last: bool) -> Tensor:
        self._divisor = divisor
        loss = self._run(self._schedule.step, inputs, labels, self._modules[0].loss.extras_for(inputs, labels))
        self._is_within_step = not is_last
        if self._tied and is_last:
            self._tied.return_gradient()
        return loss

    def forward_only(self, inputs: Tensor, labels: Tensor) -> Tensor:
        self._divisor = torch.ones_like(self._divisor)
        loss = self._run(self._schedule.eval, inputs, labels, extras={})
        for module in self._modules:
            reshard(module)
        return loss

    def _run(self, run: Any, inputs: Tensor, labels: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """Run the schedule, which cuts every keyword's tensor into micro-batches as it cuts the labels."""
        if self._tied and not self._is_within_step:
            self._tied.send_weights()
        losses: list[Tensor] = []
        received = [inputs] if self._modules[0].index == 0 else []
        keywords = {EXTRA + name: values for name, values in extras.items()}
        with using_group_timeout(self._group):
            run(
                *received,
                input_ids=inputs,
                labels=labels,
                target=labels,
                losses=losses,
                return_outputs=False,
                **keywords,
            )
        return sum((loss.detach() for loss in losses), torch.zeros_like(self._divisor))

    def _divide(self, summed_loss: Tensor, labels: Tensor) -> Tensor:
        return summed_loss / self._divisor
