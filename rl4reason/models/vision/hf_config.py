"""Splits the config.json of a vision-language model into its decoder's and its encoder's."""

from collections.abc import Mapping
from typing import Any

from rl4reason.models.architecture import Vision
from rl4reason.models.hf_fields import positive, refuse_unknown
from rl4reason.runtime.errors import UserError

CLASSES = {
  "idefics3": "Idefics3ForConditionalGeneration",
  "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
}
# For each of our fields, theirs, and the default that transformers gives it.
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
_FIXED: dict[str, Any] = {
  "attention_dropout": 0,
  "num_channels": 3,
  "in_channels": 3,
  "in_chans": 3,
}
_QWEN_ROPE = {"rope_type": "axial", "rope_theta": 10_000}
# The weights' shapes and the processor repeat these, or they concern video.
_REPEATED = (
  *("model_type", "architectures", "tie_word_embeddings", "size", "max_image_size"),
  *("use_base_siglip", "out_hidden_size", "spatial_patch_size", "tokens_per_second"),
)
_LEFT_FROM_TRAINING = (
  *("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha", "qk_layer_norms"),
  *("use_resampler", "architectures"),
)


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], Vision]:
  """The decoder's config, as a text model of its family would have it, and the encoder."""
  family = config["model_type"]
  text, seeing = config.get("text_config", {}), config.get("vision_config")
  if not isinstance(text, dict) or not isinstance(seeing, dict):
    raise UserError("text_config and vision_config must be JSON objects.")
  text, seeing = ({k: v for k, v in x.items() if v is not None} for x in (text, seeing))
  tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
  if family == "idefics3":
    text = {"model_type": "llama", "rms_norm_eps": 1e-5} | text | tied
    merge = positive({"scale_factor": 2, **config}, "scale_factor", int)
    eps = positive({"layer_norm_eps": 1e-6} | seeing, "layer_norm_eps")
    own: dict[str, Any] = {"merge": merge, "norm_eps": eps}
    fixed: dict[str, Any] = {"hidden_act": "gelu_pytorch_tanh"}
  else:
    # Before transformers 5, the decoder's fields stand at the top.
    text = text or {k: v for k, v in config.items() if k not in ("vision_config", "text_config")}
    text = {"rms_norm_eps": 1e-5, "rope_theta": 1e6} | tied | text | {"model_type": "qwen2"}
    text["tie_word_embeddings"] = bool(text["tie_word_embeddings"] or tied["tie_word_embeddings"])
    own = {"whole_layers": tuple(seeing.get("fullatt_block_indexes", (7, 15, 23, 31)))}
    fixed = {"hidden_act": "silu", "rope_parameters": _QWEN_ROPE}
  used = {theirs for theirs, _ in _FIELDS[family].values()}
  used |= {"layer_norm_eps", "fullatt_block_indexes", *_REPEATED}
  refuse_unknown(seeing, used, _FIXED | fixed)
  for ours, (theirs, default) in _FIELDS[family].items():
    own[ours] = positive({theirs: default} | seeing, theirs, int)
  if "window" in own:
    own["window"] = own["window"] // own["patch"] // own["merge"] * own["merge"]
  if own["width"] % own["heads"] or own.get("tile", 0) // own["patch"] % own["merge"]:
    raise UserError("vision_config's heads must divide its width, and scale_factor its patches.")
  return {k: v for k, v in text.items() if k not in _LEFT_FROM_TRAINING}, Vision(family, **own)
