"""Stops a run that would go on without learning, and says why."""

import collections
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from rl4reason.collecting.guide import Outcome
from rl4reason.collecting.step_metrics import tool_results
from rl4reason.rewards.failures import RecentFailures
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.training.config import Config

# These metrics are summed over a run, for results.json.
COUNTED = (
  "grader_timeouts",
  "grader_errors",
  "tool_calls",
  "tool_errors",
  "tool_failures",
  "agent_errors",
)

_CALLS_WITHOUT_SUCCESS = 200
_FIRST_DRY_STEPS, _LATER_DRY_STEPS = 5, 20

_log = logging.getLogger(__name__)


class Health:
  """Watches one stage's graders, tools, agent and dropped responses, alike on every host."""

  def __init__(self, config: Config) -> None:
    self._config, self._grader, self._tools = config, RecentFailures(), RecentFailures()
    self._since_success = self._agent_errors = self._dry_steps = self._steps = 0
    self._agent_has_ended = False
    self._logged = collections.Counter[str]()

  def check_samples(
    self, metrics: Mapping[str, Any], outcomes: Iterable[Outcome], rows: int, *, is_last: bool
  ) -> None:
    """Logs a step's failed grades and tool calls, and raises before the update if they are common.

    Args:
      metrics: those of the step's samples.
      outcomes: some of its groups, from which an error is quoted.
      rows: the number of responses.
      is_last: whether the stage ends with this step.
    """
    if "length" not in metrics:  # Nothing was sampled.
      if self._config.agent:
        raise TaskError(
          "The agent never called the policy. It must use the client that it is given."
        )
      return
    counts = {name: int(metrics.get(name, 0)) for name in COUNTED}
    if errors := counts["grader_errors"]:
      self._log(
        "grader", "The grader failed on %d of %d responses. They are left out.", errors, rows
      )
    self._grader.check_grader(errors, rows, is_all=is_last)

    self._check_agent(counts["agent_errors"], outcomes, rows, is_last)

    calls, errors = counts["tool_calls"], counts["tool_errors"]
    self._tools.add(counts["tool_failures"], calls)
    self._since_success = self._since_success + calls if errors == calls else 0
    if not errors:
      return
    quoted = _tool_error(outcomes)
    self._log("tools", "%d of %d tool calls gave an error%s.", errors, calls, quoted)
    if self._tools.are_common or (is_last and self._tools.failed == self._tools.tried):
      fault = f"A tool broke down in {self._tools.failed} of the last {self._tools.tried} calls"
    elif self._since_success >= _CALLS_WITHOUT_SUCCESS:
      fault = f"None of the last {self._since_success} tool calls has succeeded"
    else:
      return
    raise TaskError(f"{fault}{quoted}. Fix that, and run the same command again.")

  def check_update(self, metrics: Mapping[str, Any], *, is_last: bool) -> None:
    """Raises if `drop_truncated` leaves nothing to train on, step after step."""
    if not self._config.objective.drop_truncated or "truncated" not in metrics:
      return
    is_dry = not metrics.get("policy_tokens") and metrics["truncated"] > 0.5
    self._steps, self._dry_steps = self._steps + 1, (self._dry_steps + 1) * is_dry
    cause = (
      f"objective.drop_truncated has left no token to train on, since {metrics['truncated']:.0%} "
      f"of the responses reach sampling.max_new_tokens={self._config.sampling.max_new_tokens}"
    )
    if is_dry:
      self._log("dry", "%s.", cause)
    has_never_trained = self._dry_steps == self._steps and (
      self._steps >= _FIRST_DRY_STEPS or (is_last and self._steps == self._config.steps)
    )
    if has_never_trained or self._dry_steps >= _LATER_DRY_STEPS:
      raise UserError(
        f"For {self._dry_steps} step(s), {cause}. Raise that limit or turn drop_truncated off, in "
        "a new run or a fork."
      )

  def _check_agent(
    self, errors: int, outcomes: Iterable[Outcome], rows: int, is_last: bool
  ) -> None:
    """Stops an agent that never gets to its end, since its own code is then the likely cause."""
    self._agent_errors = self._agent_errors + rows if errors == rows else 0
    self._agent_has_ended |= errors < rows
    if not errors:
      return
    found = (row.ending.error for x in outcomes for row in x.group.rollouts)
    quoted = next((f", such as {error:.300}" for error in found if error), "")
    if self._agent_errors >= _CALLS_WITHOUT_SUCCESS or (is_last and not self._agent_has_ended):
      raise TaskError(
        f"The agent raised in all of the last {self._agent_errors} rollouts{quoted}. "
        "Fix that, and run the same command again."
      )

  def _log(self, topic: str, *message: Any) -> None:
    """Logs the first, second, fourth and so on of a topic's messages."""
    self._logged[topic] += 1
    if self._logged[topic].bit_count() == 1:
      _log.warning(*message)


def _tool_error(outcomes: Iterable[Outcome]) -> str:
  """Quotes an error of a tool, and one that is the tool's own fault if there is any."""
  found = {x.outcome: str(x) for x in tool_results(outcomes)}
  text = found.get("failed", found.get("refused"))
  return "" if text is None else f", such as {text!r:.200}"
