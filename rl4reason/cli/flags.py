"""What the commands share: their flags, and the printing of their results."""

import json
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable
from typing import Any

from absl import flags

import rl4reason
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError

API_KEY_HELP = (
  "The environment variable that holds the server's API key. Without this flag no key is sent, "
  "except OPENAI_API_KEY to OpenAI itself."
)
CONFIG_HELP = "The name of a shipped config (see `rl4reason configs`), or a .py file."
MODEL_HELP = "A model's name on the Hugging Face Hub, a Hugging Face folder, or a training workdir."
_ROLES = ("question", "answer", "solution", "options", "images", "level", "subject")

# Maps a flag's name to the config key that it sets, and to its help. The config has the default.
Keys = dict[str, tuple[str, str]]

_IN_MEMORY = 2**24


def given(**values: Any) -> dict[str, Any]:
  """Returns the values that are not None, so that flags that were left out keep the defaults."""
  return {name: value for name, value in values.items() if value is not None}


def config_from(args: Any) -> Any:
  """Returns the config that --config names, with each --config.KEY set, or None without one."""
  if not args.config:
    if args.overrides:
      raise UserError("Name the config to change with --config.")
    return None
  config = rl4reason.load_config(args.config)
  settings.override(config, args.overrides)
  return config


def define_checkpoint(values: flags.FlagValues) -> None:
  """Defines `--checkpoint`, which chooses among a workdir's checkpoints."""
  text = "The checkpoint to load from a workdir: latest, best, a step, or a stage's name."
  flags.DEFINE_string("checkpoint", "latest", text, values)


def define_pair_unlike(values: flags.FlagValues) -> None:
  """Defines `--pair-unlike`, which allows a comparison that is not like with like."""
  text = "Compares runs even if they were prompted, sampled or graded in different ways."
  flags.DEFINE_boolean("pair-unlike", False, text, values)


def define_keys(keys: Keys, values: flags.FlagValues, booleans: Collection[str] = ()) -> None:
  """Defines a flag for each of `keys`. Those named in `booleans` need no value."""
  for name, (_, text) in keys.items():
    if name in booleans:
      flags.DEFINE_boolean(name, None, text, values)
    else:
      flags.DEFINE_string(name, None, text, values)


def set_keys(keys: Keys, args: Any, config: Any) -> None:
  """Sets the keys of `config` whose flags were given on the command line."""
  names = [name for name in args.given if name in keys]
  settings.override(config, {keys[x][0]: getattr(args, x.replace("-", "_")) for x in names})


def define_data_flags(values: flags.FlagValues) -> None:
  """Defines the flags that choose a data set's rows and fields, for `dataset_from`."""
  flags.DEFINE_string(
    "split", None, "The split to read from a folder or a TFDS data set, such as test.", values
  )
  flags.DEFINE_multi_string(
    "where", [], "Keeps only the rows that meet a condition, such as level=3-5.", values
  )
  flags.DEFINE_integer("shuffle", None, "Shuffles the rows with this seed.", 0, 2**32 - 1, values)
  flags.DEFINE_integer(
    "limit",
    None,
    "Reads only this many rows. `eval` takes this many from each benchmark.",
    1,
    None,
    values,
  )
  flags.DEFINE_string(
    "rewrite",
    None,
    "Rewrites the examples: answer_only, or for GSM8K also base7, joined or programs.",
    values,
  )
  for role in _ROLES:
    flags.DEFINE_string(f"{role}-field", None, f"The field that holds the {role}.", values)
  text = "How multiple-choice answers name their options (default: as the whole file shows)."
  flags.DEFINE_enum("answer-style", None, ["label", "text", "from_0", "from_1"], text, values)
  flags.DEFINE_enum(
    "decimal", None, [".", ","], "The decimal mark of the numbers in a CSV file.", values
  )


def dataset_from(args: Any, path: str) -> "rl4reason.Dataset":
  """Returns the data set at `path`, to be read as the data flags in `args` say."""
  names = [
    "split",
    "where",
    "shuffle",
    "limit",
    "rewrite",
    "decimal",
    "answer_style",
    *(f"{r}_field" for r in _ROLES),
  ]
  return rl4reason.Dataset(path, **{name: getattr(args, name) for name in names})


def define_answer_format(values: flags.FlagValues) -> None:
  """Defines `--answer-format`, which says where a response gives its answer."""
  flags.DEFINE_string(
    "answer-format",
    None,
    "Where a response gives its answer: boxed, last-number, or after a marker such as #### or "
    "<answer> (default: the format that the run used, or else boxed).",
    values,
  )


def define_grading_flags(values: flags.FlagValues) -> None:
  """Defines the flags that say how answers are found and compared, for `reward_from`."""
  define_answer_format(values)
  flags.DEFINE_float(
    "tolerance", None, "The relative error allowed in a numeric answer.", 0, None, values
  )


def reward_from(args: Any) -> "rl4reason.CorrectAnswer":
  """Returns the verifier that the grading flags in `args` describe."""
  reward = rl4reason.CorrectAnswer(
    **given(answer_format=args.answer_format, tolerance=args.tolerance)
  )
  settings.check(reward)
  return reward


def define_sampling_flags(
  values: flags.FlagValues, *, tokens: int | None, temperature: float, top_p: float
) -> None:
  """Defines the flags for loading a model and sampling from it, with these defaults."""
  flags.DEFINE_string(
    "template",
    None,
    "How a question becomes a prompt: chat, math, raw, or your own text with {question} in it "
    "(default: the template that the model was trained with, or else chat).",
    values,
  )
  flags.DEFINE_string("system", None, "The system message of a chat.", values)
  flags.DEFINE_integer(
    "max-tokens", tokens, "The maximum number of tokens in a response.", 1, None, values
  )
  flags.DEFINE_float(
    "temp", temperature, "The sampling temperature. 0 decodes greedily.", 0, None, values
  )
  flags.DEFINE_integer(
    "top-k", 0, "Samples from only this many of the likeliest tokens. 0 keeps all.", 0, None, values
  )
  flags.DEFINE_float(
    "top-p",
    top_p,
    "Samples from the likeliest tokens whose probabilities sum to this.",
    0,
    1,
    values,
  )
  flags.DEFINE_multi_string("stop", [], "Ends a response after this text.", values)
  flags.DEFINE_integer("seed", 0, "The random seed for sampling.", 0, 2**32 - 1, values)
  define_checkpoint(values)
  define_model_flags(values)


def define_model_flags(values: flags.FlagValues) -> None:
  """Defines the flags for a local model's precision and the resolution of its images."""
  text = "The precision that the model computes in. auto is bfloat16 where that is faster."
  flags.DEFINE_enum("dtype", "auto", ["auto", "float32", "bfloat16"], text, values)
  text = "Limits an image's resolution so that it takes at most this many tokens."
  flags.DEFINE_integer("image-tokens", None, text, 1, None, values)


def print_rows(rows: Iterable[dict[str, Any]]) -> None:
  """Prints `rows` as JSON lines once all are computed, so an error prints no partial result."""
  with tempfile.SpooledTemporaryFile(_IN_MEMORY, "w+", encoding="ascii") as spool:
    for row in rows:
      spool.write(json.dumps(row) + "\n")
    spool.seek(0)
    shutil.copyfileobj(spool, sys.stdout)
