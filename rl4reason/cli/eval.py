"""Measures pass@k: samples, stores and grades responses, and prints one JSON object.

  rl4reason eval --model-path=MODEL --eval-dataset=math500/test.jsonl --k=16 --template=math
  rl4reason eval --responses=runs/after --against=runs/before --plot=pass_at_k.png

Run again, it resumes.
"""

import json
import logging
import os
import re
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.runtime.errors import UserError

_WITH_RESPONSES = ("responses", "against", "k", "plot", "answer-format", "tolerance")
_log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
  def repeated(name: str, text: str) -> None:
    flags.DEFINE_multi_string(name, [], f"{text} May be repeated.", values)

  flags.DEFINE_string("model-path", None, "A hub name, folder, workdir or served model.", values)
  repeated("eval-dataset", "A benchmark: a file, a folder or a built-in set.")
  repeated("ood-dataset", "An out-of-domain benchmark, averaged apart.")
  repeated("responses", "Grade this stored file or workdir instead of sampling.")
  repeated("against", "Another run's responses, for problems gained and lost.")
  flags.DEFINE_integer("k", None, "Samples a problem (default: 1, or all stored).", 1, None, values)
  flags.DEFINE_string("workdir", None, "Where to store (default: runs/eval-DIGEST).", values)
  flags.DEFINE_string("plot", None, "Draw all the runs' pass@k curves in this file.", values)
  shared.define_grading_flags(values)
  shared.define_sampling_flags(values, tokens=1024, temperature=0.6, top_p=0.95)
  flags.DEFINE_string("instruction", "", "Text that follows every question.", values)
  flags.DEFINE_integer("max-rows", 128, "The most rows decoded at once a device.", 1, None, values)
  flags.DEFINE_string("use-gpus", None, "Which GPUs to use, such as 0,1 (default: all).", values)
  flags.DEFINE_string("train-dataset", None, "Warn of questions that occur in this set.", values)
  shared.define_data_flags(values)
  flags.DEFINE_string("server-url", None, "Sample from this OpenAI-compatible server.", values)
  flags.DEFINE_string("api-key-env", "OPENAI_API_KEY", "The variable with its key.", values)
  flags.DEFINE_integer("concurrency", 16, "Requests at a time.", 1, 1024, values)
  flags.DEFINE_float("timeout", 600, "Seconds to wait for a reply.", 0, 10**6, values)
  flags.DEFINE_integer("retries", 6, "Of a failed request.", 0, None, values)


def run(args: Any) -> None:
  reward = shared.reward_from(args)
  if args.responses:
    if given := [name for name in args.given if name not in _WITH_RESPONSES]:
      raise UserError(f"--responses grades stored text, so --{given[0]} has no meaning with it.")
    results = rl4reason.evaluate_stored(
      _paths(args.responses), reward, k=args.k, against=_paths(args.against), plot=args.plot
    )
  elif args.model_path and args.eval_dataset:
    if args.use_gpus is not None and not args.server_url:
      _use_gpus(args.use_gpus)
    config = _config(args, reward)
    results = rl4reason.evaluate(config, args.workdir, against=_paths(args.against), plot=args.plot)
  else:
    raise UserError("Give --model-path and --eval-dataset, or --responses.")
  print(json.dumps(results))


def _config(args: Any, reward: "rl4reason.CorrectAnswer") -> "rl4reason.EvalConfig":
  config = rl4reason.EvalConfig(
    args.model_path,
    [shared.dataset_from(args, path) for path in _paths(args.eval_dataset)],
    out_of_domain=[shared.dataset_from(args, path) for path in _paths(args.ood_dataset)],
    k=args.k or 1,
    seed=args.seed,
    checkpoint=args.checkpoint,
    dtype=args.dtype,
    image_tokens=args.image_tokens,
    train_data=args.train_dataset,
    reward=reward,
  )
  prompt, sampling, server = config.prompt, config.sampling, config.server
  prompt.template, prompt.system, prompt.instruction = args.template, args.system, args.instruction
  sampling.max_new_tokens, sampling.temperature = args.max_tokens, args.temp
  sampling.top_k, sampling.top_p = args.top_k, args.top_p
  sampling.stop, sampling.max_rows = args.stop, args.max_rows
  server.url, server.api_key_env = args.server_url, args.api_key_env
  server.concurrency, server.timeout, server.retries = args.concurrency, args.timeout, args.retries
  return config


def _paths(given: list[str]) -> list[str]:
  """A value that is no path itself may list several, with commas."""
  return [x for text in given for x in ([text] if os.path.exists(text) else text.split(",")) if x]


def _use_gpus(text: str) -> None:
  numbers = re.split(r"[\s,]+", text.strip("[] "))
  if not all(number.isdecimal() for number in numbers):
    raise UserError(f"--use-gpus takes the GPUs' numbers, such as 0,1, not '{text}'.")
  os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(numbers)
  import jax  # Only now, since it reads that variable once.

  if jax.default_backend() != "gpu":
    _log.warning("--use-gpus: JAX finds no GPU, and runs on the %s.", jax.default_backend().upper())
