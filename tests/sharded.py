"""What tests do on each rank with the real build."""

import functools
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
from plain import plan_for

from torchtitan_mini import build as building
from torchtitan_mini.parallel.mesh import data_rank, process_group


@contextmanager
def builder(cpu_offload=False):
    """Gives a function from settings to a plan and a step. Its builds share their meshes, which are slow to make."""

    def build(settings):
        plan = plan_for(settings, dist.get_world_size())
        return plan, building.build(plan, device)

    cached = mock.patch.object(building, "build_mesh", functools.cache(building.build_mesh))
    with process_group(cpu_offload=cpu_offload) as device, cached:
        yield build


def own_micro_batches(plan, step, inputs, labels):
    rank, rows = data_rank(step.model.mesh), plan.config.training.local_batch_size
    parts = [x.to(step.model.device).chunk(plan.layout.data_parallel)[rank].split(rows) for x in (inputs, labels)]
    return list(zip(*parts, strict=True))


def whole_weights(step):
    return {name: p.full_tensor().detach().cpu().clone() for name, p in step.model.module.named_parameters()}


def step_and_gradients(plan, step, inputs, labels, number=1):
    """The fused kernel clips, so what the optimizer is handed are the gradients before clipping."""
    gradients = {}

    def keep(*_):
        gradients.update({n: p.grad.full_tensor().cpu().clone() for n, p in step.model.module.named_parameters()})

    with step.schedule.optimizers.members[0].register_step_pre_hook(keep):
        result = step(number, own_micro_batches(plan, step, inputs, labels))
    return result, gradients
