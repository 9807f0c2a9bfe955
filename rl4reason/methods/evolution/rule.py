"""The settings of evolution strategies (ES), and the update that a population's fitness gives.

Full-parameter ES is that of arXiv:2509.24372, and low-rank ES is EGGROLL (arXiv:2511.16652).
"""

import dataclasses
import math

import numpy as np

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, NonNegative, Positive, Several


@dataclasses.dataclass(slots=True)
class EvolutionConfig:
  """The settings of ES. A member of the population is the model with one perturbation added."""

  population: Several = 32
  sigma: Positive = 1e-3  # The standard deviation of the perturbations.
  alpha: NonNegative | None = None  # The step size. None takes the paper's; see `step_size`.
  noise_rank: Natural = 0  # The rank of a matrix's noise. 0 perturbs every weight independently.
  teams: Count = 1  # Members, and a step's prompts, are divided equally among this many teams.
  mirrored: bool = False  # Members 2j and 2j + 1 have opposite noise.
  rank_shaping: bool = False  # Use a member's rank in its team as its fitness, not its reward.

  def check(self, prompts_per_step: int) -> None:
    """Raises a `UserError` unless the members and the prompts divide into valid teams."""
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
    """Returns `alpha` or, if that is None, the step size of the method's paper.

    That is sigma / 2 for full-parameter ES, and sigma * sqrt(population) for EGGROLL. EGGROLL's own
    learning rate, 1 by default, is the step size divided by sigma * sqrt(population).
    """
    published = self.sigma * (math.sqrt(self.population) if self.noise_rank else 0.5)
    return published if self.alpha is None else self.alpha

  def noise_of(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each member's noise direction, and its scale: sigma or -sigma.

    Both have the shape of `members`, which holds indices into the population.
    """
    directions, flipped = np.divmod(members, 1 + self.mirrored)
    return directions.astype(np.int32), (self.sigma * (1 - 2 * flipped)).astype(np.float32)


def standard_scores(fitness: np.ndarray, config: EvolutionConfig) -> np.ndarray:
  """Returns z-scores of `fitness` [population], which is first ranked under `rank_shaping`.

  Each member is centred on its team's mean, and divided by the population's standard deviation.
  """
  teams = np.asarray(fitness, float).reshape(config.teams, -1)
  teams = teams / max(1, np.abs(teams).max() / 1e100)  # Their squares must not overflow.
  if config.rank_shaping:
    teams = np.stack([_ranks(team) for team in teams])
  # Rounding in a mean must not turn equal rewards into a step.
  centred = (teams - teams.mean(1, keepdims=True)) * (np.ptp(teams, axis=1, keepdims=True) > 0)
  std = math.sqrt(teams.var() + 1e-5) if config.noise_rank else teams.std() + 1e-8
  return centred.ravel() / std


def coefficients(fitness: np.ndarray, config: EvolutionConfig) -> np.ndarray:
  """Returns the coefficient of each noise direction in the update, given `fitness` [population].

  There is one direction for each member or, under `mirrored`, for each pair of members.
  """
  steps = standard_scores(fitness, config) * config.step_size() / config.population
  return (steps[::2] - steps[1::2] if config.mirrored else steps).astype(np.float32)


def _ranks(values: np.ndarray) -> np.ndarray:
  """Returns the rank of each value. Tied values get the mean of their ranks."""
  ordered = np.sort(values)
  return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
