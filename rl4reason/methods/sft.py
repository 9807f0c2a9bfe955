"""Supervised fine-tuning: groups of one row, the expert's, under the likelihood loss."""

import dataclasses

import jax.numpy as jnp

from rl4reason.collecting.guide import Guide, Proposal
from rl4reason.learner.objectives import Imitation
from rl4reason.models.tokenizer import Tokenizer


class WholeTraces(Guide):
  """Makes each group one row with the whole trace. It ends in a stop token, so none is sampled."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [dataclasses.replace(p, prefixes=(p.trace.tokens,)) for p in unguided if p.trace]

  def imitation(self) -> Imitation:
    return Imitation(jnp.positive, weight=1.0)
