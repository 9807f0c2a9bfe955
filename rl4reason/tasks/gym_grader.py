"""reasoning-gym's problems and graders, in a worker of the grader pool.

Several graders pass the answer to `eval`. Outside a sandbox, that is stopped before it happens.
"""

import functools
import json
import sys
from typing import Any

import reasoning_gym

_guard = {"wanted": True, "on": False, "tripped": False}


def warm_up(isolated: bool) -> None:
  """Prepares a worker. Outside a sandbox, it stops graders from running a response as code."""
  _guard["wanted"] = not isolated
  sys.addaudithook(_refuse_text_as_code)


def names() -> list[str]:
  """Returns the names of reasoning-gym's data sets."""
  return list(reasoning_gym.factory.DATASETS)


def problem(name: str, settings: str, seed: int, index: int) -> tuple[str, str, Any]:
  """Returns a problem's question, its answer or "", and its metadata in a form that suits JSON."""
  _, entry = _entry(name, settings, seed, index)
  metadata = json.loads(json.dumps(entry["metadata"], default=str, skipkeys=True))
  return entry["question"], "" if entry["answer"] is None else str(entry["answer"]), metadata


def score(name: str, settings: str, seed: int, index: int, answer: str) -> float | None:
  """Returns the data set's score, or None if its grader tried to run text outside a sandbox."""
  dataset, entry = _entry(name, settings, seed, index)
  _guard.update(on=_guard["wanted"], tripped=False)
  try:
    value = float(dataset.score_answer(answer, entry))
  except Exception:
    if not _guard["tripped"]:
      raise
  finally:
    _guard["on"] = False
  return None if _guard["tripped"] else value


@functools.lru_cache(maxsize=256)
def _entry(name: str, settings: str, seed: int, index: int) -> tuple[Any, dict[str, Any]]:
  """Generates the problem again, because its metadata may not survive conversion to JSON."""
  dataset = _dataset(name, settings, seed)
  return dataset, dataset[index]


@functools.cache
def _dataset(name: str, settings: str, seed: int) -> Any:
  return reasoning_gym.create_dataset(name, seed=seed, **json.loads(settings))


def _refuse_text_as_code(event: str, args: tuple[Any, ...]) -> None:
  if _guard["on"] and event == "compile" and args[1] == "<string>":
    _guard["tripped"] = True
    raise PermissionError("Text is not run as code outside a sandbox.")
