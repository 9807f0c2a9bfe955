"""Turns rows into examples."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.fields import FieldNames, Plan, look_up, make_plan, plain_name
from rl4reason.data.options import label_of, listed_in, read_options, with_options
from rl4reason.data.values import BOX, MARKER, as_text, final_answer, read_answers, read_level
from rl4reason.runtime.errors import UserError, abridge

_Found = list[tuple[str, Any]]  # Values, with the names of their fields.
_LABEL, _LONGEST_LABEL = re.compile(r"\s### ?([^#\n]+)\Z"), 200  # How R3's rationales end.


class ExampleReader:
  """Rows with the same keys share one plan."""

  def __init__(self, names: FieldNames, *, needs_question: bool = True) -> None:
    self._names, self._needs_question = names, needs_question
    self._plan = functools.lru_cache(maxsize=256)(functools.partial(make_plan, names))

  def __call__(self, origin: str, row: dict[str, Any]) -> Example:
    try:
      return self._example(origin, _Row(row, self._plan(tuple(row))))
    except UserError as error:
      raise UserError(f"{origin}: {error}.") from None

  def _example(self, origin: str, row: "_Row") -> Example:
    turns, golds = row.take("question"), row.take("answer")
    prompt = turns[0][1] if turns else None
    question, solution = self._question(row, turns), _solution(row, golds, prompt)
    answer, *alternatives = _answers(row, golds, solution)
    if options := read_options(row.first("options") or row.option_columns()):
      question = with_options(question, options)
      answer = label_of(answer, options, is_index=bool(golds) and type(golds[0][1]) is int)
    elif len(answer) == 1:
      options = listed_in(question, answer)
    level, subject = read_level(row.first("level")), as_text(row.first("subject")) or None
    extra = row.rest()
    if _is_chat(prompt) and (system := _said(prompt, "system")):
      extra["system"] = system
    return Example(
      question,
      answer,
      solution,
      alternatives=tuple(alternatives),
      options=options,
      level=level,
      subject=subject,
      extra=extra,
      origin=origin,
    )

  def _question(self, row: "_Row", turns: _Found) -> str:
    question = _agreed("question", [(name, _said(value, "user")) for name, value in turns]) or ""
    if not question and self._needs_question:
      if row.has("question"):
        raise UserError("the question is empty. Fill it in, or delete the row")
      raise UserError(f"there is no question among {row.names()}. Name it with question_field")
    if not self._names.question_field and (preamble := as_text(row.first("preamble"))):
      question = f"{preamble}{'.' * preamble[-1].isalnum()} {question}"
    if turns and plain_name(turns[0][0]) == "instruction":  # Alpaca's layout.
      question = f"{question}\n\n{as_text(look_up(row.fields, 'input'))}".rstrip()
    if not question.isascii() and re.search("[\ud800-\udfff]", question):
      raise UserError("the question holds half of a character (a lone surrogate)")
    return question


class _Row:
  """Hands out each field once."""

  def __init__(self, fields: dict[str, Any], plan: Plan) -> None:
    self.fields, self._plan, self._used = fields, plan, set[str]()

  def has(self, role: str) -> bool:
    return bool(self._plan[role])

  def take(self, role: str) -> _Found:
    """The values of the role's first tier that has any."""
    for tier in self._plan[role]:
      found = []
      for key, inner in tier:
        value = self.fields[key]
        if inner:
          value = look_up(value, inner) if isinstance(value, dict) else None
        is_empty = value is None or (isinstance(value, str | list) and not value)
        if key not in self._used and not is_empty and not (role == "answer" and _is_struct(value)):
          found.append((f"{key}.{inner}" if inner else key, value))
      if found:
        self._used.update(name for name, _ in found)
        return found
    return []

  def first(self, role: str) -> Any:
    return found[0][1] if self._plan[role] and (found := self.take(role)) else None

  def option_columns(self) -> dict[str, Any] | None:
    """Options in columns of their own: A, B, C and so on."""
    if "A" not in self.fields or "B" not in self.fields:
      return None
    labels = [label for label in "ABCDEFGHIJ" if as_text(self.fields.get(label))]
    self._used.update(labels)
    return {label: self.fields[label] for label in labels}

  def rest(self) -> dict[str, Any]:
    return {key: value for key, value in self.fields.items() if key not in self._used}

  def names(self) -> str:
    return f"the fields {abridge(self.fields, 12)}"


def _solution(row: _Row, golds: _Found, prompt: Any) -> str | None:
  """Its own field, or the working in the answer's, or an assistant's turn."""
  own = row.first("solution")
  if isinstance(own, list) and not _is_chat(own):
    own = own[0]
  working = [x for _, x in golds if isinstance(x, str) and (MARKER in x or BOX in x[2:])]
  chats = [chat for chat in (row.fields.get("target"), prompt) if _is_chat(chat)]
  return _said(next(filter(None, [own, *working, *chats]), None), "assistant") or None


def _answers(row: _Row, golds: _Found, solution: str | None) -> list[str]:
  """The answer and its alternatives. An empty one is kept, to be reported as ungradable."""
  answers = list(_agreed("answer", [(name, read_answers(value)) for name, value in golds]) or [""])
  # verl's copies of MATH hold a mangled `target`; the solution's own box is the better gold.
  wanted = not golds or golds[0][0].endswith("ground_truth.target")
  if wanted and solution and (BOX in solution or MARKER in solution):
    answers[0] = final_answer(solution) or answers[0]
  elif not golds and (label := _LABEL.search((solution or "")[-_LONGEST_LABEL:])):
    answers[0] = label[1]
  elif not row.has("answer"):
    raise UserError(
      f"there is no answer among {row.names()}, and no solution with a boxed one. "
      "Name it with answer_field"
    )
  others = row.first("alternatives")
  return [*answers, *read_answers(others)] if others else answers


def _is_chat(value: Any) -> bool:
  return isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)


def _is_struct(value: Any) -> bool:
  """Whether a field that could be an answer is verl's ground truth, or LUFFY's expert turn."""
  return (isinstance(value, dict) and "target" in value) or _is_chat(value)


def _agreed(role: str, values: Sequence[tuple[str, Any]]) -> Any:
  for name, value in values[1:]:
    if value != values[0][1]:
      raise UserError(
        f"'{values[0][0]}' and '{name}' could each be the {role}, and they differ. "
        f"Choose one with {role}_field, or rename the other"
      )
  return values[0][1] if values else None


def _said(value: Any, role: str) -> str:
  """Text as it is; of a list of chat messages, what `role` says."""
  if not _is_chat(value):
    return as_text(value)
  turns = [as_text(turn.get("content")) for turn in value if turn["role"] == role]
  if len(turns) > 1:
    raise UserError(f"the chat has {len(turns)} {role} turns, and only one is supported")
  return turns[0] if turns else ""
