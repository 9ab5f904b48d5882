"""This module puts a run together. Each stage takes the result of the one before, so their order is fixed."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.contract import ParameterRule, declared, group_roles, plain_matrices, plain_rules
from torchtitan_mini.model.init import initialize
from torchtitan_mini.model.mixers import Mixer
from torchtitan_mini.model.sums import NamedSums
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.objectives.base import Objective
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.objectives.load import load_objective, logged_terms, move_to
from torchtitan_mini.objectives.teacher import Teacher, head_inputs
from torchtitan_mini.objectives.terms import own_weights
from torchtitan_mini.objectives.vocabulary import SplitVocabulary, Vocabulary
from torchtitan_mini.optim.optimizers import Optimizers, build_optimizers
from torchtitan_mini.optim.schedule import Rewarm, build_schedule
from torchtitan_mini.parallel.activation_checkpoint import with_policy
from torchtitan_mini.parallel.async_tensor import enable_async_tensor_parallel
from torchtitan_mini.parallel.context import apply_context_parallel
from torchtitan_mini.parallel.expert import apply_expert_parallel, sparse_blocks
from torchtitan_mini.parallel.float8 import apply_float8, precomputed_scales
from torchtitan_mini.parallel.fsdp import ShardedModel, apply_fsdp
from torchtitan_mini.parallel.layout import vocabulary_share
from torchtitan_mini.parallel.mesh import build_expert_mesh, build_mesh, degree
from torchtitan_mini.parallel.pipeline import Pipeline, keep_own_stages
from torchtitan_mini.parallel.shards import local, own_shard
from torchtitan_mini.parallel.tensor import apply_tensor_parallel
from torchtitan_mini.parallel.tied import TiedEnds, give_head_a_copy
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.step import Guard, TrainStep, build_step
from torchtitan_mini.utils.compile import compiler_for
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.internals.compiling import allow_more_graphs

# An objective's own terms keep several tensors of a chunk's size, so its chunks are this many times smaller.
TERM_CHUNK_DIVISOR = 4


def build(spec: RunSpec, device: torch.device, will_load: bool = False) -> TrainStep:
    """Build the step of a run that starts at its first step."""
    return build_train_step(spec, build_trainable(spec, device, will_load))


def build_trainable(spec: RunSpec, device: torch.device, will_load: bool = False) -> Optimizers:
    """Build the mesh, the model and the optimizers: all that a checkpoint is loaded into.

    `will_load` says that stored weights will replace the model's whole state dict, which is then not initialized.
    """
    spec = spec.compiled_for(devices.capability(device))
    mesh = build_mesh(replace(spec.layout, expert=1), device)  # The experts get a mesh of their own, in build_model.
    # A user's optimizer may keep values derived from the weights that it is built on.
    is_own_optimizer = ":" in spec.config.optimizer.name
    model = build_model(spec, mesh, will_load and not is_own_optimizer)
    return build_optimizers(model, spec.config.optimizer, global_batch_size=spec.global_batch_size)


def build_train_step(
    spec: RunSpec,
    optimizers: Optimizers,
    *,
    schedule_start: int = 0,
    rewarm: Rewarm | None = None,
    guard: Guard | None = None,
) -> TrainStep:
    """Build the schedule and the step, which count their steps from the one after `schedule_start`."""
    model = optimizers.model
    config = spec.compiled_for(devices.capability(model.device)).config
    schedule = build_schedule(optimizers, config.lr_scheduler, config.training.steps, tokens_per_step=spec.clock)
    schedule = schedule.starting_after(schedule_start, rewarm)
    return build_step(model, schedule, config.compile, max_norm=config.training.max_norm, guard=guard)


def build_model(spec: RunSpec, mesh: DeviceMesh, will_load: bool = False) -> ShardedModel:
    """Split a copy of the model on the meta device, and only then allocate and initialize this rank's shards."""
    config = spec.config
    stages = spec.stages
    device = devices.local_device()
    dtype = devices.compute_dtype(config.training.mixed_precision_param, device)
    expert_mesh = build_expert_mesh(spec.layout, device) if spec.layout.expert > 1 else None
    objective = move_to(load_objective(config.objective), device)

    model = spec.model.copy()
    model.sums = NamedSums(dict(model.layers.items()), logged_terms(objective, config.training.z_loss))
    # Both models need the same object. DTensor's cache would hand one model the other's equal mesh, and Inductor
    # cannot compile a graph that returns a mesh that is none of its inputs.
    tensor_mesh = mesh["tensor"]
    teacher = _build_teacher(spec.teacher_spec, mesh, tensor_mesh, expert_mesh, dtype) if spec.teacher else None
    loss = _loss(spec, mesh, objective, model.sums, teacher)
    model.output.loss = loss
    if stages and spec.args.tie_embeddings:
        give_head_a_copy(model)
    _choose_kernels(model, spec, dtype)
    _parallelize(model, spec, mesh, tensor_mesh, expert_mesh)
    own_stages = keep_own_stages(model, stages, mesh, loss) if stages else []
    roots: dict[nn.Module, Transformer] = {stage: stage.part for stage in own_stages} or {model: model}
    for root, part in roots.items():
        _shard(root, part, spec, mesh, expert_mesh, dtype=dtype, stay_gathered=_stay_gathered(root, part, spec))
        _allocate(root, device, config.training.enable_cpu_offload)
    tied = TiedEnds(model, stages, mesh) if stages and spec.args.tie_embeddings else None
    undrawn = {name: ParameterRule() for name in model.state_dict()} if will_load else {}
    initialize(model, {**spec.model.rules, **undrawn}, config.training.seed, own_shard)

    pipeline = None
    if stages:
        input_ids, hidden_states = _micro_batch_forms(spec, device, dtype)
        pipeline = Pipeline(own_stages, stages, mesh, tied=tied, input_ids=input_ids, hidden_states=hidden_states)
    precomputes_scales = config.float8 and config.float8.precompute_float8_dynamic_scale_for_fsdp
    return ShardedModel(
        module=model,
        mesh=mesh,
        device=device,
        compute_dtype=dtype,
        matrices=spec.model.block_matrices,
        roles=spec.model.roles,
        blocks=dict(model.layers.items()),
        sums=model.sums,
        pipeline=pipeline,
        step_context=precomputed_scales if precomputes_scales else nullcontext,
        expert_mesh=expert_mesh,
        loss=loss,
        teacher=teacher,
        frozen=spec.model.frozen,
    )


