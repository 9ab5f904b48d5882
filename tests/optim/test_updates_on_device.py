"""The updates that a GPU runs, on a CPU: with parameters of several meshes, and with steps that are skipped."""

from unittest import mock

import pytest
import torch
from support.plain import assert_all_close, plain_model
from support.ranks import on_ranks
from support.sharded import builder, whole_weights

from torchtitan_mini.optim import adam, update_choice
from torchtitan_mini.parallel.shards import local, own_shard

RUN = {"model.moe.num_experts": 4, "model.moe.top_k": 2, "model.moe.hidden_dim": 12, "model.n_layers": 1}
RUN |= {"parallelism.expert_parallel_degree": 2, "optimizer.lr": 0.01}
RUN |= {"lr_scheduler.warmup_steps": 0, "lr_scheduler.decay_ratio": 0}
RUN_WITH_GROUPS = RUN | {
    "optimizer.param_groups": '[{role = "norm", lr_factor = 3, beta1 = 0.5}, {role = "head", beta2 = 0.25}]'
}
COMPILED = {"compile.enable": True, "compile.components": "optimizer", "compile.backend": "aot_eager"}
ADAMS = [
    {"optimizer.name": name, "optimizer.implementation": implementation, "optimizer.tensor_lr": tensor_lr}
    for name in ("Adam", "AdamW")
    for implementation in ("fused", "foreach", "for-loop")
    for tensor_lr in (True, False)
]


def as_on_a_gpu():
    def choose(config, device, compile_update):
        return adam.choose_path(config, torch.device("cuda"), compile_update)

    return mock.patch.object(update_choice, "choose_path", choose)


def update_with(step, gradients, number):
    for name, parameter in step.parameters.items():
        parameter.grad = torch.zeros_like(parameter)
        local(parameter.grad).copy_(gradients[name][own_shard(parameter)[1]])
    step.schedule.apply(number)
    return step.update(torch.ones(()))


def all_state(step):
    members = step.schedule.optimizers.members
    state = [value for member in members for entry in member.state.values() for value in entry.values()]
    return [local(tensor).clone() for tensor in [*step.parameters.values(), *state]]


def item(tensor):
    raise AssertionError("The host would wait")


def assert_skips(step, gradients, number):
    """A step that is not finite, and one that the guard stops, change no bit and read nothing on the host."""
    before = all_state(step)
    with mock.patch.object(torch.Tensor, "item", item):
        assert update_with(step, {name: values * torch.nan for name, values in gradients.items()}, number).skip
        with mock.patch.object(step, "guard", lambda clip: clip._replace(skip=torch.ones(()))):
            update_with(step, gradients, number)
    torch.testing.assert_close(all_state(step), before, rtol=0, atol=0)


def compare_with_torch(cases):
    torch.manual_seed(0)
    with builder() as build, as_on_a_gpu():
        for settings in cases:
            spec, step = build(RUN_WITH_GROUPS | settings)
            model = plain_model(spec)
            named = dict(model.named_parameters())
            is_muon = settings["optimizer.name"] == "Muon"
            # test_muon.py judges the matrices.
            judged = [name for name in named if not (is_muon and name in step.model.matrices)]
            kind = torch.optim.Adam if settings["optimizer.name"] == "Adam" else torch.optim.AdamW
            norms = [name for name in named if "norm" in name]
            groups = [
                {"params": [named[name] for name in norms], "lr": 0.03, "betas": (0.5, 0.95)},
                {"params": [named["output.weight"]], "betas": (0.9, 0.25)},
                {"params": [named[name] for name in named if name not in [*norms, "output.weight"]]},
            ]
            reference = kind(groups, lr=0.01, betas=(0.9, 0.95), weight_decay=0.1, foreach=False)
            for number in (1, 2, 3):
                gradients = {name: torch.randn_like(parameter) for name, parameter in named.items()}
                assert_skips(step, gradients, number)
                update_with(step, gradients, number)
                for name, parameter in named.items():
                    parameter.grad = gradients[name]
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
                reference.step()
            found = whole_weights(step)
            assert_all_close({name: found[name] for name in judged}, {name: named[name] for name in judged}, settings)


def test_eager_updates_of_several_meshes_are_torchs_and_skip_on_the_device():
    muon = {"optimizer.name": "Muon", "optimizer.implementation": "foreach"}
    on_ranks(2, compare_with_torch, [*ADAMS, muon])


@pytest.mark.slow
def test_compiled_updates_of_several_meshes_are_torchs_and_skip_on_the_device():
    cases = [("Adam", "foreach"), ("AdamW", "for-loop"), ("Muon", "fused")]
    cells = [COMPILED | {"optimizer.name": name, "optimizer.implementation": kind} for name, kind in cases]
    on_ranks(2, compare_with_torch, cells)


class ScalarsInTensors(torch.optim.Optimizer):
    """SGD, with the mix of DTensors and plain tensors that torch's capturable optimizers have on a GPU."""

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rates = [torch.tensor(group["lr"]) for _ in group["params"]]
            torch._foreach_sub_(group["params"], torch._foreach_mul([p.grad for p in group["params"]], rates))


def step_of_a_factory():
    with builder() as build:
        spec, step = build(RUN | {"optimizer.name": f"{__name__}:ScalarsInTensors", "training.max_norm": 0})
        named = dict(plain_model(spec).named_parameters())
        update_with(step, {name: torch.ones_like(parameter) for name, parameter in named.items()}, 1)
        assert_all_close(whole_weights(step), {name: parameter - 0.01 for name, parameter in named.items()})


def test_a_factorys_optimizer_can_use_lists_under_expert_parallelism():
    on_ranks(2, step_of_a_factory)
