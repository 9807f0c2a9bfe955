"""What the commands share: their flags, and the printing of their results."""

import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import rl4reason
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of, set_keys
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError

API_KEY_HELP = (
  "The environment variable that holds the server's API key. Without this flag no key is sent, "
  "except OPENAI_API_KEY to OpenAI itself."
)
CONFIG_HELP = "The name of a shipped config (see `rl4reason configs`), or a .py file."
MODEL_HELP = "A model's name on the Hugging Face Hub, a Hugging Face folder, or a training workdir."
CHECKPOINT_HELP = "The checkpoint to load from a workdir: latest, best, a step, or a stage's name."
PAIR_UNLIKE = Flag(
  "Compares runs even if they were prompted, sampled or graded in different ways.", bool, False
)
# These are the helps of fields that several configs have, for `flags_of`.
LOADING = {
  "dtype": "The precision that the model computes in. auto is the fastest that is safe.",
  "image-tokens": "Limits an image's resolution so that it takes at most this many tokens.",
}
SAMPLING = {
  "template=prompt.template": "How a question becomes a prompt: chat, math, raw, or your own text "
  "with {question} in it (default: the template that the model was trained with, or else chat).",
  "system=prompt.system": "The system message of a chat.",
  "max-tokens=sampling.max_new_tokens": "The maximum number of tokens in a response.",
  "temp=sampling.temperature": "The sampling temperature. 0 decodes greedily.",
  "top-k=sampling.top_k": "Samples from only this many of the likeliest tokens, or all with 0.",
  "top-p=sampling.top_p": "Samples from the likeliest tokens whose probabilities sum to this.",
  "stop=sampling.stop": "Ends a response after this text.",
  "seed": "The random seed for sampling.",
  "checkpoint": CHECKPOINT_HELP,
  "quantise": "Stores the layers' matrices in 8 or 4 bits, so that a larger model fits.",
}
_ROLES = ("question", "answer", "solution", "options", "images", "level", "subject")
_DATA = {
  "split": "The split to read from a folder or a TFDS data set, such as test.",
  "where": "Keeps only the rows that meet a condition, such as level=3-5.",
  "shuffle": "Shuffles the rows with this seed.",
  "limit": "Reads only this many rows. `eval` takes this many from each benchmark.",
  "rewrite": "Rewrites the examples. All but answer_only are for GSM8K.",
  **{f"{role}-field": f"The field that holds the {role}." for role in _ROLES},
  "answer-style": "How multiple-choice answers name their options (default: as the file shows).",
  "decimal": "The decimal mark of the numbers in a CSV file.",
}
_GRADING = {
  "answer-format": "Where a response gives its answer: boxed, last-number, or after a marker such "
  "as #### or <answer> (default: the format that the run used, or else boxed).",
  "tolerance": "The relative error allowed in a numeric answer.",
}
_EVALUATION = {
  **SAMPLING,
  **LOADING,
  "instruction=prompt.instruction": "Text to add after every question (default: a request for the "
  "answer format).",
  "prefill=prompt.prefill": "Text that starts every response (default: as the model was trained).",
  "max-rows=sampling.max_rows": "The maximum number of responses that one device decodes at once.",
  "server-url=server.url": "Samples from this OpenAI-compatible server instead of loading a model.",
  "api-key-env=server.api_key_env": API_KEY_HELP,
  "concurrency=server.concurrency": "How many requests are sent to the server at once.",
  "timeout=server.timeout": "Seconds to wait for a reply (default: 600, and 0.2 a token).",
  "retries=server.retries": "How many times a failed request is retried.",
  "allow-edits": "Give `server` to resume with a server whose URL or model has changed.",
}
_IN_MEMORY = 2**24

_log = logging.getLogger(__name__)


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


def data_flags() -> Flags:
  """Returns the flags that choose a data set's rows and fields, for `dataset_from`."""
  return flags_of(rl4reason.Dataset(""), _DATA)


def dataset_from(args: Any, path: str) -> "rl4reason.Dataset":
  """Returns the data set at `path`, to be read as the data flags in `args` say."""
  return rl4reason.Dataset(
    path, **{x.key: getattr(args, x.key) for x in data_flags().values() if x.key}
  )


def grading_flags() -> Flags:
  """Returns the flags that say how answers are found and compared, for `reward_from`."""
  return flags_of(rl4reason.CorrectAnswer(), _GRADING)


def reward_from(args: Any) -> "rl4reason.CorrectAnswer":
  """Returns the verifier that the grading flags in `args` describe."""
  return set_keys(grading_flags(), args, rl4reason.CorrectAnswer())


def run_flags() -> Flags:
  """Returns the flags for the model, the benchmarks, the sampling and the workdir."""
  return {
    "model-path": Flag(f"{MODEL_HELP} With --server-url, it is the name on the server."),
    "eval-dataset": Flag("A benchmark: a file, a folder or a built-in set.", Sequence[str]),
    "workdir": Flag("The folder for responses and results (default: runs/COMMAND-DIGEST)."),
    "use-gpus": Flag("Which GPUs to use, such as 0,1 (default: all)."),
    **flags_of(rl4reason.EvalConfig("", ()), _EVALUATION),
    **data_flags(),
  }


def eval_config_from(args: Any) -> "rl4reason.EvalConfig":
  """Returns the config that the flags in `args` describe, after selecting the GPUs to use."""
  if args.use_gpus is not None and not args.server_url:
    _use_gpus(args.use_gpus)
  datasets = [dataset_from(args, path) for path in paths_in(args.eval_dataset)]
  config = rl4reason.EvalConfig(args.model_path, datasets, k=args.k or 1)
  return set_keys(flags_of(config, _EVALUATION), args, config)


def paths_in(given: list[str]) -> list[str]:
  """Returns the paths in a repeated flag. A value is split at commas unless it is itself a path."""
  return [x for text in given for x in ([text] if os.path.exists(text) else text.split(",")) if x]


def _use_gpus(text: str) -> None:
  numbers = re.split(r"[\s,]+", text.strip("[] "))
  if not all(number.isdecimal() for number in numbers):
    raise UserError(f"--use-gpus takes the GPUs' numbers, such as 0,1, not '{text}'.")
  os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(numbers)
  import jax  # Imported only now, because it reads CUDA_VISIBLE_DEVICES once.

  if jax.default_backend() != "gpu":
    _log.warning("--use-gpus: JAX finds no GPU, and runs on the %s.", jax.default_backend().upper())


def print_rows(rows: Iterable[dict[str, Any]]) -> None:
  """Prints `rows` as JSON lines once all are computed, so an error prints no partial result."""
  with tempfile.SpooledTemporaryFile(_IN_MEMORY, "w+", encoding="ascii") as spool:
    for row in rows:
      spool.write(json.dumps(row) + "\n")
    spool.seek(0)
    shutil.copyfileobj(spool, sys.stdout)
