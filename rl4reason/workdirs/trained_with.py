"""The prompt, answer format and limits that a model was trained with, which evaluation reuses."""

from typing import Any

from rl4reason.runtime.files import PathLike, as_path, read_stored
from rl4reason.runtime.settings import flatten
from rl4reason.workdirs.workdir import Workdir

EXPORTED_FILE = "rl4reason.json"
PROMPT_KEYS: tuple[str, ...] = (
  "prompt.template",
  "prompt.system",
  "prompt.instruction",
  "prompt.prefill",
)
PROMPT_KEYS += ("prompt.tools", "prompt.template_kwargs")
REWARD_KEYS = ("reward.answer_format", "reward.tolerance", "reward.after")
SAMPLING_KEYS = ("sampling.max_new_tokens", "sampling.stop")


def held_out_reward(config: dict[str, Any]) -> Any:
  """Returns the description of the reward that grades a stored config's evaluations."""
  return config.get("evaluation", {}).get("reward") or config.get("reward")


def trained_with(model: PathLike) -> dict[str, Any]:
  """Returns the settings that `model` was trained with, by dotted key.

  Only a training workdir, or an export of one, has any. A run with a reward of the user's own has
  no `reward.*` keys.
  """
  folder = as_path(model)
  if (folder / EXPORTED_FILE).is_file():
    stored = read_stored(folder / EXPORTED_FILE)
  elif Workdir(folder).exists():
    config = Workdir(folder).read_config("train")
    rewards = held_out_reward(config), config["reward"]
    parts = [x for reward in rewards for x in (reward if isinstance(reward, list) else [reward])]
    grader = next((x for x in parts if isinstance(x, dict) and "answer_format" in x), parts[0])
    stored = flatten(config | {"reward": grader})
    stored["prompt.template_kwargs"] = config["prompt"].get("template_kwargs")
  else:
    return {}
  keys = [*PROMPT_KEYS, *SAMPLING_KEYS, REWARD_KEYS[0]]
  # Other rewards have a `tolerance` too, but theirs is not relative to the reference answer.
  keys += REWARD_KEYS[1:] if stored.get("reward.class", "CorrectAnswer") == "CorrectAnswer" else ()
  is_unused = {key: not stored.get(key) for key in PROMPT_KEYS[4:]}
  return {key: stored[key] for key in keys if key in stored and not is_unused.get(key)}
