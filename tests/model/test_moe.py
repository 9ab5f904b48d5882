"""A sparse model against a plain loop, with all three ways of balancing, in each layout."""

import inspect
import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.plain import (
    CP2,
    FULL,
    PER_OP,
    PP2,
    REPLICATE2,
    TP2,
    assert_all_close,
    global_batch,
    plain_model,
    spec_for,
)
from support.ranks import metrics, on_ranks
from support.runs import curve, nan_gradient_in_steps, run, saving_run, tensors
from support.sharded import builder, own_micro_batches, step_and_gradients, whole_weights
from torch.utils.checkpoint import checkpoint

from torchtitan_mini.model import grouped
from torchtitan_mini.model.block import SparseBlock
from torchtitan_mini.model.experts import _WeightedGate
from torchtitan_mini.model.grouped import grouped_mm, sorting, transposing
from torchtitan_mini.optim.groups import group_problems
from torchtitan_mini.parallel import activation_checkpoint, expert
from torchtitan_mini.trainer.callbacks.router_collapse import RouterCollapse
from torchtitan_mini.utils.errors import UserError, raise_if_any

BALANCING = {"aux_loss_coeff": 0.3, "router_z_loss_coeff": 0.1, "load_balance_coeff": 0.05}
MOE = {"num_experts": 8, "top_k": 2, "hidden_dim": 12, "num_shared_experts": 1} | BALANCING
SPARSE = {f"model.moe.{key}": value for key, value in MOE.items()} | {"model.init_std": 0.2}
SPARSE |= {"training.global_batch_size": 16}
DEEPSEEK = {"model.name": "deepseek_v3", "model.n_kv_heads": 4, "model.n_layers": 3, "model.moe.num_expert_groups": 4}
DEEPSEEK |= {"model.moe.num_limited_groups": 2, "model.latent_attention.q_lora_rank": 16}
EP2, EP4 = ({"parallelism.expert_parallel_degree": degree} for degree in (2, 4))
COMPILED = {"compile.enable": True, "compile.components": "model"}
TRACED = COMPILED | {"compile.backend": "aot_eager"}
ZBV = PP2 | {
    "parallelism.pipeline_parallel_schedule": "ZBVZeroBubble",
    "model.n_layers": 4,
    "model.tie_embeddings": True,
}


def plain_sparse_layer(layer, x, terms):
    """Token by token, from the definitions in docs/reference/experts.md."""
    moe, router = layer.moe, layer.router
    logits = x @ router.weight.T
    scores = logits.softmax(-1) if moe.score_func == "softmax" else logits.sigmoid()
    chosen = torch.zeros_like(scores)
    for index, merits in enumerate((scores + router.expert_bias).flatten(0, 1).tolist()):
        size = moe.num_experts // moe.num_expert_groups
        groups = [range(start, start + size) for start in range(0, moe.num_experts, size)]
        groups.sort(key=lambda group: -sum(sorted(merits[e] for e in group)[-2:]))
        allowed = [e for group in groups[: moe.num_limited_groups] for e in group]
        chosen.flatten(0, 1)[index, sorted(allowed, key=lambda e: -merits[e])[: moe.top_k]] = 1
    weights = scores * chosen
    weights = moe.route_scale * weights / (weights.sum(-1, keepdim=True) if moe.route_norm else 1)
    y = layer.shared_experts(x) if layer.shared_experts else 0
    for number, ((w1, w3), w2) in enumerate(zip(layer.experts.w13.weight, layer.experts.w2.weight, strict=True)):
        y = y + weights[..., number, None] * ((F.silu(x @ w1.T) * (x @ w3.T)) @ w2.T)
    f, p = chosen.mean(1) / moe.top_k, (scores / scores.sum(-1, keepdim=True)).mean(1)
    terms.append((moe.num_experts * (f * p).sum(-1).mean(), logits.logsumexp(-1).square().mean(), chosen.sum((0, 1))))
    return y


def plain_step(model, inputs, labels):
    """Gives the gradients and the logged figures, and moves the biases."""
    terms, moe = [], model.args.moe

    def forward(block, x, positions):
        x = x + block.attention(block.attention_norm(x), positions)
        return x + plain_sparse_layer(block.feed_forward, block.ffn_norm(x), terms)

    with mock.patch.object(SparseBlock, "forward", forward), mock.patch.object(model.sums, "rules", {}):
        loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
    aux, z, loads = (torch.stack(values) for values in zip(*terms, strict=True))
    (loss + moe.aux_loss_coeff * aux.mean() + moe.router_z_loss_coeff * z.mean()).backward()
    for bias, load in zip(model.buffers(), loads, strict=True):
        bias += moe.load_balance_coeff * (load.mean() - load).sign()
    figures = {"loss": loss, "aux_loss": aux.mean(), "max_expert_load": loads.max() / loads.mean()}
    return {name: weight.grad for name, weight in model.named_parameters()}, figures


