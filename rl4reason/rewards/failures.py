"""Notices when the failures of a grader or of a tool have become common."""

import collections

from rl4reason.runtime.errors import TaskError

_MOST = 0.25
_FEWEST, _WINDOW = 4, 200


class RecentFailures:
  """The failures among about the last 200 tries."""

  def __init__(self) -> None:
    self._counts = collections.deque[tuple[int, int]]()
    self.failed = self.tried = 0

  def add(self, failed: int, tried: int) -> None:
    """Counts the `tried` of a step or of a problem, of which `failed` have failed."""
    self._counts.append((failed, tried))
    self.failed, self.tried = self.failed + failed, self.tried + tried
    while self.tried - self._counts[0][1] >= _WINDOW:
      failed, tried = self._counts.popleft()
      self.failed, self.tried = self.failed - failed, self.tried - tried

  @property
  def are_common(self) -> bool:
    """Whether over a quarter have failed, and too many to be bad luck."""
    return self.failed >= _FEWEST and self.failed > _MOST * self.tried

  def check_grader(self, failed: int, tried: int, *, is_all: bool = False) -> None:
    """Counts a grader's failures, and raises a `TaskError` if they are common.

    With `is_all`, no more will be tried, so it also raises if a few tries have all failed.
    """
    self.add(failed, tried)
    if self.are_common or (is_all and self.failed == self.tried > 0):
      raise TaskError(
        f"The grader failed on {self.failed} of the last {self.tried} responses. The log has the "
        "cause. Fix it and run the same command again."
      )
