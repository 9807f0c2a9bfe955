"""Measures how much perception accuracy longer reasoning costs, and prints one JSON object.

  rl4reason rh-auc --points=points.csv --plot=curve.png
  rl4reason rh-auc --model-path=HuggingFaceTB/SmolVLM-256M-Instruct --bench=RH-Bench

Running the same command again resumes it.
"""

import json
from pathlib import Path
from typing import Any

import rl4reason
from rl4reason.cli.flags import API_KEY_HELP, LOADING, MODEL_HELP
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of, set_keys
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, NonNegative

_KEYS = {
  "control": "How the length of reasoning is varied: by a token budget, by appending 'Wait' to "
  "extend it, or by steering the model's activations.",
  "max-tokens=max_thinking_tokens": "The limit on reasoning tokens, unless --control is budget.",
  "limit": "Uses only this many reasoning questions, and as many perception questions.",
  "attention-questions": "How many questions to measure attention on, for the attention plot.",
  **LOADING,
}


def flags() -> Flags:
  return {
    "points": Flag("Computes RH-AUC from this table's reasoning and perception columns alone."),
    "plot": Flag("Draws the curve in this .png, .svg or .pdf file."),
    "model-path": Flag(MODEL_HELP),
    "bench": Flag("The folder of RH-Bench, or of a benchmark in its layout."),
    "settings": Flag(
      "The values of --control to measure, such as 0,32,128: token budgets, numbers of "
      "extensions, or steering strengths.",
      default="",
    ),
    **flags_of(rl4reason.RhAucConfig("", ""), _KEYS),
    "workdir": Flag("The folder for responses and results (default: runs/rh-auc-DIGEST)."),
    "judge-url": Flag("Grades answers with a model on this OpenAI-compatible server."),
    "judge-model": Flag("The name of the judge model on that server."),
    "judge-max-tokens": Flag("The limit on the judge's reply, with any thinking.", Count, 2048),
    "judge-temp": Flag("The judge's sampling temperature.", NonNegative, 0.0),
    "api-key-env": Flag(API_KEY_HELP),
  }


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
    levels = [float(x) for x in args.settings.split(",") if x]
  except ValueError:
    raise UserError("--settings takes numbers, such as 0,32,128.") from None
  config = rl4reason.RhAucConfig(args.model_path, args.bench, settings=levels)
  set_keys(flags_of(config, _KEYS), args, config)
  if bool(args.judge_url) != bool(args.judge_model):
    raise UserError("Give --judge-url and --judge-model together.")
  if args.judge_url:
    server = ServerConfig(args.judge_url, args.api_key_env)
    config.judge = ServedJudge(args.judge_model, server, args.judge_max_tokens, args.judge_temp)
  return config
