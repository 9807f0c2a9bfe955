"""Reads a Hugging Face config.json into an `Architecture`, or refuses it by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl4reason.models.architecture import Architecture, Experts, LayerKind, Recurrence, Rope
from rl4reason.models.hf.families import FAMILIES
from rl4reason.models.hf.fields import positive, refuse_unknown
from rl4reason.models.hf.rope import read_rope
from rl4reason.models.hf.vision_config import split_config
from rl4reason.runtime.errors import UserError

MAX_LAYERS = 4096

_SIZES = {
  "vocab_size": "vocab_size",
  "width": "hidden_size",
  "layers": "num_hidden_layers",
  "heads": "num_attention_heads",
}
# The fields that every family reads, with Llama's defaults.
_COMMON: dict[str, Any] = {
  **dict.fromkeys([*_SIZES.values(), "intermediate_size", "num_key_value_heads", "head_dim"]),
  **dict.fromkeys(
    ["model_type", "architectures", "layer_types", "rope_scaling", "rope_parameters"]
  ),
  "max_position_embeddings": 2048,
  "rms_norm_eps": 1e-6,
  "rope_theta": 10_000.0,
  "tie_word_embeddings": False,
}
# A null in these means "as many as the heads", "the width over the heads" and "no window".
_NULLABLE = "num_key_value_heads", "head_dim", "sliding_window"
# Fields for features that a family lacks, with the value that switches each off.
_FIXED = {
  "hidden_act": "silu",
  "attention_dropout": 0,
  "partial_rotary_factor": 1,
  **dict.fromkeys(["use_sliding_window", "rope_interleaved", "use_mrope"], False),
  **dict.fromkeys(["attention_bias", "mlp_bias", "lm_head_bias"], False),
}
_RECURRENCE = (
  *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
  *("linear_value_head_dim", "linear_conv_kernel_dim"),
)


def read_architecture(config: Mapping[str, Any], source: str) -> Architecture:
  """Returns the architecture that `config` describes. `source` names the file in error messages."""
  try:
    return _architecture(config)
  except UserError as error:
    raise UserError(f"{source}: {error}") from None


def _architecture(raw: Mapping[str, Any], *, is_part: bool = False) -> Architecture:
  given = {name: value for name, value in raw.items() if value is not None}
  name, classes = str(raw.get("model_type")), raw.get("architectures")
  family = FAMILIES.get(name)
  if not family or not (
    is_part or (family.architecture and classes in (None, [family.architecture]))
  ):
    supported = ", ".join(x.architecture for x in FAMILIES.values() if x.architecture)
    raise UserError(
      f"unsupported architecture {classes or ''} with model_type '{name}'. Supported: {supported}."
    )
  if family.text:
    text, vision = split_config(given)
    arch = dataclasses.replace(_architecture(text, is_part=True), vision=vision, family=name)
    if vision.family == "qwen2_5_vl" and not arch.has_position_axes:
      raise UserError("the rope needs an mrope_section.")
    return arch

  defaults = _COMMON | dict(family.defaults)
  if "num_experts" in defaults and "num_local_experts" in given:
    given["num_experts"] = given.pop("num_local_experts")
  if family.traits.get("qkv_bias"):  # It has that bias, whatever these say.
    given |= {"attention_bias": False, "mlp_bias": False}
  fixed = {key: x for key, x in (_FIXED | dict(family.fixed)).items() if key not in defaults}
  refuse_unknown(given, defaults, fixed)
  given |= {key: raw[key] for key in _NULLABLE if key in raw}
  config = {
    key: x for key, default in defaults.items() if (x := given.get(key, default)) is not None
  }
  return Architecture(**_sizes(config) | _scales(config) | dict(family.traits), family=name)


def _sizes(config: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the fields of `Architecture` that give the shapes of its weights and its layers."""
  sizes = {ours: positive(config, theirs, int) for ours, theirs in _SIZES.items()}
  if sizes["layers"] > MAX_LAYERS:
    raise UserError(f"num_hidden_layers may be at most {MAX_LAYERS}.")
  kv_heads = positive({"num_key_value_heads": sizes["heads"], **config}, "num_key_value_heads", int)
  if sizes["heads"] % kv_heads:
    raise UserError("num_key_value_heads must divide num_attention_heads.")
  widths = ["shared_expert_intermediate_size", "shared_intermediate_size"]
  widths += ["intermediate_size"] * ("num_experts" not in config)
  dense = next((name for name in widths if name in config or name == "intermediate_size"), None)
  sizes |= {
    "mlp_width": positive(config, dense, int) if dense else 0,
    "kv_heads": kv_heads,
    "head_width": _head_width(config),
    "tied_head": bool(config["tie_word_embeddings"]),
    "qkv_bias": bool(config.get("attention_bias")),
    "out_bias": bool(config.get("attention_bias")),
    "mlp_bias": bool(config.get("mlp_bias")),
  }
  if "num_experts" in config:
    names = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
    count, active, width = (positive(config, name, int) for name in names)
    if active > count:
      raise UserError("num_experts_per_tok must be at most num_experts.")
    sizes["experts"] = Experts(count, active, width, bool(config.get("norm_topk_prob", True)))
  if _RECURRENCE[0] in config:
    sizes["recurrence"] = found = Recurrence(*(positive(config, x, int) for x in _RECURRENCE))
    if found.value_heads % found.key_heads or found.taps < 2:
      raise UserError(f"{_RECURRENCE[0]} must divide {_RECURRENCE[1]}, with a kernel of 2 or more.")
  return sizes | _layers(config, sizes["layers"])


