"""Proposals and outcomes for guides, made without sampling."""

import functools
import random

import numpy as np

from rl4reason import Example
from rl4reason.collecting.guide import Outcome, Proposal
from rl4reason.collecting.traces import Traces
from rl4reason.models.scratch import ScratchConfig
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.config import PromptConfig
from rl4reason.sampling.prompts import Prompter


@functools.cache
def characters():
  return scratch_tokenizer(ScratchConfig().alphabet)


def trace(solution, answer="42", question="Q?", *, tokenizer=None, room=10_000, **prompt):
  prompter = Prompter(tokenizer or characters(), PromptConfig(**prompt))
  return Traces([Example(question, answer, solution)], prompter, room, None).get(0)


def lines(count):
  """A trace with so many lines of working, of two tokens each with the line break."""
  return "x\n" * count + "#### 42"


def proposal(solution, *, slot=0, index=0, visit=0, rows=8, seed=0):
  example, rng = Example("Q?", "42", solution), random.Random(seed)
  return Proposal(slot, index, visit, rng, example, trace(solution), "Q?", ((),) * rows)


def outcome(proposal, right, form=0.0):
  """With the first `right` rows right, and a format reward for all."""
  correct = (np.arange(len(proposal.prefixes)) < right).astype(float)
  return Outcome(None, Scores(correct + form, {"correct": correct}), proposal)


def text(tokens):
  return characters().decode(tokens)
