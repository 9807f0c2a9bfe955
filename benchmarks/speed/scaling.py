"""Time and peak memory of a step at 1x and 10x the size, and memory over a long run.

Each case is a process of its own, which trains a small random model through the real loop.
"""

import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks.record import ROOT, record
from rl4reason.runtime.process import configure_process

_CASE = flags.DEFINE_string("case", None, "Run only this one, and print its figures.")

_BASE = {"prompts": 2, "group": 4, "prompt_tokens": 128, "new_tokens": 256, "steps": 3}
_CASES = {
  "1x": {},
  "10x length": {"prompt_tokens": 1280, "new_tokens": 2560},
  "10x group size": {"group": 40},
  "10x prompts": {"prompts": 20},
  "500 steps": {"new_tokens": 32, "steps": 500},
}


def _resident_mib() -> float:
  return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def _run(prompts: int, group: int, prompt_tokens: int, new_tokens: int, steps: int) -> Any:
  configure_process()
  from rl4reason.workdirs.jsonl import read_rows

  rng, resident, long_run = random.Random(0), [], steps > 100

  class Measuring(rl4reason.Guide):
    def propose(self, unguided: Any, tokenizer: Any, step: int) -> Any:
      resident.append(_resident_mib())
      return unguided

  config = rl4reason.load_config("grpo_workload_w")
  config.model.path, config.guide, config.steps = None, Measuring(), steps
  config.model.scratch.width, config.model.scratch.heads = 128, 2
  config.model.scratch.context = config.data.max_prompt_tokens = 4096
  config.prompts_per_step, config.samples_per_prompt = prompts, group
  config.sampling.max_new_tokens, config.sampling.ignore_stop_tokens = new_tokens, not long_run
  config.micro_batch_tokens, config.logging.samples_every = 512, 0
  config.data.train = [
    rl4reason.Example("".join(rng.choices("abcdefgh", k=prompt_tokens - 1)), "0", "0")
    for _ in range(64)
  ]
  with tempfile.TemporaryDirectory() as folder:
    rl4reason.train(config, folder)
    rows = read_rows(Path(folder, "metrics.jsonl"))[1:]
  figures = {
    name: round(statistics.median(row[name] for row in rows), 3)
    for name in ("seconds", "seconds_sample", "seconds_update")
  }
  if long_run:
    return figures | {"mib_by_step": {n + 1: round(resident[n]) for n in range(99, steps, 100)}}
  return figures | {"peak_mib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)}


def main(_: list[str]) -> None:
  if _CASE.value:
    print(json.dumps(_run(**_BASE | _CASES[_CASE.value])))
    return
  figures = {}
  for name, changes in _CASES.items():
    command = [sys.executable, "-m", "benchmarks.speed.scaling", f"--case={name}"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    figures[name] = _BASE | changes | json.loads(output)
  record("scaling", "make bench-scaling", {"seed": 0, "cases": figures})


if __name__ == "__main__":
  app.run(main)
