"""The reward that an environment gives itself."""

import dataclasses
from typing import Any

from rl4reason.data.example import Example
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.protocol import AnyReward, parts_of
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.defaults import is_auto


@dataclasses.dataclass(frozen=True)
class EnvironmentReward:
  """What a TRL environment's `get_reward` returned, or the sum of an OpenEnv episode's rewards."""

  needs_answer = False

  def __call__(self, example: Example, response: Response) -> float:
    reward = response.ending.reward
    return Grade(0, "unscored") if reward is None else reward


def with_environment_reward(reward: AnyReward, environment: Any) -> AnyReward:
  """Adds an environment's own reward, if it has one. That replaces a reward that nobody chose."""
  parts = parts_of(reward)
  if not getattr(environment, "has_reward", False) or EnvironmentReward() in parts:
    return reward
  is_default = (
    isinstance(reward, CorrectAnswer)
    and is_auto(reward.answer_format)
    and reward == CorrectAnswer()
  )
  return EnvironmentReward() if is_default or not parts else [*parts, EnvironmentReward()]
