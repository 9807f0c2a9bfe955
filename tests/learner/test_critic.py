import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rl4reason import Objective, make_learner
from rl4reason.learner import critic
from rl4reason.learner.batch import TrainSequence
from tests import tiny


def test_advantages_of_a_worked_example():
  rewards, old, values = np.array([[0, 0, 1], [0.2, -0.1, 0], [0.5, 0.6, 0.8]])
  sequence = TrainSequence(None, np.arange(3), rewards, None, 3, old, np.zeros(3), values)
  (found,) = critic.with_advantages([sequence], Objective.named("ppo", kl=0.05))
  assert found.returns.tolist() == pytest.approx([0.96525, 0.995, 1], abs=1e-6)
  assert found.advantages.tolist() == pytest.approx([0.813763, 0.302584, -1.116347], 1e-5)
  padded = critic.gae(np.array([[-0.01, 0.005, 1, 0]]), np.array([[*values, 0]]), 1.0, 0.95)
  assert padded[0].tolist() == pytest.approx([0.46525, 0.395, 0.2, 0], abs=1e-6)


def test_a_clipped_value_gets_no_gradient():
  loss = jax.value_and_grad(critic.value_loss)
  assert [x.item() for x in loss(0.9, 0.5, 1.0, 0.2)] == pytest.approx([0.045, 0])
  assert [x.item() for x in loss(0.6, 0.5, 1.0, 0.2)] == pytest.approx([0.08, -0.4])


@pytest.mark.parametrize("shape", [(1, 1, 1), *tiny.slow((2, 2, 2))])
def test_the_gradient_of_ppo_over_several_micro_batches(model, shape):
  groups, rewards = tiny.ragged_groups(count=12)
  tokens, sampled = tiny.whole_sequences(groups)
  mask, head = (
    sampled[:, 1:],
    {"weight": np.linspace(-0.1, 0.1, 32, dtype="f"), "bias": np.float32(1)},
  )

  @jax.jit
  def forward(params):
    hidden, _ = tiny.forward(
      model.decoder, {"params": params}, tokens[:, None], tokens[:, None] >= 0
    )
    logprobs, _ = tiny.plain_logprobs(model.decoder, {"params": params}, tokens)
    return logprobs, hidden[:, 0, :-1] @ head["weight"] + 1

  values, advantage = np.array(forward(model.variables["params"])[1]), np.zeros(mask.shape)
  for row, reward in enumerate(np.concatenate(rewards)):
    target, later = reward, 0
    for t in np.flatnonzero(mask[row])[::-1]:
      advantage[row, t] = later = target - values[row, t] + 0.9 * 0.95 * later
      target = 0.9 * values[row, t]
  white = (advantage - advantage[mask].mean()) / advantage[mask].std(ddof=1)

  def plain(params):
    logprobs, new = forward(params)
    per_token = -white * logprobs + 5 * (new - advantage - values) ** 2 / 2
    return ((per_token * mask).sum(1) / mask.sum(1)).mean()

  objective = Objective.named("ppo", value_weight=5.0, discount=0.9)
  sharded = tiny.model(tiny.mesh(*shape))
  learner = make_learner(sharded, objective, optax.identity(), micro_batch_tokens=128)
  state = learner.init(sharded)
  state.params["critic"] = jax.tree.map(jnp.add, state.params["critic"], head)
  found = learner.grads(state, learner.make_batch(tiny.scored(groups, rewards)))
  tiny.assert_trees_close(found["params"], jax.jit(jax.grad(plain))(model.variables["params"]))