def _head_width(config: Mapping[str, Any]) -> int:
  usual = config["hidden_size"] // config["num_attention_heads"]
  return positive({"head_dim": usual, **config}, "head_dim", int)


def _layers(config: Mapping[str, Any], count: int) -> dict[str, Any]:
  """Returns each layer's kind, with the RoPEs, the window and the context that go with those."""
  other = "linear_attention" if "full_attention_interval" in config else "full_attention"
  other = "sliding_attention" if "sliding_window" in config else other
  every = {"sliding_window_pattern", "full_attention_interval"} & config.keys()
  interval = positive(config, every.pop(), int) if every else count + 1
  usual = [other if (i + 1) % interval else "full_attention" for i in range(count)]
  types = ["full_attention" if x == "attention" else x for x in config.get("layer_types", usual)]
  if unknown := set(map(str, types)) - {"full_attention", other}:
    raise UserError(f"layer_types {sorted(unknown)} are not supported for this family.")
  has_rope = [config.get("position_embedding_type", "rope") == "rope"] * count
  if "no_rope_layer_interval" in config:
    gap = positive(config, "no_rope_layer_interval", int)
    has_rope = config.get("no_rope_layers") or [(i + 1) % gap for i in range(count)]
  if min(len(types), len(has_rope)) < count:
    raise UserError("layer_types and no_rope_layers must have an entry for each layer.")

  full, context = read_rope(config, _head_width(config), is_sliding=False)
  sliding, _ = read_rope(config, _head_width(config), is_sliding=True)
  ropes, kinds = dict[Rope, int](), []
  for kind, is_rotated in zip(types[:count], has_rope, strict=False):
    is_sliding = kind == "sliding_attention"
    rope = (sliding if is_sliding else full) if is_rotated else Rope(speeds=(0.0,))
    kinds.append(
      LayerKind(kind == "linear_attention", is_sliding, ropes.setdefault(rope, len(ropes)))
    )
  window = positive(config, "sliding_window", int) if "sliding_attention" in types else context
  return {
    "kinds": tuple(kinds[:1] if len(set(kinds)) == 1 else kinds),
    "ropes": tuple(ropes),
    "window": window if window < context else None,
    "context": context,
  }


def _scales(config: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the constants that multiply activations. Only Granite and Gemma have any but 1."""
  scales, root = {"norm_eps": positive(config, "rms_norm_eps")}, _head_width(config) ** 0.5
  if "logits_scaling" in config:
    scales["embedding_scale"] = positive(config, "embedding_multiplier")
    scales["query_scale"] = root * positive(config, "attention_multiplier")
    scales["residual_scale"] = positive(config, "residual_multiplier")
    scales["logit_scale"] = 1 / positive(config, "logits_scaling")
  if "query_pre_attn_scalar" in config:
    scales["embedding_scale"] = config["hidden_size"] ** 0.5
    scales["query_scale"] = root * positive(config, "query_pre_attn_scalar") ** -0.5
  return scales
