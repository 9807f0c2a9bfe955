"""A language model as the writer of scripts."""

import contextlib
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from rl4reason.data.example import Example
from rl4reason.evaluation.run import EvalConfig, generators_of
from rl4reason.ml_master.memory import CoderContext
from rl4reason.runtime.errors import UserError

_TRIES, _LONGEST_REPLY = 3, 2**20
_BLOCK = re.compile(r"^(`{3,9}) *(\w*)[^\n]*\n(.*?)^\1 *$", re.DOTALL | re.MULTILINE)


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
