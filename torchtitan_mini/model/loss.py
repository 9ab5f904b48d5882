"""The output head and cross-entropy in one, a chunk of tokens at a time, so that all logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

IGNORED_LABEL = -100


def _score(hidden: Tensor, weight: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Logits, and for each token their log-sum-exp and its label's logit (0 if `weight` lacks that row)."""
    logits = hidden @ weight.T
    inside = columns.clamp(0, weight.shape[0] - 1)
    picked = logits.gather(1, inside[:, None]).squeeze(1).float().where(inside == columns, 0)
    # Spelt out, since this form is the one that Inductor can turn into a single pass on a GPU.
    wide = logits.float()
    top = wide.amax(1, keepdim=True)
    log_total = (wide - top).exp_().sum(1, keepdim=True).log() + top
    return logits, torch.stack([log_total.squeeze(1), picked])


def _differentiate(
    logits: Tensor, log_total: Tensor, columns: Tensor, hidden: Tensor, weight: Tensor, weight_grad: Tensor
) -> Tensor:
    """Add to `weight_grad`, and return the gradient of `hidden`. Uses up `logits`."""
    is_label = torch.arange(weight.shape[0], device=columns.device) == columns[:, None]
    grad = logits.float().sub_(log_total[:, None]).exp_().add_(is_label, alpha=-1).to(logits.dtype)
    if grad.dtype == weight_grad.dtype:
        weight_grad.addmm_(grad.T, hidden)
    else:
        weight_grad.add_(grad.T @ hidden)
    return grad @ weight


@dataclass(frozen=True)
class ChunkedLoss:
    """Cross-entropy, summed over the tokens in float32. Gradients are computed while a chunk's logits are at hand."""

    chunk_tokens: int = 1024
    score: Callable[..., tuple[Tensor, Tensor]] = _score
    differentiate: Callable[..., Tensor] = _differentiate
    # For a weight that holds only a run of the vocabulary: where that starts, and how to complete its scores.
    first_id: int = 0
    combine: Callable[[Tensor], Tensor] = lambda scores: scores

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return _Function.apply(hidden.flatten(0, -2), weight, labels.flatten(), self, torch.is_grad_enabled())

    def compiled(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "ChunkedLoss":
        return replace(self, score=compiler(self.score), differentiate=compiler(self.differentiate))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, loss: ChunkedLoss, training: bool) -> Tensor:
        hidden, weight = hidden.detach(), weight.detach()
        total = torch.zeros((), device=hidden.device)
        # In bfloat16, the error of this sum would grow with the number of chunks.
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if training else None
        hidden_grads = []
        chunks = -(-len(labels) // loss.chunk_tokens)
        for rows, row_labels in zip(hidden.tensor_split(chunks), labels.tensor_split(chunks), strict=True):
            # Shifted outside the compiled parts: ranks share cached graphs, which must hold no rank's offset.
            columns = row_labels - loss.first_id
            logits, scores = loss.score(rows, weight, columns)
            log_total, picked = loss.combine(scores)
            counted = row_labels != IGNORED_LABEL
            total += (log_total - picked).where(counted, 0).sum()
            if training:
                # An infinite total turns an ignored token's probabilities, and so its gradient, to 0.
                log_total = log_total.where(counted, torch.inf)
                hidden_grads.append(loss.differentiate(logits, log_total, columns, rows, weight, weight_grad))
            del logits
        if training:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        # A scale of shape (1,) makes the product float32. One of shape () would itself be rounded to bfloat16.
        scaled = [
            torch.mul(grad, scale.view(1), out=torch.empty_like(grad, dtype=hidden_grad.dtype))
            for grad in (hidden_grad, weight_grad)
        ]
        return *scaled, None, None, None
