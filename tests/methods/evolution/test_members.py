"""Members, as the sampler runs them, against the same perturbations written out."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.members import MemberWeights
from rl4reason.methods.evolution.rule import EvolutionConfig
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.sampler import Sampler
from tests import tiny

SEED = noise.seed_of(jax.random.key(0))
SAMPLING = SamplingConfig(max_new_tokens=6, temperature=0.0, max_rows=2)


def written_out(weights, member, config):
  """The update that adds just this member's noise, so the two must also agree."""
  (direction,), (distance,) = config.noise_of(np.array([member]))
  steps, copy = np.eye(8, dtype=np.float32)[direction] * distance, jax.tree.map(np.array, weights)
  layout = tuple(x.sharding for x in jax.tree.leaves(weights))
  return noise.apply_update(copy, SEED, steps, config.noise_rank, layout)


@pytest.mark.parametrize(
  ("rank", "shape"),
  [(0, (2, 2, 2)), (2, (1, 1, 1)), pytest.param(1, (2, 2, 2), marks=pytest.mark.slow)],
)
def test_each_row_decodes_as_its_member_would_alone(model, rank, shape):
  config = EvolutionConfig(sigma=0.05, noise_rank=rank, mirrored=True, population=12)
  spread = tiny.model(tiny.mesh(*shape))
  before = jax.tree.map(np.array, spread.variables)
  # Members share prompts, or their starts, and must still not share what is computed from them.
  prompts, members = (
    [[5, 6, 7, 8]] * 4 + [[5, 6, 7, 9, 4], [5], [5, 6], [5, 6]],
    [0, 1, 2, 5, 5, 6, 9, 11],
  )
  sampler = Sampler(SAMPLING).set_weights(
    spread, MemberWeights(spread, SEED, config, SAMPLING.max_rows)
  )
  for number, (prompt, member) in enumerate(zip(prompts, members, strict=True)):
    sampler.submit([Request(Group.start(prompt, [()]), np.zeros(2, np.uint32), number, member)])
  by_number = {request.number: group for done in iter(sampler.take, []) for request, group in done}
  groups = [by_number[number] for number in range(8)]

  for member, group in zip(members, groups, strict=True):
    own = {"params": written_out(model.variables["params"], member, config)}
    tokens, sampled = tiny.whole_sequences([group])
    wanted, _ = tiny.plain_logprobs(model.decoder, own, tokens)
    assert_allclose(group.rollouts[0].logprobs, wanted[sampled[:, 1:]], atol=1e-4)
  assert np.diff(np.sort([group.rollouts[0].logprobs[0] for group in groups[:4]])).min() > 1e-3
  jax.tree.map(np.testing.assert_array_equal, spread.variables, before)


def test_low_rank_members_hold_no_copy_of_the_weights(model):
  config = EvolutionConfig(noise_rank=1)
  weights, params = (
    MemberWeights(model, SEED, config, max_rows=4).weights,
    model.variables["params"],
  )
  assert weights.outside.variables["params"]["head"] is params["head"]
  first = weights.layer(0, 1).variables
  for name, pair in first["lora"].items():
    weight = first["params"][name]["weight"]
    assert (
      weight.unsafe_buffer_pointer() == params["layers"][name]["weight"].unsafe_buffer_pointer()
    )
    outputs, inputs = weight.shape
    assert (pair["a"].shape, pair["b"].shape) == ((1, 8, 1, inputs), (1, 8, outputs, 1))


def test_a_member_is_rounded_as_the_evaluated_model_is(model):
  model, config = model.with_decoder(dtype="bfloat16"), EvolutionConfig(2, sigma=1e-30)
  members = MemberWeights(model, noise.seed_of(jax.random.key(0)), config, 4)
  outside, _ = members._full_rank(np.array([[0]]))
  expected = model.for_inference().variables["params"]["head"]
  assert any(np.array_equal(x, expected) for x in jax.tree.leaves(outside))
