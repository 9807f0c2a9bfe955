"""The names that Hugging Face's files give to our weights."""

import re
from collections.abc import Iterator
from typing import Any

from rl4reason.models.architecture import Architecture
from rl4reason.models.hf.families import FAMILIES, decoder_family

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
  "qkv": "self_attn.qkv_proj",
  "gate_up": "mlp.gate_up_proj",
  "shared_gate": "mlp.shared_expert_gate.weight",
  "experts.router": "mlp.gate.weight",
  **{f"experts.{name}": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")},
  "delta.qkv": "linear_attn.in_proj_qkv",
  "delta.gate": "linear_attn.in_proj_z",
  "delta.write": "linear_attn.in_proj_b",
  "delta.decay": "linear_attn.in_proj_a",
  "delta.decay_bias": "linear_attn.dt_bias",
  "delta.log_decay": "linear_attn.A_log",
  "delta.convolution": "linear_attn.conv1d.weight",
  "delta.norm": "linear_attn.norm",
  "delta.out": "linear_attn.out_proj",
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
  "qwen3_vl": {
    "patch_weight": "model.visual.patch_embed.proj.weight",
    "patch_bias": "model.visual.patch_embed.proj.bias",
    "positions": "model.visual.pos_embed.weight",
    "layers": "model.visual.blocks",
    "final_norm": "model.visual.merger.norm",
    "merger": "model.visual.merger.linear_fc1",
    "connector": "model.visual.merger.linear_fc2",
    "deep_norm": "model.visual.deepstack_merger_list.{}.norm",
    "deep_merger": "model.visual.deepstack_merger_list.{}.linear_fc1",
    "deep_connector": "model.visual.deepstack_merger_list.{}.linear_fc2",
  },
}
_ENCODER_LAYER = {
  "idefics3": _DECODER_LAYER
  | {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2", "out": "self_attn.out_proj"}
  | {"up": "mlp.fc1", "down": "mlp.fc2"},
  "qwen2_5_vl": _DECODER_LAYER
  | {"attention_norm": "norm1", "mlp_norm": "norm2", "qkv": "attn.qkv", "out": "attn.proj"},
}
_ENCODER_LAYER["qwen3_vl"] = _ENCODER_LAYER["qwen2_5_vl"] | {
  "up": "mlp.linear_fc1",
  "down": "mlp.linear_fc2",
}


def their_name(arch: Architecture, path: tuple[str, ...], index: int | None = None) -> str:
  """Returns the published name of the parameter at `path`, or of entry `index` of its stack."""
  if path == ("head",):
    return HEAD
  if path[0] == "vision":
    assert arch.vision
    path, layer_names = path[1:], _ENCODER_LAYER[arch.vision.family]
    key, number = re.sub(r"_\d+", "", path[0]), re.sub(r"\D", "", path[0])
    prefix = _ENCODER[arch.vision.family][key].format(number)
  else:
    prefix = f"{FAMILIES[arch.family].prefix}.{_DECODER[path[0]]}"
    layer_names = _DECODER_LAYER | dict(decoder_family(arch.family).names)
    if index is not None and arch.period > 1:
      path, index = path[1:], index * arch.period + int(path[1].rpartition("_")[2])
  if index is None:
    return ".".join([prefix, *path[1:]])
  end = 2 if path[1] in layer_names else 3
  return ".".join([prefix, str(index), layer_names[".".join(path[1:end])], *path[end:]])


def tensor_entries(arch: Architecture, flat: Any) -> Iterator[tuple[str, tuple[str, ...], Any]]:
  """Yields each tensor's name, its path in the flattened weights, and its index into that array."""
  for path, x in flat.items():
    if "layers" in path:
      yield from ((their_name(arch, path, i), path, i) for i in range(x.shape[0]))
    else:
      yield their_name(arch, path), path, ...


def as_published(arch: Architecture, name: str) -> str:
  """Returns a tensor's name as it is in the family's published checkpoints.

  Some versions of transformers save a model under the different names that it has in memory.
  """
  if FAMILIES[arch.family].prefix == "model.language_model":
    return name
  return re.sub(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.", "", name)


def in_memory(arch: Architecture, name: str) -> str:
  """Returns a weight's name as PEFT knows it, which for Qwen2.5-VL differs from its file's."""
  if arch.family != "qwen2_5_vl":
    return name
  is_visual = name.startswith("visual.")
  return f"model.{name}" if is_visual else name.replace("model.", "model.language_model.", 1)
