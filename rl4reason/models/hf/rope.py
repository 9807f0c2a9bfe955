"""Reads a config's rotary embeddings. Each way of extending the context scales the frequencies."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl4reason.models.architecture import Rope
from rl4reason.models.hf.fields import positive
from rl4reason.models.layers.rotary import frequencies_of
from rl4reason.runtime.errors import UserError

_ORIGINAL = "original_max_position_embeddings"
# The fields that each type reads. Transformers ignores YaRN's attn_factor, and so do we.
_TYPES = {
  "default": (),
  "mrope": (),
  "linear": ("factor",),
  "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
  "yarn": ("factor", "beta_fast", "beta_slow", "attention_factor", "attn_factor"),
  "longrope": ("factor", "short_factor", "long_factor", "attention_factor"),
}


def read_rope(config: Mapping[str, Any], head_width: int, *, is_sliding: bool) -> tuple[Rope, int]:
  """Returns the RoPE of the sliding or the full layers, and the context for which it holds.

  Transformers 5 writes rope_parameters, while earlier versions write rope_theta and rope_scaling.

  Args:
    config: a decoder's config, with its family's defaults.
    head_width: the width of a head.
    is_sliding: whether to read the sliding layers' RoPE.
  """
  field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
  given, theta = config.get(field, {}), config["rope_theta"]
  if isinstance(given, dict) and "sliding_window_pattern" in config:
    if "full_attention" in given:
      given = given.get("sliding_attention" if is_sliding else "full_attention", {})
    elif is_sliding:  # Scaling is for the full layers alone.
      given = {}
    theta = config.get("rope_local_base_freq", theta) if is_sliding else theta
  if not isinstance(given, dict):
    raise UserError(f"{field} must be a JSON object.")
  context = positive(config, "max_position_embeddings", int)
  inherited = {name: config.get(name) for name in ("partial_rotary_factor", "mrope_section")}
  fields = {"rope_theta": theta, _ORIGINAL: context, "partial_rotary_factor": 1}
  for more in (inherited, given, {_ORIGINAL: config.get(_ORIGINAL)}):
    fields |= {name: x for name, x in more.items() if x is not None}
  kind = fields.pop("rope_type", fields.pop("type", "default"))
  kind = "longrope" if _ORIGINAL in config and kind in ("su", "yarn") else kind  # For Phi-3.
  if not isinstance(kind, str) or kind not in _TYPES:
    raise UserError(f"{field} of type '{kind}' is not supported. These are: {', '.join(_TYPES)}.")
  known = {"rope_theta", "mrope_section", _ORIGINAL, *_TYPES[kind]}
  known |= {"partial_rotary_factor"} & config.keys()
  is_interleaved = "mrope_section" in config
  usual = {"partial_rotary_factor": 1, "mrope_interleaved": is_interleaved, "truncate": True}
  for name in sorted(fields.keys() - known):
    if fields[name] != usual.get(name):
      raise UserError(f"{field}.{name}={fields[name]!r} is not supported.")

  share = positive(fields, "partial_rotary_factor")
  if share > 1 or int(head_width * share) % 2:
    raise UserError("RoPE must cover an even number of a head's features. See head_dim.")
  rope = Rope(float(positive(fields, "rope_theta")), share)
  frequencies = frequencies_of(rope, head_width)
  speeds, gain, context = _scaling(kind, fields, frequencies, context)
  axes = _axes(fields.get("mrope_section", ()), len(frequencies), is_interleaved)
  return dataclasses.replace(rope, speeds=tuple(map(float, speeds)), gain=gain, axes=axes), context


def _scaling(
  kind: str, fields: Mapping[str, Any], frequencies: np.ndarray, context: int
) -> tuple[Any, float, int]:
  """Returns the factors on the frequencies, the gain on the rotated features, and the context."""
  if kind in ("default", "mrope"):
    return (), 1.0, context
  original, count = positive(fields, _ORIGINAL, int), len(frequencies)
  if kind == "longrope":
    # Past the original context all of a sequence's keys would change, so that is our limit.
    short = fields.get("short_factor")
    if not isinstance(short, list) or len(short) != count:
      raise UserError(f"LongRoPE's short_factor must be a list of {count} numbers.")
    factor = max(1, positive({"factor": context / original, **fields}, "factor"))
    gain = math.sqrt(1 + math.log(factor) / math.log(original))
    speeds = [1 / positive({"short_factor": x}, "short_factor") for x in short]
    return speeds, fields.get("attention_factor", gain), min(context, original)
  factor, turns = positive(fields, "factor"), original * frequencies / (2 * np.pi)
  if kind == "linear":
    return [1 / factor] * count, 1.0, context
  if kind == "llama3":
    band = [positive(fields, name) for name in ("low_freq_factor", "high_freq_factor")]
    return np.interp(turns, band, [1 / factor, 1]), 1.0, context
  # YaRN (arXiv:2309.00071) blends between the pairs that turn `beta_fast` and `beta_slow` times.
  betas = {"beta_fast": 32, "beta_slow": 1, **fields}
  fast, slow = (
    count * math.log(turns[0] / positive(betas, name), fields["rope_theta"])
    for name in ("beta_fast", "beta_slow")
  )
  first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * count - 1)
  speeds = list(np.interp(range(count), [first, max(last, first + 1e-3)], [1, 1 / factor]))
  gain = fields.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
  return speeds, gain, max(context, int(factor * original))


def _axes(sections: Any, count: int, is_interleaved: bool) -> tuple[int, ...]:
  """Returns whether time (0), the row (1) or the column (2) drives each of `count` frequencies."""
  if not sections:
    return ()
  if is_interleaved and len(sections) == 3:
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count))
  if len(sections) != 3 or sum(sections) != count:
    raise UserError("the rope's mrope_section must be 3 numbers that sum to half a head's width.")
  return tuple(np.repeat(range(3), sections).tolist())


def with_both_rope_forms(config: Mapping[str, Any]) -> dict[str, Any]:
  """Adds rope_theta and rope_scaling to a config that has only rope_parameters.

  Transformers 4 ignores the latter, and would silently use its default theta.
  """
  rope = dict(config.get("rope_parameters") or {})
  if full := rope.get("full_attention"):
    local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
    local = local if config["model_type"] == "gemma3_text" else {}
    older = with_both_rope_forms({"rope_parameters": full})
    return {**older, **config, **local}
  if "rope_theta" not in rope or config.get("rope_scaling"):
    return dict(config)
  theta = rope.pop("rope_theta")
  is_plain = all(value == "default" for value in rope.values())
  return {**config, "rope_theta": theta} | ({} if is_plain else {"rope_scaling": rope})
