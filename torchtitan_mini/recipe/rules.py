"""This module has the numbers of a good run, as pure functions. Each docstring gives its rule's source."""

import math
from typing import NamedTuple

import numpy as np

FAMILY = "qwen3"
OPTIMIZERS = ("Muon", "AdamW")
INIT_GAIN = 1.0
ZERO_INIT = ("residual", "head")
DECAY_RATIO = 0.7
MUON_KWARGS = {"adjust_lr_fn": "original"}
# The batch grows by at most this factor, until the optimizer takes at most that share of a step.
MAX_BATCH_GROWTH = 4
MAX_OPTIMIZER_SHARE = 0.05
UNDECAYED_ROLES = ("embedding", "norm", "bias")


class Shape(NamedTuple):
    """A Shape has the best proportions at one width. The depth and the FFN then give way a little to meet a size."""

    n_layers: float
    head_dim: int
    n_kv_heads: int
    ffn_hidden_dim: float


class Rates(NamedTuple):
    """Rates has the optimizer's settings. A role that `lr_factors` leaves out trains at `lr`."""

    lr: float
    lr_factors: dict[str, float]
    embedding_std: float
    beta1: float = 0.9
    beta2: float = 0.95


def shape(width: int) -> Shape:
    """Return the proportions of GPT-3's and Llama 3's ladders: 64 of width for each layer at 125M, and 128 from 8B."""
    width_per_layer = np.interp(math.log2(width), [7, 8.5, 10, 12], [32, 48, 64, 128])
    head_dim = int(np.select([width < 64, width < 256, width < 1280], [16, 32, 64], 128))
    heads = width // head_dim
    kv_heads = heads if heads < 8 or heads % 2 else heads // 2
    if heads >= 16:
        kv_heads = 8
    return Shape(max(2.0, width / float(width_per_layer)), head_dim, kv_heads, 3.25 * width)


def experts(width: int) -> tuple[int, int]:
    """Return the number of experts and how many a token visits: OLMoE's 64 and 8, and fewer in a narrow model."""
    if width < 256:
        return 8, 2
    return (32, 4) if width < 1024 else (64, 8)


def vocab_size(size: int) -> int:
    """Return a power of two that grows as in Tao et al., "Scaling Laws with Vocabulary": 32K ids at 1B."""
    return _power_of_two(8 * size**0.4, 512, 2**17)


def optimal_tokens(active: int, head: int) -> float:
    """Return 20 tokens for each parameter (Hoffmann et al.) that a token is multiplied by, as Porian et al. count."""
    return 20 * (active + head)


def predicted_loss(parameters: float, tokens: float) -> float:
    """Return the loss by the law of Hoffmann et al., as Besiroglu et al. refitted it."""
    return 1.8172 + 482.01 / parameters**0.3478 + 2085.43 / tokens**0.3658


def batch_tokens(tokens: float) -> float:
    """Return a step's tokens. The best batch follows a power of the run's length (Li et al., Step Law)."""
    return 0.5 * tokens**0.6


def seq_len(size: int, tokens: float) -> int:
    """Return the usual 2,048 or 4,096 for a large run. A small one needs several sequences in its batch."""
    return _power_of_two(min(4 * size ** (1 / 3), batch_tokens(tokens) / 12), 32, 4096)


def muon_rates(width: int) -> Rates:
    """Return the rates of modded-nanogpt's tuned baseline. Only the head's falls with the width, as in muP."""
    factors = {"embedding": 10, "head": min(1, 0.2 * 768 / width), "norm": 0.5, "bias": 0.2, "other": 0.2}
    return Rates(0.02, factors | {"router": min(0.2, 0.05 * 768 / width)}, embedding_std=1.0)


def adamw_rates(size: int) -> Rates:
    """Return the rate of OLMo's ladder (Bhagia et al.), which falls with the width."""
    return Rates(min(8e-3, 0.00235 * (size / 108e6) ** (-1 / 3)), {}, embedding_std=0.02)


def weight_decay(lr: float, steps: int, tokens_per_parameter: float) -> float:
    """Return the decay with which the weights average over the best share of the run (Bergsma et al., Power Lines)."""
    share = 1.084 * tokens_per_parameter**-0.527
    return 1 / (lr * max(steps * share, 50))


def warmup_steps(steps: int, optimizer: str) -> int:
    """Return a short warm-up. AdamW needs the longer one, and Llama's 2,000 steps are enough for any run."""
    return min(math.ceil(steps * (0.02 if optimizer == "Muon" else 0.1)), 2000)


def continuing_lr(size: int, is_chat: bool) -> float:
    """Return a fraction of the pretraining rate. At 8B it is near Code Llama's for text, and Alpaca's for chats."""
    return adamw_rates(size).lr / (30 if is_chat else 10)


def continuing_epochs(corpus_tokens: int, is_chat: bool) -> int:
    """Return one epoch for text. Conversations get Alpaca's three, or Tulu's two if there are many."""
    if not is_chat:
        return 1
    return 3 if corpus_tokens < 50e6 else 2


def validation_tokens(tokens: float) -> float:
    """Return a hundredth of the run, within limits that give a steady loss at little cost."""
    return min(max(tokens / 100, 2**16), 2**23)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(value)), least), most)
