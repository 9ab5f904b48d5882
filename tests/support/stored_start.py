"""A step from stored weights, compared with the gradients that transformers computes."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from support.ecosystem import tensors_in
from support.families import NO_BALANCING, by_their_names
from support.plain import TINY, assert_all_close
from support.ranks import flags
from support.sharded import own_micro_batches, whole
from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.convert.hf_config import export_family
from torchtitan_mini.convert.warm_start import WarmStart
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.initial_weights import open_initial_weights, with_args_of
from torchtitan_mini.parallel.shards import own_shard

RUN = {key: value for key, value in TINY.items() if key.startswith("training")} | {"training.global_batch_size": 8}
TRACED = {"compile.enable": True, "compile.backend": "aot_eager", "compile.components": '["model"]'}
UNBALANCED = NO_BALANCING | {"model.moe.num_experts": 4}


def tokens_of(vocab_size):
    return torch.randint(vocab_size, (8, 17), generator=torch.Generator().manual_seed(0))


def save_with_gradients(model, folder):
    """Save a model of transformers in `weights`, and its gradients in the same way in `gradients`."""
    model.save_pretrained(folder / "weights")
    tokens = tokens_of(model.config.vocab_size)
    F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "gradients")


def start_from(build, initial, settings):
    """Return the spec, the step with its weights loaded, and the family that has transformers' names."""
    config, problems = config_from_flags(flags(RUN | {"checkpoint.initial_load_path": initial} | settings))
    weights = open_initial_weights(config, str(initial), problems)
    assert not problems
    spec, step = build(resolve_spec(with_args_of(weights, config), dist.get_world_size()))
    start = WarmStart(weights, spec.model)
    for name, values in step.model.module.state_dict().items():
        start.fill(name, *own_shard(values))
    return spec, step, export_family(spec.args, weights.family)


def take_step(spec, step, number=1):
    """Return the step's result, and the whole gradients that existed before clipping."""
    gradients = {}
    tokens = tokens_of(spec.args.vocab_size)
    micro_batches = own_micro_batches(spec, step, tokens[:, :-1].clone(), tokens[:, 1:].clone())
    result = step(number, micro_batches, [lambda: gradients.update(whole(step, lambda weight: weight.grad))])
    return result, gradients


def assert_theirs(tensors, spec, family, folder, case, **tolerance):
    """Compare some of our tensors with those that transformers has saved."""
    ours = by_their_names(tensors, spec.model, family)
    theirs = tensors_in(folder)
    assert_all_close(ours, {name: theirs[name] for name in ours}, case, **tolerance)
