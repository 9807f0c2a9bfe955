"""Opens a training workdir: settles the config, reads the data, and checks both against the run."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.models.loading import weights_digest
from rl4reason.runtime import hosts
from rl4reason.runtime.checkpoints import Checkpoints
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.exits import results_without_checkpoints
from rl4reason.runtime.files import as_path
from rl4reason.runtime.identity import check_inputs, code_digests
from rl4reason.runtime.settings import describe, digest
from rl4reason.training.config import RESUMABLE_KEYS, Config, check_differs_from_grpo, stage_configs
from rl4reason.training.host_state import HostState
from rl4reason.training.problems import Problems
from rl4reason.training.resolving import resolve

_USER_CODE = ("reward", "guide", "environment")


@dataclasses.dataclass(frozen=True)
class OpenedRun:
  """A claimed workdir, with all that is known of its run before a model is loaded."""

  config: Config  # With every default filled in.
  stages: dict[str, Config]
  problems: Problems
  workdir: TrainWorkdir
  checkpoints: Checkpoints
  history: HostState | None  # That of the checkpoint to resume from, if there is one.
  described: dict[str, Any]  # What config.json is to hold.
  finished_results: dict[str, Any]  # Of a finished run whose checkpoints were deleted.


@contextlib.contextmanager
def open_run(config: Config, workdir: TrainWorkdir) -> Iterator[OpenedRun]:
  """Holds the workdir for `config`, or refuses if it has a run with other settings or inputs."""
  stages, checkpoints = stage_configs(config), Checkpoints(workdir.checkpoints)
  problems = Problems.read(config, stages)  # Before the folder is made, so bad data leaves none.
  with contextlib.ExitStack() as held:
    hosts.on_primary(lambda: held.enter_context(workdir.locked()))
    stored = workdir.read_config("train") if workdir.exists() else {}
    step = hosts.on_primary(checkpoints.resumable) if stored else None
    host = {} if step is None else checkpoints.load_host(step)
    history = HostState.from_json(host, workdir.checkpoints / str(step)) if host else None
    old_digest = history and history.data_digest

    if old_digest:
      problems = problems.with_first_held_out(config)
    if config.data.use_system_message:
      prompt = dataclasses.replace(config.prompt, system=problems.system_message())
      config = dataclasses.replace(config, prompt=prompt)
    config = resolve(config, problems.train, stored)
    stages, described, data = stage_configs(config), describe(config), problems.digest()
    if len(set(hosts.gather((digest(described), data)))) > 1:
      raise UserError("The hosts differ in their configs or data. Give each the same.")
    may_change = [*RESUMABLE_KEYS, *(f"{name}*" for name in config.allow_edits)]
    hosts.on_primary(lambda: workdir.check_config(described, may_change))
    if old_digest and old_digest != problems.version_1_digest():
      raise UserError(
        "The examples in data.train or data.eval have changed since this run began. "
        "Restore them, or choose another workdir."
      )
    for stage in () if stored else stages.values():
      check_differs_from_grpo(stage)

    results = (
      {} if history else hosts.on_primary(lambda: results_without_checkpoints(workdir, described))
    )
    inputs = {"data": data} | held.enter_context(code_digests(_user_code(config)))
    inputs |= hosts.on_primary(lambda: _starting_weights(config, is_new=not (history or results)))
    # A reward that has just failed must be fixable without further ado.
    allowed = [*config.allow_edits, *(_USER_CODE if host.get("user_code_failed") else ())]
    if history or results:
      described |= hosts.on_primary(lambda: check_inputs(workdir, inputs, allowed, step or 0))
    else:
      described |= {"inputs": inputs}
    yield OpenedRun(config, stages, problems, workdir, checkpoints, history, described, results)


def _user_code(config: Config) -> dict[str, list[Any]]:
  """Returns the reward, the guide and the environment, each with what the stages change in it."""
  changes = [change for stage in config.stages for change in sorted(stage.changes.items())]
  return {
    name: [getattr(config, name), *(x for key, x in changes if key.partition(".")[0] == name)]
    for name in _USER_CODE
  }


def _starting_weights(config: Config, *, is_new: bool) -> dict[str, str]:
  """A workdir stands alone, so a run that resumes looks only at a source that is still at hand."""
  path, checkpoint = config.model.path, config.model.checkpoint
  if path is None or not (is_new or as_path(path).is_dir()):
    return {}
  try:
    return {"weights": weights_digest(path, checkpoint)}
  except UserError:
    if is_new:
      raise
    return {}
