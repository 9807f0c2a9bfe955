"""Supervised fine-tuning: groups of one row, the expert's, under the likelihood loss."""

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp

from rl4reason.data.example import Example
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.responses import Response
from rl4reason.training.guide import Guide, Imitation, Proposal
from rl4reason.training.objectives import Objective

if TYPE_CHECKING:
  from rl4reason.training.config import Config


class WholeTraces(Guide):
  """A whole trace ends in the stop token, so nothing is sampled."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [dataclasses.replace(p, prefixes=(p.trace.tokens,)) for p in unguided if p.trace]

  def imitation(self) -> Imitation:
    return Imitation(jnp.positive, weight=1.0)


def supervised(config: "Config") -> "Config":
  """`config` with the settings of RL replaced by those that make the loop do SFT."""
  return dataclasses.replace(
    config,
    guide=WholeTraces(),
    samples_per_prompt=1,
    objective=Objective(),
    reward=_ungraded,
    sampling=dataclasses.replace(config.sampling, temperature=1.0),
  )


def _ungraded(example: Example, response: Response) -> float:
  return 0.0
