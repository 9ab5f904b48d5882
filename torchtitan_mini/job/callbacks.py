"""This module creates the callbacks that a config names, and refuses those that could not work."""

import copy
import inspect
from collections.abc import Iterator

from torchtitan_mini.callback import Callback, overrides
from torchtitan_mini.config.keys import nearest
from torchtitan_mini.config.schema import CallbackConfig, Config
from torchtitan_mini.utils.errors import Problems, UserError, collect_problems, raise_if_any
from torchtitan_mini.utils.imports import describe_constructor_error, import_named

HOOKS = [name for name, member in vars(Callback).items() if inspect.isfunction(member)]
HOOK_PREFIXES = ("on_", "before_", "after_", "around_")


def callback_problems(config: Config) -> Problems:
    """Create each callback once, and return what is wrong with any of them."""
    problems: Problems = []
    for index, table in enumerate(config.callbacks):
        callback = collect_problems(problems, create_callback, index, table)
        if callback is not None and overrides(callback, "before_update") and config.optimizer.early_step_in_backward:
            problems.append(
                f"callbacks[{index}].name: {table.name} has a before_update, but optimizer.early_step_in_backward "
                "frees each gradient during the backward pass. Remove one of the two"
            )
    return problems


def create_callback(index: int, table: CallbackConfig) -> Callback:
    """Import the class that the table names, check its hooks, and call it with the table's kwargs."""
    cls = _callback_class(index, table)
    raise_if_any(f"callbacks[{index}].name: {table.name} {fault}" for fault in _hook_faults(cls))
    try:
        return cls(**copy.deepcopy(table.kwargs))
    except Exception as error:
        raise UserError(
            f"callbacks[{index}].kwargs: {table.name} could not be created: {describe_constructor_error(error)}"
        ) from None


def declared_weight_copies(config: Config) -> float:
    """Return how many float32 copies of the weights the callbacks say that they keep."""
    return sum(_callback_class(index, table).weight_copies for index, table in enumerate(config.callbacks))


def idle_callback_notes(config: Config) -> Iterator[str]:
    """Yield a line for each callback that waits for validations in a run that has none."""
    for index, table in enumerate(config.callbacks):
        if overrides(_callback_class(index, table), "on_validation") and not config.validation.enable:
            yield f"No effect while validation.enable is false: the on_validation of {table.name}"


def _callback_class(index: int, table: CallbackConfig) -> type[Callback]:
    key = f"callbacks[{index}].name"
    if ":" not in table.name:
        raise UserError(f"{key}: should have the form package.module:Class, not {table.name!r}")
    cls = import_named(key, table.name)
    if not (isinstance(cls, type) and issubclass(cls, Callback)):
        raise UserError(f"{key}: {table.name} is not a subclass of torchtitan_mini.Callback")
    return cls


def _hook_faults(cls: type[Callback]) -> Iterator[str]:
    for name in dir(cls):
        if name in HOOKS:
            yield from _signature_faults(cls, name)
        elif name.startswith(HOOK_PREFIXES) and callable(getattr(cls, name)):
            yield (
                f"has a method {name}, which is not a hook and would never be called. The nearest hook is "
                f"{nearest(name, HOOKS)}. Start a helper's name with an underscore"
            )
    if overrides(cls, "state_dict") != overrides(cls, "load_state_dict"):
        yield "has only one of state_dict and load_state_dict, so a resume would lose its state. Define both"
    if not (isinstance(cls.weight_copies, int | float) and 0 <= cls.weight_copies <= 100):
        yield f"should have a weight_copies between 0 and 100, not {cls.weight_copies!r}"


def _signature_faults(cls: type[Callback], name: str) -> Iterator[str]:
    expected = list(inspect.signature(getattr(Callback, name)).parameters)
    hook = getattr(cls, name)
    # A static method or a class method is not passed the instance.
    takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
    try:
        inspect.signature(hook).bind(*(expected if takes_self else expected[1:]))
    except TypeError:
        yield f"has a {name} that takes other arguments. It should be {name}({', '.join(expected)})"
    if inspect.iscoroutinefunction(hook):
        yield f"has an async {name}, which nothing would await"
    elif inspect.isgeneratorfunction(hook):
        advice = "Decorate it with contextlib.contextmanager" if name == "around_step" else "Remove the yield"
        yield f"has a {name} that is a generator, so its body would not run. {advice}"
