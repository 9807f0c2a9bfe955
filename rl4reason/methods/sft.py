"""Supervised fine-tuning: groups of one row, the expert's, under the likelihood loss."""

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp

from rl4reason.collecting.guide import Guide, Proposal, is_plain
from rl4reason.collecting.rollout import ungraded
from rl4reason.learner.learner import Metrics
from rl4reason.learner.objectives import Imitation, Objective
from rl4reason.learner.state import TrainState
from rl4reason.methods.step import Method, StepContext
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.errors import UserError

if TYPE_CHECKING:
  from rl4reason.training.config import Config


def sft_step(run: StepContext, state: TrainState) -> tuple[TrainState, Metrics]:
  """Raises the log-likelihood of the next examples' traces."""
  return run.update(state, run.learner.make_batch(run.collect(state)))


class WholeTraces(Guide):
  """Makes each group one row with the whole trace. It ends in a stop token, so none is sampled."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [dataclasses.replace(p, prefixes=(p.trace.tokens,)) for p in unguided if p.trace]

  def imitation(self) -> Imitation:
    return Imitation(jnp.positive, weight=1.0)


def _settle(config: "Config") -> "Config":
  """Replaces the settings of RL by those under which `collect` gives the traces themselves."""
  if not (config.stages or is_plain(config.guide) or isinstance(config.guide, WholeTraces)):
    raise UserError("method=sft samples nothing, so it has no use for a guide. Set guide=none.")
  return dataclasses.replace(
    config,
    guide=WholeTraces(),
    samples_per_prompt=1,
    objective=Objective(),
    reward=ungraded,
    agent=None,
    max_staleness=0,
    sampling=dataclasses.replace(config.sampling, temperature=1.0),
  )


SFT = Method(sft_step, _settle, is_supervised=True)
