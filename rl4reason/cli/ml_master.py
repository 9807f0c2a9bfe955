"""Searches for the best ML script for a task, and prints one JSON object.

  rl4reason ml-master --task=penguins.csv --target=species --workdir=runs/penguins
  rl4reason ml-master --task=DIR --workdir=DIR --server-url=URL --model-path=NAME

Run again, it resumes. The workdir gets submission.csv, solution.py and tree.html.
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import API_KEY_HELP, Keys, define_keys, set_keys

_KEYS: Keys = {
  "target": ("target", "The column to predict, if the task is one table."),
  "metric": ("metric", "accuracy, f1, auc, log_loss, rmse, rmsle or mae (default: the task's)."),
  "lower-is-better": ("lower_is_better", "true or false, for a metric that is not among those."),
  "nodes": ("budget.nodes", "The most attempts (default: 50)."),
  "seconds": ("budget.seconds", "The most time for the search (default: 12 hours)."),
  "tokens": ("budget.tokens", "The most tokens that the model may generate."),
  "workers": ("workers", "Nodes at a time (default: 3)."),
  "seed": ("seed", "Seeds the proposals (default: 0)."),
  "script-seconds": ("limits.seconds", "The most time for one script (default: 600)."),
  "script-memory": ("limits.memory_bytes", "The most bytes for one script (default: 4 GiB)."),
  "script-threads": ("limits.threads", "For a script's numerical libraries (default: 1)."),
  "model-path": ("model", "A served or local model (default: none, but a grammar)."),
  "server-url": ("server.url", "The model's OpenAI-compatible server."),
  "api-key-env": ("server.api_key_env", API_KEY_HELP),
  "retries": ("server.retries", "Of a failed request (default: 6)."),
  "max-tokens": ("sampling.max_new_tokens", "Of one reply (default: 8192)."),
  "temp": ("sampling.temperature", "The temperature (default: 0.5)."),
  "template": ("prompt.template", "chat, or text with {question} (default: chat)."),
  "memory": ("memory", "Where the parent's code goes: prompt (the default) or thought."),
}


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("task", None, "A folder, a table, or grpo_tiny.", values, required=True)
  flags.DEFINE_string("workdir", None, "Where the search is kept.", values, required=True)
  define_keys(_KEYS, values)


def run(args: Any) -> None:
  config = rl4reason.MlMasterConfig(args.task)
  set_keys(_KEYS, args, config)
  print(json.dumps(rl4reason.run_ml_master(config, args.workdir)))
