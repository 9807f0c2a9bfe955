"""The settings of evolution strategies, and the step that a population's rewards call for.

Full-parameter ES is that of arXiv:2509.24372, and low-rank ES is EGGROLL (arXiv:2511.16652).
"""

import dataclasses
import math

import numpy as np

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, NonNegative, Positive, Several


@dataclasses.dataclass(slots=True)
class EvolutionConfig:
  population: Several = 32
  sigma: Positive = 1e-3
  alpha: NonNegative | None = None  # None is each paper's own; see `step_size`.
  noise_rank: Natural = 0  # 0 perturbs every weight on its own.
  teams: Count = 1  # Each has an equal share of the members, and of a step's prompts.
  mirrored: bool = False  # Members 2j and 2j + 1 have opposite noise.
  rank_shaping: bool = False  # A member's place in its team stands in for its mean reward.

  def check(self, prompts_per_step: int) -> None:
    size, left = divmod(self.population, self.teams)
    if left or prompts_per_step % self.teams:
      raise UserError(
        f"es.teams={self.teams} must divide both es.population={self.population} and "
        f"prompts_per_step={prompts_per_step}."
      )
    if size < 2 or (self.mirrored and size % 2):
      raise UserError(
        f"A team has {size} member(s) (es.population / es.teams). It needs at least 2 to compare, "
        "and an even number under es.mirrored."
      )

  def step_size(self) -> float:
    """EGGROLL's learning rate, 1 by default, is this over sigma sqrt(population)."""
    published = self.sigma * (math.sqrt(self.population) if self.noise_rank else 0.5)
    return published if self.alpha is None else self.alpha

  def noise_of(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each member's direction, and how far along it the member lies."""
    directions, flipped = np.divmod(members, 1 + self.mirrored)
    return directions.astype(np.int32), (self.sigma * (1 - 2 * flipped)).astype(np.float32)


def standard_scores(fitness: np.ndarray, config: EvolutionConfig) -> np.ndarray:
  """Each member's fitness [N], less its team's mean, over the population's standard deviation."""
  teams = np.asarray(fitness, float).reshape(config.teams, -1)
  if config.rank_shaping:
    teams = np.stack([_ranks(team) for team in teams])
  # Rounding in a mean must not turn equal rewards into a step.
  centred = (teams - teams.mean(1, keepdims=True)) * (np.ptp(teams, axis=1, keepdims=True) > 0)
  spread = math.sqrt(teams.var() + 1e-5) if config.noise_rank else teams.std() + 1e-8
  return centred.ravel() / spread


def coefficients(fitness: np.ndarray, config: EvolutionConfig) -> np.ndarray:
  """How much of each direction the update adds to the weights."""
  steps = standard_scores(fitness, config) * config.step_size() / config.population
  return (steps[::2] - steps[1::2] if config.mirrored else steps).astype(np.float32)


def _ranks(values: np.ndarray) -> np.ndarray:
  """Equal values share the mean of their places."""
  ordered = np.sort(values)
  return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
