"""Distillation: its gradients beside a plain loop over transformers' models, its runs, and what is refused."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction

import pytest
import tokenizers
import tomli_w
import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from safetensors.torch import load_file, save_file
from support.corpora import prose
from support.ecosystem import save_their_llama
from support.families import NO_BALANCING, by_their_names, is_sparse, make_theirs
from support.plain import CP2, EP2, PP2, REPLICATE2, TINY, TP2, assert_all_close, spec_for
from support.plans import plan
from support.ranks import metrics, on_ranks
from support.runs import (
    assert_same_tensors,
    check_at_launch,
    copy_of,
    manifest,
    run,
    saving_run,
    step_folder,
    steps_saved,
    tensors,
)
from support.sharded import BATCH, builder, step_and_gradients
from torch._dynamo.backends.common import aot_autograd

import torchtitan_mini as mini
from torchtitan_mini.convert.formats import open_weights
from torchtitan_mini.convert.hf_tokenizer import tokenizer_files
from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.data.tokenizer_training import train_sentencepiece
from torchtitan_mini.job.phase_keys import with_phases
from torchtitan_mini.job.teacher import checked_teacher
from torchtitan_mini.parallel.shards import local, own_shard
from torchtitan_mini.trainer import teacher as loading
from torchtitan_mini.utils.marks import INSIDE, LAST, PADDING, with_marks

ALPHA, TEMPERATURE = 0.7, 2.0
DISTILL = {"objective.name": "distill", "objective.alpha": ALPHA, "objective.temperature": TEMPERATURE}
COMPILED = {"compile.enable": True, "compile.backend": "only_overloads", "compile.components": ["model", "loss"]}
# A student and its teacher, which is wider. Gemma's head is tied, and the last teacher has linear attention.
DENSE, SPARSE, MIXED = ("llama", "gemma3"), ("qwen3_moe", "deepseek_v3"), ("qwen3_moe", "olmo_hybrid")
TOKENS = torch.randint(257, (8, 17), generator=torch.Generator().manual_seed(0))
INPUTS = TOKENS[:, :-1].clone()
# Every other sequence ends in padding, and has a prompt.
IS_PADDING = (torch.arange(8) % 2 == 0)[:, None] & (torch.arange(16) > 11)
LABELS = TOKENS[:, 1:].masked_fill(IS_PADDING | IS_PADDING.flip(1), -100)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """A folder with each model, and for each pair transformers' two losses and gradients."""
    folder, expected = tmp_path_factory.mktemp("models"), {}
    for pair in (DENSE, SPARSE, MIXED):
        student, teacher = make_theirs(pair[0]), make_theirs(pair[1], hidden_size=48).requires_grad_(False)
        student.save_pretrained(folder / pair[0])
        teacher.save_pretrained(folder / pair[1])
        ours, theirs = (model(INPUTS).logits[LABELS >= 0] for model in (student, teacher))
        loss = F.cross_entropy(ours, LABELS[LABELS >= 0])
        divergence = F.kl_div((ours / TEMPERATURE).log_softmax(1), (theirs / TEMPERATURE).softmax(1), reduction="sum")
        distill_loss = TEMPERATURE**2 * divergence / len(ours)
        ((1 - ALPHA) * loss + ALPHA * distill_loss).backward()
        # Saving gives the gradients the names and shapes that the weights' files have.
        student.load_state_dict({name: weight.grad for name, weight in student.named_parameters()}, strict=False)
        student.save_pretrained(folder / "gradients")
        gradients = {name: values.clone() for name, values in load_file(folder / "gradients/model.safetensors").items()}
        expected[pair] = [loss.item(), distill_loss.item()], gradients
    return folder, expected


