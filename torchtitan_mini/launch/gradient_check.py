"""A model's gradients in each layout of four CPU ranks, beside a plain loop's. This catches a false declaration."""

import math
import os
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_mini.build import build
from torchtitan_mini.config.load import load_config
from torchtitan_mini.config.schema import Config, OptimizerConfig, ParallelismConfig
from torchtitan_mini.job.checks import resolve
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.contract import generic
from torchtitan_mini.model.init import initialize
from torchtitan_mini.parallel.layout import DEGREE_KEYS, Layout
from torchtitan_mini.parallel.mesh import data_rank, sum_over_ranks
from torchtitan_mini.parallel.shards import local, own_shard
from torchtitan_mini.utils.errors import UserError, attempt, refuse

RANKS, LOCAL_BATCH, GLOBAL_BATCH = 4, 2, 16
LAYOUTS = [
    Layout(shard=4),
    Layout(replicate=2, shard=2),
    Layout(shard=2, tensor=2),
    Layout(shard=2, context=2),
    Layout(pipeline=2, shard=2),
    Layout(context=2, tensor=2),
    Layout(pipeline=2, tensor=2),
    Layout(pipeline=2, context=2),
]
SPARSE_LAYOUTS = [Layout(shard=4, expert=2), Layout(context=2, tensor=2, expert=2)]
MOST_PARAMETERS, MOST_POSITIONS = 50_000_000, 256
# Of a gradient's norm. Rounding in float32 comes to about a hundredth of this.
TOLERANCE = 1e-4
# A weight that starts at 0 would hide the gradients of all that lies before it.
NOISE = 0.05


def check_gradients(argv: list[str]) -> bool:
    """Prints a line for each layout. True if none gave a wrong gradient, whatever was refused."""
    config, problems = load_config(argv)
    refuse(problems)
    config = _for_comparing(config)
    plain = resolve(config, 1)
    if plain.model.parameter_count > MOST_PARAMETERS:
        raise UserError(
            f"The model has {plain.model.parameter_count:,} parameters, and a check takes at most {MOST_PARAMETERS:,}. "
            "Shrink it with flags such as --model.flavor debugmodel, --model.dim and --model.n_layers"
        )
    print(
        f"{config.model.name} in float32, on {GLOBAL_BATCH} random sequences of {config.training.seq_len}", flush=True
    )
    specs = []
    for layout in LAYOUTS + SPARSE_LAYOUTS * bool(plain.args.moe):
        degrees = {DEGREE_KEYS[name]: degree for name, degree in asdict(layout).items()}
        if spec := attempt(
            refusals := list[str](), resolve, config.edited(parallelism=degrees), RANKS, None, plain.model
        ):
            specs.append(spec)
        else:
            print(f"{layout.description}: refused", *refusals, sep="\n  ", flush=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # For the ranks.
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (folder, plain, specs), RANKS)
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise UserError(f"The model fails in that layout.{error}") from None
        return not Path(folder, "wrong").exists()


def _for_comparing(config: Config) -> Config:
    """Activation checkpointing and compilation stay, and all that rounds or has no part in a gradient goes."""
    training = {"local_batch_size": LOCAL_BATCH, "global_batch_size": GLOBAL_BATCH, "enable_cpu_offload": False}
    precision = {"mixed_precision_param": "float32", "mixed_precision_reduce": "float32"}
    per_op = {"mode": "selective", "selective_ac_option": "op"}
    return config.model_copy(update={"optimizer": OptimizerConfig(), "parallelism": ParallelismConfig()}).edited(
        training=training | precision | {"seq_len": min(config.training.seq_len, MOST_POSITIONS)},
        model={"converters": [], "eos_id": 0},
        activation_checkpoint=per_op if config.activation_checkpoint.mode == "auto" else {},
    )


