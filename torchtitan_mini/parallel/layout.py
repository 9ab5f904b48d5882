"""The degrees, and whether they suit the ranks and the model. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchtitan_mini.config.schema import ParallelismConfig
from torchtitan_mini.errors import UserError
from torchtitan_mini.model.flavors import ModelShape


@dataclass(frozen=True)
class Layout:
    """The mesh's dimensions, outermost first. Tensor parallelism talks most, so its ranks are neighbours."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    @property
    def data_parallel(self) -> int:
        return self.replicate * self.shard

    @property
    def world_size(self) -> int:
        return self.data_parallel * self.tensor


def resolve_layout(config: ParallelismConfig, world_size: int) -> Layout:
    replicate, tensor = config.data_parallel_replicate_degree, config.tensor_parallel_degree
    shard = config.data_parallel_shard_degree
    layout = Layout(replicate, max(1, world_size // (replicate * tensor)) if shard == -1 else shard, tensor)
    if layout.shard == 0:
        raise UserError("parallelism.data_parallel_shard_degree: should be positive, or -1 for the rest")
    if layout.world_size != world_size:
        raise UserError(
            f"parallelism: data_parallel_replicate_degree {replicate} x data_parallel_shard_degree {layout.shard} x "
            f"tensor_parallel_degree {tensor} is {layout.world_size} ranks, but the job has {world_size}. "
            "Change a degree, or NGPU"
        )
    return layout


def tensor_parallel_problems(degree: int, shape: ModelShape, seq_len: int) -> Iterator[str]:
    key = "parallelism.tensor_parallel_degree"
    split = {
        "model.n_heads": shape.n_heads,
        "model.n_kv_heads": shape.n_kv_heads,
        "model.ffn_hidden_dim": shape.ffn_hidden_dim,
        "training.seq_len": seq_len,
    }
    if uneven := [f"{name} {size}" for name, size in split.items() if size % degree]:
        common = math.gcd(*split.values())
        possible = ", ".join(str(other) for other in range(1, common + 1) if common % other == 0)
        yield f"{key}: {degree} does not divide {' or '.join(uneven)}. These degrees work: {possible}"
    if math.ceil(shape.vocab_size / degree) * (degree - 1) >= shape.vocab_size:
        yield f"{key}: {degree} leaves a rank no share of model.vocab_size {shape.vocab_size}"
