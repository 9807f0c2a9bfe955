"""The published form of a turn: a thought, then drawing operations in JSON or an answer."""

import ast
import dataclasses
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

SYSTEM = """\
You answer questions about space, and may draw on the images to help you. Images are numbered from \
1, and every drawing makes a new one. Coordinates are pixels from the top left corner.

Begin each turn with your reasoning in <think></think>, then take one action.

To draw boxes:
Action: Object Mapper
```json
[{"index": 1, "bbox_2d": [x1, y1, x2, y2], "label": "a name"}]
```
To draw lines:
Action: Path Tracer
```json
[{"index": 1, "start_point_2d": [x1, y1], "end_point_2d": [x2, y2], "label": "a name"}]
```
To finish:
Action: Answer
<answer> a letter or a number </answer>

Check each drawing. If a mark is wrong, draw it again under the same label."""

MAX_BLOCK = 20_000  # Characters.
_BLOCK = re.compile(r"^[ \t]*```json[ \t]*\r?\n(.*?)(```|\Z)", re.DOTALL | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Operation:
  """A labelled box or line that the model asks to draw on one image."""

  index: int  # Of the image to draw on, from 1.
  label: str
  points: tuple[float, ...]  # x, y, x, y: a box's corners, or a line's start and end.
  is_box: bool

  def as_json(self) -> dict[str, Any]:
    line = {"start_point_2d": self.points[:2], "end_point_2d": self.points[2:]}
    shape = {"bbox_2d": self.points} if self.is_box else line
    return {"index": self.index, **shape, "label": self.label}


def operations_in(turn: str) -> list[Operation] | None:
  """Returns a turn's drawing operations, or None if any JSON block or item is malformed.

  An item's keys decide whether it is a box or a line, whatever action the turn names.
  """
  found: list[Any] = []
  for block, fence in _BLOCK.findall(turn):
    items = _literal(block) if fence and len(block) <= MAX_BLOCK else None
    if not isinstance(items, list):
      return None
    found += map(_operation, items)
  return None if None in found else list(filter(None, found))


def answer_in(turn: str) -> str | None:
  """Returns the text of the turn's last answer block, or None if it has none."""
  before, closed, _ = turn.rpartition("</answer>")
  _, opened, answer = before.rpartition("<answer>")
  return answer.strip() if opened and closed else None


def is_well_formed(turn: str) -> bool:
  """Returns whether a turn has a thought, then "Action:", and no malformed operation."""
  thought, closed, action = turn.partition("</think>")
  opens = thought.lstrip().startswith("<think>") and action.lstrip().startswith("Action:")
  return bool(closed) and opens and operations_in(turn) is not None


def is_reflective(turns: Sequence[str]) -> bool:
  """Returns whether a later turn revises a mark, by drawing another under the same label."""
  earlier: dict[str, set[Operation]] = {}
  for turn in turns:
    operations = operations_in(turn) or []
    if any(earlier.get(x.label, set()) - {x} for x in operations):
      return True
    for operation in operations:
      earlier.setdefault(operation.label, set()).add(operation)
  return False


def drawing_turn(thought: str, *operations: Operation) -> str:
  """Writes a turn that states a thought and then draws these operations."""
  action = "Object Mapper" if operations[0].is_box else "Path Tracer"
  listed = json.dumps([operation.as_json() for operation in operations])
  return f"<think>{thought}</think> Action: {action}\n```json\n{listed}\n```"


def answer_turn(thought: str, answer: str) -> str:
  """Writes a turn that states a thought and then gives the final answer."""
  return f"<think>{thought}</think> Action: Answer\n<answer> {answer} </answer>"


def _literal(text: str) -> Any:
  """Parses JSON or a Python literal without running any code. Returns None if it is neither."""
  try:
    try:
      return json.loads(text)
    except ValueError:
      with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.strip())
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return None


def _operation(item: Any) -> Operation | None:
  if not isinstance(item, dict):
    return None
  is_box = "bbox_2d" in item
  parts: list[Any] = (
    [item["bbox_2d"]] if is_box else [item.get("start_point_2d"), item.get("end_point_2d")]
  )
  if not all(isinstance(x, list | tuple) and len(x) * len(parts) == 4 for x in parts):
    return None
  points = tuple(x for part in parts for x in part)
  index = item.get("index")
  label = item.get("label")
  valid = type(index) is int and isinstance(label, str) and {*map(type, points)} <= {int, float}
  return Operation(index, label, points, is_box) if valid else None  # type: ignore[arg-type]
