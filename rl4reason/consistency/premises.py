"""Numbered steps that cite premises, as in "#7. (by #4 #6)", and state a date or a number."""

import itertools
import re

from rl4reason.consistency.steps import MAX_STEPS, Solution, Step

_HEAD = re.compile(r"^[ \t]*#(\d{1,4})\.(?: ?\(by ([^()\n]{1,200})\))?", re.MULTILINE)
_VALUE = re.compile(r"#\d+|Step \d+|(\d\d?/\d\d?/\d{4}|\d+)")


def cites_premises(text: str) -> bool:
  """Returns whether any numbered step of a text cites another."""
  return any(head[2] for head in _HEAD.finditer(text))


def read_premises(text: str) -> Solution:
  """Returns the numbered statements that cite others as steps. The rest are the givens."""
  steps: list[Step] = []
  places: dict[str, int] = {}
  for head, after in itertools.pairwise([*_HEAD.finditer(text), None]):
    assert head
    body = text[head.start() : after.start() if after else None].rstrip()
    if head[2] and (values := list(filter(None, _VALUE.findall(body)))):
      value = "/".join(x.lstrip("0") for x in values[-1].split("/"))
      parents = tuple(
        dict.fromkeys(places[x] for x in re.findall(r"#(\d+)", head[2]) if x in places)
      )
      derivation = hash((value, *sorted(steps[n].derivations[0] for n in parents)))
      inputs, places[head[1]] = tuple(steps[n].statement for n in parents), len(steps)
      steps.append(Step(head.start(), body, value, inputs, parents, (derivation,)))
  return Solution(steps if len(steps) <= MAX_STEPS else [])
