"""The steps since the last log line. Their tensors are read late, so that the host runs ahead of the device."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchtitan_mini.step import StepResult


@dataclass
class Tally:
    """Plain numbers, equal on all ranks: a checkpoint stores them as they are."""

    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    # Since the last line, over the steps that were not skipped:
    loss_sum: float = 0.0
    targets: float = 0.0
    max_loss: float = 0.0


@dataclass
class History:
    tally: Tally = field(default_factory=Tally)
    grad_norm: float = math.nan
    longest_skip: int = 0
    _unread: list[Tensor] = field(default_factory=list)

    def add(self, result: StepResult, tokens: int) -> None:
        self.tally.tokens += tokens
        scalars = result.loss, result.targets.to(result.loss), result.grad_norm, result.non_finite
        self._unread.append(torch.stack(scalars))

    def settle(self) -> Tally:
        """Wait for the device, and count in every step so far."""
        tally = self.tally
        for loss, targets, grad_norm, non_finite in torch.stack(self._unread).tolist() if self._unread else []:
            self.grad_norm = grad_norm
            tally.skipped += bool(non_finite)
            tally.skipped_in_a_row = tally.skipped_in_a_row + 1 if non_finite else 0
            self.longest_skip = max(self.longest_skip, tally.skipped_in_a_row)
            if not non_finite:
                tally.loss_sum += loss * targets
                tally.targets += targets
                tally.max_loss = max(tally.max_loss, loss)
        self._unread.clear()
        return tally

    def take_losses(self) -> tuple[float, float]:
        """The mean over all tokens since the last call, and the worst step's."""
        tally = self.settle()
        losses = (tally.loss_sum / tally.targets, tally.max_loss) if tally.targets else (math.nan, math.nan)
        tally.loss_sum = tally.targets = tally.max_loss = 0.0
        return losses
