"""Which of a row's fields holds the question, the answer and the rest."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from rl4reason.data.chats import written_chat
from rl4reason.data.values import written_data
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
    ("content",),
    ("question_content", "quiz"),
  ),
  "starter_code": (("starter_code",),),
  "system": (("system", "system_prompt"),),
  "history": (("history",),),
  "prefill": (("prefill",),),
  "preamble": (("body", "context", "passage"),),
  "table": (("table",),),
  "hint": (("hint",),),
  "answer": (
    ("reward_model.ground_truth", "reward_model.ground_truth.target"),
    ("reward_model.ground_truth.solution_text_format", "solution_text_format"),  # Logic-RL
    ("answer", "final_answer", "correct_answer", "expected_answer", "ground_truth", "gold"),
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
    ("completion",),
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
# Names too common to trust, which count only in a row that also has the field they are under.
_NAMES_BESIDE: dict[str, dict[str, str]] = {
  "test_list": {"question": "text", "solution": "code"},  # MBPP
  "entry_point": {"solution": "canonical_solution"},  # HumanEval
  "complete_prompt": {"question": "instruct_prompt"},  # BigCodeBench
  "public_tests": {"question": "description"},  # CodeContests
  "query": {"solution": "response"},  # MetaMathQA
  "instruction": {"solution": "response"},
  "prompt": {"solution": "response"},
}
_OPTION_COLUMN = re.compile(r"(?:option|choice|op)_?([a-j]|\d)")
_WRONG_OPTION_COLUMN = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)s?_?\d?")
_IMAGE_COLUMN = re.compile(r"image_?(\d{1,2})")

# For each role, tiers of the keys that may hold it, each with the name to seek inside it.
Plan = dict[str, list[list[tuple[str, str]]]]

Found = list[tuple[str, Any]]  # Values, with the names of their fields.

_MAY_BE_CHATS = ("question", "solution")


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
  # How a multiple-choice answer names its option. None works it out from the whole file.
  answer_style: Literal["label", "text", "from_0", "from_1"] | None = None
  decimal: Literal[".", ","] | None = None  # The decimal mark of a CSV file.


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
  """Returns a field's name in lower case, with underscores for its spaces and hyphens."""
  return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def header_score(cells: Sequence[str], names: FieldNames) -> int:
  """Returns how many of the two needed fields, a question and an answer, a table's line names."""
  found = {plain_name(cell) for cell in cells}
  question, answer, solution = (
    any(found.intersection(tier) for tier in _tiers(role, names))
    for role in ("question", "answer", "solution")
  )
  return (question or "response" in found) + (
    answer or solution or (question and names.answer_field == "")
  )


def look_up(row: Mapping[str, Any], name: str) -> Any:
  """Returns a field's value by its plain name, which may be dotted, or None if it is absent."""
  value: Any = row
  for part in [name] if name in _keys(tuple(row)) else name.split("."):
    keys = _keys(tuple(value)).get(part) if isinstance(value, dict) else None
    value = value[keys[0]] if keys else None
  return value


def make_plan(names: FieldNames, keys: tuple[str, ...]) -> Plan:
  """Returns where each role may be found in a row with these keys.

  The roles that end in `_columns` have one tier, which lists all their columns in order.
  """
  present, plan = _keys(keys), {}
  for role in _NAMES:
    tiers, own = [], _tiers(role, names)
    if own is _NAMES[role]:
      own += tuple((x[role],) for key, x in _NAMES_BESIDE.items() if key in present and role in x)
    for tier in own:
      split = [(name, "") if name in present else name.partition(".")[::2] for name in tier]
      tiers.append([(key, inner) for outer, inner in split for key in present.get(outer, ())])
    plan[role] = list(filter(None, tiers))
    if (name := getattr(names, f"{role}_field", None)) and not plan[role]:
      raise UserError(f"there is no field '{name}'. The fields are {abridge(keys, 12)}")
  letters = [key for key in "ABCDEFGHIJ" if key in keys] if {"A", "B"} <= {*keys} else []
  columns = {
    "option_columns": letters or _matching(_OPTION_COLUMN, keys),
    "wrong_option_columns": _matching(_WRONG_OPTION_COLUMN, keys),
    "image_columns": _matching(_IMAGE_COLUMN, keys) if names.images_field is None else [],
  }
  return plan | {
    role: [[(key, "") for key in found]] if found else [] for role, found in columns.items()
  }


def _matching(pattern: re.Pattern[str], keys: Sequence[str]) -> list[str]:
  found = [key for key in keys if pattern.fullmatch(plain_name(key))]
  return sorted(found, key=lambda key: (len(key), key))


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
