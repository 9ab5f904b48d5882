"""This module reads what modules declare about themselves, so that the rest of the trainer has to guess nothing.

A module declares through plain attributes, which docs/reference/models.md describes: `parameter_rules`,
`tensor_parallel`, `context_parallel`, `sum_rules`, `flops_per_token` and `updated_buffers`.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from torch import Tensor, nn

from torchtitan_mini.model.args import INIT_STD
from torchtitan_mini.utils.errors import UserError, raise_if_any

Role = Literal["embedding", "head", "matrix", "stack", "router", "norm", "bias", "other"]


@dataclass(frozen=True)
class ParameterRule:
    """A ParameterRule gives a tensor's role and initial values, which are normal around `mean` or `values()`."""

    role: Role | None = None
    """The default is the role in the layer's own rule, or else other."""
    mean: float = 0.0
    std: float = 0.0
    values: Callable[[], Tensor] | None = None
    active: float = 1.0
    """One token is multiplied by this share of the parameter. It is below 1 for a stack of experts."""
    parts: dict[str, int] = field(default_factory=dict)
    """`parts` maps each part of a fused projection to its rows in a group. The layer sets it, whoever wrote the rule.

    In a stack, the second dimension counts the parts.
    """

    def __post_init__(self) -> None:
        if self.role not in (None, *get_args(Role)):
            raise UserError(f"A ParameterRule's role is one of {', '.join(get_args(Role))}, not {self.role!r}")

    def split(self, weight: Tensor) -> dict[str, Tensor]:
        """Return views of a fused weight's logical matrices, each (groups, rows in a group, columns)."""
        rows = list(self.parts.values())
        return dict(zip(self.parts, weight.unflatten(0, (-1, sum(rows))).split(rows, dim=1), strict=True))

    def matrices(self, weights: Tensor) -> list[Tensor]:
        """Return views of the matrices in a batch of weights, each (matrices, groups, rows in a group, columns)."""
        if self.role == "stack" or not self.parts:
            return [weights.flatten(0, -3)[:, None]]
        return [part.unflatten(0, (len(weights), -1)) for part in self.split(weights.flatten(0, 1)).values()]


# These three rules take their deviation from `model.init_std`.
MATRIX = ParameterRule("matrix", std=INIT_STD)
EMBEDDING = ParameterRule("embedding", std=INIT_STD)
HEAD = ParameterRule("head", std=INIT_STD)
BIAS = ParameterRule("bias")
_BIAS = {"bias": BIAS}
_NORM = {"weight": ParameterRule("norm", mean=1)}
_ELEMENTWISE = {"tensor_parallel": {}, "context_parallel": "per_position"}
_PLAIN = (nn.Identity, nn.SiLU, nn.GELU, nn.ReLU, nn.Sigmoid, nn.Tanh, nn.Softplus)
# These declarations stand in for those of torch's own layers. Their parents say how their parameters are split.
TORCH_LAYERS: dict[type, dict[str, Any]] = {
    **dict.fromkeys([*_PLAIN, nn.Sequential, nn.ModuleList, nn.ModuleDict], _ELEMENTWISE),
    nn.Linear: _ELEMENTWISE | {"parameter_rules": {"weight": MATRIX} | _BIAS},
    nn.RMSNorm: _ELEMENTWISE | {"parameter_rules": _NORM},
    nn.LayerNorm: _ELEMENTWISE | {"parameter_rules": _NORM | _BIAS},
    nn.Embedding: _ELEMENTWISE | {"parameter_rules": {"weight": EMBEDDING}, "reads_weights_in_backward": False},
}
# These methods take no part in a forward pass.
NOT_COMPUTING = ("__init__", "__repr__", "extra_repr", "flops_per_token", "updated_buffers")
MUON_ROLES = ("matrix", "stack")
DIMENSIONS = {"embedding": [2], "head": [2], "matrix": [2], "router": [2], "stack": [3, 4]}


def declared(module: nn.Module, name: str) -> Any:
    """Return a module's declaration of that name, or None.

    A class that defines methods of its own inherits no declaration, since it may compute something different.
    """
    if name in vars(module):
        return vars(module)[name]
    for kind in type(module).__mro__:
        attributes = TORCH_LAYERS.get(kind, vars(kind))
        if name in attributes:
            return attributes[name]
        if any(inspect.isfunction(value) and key not in NOT_COMPUTING for key, value in vars(kind).items()):
            break
    return None