def shard_module(
    module: nn.Module, mesh: DeviceMesh, blocks: Iterable[nn.Module] = (), compute_dtype: torch.dtype = torch.float32
) -> ShardedModel:
    """Apply FSDP to a module of your own, which is initialised and in float32. All ranks take rank 0's values.

    Each of `blocks` is gathered on its own. Under a `tensor` degree above 1, first make every parameter a DTensor on
    `mesh["tensor"]`, with torch's `parallelize_module`.
    """
    device = devices.local_device()
    blocks = list(blocks)
    if degree(mesh, "pipeline") > 1 or degree(mesh, "context") > 1:
        raise UserError("shard_module: pipeline and context parallelism are for the trainer's own model only")
    for name, parameter in module.named_parameters():
        if parameter.is_meta or parameter.dtype != torch.float32:
            raise UserError(f"shard_module: {name} should be initialised and in float32")
        if isinstance(parameter, DTensor) != (mesh["tensor"].size() > 1):
            raise UserError(f"shard_module: {name} should be a DTensor if, and only if, the tensor degree is above 1")
    for values in module.to(device).state_dict().values():
        groups = [mesh.get_group("shard"), mesh.get_group("replicate")] if isinstance(values, DTensor) else [None]
        for group in groups:
            dist.broadcast(local(values), group=group, group_src=0)
    # FSDP gives the modules new classes, which declare nothing.
    matrices = plain_matrices(module, blocks)
    roles = group_roles(plain_rules(module), matrices)
    apply_fsdp(module, blocks, mesh, compute_dtype, stay_gathered=[module], cast_inputs=True)
    return ShardedModel(module, mesh, device, compute_dtype, matrices, roles)