def _rank(rank: int, folder: str, plain: RunSpec, specs: list[RunSpec]) -> None:
    torch.set_num_threads(1)
    size = GLOBAL_BATCH, plain.config.training.seq_len + 1
    tokens = torch.randint(plain.args.vocab_size, size, generator=torch.Generator().manual_seed(0))
    expected = _plain_loop(plain, tokens)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), RANKS, rank)
    for spec in specs:
        if rank == 0:
            print(f"{spec.layout.description}: ", end="", flush=True)
        all_errors: list[Any] = [None] * RANKS
        dist.all_gather_object(all_errors, _errors(replace(spec, model=plain.model), tokens, expected))
        errors = sorted((item for own in all_errors for item in own.items()), key=lambda item: -item[1])
        wrong = dict.fromkeys(generic(name) for name, error in errors if error > TOLERANCE)
        if rank == 0 and wrong:
            Path(folder, "wrong").touch()
            print(f"WRONG, by up to {errors[0][1]:.1e}, in {', '.join(wrong)}", flush=True)
        elif rank == 0:
            print(f"right, to within {errors[0][1]:.1e}", flush=True)
    dist.destroy_process_group()


def _draw_weights(module: nn.Module, spec: RunSpec) -> None:
    rules = dict(spec.model.rules)
    for name, _ in module.named_parameters():
        rules[name] = replace(rules[name], std=max(rules[name].std, NOISE))
    initialize(module, rules, seed=0, shard_of=own_shard)


def _plain_loop(spec: RunSpec, tokens: Tensor) -> dict[str, Tensor]:
    """The gradients and the named sums, from one process, whole logits and torch's own loss."""
    model = spec.model.copy().to_empty(device="cpu")
    model.document_end = spec.document_end
    _draw_weights(model, spec)
    sums: dict[tuple[str, str], Tensor] = {}

    def keep_sums(layer: str) -> Any:
        return lambda _, inputs, output: sums.update({(layer, name): value for name, value in output[1].items()})

    for layer in {layer for layer, _ in model.sums.rules}:
        model.layers[layer].register_forward_hook(keep_sums(layer))
    labels, totals = tokens[:, 1:].numel(), dict[str, Any]()
    # One sequence at a time, so that a model that mixes sequences differs in every layout.
    for row in tokens.split(1):
        logits = model(row[:, :-1])[0]
        loss = F.cross_entropy(logits, row[0, 1:], reduction="sum")
        loss = loss + spec.config.training.z_loss * logits.logsumexp(-1).square().sum()
        blocks_with = Counter(name for _, name in sums)
        for (layer, name), value in sums.items():
            loss = loss + model.sums.rules[layer, name].weight * value.sum() / blocks_with[name]
            totals[f"layers.{layer}'s {name}"] = totals.get(f"layers.{layer}'s {name}", 0) + value.detach() / labels
        (loss / labels).backward()
    return {name: _gradient(parameter) for name, parameter in model.named_parameters()} | totals


def _errors(spec: RunSpec, tokens: Tensor, expected: dict[str, Tensor]) -> dict[str, float]:
    """Of this rank's shards, as shares of the whole gradient's norm."""
    step = build(spec, torch.device("cpu"))
    model = step.model
    _draw_weights(model.module, spec)
    rows = tokens.chunk(spec.layout.data_parallel)[data_rank(model.mesh)].split(LOCAL_BATCH)
    step.compute_gradients([(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in rows])
    differences = {
        name: local(_gradient(parameter)) - expected[name][own_shard(parameter)[1]]
        for name, parameter in model.module.named_parameters()
    }
    for (layer, name), mean in model.sums.end(sum_over_ranks).items():
        differences[f"layers.{layer}'s {name}"] = mean - expected[f"layers.{layer}'s {name}"]
    # A gradient that is 0 but for rounding, as that of a key's bias is, has no size of its own to go by.
    least = 1e-3 * max(float(expected[name].norm()) for name, _ in spec.model.meta.named_parameters())
    errors = {
        name: float(error.norm()) / max(float(expected[name].norm()), least) for name, error in differences.items()
    }
    return {name: error if math.isfinite(error) else math.inf for name, error in errors.items()}


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
