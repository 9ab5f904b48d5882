"""`checkpoint.initial_load_path`: weights from elsewhere. `open_weights` is the one place that knows their kinds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor

from torchtitan_mini.checkpoint.folder import newest_step
from torchtitan_mini.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER
from torchtitan_mini.checkpoint.reading import INDEX, Checkpoint, open_checkpoint
from torchtitan_mini.checkpoint.resume import changes
from torchtitan_mini.config.schema import Config
from torchtitan_mini.convert.hf_weights import CONFIG, HuggingFaceWeights
from torchtitan_mini.convert.torchtitan import TorchtitanWeights
from torchtitan_mini.convert.weights import Box, Weights
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.data.hub import is_hub_name
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.model.flavors import FLAVORS, ModelShape
from torchtitan_mini.model.llama import Llama, meta_llama
from torchtitan_mini.paths import user_path

KEY = "checkpoint.initial_load_path"
# No weight's meaning is lost when these change, and a longer context needs them to.
FREE_TO_CHANGE = ("rope_theta", "rope_scaling_factor", "context_length")


class OwnWeights(Weights):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self._checkpoint, saved = str(checkpoint.path), checkpoint, checkpoint.manifest.config
        context_length = max(saved.get("model.context_length") or 0, saved["training.seq_len"])
        self.model_keys = asdict(checkpoint.shape) | {"context_length": context_length}

    def tokenizer(self, eos_id: int | None = None) -> Tokenizer | None:
        return self._checkpoint.tokenizer(eos_id)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        self._checkpoint.verify(share, shares)

    def tensor_problems(self, model: Llama) -> Iterator[str]:
        stored = {name: list(self._checkpoint.describe(name).shape) for name in self._checkpoint.weight_names()}
        return self._differences({name: list(values.shape) for name, values in model.state_dict().items()}, stored)

    def fill(self, model: Llama, name: str, target: Tensor, box: Box) -> None:
        self._checkpoint.read_into(name, target, box)


def open_weights(name: str) -> Weights:
    path = user_path(name)
    if (is_hub_name(name) and not os.path.lexists(path)) or (path / CONFIG).exists():
        return HuggingFaceWeights(name)
    if not path.is_dir():
        raise UserError(f"There is no folder {path}")
    step = newest_step(path)
    if (step / MANIFEST).exists() or (step / TOKENIZER_FOLDER).exists():
        return OwnWeights(open_checkpoint(step))
    if (step / INDEX).exists():
        return TorchtitanWeights(step)
    raise UserError(
        f"{step} is no checkpoint of torchtitan-mini or of torchtitan, and no Hugging Face model: "
        f"it has no {MANIFEST}, {INDEX} or {CONFIG}. A run saves checkpoints only with checkpoint.enable"
    )


@contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(*(f"{KEY}: {problem}" for problem in error.problems)) from None


@_naming_the_key()
def open_initial(path: str) -> Weights:
    return open_weights(path)


def with_shape_of(weights: Weights, config: Config) -> Config:
    """The weights give every key of [model] that is not written."""
    taken = weights.model_keys | config.model.model_dump(exclude_unset=True, exclude_none=True)
    if "context_length" in taken:
        taken["context_length"] = max(taken["context_length"], config.training.seq_len)
    return config.edited(model=taken)


def contradictions(weights: Weights, config: Config) -> Iterator[str]:
    """debugmodel is only what runs when nothing is asked for, so it contradicts nothing."""
    model, place = config.model, f"{weights.name} ({KEY})"
    written = model.model_dump(exclude_unset=True, exclude_none=True)
    flavor = {} if model.flavor == "debugmodel" else FLAVORS[model.name].get(model.flavor, {})
    for key, (theirs, ours) in changes(weights.model_keys, flavor | written).items():
        if key in FREE_TO_CHANGE or {theirs, ours} == {"rmsnorm", "fused_rmsnorm"}:
            continue
        said = f"model.{key}: is" if key in written else f"model.flavor: {model.flavor} has {key}"
        yield f"{said} {ours}, but {place} has {theirs}"


@_naming_the_key()
def require_tensors(weights: Weights, shape: ModelShape) -> None:
    """For a model on the hub, this is the download."""
    refuse(weights.tensor_problems(meta_llama(shape)))


def initial_notes(weights: Weights, config: Config, shape: ModelShape, tokenizer: Tokenizer | None) -> Iterator[str]:
    for key, (theirs, ours) in changes(weights.model_keys, asdict(shape)).items():
        if key in FREE_TO_CHANGE:
            yield f"model.{key} is {ours}, and those weights were trained with {theirs}"
    if unknown := [key for key in ("n_heads", "rope_theta", "norm_eps") if key not in weights.model_keys]:
        taken = ", ".join(f"model.{key} {getattr(shape, key)}" for key in unknown)
        yield f"Those weights do not record these, so make sure that they were trained with them: {taken}"
    own = weights.tokenizer(config.model.eos_id) if tokenizer else None
    if tokenizer and own and own.fingerprint != tokenizer.fingerprint:
        yield "model.tokenizer_path: those weights were trained with another tokenizer"
    if tokenizer and not own and config.model.tokenizer_path is None:
        yield "Those weights come with no tokenizer, so text is read as bytes. Set model.tokenizer_path to theirs"
