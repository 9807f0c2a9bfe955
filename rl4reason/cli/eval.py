"""Measures pass@k: samples, stores and grades responses, and prints one JSON object.

  rl4reason eval --model-path=MODEL --eval-dataset=math500/test.jsonl --k=16 --template=math
  rl4reason eval --responses=runs/after --against=runs/before --plot=pass_at_k.png

Running the same command again resumes it.
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.cli.sampling_run import config_from, define_run_flags, paths_in
from rl4reason.runtime.errors import UserError

_WITH_RESPONSES = ("responses", "against", "k", "plot", "answer-format", "tolerance", "answer-rule")


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_multi_string(
    "ood-dataset", [], "An out-of-domain benchmark. These get an average of their own.", values
  )
  flags.DEFINE_multi_string(
    "responses",
    [],
    "Grades the responses stored in this file or workdir, instead of sampling.",
    values,
  )
  flags.DEFINE_multi_string(
    "against",
    [],
    "A baseline run's stored responses. Reports the problems gained and lost against it.",
    values,
  )
  flags.DEFINE_integer(
    "k",
    None,
    "The number of responses for each problem (default: 1, or all that are stored).",
    1,
    None,
    values,
  )
  flags.DEFINE_string(
    "plot", None, "Draws the pass@k curves of all the runs in this image file.", values
  )
  flags.DEFINE_enum(
    "answer-rule",
    None,
    ["checked", "structure"],
    "Also reports the accuracy of the answer that this rule of `consistency` picks.",
    values,
  )
  flags.DEFINE_string(
    "train-dataset",
    None,
    "The training set. Warns of evaluation questions that also occur in it.",
    values,
  )
  shared.define_grading_flags(values)
  define_run_flags(values)


def run(args: Any) -> None:
  reward = shared.reward_from(args)
  if args.responses:
    if given := [name for name in args.given if name not in _WITH_RESPONSES]:
      raise UserError(f"--responses grades stored text, so --{given[0]} has no meaning with it.")
    results = rl4reason.evaluate_stored(
      paths_in(args.responses),
      reward,
      k=args.k,
      against=paths_in(args.against),
      plot=args.plot,
      answer_rule=args.answer_rule,
    )
  elif args.model_path and args.eval_dataset:
    config = config_from(args)
    config.out_of_domain = [shared.dataset_from(args, path) for path in paths_in(args.ood_dataset)]
    config.reward, config.answer_rule = reward, args.answer_rule
    config.train_data = args.train_dataset
    results = rl4reason.evaluate(
      config, args.workdir, against=paths_in(args.against), plot=args.plot
    )
  else:
    raise UserError("Give --model-path and --eval-dataset, or --responses.")
  print(json.dumps(results))
