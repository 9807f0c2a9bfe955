"""One problem."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Example:
  question: str
  answer: str
  solution: str | None = None  # Worked steps that end in the answer.
  extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A row's other fields.
  origin: str = ""  # Where it was read from, such as "train.jsonl, line 12".

  def __str__(self) -> str:
    question = self.question if len(self.question) <= 120 else self.question[:117] + "..."
    return f"{self.origin} ({question!r})" if self.origin else repr(question)
