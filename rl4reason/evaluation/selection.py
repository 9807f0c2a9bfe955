"""Turns stored generations into a problem file: chosen by difficulty, with a model's own traces."""

import collections
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from rl4reason.data.example import Example
from rl4reason.data.images import data_url
from rl4reason.evaluation.estimators import FAILED, RIGHT
from rl4reason.evaluation.regrade import graded_as_stored
from rl4reason.evaluation.stored import FORMAT_VERSION, Generations, read_generations
from rl4reason.evaluation.tally import grade_row
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.pool import WORKERS
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, as_path, make_folder, replacing
from rl4reason.runtime.threads import in_parallel
from rl4reason.tasks.sources import Source, load_examples

Choice = Literal["shortest", "first", "longest"]


def select(
  responses: Sequence[PathLike],
  output: PathLike,
  *,
  pass_rate: tuple[float, float] = (0, 1),
  solution: Choice | None = None,
  reward: CorrectAnswer | None = None,
  data: Source | None = None,
) -> dict[str, Any]:
  """Writes the problems of stored generations that meet the conditions, as JSON lines.

  Args:
    responses: files of generations, or evaluations' workdirs.
    output: a new .jsonl file.
    pass_rate: the lowest and the highest share of right responses, both included.
    solution: which right, finished response becomes a row's trace. A row without one is left out.
    reward: grades the responses. By default each source is graded as it was evaluated.
    data: the data set that was evaluated, from which rows get back their images and other fields.

  Returns:
    The counts of the problems that were read and selected, and of those left out, by the reason.
  """
  path, counts = as_path(output), collections.Counter[str]()
  if path.suffix != ".jsonl" or path.exists():
    raise UserError(f"The output must be a .jsonl file that does not exist yet, unlike {output}.")
  if not 0 <= pass_rate[0] <= pass_rate[1] <= 1:
    raise UserError("A pass rate is LOW:HIGH, with 0 <= LOW <= HIGH <= 1, such as 0.1:0.9.")
  examples = [] if data is None else load_examples(data, keep_unanswered=True)
  originals = {example.fingerprint(): example for example in examples}
  make_folder(path.parent)
  with replacing(path) as scratch, scratch.open("w") as file:
    for row, votes in _graded(responses, reward or CorrectAnswer()):
      right = [vote == RIGHT for vote in votes]
      rate = sum(right) / sum(vote != FAILED for vote in votes) if votes else None
      trace = _trace(row, right, solution) if solution else None
      if rate is None or not pass_rate[0] <= rate <= pass_rate[1]:
        counts["ungraded" if rate is None else "outside_pass_rate"] += 1
      elif solution and trace is None:
        counts["no_right_response"] += 1
      else:
        counts["selected"] += 1
        line = _problem(row, originals if examples else None) | {"pass_rate": rate}
        print(json.dumps(line | ({"solution": trace} if trace else {}), default=str), file=file)
    if not counts["selected"]:
      raise UserError(f"No problem meets the conditions: {dict(counts)}.")
  selected = counts.pop("selected")
  return {"problems": selected + counts.total(), "selected": selected, "left_out": dict(counts)}


def _graded(
  sources: Sequence[PathLike], reward: CorrectAnswer
) -> Iterator[tuple[Generations, list[int]]]:
  """Yields each row with its responses' votes; see `estimators`. An ungradable one has none."""

  def graded(verifier: CorrectAnswer, row: Generations) -> Any:
    return row, grade_row(row, verifier)

  for source in sources:
    own = graded_as_stored(reward, source)
    for row, problem in in_parallel(
      functools.partial(graded, own), read_generations(source), WORKERS
    ):
      if not isinstance(problem, str) and not problem.has_verdicts:
        raise UserError(f"The reward that scored {source} does not tell right from wrong.")
      yield row, [] if isinstance(problem, str) else problem.all_votes.tolist()


def _trace(row: Generations, right: Sequence[bool], choice: Choice) -> str | None:
  if row.has_turns:
    raise UserError(
      f"{row.example.origin} had several turns, and the replies to them are not stored."
    )
  pairs = zip(row.responses, right, strict=True)
  texts = [x.text for x, is_right in pairs if is_right and x.finish != "length"]
  if choice != "first":
    texts.sort(key=len, reverse=choice == "longest")
  return texts[0] if texts else None


def _problem(row: Generations, originals: dict[str, Example] | None) -> dict[str, Any]:
  """Returns the row that `load_examples` reads as this problem."""
  example = row.example
  if originals is None:
    if (row.scores is not None and not example.answer) or "image_keys" in example.extra:
      raise UserError(
        "Stored generations lack a row's images and tests. Give the data set as --data."
      )
    more = {}
  elif original := originals.get(example.fingerprint()):
    example, more = original, {**original.extra, "solution": original.solution}
    if any(message.images for message in example.history):
      raise UserError(f"{example} has images in its history, which cannot be written.")
    more |= (
      {"images": [data_url(image.load()) for image in example.images]} if example.images else {}
    )
  else:
    raise UserError(f"The data set lacks {example}. Give the one that was evaluated.")
  details = {name: x for name, x in example.details().items() if name != "image_keys"}
  own = {"format_version": FORMAT_VERSION, "question": example.question, "answer": example.answer}
  # Another field of the original row must not compete with `question` or `answer`.
  more = {name: x for name, x in more.items() if name not in ("prompt", "problem", "final_answer")}
  return more | own | details
