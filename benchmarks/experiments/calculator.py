"""Trains examples/calculator.py with its tool and without, on the same sums for as many steps."""

import tempfile
from pathlib import Path

import rl4reason
from benchmarks.record import record
from examples.calculator import get_config
from rl4reason.workdirs.jsonl import read_rows


def main() -> None:
  arms = {}
  for name, with_tool in (("with_tool", True), ("without_tool", False)):
    with tempfile.TemporaryDirectory() as workdir:
      results = rl4reason.train(get_config(with_tool=with_tool), workdir)
      rows = read_rows(Path(workdir, "metrics.jsonl"))
    arms[name] = {
      "problems": results["eval_problems"],
      "accuracy_before": results["accuracy_before"],
      **{f"accuracy_after_{stage}": x["accuracy"] for stage, x in results["stages"].items()},
      "rl_rewards": [row["reward"] for row in rows if "reward" in row],
      "sample": results["samples_after"][0],
    }
    record("calculator", "make bench-calculator", {"seed": 0, **arms})


if __name__ == "__main__":
  main()
