"""This module says which model a run trains, and derives all that can be known about it without allocating it."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.block import SparseBlock
from torchtitan_mini.model.contract import (
    MUON_ROLES,
    ParameterRule,
    group_roles,
    join_fqn,
    parameter_rules,
    tensor_plan,
    wildcard_layer_index,
)
from torchtitan_mini.model.freezing import HEAD, apply_freeze, frozen_buffers
from torchtitan_mini.model.init import InitScheme
from torchtitan_mini.model.mixers import MIXERS
from torchtitan_mini.model.sums import NamedSums
from torchtitan_mini.model.transformer import OutputHead, Transformer
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.utils.errors import UserError, prefixed, raise_if_any
from torchtitan_mini.utils.imports import describe_constructor_error, import_named

MULTIPLIED = ("matrix", "stack", "router")
# A causal attention kernel skips the masked half of the FLOPs that are conventionally counted for it.
CAUSAL_SHARE = 0.5
# A matmul is counted three times: in the forward pass, and for the gradient of each of its two factors.
PASSES = 3


class Flops(NamedTuple):
    """Flops counts one token's work in the forward and backward passes."""

    nominal: float
    """`nominal` is the conventional count, which MFU is based on."""
    executed: float
    """`executed` leaves out the work that a kernel skips."""