def _written_rules(model: nn.Module) -> dict[str, list[Any]]:
    """Collect each tensor's rules by priority: a parent's before its child's, and a class's before its bases'."""
    rules: dict[str, list[Any]] = {}
    for path, module in model.named_modules():
        for table in [vars(module), *map(vars, type(module).__mro__)]:
            for name, rule in table.get("parameter_rules", {}).items():
                rules.setdefault(join_fqn(path, name), []).append(rule)
    return rules


def _merged(rules: list[ParameterRule]) -> ParameterRule:
    """Return the first rule, with the first role that any rule sets. Changing initial values thus keeps the role."""
    return replace(rules[0], role=next((rule.role for rule in rules if rule.role), "other"))


def parameter_rules(model: nn.Module, init_std: float = INIT_STD) -> dict[str, ParameterRule]:
    """Return the rule of each parameter and buffer, in the model's order. Refuse a tensor without a valid rule."""
    written = _written_rules(model)
    rules = {}
    problems = []
    for name, values in [*model.named_parameters(), *model.named_buffers()]:
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        candidates = written.pop(name, [])
        layers_rule = (declared(owner, "parameter_rules") or {}).get(leaf)
        if layers_rule:
            candidates.append(layers_rule)
        shown = wildcard_layer_index(name)
        where = f"parameter_rules of {_own_code(model, name)}"
        if not (candidates and all(isinstance(rule, ParameterRule) for rule in candidates)):
            problems.append(f"{shown} has no rule for its initial values. Add a ParameterRule to {where}")
            continue
        rule = _merged(candidates)
        if values._version > 1:  # A layer's own constructor writes once.
            problems.append(f"{shown} is set by a constructor, to no effect. Make that a rule in {where}")
        elif values.ndim not in DIMENSIONS.get(str(rule.role), [values.ndim]):
            problems.append(f"{shown} has {values.ndim} dimensions, so it is no {rule.role}")
        else:
            std = init_std if any(candidates[0] is each for each in (MATRIX, EMBEDDING, HEAD)) else rule.std
            rules[name] = replace(rule, std=std, parts=getattr(owner, "rows_in_group", {}))
    for name in written:
        # A parameter that is None, such as a tied head's weight, is absent on purpose.
        target: object = model
        for word in name.split("."):
            target = getattr(target, word, False)
        if target is not None:
            shown = wildcard_layer_index(name)
            problems.append(f"parameter_rules names {shown}, which is not a parameter or buffer of its own")
    raise_if_any([*_storage_problems(model), *problems])
    return rules


def plain_matrices(module: nn.Module, blocks: Iterable[nn.Module]) -> dict[str, ParameterRule]:
    """Find the matrices of a module given to `shard_module`. Without a rule, a block's 2-D parameters count as such."""
    written = _written_rules(module)
    inside = {parameter for block in blocks for parameter in block.parameters()}
    rules = {
        name: _merged([*written.get(name, []), ParameterRule("matrix" if parameter.ndim == 2 else "other")])
        for name, parameter in module.named_parameters()
        if parameter in inside
    }
    return {name: rule for name, rule in rules.items() if rule.role in MUON_ROLES}


def plain_rules(module: nn.Module) -> dict[str, ParameterRule]:
    """Return the rule of each parameter of a module given to `shard_module`, which need not have written any."""
    written = _written_rules(module)
    rules = {}
    for name, _ in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        layers_rules = declared(module.get_submodule(path), "parameter_rules") or {}
        rules[name] = _merged([*written.get(name, []), layers_rules.get(leaf, ParameterRule())])
    return rules


def group_roles(rules: Mapping[str, ParameterRule], block_matrices: Collection[str]) -> dict[str, str]:
    """Return the role by which `optimizer.param_groups` knows each parameter.

    There, `matrix` means just what Muon would train, since that optimizer needs another learning rate than Adam.
    """
    roles = {name: "other" if rule.role in MUON_ROLES else str(rule.role) for name, rule in rules.items()}
    return roles | dict.fromkeys(block_matrices, "matrix")


