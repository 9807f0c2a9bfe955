"""The quick start through the real training loop, a step a turn."""

import time
from typing import Any

import rl4reason
from benchmarks.speed.turns import Turns, count_compilations
from rl4reason.methods.grpo import grpo_step
from rl4reason.workdirs.jsonl import read_rows


def main() -> None:
  turns, ended = Turns(f"rl4reason {rl4reason.__version__}"), 0.0
  config, every = rl4reason.load_config("grpo_quickstart"), turns.workload["evaluate_every"]
  count_compilations(turns)

  def step(run: Any, state: Any) -> Any:
    nonlocal ended
    if run.step and run.step % every == 0:
      row = read_rows(turns.workdir / "evaluations.jsonl")[-1]
      turns.counts["held_out_accuracy"] = row["accuracy"]
      turns.leave_out(time.time() - ended)
    turns.pause()
    result, ended = grpo_step(run, state), time.time()
    return result

  config.method, config.steps, config.checkpoint_every = step, turns.workload["steps"] + 1, 1000
  config.evaluation.every, config.evaluation.lenient_baseline = every, False
  rl4reason.train(config, turns.workdir)


if __name__ == "__main__":
  main()
