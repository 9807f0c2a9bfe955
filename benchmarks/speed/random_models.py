"""A Qwen3.5 and a Qwen3-MoE of about 100M random weights, in the proportions of published ones."""

from typing import Any

import jax

from rl4reason.devices.mesh import make_mesh
from rl4reason.models.config import ModelConfig
from rl4reason.models.decoder import Decoder
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.loading import tokenizer_of
from rl4reason.models.model import Model
from rl4reason.models.weights import init_params

_COMMON = {"vocab_size": 49_152, "hidden_size": 512, "tie_word_embeddings": True, "eos_token_id": 0}
CONFIGS: dict[str, dict[str, Any]] = {
  "qwen3_5": {
    **_COMMON,
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 16,
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
  },
  "qwen3_moe": {
    **_COMMON,
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
  },
}


def random_model(name: str, **changes: Any) -> Model:
  """Returns one of `CONFIGS`, with SmolLM2's tokenizer. `changes` replace fields of its config."""
  config, mesh = CONFIGS[name] | changes, make_mesh()
  arch = read_architecture(config, name)
  variables = {"params": init_params(arch, mesh, jax.random.key(0))}
  tokenizer = tokenizer_of(ModelConfig("HuggingFaceTB/SmolLM2-135M"))
  return Model(Decoder(arch), variables, tokenizer, mesh, config, {})