def compare(build, settings, first_bias=None):
    spec, step = build(SPARSE | settings)
    model, (inputs, labels) = plain_model(spec), global_batch(spec)
    assert_all_close(whole_weights(step), dict(model.named_parameters()), settings, rtol=0, atol=0)
    for bias in [*model.buffers(), *step.model.module.buffers()]:
        bias.copy_(torch.linspace(0.05, -0.05, len(bias)) if first_bias is None else first_bias)
    expected, figures = plain_step(model, inputs, labels)
    result, gradients = step_and_gradients(spec, step, inputs, labels)
    assert_all_close(gradients, expected, settings)
    for name, bias in step.model.module.named_buffers():
        torch.testing.assert_close(bias.cpu(), model.get_buffer(name), rtol=0, atol=1e-7)
    logged = {"loss": result.loss} | result.metrics
    assert_all_close({name: logged[name].cpu() for name in figures}, figures, settings, rtol=1e-5)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert result.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    return spec, step


def compare_each(variants):
    with builder(cpu_offload=True) as build:
        for settings in variants:
            compare(build, settings)
        # Every token takes the first expert, and with it the first rank. The other ranks' experts get none.
        compare(build, variants[0] | {"model.moe.top_k": 1}, first_bias=9 * torch.eye(8)[0])


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        (1, [{}, PER_OP | DEEPSEEK, FULL | {"model.moe.route_norm": True, "model.moe.num_shared_experts": 0}]),
        (4, [EP4, EP2 | FULL, EP2 | REPLICATE2 | PER_OP, EP2 | TP2 | DEEPSEEK, EP2 | PP2]),
        pytest.param(
            4,
            [
                TP2,
                CP2 | PP2,
                EP2 | CP2,
                EP2 | ZBV,
                EP2 | CP2 | TP2,
                # With fewer experts than ranks, FSDP shards them along another dimension.
                {"model.moe.num_experts": 2},
                EP2 | {"model.moe.num_experts": 2},
                TP2 | {"model.moe.num_experts": 3},
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["one", "expert", "others"],
)
def test_every_gradient_and_bias_is_a_plain_loops(ranks, variants, gpu):
    on_ranks(ranks, compare_each, variants, gpu=gpu)


def compiled_steps(variants):
    from torch._dynamo.utils import counters

    with builder() as build:
        for settings in variants:
            torch.compiler.reset()
            counters.clear()
            spec, step = compare(build, settings)
            graphs = counters["stats"]["unique_graphs"]
            assert graphs == (4 if spec.layout.expert > 1 else 1) and not counters["graph_break"]
            with mock.patch.object(expert, "rows_for_each_rank", wraps=expert.rows_for_each_rank) as waits:
                for number, first_bias in enumerate([0.0, 9.0], start=2):
                    for bias in step.model.module.buffers():
                        bias[:2] = first_bias
                    assert not step(number, own_micro_batches(spec, step, *global_batch(spec, number))).non_finite
            assert counters["stats"]["unique_graphs"] == graphs
            assert waits.call_count == (spec.layout.expert > 1) * 2 * spec.accumulation * spec.args.n_layers


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        pytest.param(1, [COMPILED | PER_OP], marks=pytest.mark.exhaustive),
        (2, [COMPILED | EP2 | FULL, TRACED | TP2]),
        pytest.param(4, [TRACED | EP2 | TP2 | PER_OP, TRACED | EP2 | CP2], marks=pytest.mark.exhaustive),
    ],
    ids=["one", "two", "four"],
)
def test_compiled_it_is_the_same_and_no_load_recompiles_or_waits_again(ranks, variants, gpu):
    on_ranks(ranks, compiled_steps, variants, gpu=gpu)


def hidden_activations_kept():
    counts = []

    def count(tensor):
        counts[-1] += tensor.shape[1:] == (MOE["hidden_dim"],)
        return tensor

    # torch 2.16 has to be told whether the hook below also sees what the policy keeps. Earlier ones say no.
    unseen = dict.fromkeys({"respect_saved_tensors_hooks"} & inspect.signature(checkpoint).parameters.keys(), False)
    with builder() as build, mock.patch.object(activation_checkpoint, "checkpoint", partial(checkpoint, **unseen)):
        for settings in ({"activation_checkpoint.mode": "none"}, PER_OP):
            spec, step = build(SPARSE | EP2 | settings | {"training.global_batch_size": 4})
            counts.append(0)
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                step(1, own_micro_batches(spec, step, *global_batch(spec)))
    return counts


