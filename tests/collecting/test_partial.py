"""Partial rollouts: nothing is dropped, stale tokens get the right gradient, and runs resume."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl4reason
from rl4reason import UserError
from tests import tiny


def uneven(**changes):
  """An untrained model ends a response at any token with a chance of about one in fifteen."""
  sizes = {"prompts_per_step": 4, "samples_per_prompt": 4, "sampling__max_new_tokens": 40}
  settings = {"max_staleness": 2, "data__eval": None, "steps": 6, "optimizer__learning_rate": 3e-3}
  return tiny.config(
    reward=lambda x, response: len(response.tokens) % 2, **sizes | settings | changes
  )


def test_stale_tokens_keep_their_probabilities_and_the_loss_corrects_for_them(tmp_path):
  policies, seen = [], []

  def step(run, state):
    model, scored = run.model(state), run.collect(state)
    policies.append(params := jax.tree.map(np.array, model.variables["params"]))
    seen.append([x.proposal.index for x in scored])
    groups, batch = [x.group for x in scored], run.learner.make_batch(scored)
    tokens, sampled = tiny.whole_sequences(groups)
    drawn = np.zeros(tokens.shape, np.float32)
    drawn[sampled] = np.concatenate([row.logprobs for x in groups for row in x.rollouts])

    def logprobs(params):
      return tiny.plain_logprobs(model.decoder, {"params": params}, tokens)[0]

    # Each token has the log-probability of one of the last three policies.
    gaps = np.array([np.abs(logprobs(x) - drawn[:, 1:])[sampled[:, 1:]] for x in policies[-3:]])
    assert gaps.min(0).max() < 1e-4
    assert scored.metrics["stale_tokens"] == pytest.approx(
      (gaps.argmin(0) < len(gaps) - 1).mean(), abs=0.01
    )

    rewards = np.array([x.rewards for x in scored])
    advantages = (rewards - rewards.mean(1, keepdims=True)).reshape(-1, 1)

    def loss_fn(params):
      ratio = jnp.exp(logprobs(params) - drawn[:, 1:])
      gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
      return -jnp.where(sampled[:, 1:], gain, 0).sum() / sampled.sum()

    if run.step == 3:
      assert scored.metrics["stale_tokens"] > 0.2
      found = run.learner.grads(state, run.learner.prepare(state, batch))["params"]
      tiny.assert_trees_close(found, jax.grad(loss_fn)(params), 1e-3)
    return run.update(state, batch)

  objective = rl4reason.Objective(advantage="centred", normalisation="token")
  rl4reason.train(uneven(method=step, objective=objective), tmp_path)
  examples = rl4reason.training_examples(
    uneven(), rl4reason.init_model(uneven().model, tiny.mesh())
  )
  order = [x.index for x in rl4reason.ExampleStream(examples).propose(16, 1, None)]
  # Two steps' worth are drawn first, and each is trained on within two steps of that.
  for steps, drawn in ((3, 8), (4, 12), (5, 16)):
    assert collections.Counter(order[:drawn]) <= collections.Counter(np.ravel(seen[:steps]))
  assert np.ravel(seen[:4]).tolist() != order


@pytest.mark.parametrize("guide", ["none", "r3"])
def test_a_run_with_unfinished_groups_resumes_exactly(tmp_path, guide):
  config = uneven(guide=guide, steps=4)
  if guide == "r3":
    examples = rl4reason.load_examples(config.data.train)
    config.data.train = [dataclasses.replace(x, solution=f"1 2\n3 4\n{x.answer}") for x in examples]
  rl4reason.train(config, tmp_path / "whole")
  for config.steps in (2, 4):
    rl4reason.train(config, tmp_path / "parts")
  assert tiny.metrics(tmp_path / "whole") == tiny.metrics(tmp_path / "parts")
  assert tiny.metrics(tmp_path / "parts")[2]["stale_tokens"] > 0


@pytest.mark.parametrize(
  ("changes", "reason"),
  [
    ({"environment": rl4reason.Environment()}, "cannot hold"),
    ({"guide": "adaback"}, "this guide"),
    ({"objective__sampling_rounds": 2}, "dynamic sampling"),
    ({"objective__loss": "reinforce"}, "no importance ratio"),
  ],
)
def test_what_cannot_be_stale_is_refused(changes, reason):
  with pytest.raises(UserError, match=reason):
    rl4reason.resolve_config(uneven(**changes))
