import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason import Luffy, Objective
from rl4reason.learner.batch import make_batch, token_weights
from rl4reason.methods.luffy import shaped
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from tests import guided, tiny


def group(expert, *samples):
  rows = [Rollout.given(expert), *(Rollout.given(x, TokenSource.POLICY) for x in samples)]
  return Group(np.array([7, 8]), tuple(rows))


def test_the_shaping_and_its_gradient():
  logprobs = jnp.log(jnp.array([0.001, 0.01, 0.1, 0.5, 0.9]))
  values, slopes = jax.vmap(jax.value_and_grad(shaped), (0, None))(logprobs, 0.1)
  assert values.tolist() == pytest.approx([0.009901, 0.090909, 0.5, 0.833333, 0.9], abs=1e-6)
  assert slopes.tolist() == pytest.approx([0.009803, 0.082645, 0.25, 0.138889, 0.09], abs=1e-6)


@pytest.mark.parametrize(
  ("right", "expert", "last"), [(0, 0.875, -0.125), (3, 0.5, -0.5), (7, 0, 0)]
)
def test_the_expert_shares_the_baseline(right, expert, last):
  scored = tiny.scored([group([5, 2], *[[6]] * 7)], [(np.arange(8) <= right) * 1.0])
  rows = make_batch(scored, Objective.named("luffy", entropy=0.1), Luffy().imitation()).sequences
  assert (rows[0].advantages.tolist(), rows[-1].advantages.tolist()) == ([expert] * 2, [last])


def test_the_loss_of_a_worked_example():
  objective, imitation = Objective.named("luffy"), Luffy().imitation()
  batch = make_batch(tiny.scored([group([5, 2], [6, 6, 2])], [[1.0, 0.0]]), objective, imitation)
  expert, sample = batch.sequences
  (expert_weights, _), (sample_weights, _) = token_weights(batch, imitation)

  def loss(teacher, own):
    taught = -expert.advantages * imitation.gain(teacher)
    drawn, _ = tiny.policy_loss(objective, own, 0.0, sample.advantages, own < 9)
    return taught @ expert_weights + drawn @ sample_weights

  inputs = jnp.log(jnp.array([0.1, 0.5])), jnp.log(jnp.array([1, 1.2, 0.8]))
  value, (teacher, own) = jax.value_and_grad(loss, (0, 1))(*inputs)
  assert value == pytest.approx(0.104167, abs=1e-6)
  assert teacher.tolist() == pytest.approx([-0.015625, -0.008681], abs=1e-6)
  assert own.tolist() == pytest.approx([0.0625, 0.075, 0.05], abs=1e-6)


def test_sampled_tokens_are_not_clipped_and_can_be_shaped_too():
  new, old = jnp.log(jnp.array([[0.9], [0.1]]))
  found = [
    tiny.policy_loss(objective, new, old, jnp.ones(1), new < 0)[0].item()
    for objective in (Objective(), Objective.named("luffy"), Objective.named("luffy", shaping=0.1))
  ]
  assert found == pytest.approx([-1.2, -9, -0.9 / 0.5])


@pytest.mark.parametrize("loss", ["shaped", *tiny.slow("unshaped", "log"), "sft"])
def test_the_gradient_of_a_mixed_group(model, loss):
  """The second row is half the expert's. The made-up samples claim a probability of 1."""
  whole = group([5, 6, 7, 2], [9], [6, 9, 2], [8, 2])
  half = Rollout.given([5, 6]).then(whole.rollouts[1])
  groups = [dataclasses.replace(whole, rollouts=(whole.rollouts[0], half, *whole.rollouts[2:]))]
  objective, rewards = Objective.named("luffy", mismatch="token"), np.array([1.0, 0, 1, 0])
  tokens, sampled = tiny.whole_sequences(groups)
  expert = np.zeros_like(sampled)
  expert[0, 2:6] = expert[1, 2:4] = True

  def plain(params):
    logprobs, _ = tiny.plain_logprobs(model.decoder, {"params": params}, tokens)
    p, advantage = jnp.exp(logprobs), (rewards - 0.5)[:, None]
    own = jax.lax.stop_gradient(p) * logprobs * sampled[:, 1:]
    if loss == "sft":  # The rows with a prefix are each alone, and one of them has no reward.
      return -(advantage * own)[2:].sum() / (3 * 4) - (logprobs * expert[:, 1:]).sum() / 6
    gain = {"shaped": p / (p + 0.1), "unshaped": p, "log": logprobs}[loss]
    return -(advantage * (own + gain * expert[:, 1:])).sum() / (4 * 4)

  imitation = Luffy(loss=loss).imitation()
  found = tiny.gradient(model, tiny.scored(groups, [rewards]), objective, imitation=imitation)
  wanted = jax.jit(jax.grad(plain))(model.variables["params"])
  tiny.assert_trees_close(found, wanted)


def test_only_a_whole_trace_holds_the_answer():
  def prefixes(**settings):
    (proposal,) = Luffy(**settings).propose([guided.proposal("a\nb\n#### 42", rows=3)], None, 0)
    return list(map(guided.text, proposal.prefixes))

  assert prefixes() == ["a\nb\n#### 42</s>", "", ""]
  assert prefixes(min_revealed=0.25, max_revealed=0.25, expert_rows=2) == ["a\nb", "a\nb", ""]
  assert prefixes(min_revealed=0.99, max_revealed=0.99) == ["a\nb\n", "", ""]
