"""Logs a run's metrics, samples, evaluations and warnings, and plots its learning curve."""

import itertools
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.collecting.guide import Outcome
from rl4reason.collecting.step_metrics import StepSamples
from rl4reason.evaluation.plots import plot_curve
from rl4reason.evaluation.summary import pass_rates
from rl4reason.runtime.files import remove
from rl4reason.training.config import LoggingConfig
from rl4reason.training.rollout_log import RolloutLog
from rl4reason.workdirs.jsonl import Log, read_rows
from rl4reason.workdirs.kinds import TrainWorkdir, files_by_step
from rl4reason.workdirs.metric_writer import MetricWriter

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
    self._metrics = MetricWriter(workdir, step, evaluations, config)
    self._samples = Log(workdir.samples, step)
    for _, rows in itertools.groupby(read_rows(workdir.samples), operator.itemgetter("step")):
      self._metrics.completions(list(rows), is_repeated=True)
    for path in list(workdir.generations.glob("step-*-*.jsonl")):
      if (number := path.name.split("-")[1]).isdecimal() and int(number) > step:
        remove(path)
    self._rollouts = RolloutLog(workdir, config, step)
    self._idle_steps = 0
    for stored, path in files_by_step(workdir.held_out).items():
      if all(row["step"] != stored for row in evaluations):
        remove(path)

  def step(self, row: Mapping[str, Any], samples: StepSamples) -> None:
    """Writes a step's metrics and rollouts, and now and then logs a sample of them."""
    drawn = samples.drawn
    self._rollouts.step(row["step"], row.get("stage", ""), samples)
    self._metrics.step(row)
    if row.get("skipped_updates"):
      _log.warning("Step %d: skipped an update whose gradient was not finite.", row["step"])
    if "length" not in row or not drawn:  # Nothing was sampled.
      return
    every = self._config.samples_every
    if every and (row["step"] == 1 or row["step"] % every == 0):
      self._show_samples(row["step"], [x for x in drawn if x.proposal is drawn[0].proposal])
    has_spread = row.get("fitness_std") or any(np.ptp(outcome.rewards) for outcome in drawn)
    self._warn_if_idle(row, not has_spread and not row.get("trained_tokens"))

  def evaluations(self, evaluations: Sequence[Mapping[str, Any]]) -> None:
    """Writes all the evaluations so far, and logs the latest."""
    latest = evaluations[-1]
    self._metrics.evaluations(evaluations)
    if latest["accuracy"] is None:
      _log.info("Step %d: held-out reward %.3g.", latest["step"], latest["reward"])
    else:
      _log.info("Step %d: held-out accuracy %.1f%%.", latest["step"], 100 * latest["accuracy"])
    if rates := pass_rates(latest):
      _log.info("Sampled: %s.", ", ".join(f"{name} {x:.1%}" for name, x in rates.items()))

  def plot(self, evaluations: Sequence[Mapping[str, Any]], lenient: float | None) -> None:
    """Flushes the metrics, and draws the training reward and the held-out accuracy."""
    self._metrics.publish()
    if not self._config.pictures:
      return
    plot_curve(self._workdir.plot, read_rows(self._workdir.metrics), evaluations, lenient)

  def close(self) -> None:
    self._metrics.close()
    self._samples.close()
    self._rollouts.close()

  def _show_samples(self, step: int, outcomes: Sequence[Outcome]) -> None:
    """Writes every response to one example, and logs the best one that the policy sampled."""
    question, answer = outcomes[0].proposal.question, outcomes[0].proposal.example.answer
    rows: list[dict[str, Any]] = [
      {"step": step, "question": question, "answer": answer, "revealed": revealed}
      | {"response": response.text, "finish": response.finish, "reward": float(reward)}
      | {"sampled": int(rollout.sampled.sum())}
      for x in outcomes
      for response, reward, revealed, rollout in zip(
        x.responses, x.rewards, x.proposal.revealed(), x.group.rollouts, strict=True
      )
    ]
    self._samples.write(*rows)
    self._metrics.completions(rows)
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
