"""`model.init_gain` and `model.zero_init`, judged by the weights that are drawn."""

import math
import re

import pytest
import torch
from support.plain import plain_model, spec_for
from torch import nn

import torchtitan_mini as mini
from torchtitan_mini.job.init_scheme import init_scheme_notes, init_scheme_problems

GAIN = {"model.init_gain": 0.5, "model.init_std": 3}
ZERO = {"model.zero_init": "residual,head"}
DEBUG = {"model.flavor": "debugmodel", "model.vocab_size": 64, "model.dim": 128, "model.tie_embeddings": False}
OWN = {"model.name": f"{__name__}:Model"}
RESIDUAL = r"\.(wo|w2|down)\.weight"


class FeedForward(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.up = nn.Linear(args.dim, 128)
        self.narrow = nn.Linear(128, 64, bias=False)
        self.fixed = nn.Linear(64, 64, bias=False)
        self.down = nn.Linear(64, args.dim, bias=False)
        self.parameter_rules = {
            "narrow.weight": mini.ParameterRule(std=args.init_std / 4),
            "fixed.weight": mini.ParameterRule(std=3.0),
            "down.weight": mini.ParameterRule(std=args.residual_std),
        }


class Model(mini.Transformer):
    def __init__(self, args, has_own_rules=False):
        super().__init__(args)
        for block in self.layers.values():
            block.feed_forward = FeedForward(args)
            if has_own_rules:
                block.attention = nn.Identity()
                block.feed_forward = nn.Linear(args.dim, args.dim)
                self.parameter_rules = {"output.weight": mini.ParameterRule("embedding", std=0.1)}


def drawn(settings, **more):
    return plain_model(spec_for(settings, **more)).state_dict()


def assert_deviation(values, std, name):
    """Allow four standard errors."""
    assert values.square().mean().sqrt() == pytest.approx(std, rel=4 / math.sqrt(2 * values.numel())), name


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3", "qwen3_next", "olmo_hybrid"])
def test_every_matrix_follows_its_fan_in_and_only_the_embedding_follows_init_std(family):
    settings = DEBUG | {"model.name": family, "model.n_layers": 4}
    usual = drawn({}, base=settings)
    scaled = drawn(GAIN, base=settings)
    zeroed = drawn(GAIN | ZERO, base=settings)
    for name, values in scaled.items():
        is_residual = re.search(RESIDUAL, name)
        if name == "tok_embeddings.weight":
            assert_deviation(values, 3, name)
        elif values.ndim == 1 or ".conv." in name:
            assert torch.equal(values, usual[name]), name
        else:
            assert_deviation(values, 0.5 / math.sqrt(values.shape[-1] * (8 if is_residual else 1)), name)
        is_zeroed = is_residual or name == "output.weight"
        assert torch.equal(zeroed[name], torch.zeros_like(values) if is_zeroed else values), name


def test_each_entry_of_zero_init_acts_alone():
    usual = drawn({})
    for kind, pattern in [("head", "^output"), ("residual", RESIDUAL)]:
        for name, values in drawn({"model.zero_init": kind}).items():
            assert torch.equal(values, torch.zeros_like(values) if re.search(pattern, name) else usual[name]), name


def test_a_users_rules_follow_the_keys_where_they_follow_init_std():
    """The fixed deviation equals init_std, but is not computed from it."""
    found = drawn(OWN | GAIN)
    expected = {"up": 0.5 / math.sqrt(32), "narrow": 0.125 / math.sqrt(128), "fixed": 3, "down": 0.25 / math.sqrt(64)}
    for layer, std in expected.items():
        assert_deviation(found[f"layers.1.feed_forward.{layer}.weight"], std, layer)
    zeroed, unscaled = init_scheme_notes(spec_for(OWN | GAIN | ZERO).model)
    assert zeroed.endswith("at 0: layers.N.attention.wo.weight, layers.N.feed_forward.down.weight, output.weight")
    assert unscaled.endswith("own rules: layers.N.feed_forward.fixed.weight")


def test_what_cannot_start_at_zero_or_cannot_leave_it_is_named():
    (tied,) = init_scheme_problems(spec_for(ZERO | {"model.tie_embeddings": True}).model)
    assert "model.tie_embeddings makes the head the embedding" in tied
    own = spec_for(OWN | ZERO | {"model.kwargs.has_own_rules": True}).model
    residual, head = init_scheme_problems(own)
    assert "std=args.residual_std" in residual
    assert "the head has a rule of its own" in head
    assert own.roles["output.weight"] == "head"
    (frozen,) = init_scheme_notes(spec_for(ZERO | {"training.freeze": "output"}).model)
    assert frozen.endswith("they are frozen: output.weight")
    assert not list(init_scheme_notes(spec_for(GAIN | ZERO).model))
