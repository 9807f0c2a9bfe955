"""Turns a data set's rows into examples, under a layout that is decided once for all of them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.data import options as choices
from rl4reason.data.chats import ChatMessage, is_chat, read_chat
from rl4reason.data.example import Example, Turn, turns_of
from rl4reason.data.fields import FieldNames, Fields, Found, Plan, look_up, make_plan
from rl4reason.data.formats import LookAhead, Row
from rl4reason.data.questions import Prompt, read_prompt
from rl4reason.data.values import (
  BOX,
  MARKER,
  as_passage,
  as_text,
  read_answers,
  read_level,
  shared_value,
  stated_answer,
)
from rl4reason.runtime.errors import UserError, abridge

Entry = tuple[Example, dict[str, Any]]  # An example, and the row that it came from.

# Raise this with any change to how a file is read. A run that an earlier version began can then be
# forked although its examples have another digest.
READER_VERSION = 2

_SAMPLE_ROWS = 1000  # The layout is decided from this many.
_CODE_FIELDS = ("canonical_solution", "code")
_BARE_ANSWER = re.compile(r"(?!.*(?:[^\W\d]{2,} +){3}).{1,80}")  # One short line, and no sentence.
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


class ExampleReader:
  """Reads one data set's rows. Iterating yields each `Entry`, and can be done once.

  Attributes:
    has_answers: whether most of the first rows have an answer.
  """

  def __init__(
    self,
    rows: Iterable[Row],
    names: FieldNames,
    folder: Path | None = None,
    *,
    needs_question: bool = True,
    needs_answer: bool = False,
  ) -> None:
    """Looks at the first rows, to decide which fields hold the question and the answer.

    Args:
      rows: each with where it was found.
      names: those that override the usual ones.
      folder: where images' paths start from. Without one, no image is read.
      needs_question: whether to refuse a row without a question.
      needs_answer: whether to refuse a row that has no field for an answer, and states none.
    """
    self._rows, self._names = LookAhead(rows), names
    self._folders = [folder, folder.parent] if folder and names.images_field != "" else None
    self._needs_question, self._needs_answer = needs_question, needs_answer
    self._style: str | None = names.answer_style
    self._passed_over, self._solution_is_answer = set[tuple[str, str]](), False
    self._plan = functools.lru_cache(maxsize=256)(self._make_plan)

    sample = list(itertools.islice(self._rows.upcoming(), _SAMPLE_ROWS))
    self._pass_over_lesser_fields(sample)
    answered, bare = zip((0, 0), *map(self._answer_kind, sample), strict=True)
    self._solution_is_answer = not any(answered) and sum(bare) >= 0.9 * len(sample)
    self.has_answers = self._solution_is_answer or 2 * sum(answered) >= len(sample)

  def __iter__(self) -> Iterator[Entry]:
    for origin, row in self._rows:
      try:
        yield self._example(origin, row), row
      except UserError as error:
        raise UserError(f"{origin}: {str(error).removesuffix('.')}.") from None

  def has_answer_field(self, row: dict[str, Any]) -> bool:
    """Returns whether a row has a field for its answer, be it empty."""
    return bool(self._plan(tuple(row))[1]["answer"])

  def _make_plan(self, keys: tuple[str, ...]) -> tuple[tuple[str, ...], Plan]:
    """Returns `keys` too, so that the rows that have them can share one tuple."""
    plan = make_plan(self._names, keys)
    for role in ("question", "answer"):
      plan[role] = [x for x in plan[role] if (role, x[0][0]) not in self._passed_over]
    return keys, plan

  def _fields(self, row: dict[str, Any]) -> Fields:
    return Fields(row, self._plan(tuple(row))[1])

  def _pass_over_lesser_fields(self, sample: Sequence[dict[str, Any]]) -> None:
    """Ignores a field such as `label` in every row, if any sampled row also has an `answer`."""
    for row, role in itertools.product(sample, ("question", "answer")):
      with contextlib.suppress(UserError):
        for (name, value), *_ in list(self._fields(row).tiers(role))[1:]:
          if not is_chat(value):
            self._passed_over.add((role, name))
    self._plan.cache_clear()

  def _answer_kind(self, row: dict[str, Any]) -> tuple[bool, bool]:
    """Returns whether a row has an answer, and whether its solution is nothing but an answer."""
    try:
      fields = self._fields(row)
      answers, solution, _ = self._answers(fields, read_prompt(fields, self._names, None))
    except UserError:  # It is reported when the row is read.
      return True, False
    is_code = any(name in fields.used for name in _CODE_FIELDS)
    # A gold that we cannot read must not be replaced by a guess.
    has_gold = isinstance(look_up(row, "reward_model.ground_truth"), dict | list)
    is_bare = not is_code and not has_gold and bool(_BARE_ANSWER.fullmatch(solution or ""))
    return bool(answers[0]), is_bare

  def _example(self, origin: str, row: dict[str, Any]) -> Example:
    keys, plan = self._plan(tuple(row))
    fields = Fields(row, plan)
    prompt = read_prompt(fields, self._names, self._folders)
    self._check_question(question := prompt.question, fields)
    answers, solution, earlier_turns = self._answers(fields, prompt)
    if self._needs_answer and not answers[0] and not plan["answer"]:
      raise UserError(
        f"there is no answer among the fields {abridge(row, 12)}, and no solution with a boxed "
        "one. Name it with answer_field"
      )
    options, answers = self._options(fields, question, answers)
    others = fields.first("alternatives")
    level, subject = read_level(fields.first("level")), as_text(fields.first("subject")) or None
    extra = fields.rest()
    if prompt.history and prompt.history[0].role == "system":
      extra["system"] = prompt.history[0].text
    return Example(
      choices.with_options(question, options) if options else question,
      answers[0],
      solution,
      images=prompt.images,
      history=prompt.history,
      prefill=prompt.prefill,
      earlier_turns=earlier_turns,
      alternatives=(*answers[1:], *(read_answers(others) if others else ())),
      options=options,
      level=level,
      subject=subject,
      extra=extra,
      origin=origin,
      cells=(keys, *row.values()),
    )

  def _check_question(self, question: str, fields: Fields) -> None:
    if not question and self._needs_question:
      if fields.plan["question"]:
        raise UserError("the question is empty. Fill it in, or delete the row")
      names = abridge(fields.values, 12)
      raise UserError(f"there is no question among the fields {names}. Name it with question_field")
    if not question.isascii() and re.search("[\ud800-\udfff]", question):
      raise UserError("the question holds half of a character (a lone surrogate)")

  def _answers(
    self, fields: Fields, prompt: Prompt
  ) -> tuple[Sequence[str], str | None, tuple[Turn, ...]]:
    """Returns the right answers (at least one, maybe empty), the solution, and earlier turns."""
    golds = fields.take("answer")
    answers = list(shared_value("answer", [(name, read_answers(x)) for name, x in golds]) or [""])
    solution, earlier_turns = self._solution(fields, golds, answers[0], prompt)
    if self._names.answer_field == "" or not fields.used.isdisjoint(_CODE_FIELDS):
      return answers, solution, earlier_turns
    if not golds:
      last = solution or (prompt.trace[-1].text if prompt.trace else "")
      answers = [_gold_in_chat(fields) or stated_answer(last) or last * self._solution_is_answer]
    # verl's copies of MATH hold a mangled `target`; the solution's own box is the better gold.
    elif golds[0][0].endswith("ground_truth.target") and solution and BOX in solution:
      answers[0] = stated_answer(solution) or answers[0]
    return answers, solution, earlier_turns

  def _solution(
    self, fields: Fields, golds: Found, answer: str, prompt: Prompt
  ) -> tuple[str | None, tuple[Turn, ...]]:
    """Finds the solution in its own field, in an answer with working, or in a chat."""
    name, own = next(iter(fields.take("solution")), ("", None))
    if name in _CODE_FIELDS and isinstance(own, str):
      return own.rstrip(), ()  # A function's body starts with its indent.
    if isinstance(own, list) and not is_chat(own):
      if any(isinstance(x, str) for x in own):
        own = _right_one(list(map(as_text, own)), answer, name)
      else:  # Numbers or booleans are the parts of one answer, and no choice of solutions.
        own = None if answer else f"({', '.join(map(as_text, own))})" if own[1:] else own[0]
    if own is None:
      beside = [fields.values.get("answer")] if golds and "." in golds[0][0] else []
      own = next(filter(_has_working, [*(value for _, value in golds), *beside]), None)
    if own is None and not prompt.trace and is_chat(fields.values.get("target")):
      own = fields.values["target"]  # LUFFY's layout.
    if own is not None and not is_chat(own):
      return as_passage(own) or None, ()
    trace: Sequence[ChatMessage] = (
      read_chat(own, self._folders, is_trace=True) if own else prompt.trace
    )
    trace = list(itertools.dropwhile(lambda message: message.role != "assistant", trace))
    if not trace or not all(x.is_trace for x in trace if x.role == "assistant"):
      return None, ()
    if trace[-1].role != "assistant" or trace[-1].tool_calls:
      raise UserError("a trace must end with a message from the assistant that calls no tool")
    return trace[-1].text or None, tuple(turns_of(trace[:-1]))

  def _options(
    self, fields: Fields, question: str, answers: Sequence[str]
  ) -> tuple[dict[str, str] | None, Sequence[str]]:
    """Returns a row's options, if it has any, and its answers as their labels."""
    if not (options := _given_options(fields)):
      if wrong := [
        x for _, value in fields.take("wrong_option_columns") for x in read_answers(value) if x
      ]:
        options, label = choices.shuffled_options(question, answers[0], wrong)
        return (options, [label]) if answers[0] else (None, answers)
      label = answers[0].strip("()") if len(answers[0]) in (1, 3) else ""
      options = choices.listed_in(question, label) if len(label) == 1 else None
      return options, [label, *answers[1:]] if options else answers
    if not answers[0]:
      return options, answers
    if "format_version" in fields.values:  # We wrote this row, with a label.
      return options, answers
    if self._style is None:
      later = map(self._answers_and_options, self._rows.upcoming())
      self._style = choices.settle_style(itertools.chain([(answers, options)], later))
    if found := choices.label_of(answers, options, self._style):
      return options, [found]
    raise UserError(
      f"the answer {answers[0]!r:.40} names none of the options {', '.join(options)} in the style "
      f"of the file's other answers ({self._style}). Correct it, or set answer_style"
    )

  def _answers_and_options(self, row: dict[str, Any]) -> Any:
    with contextlib.suppress(UserError):
      fields = self._fields(row)
      if options := _given_options(fields):
        answers = self._answers(fields, read_prompt(fields, self._names, None))[0]
        return (answers, options) if answers[0] else None
    return None


