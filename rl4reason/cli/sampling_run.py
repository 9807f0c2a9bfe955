"""Defines the flags of `eval` and `consistency`, which sample from a local model or a server."""

import logging
import os
import re
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.rollouts.config import PromptConfig
from rl4reason.runtime.errors import UserError

_log = logging.getLogger(__name__)


def define_run_flags(values: flags.FlagValues) -> None:
  """Defines the flags for the model, the benchmarks, the sampling and the workdir."""
  text = f"{shared.MODEL_HELP} With --server-url, it is the model's name on the server."
  flags.DEFINE_string("model-path", None, text, values)
  flags.DEFINE_multi_string(
    "eval-dataset", [], "A benchmark: a file, a folder, or the name of a built-in set.", values
  )
  flags.DEFINE_string(
    "workdir", None, "The folder for responses and results (default: runs/COMMAND-DIGEST).", values
  )
  shared.define_sampling_flags(values, tokens=None, temperature=0.6, top_p=0.95)
  flags.DEFINE_string(
    "instruction",
    None,
    "Text to add after every question (default: a request for the answer format).",
    values,
  )
  flags.DEFINE_string(
    "prefill",
    None,
    "Text that starts every response (default: what the model was trained with).",
    values,
  )
  flags.DEFINE_integer(
    "max-rows",
    128,
    "The maximum number of responses that one device decodes at once.",
    1,
    None,
    values,
  )
  flags.DEFINE_string("use-gpus", None, "Which GPUs to use, such as 0,1 (default: all).", values)
  shared.define_data_flags(values)
  flags.DEFINE_string(
    "server-url",
    None,
    "Samples from this OpenAI-compatible server instead of loading a model.",
    values,
  )
  flags.DEFINE_string("api-key-env", None, shared.API_KEY_HELP, values)
  flags.DEFINE_list(
    "allow-edits",
    [],
    "The inputs that may have changed since the workdir was started. Give `server` to resume "
    "with a server whose URL or model has changed.",
    values,
  )
  flags.DEFINE_integer(
    "concurrency", 16, "How many requests are sent to the server at once.", 1, 1024, values
  )
  flags.DEFINE_float(
    "timeout",
    None,
    "Seconds to wait for a reply before retrying (default: 600, and 0.2 a token).",
    0,
    10**6,
    values,
  )
  flags.DEFINE_integer("retries", 6, "How many times a failed request is retried.", 0, None, values)


def config_from(args: Any) -> "rl4reason.EvalConfig":
  """Returns the config that the flags in `args` describe, after selecting the GPUs to use."""
  if args.use_gpus is not None and not args.server_url:
    _use_gpus(args.use_gpus)
  config = rl4reason.EvalConfig(
    args.model_path,
    [shared.dataset_from(args, path) for path in paths_in(args.eval_dataset)],
    k=args.k or 1,
    seed=args.seed,
    checkpoint=args.checkpoint,
    dtype=args.dtype,
    image_tokens=args.image_tokens,
    allow_edits=args.allow_edits,
  )
  names = ("template", "system", "instruction", "prefill")
  config.prompt = PromptConfig(**shared.given(**{name: getattr(args, name) for name in names}))
  sampling, server = config.sampling, config.server
  sampling.max_new_tokens = args.max_tokens or sampling.max_new_tokens
  for flag, key in (("temp", "temperature"), ("top-k", "top_k"), ("top-p", "top_p")):
    if flag in args.given:
      setattr(sampling, key, getattr(args, flag.replace("-", "_")))
  sampling.stop, sampling.max_rows = args.stop, args.max_rows
  server.url, server.api_key_env = args.server_url, args.api_key_env
  server.concurrency, server.retries = args.concurrency, args.retries
  server.timeout = server.timeout if args.timeout is None else args.timeout
  return config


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
