"""LUFFY: one row of each group is the expert's, with a shaped loss (arXiv:2504.14945)."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp

from rl4reason.collecting.guide import Guide, Proposal
from rl4reason.learner.objectives import Imitation, Objective, log_shaped
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.groups import Tokens
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Natural, Positive, Probability
from rl4reason.sampling.environments import AnyEnvironment


def shaped(logprobs: jax.Array, gamma: float) -> jax.Array:
  """Returns p / (p + gamma). The gradient flows through it, and is largest where p is gamma."""
  return jnp.exp(log_shaped(logprobs, gamma))


@dataclasses.dataclass(slots=True)
class Luffy(Guide):
  """The expert's row shares the baseline, so its pull fades as the policy begins to succeed."""

  expert_rows: Natural = 1
  # With p the policy's probability of an expert token, and A the row's advantage, the gain is
  # A p / (p + gamma), A p, A log p, or an SFT term that stays out of the baseline.
  loss: Literal["shaped", "unshaped", "log", "sft"] = "shaped"
  gamma: Positive = 0.1
  # The share of the trace in an expert row is drawn between these. The policy writes the rest.
  min_revealed: Probability = 1.0
  max_revealed: Probability = 1.0

  def check_sampling(
    self, objective: Objective, n: int, environment: AnyEnvironment | None
  ) -> None:
    if objective.has_critic:
      raise UserError(
        "LUFFY cannot use a critic: the expert's row takes its advantage from the group. "
        "Choose another objective, such as luffy."
      )
    if self.expert_rows >= n:
      raise UserError("guide.expert_rows must be below samples_per_prompt, which counts them.")
    if self.min_revealed > self.max_revealed:
      raise UserError("guide.min_revealed cannot exceed guide.max_revealed.")

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    def mixed(proposal: Proposal) -> Proposal:
      experts = tuple(self._prefix(proposal) for _ in range(self.expert_rows))
      return dataclasses.replace(proposal, prefixes=experts + proposal.prefixes[len(experts) :])

    return list(map(mixed, unguided))

  def imitation(self) -> Imitation:
    return {
      "shaped": Imitation(functools.partial(shaped, gamma=self.gamma)),
      "unshaped": Imitation(jnp.exp),
      "log": Imitation(jnp.positive),
      "sft": Imitation(jnp.positive, weight=1.0),
    }[self.loss]

  def _prefix(self, proposal: Proposal) -> Tokens:
    if not (trace := proposal.trace):
      return ()
    share = proposal.rng.uniform(self.min_revealed, self.max_revealed)
    # A whole trace ends in the stop token, so nothing is generated for its row.
    return trace.tokens if share == 1 else trace.hint(int(share * len(trace.tokens)))
