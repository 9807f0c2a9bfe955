"""The sampler's programs at their largest, compiled from shapes alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.models.unrolling import Unrolled
from rl4reason.rollouts.groups import Group
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.compiling import AotCompiler
from rl4reason.runtime.mesh import Tree, abstract_batch
from rl4reason.sampling import decoding
from rl4reason.sampling.batch import first_rows
from rl4reason.sampling.caches import all_seats, given_of, masks_of, unread_of
from rl4reason.sampling.sampler import batch_shape, layout_of, rules_of


class SamplerPrograms(NamedTuple):
  prefill: list[Any]
  decode: list[Any]  # Those that run while the whole cache exists.
  cache: Tree
  prompt_cache: Tree  # The part of it that the prefill fills.
  rows: int  # Decoded at once, over all devices.


def compile_sampler(
  model: Model, weights: Unrolled, groups: Sequence[Group], config: SamplingConfig
) -> SamplerPrograms:
  """For the first batch of `groups`, with every row still running at the token limit."""
  mesh, decoder, zero = model.mesh, model.decoder, np.int32(0)
  shape = batch_shape(model, len(groups), len(groups[0].rollouts), config)
  layout = layout_of(model, weights, groups[: shape[0] * shape[1]], shape, config)
  seats, slots = all_seats(layout), layout.own.shape[-1] + config.max_new_tokens
  rows = first_rows(layout)
  masks = masks_of(layout, layout.own >= 0, seats, config.max_new_tokens)
  rows, given, masks, seats = abstract_batch(mesh, (rows, given_of(layout), masks, seats))
  rules, run = rules_of(model, config, jax.random.key(0)), AotCompiler()
  with jax.set_mesh(mesh):
    unread, tiles = abstract_batch(mesh, unread_of(layout, model))
    seen = run(decoding.encode_tiles, decoder, weights.outside, tiles) if tiles else None
    x, rotary = run(decoding.begin_reading, decoder, weights.outside, unread.replace(seen=seen))
    _, (*shared, own) = run(
      decoding.prefill_layer, decoder.block(), weights.layers[0], x, rotary, given
    )
    prompt_cache = [[*shared, own]] * decoder.arch.layers
    own = run(decoding.resize, own, seats, slots)
    x, context = run(decoding.begin_step, decoder, weights.outside, masks, seats, rows, zero)
    x, own = run(decoding.run_layer, decoder.block(), weights.layers[0], x, shared, own, context)
    run(decoding.end_step, decoder, weights.outside, x, rows, rules, zero)
  cache = [[*shared, own]] * decoder.arch.layers
  return SamplerPrograms(
    run.programs[:-4], run.programs[-4:], cache, prompt_cache, layout.open.size
  )
