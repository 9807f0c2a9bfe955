"""Opens a training workdir: settles the config, reads the data, and checks both against the run."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator
from typing import Any

from rl4reason.data.reader import READER_VERSION
from rl4reason.models.loading import weights_digest
from rl4reason.rewards.protocol import parts_of
from rl4reason.runtime import hosts
from rl4reason.runtime.defaults import value_of
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import as_path
from rl4reason.runtime.settings import describe, digest
from rl4reason.training.config import (
  RESUMABLE_KEYS,
  Config,
  Stage,
  check_differs_from_grpo,
  stage_config,
  stage_configs,
)
from rl4reason.training.datasets import Problems
from rl4reason.training.defaults import ignored_by_es, resolve
from rl4reason.training.fork import Fork, ForkPoint
from rl4reason.training.host_state import HostState
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.exits import results_without_checkpoints
from rl4reason.workdirs.identity import READ_OTHERWISE, check_inputs, code_digests
from rl4reason.workdirs.kinds import TrainWorkdir
from rl4reason.workdirs.sharing import share_workdir

_USER_CODE = ("reward", "guide", "environment")
_USER_MATHS = ("method", "objective.advantage", "objective.loss", "optimizer.transform")
_DECIDES_DEFAULTS = re.compile(
  r"(^|\.)(objective|method|reward|data|prompt|prompts_per_step|mini_batches|epochs)(\.|$)|^stages$"
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OpenedRun:
  """A claimed workdir, with all that is known of its run before a model is loaded."""

  config: Config  # With every default filled in.
  stages: dict[str, Config]
  problems: Problems
  workdir: TrainWorkdir
  checkpoints: Checkpoints
  host_state: HostState | None  # That of the checkpoint to resume from, if any.
  described: dict[str, Any]  # What config.json is to hold.
  finished_results: dict[str, Any]  # Of a finished run whose checkpoints were deleted.
  fork: Fork | None  # Set if the parent's files have yet to be copied into the workdir.


@contextlib.contextmanager
def open_run(
  config: Config, workdir: TrainWorkdir, point: ForkPoint | None = None
) -> Iterator[OpenedRun]:
  """Holds the workdir for `config`, or refuses if it has a run with other settings or inputs.

  With a `point`, a new workdir continues from that checkpoint of another run.
  """
  stages, checkpoints = stage_configs(config), Checkpoints(workdir.checkpoints)
  _log_ignored_keys(config)
  # These come before the folder is made, so that bad data or a missing parent leaves none.
  problems = Problems.read(config, stages)
  fork = Fork(point) if point and not hosts.on_primary(workdir.exists) else None
  with contextlib.ExitStack() as held:
    hosts.on_primary(lambda: held.enter_context(workdir.locked()))
    share_workdir(workdir)
    stored = workdir.read_config("train") if workdir.exists() else {}
    if point and stored:
      point.check_is_origin(stored, workdir)
    step = hosts.on_primary(checkpoints.resumable) if stored else None
    if _is_fork_cut_short(stored, step, workdir):
      origin, step = stored["fork"], None
      fork = Fork(
        ForkPoint(point.workdir if point else origin["parent"], origin["step"], origin["is_shared"])
      )
    host = {} if step is None else checkpoints.load_host(step)
    host_state = HostState.from_json(host, workdir.checkpoints / str(step)) if host else None
    host_state = fork.host if fork else host_state
    old_digest = host_state and host_state.data_digest

    if old_digest:
      problems = problems.as_in_version_1(config)
    inherited = _inherited_defaults(config, problems, fork) if fork and not stored else stored
    config = resolve(config, problems, inherited)
    stages, described, data = stage_configs(config), describe(config), problems.digest()
    if len(set(hosts.gather((digest(described), data)))) > 1:
      raise UserError("The hosts differ in their configs or data. Give each the same.")
    may_change = [*RESUMABLE_KEYS, *(f"{name}*" for name in config.allow_edits)]
    hosts.on_primary(lambda: workdir.check_config(described, may_change))
    if host_state and old_digest and old_digest != problems.version_1_digest():
      if not fork:
        raise UserError(
          "The examples in data.train or data.eval have changed since this run began. "
          f"Restore them, or choose another workdir. {READ_OTHERWISE} --fork={workdir.path}"
        )
      host_state.data_digest, fork.is_reread = problems.version_1_digest(), True
    for stage in () if inherited else stages.values():
      check_differs_from_grpo(stage)

    results = (
      {}
      if host_state
      else hosts.on_primary(lambda: results_without_checkpoints(workdir, described))
    )
    if not results:  # A run that has begun must be able to go on.
      problems = problems.proven(config, stages, stops=not host_state or bool(fork))
    inputs = {"data": data} | held.enter_context(code_digests(_user_code(config, stages)))
    inputs |= hosts.on_primary(
      lambda: _starting_weights(config, is_new=not (host_state or results))
    )
    # A reward that has just failed must be fixable without further ado.
    failed = (
      [*_USER_CODE, *_USER_MATHS, "evaluation.reward", "agent", "prompt.tools"]
      if host.get("user_code_failed")
      else []
    )
    allowed = [*config.allow_edits, *failed]
    if fork:
      described |= fork.adapt(described, stages, inputs)
    elif host_state or results:
      described |= hosts.on_primary(lambda: check_inputs(workdir, inputs, allowed, step or 0))
    else:
      described |= {"inputs": inputs}
    described |= {"reader_version": READER_VERSION}
    described |= {"fork": stored["fork"]} if "fork" in stored else {}
    yield OpenedRun(
      config, stages, problems, workdir, checkpoints, host_state, described, results, fork
    )


def _is_fork_cut_short(stored: dict[str, Any], step: int | None, workdir: TrainWorkdir) -> bool:
  """Returns whether the workdir holds a fork that was killed while it copied its parent's files."""
  if "fork" not in stored or (step is not None and step >= stored["fork"]["step"]):
    return False
  return not hosts.on_primary(workdir.evaluations.exists)  # The first thing that a run writes.


