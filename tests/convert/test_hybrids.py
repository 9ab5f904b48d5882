"""The hybrid families against transformers: over several chunks in each layout, and the forms that their files have."""

import json
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from support.ecosystem import assert_same_logits, check, command, edit_json, run_from, tensors_in, their_model
from support.families import HYBRIDS, by_their_names, is_sparse, make_theirs, our_settings, their_config, their_tensors
from support.plain import CP2, EP2, FULL, MASKED, PER_OP, PP2, TP2, assert_all_close, spec_for
from support.ranks import flags, on_ranks
from support.runs import run, saving_run
from support.sharded import builder, compare_with_plain_loop, step_and_gradients

from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.convert.hf_config import export_family, read_config
from torchtitan_mini.convert.hf_export import export
from torchtitan_mini.convert.stored import StoredModel
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.initial_weights import open_initial_weights, with_args_of
from torchtitan_mini.model.families import FAMILIES
from torchtitan_mini.model.mixers.delta_rule import CHUNK
from torchtitan_mini.parallel.shards import own_shard
from torchtitan_mini.utils.errors import UserError

LENGTHS = (CHUNK + 12, 2 * CHUNK)
TOKENS = torch.randint(257, (4, max(LENGTHS) + 1), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """For each family, a folder with a model, and with transformers' loss and gradients at each length."""
    root = tmp_path_factory.mktemp("hybrids")
    for case in HYBRIDS:
        make_theirs(case).save_pretrained(root / case)
        for length in LENGTHS:
            model = make_theirs(case)
            loss = F.cross_entropy(model(TOKENS[:, :length]).logits.flatten(0, 1), TOKENS[:, 1 : length + 1].flatten())
            loss.backward()
            for parameter in model.parameters():
                parameter.data = parameter.grad
            model.save_pretrained(root / f"{case}-{length}")
            (root / f"{case}-{length}/loss").write_text(str(loss.item()))
    return root


def compare(root, layouts, with_plain_loop):
    with builder() as build:
        for layout in layouts:
            for case, length in product(HYBRIDS, LENGTHS):
                if layout == EP2 and not is_sparse(case):
                    continue
                batch = {"training.seq_len": length, "training.local_batch_size": 2, "training.global_batch_size": 4}
                config, problems = config_from_flags(flags(batch | layout | our_settings(case, root / case)))
                weights = open_initial_weights(config, config.checkpoint.initial_load_path, problems)
                config = with_args_of(weights, config)
                assert not problems
                spec, step = build(resolve_spec(config, dist.get_world_size()))
                for name, values in step.model.module.state_dict().items():
                    weights.fill(spec.model, name, *own_shard(values))
                batch = TOKENS[:, :length].clone(), TOKENS[:, 1 : length + 1].clone()
                result, found = step_and_gradients(spec, step, *batch)
                expected = root / f"{case}-{length}"
                assert result.loss.item() == pytest.approx(float((expected / "loss").read_text()), rel=1e-5)
                gradients = their_tensors(expected)
                found = by_their_names(found, spec.model, weights.family)
                # Some of these gradients are above 1, and transformers' own are 3e-6 from those in float64.
                assert_all_close(found, gradients, f"{case} {layout}", atol=5e-6)
        for settings in with_plain_loop:
            compare_with_plain_loop(build, {"model.name": "qwen3_5", "training.seq_len": LENGTHS[0]} | SMALL | settings)


SMALL = {"model.linear_attention.num_key_heads": 2, "model.linear_attention.num_value_heads": 4}
TRACED = {"compile.enable": True, "compile.backend": "aot_eager", "compile.components": "model"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layouts", "with_plain_loop"),
    [
        (1, [{}], [MASKED | PER_OP, MASKED | FULL]),
        pytest.param(
            2, [{}, TP2, CP2, PP2, EP2], [MASKED | PP2, MASKED | CP2 | PER_OP | TRACED], marks=pytest.mark.slow
        ),
        # A tensor-parallel rank has one key head here, which both of its context-parallel ranks need.
        pytest.param(4, [], [MASKED | TP2 | CP2 | PER_OP], marks=pytest.mark.slow),
    ],
    ids=["one", "two", "four"],
)
def test_the_loss_and_every_gradient_over_several_chunks(judged, ranks, layouts, with_plain_loop):
    on_ranks(ranks, compare, judged, layouts, with_plain_loop)


@pytest.mark.parametrize("case", HYBRIDS)
def test_the_logits_over_several_chunks(judged, case):
    folder = judged / case
    for length in LENGTHS:
        assert_same_logits(folder, their_model(folder), length)


@pytest.mark.parametrize(("name", "model_type"), [("qwen3_next", "qwen3_next"), ("olmo_hybrid", "olmo_hybrid")])
def test_a_run_from_scratch_with_muon_exports_in_small_files_and_generates(tmp_path, name, model_type):
    settings = saving_run(tmp_path) | {"model.name": name, "training.steps": 2, "optimizer.name": "Muon"}
    run(settings | SMALL | {"optimizer.lr": 0.1})
    folder = settings["job.dump_folder"]
    # At this size, the two parameters that make up q_proj go to different files.
    export(StoredModel(str(folder)), tmp_path / "out", "float32", shard_bytes=9000)
    theirs = their_model(tmp_path / "out")
    assert theirs.config.model_type == model_type
    assert_same_logits(folder, theirs)
    assert command("generate", folder, "--prompt", "a", "--max-tokens", 3, "--tokenizer", "bytes")


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_is_taken_from_a_multimodal_checkpoint(case, tiny_run, tmp_path, capsys):
    from transformers import AutoConfig, AutoModelForImageTextToText

    rope = dict(rope_type="default", rope_theta=50.0, partial_rotary_factor=0.5, mrope_section=[1, 1, 0])
    text = their_config(case, rope_parameters=rope, mtp_num_hidden_layers=1).to_dict()
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, patch_size=2)
    config = AutoConfig.for_model(case, text_config=text, vision_config=vision)
    config.tie_word_embeddings = text["tie_word_embeddings"]
    theirs = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").requires_grad_(False)
    theirs.save_pretrained(tmp_path / "in", save_original_format=False)
    save_file(tensors_in(tmp_path / "in") | {"mtp.fc.weight": torch.ones(2, 2)}, tmp_path / "in/model.safetensors")
    (tmp_path / "in/video_preprocessor_config.json").write_text("{}")

    stored = StoredModel(str(tmp_path / "in"))
    torch.testing.assert_close(stored.load()(TOKENS), theirs(TOKENS).logits, rtol=1e-4, atol=1e-4)
    (note,) = stored.weights.notes()
    assert all(text in note for text in ("not part of its language model", "model.mtp.fc", "model.visual.blocks"))
    check(run_from(tmp_path / "in", tiny_run) | {"model.name": "qwen3_5", "model.tokenizer_path": "bytes"})
    command("export", tmp_path / "in", tmp_path / "out")
    assert_same_logits(tmp_path / "in", their_model(tmp_path / "out"))
    assert "mtp_num_hidden_layers" not in json.loads((tmp_path / "out/config.json").read_text())
    assert not (tmp_path / "out/video_preprocessor_config.json").exists()