def test_per_op_checkpointing_keeps_only_the_operand_of_the_experts_second_product():
    without, per_op = on_ranks(2, hidden_activations_kept)[0]
    assert without > per_op == 2


def muon_steps(layouts):
    with builder() as build:
        for layout in layouts:
            spec, step = build(
                SPARSE | layout | {"optimizer.name": "Muon", "optimizer.lr": 0.1, "lr_scheduler.warmup_steps": 1}
            )
            model, batch = plain_model(spec), global_batch(spec)
            gradients, _ = plain_step(model, *batch)
            step(1, own_micro_batches(spec, step, *batch))
            found = whole_weights(step)
            for name in [name for name in gradients if ".experts." in name]:
                for index in torch.cartesian_prod(*map(torch.arange, gradients[name].shape[:-2])).view(
                    -1, gradients[name].ndim - 2
                ):
                    x = gradients[name][*index] / gradients[name][*index].norm()
                    for _ in range(5):
                        x = 3.4445 * x + (-4.7750 * x @ x.T + 2.0315 * x @ x.T @ x @ x.T) @ x
                    expected = 0.99 * model.get_parameter(name)[*index] - 0.1 * 0.2 * 32**0.5 * x
                    torch.testing.assert_close(found[name][*index], expected, rtol=0, atol=1e-4)
            assert not any("router" in name for name in step.model.matrices)


@pytest.mark.slow
def test_muon_orthogonalises_each_expert_alone():
    on_ranks(4, muon_steps, [EP2 | TP2, EP4, REPLICATE2, {"model.moe.num_experts": 2}])


@pytest.mark.slow
def test_a_run_goes_on_under_other_expert_degrees_on_the_same_curve(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = saving_run(tmp_path) | SPARSE | {"training.global_batch_size": 16, "lr_scheduler.total_steps": 6}
    whole = settings | {"job.dump_folder": tmp_path / "whole", "metrics.enable_tensorboard": True}
    run(whole)
    for steps, ranks, layout in [(2, 4, EP4), (4, 4, EP2 | TP2), (6, 1, {})]:
        run(settings | layout | {"training.steps": steps}, ranks=ranks)
    for key in ("loss", "aux_loss", "max_expert_load"):
        assert curve(settings, key) == pytest.approx(curve(whole, key), rel=1e-5)
    torch.testing.assert_close(tensors(settings, 6), tensors(whole, 6), rtol=1e-3, atol=1e-5)

    events = EventAccumulator(str(next((tmp_path / "whole/tb").iterdir())), {"histograms": 0}).Reload()
    histograms = [events.Histograms(f"expert_load/layers.{layer}")[-1].histogram_value for layer in (0, 1)]
    assert [(histogram.num, histogram.sum) for histogram in histograms] == [(8, pytest.approx(8))] * 2
    assert max(histogram.max for histogram in histograms) == pytest.approx(curve(whole, "max_expert_load")[-1])


def second_step_fails():
    return nan_gradient_in_steps(2)


@pytest.mark.slow
def test_a_skipped_step_moves_no_bias(tmp_path):
    settings = saving_run(tmp_path) | SPARSE | EP2 | {"training.steps": 3, "checkpoint.interval": 1}
    run(
        settings
        | {
            "validation.enable": True,
            "validation.holdout": 0.1,
            "validation.freq": 1,
            "validation.steps": 1,
        },
        second_step_fails,
        ranks=2,
    )
    first, second, third = (tensors(settings, step)["layers.0.feed_forward.router.expert_bias"] for step in (1, 2, 3))
    assert first.any() and torch.equal(first, second) and not torch.equal(second, third)
    assert metrics(tmp_path / "run")[-1]["skipped"] == 1 and len(metrics(tmp_path / "run", "val_loss")) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("counts", "size"), [([3, 0, 13, 1], (16, 24)), ([0, 0], (8, 8)), ([0, 5], (7, 3)), ([1], (1, 1))], ids=str
)
def test_the_grouped_product_takes_any_groups_and_widths(counts, size, dtype, device):
    shapes = (sum(counts), size[0]), (len(counts), size[1], size[0])
    rows, stack = (torch.randint(-2, 3, shape).to(device, dtype).requires_grad_() for shape in shapes)
    ours = grouped_mm(rows, stack.mT, torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32))
    plain = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(counts), stack, strict=True)])
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.sum(), (rows, stack))] for y in (ours, plain)), rtol=0, atol=0
    )


