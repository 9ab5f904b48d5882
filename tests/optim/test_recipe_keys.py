"""With all of a recipe's keys on, every layout trains as torch's own Muon and AdamW do in a plain loop."""

import math
from unittest import mock

import pytest
import torch
from support.ecosystem import assert_same_logits, check, command, run_from, their_model
from support.plain import CP2, PP2, REPLICATE2, TP2, global_batch, plain_backward, plain_model
from support.ranks import on_ranks
from support.runs import assert_same_tensors, copy_of, curve, run, saving_run, step_folder, tensors
from support.sharded import BATCH, builder, step_and_gradients, whole_weights

from torchtitan_mini.job.initial_weights import initial_notes
from torchtitan_mini.utils.errors import UserError

LR = 0.02
RECIPE = {
    "model.name": "qwen3",
    "model.head_dim": 8,
    "model.tie_embeddings": False,
    "model.init_std": 1,
    "model.init_gain": 1,
    "model.zero_init": "residual,head",
    "optimizer.name": "Muon",
    "optimizer.lr": LR,
    "optimizer.weight_decay": 0.05,
    "optimizer.kwargs.adjust_lr_fn": "original",
    "optimizer.param_groups": """[
        {role = "embedding", lr_factor = 10, beta1 = 0.8, weight_decay = 0},
        {role = "head", lr_factor = 0.2, beta1 = 0.7, beta2 = 0.99},
        {role = "matrix", lr_factor = 1.5},
        {role = "norm", lr_factor = 0.5, weight_decay = 0},
    ]""",
    "lr_scheduler.warmup_steps": 0,
    "lr_scheduler.decay_ratio": 0,
}
SPARSE = {"model.moe.num_experts": 4, "model.moe.top_k": 2, "model.moe.aux_loss_coeff": 0}
EP2 = {"parallelism.expert_parallel_degree": 2}
STEPS = 5


class PlainRecipe:
    """This is the recipe in torch's own optimizers. Each part of a fused matrix, and each expert, is one parameter."""

    def __init__(self, spec):
        self.model = plain_model(spec)
        named = dict(self.model.named_parameters())
        self.matrices = []
        for name, rule in spec.model.block_matrices.items():
            weight = named.pop(name)
            for part in rule.matrices(torch.arange(weight.numel()).view(1, *weight.shape)):
                for indices in part.flatten(1, 2):
                    self.matrices.append((weight, indices, weight.detach().take(indices).requires_grad_()))
        self.muon = torch.optim.Muon([each for *_, each in self.matrices], 1.5 * LR, 0.05, adjust_lr_fn="original")
        norms = [named.pop(name) for name in list(named) if "norm" in name]
        groups = [
            {"params": [named.pop("tok_embeddings.weight")], "lr": 10 * LR, "betas": (0.8, 0.95), "weight_decay": 0},
            {"params": [named.pop("output.weight")], "lr": 0.2 * LR, "betas": (0.7, 0.99)},
            {"params": norms, "lr": 0.5 * LR, "weight_decay": 0},
            {"params": list(named.values())},
        ]
        self.adamw = torch.optim.AdamW(groups, LR, (0.9, 0.95), weight_decay=0.05)

    def step(self, inputs, labels):
        """Take a step, and return its gradients from before the clipping."""
        self.model.zero_grad()
        plain_backward(self.model, inputs, labels)
        gradients = {name: weight.grad.clone() for name, weight in self.model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.adamw.step()
        for weight, indices, matrix in self.matrices:
            matrix.grad = weight.grad.take(indices)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # This keeps the iteration in float32.
            self.muon.step()
        for weight, indices, matrix in self.matrices:
            weight.data.put_(indices, matrix.data)
        return gradients

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}


def largest_error(found, expected):
    """Return the largest error of a tensor, as a share of its norm. A tensor of zeros has to be met exactly."""
    assert found.keys() == expected.keys()
    errors = [(found[name] - values).norm() / values.norm().clamp(min=1e-30) for name, values in expected.items()]
    return torch.stack(errors).max().item()