def _inherited_defaults(config: Config, problems: Problems, fork: Fork) -> dict[str, Any]:
  """Returns the parent's config.json, unless the fork changes what some default depends on."""
  changes = fork.changes(describe(resolve(config, problems, fork.config)))
  return {} if any(map(_DECIDES_DEFAULTS.search, changes)) else fork.config


def _log_ignored_keys(config: Config) -> None:
  stages = [stage_config(config, stage) for stage in config.stages or [Stage("")]]
  if all(not stage.algorithm.has_gradient for stage in stages) and (
    keys := ignored_by_es(stages[0])
  ):
    _log.info("Evolution strategies ignore %s.", ", ".join(keys))


def _user_code(config: Config, stages: dict[str, Config]) -> dict[str, list[Any]]:
  """Returns each part that may be the user's own code, with what the stages change in it."""
  changes = [change for stage in config.stages for change in sorted(stage.changes.items())]
  parts = {
    name: [
      *parts_of(getattr(config, name)),
      *(x for key, x in changes if key.partition(".")[0] == name),
    ]
    for name in _USER_CODE
  }
  for key in _USER_MATHS:
    values = [value_of(stage, key) for stage in stages.values()]
    if any(map(callable, values)) or key in config.allow_edits:
      parts[key] = values
  if config.agent or any(stage.agent for stage in stages.values()):
    parts["agent"] = [config.agent, *(stage.agent for stage in stages.values())]
  if tools := [tool for stage in stages.values() for tool in stage.prompt.tools]:
    parts["prompt.tools"] = tools
  if config.evaluation.reward is not None:
    parts["evaluation.reward"] = list(parts_of(config.evaluation.reward))
  return parts


def _starting_weights(config: Config, *, is_new: bool) -> dict[str, str]:
  """Returns the starting model's digest. A resumed run does not need that model to still exist."""
  path, checkpoint = config.model.path, config.model.checkpoint
  if path is None or not (is_new or as_path(path).is_dir()):
    return {}
  try:
    return {"weights": weights_digest(path, checkpoint)}
  except UserError:
    if is_new:
      raise
    return {}
