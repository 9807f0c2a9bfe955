"""Where a run stands: the host's half of a checkpoint."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class History:
  stage: str  # That of the last finished step.
  data_digest: str
  step: int = 0  # Steps finished, over all stages.
  stage_step: int = 0
  collector: dict[str, Any] | None = None
  skipped_updates: int = 0
  generated_tokens: int = 0
  evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
  lenient: float | None = None
  best_step: int | None = None

  def add_evaluation(self, figures: dict[str, Any]) -> None:
    """Records the current step's figures. The best is the first trained step with the highest."""
    stage = {"stage": self.stage} if self.stage and self.step else {}
    self.evaluations.append({"step": self.step, **stage, **figures})
    if trained := [row for row in self.evaluations if row["step"] > 0]:
      self.best_step = max(trained, key=lambda row: (row["accuracy"], row["reward"]))["step"]

  def results(self) -> dict[str, Any]:
    """Held-out figures are None without held-out data. "After" is the last step, not the best."""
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
      "reward_after": after.get("reward"),
      **{name: after[name] for name in ("forced_accuracy", "report") if name in after},
      **({"stages": stages} if stages else {}),
      "accuracy_best": best.get("accuracy"),
      "best_step": self.best_step,
      "skipped_updates": self.skipped_updates,
      "samples_before": before.get("samples", []),
      "samples_after": after.get("samples", []),
    }