@dataclass(frozen=True)
class ModelDefinition:
    """A ModelDefinition builds a model on the meta device, and answers questions about its tensors and its costs."""

    args: ModelArgs
    class_name: str | None = None
    """`class_name` names a user's own model as `package.module:Class`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    freeze: tuple[str, ...] = ()
    """`freeze` holds the patterns of `training.freeze`."""
    init: InitScheme = field(default_factory=InitScheme)

    @cached_property
    def meta(self) -> Transformer:
        """Return the whole model on the meta device. It is built once, and must not be changed."""
        with torch.device("meta"):
            model = self._own_model(self.class_name) if self.class_name else Transformer(self.args)
        if self.freeze:
            apply_freeze(model, self.freeze)
        return model

    @cached_property
    def frozen(self) -> frozenset[str]:
        """Return the names of the parameters and buffers that keep their values."""
        parameters = {name for name, weight in self.meta.named_parameters() if not weight.requires_grad}
        return frozenset(parameters | frozen_buffers(self.meta, self.freeze))

    @cached_property
    def rules(self) -> dict[str, ParameterRule]:
        """Return the rule of each parameter and buffer, with `model.init_gain` and `model.zero_init` applied."""
        rules = dict(self._declared_rules)
        if self.init.is_set:
            for name, kind in self.projections.items():
                rules[name] = self.init.apply(rules[name], kind, self.shapes[name][-1], self.args.init_std)
        return rules

    @cached_property
    def projections(self) -> dict[str, str]:
        """Return the matrices whose deviation follows `model.init_std`, each as an "input", "residual" or "head"."""
        rules = {name: rule for name, rule in self._declared_rules.items() if rule.role in (*MULTIPLIED, "head")}
        if self.class_name:
            # A user's rule holds just a number. Only a second model shows whether that was computed from init_std.
            doubled = replace(self, args=replace(self.args, init_std=2 * self.args.init_std))._declared_rules
            rules = {name: rule for name, rule in rules.items() if rule.std != doubled[name].std}
        kinds = {}
        for name, rule in rules.items():
            if rule.role == "head":
                kinds[name] = "head"
            else:
                kinds[name] = "residual" if math.isclose(rule.std, self.args.residual_std) else "input"
        return kinds

    @cached_property
    def _declared_rules(self) -> dict[str, ParameterRule]:
        meta = self.meta
        with prefixed("model.name: "):
            rules = parameter_rules(meta, self.args.init_std)
        head = rules.get(HEAD)
        if head and head.role == "embedding":  # A user's rule may count the head as one, which has the same FLOPs.
            rules[HEAD] = replace(head, role="head")
        return rules

    @cached_property
    def tensor_plan(self) -> dict[str, str | int]:
        return tensor_plan(self.meta)

    @cached_property
    def split_dims(self) -> dict[str, int]:
        """Return the parameters that tensor parallelism must split evenly, each with the dimension that is split."""
        linear = {"colwise": 0, "rowwise": 1}
        dims = {f"{name}.weight": linear[str(style)] for name, style in self.tensor_plan.items() if style in linear}
        return dims | {name: style for name, style in self.tensor_plan.items() if isinstance(style, int)}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the meta tensors of everything that a checkpoint stores of the model."""
        return self.meta.state_dict()

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: values.shape for name, values in self.tensors.items()}

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.meta.parameters())

    @cached_property
    def trainable_parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.meta.parameters() if parameter.requires_grad)

    @cached_property
    def non_embedding_parameter_count(self) -> int:
        """Return the number of parameters outside the embedding and the head."""
        ends = nn.ModuleList([self.meta.tok_embeddings, self.meta.output])
        return self.parameter_count - sum(parameter.numel() for parameter in ends.parameters())

    @cached_property
    def active_parameter_count(self) -> int:
        """Return the number of parameters without the experts that a token does not visit."""
        return round(sum(self.rules[name].active * weight.numel() for name, weight in self.meta.named_parameters()))

    @cached_property
    def block_matrices(self) -> dict[str, ParameterRule]:
        """Return the rules of the blocks' matrices, which are what Muon trains."""
        in_blocks = dict(self.meta.layers.named_parameters("layers"))
        return {name: self.rules[name] for name in in_blocks if self.rules[name].role in MUON_ROLES}

    @cached_property
    def roles(self) -> dict[str, str]:
        """Return the role by which `optimizer.param_groups` knows each parameter."""
        return group_roles({name: self.rules[name] for name, _ in self.meta.named_parameters()}, self.block_matrices)

    @property
    def layer_period(self) -> int | None:
        """Return after how many layers their structure repeats, not counting dense layers before the sparse ones.

        That many layers then stand for all in a plan. It is None for a user's model, whose layers may differ unseen,
        and for a partly frozen one.
        """
        if self.class_name or self.freeze:
            return None
        first = self.args.moe.first_dense_layers if self.args.moe else 0
        structures = [layer.structure for layer in self.args.layers[first:]]
        periods = (period for period in range(1, len(structures)) if structures[period:] == structures[:-period])
        return next(periods, len(structures))

    @property
    def has_own_forward(self) -> bool:
        return has_own_forward(self.meta)

    @property
    def has_plain_sparse_blocks(self) -> bool:
        """Return whether all sparse blocks have the built-in forward pass, which expert parallelism takes apart."""
        sparse = (block for block in self.meta.layers.values() if isinstance(block, SparseBlock))
        return all(type(block).forward is SparseBlock.forward and "forward" not in vars(block) for block in sparse)

    def copy(self) -> Transformer:
        """Return a copy on the meta device, which the caller may change."""
        return copy.deepcopy(self.meta)

    def flops_per_token(self, seq_len: int) -> int:
        """Return the FLOPs of the forward and backward passes, with no discount for causality and no recomputation."""
        whole = self._flops("", self.meta, seq_len).nominal
        inner = [self._flops(name, self.meta.get_submodule(name), seq_len).nominal for name in ("layers", "output")]
        blocks = sum(flops.nominal for flops in self._block_flops(seq_len))
        return round(whole - sum(inner) + blocks + self._head_flops(seq_len))

    def stage_costs(self, seq_len: int) -> tuple[list[float], float]:
        """Return the FLOPs that each block executes, and those of the head, for balancing a pipeline's stages."""
        blocks = [flops.executed for flops in self._block_flops(seq_len)]
        return blocks, self._head_flops(seq_len)

    def _block_flops(self, seq_len: int) -> Iterator[Flops]:
        has_backward = not self.freeze or self._trains_before_blocks
        for name, block in self.meta.layers.items():
            window = self.args.layer(int(name)).window or seq_len
            flops = self._flops(f"layers.{name}", block, min(seq_len, window))
            has_backward = has_backward or _trains(block)
            if has_backward:
                frozen = self._frozen_products(f"layers.{name}", block)
                yield Flops(flops.nominal - frozen, flops.executed - frozen)
            else:
                yield Flops(flops.nominal / PASSES, flops.executed / PASSES)

    @property
    def _trains_before_blocks(self) -> bool:
        """Return whether a parameter trains that may lie before the first block, as the embedding does."""
        later = tuple(f"{name}." for name in ("layers", *self.meta.last_stage))
        return any(weight.requires_grad for name, weight in self.meta.named_parameters() if not name.startswith(later))

    def _head_flops(self, seq_len: int) -> float:
        """Return the head's FLOPs, without those of the two gradients that nothing needs."""
        head = self.meta.output
        weight = self.meta.tok_embeddings.weight if head.weight is None else head.weight
        trains_below = any(_trains(module) for module in self.meta.children() if module is not head)
        skipped = [weight.requires_grad, trains_below].count(False)
        return self._flops("output", head, seq_len).nominal * (PASSES - skipped) / PASSES

    def _frozen_products(self, path: str, module: nn.Module) -> float:
        """Return the FLOPs that the gradients of a module's frozen matrices would have taken."""
        rules = {name: self.rules[name] for name, _ in module.named_parameters(path) if name in self.frozen}
        return 2 * sum(
            rule.active * self.shapes[name].numel() for name, rule in rules.items() if rule.role in MULTIPLIED
        )

    def _flops(self, path: str, module: nn.Module, seq_len: int) -> Flops:
        """Count the matmuls with a module's weights, and the FLOPs that it and its children declare on top."""
        multiplied = 0.0
        for name, weight in module.named_parameters():
            rule = self.rules[join_fqn(path, name)]
            if rule.role in MULTIPLIED:
                multiplied += rule.active * weight.numel()
        nominal = executed = 6 * multiplied
        declaring: list[Any] = [inner for inner in module.modules() if hasattr(inner, "flops_per_token")]
        for inner in declaring:
            flops = inner.flops_per_token(seq_len)
            nominal += flops
            executed += flops * getattr(inner, "executed_flops_share", CAUSAL_SHARE)
        return Flops(nominal, executed)

    def _own_model(self, name: str) -> Transformer:
        kind = import_named("model.name", name)
        if not (isinstance(kind, type) and issubclass(kind, Transformer)):
            raise UserError(f"model.name: {name} should be a subclass of torchtitan_mini.Transformer")
        try:
            model = kind(self.args, **copy.deepcopy(self.kwargs))
        except Exception as error:
            raise UserError(
                f"model.name: {name} cannot be built from its ModelArgs and model.kwargs. "
                f"{describe_constructor_error(error)}"
            ) from None
        raise_if_any(f"model.name: {name} {problem}" for problem in _structure_problems(model, self.args.n_layers))
        model.sums = NamedSums(dict(model.layers.items()))  # The user's constructor may have replaced blocks.
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fields, since another process builds the model for itself."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def has_own_forward(model: Transformer) -> bool:
    """Return whether a user's code stands between the last hidden states and the loss or the logits."""
    ends: list[tuple[nn.Module, type[nn.Module]]] = [(model, Transformer), (model.output, OutputHead)]
    return any(
        type(module).forward is not built_in.forward or "forward" in vars(module) or module._forward_hooks
        for module, built_in in ends
    )


