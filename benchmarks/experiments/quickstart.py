"""Times `make run`'s command from an empty model cache, and evaluates it on all test problems.

With --baselines it evaluates the untrained model instead. With --svamp, both are tried on SVAMP.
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
from benchmarks.record import RESULTS, record
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.runtime.process import configure_process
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


def _baselines(svamp: Path | None) -> None:
  path = str(rl4reason.load_config("grpo_quickstart").model.path)
  model = rl4reason.load_model(path).for_inference()
  figures = {
    "strict": _accuracy(model, "expressions:test"),
    "lenient_in_chat": _accuracy(model, "expressions:test", "chat"),
    "four_examples": [
      _accuracy(model, "expressions:test", _with_four_examples(seed))
      for seed in range(_DRAWS_OF_EXAMPLES)
    ],
    "svamp": svamp and _accuracy(model, svamp),
  }
  record("quickstart_baselines", "make bench-quickstart", figures)


def _train(seed: int, svamp: Path | None, folder: Path) -> None:
  workdir = TrainWorkdir(folder / "run")
  command = [sys.executable, "-m", "rl4reason", "train", "--config=grpo_quickstart"]
  command += [f"--workdir={workdir.path}", f"--config.seed={seed}"]
  caches = {"HF_HUB_CACHE": f"{folder}/hub", "JAX_COMPILATION_CACHE_DIR": f"{folder}/programs"}
  started = time.perf_counter()
  subprocess.run(command, check=True, env=os.environ | caches)
  minutes = (time.perf_counter() - started) / 60

  model = rl4reason.load_model(workdir.path).for_inference()
  figures = {
    "seed": seed,
    "cores": len(os.sched_getaffinity(0)),
    "minutes": round(minutes, 1),
    "peak_gib": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 1),
    "all_test_problems": _accuracy(model, "expressions:test"),
    "svamp": svamp and _accuracy(model, svamp),
    **json.loads(workdir.results.read_text()),
  }
  record(f"quickstart_seed{seed}", "make bench-quickstart", figures)
  if seed == 0:
    shutil.copy(workdir.plot, RESULTS / "quickstart.png")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--baselines", action="store_true")
  parser.add_argument("--svamp", type=Path, help="SVAMP.json")
  args = parser.parse_args()
  configure_process()
  if args.baselines:
    _baselines(args.svamp)
    return
  with tempfile.TemporaryDirectory() as folder:
    _train(args.seed, args.svamp, Path(folder))


if __name__ == "__main__":
  main()