def errors_by_step(layouts):
    """Return for each layout and step the error of the gradients, and that of the weights' change since the start."""
    errors = []
    with builder() as build:
        for layout in layouts:
            spec, step = build(RECIPE | BATCH | layout)
            plain = PlainRecipe(spec)
            first = plain.weights()
            assert largest_error(whole_weights(step), first) == 0
            errors.append([])
            for number in range(1, STEPS + 1):
                batch = global_batch(spec, number)
                _, gradients = step_and_gradients(spec, step, *batch, number)
                gradient_error = largest_error(gradients, plain.step(*batch))
                changes = [
                    {name: values - first[name] for name, values in weights.items()}
                    for weights in (whole_weights(step), plain.weights())
                ]
                errors[-1].append((gradient_error, largest_error(*changes)))
            assert all(gradient.any() for gradient in gradients.values())
    return errors


# On four ranks, FSDP takes those that these degrees leave.
LAYOUTS = [REPLICATE2, TP2, PP2 | CP2, SPARSE | EP2]


@pytest.mark.slow
def test_every_layout_has_the_gradients_and_updates_of_torchs_optimizers():
    for layout, errors in zip(LAYOUTS, on_ranks(4, errors_by_step, LAYOUTS)[0], strict=True):
        assert torch.tensor(errors).max() < 2e-4, (layout, errors)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = saving_run(tmp_path_factory.mktemp("recipe")) | RECIPE | {"metrics.log_freq": 1}
    settings |= {"training.steps": 4, "checkpoint.interval": 1, "lr_scheduler.total_steps": 4}
    run(settings)
    return settings


@pytest.mark.slow
def test_a_resume_while_weights_are_still_zero_changes_no_bit(trained, tmp_path):
    assert curve(trained)[0] == pytest.approx(math.log(257))
    assert not tensors(trained, 1)["layers.0.attention.wo.weight"].any()
    resumed = copy_of(trained, tmp_path, up_to=1)
    log = run(resumed | {"model.init_gain": 2})
    assert "No effect while the weights come from a checkpoint: model.init_gain\n" in log
    assert "checkpoint: optimizer" not in log
    assert_same_tensors(tensors(resumed, 4), tensors(trained, 4))


@pytest.mark.slow
def test_the_export_gives_our_logits_in_transformers(trained, tmp_path):
    command("export", step_folder(trained, 4), tmp_path / "out", "--dtype", "float32", "--tokenizer", "bytes")
    theirs = their_model(tmp_path / "out")
    assert type(theirs).__name__ == "Qwen3ForCausalLM"
    assert all(weight.any() for weight in theirs.parameters())
    assert_same_logits(step_folder(trained, 4), theirs)


@pytest.mark.slow
def test_initial_weights_leave_the_keys_idle_but_for_what_upcycling_draws(trained, tiny_run):
    def start(settings):
        job = check(run_from(step_folder(trained, 4), tiny_run) | settings)
        notes = initial_notes(job.initial, job.spec.config.model, job.spec.model, job.tokenizer)
        return job.spec.model, [note.partition(": ")[2] for note in notes if note.startswith("No effect")]

    others = {"model.init_std": 2, "model.init_gain": 2, "model.zero_init": "head"}
    assert start({})[1] == []
    assert start(others)[1] == ["model.init_std, model.init_gain, model.zero_init"]
    assert start(SPARSE | others)[1] == ["model.init_std, model.zero_init"]
    upcycled, idle = start(SPARSE)
    assert upcycled.rules["layers.0.feed_forward.router.weight"].std == pytest.approx(32**-0.5)
    assert idle == []
    with pytest.raises(UserError, match="tie_embeddings makes the head"):
        check(tiny_run | {"model.zero_init": "head", "model.tie_embeddings": True})
