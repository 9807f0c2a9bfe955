"""Drafts, and computing rows that agree once, spare work and change no sample."""

import dataclasses

import numpy as np
import pytest

import rl4reason
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from tests import tiny
from tests.sampling.test_sampler import KEY, assert_scores_as_whole_sequences, rows_of, tokens_of


def sampled(model, groups, config, **changes):
  tuning = dataclasses.replace(tuning_for(model, 40), page_size=8, **changes)
  return sample(model, groups, config, KEY, tuning)


def assert_same(found, expected):
  assert tokens_of(found) == tokens_of(expected)
  for a, b in zip(rows_of(found), rows_of(expected), strict=True):
    np.testing.assert_allclose([a.logprobs, a.entropy], [b.logprobs, b.entropy], atol=1e-5)
    assert a.finish == b.finish and a.source.tolist() == b.source.tolist()


@pytest.mark.parametrize("truncation", [{"top_p": 0.9}, {"top_k": 3}])
def test_rows_that_agree_are_computed_once(model, truncation):
  groups = [Group.start([5, n, 7], [()] * 8, script=[9] * 6) for n in (3, 4, 8)]
  config = SamplingConfig(24, 0.3, stop=["12"], draft_tokens=0, **truncation)
  plain, merged = (sampled(model, groups, config, is_fused=x, row_unit=8) for x in (True, False))
  assert_same(merged, plain)
  assert len(set(map(tuple, tokens_of(plain)))) > 6
  assert merged.stats.used_slots < 0.7 * merged.stats.tokens == 0.7 * plain.stats.used_slots
  assert_scores_as_whole_sequences(model, merged, 0.3)


@pytest.mark.parametrize(
  ("shape", "changes"),
  [
    ((1, 1, 1), {"is_fused": False, "row_unit": 8}),
    ((2, 1, 2), {"reads_whole_pool": True, "row_unit": None}),  # As on an accelerator.
  ],
)
def test_drafts_take_fewer_steps_to_the_same_tokens(model, shape, changes):
  # The script repeats a stop token's neighbours, so that some drafts run past the end of a row.
  script = [5, 6, 7, 8, -1, 5, 6, 7, 8, -1, 5, 6, 7, tiny.STOP]
  groups = [
    Group.start([5, 6, 7, tiny.STOP, 9], [()], script),
    Group.start([4, 4], [()] * 2, [7, 8, 9, 10, 11, -1] * 6),
  ]
  config = SamplingConfig(40, 0.2, stop=["99"], draft_tokens=0)
  plain = sampled(model, groups, config)
  spread = tiny.model(tiny.mesh(*shape))
  drafted = sampled(spread, groups, dataclasses.replace(config, draft_tokens=5), **changes)
  assert_same(drafted, plain)
  assert drafted.stats.decode_steps < 0.8 * plain.stats.decode_steps


def test_a_reply_that_several_rows_get_is_read_once(model):
  class Repeating(rl4reason.Environment):
    def step(self, turn):
      return "4567" * 3

  prompter = Prompter(model.tokenizer, rl4reason.PromptConfig(), Repeating())
  groups = [prompter.start(rl4reason.Example("1"), [()] * 8, [9, 9, tiny.STOP])]
  config = SamplingConfig(8, stop=list("0123"), draft_tokens=0)
  plain, merged = (sampled(model, groups, config, is_fused=x, row_unit=8) for x in (True, False))
  assert_same(merged, plain)
  assert merged.stats.flops < plain.stats.flops
  assert_scores_as_whole_sequences(model, merged, 1.0)
