"""Qwen3-Next has Gated DeltaNet in three layers of four, gated attention in the rest, and a gated shared expert."""

from torchtitan_mini.model.args import ModelArgs, dotted
from torchtitan_mini.model.families import qwen3
from torchtitan_mini.model.families.family import (
    ATTENTION_BIAS,
    DEBUG_MODEL,
    LINEAR_ATTENTION,
    Family,
    Keys,
    layer_types,
    read_hybrid_layers,
    sized,
)

SWITCHES: Keys = {"qk_norm": "head", "zero_centered_norm": True, "gated_attention": True}
BASE: Keys = dict(rope_theta=1e7, norm_eps=1e-6, partial_rotary_factor=0.25, full_attention_interval=4)
FIELDS = ATTENTION_BIAS | LINEAR_ATTENTION | {"partial_rotary_factor": "partial_rotary_factor"}
SPARSE_FIELDS = {
    "moe.num_experts": "num_experts",
    "moe.top_k": "num_experts_per_tok",
    "moe.hidden_dim": "moe_intermediate_size",
}
DEFAULTS: Keys = dict(head_dim=256, partial_rotary_factor=0.25, linear_conv_kernel_dim=4)
DEFAULTS |= dict(linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128)
SPARSE_DEFAULTS = dict(num_key_value_heads=2, moe_intermediate_size=512, shared_expert_intermediate_size=512)
SHARED_EXPERT: Keys = {"moe.num_shared_experts": 1, "moe.shared_expert_gate": True}
# transformers' classes ignore these fields, and other engines do not.
ONLY: Keys = {"attn_output_gate": True, "output_gate_type": "swish", "use_sliding_window": False}
WORDS = {"wg": "q_proj", "shared_experts": "shared_expert", "shared_expert_gate": "shared_expert_gate"}
LINEAR_WORDS = {"attention": "linear_attn", "head_norm": "norm", "wo": "out_proj"}
LINEAR_WORDS |= dict.fromkeys(["q_conv", "k_conv", "v_conv"], "conv1d")


def linear_heads(key_heads: int, value_heads: int, width: int) -> Keys:
    """Return the keys of [model.linear_attention] for heads whose keys and values have the same width."""
    table = dict(num_key_heads=key_heads, num_value_heads=value_heads, key_head_dim=width, value_head_dim=width)
    return dotted({"linear_attention": table})


def experts(number: int, top_k: int, width: int) -> Keys:
    """Return the keys of [model.moe] for these experts and one gated shared expert."""
    table = dict(num_experts=number, top_k=top_k, hidden_dim=width, route_norm=True)
    return dotted({"moe": table}) | SHARED_EXPERT


def read_shared_expert(config: Keys) -> Keys:
    return SHARED_EXPERT | {"moe.shared_hidden_dim": config["shared_expert_intermediate_size"]}


def write_layers(args: ModelArgs) -> Keys:
    """Return the fields that list the layers and give the shared expert's width."""
    fields: Keys = {"layer_types": layer_types(args)}
    if args.moe and args.moe.shared_width:
        fields["shared_expert_intermediate_size"] = args.moe.shared_width
    return fields


def row_groups(args: ModelArgs) -> dict[str, int]:
    """Return the number of row groups in each of transformers' fused projections.

    Each head's query is followed by its gate. In Qwen3-Next, the linear layers' projections go by key head too.
    """
    key_heads = args.linear_attention.num_key_heads if args.linear_attention else 1
    return {"q_proj": args.n_heads, "in_proj_qkvz": key_heads, "in_proj_ba": key_heads}


DEBUG: Keys = DEBUG_MODEL | BASE | linear_heads(8, 16, 16) | {"n_layers": 4}
SPARSE_DEBUG = DEBUG | experts(8, 2, 128)
PUBLISHED = BASE | {"head_dim": 256}

QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    "Qwen/Qwen3-Next-80B-A3B-Instruct",
    {
        "debugmodel": SPARSE_DEBUG,
        "80B-A3B": sized(
            PUBLISHED | linear_heads(16, 32, 128) | experts(512, 10, 512), 2048, 48, 16, 2, 5120, vocab_size=151_936
        ),
    },
    switches=SWITCHES,
    fields=FIELDS | SPARSE_FIELDS | {"moe.route_norm": "norm_topk_prob"},
    defaults=DEFAULTS | SPARSE_DEFAULTS | dict(num_experts=512, num_experts_per_tok=10, norm_topk_prob=True),
    only=ONLY | {"decoder_sparse_step": 1},
    read=lambda config: read_hybrid_layers(config) | read_shared_expert(config) | qwen3.read_dense_layers(config),
    write=lambda args: write_layers(args) | qwen3.write_dense_layers(args),
    words=WORDS,
    linear_words=LINEAR_WORDS
    | dict.fromkeys(["wq", "wk", "wv", "wz"], "in_proj_qkvz")
    | dict.fromkeys(["wb", "wa"], "in_proj_ba"),
    row_groups=row_groups,
    upcycling_keys=SHARED_EXPERT,
)
