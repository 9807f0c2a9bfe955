"""The sampler's programs at their largest, compiled from shapes alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.models.unrolling import unroll
from rl4reason.runtime.mesh import Tree, abstract_batch
from rl4reason.sampling import decoding
from rl4reason.sampling.caches import all_seats, masks_of
from rl4reason.sampling.generator import SamplingConfig
from rl4reason.sampling.rollouts import Group
from rl4reason.sampling.sampler import batch_shape, first_rows, layout_of, rules_of


class SamplerPrograms(NamedTuple):
  prefill: Any
  decode: list[Any]  # Those that run while the whole cache exists.
  weights: Tree  # The unrolled copy.
  cache: Tree
  rows: int  # Decoded at once, over all devices.


def compile_sampler(
  model: Model, groups: Sequence[Group], config: SamplingConfig
) -> SamplerPrograms:
  """For the first batch of `groups`, with every row still running at the token limit."""
  mesh, decoder, zero = model.mesh, model.decoder, np.int32(0)
  shape = batch_shape(model, len(groups), len(groups[0].rollouts), config)
  layout = layout_of(model, groups[: shape[0] * shape[1]], shape, config)
  seats, slots = all_seats(layout), layout.own.shape[-1] + config.max_new_tokens
  rows = first_rows(layout)
  packs = layout.packs.tokens, layout.packs.forest, layout.levels()
  masks = masks_of(layout, seats, config.max_new_tokens)
  rows, packs, masks, seats = abstract_batch(mesh, (rows, packs, masks, seats))
  rules, programs = rules_of(model, config, jax.random.key(0)), []

  def run(function: Any, *inputs: Any) -> Any:
    """Compiles `function`, and returns the shapes and shardings of its outputs."""
    programs.append(function.ahead_of_time(*inputs))
    shapes, shardings = programs[-1].out_info, programs[-1].output_shardings
    return jax.tree.map(
      lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), shapes, shardings
    )

  with jax.set_mesh(mesh):
    weights = unroll(decoder, model.variables, mesh)
    stacks = run(decoding.prefill, decoder, model.variables, *packs)
    *shared, own = run(decoding.layer_of, stacks, zero)
    own = run(decoding.resize, own, seats, slots)
    x, context = run(decoding.begin_step, decoder, weights.outside, masks, rows, zero)
    x, own = run(decoding.run_layer, decoder.block(), weights.layers[0], x, shared, own, context)
    run(decoding.end_step, decoder, weights.outside, x, rows, rules, zero)
  cache = [[*shared, own]] * decoder.arch.layers
  return SamplerPrograms(programs[0], programs[1:], weights, cache, layout.open.size)