def loaded_step(build, student_folder, settings):
    """The spec, the step with both models' weights, the student's stored weights, and the teacher's checksum."""
    weights = open_weights(str(student_folder))
    shape = {f"model.{key}": value for key, value in weights.model_keys.items()}
    base = BATCH | {key: value for key, value in TINY.items() if key.startswith("training.")}
    keys = {key: json.dumps(value) if isinstance(value, list) else value for key, value in shape.items()}
    keys = {key: value for key, value in keys.items() if value is not None} | {"model.name": weights.family.name}
    spec, step = build(spec_for(keys | settings | {"training.loss_chunk_tokens": 7}, dist.get_world_size(), base))
    for name, values in step.model.module.state_dict().items():
        weights.fill(spec.model, name, *own_shard(values))
    shares = [None] * dist.get_world_size()
    own = loading.fill_teacher(step.model.teacher, spec.teacher, checked_teacher(spec), dist.get_rank())
    dist.all_gather_object(shares, own)
    return spec, step, weights, sum(shares) % 2**64


def only_overloads(graph, inputs):
    """Run a graph as it is, after the check by which Inductor refuses one that derives a mesh from another."""
    assert not [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverloadPacket)]
    return make_boxed_func(graph.forward)


def compare(folder, expected, cases):
    torch._dynamo.register_backend(aot_autograd(fw_compiler=only_overloads), name="only_overloads")
    loading.BLOCK_ELEMENTS = 1000
    with builder() as build:
        for pair, layout in cases:
            settings = DISTILL | {"objective.teacher": folder / pair[1]} | (NO_BALANCING if is_sparse(pair[0]) else {})
            spec, step, weights, checksum = loaded_step(build, folder / pair[0], settings | layout)
            inputs = with_marks(INPUTS, PADDING * IS_PADDING) if step.reads_marks else INPUTS
            result, gradients = step_and_gradients(spec, step, inputs, LABELS)
            losses, theirs = expected[pair]
            assert_all_close(by_their_names(gradients, spec.model, weights.family), theirs, f"{pair} {layout}")
            assert [result.loss.item(), result.metrics["distill_loss"].item()] == pytest.approx(losses, rel=1e-5)
            assert not any(weight.requires_grad for weight in step.model.teacher.parameters())
            if spec.layout.shard * spec.layout.context > 1:
                assert not step.model.teacher._get_fsdp_state()._comm_ctx.post_forward_order
            whole = spec.teacher.copy().to_empty(device="cpu")
            alone = loading.fill_teacher(whole, spec.teacher, checked_teacher(spec), rank=0)
            assert checksum == alone % 2**64


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, [(DENSE, {}), (SPARSE, {})]),
        pytest.param(
            4,
            [(DENSE, TP2), (DENSE, REPLICATE2 | TP2), (MIXED, REPLICATE2 | EP2), (SPARSE, CP2 | EP2)],
            marks=pytest.mark.slow,
        ),
        pytest.param(2, [(DENSE, TP2 | COMPILED), (SPARSE, CP2 | EP2 | COMPILED)], marks=pytest.mark.slow),
    ],
    ids=["one", "four", "compiled"],
)
def test_every_gradient_is_that_of_a_plain_loop_over_transformers_models(judged, ranks, cases):
    on_ranks(ranks, compare, *judged, cases)


def teach_itself(folder):
    masked = {"model.document_masking": True, "model.eos_id": 4, "training.mixed_precision_param": "bfloat16"}
    with builder() as build:
        spec, step, _, _ = loaded_step(build, folder, DISTILL | {"objective.teacher": folder} | masked)
        dtypes = {local(weight).dtype for weight in step.model.teacher.parameters()}
        marks = torch.where(torch.arange(16) % 5 == 4, LAST, INSIDE)
        result, _ = step_and_gradients(spec, step, with_marks(INPUTS, marks), LABELS)
        return result.metrics["distill_loss"].item(), dtypes


def test_the_teacher_sees_the_students_conversations_in_its_dtype(judged):
    assert on_ranks(1, teach_itself, judged[0] / "llama") == [(0, {torch.bfloat16})]


