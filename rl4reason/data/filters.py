"""Conditions on an example's fields, such as "level=3-5"."""

import dataclasses
import operator
import re
from typing import Any

from rl4reason.data.example import Example, label_key
from rl4reason.data.fields import look_up, plain_name
from rl4reason.data.values import as_text, read_level
from rl4reason.runtime.errors import UserError

_CONDITION = re.compile(r"([^=!<>]+)(!=|<=|>=|==?|<|>)(.+)")
_RANGE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:-|\.\.)\s*(\d+(?:\.\d+)?)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclasses.dataclass(frozen=True)
class Condition:
  """A test of one field against a list of values or ranges."""

  field: str
  relation: str
  values: tuple[Any, ...]  # Numbers, (low, high) ranges, and text in lower case.

  @classmethod
  def parse(cls, text: str) -> "Condition":
    if not (match := _CONDITION.fullmatch(text)):
      raise UserError(
        f"'{text}' is no condition. Write FIELD=A,B or FIELD!=A,B or level=3-5 or level>=3."
      )
    values = tuple(
      tuple(map(float, span.groups())) if (span := _RANGE.fullmatch(x.strip())) else _comparable(x)
      for x in match[3].split(",")
    )
    if match[2] in _ORDERS and (len(values) > 1 or not isinstance(values[0], int | float)):
      raise UserError(f"In '{text}', {match[2]} needs one number.")
    return cls(plain_name(match[1]), match[2], values)

  def value_in(self, example: Example, row: dict[str, Any]) -> Any:
    """Returns the field's value in the row, or else in the example that was read from it."""
    value = look_up(row, self.field)
    if value is None and self.field in ("question", "answer", "level", "subject"):
      value = getattr(example, self.field)
    return None if isinstance(value, dict | list) else _comparable(value)

  def holds(self, value: Any) -> bool:
    is_number = isinstance(value, int | float)
    if self.relation in _ORDERS:
      return is_number and _ORDERS[self.relation](value, self.values[0])
    among = any(
      is_number and x[0] <= value <= x[1] if isinstance(x, tuple) else x == value
      for x in self.values
    )
    return among != (self.relation == "!=")


def _comparable(value: Any) -> Any:
  return read_level(label_key(as_text(value)))
