"""This module defines the decoder. To change it, subclass it or its parts, as docs/reference/models.md describes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_mini.model.args import LayerSpec, ModelArgs
from torchtitan_mini.model.block import Block, SparseBlock
from torchtitan_mini.model.contract import HEAD
from torchtitan_mini.model.masks import attention_mask, document_ids
from torchtitan_mini.model.mixers import MIXERS
from torchtitan_mini.model.norms import build_norm
from torchtitan_mini.model.positions import Positions
from torchtitan_mini.model.rope import rotations
from torchtitan_mini.model.sums import NamedSums
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.marks import PADDING, marks_of, without_marks


def _written_once(*size: int) -> Tensor:
    """Return a tensor that has been written once, like a torch layer's weight, so that a second write is noticed."""
    return torch.empty(size).zero_()


def _built_in_block(args: ModelArgs, index: int) -> Block:
    layer = args.layer(index)
    return SparseBlock(args, layer) if layer.is_sparse else Block(args, layer)


class OutputHead(nn.Module):
    """An OutputHead computes the logits or the loss.

    A tied head has no weight. It is given the embedding's in each call, so sharding cannot untie the two.
    """

    parameter_rules = {"weight": HEAD}
    context_parallel = "per_position"
    reads_weights_in_backward = False  # The loss computes its gradients in the forward pass.

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.size = args.vocab_size, args.dim
        self.weight = None if args.tie_embeddings else nn.Parameter(_written_once(*self.size))
        self.loss: Callable[[Tensor, Tensor, Tensor], Tensor] = ChunkedLoss()

    def forward(self, x: Tensor, labels: Tensor | None, tied_weight: Tensor | None) -> Tensor:
        weight = self.weight if tied_weight is None else tied_weight
        assert weight is not None
        return F.linear(x, weight) if labels is None else self.loss(x, weight, labels)

    def flops_per_token(self, seq_len: int) -> int:
        return 6 * self.size[0] * self.size[1]


class Transformer(nn.Module):
    """A Transformer is a decoder-only language model. Every built-in family is this class with other ModelArgs."""

    tensor_parallel: dict[str, str | int] = {"tok_embeddings": "embedding", "norm": "replicate", "output": "loss"}
    context_parallel = "per_position"
    # A pipeline runs these modules in its first and its last stage.
    first_stage: tuple[str, ...] = ("tok_embeddings",)
    last_stage: tuple[str, ...] = ("norm", "output")

    def __init__(self, args: ModelArgs, build_block: Callable[[int], nn.Module] | None = None) -> None:
        """Build the model. `build_block(index)` returns each layer, in place of the built-in blocks."""
        super().__init__()
        self.args = args
        # The constructor's own random draw costs seconds of imports on the meta device.
        self.tok_embeddings = nn.Embedding.from_pretrained(
            _written_once(args.vocab_size, args.dim),
            freeze=False,
            padding_idx=None if args.pad_token_id < 0 else args.pad_token_id,
        )
        build_block = build_block or partial(_built_in_block, args)
        self.layers = nn.ModuleDict({str(index): build_block(index) for index in range(args.n_layers)})
        self.norm = build_norm(args)
        self.output = OutputHead(args)
        self.sums = NamedSums(dict(self.layers.items()))
        # With document masking, the build sets this field to the token that ends a document.
        self.document_end: int | None = None
        # Under context parallelism, the build sets this to the rank's part of each sequence and the number of parts.
        self.sequence_part = 0, 1
        # Generation sets this flag, since FlexAttention would compile again for each new length.
        self.has_dense_masks = False
        # A hook takes the marks off the ids, so that a user's forward sees plain ids and need not pass anything on.
        self._marks: Tensor | None = None
        self.register_forward_pre_hook(Transformer._take_marks)

    @property
    def reads_marks(self) -> bool:
        """Return whether the input ids should keep the marks of where conversations end and padding begins."""
        return self.document_end is not None or self.sums.skips_padding

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, hidden_states: Tensor | None = None) -> Tensor:
        """Return the loss summed over the labels, or without labels the logits.

        A pipeline stage without the embedding takes `hidden_states`, and one without the head returns hidden states.
        """
        part, parts = self.sequence_part
        length = input_ids.shape[1] // parts
        own = slice(part * length, (part + 1) * length)
        indices = torch.arange(own.start, own.stop, device=input_ids.device)
        specs = [self.args.layer(int(layer)) for layer in self.layers]
        marks = self._marks_for(input_ids)
        is_unpadded = marks[:, own] != PADDING if marks is not None and self.sums.skips_padding else None
        positions = {
            spec: self._positions(spec, input_ids, indices, marks, is_unpadded) for spec in dict.fromkeys(specs)
        }
        x = self.embed(input_ids[:, own], positions[specs[0]]) if hidden_states is None else hidden_states
        for (layer, block), spec in zip(self.layers.items(), specs, strict=True):
            x = self.sums.take(layer, block(x, positions[spec]))
        if self.output is None:
            return x
        tied_weight = self.tok_embeddings.weight if self.output.weight is None else None
        return self.output(self.norm(x), None if labels is None else labels[:, own], tied_weight)

    def embed(self, input_ids: Tensor, positions: Positions) -> Tensor:
        """Return the hidden states that enter the first block."""
        x = self.tok_embeddings(input_ids)
        return x * self.args.dim**0.5 if self.args.scale_embeddings else x

    def _take_marks(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (self.reads_marks and inputs):
            self._marks = None
            return inputs
        self._marks = marks_of(inputs[0].long())
        return without_marks(inputs[0].long()), *inputs[1:]

    def _marks_for(self, input_ids: Tensor) -> Tensor | None:
        if self._marks is None or self._marks.shape == input_ids.shape:
            return self._marks
        if not self._marks.any():
            return None
        raise UserError(
            "model.name: its forward changes the shape of input_ids, so the ends and the padding of conversations no "
            "longer fit them. Pass the whole batch to super().forward"
        )

    def _positions(
        self, spec: LayerSpec, input_ids: Tensor, indices: Tensor, marks: Tensor | None, is_unpadded: Tensor | None
    ) -> Positions:
        """Build the RoPE angles and the mask that all layers with this spec share."""
        mixer = MIXERS[spec.mixer]
        cos = sin = mask = documents = None
        if spec.has_rope:
            cos, sin = rotations(self.args, indices, mixer.rope_dim(self.args), is_local=spec.window is not None)
        if mixer.uses_mask:
            mask = attention_mask(input_ids, marks, self.document_end, spec.window, self.has_dense_masks)
        elif self.document_end is not None:
            documents = document_ids(input_ids, marks, self.document_end)
        return Positions(indices, cos, sin, mask, is_unpadded, documents)
