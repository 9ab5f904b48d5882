"""Groups by role, with their rate factors and betas."""

import logging

import pytest
import torch
from support.plain import spec_for
from support.ranks import on_ranks
from torch import nn

import torchtitan_mini as mini
from torchtitan_mini.model.contract import wildcard_layer_index
from torchtitan_mini.optim.groups import assign_groups, group_problems, idle_roles
from torchtitan_mini.utils.errors import UserError, raise_if_any

GROUPS = "optimizer.param_groups"
MUON = {"optimizer.name": "Muon"}
HYBRID = {"model.name": "qwen3_next", "model.flavor": "debugmodel", "model.vocab_size": 64}


def names_by_label(spec):
    model = spec.model
    names = {parameter: wildcard_layer_index(name) for name, parameter in model.meta.named_parameters()}
    groups = assign_groups(model.meta, model.roles, spec.config.optimizer)
    short = {parameter: name.removeprefix("layers.N.").removesuffix(".weight") for parameter, name in names.items()}
    return {group.label: {short[parameter] for parameter in group.parameters} for group in groups}


def test_each_parameter_of_a_sparse_hybrid_has_its_role():
    roles = ["embedding", "head", "matrix", "norm", "bias", "router"]
    groups = ", ".join(f'{{role = "{role}"}}' for role in roles)
    found = names_by_label(spec_for({GROUPS: f"[{groups}]"}, base=HYBRID))
    assert found["role embedding"] == {"tok_embeddings"}
    assert found["role head"] == {"output"}
    assert {"feed_forward.experts.w13", "feed_forward.experts.w2", "attention.wqkv"} < found["role matrix"]
    assert all("norm" in name for name in found["role norm"])
    assert found["role bias"] == {"attention.A_log", "attention.dt_bias"}
    assert found["role router"] == {"feed_forward.router", "feed_forward.shared_expert_gate", "attention.wba"}
    assert found["(the rest)"] == {"attention.conv"}


def test_factors_follow_the_base_rate_and_the_batch_and_the_first_match_wins():
    groups = '[{pattern = "^norm", lr = 0.5}, {role = "norm", lr_factor = 3, beta2 = 0.5}, {role = "head", beta1 = 0}]'
    spec = spec_for({GROUPS: groups, "optimizer.lr": 0.25, "optimizer.beta1": 0.75, "training.freeze": "layers.0"})
    found = assign_groups(spec.model.meta, spec.model.roles, spec.config.optimizer, scale=2)
    assert [(group.lr, group.betas, len(group.parameters)) for group in found] == [
        (1.0, (0.75, 0.95), 1),
        (1.5, (0.75, 0.5), 2),
        (0.5, (0, 0.95), 1),
        (0.5, (0.75, 0.95), 5),
    ]


def test_a_role_may_be_frozen_or_absent():
    spec = spec_for({GROUPS: '[{role = "head"}, {role = "router"}]', "training.freeze": "output"})
    assert list(names_by_label(spec)) == ["(the rest)"]
    assert idle_roles(spec.model.roles, spec.config.optimizer) == ["router"]


@pytest.mark.parametrize(
    ("groups", "settings", "message"),
    [
        ("{lr = 0.1}", {}, r"\[0\]\.pattern: is missing.*role in its place"),
        ('{pattern = "norm", role = "norm"}', {}, "cannot be set together with role"),
        ('{role = "norm", lr = 0.1, lr_factor = 2}', {}, r"\[0\]\.lr_factor: cannot be set together with lr"),
        ('{role = "norms"}', {}, r"\[0\]\.role: should be 'embedding', 'head'"),
        ('{role = "norm", beta2 = 1}', {}, r"\[0\]\.beta2: should be less than 1"),
        ('{role = "norm", lr_factor = -1}', {}, r"\[0\]\.lr_factor: should be greater"),
        ('{role = "norm"}, {role = "norm"}', {}, r"\[1\]\.role: .*an earlier group has taken"),
        ('{role = "head"}', {"model.tie_embeddings": True}, r"\[0\]\.role: .*If the head is tied"),
        ('{role = "matrix", beta1 = 0.5}', MUON, r"\[0\]\.beta1: is Adam's, and Muon trains all"),
        ('{role = "norm"}, {pattern = "layers", beta2 = 0.5}', MUON, r"\[1\]\.beta2: is Adam's"),
        ('{role = "norm", beta1 = 0.5}', {"optimizer.name": "torch.optim:SGD"}, "is not passed to torch.optim:SGD"),
    ],
    ids=range(11),
)
def test_a_group_that_cannot_do_what_it_says_is_refused(groups, settings, message):
    with pytest.raises(UserError, match=message):
        spec = spec_for({GROUPS: f"[{groups}]"} | settings)
        raise_if_any(group_problems(spec.model.roles, spec.model.block_matrices, spec.config.optimizer))


class PlainModule(nn.Module):
    parameter_rules = {"head.weight": mini.ParameterRule("head")}

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
        self.projection = nn.Linear(4, 3, bias=False)
        self.head = nn.Linear(3, 7, bias=False)


def log_of_a_plain_module():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(" ".join(record.getMessage().split()))
    logger = logging.getLogger("torchtitan_mini.optim")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    roles = ["embedding", "head", "matrix", "norm", "router", "other"]
    groups = [mini.ParamGroup(role=role, lr_factor=float(factor)) for factor, role in enumerate(roles, 2)]
    groups.append(mini.ParamGroup(role="bias", beta1=0.5))
    with mini.process_group() as device:
        module = PlainModule()
        model = mini.shard_module(module, mini.build_mesh(mini.Layout(), device), [module.block])
        optimizers = mini.build_optimizers(model, mini.OptimizerConfig(name="Muon", lr=1.0, param_groups=groups))
        assert isinstance(optimizers.members[1], torch.optim.AdamW)
    return lines


def test_a_plain_modules_roles_come_from_its_layers_and_rules_and_are_logged():
    assert on_ranks(1, log_of_a_plain_module)[0] == [
        "group optimizer parameters rate decay betas",
        "role matrix Muon 16 4 0.1",
        "role embedding AdamW 28 2 0.1 0.9, 0.95",
        "role head AdamW 21 3 0.1 0.9, 0.95",
        "role norm AdamW 4 5 0.1 0.9, 0.95",
        "role other AdamW 12 7 0.1 0.9, 0.95",
        "role bias AdamW 8 1 0.1 0.5, 0.95",
        "No effect, as no parameter has that role: the group of role router in optimizer.param_groups",
    ]
