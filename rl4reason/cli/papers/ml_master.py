"""Searches for the best ML script for a task, and prints one JSON object.

  rl4reason ml-master --task=wine.csv --target=target --workdir=runs/wine
  rl4reason ml-master --task=DIR --workdir=DIR --server-url=URL --model-path=NAME

Running the same command again resumes it.
The workdir gets submission.csv, solution.py and tree.html.
"""

import json
from typing import Any

import rl4reason
from rl4reason.cli.flags import API_KEY_HELP
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of, set_keys

_KEYS = {
  "target": "The column to predict, if the task is a single table.",
  "metric": "The metric to optimise: accuracy, f1, auc, log_loss, rmse, rmsle or mae (default: the"
  " one that the task names).",
  "lower-is-better": "Whether to minimise the score, for a metric that --metric does not offer.",
  "registry": "A checkout of MLE-bench, which has the task's grader and leaderboard (default: an "
  "installed mlebench package).",
  "validation-rows": "Scripts run on more folds, up to 5, until this many rows are scored.",
  "ensemble": "Whether to hand in an average of several scripts, if that validates better.",
  "nodes=budget.nodes": "The maximum number of scripts to try.",
  "seconds=budget.seconds": "The search's time limit in seconds.",
  "tokens=budget.tokens": "The maximum number of tokens that the model may generate in all.",
  "workers": "How many scripts are written and run in parallel.",
  "seed": "The random seed for proposing scripts.",
  "script-seconds=limits.seconds": "One script's time limit in seconds.",
  "script-memory=limits.memory_bytes": "One script's memory limit in bytes.",
  "script-threads=limits.threads": "How many threads a script's numerical libraries use.",
  "model-path=model": "The model that writes the scripts, either local or on the server. Without "
  "one, scripts are drawn from a fixed grammar of scikit-learn pipelines.",
  "server-url=server.url": "The URL of an OpenAI-compatible server that runs the model.",
  "api-key-env=server.api_key_env": API_KEY_HELP,
  "retries=server.retries": "How many times a failed request is retried.",
  "max-tokens=sampling.max_new_tokens": "The maximum number of tokens in one reply.",
  "temp=sampling.temperature": "The sampling temperature.",
  "template=prompt.template": "The prompt's template: chat, or your own text with {question} in "
  "it.",
  "memory": "Where the model is shown the previous script and its output: in the prompt (prompt), "
  "or at the start of its own reasoning (thought).",
}


def flags() -> Flags:
  return {
    "task": Flag(
      "A folder in MLE-bench's layout, a table with --target, or grpo_tiny.", required=True
    ),
    "workdir": Flag("The folder that stores the search and its results.", required=True),
    **flags_of(rl4reason.MlMasterConfig(""), _KEYS),
  }


def run(args: Any) -> None:
  config = rl4reason.MlMasterConfig(args.task)
  set_keys(flags(), args, config)
  print(json.dumps(rl4reason.run_ml_master(config, args.workdir)))
