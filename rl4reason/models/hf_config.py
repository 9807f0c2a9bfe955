"""Reads a Hugging Face config.json strictly: a field that affects the model is used or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl4reason.models.architecture import Architecture, RopeScaling
from rl4reason.models.hf_fields import positive, refuse_unknown
from rl4reason.models.vision import hf_config as vision_config
from rl4reason.runtime.errors import UserError

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_CLASSES |= vision_config.CLASSES

_SIZES = {
  "vocab_size": "vocab_size",
  "width": "hidden_size",
  "mlp_width": "intermediate_size",
  "layers": "num_hidden_layers",
  "heads": "num_attention_heads",
}
_USED = {
  *_SIZES.values(),
  *("model_type", "architectures", "num_key_value_heads", "head_dim", "max_position_embeddings"),
  *("rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias", "layer_types"),
  *("rope_theta", "rope_scaling", "rope_parameters"),
}
# Fields for features that the decoder lacks, with the value that switches each off.
_FIXED = {
  "hidden_act": "silu",
  "attention_dropout": 0,
  "partial_rotary_factor": 1,
  "use_sliding_window": False,
  "rope_interleaved": False,
  "use_mrope": False,
}


def read_architecture(config: Mapping[str, Any], source: str) -> Architecture:
  """Returns the architecture that `config` describes. `source` names the file in error messages."""
  try:
    return _architecture(config)
  except UserError as error:
    raise UserError(f"{source}: {error}") from None


def _architecture(raw: Mapping[str, Any]) -> Architecture:
  config = {name: value for name, value in raw.items() if value is not None}
  if (family := _family(config)) in vision_config.CLASSES:
    text, vision = vision_config.split_config(config)
    arch = dataclasses.replace(_architecture(text), vision=vision)
    if family == "qwen2_5_vl" and 2 * sum(arch.rope_sections) != arch.head_width:
      raise UserError("the rope's mrope_section must add up to half the width of a head.")
    return arch
  refuse_unknown(config, _USED, _FIXED)
  if other := set(config.get("layer_types", ())) - {"full_attention"}:
    raise UserError(f"layer_types {sorted(other)} are not supported; only full_attention is.")
  sizes = {ours: positive(config, theirs, int) for ours, theirs in _SIZES.items()}
  # Absent fields take the defaults that transformers gives each family.
  # An explicit null for num_key_value_heads means one for each query head, in every family.
  ungrouped = family == "llama" or "num_key_value_heads" in raw
  config = {
    "num_key_value_heads": sizes["heads"] if ungrouped else 32,
    "head_dim": 128 if family == "qwen3" else sizes["width"] // sizes["heads"],
    "max_position_embeddings": 2048 if family == "llama" else 32768,
    "rms_norm_eps": 1e-6,
    **config,
  }
  kv_heads = positive(config, "num_key_value_heads", int)
  if sizes["heads"] % kv_heads:
    raise UserError("num_key_value_heads must divide num_attention_heads.")
  attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
  rope_theta, rope_scaling, rope_sections = _rope(config)
  return Architecture(
    **sizes,
    kv_heads=kv_heads,
    head_width=positive(config, "head_dim", int),
    context=positive(config, "max_position_embeddings", int),
    norm_eps=positive(config, "rms_norm_eps"),
    rope_theta=rope_theta,
    rope_scaling=rope_scaling,
    rope_sections=rope_sections,
    tied_head=bool(config.get("tie_word_embeddings")),
    qkv_bias=family == "qwen2" or attention_bias,
    out_bias=attention_bias,
    mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
    qk_norm=family == "qwen3",
  )


def _family(config: Mapping[str, Any]) -> str:
  family, classes = str(config.get("model_type")), config.get("architectures")
  if family not in _CLASSES or classes not in (None, [_CLASSES[family]]):
    raise UserError(
      f"unsupported architecture {classes or ''} with model_type '{family}'. "
      f"Supported: {', '.join(_CLASSES.values())}."
    )
  return family


def with_both_rope_forms(config: Mapping[str, Any]) -> dict[str, Any]:
  """Adds rope_theta and rope_scaling to a config that has only rope_parameters.

  Transformers 4 ignores the latter, and would silently use its default theta.
  """
  rope = dict(config.get("rope_parameters") or {})
  if "rope_theta" not in rope or config.get("rope_scaling"):
    return dict(config)
  theta = rope.pop("rope_theta")
  is_plain = all(value == "default" for value in rope.values())
  return {**config, "rope_theta": theta} | ({} if is_plain else {"rope_scaling": rope})


def _rope(config: Mapping[str, Any]) -> tuple[float, RopeScaling | None, tuple[int, ...]]:
  """Returns RoPE's theta, its scaling and its multimodal sections.

  Transformers 5 writes rope_parameters, while earlier versions write rope_theta and rope_scaling.
  """
  field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
  if not isinstance(config.get(field, {}), dict):
    raise UserError(f"{field} must be a JSON object.")
  rope = {"rope_theta": config.get("rope_theta", 10_000.0), **config.get(field, {})}
  kind = rope.pop("rope_type", rope.pop("type", "default"))
  sections = tuple(rope.pop("mrope_section", ()))
  if kind not in ("default", "llama3") and not (kind == "mrope" and sections):
    raise UserError(f"{field} of type '{kind}' is not supported; only default and llama3 are.")
  names = [f.name for f in dataclasses.fields(RopeScaling)] if kind == "llama3" else []
  for name in sorted(rope.keys() - {"rope_theta", *names}):
    if name not in _FIXED or rope[name] != _FIXED[name]:
      raise UserError(f"{field}.{name}={rope[name]!r} is not supported.")
  scaling = RopeScaling(*(positive(rope, name) for name in names)) if names else None
  return float(positive(rope, "rope_theta")), scaling, sections
