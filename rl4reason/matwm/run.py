"""Trains a MATWM team on the shared harness, and plans the memory that this takes."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from rl4reason.devices.memory_plan import added_bytes, memory_breakdown, verdict
from rl4reason.devices.mesh import Tree, bytes_per_device, make_mesh
from rl4reason.devices.properties import check_devices
from rl4reason.matwm import evaluation, pictures
from rl4reason.matwm.config import RESUMABLE_KEYS, MatwmConfig, check, check_for_team
from rl4reason.matwm.envs import make_env
from rl4reason.matwm.envs.interface import Env, Spec
from rl4reason.matwm.forecasts import Forecaster
from rl4reason.matwm.games import EnvRunner
from rl4reason.matwm.learner import TeamLearner, run_keys
from rl4reason.matwm.team import KIND
from rl4reason.matwm.update import TeamState
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, write_json
from rl4reason.runtime.settings import describe, digest
from rl4reason.training.fork import CannotFork, ForkPoint
from rl4reason.training.harness import Harness, Step
from rl4reason.training.host_state import HostState
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.exits import results_without_checkpoints
from rl4reason.workdirs.jsonl import read_rows, write_rows
from rl4reason.workdirs.kinds import MatwmWorkdir
from rl4reason.workdirs.metric_writer import MetricWriter
from rl4reason.workdirs.sharing import share_workdir
from rl4reason.workdirs.workdir import config_changes

_NEAR_THE_LIMIT = 0.9
# These define the task, or the number of environment steps that a training step stands for.
_FIXED_IN_A_FORK = ("env", "random_env_steps", "env_steps_per_step")
_SHOWN = ("return", "win_rate", "loss", "entropy")
_MEMORY_ADVICE = "Lower replay.capacity, replay.batch or imagination.batch in a new run."

_log = logging.getLogger(__name__)


def train(config: MatwmConfig, workdir: PathLike, fork: ForkPoint | None = None) -> dict[str, Any]:
  """Runs, resumes or forks a team's training, and returns what it writes to results.json."""
  check(config)
  folder, described = MatwmWorkdir(workdir), describe(config) | {"kind": KIND}
  if len(set(hosts.gather(digest(described)))) > 1:
    raise UserError("The hosts differ in their configs. Give each the same.")
  if fork and not hosts.on_primary(folder.exists):  # A refusal must leave no folder.
    _forked(fork, described)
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
    stored, saved = folder.stored_config(), hosts.on_primary(checkpoints.resumable)
    if fork and stored:
      fork.check_is_origin(stored, folder)
    source = checkpoints
    if origin := stored.get("fork"):
      described["fork"] = origin
      fork = ForkPoint(fork.workdir if fork else origin["parent"], origin["step"])
    if fork and saved is None and not hosts.on_primary(folder.results.exists):
      found, source, saved = _forked(fork, described)
      described["fork"] = origin or fork.origin(found, saved, config_changes(found, described))
    elif saved is None and (
      results := hosts.on_primary(lambda: results_without_checkpoints(folder, described))
    ):
      return results
    _log.info("Devices: %s.", check_devices())
    return _Run(config, env, twin, folder, described, checkpoints, source, saved).train()


def _forked(fork: ForkPoint, described: dict[str, Any]) -> tuple[dict[str, Any], Checkpoints, int]:
  """Returns what `fork.find` does, or refuses a config that cannot continue from there."""
  config, checkpoints, step = fork.find(KIND)
  for key in config_changes(config, described):
    if key.partition(".")[0] in _FIXED_IN_A_FORK:
      raise CannotFork(f"A fork cannot change {key}. Give it the parent's value.")
  if described["steps"] < step:
    raise CannotFork(f"The fork starts after {step} steps. Raise steps, or choose an earlier one.")
  return config, checkpoints, step


