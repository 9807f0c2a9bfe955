"""Rules that say when enough solutions have been drawn. Each sees the kinds of answer so far."""

import collections
import math
from collections.abc import Callable, Hashable

from rl4reason.consistency.agreement import Classes

_LEAD = 3
_CERTAIN, _WINDOW = 0.95, 5


def lead(kinds: Classes, most: int) -> bool:
  """Stops when the leader is three votes ahead, or the draws that are left cannot catch it."""
  a, b = _top_two(kinds)
  return a - b >= min(_LEAD, most - len(kinds) + 1)


def beta(kinds: Classes, most: int) -> bool:
  """Stops when the leader is likely to stay ahead (Adaptive-Consistency, arXiv:2305.11860)."""
  return chance_of_leading(*_top_two(kinds)) >= _CERTAIN


def window(kinds: Classes, most: int) -> bool:
  """Stops when the last whole window of five is unanimous (ESC, arXiv:2401.10480)."""
  last = set(kinds[-_WINDOW:])
  return len(kinds) % _WINDOW == 0 and len(last) == 1 and None not in last


RULES: dict[str, Callable[[Classes, int], bool]] = {
  "lead": lead,
  "beta": beta,
  "window": window,
  "never": lambda kinds, most: False,
}
FEWEST = {"lead": _LEAD, "beta": 4, "window": _WINDOW, "never": None}  # That could settle it.


def chance_of_leading(a: int, b: int) -> float:
  """Returns P(X > 1/2) for X from Beta(a + 1, b + 1)."""
  return sum(math.comb(a + b + 1, j) for j in range(a + 1)) / 2 ** (a + b + 1)


def voters(rule: str, kinds: Classes) -> slice:
  """Returns which of the solutions that were drawn decide the answer."""
  return slice(-_WINDOW if rule == "window" and window(kinds, 0) else 0, None)


def _top_two(kinds: Classes) -> tuple[int, int]:
  counts = collections.Counter[Hashable](x for x in kinds if x is not None)
  a, b, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
  return a, b