@pytest.mark.slow
def test_a_run_goes_through_phases_and_resumes_only_with_the_teachers_weights(tmp_path):
    first, second = save_their_llama(tmp_path / "first"), save_their_llama(tmp_path / "second", hidden_size=16)
    phases = [
        {"name": "second", "start_step": 5, "objective.teacher": str(second)},
        {"name": "alone", "start_step": 6, "objective.name": "cross_entropy"},
    ]
    (tmp_path / "phases.toml").write_text(tomli_w.dumps({"phases": phases}))
    settings = saving_run(tmp_path) | DISTILL | {"objective.teacher": first, "metrics.log_freq": 1}
    settings |= {"job.config_file": tmp_path / "phases.toml"}
    assert "no tokenizer, so make sure" in run(settings)
    assert [line["step"] for line in metrics(settings["job.dump_folder"], "distill_loss")] == [1, 2, 3, 4, 5]

    moved = shutil.copytree(first, tmp_path / "moved")
    resumed = copy_of(settings, tmp_path, up_to=2) | {"objective.teacher": moved}
    weights = {name: values.clone() for name, values in load_file(moved / "model.safetensors").items()}
    weights["lm_head.weight"][200, 7] += 1e-6
    save_file(weights, moved / "model.safetensors")
    with pytest.raises(mini.UserError, match="other weights") as refusal:
        run(resumed)
    assert refusal.value.keys == ["objective.teacher"] and steps_saved(resumed) == [2]

    shutil.copy(first / "model.safetensors", moved)
    run(resumed)
    assert_same_tensors(tensors(resumed, 6), tensors(settings, 6))


def save_tokenizer(folder, words, special=1):
    folder.mkdir(exist_ok=True)
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.add_special_tokens(words[-special:])
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": words[-1]}))
    return folder


def test_a_teacher_needs_the_runs_tokenizer_but_may_rename_special_tokens(tiny_run, tmp_path):
    words = [f"w{number}" for number in range(256)]
    teacher = save_tokenizer(save_their_llama(tmp_path / "teacher"), [*words, "<end>"])
    settings = tiny_run | DISTILL | {"objective.teacher": teacher}
    check_at_launch(settings | {"model.tokenizer_path": save_tokenizer(tmp_path / "renamed", [*words, "<stop>"])})
    words[100], words[200] = words[200], words[100]
    for other in ("bytes", save_tokenizer(tmp_path / "swapped", [*words, "<end>"])):
        with pytest.raises(mini.UserError, match="has a different tokenizer") as refusal:
            check_at_launch(settings | {"model.tokenizer_path": other})
        assert refusal.value.keys == ["objective.teacher"]


def test_an_export_teaches_a_run_with_the_sentencepiece_model_that_it_was_converted_from(tiny_run, tmp_path):
    (tmp_path / "own.model").write_bytes(train_sentencepiece([prose(200, seed) for seed in range(5)], 320))
    teacher = save_their_llama(tmp_path / "teacher", vocab_size=320)
    for name, content in tokenizer_files(load_tokenizer(str(tmp_path / "own.model"))).items():
        (teacher / name).write_bytes(content)
    settings = tiny_run | DISTILL | {"objective.teacher": teacher, "model.tokenizer_path": tmp_path / "own.model"}
    assert check_at_launch(settings | {"model.vocab_size": 320}).spec.teacher.args.vocab_size == 320


def test_a_phase_with_another_teacher_does_not_keep_the_class_of_the_last():
    config = mini.Config().with_values(DISTILL | {"objective.teacher": "/a", "objective.teacher_class": "own:Model"})
    assert with_phases(config, [{"objective.alpha": 1}]).objective.teacher_class == "own:Model"
    assert with_phases(config, [{"objective.teacher": "/b"}]).objective.teacher_class is None
    both = {"objective.teacher": "/b", "objective.teacher_class": "own:Model"}
    assert with_phases(config, [both]).objective.teacher_class == "own:Model"


