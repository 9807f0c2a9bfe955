"""Makes a model think for longer or shorter, within its own turn, and then answer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.conversation import take_turns, with_prompt
from rl4reason.sampling.plays import Seat
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample

PROMPT = PromptConfig(
  instruction="\nReason step by step in <think></think>, then answer in <answer></answer>.",
  prefill="<think>",
)
_END, _CLOSING, _DOUBT = "</think>", "</think><answer>", " Wait,"
_ANSWER_TOKENS = 32

Attempt = dict[str, Any]  # The `thinking`, its length in `tokens`, and the `answer`.


class ThoughtSampler:
  """Samples thoughts greedily, so that one long thought also gives all the shorter ones."""

  def __init__(self, model: Model, most: int) -> None:
    self.model, self._most = model, most
    self.prompter = Prompter(model.tokenizer, PROMPT)

  def check_fit(self, examples: Sequence[Example]) -> None:
    room = self.model.decoder.arch.context - self._most - 2 * _ANSWER_TOKENS
    for example in examples:
      if not example.images:
        raise UserError(f"{example} has no image.")
      if (length := len(self.prompter.encode(example))) > room:
        raise UserError(
          f"{example} has {length} tokens, and the model's context leaves {room} beside the "
          "thought. Allow fewer tokens for an image, or for the thought."
        )

  def think(self, examples: Sequence[Example], waits: int = 0) -> list[Group]:
    """Samples an unclosed thought for each example, and extends it `waits` times with "Wait,"."""
    partner = functools.partial(_doubt, self, waits) if waits else None
    starts = [dataclasses.replace(self.prompter.start(x), partner=partner) for x in examples]
    groups = self._sampled(starts, max(1, self._most), _END)
    return [
      dataclasses.replace(x, rollouts=(self.opened(x.rollouts[0]),), partner=None) for x in groups
    ]

  def answer(self, thoughts: Sequence[Group], cuts: Sequence[Sequence[int]]) -> list[list[Attempt]]:
    """Cuts each thought at each of its lengths in `cuts`, and samples an answer from there."""
    tokenizer = self.model.tokenizer
    closing = Rollout.given(tokenizer.encode(_CLOSING), TokenSource.OBSERVATION)
    kept = [[x.rollouts[0].cut(n) for n in own] for x, own in zip(thoughts, cuts, strict=True)]
    starts = [
      dataclasses.replace(thought, rollouts=tuple(row.then(closing) for row in rows))
      for thought, rows in zip(thoughts, kept, strict=True)
    ]

    def attempt(thought: Rollout, whole: Rollout) -> Attempt:
      whole = dataclasses.replace(whole, turn_start=len(thought.tokens) + len(closing.tokens))
      answer = self.prompter.continuation(whole).partition("</answer>")[0].strip()
      text = tokenizer.decode(thought.tokens)
      return {"thinking": text, "tokens": len(thought.tokens), "answer": answer}

    groups = self._sampled(starts, _ANSWER_TOKENS, "</answer>")
    return [list(map(attempt, rows, x.rollouts)) for rows, x in zip(kept, groups, strict=True)]

  def lengths_with_waits(self, thought: Group, counts: Sequence[int]) -> list[int]:
    row, doubt = thought.rollouts[0], len(self.model.tokenizer.encode(_DOUBT))
    starts = [*np.flatnonzero(~row.sampled)[::doubt].tolist(), len(row.tokens)]
    return [starts[min(count, len(starts) - 1)] for count in counts]

  def opened(self, row: Rollout) -> Rollout:
    """Removes a rollout's stop token or closing tag, but keeps its reason for ending."""
    length, decode = len(row.tokens), self.model.tokenizer.decode
    if row.finish == "stop_string":
      inside = len(decode(row.tokens).rpartition(_END)[0])
      while len(decode(row.tokens[:length])) > inside:
        length -= 1
    elif length and row.tokens[-1] in self.model.tokenizer.stop_ids:
      length -= 1
    return dataclasses.replace(row.cut(length), finish=row.finish)

  def _sampled(self, starts: Sequence[Group], tokens: int, stop: str) -> list[Group]:
    return sample(
      self.model, starts, SamplingConfig(tokens, 0.0, stop=[stop]), jax.random.key(0)
    ).groups


async def _doubt(thinker: ThoughtSampler, waits: int, seat: Seat) -> Rollout:
  """Plays a thought, and appends "Wait," the first `waits` times that it ends."""
  doubts = [Rollout.given(thinker.model.tokenizer.encode(_DOUBT), TokenSource.OBSERVATION)] * waits

  async def answer(row: Rollout) -> Rollout:
    return thinker.opened(row).then(doubts.pop()) if doubts else row

  return with_prompt(seat.request.group, await take_turns(seat, seat.request.group, answer))
