import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.plain import LAYOUTS, assert_all_close, global_batch, plain_backward, plain_model
from support.ranks import on_ranks
from support.sharded import builder, own_micro_batches, whole_weights
from torch import nn

import torchtitan_mini as mini
from torchtitan_mini.optim import muon

RUN = {"optimizer.name": "Muon", "optimizer.lr": 0.01, "optimizer.eps": 1e-5, "training.max_norm": 0}
RUN |= {"lr_scheduler.warmup_steps": 0, "lr_scheduler.decay_ratio": 0}
# Batches of several matrices, a shorter one after them, and two rates within a batch.
BATCHED = {"model.n_layers": 7, "training.max_norm": 0.5}
BATCHED |= {"optimizer.param_groups": '[{pattern = "^layers.1.*[.]w[^.]+[.]weight", lr = 0.02}]'}


def logical_rows(name, shape):
    """The row numbers of each logical matrix, from the layout that docs/reference/architecture.md states."""
    q_rows, gate_rows = shape.n_heads // shape.n_kv_heads * shape.head_dim, shape.ffn_hidden_dim // shape.n_kv_heads
    group = {
        "wqkv": [0] * q_rows + [1] * shape.head_dim + [2] * shape.head_dim,
        "w13": [0] * gate_rows + [1] * gate_rows,
    }
    parts = torch.tensor(group.get(name.split(".")[-2], []) * shape.n_kv_heads)
    return [parts == part for part in parts.unique()] or [slice(None)]


def by_singular_values(matrix):
    """Five rounds of the iteration, done on the singular values instead of the matrix."""
    u, values, v = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values @ v).float()


def compare_with_one_process(layout, variants):
    with builder() as build:
        for variant in variants:
            spec, step = build(RUN | layout | variant)
            model = plain_model(spec)
            matrices = {n: p for n, p in model.named_parameters() if n.startswith("layers.") and p.ndim == 2}
            rest = [p for n, p in model.named_parameters() if n not in matrices]
            adamw = torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)
            momenta = dict.fromkeys(matrices, 0)
            for number in range(1, 4):
                step(number, own_micro_batches(spec, step, *global_batch(spec, number)))
                plain_backward(model, *global_batch(spec, number))
                torch.nn.utils.clip_grad_norm_(model.parameters(), spec.config.training.max_norm or math.inf)
                adamw.step()
                for name, weight in matrices.items():
                    momenta[name] = 0.95 * momenta[name] + weight.grad
                    ahead = weight.grad + 0.95 * momenta[name]
                    lr = 0.02 if spec.config.optimizer.param_groups and name.startswith("layers.1.") else 0.01
                    weight.data *= 1 - lr * 0.1
                    for rows in logical_rows(name, spec.args):
                        scale = 0.2 * math.sqrt(max(ahead[rows].shape))
                        weight.data[rows] -= lr * scale * by_singular_values(ahead[rows])
                model.zero_grad()
            assert_all_close(whole_weights(step), dict(model.named_parameters()), variant, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("_tp")) for name in LAYOUTS]
)
def test_every_layout_gives_the_one_process_update(name):
    ranks, layout = LAYOUTS[name]
    # A width of 30 leaves 4 ranks uneven shards.
    variants = [{"model.dim": 30, "model.head_dim": 8}, {"optimizer.early_step_in_backward": True}, BATCHED]
    on_ranks(ranks, compare_with_one_process, layout, variants)


@pytest.mark.slow
def test_three_ranks_give_the_one_process_update():
    compiled = {"compile.enable": True, "compile.components": "optimizer", "compile.backend": "eager"}
    on_ranks(3, compare_with_one_process, {}, [compiled])


def work_and_partners(layout):
    whole, batches = muon.Muon._orthogonalize_parts, []
    muon.Muon._orthogonalize_parts = lambda self, p, values: (batches.append(len(values)), whole(self, p, values))
    with builder() as build, mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        spec, step = build(RUN | layout)
        step(1, own_micro_batches(spec, step, *global_batch(spec)))
        partners = {rank for call in exchange.call_args_list for rank in dist.get_process_group_ranks(call.args[4])}
        return sum(batches), partners, [p.to_local().tolist() for p in step.model.module.parameters()]


def test_the_work_is_spread_inside_each_replica_and_the_replicas_stay_equal():
    counts, partners, weights = zip(*on_ranks(4, work_and_partners, LAYOUTS["hsdp"][1]), strict=True)
    assert counts == (4, 4, 4, 4) and partners == ({0, 1}, {0, 1}, {2, 3}, {2, 3})
    assert weights[:2] == weights[2:]


def products_and_graphs(settings):
    from torch._dynamo.utils import counters

    with builder() as build:
        spec, step = build(RUN | settings)
        graphs, rates = [], set()
        for number in (1, 2, 3):
            with mock.patch.object(muon, "_newton_schulz_step", wraps=muon._newton_schulz_step) as iteration:
                rates.add(step(number, own_micro_batches(spec, step, *global_batch(spec, number))).lr)
            graphs.append(counters["stats"]["unique_graphs"])
        return [call.args[0].shape for call in iteration.call_args_list[::5]], graphs, rates


@pytest.mark.slow
def test_matrices_go_in_bounded_batches_and_a_new_rate_compiles_nothing():
    compiled = {"compile.enable": True, "compile.components": "optimizer", "compile.backend": "eager"}
    settings = compiled | {"model.n_layers": 16, "lr_scheduler.warmup_steps": 3}
    batches, graphs, rates = on_ranks(1, products_and_graphs, settings)[0]
    assert sum(shape[0] for shape in batches) == 7 * 16 and len(batches) <= 8
    assert max(shape.numel() for shape in batches) <= sum(shape.numel() for shape in batches) / 4
    assert len(rates) == 3 and graphs[0] > 2 and len(set(graphs)) == 1


def changes_by_ours_and_torchs(dtype, nesterov, scaling):
    torch.manual_seed(0)
    module, theirs = nn.Linear(24, 40, bias=False), nn.Linear(24, 40, bias=False)
    theirs.load_state_dict(module.state_dict())
    start = theirs.weight.detach().clone()
    options = {"momentum": 0.9, "nesterov": nesterov, "ns_steps": 6, "adjust_lr_fn": scaling}
    reference = torch.optim.Muon(theirs.parameters(), 0.02, 0.5, **options)
    with mini.process_group() as device:
        model = mini.shard_module(nn.Sequential(module), mini.build_mesh(mini.Layout(), device), [module], dtype)
        config = mini.OptimizerConfig(name="Muon", lr=0.02, weight_decay=0.5, kwargs=options)
        (ours,) = mini.build_optimizers(model, config).members
        for _ in range(3):
            theirs.weight.grad, module.weight.grad = torch.randn(40, 24), torch.zeros_like(module.weight)
            module.weight.grad.to_local().copy_(theirs.weight.grad)
            reference.step()
            ours.step()
        return module.weight.full_tensor().detach() - start, theirs.weight.detach() - start


@pytest.mark.parametrize(
    ("dtype", "nesterov", "scaling"), [(torch.float32, True, "match_rms_adamw"), (torch.bfloat16, False, "original")]
)
def test_one_matrix_agrees_with_torch(dtype, nesterov, scaling):
    ours, theirs = on_ranks(1, changes_by_ours_and_torchs, dtype, nesterov, scaling)[0]
    # torch always iterates in bfloat16, whose rounding alone moves the result by 2 or 3%.
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


@pytest.mark.cuda
def test_a_gpu_gives_the_one_process_update():
    on_ranks(1, compare_with_one_process, {}, [{}], gpu=True)
