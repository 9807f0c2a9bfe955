"""The time that a step of 256 responses spends on a judge that takes 0.2 s for each."""

import tempfile
from pathlib import Path

import rl4reason
from benchmarks.record import record
from benchmarks.speed.judge_server import serving
from rl4reason.workdirs.jsonl import read_rows

_DELAY, _STEPS = 0.2, 3


def main() -> None:
  with serving("Verdict: yes", _DELAY) as (url, requests), tempfile.TemporaryDirectory() as workdir:
    config = rl4reason.load_config("grpo_tiny")
    config.steps, config.data.eval, config.reward = _STEPS, None, rl4reason.Judge(url, "judge")
    # The judge is not asked about an empty response. With few slots, groups finish one by one.
    config.prompt.prefill, config.sampling.max_rows = "0", 16
    rl4reason.train(config, workdir)
    seconds = [round(row["seconds_reward"], 2) for row in read_rows(Path(workdir, "metrics.jsonl"))]
  figures = {"calls_per_step": len(requests) / _STEPS, "seconds_per_call": _DELAY}
  record("judge", "make bench-judge", figures | {"seed": 0, "seconds_on_rewards": seconds})


if __name__ == "__main__":
  main()
