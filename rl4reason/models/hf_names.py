"""Maps our parameter paths to the tensor names in each family's Hugging Face checkpoints."""

import re

from rl4reason.models.architecture import Architecture

HEAD = "lm_head.weight"

_DECODER = {"embedding": "embed_tokens.weight", "final_norm": "norm", "layers": "layers"}
_DECODER_LAYER = {
  "attention_norm": "input_layernorm",
  "q": "self_attn.q_proj",
  "k": "self_attn.k_proj",
  "v": "self_attn.v_proj",
  "q_norm": "self_attn.q_norm",
  "k_norm": "self_attn.k_norm",
  "out": "self_attn.o_proj",
  "mlp_norm": "post_attention_layernorm",
  "gate": "mlp.gate_proj",
  "up": "mlp.up_proj",
  "down": "mlp.down_proj",
}
_ENCODER = {
  "idefics3": {
    "patch_weight": "model.vision_model.embeddings.patch_embedding.weight",
    "patch_bias": "model.vision_model.embeddings.patch_embedding.bias",
    "positions": "model.vision_model.embeddings.position_embedding.weight",
    "layers": "model.vision_model.encoder.layers",
    "final_norm": "model.vision_model.post_layernorm",
    "connector": "model.connector.modality_projection.proj",
  },
  "qwen2_5_vl": {
    "patch_weight": "visual.patch_embed.proj.weight",
    "layers": "visual.blocks",
    "final_norm": "visual.merger.ln_q",
    "merger": "visual.merger.mlp.0",
    "connector": "visual.merger.mlp.2",
  },
}
_ENCODER_LAYER = {
  "idefics3": _DECODER_LAYER
  | {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2", "out": "self_attn.out_proj"}
  | {"up": "mlp.fc1", "down": "mlp.fc2"},
  "qwen2_5_vl": _DECODER_LAYER
  | {"attention_norm": "norm1", "mlp_norm": "norm2", "qkv": "attn.qkv", "out": "attn.proj"},
}


def their_name(arch: Architecture, path: tuple[str, ...], layer: int | None = None) -> str:
  """Returns the Hugging Face name of the parameter at `path`, or of one `layer` of a stack."""
  if path == ("head",):
    return HEAD
  family = arch.vision.family if arch.vision else ""
  if path[0] == "vision":
    path, prefix, layer_names = path[1:], _ENCODER[family][path[1]], _ENCODER_LAYER[family]
  else:
    outer = "model.text_model" if family == "idefics3" else "model"
    prefix, layer_names = f"{outer}.{_DECODER[path[0]]}", _DECODER_LAYER
  rest = path[1:] if layer is None else (str(layer), layer_names[path[1]], *path[2:])
  return ".".join([prefix, *rest])


def as_published(name: str) -> str:
  """Returns a tensor's name as it is in the published checkpoints.

  Some versions of transformers save Qwen2.5-VL under the different names that it has in memory.
  """
  return re.sub(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.", "", name)
