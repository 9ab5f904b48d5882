"""This module has the numbers of a good run, as pure functions. Each comes with its source.

"Measured" refers to small runs on Python code and on an English dictionary: widths of 32 to 192, 2 to 6 layers, and
250 to 1,000 steps. Their best values are joined to published ones by power laws, which no large run has checked here.
"""

import math
from typing import NamedTuple

import numpy as np

# Measured: Qwen3's norms on queries and keys lower the loss by 1% at these rates.
FAMILY = "qwen3"
OPTIMIZERS = ("Muon", "AdamW")
# Measured: a gain of 0.3 beats 0.6 and 1, and a head of zeros beats a random one. Zero projections do not help.
INIT_GAIN = 0.3
EMBEDDING_STD = 0.3
ZERO_INIT = ("head",)
# Measured: 0.4 to 0.7 are equally good. modded-nanogpt decays over the last 70%.
DECAY_RATIO = 0.6
# With this scaling, an update changes a layer's output as much at any width (Bernstein and Newhouse).
MUON_KWARGS = {"adjust_lr_fn": "original"}
# The batch grows by at most this factor, until the optimizer takes at most that share of a step.
MAX_BATCH_GROWTH = 4
MAX_OPTIMIZER_SHARE = 0.05
UNDECAYED_ROLES = ("embedding", "norm", "bias")
USUAL_WEIGHT_DECAY = 0.1
# The rates were measured at this length, and only longer runs get lower ones.
MEASURED_STEPS = 500


class Shape(NamedTuple):
    """A Shape has the best proportions at one width. The depth and the FFN then give way a little to meet a size."""

    n_layers: float
    head_dim: int
    n_kv_heads: int
    ffn_hidden_dim: float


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


def rope_theta(seq_len: int) -> float:
    """Return RoPE's base. It joins the measured 1,000 at a length of 128 to Llama 3's 500,000 at 8,192."""
    return 0.7 * seq_len**1.5


def muon_lr(n_layers: int, steps: int) -> float:
    """Return Muon's rate, which is the same at any width.

    The measured 0.04 falls with depth and length to 0.02 at 12 layers and 3,000 steps, which is nanochat's.
    """
    return 0.04 * (n_layers / 2) ** -0.25 * _lengthening(steps) ** -0.15


def adamw_lr(size: int) -> float:
    """Return the matrices' rate in OLMo's ladder (Bhagia et al.), up to the measured best of the smallest models."""
    return min(6e-3, 0.00235 * (size / 108e6) ** (-1 / 3))


def role_lrs(width: int, steps: int, optimizer: str) -> dict[str, float]:
    """Return Adam's rate for each role other than the blocks' matrices.

    The head's falls with the width as in muP, from the measured 0.04 at 64 to modded-nanogpt's 0.003 at 768. Routers
    get about OLMoE's rate at its width. Without decay a parameter drifts by its rate times the root of the steps, so
    the other rates fall by that root. Beside AdamW's slower matrices, half of each was measured.
    """
    scale = 1 if optimizer == "Muon" else 0.5
    by_width = scale / width * _lengthening(steps) ** -0.15
    by_drift = scale * _lengthening(steps) ** -0.5
    gains = dict.fromkeys(["norm", "bias", "other"], 0.005 * by_drift)
    return {"embedding": 0.2 * by_drift, "head": 2.5 * by_width, "router": 0.8 * by_width} | gains


def betas(steps: int, optimizer: str) -> tuple[float, float]:
    """Return Adam's betas. Beside Muon, the first rises from the measured 0.5 of a short run to nanochat's 0.8."""
    if optimizer != "Muon":
        return 0.9, 0.95
    return float(np.interp(math.log2(_lengthening(steps)), [0, 3], [0.5, 0.8])), 0.95


def weight_decay(lr: float, steps: int, tokens_per_parameter: float) -> float:
    """Return the decay with which the weights average over the best share of the run (Bergsma et al., Power Lines).

    Measured: an average over fewer than 1,000 steps does harm.
    """
    share = 1.084 * tokens_per_parameter**-0.527
    return 1 / (lr * max(steps * share, 1000))


def role_weight_decay(role: str, lr_factor: float, decay: float) -> float:
    """Return a role's weight decay, where the matrices have `decay`.

    At the low rates of a large model's head and routers, the matrices' decay would do nothing. They get Llama's, unless
    that would shrink them faster than the matrices.
    """
    if role in UNDECAYED_ROLES:
        return 0.0
    return USUAL_WEIGHT_DECAY if lr_factor * USUAL_WEIGHT_DECAY <= decay < USUAL_WEIGHT_DECAY else decay


def warmup_steps(steps: int, optimizer: str) -> int:
    """Return the warm-up. Muon was measured to need about 15 steps. AdamW needs more, up to Llama's 2,000."""
    tenth = math.ceil(steps / 10)
    return min(tenth, 15 + steps // 200 if optimizer == "Muon" else 2000)


def continuing_lr(size: int, is_chat: bool, tokens_per_step: float) -> float:
    """Return a gentle rate. For chats it is Alpaca's 2e-5 at 8B, and rises to about SmolLM2's in small models.

    Little data makes a small batch, whose noise would undo the pretraining. The rate then falls by the batch's root.
    """
    chat_lr = 2e-5 * (size / 8e9) ** -0.5
    lr = min(chat_lr if is_chat else 3 * chat_lr, 0.4 * adamw_lr(size))
    usual_batch = min(batch_tokens(optimal_tokens(size, 0)) / 4, 2**16)
    return lr * math.sqrt(min(tokens_per_step / usual_batch, 1))


def continuing_epochs(corpus_tokens: int, is_chat: bool) -> int:
    """Return one epoch for text. Conversations get Alpaca's three, or Tulu's two if there are many."""
    if not is_chat:
        return 1
    return 3 if corpus_tokens < 50e6 else 2


def validation_tokens(tokens: float) -> float:
    """Return a hundredth of the run, within limits that give a steady loss at little cost."""
    return min(max(tokens / 100, 2**16), 2**23)


def _lengthening(steps: int) -> float:
    return max(steps / MEASURED_STEPS, 1)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(value)), least), most)
