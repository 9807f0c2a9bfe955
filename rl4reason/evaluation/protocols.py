"""How a score was measured. Scores of unlike protocols differ even for the same weights."""

import json
from collections.abc import Mapping
from typing import Any

from rl4reason.runtime.files import PathLike, absolute, as_path
from rl4reason.runtime.settings import flatten
from rl4reason.workdirs.kinds import EvalWorkdir, TrainWorkdir
from rl4reason.workdirs.trained_with import PROMPT_KEYS, REWARD_KEYS, held_out_reward

Protocol = dict[str, Any]  # Values by the dotted keys of an `EvalConfig`.

PAIR_UNLIKE = "--pair-unlike"
LIMIT_KEYS = ("sampling.max_new_tokens", "sampling.stop")
DRAW_KEYS = ("sampling.temperature", "sampling.top_p", "sampling.top_k")
_TURN_KEYS = ("sampling.max_turn_tokens", "sampling.max_observation_tokens")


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
  keys += _TURN_KEYS if config.get("environment") or values.get("prompt.tools") else ()
  found = {key: values[key] for key in keys if key in values}
  model = config.get("model")
  found["image_tokens"] = (model if isinstance(model, dict) else config).get("image_tokens")
  found["environment"] = config.get("environment")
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
