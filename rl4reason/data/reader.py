"""Turns rows into examples."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl4reason.data import chats
from rl4reason.data.chats import is_chat, said
from rl4reason.data.example import Example, Turn
from rl4reason.data.fields import FieldNames, Plan, look_up, make_plan, plain_name
from rl4reason.data.images import Picture, as_picture
from rl4reason.data.options import label_of, listed_in, read_options, with_options
from rl4reason.data.values import BOX, MARKER, as_text, final_answer, read_answers, read_level
from rl4reason.runtime.errors import UserError, abridge

_Found = list[tuple[str, Any]]  # Values, with the names of their fields.
_LABEL, _LONGEST_LABEL = re.compile(r"\s### ?([^#\n]+)\Z"), 200  # How R3's rationales end.


class ExampleReader:
  """Rows with the same keys share one plan."""

  def __init__(
    self, names: FieldNames, folder: Path | None = None, *, needs_question: bool = True
  ) -> None:
    """`folder` is where images' paths start from. Without one, no image is read."""
    self._names, self._folder, self._needs_question = names, folder, needs_question
    self._plan = functools.lru_cache(maxsize=256)(functools.partial(make_plan, names))

  def __call__(self, origin: str, row: dict[str, Any]) -> Example:
    try:
      return self._example(origin, _Row(row, self._plan(tuple(row))))
    except UserError as error:
      raise UserError(f"{origin}: {str(error).removesuffix('.')}.") from None

  def _example(self, origin: str, row: "_Row") -> Example:
    turns, golds = row.take("question"), row.take("answer")
    prompt = turns[0][1] if turns else None
    question, solution = self._question(row, turns), _solution(row, golds, prompt)
    answer, *alternatives = (
      [""] if self._names.answer_field == "" else _answers(row, golds, solution)
    )
    if options := read_options(row.first("options") or row.option_columns()):
      question = with_options(question, options)
      answer = label_of(answer, options, is_index=bool(golds) and type(golds[0][1]) is int)
    elif len(answer) == 1:
      options = listed_in(question, answer)
    level, subject = read_level(row.first("level")), as_text(row.first("subject")) or None
    images, earlier_turns = _shared_out(self._images(row), question, prompt)
    extra = row.rest()
    if is_chat(prompt) and (system := said(prompt, "system")):
      extra["system"] = system
    return Example(
      question,
      answer,
      solution,
      images=tuple(images),
      earlier_turns=tuple(earlier_turns),
      alternatives=tuple(alternatives),
      options=options,
      level=level,
      subject=subject,
      extra=extra,
      origin=origin,
    )

  def _images(self, row: "_Row") -> list[Picture]:
    if self._folder is None or (found := row.first("images")) is None:
      return []
    listed = found if isinstance(found, list) else [found]
    return [as_picture(x, [self._folder, self._folder.parent]) for x in listed]

  def _question(self, row: "_Row", turns: _Found) -> str:
    question = _agreed("question", [(name, said(value, "user")) for name, value in turns]) or ""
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
  if isinstance(own, list) and not is_chat(own):
    own = own[0]
  working = [x for _, x in golds if isinstance(x, str) and (MARKER in x or BOX in x[2:])]
  talks = [chat for chat in (row.fields.get("target"), prompt) if is_chat(chat)]
  return said(next(filter(None, [own, *working, *talks]), None), "assistant") or None


def _answers(row: _Row, golds: _Found, solution: str | None) -> list[str]:
  """The answer and its alternatives. An empty one is kept, to be reported as ungradable."""
  answers = list(_agreed("answer", [(name, read_answers(value)) for name, value in golds]) or [""])
  # verl's copies of MATH hold a mangled `target`; the solution's own box is the better gold.
  wanted = not golds or golds[0][0].endswith("ground_truth.target")
  if wanted and solution and (BOX in solution or MARKER in solution):
    answers[0] = final_answer(solution) or answers[0]
  elif not golds and (label := _LABEL.search((solution or "")[-_LONGEST_LABEL:])):
    answers[0] = label[1]
  elif not golds and solution and solution.endswith("</answer>") and "<answer>" in solution:
    answers[0] = solution.rpartition("<answer>")[2].removesuffix("</answer>").strip()
  elif not row.has("answer"):
    raise UserError(
      f"there is no answer among {row.names()}, and no solution with a boxed one. "
      "Name it with answer_field"
    )
  others = row.first("alternatives")
  return [*answers, *read_answers(others)] if others else answers


def _is_struct(value: Any) -> bool:
  """Whether a field that could be an answer is verl's ground truth, or LUFFY's expert turn."""
  return (isinstance(value, dict) and "target" in value) or is_chat(value)


def _agreed(role: str, values: Sequence[tuple[str, Any]]) -> Any:
  for name, value in values[1:]:
    if value != values[0][1]:
      raise UserError(
        f"'{values[0][0]}' and '{name}' could each be the {role}, and they differ. "
        f"Choose one with {role}_field, or rename the other"
      )
  return values[0][1] if values else None


def _shared_out(
  images: list[Picture], question: str, prompt: Any
) -> tuple[list[Picture], list[Turn]]:
  """The question's images, and a chat's earlier turns with the images that their replies mark."""
  exchanges = chats.exchanges(prompt) if is_chat(prompt) else []
  counts = [reply.count(chats.MARKER) if images else 0 for _, reply in exchanges]
  if sum(counts) and (marked := sum(counts) + question.count(chats.MARKER)) > len(images):
    raise UserError(f"the chat marks {marked} images, and the row has {len(images)}")
  later = iter(images[len(images) - sum(counts) :])
  return images[: len(images) - sum(counts)], [
    Turn(text, chats.with_images(reply, [next(later) for _ in range(count)]))
    for (text, reply), count in zip(exchanges, counts, strict=True)
  ]
