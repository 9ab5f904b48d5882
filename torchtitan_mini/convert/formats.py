"""This module recognizes the format of stored weights, and opens them. No other module tells the formats apart."""

import os
from collections.abc import Iterator

from torch import Tensor

from torchtitan_mini.checkpoint.folder import newest_step
from torchtitan_mini.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER
from torchtitan_mini.checkpoint.reading import INDEX, Checkpoint, open_checkpoint
from torchtitan_mini.config.keys import nested_keys
from torchtitan_mini.config.model import ModelConfig
from torchtitan_mini.convert.hf_remote import RemoteHuggingFaceWeights
from torchtitan_mini.convert.hf_weights import HuggingFaceWeights
from torchtitan_mini.convert.origin import CONFIG
from torchtitan_mini.convert.torchtitan import TorchtitanWeights
from torchtitan_mini.convert.weights import Box, Weights
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.data.cache.cache_folder import cache_folder
from torchtitan_mini.metrics.history import RunningTotals
from torchtitan_mini.model import probe
from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import family_of, model_args
from torchtitan_mini.storage.hub import is_hub_name
from torchtitan_mini.storage.paths import existing_folder, user_path
from torchtitan_mini.storage.urls import RemotePath, is_url
from torchtitan_mini.utils.errors import UserError


class OwnWeights(Weights):
    """OwnWeights reads the weights of one of our own checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = str(checkpoint.path)
        self.checkpoint = checkpoint
        saved = checkpoint.manifest.config
        context_length = max(saved.get("model.context_length") or 0, saved["training.seq_len"])
        self.model_keys = checkpoint.args.as_keys() | {"context_length": context_length}
        if saved["model.init_gain"]:
            # The stored init_std is then the embedding's alone, and far too large for the routers that upcycling draws.
            self.model_keys["init_gain"] = saved["model.init_gain"]
        self.settings = saved
        self.family = family_of(saved["model.name"])
        self.class_name = checkpoint.manifest.class_name
        self.kwargs = saved.get("model.kwargs", {})
        self.chat_templates = checkpoint.manifest.chat_templates
        self.turn_ends = checkpoint.manifest.turn_ends

    @property
    def version(self) -> str:
        return f"step {self.checkpoint.manifest.step} of run {self.checkpoint.manifest.run_id}"

    def computes_as_family(self) -> bool:
        manifest = self.checkpoint.manifest
        if manifest.probe is None:  # The first release stored no probe, and had no user models.
            return True
        return probe.matches(manifest.probe, self.checkpoint.args, manifest.config["training.seq_len"])

    def tokenizer(self, eos_id: int | None = None) -> Tokenizer | None:
        return self.checkpoint.tokenizer(eos_id)

    def origin_files(self) -> dict[str, bytes]:
        return self.checkpoint.origin_files()

    def verify(self, share: int = 0, shares: int = 1) -> None:
        self.checkpoint.verify(share, shares)

    def tensor_problems(self, model: ModelDefinition) -> Iterator[str]:
        stored = {name: list(self.checkpoint.describe(name).shape) for name in self.checkpoint.weight_names()}
        return self._differences({name: list(shape) for name, shape in model.shapes.items()}, stored)

    def fill(self, model: ModelDefinition, name: str, target: Tensor, box: Box) -> None:
        self.checkpoint.read_into(name, target, box)


def recorded_args(weights: Weights) -> ModelArgs:
    """Return the model that the weights describe. Refuse a format that does not record one."""
    if isinstance(weights, TorchtitanWeights):
        raise UserError(
            f"{weights.name} is torchtitan's, and does not record the model's shape. Give it to a run as "
            "checkpoint.initial_load_path, and use that run's checkpoint"
        )
    return model_args(ModelConfig(**nested_keys(weights.model_keys)), weights.model_keys["vocab_size"])


def open_weights(name: str) -> Weights:
    """Open a hub model, a Hugging Face folder, a torchtitan checkpoint, or one of our checkpoints or runs."""
    if is_hub_name(name) and not os.path.lexists(user_path(name)):
        return HuggingFaceWeights(name)
    path = existing_folder(name)
    if (path / CONFIG).exists():
        if isinstance(path, RemotePath):
            return RemoteHuggingFaceWeights(path, cache_folder().parents[1] / "models")
        return HuggingFaceWeights(str(path) if is_url(name) else name)
    step = newest_step(path)
    if (step / MANIFEST).exists() or (step / TOKENIZER_FOLDER).exists():
        checkpoint = open_checkpoint(step)
        weights = OwnWeights(checkpoint)
        if step != path:
            weights.diverged_at = RunningTotals(**checkpoint.manifest.tally).diverged_at
        return weights
    if (step / INDEX).exists():
        return TorchtitanWeights(step)
    raise UserError(
        f"{step} is not a checkpoint of torchtitan-mini or of torchtitan, nor a Hugging Face model: "
        f"it has no {MANIFEST}, {INDEX} or {CONFIG}. A run saves checkpoints only with checkpoint.enable"
    )
