"""This module defines a Recipe, which holds all that `init` has chosen for one run."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from torchtitan_mini.config.schema import Source
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families.family import Keys
from torchtitan_mini.planner.layouts import Choice
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.vocabulary import Vocabulary


@dataclass(frozen=True)
class Data:
    """Data describes the tokens that a run trains and validates on. The runs of a ladder share it."""

    source: Source
    vocabulary: Vocabulary
    seq_len: int
    is_chat: bool
    training_tokens: float
    """`training_tokens` estimates the length of an epoch."""
    validation_tokens: int = 0
    """`validation_tokens` is 0 if the data is too short to spare any."""
    holdout: float = 0.0
    """`holdout` is 0 if the data has a validation split of its own."""
    longest_conversation: int = 0


@dataclass(frozen=True)
class Start:
    """A Start is the model that `--from` names."""

    name: str
    weights: Weights


@dataclass(frozen=True)
class Timing:
    """A Timing is the planner's prediction for one step on GPUs."""

    step_seconds: float
    optimizer_share: float


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A Recipe holds the choices for one run, from which settings.py derives every key."""

    data: Data
    model_keys: Keys
    model: ModelDefinition
    optimizer: str
    tokens: int
    length_reason: str
    start: Start | None = None
    dump_folder: Path = Path("outputs")
    batch_size: int = 1
    """`batch_size` is the number of sequences in a step."""
    batch_reason: str = ""
    """`batch_reason` says why the batch differs from the rule's, if it does."""
    choice: Choice | None = None
    """`choice` is the layout, once the recipe has been fitted to its devices."""
    timing: Timing | None = None

    @property
    def size(self) -> int:
        return self.model.non_embedding_parameter_count

    @property
    def active_size(self) -> int:
        return active_size(self.model)

    @property
    def head_size(self) -> int:
        return self.model.args.vocab_size * self.model.args.dim

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.data.seq_len

    @property
    def steps(self) -> int:
        return math.ceil(self.tokens / self.tokens_per_step)

    @property
    def epochs(self) -> float:
        return self.tokens / self.data.training_tokens

    @property
    def best_batch_size(self) -> int:
        """Return the rule's batch, as the nearest number of sequences that is a power of two or three times one."""
        # A trained model keeps long sequences even in a short run, and no step should be left to just one of them.
        least = 2 if self.start else 1
        wanted = max(rules.batch_tokens(self.tokens) / self.data.seq_len, least)
        power = 2 ** int(math.log2(wanted))
        sizes = [power, 2 * power] if power < 4 else [power, power * 3 // 2, 2 * power]
        return min(sizes, key=lambda size: abs(math.log(size / wanted)))

    def batched_for(self, ranks: int) -> "Recipe":
        """Return the recipe with the best batch that this many data-parallel ranks can share."""
        best = self.best_batch_size
        size = ranks * max(round(best / ranks), 1)
        reason = "" if size == best else f"It would be {best:,} sequences, which {ranks:,} ranks cannot share."
        return replace(self, batch_size=size, batch_reason=reason)


def active_size(model: ModelDefinition) -> int:
    """Count the parameters outside the embedding and the head, without the experts that a token does not visit."""
    return model.non_embedding_parameter_count - (model.parameter_count - model.active_parameter_count)


def rounded(value: float, digits: int = 2) -> float:
    """Round a value to this many significant digits."""
    return float(f"{value:.{digits}g}")
