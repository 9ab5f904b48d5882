"""This module checks `model.init_gain` and `model.zero_init` against the model of a run from random weights."""

from collections.abc import Iterable, Iterator

from torchtitan_mini.model.contract import wildcard_layer_index
from torchtitan_mini.model.definition import ModelDefinition


def init_scheme_problems(model: ModelDefinition) -> Iterator[str]:
    """Yield a problem for each entry of `model.zero_init` that would set nothing to 0."""
    for kind in dict.fromkeys(model.init.zero):
        if kind in model.projections.values():
            continue
        if kind == "residual":
            reason = "no projection's rule has std=args.residual_std, which marks those into the residual stream"
        elif model.args.tie_embeddings:
            reason = "model.tie_embeddings makes the head the embedding, which cannot start at 0"
        else:
            reason = "the head has a rule of its own"
        yield f'model.zero_init: {reason}. Change that, or leave out "{kind}"'


def init_scheme_notes(model: ModelDefinition) -> Iterator[str]:
    """Yield a line for the weights that stay at 0, and for those of a user's model that the scheme leaves alone."""
    if not model.init.is_set:
        return
    zeroed = [name for name, kind in model.projections.items() if kind in model.init.zero]
    stuck = [name for name in zeroed if name in model.frozen]
    if stuck:
        yield f"model.zero_init: no gradient passes these while they are 0, and they are frozen: {_kinds(stuck)}"
    if not model.class_name:
        return
    if "residual" in model.init.zero:
        yield f"model.zero_init: in {model.class_name}, only these start at 0: {_kinds(zeroed)}"
    drawn = [name for name, rule in model.rules.items() if rule.std and rule.role != "embedding"]
    unscaled = [name for name in drawn if len(model.shapes[name]) > 1 and name not in model.projections]
    if model.init.gain and unscaled:
        yield f"model.init_gain: these keep the standard deviations of their own rules: {_kinds(unscaled)}"


def _kinds(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(wildcard_layer_index, names)))
