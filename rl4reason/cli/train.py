"""Runs an experiment. Run again, it resumes.

  rl4reason train --config=grpo_tiny --workdir=runs/tiny --config.steps=20

Any key of the config can be set with --config.KEY=VALUE.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

import rl4reason
from rl4reason.runtime import settings


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "config", None, "A shipped config's name, or a .py file.", values, required=True
  )
  flags.DEFINE_string("workdir", None, "The run's folder (default: runs/CONFIG).", values)


def run(args: Any) -> None:
  config = rl4reason.load_config(args.config)
  settings.override(config, args.overrides)
  workdir = args.workdir or f"runs/{Path(args.config).stem}"
  results = rl4reason.train(config, workdir)
  if results["eval_problems"]:
    _print_comparison(results, config.sampling.max_new_tokens)
  print(f"{results['steps']} steps are saved in {workdir}.")


def _print_comparison(results: Mapping[str, Any], tokens: int) -> None:
  from rl4reason.training.config import LENIENT_TOKENS

  for before, after in zip(results["samples_before"], results["samples_after"], strict=True):
    # repr spells out control characters, so a model's output cannot drive the terminal.
    print(f"{before['question']!r} (answer {before['answer']!r})")
    for label, sample in (("before", before), ("after", after)):
      print(f"  {label:7}{'right' if sample['right'] else 'wrong'}  {sample['response']!r}")
  lenient = f"before, {LENIENT_TOKENS * tokens} tokens, the answer anywhere in the text"
  figures = {
    f"before, {tokens} tokens": results["accuracy_before"],
    lenient: results["accuracy_before_lenient"],
    f"after, {tokens} tokens": results["accuracy_after"],
  }
  print(f"\nAccuracy on {results['eval_problems']} held-out problems, decoded greedily:")
  for label, accuracy in figures.items():
    if accuracy is not None:
      print(f"  {accuracy:6.1%}  {label}")
