"""Turns the text of `--config.reward` into a reward."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from rl4reason.rewards.answers import CorrectAnswer, PartialCredit
from rl4reason.rewards.code.unit_tests import UnitTests
from rl4reason.rewards.instructions import TagFormat
from rl4reason.rewards.programs import ProgramAnswer
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.tasks.expressions import ExpressionAnswer

_BUILT_IN: dict[str, Callable[[], Any]] = {
  **{x: functools.partial(CorrectAnswer, x) for x in ("boxed", "last-number", "####", "<answer>")},
  "partial-credit": PartialCredit,
  "expression": ExpressionAnswer,
  "program": ProgramAnswer,
  "unit-tests": UnitTests,
  "tag-format": TagFormat,
}


def reward_named(text: str) -> Any:
  """Returns a built-in reward, or the one at MODULE:NAME. Several, joined by +, are summed."""
  if text.lower() in ("none", "null"):
    return None
  rewards = [_imported(x) if ":" in x else _built_in(x) for x in map(str.strip, text.split("+"))]
  return rewards if len(rewards) > 1 else rewards[0]


def _built_in(name: str) -> Any:
  if name not in _BUILT_IN:
    raise UserError(
      f"There is no reward {name!r:.80}. {suggest(name, _BUILT_IN)} Your own is MODULE:NAME."
    )
  return _BUILT_IN[name]()


def _imported(text: str) -> Any:
  """Imports the reward that MODULE:NAME or FILE.py:NAME names. A class is called to make one."""
  place, _, name = text.rpartition(":")
  folder, stem = os.path.split(place.removesuffix(".py"))
  if (folder := os.path.abspath(os.path.expanduser(folder))) not in sys.path:
    sys.path.append(folder)
  try:
    module = importlib.import_module(stem)
    found = getattr(module, name, None)
    reward = found() if isinstance(found, type) else found
  except (Exception, SystemExit) as error:
    raise UserError(f"Cannot load the reward {text}: {type(error).__name__}: {error}") from error
  if not callable(reward):
    names = [key for key, x in vars(module).items() if callable(x) and not key.startswith("_")]
    where = getattr(module, "__file__", stem)
    raise UserError(f"{where} has no function {name!r:.80}. {suggest(name, names)}")
  return reward
