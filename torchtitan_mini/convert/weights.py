"""Stored weights of any kind, and how our fused matrices are made of the separate ones that others store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchtitan_mini.data import Tokenizer
from torchtitan_mini.model.fused import FusedLinear
from torchtitan_mini.model.llama import Llama

Box = tuple[slice, ...]


class Weights(ABC):
    name: str
    model_keys: dict[str, Any]
    """What the files say of the config's [model] section."""

    def tokenizer(self, eos_id: int | None = None) -> Tokenizer | None:
        return None

    def verify(self, share: int = 0, shares: int = 1) -> None:  # noqa: B027  Only our own files have checksums.
        """Check every `shares`th file."""

    @abstractmethod
    def tensor_problems(self, model: Llama) -> Iterator[str]:
        """Compare names and sizes with those of a model, which may be on the meta device."""

    @abstractmethod
    def fill(self, model: Llama, name: str, target: Tensor, box: Box) -> None:
        """Set `target` to that box of the model's parameter `name`, and read little else."""

    def whole(self, model: Llama, name: str) -> Tensor:
        values = torch.empty_like(model.get_parameter(name), device="cpu")
        self.fill(model, name, values, tuple(slice(0, size) for size in values.shape))
        return values

    def _differences(self, needed: dict[str, list[int]], stored: dict[str, list[int]]) -> Iterator[str]:
        misshapen = [
            f"{name} is {stored[name]} and should be {size}"
            for name, size in needed.items()
            if stored.get(name, size) != size
        ]
        missing, extra = sorted(needed.keys() - stored.keys()), sorted(stored.keys() - needed.keys())
        for fault, names in {"missing": missing, "extra": extra, "misshapen": misshapen}.items():
            if names:
                more = f", and {len(names) - 3} more" if len(names) > 3 else ""
                yield f"{self.name} has {fault} tensors: {', '.join(names[:3])}{more}"


class SeparateWeights(Weights):
    """Q, K, V, gate and up are matrices of their own. A part is one of those, or any other parameter."""

    @abstractmethod
    def stored_sizes(self) -> dict[str, list[int]]: ...

    @abstractmethod
    def read_part(self, model: Llama, part: str, box: Box) -> Tensor: ...

    def stored_name(self, part: str) -> str:
        return part

    def tensor_problems(self, model: Llama) -> Iterator[str]:
        needed = {
            self.stored_name(part): [len(rows), *parameter.shape[1:]]
            for name, parameter in model.named_parameters()
            for part, rows in part_rows(model, name).items()
        }
        return self._differences(needed, self.stored_sizes())

    def fill(self, model: Llama, name: str, target: Tensor, box: Box) -> None:
        for part, rows in part_rows(model, name).items():
            # A part's rows keep their order, so a run of fused rows holds one run of each part.
            start, stop = torch.searchsorted(rows, torch.tensor([box[0].start, box[0].stop])).tolist()
            if start < stop and target.numel():
                values = self.read_part(model, part, (slice(start, stop), *box[1:]))
                target[rows[start:stop] - box[0].start] = values.to(target)


def part_rows(model: Llama, name: str) -> dict[str, Tensor]:
    """The parts of a parameter under torchtitan's names, each with the rows that it has in the parameter."""
    rows = torch.arange(len(model.get_parameter(name)))
    owner = name.rpartition(".")[0]
    if not isinstance(layer := model.get_submodule(owner), FusedLinear):
        return {name: rows}
    parent = owner.rpartition(".")[0]
    return {f"{parent}.{part}.weight": own.flatten() for part, own in layer.split_weight(rows[:, None]).items()}
