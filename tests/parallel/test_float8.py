"""float8, emulated on a CPU, against a plain loop that quantises and multiplies by hand."""

import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support.as_if_cuda import float8_over_gloo, inductor_without_kernels
from support.plain import (
    CP2,
    FULL,
    PER_OP,
    PP2,
    TINY,
    TP2,
    assert_all_close,
    global_batch,
    plain_model,
    preflight,
    spec_for,
)
from support.ranks import ROOT, flags, metrics, on_ranks, train
from support.runs import copy_of, curve, saving_run, tensors, without, write_tokens
from support.sharded import builder, own_micro_batches, step_and_gradients, whole_weights
from torch import nn
from torch.nn.functional import cross_entropy

from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.job import feature_checks
from torchtitan_mini.parallel.float8_layers import float8_layers
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.utils.errors import UserError

KEY = "quantize.linear.float8"
FLOAT8 = {"model.converters": "float8", f"{KEY}.emulate": True, "model.ffn_hidden_dim": 64, "model.n_layers": 1}
GATHER = {f"{KEY}.enable_fsdp_float8_all_gather": True}
PRECOMPUTE = GATHER | {f"{KEY}.precompute_float8_dynamic_scale_for_fsdp": True}
ROWWISE = {f"{KEY}.recipe_name": "rowwise"}
EXACT_WEIGHT_GRADIENT = {f"{KEY}.recipe_name": "rowwise_with_gw_hp"}
REAL_KERNEL = {f"{KEY}.emulate": False}
COMPILED = {"compile.enable": True, "compile.components": "model"}
ASYNC = TP2 | COMPILED | {"parallelism.enable_async_tensor_parallel": True}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x, dtype=E4M3, dim=(0, 1), power_of_two=False):
    largest = torch.finfo(dtype).max
    scale = (largest / x.abs().amax(dim, keepdim=True).double().clamp(min=1e-12)).float()
    scale = 2 ** scale.log2().floor() if power_of_two else scale
    return (x * scale).clamp(-largest, largest).to(dtype).float() / scale


def by_rows(a, b):
    return rounded(a, dim=1, power_of_two=True) @ rounded(b, dim=0, power_of_two=True)


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe, round_weight):
        ctx.saved = x, weight, recipe, round_weight
        return rounded(x) @ round_weight(weight).T if recipe == "tensorwise" else by_rows(x, weight.T)

    @staticmethod
    def backward(ctx, dy):
        x, weight, recipe, round_weight = ctx.saved
        if recipe == "tensorwise":
            return rounded(dy, E5M2) @ round_weight(weight), rounded(dy, E5M2).T @ rounded(x), None, None
        if recipe == "rowwise":
            return by_rows(dy, weight), by_rows(dy.T, x), None, None
        return rounded(dy, dim=1, power_of_two=True) @ rounded(weight, power_of_two=True), dy.T @ x, None, None


def model_by_hand(spec):
    model, config = plain_model(spec), spec.config.quantize.linear.float8
    recipe = config.recipe_name or "tensorwise"
    # Without precomputed scales, FSDP scales each tensor-parallel part of a weight on its own.
    alone = config.enable_fsdp_float8_all_gather and not config.precompute_float8_dynamic_scale_for_fsdp

    def forward(layer, dim, x):
        def round_weight(weight):
            return torch.cat([rounded(part) for part in weight.chunk(spec.layout.tensor if alone else 1, dim)], dim)

        def product(x):
            return ByHand.apply(x.flatten(0, 1), layer.weight, recipe, round_weight).unflatten(0, x.shape[:2])

        ranks = 1 if recipe == "rowwise_with_gw_hp" else spec.layout.context
        return torch.cat([product(positions) for positions in x.chunk(ranks, dim=1)], dim=1)

    for name, layer in model.named_modules() if spec.config.model.converters else []:
        if isinstance(layer, nn.Linear) and not name.endswith(tuple(config.filter_fqns)):
            layer.forward = functools.partial(forward, layer, int(name.endswith(("wo", "w2"))))
    return model


def gradients_by_hand(model, inputs, labels, rows):
    model.zero_grad()
    for x, y in zip(inputs.split(rows), labels.split(rows), strict=True):
        (cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / labels.numel()).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def distance(actual, expected):
    assert actual.keys() == expected.keys()
    return max(((actual[name] - expected[name]).norm() / expected[name].norm()).item() for name in expected)


def weights_of(step):
    return {name: local(weight) for name, weight in whole_weights(step).items()}


