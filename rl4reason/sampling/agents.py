"""An agent: the user's function, which talks to the policy through OpenAI's client."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from rl4reason.data.example import Example
from rl4reason.runtime.errors import UserError, needs_extra
from rl4reason.sampling.environments import AnyEnvironment
from rl4reason.sampling.plays import Partner

AgentFn = Callable[..., Any]  # Takes an example and a client, and returns the text to grade.


@dataclasses.dataclass(frozen=True)
class Agent:
  """Marks a function as an agent, where it takes the place of an environment."""

  function: AgentFn

  def partner(self, example: Example, template_kwargs: dict[str, Any] | None) -> Partner:
    """Returns what plays the rollouts of an example."""
    return functools.partial(player(), self.function, example, template_kwargs)


Counterpart = AnyEnvironment | Agent


def counterpart_of(environment: Counterpart | None, agent: AgentFn | None) -> Counterpart | None:
  """Returns whichever of the two is given."""
  if agent is None:
    return environment
  if environment is not None:
    raise UserError(
      "An agent runs its own environment, so give `agent` or `environment`, not both."
    )
  player()
  return Agent(agent)


def player() -> Callable[..., Any]:
  """Imports the code that plays an agent, which needs the extra's packages."""
  with needs_extra("agents", "An agent"):
    from rl4reason.sampling.endpoint.agent_play import play_agent
  return play_agent
