"""Which of a row's fields holds the question, the answer and the rest."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rl4reason.runtime.errors import UserError, abridge

# For each role, tiers of names. The first tier with a value wins, and its values must agree.
_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
  "question": (
    ("question", "problem"),
    ("prompt", "query"),
    ("messages", "conversations"),
    ("instruction",),
    ("input",),
    ("context",),
  ),
  "preamble": (("body", "context", "passage"),),
  "answer": (
    ("answer", "final_answer", "correct_answer", "expected_answer", "ground_truth", "gold"),
    ("reward_model.ground_truth", "reward_model.ground_truth.target"),
    ("answerkey", "answer_key", "answer_value", "answers"),
    ("target",),
    ("correct", "label"),
  ),
  "solution": (
    ("solution", "reward_model.ground_truth.solution"),
    ("worked_solution", "rationale", "explanation", "annotation", "answer_cot"),
    ("extra_info.solution", "extra_info.answer"),
    ("equation",),
    ("output",),
  ),
  "alternatives": (("alternatives",),),
  "options": (("options", "choices"),),
  "images": (("decoded_image",), ("images", "image"), ("image_path", "image_paths", "frames")),
  "level": (("level",), ("difficulty",), ("extra_info.level",)),
  "subject": (
    *(("subject",), ("subfield",), ("category",), ("topic",), ("type",)),
    *(("original_question_type",), ("data_type",), ("tag",)),
  ),
}

# For each role, tiers of the keys that may hold it, each with the name to seek inside it.
Plan = dict[str, list[list[tuple[str, str]]]]


@dataclasses.dataclass(slots=True, kw_only=True)
class FieldNames:
  """Names that override the usual ones. A dotted name reaches into nested objects."""

  question_field: str | None = None
  answer_field: str | None = None  # "" is for questions without answers.
  solution_field: str | None = None
  options_field: str | None = None
  images_field: str | None = None  # "" leaves the images out.
  level_field: str | None = None
  subject_field: str | None = None
  decimal: Literal[".", ","] | None = None  # The decimal mark of a CSV file.


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
  """A field's name without its case and spacing."""
  return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def header_score(cells: Sequence[str], names: FieldNames) -> int:
  """How many of the two needed fields a table's line names."""
  found = {plain_name(cell) for cell in cells}
  question, answer, solution = (
    any(found.intersection(tier) for tier in _tiers(role, names))
    for role in ("question", "answer", "solution")
  )
  return (question or "response" in found) + (
    answer or solution or (question and names.answer_field == "")
  )


def look_up(row: Mapping[str, Any], name: str) -> Any:
  """The value of a plain, perhaps dotted, name; None if the row has none."""
  value: Any = row
  for part in [name] if name in _keys(tuple(row)) else name.split("."):
    keys = _keys(tuple(value)).get(part) if isinstance(value, dict) else None
    value = value[keys[0]] if keys else None
  return value


def make_plan(names: FieldNames, keys: tuple[str, ...]) -> Plan:
  present, plan = _keys(keys), {}
  for role in _NAMES:
    tiers = []
    for tier in _tiers(role, names):
      split = [(name, "") if name in present else name.partition(".")[::2] for name in tier]
      tiers.append([(key, inner) for outer, inner in split for key in present.get(outer, ())])
    plan[role] = list(filter(None, tiers))
    if (name := getattr(names, f"{role}_field", None)) and not plan[role]:
      raise UserError(f"there is no field '{name}'. The fields are {abridge(keys, 12)}")
  return plan


def _tiers(role: str, names: FieldNames) -> tuple[tuple[str, ...], ...]:
  given = getattr(names, f"{role}_field", None)
  if role in ("images", "answer") and given == "":
    return ()
  return ((plain_name(given),),) if given else _NAMES[role]


@functools.lru_cache(maxsize=256)
def _keys(keys: tuple[str, ...]) -> dict[str, list[str]]:
  by_name: dict[str, list[str]] = {}
  for key in keys:
    by_name.setdefault(plain_name(key), []).append(key)
  return by_name