def _storage_problems(model: nn.Module) -> Iterator[str]:
    """Yield a message for each tensor that sharding or a checkpoint would silently lose."""
    unique = dict(model.named_parameters())
    saved = model.state_dict()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shown = wildcard_layer_index(name)
        if name not in unique:
            yield f"{shown} is also another parameter, and sharding would untie the two. Give it its own"
        elif not parameter.ndim:
            yield f"{shown} has no dimension to shard. Give it the shape (1,)"
    for name, _ in model.named_buffers():
        if name not in saved:
            yield f"{wildcard_layer_index(name)} would not be saved. Register it without persistent=False"
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                shown = wildcard_layer_index(join_fqn(path, name))
                yield f"{shown} is a plain tensor, which gets no values. Register it as a buffer"


def tensor_plan(model: nn.Module) -> dict[str, str | int]:
    """Return the tensor-parallel style of each declared layer or parameter. Refuse a parameter that none covers."""
    plan: dict[str, str | int] = {}
    problems = []

    def visit(path: str, module: nn.Module) -> None:
        styles = declared(module, "tensor_parallel")
        if styles is None:
            problems.append(
                _undeclared(path, module, "tensor_parallel", "a dict from each layer and parameter to how it is split")
            )
            return
        for name, style in styles.items():
            plan.setdefault(join_fqn(path, name), style)
        for name, _ in module.named_parameters(path, recurse=False):
            if name not in plan:
                target = path if type(module) in TORCH_LAYERS else name
                shown = wildcard_layer_index(target)
                problems.append(f"{shown} has no style. Add one to tensor_parallel of {_own_code(model, target)}")
        for name, child in module.named_children():
            if join_fqn(path, name) not in plan:
                visit(join_fqn(path, name), child)

    visit("", model)
    targets = dict(model.named_modules()) | dict(model.named_parameters())
    plan = {name: style for name, style in plan.items() if name in targets}
    for name, style in plan.items():
        allowed = _styles_for(targets[name])
        if style not in allowed:
            choices = ", ".join(map(repr, allowed))
            problems.append(f"{wildcard_layer_index(name)} cannot be {style!r} in tensor_parallel, only {choices}")
    raise_if_any(problems)
    return plan


def _styles_for(target: object) -> list[str | int]:
    if isinstance(target, Tensor):
        return ["replicate", *range(target.ndim)]
    if isinstance(target, nn.Linear):
        return ["colwise", "rowwise", "replicate", "local"]
    styles: list[str | int] = ["replicate", "local"]
    if isinstance(target, nn.Embedding):
        styles.append("embedding")
    if hasattr(target, "loss"):
        styles.append("loss")
    return styles


def position_mixers(model: nn.Module) -> dict[str, str]:
    """Return the modules that are "per_head" or "sum" under context parallelism. Refuse any that declares nothing."""
    mixers: dict[str, str] = {}
    problems = []
    for path, module in model.named_modules():
        if path.startswith(tuple(f"{mixer}." for mixer in mixers)):
            continue
        kind = declared(module, "context_parallel")
        if kind not in ("per_position", "per_head", "sum"):
            meaning = '"per_position" if it treats each position alone, or "per_head" if it mixes positions'
            problems.append(_undeclared(path, module, "context_parallel", meaning))
        elif kind != "per_position":
            mixers[path] = kind
            if any(True for _ in module.parameters()):
                shown = wildcard_layer_index(path)
                problems.append(f'{shown} is "{kind}", so it can have no parameters. Move them to its parent')
    raise_if_any(problems)
    return mixers


def _undeclared(path: str, module: nn.Module, attribute: str, meaning: str) -> str:
    shown = wildcard_layer_index(path) or "The model"
    return f"{shown} ({type(module).__name__}) does not declare {attribute}. Set it to {meaning}"


def _own_code(model: nn.Module, name: str) -> str:
    """Name the nearest class around `name` that a user can edit, and the tensor's name relative to that class."""
    path = name.rpartition(".")[0]
    while type(model.get_submodule(path)).__module__.startswith("torch.nn"):
        path = path.rpartition(".")[0]
    return f"{type(model.get_submodule(path)).__name__}, under {name.removeprefix(path).lstrip('.')!r}"


def join_fqn(path: str, name: str) -> str:
    """Join a module's path, which is empty for the root, and a name into a fully qualified name."""
    return f"{path}.{name}" if path else name


def wildcard_layer_index(name: str) -> str:
    """Replace the layer's index by N, for a message that holds for every layer."""
    return re.sub(r"^layers\.\d+", "layers.N", name)
