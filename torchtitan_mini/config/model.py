"""This module defines the [model] table. Its limits are far above any published model, and only catch typos."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from torchtitan_mini.config.section import Section, Text

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_WIDTH = 2**20
MAX_IDS = 2**24
MAX_POSITIONS = 2**30
MAX_TAPS = 64
# Without a tokenizer, the vocabulary is the 256 bytes and an EOS.
BYTES_VOCAB_SIZE = 257

Layers = Annotated[int, Field(ge=0, le=MAX_LAYERS)]
Heads = Annotated[int, Field(gt=0, le=MAX_HEADS)]
Experts = Annotated[int, Field(ge=0, le=MAX_HEADS)]
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Rank = Annotated[int, Field(ge=0, le=MAX_WIDTH)]
Length = Annotated[int, Field(gt=0, le=MAX_POSITIONS)]

LLAMA3_ROPE_FIELDS = {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def llama3_scaling(factor: float) -> dict[str, Any]:
    """Return the whole [model.rope_scaling] table of Llama 3.1, with this factor."""
    return {"rope_type": "llama3", "factor": factor} | LLAMA3_ROPE_FIELDS


class RopeScalingConfig(Section):
    """The [model.rope_scaling] table scales RoPE for a longer context. Its keys are those of transformers."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] | None = None
    """How RoPE is scaled for a longer context, as in transformers. default applies no scaling."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """The factor by which RoPE's frequencies are divided. The shorthand also sets the type llama3, or no scaling if it
    is 1."""
    original_max_position_embeddings: Length | None = None
    """For llama3 and yarn: the context length before scaling. Unset for llama3: 8192."""
    low_freq_factor: PositiveFloat | None = None
    """For llama3: a frequency with fewer rotations than this in the original context is fully scaled. Unset: 1."""
    high_freq_factor: PositiveFloat | None = None
    """For llama3: a frequency with more rotations than this in the original context is not scaled. Unset: 4."""
    beta_slow: PositiveFloat | None = None
    """For yarn: a frequency with fewer rotations than this in the original context is fully scaled. Unset: 1."""
    beta_fast: PositiveFloat | None = None
    """For yarn: a frequency with more rotations than this in the original context is not scaled. Unset: 32."""
    truncate: bool | None = None
    """For yarn: round the ends of the ramp between beta_fast and beta_slow to whole dimensions. Unset: true."""
    attention_factor: PositiveFloat | None = None
    """For yarn: the factor on the cosines and sines. Unset: 1 + 0.1 ln(factor), or from mscale and mscale_all_dim."""
    mscale: NonNegativeFloat | None = None
    """For yarn: the weight of ln(factor) in the numerator of attention_factor. It needs mscale_all_dim."""
    mscale_all_dim: NonNegativeFloat | None = None
    """For yarn: the weight of ln(factor) in the denominator of attention_factor. Latent attention also uses it to scale
    scores."""


class LatentAttentionConfig(Section):
    """The [model.latent_attention] table sets up DeepSeek's multi-head latent attention."""

    kv_lora_rank: Rank | None = None
    """The width of the latent that keys and values are computed from. Above 0 it turns latent attention on, and 0 turns
    it off."""
    q_lora_rank: Rank | None = None
    """The width of the latent that queries are computed from. 0 or unset: queries have no latent."""
    qk_nope_head_dim: Heads | None = None
    """The dimensions of each query and key head that RoPE is not applied to. Unset: 128."""
    qk_rope_head_dim: Heads | None = None
    """The dimensions of each query and key head that RoPE is applied to. All heads share this part of the key. Unset:
    64."""
    v_head_dim: Heads | None = None
    """The width of a value head. Unset: 128."""
    rope_interleave: bool | None = None
    """Rotate adjacent dimensions as pairs, as DeepSeek's weights expect. Unset: true."""


class LinearAttentionConfig(Section):
    """The [model.linear_attention] table sets up Gated DeltaNet, in the layers of the type linear_attention."""

    num_key_heads: Heads | None = None
    """The number of query and key heads. Unset: the flavor's, or model.n_heads."""
    num_value_heads: Heads | None = None
    """The number of value heads, a multiple of num_key_heads. Unset: the flavor's, or num_key_heads."""
    key_head_dim: Heads | None = None
    """The width of a query or key head. Unset: the flavor's, or model.dim / num_key_heads."""
    value_head_dim: Heads | None = None
    """The width of a value head. Unset: the flavor's, or key_head_dim."""
    conv_kernel_dim: Annotated[int, Field(gt=0, le=MAX_TAPS)] | None = None
    """The number of tokens that the short convolution spans. Unset: 4."""
    allow_neg_eigval: bool | None = None
    """Let the strength of a write reach 2 rather than 1, as in OLMo Hybrid, so that the state can change its sign."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of the norm on each head's output. Unset: model.norm_eps, but 1e-5 for olmo_hybrid."""
    norm_placement: Literal["pre", "post", "both"] | None = None
    """Where the norms are in these layers. Unset: as model.norm_placement, but pre for olmo_hybrid."""


