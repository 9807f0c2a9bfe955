"""Shows a solution's steps to a checker, which looks for errors of meaning."""

import re
from collections.abc import Callable, Iterator, Sequence

from rl4reason.consistency.steps import MAX_STEPS, Solution, Step, sentences

# From the question, the earlier steps and a step, to whether that follows. None is "cannot tell".
Checker = Callable[[str, Sequence[str], str], bool | None]
Case = tuple[str, Sequence[str], str]


def passages(text: str) -> list[tuple[int, str]]:
  """Returns a solution's paragraphs, or else its lines or its sentences, with their starts."""
  for pattern in (r"\S(?:[^\n]|\n(?![ \t\r]*\n))*+", r"\S[^\n]*"):
    found = [(match.start(), match[0].rstrip()) for match in re.finditer(pattern, text)]
    if len(found) > 1:
      return found
  return list(sentences(text))


def check_steps(
  checker: Checker,
  question: str,
  texts: Sequence[str],
  solutions: Sequence[Solution],
  split: Callable[[str], Sequence[tuple[int, str]]] = passages,
) -> None:
  """Marks the first passage of each solution that the checker rejects.

  A checker with a method `check_all(cases)` is given all cases at once, so that it can batch them.
  """
  parts = [found if len(found := split(text)) <= MAX_STEPS else [] for text in texts]
  cases = [
    (question, [text for _, text in own[:n]], own[n][1]) for own in parts for n in range(len(own))
  ]
  verdicts = _verdicts(checker, cases)
  for own, solution in zip(parts, solutions, strict=True):
    judged = [(x, next(verdicts)) for x in own]
    rejected = [x for x, ok in judged if ok is not None and not ok]
    if rejected:
      _reject(solution, *rejected[0])


def _verdicts(checker: Checker, cases: Sequence[Case]) -> Iterator[bool | None]:
  if check_all := getattr(checker, "check_all", None):
    return iter(check_all(cases))
  return (checker(*case) for case in cases)


def _reject(solution: Solution, start: int, text: str) -> None:
  """Marks the passage's first step. A passage that has none becomes a step of its own."""
  steps = solution.steps
  place = next((n for n, step in enumerate(steps) if step.start >= start), len(steps))
  if place == len(steps) or steps[place].start >= start + len(text):
    for step in steps:
      step.parents = tuple(n + (n >= place) for n in step.parents)
    steps.insert(place, Step(start, text, None))
  steps[place].faults.append("rejected")
  solution.signs["refuted"] = True
