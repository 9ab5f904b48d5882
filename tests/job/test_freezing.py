"""Frozen parameters keep every bit and cost nothing, and all others get transformers' gradients."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.ecosystem import command, run_from, their_model
from support.families import NO_BALANCING, make_theirs
from support.plain import (
    CP2,
    EP2,
    FULL,
    PER_OP,
    PP2,
    REPLICATE2,
    TINY,
    TP2,
    assert_all_close,
    plain_model,
    plan_for,
    spec_for,
)
from support.ranks import flags, metrics, on_ranks
from support.runs import curve, manifest, run, saving_run, tensors
from support.sharded import builder, whole_weights
from support.stored_start import TRACED, assert_theirs, save_with_gradients, start_from, take_step, tokens_of
from torch.utils.flop_counter import FlopCounterMode

from torchtitan_mini.utils.errors import UserError

KEY = "training.freeze"
LOWER = ["tok_embeddings", r"layers\.[01]\."]
ALL_BUT_LAST = ["tok_embeddings", r"layers\.[012]\."]
UPPER = [r"layers\.[123]\.", "^norm", "^output"]
SCATTERED = ["wqkv", r"layers\.2\.", "ffn_norm", "^output"]
ONLY_HEAD = ["^(?!output)"]
BLOCKS = ["layers", "^norm"]
ONLY_ROUTERS = ["^(?!.*router)"]
ONLY_EXPERTS = ["^(?!.*experts)"]
SCHEDULE = "parallelism.pipeline_parallel_schedule"
ZERO_BUBBLE = PP2 | {SCHEDULE: "InterleavedZeroBubble"}
ZBV = PP2 | {SCHEDULE: "ZBVZeroBubble"}
MUON = {"optimizer.name": "Muon"}
EARLY = {"optimizer.early_step_in_backward": True, "training.max_norm": 0, "training.local_batch_size": 4}
FLOAT8 = {"model.converters": "float8", "float8.emulate": True, "float8.enable_fsdp_float8_all_gather": True}


def freezing(patterns):
    return {KEY: json.dumps(patterns)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """llama has a head of its own, qwen3 a tied one, and mixtral has experts."""
    root = tmp_path_factory.mktemp("frozen")
    for case in ("llama", "qwen3", "mixtral"):
        save_with_gradients(make_theirs(case, num_hidden_layers=4), root / case)
    return root


def compare(folders, cases):
    with builder(cpu_offload=True) as build:
        for model, patterns, settings in cases:
            case = f"{model} {patterns} {settings}"
            settings = settings | freezing(patterns) | (NO_BALANCING if model == "mixtral" else {})
            spec, step, family = start_from(build, folders / model / "weights", settings)
            before = whole_weights(step)
            trained = {name for name in before if not re.search("|".join(patterns), name)}
            result, gradients = take_step(spec, step)
            if not step.schedule.optimizers.in_backward:
                assert gradients.keys() == trained, case
                norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
                assert result.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5), case
            if not spec.config.float8:
                assert_theirs(gradients, spec, family, folders / model / "gradients", case)

            # Neither a validation nor a further step finds anything left over from a backward pass that ended early.
            tokens = tokens_of(257)[: spec.config.training.local_batch_size]
            with torch.no_grad():
                step.forward_backward.forward_only(tokens[:, :-1].clone(), tokens[:, 1:].clone())
            take_step(spec, step, 2)
            after = whole_weights(step)
            assert {name for name in before if not torch.equal(before[name], after[name])} == trained, case
            with_state = {weight for member in step.schedule.optimizers.members for weight in member.state}
            assert with_state == {w for name, w in step.model.module.named_parameters() if name in trained}, case


TWO_RANKS = [
    ("llama", LOWER, {}),
    ("llama", LOWER, EARLY),
    ("llama", SCATTERED, MUON | FULL),
    ("llama", ONLY_HEAD, REPLICATE2 | MUON),
    ("llama", LOWER, PP2),
    ("llama", UPPER, PP2),
    ("llama", ALL_BUT_LAST, ZERO_BUBBLE),
    ("qwen3", LOWER, ZBV),
    ("qwen3", BLOCKS, PP2),
    ("mixtral", ONLY_ROUTERS, EP2),
    ("mixtral", ONLY_EXPERTS, EP2 | FULL),
]
SLOWER = [
    ("llama", UPPER, CP2 | PER_OP),
    ("qwen3", LOWER, {"training.enable_cpu_offload": True}),
    ("llama", SCATTERED, FLOAT8),
    ("llama", ONLY_HEAD, PP2 | {SCHEDULE: "GPipe", "parallelism.fsdp_reshard_after_forward": "always"}),
    ("llama", LOWER, PP2 | {SCHEDULE: "Interleaved1F1B"} | MUON),
    ("llama", UPPER, ZERO_BUBBLE),
    ("mixtral", [*ALL_BUT_LAST, "experts"], TRACED),
]
FOUR_RANKS = [
    ("llama", SCATTERED, TP2),
    ("llama", LOWER, REPLICATE2),
    ("qwen3", LOWER, PP2 | TP2),
    ("mixtral", ["experts", *LOWER], PP2 | EP2),
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, TWO_RANKS),
        pytest.param(2, SLOWER, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param(4, FOUR_RANKS, marks=pytest.mark.slow),
    ],
    ids=["two", "slower", "four"],
)
def test_every_gradient_is_transformers_and_frozen_weights_keep_their_bits(folders, ranks, cases):
    on_ranks(ranks, compare, folders, cases)


@pytest.mark.slow
def test_phases_freeze_and_thaw_as_a_plain_loop_does(folders, tiny_run, tmp_path):
    """In the second phase, the first pipeline rank has nothing to train. A thawed weight starts Adam anew."""
    phases = tmp_path / "phases.toml"
    phases.write_text(
        f'[[phases]]\nname = "top"\nstart_step = 2\ntraining.freeze = {json.dumps(LOWER)}\n'
        '[[phases]]\nname = "all"\nstart_step = 4\ntraining.freeze = []\n'
        '[[optimizer.param_groups]]\npattern = "tok_embeddings"\nlr = 0.01\n'
    )
    settings = run_from(folders / "llama" / "weights", tiny_run) | PP2 | {"job.config_file": phases}
    settings |= {"optimizer.lr": 0.01, "optimizer.weight_decay": 2.0, "optimizer.eps": 1e-3, "training.max_norm": 0}
    settings |= {"lr_scheduler.warmup_steps": 0, "lr_scheduler.decay_ratio": 0, "training.steps": 4}
    settings |= {"checkpoint.enable": True, "metrics.layer_freq": 1, "metrics.log_freq": 1}
    log = run(settings, ranks=2)
    assert "Frozen: tok_embeddings.weight, layers.N.attention_norm.weight" in log
    command("export", tmp_path / "run", tmp_path / "out")

    model = their_model(folders / "llama" / "weights").requires_grad_()
    lower = [model.model.embed_tokens.weight, *model.model.layers[:2].parameters()]
    tokens = torch.from_numpy(np.load(tmp_path / "tokens.npy").astype(int))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-3, weight_decay=2.0)
    for step, rows in enumerate(tokens.unfold(0, 17, 16)[:32].split(8), start=1):
        for weight in lower:
            weight.requires_grad_(step not in (2, 3))
            if step == 2:
                del optimizer.state[weight]
        F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_all_close(their_model(tmp_path / "out").state_dict(), model.state_dict(), atol=1e-5)

    assert not any(re.search("|".join(LOWER), name) for name in manifest(settings, 3).optimizer)
    first, second, third, fourth = np.diff([0, *curve(settings, "flops")])
    assert first == fourth > second == third
    assert len(metrics(settings["job.dump_folder"], "loss")) == 4


def test_a_routers_bias_freezes_with_its_weight(tmp_path):
    settings = saving_run(tmp_path) | {"model.moe.num_experts": 4, "model.moe.load_balance_coeff": 0.01}
    run(settings | freezing([r"layers\.0\..*router\.weight"]) | {"training.steps": 2})
    saved = tensors(settings, 2)
    assert not saved["layers.0.feed_forward.router.expert_bias"].any()
    assert saved["layers.1.feed_forward.router.expert_bias"].any()


TIED = {"model.tie_embeddings": True}


@pytest.mark.parametrize(
    ("patterns", "settings", "message"),
    [
        (["norm", "embed_tokens"], {}, "'embed_tokens' matches no parameter. The names are tok_embeddings.weight"),
        ([r"layers\.2\."], {}, "matches no parameter"),
        (["."], {}, "freezes every parameter"),
        (["layers", "norm", "tok_embeddings"], TIED, "freezes every parameter"),
        (["wq"], {}, "only a part of the parameter layers.N.attention.wqkv.weight"),
        (["^(?!.*w3)"], {"model.moe.num_experts": 4}, "only a part of the parameter layers.N.feed_forward.experts.w13"),
        (["output"], TIED, "this model ties the two"),
        (["^(?!output|norm)"], TIED, "this model ties the two"),
        (["layers.(0"], {}, "is not a regular expression"),
    ],
)
def test_bad_patterns_are_refused(patterns, settings, message):
    with pytest.raises(UserError, match=f"training.freeze: .*{message}"):
        spec_for(freezing(patterns) | settings)


@pytest.mark.parametrize(
    ("patterns", "is_frozen"),
    [
        (["wq", "wk", "wv"], lambda name: "wqkv" in name),
        ([r"w[13]\.weight"], lambda name: "w13" in name),
        (["^(?!.*w13)"], lambda name: "w13" not in name),
        (["tok_embeddings", "output"], lambda name: "tok" in name),
        (["^(?!tok_embeddings)"], lambda name: "tok" not in name),
    ],
)
def test_a_pattern_may_name_all_parts_of_a_fused_or_tied_parameter(patterns, is_frozen):
    model = spec_for(freezing(patterns) | TIED).model
    assert model.frozen == set(filter(is_frozen, model.shapes))


def test_a_later_phase_is_checked_before_the_first_starts(tmp_path):
    (tmp_path / "run.toml").write_text('[[phases]]\nname = "late"\nstart_step = 3\ntraining.freeze = ["mlp"]\n')
    with pytest.raises(UserError, match=r"late.*'mlp' matches no parameter"):
        plan_for(saving_run(tmp_path) | {"job.config_file": tmp_path / "run.toml"})


@pytest.mark.parametrize("patterns", [LOWER, UPPER, ONLY_HEAD, ["experts"], ONLY_ROUTERS])
def test_the_flops_that_freezing_saves_are_those_that_torch_counts(patterns):
    """Within the lowest block that trains, the count includes all of the backward pass, and so is a little high."""
    settings = {"model.n_layers": 4, "model.dim": 64, "model.ffn_hidden_dim": 256, "training.seq_len": 4}
    if patterns in (["experts"], ONLY_ROUTERS):
        settings |= {"model.moe.num_experts": 4}

    def counted(spec):
        def grouped(left, right, *_, **__):
            return 2 * left[0] * left[1] * right[-1]

        model = plain_model(spec)
        tokens = tokens_of(257)[:, :4]
        with FlopCounterMode(display=False, custom_mapping={torch.ops.torchtitan_mini.grouped_mm: grouped}) as counter:
            model(tokens, tokens).backward()
        return counter.get_total_flops()

    whole = spec_for(settings)
    frozen = spec_for(settings | freezing(patterns))
    share = frozen.flops_per_token / whole.flops_per_token
    assert share < 0.9
    assert counted(frozen) / counted(whole) == pytest.approx(share, abs=0.08 if patterns == ONLY_ROUTERS else 0.01)


@pytest.mark.slow
def test_a_plan_counts_no_state_for_frozen_weights():
    settings = TINY | {"model.n_layers": 4, "compile.enable": False, "activation_checkpoint.mode": "none"}

    def plan(more):
        return json.loads(command("plan", "--gpus", 1, "--card", "H100", "--json", *flags(settings | more)))

    whole = plan({})
    frozen = plan(freezing(LOWER))
    share = frozen["trainable_parameters"] / frozen["parameters"]
    assert frozen["parameters"] == whole["trainable_parameters"] and share == pytest.approx(0.5, abs=0.01)
    assert frozen["memory_gib"]["weights"] == pytest.approx(whole["memory_gib"]["weights"], rel=0.01)
    assert frozen["memory_gib"]["optimizer"] == pytest.approx(share * whole["memory_gib"]["optimizer"], rel=0.05)
    assert frozen["checkpoint_gib"] == pytest.approx((1 + 2 * share) / 3 * whole["checkpoint_gib"])
    assert frozen["step_parts"]["products"] < 0.8 * whole["step_parts"]["products"]
