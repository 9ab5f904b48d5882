"""The rules may change. These tests hold them only to the ranges of published recipes."""

import numpy as np
import pytest
from support.init import init

from torchtitan_mini.config.load import load_config
from torchtitan_mini.convert.hf_config import export_family
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.model.families import FAMILIES
from torchtitan_mini.optim.groups import assign_groups, idle_roles
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.shapes import define, shape_keys


def size_of(model):
    outside = ("tok_embeddings.", "output.")
    return sum(weight.numel() for name, weight in model.meta.named_parameters() if not name.startswith(outside))


def assert_meets(family, size):
    model = define(shape_keys(family, size), 1000)
    assert size_of(model) == pytest.approx(size, rel=0.2 if size < 10**6 else 0.05)
    assert model.args.n_layers >= 2
    assert export_family(model.args, FAMILIES[family]).name == family
    return model.args


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_meets_every_size(family):
    for size in np.geomspace(2e4, 4e11, 24):
        assert_meets(family, int(size))


@pytest.mark.parametrize(
    ("size", "aspects", "head_dims"),
    [(150e6, (32, 90), (64,)), (1e9, (60, 140), (64, 128)), (8e9, (100, 150), (128,))],
)
def test_large_models_have_published_proportions(size, aspects, head_dims):
    args = assert_meets(rules.FAMILY, int(size))
    assert aspects[0] <= args.dim / args.n_layers <= aspects[1]
    assert args.head_dim in head_dims and 2.5 <= args.ffn_hidden_dim / args.dim <= 4
    if size >= 1e9:
        assert args.n_kv_heads % 8 == args.n_heads % 8 == args.ffn_hidden_dim % 256 == 0


@pytest.mark.parametrize(
    ("size", "batches", "rates"),
    [(125e6, (1e5, 6e5), (6e-4, 4e-3)), (1e9, (4e5, 4e6), (2e-4, 2e-3)), (8e9, (1e6, 8e6), (1e-4, 8e-4))],
)
def test_large_runs_lie_between_published_recipes(size, batches, rates):
    tokens = rules.optimal_tokens(int(size), 0)
    assert 10 <= tokens / size <= 30
    assert batches[0] <= rules.batch_tokens(tokens) <= batches[1]
    assert 1024 <= rules.seq_len(int(size), tokens) <= 8192
    assert 8000 <= rules.vocab_size(int(size)) <= 160_000
    lr = rules.adamw_lr(int(size))
    assert rates[0] <= lr <= rates[1]
    assert 0.01 <= rules.weight_decay(lr, round(tokens / rules.batch_tokens(tokens)), tokens / size) <= 1
    assert rules.continuing_lr(int(size), True, 2**16) <= rules.continuing_lr(int(size), False, 2**16) < lr / 2
    # 5e-4 on 128 tokens a step raises SmolLM2-135M's held-out loss.
    assert rules.continuing_lr(int(size), False, 128) < 5e-5


@pytest.mark.parametrize("size", [100e6, 1e9, 8e9])
def test_muons_rates_lie_between_published_recipes(size):
    args = define(shape_keys(rules.FAMILY, int(size)), 32768).args
    tokens = rules.optimal_tokens(int(size), 0)
    steps = round(tokens / rules.batch_tokens(tokens))
    lr = rules.muon_lr(args.n_layers, steps)
    # Moonlight's and Kimi K2's rates are about 0.0035 in this scaling, and modded-nanogpt's is 0.025.
    assert 0.0035 <= lr <= 0.025
    # A step decays the weights by 2e-5 in Kimi K2, 3e-5 in Llama 3 and 1.25e-3 in modded-nanogpt.
    assert 2e-5 <= lr * rules.weight_decay(lr, steps, tokens / size) <= 1.25e-3
    others = rules.role_lrs(args.dim, steps, "Muon")
    assert 0.5 <= others["head"] * args.dim <= 3.1  # Llama 3 8B has 1.2, and nanochat 3.1.
    # The embedding's step over its initial deviation is 0.015 in Llama 3 8B, and 0.2 to 0.3 in nanochat.
    assert 0.015 <= others["embedding"] / rules.EMBEDDING_STD <= 0.3
    assert 2e-4 <= others["norm"] <= 4e-3
    decay = rules.weight_decay(lr, steps, tokens / size)
    assert rules.role_weight_decay("head", others["head"] / lr, decay) == 0.1  # As in Llama 3 and OLMo.


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_a_config_whose_rate_scales_every_parameter(family):
    init(f"a.toml --data text.txt --tokenizer bytes --size 500K --family {family}")
    config = load_config("a.toml")
    model = resolve_spec(config, 1).model
    assert size_of(model) == pytest.approx(500e3, rel=0.2)
    assert export_family(model.args, FAMILIES[family]).name == family
    assert not idle_roles(model.roles, config.optimizer)

    groups = assign_groups(model.meta, model.roles, config.optimizer)
    doubled = config.with_values({"optimizer.lr": 2 * config.optimizer.lr}).optimizer
    assert [2 * group.lr for group in groups] == [group.lr for group in assign_groups(model.meta, model.roles, doubled)]
    # Muon's rate would be far too high for what AdamW trains.
    assert {group.role for group in config.optimizer.param_groups} >= set(model.roles.values()) - {"matrix"}


def test_a_scaled_embedding_starts_and_moves_as_a_plain_one():
    effective = []
    for family in ("gemma3", "llama3"):
        init(f"{family}.toml --data text.txt --tokenizer bytes --size 1M --family {family}")
        config = load_config(f"{family}.toml")
        scale = config.model.dim**0.5 if family == "gemma3" else 1
        (group,) = (group for group in config.optimizer.param_groups if group.role == "embedding")
        effective.append([scale * config.model.init_std, scale * group.lr_factor])
    assert effective[0] == pytest.approx(effective[1], rel=0.06)
