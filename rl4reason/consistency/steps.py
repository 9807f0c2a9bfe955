"""A solution as a graph of steps."""

import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import Literal

MAX_CHARACTERS, MAX_STEPS = 100_000, 400  # A longer solution counts as unreadable.

Fault = Literal[
  "false_arithmetic", "false_rewrite", "rejected",
  "misquoted_given", "miscarried_result", "unfounded_number",
  "doubtful_arithmetic", "doubtful_rewrite", "unused_result", "hedged",
]  # fmt: skip
REFUTED = ("false_arithmetic", "false_rewrite", "rejected")  # The others are grounds for doubt.

_SENTENCE = re.compile(r"\S(?:[^\n.!?]|[.!?](?![ \t]+[A-Z])|(?<=\d)(?<![^\n]\d)\.)*+[.!?]?")


@dataclasses.dataclass
class Step:
  """One claim of a solution."""

  start: int  # In the solution's text.
  text: str
  statement: Hashable  # Equal for steps that say the same. None if it is not compared.
  inputs: tuple[Hashable, ...] = ()  # The statements or givens that it uses.
  parents: tuple[int, ...] = ()  # The steps that it uses.
  derivations: tuple[int, ...] = ()  # Equal for isomorphic derivations; the step's own is last.
  faults: list[Fault] = dataclasses.field(default_factory=list)
  value: str | None = None  # The number that the step concludes, without its sign.
  cues: dict[str, float] = dataclasses.field(default_factory=dict)  # See `suspects`.
  paragraph: int = 0


@dataclasses.dataclass
class Solution:
  """A solution's steps, with the signs for and against it as a whole."""

  steps: list[Step] = dataclasses.field(default_factory=list)
  signs: dict[str, float] = dataclasses.field(default_factory=dict)  # See `credibility`.
  values: frozenset[str] = frozenset()  # Every number that the solution uses or concludes.


def sentences(text: str) -> Iterator[tuple[int, str]]:
  """Yields each sentence with its start. A line break ends a sentence too."""
  return ((match.start(), match[0].rstrip()) for match in _SENTENCE.finditer(text))


def in_a_chain(steps: list[Step]) -> list[Step]:
  """Makes each step follow from the one before."""
  last = None
  for n, step in enumerate(steps):
    if step.statement is None:
      continue
    if last is not None:
      step.inputs, step.parents = (steps[last].statement,), (last,)
    step.derivations, last = (hash((step.statement, step.inputs)),), n
  return steps
