"""What a coder is told of the search: a node's parent, its siblings, and any better ancestor."""

import dataclasses
import re
from collections.abc import Sequence

from rl4reason.ml_master.tree import Action, Node, Result

# In characters. A longer text keeps its start and its end.
_DESCRIPTION, _CODE, OUTPUT, _PLAN, _SIBLINGS = 12_000, 16_000, 5000, 800, 8
_ASKED: dict[Action, str] = {
  "draft": "Write a first solution. Keep it simple, with no ensemble and no tuning, and unlike any "
  "earlier attempt.",
  "improve": "Improve the script with one isolated change that no earlier attempt made.",
  "debug": "The script failed. Repair the fault, and change nothing else.",
}
_REPLY = (
  "Reply with a plan of 3 to 5 sentences, then the whole script in one fenced Python block. It "
  "reads ./input, may use ./working, and must write ./submission/submission.csv. It has no "
  "network."
)


@dataclasses.dataclass(frozen=True)
class CoderContext:
  """What a coder is told before it writes one script."""

  action: Action
  parent: Result
  siblings: Sequence[Result]  # Without their code and output.
  left: str = ""  # The budget, in words.
  place: int = 0  # How many children the parent has before this one, with those being written.
  # The best script on the way to a working parent, if that is not the parent itself.
  better: Result | None = None

  @classmethod
  def of(cls, parent: Node, left: str = "") -> "CoderContext":
    """Returns the brief for a new child of `parent`."""
    siblings = [] if parent.is_buggy else parent.children[-_SIBLINGS:]
    known = [dataclasses.replace(x.result, code="", output="") for x in siblings]
    place = len(parent.children) + max(0, parent.reserved - 1)
    baseline = None if parent.is_buggy or parent.baseline is parent else parent.baseline
    better = dataclasses.replace(baseline.result, code="", output="") if baseline else None
    return cls(parent.next_action, parent.result, known, left, place, better)

  def prompt(self, description: str, preview: str, *, in_thought: bool) -> tuple[str, str]:
    """Returns the user's message, and the text with which the model's turn starts."""
    known = [f"# Data\n{clipped(preview, OUTPUT)}"]
    if self.action != "draft":
      known += [f"# The script\n{_fenced(clipped(self.parent.code, _CODE), 'python')}"]
      known += [
        f"# Its output\n{_fenced(clipped(self.parent.output, OUTPUT))}\n{_verdict(self.parent)}"
      ]
    if self.better:
      before = f"{clipped(self.better.plan, _PLAN)} {_verdict(self.better)}"
      known += [f"# A version before it did as well or better, so consider going back\n{before}"]
    earlier = [f"- {clipped(x.plan, _PLAN)} {_verdict(x)}" for x in self.siblings]
    parts = [f"# Task\n{clipped(description, _DESCRIPTION)}", *known * (not in_thought)]
    parts += ["\n".join(["# Earlier attempts", *earlier])] * bool(earlier)
    parts += [f"# What to do\n{_ASKED[self.action]} {_REPLY} {self.left}"]
    return "\n\n".join(parts), "\n\n".join(["<think>", *known, ""]) * in_thought


def clipped(text: str, most: int) -> str:
  """Returns a text, with its middle left out if it has over `most` characters."""
  return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def _verdict(result: Result) -> str:
  if result.fault:
    return f"It failed: {clipped(result.fault, _PLAN)}."
  return f"Its validation score is {result.metric:.6g}."


def _fenced(text: str, language: str = "") -> str:
  fence = "`" * min(20, max([2, *map(len, re.findall("`+", text))]) + 1)
  return f"{fence}{language}\n{text}\n{fence}"