def test_special_tokens_may_not_move_even_in_a_tokenizer_on_the_hub(tiny_run, tmp_path, monkeypatch):
    words = [f"w{number}" for number in range(255)]
    teacher = save_tokenizer(save_their_llama(tmp_path / "teacher"), [*words, "<start>", "<end>"], special=2)
    swapped = load_tokenizer(str(save_tokenizer(tmp_path / "swapped", [*words, "<end>", "<start>"], special=2)))
    monkeypatch.setattr("torchtitan_mini.data.load_tokenizer", lambda name, eos_id: swapped)
    monkeypatch.setattr("torchtitan_mini.data.tokenizer_problems", lambda name: [])
    # Token files and a written vocabulary need no tokenizer of their own.
    settings = tiny_run | DISTILL | {"objective.teacher": teacher, "model.vocab_size": 257}
    with pytest.raises(mini.UserError, match="'<start>' has the id 255 there, and 256 here"):
        check_at_launch(settings | {"model.tokenizer_path": "someone/swapped"})


def test_the_log_warns_of_tokens_that_the_teacher_never_learnt(tiny_run, tmp_path):
    words = [*(f"w{number}" for number in range(254)), "<end>"]
    settings = tiny_run | DISTILL | {"objective.teacher": save_tokenizer(save_their_llama(tmp_path / "teacher"), words)}
    larger = save_tokenizer(tmp_path / "larger", [*words, "<new>", "<newer>"], special=3)
    job = check_at_launch(settings | {"model.tokenizer_path": larger})
    assert "has no ids from 255 on" in "".join(loading._notes(job, checked_teacher(job.spec)))


@pytest.mark.slow
def test_a_teacher_that_saves_again_is_warned_of_and_its_earlier_step_still_resumes(tmp_path):
    unbroken = saving_run(tmp_path) | {"job.dump_folder": tmp_path / "teacher", "training.steps": 4}
    run(unbroken)
    teacher = copy_of(unbroken, tmp_path, up_to=2)
    student = saving_run(tmp_path) | DISTILL | {"objective.teacher": teacher["job.dump_folder"], "training.steps": 2}
    assert "names a run that has not finished" in run(student)
    shutil.copytree(step_folder(unbroken, 4), step_folder(teacher, 4))
    with pytest.raises(mini.UserError, match="step-4 has other weights"):
        run(student | {"training.steps": 3})
    # Another alpha gives other gradient norms, so the spike guard's history starts again.
    log = run(student | {"training.steps": 3, "objective.teacher": step_folder(teacher, 2), "objective.alpha": 1})
    assert "has not finished" not in log and len(manifest(student, 3).tally["recent"]) == 1


def build_only(settings):
    with builder() as build:
        build(spec_for(settings))


def test_a_hybrid_teacher_follows_the_backend_of_linear_attention(judged):
    settings = DISTILL | {"objective.teacher": judged[0] / "olmo_hybrid", "model.linear_attention_backend": "fla"}
    with pytest.raises(mini.UserError, match="cannot be fla"):
        on_ranks(1, build_only, settings)


def test_validation_costs_less_beside_a_teacher_and_more_beside_frozen_layers():
    shape = {"model.vocab_size": 257}
    assert spec_for(shape).forward_share == Fraction(1, 3)
    spec = spec_for(shape)
    assert replace(spec, teacher=spec.model).forward_share == Fraction(1, 4)  # One more forward pass joins three.
    frozen = shape | {"training.freeze": '["^(?!output)"]'}
    assert 1 / 2 < spec_for(frozen).forward_share < 1