def _structure_problems(model: Transformer, n_layers: int) -> Iterator[str]:
    """Yield a message for each part of a user's model that the build would overwrite or the step would ignore."""
    if list(dict(model.layers.named_children())) != [str(index) for index in range(n_layers)]:
        yield "should have model.n_layers blocks, each newly built by build_block"
        return
    if type(getattr(model.output, "loss", None)) is not ChunkedLoss:
        yield "changes output.loss, which the trainer sets. Set objective.name, or return an extra loss from a block"
    if any(model.args.layer(int(i)).is_sparse != isinstance(b, SparseBlock) for i, b in model.layers.items()):
        yield "has blocks of its own where [model.moe] asks for sparse ones. Change the built-in blocks instead"
    for index, block in model.layers.items():
        layer = model.args.layer(int(index))
        is_attention = layer.mixer == model.args.attention_mixer
        if not (is_attention or any(isinstance(module, MIXERS[layer.mixer]) for module in block.modules())):
            yield f"ignores model.layer_types in layer {index}. Build it as Block(args, args.layer(index))"
            break
    blocks = set(model.layers.values())
    for path, module in model.named_modules():
        for name in ("sum_rules", "updated_buffers"):
            if module not in blocks and hasattr(module, name):
                shown = wildcard_layer_index(join_fqn(path, name))
                yield f"has {shown}, but only a block is asked for that. Move it to the block"
