import dataclasses

import jax
import numpy as np
import pytest

from rl4reason import Example, GroupReward, Guide, UserError
from rl4reason.rollouts.groups import TokenSource
from rl4reason.training.collector import Collector
from tests import tiny

EXAMPLES = [Example(str(n), str(n)) for n in range(12)]


def collect(model, **changes):
  config = tiny.config(prompts_per_step=4, samples_per_prompt=4, **changes)
  collector = Collector(config, EXAMPLES, model)
  return collector.collect(model, 0, jax.random.key(0)), collector


@GroupReward
def by_example(example, responses):
  """A third of the examples are always wrong, a third mixed, and a third always right."""
  right = [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]][int(example.answer) % 3]
  return [{"correct": value, "style": 0.1 * i} for i, value in enumerate(right)]


def test_dynamic_sampling_refills_on_correctness_not_on_the_shaped_reward(model):
  collected, collector = collect(model, reward=by_example, objective="dapo")
  assert sorted(o.proposal.index for o in collected.kept) == [1, 4, 7, 10]
  assert collector.state["position"] == len(collected.drawn) == 12
  expected = {"all_right": 1 / 3, "all_wrong": 1 / 3, "accuracy": 5 / 12, "reward/style": 0.15}
  assert {name: collected.metrics[name] for name in expected} == pytest.approx(expected)


def test_dynamic_sampling_gives_up_after_its_rounds(model):
  collected, _ = collect(model, reward=lambda example, response: 0, objective__sampling_rounds=3)
  assert (collected.kept, len(collected.drawn), collected.metrics["groups"]) == ([], 12, 0)


def test_the_overlong_penalty_changes_the_reward_but_not_the_accuracy(model):
  collected, _ = collect(model, reward=lambda example, response: 1, objective__overlong_buffer=2)
  for outcome in collected.kept:
    expected = [{3: 0.5, 4: 0}.get(len(row.tokens), 1) for row in outcome.group.rollouts]
    assert outcome.scores.total.tolist() == expected
  assert collected.metrics["accuracy"] == 1 > collected.metrics["reward"]


class HintAfterFailure(Guide):
  def observe(self, outcomes, tokenizer):
    failed = [o.proposal for o in outcomes if not o.scores.right.any()]
    hint = tokenizer.encode("99999")
    return [
      dataclasses.replace(p, question=p.question + " 9", prefixes=(hint,) * 4) for p in failed
    ]


def test_a_guide_can_ask_for_another_round_with_a_new_prompt_and_a_prefix(model):
  def reward(example, response):
    return response.text.startswith("99999") or int(example.answer) % 2

  collected, _ = collect(model, reward=reward, guide=HintAfterFailure())
  hinted = [o.proposal.index % 2 == 0 for o in collected.kept]
  assert any(hinted) and not all(hinted) and collected.metrics["accuracy"] == 1
  for outcome, expected in zip(collected.kept, hinted, strict=True):
    assert model.tokenizer.decode(outcome.group.prompt).endswith(" 9<a>") == expected
    assert np.sum(outcome.group.rollouts[0].source == TokenSource.EXPERT) == 5 * expected
  assert collected.metrics["generated_tokens"] > 16 * collected.metrics["length"]


def test_a_guide_that_never_settles_is_stopped(model):
  class Restless(Guide):
    def observe(self, outcomes, tokenizer):
      return [outcome.proposal for outcome in outcomes]

  with pytest.raises(UserError, match="more than 64 rounds"):
    collect(model, guide=Restless())
