import random

import jax
import numpy as np
import pytest

from rl4reason import Example, Parity, Response, load_examples
from rl4reason.evaluation.held_out import forced_metrics
from rl4reason.rewards.scoring import score_group
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.groups import Group, TokenSource
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from rl4reason.tasks.parity import chain

X = Example("1 0 1 1", "")


@pytest.mark.parametrize(
  ("text", "reward"),
  [
    (chain([1, 0, 1, 1], [0, 1, 1, 0]), 1),
    ("0 1 1 0 1 0 0 1", 1),
    ("0 1 0 1 0 0 0 1", 1),
    ("1 0 0 0 1 0 1 0", 1),
    ("0 1 1 0 1 0 0 0", 0.1),
    ("0 1 1 0 1 0 0 1 1", 0.9),
    ("0 1 1 0", 0),
    ("2 1 1 0 1 0 0 1", 0),
  ],
)
def test_the_published_reward(text, reward):
  scores = score_group(Parity(), X, [Response(text)])
  assert scores.total[0] == pytest.approx(reward) and scores.right[0] == (reward > 0.5)


def test_the_splits_are_apart_and_their_traces_right():
  train, test, drills = (load_examples(f"parity:{x}") for x in ("train", "test", "drills"))
  assert (len(train), len(test), len(train[0].solution.split())) == (1024, 512, 32)
  assert not {x.question for x in train + drills} & {x.question for x in test}
  assert all(Parity()(x, Response(x.solution))["correct"] for x in train)


def test_the_drills_are_right_at_each_step_only_by_chance():
  drills = load_examples("parity:drills")[:4000]
  x, bits = (
    np.array([getattr(d, k).split() for d in drills], int) for k in ("question", "solution")
  )
  y, z = bits[:, ::2], bits[:, 1::2]
  right = z == x ^ y ^ np.pad(z[:, :-1], [(0, 0), (1, 0)])
  assert right.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("share", "low", "high"), [(0, 1, 1), (0.5, 0, 0.04)])
def test_forced_bits_close_the_shortcut(model, share, low, high):
  """The policy copies X wherever it may choose, and always writes Z = 0."""
  reward, rng, right = Parity(share), random.Random(0), []
  for example in load_examples("parity:test"):
    copied = model.tokenizer.encode(" ".join(f"{x} 0" for x in example.question.split()))
    script = reward.script(example, model.tokenizer, rng, every=False)
    text = model.tokenizer.decode(np.where(script < 0, copied, script))
    right.append(reward(example, Response(text))["correct"])
  assert low <= np.mean(right) <= high


def test_the_sampler_follows_a_script_and_gives_it_no_loss(model):
  script, config = [-1, 7, -1, -1, -1, 8, 9], SamplingConfig(9, ignore_stop_tokens=True)
  start = Group.start([5], [(), (6, 6)], script)
  bare, hinted = sample(model, [start], config, jax.random.key(0)).groups[0].rollouts
  for row, forced in [(bare, [1, 5, 6]), (hinted, [5, 6])]:
    assert np.flatnonzero(row.source == TokenSource.OBSERVATION).tolist() == forced
    assert row.tokens[forced].tolist() == [script[place] for place in forced]
    assert not row.logprobs[forced].any() and row.logprobs[row.sampled].all()


def test_forced_accuracy_forces_every_bit(model):
  class Spy(Parity):
    def __call__(self, example, response):
      seen.append(response.tokens[::4])
      return 1

  seen, prompter = [], Prompter(model.tokenizer, PromptConfig())
  sampling = SamplingConfig(15, ignore_stop_tokens=True)
  assert forced_metrics(model, [X] * 4, prompter, sampling, Spy(0.0)) == {"forced_accuracy": 1}
  assert set(np.ravel(seen)) == set(model.tokenizer.encode("01"))