def compare_with_hand(build, settings):
    """float8 moves a gradient by about 0.1, and any wrong scale or type by as much.

    So may one value that lies on the edge between two float8 numbers and falls the other way. That is rare, while a
    fault shows in every batch, so one of three has to agree.
    """
    spec, step = build(FLOAT8 | {"optimizer.lr": 0.01, "lr_scheduler.warmup_steps": 0} | settings)
    model, rows, distances = model_by_hand(spec), spec.config.training.local_batch_size, []
    if spec.layout.pipeline > 1:
        rows = spec.config.parallelism.pipeline_parallel_microbatch_size
    assert_all_close(weights_of(step), dict(model.named_parameters()), settings, rtol=0, atol=0)
    # First an update, which changes every weight's scale.
    step(1, own_micro_batches(spec, step, *global_batch(spec)))
    for number in (2, 3, 4):
        model.load_state_dict(weights_of(step))
        batch = global_batch(spec, number)
        gradients = step_and_gradients(spec, step, *batch, number)[1]
        distances.append(distance(gradients, gradients_by_hand(model, *batch, rows)))
        if distances[-1] < 1e-5:
            return
    raise AssertionError(f"{settings}: {distances}")


def compare_variants(layout, variants):
    with builder(cpu_offload=True) as build:
        for variant in variants:
            compare_with_hand(build, layout | variant)


@pytest.mark.slow
def test_one_rank_gives_the_gradient_by_hand():
    variants = [
        {"training.global_batch_size": 6, "model.n_layers": 2, "model.converters": KEY},
        ROWWISE | PER_OP,
        EXACT_WEIGHT_GRADIENT | FULL,
        PRECOMPUTE | {"model.tie_embeddings": True, "training.global_batch_size": 4},
        GATHER | {"training.enable_cpu_offload": True, f"{KEY}.filter_fqns": "wqkv,w2,output"},
        REAL_KERNEL | PER_OP,
    ]
    on_ranks(1, compare_variants, {}, variants)


def compare_on_four_ranks():
    with builder() as build:
        compare_with_hand(build, TP2 | GATHER | FULL | {f"{KEY}.filter_fqns": "wo"})
        compare_with_hand(build, TP2 | ROWWISE)
        with float8_over_gloo() as gathered:
            compare_with_hand(build, TP2 | PRECOMPUTE | PER_OP)
        assert {E4M3, E5M2} <= set(gathered)


@pytest.mark.slow
def test_fsdp_with_tensor_parallelism_gives_the_gradient_by_hand():
    on_ranks(4, compare_on_four_ranks)


def compare_pipeline_and_context():
    two_layers = {"model.n_layers": 2}
    zero_bubble = {"model.n_layers": 4, "parallelism.pipeline_parallel_schedule": "InterleavedZeroBubble"}
    with builder() as build:
        compare_with_hand(build, PP2 | PRECOMPUTE | two_layers)
        compare_with_hand(build, PP2 | GATHER | zero_bubble)
        # No scale of this recipe spans tokens, so it cannot matter which rank has which.
        compare_with_hand(build, CP2 | EXACT_WEIGHT_GRADIENT | {"model.document_masking": True, "model.eos_id": 4})
        compare_with_hand(build, CP2 | PRECOMPUTE)


@pytest.mark.slow
def test_pipeline_and_context_parallelism_give_the_gradient_by_hand():
    on_ranks(2, compare_pipeline_and_context)


def compare_optimizer_paths():
    """Gathering in float8 wraps the stored weights, and changes no bit of the gradient."""
    compiled = {"compile.enable": True, "compile.components": "optimizer", "compile.backend": "eager"}
    paths = [
        {"optimizer.implementation": "foreach"},
        {"optimizer.implementation": "for-loop"},
        {"optimizer.implementation": "foreach"} | compiled,
        {"optimizer.implementation": "for-loop"} | compiled,
        {"optimizer.early_step_in_backward": True, "training.max_norm": 0} | FULL,
        {"optimizer.name": "torch.optim:SGD"},
        # The first step scales weights and gradients that are all 0.
        {"model.init_gain": 1, "model.zero_init": "residual,head"},
        {"optimizer.name": "Muon", "optimizer.param_groups": '[{pattern = "wqkv", lr = 0.02}]'},
    ]
    with builder() as build:
        for path in paths:
            weights = []
            for gathering in ({}, PRECOMPUTE):
                spec, step = build(FLOAT8 | {"optimizer.lr": 0.01, "lr_scheduler.warmup_steps": 0} | path | gathering)
                for number in (1, 2):
                    step(number, own_micro_batches(spec, step, *global_batch(spec, number)))
                weights.append(weights_of(step))
            assert_all_close(*weights, path)
            assert not any(torch.equal(weights[1][name], p) for name, p in plain_model(spec).named_parameters())
        muon = step.schedule.optimizers.members[0]
        assert [list(rule.parts) for rule in muon.rules.values()] == [["wq", "wk", "wv"], [], ["w1", "w3"], []]


