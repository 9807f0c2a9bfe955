"""Starts a new workdir from a checkpoint of another run, with changed settings.

A fork copies the checkpoint and the logs up to it, and then resumes as any stopped run would.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rl4reason.data.reader import READER_VERSION
from rl4reason.runtime import files, hosts, settings
from rl4reason.runtime.errors import UserError
from rl4reason.training.config import Config
from rl4reason.training.defaults import FILLED_IN_KEYS
from rl4reason.training.host_state import HostState
from rl4reason.workdirs.checkpoints import Checkpoints, Which
from rl4reason.workdirs.jsonl import read_rows, write_rows
from rl4reason.workdirs.kinds import TrainWorkdir, files_by_step
from rl4reason.workdirs.workdir import Workdir, config_changes, dotted_keys, show_change

_START_ANEW = (
  "To start a new run from these weights, leave out --fork, and set model.path to the parent and "
  "model.checkpoint to the step."
)
_MAY_CHANGE_IN_MODEL = ("model.remat", "model.dtype")
# If the held-out problems changed, so would the training set, which leaves them out.
_HELD_OUT = ("data.eval", "evaluation.problems")
# Besides the reward, these decide what a held-out evaluation measures.
_HOW_EVALUATED = ("prompt", "environment", "agent", "sampling.max_new_tokens", "sampling.stop")
# Groups that were begun under other values of these cannot go on.
_HOW_BEGUN = (
  *("prompt", "guide", "samples_per_prompt", "max_staleness", "sampling.max_new_tokens"),
  *("sampling.max_turn_tokens", "sampling.stop", "sampling.ignore_stop_tokens"),
)
# A change to one of these may explain why the examples have another digest.
_READS_EXAMPLES = re.compile(r"data\.(train|transform)|reward|environment|agent|method$|^stages$")

_log = logging.getLogger(__name__)


class CannotFork(UserError):
  """The parent has no such checkpoint, or the new config cannot continue from it."""


@dataclasses.dataclass(frozen=True)
class ForkPoint:
  """A run, and one of its checkpoints."""

  workdir: files.PathLike
  checkpoint: Which = "latest"
  # True if the fork only saves work: the new config would have trained the same steps itself.
  is_shared: bool = False

  @classmethod
  def parse(cls, text: files.PathLike) -> "ForkPoint":
    """Reads RUN:STEP, RUN:STAGE, RUN:best, or RUN for its latest checkpoint."""
    whole = os.fspath(text)
    run, _, checkpoint = whole.rpartition(":")
    if not run or "/" in checkpoint or TrainWorkdir(whole).exists():
      return cls(whole)
    return cls(run, checkpoint)

  def find(self, kind: str) -> tuple[dict[str, Any], Checkpoints, int]:
    """Returns the parent's config.json, its checkpoints, and the step that this point selects."""
    parent = TrainWorkdir(self.workdir)
    checkpoints = Checkpoints(parent.checkpoints)
    try:
      config = parent.read_config(kind)
      return config, checkpoints, hosts.on_primary(lambda: checkpoints.find(self.checkpoint))
    except UserError as error:
      raise CannotFork(f"Cannot fork: {error}") from None

  def origin(self, config: Mapping[str, Any], step: int, changes: Any) -> dict[str, Any]:
    """Logs a new fork, and returns its config.json's entry `fork`. `config` is the parent's."""
    parent = os.fspath(TrainWorkdir(self.workdir).path)
    lines = [f"  {key}: {show_change(*change)}" for key, change in changes.items()]
    _log.info("\n".join([f"Forking {parent} at step {step}.", *lines]))
    origin = {"parent": parent, "checkpoint": str(self.checkpoint), "step": step}
    origin |= {"changes": changes, "is_shared": self.is_shared}
    origin["first_seed"] = config.get("fork", {}).get("first_seed", config["seed"])
    return origin | ({"parent_fork": config["fork"]} if "fork" in config else {})

  def check_is_origin(self, stored: Mapping[str, Any], workdir: Workdir) -> None:
    """Refuses a workdir whose run, with the config `stored`, was not forked from this point."""
    origin = stored.get("fork", {})
    is_same_step = str(self.checkpoint) in (origin.get("checkpoint"), str(origin.get("step")))
    if not (is_same_step and self._is_parent(origin, workdir)):
      raise UserError(
        f"{workdir.path} already holds a run that was not forked from {self.workdir}:"
        f"{self.checkpoint}. Give the fork a new workdir."
      )

  def _is_parent(self, origin: Mapping[str, Any], workdir: Workdir) -> bool:
    """Knows the parent by its path or, if that has moved, by the metrics that the fork copied."""
    parent, steps = TrainWorkdir(self.workdir), origin["step"]
    if origin["parent"] == os.fspath(parent.path):
      return True
    if steps and parent.exists() and (copied := read_rows(workdir.metrics)[:steps]):
      return copied == read_rows(parent.metrics)[:steps]
    return parent.path.name == files.as_path(origin["parent"]).name


