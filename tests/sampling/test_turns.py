"""Rollouts of several turns, with text and images for replies."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

import rl4reason
from rl4reason import Example, Turn, UserError
from rl4reason.models.attention.packing import pack
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.groups import TokenSource
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.image_tokens import image_inputs_of_packs
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from tests import seeing, tiny

SAMPLING = SamplingConfig(40, stop=["1", "2", "3"])
KEY = jax.random.key(0)


class Quiz(rl4reason.Environment):
  """Its replies, and when it ends, depend on what the model wrote."""

  def __init__(self, images=True):
    self.images, self.heard = images, []

  def step(self, turn):
    self.heard.append(turn)
    if len(self.heard) > len(turn) % 4:
      return None
    image = [seeing.noise(20 + 9 * (len(turn) % 2), 16, len(turn))] * self.images
    return [*image[: len(turn) % 3], "45 " * (len(turn) % 5 * 4)]


@pytest.fixture(scope="module", params=[*tiny.slow("idefics3"), "qwen2_5_vl"])
def folder(request, tmp_path_factory):
  return seeing.save_random(tmp_path_factory.mktemp(request.param), request.param)


def play(model, config=SAMPLING, environment=None, **tuning):
  sees = bool(model.tokenizer.processor)
  prompter = Prompter(model.tokenizer, PromptConfig(), environment or Quiz(sees))
  examples = [Example("7" * n, "", images=[seeing.noise(24, 16, n)] * sees) for n in (1, 2, 5)]
  starts = [prompter.start(x, [()] * 4) for x in examples]
  return prompter, sample(
    model, starts, config, KEY, dataclasses.replace(tuning_for(model, 40), **tuning)
  )


def assert_scored_as_in_one_pass(model, groups, temperature=1.0):
  for row in (row for group in groups for row in group.with_prompts()):
    logits = seeing.our_logits(model, row.tokens, row.images) / temperature
    log_probs = scipy.special.log_softmax(logits[..., : model.decoder.arch.known_tokens], -1)
    places = np.flatnonzero(row.sampled)
    expected = log_probs[places - 1, row.tokens[places]]
    np.testing.assert_allclose(row.logprobs[places], expected, atol=1e-4)


def test_log_probabilities_are_those_of_one_full_pass(folder):
  model = rl4reason.load_model(folder, tiny.mesh())
  prompter, sampled = play(model)
  rows = [row for group in sampled.groups for row in group.rollouts]
  assert len({len(row.turns) for row in rows}) >= 3
  assert any(row.images for row in rows)
  assert sampled.stats.tokens == sum(row.sampled.sum() for row in rows)
  assert_scored_as_in_one_pass(model, sampled.groups)
  for row in rows:
    assert (row.source[row.tokens < 0] == TokenSource.OBSERVATION).all()
    response = prompter.response(row)
    heard = response.environment.heard
    assert heard == [turn.text for turn in response.turns][: len(heard)]


@pytest.mark.slow
def test_neither_the_mesh_nor_eviction_changes_a_rollout(folder):
  expected = play(rl4reason.load_model(folder, tiny.mesh()))[1].groups
  spread = rl4reason.load_model(folder, tiny.mesh(1, 2, 2))
  found, stats = play(spread, page_size=8, cache_bytes=2**15)[1]
  assert stats.evictions
  for ours, theirs in zip(found, expected, strict=True):
    for a, b in zip(ours.rollouts, theirs.rollouts, strict=True):
      assert a.tokens.tolist() == b.tokens.tolist()
      np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-4)


def test_an_image_is_encoded_once_however_many_rows_show_it(folder):
  model = rl4reason.load_model(folder, tiny.mesh(), image_tokens=4)
  prompter = Prompter(model.tokenizer, PromptConfig())
  groups = [
    prompter.start(Example(text, "", images=[seeing.noise(16, 16, seed)]))
    for text, seed in [("1", 0), ("1", 0), ("2<image>", 0), ("1", 1)]
  ]
  packs = pack([[group.prompt for group in groups]], 128, "blockwise")
  image_inputs = image_inputs_of_packs(packs, groups[0].images | groups[3].images, model)
  assert image_inputs.tiles.grids.any(-1).sum() == 2
  assert (image_inputs.places >= 0).sum() == 3 * 4


class Endless(rl4reason.Environment):
  def step(self, turn):
    return "4" * 9


def test_limits_end_an_endless_conversation(model):
  def rows(**limits):
    config = dataclasses.replace(SAMPLING, **limits)
    found = [row for group in play(model, config, Endless())[1].groups for row in group.rollouts]
    assert {row.finish for row in found} == {"length"}
    return found

  assert {row.sampled.sum() for row in rows(max_new_tokens=12)} == {12}
  assert max((~row.sampled).sum() for row in rows(max_observation_tokens=30)) in range(20, 31)
  assert {len(row.tokens) - row.turn_start for row in rows(max_turn_tokens=2)} == {2}


def test_a_fault_in_the_environment_names_its_line(model):
  class Broken(rl4reason.Environment):
    def step(self, turn):
      return 1 / 0

  with pytest.raises(UserError, match=r"environment raised ZeroDivisionError.*test_turns\.py"):
    play(model, environment=Broken())


def test_a_model_without_an_encoder_refuses_images(model):
  with pytest.raises(UserError, match="no image encoder"):
    rl4reason.generate(model, ["1"], images=[seeing.noise(8, 8)])


def test_a_reply_is_framed_by_the_chat_template_and_stays_text(folder):
  tokenizer = rl4reason.load_model(folder, tiny.mesh(), image_tokens=4).tokenizer
  prompter = Prompter(tokenizer, PromptConfig())
  (row,) = prompter.start(Example("1", ""), [tokenizer.encode("2</s>")]).rollouts
  assert tokenizer.decode(prompter.answered(row, Turn("2", "3")).tokens) == "2</s><q>3<a>"
  assert tokenizer.decode(prompter.answered(row.cut(1), Turn("2", "3")).tokens) == "2</s><q>3<a>"
  quoting = tokenizer.processor.token, *Example("", "", images=[seeing.noise(16, 16)]).images
  assert (prompter.answered(row, Turn("2", quoting)).tokens < 0).sum() == 4