@pytest.mark.parametrize(
    ("settings", "key", "words"),
    [
        ({"objective.teacher": None}, "objective.teacher", "is needed"),
        ({"objective.name": None}, "objective.teacher", "Set objective.name"),
        ({"objective.name": "support.objectives:Everything"}, "objective.teacher", "no term that reads it"),
        ({"objective.teacher": "/no/such/folder"}, "objective.teacher", "/no/such/folder"),
        ({"objective.teacher_class": "support.models:OwnLoss"}, "objective.teacher", "forward of its own"),
        ({"model.vocab_size": 300}, "objective.teacher", "model.vocab_size = 257"),
        (PP2, "parallelism.pipeline_parallel_degree", "whole teacher"),
        ({"parallelism.tensor_parallel_degree": 4, "model.n_kv_heads": 4}, "objective.teacher", "n_kv_heads"),
    ],
)
def test_what_cannot_be_distilled_is_refused_by_train_and_plan(judged, tiny_run, settings, key, words):
    settings = tiny_run | {"objective.name": "distill", "objective.teacher": judged[0] / "gemma3"} | settings
    settings = {key: value for key, value in settings.items() if value is not None}
    for refuser in (lambda: check_at_launch(settings, ranks=4), lambda: plan(settings, "--gpus 4 --card H100")):
        with pytest.raises(mini.UserError) as refusal:
            refuser()
        assert refusal.value.keys == [key] and words in str(refusal.value)


def searched(teacher):
    student = TINY | EP2 | {"model.moe.num_experts": 2, "model.moe.top_k": 1, "model.moe.hidden_dim": 8}
    student |= DISTILL | {"objective.teacher": teacher, "compile.enable": False}
    return plan(student, "--gpus 2 --card H100", "--search", "--json")["layouts"]


@pytest.mark.slow
def test_a_search_offers_no_pipeline_and_traces_a_teacher_with_other_experts(judged):
    (layouts,) = on_ranks(1, searched, judged[0] / "deepseek_v3")
    assert layouts and all("pipeline_parallel_degree = 1" in layout["toml"] for layout in layouts), layouts


def test_a_teacher_of_ones_own_class_has_to_be_named_and_teaches_an_objective_of_ones_own(tmp_path):
    own_class = "support.models:Everything"
    teacher = saving_run(tmp_path) | {"model.name": own_class, "training.steps": 1}
    run(teacher)
    student = saving_run(tmp_path) | {"job.dump_folder": tmp_path / "student", "training.steps": 1}
    student |= {"objective.name": "support.objectives:ReverseKL", "objective.teacher": teacher["job.dump_folder"]}
    with pytest.raises(mini.UserError) as refusal:
        check_at_launch(student)
    assert refusal.value.keys == ["objective.teacher_class"]
    run(student | {"objective.teacher_class": own_class})
    assert 0 < metrics(tmp_path / "student")[0]["reverse_kl"] < 1


def planned(teacher):
    student = TINY | {"model.vocab_size": 32_000, "training.seq_len": 2048, "training.loss_chunk_tokens": 256}
    student |= {"compile.components": ["loss"], "training.mixed_precision_param": "bfloat16"}
    distilling = student | DISTILL | {"objective.teacher": teacher, "training.loss_chunk_tokens": 512}
    return [plan(settings, "--gpus 2 --card H100", "--json") for settings in (student, distilling)]


@pytest.mark.slow
def test_plan_counts_the_teachers_memory_and_time_from_its_config_alone(tmp_path):
    from transformers import LlamaConfig

    dim, layers, ffn, vocab_size = 4096, 6, 8192, 32_000
    sizes = dict(hidden_size=dim, num_hidden_layers=layers, intermediate_size=ffn, vocab_size=vocab_size)
    LlamaConfig(**sizes).save_pretrained(tmp_path)
    ((alone, distilling),) = on_ranks(1, planned, tmp_path)
    block, head = 4 * dim**2 + 3 * dim * ffn, vocab_size * dim
    forward = 2 * (layers * block + head) + 4 * layers * dim * 2048
    assert distilling["flops_per_token"] - alone["flops_per_token"] == forward
    # Each rank has half of the teacher in bfloat16, its whole head, and at most two whole blocks or the embedding.
    resident = (layers * block + 2 * head) + 2 * head
    added = 2**30 * (distilling["memory_gib"]["weights"] - alone["memory_gib"]["weights"])
    assert 0.99 * resident < added < resident + 2 * (2 * block + head)
    products = distilling["step_parts"]["products"] - alone["step_parts"]["products"]
    assert 1 < products / (2 * 2048 * 2 * (layers * block + head) / 989e12) < 2