class MoEConfig(Section):
    """The [model.moe] table sets up mixture-of-experts layers."""

    num_experts: Experts | None = None
    """The number of routed experts in a sparse layer. Above 0 it makes any family sparse, and 0 makes it dense."""
    top_k: Heads | None = None
    """The number of experts that each token is routed to. Unset: the flavor's, or 2."""
    hidden_dim: Width | None = None
    """The hidden width of one expert. Unset: the flavor's, or model.ffn_hidden_dim."""
    num_shared_experts: Experts | None = None
    """The number of additional experts that process every token."""
    shared_hidden_dim: Rank | None = None
    """The hidden width of a shared expert. 0 or unset: hidden_dim."""
    shared_expert_gate: bool | None = None
    """Multiply the shared experts' output by a learned sigmoid gate for each token, as in Qwen3-Next."""
    first_dense_layers: Layers | None = None
    """The number of layers at the start of the model that have a dense feed-forward network."""
    score_func: Literal["softmax", "sigmoid"] | None = None
    """The function that turns the router's logits into scores. Unset: the flavor's, or softmax."""
    route_norm: bool | None = None
    """Normalize the scores of the chosen experts so that they sum to 1."""
    route_scale: PositiveFloat | None = None
    """The factor by which the scores of the chosen experts are multiplied."""
    num_expert_groups: Heads | None = None
    """Split the experts into this many equal groups. A group is ranked by its two best scores."""
    num_limited_groups: Heads | None = None
    """Route each token only to experts in this many of its best groups."""
    aux_loss_coeff: NonNegativeFloat | None = None
    """The weight of the sequence-wise balance loss. Unset: 0.01, or 0.0001 for deepseek_v3."""
    router_z_loss_coeff: NonNegativeFloat | None = None
    """The weight of the router's z-loss, the mean of logsumexp(router logits) squared. Unset: 0, or 0.001 for olmoe."""
    load_balance_coeff: NonNegativeFloat | None = None
    """How far each expert's bias moves towards an even load after each update. Unset: 0, or 0.001 for deepseek_v3."""


# These keys act only on weights that are drawn at random.
INIT_KEYS = ("model.init_std", "model.init_gain", "model.zero_init")


