"""A few steps of each guide on the traces of GSM8K and MATH, with SmolLM2-135M-Instruct."""

import statistics
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.collecting.traces import safe_length
from rl4reason.workdirs.jsonl import read_rows

_DATA = flags.DEFINE_string("data", None, "The folder that holds math/.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", "runs/traces", "Keeps the runs, so that it can resume.")
_FILES = {"gsm8k": "math/gsm8k/train.jsonl", "math": "math/math_train/train.parquet"}
_GUIDES: dict[str, dict[str, Any]] = {
  "bread": {"guide.placement": "answer"},
  "luffy": {"objective": "luffy"},
  "r3": {"objective": "ppo"},
  "adaback": {},
}
# Short responses keep this to minutes. A hinted row still has room to finish.
_SMALL = {"steps": 2, "prompts_per_step": 2, "samples_per_prompt": 4, "data.eval": None}
_SMALL |= {"sampling.max_new_tokens": 32, "data.max_trace_tokens": 256}
_SHOWN = ("revealed", "reward_unaided", "reward_guided", "reward_expert", "no_trace", "grad_norm")


def _run(root: Path, path: Path, name: str, guide: str) -> list[dict[str, float]]:
  changes = _SMALL | {"guide": guide, "data.train": rl4reason.Dataset(path, shuffle=0, limit=64)}
  changes |= {"reward": rl4reason.CorrectAnswer()} if name == "math" else {}
  workdir = root / f"{name}-{guide}"
  rl4reason.train(runs.part_of("grpo_gsm8k", [], changes | _GUIDES[guide]), workdir)
  rows = read_rows(workdir / "metrics.jsonl")
  return [{key: round(row[key], 3) for key in _SHOWN if key in row} for row in rows]


def _revealable(path: Path) -> float:
  """The mean share of a trace's characters that comes before its answer."""
  examples = rl4reason.load_examples(path)
  shares = [safe_length(x.solution, x) / len(x.solution) for x in examples if x.solution]
  return round(statistics.fmean(shares), 3)


def main(_: list[str]) -> None:
  paths = {name: Path(_DATA.value) / file for name, file in _FILES.items()}
  jobs = [(Path(_WORKDIR.value), paths[name], name, guide) for guide in _GUIDES for name in paths]
  figures: dict[str, Any] = {name: {"revealable": _revealable(paths[name])} for name in paths}
  for (*_unused, name, guide), rows in zip(jobs, runs.on_every_core(_run, jobs), strict=True):
    figures[name][guide] = rows
  record("real_traces", "make bench-real-traces DATA=data", figures)


if __name__ == "__main__":
  app.run(main)
