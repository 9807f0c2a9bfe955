"""The model families: the fields of their configs, their layers, and their weights' names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Family:
  """A `model_type` of transformers.

  Attributes:
    architecture: the name of its class.
    defaults: the fields that it reads beside the common ones, with transformers' defaults.
    fixed: the fields that are supported with only one value, and that value.
    traits: the fields of `Architecture` that all its models have.
    names: the names of a layer's weights, where they differ from Llama's.
    experts: how its published files hold the experts. "apart" is a tensor for each. "fused" joins
      them all, with gate and up in one, and "transposed" is that with [in, out] matrices.
    text: for a model with an image encoder, the family of its decoder.
    encoder: for such a model, the `Vision.family` of its encoder.
    prefix: where its published files hold the decoder's weights.
  """

  architecture: str
  defaults: Mapping[str, Any] = field(default_factory=dict)
  fixed: Mapping[str, Any] = field(default_factory=dict)
  traits: Mapping[str, Any] = field(default_factory=dict)
  names: Mapping[str, str] = field(default_factory=dict)
  experts: Literal["apart", "fused", "transposed"] = "apart"
  text: str | None = None
  encoder: Literal["idefics3", "qwen2_5_vl", "qwen3_vl"] | None = None
  prefix: str = "model"


_BIASES = {"attention_bias": False, "mlp_bias": False}
_MULTIPLIERS = dict.fromkeys(
  ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)
_NORMS_AFTER = {
  "attention_out_norm": "post_attention_layernorm",
  "mlp_norm": "pre_feedforward_layernorm",
  "mlp_out_norm": "post_feedforward_layernorm",
}
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
_QWEN3 = _QWEN | {"attention_bias": False, "head_dim": 128}
_QWEN3_TRAITS = {"qk_norm": "each_head"}
_QWEN3_VL = {"max_position_embeddings": 128_000, "rope_theta": 5e5, "mrope_section": (24, 20, 20)}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_QWEN3_5 = _QWEN3 | {
  "head_dim": 256,
  "num_key_value_heads": 4,
  "full_attention_interval": 4,
  "partial_rotary_factor": 0.25,
  "mrope_section": (11, 11, 10),
  "linear_conv_kernel_dim": 4,
  "linear_num_key_heads": 16,
  "linear_num_value_heads": 32,
  "linear_key_head_dim": 128,
  "linear_value_head_dim": 128,
}
_QWEN3_5_FIXED = _ALL_SPARSE | {"attn_output_gate": True}
_QWEN3_5_TRAITS = _QWEN3_TRAITS | {"norm_offset": 1.0, "gated_attention": True}
_SHARED_EXPERT = {name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}

FAMILIES = {
  "llama": Family("LlamaForCausalLM", _BIASES),
  "mistral": Family(
    "MistralForCausalLM",
    {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
  ),
  "smollm3": Family(
    "SmolLM3ForCausalLM",
    _BIASES
    | {"num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6}
    | {"tie_word_embeddings": True, "no_rope_layers": None, "no_rope_layer_interval": 4},
  ),
  "granite": Family("GraniteForCausalLM", _BIASES | _MULTIPLIERS),
  "granitemoehybrid": Family(
    "GraniteMoeHybridForCausalLM",
    {"attention_bias": False, "shared_intermediate_size": 1024, "position_embedding_type": "nope"}
    | {"layer_types": ["mamba"], "time_step_limit": None, "num_experts_per_tok": 0, **_MULTIPLIERS},
    fixed={"num_local_experts": 0, "normalization_function": "rmsnorm"},
    traits={"fused_gate_up": True},
    names={"gate_up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"},
  ),
  "phi3": Family(
    "Phi3ForCausalLM",
    {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1.0},
    fixed={"resid_pdrop": 0, "embd_pdrop": 0, "full_attn_mod": 1, "interpolate_factor": 1},
    traits={"fused_qkv": True, "fused_gate_up": True},
  ),
  "gemma3_text": Family(
    "Gemma3ForCausalLM",
    {"attention_bias": False, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6}
    | {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "sliding_window": 4096}
    | {"sliding_window_pattern": 6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256},
    fixed={"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False},
    traits={"norms": "both", "norm_offset": 1.0, "qk_norm": "each_head", "activation": "gelu"},
    names=_NORMS_AFTER,
  ),
  "olmo3": Family(
    "Olmo3ForCausalLM",
    {"attention_bias": False, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {"sliding_window": 4096, "sliding_window_pattern": 4},
    traits={"norms": "after", "qk_norm": "all_heads"},
    names=_NORMS_AFTER,
  ),
  "qwen2": Family("Qwen2ForCausalLM", _QWEN, traits={"qkv_bias": True}),
  "qwen3": Family("Qwen3ForCausalLM", _QWEN3, traits=_QWEN3_TRAITS),
  "qwen3_moe": Family(
    "Qwen3MoeForCausalLM",
    _QWEN3 | _EXPERTS | {"num_key_value_heads": 4, "head_dim": None, "norm_topk_prob": False},
    fixed=_ALL_SPARSE,
    traits=_QWEN3_TRAITS,
  ),
  "qwen3_5_text": Family("Qwen3_5ForCausalLM", _QWEN3_5, _QWEN3_5_FIXED, _QWEN3_5_TRAITS),
  "qwen3_5_moe_text": Family(
    "Qwen3_5MoeForCausalLM",
    _QWEN3_5
    | {"num_experts": 256, "num_experts_per_tok": 8, "num_key_value_heads": 2}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    _QWEN3_5_FIXED,
    _QWEN3_5_TRAITS,
    names=_SHARED_EXPERT,
    experts="fused",
  ),
  # These two are the decoders of Qwen3-VL, and have no class of their own.
  "qwen3_vl_text": Family("", _QWEN3 | _QWEN3_VL, traits=_QWEN3_TRAITS),
  "qwen3_vl_moe_text": Family(
    "",
    _QWEN3
    | _QWEN3_VL
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"num_key_value_heads": 16, "head_dim": None},
    fixed=_ALL_SPARSE,
    traits=_QWEN3_TRAITS,
    experts="transposed",
  ),
  "idefics3": Family(
    "Idefics3ForConditionalGeneration", text="llama", encoder="idefics3", prefix="model.text_model"
  ),
  "qwen2_5_vl": Family("Qwen2_5_VLForConditionalGeneration", text="qwen2", encoder="qwen2_5_vl"),
  **{
    name: Family(
      f"{title}ForConditionalGeneration",
      text=f"{name}_text",
      encoder="qwen3_vl",
      prefix="model.language_model",
    )
    for name, title in [
      ("qwen3_vl", "Qwen3VL"),
      ("qwen3_vl_moe", "Qwen3VLMoe"),
      ("qwen3_5", "Qwen3_5"),
      ("qwen3_5_moe", "Qwen3_5Moe"),
    ]
  },
}


def decoder_family(name: str) -> Family:
  """Returns the family of a model's decoder, which for a text model is its own."""
  return FAMILIES[FAMILIES[name].text or name]
