"""A solution as a graph of steps."""

import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import Literal

MAX_CHARACTERS, MAX_STEPS = 100_000, 400  # A longer solution counts as unreadable.

Fault = Literal["false_arithmetic", "false_rewrite", "rejected", "unused_result"]
REFUTED = (
  "false_arithmetic",
  "false_rewrite",
  "rejected",
)  # The other is only a ground for doubt.

_SENTENCE = re.compile(r"\S(?:[^\n.!?]|[.!?](?![ \t]+[A-Z])|(?<=\d)(?<![^\n]\d)\.)*+[.!?]?")


@dataclasses.dataclass
class Step:
  start: int  # In the solution's text.
  text: str
  statement: Hashable  # Equal for steps that say the same.
  inputs: tuple[Hashable, ...] = ()  # The statements or givens that it uses.
  parents: tuple[int, ...] = ()  # The steps that it uses.
  derivations: tuple[int, ...] = ()  # Equal for isomorphic derivations; the step's own is last.
  faults: list[Fault] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Solution:
  steps: list[Step] = dataclasses.field(default_factory=list)
  doubts: dict[str, float] = dataclasses.field(default_factory=dict)  # See `credibility`.


def sentences(text: str) -> Iterator[tuple[int, str]]:
  """Each with its start. A line break ends one too."""
  return ((match.start(), match[0].rstrip()) for match in _SENTENCE.finditer(text))


def in_a_chain(steps: list[Step]) -> list[Step]:
  """Makes each step follow from the one before."""
  for n, step in enumerate(steps):
    if n:
      step.inputs, step.parents = (steps[n - 1].statement,), (n - 1,)
    step.derivations = (hash((step.statement, step.inputs)),)
  return steps