class _Run(Harness):
  memory_advice = _MEMORY_ADVICE

  def __init__(
    self,
    config: MatwmConfig,
    env: Env,
    twin: Env,
    workdir: MatwmWorkdir,
    described: dict[str, Any],
    checkpoints: Checkpoints,
    source: Checkpoints,
    saved: int | None,
  ) -> None:
    """Starts anew, or from the step `saved` of `source`, which for a new fork is the parent's."""
    self._config, self._workdir, self._spec, self._twin = config, workdir, env.spec, twin
    self._is_new_fork = source is not checkpoints
    stored = {} if saved is None else source.load_host(saved)
    host = HostState("", step=saved or 0, evaluations=stored.get("evaluations", []))
    host.kept_steps = [host.step] if self._is_new_fork else stored.get("kept_steps", [])
    super().__init__(workdir, checkpoints, host, is_saved=bool(stored) and not self._is_new_fork)
    if stored and not env.spec.fits(Spec.from_json(stored["spec"])):
      raise UserError(f"The environment has changed since this run began with {stored['spec']}.")
    if stored:
      _log.info("Resuming from step %d.", saved)
    else:
      _log.info("Playing %d steps at random.", config.random_env_steps)
    bin_limit = stored.get("bin_limit", config.world.bin_limit) if stored else None
    self._learner = learner = TeamLearner(config, env, make_mesh(config.mesh), bin_limit)
    self._evaluator = evaluation.Evaluator(
      learner.agents, learner.runner if twin is env else EnvRunner(twin)
    )
    self._forecast, self._health = Forecaster(learner.agents), learner.runner.env.health_features()
    *_, self._interim_key, self._final_key = run_keys(config)
    try:
      trees = None if saved is None else source.load(saved, learner.abstract_state.trees())
    except UserError as error:
      if not self._is_new_fork:
        raise
      raise CannotFork("A fork cannot change the size of a network or of the replay.") from error
    self._state = TeamState(**trees) if trees else learner.init()
    self._saver.finished(host.step, self._state.trees())
    workdir.write(workdir.write_config, described)
    if self._is_new_fork:
      rows = read_rows(MatwmWorkdir(source.folder.parent).metrics)
      workdir.write(write_rows, workdir.metrics, [x for x in rows if x["step"] <= host.step])

  def train(self) -> dict[str, Any]:
    with self.saving_on_exit():
      if self._is_new_fork:
        self.save()
      self.take_steps(self._config, self.host.step, "step", self._step)
      self.save()
      with self.stop.interruptible():
        return self._conclude()

  def _step(self, number: int) -> Step:
    self._state, metrics = self._learner.train_step(self._state, number)
    if metrics["skipped_updates"]:
      _log.warning("Step %d: skipped updates whose gradient was not finite.", number + 1)

    def check_bins() -> None:
      # The critic cannot rank actions by values that its last bin has to stand for.
      if abs(metrics["value"]) > _NEAR_THE_LIMIT * (most := math.expm1(self._learner.bin_limit)):
        raise UserError(
          f"At step {number + 1}, values have outgrown their bins: their mean is "
          f"{metrics['value']:.3g}, and the bins end at {most:.3g}. Raise world.bin_limit, or "
          "lower env.reward_scale, in a new run."
        )

    row = self._place(number + 1) | metrics
    return Step(self._state.trees(), row, _SHOWN, lambda x: self._writer.step(x), check_bins)

  def evaluate_if_due(self) -> None:
    every, episodes = self._config.evaluation.every, self._config.evaluation.episodes
    if every and self.host.step % every == 0:
      played = self._evaluator.play(weights := self._local_weights(), episodes, self._interim_key)
      forecast = self._forecast(weights, played.steps, self._interim_key)
      self.host.evaluations.append(self._scores(played) | (forecast.returns if forecast else {}))
      self._workdir.write(lambda: self._writer.evaluations(self.host.evaluations))

  def _conclude(self) -> dict[str, Any]:
    """Evaluates the last weights on new episodes, and writes the results and the pictures."""
    config, weights, workdir = self._config, self._local_weights(), self._workdir
    episodes, draws = config.evaluation.final_episodes, config.logging.pictures
    played = self._evaluator.play(weights, episodes, self._final_key, film=draws)
    forecast = self._forecast(weights, played.steps, self._final_key)
    results = self._scores(played) | (forecast.metrics(self._health) if forecast else {})
    if draws:
      self._workdir.write(self._plot, [*self.host.evaluations, results])
    results["steps"] = results.pop("step")
    results["param_bytes_per_device"] = bytes_per_device(self._state.weights)
    if draws and played.frames:
      self._workdir.write(pictures.write_film, workdir.film, played.frames)
    if draws and forecast:
      self._workdir.write(pictures.plot_forecast, workdir.forecast, forecast, self._spec)
    self._workdir.write(write_json, workdir.results, results)
    return results

  def _scores(self, played: evaluation.EvalEpisodes) -> dict[str, Any]:
    row = self._place(self.host.step) | evaluation.scores(played.endings, self._twin.spec.has_wins)
    wins = "" if row["win_rate"] is None else f", {row['win_rate']:.0%} won"
    _log.info(
      "Step %d: return %.3g%s, in %d episodes.", row["step"], row["return"], wins, row["episodes"]
    )
    return row

  def _place(self, step: int) -> dict[str, Any]:
    played = self._config.random_env_steps + step * self._config.env_steps_per_step
    return {"step": step, "env_steps": played}

  def _local_weights(self) -> Tree:
    return self._learner.team(self._state).weights

  def host_json(self) -> dict[str, Any]:
    host, spec = self.host, dataclasses.asdict(self._spec)
    kept = {"best_step": None, "kept_steps": host.kept_steps, "bin_limit": self._learner.bin_limit}
    return {"spec": spec, "evaluations": host.evaluations} | kept

  def open_logs(self) -> Callable[[], None]:
    host = self.host
    self._writer = MetricWriter(self._workdir, host.step, host.evaluations, self._config.logging)
    return self._writer.close

  def publish(self) -> None:
    self._writer.publish()
    if self._config.logging.pictures:
      self._plot(self.host.evaluations)

  def _plot(self, evaluations: list[dict[str, Any]]) -> None:
    pictures.plot_returns(self._workdir.plot, read_rows(self._workdir.metrics), evaluations)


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
