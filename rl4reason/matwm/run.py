"""The loop of MATWM: step, record, evaluate, save."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from rl4reason.devices.memory_plan import added_bytes, memory_breakdown, verdict
from rl4reason.devices.mesh import Tree, bytes_per_device, make_mesh
from rl4reason.devices.properties import check_devices
from rl4reason.matwm import evaluation, pictures
from rl4reason.matwm.config import RESUMABLE_KEYS, MatwmConfig, check, check_for_team
from rl4reason.matwm.envs import make_env
from rl4reason.matwm.envs.interface import Env, Spec
from rl4reason.matwm.games import EnvRunner
from rl4reason.matwm.learner import TeamLearner, run_keys
from rl4reason.matwm.team import KIND
from rl4reason.matwm.update import TeamState
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, write_json
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.settings import describe, digest
from rl4reason.runtime.signals import StopRequest
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.exits import Saver, results_without_checkpoints
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.kinds import MatwmWorkdir
from rl4reason.workdirs.metric_writer import MetricWriter
from rl4reason.workdirs.sharing import share_workdir

_NEAR_THE_LIMIT = 0.9
_SHOWN = ("return", "win_rate", "loss", "entropy")
_MEMORY_ADVICE = "Lower replay.capacity, replay.batch or imagination.batch in a new run."

_log = logging.getLogger(__name__)


def train(config: MatwmConfig, workdir: PathLike) -> dict[str, Any]:
  """Trains a team, or resumes its run, and returns what it writes to results.json."""
  check(config)
  folder, described = MatwmWorkdir(workdir), describe(config) | {"kind": KIND}
  if len(set(hosts.gather(digest(described)))) > 1:
    raise UserError("The hosts differ in their configs. Give each the same.")
  with contextlib.ExitStack() as held:
    env = held.enter_context(contextlib.closing(make_env(config.env)))
    check_for_team(config, env.spec.size)
    if hosts.count() > 1 and not env.compiles:
      raise UserError("Only an environment written in JAX can be played on several hosts.")
    # Evaluation must not disturb the episode under way.
    twin = env if env.compiles else held.enter_context(contextlib.closing(make_env(config.env)))
    hosts.on_primary(lambda: held.enter_context(folder.claim(described, RESUMABLE_KEYS)))
    share_workdir(folder)
    checkpoints = Checkpoints(folder.checkpoints)
    saved = hosts.on_primary(checkpoints.resumable)
    if saved is None and (
      results := hosts.on_primary(lambda: results_without_checkpoints(folder, described))
    ):
      return results
    _log.info("Devices: %s.", check_devices())
    return _Run(config, env, twin, folder, described, checkpoints, saved).finish()


class _Run:
  def __init__(
    self,
    config: MatwmConfig,
    env: Env,
    twin: Env,
    workdir: MatwmWorkdir,
    described: dict[str, Any],
    checkpoints: Checkpoints,
    saved: int | None,
  ) -> None:
    self._config, self._workdir, self._spec = config, workdir, env.spec
    self._twin = twin
    self._saver, self._stop = Saver(workdir, checkpoints, self._host_state, saved), StopRequest()
    host = {} if saved is None else checkpoints.load_host(saved)
    if host and not env.spec.fits(Spec.from_json(host["spec"])):
      raise UserError(f"The environment has changed since this run began with {host['spec']}.")
    if host:
      _log.info("Resuming from step %d.", saved)
    else:
      _log.info("Playing %d steps at random.", config.random_env_steps)
    bin_limit = host.get("bin_limit", config.world.bin_limit) if host else None
    self._learner = learner = TeamLearner(config, env, make_mesh(config.mesh), bin_limit)
    self._evaluator = evaluation.Evaluator(
      learner.agents, learner.runner if twin is env else EnvRunner(twin)
    )
    *_, self._interim_key, self._final_key = run_keys(config)
    self._step, self._evaluations = saved or 0, host.get("evaluations", [])
    self._kept_steps: list[int] = host.get("kept_steps", [])
    if saved is None:
      self._state = learner.init()
    else:
      self._state = TeamState(**checkpoints.load(saved, learner.abstract_state.trees()))
    self._saver.finished(self._step, self._state.trees())
    self._workdir.write(workdir.write_config, described)
    self._workdir.write(self._open_logs)

  def finish(self) -> dict[str, Any]:
    config, every = self._config, self._config.evaluation.every
    with contextlib.ExitStack() as opened, self._stop.listening():
      if hosts.index() == 0:
        opened.callback(self._close_logs)
      with self._saver.saving_on_exit(_MEMORY_ADVICE):
        with progress_bar(self._step, max(self._step, config.steps), "step") as advance:
          while self._step < config.steps:
            row = self._take_step()
            self._workdir.write(advance, {name: row[name] for name in _SHOWN if name in row})
            if every and self._step % every == 0:
              self._evaluate()
            is_due = self._step % config.checkpoint_every == 0 and not self._saver.is_stalled
            if is_due or self._step in self._kept_steps:
              self._save()
        self._save()
        with self._stop.interruptible():
          return self._conclude()

  def _take_step(self) -> dict[str, Any]:
    with self._stop.interruptible():  # A step changes the state as it goes, so it is never cut.
      started = time.perf_counter()
    self._state, metrics = self._learner.train_step(self._state, self._step)
    self._step += 1
    row = self._place() | metrics | {"seconds": time.perf_counter() - started}
    if row["skipped_updates"]:
      _log.warning("Step %d: skipped updates whose gradient was not finite.", self._step)
    self._workdir.write(lambda: self._metric_writer.step(row))
    self._saver.check_step(self._step, self._state.trees(), row)
    if self._config.keep_every and self._step % self._config.keep_every == 0:
      self._kept_steps.append(self._step)
    self._saver.finished(self._step, self._state.trees())
    # The critic cannot rank actions by values that its last bin has to stand for.
    if abs(row["value"]) > _NEAR_THE_LIMIT * (most := math.expm1(self._learner.bin_limit)):
      raise UserError(
        f"At step {self._step}, values have outgrown their bins: their mean is {row['value']:.3g}, "
        f"and the bins end at {most:.3g}. Raise world.bin_limit, or lower env.reward_scale, in a "
        "new run."
      )
    return row

  def _evaluate(self) -> None:
    played = self._evaluator.play(
      self._local_weights(), self._config.evaluation.episodes, self._interim_key
    )
    self._evaluations.append(self._scores(played))
    self._workdir.write(lambda: self._metric_writer.evaluations(self._evaluations))

  def _conclude(self) -> dict[str, Any]:
    """Evaluates the last weights on new episodes, and writes the results and the pictures."""
    config, weights, workdir = self._config, self._local_weights(), self._workdir
    episodes, draws = config.evaluation.final_episodes, config.logging.pictures
    played = self._evaluator.play(weights, episodes, self._final_key, film=draws)
    forecast = self._evaluator.forecast(weights, played.steps, self._final_key)
    results = self._scores(played) | (evaluation.prediction_metrics(forecast) if forecast else {})
    if draws:
      self._workdir.write(self._plot, [*self._evaluations, results])
    results["steps"] = results.pop("step")
    results["param_bytes_per_device"] = bytes_per_device(self._state.weights)
    if draws and played.frames:
      self._workdir.write(pictures.write_film, workdir.film, played.frames)
    if draws and forecast:
      self._workdir.write(pictures.plot_forecast, workdir.forecast, forecast, self._spec)
    self._workdir.write(write_json, workdir.results, results)
    return results

  def _scores(self, played: evaluation.EvalEpisodes) -> dict[str, Any]:
    row = self._place() | evaluation.scores(played.endings, self._twin.spec.has_wins)
    wins = "" if row["win_rate"] is None else f", {row['win_rate']:.0%} won"
    _log.info(
      "Step %d: return %.3g%s, in %d episodes.", self._step, row["return"], wins, row["episodes"]
    )
    return row

  def _place(self) -> dict[str, Any]:
    played = self._config.random_env_steps + self._step * self._config.env_steps_per_step
    return {"step": self._step, "env_steps": played}

  def _local_weights(self) -> Tree:
    return self._learner.team(self._state).weights

  def _save(self) -> None:
    self._saver.save()
    self._workdir.write(self._publish)

  def _host_state(self) -> dict[str, Any]:
    spec = dataclasses.asdict(self._spec)
    kept = {"best_step": None, "kept_steps": self._kept_steps, "bin_limit": self._learner.bin_limit}
    return {"spec": spec, "evaluations": self._evaluations} | kept

  def _open_logs(self) -> None:
    """Opens the metric writers on the primary host."""
    self._metric_writer = MetricWriter(
      self._workdir, self._step, self._evaluations, self._config.logging
    )

  def _publish(self) -> None:
    self._metric_writer.publish()
    if self._config.logging.pictures:
      self._plot(self._evaluations)

  def _plot(self, evaluations: list[dict[str, Any]]) -> None:
    pictures.plot_returns(self._workdir.plot, read_rows(self._workdir.metrics), evaluations)

  def _close_logs(self) -> None:
    self._workdir.check_held()
    self._metric_writer.close()


def plan(config: MatwmConfig, devices: Sequence[Any]) -> dict[str, Any]:
  """Returns the memory that each device needs. The concurrent rows are the imagined rollouts."""
  check(config)
  mesh = make_mesh(config.mesh, devices)
  with contextlib.closing(make_env(config.env)) as env:
    team, learner = env.spec.size, TeamLearner(config, env, mesh, config.world.bin_limit)
  found = {
    "concurrent_rows": team * config.imagination.per_agent(team),
    "arrays": memory_breakdown(mesh, learner.abstract_state.trees()),
  }
  resident = bytes_per_device(learner.abstract_state.trees())
  return verdict(
    mesh,
    lambda: [{"bytes_per_device": resident + added_bytes(learner.compile_train_step())} | found],
  )
