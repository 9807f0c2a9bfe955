"""Reads a Hugging Face config.json strictly: a field that affects the model is used or refused."""

import dataclasses
import fnmatch
from collections.abc import Container, Mapping
from typing import Any

from rl4reason.models.architecture import Architecture, RopeScaling, Vision
from rl4reason.runtime.errors import UserError

# Fields with no bearing on the logits. The two window sizes matter only with use_sliding_window.
_HARMLESS = (
  *("_*", "*_token_id", "*_version", "*dtype", "transformers.js_config", "unsloth_*", "use_cache"),
  *("initializer_range", "pretraining_tp", "is_llama_config", "tokenizer_class", "name_or_path"),
  *("sliding_window", "max_window_layers", "output_*", "return_dict*", "id2label", "label2id"),
  *("attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing"),
  # Transformers 4 writes its defaults into a nested config.
  *("*_penalty", "*_ngram_size", "num_beam*", "num_return_sequences", "m??_length", "top_?"),
  *("typical_p", "temperature", "do_sample", "early_stopping", "remove_invalid_values"),
  *("tf_legacy_loss", "torchscript", "use_bfloat16", "is_decoder", "tie_encoder_decoder"),
)
# Fields for features that we lack, with the value that switches each off.
_OFF = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}

CLASSES = {
  "idefics3": "Idefics3ForConditionalGeneration",
  "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
}
# Maps each field of `Vision` to its name in config.json and to its default in transformers.
_FIELDS: dict[str, dict[str, tuple[str, int]]] = {
  "idefics3": {
    "width": ("hidden_size", 1152),
    "mlp_width": ("intermediate_size", 3072),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 16),
    "patch": ("patch_size", 32),
    "tile": ("image_size", 224),
  },
  "qwen2_5_vl": {
    "width": ("hidden_size", 3584),
    "mlp_width": ("intermediate_size", 3420),
    "layers": ("depth", 32),
    "heads": ("num_heads", 16),
    "patch": ("patch_size", 14),
    "merge": ("spatial_merge_size", 2),
    "frames": ("temporal_patch_size", 2),
    "window": ("window_size", 112),
  },
}
_FIXED_IN_VISION: dict[str, Any] = {
  "attention_dropout": 0,
  "num_channels": 3,
  "in_channels": 3,
  "in_chans": 3,
}
_QWEN_ROPE = {"rope_type": "axial", "rope_theta": 10_000}
# These are ignored: the weights' shapes or the processor also give them, or they concern video.
_REDUNDANT = (
  *("model_type", "architectures", "tie_word_embeddings", "size", "max_image_size"),
  *("use_base_siglip", "out_hidden_size", "spatial_patch_size", "tokens_per_second"),
)
_LEFT_FROM_TRAINING = (
  *("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha", "qk_layer_norms"),
  *("use_resampler", "architectures"),
)

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def refuse_unknown(
  config: Mapping[str, Any], used: Container[str], fixed: Mapping[str, Any]
) -> None:
  """Raises a `UserError` if `config` has a field that might change the model and is not supported.

  Args:
    config: the contents of a config.json, or of one of its sections.
    used: the fields that the caller reads.
    fixed: the fields that are supported with only one value, and that value.
  """
  fixed = {**_OFF, **fixed}
  for name, value in config.items():
    if name in fixed:
      if value != fixed[name]:
        raise UserError(f"{name}={value!r} is not supported; only {fixed[name]!r} is.")
    elif name not in used and not any(fnmatch.fnmatchcase(name, ok) for ok in _HARMLESS):
      raise UserError(
        f"the field '{name}' is not supported. If it has no effect on the model's outputs, "
        "delete it from a local copy."
      )


def positive(config: Mapping[str, Any], name: str, kind: Any = int | float) -> Any:
  """Returns the field `name`, or raises a `UserError` unless it is a positive number of `kind`."""
  value = config.get(name)
  if not isinstance(value, kind) or isinstance(value, bool) or not value > 0:
    whole = "whole " if kind is int else ""
    raise UserError(f"{name} must be a positive {whole}number, not {value!r}.")
  return value


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], Vision]:
  """Returns the decoder's config, in the form of a text model's, and the encoder's `Vision`."""
  family = config["model_type"]
  text, vision = config.get("text_config", {}), config.get("vision_config")
  if not isinstance(text, dict) or not isinstance(vision, dict):
    raise UserError("text_config and vision_config must be JSON objects.")
  text, vision = ({k: v for k, v in x.items() if v is not None} for x in (text, vision))
  tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
  if family == "idefics3":
    text = {"model_type": "llama", "rms_norm_eps": 1e-5} | text | tied
    merge = positive({"scale_factor": 2, **config}, "scale_factor", int)
    eps = positive({"layer_norm_eps": 1e-6} | vision, "layer_norm_eps")
    fields: dict[str, Any] = {"merge": merge, "norm_eps": eps}
    fixed: dict[str, Any] = {"hidden_act": "gelu_pytorch_tanh"}
  else:
    # Before transformers 5, the decoder's fields are at the top level of the config.
    text = text or {k: v for k, v in config.items() if k not in ("vision_config", "text_config")}
    text = {"rms_norm_eps": 1e-5, "rope_theta": 1e6} | tied | text | {"model_type": "qwen2"}
    text["tie_word_embeddings"] = bool(text["tie_word_embeddings"] or tied["tie_word_embeddings"])
    fields = {"whole_layers": tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31)))}
    fixed = {"hidden_act": "silu", "rope_parameters": _QWEN_ROPE}
  used = {theirs for theirs, _ in _FIELDS[family].values()}
  used |= {"layer_norm_eps", "fullatt_block_indexes", *_REDUNDANT}
  refuse_unknown(vision, used, _FIXED_IN_VISION | fixed)
  for ours, (theirs, default) in _FIELDS[family].items():
    fields[ours] = positive({theirs: default} | vision, theirs, int)
  if "window" in fields:
    fields["window"] = fields["window"] // fields["patch"] // fields["merge"] * fields["merge"]
  if (
    fields["width"] % fields["heads"] or fields.get("tile", 0) // fields["patch"] % fields["merge"]
  ):
    raise UserError("vision_config's heads must divide its width, and scale_factor its patches.")
  return {k: v for k, v in text.items() if k not in _LEFT_FROM_TRAINING}, Vision(family, **fields)


_CLASSES |= CLASSES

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
  if (family := _family(config)) in CLASSES:
    text, vision = split_config(config)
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
