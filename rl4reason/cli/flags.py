"""Flags that several commands share."""

from typing import Any

from absl import flags

import rl4reason
from rl4reason.runtime import settings

API_KEY_HELP = "The variable that holds the server's key. Without it, only OpenAI gets a key."
_ROLES = ("question", "answer", "solution", "options", "images", "level", "subject")

# Each flag's key in a config, which has its default, and its help.
Keys = dict[str, tuple[str, str]]


def given(**values: Any) -> dict[str, Any]:
  """Returns the values that are not None, so that flags that were left out keep the defaults."""
  return {name: value for name, value in values.items() if value is not None}


def define_checkpoint(values: flags.FlagValues) -> None:
  text = "Which of a workdir's checkpoints: latest, best, a step, or a stage's name."
  flags.DEFINE_string("checkpoint", "latest", text, values)


def define_keys(keys: Keys, values: flags.FlagValues) -> None:
  for name, (_, text) in keys.items():
    flags.DEFINE_string(name, None, text, values)


def set_keys(keys: Keys, args: Any, config: Any) -> None:
  names = [name for name in args.given if name in keys]
  settings.override(config, {keys[x][0]: getattr(args, x.replace("-", "_")) for x in names})


def define_data_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("split", None, "Which part of a folder or TFDS data set to read.", values)
  flags.DEFINE_multi_string("where", [], "Keep rows such as level=3-5. May be repeated.", values)
  flags.DEFINE_integer("shuffle", None, "Shuffle with this seed.", 0, 2**32 - 1, values)
  flags.DEFINE_integer(
    "limit", None, "Take the first so many (eval: of each benchmark).", 1, None, values
  )
  flags.DEFINE_string(
    "rewrite", None, "answer_only, or for GSM8K base7, joined or programs.", values
  )
  for role in _ROLES:
    flags.DEFINE_string(f"{role}-field", None, f"The field that holds the {role}.", values)
  flags.DEFINE_enum("decimal", None, [".", ","], "The decimal mark of a CSV file.", values)


def dataset_from(args: Any, path: str) -> "rl4reason.Dataset":
  names = [
    "split",
    "where",
    "shuffle",
    "limit",
    "rewrite",
    "decimal",
    *(f"{r}_field" for r in _ROLES),
  ]
  return rl4reason.Dataset(path, **{name: getattr(args, name) for name in names})


def define_answer_format(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "answer-format",
    None,
    "boxed, last-number, or a marker such as #### or <answer> (default: the run's, or boxed).",
    values,
  )


def define_grading_flags(values: flags.FlagValues) -> None:
  define_answer_format(values)
  flags.DEFINE_float("tolerance", None, "The share by which a number may be off.", 0, None, values)


def reward_from(args: Any) -> "rl4reason.CorrectAnswer":
  reward = rl4reason.CorrectAnswer(
    **given(answer_format=args.answer_format, tolerance=args.tolerance)
  )
  settings.check(reward)
  return reward


def define_sampling_flags(
  values: flags.FlagValues, *, tokens: int | None, temperature: float, top_p: float
) -> None:
  flags.DEFINE_string(
    "template",
    None,
    "chat, math, raw, or text with {question} (default: the run's, or chat).",
    values,
  )
  flags.DEFINE_string("system", None, "The system message of a chat.", values)
  flags.DEFINE_integer("max-tokens", tokens, "The most tokens to generate.", 1, None, values)
  flags.DEFINE_float("temp", temperature, "The temperature; 0 is greedy.", 0, None, values)
  flags.DEFINE_integer("top-k", 0, "Draw from this many tokens; 0 keeps all.", 0, None, values)
  flags.DEFINE_float("top-p", top_p, "Draw from the tokens that hold this share.", 0, 1, values)
  flags.DEFINE_multi_string("stop", [], "End after this text. May be repeated.", values)
  flags.DEFINE_integer("seed", 0, "Seeds the draws.", 0, 2**32 - 1, values)
  flags.DEFINE_enum(
    "dtype", "auto", ["auto", "float32", "bfloat16"], "The precision of computation.", values
  )
  define_checkpoint(values)
  flags.DEFINE_integer("image-tokens", None, "The most tokens for an image.", 1, None, values)
