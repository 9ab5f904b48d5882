"""Gated DeltaNet in one process: the chunks against the recurrence, documents, the kernels' check, and refusals."""

import math
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.plain import TINY, plain_model, spec_for

import torchtitan_mini as mini
from torchtitan_mini.convert.hf_config import export_family
from torchtitan_mini.job.ownership import _differences
from torchtitan_mini.job.resume import settings as stored_settings
from torchtitan_mini.model import probe
from torchtitan_mini.model.args import LinearAttentionArgs
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import FAMILIES, idle_model_keys
from torchtitan_mini.model.mixers import delta_backend, delta_rule
from torchtitan_mini.model.mixers.delta_rule import CHUNK, SEGMENT, gated_delta_rule
from torchtitan_mini.planner.layouts import choices
from torchtitan_mini.planner.search import Search
from torchtitan_mini.runtime.device import CARDS
from torchtitan_mini.trainer.banner import _model_notes
from torchtitan_mini.utils.errors import UserError

CPU = torch.device("cpu")
HYBRID = {"model.full_attention_interval": 2}
SIZES = LinearAttentionArgs(1, 2, 16, 16, norm_eps=1e-6, norm_placement="pre", allow_neg_eigval=True)


def token_by_token(q, k, v, log_decay, beta):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    outputs = []
    for q_t, k_t, v_t, log_decay_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, log_decay, beta)), strict=True):
        state = state * log_decay_t.exp()[..., None, None]
        write = beta_t[..., None] * (v_t - torch.einsum("bhk,bhkv->bhv", k_t, state))
        state = state + k_t[..., None] * write[..., None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q_t, state) / math.sqrt(k.shape[3]))
    return torch.stack(outputs, 1)


def random_inputs(length):
    """The heads range from almost no decay to forgetting at once, and the second sequence has several documents."""
    generator = torch.Generator().manual_seed(length)
    shapes = [(2, 8), (2, 8), (4, 6), (4,), (4,), (4, 6)]
    q, k, v, a, b, grad = (torch.randn(2, length, *shape, generator=generator).double() for shape in shapes)
    log_decay = -torch.tensor([0.001, 0.05, 1, 20]) * F.softplus(a)
    log_decay[1, [start for start in (0, 3, 4, CHUNK, 100, SEGMENT) if start < length]] = -math.inf
    return [q, k, v, log_decay, 2 * b.sigmoid()], grad


def results(rule, inputs, grad):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = rule(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad.to(output.dtype))]


@pytest.mark.parametrize("length", [1, 5, CHUNK, 2 * CHUNK + 22, SEGMENT + CHUNK + 1])
def test_the_chunks_give_the_recurrences_output_and_gradients(length):
    inputs, grad = random_inputs(length)
    expected = results(token_by_token, inputs, grad)
    torch.testing.assert_close(results(gated_delta_rule, inputs, grad), expected, rtol=1e-9, atol=1e-10)
    in_float32 = results(gated_delta_rule, [x.float() for x in inputs], grad)
    torch.testing.assert_close(in_float32, expected, rtol=1e-4, atol=2e-5, check_dtype=False)


def test_in_bfloat16_only_the_results_are_rounded():
    (q, k, v, *gates), grad = random_inputs(3 * CHUNK + 7)
    inputs = [q.bfloat16(), k.bfloat16(), v.bfloat16(), *(gate.float() for gate in gates)]
    found = results(gated_delta_rule, inputs, grad.bfloat16())
    assert [x.dtype for x in found] == [torch.bfloat16, *(x.dtype for x in inputs)]
    expected = results(token_by_token, [x.double() for x in inputs], grad.bfloat16())
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("name", ["qwen3_next", "olmo_hybrid", "gemma3"])
def test_a_packed_documents_loss_is_its_loss_alone(name):
    settings = {"model.name": name, "model.document_masking": True, "model.eos_id": 0, "model.init_std": 0.2}
    model = plain_model(spec_for(settings | HYBRID)).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    # Documents end inside a chunk and at its edge, and some are shorter than the convolution.
    documents = [F.pad(torch.randint(1, 257, (n - 1,), generator=generator), (0, 1)) for n in (40, 24, 2, 1, 83)]
    labels = torch.randint(257, (150,), generator=generator)

    def losses(tokens, labels):
        return F.cross_entropy(model(tokens[None])[0], labels, reduction="none")

    alone = torch.cat(list(map(losses, documents, labels.split([len(tokens) for tokens in documents]))))
    torch.testing.assert_close(losses(torch.cat(documents), labels), alone, rtol=1e-5, atol=1e-5)
    model.document_end = None
    assert (losses(torch.cat(documents), labels) - alone).abs().max() > 0.1