def _given_options(fields: Fields) -> dict[str, str] | None:
  if (listed := fields.first("options")) is not None:
    return choices.read_options(listed)
  if not fields.plan["option_columns"]:
    return None
  columns = {name: as_text(x) for name, x in fields.take("option_columns") if as_text(x)}
  if len(columns) < 2:
    return None
  return choices.read_options(columns if "A" in fields.values else list(columns.values()))


def _has_working(value: Any) -> bool:
  return isinstance(value, str) and (MARKER in value or BOX in value[2:] or "</answer>" in value)


def _gold_in_chat(fields: Fields) -> str:
  """Returns the gold that Open-Reasoner-Zero keeps in the assistant's message."""
  chat = fields.values.get("conversations")
  gold = look_up(chat[-1], "ground_truth") if chat and is_chat(chat) else None
  return read_answers(gold.get("value") if isinstance(gold, dict) else gold)[0]


def _right_one(solutions: list[str], answer: str, name: str) -> str | None:
  """Returns the first of several solutions that ends in the gold answer.

  If none does, reference solutions give their first, and a model's samples give nothing.
  """

  def ending(text: str) -> str:
    numbers = _NUMBER.findall(text[-200:])
    return re.sub(r"[\s$,]", "", stated_answer(text) or (numbers[-1] if numbers else ""))

  right = (x for x in solutions if answer and ending(x) == re.sub(r"[\s$,]", "", answer))
  return next(right, solutions[0] if not answer or "solution" in name.casefold() else None)
