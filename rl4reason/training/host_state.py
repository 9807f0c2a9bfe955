"""The part of a checkpoint that is not arrays: counters, the data position and evaluations."""

import dataclasses
import operator
import statistics
from collections.abc import Mapping
from typing import Any

from rl4reason.runtime.errors import UserError

_OPTIONAL = ("stage_ends", "kept_steps", "graded_since", "counts", "losses")
LOSS_WINDOW = 50  # The steps whose mean loss `until_loss` is compared with.


@dataclasses.dataclass
class HostState:
  """How far a run has got. The field names are the keys of a checkpoint's host.json."""

  stage: str  # That of the last finished step.
  data_digest: str | None = None  # Only of a run that began without `inputs` in its config.json.
  step: int = 0  # Steps finished, over all stages.
  stage_step: int = 0
  collector: dict[str, Any] | None = None  # The state of the example stream and of the guide.
  skipped_updates: int = 0
  generated_tokens: int = 0
  evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
  lenient: float | None = None  # The untrained model's accuracy under lenient grading.
  best_step: int | None = None
  stage_ends: dict[str, int] = dataclasses.field(default_factory=dict)  # Each one's last step.
  kept_steps: list[int] = dataclasses.field(default_factory=list)  # These are never deleted.
  graded_since: int = 0  # The step of a fork that changed how held-out responses are graded.
  # The sums of the metrics that count failures of graders and tools; see `health.COUNTED`.
  counts: dict[str, int] = dataclasses.field(default_factory=dict)
  # The last losses of the present stage, if it has an `until_loss`.
  losses: list[float] = dataclasses.field(default_factory=list)

  @classmethod
  def from_json(cls, stored: Mapping[str, Any], source: object) -> "HostState":
    """Reads a checkpoint's host state. `source` names the checkpoint in errors."""
    names = {field.name for field in dataclasses.fields(cls)}
    if unknown := stored.keys() - names - {"user_code_failed"}:
      raise UserError(f"{source} is damaged: its host.json has the unknown key '{min(unknown)}'.")
    # Looking up a key that a stored file lacks names the file.
    return cls(**{name: stored[name] for name in names if name in stored or name not in _OPTIONAL})

  def has_ended(self, steps: int, until_loss: float | None) -> bool:
    """Returns whether the present stage has taken its `steps`, or has reached `until_loss`."""
    is_low = len(self.losses) == LOSS_WINDOW and statistics.fmean(self.losses) < (until_loss or 0)
    return is_low or self.stage_step == steps

  def add_evaluation(self, metrics: dict[str, Any]) -> None:
    """Records the current step's metrics. The best is the first step with the highest accuracy."""
    stage = {"stage": self.stage} if self.stage and self.step else {}
    self.evaluations.append({"step": self.step, **stage, **metrics})
    comparable = [row for row in self.evaluations if row["step"] >= self.graded_since]
    has_accuracy = all(row["accuracy"] is not None for row in comparable)
    ranked_by = operator.itemgetter(*["accuracy"] * has_accuracy, "reward")
    self.best_step = max(comparable, key=ranked_by)["step"]

  def results(self) -> dict[str, Any]:
    """Returns the run's summary. "After" is the last step, which need not be the best."""
    by_step = {row["step"]: row for row in self.evaluations}
    before, after, best = (by_step.get(step, {}) for step in (0, self.step, self.best_step))
    last = {row["stage"]: row for row in self.evaluations if "stage" in row}
    stages = {
      name: {key: x for key, x in row.items() if key not in ("stage", "samples")}
      for name, row in last.items()
    }
    return {
      "steps": self.step,
      "generated_tokens": self.generated_tokens,
      "accuracy_before": before.get("accuracy"),
      "accuracy_before_lenient": self.lenient,
      "accuracy_after": after.get("accuracy"),
      "reward_before": before.get("reward"),
      "reward_after": after.get("reward"),
      "truncated_after": after.get("truncated"),
      **{name: after[name] for name in ("forced_accuracy", "report") if name in after},
      **({"grader_errors_after": after["grader_errors"]} if "grader_errors" in after else {}),
      **({"stages": stages} if stages else {}),
      "accuracy_best": best.get("accuracy"),
      "best_step": self.best_step,
      "skipped_updates": self.skipped_updates,
      **self.counts,
      "samples_before": before.get("samples", []),
      "samples_after": after.get("samples", []),
    }
