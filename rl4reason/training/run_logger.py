"""What a run shows and writes down: metrics, samples, evaluations, warnings and its picture."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rl4reason.evaluation.curve import plot_curve
from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.runtime.metric_writer import MetricWriter
from rl4reason.runtime.metrics import Log, read_rows
from rl4reason.training.collector import Collected
from rl4reason.training.config import LoggingConfig
from rl4reason.training.guide import Outcome

_log = logging.getLogger(__name__)


class RunLogger:
  """Opens a workdir's logs at `step`, forgetting what a killed run wrote after it."""

  def __init__(
    self,
    workdir: TrainWorkdir,
    config: LoggingConfig,
    step: int,
    evaluations: Sequence[Mapping[str, Any]],
  ) -> None:
    self._workdir, self._config = workdir, config
    self._figures = MetricWriter(workdir, step, evaluations, config)
    self._samples = Log(workdir.samples, step)
    self._idle_steps = 0

  def step(self, row: Mapping[str, Any], collected: Collected) -> None:
    self._figures.step(row)
    if row.get("skipped_updates"):
      _log.warning("Step %d: skipped an update whose gradient was not finite.", row["step"])
    if "reward" not in row:  # Nothing was sampled.
      return
    every = self._config.samples_every
    if every and (row["step"] == 1 or row["step"] % every == 0):
      self._show_samples(row["step"], collected.drawn[0])
    self._warn_if_idle(row, collected.all_equal and not row.get("trained_tokens"))

  def evaluations(self, evaluations: Sequence[Mapping[str, Any]]) -> None:
    """Records the list after one more was added."""
    latest = evaluations[-1]
    self._figures.evaluations(evaluations)
    if latest["accuracy"] is None:
      _log.info("Step %d: held-out reward %.3g.", latest["step"], latest["reward"])
    else:
      _log.info("Step %d: held-out accuracy %.1f%%.", latest["step"], 100 * latest["accuracy"])

  def plot(self, evaluations: Sequence[Mapping[str, Any]], lenient: float | None) -> None:
    self._figures.publish()
    accuracies = {row["step"]: row["accuracy"] for row in evaluations}
    accuracies = {step: x for step, x in accuracies.items() if x is not None}
    plot_curve(self._workdir.plot, read_rows(self._workdir.metrics), accuracies, lenient)

  def close(self) -> None:
    self._figures.close()
    self._samples.close()

  def _show_samples(self, step: int, outcome: Outcome) -> None:
    """Writes a whole group, and shows the best of the policy's responses."""
    proposal = outcome.proposal
    question, parts = proposal.question, (outcome.responses, outcome.scores.total)
    rows: list[dict[str, Any]] = [
      {"step": step, "question": question, "answer": proposal.example.answer, "revealed": revealed}
      | {"response": response.text, "finish": response.finish, "reward": float(reward)}
      | {"sampled": int(row.sampled.sum())}
      for response, reward, revealed, row in zip(
        *parts, proposal.revealed(), outcome.group.rollouts, strict=True
      )
    ]
    self._samples.write(*rows)
    best = max(rows, key=lambda row: (row["sampled"] > 0, row["reward"]))
    _log.info("Sample: %.200r -> %.400r (reward %g)", question, best["response"], best["reward"])

  def _warn_if_idle(self, row: Mapping[str, Any], idle: bool) -> None:
    self._idle_steps = self._idle_steps + 1 if idle else 0
    if self._idle_steps % 50 == 3 or (self._idle_steps and row["step"] == 1):
      _log.warning(
        "Step %d: no group has a learning signal, since each one's rewards are all equal "
        "(the mean reward is %.3g, and %.0f%% are cut off at sampling.max_new_tokens).",
        *(row["step"], row["reward"], 100 * row["truncated"]),
      )
