"""Searches for the best ML script for a task, and prints one JSON object.

  rl4reason ml-master --task=wine.csv --target=target --workdir=runs/wine
  rl4reason ml-master --task=DIR --workdir=DIR --server-url=URL --model-path=NAME

Running the same command again resumes it.
The workdir gets submission.csv, solution.py and tree.html.
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import API_KEY_HELP, Keys, define_keys, set_keys

_KEYS: Keys = {
  "target": ("target", "The column to predict, if the task is a single table."),
  "metric": (
    "metric",
    "The metric to optimise: accuracy, f1, auc, log_loss, rmse, rmsle or mae (default: the one "
    "that the task names).",
  ),
  "lower-is-better": (
    "lower_is_better",
    "Whether to minimise the score, for a metric that --metric does not offer.",
  ),
  "registry": (
    "registry",
    "A checkout of MLE-bench, which has the task's grader and leaderboard (default: an installed "
    "mlebench package).",
  ),
  "validation-rows": (
    "validation_rows",
    "Scripts run on more folds, up to 5, until this many rows are scored (default: 1000).",
  ),
  "ensemble": (
    "ensemble",
    "Whether to hand in an average of several scripts, if that validates better (default: true).",
  ),
  "nodes": ("budget.nodes", "The maximum number of scripts to try (default: 50)."),
  "seconds": ("budget.seconds", "The search's time limit in seconds (default: 12 hours)."),
  "tokens": ("budget.tokens", "The maximum number of tokens that the model may generate in all."),
  "workers": ("workers", "How many scripts are written and run in parallel (default: 3)."),
  "seed": ("seed", "The random seed for proposing scripts (default: 0)."),
  "script-seconds": ("limits.seconds", "One script's time limit in seconds (default: 600)."),
  "script-memory": ("limits.memory_bytes", "One script's memory limit in bytes (default: 4 GiB)."),
  "script-threads": (
    "limits.threads",
    "How many threads a script's numerical libraries use (default: 1).",
  ),
  "model-path": (
    "model",
    "The model that writes the scripts, either local or on the server. Without one, scripts are"
    " drawn from a fixed grammar of scikit-learn pipelines.",
  ),
  "server-url": ("server.url", "The URL of an OpenAI-compatible server that runs the model."),
  "api-key-env": ("server.api_key_env", API_KEY_HELP),
  "retries": ("server.retries", "How many times a failed request is retried (default: 6)."),
  "max-tokens": (
    "sampling.max_new_tokens",
    "The maximum number of tokens in one reply (default: 8192).",
  ),
  "temp": ("sampling.temperature", "The sampling temperature (default: 0.5)."),
  "template": (
    "prompt.template",
    "The prompt's template: chat (the default), or your own text with {question} in it.",
  ),
  "memory": (
    "memory",
    "Where the model is shown the previous script and its output: in the prompt (prompt, the "
    "default), or at the start of its own reasoning (thought).",
  ),
}


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "task",
    None,
    "The task: a folder in MLE-bench's layout, a table with --target, or grpo_tiny.",
    values,
    required=True,
  )
  flags.DEFINE_string(
    "workdir", None, "The folder that stores the search and its results.", values, required=True
  )
  define_keys(_KEYS, values, booleans=["lower-is-better", "ensemble"])


def run(args: Any) -> None:
  config = rl4reason.MlMasterConfig(args.task)
  set_keys(_KEYS, args, config)
  print(json.dumps(rl4reason.run_ml_master(config, args.workdir)))
