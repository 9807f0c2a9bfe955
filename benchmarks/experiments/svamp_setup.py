"""What the SVAMP experiments share: the problems, a briefly fine-tuned start, and pass@k."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rl4reason
from benchmarks import runs
from rl4reason.evaluation.estimators import paired_difference, pass_at_k
from rl4reason.runtime import settings
from rl4reason.runtime.files import read_json, write_json
from rl4reason.workdirs.jsonl import read_rows

TUNING, UNTOUCHED = slice(0, 200), slice(200, 1000)
START_STEPS = 16
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def arguments(description: str | None) -> argparse.Namespace:
  """Parses the command line. The experiments share a workdir, from which each can resume."""
  parser = argparse.ArgumentParser(description=description)
  parser.add_argument("--data", type=Path, required=True)
  parser.add_argument("--workdir", type=Path, default=Path("runs/bench-svamp"))
  return parser.parse_args()


def recipe(data: Path) -> Any:
  """Returns the config `svamp_programs`, with its two files in the folder `data`."""
  config, folder = rl4reason.load_config("svamp_programs"), data / "math/svamp_programs"
  config.data.train, config.data.eval = folder / "train.json", folder / "test.json"
  config.logging.tensorboard = False
  return config


def brief_start(data: Path, root: Path) -> Path:
  """Trains the recipe's SFT for a few steps, unless that is done, and returns the workdir."""
  config = recipe(data)
  config.stages, config.steps, config.data.eval = config.stages[:1], START_STEPS, None
  schedule = {"warmup_steps": 2, "decay_steps": START_STEPS}
  settings.override(config, {f"stages.sft.optimizer.{key}": x for key, x in schedule.items()})
  runs.results_of(config, root / "start")
  return root / "start"


def kinds(data: Path) -> dict[str, np.ndarray]:
  """Sorts the test problems by SVAMP's own equations.

  Returns:
    The masks [problems] `multi_step`, for an equation of several operations, and `distracting`,
    for a question with more numbers than its equation.
  """

  def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))

  rows = json.loads((data / "math/svamp/SVAMP.json").read_bytes())
  originals = [words(f"{row['Body']} {row['Question']}") for row in rows]
  given, needed = [], []
  for problem in rl4reason.load_examples(recipe(data).data.eval):
    # ReFT's copy of a question may differ by a few words, so the closest original is taken.
    own = words(problem.question)
    closest = rows[np.argmin([len(own ^ original) for original in originals])]
    given.append(len(_NUMBER.findall(problem.question)))
    needed.append(len(_NUMBER.findall(closest["Equation"])))
  return {"multi_step": np.greater(needed, 2), "distracting": np.greater(given, needed)}


def sampled_pass_at_k(data: Path, weights: Path, problems: slice, k: int) -> np.ndarray:
  """Samples `k` responses to each test problem in a range, at temperature 0.6.

  The counts of right responses are kept beside the weights, so each evaluation runs once.

  Returns:
    The estimates [problems, k] of pass@1 to pass@k.
  """
  stored = weights.with_name(f"{weights.name}-right-{problems.start}-{problems.stop}-of-{k}.json")
  if not stored.exists():
    config = recipe(data)
    config.sampling.temperature, config.sampling.top_p = 0.6, 1.0
    groups = rl4reason.rollout(
      rl4reason.load_model(weights), rl4reason.load_examples(config.data.eval)[problems],
      n=k, key=jax.random.key(0), sampling=config.sampling, prompt=config.prompt,
    )  # fmt: skip
    counts = [int(group.scores.right.sum()) for group in rl4reason.score(config.reward, groups)]
    write_json(stored, {"right": counts})
  return np.stack([pass_at_k(k, right) for right in read_json(stored)["right"]])


def greedy_verdicts(data: Path, run: Path) -> np.ndarray:
  """Returns whether a run's last weights solve each test problem, with shape [1, problems]."""
  config = recipe(data)
  evaluation = rl4reason.EvalConfig(run, [config.data.eval], reward=config.reward)
  evaluation.sampling.temperature = 0.0
  rl4reason.evaluate(evaluation, folder := run.with_name(f"{run.name}-eval"))
  rows = read_rows(folder / "responses.jsonl")
  return np.array([[row["scores"]["correct"][0] for row in rows]], float)


def tuning_score(data: Path, weights: Path) -> float:
  """Returns pass@1 on the tuning problems, from 4 samples of each."""
  return float(sampled_pass_at_k(data, weights, TUNING, 4)[:, 0].mean())


def difference(ours: np.ndarray, theirs: np.ndarray) -> list[float | None]:
  """Returns the paired difference of two scores [seeds, problems], and its 95% interval."""
  found = paired_difference([ours], [theirs])
  return [found.difference, found.low, found.high]
