"""What a model costs, counted on its own parameters, so that the numbers follow an edit."""

from torch import nn

from torchtitan_mini.model.llama import Llama


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def flops_per_token(model: Llama, seq_len: int) -> int:
    """Forward and backward, with no discount for causality and no charge for recomputation."""
    shape = model.shape
    in_blocks = sum(parameter.numel() for parameter in model.layers.parameters() if parameter.ndim == 2)
    in_head = shape.vocab_size * shape.dim
    return 6 * (in_blocks + in_head) + 12 * shape.n_layers * shape.n_heads * shape.head_dim * seq_len
