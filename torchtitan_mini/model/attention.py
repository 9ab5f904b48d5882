"""Causal attention, over a whole sequence or within each of its documents."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_mini import device as devices

Mask = Any
"""None for a whole sequence. Else a boolean tensor, or FlexAttention's BlockMask, whose import takes a second."""


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Each is (batch, heads, positions, head_dim), and k and v may have fewer heads."""
    if mask is None and q.dtype == torch.float32 and devices.is_gpu(q.device):
        # The only fused kernel for float32 takes no shared heads, and the fallback holds every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if mask is None or isinstance(mask, Tensor):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    from torch.nn.attention.flex_attention import flex_attention

    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
    return kernel(q, k, v, block_mask=mask, enable_gqa=True)


def document_mask(tokens: Tensor, eos_id: int) -> Mask:
    """An EOS is the last token of its document."""
    is_end = (tokens == eos_id).int()
    documents = is_end.cumsum(1) - is_end
    # FlexAttention skips the blocks that are masked whole, but has no backward pass on a CPU.
    return block_mask(documents) if devices.is_gpu(tokens.device) else dense_mask(documents)


def dense_mask(documents: Tensor) -> Tensor:
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def block_mask(documents: Tensor) -> Mask:
    from torch.nn.attention.flex_attention import create_block_mask

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[row, key] == documents[row, query])

    rows, length = documents.shape
    return _compiled(create_block_mask)(is_visible, rows, None, length, length, device=documents.device)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever the config says: uncompiled, FlexAttention holds a score for every pair of positions."""
    return torch.compile(function, fullgraph=True, dynamic=False)
