"""Times `make run`'s command from an empty model cache, and evaluates it on all test problems.

With --baselines it evaluates the untrained model instead.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rl4reason
from benchmarks import runs
from benchmarks.record import RESULTS, ROOT, record
from benchmarks.speed.trainers import earlier_tree
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.kinds import TrainWorkdir

_LENIENT_TOKENS = 112
_DRAWS_OF_EXAMPLES = 3


def _accuracy(model: Any, source: Any, template: str | None = None) -> float:
  """Returns greedy accuracy under the quick start's own prompt and grader, or another template."""
  config = rl4reason.load_config("grpo_quickstart")
  config.sampling.temperature = 0.0
  reward: Any = config.reward
  if template == "chat":
    config.sampling = rl4reason.SamplingConfig(_LENIENT_TOKENS, 0.0)
    reward = mentions_answer
  prompt = rl4reason.PromptConfig(template or config.prompt.template)
  examples, key = rl4reason.load_examples(source), jax.random.key(0)
  groups = rl4reason.rollout(model, examples, n=1, key=key, sampling=config.sampling, prompt=prompt)
  return float(np.mean([x.scores.right for x in rl4reason.score(reward, groups)]))


def _with_four_examples(seed: int) -> str:
  """Returns the quick start's template after four worked training problems."""
  template = rl4reason.load_config("grpo_quickstart").prompt.template
  shown = random.Random(seed).sample(rl4reason.load_examples("expressions:train"), 4)
  worked = [f"{template.format(question=x.question)} {x.solution}" for x in shown]
  return "\n\n".join([*worked, template])


def _baselines() -> None:
  path = str(rl4reason.load_config("grpo_quickstart").model.path)
  model = rl4reason.load_model(path).for_inference()
  figures = {
    "strict": _accuracy(model, "expressions:test"),
    "lenient_in_chat": _accuracy(model, "expressions:test", "chat"),
    "four_examples": [
      _accuracy(model, "expressions:test", _with_four_examples(seed))
      for seed in range(_DRAWS_OF_EXAMPLES)
    ],
  }
  record("quickstart_baselines", "make bench-quickstart", figures)


def _minutes_to_train(seed: int, folder: Path, *flags: str, tree: Path = ROOT) -> float:
  """Trains into `folder`/run with the source in `tree`, from empty caches."""
  command = [sys.executable, "-m", "rl4reason", "train", "--config=grpo_quickstart"]
  command += [f"--workdir={folder}/run", f"--config.seed={seed}", *flags]
  caches = {"HF_HUB_CACHE": f"{folder}/hub", "JAX_COMPILATION_CACHE_DIR": f"{folder}/programs"}
  started = time.perf_counter()
  subprocess.run(command, check=True, cwd=tree, env=os.environ | caches)
  return (time.perf_counter() - started) / 60


def _time_commit(commit: str, seed: int, folder: Path) -> None:
  minutes = _minutes_to_train(seed, folder, tree=earlier_tree(commit, folder / "tree"))
  accuracy = json.loads(TrainWorkdir(folder / "run").results.read_text())["accuracy_after"]
  figures = {"against": commit, "minutes": round(minutes, 1), "accuracy_after": accuracy}
  record("against_quickstart", f"make bench-quickstart-against COMMIT={commit}", figures)


def _train(seed: int, is_float16: bool, folder: Path) -> None:
  minutes = _minutes_to_train(seed, folder, *["--config.model.dtype=float16"] * is_float16)
  workdir = TrainWorkdir(folder / "run")
  model = rl4reason.load_model(workdir.path).for_inference()
  figures = {
    "seed": seed,
    "cores": len(os.sched_getaffinity(0)),
    "minutes": round(minutes, 1),
    "peak_gib": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 1),
    "all_test_problems": _accuracy(model, "expressions:test"),
    **json.loads(workdir.results.read_text()),
  }
  if is_float16:
    figures["overflows"] = sum(row["overflows"] for row in read_rows(workdir.metrics))
    record(f"float16_seed{seed}", "make bench-float16", figures)
    return
  record(f"quickstart_seed{seed}", "make bench-quickstart", figures)
  if seed == 0:
    shutil.copy(workdir.plot, RESULTS / "quickstart.png")


def _try(trial: str, seed: int, folder: Path) -> None:
  """Trains with a JSON object of changed keys, and adds the development accuracy to the record."""
  config = runs.part_of(
    "grpo_quickstart", [], json.loads(trial) | {"seed": seed, "data.eval": None}
  )
  config.evaluation.lenient_baseline = False
  rl4reason.train(config, folder)
  accuracy = _accuracy(rl4reason.load_model(folder).for_inference(), "expressions:dev")
  rewards = [row["reward"] for row in read_rows(folder / "metrics.jsonl")]
  found = {"changes": json.loads(trial), "seed": seed, "development_accuracy": accuracy}
  found |= {"last_rewards": round(float(np.mean(rewards[-8:])), 3)}
  found |= {"seconds": round(runs.costs(folder)["seconds"]), "cores": len(os.sched_getaffinity(0))}
  stored = RESULTS / "quickstart_tuning.json"
  trials = json.loads(stored.read_text())["trials"] if stored.exists() else []
  command = "python -m benchmarks.experiments.quickstart --trial=CHANGES --seed=SEED"
  record(stored.stem, command, {"trials": [*trials, found]})


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--baselines", action="store_true")
  parser.add_argument("--float16", action="store_true", help="trains with float16 products")
  parser.add_argument("--against", help="a commit, whose quick start is timed instead")
  parser.add_argument("--trial", help="changed keys as JSON, to try on the development problems")
  args = parser.parse_args()
  configure_process()
  if args.baselines:
    _baselines()
    return
  with tempfile.TemporaryDirectory() as folder:
    if args.against:
      _time_commit(args.against, args.seed, Path(folder))
    elif args.trial:
      _try(args.trial, args.seed, Path(folder))
    else:
      _train(args.seed, args.float16, Path(folder))


if __name__ == "__main__":
  main()
