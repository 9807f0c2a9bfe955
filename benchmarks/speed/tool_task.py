"""A TRL environment and its problems. Both libraries' trainers import this as it is."""

import random
from typing import Any


class Account:
  """A balance, to which the model must pay two amounts."""

  def reset(self, **row: Any) -> str:
    self.balance, self.wanted = 0, sum(row["amounts"])
    return " Pay them in one at a time."

  def deposit(self, amount: int) -> int:
    """Pays into the account.

    Args:
      amount: How much to pay in.

    Returns:
      The new balance.
    """
    self.balance += amount
    return self.balance

  def get_reward(self) -> float:
    return float(self.balance == self.wanted)


def alternating(completions: list[Any], **_: Any) -> list[float]:
  """Gives every group a spread of rewards, so that no trainer may leave a rollout out."""
  return [2.0 * (index % 2) for index in range(len(completions))]


def rows(seed: int, count: int) -> list[dict[str, Any]]:
  rng = random.Random(seed)
  pairs = [[rng.randrange(1, 1000), rng.randrange(1, 1000)] for _ in range(count)]
  asked = "I have cheques for {} and {}."
  return [{"prompt": [{"role": "user", "content": asked.format(*x)}], "amounts": x} for x in pairs]
