"""A language model as the writer of scripts, and what it is told of the search."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rl4reason.data.example import Example
from rl4reason.evaluation.run import EvalConfig, generators_of
from rl4reason.ml_master.tree import Action, Node, Result
from rl4reason.runtime.errors import UserError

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

_TRIES, _LONGEST_REPLY = 3, 2**20
_BLOCK = re.compile(r"^(`{3,9}) *(\w*)[^\n]*\n(.*?)^\1 *$", re.DOTALL | re.MULTILINE)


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


class Proposal(NamedTuple):
  """A coder's plan and script."""

  plan: str
  code: str  # Empty if no reply had any.
  tokens: int = 0  # Generated, over all tries.


Coder = Callable[[CoderContext, int], Proposal]  # The number is a seed.


class ModelCoder:
  """Asks a local or served model for a plan and a script."""

  def __init__(self, config: EvalConfig, description: str, preview: str, in_thought: bool) -> None:
    self._task = (description, preview)
    self._in_thought = in_thought
    self._make = generators_of(config)
    self._make("<think>" * in_thought)  # Refuses now what it would refuse later.
    # Our own sampler fills the devices, so workers take turns at it.
    self._turn = contextlib.nullcontext() if config.server.url else threading.Lock()

  def __call__(self, brief: CoderContext, seed: int) -> Proposal:
    question, start = brief.prompt(*self._task, in_thought=self._in_thought)
    tokens = 0
    for attempt in range(_TRIES):
      with self._turn:
        (replies,) = self._make(start).generate([Example(question, "")], 1, seed + attempt)
      if not replies:
        raise UserError(
          f"A prompt of {len(question + start):,} characters is too long for the model. "
          "Give it a longer context, or lower --max-tokens."
        )
      text = replies[0].text.removeprefix(start)
      tokens += replies[0].billed or len(replies[0].tokens) or len(text) // 4
      if found := parsed(text):
        return Proposal(*found, tokens)
    return Proposal("", "", tokens)


def parsed(reply: str) -> tuple[str, str] | None:
  """Returns a reply's plan and its longest block of Python, or None if it lacks either."""
  text = reply[-_LONGEST_REPLY:].rpartition("</think>")[2].replace("\r\n", "\n")
  blocks = [x for x in _BLOCK.finditer(text) if x[2].lower() in ("", "py", "python", "python3")]
  if "<think>" in text or not (blocks := [x for x in blocks if x[3].strip()]):
    return None
  block = max(blocks, key=lambda x: len(x[3]))
  plan = text[: block.start()].strip() or text[block.end() :].strip()
  return (plan, block[3]) if plan else None