@pytest.mark.slow
def test_every_optimizer_path_updates_weights_that_are_gathered_in_float8():
    on_ranks(1, compare_optimizer_paths)


def scales_computed_while_gathering():
    from torchao.float8 import fsdp_utils

    counts = []
    with builder() as build:
        for settings in (GATHER, PRECOMPUTE):
            spec, step = build(FLOAT8 | settings)
            batch = own_micro_batches(spec, step, *global_batch(spec))
            cast = fsdp_utils.hp_tensor_to_float8_dynamic
            with mock.patch.object(fsdp_utils, "hp_tensor_to_float8_dynamic", wraps=cast) as with_own_scale:
                step(1, batch)
                counts.append(with_own_scale.call_count)
                step.model.module(*batch[0])
                counts.append(with_own_scale.call_count - counts[-1])
    return counts


def test_precomputed_scales_serve_their_step_and_nothing_after_it():
    assert on_ranks(1, scales_computed_while_gathering)[0] == [4, 4, 0, 4]


@pytest.mark.slow
def test_checkpoints_and_validation_are_the_same_with_and_without(tmp_path):
    run = saving_run(tmp_path) | FLOAT8 | PRECOMPUTE | {"metrics.log_freq": 1, "lr_scheduler.warmup_steps": 0}
    run |= {"validation.enable": True, "validation.dataset_path": write_tokens(tmp_path / "held.npy", seed=1)}
    run |= {"validation.freq": 6, "validation.steps": 1}
    assert "float8 (tensorwise, emulated) in 4 of 4 linear layers" in train(run)

    resumed = copy_of(run, tmp_path / "resumed", up_to=2)
    train(resumed)
    assert curve(resumed) == curve(run)
    assert_all_close(tensors(resumed, 6), tensors(run, 6), rtol=0, atol=0)

    mixed = copy_of(run, tmp_path / "mixed", up_to=2)
    train(without(mixed, "model.converters") | {"training.steps": 4, "lr_scheduler.total_steps": 6})
    assert {name: (x.shape, x.dtype) for name, x in tensors(mixed, 4).items()} == {
        name: (x.shape, x.dtype) for name, x in tensors(run, 4).items()
    }
    train(mixed)
    assert curve(mixed)[2] != curve(run)[2]
    assert curve(mixed) == pytest.approx(curve(run), rel=2e-3)
    assert curve(mixed, "val_loss")[1:] == pytest.approx(curve(run, "val_loss"), rel=2e-3)  # The first is of step 4.
    assert len(metrics(run["job.dump_folder"], "val_loss")) == 1


@pytest.mark.slow
def test_compiled_gives_the_gradient_by_hand():
    on_ranks(1, compare_variants, COMPILED, [PRECOMPUTE | PER_OP])


def graphs_with_async_tensor_parallelism(settings):
    with builder() as build, float8_over_gloo(), inductor_without_kernels() as graphs:
        compare_with_hand(build, ASYNC | settings)
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "product", "plain_product"),
    [
        ({"model.converters": "", "training.local_batch_size": 1}, "matmul", "mm"),
        (PRECOMPUTE | PER_OP | REAL_KERNEL, "scaled_matmul", "_scaled_mm"),
    ],
)
def test_async_tensor_parallelism_fuses_each_collective_with_its_product(settings, product, plain_product):
    forward, backward = on_ranks(2, graphs_with_async_tensor_parallelism, settings)[0]
    for graph in (forward, backward):
        assert graph[f"fused_all_gather_{product}"] == graph[f"fused_{product}_reduce_scatter"] == 2
    # What remains are the four weights' gradients, so no product is recomputed either.
    assert (forward[plain_product], backward[plain_product]) == (0, 4)


def distance_from_float32(settings):
    with builder() as build:
        spec, step = build(FLOAT8 | REAL_KERNEL | {"training.mixed_precision_param": "bfloat16"} | settings)
        batch = global_batch(spec)
        return distance(step_and_gradients(spec, step, *batch)[1], gradients_by_hand(plain_model(spec), *batch, 2))


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, PRECOMPUTE | PER_OP | COMPILED, ROWWISE | COMPILED, EXACT_WEIGHT_GRADIENT])
def test_the_kernels_of_a_gpu_stay_within_float8s_rounding(settings):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with float8")
    assert 0.02 < on_ranks(1, distance_from_float32, settings, gpu=True)[0] < 0.2


