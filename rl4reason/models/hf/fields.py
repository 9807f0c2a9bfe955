"""Checks the fields of a config.json: one that may affect the model is used or refused."""

import fnmatch
from collections.abc import Container, Mapping
from typing import Any

from rl4reason.runtime.errors import UserError

# Fields with no bearing on the logits. A family that has windows reads sliding_window.
_HARMLESS = (
  *("_*", "*_token_id", "*_version", "*dtype", "transformers.js_config", "unsloth_*", "use_cache"),
  *("initializer_range", "pretraining_tp", "is_llama_config", "tokenizer_class", "name_or_path"),
  *("sliding_window", "max_window_layers", "output_*", "return_dict*", "id2label", "label2id"),
  *("attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing", "auto_map"),
  *("cache_implementation", "init_method", "router_aux_loss_coef", "mtp_*", "mamba_*"),
  # Transformers 4 writes its defaults into a nested config.
  *("*_penalty", "*_ngram_size", "num_beam*", "num_return_sequences", "m??_length", "top_?"),
  *("typical_p", "temperature", "do_sample", "early_stopping", "remove_invalid_values"),
  *("tf_legacy_loss", "torchscript", "use_bfloat16", "is_decoder", "tie_encoder_decoder"),
)
# Fields for features that we lack, with the value that switches each off.
_OFF = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}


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