class Fork:
  """A fork that has been asked for, and whose files are not yet in its workdir.

  Attributes:
    parent: the run that it continues.
    config: the parent's config.json.
    host: the state at the chosen checkpoint. `adapt` makes it the fork's own.
    is_reread: whether the parent's files give other examples in this release than in its own.
  """

  def __init__(self, point: ForkPoint) -> None:
    self._point, self.parent = point, TrainWorkdir(point.workdir)
    self.config, self._checkpoints, step = point.find("train")
    source = self.parent.checkpoints / str(step)
    self.host = HostState.from_json(self._checkpoints.load_host(step), source)
    self.is_reread = False

  def changes(self, described: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns the old and new value of each key in which `described` differs from the parent."""
    return config_changes(self.config, described)

  def adapt(
    self, described: dict[str, Any], stages: Mapping[str, Config], inputs: Mapping[str, str]
  ) -> dict[str, Any]:
    """Checks that the new config can continue the parent, and fits `host` to it.

    Args:
      described: the new config, as config.json is to hold it.
      stages: the config of each of its stages.
      inputs: the digests of its data and its code.

    Returns:
      The entries `fork` and `inputs` of the new config.json.
    """
    changes, host, old_inputs = self.changes(described), self.host, self.config.get("inputs", {})
    for name in sorted(old_inputs.keys() & inputs.keys() - {"weights"}):
      if old_inputs[name] != inputs[name]:
        changes[f"inputs.{name}"] = [old_inputs[name], inputs[name]]
    if self.config.get("reader_version") != READER_VERSION and not self._point.is_shared:
      self.is_reread |= "inputs.data" in changes and not any(map(_READS_EXAMPLES.search, changes))
    self._check_whole_run(changes, stages)
    old, new = (_stage_values(x, host.stage) for x in (self.config, described))
    # A key that only a later release has is not among the changes.
    named = {key.removeprefix(f"stages.{host.stage}.") for key in changes}
    in_stage = {key for key in named if old.get(key) != new.get(key)}
    self._check_present_stage(in_stage, stages[host.stage])
    is_other_model = len({x.get("weights") for x in (inputs, old_inputs)} - {None}) > 1
    if is_other_model and _any_within(in_stage, ["objective.kl"]):
      raise CannotFork("The starting model, which is the KL reference, has changed. Restore it.")

    if not self._point.is_shared:
      self._drop_stale_state(changes, in_stage, has_own_grader="evaluation.reward" in inputs)
    host.stage_ends.pop(host.stage, None)
    host.kept_steps = [host.step]

    origin = self._point.origin(self.config, host.step, changes)
    weights = {name: x for name, x in old_inputs.items() if name == "weights"}
    edits = [edit for edit in self.config.get("edits", ()) if edit["at"] < host.step]
    return {"fork": origin, "inputs": {**inputs, **weights}} | ({"edits": edits} if edits else {})

  def check_examples(self, count: int) -> None:
    """Refuses settings that leave the present stage other usable examples than its parent had."""
    before = (self.host.collector or {}).get("examples", count)
    # An earlier release may have kept rows that this one cannot grade.
    is_explained = self.config.get("reader_version") != READER_VERSION and not self._point.is_shared
    if before != count and not is_explained:
      raise CannotFork(
        f"The fork would train on {count} examples where its parent had {before}, so it cannot "
        f"keep their order. Undo the change to the reward or to the length limits. {_START_ANEW}"
      )

  def copy_to(self, workdir: TrainWorkdir, checkpoints: Checkpoints) -> None:
    """Copies the logs and the checkpoints that the fork needs. Only one host calls this."""
    parent, host = self.parent, self.host
    files.remove(workdir.base_model)
    files.copy(parent.base_model, workdir.base_model)
    for name in ("metrics", "samples", "attempts"):
      rows = [row for row in read_rows(getattr(parent, name)) if row["step"] <= host.step]
      write_rows(getattr(workdir, name), rows)
    for name in ("rollouts", "held_out"):
      for step, path in files_by_step(getattr(parent, name)).items():
        if step <= host.step:
          files.make_folder(getattr(workdir, name))
          files.copy(path, getattr(workdir, name) / path.name)
    # The chosen checkpoint goes last, since the fork counts as made once that one is whole.
    for kept in {host.best_step, *host.stage_ends.values()} - {host.step}:
      if kept is not None and self._checkpoints.has(kept):
        checkpoints.copy_from(self._checkpoints, kept, self._checkpoints.load_host(kept))
    checkpoints.copy_from(self._checkpoints, host.step, dataclasses.asdict(host))

  def _drop_stale_state(
    self, changes: Iterable[str], in_stage: set[str], *, has_own_grader: bool
  ) -> None:
    """Forgets the data order, the guide's state or the last evaluation, if a change voids it."""
    host = self.host
    if host.collector and _any_within(in_stage, ["data.train", "data.transform"]):
      _log.info("The training data has changed, so its order and the guide's state start anew.")
      host.collector = None
    elif host.collector and in_stage & {"guide", "guide.class"}:
      host.collector.pop("guide", None)
    if host.collector and _any_within(in_stage, _HOW_BEGUN):
      host.collector.pop("unfinished", None)
    graders = ["evaluation.reward"] if has_own_grader else ["evaluation.reward", "reward"]
    keys = (key.removeprefix("inputs.") for key in changes)
    if self.is_reread or _any_within(keys, [*graders, *_HOW_EVALUATED]):
      host.graded_since = host.step
      host.evaluations = [row for row in host.evaluations if row["step"] < host.step]

  def _check_whole_run(self, changes: Mapping[str, Any], stages: Mapping[str, Config]) -> None:
    host, names = self.host, [stage["name"] for stage in self.config["stages"]] or [""]
    begun = names[: names.index(host.stage) + 1]
    if list(stages)[: len(begun)] != begun:
      wanted = f"begin with the stages {', '.join(begun)}" if host.stage else "have no stages"
      raise CannotFork(f"Like its parent, the fork must {wanted}. {_START_ANEW}")
    present = stages[host.stage]
    is_at_end = host.stage and host.has_ended(present.steps, present.until_loss)
    finished = [f"stages.{name}" for name in (begun if is_at_end else begun[:-1])]
    # A run fills in some keys of a stage by itself, and a stage may be cut short at the fork.
    harmless = [f"{stage}.{key}" for stage in finished for key in FILLED_IN_KEYS]
    harmless.append(f"stages.{host.stage}.steps")
    for key, change in changes.items():
      shown = f"{key} ({show_change(*change)})"
      if _any_within([key], ["model", *_HELD_OUT]) and key not in _MAY_CHANGE_IN_MODEL:
        raise CannotFork(f"A fork cannot change {shown}. Give it the parent's value. {_START_ANEW}")
      if self._point.is_shared:
        if key == "prompt.instruction":  # It follows the last stage's data.
          raise CannotFork(f"The runs are evaluated under different prompts: {shown}.")
      elif _any_within([key], finished) and key not in harmless:
        raise CannotFork(f"A fork at step {host.step} is too late to change {shown}.")
    is_explained = self.is_reread or any(map(_READS_EXAMPLES.search, changes))
    if "inputs.data" in changes and not is_explained:
      raise CannotFork(
        f"The examples have changed since the parent began. Restore them. {_START_ANEW}"
      )

  def _check_present_stage(self, changed: set[str], stage: Config) -> None:
    host, has_critic = self.host, "critic" in self._checkpoints.tree_names(self.host.step)
    if stage.steps < host.stage_step:
      raise CannotFork(
        f"The fork starts after {host.stage_step} steps, so it cannot end after {stage.steps}. "
        "Raise steps, or choose an earlier checkpoint."
      )
    for key in ("method", "optimizer.transform"):
      if _any_within(changed, [key]):
        raise CannotFork(f"A fork keeps the optimiser, so it cannot change {key}. {_START_ANEW}")
    if stage.objective.has_critic != has_critic:
      raise CannotFork(f"A fork cannot add or remove PPO's critic. {_START_ANEW}")


def _stage_values(described: dict[str, Any], name: str) -> dict[str, Any]:
  """Returns the values that hold in one stage of a stored config, by dotted key."""
  values = dotted_keys(described)
  own = {stage["name"]: stage["changes"] for stage in described["stages"]}.get(name, {})
  values = {key: x for key, x in values.items() if not _any_within([key], own)}
  return values | settings.flatten(own)


def _any_within(keys: Iterable[str], sections: Iterable[str]) -> bool:
  prefixes = tuple(f"{section}." for section in sections)
  return any(f"{key}.".startswith(prefixes) for key in keys)
