"""`checkpoint.initial_load_path`: weights from elsewhere. `open_initial` is the one place that knows their kinds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from torchtitan_mini.checkpoint.reading import open_checkpoint
from torchtitan_mini.checkpoint.resume import shape_changes
from torchtitan_mini.checkpoint.team import Team
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.errors import UserError
from torchtitan_mini.model.flavors import ModelShape

KEY = "checkpoint.initial_load_path"
# No weight's meaning is lost when these change, and a longer context needs them to.
FREE_TO_CHANGE = ("model.rope_theta", "model.rope_scaling_factor")


@dataclass(frozen=True)
class InitialWeights:
    name: str
    shape: ModelShape
    tokenizer: Callable[[int | None], Tokenizer | None]
    """Its own, given `model.eos_id`."""
    load: Callable[[nn.Module, Team], None]
    """Called on all ranks, to fill the sharded model."""

    def problems(self, shape: ModelShape) -> Iterator[str]:
        for key, (theirs, ours) in shape_changes(self.shape, shape).items():
            if key not in FREE_TO_CHANGE:
                yield f"{key}: is {ours}, but {self.name} ({KEY}) has {theirs}"


def open_initial(path: str) -> InitialWeights:
    try:
        checkpoint = open_checkpoint(path)
    except UserError as error:
        raise UserError(f"{KEY}: {error}") from None

    def load(module: nn.Module, team: Team) -> None:
        # Here, since it brings DTensor, whose import would delay the launcher's errors.
        from torchtitan_mini.checkpoint.tensors import load_weights

        team.each(lambda: checkpoint.verify(team.rank, team.size))
        team.each(lambda: load_weights(checkpoint, module))

    return InitialWeights(str(checkpoint.path), checkpoint.shape, checkpoint.tokenizer, load)
