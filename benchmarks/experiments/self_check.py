"""Runs the graders' self-check on every real data set, and times it on 100,000 rows of maths."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks.record import record
from rl4reason.rewards.self_check import check_reward

_DATA = flags.DEFINE_string("data", None, "Holds math/, code/ and vision/.", required=True)
_ROWS = 100_000


def main(_: list[str]) -> None:
  data, verifier = Path(_DATA.value), rl4reason.CorrectAnswer()
  rows = rl4reason.load_examples(data / "math/math_train/train.parquet")
  repeated = zip(range(_ROWS), itertools.cycle(rows))
  many = [dataclasses.replace(x, question=f"{n}. {x.question}") for n, x in repeated]
  started = time.perf_counter()  # This includes starting the graders' workers.
  check_reward(verifier, many)
  figures: dict[str, Any] = {"rows": _ROWS, "seconds": round(time.perf_counter() - started, 2)}

  sets: dict[Path, Any] = dict.fromkeys(sorted(data.glob("math/*/*.[jp]*")), verifier)
  sets = {path: x for path, x in sets.items() if path.name != "dataset_dict.json"}
  sets |= dict.fromkeys([data / "math/evaluation_suite", *data.glob("vision/*/*.jsonl")], verifier)
  sets |= dict.fromkeys(data.glob("math/svamp_programs/*.json"), rl4reason.ProgramAnswer())
  sets |= dict.fromkeys(data.glob("code/*.gz"), rl4reason.UnitTests())
  figures["sets"] = {}
  for path, reward in sets.items():
    found = check_reward(reward, rl4reason.load_examples(path))
    counts = {"rows": found.rows, "failed": len(found.failures), "stops": found.are_many}
    figures["sets"][str(path.relative_to(data))] = counts
    print(path, found)
  record("self_check", "make bench-self-check", figures)


if __name__ == "__main__":
  app.run(main)
