"""The config.json of a few published models, so that plans and benchmarks need no network."""

from typing import Any


def _qwen2(vocab: int, width: int, mlp: int, layers: int, heads: int, kv: int) -> dict[str, Any]:
  return {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": vocab,
    "hidden_size": width,
    "intermediate_size": mlp,
    "num_hidden_layers": layers,
    "num_attention_heads": heads,
    "num_key_value_heads": kv,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
  }


HF_CONFIGS = {
  "Qwen/Qwen2.5-0.5B": _qwen2(151_936, 896, 4864, 24, 14, 2)
  | {"tie_word_embeddings": True, "max_position_embeddings": 32_768},
  "Qwen/Qwen2.5-1.5B": _qwen2(151_936, 1536, 8960, 28, 12, 2) | {"tie_word_embeddings": True},
  "Qwen/Qwen2.5-7B": _qwen2(152_064, 3584, 18_944, 28, 28, 4),
  "Qwen/Qwen2.5-32B": _qwen2(152_064, 5120, 27_648, 64, 40, 8),
  "Qwen/Qwen2.5-VL-7B-Instruct": _qwen2(152_064, 3584, 18_944, 28, 28, 4)
  | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280},
  },
}