def _build_teacher(
    spec: RunSpec, mesh: DeviceMesh, tensor_mesh: DeviceMesh, expert_mesh: DeviceMesh | None, dtype: torch.dtype
) -> Transformer:
    """Shard a frozen teacher like the trained model. The teacher stores its weights in the compute dtype."""
    model = spec.model.copy().requires_grad_(False).eval()
    vars(model.output)["loss"] = head_inputs
    if spec.layout.expert == 1:
        expert_mesh = None
    _choose_kernels(model, spec, dtype)
    _parallelize(model, spec, mesh, tensor_mesh, expert_mesh)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(weight.to(dtype), requires_grad=False))
    # With one shard, FSDP would only copy the weights, since there is nothing to cast, gather or reduce.
    if spec.layout.shard * spec.layout.context > 1:
        # The loss reads the head's weight after the teacher's forward pass has ended.
        _shard(model, model, spec, mesh, expert_mesh, dtype=dtype, stay_gathered={model, model.output})
    _allocate(model, devices.local_device(), offload=False)
    for weight in model.parameters():
        local(weight).fill_(math.nan)
    return model


def _loss(
    spec: RunSpec, mesh: DeviceMesh, objective: Objective, sums: NamedSums, teacher: nn.Module | None
) -> ChunkedLoss:
    """Build the head's loss for this rank's part of the vocabulary and of each sequence."""
    training = spec.config.training
    share = vocabulary_share(spec.args.vocab_size, spec.layout.tensor)
    chunk_tokens = devices.logits_per_chunk(devices.local_device()) // share
    if own_weights(objective):
        chunk_tokens //= TERM_CHUNK_DIVISOR
    vocabulary = Vocabulary()
    if spec.layout.tensor > 1:
        vocabulary = SplitVocabulary(spec.args.vocab_size, share, mesh.get_group("tensor"))
    return ChunkedLoss(
        training.loss_chunk_tokens or max(chunk_tokens, 1),
        objective,
        z_loss=training.z_loss,
        vocabulary=vocabulary,
        sequence_part=(mesh.get_local_rank("context"), spec.layout.context),
        teacher=Teacher(teacher) if teacher else None,
        add_sum=sums.add_term,
        compiler=compiler_for(spec.config.compile.backend_for("loss"), spec.may_run_eagerly),
    )


def _choose_kernels(model: Transformer, spec: RunSpec, dtype: torch.dtype) -> None:
    head_parts = spec.layout.tensor * spec.layout.context
    for module in model.modules():
        if isinstance(module, Mixer):
            module.prepare(spec.config.model, devices.local_device(), dtype, head_parts=head_parts)


def _parallelize(
    model: Transformer, spec: RunSpec, mesh: DeviceMesh, tensor_mesh: DeviceMesh, expert_mesh: DeviceMesh | None
) -> None:
    """Apply every transformation that precedes pipeline stages and FSDP, in the one order that works."""
    model.document_end = spec.document_end
    if spec.layout.context > 1:
        apply_context_parallel(model, mesh["context"])
    if spec.config.float8:
        apply_float8(model, spec.model, spec.config.float8)
    if spec.config.parallelism.enable_async_tensor_parallel:
        enable_async_tensor_parallel(tensor_mesh)
    if spec.layout.tensor > 1:
        apply_tensor_parallel(model, spec.model.tensor_plan, tensor_mesh)
    _checkpoint_and_compile(model, spec, expert_mesh)


