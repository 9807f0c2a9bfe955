import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl4reason.devices.mesh import bytes_per_device
from rl4reason.models.architecture import Rope
from rl4reason.models.decoder import Decoder
from rl4reason.models.weights import init_lora, merge_lora
from tests import tiny
from tests.tiny import forward

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, (2, 3, 10))
ALL = np.ones_like(TOKENS, bool)
run = jax.jit(forward, static_argnums=0)


@pytest.fixture(scope="module")
def hidden(model):
  return run(model.decoder, model.variables, TOKENS, ALL)[0]


def test_a_cache_can_be_extended_turn_by_turn(model, hidden):
  past = []
  for turn in (np.s_[..., :4], np.s_[..., 4:5], np.s_[..., 5:]):
    part, cache = run(model.decoder, model.variables, TOKENS[turn], ALL[turn], past)
    assert_allclose(part, hidden[(*turn, slice(None))], atol=1e-5)
    past.append(cache)


def test_padding_anywhere_changes_nothing(model, hidden):
  places = [0, 0, 4, 7, 7, 10]
  tokens, mask = np.insert(TOKENS, places, 9, -1), np.insert(ALL, places, False, -1)
  padded = run(model.decoder, model.variables, tokens, mask)[0]
  assert_allclose(padded[mask], hidden[ALL], atol=1e-5)
  assert np.isfinite(padded).all()


def test_lora_starts_as_no_change_and_merges_exactly(model, hidden):
  decoder, params = model.decoder.clone(lora_scale=2.0), model.variables["params"]
  lora = init_lora(decoder.arch, model.mesh, 2, jax.random.key(0))
  assert_allclose(run(decoder, {"params": params, "lora": lora}, TOKENS, ALL)[0], hidden, atol=1e-5)
  lora = jax.tree.map(lambda x: x + 0.05, lora)
  adapted = run(decoder, {"params": params, "lora": lora}, TOKENS, ALL)[0]
  merged = run(decoder, {"params": merge_lora(params, lora, 2.0)}, TOKENS, ALL)[0]
  assert_allclose(adapted, merged, atol=1e-4)
  assert np.abs(adapted - hidden).max() > 0.1


def test_each_row_can_have_its_own_low_rank_delta(model):
  rng, shared = (
    np.random.default_rng(0),
    init_lora(model.decoder.arch, model.mesh, 1, jax.random.key(0)),
  )
  per_row = jax.tree.map(lambda x: 0.2 * rng.normal(size=(len(x), 2, 3, 1, *x.shape[1:])), shared)
  together = run(model.decoder, model.variables | {"lora": per_row}, TOKENS, ALL)[0]
  for p, g in [(0, 1), (1, 2)]:
    own = jax.tree.map(lambda x, p=p, g=g: x[:, p, g, 0], per_row)
    alone = run(model.decoder, model.variables | {"lora": own}, TOKENS, ALL)[0]
    assert_allclose(together[p, g], alone[p, g], atol=1e-4)


def test_a_steering_vector_is_added_to_its_layers_output(model):
  vector = np.zeros((2, 32), np.float32)
  vector[-1, 5] = 1e4
  steering = {"steering": {"layers": {"vector": vector}}}
  steered = run(model.decoder, model.variables | steering, TOKENS, ALL)[0]
  assert_allclose(steered, np.broadcast_to(np.eye(32)[5] * 32**0.5, steered.shape), atol=0.01)


def test_attention_can_be_read_out(model):
  _, state = model.decoder.apply(
    model.variables, TOKENS, ALL, method=Decoder.text, mutable="intermediates"
  )
  weights = state["intermediates"]["layers"]["attention"]
  assert weights.shape == (2, 2, 3, 4, 10, 10)
  assert_allclose(weights.sum(-1), 1, atol=1e-5)
  assert not np.triu(weights, 1).any()


def test_positions_may_have_three_axes(model, hidden):
  arch = dataclasses.replace(model.decoder.arch, ropes=(Rope(axes=(0, 1, 1, 2)),))
  assert_allclose(run(Decoder(arch), model.variables, TOKENS, ALL)[0], hidden, atol=1e-6)
  [(_, sines)] = Decoder(arch).rotary(jnp.array([[3, 5, 7]]))
  assert_allclose(sines[0], np.sin([3, 5e-1, 5e-2, 7e-3]), atol=1e-6)


def test_weights_start_in_shards_with_the_same_values(model):
  split = tiny.model(tiny.mesh(1, 4, 2)).variables
  tiny.assert_trees_close(split, model.variables, 1e-6)
  assert bytes_per_device(split) < bytes_per_device(model.variables) / 7.5
