"""A Callback adds code to a training run, and a Run is all that it sees of the trainer."""

import numbers
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor, nn

from torchtitan_mini.config.schema import Config
from torchtitan_mini.metrics.formats import EPOCHS_PREFIX, TAKEN_NAMES, TENSORBOARD_TAGS

if TYPE_CHECKING:  # The launcher checks callbacks, and these imports would delay its errors.
    from torchtitan_mini.parallel.fsdp import ShardedModel
    from torchtitan_mini.step import StepResult

RESERVED_NAMES = {*TAKEN_NAMES, *TENSORBOARD_TAGS, *TENSORBOARD_TAGS.values(), "tflops", "val_bpb"}
RESERVED_PREFIXES = (
    *(EPOCHS_PREFIX, "val_loss/", "val_bpb/"),
    *("task_acc/", "task_acc_stderr/", "task_acc_norm/", "task_perplexity/", "task_bpb/"),
)


@dataclass
class Outbox:
    """An Outbox holds what one rank's callbacks have recorded and requested, until the trainer collects it."""

    values: dict[int, dict[str, Tensor | float]] = field(default_factory=dict)
    """The recorded values are kept by step and name."""
    wants_save: bool = False
    stop_reason: str | None = None


@dataclass
class Run:
    """A Run describes the training run on one rank. The trainer updates it before each step."""

    config: Config
    """`config` is the config of the current phase."""
    model: "ShardedModel"
    """`model.module` is this rank's nn.Module, and `model.device` and `model.mesh` say where it runs."""
    parameters: Mapping[str, nn.Parameter]
    """`parameters` holds the model's DTensors by name. In a pipeline, a rank has only those of its own stages."""
    rank: int
    world_size: int
    step: int
    """`step` is the number of the current step, from 1. Before the first step, it counts the steps already taken."""
    tokens: int
    """`tokens` counts the tokens of all steps up to and including `step`."""
    last_step: int
    """The current phase ends with this step."""
    sequences: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int64))
    """`sequences` holds this rank's sequences of the current step, as the data loader gives them."""
    data_seconds: float = 0.0
    """`data_seconds` is how long this rank waited for those sequences."""
    _outbox: Outbox = field(default_factory=Outbox)

    def record(self, name: str, value: Tensor | float) -> None:
        """Log one number under the current step. A tensor is read at the next log line, so the host does not wait.

        If several ranks record a name, the lowest rank's value is logged. All ranks that share a DTensor must
        record it together.
        """
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"run.record needs a name of printable text, not {name!r}")
        if name in RESERVED_NAMES or name.startswith(RESERVED_PREFIXES):
            raise ValueError(f"The trainer logs {name!r} itself. Record the value under another name")
        kept: Tensor | float
        if isinstance(value, Tensor) and value.numel() == 1:
            whole = value.detach()
            if hasattr(whole, "full_tensor"):
                whole = whole.full_tensor()
            kept = whole.clone()  # The callback may change its tensor in place before the value is read.
        elif isinstance(value, numbers.Real):
            kept = int(value) if isinstance(value, numbers.Integral) else float(value)
        else:
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"run.record takes one number for {name!r}, not {found}")
        self._outbox.values.setdefault(self.step, {})[name] = kept

    def request_save(self) -> None:
        """Save a checkpoint at the end of the current step. A call on one rank is enough."""
        self._outbox.wants_save = True

    def request_stop(self, reason: str) -> None:
        """Save at the end of the current step, and then exit with status 0. A call on one rank is enough."""
        if self._outbox.stop_reason is None:
            self._outbox.stop_reason = str(reason) or "no reason was given"


class Callback:
    """A Callback runs on every rank at fixed points of training. A subclass overrides the hooks that it needs.

    The constructor gets the `kwargs` of the callback's table. It also runs in `plan` and in the launcher, so it
    should only check and keep its arguments.
    """

    weight_copies: ClassVar[float] = 0
    """The state holds this many float32 copies of the weights. `plan` and the memory and disk checks count them."""

    def on_start(self, run: Run) -> None:
        """Set the callback up. The weights are loaded by now, and `load_state_dict` follows."""

    def on_resume(self, run: Run) -> None:
        """React to the loaded state. This hook follows `load_state_dict`, and is skipped if no state was loaded."""

    def around_step(self, run: Run) -> AbstractContextManager[object]:
        """Return a context manager that encloses the step's forward pass, backward pass and update."""
        return nullcontext()

    def before_update(self, run: Run) -> None:
        """Read or change the gradients. They are summed over all ranks, and not yet clipped."""

    def after_step(self, run: Run, result: "StepResult") -> None:
        """React to a step whose update is done. Reading a tensor of `result` makes the host wait for the device."""

    def on_metrics(self, run: Run, step: int, values: Mapping[str, float]) -> None:
        """Receive one row of metrics. Recorded values arrive late, so `step` may be before `run.step`."""

    def on_validation(self, run: Run, values: Mapping[str, float]) -> None:
        """Receive the results of a validation, such as `values["val_loss"]`. They are equal on all ranks."""

    def before_save(self, run: Run) -> None:
        """Prepare for the checkpoint that is about to be saved."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep: JSON values and tensors, in dicts and lists.

        An entry whose key names a parameter belongs to that parameter, and may hold DTensors that are sharded like
        it. Every other entry must be equal on all ranks that have it.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the saved state. Of the entries that belong to parameters, a rank gets those of its own."""

    def close(self, run: Run, error: BaseException | None) -> None:
        """Release what `on_start` opened. This is called after a phase, after a stop, and after an error."""


def overrides(callback: Callback | type[Callback], hook: str) -> bool:
    """Return whether the callback's class has its own version of that hook."""
    cls = callback if isinstance(callback, type) else type(callback)
    return getattr(cls, hook) is not getattr(Callback, hook)