class ModelConfig(Section):
    """The [model] table names a family and a size. Its other keys override single properties of that model."""

    name: Text = "llama3"
    """A family from docs/reference/families.md, such as llama3 or qwen3, or your own model as package.module:Class."""
    flavor: Text = "debugmodel"
    """The size: debugmodel, or one of the family's published sizes, such as 8B. The keys below override its values."""
    tokenizer_path: Text | None = None
    """A SentencePiece or tiktoken .model file, a tokenizer.json, a folder with one of those, a hub name, or bytes
    (unset)."""
    norm_type: Literal["rmsnorm", "layernorm", "np_layernorm"] = "rmsnorm"
    """The norm that is applied to the hidden states. np_layernorm has no weight."""
    document_masking: bool = False
    """Keep tokens from attending to other documents in the same sequence."""
    dim: Width | None = None
    """The width of the hidden states."""
    n_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] | None = None
    """The number of transformer blocks."""
    n_heads: Heads | None = None
    """The number of query heads."""
    n_kv_heads: Heads | None = None
    """The number of key and value heads. Unset: the flavor's if it uses grouped-query attention, else n_heads."""
    head_dim: Heads | None = None
    """The width of a head. Unset: the flavor's, or dim / n_heads."""
    ffn_hidden_dim: Width | None = None
    """The hidden width of the feed-forward network. Unset: the flavor's, or for debugmodel 8/3 of dim, rounded up to a
    multiple of 256."""
    vocab_size: Annotated[int, Field(gt=0, le=MAX_IDS)] | None = None
    """The number of rows in the embedding. Unset: the published model's, else the tokenizer's."""
    tie_embeddings: bool | None = None
    """Use the embedding as the output head."""
    scale_embeddings: bool | None = None
    """Multiply the embeddings by the square root of dim, as Gemma does."""
    pad_token_id: Annotated[int, Field(ge=-1, le=MAX_IDS)] | None = None
    """A token whose input embedding gets no gradient, as in transformers. -1: no such token. Unset: that of the
    imported model."""
    init_std: PositiveFloat | None = None
    """The standard deviation of the random initial weights. Unset: 0.02."""
    init_gain: PositiveFloat | None = None
    """Use this gain over the square root of the fan-in in place of init_std, for all matrices but the embedding."""
    zero_init: list[Literal["residual", "head"]] = []
    """The weights that start at 0: the projections into the residual stream, the output head, or both."""
    norm_eps: PositiveFloat | None = None
    """The constant that every norm adds to the variance."""
    norm_placement: Literal["pre", "post", "both"] | None = None
    """Normalize each sublayer's input (pre), its output as OLMo 2 does (post), or both as Gemma does."""
    zero_centered_norm: bool | None = None
    """Make each RMSNorm multiply by 1 + weight, as Gemma does, so that weight decay pulls the scale towards 1."""
    qk_norm: Literal["none", "head", "full"] | None = None
    """Apply an RMSNorm to queries and keys: to each head separately (head), or across all heads (full)."""
    query_pre_attn_scalar: NonNegativeFloat | None = None
    """Divide attention scores by the square root of this number. 0: by the square root of head_dim."""
    attention_bias: bool | None = None
    """Add biases to the attention projections."""
    attention_output_bias: bool | None = None
    """Add a bias to attention's output projection. Unset: the same as attention_bias, but false for qwen2."""
    gated_attention: bool | None = None
    """Multiply the output of attention's heads by a learned sigmoid gate, as in Qwen3-Next."""
    mlp_bias: bool | None = None
    """Add biases to the dense feed-forward networks."""
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] | None = None
    """The activation function of the feed-forward network's gate."""
    sliding_window: Annotated[int, Field(ge=0, le=MAX_POSITIONS)] | None = None
    """The number of tokens that a token attends to in a sliding-window layer, including itself. 0: no sliding
    windows."""
    layer_types: list[Literal["full_attention", "sliding_attention", "linear_attention"]] | None = None
    """The kind of each layer: full_attention, sliding_attention or linear_attention, which is Gated DeltaNet. Unset:
    follows from full_attention_interval and sliding_window_pattern."""
    full_attention_interval: Layers | None = None
    """One in every this many layers has attention, and the others have linear attention. 0: no layer is linear."""
    linear_attention_backend: Literal["auto", "fla", "torch"] = "auto"
    """What computes linear attention: flash-linear-attention's kernels (fla), or plain PyTorch (torch). auto: fla if it
    is installed, on a GPU in bfloat16."""
    sliding_window_pattern: Layers | None = None
    """One in every this many layers has full attention, and the others have a sliding window. 0: all layers have a
    window."""
    rope_theta: PositiveFloat | None = None
    """The base of RoPE's frequencies."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each query and key head that RoPE is applied to. Unset: the flavor's, or 1."""
    rope_local_theta: NonNegativeFloat | None = None
    """The base of RoPE's frequencies in sliding-window layers. 0: the same as rope_theta."""
    scale_local_rope: bool | None = None
    """Apply RoPE scaling in sliding-window layers too. Unset: true, except for gemma3 and olmo3."""
    no_rope_layers: list[Literal[0, 1]] | None = None
    """For each layer, 1 if it has RoPE and 0 if not, as in transformers. Unset: follows from no_rope_layer_interval."""
    no_rope_layer_interval: Layers | None = None
    """One in every this many layers has no RoPE. 0: all layers have RoPE."""
    eos_id: Annotated[int, Field(ge=0, le=MAX_IDS)] | None = None
    """The token that ends a document. Unset: the tokenizer's."""
    context_length: Length | None = None
    """The context length that an export declares, if it is above training.seq_len. Unset: that of the initial
    weights."""
    converters: list[str] = []
    """With float8 in this list, the blocks' linear layers run in float8, as set in [quantize.linear.float8]. This needs
    torchao."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for your own model class."""
    rope_scaling: RopeScalingConfig = RopeScalingConfig()
    latent_attention: LatentAttentionConfig = LatentAttentionConfig()
    linear_attention: LinearAttentionConfig = LinearAttentionConfig()
    moe: MoEConfig = MoEConfig()

    @property
    def class_name(self) -> str | None:
        """Return the user's model class as package.module:Class, or None for a built-in family."""
        return self.name if ":" in self.name else None
