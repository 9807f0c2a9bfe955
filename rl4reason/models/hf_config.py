"""Reads a Hugging Face config.json strictly: what would change the model is used or refused."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Any

from rl4reason.models.architecture import Architecture, RopeScaling
from rl4reason.runtime.errors import UserError

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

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
  "is_encoder_decoder": False,
  "add_cross_attention": False,
}
# Fields with no bearing on the logits. The two window sizes matter only with use_sliding_window.
_HARMLESS = (
  *("_*", "*_token_id", "*_version", "*dtype", "transformers.js_config", "unsloth_*", "use_cache"),
  *("initializer_range", "pretraining_tp", "is_llama_config", "tokenizer_class", "name_or_path"),
  *("sliding_window", "max_window_layers", "output_*", "return_dict", "id2label", "label2id"),
  *("attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing"),
)


def read_architecture(config: Mapping[str, Any], source: str) -> Architecture:
  """The architecture that `config` describes; `source` names the file in errors."""
  try:
    return _architecture(config)
  except UserError as error:
    raise UserError(f"{source}: {error}") from None


def _architecture(raw: Mapping[str, Any]) -> Architecture:
  config = {name: value for name, value in raw.items() if value is not None}
  family = _family(config)
  _refuse_unsupported(config)
  sizes = {ours: _positive(config, theirs, int) for ours, theirs in _SIZES.items()}
  # Absent fields take the defaults that transformers gives each family.
  config = {
    "num_key_value_heads": sizes["heads"],
    "head_dim": 128 if family == "qwen3" else sizes["width"] // sizes["heads"],
    "max_position_embeddings": 2048 if family == "llama" else 32768,
    "rms_norm_eps": 1e-6,
    **config,
  }
  kv_heads = _positive(config, "num_key_value_heads", int)
  if sizes["heads"] % kv_heads:
    raise UserError("num_key_value_heads must divide num_attention_heads.")
  attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
  rope_theta, rope_scaling = _rope(config)
  return Architecture(
    **sizes,
    kv_heads=kv_heads,
    head_width=_positive(config, "head_dim", int),
    context=_positive(config, "max_position_embeddings", int),
    norm_eps=_positive(config, "rms_norm_eps"),
    rope_theta=rope_theta,
    rope_scaling=rope_scaling,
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


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
  for name, value in config.items():
    if name in _FIXED:
      if value != _FIXED[name]:
        raise UserError(f"{name}={value!r} is not supported; only {_FIXED[name]!r} is.")
    elif name not in _USED and not any(fnmatch.fnmatchcase(name, ok) for ok in _HARMLESS):
      raise UserError(
        f"the field '{name}' is not supported. If it has no effect on the model's outputs, "
        "delete it from a local copy."
      )
  if other := set(config.get("layer_types", ())) - {"full_attention"}:
    raise UserError(f"layer_types {sorted(other)} are not supported; only full_attention is.")


def _rope(config: Mapping[str, Any]) -> tuple[float, RopeScaling | None]:
  """Transformers 5 writes rope_parameters; earlier versions, rope_theta and rope_scaling."""
  field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
  if not isinstance(config.get(field, {}), dict):
    raise UserError(f"{field} must be a JSON object.")
  rope = {"rope_theta": config.get("rope_theta", 10_000.0), **config.get(field, {})}
  kind = rope.pop("rope_type", rope.pop("type", "default"))
  if kind not in ("default", "llama3"):
    raise UserError(f"{field} of type '{kind}' is not supported; only default and llama3 are.")
  names = [f.name for f in dataclasses.fields(RopeScaling)] if kind == "llama3" else []
  for name in sorted(rope.keys() - {"rope_theta", *names}):
    if name not in _FIXED or rope[name] != _FIXED[name]:
      raise UserError(f"{field}.{name}={rope[name]!r} is not supported.")
  scaling = RopeScaling(*(_positive(rope, name) for name in names)) if names else None
  return float(_positive(rope, "rope_theta")), scaling


def _positive(config: Mapping[str, Any], name: str, kind: Any = int | float) -> Any:
  value = config.get(name)
  if not isinstance(value, kind) or isinstance(value, bool) or not value > 0:
    whole = "whole " if kind is int else ""
    raise UserError(f"{name} must be a positive {whole}number, not {value!r}.")
  return value
