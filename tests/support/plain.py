"""This module has the reference for the trainer: one process, full logits, torch's own loss, and no wrapper."""

import torch
import torch.nn.functional as F

from support.ranks import flags
from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.plan import Resources
from torchtitan_mini.job.prepare import prepare_weights
from torchtitan_mini.job.resolve import resolve_run
from torchtitan_mini.model.init import initialize
from torchtitan_mini.utils.errors import raise_if_any

# The vocabulary is odd, so that its shards are uneven.
TINY = {
    "model.dim": 32,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_hidden_dim": 48,
    "model.vocab_size": 257,
    "training.seq_len": 16,
    "training.local_batch_size": 2,
    "training.mixed_precision_param": "float32",
}
TP2 = {"parallelism.tensor_parallel_degree": 2}
REPLICATE2 = {"parallelism.data_parallel_replicate_degree": 2}
CP2 = {"parallelism.context_parallel_degree": 2}
PP2 = {"parallelism.pipeline_parallel_degree": 2}
EP2 = {"parallelism.expert_parallel_degree": 2}
FULL = {"activation_checkpoint.mode": "full"}
EVERY_SECOND = {"activation_checkpoint.mode": "selective"}
PER_OP = EVERY_SECOND | {"activation_checkpoint.selective_ac_option": "op"}
MASKED = {"model.document_masking": True, "model.vocab_size": 9, "model.eos_id": 4}
LAYOUTS = {
    "one": (1, {}),
    "fsdp": (2, {}),
    "replicate": (2, REPLICATE2),
    "tp": (2, TP2),
    "fsdp_tp": (4, TP2),
    "hsdp": (4, REPLICATE2),
    "replicate_tp": (4, REPLICATE2 | TP2),
}


def spec_for(settings, world_size=1, base=TINY):
    config, problems = config_from_flags(flags(base | settings))
    raise_if_any(problems)
    return resolve_spec(config, world_size)


def plan_for(settings, ranks=1):
    """Return the resolver's plan for this machine. Nothing is written, and no process starts."""
    config, problems = config_from_flags(flags(settings))
    return resolve_run(config, Resources(ranks, ranks), problems)


def preflight(argv, world_size, ranks_on_node):
    """Return the first phase of a command line, as a rank resolves it."""
    config, problems = config_from_flags(argv)
    return prepare_weights(resolve_run(config, Resources(world_size, ranks_on_node), problems)).current


def plain_model(spec):
    model = spec.model.copy().to_empty(device="cpu")
    model.document_end = spec.document_end
    initialize(model, spec.model.rules, spec.config.training.seed)
    return model


def global_batch(spec, step=1):
    """Return a step's inputs and labels. Only the even ids occur, so half of the embedding gets no gradient."""
    size = spec.global_batch_size, spec.config.training.seq_len + 1
    tokens = 2 * torch.randint((spec.args.vocab_size + 1) // 2, size, generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


def plain_backward(model, inputs, labels):
    loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
    loss.backward()
    return loss.item()


def assert_all_close(actual, expected, case="", rtol=1e-4, atol=1e-6):
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            actual[name], expected[name], rtol=rtol, atol=atol, msg=lambda text, name=name: f"{case} {name}: {text}"
        )