def install_fla(monkeypatch, change):
    """Stand in for the library with an autograd function like its own, whose gradients pass through `change`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            assert inputs[3].isfinite().all()
            output, ctx.states = delta_rule.FORWARD_OPERATOR(*inputs, "torch")
            ctx.save_for_backward(*inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            return change(*delta_rule.BACKWARD_OPERATOR(*ctx.saved_tensors, "torch", ctx.states, grad))

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel):
        return Function.apply(q, k, v, g, beta), None

    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=ModuleSpec("fla", None)))
    module = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr(delta_backend, "devices", SimpleNamespace(is_gpu=lambda device: True))


@pytest.mark.parametrize(
    ("heads", "change", "message"),
    [
        (1, lambda *grads: grads, None),
        (
            2,
            lambda q, k, v, g, beta: (q, k, v, 1.2 * g, beta),
            "differs from PyTorch in the gradient of the decay by 20%",
        ),
        (3, lambda q, k, v, g, beta: (q * math.nan, k, v, g, beta), "the gradient of q by nan%"),
        (4, lambda *grads: 1 / 0, "fails with ZeroDivisionError"),
    ],
)
def test_by_default_a_wrong_kernel_is_refused_before_training(monkeypatch, heads, change, message):
    install_fla(monkeypatch, change)
    spec = spec_for(HYBRID | {"model.linear_attention.num_key_heads": heads, "model.linear_attention.key_head_dim": 8})
    mixer = spec.model.copy().layers["0"].attention
    if message:
        with pytest.raises(UserError, match=message):
            mixer.prepare(spec.config.model, CPU, torch.bfloat16, head_parts=1)
        return
    mixer.prepare(spec.config.model, CPU, torch.bfloat16, head_parts=1)
    assert mixer.recurrence.backend == "fla"
    assert "uses flash-linear-attention" in mixer.kernel_note(spec.args, spec.config.model, CPU, torch.bfloat16)
    assert "plain PyTorch, since" in mixer.kernel_note(spec.args, spec.config.model, CPU, torch.float32)


def test_a_named_backend_is_used_or_refused():
    assert "is torch" in delta_backend.why_not_fla("torch", SIZES, CPU, torch.bfloat16)
    with pytest.raises(UserError, match=r"linear_attention_backend: cannot be fla, since .* need a GPU"):
        delta_backend.why_not_fla("fla", SIZES, CPU, torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [(16, 32, 128, 128), (30, 30, 96, 192), (2, 2, 16, 16)], ids=["qwen", "olmo", "tiny"])
def test_on_a_gpu_both_paths_give_the_recurrence(sizes):
    inputs, grad = random_inputs(SEGMENT + CHUNK + 1)
    on_gpu = results(gated_delta_rule, [x.float().cuda() for x in inputs], grad.cuda())
    expected = results(token_by_token, inputs, grad)
    torch.testing.assert_close(on_gpu, expected, rtol=1e-4, atol=2e-5, check_dtype=False, check_device=False)
    pytest.importorskip("fla")
    sizes = LinearAttentionArgs(*sizes, norm_eps=1e-6, norm_placement="pre", allow_neg_eigval=True)
    errors = delta_backend.fla_errors(sizes, torch.device("cuda"))
    assert all(0 < error < delta_backend.TOLERANCE / 2 for error in errors.values()), errors


@pytest.mark.parametrize("name", ["llama3", "gemma3", "smollm3", "mixtral", "deepseek_v3"])
def test_any_family_can_be_made_hybrid_and_is_then_not_exported(name):
    types = ["linear_attention", "full_attention", "linear_attention"]
    spec = spec_for({"model.name": name, "model.n_layers": 3, "model.layer_types": ",".join(types)}, base={})
    assert [hasattr(block.attention, "A_log") for block in spec.model.meta.layers.values()] == [True, False, True]
    assert probe.matches(probe.probe(spec.model, 70), spec.args, 70)
    with pytest.raises(UserError, match=r"cannot hold the linear_attention of model\.layer_types"):
        export_family(spec.args, FAMILIES[name])


def test_an_edit_to_the_layer_shows_in_the_probe(monkeypatch):
    spec = spec_for({"model.name": "qwen3_5"})
    assert probe.matches(probe.probe(spec.model, 16), spec.args, 16)
    rule = delta_rule.gated_delta_rule
    monkeypatch.setattr(delta_rule, "gated_delta_rule", lambda q, k, v, g, *rest: rule(q, k, v, 0.9 * g, *rest))
    assert not probe.matches(probe.probe(spec.model, 16), spec.args, 16)


def test_flops_grow_with_the_length_only_in_the_attention_layers():
    model = spec_for({"model.n_layers": 8, "model.full_attention_interval": 4}).model
    assert model.flops_per_token(1100) - model.flops_per_token(100) == 2 * 12 * TINY["model.dim"] * 1000
    assert model.layer_period == 4


LINEAR = "model.linear_attention"


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({f"{LINEAR}.num_key_heads": 3, f"{LINEAR}.num_value_heads": 4}, 1, "num_key_heads: 3 does not divide"),
        (
            {f"{LINEAR}.num_key_heads": 3, "parallelism.tensor_parallel_degree": 2},
            2,
            f"tensor_parallel_degree: 2 does not divide {LINEAR}.num_key_heads 3",
        ),
        (
            {f"{LINEAR}.num_key_heads": 2, "parallelism.context_parallel_degree": 4},
            4,
            f"context_parallel_degree: 4 does not divide {LINEAR}.num_value_heads 2",
        ),
        ({f"{LINEAR}.conv_kernel_dim": 2, "model.full_attention_interval": 0}, 1, "conv_kernel_dim: needs a layer"),
        ({"model.partial_rotary_factor": 0.4}, 1, "partial_rotary_factor: leaves RoPE 3 of a head's 8"),
        ({"model.moe.num_experts": 4, "model.moe.shared_expert_gate": True}, 1, "needs model.moe.num_shared_experts"),
    ],
)
def test_mistakes_are_refused_by_name(settings, ranks, message):
    with pytest.raises(UserError, match=message):
        spec_for(HYBRID | settings, ranks)


def test_keys_that_no_layer_reads_get_a_line():
    spec = spec_for({"model.linear_attention_backend": "torch"})
    assert list(idle_model_keys(spec.config.model, spec.args)) == [
        "No effect while no layer has linear attention: model.linear_attention_backend"
    ]
    spec = spec_for({"model.layer_types": "linear_attention,linear_attention", "model.qk_norm": "head"})
    assert "No effect while every layer has linear attention: model.qk_norm" in idle_model_keys(
        spec.config.model, spec.args
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["Weight decay acts on A_log and dt_bias"]),
        ({"optimizer.param_groups": '[{pattern = "bias", weight_decay = 0}]'}, ["Weight decay acts on A_log"]),
        ({"optimizer.param_groups": '[{pattern = "A_log|dt_bias", weight_decay = 0}]'}, []),
        ({"optimizer.param_groups": '[{role = "bias", weight_decay = 0}]'}, []),
        ({"optimizer.param_groups": '[{role = "bias"}]'}, ["Weight decay acts on A_log and dt_bias"]),
        ({"optimizer.weight_decay": 0}, []),
        ({"model.full_attention_interval": 0}, []),
    ],
)
def test_weight_decay_on_the_decay_rates_gets_a_line(settings, expected):
    lines = _model_notes(spec_for(HYBRID | settings))
    assert [line.split(",")[0] for line in lines if line.startswith("Weight decay")] == expected


def test_the_backend_does_not_make_another_run():
    saved = stored_settings(spec_for(HYBRID).config)
    assert not _differences(saved, spec_for(HYBRID | {"model.linear_attention_backend": "torch"}).config)
    assert _differences(saved, spec_for(HYBRID | {"model.linear_attention.conv_kernel_dim": 2}).config)


@pytest.mark.parametrize("name", ["qwen3_5", "olmo_hybrid"])
def test_the_search_bounds_a_hybrid_of_only_one_period(name):
    spec = spec_for({"model.name": name}, base={})
    assert Search(spec, CARDS[3]).floor(next(choices(spec, 8))) > 0


class OwnBlocks(mini.Transformer):
    def __init__(self, args, follows_types):
        super().__init__(args, lambda index: mini.Block(args, args.layer(index) if follows_types else None))


def test_own_blocks_may_not_ignore_the_layer_types():
    spec = spec_for(HYBRID)
    assert ModelDefinition(spec.args, f"{__name__}:OwnBlocks", {"follows_types": True}).shapes == spec.model.shapes
    with pytest.raises(UserError, match=r"ignores model\.layer_types in layer 0"):
        _ = ModelDefinition(spec.args, f"{__name__}:OwnBlocks", {"follows_types": False}).meta
