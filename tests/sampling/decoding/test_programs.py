"""The sampler's programs, compiled or lowered from shapes alone."""

import dataclasses
import math
import re

import jax
import pytest

from rl4reason.devices.compiling import AotCompiler
from rl4reason.devices.memory_plan import added_bytes
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.models.weights import abstract_params
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.decoding.planning import plan_sampler
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.decoding.weights import SharedWeights
from rl4reason.sampling.sampler import requests_for

CONFIG = SamplingConfig(2000, max_rows=64)


class Lowerer(AotCompiler):
  def __init__(self, platform):
    super().__init__()
    self.platform = platform

  def __call__(self, function, *inputs):
    lowered = function.trace(*inputs).lower(lowering_platforms=(self.platform,))
    self.programs.append(lowered.as_text())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lowered.out_info)


def planned(model, run, kv_heads=2, **tuning):
  arch = dataclasses.replace(model.decoder.arch, kv_heads=kv_heads, head_width=64)
  model = model.with_decoder(arch=arch, dtype="bfloat16")
  model = model.with_variables(params=abstract_params(arch, model.mesh))
  groups = [Group.start([n] * 40, [()] * 8) for n in range(8)]
  requests = requests_for(model, groups, CONFIG, jax.random.key(0))
  tuning = dataclasses.replace(tuning_for(model, 2000), **tuning)
  return plan_sampler(model, SharedWeights(model).weights, requests, CONFIG, tuning, run)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_one_program_decodes_a_chunk_and_only_ever_scatters_into_the_cache(model, platform):
  plan = planned(model, Lowerer(platform), reads_whole_pool=True, page_size=128)
  pools, text = jax.tree.leaves(plan.cache), plan.decode
  assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(pools)
  assert "stablehlo.while" in text
  makers = set()
  for operation, sides in re.findall(r'= "?(stablehlo\.\w+).*tensor<([\dx]+)x\w+>$', text, re.M):
    if math.prod(map(int, sides.split("x"))) >= pools[0].size:
      makers.add(operation.removeprefix("stablehlo."))
  # None of these moves any data. A scatter, which spans lines, writes in place.
  assert (
    {"reshape"}
    <= makers
    <= {
      *("reshape", "bitcast_convert", "optimization_barrier", "broadcast_in_dim", "while"),
    }
  )


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_cpu_compiles_no_copy_of_the_cache(model, kv_heads):
  plan = planned(model, AotCompiler(), kv_heads)
  assert plan.rows == 64
  for program in (plan.decode, plan.prefill[-1]):
    assert added_bytes(program) < bytes_per_device(plan.cache[0][0]) * 0.75
