"""Hands out a row's fields by their roles."""

from collections.abc import Iterable, Iterator
from typing import Any

from rl4reason.data.chats import written_chat
from rl4reason.data.fields import Plan, look_up
from rl4reason.data.values import written_data

Found = list[tuple[str, Any]]  # Values, with the names of their fields.

_MAY_BE_CHATS = ("question", "solution")


class Fields:
  """One row's fields. Each is handed out once, and `rest` returns the others."""

  __slots__ = ("plan", "used", "values")

  def __init__(self, values: dict[str, Any], plan: Plan) -> None:
    self.values, self.plan, self.used = values, plan, set[str]()

  def tiers(self, role: str) -> Iterator[Found]:
    """Yields the unused values of each of the role's tiers that has any, the best tier first."""
    for tier in self.plan[role]:
      if found := self._values_of(tier, role):
        yield found

  def take(self, role: str) -> Found:
    """Returns the values of the role's best tier, and marks them as used."""
    for tier in self.plan[role]:
      if found := self._values_of(tier, role):
        for name, _ in found:
          self.used.add(name)
        return found
    return []

  def first(self, role: str) -> Any:
    """Returns the role's value, or None if the row has none."""
    return found[0][1] if self.plan[role] and (found := self.take(role)) else None

  def rest(self) -> dict[str, Any]:
    """Returns the fields that have not been handed out."""
    return {key: value for key, value in self.values.items() if key not in self.used}

  def _values_of(self, tier: Iterable[tuple[str, Any]], role: str) -> Found:
    found = []
    for key, inner in tier:
      value = self.values[key]
      if inner:
        value = written_data(value)
        value = look_up(value, inner) if isinstance(value, dict) else None
      elif role in _MAY_BE_CHATS and isinstance(value, str) and value.startswith("["):
        value = written_chat(value) or value
      is_empty = value is None or (isinstance(value, (str, list)) and not value)
      if key not in self.used and not is_empty and not (role == "answer" and _is_nested(value)):
        found.append((f"{key}.{inner}" if inner else key, value))
    return found


def _is_nested(value: Any) -> bool:
  """Returns whether a field holds a structure, such as tests or a chat, and so is no answer."""
  if isinstance(value, list):
    return any(isinstance(item, dict | list) for item in value)
  return isinstance(value, dict)