def _checkpoint_and_compile(model: Transformer, spec: RunSpec, expert_mesh: DeviceMesh | None) -> None:
    """Wrap each block's forward in its activation checkpointing and compilation, and split its experts."""
    has_collectives = spec.layout.tensor > 1 or spec.layout.context > 1
    compiler = compiler_for(spec.config.compile.backend_for("model"), spec.may_run_eagerly, has_collectives)
    if compiler:
        # Blocks that are alike share a graph. Blocks that differ each need one to train, to validate, and for tasks.
        allow_more_graphs(3 * len(model.layers) + (spec.teacher.args.n_layers if spec.teacher else 0))
    sparse = sparse_blocks(model)
    for block, policy in zip(model.layers.values(), spec.checkpointing, strict=True):
        if expert_mesh and block in sparse:
            apply_expert_parallel(block, expert_mesh, policy, compiler)
        else:
            block.forward = with_policy(block.forward, policy, compiler)


def _stay_gathered(root: nn.Module, model: Transformer, spec: RunSpec) -> set[nn.Module]:
    """Return the modules that keep their gathered weights from the forward pass for the backward pass."""
    layout = spec.layout
    policy = spec.config.parallelism.fsdp_reshard_after_forward
    if policy == "always":
        return set()
    # A pipeline would gather again for each of its micro-batches.
    if policy == "never" or layout.pipeline > 1:
        return set(root.modules())
    # With one shard there is nothing to gather, and freeing the weights would only mean a second cast.
    if layout.shard * layout.context == 1 and not spec.config.training.enable_cpu_offload:
        return {root, *model.layers.values()}
    return {root}


def _shard(
    root: nn.Module,
    model: Transformer,
    spec: RunSpec,
    mesh: DeviceMesh,
    expert_mesh: DeviceMesh | None,
    *,
    dtype: torch.dtype,
    stay_gathered: set[nn.Module],
) -> None:
    """Apply FSDP to `root`, which is the whole `model`, or a pipeline stage that runs `model` as its part."""
    config = spec.config
    layout = spec.layout
    # In one stage, a tied embedding is used at both ends, so it belongs to the root's group.
    # So do both ends under a user's forward, which may read their weights anywhere, in the backward pass too.
    is_shared = (spec.args.tie_embeddings or spec.model.has_own_forward) and layout.pipeline == 1
    ends = [] if is_shared else [end for end in (model.tok_embeddings, model.output) if end]
    blocks = list(model.layers.values())
    offload = config.training.enable_cpu_offload
    shard = partial(
        apply_fsdp,
        compute_dtype=dtype,
        reduce_dtype=getattr(torch, config.training.mixed_precision_reduce),
        stay_gathered=stay_gathered,
        forward_only=[end for end in ends if declared(end, "reads_weights_in_backward") is False],
        cpu_offload=offload,
        # Older FSDP calls the update while a pinned gradient is still on its way from the GPU.
        pin_memory=not config.optimizer.early_step_in_backward,
    )
    experts = [block.feed_forward.experts for block in sparse_blocks(model)]
    if expert_mesh:
        for unit in experts:
            shard(unit, [], expert_mesh, stacks=list(unit.parameters()))
    stacks = [] if expert_mesh else [stack for unit in experts for stack in unit.parameters()]
    shard(root, [*ends, *blocks], mesh, stacks=stacks)


def _allocate(module: nn.Module, device: torch.device, offload: bool) -> None:
    """Give storage to this rank's shards and buffers."""
    module.to_empty(device="cpu" if offload else device)
    # FSDP brings only parameters back from the host.
    for buffer in module.buffers():
        buffer.data = buffer.to(device)


def _micro_batch_forms(spec: RunSpec, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return examples of the ids that enter a pipeline, and of a rank's hidden states between two stages."""
    rows = spec.config.parallelism.pipeline_parallel_microbatch_size
    seq_len = spec.config.training.seq_len
    own_positions = seq_len // (spec.layout.context * spec.layout.tensor)
    hidden_states = torch.empty(rows, own_positions, spec.args.dim, dtype=dtype, device=device)
    return torch.empty(rows, seq_len, dtype=torch.int64, device=device), hidden_states