def test_an_olmo_hybrid_with_one_convolution_rope_and_derived_sizes(tmp_path):
    sizes = dict(linear_key_head_dim=None, linear_value_head_dim=None, linear_allow_neg_eigval=False)
    model = make_theirs("olmo_hybrid", rope_parameters=dict(rope_type="default", rope_theta=30.0), **sizes)
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    assert "model.layers.0.linear_attn.conv1d.weight" in tensors_in(tmp_path / "in")
    edit_json(tmp_path / "in/config.json", layer_types=None, **sizes)
    assert_same_logits(tmp_path / "in", model)
    command("export", tmp_path / "in", tmp_path / "out")
    assert_same_logits(tmp_path / "in", their_model(tmp_path / "out"))


@pytest.mark.parametrize(
    ("case", "fields", "message"),
    [
        ("qwen3_next", {"decoder_sparse_step": 2}, "decoder_sparse_step is 2"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers is"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim is 0"),
        ("qwen3_5", {"layer_types": ["mamba", "full_attention"]}, "layer_types is 'mamba'"),
        ("qwen3_5_moe", {"attention_dropout": 0.1}, "attention_dropout is 0.1"),
        ("olmo_hybrid", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types has linear_attention"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(case, fields, message):
    with pytest.raises(UserError, match=message):
        read_config(their_config(case).to_dict() | fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.name": "qwen3_5", "model.linear_attention.allow_neg_eigval": True}, "allow_neg_eigval = true"),
        ({"model.name": "qwen3_next", "model.gated_attention": False}, "gated_attention = false"),
        ({"model.name": "qwen3_next", "model.moe.num_shared_experts": 0}, "num_shared_experts = 0"),
        (
            {"model.name": "olmo_hybrid", "model.layer_types": "linear_attention," * 3 + "linear_attention"},
            "a layer of",
        ),
        ({"model.name": "olmo_hybrid", "model.no_rope_layer_interval": 8, "model.n_layers": 8}, "no_rope_layers"),
    ],
)
def test_a_hybrid_that_no_class_can_express_is_not_exported(settings, message):
    with pytest.raises(UserError, match=message):
        export_family(spec_for(settings, base={}).args, FAMILIES[settings["model.name"]])


@pytest.mark.parametrize(
    ("name", "flavor"), [("qwen3_next", "80B-A3B"), ("qwen3_5", "9B"), ("qwen3_5", "35B-A3B"), ("olmo_hybrid", "7B")]
)
def test_a_published_flavor_has_the_size_of_transformers_default_config(name, flavor):
    from transformers import AutoConfig, AutoModelForCausalLM

    spec = spec_for({"model.name": name, "model.flavor": flavor}, base={})
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(export_family(spec.args, FAMILIES[name]).model_type)
        )
    assert spec.model.parameter_count == theirs.num_parameters()
