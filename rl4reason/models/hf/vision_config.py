"""Splits the config.json of a vision-language model into its decoder's and its encoder's."""

import math
from collections.abc import Mapping
from typing import Any

from rl4reason.models.architecture import Vision
from rl4reason.models.hf.families import FAMILIES
from rl4reason.models.hf.fields import positive, refuse_unknown
from rl4reason.runtime.errors import UserError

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
  "qwen3_vl": {
    "width": ("hidden_size", 1152),
    "mlp_width": ("intermediate_size", 4304),
    "layers": ("depth", 27),
    "heads": ("num_heads", 16),
    "patch": ("patch_size", 16),
    "merge": ("spatial_merge_size", 2),
    "frames": ("temporal_patch_size", 2),
    "table": ("num_position_embeddings", 2304),
  },
}
_FIXED_IN_VISION: dict[str, Any] = {
  "attention_dropout": 0,
  "num_channels": 3,
  "in_channels": 3,
  "in_chans": 3,
  "rope_theta": 10_000,
  "rope_scaling": {"rope_type": "axial"},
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


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], Vision]:
  """Returns the decoder's config, in the form of a text model's, and the encoder's `Vision`."""
  whole = FAMILIES[config["model_type"]]
  family = whole.encoder
  assert family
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
  elif family == "qwen3_vl":
    outer = {name: x for name, x in config.items() if name not in ("text_config", "vision_config")}
    refuse_unknown(outer, ("model_type", "architectures", *tied), {})
    text = text | tied | {"model_type": whole.text}
    is_deep = config["model_type"].startswith("qwen3_vl")
    deep = vision.get("deepstack_visual_indexes", (8, 16, 24)) if is_deep else ()
    fields = {"deep_layers": tuple(deep)}
    fixed = {"hidden_act": "gelu_pytorch_tanh", "rope_parameters": _QWEN_ROPE}
  else:
    # Before transformers 5, the decoder's fields are at the top level of the config.
    text = text or {k: v for k, v in config.items() if k not in ("vision_config", "text_config")}
    text = {"rms_norm_eps": 1e-5, "rope_theta": 1e6} | tied | text | {"model_type": "qwen2"}
    text["tie_word_embeddings"] = bool(text["tie_word_embeddings"] or tied["tie_word_embeddings"])
    fields = {"whole_layers": tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31)))}
    fixed = {"hidden_act": "silu", "rope_parameters": _QWEN_ROPE}
  used = {theirs for theirs, _ in _FIELDS[family].values()}
  used |= {"layer_norm_eps", "fullatt_block_indexes", "deepstack_visual_indexes", *_REDUNDANT}
  refuse_unknown(vision, used, _FIXED_IN_VISION | fixed)
  for ours, (theirs, default) in _FIELDS[family].items():
    fields[ours] = positive({theirs: default} | vision, theirs, int)
  if "table" in fields:
    fields["table"] = math.isqrt(fields["table"])
  if not set(fields.get("deep_layers", ())) <= set(range(fields["layers"])):
    raise UserError("vision_config's deepstack_visual_indexes must name its layers.")
  if "window" in fields:
    fields["window"] = fields["window"] // fields["patch"] // fields["merge"] * fields["merge"]
  if (
    fields["width"] % fields["heads"] or fields.get("tile", 0) // fields["patch"] % fields["merge"]
  ):
    raise UserError("vision_config's heads must divide its width, and scale_factor its patches.")
  return {k: v for k, v in text.items() if k not in _LEFT_FROM_TRAINING}, Vision(family, **fields)
