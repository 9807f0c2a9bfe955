import dataclasses

import jax
import numpy as np
import pytest

import rl4reason
from rl4reason import CorrectAnswer, Example, ExampleStream, GroupReward, Guide, UserError
from rl4reason.rollouts.groups import TokenSource
from rl4reason.sampling.sampler import Sampler
from tests import tiny

EXAMPLES = [Example(str(n), str(n)) for n in range(12)]


def collect(model, **changes):
  config = tiny.config(prompts_per_step=4, samples_per_prompt=4, **changes)
  stream = ExampleStream(EXAMPLES)
  return tiny.collect(model, config, stream), stream


@GroupReward
def by_example(example, responses):
  """A third of the examples are always wrong, a third mixed, and a third always right."""
  right = [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]][int(example.answer) % 3]
  return [{"correct": value, "style": 0.1 * i} for i, value in enumerate(right)]


def test_dynamic_sampling_refills_on_correctness_not_on_the_shaped_reward(model):
  collected, stream = collect(model, reward=by_example, objective="dapo")
  assert sorted(o.proposal.index for o in collected.kept) == [1, 4, 7, 10]
  assert stream.get_state()["position"] == len(collected.drawn) == 12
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


def test_a_list_is_used_in_order_and_once_at_most(model):
  config = tiny.config(
    prompts_per_step=4, samples_per_prompt=4, reward=by_example, objective="dapo"
  )
  collected = tiny.collect(model, config, EXAMPLES[:10])
  assert [x.group.example.question for x in collected] == ["1", "4", "7"]
  assert len(collected.drawn) == 10


def test_a_plain_round_is_rollout_and_score(model):
  config = tiny.config(prompts_per_step=4, samples_per_prompt=4, reward=CorrectAnswer("####"))
  options = {"sampling": config.sampling, "prompt": config.prompt, "reward": config.reward}
  groups = rl4reason.rollout(model, EXAMPLES[:4], n=4, key=jax.random.key(0), **options)
  assert len(groups[0].prompt) > 30  # It asks for the answer format.
  pairs = zip(
    rl4reason.score(config.reward, groups), tiny.collect(model, config, EXAMPLES), strict=True
  )
  for ours, collected in pairs:
    found = [[x.tokens.tolist() for x in y.group.with_prompts()] for y in (ours, collected)]
    assert found[0] == found[1] and ours.rewards.tolist() == collected.rewards.tolist()


def test_a_guide_that_remembers_examples_needs_a_stream(model):
  with pytest.raises(UserError, match="Pass an ExampleStream"):
    tiny.collect(model, tiny.config(guide="adaback"), EXAMPLES)


@pytest.mark.parametrize("method", [{"objective": "dapo"}, {"guide": "bread"}])
def test_later_rounds_join_the_queue_early_and_change_no_sample(model, method, monkeypatch):
  examples = [Example(str(n), "7", "1 2 3\n4 5\n6 7") for n in range(12)]
  submitted, submit = [], Sampler.submit

  def watched(sampler, requests):
    submitted.append(sampler.stats.decode_steps)
    submit(sampler, requests)

  def collected(rows):
    sizes = {"prompts_per_step": 6, "samples_per_prompt": 4, "sampling__max_rows": rows}
    config = tiny.config(reward=lambda x, response: response.text[-1:] == "7", **sizes, **method)
    batch = tiny.collect(model, config, ExampleStream(examples))
    rollouts = [row.tokens.tolist() for x in batch.drawn for row in x.group.with_prompts()]
    return rollouts, [x.proposal.index for x in batch], batch.metrics["generated_tokens"]

  at_once = collected(rows=24)
  monkeypatch.setattr(Sampler, "submit", watched)
  assert collected(rows=4) == at_once
  # With 4 slots the first round takes 6 x 4 steps.
  assert 0 == submitted[0] < submitted[1] < 20
