"""Grades a file of single responses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4reason.data.fields import FieldNames
from rl4reason.data.files import read_rows
from rl4reason.data.reader import Entry, ExampleReader
from rl4reason.data.values import as_text
from rl4reason.evaluation.stored import as_sample
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.pool import WORKERS
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.threads import in_parallel


def grade_file(path: Path, reward: CorrectAnswer) -> Iterator[dict[str, Any]]:
  """Yields `correct`, its `status` and the `extracted` answer for each {response, answer} row."""
  rows = ((origin, as_sample(row)) for origin, row in read_rows(path))
  reader = ExampleReader(rows, FieldNames(), needs_question=False, needs_answer=True)

  def graded(entry: Entry) -> dict[str, Any]:
    example, row = entry
    text = next(iter(row.get("responses", ())), None)
    if not isinstance(text, str | int | float):
      raise UserError(
        f"{example.origin} has no 'response' text. Its fields are {abridge(row, 12)}."
      )
    finish = row.get("finish") or row.get("finish_reason")
    response = Response(as_text(text), finish=finish)
    grade = reward(example, response)
    return {
      "correct": bool(grade),
      "status": grade.status if grade or reward.can_grade(example) else "ungradable_answer",
      "extracted": reward.extract(response),
    }

  results = in_parallel(graded, reader, WORKERS)
  if (first := next(results, None)) is None:
    raise UserError(f"{path} holds no rows.")
  yield first
  yield from results
