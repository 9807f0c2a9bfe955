"""A competition's definition, which MLE-bench keeps in its repository apart from the data."""

import dataclasses
import importlib.util
import io
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rl4reason.ml_master import tables
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.runtime.user_code import UserCode

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Competition:
  """What a task's config.yaml and leaderboard.csv say. A task with neither has the defaults."""

  folder: Path  # Holds those files, and perhaps description.md and grade.py.
  grader_name: str | None = None
  grade_fn: str | None = None  # Such as "mlebench.competitions.NAME.grade:grade".
  sample: Path | None = None
  answers: Path | None = None

  def leaderboard(self) -> list[float]:
    """Returns the teams' scores with the best first, or none if there is no leaderboard."""
    if not (path := self.folder / "leaderboard.csv").is_file():
      return []
    scores = tables.numbers(tables.read(path, ["score"]).get("score", np.array(["?"])))
    if scores is None:
      raise UserError(f"{path} needs a column `score` of numbers.")
    return scores.tolist()

  def grader(self) -> Callable[[bytes], float] | None:
    """Returns a function from a submission to the competition's score, if it can be imported."""
    if not (self.grade_fn and self.answers and (self.folder / "grade.py").is_file()):
      return None
    try:
      import pandas as pd

      grade, answers = self._import_grade_fn(self.grade_fn.rpartition(":")[2]), self.answers
    except ImportError as error:
      _log.warning("%s cannot be used, since an import failed: %s", self.grade_fn, error)
      return None
    read_answers = pd.read_json if answers.suffix == ".jsonl" else pd.read_csv
    options = {"lines": True} if answers.suffix == ".jsonl" else {}
    return lambda data: float(
      grade(pd.read_csv(io.BytesIO(data)), read_answers(answers, **options))
    )

  def _import_grade_fn(self, name: str) -> Any:
    """Imports grade.py. Its own imports of `mlebench` come from the same checkout."""
    spec = importlib.util.spec_from_file_location("grade", self.folder / "grade.py")
    assert spec and spec.loader
    checkout = [str(x.parent) for x in self.folder.parents[1:2] if x.name == "mlebench"]
    sys.path[:0] = checkout
    try:
      spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    finally:
      del sys.path[: len(checkout)]
    with UserCode("grader"):
      return getattr(module, name)


def find_competition(task: Path, registry: PathLike | None) -> Competition:
  """Returns the definition of the task in a folder.

  Args:
    task: the folder that holds prepared/. Its name is the competition's id.
    registry: a checkout of MLE-bench, or its folder of competitions. With None, the task's own
      config.yaml is used, or else that of an installed `mlebench` package.
  """
  if registry is not None:
    root = Path(registry).expanduser().absolute()
    places = [root / x / task.name for x in ("mlebench/competitions", "competitions", "")] + [root]
  else:
    spec = importlib.util.find_spec("mlebench")
    installed = (spec and spec.submodule_search_locations) or ()
    places = [task, *(Path(x) / "competitions" / task.name for x in installed)]
  folder = next((x for x in places if (x / "config.yaml").is_file()), None)
  if folder is None:
    if registry is not None:
      raise UserError(f"{registry} has no competition '{task.name}', which is the task's folder.")
    return Competition(task)

  try:
    config = yaml.safe_load((folder / "config.yaml").read_bytes())
    grader, files = config.get("grader", {}), config.get("dataset", {})
    # Each path starts with the competition's id.
    paths = {name: task.joinpath(*Path(x).parts[1:]) for name, x in files.items()}
    sample, answers = (paths.get(name) for name in ("sample_submission", "answers"))
    name, grade_fn = grader.get("name"), grader.get("grade_fn")
  except (yaml.YAMLError, AttributeError, TypeError) as error:
    raise UserError(f"{folder / 'config.yaml'} is not in MLE-bench's form: {error}") from None
  sample, answers = (x if x and x.is_file() else None for x in (sample, answers))
  return Competition(folder, name and str(name), grade_fn, sample, answers)
