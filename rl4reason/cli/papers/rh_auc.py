"""Measures how much perception accuracy longer reasoning costs, and prints one JSON object.

  rl4reason rh-auc --points=points.csv --plot=curve.png
  rl4reason rh-auc --model-path=HuggingFaceTB/SmolVLM-256M-Instruct --bench=RH-Bench

Running the same command again resumes it.
"""

import json
from pathlib import Path
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import API_KEY_HELP, MODEL_HELP, define_model_flags
from rl4reason.runtime.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "points",
    None,
    "Computes RH-AUC from this table's reasoning and perception columns, without a model.",
    values,
  )
  flags.DEFINE_string("plot", None, "Draws the curve in this .png, .svg or .pdf file.", values)
  flags.DEFINE_string("model-path", None, MODEL_HELP, values)
  flags.DEFINE_string(
    "bench", None, "The folder of RH-Bench, or of a benchmark in its layout.", values
  )
  controls = ["budget", "extension", "steering"]
  flags.DEFINE_enum(
    "control",
    "budget",
    controls,
    "How the length of reasoning is varied: by a token budget, by appending 'Wait' to extend "
    "it, or by steering the model's activations.",
    values,
  )
  flags.DEFINE_list(
    "settings",
    [],
    "The values of --control to measure, such as 0,32,128: token budgets, numbers of "
    "extensions, or steering strengths.",
    values,
  )
  flags.DEFINE_integer(
    "max-tokens",
    512,
    "The maximum number of reasoning tokens, unless --control is budget.",
    1,
    None,
    values,
  )
  flags.DEFINE_integer(
    "limit",
    None,
    "Uses only this many reasoning questions, and as many perception questions.",
    1,
    None,
    values,
  )
  flags.DEFINE_integer(
    "attention-questions",
    16,
    "How many questions to measure attention on, for the attention plot.",
    0,
    None,
    values,
  )
  define_model_flags(values)
  flags.DEFINE_string(
    "workdir", None, "The folder for responses and results (default: runs/rh-auc-DIGEST).", values
  )
  flags.DEFINE_string(
    "judge-url", None, "Grades answers with a model on this OpenAI-compatible server.", values
  )
  flags.DEFINE_string("judge-model", None, "The name of the judge model on that server.", values)
  flags.DEFINE_integer(
    "judge-max-tokens", 2048, "The limit on the judge's reply, with any thinking.", 1, None, values
  )
  flags.DEFINE_float("judge-temp", 0.0, "The judge's sampling temperature.", 0, None, values)
  flags.DEFINE_string("api-key-env", None, API_KEY_HELP, values)


def run(args: Any) -> None:
  if args.plot and Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
    raise UserError(f"--plot is a .png, .svg or .pdf file, not {args.plot}.")
  if args.points:
    if given := [name for name in args.given if name not in ("points", "plot")]:
      raise UserError(f"--points scores a table, so --{given[0]} has no meaning with it.")
    results = _of_points(Path(args.points).expanduser())
  elif args.model_path and args.bench:
    results = rl4reason.evaluate_rh_auc(_config(args), args.workdir)
  else:
    raise UserError("Give --points, or --model-path and --bench.")
  if args.plot:
    from rl4reason.rhauc.metric import plot_curve

    plot_curve(Path(args.plot).expanduser(), results)
  print(json.dumps(results))


def _of_points(path: Path) -> dict[str, Any]:
  from rl4reason.rhauc.metric import read_points

  columns = read_points(path)
  points = [{"reasoning": x, "perception": y} for x, y in zip(*columns, strict=True)]
  return rl4reason.rh_auc(*columns) | {"points": points}


def _config(args: Any) -> "rl4reason.RhAucConfig":
  from rl4reason.rhauc.judges import ServedJudge
  from rl4reason.sampling.connection import ServerConfig

  try:
    levels = list(map(float, args.settings))
  except ValueError:
    raise UserError("--settings takes numbers, such as 0,32,128.") from None
  config = rl4reason.RhAucConfig(args.model_path, args.bench, control=args.control, settings=levels)
  config.max_thinking_tokens, config.limit, config.dtype = args.max_tokens, args.limit, args.dtype
  config.attention_questions, config.image_tokens = args.attention_questions, args.image_tokens
  if bool(args.judge_url) != bool(args.judge_model):
    raise UserError("Give --judge-url and --judge-model together.")
  if args.judge_url:
    server = ServerConfig(args.judge_url, args.api_key_env)
    config.judge = ServedJudge(args.judge_model, server, args.judge_max_tokens, args.judge_temp)
  return config