@pytest.mark.parametrize("counts", [[3, 0, 13, 1], [0, 5, 0]], ids=str)
def test_the_loop_for_a_gpu_without_the_kernel_gives_the_kernels_products(counts):
    rows, grad, stack = torch.randn(sum(counts), 8), torch.randn(sum(counts), 12), torch.randn(len(counts), 12, 8)
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    for left, right in [(rows, stack.mT), (grad, stack), (grad.T, rows)]:
        torch.testing.assert_close(grouped._group_by_group(left, right, ends), grouped_mm(left, right, ends))


@pytest.mark.parametrize("counts", [[[2, 0, 3], [0, 0, 1]], [[0, 4], [1, 0], [0, 0], [2, 2]], [[0, 0]], [[3]]], ids=str)
def test_arrivals_are_put_in_the_order_that_a_sort_gives(counts):
    experts = torch.tensor([expert for row in counts for expert, count in enumerate(row) for _ in range(count)])
    torch.testing.assert_close(transposing(torch.tensor(counts), len(experts)), sorting(experts))


@pytest.mark.parametrize("hidden_act", ["silu", "gelu_pytorch_tanh"])
def test_the_compilers_weighted_gate_has_autograds_gradients(hidden_act):
    pairs, weights = torch.randn(5, 2, 7, requires_grad=True), torch.rand(5, requires_grad=True)
    gate = F.silu(pairs[:, 0]) if hidden_act == "silu" else F.gelu(pairs[:, 0], approximate="tanh")
    results = _WeightedGate.apply(pairs, weights, hidden_act), gate * pairs[:, 1] * weights[:, None]
    grad = torch.randn(5, 7)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (pairs, weights), grad)] for y in results))


def test_flops_and_active_parameters_count_the_experts_that_a_token_visits():
    sparse = spec_for(SPARSE | {"model.moe.num_shared_experts": 0, "model.moe.hidden_dim": 24})
    dense, routers = spec_for({}), 2 * 8 * 32
    assert sparse.model.active_parameter_count == dense.model.parameter_count + routers
    assert sparse.flops_per_token == dense.flops_per_token + 6 * routers


def test_a_collapsed_router_gets_one_warning_each_time():
    watch, even, collapsed = RouterCollapse(), [0.25] * 8, [1.0, 0.3, 0.3, 0.4, 0, 0, 0, 0]
    with mock.patch.object(logging.getLogger(RouterCollapse.__module__), "warning") as warn:
        for step, load in enumerate([even, collapsed, collapsed, even, collapsed, [1.0, 1.0]]):
            watch.check(step, {"expert_load/layers.3": load})
    assert [call.args[0][:51] for call in warn.call_args_list] == [
        f"At step {step}, the router has collapsed in layers.3: on" for step in (1, 4)
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"parallelism.expert_parallel_degree": 3},
            "expert_parallel_degree: 3 has to divide .* nearest that works is 2",
        ),
        ({"parallelism.expert_parallel_degree": 8}, "the 4 ranks that shard .* nearest that works is 4"),
        (EP4 | TP2, "the 2 ranks that shard .* nearest that works is 2"),
        ({"model.moe.top_k": 9}, "top_k: 9 is above .* nearest that works is 8"),
        ({"model.moe.num_expert_groups": 3, "model.moe.num_limited_groups": 1}, "groups: 3 .* nearest that works is 2"),
        ({"model.moe.num_expert_groups": 4}, "needs num_limited_groups"),
        ({"model.moe.num_limited_groups": 2}, "above num_expert_groups"),
        ({"model.moe.num_expert_groups": 4, "model.moe.num_limited_groups": 1, "model.moe.top_k": 3}, "works is 2"),
        ({"model.moe.first_dense_layers": 2}, "leaves none of the 2 layers sparse"),
        ({"model.moe.num_experts": 0}, "needs model.moe.num_experts"),
        (TP2 | {"model.moe.hidden_dim": 9}, "2 does not divide model.moe.hidden_dim 9"),
        ({"optimizer.param_groups": '[{pattern = "experts.w3", lr = 0.1}]'}, "which are one parameter here"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_with_what_would(settings, message):
    with pytest.raises(UserError, match=message):
        spec = spec_for(SPARSE | settings, 4)
        raise_if_any(group_problems(spec.model.roles, spec.model.block_matrices, spec.config.optimizer))


def test_a_dense_model_takes_no_expert_degree():
    with pytest.raises(UserError, match="this model has no experts"):
        spec_for(EP2, 2)
