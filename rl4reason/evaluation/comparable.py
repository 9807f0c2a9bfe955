"""Decides which runs are seeds of one method, and which scores were measured alike."""

import collections
import fnmatch
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rl4reason.rollouts.config import SPEED_KEYS
from rl4reason.runtime.files import PathLike, absolute, as_path, read_stored
from rl4reason.runtime.settings import digest, flatten
from rl4reason.workdirs.jsonl import read_lines
from rl4reason.workdirs.kinds import EvalWorkdir, TrainWorkdir
from rl4reason.workdirs.trained_with import PROMPT_KEYS, REWARD_KEYS, held_out_reward
from rl4reason.workdirs.workdir import Workdir, dotted_keys

# Runs of one method may differ in these.
_INCIDENTAL = (
  *("seed", "checkpoint_every", "keep_every", "mesh.*", "logging.*", "micro_batch_tokens"),
  *(
    "allow_edits",
    "model.remat",
    "evaluation.k_every",
    *(f"*sampling.{key}" for key in SPEED_KEYS),
    "fork.*",
    "data.check_reward",
    "reader_version",
  ),
)

Protocol = dict[str, Any]  # Values by the dotted keys of an `EvalConfig`.

PAIR_UNLIKE = "--pair-unlike"
LIMIT_KEYS = ("sampling.max_new_tokens", "sampling.stop")
DRAW_KEYS = ("sampling.temperature", "sampling.top_p", "sampling.top_k")
_TURN_KEYS = ("sampling.max_turn_tokens", "sampling.max_observation_tokens")


def defining_settings(stored: dict[str, Any]) -> dict[str, Any]:
  """Returns the dotted keys of a training run's config.json that make it the method that it is.

  Each seed may start from a run of its own. A fork also counts by when and what it changed.
  """
  kept = {key: x for key, x in dotted_keys(stored).items() if not _is_incidental(key)}
  kept = {key: x for key, x in kept.items() if x is not None}  # Not every release stores these.
  if (start := kept.get("model.path")) and start.endswith(own := f"/seed-{stored.get('seed')}"):
    kept["model.path"] = start.removesuffix(own)
    kept.pop("inputs.weights", None)
  return kept | _before_fork(stored.get("fork"))


def _before_fork(fork: dict[str, Any] | None) -> dict[str, Any]:
  """Returns the settings that held before a fork and any earlier ones, with the steps of those."""
  if not fork:
    return {}
  before = {
    f"until_step_{fork['step']}.{key}": old
    for key, (old, _) in fork["changes"].items()
    if not (fork["is_shared"] or _is_incidental(key) or key == "steps")
  }
  return _before_fork(fork.get("parent_fork")) | before


def short_stages(config: dict[str, Any], metrics: Iterable[dict[str, Any]]) -> dict[str, int]:
  """Returns the steps of each stage that ended before the length that `config` gives it.

  That happens when `steps` is raised after the stage has ended, since it caps every stage.
  """
  taken = collections.Counter(row.get("stage") for row in metrics)
  stages = [x for x in config.get("stages") or () if isinstance(x, dict) and x["name"] in taken]
  planned = {
    x["name"]: min(config["steps"], x.get("steps") or config["steps"])
    for x in stages[:-1]
    if not x["changes"].get("until_loss", config.get("until_loss"))
  }
  return {name: taken[name] for name, steps in planned.items() if taken[name] < steps}


def trained_by(model: PathLike) -> dict[str, Any] | None:
  """Describes the training run that `model` is, or returns None if it is no run.

  Returns:
    Its `path`, a digest of its `method` and its `seed`. `unfinished_at` is how many steps it has
    taken, or None if it has finished.
  """
  if not (as_path(model).is_dir() and (workdir := Workdir(model)).exists()):
    return None
  stored, steps = workdir.read_config("train"), sum(1 for _ in read_lines(workdir.metrics))
  is_finished = workdir.results.exists() and read_stored(workdir.results)["steps"] == steps
  return {
    "path": os.fspath(workdir.path),
    "method": digest(defining_settings(stored)),
    "seed": stored.get("seed", 0),
    "unfinished_at": None if is_finished else steps,
  }


def _is_incidental(key: str) -> bool:
  return any(fnmatch.fnmatchcase(key, pattern) for pattern in _INCIDENTAL)


def protocol_of(config: Mapping[str, Any], *, is_greedy: bool = False) -> Protocol:
  """Returns the protocol that a workdir's config.json describes.

  Args:
    config: that of an evaluation, or of a training run.
    is_greedy: for a run, chooses its held-out accuracy rather than its final pass@k.
  """
  sampling = config.get("sampling", {})
  if "kind" not in config and not is_greedy:
    sampling = config.get("evaluation", {}).get("sampling", sampling)
  values = flatten({"sampling": sampling})
  values |= {f"prompt.{name}": x for name, x in config.get("prompt", {}).items()}
  keys = [*PROMPT_KEYS, *LIMIT_KEYS, *([] if is_greedy else DRAW_KEYS)]
  keys += (
    _TURN_KEYS
    if config.get("environment") or config.get("agent") or values.get("prompt.tools")
    else ()
  )
  found = {key: values[key] for key in keys if key in values}
  model = config.get("model")
  found["image_tokens"] = (model if isinstance(model, dict) else config).get("image_tokens")
  found |= {name: config.get(name) for name in ("environment", "agent")}
  return found | _grading(config)


def protocol_at(source: PathLike) -> Protocol:
  """Returns the protocol of stored responses, or {} if they lie in no workdir."""
  config = config_beside(source)
  return protocol_of(config) if config else {}


def config_beside(source: PathLike) -> dict[str, Any]:
  """Returns the config.json of the workdir that `source` is, or whose responses it is, or {}."""
  path = as_path(source)
  for folder in [path] if path.is_dir() else [path.parent, path.parent.parent]:
    workdir = EvalWorkdir(folder)
    own = workdir.path, workdir.responses, TrainWorkdir(folder).generations / path.name
    if workdir.exists() and absolute(path) in own:
      return workdir.stored_config()
  return {}


def differences(ours: Protocol, theirs: Protocol) -> str | None:
  """Says how two protocols differ in what both have recorded, or returns None if they do not."""
  keys = [key for key in ours if key in theirs and _plain(ours[key]) != _plain(theirs[key])]
  shown = (f"{x} is {json.dumps(ours[x]):.80}, against {json.dumps(theirs[x]):.80}" for x in keys)
  return "; ".join(shown) or None


def _plain(value: Any) -> Any:
  return json.loads(json.dumps(value)) or None


def _grading(config: Mapping[str, Any]) -> Protocol:
  """Describes what decides whether a response is right. Shaping beside the verifier does not."""
  reward = held_out_reward(dict(config))
  parts = reward if isinstance(reward, list) else [reward]
  verifiers = (x for x in parts if isinstance(x, dict) and x.get("class") == "CorrectAnswer")
  if verifier := next(verifiers, None):
    values = flatten({"reward": verifier})
    return {"reward": "CorrectAnswer"} | {key: values[key] for key in REWARD_KEYS if key in values}
  inputs = config.get("inputs", {})
  # The digest of `reward` also covers the stages' own rewards, which grade no evaluation.
  changed = (key for x in config.get("stages", ()) for key in x["changes"])
  is_staged = any(key.partition(".")[0] == "reward" for key in changed)
  code = inputs.get("evaluation.reward", None if is_staged else inputs.get("reward"))
  return {"reward": reward} | ({"the reward's code": code} if code else {})