@pytest.mark.parametrize(
    ("filters", "left_out"),
    [
        ("output", []),
        ("wq,wk,wv", ["0.attention.wqkv", "1.attention.wqkv"]),
        ("1.attention.wqkv,layers.0.feed_forward", ["0.feed_forward.w13", "0.feed_forward.w2", "1.attention.wqkv"]),
        ("w13", ["0.feed_forward.w13", "1.feed_forward.w13"]),
        ("w1,w3", ["0.feed_forward.w13", "1.feed_forward.w13"]),
    ],
)
def test_filters_take_our_names_and_torchtitans(filters, left_out):
    spec = spec_for(FLOAT8 | {"model.n_layers": 2, f"{KEY}.filter_fqns": filters})
    model = plain_model(spec)
    chosen = float8_layers(spec.model, spec.config.float8.filter_fqns)
    rest = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and name not in chosen]
    assert rest == [f"layers.{name}" for name in left_out]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.converters": "float8,quantize.linear.mx"}, "'quantize.linear.mx'. The only converter is float8"),
        ({f"{KEY}.recipe_name": "delayed"}, "recipe_name.*rowwise_with_gw_hp"),
        (REAL_KERNEL, f"there is no GPU. Set {KEY}.emulate"),
        (GATHER | ROWWISE, "all_gather: .*recipe_name = tensorwise"),
        (without(PRECOMPUTE, *GATHER), "for_fsdp: .*Set .*all_gather"),
        (PRECOMPUTE | {"training.enable_cpu_offload": True}, "for_fsdp: .*enable_cpu_offload"),
        (GATHER | {"model.norm_type": "np_layernorm"}, "all_gather: on a CPU"),
        ({f"{KEY}.filter_fqns": "q_proj"}, "'q_proj' is part of no .*layers.N.attention.wqkv"),
        ({f"{KEY}.filter_fqns": "attention.wk,attention.wv"}, "only some parts of wqkv"),
        ({f"{KEY}.filter_fqns": "wq"}, "only some parts of wqkv"),
        ({f"{KEY}.filter_fqns": "w1"}, "only some parts of w13"),
        ({f"{KEY}.filter_fqns": "layers"}, "leaves no layer"),
        (TP2 | {"model.ffn_hidden_dim": 48}, "part of w2 is 32 x 24. Add w2 to"),
        ({"training.seq_len": 12}, "16 tokens .*not 24"),
        (ASYNC, "enable_async_tensor_parallel: needs CUDA"),
    ],
)
def test_a_bad_setting_is_refused_with_one_that_works(settings, message):
    with mock.patch("torch.cuda.device_count", lambda: 0), pytest.raises(UserError, match=message) as refusal:
        preflight(flags(TINY | FLOAT8 | settings), 4, 4)
    assert len(refusal.value.problems) == 1


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        (GATHER | {"model.dim": 48, "model.head_dim": 16}, 32, "32 ranks share 48 rows of wo"),
        (without(ASYNC, *TP2), 2, "needs parallelism.tensor_parallel_degree"),
        (ASYNC | {"compile.enable": False}, 2, "Set compile.enable"),
        (ASYNC | {"compile.components": "loss"}, 2, "model among compile.components"),
        (ASYNC | {"compile.backend": "eager"}, 2, "inductor as compile.backend"),
        (ASYNC | ROWWISE, 2, "async_tensor_parallel: .*tensorwise"),
    ],
)
def test_what_no_machine_could_run_is_refused_by_the_plan(settings, ranks, message):
    with pytest.raises(UserError, match=message):
        spec_for(FLOAT8 | settings, ranks)


def test_the_card_and_the_machine_are_judged_apart():
    config, _ = config_from_flags(flags(FLOAT8 | REAL_KERNEL | ASYNC))
    counts = [
        len(list(feature_checks.card_problems(config, None, card, 8)))
        for card in (None, (8, 0), (8, 9), (9, 0), (10, 0))
    ]
    assert counts == [2, 1, 0, 0, 0]
    (node,) = feature_checks.card_problems(config, None, (9, 0), ranks_on_node=1)
    assert "1 ranks of a node" in node
    without_torchao = mock.patch("torchtitan_mini.job.machine.find_spec", lambda name: None)
    with without_torchao, pytest.raises(UserError, match="pip install torchao"):
        preflight(flags(TINY | FLOAT8), 1, 1)


@pytest.mark.slow
def test_the_checks_import_neither_torchao_nor_dtensor():
    script = (
        "import sys; from torchtitan_mini.config.load import config_from_flags; "
        "from torchtitan_mini.job.resolve import Resources, resolve_run; "
        "config, problems = config_from_flags(sys.argv[1:]); resolve_run(config, Resources(1, 1), problems); "
        "assert not {'torchao', 'torch.distributed.tensor'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, *flags(TINY | FLOAT8 | PRECOMPUTE)], cwd=ROOT, check=True)
