"""Supervised fine-tuning: groups of one row, the expert's, under the likelihood loss."""

import dataclasses

import jax.numpy as jnp

from rl4reason.collecting.guide import Guide, Imitation, Proposal
from rl4reason.data.example import Example
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.responses import Response


class WholeTraces(Guide):
  """Makes each group one row with the whole trace. It ends in a stop token, so none is sampled."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [dataclasses.replace(p, prefixes=(p.trace.tokens,)) for p in unguided if p.trace]

  def imitation(self) -> Imitation:
    return Imitation(jnp.positive, weight=1.0)


def ungraded(example: Example, response: Response) -> float:
  """Stands in for the reward of SFT, which grades nothing."""
  return 0.0
