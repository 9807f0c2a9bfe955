"""The task that points the search at rl4reason: improve a training config's held-out reward."""

import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.experiments.config_files import load_config
from rl4reason.experiments.kinds import check, train
from rl4reason.ml_master import tables
from rl4reason.ml_master.folds import Fold, ScoredSubmission, SelfScoredFold
from rl4reason.ml_master.grammar import Choices, Grammar
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError

NAME = "grpo_tiny"

_STEPS = 10
_OBJECTIVES = ("grpo", "dr_grpo", "dapo", "gspo", "rloo")
# None of these changes how many responses are sampled, or what is held out.
_KEYS: dict[str, Sequence[Any]] = {
  "optimizer.learning_rate": (2e-3, 5e-3, 1e-2, 2e-2, 4e-2),
  "optimizer.b1": (0.9, 0.5, 0.0),
  "optimizer.b2": (0.999, 0.9),
  "sampling.temperature": (1.0, 0.7, 1.4),
  "objective.entropy": (0.0, 0.02),
}


class _Settings:
  families = _OBJECTIVES

  def options(self, family: str) -> Mapping[str, Sequence[Any]]:
    return _KEYS

  def script(self, choices: Choices) -> str:
    rows = [f"{'objective' if key == 'family' else key},{x}" for key, x in choices.items()]
    text = "\n".join(["key,value", *rows])
    return f'with open("submission/submission.csv", "w") as file:\n    file.write("""{text}\n""")\n'


class TuningTask:
  """A script only names settings. We train with them, so it cannot claim a reward."""

  description = (
    f"A small transformer learns to repeat a digit in {_STEPS} steps of RL. Choose its settings. "
    "The submission has the columns key and value. The key `objective` takes one of "
    f"{', '.join(_OBJECTIVES)}. The score is the held-out reward after training, from 0 to 1."
  )
  preview = "The other keys, with values to start from:\n" + "\n".join(
    f"{k}: {x[0]}" for k, x in _KEYS.items()
  )
  lower_is_better, data_digest, mark = False, NAME, NAME

  def __init__(self) -> None:
    self.inputs: dict[str, Path] = {}
    self.folds: Sequence[Fold] = [self]
    self.refit: SelfScoredFold | None = None
    self.grammar: Grammar | None = _Settings()
    self._devices = threading.Lock()

  def judge(self, submission: bytes, output: str) -> ScoredSubmission:
    return ScoredSubmission(self._reward(submission, seed=0), submission)

  def report(self, final: bytes) -> dict[str, Any]:
    """Returns the test score, which is that of a run with another seed."""
    return {
      "metric": "reward",
      "validation_scored_by": "rl4reason",
      "test_score": self._reward(final, seed=1),
    }

  def _reward(self, submission: bytes, seed: int) -> float:
    table, config = tables.parse(submission, ["key", "value"]), load_config(NAME)
    if list(table) != ["key", "value"] or not set(table["key"]) <= {"objective", *_KEYS}:
      raise tables.InvalidTable(
        f"must have the columns key and value, and keys among objective, {', '.join(_KEYS)}"
      )
    fixed = {
      "steps": _STEPS,
      "seed": seed,
      "objective.sampling_rounds": 1,
      "logging.tensorboard": False,
    }
    try:
      settings.override(
        config,
        {k: x[0] for k, x in _KEYS.items()} | dict(zip(*table.values(), strict=True)) | fixed,
      )
      check(config)
    except UserError as error:
      raise tables.InvalidTable(f"is no valid config: {error}") from None
    with self._devices, tempfile.TemporaryDirectory() as workdir:
      return train(config, workdir)["reward_after"]
